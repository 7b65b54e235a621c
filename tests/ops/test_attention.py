"""`xt.attention`'s conventions, errors and routes. test_attention_kernels.py has the kernels' numbers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels import target


def textbook(q, k, v, *, scale=None, is_causal=False, segment_ids=None, kv_lengths=None, window=None):
    """One query at a time, over a list of the keys that it sees, in float64."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    out = np.zeros(q.shape[:-1] + v.shape[-1:])
    for b, i, h in np.ndindex(q.shape[:-1]):
        length = k.shape[1] if kv_lengths is None else int(kv_lengths[b])
        place = i if q.shape[1] == k.shape[1] else length - (q.shape[1] - i)
        seen = [
            j
            for j in range(length)
            if not (is_causal and j > place)
            and (window is None or abs(place - j) < window)
            and (segment_ids is None or segment_ids[b, i] == segment_ids[b, j])
        ]
        if seen:
            shared = h * k.shape[2] // q.shape[2]
            weights = np.exp(k[b, seen, shared] @ q[b, i, h] * (scale or q.shape[-1] ** -0.5))
            out[b, i, h] = weights @ v[b, seen, shared] / weights.sum()
    return out


def inputs(queries=5, keys=5, *, batch=2, heads=4, kv_heads=2, dim=8, dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)
    shapes = [(batch, queries, heads, dim), *[(batch, keys, kv_heads, dim)] * 2]
    return tuple(random.normal(size=shape).astype(dtype) for shape in shapes)


def error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def output_and_gradients(q, k, v, **options):
    """With `q`, which has the output's shape, as a cotangent that differs in every slot."""
    out, pull = jax.vjp(functools.partial(xt.attention, **options), q, k, v)
    return out, *pull(jnp.nan_to_num(q))


SEGMENTS = np.array([[0, 0, 1, 1, 1], [7, 3, 7, 3, 3]])


@pytest.mark.parametrize(
    ("queries", "options"),
    [
        (3, dict(scale=0.7)),
        (7, dict(is_causal=True)),
        (5, dict(window=2)),
        (5, dict(is_causal=True, segment_ids=SEGMENTS)),
        (2, dict(is_causal=True, window=2, kv_lengths=np.array([4, 1]))),
        (5, dict(is_causal=True, window=2, kv_lengths=np.array([4, 1]))),
    ],
    ids=["full", "more-queries-than-keys", "two-sided-window", "packed", "cache", "right-padded"],
)
def test_output_and_gradients_match_the_textbook(x64, queries, options):
    check_against_the_textbook(options, queries=queries)


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (1100, 250, dict(is_causal=True)),  # The first blocks see no key.
        (481, 600, dict(is_causal=True, window=90, kv_lengths=np.array([550]))),
        (523, 523, dict(is_causal=True, segment_ids=np.arange(523)[None] // 200, kv_lengths=np.array([333]))),
        (523, 523, dict(window=70)),
    ],
)
def test_long_inputs_which_xla_takes_in_blocks_match_it_too(x64, queries, keys, options):
    check_against_the_textbook(options, queries=queries, keys=keys, batch=1, heads=1, kv_heads=1)


def check_against_the_textbook(options, **sizes):
    args, directions = (inputs(**sizes, dtype=np.float64, seed=seed) for seed in range(2))
    out, *gradients = jax.jit(functools.partial(output_and_gradients, **options))(*args)
    assert error(out, textbook(*args, **options)) < 1e-14
    for i, (gradient, direction) in enumerate(zip(gradients, directions, strict=True)):
        up, down = (
            textbook(*args[:i], args[i] + h * direction, *args[i + 1 :], **options) for h in (1e-6, -1e-6)
        )
        assert np.vdot(gradient, direction) == pytest.approx(np.vdot(up - down, args[0]) / 2e-6, rel=1e-6)


# Each bound is a few roundings of the dtype.
@pytest.mark.parametrize(("dtype", "bound"), [(jnp.bfloat16, 6e-3), (jnp.float16, 8e-4), (jnp.float32, 1e-6)])
def test_each_dtype_is_kept_and_accurate(dtype, bound):
    args = inputs(65, 65, batch=1, dim=64, dtype=dtype)
    out = xt.attention(*args, is_causal=True)
    assert out.dtype == dtype
    assert error(out, textbook(*args, is_causal=True)) < bound


def test_a_length_off_a_tile_gives_no_nan():
    q, k, v = inputs(129, 129, batch=1, dim=64, dtype=jnp.bfloat16)
    out = xt.attention(q, k, np.ones_like(v), is_causal=True)
    np.testing.assert_allclose(np.asarray(out, np.float32), 1, atol=2**-7)


def test_a_causal_mask_lines_the_last_query_up_with_the_last_key():
    v = np.float32([1, 2, 3]).reshape(1, 3, 1, 1)
    assert xt.attention(np.zeros((1, 1, 1, 1), np.float32), v, v, is_causal=True).item() == pytest.approx(2)


@pytest.mark.parametrize(("is_causal", "window"), [(True, None), (False, 3)])
def test_a_right_padded_batch_matches_jax_nn_with_nan_in_its_padding(is_causal, window):
    (q, k, v), lengths = inputs(), np.array([5, 3])
    reach = window and window - 1
    theirs = functools.partial(
        jax.nn.dot_product_attention,
        is_causal=is_causal,
        key_value_seq_lengths=lengths,
        local_window_size=reach,
    )
    out, pull = jax.vjp(jax.jit(theirs), q, k, v)
    want = jax.device_get((out, *pull(q)))
    k[1, 3:] = v[1, 3:] = np.nan
    ours = functools.partial(output_and_gradients, is_causal=is_causal, window=window, kv_lengths=lengths)
    np.testing.assert_array_less(list(map(error, jax.jit(ours)(q, k, v), want)), 1e-5)


def test_nan_past_kv_lengths_goes_nowhere_and_a_row_with_no_keys_is_zero():
    q = np.float32([1, np.nan]).reshape(2, 1, 1, 1)
    v = np.float32([[2, np.nan], [np.nan, np.nan]]).reshape(2, 2, 1, 1)
    results = jax.jit(output_and_gradients)(q, v, v, kv_lengths=np.array([1, 0]))
    assert [x.ravel().tolist() for x in results] == [[2, 0], [0, 0], [0, 0, 0, 0], [1, 0, 0, 0]]


def test_nan_before_every_window_goes_nowhere():
    v = np.float32([np.nan, 2]).reshape(1, 2, 1, 1)
    assert xt.attention(np.ones((1, 1, 1, 1), np.float32), v, v, is_causal=True, window=1).item() == 2


def test_a_window_beyond_int32_masks_nothing():
    args = inputs()
    assert error(xt.attention(*args, window=2**63 - 1), textbook(*args)) < 1e-6


@pytest.mark.parametrize("sizes", [dict(queries=0), dict(keys=0), dict(batch=0)], ids=str)
def test_empty_inputs_give_zeros(route, sizes):
    q, k, v = inputs(**sizes, dtype=jnp.bfloat16)
    np.testing.assert_array_equal(xt.attention(q, k, v, is_causal=True), np.zeros_like(q), strict=True)


def test_sharded_inputs_are_not_gathered():
    args, lengths = inputs(batch=4), np.array([5, 0, 2, 3])
    mesh = jax.make_mesh((4, 2), ("data", "model"), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        placed = jax.device_put(args, jax.P("data", None, "model"))
        compiled = (
            jax.jit(functools.partial(output_and_gradients, kv_lengths=lengths)).lower(*placed).compile()
        )
        assert "all-gather" not in compiled.as_text()
        assert error(compiled(*placed)[0], textbook(*args, kv_lengths=lengths)) < 1e-6


def test_a_split_sequence_needs_no_mesh_in_force_and_maps():
    q, k, v = inputs(8, 8)
    mesh = jax.make_mesh((2,), ("seq",), devices=jax.devices("cpu")[:2])
    placed = jax.device_put((q, k, v), jax.NamedSharding(mesh, jax.P(None, "seq")))
    attend = functools.partial(xt.attention, is_causal=True)
    for out in (attend(*placed), jax.vmap(attend)(*placed)):
        assert out.sharding.spec[1] == "seq"
        assert error(out, textbook(q, k, v, is_causal=True)) < 1e-6


def test_it_composes_with_vmap_jvp_checkpoint_and_second_derivatives():
    """On a GPU these inputs take the kernels, which have no forward mode of their own."""
    narrow = inputs(64, 64, batch=1, heads=2, kv_heads=1, dim=16, dtype=jnp.bfloat16)

    def transformed(attend, q, k, v):
        def loss(q):
            return (jax.checkpoint(attend)(q, k, v).astype(jnp.float32) ** 2).sum()

        mapped = jax.vmap(attend, (0, None, None))(jnp.stack([q, -q]), k, v)
        return mapped, jax.jvp(attend, (q, k, v), (q, v, k))[1], *jax.jvp(jax.grad(loss), (q,), (q,))

    ours, theirs = (
        functools.partial(f, is_causal=True) for f in (xt.attention, jax.nn.dot_product_attention)
    )
    got = jax.jit(functools.partial(transformed, ours))(*narrow)
    want = jax.jit(functools.partial(transformed, theirs))(*(x.astype(np.float32) for x in narrow))
    assert max(map(error, got, want)) < 2e-2


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        (dict(dtype=np.float32), "bfloat16 or float16"),
        (dict(dtype=jnp.bfloat16, dim=264), "heads of up to 256"),
    ],
)
def test_demanding_a_kernel_that_does_not_exist_raises(kernel_route, sizes, reason):
    with pytest.raises(ValueError, match=f"cannot run as a kernel: it takes {reason}"):
        xt.attention(*inputs(**sizes))


def test_explain_names_the_limit_on_heads_in_both_passes():
    with target.assume(target.H100):
        entries = xt.explain(output_and_gradients, *inputs(64, 64, dim=264, dtype=jnp.bfloat16))
    assert [(entry.op, entry.route) for entry in entries] == [
        ("attention", "xla"),
        ("attention backward", "xla"),
    ]
    assert all("heads of up to 256" in entry.reason for entry in entries)


@pytest.mark.parametrize(("arch", "widest"), [("sm_80", 256), ("sm_89", 128), ("sm_120", 128)])
def test_other_gpus_take_the_kernels_for_heads_that_fit_their_shared_memory(arch, widest):
    for dim, route in ((widest, "pallas"), (widest + 8, "xla")):
        entries = xt.explain(output_and_gradients, *inputs(64, 64, dim=dim, dtype=jnp.bfloat16), arch=arch)
        assert [entry.route for entry in entries] == [route] * 2


@pytest.mark.parametrize(("length", "route"), [(64, "pallas"), (63, "xla")])
def test_on_hopper_both_passes_take_the_kernels_from_one_tile_up(length, route):
    with target.assume(target.H100):
        entries = xt.explain(output_and_gradients, *inputs(length, length, dtype=jnp.bfloat16))
    assert {entry.route for entry in entries} == {route}
    assert route == "xla" or [entry.op for entry in entries] == ["attention", "attention backward"]


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (inputs(heads=3), {}, "multiple of k's"),
        (inputs()[:2] + inputs(keys=4)[2:], {}, "alike in seq and heads"),
        (inputs(dim=4)[:1] + inputs()[1:], {}, "heads of one size"),
        (inputs(dtype=np.int32), {}, "must be floats"),
        (inputs(dtype=jnp.float8_e4m3fn), {}, "got q of float8_e4m3fn"),
        (inputs(), dict(window=0), "at least 1; got 0"),
        (inputs(), dict(window=4.5), "an integer .* got 4.5"),
        (inputs(), dict(kv_lengths=np.array([1, 2, 3])), r"kv_lengths .* \[2\]; got int32\[3\]"),
        (inputs(3), dict(segment_ids=SEGMENTS), "as many queries as keys"),
    ],
)
def test_bad_arguments_are_named(args, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        xt.attention(*args, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [dict(is_causal=True, window=100), {}], ids=str)
def test_sm_100_takes_cudnn_unless_there_are_gradients(options):
    args = inputs(258, 258, dim=64, dtype=jnp.bfloat16)
    function, forward = (functools.partial(f, **options) for f in (output_and_gradients, xt.attention))
    with xt.architecture("sm_100"):
        compiled, alone = (jax.jit(f).lower(*args).compile() for f in (function, forward))
    assert "cudnn$fmha" in alone.as_text() and "cudnn$fmha" not in compiled.as_text()
    assert error(alone(*args), textbook(*args, **options)) < 6e-3
    want = jax.jit(function)(*(x.astype(np.float32) for x in args))
    assert max(map(error, compiled(*args), want)) < 1e-2


@pytest.mark.gpu
def test_arrays_on_the_cpu_of_a_gpu_machine_take_no_kernel():
    args = inputs(64, 64, batch=1, dim=64, dtype=jnp.bfloat16)
    placed = jax.device_put(args, jax.devices("cpu")[0])
    out, *_ = jax.jit(output_and_gradients)(*placed)
    assert error(out, textbook(*args)) < 6e-3


def test_a_long_masked_sequence_keeps_no_scores_for_the_backward_pass():
    def pullback(q, segment_ids):
        return jax.vjp(lambda q: xt.attention(q, q, q, is_causal=True, segment_ids=segment_ids), q)[1]

    q, segment_ids = np.zeros((1, 1024, 2, 8), np.float32), np.zeros((1, 1024), np.int32)
    kept = jax.tree.leaves(jax.eval_shape(pullback, q, segment_ids))
    assert max(x.size for x in kept) == q.size
