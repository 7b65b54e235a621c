"""`decode_attention` against float64 NumPy, one row and head at a time."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from pallas_kernels.attention import decode, decode_plan

TOLERANCE = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-5}  # the weights' rounding, then the output's


def inputs(lengths, heads, kv_heads, slots, dim, dtype="bfloat16"):
    """Slots that hold no token hold NaN."""
    rng, lengths = np.random.default_rng(0), np.array(lengths, np.int32)
    q, k, v = (rng.standard_normal((len(lengths), count, dim)) for count in (heads, kv_heads, kv_heads))
    filled = (np.arange(slots) < lengths[:, None])[:, None, :, None]
    caches = np.where(filled, rng.standard_normal((2, len(lengths), kv_heads, slots, dim)), np.nan)
    return *(x.astype(jnp.dtype(dtype)) for x in (3 * q, k, v, *caches)), lengths


def textbook(*args, window=None):
    q, k, v, keys, values = (x.astype(np.float64) for x in args[:5])
    output = np.empty_like(q)
    for row, length in enumerate(np.clip(args[5], 0, keys.shape[2] - 1)):
        keys[row, :, length], values[row, :, length] = k[row], v[row]
        seen = slice(max(length + 1 - window, 0) if window else 0, length + 1)
        for head in range(q.shape[1]):
            shared = head * k.shape[1] // q.shape[1]
            weights = np.exp(keys[row, shared, seen] @ q[row, head] / np.sqrt(q.shape[2]))
            output[row, head] = weights @ values[row, shared, seen] / weights.sum()
    return output, keys, values


def assert_close(got, want):
    errors = np.linalg.norm(np.float64(got) - want, axis=-1) / np.linalg.norm(want, axis=-1)
    assert errors.max() < TOLERANCE[got.dtype.name]


def assert_matches(outputs, args, **options):
    (got, *caches), (want, *wanted) = outputs, textbook(*args, **options)
    assert got.dtype == args[0].dtype
    assert_close(got, want)
    np.testing.assert_array_equal(np.float64(caches), wanted)


def check(args, **options):
    assert_matches(xt.decode_attention(*args, **options), args, **options)


@pytest.mark.must
def test_each_row_attends_to_its_own_length_and_gains_its_token(route):
    check(inputs([0, 37, 99], heads=3, kv_heads=1, slots=100, dim=64))


@pytest.mark.usefixtures("kernel_arch")
@pytest.mark.also_interpreted("sm_80")
def test_a_long_cache_is_taken_in_steps_of_which_a_window_skips_the_first(route):
    check(inputs([299, 3], heads=2, kv_heads=1, slots=300, dim=72, dtype="float16"), window=150)


def test_lengths_outside_the_cache_are_clipped_and_many_heads_may_share_one_key(route):
    check(inputs([-2, 9], heads=9, kv_heads=1, slots=5, dim=3))


def test_the_interpreter_merges_the_warps_of_a_block_and_then_the_blocks_of_a_cluster():
    """Three blocks take 128 slots each, in two warpgroups. The last warpgroup's slots are all empty."""
    args = inputs([310], heads=2, kv_heads=1, slots=384, dim=72)

    def attend(q, k, v, keys, values, lengths):
        with target.assume(dataclasses.replace(target.INTERPRETER, num_sms=4)):
            assert decode_plan.choose(clusters=1, capacity=384, dim=128) == (3, 2, 16)
            new, caches = (k[:, None], v[:, None]), (keys, values)
            return decode.decode_attention(
                q[:, None], new, caches, lengths, capacity=384, scale=72**-0.5, window=None
            )

    output, *caches = xt.testing.interpret(attend, *args)
    assert_matches((output[:, 0], *caches), args)


@pytest.mark.parametrize("slots", [6, pytest.param(512, marks=pytest.mark.gpu)])
def test_a_ring_loses_its_oldest_token_to_the_new_one(route, slots):
    lengths = [2, slots, 3 * slots - 2]
    q, k, v, keys, values, lengths = inputs(lengths, heads=2, kv_heads=1, slots=slots, dim=8)
    oldest = np.arange(3), slice(None), lengths % slots
    keys[oldest] = values[oldest] = np.nan
    output, *caches = xt.decode_attention(q, k, v, keys, values, lengths, ring=True)

    def in_order(ring):
        pairs = zip(ring, lengths, strict=True)
        return np.stack([np.roll(x, -max(n + 1 - slots, 0), axis=1) for x, n in pairs])

    args = q, k, v, in_order(keys), in_order(values), lengths
    assert_matches((output, *map(in_order, caches)), args)
    with pytest.raises(ValueError, match="a ring's slots are its window"):
        xt.decode_attention(*args, ring=True, window=3)


def paged(args, page=64, shared=()):
    """`args` with its cache in shuffled pages, and their table. Row `r` has the first `shared[r]` of `r − 1`.

    Pages past a row's token are −1, and so are all of a row of length 0.
    """
    q, k, v, *caches, lengths = args
    batch, heads, slots, dim = caches[0].shape
    caches = [x.reshape(batch, heads, -1, page, dim) for x in caches]
    pages = np.random.default_rng(0).permutation(batch * slots // page).reshape(batch, -1)
    for row, count in enumerate(shared):
        pages[row, :count] = pages[row - 1, :count]
        for x in caches:
            x[row, :, :count] = x[row - 1, :, :count]
    pages[(np.arange(slots // page) * page > lengths[:, None]) | (lengths[:, None] == 0)] = -1
    return (q, k, v, *(in_pages(x, pages) for x in args[3:5]), lengths), pages


def in_pages(cache, pages):
    cache = cache.reshape(*cache.shape[:2], pages.shape[1], -1, cache.shape[-1]).swapaxes(0, 1)
    pool = np.full((len(cache), pages.size, *cache.shape[3:]), np.nan, cache.dtype)
    pool[:, pages[pages >= 0]] = cache[:, pages >= 0]
    return pool


def check_paged(args, shared=(), page=64, **options):
    """In an fp8 cache, the textbook takes the rounded keys and values."""
    pooled, pages = paged(args, page, shared)
    output, *pools = xt.decode_attention(*pooled, pages=pages, **options)
    new = (np.clip(np.float32(x), -448, 448).astype(args[3].dtype) for x in args[1:3])
    want, *caches = textbook(args[0], *new, *args[3:], **options)
    assert_close(output, want)
    np.testing.assert_array_equal(np.float64(pools), [in_pages(x, pages) for x in caches])


def in_fp8(args):
    args[2][0, 0, 0] = 1000
    return *args[:3], *(x.astype(jnp.float8_e4m3fn) for x in args[3:5]), args[5]


@pytest.mark.must
@pytest.mark.usefixtures("kernel_arch")
def test_pages_may_lie_in_any_order_and_a_row_with_none_stores_nothing(route):
    check_paged(inputs([150, 0, 64], heads=2, kv_heads=1, slots=192, dim=24), window=70)


def test_rows_that_share_pages_see_only_their_own_later_ones_in_fp8_too(route):
    """With the interpreter's two SMs, these are cascades of three rows, one, one and two."""
    args = inputs([140, 130, 70, 100, 0, 66, 191], heads=2, kv_heads=1, slots=192, dim=16)
    check_paged(in_fp8(args), shared=[0, 2, 1, 1, 0, 0, 1])


def test_a_ring_may_end_within_a_page_and_one_row_s_nan_reaches_no_other_in_its_cascade(route):
    args = inputs([70, 90, 230, 100], heads=2, kv_heads=1, slots=128, dim=16)
    args[4][0, :, 65] = np.nan
    pooled, pages = paged(args, shared=[0, 1])
    got = xt.decode_attention(*pooled, pages=pages, ring=100)[0]
    with xt.implementation("xla"):
        want = xt.decode_attention(*args[:3], *(x[:, :, :100] for x in args[3:5]), args[5], ring=True)[0]
    assert np.isnan(np.float32(got[0])).all()
    assert_close(got[1:], np.float64(want[1:]))


def test_a_cascade_is_a_run_of_rows_that_share_much_of_their_cache():
    pages = np.array([[0, 1, 2], [0, 1, 3], [0, 4, 5], [0, 4, 6], [0, 4, 7], [8, 9, 10], [8, 11, 12]])
    runs = np.asarray(decode_plan.cascades(pages, np.array([25, 25, 25, 25, 19, 29, 40]), page=10, most=3))
    assert (runs[:, 0].tolist(), runs[[0, 3], 1].tolist()) == ([3, 0, 0, 2, 0, 1, 1], [10, 10])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "dim", "page", "fp8"),
    [
        (3, 32, 8, 64, 128, False),
        (70, 16, 8, 128, 64, False),
        (70, 16, 8, 128, 64, True),
        (99, 9, 3, 64, 64, True),
    ],
)
def test_real_shapes_in_pages(kernel_route, rows, heads, kv_heads, dim, page, fp8):
    rng = np.random.default_rng(1)
    args = inputs(rng.integers(256, 512, rows), heads, kv_heads, 512, dim)
    check_paged(in_fp8(args) if fp8 else args, [0, *rng.integers(256 // page + 1, size=rows - 1)], page)


@pytest.mark.parametrize(
    ("rows", "slots", "route"), [(1, 2048, "pallas"), (1, 8192, "xla"), (8, 8192, "pallas")]
)
def test_other_gpus_leave_a_long_cache_of_few_rows_to_xla(rows, slots, route):
    args = inputs([0] * rows, heads=8, kv_heads=8, slots=slots, dim=1)
    assert [entry.route for entry in xt.explain(xt.decode_attention, *args, arch="sm_80")] == [route]


def test_float32_keeps_its_precision():
    check(inputs([4, 11], heads=4, kv_heads=2, slots=12, dim=8, dtype="float32"), window=6)


@pytest.mark.parametrize("perturbed", [0, 1, 2, 3, 4])
@pytest.mark.parametrize("heads", [2, 4])
def test_unseen_slots_reach_no_derivative(perturbed, heads):
    args = inputs([4, 9], heads=heads, kv_heads=2, slots=12, dim=8, dtype="float32")
    for cache in args[3:5]:
        cache[1, :, :4] = np.nan  # before the window

    @jax.jit
    def derivatives(*args):
        def loss(x):
            return (xt.decode_attention(*args[:perturbed], x, *args[perturbed + 1 :], window=6)[0] ** 2).sum()

        return jax.jvp(jax.value_and_grad(loss), (args[perturbed],), (args[perturbed],))

    got, want = derivatives(*args), derivatives(*map(np.nan_to_num, args))
    jax.tree.map(np.testing.assert_array_equal, got, want)


def test_more_rows_than_a_grid_holds_are_refused_by_the_kernel(kernel_route):
    row = inputs([1], heads=1, kv_heads=1, slots=2, dim=8)
    with pytest.raises(ValueError, match="up to 65535 rows"):
        jax.eval_shape(xt.decode_attention, *(x.repeat(65536, axis=0) for x in row))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "slots", "dim", "window"),
    [
        ([300], 32, 8, 512, 64, None),
        ([255, 0], 9, 3, 256, 64, 17),
        ([5000, 128, 129], 16, 8, 6144, 128, None),
        ([4097], 14, 2, 4099, 64, 2000),
        (range(0, 700, 20), 8, 8, 768, 64, None),
        ([1000, 3, 400, 767], 8, 8, 1024, 64, None),
        ([700], 20, 1, 1024, 256, None),
        ([700, 90], 8, 2, 1024, 192, None),
    ],
    ids=str,
)
@pytest.mark.usefixtures("kernel_arch")
def test_real_shapes_split_along_the_cache(kernel_route, lengths, heads, kv_heads, slots, dim, window):
    args = inputs(lengths, heads, kv_heads, slots, dim)
    check(args, window=window)
    np.testing.assert_array_equal(*(xt.decode_attention(*args, window=window)[0] for _ in range(2)))


@pytest.mark.gpu
def test_a_donated_cache_is_updated_in_place(kernel_route):
    args = inputs([7], heads=8, kv_heads=2, slots=4096, dim=64)
    memory = jax.jit(xt.decode_attention, donate_argnums=(3, 4)).lower(*args).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 2 * args[3].nbytes
    assert memory.temp_size_in_bytes < args[3].nbytes


@pytest.mark.lowering
@pytest.mark.parametrize(("slots", "dim"), [(512, 64), (3000, 64), (512, 192)])
def test_the_kernel_lowers_for_hopper(slots, dim):
    xt.testing.lower_for_hopper(xt.decode_attention, *inputs([1], heads=4, kv_heads=1, slots=slots, dim=dim))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({3: np.zeros((1, 4, 2, 8))}, r"\[batch, kv_heads, slots, dim\].*keys \[1, 4, 2, 8\]"),
        ({0: np.zeros((1, 3, 8))}, "must be a multiple of k's"),
        ({3: np.zeros((1, 2, 0, 8)), 4: np.zeros((1, 2, 0, 8))}, "need a slot for the new token"),
        ({5: np.zeros(1)}, "lengths must be integers"),
        ({4: np.zeros((1, 2, 4, 8), jnp.float8_e4m3fn)}, "must both be fp8"),
        ({"pages": np.zeros((1, 3), int)}, r"\[kv_heads, pages, slots, dim\].*pages \[1, 3\]"),
        ({"ring": 5}, "from 1 to a row's 4 slots; got 5"),
    ],
)
def test_bad_input_is_refused(change, message):
    args = dict(enumerate(inputs([1], heads=4, kv_heads=2, slots=4, dim=8, dtype="float32"))) | change
    with pytest.raises((TypeError, ValueError), match=message):
        xt.decode_attention(*[args.pop(i) for i in range(6)], **args)
