"""`decode_attention`'s options, against the textbook's causal attention at each row's position."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from tests.support.attention_functions import VARIANTS, Variant, composition, variants
from tests.support.programmed_attention import error, inputs, normal, textbook

gpu = pytest.mark.gpu
HEADS_AND_DIMS = (9, 1, 64), (6, 2, 192, 128), (4, 4, 64, 256), (12, 1, 72, 20), (3, 3, 128), (16, 2, 256, 8)


def oracle(options, lengths, q, k, v):
    """The output and the log-sum-exp at `lengths`."""
    results = textbook(q, k, v, **options | dict(is_causal=True, return_lse=True))
    return [x[np.arange(len(lengths)), lengths] for x in results]


def decode(options, lengths, q, caches, tokens):
    rows, (batch, slots, heads, _) = np.arange(len(lengths)), q.shape
    options = {name: x for name, x in options.items() if name not in ("is_causal", "return_lse")}
    for name in {"bias", "mask"} & {*options}:
        options[name] = jnp.broadcast_to(options[name], (batch, heads, slots, slots))[rows, :, lengths]
    return xt.decode_attention(q[rows, lengths], *tokens, *caches, lengths, **options, return_lse=True)


def check(variant, lengths, slots, *heads_and_dims):
    """Ours gets NaN in each slot that none of a key head's queries sees."""
    (q, k, v), lengths = inputs(len(lengths), slots, slots, *heads_and_dims), np.int32(lengths)

    def options(learnt):
        return {**variant.options(**learnt), "kv_lengths": None, "segment_ids": None}

    plain = jax.jit(lambda learnt, *arrays: oracle(options(learnt), lengths, *arrays))
    with jax.enable_x64():
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64), (variant.learnt, q, k, v))
        want = jax.device_get(plain(*wide))
        influence = jax.jit(jax.grad(lambda v, learnt, q, k: sum(x.sum() for x in plain(learnt, q, k, v))))
        is_unseen = np.asarray(influence(wide[3], *wide[:3])[..., :1] == 0) & (
            "dropout" not in options(variant.learnt)
        )
    limits = [2 * max(error(*each), 1e-6) for each in zip(plain(variant.learnt, q, k, v), want, strict=True)]

    rows = np.arange(len(lengths))
    is_unseen |= (np.arange(slots) > lengths[:, None])[:, :, None, None]
    filled = [np.where(is_unseen, np.nan, x).astype(x.dtype).swapaxes(1, 2) for x in (k, v)]
    caches = [x.copy() for x in filled]
    caches[0][rows, :, lengths] = caches[1][rows, :, lengths] = np.nan

    @jax.jit
    def ours(learnt, *arrays):
        return decode({k: x for k, x in options(learnt).items() if x is not None}, lengths, *arrays)

    out, *caches, lse = ours(variant.learnt, q, caches, [x[rows, :, lengths] for x in filled])
    np.testing.assert_array_less([error(out, want[0]), error(lse, want[1])], limits)
    for got, x in zip(caches, filled, strict=True):
        np.testing.assert_array_equal(np.float32(got), np.float32(x))


@gpu
@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_is_split_over_a_cluster(kernel_route, name):
    check(variants(2, 1100, 1100, 4)[name], [1090, 333], 1100, 4, 2, (128, 64)[VARIANTS.index(name) % 2])


@gpu
@pytest.mark.parametrize("seed", range(len(HEADS_AND_DIMS)))
def test_random_compositions_with_values_of_their_own_size(kernel_route, seed):
    slots, heads_and_dims = (60, 300)[seed % 2], HEADS_AND_DIMS[seed]
    check(
        composition(seed, 4, slots, slots, heads_and_dims[0]), [0, slots - 1, 17, 50], slots, *heads_and_dims
    )


def test_a_composition_on_each_route(route):
    check(composition(1, 2, 40, 40, 2), [39, 7], 40, 2, 1, 16, 8)


@pytest.mark.slow_interpreted
def test_a_slot_that_only_the_next_key_heads_queries_see_is_inert(route):
    """A block takes eight heads, so the second of nine overhangs."""
    by_key_head = Variant(lambda: dict(mask_mod=lambda b, h, q, k: k % 2 == h // 9), {})
    check(by_key_head, [11], 12, 18, 2, 8)


@pytest.mark.slow_interpreted
def test_a_row_that_sees_no_slot_gives_zero_and_a_sink_takes_its_share(route):
    token, cache = np.ones((2, 1, 1), np.float16), np.full((2, 1, 3, 1), np.nan, np.float16)
    attend = functools.partial(xt.decode_attention, 0 * token, token, token, cache, cache, np.int32([0, 2]))
    options = dict(mask_mod=lambda batch, head, query, key: query == 0, return_lse=True)
    for sinks, want in ((None, [1, 0, 0, -np.inf]), (np.float32([0]), [0.5, 0, np.log(2), 0])):
        out, *_, lse = attend(sinks=sinks, **options)
        np.testing.assert_allclose([*out.ravel(), *lse.ravel()], want, atol=1e-6)


@pytest.mark.slow_interpreted
def test_a_huge_negative_bias_acts_as_a_mask(route):
    """It hides the new token and whole warps' slots."""
    token, cache = normal(0, 1, 2, 8, dtype=np.float16), normal(1, 1, 2, 100, 8, dtype=np.float16)
    attend = functools.partial(xt.decode_attention, token, token, token, cache, cache, np.int32([99]))
    mask = np.arange(100) // 20 == 2
    want = np.float64(attend(mask=mask)[0])
    for low in (-1e9, np.finfo(np.float32).min, -np.inf):
        assert error(attend(bias=np.where(mask, 0, low).astype(np.float32))[0], want) < 2**-10


def test_gradients_are_those_of_attention_at_that_position():
    (options, learnt), lengths = variants(2, 6, 6, 2)["key"], np.int32([5, 2])

    def ours(learnt, q, k, v):
        caches = [x.swapaxes(1, 2) for x in (k, v)]
        return decode(options(**learnt), lengths, q, caches, [x[np.arange(2), :, lengths] for x in caches])[
            ::3
        ]

    def gradients(function):
        loss = jax.grad(lambda args: sum(jnp.sin(x).sum() for x in function(*args)))
        return jax.tree.leaves(jax.jit(loss)((learnt, *inputs(2, 6, 6, 2, 1, 4, dtype=np.float32))))

    want = gradients(lambda learnt, *arrays: oracle(options(**learnt), lengths, *arrays))
    assert max(map(error, gradients(ours), map(np.float64, want))) < 1e-5


def test_batch_and_head_are_global_on_a_mesh():
    token, cache = normal(0, 4, 4, 8), normal(1, 4, 4, 6, 8)
    args = token, token, token, cache, cache, np.int32([5, 1, 3, 4])
    options = dict(
        score_mod=lambda s, b, h, q, k: s * (b - h) + k / (q + 1), mask_mod=lambda b, h, q, k: k != h
    )
    attend = jax.jit(functools.partial(xt.decode_attention, **options, sinks=normal(2, 4)))
    want = np.float64(attend(*args)[0])
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu")[:4])):
        placed = jax.device_put(args, (*[jax.P("data", "model")] * 5, jax.P("data")))
        compiled = attend.lower(*placed).compile()
        assert "all-gather" not in compiled.as_text() and error(compiled(*placed)[0], want) < 1e-6


@pytest.mark.slow_interpreted
def test_a_huge_bias_on_a_whole_row_weighs_its_slots_equally(route):
    """The bias swallows the scores. Warps and blocks hold different numbers of the slots."""
    token, cache = normal(0, 2, 1, 8, dtype=np.float16), normal(1, 2, 1, 300, 8, dtype=np.float16)
    bias = np.float32([-1e9, np.finfo(np.float32).min]).reshape(2, 1, 1)
    out, _, values = xt.decode_attention(token, token, token, cache, cache, np.int32([141, 141]), bias=bias)
    assert error(out, np.float64(values)[:, :, :142].mean(2)) < 2**-10
