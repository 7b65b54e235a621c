"""Which blocks the attention kernels visit, against the mask written out in full."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels.attention import block_mask, masks, persistent, work_order
from tests.support.attention_masks import documents, seen
from xtrain_jax.ops.attention.options import read_options, to_mods


def by_block(reduce, mask, rows, columns):
    """`reduce` over each block of a mask. Rows past the end repeat the last; columns past it are masked."""
    mask = np.pad(mask, ((0, -len(mask) % rows), (0, 0)), mode="edge")
    mask = np.pad(mask, ((0, 0), (0, -mask.shape[1] % columns)))
    return reduce(mask.reshape(-1, rows, mask.shape[1] // columns, columns), axis=(1, 3))


def within(start, stop, count):
    return (start[:, None] <= np.arange(count)) & (np.arange(count) < stop[:, None])


@functools.partial(jax.jit, static_argnums=0)
def tables(causal_window, lengths, ids):
    ids = None if ids is None else masks.padded_ids(ids, 128)
    forward = work_order.for_forward(causal_window, 2, 128, 1, 1, 1, lengths, ids)
    backward = work_order.for_backward(causal_window, 64, 128, 1, 1, 1, lengths, ids)
    return forward.table[0, 0].T, backward.table[0, 0].T


def check(causal_window, lengths=None, ids=None):
    """Gives which blocks the backward kernel visits, and which it has to."""
    options = dict(
        is_causal=causal_window.is_causal, window=causal_window.window, segment_ids=ids, kv_lengths=lengths
    )
    (mask,) = seen(1, causal_window.queries, causal_window.keys, **options)
    q, k = (np.empty((1, size)) for size in (causal_window.queries, causal_window.keys))
    causal_window = masks.CausalWindow.of(q, k, lengths, causal_window.is_causal, causal_window.window)
    forward, backward = jax.device_get(tables(causal_window, lengths, ids))
    for table, transpose in ((forward, False), (backward, True)):
        needed, full = (
            by_block(f, mask, 64, 128).T if transpose else by_block(f, mask, 128, 128)
            for f in (np.any, np.all)
        )
        visited = within(*table[1:3], needed.shape[1])
        assert visited.any(1).all() and (visited >= needed).all()
        assert (visited & within(*table[3:5], needed.shape[1]) <= full).all()

    # Each sum of dQ passes through adjacent key blocks, which know whether they are its first or last.
    block, (previous_stop, next_start) = np.arange(visited.shape[1]), backward[5:, :, None]
    padded = np.pad(visited, ((1, 1), (0, 0)))
    np.testing.assert_array_equal((visited & ~padded[:-2]).sum(0), 1)
    np.testing.assert_array_equal(visited & (block >= previous_stop), visited & ~padded[:-2])
    np.testing.assert_array_equal(visited & (block < next_start), visited & ~padded[2:])
    return visited, needed


SIZES = st.integers(1, 900)


@settings(max_examples=40)
@given(SIZES, SIZES, st.booleans(), st.none() | SIZES)
def test_causal_windows_of_any_shape_are_covered_and_masked(queries, keys, is_causal, window):
    check(masks.CausalWindow(queries, keys, is_causal, window))


@pytest.mark.parametrize(
    "causal_window",
    [masks.CausalWindow(900, 900, True, None), masks.CausalWindow(900, 900, False, 300)],
    ids=str,
)
def test_any_ids_and_lengths_are_covered_and_masked(causal_window):
    random = np.random.default_rng(0)
    for length in (0, 1, 128, 515, *[900] * 30):
        cuts = np.sort(random.choice([*range(0, 900, 64), 100, 333, 334], random.integers(6)))
        ids = random.integers(-1, 2, len(cuts) + 1, np.int32)[np.searchsorted(cuts, np.arange(900), "right")]
        check(causal_window, np.int32([length]), ids[None] * (2**31 - 1))


@pytest.mark.parametrize("queries", [900, 300])
def test_a_causal_window_is_covered_and_masked_at_any_length(queries):
    for length in (0, 1, 127, 128, 129, 515, 900):
        check(masks.CausalWindow(queries, 900, True, 200), np.int32([length]))


def test_documents_are_skipped_exactly_though_their_ids_do_not_rise():
    ids = documents([(5, 200), (9, 300), (1, 250), (0, 150)])
    np.testing.assert_array_equal(*check(masks.CausalWindow(900, 900, True, None), ids=ids))


def test_ids_that_differ_only_in_their_high_bits_stay_apart(x64):
    (ids,) = masks.padded_ids(jax.numpy.array([[2**32, 0, 2**32]]), 1)
    assert ids[0] == ids[2] != ids[1]


@given(SIZES, SIZES, st.booleans(), st.none() | SIZES, st.integers(1, 70))
def test_a_key_block_starts_after_the_one_that_it_waits_for(queries, keys, is_causal, window, batch):
    work_list = work_order.for_backward(
        masks.CausalWindow(5 * queries, 5 * keys, is_causal, window), 64, 128, batch, 4, 2, None, None
    )
    tickets = np.argsort(work_list.order).reshape(2 * batch, -1)
    np.testing.assert_array_equal(np.sort(work_list.order), np.arange(tickets.size))
    assert (np.diff(tickets) > 0).all()


@pytest.mark.parametrize(
    ("batch", "length", "heads", "kv_heads", "copies"),
    [(2, 3000, 40, 2, 4), (1, 1500, 24, 2, 6), (8, 2048, 32, 8, 1), (2, 8192, 14, 2, 1), (2, 100, 6, 2, 1)],
)
def test_key_heads_are_copied_only_where_a_few_work_tiles_would_leave_the_gpu_idle(
    batch, length, heads, kv_heads, copies
):
    assert (
        work_order.key_copies(
            masks.CausalWindow(length, length, True, None), 128, 128, batch, heads, kv_heads
        )
        == copies
    )


def visits(work_list):
    """Of each batch, head, tile and column block: whether it is visited, and the fields of that `Visit`."""
    table, lists = np.asarray(work_list.table), np.asarray(work_list.lists)
    is_used = np.arange(lists.shape[3]) < table[..., 2:3]
    tiles, entries = np.nonzero(is_used)[:3], lists[is_used]
    by_column = np.full(lists.shape, -1)
    by_column[*tiles, entries >> persistent.VISIT_BLOCK] = entries
    assert not table[..., 1].any() and (by_column >= 0).sum() == is_used.sum()  # None is visited twice.
    needs_mask, is_last = (
        by_column >> bit & 1 > 0 for bit in (persistent.VISIT_NEEDS_MASK, persistent.VISIT_IS_LAST)
    )
    return by_column >= 0, needs_mask, by_column >> persistent.VISIT_RANK & persistent.MAX_BLOCKS - 1, is_last


def work_lists(blocks, queries, keys):
    """For two rows of four heads, and two key heads."""
    rest = 2, 4, 2, None, None, blocks
    window = masks.CausalWindow(queries, keys, False, None)
    return work_order.for_forward(window, 2, 128, *rest), work_order.for_backward(window, 64, 128, *rest)


def summary(mask):
    some, full = (np.array([[by_block(f, x, 64, 64) for x in row] for row in mask]) for f in (np.any, np.all))
    return block_mask.BlockMask(some, full, mask.any(3), mask.any(2))


def random_mask(seed, queries, keys):
    """Of squares that do not line up with the blocks. It may be the same for all rows, or for all heads."""
    random = np.random.default_rng(seed)
    squares = (
        random.random((*random.choice([1, 2], 1), *random.choice([1, 4], 1), 7, 7)) < random.random() ** 2
    )
    return squares.repeat(150, 2).repeat(150, 3)[..., :queries, :keys]


@settings(max_examples=25)
@given(st.integers(0, 1000), SIZES, SIZES)
def test_lists_cover_any_mask_skip_its_empty_blocks_and_order_the_terms_of_dq(seed, queries, keys):
    blocks = summary(mask := random_mask(seed, queries, keys))
    forward, backward = work_lists(blocks, queries, keys)
    by_key_head = np.broadcast_to(mask, (2, 4, queries, keys)).reshape(2, 2, 2, queries, keys)
    for work_list in (forward, backward):
        visited, needs_mask, rank, is_last = (
            np.broadcast_to(x, (2, 2, *x.shape[2:])) for x in visits(work_list)
        )
        for head in np.ndindex(2, 2):
            # A forward tile is 64 queries of both heads, so the two kernels' blocks are the same here.
            needed, full = (
                f([by_block(f, x, 64, 128) for x in by_key_head[head]], 0) for f in (np.any, np.all)
            )
            own, unmasked = (
                x[head] if work_list is forward else x[head].T for x in (visited, visited & ~needs_mask)
            )
            assert (own >= needed).all() and visited[head].any(1).all()
            np.testing.assert_array_equal(unmasked, full)
            # An empty block is visited only so that each row or column of blocks has one.
            assert (own & ~needed).sum() <= (~needed.any(0)).sum() + (~needed.any(1)).sum()

    count = visited.cumsum(2)
    np.testing.assert_array_equal(rank[visited], count[visited] - 1)
    np.testing.assert_array_equal((visited & is_last).sum(2), 1)
    np.testing.assert_array_equal(is_last[visited], (count == count[:, :, -1:])[visited])
    np.testing.assert_array_equal(np.sort(forward.order), np.arange(4 * forward.table.shape[2]))
    np.testing.assert_array_equal(np.sort(backward.order), np.arange(4 * backward.table.shape[2]))
    assert (np.diff(np.argsort(backward.order).reshape(4, -1)) > 0).all()


def test_a_traced_mask_gives_the_lists_of_a_static_one_and_keeps_a_heads_blocks_in_order():
    traced = jax.jit(
        lambda blocks: [x._replace(masks_later_steps=None) for x in work_lists(blocks, 900, 800)]
    )
    for seed in range(20):
        blocks = summary(np.broadcast_to(random_mask(seed, 900, 800), (2, 4, 900, 800)))
        for got, want in zip(traced(blocks), work_lists(blocks, 900, 800), strict=True):
            np.testing.assert_array_equal(visits(got), visits(want))
            np.testing.assert_array_equal(np.sort(got.order), np.sort(want.order))
        assert (np.diff(np.argsort(got.order).reshape(4, -1)) > 0).all()


@pytest.mark.parametrize("reach", [70, jax.numpy.int32(70)], ids=["static", "traced"])
def test_a_functions_blocks_are_those_of_its_mask_written_out(reach, monkeypatch):
    monkeypatch.setattr(block_mask, "SPAN_SCORES", 128 * 330)  # two spans and a part

    def band(batch, head, query, key):
        return (abs(query - key) < 2 * reach) & (key != 200) & (query != 5)

    q, unused = np.zeros((1, 300, 1, 8), np.float32), "scale window soft_cap key score_mod bias mask sinks"
    options = read_options(
        q, q.dtype, (1, 1, 300, 330), "", mask_mod=band, dropout=0, **dict.fromkeys(unused.split())
    )

    @jax.jit
    def blocks(options):
        return block_mask.summarize(*to_mods(options, q, 330), 300, 330)

    jax.tree.map(
        np.testing.assert_array_equal,
        blocks(options),
        summary(np.asarray(band(*np.indices((1, 1, 300, 330))))),
    )
