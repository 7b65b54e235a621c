"""The attention kernels against float64, and the faults that peers have shipped.

The interpreter takes seconds over a few blocks, so it gets the few cases that reach every branch.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels.attention import backward, work_order
from pallas_kernels.attention.backward_preprocess import preprocess
from pallas_kernels.attention.mods import Mods
from pallas_kernels.attention.sm80.backward import Sm80Backward
from pallas_kernels.attention.sm90.backward import Sm90Backward
from tests.support.attention_masks import documents, seen
from tests.support.hardware import skip_if_too_wide

pytestmark = pytest.mark.usefixtures("kernel_arch", "kernel_route")
gpu, must, also_interpreted = pytest.mark.gpu, pytest.mark.must, pytest.mark.also_interpreted


def textbook(mask, scale, q, k, v):
    """As a user would write it: in the inputs' dtype, with the scores and the softmax in at least float32."""
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.promote_types(q.dtype, "float32"))
    p = jax.nn.softmax(jnp.where(mask[:, None], scores * scale, -1e30)) * mask[:, None]
    return jnp.einsum("bhqk,bkhd->bqhd", p.astype(v.dtype), v)


def with_gradients(attend, q, k, v, cotangent):
    out, pull = jax.vjp(attend, q, k, v)
    return out, *pull(cotangent)


def program(**options):
    return jax.jit(functools.partial(with_gradients, functools.partial(xt.attention, **options)))


def inputs(batch, queries, keys, heads, kv_heads, dim, v_dim=None, dtype=jnp.bfloat16):
    """q, k, v and a cotangent."""
    random, v_dim = np.random.default_rng(0), v_dim or dim
    shapes = [(queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, v_dim), (queries, heads, v_dim)]
    return [random.standard_normal((batch, *shape), np.float32).astype(dtype) for shape in shapes]


def error(got, want):
    return np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(want)


def case(name, sizes, *marks, dtype=jnp.bfloat16, **options):
    return pytest.param(sizes, dtype, options, id=name, marks=marks)


PACKED = documents([(7, 300), (-2, 1), (3, 520), (9, 130), (0, 49)], [(5, 256), (4, 384), (5, 360)])
SCATTERED = np.random.default_rng(0).integers(-1, 2, (2, 500), np.int32) * (2**31 - 1)
LENGTHS = np.array([900, 0, 129, 512])
CASES = [
    case(
        "causal-three-key-blocks",
        (1, 257, 257, 1, 1, 128),
        must,
        also_interpreted("sm_86"),
        is_causal=True,
    ),
    case(
        "every-mask-at-once",
        (1, 140, 140, 2, 1, 20),
        must,
        also_interpreted("sm_80"),
        dtype=jnp.float16,
        window=np.uint8(100),  # which wraps if it is negated
        segment_ids=documents([(4, 30), (1, 60), (4, 50)]),
        kv_lengths=np.array([103]),
    ),
    case("wide-heads", (1, 10, 70, 1, 1, 192, 136), must, scale=-0.1),
    case("causal-64", (2, 1030, 1030, 9, 3, 64), gpu, must, is_causal=True),
    case("causal-128", (3, 1024, 1024, 8, 4, 128), gpu, must, is_causal=True),
    case("causal-256", (2, 700, 700, 4, 2, 256), gpu, must, is_causal=True),
    case("few-key-heads", (1, 1500, 1500, 24, 2, 64), gpu, is_causal=True),
    case("one-wide-key-head", (2, 700, 700, 8, 1, 200, 136), gpu, is_causal=True),
    case("full-float16", (2, 333, 777, 4, 4, 128), gpu, dtype=jnp.float16),
    case("more-queries-than-keys", (2, 600, 200, 4, 1, 64), gpu, is_causal=True),
    case("window", (2, 900, 1300, 4, 2, 96), gpu, is_causal=True, window=300),
    case("unlike-heads", (3, 130, 450, 2, 2, 8, 256), gpu, window=70, kv_lengths=np.array([450, 60, 300])),
    case("packed-64", (2, 1000, 1000, 8, 2, 64), gpu, must, is_causal=True, segment_ids=PACKED),
    case("packed-128", (2, 1000, 1000, 4, 2, 128), gpu, segment_ids=PACKED),
    case("scattered-ids", (2, 500, 500, 2, 1, 256), gpu, is_causal=True, segment_ids=SCATTERED),
    case("right-padded", (4, 900, 900, 4, 2, 128), gpu, must, is_causal=True, kv_lengths=LENGTHS),
    case("right-padded-window", (4, 900, 900, 4, 2, 64), gpu, window=200, kv_lengths=LENGTHS),
    case("cache", (4, 200, 900, 4, 2, 128), gpu, is_causal=True, kv_lengths=LENGTHS),
]


def errors_over_plain_jaxs(sizes, dtype, options):
    """Of the output and the three gradients, against float64. Ours get NaN in every slot that is unused."""
    skip_if_too_wide(*sizes[5:])
    args, mask = inputs(*sizes, dtype=dtype), seen(*sizes[:3], **options)
    scale = options.get("scale", sizes[5] ** -0.5)
    plain = jax.jit(lambda mask, *args: with_gradients(functools.partial(textbook, mask, scale), *args))
    with jax.enable_x64():
        want = jax.device_get(plain(mask, *(x.astype(np.float64) for x in args)))
    theirs = list(map(error, plain(mask, *args), want))

    args[0][~mask.any(2)] = args[1][~mask.any(1)] = args[2][~mask.any(1)] = np.nan
    got = program(**options)(*args)
    assert [x.dtype for x in got] == [dtype] * 4
    return np.divide(list(map(error, got, want)), theirs)


@pytest.mark.parametrize(("sizes", "dtype", "options"), CASES)
def test_errors_are_within_twice_plain_jaxs_and_unused_slots_are_inert(sizes, dtype, options):
    np.testing.assert_array_less(errors_over_plain_jaxs(sizes, dtype, options), 2)


@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        case("bfloat16", (1, 64, 384, 1, 1, 64), must, scale=8.0),
        case("float16", (2, 600, 600, 4, 2, 128), gpu, dtype=jnp.float16, scale=0.7, is_causal=True),
        case("long", (1, 500, 4096, 4, 2, 64), gpu, scale=2.0),
        case("wide", (2, 300, 300, 2, 2, 256), gpu, scale=1.0, is_causal=True),
    ],
)
def test_peaked_scores_that_outgrow_the_first_blocks_stay_as_accurate(sizes, dtype, options):
    """dQ and dK are here small differences. From the rounded output alone, their error would treble."""
    np.testing.assert_array_less(errors_over_plain_jaxs(sizes, dtype, options), 2)


def test_copies_of_a_key_head_add_up_to_its_gradient(monkeypatch):
    monkeypatch.setattr(work_order, "key_copies", lambda *_: 2)
    np.testing.assert_array_less(errors_over_plain_jaxs((1, 9, 11, 4, 2, 8), jnp.bfloat16, {}), 2)


def test_copies_of_a_key_head_are_summed_in_float32(monkeypatch):
    """Either copy's gradient is too large for float16."""
    monkeypatch.setattr(work_order, "key_copies", lambda *_: 2)
    q, k = np.zeros((1, 2, 4, 1), np.float16), np.zeros((1, 2, 1, 1), np.float16)
    dv = program()(q, k, k, q + np.float16([40000, 40000, -32000, -32000])[:, None])[3]
    np.testing.assert_array_equal(dv, 16000)


@also_interpreted("sm_80")
def test_the_interpreter_catches_a_key_block_that_adds_to_dq_out_of_order(monkeypatch, kernel_arch):
    """Three key blocks share one tile of dQ, which they sum through its semaphore."""
    in_order, order = work_order.for_backward, np.int32([1, 0, 2])
    monkeypatch.setattr(work_order, "for_backward", lambda *a: in_order(*a)._replace(order=order))
    q, k, v, _ = inputs(1, 8, 300, 1, 1, 8)
    stats, low_bits = np.zeros((1, 1, 2, 8), np.float32), np.zeros((1, 1, 8, 16), np.int16)
    kernel = Sm90Backward if kernel_arch == "sm_90" else Sm80Backward

    def gradients(q, k, v):
        statistics = preprocess(q, stats, low_bits, q, None, 1.0, kernel.config_for(64, Mods()).queries)
        return backward.backward(kernel, q, k, v, q, statistics, scale=1.0, is_causal=False)

    with pytest.raises(xt.testing.KernelError, match=r"Deadlock: .* semaphore 0 to be 1"):
        xt.testing.interpret(gradients, q, k, v)


@gpu
def test_a_length_off_a_tile_gives_no_nan():
    q, k, v, _ = inputs(1, 129, 129, 1, 1, 64)
    out = xt.attention(q, k, np.ones_like(v), is_causal=True)
    np.testing.assert_allclose(np.asarray(out, np.float32), 1, atol=2**-7)


def test_one_query_lines_up_with_the_last_valid_key_and_no_keys_give_zeros():
    """Values `[1, 2, 3]`; `[2, NaN]` with one valid; and none valid."""
    q = np.float16([0, 0, np.nan]).reshape(3, 1, 1, 1)
    v = np.float16([[1, 2, 3], [2, np.nan, np.nan], [np.nan] * 3]).reshape(3, 3, 1, 1)
    results = program(is_causal=True, kv_lengths=np.array([3, 1, 0]))(q, v, v, np.full_like(q, 3))
    out, dq, dk, dv = (np.reshape(x, (3, -1)) for x in results)
    np.testing.assert_array_equal(out, [[2], [2], [0]])
    np.testing.assert_array_equal(dq, [[2], [0], [0]])
    np.testing.assert_array_equal(dk, 0)
    np.testing.assert_allclose(dv, [[1, 1, 1], [3, 0, 0], [0, 0, 0]], rtol=2**-10)


@pytest.mark.parametrize("scale", [1e-50, pytest.param(0.0, marks=gpu)])
def test_a_scale_that_is_0_in_float32_averages_the_values_in_sight(scale):
    v = np.float16([1, 3, 8]).reshape(1, 3, 1, 1)
    out, dq, dk, dv = map(np.ravel, program(is_causal=True, scale=scale)(v, v, v, np.full_like(v, 6)))
    np.testing.assert_allclose([out, dq, dk, dv], [[1, 2, 4], [0] * 3, [0] * 3, [11, 5, 2]], rtol=2**-10)


@gpu
def test_packed_documents_give_what_each_gives_alone():
    lengths = (190, 450)
    args = inputs(1, sum(lengths), sum(lengths), 4, 2, 64)
    together = program(is_causal=True, segment_ids=documents(list(enumerate(lengths))))(*args)
    apart = map(program(is_causal=True), *(np.split(x, lengths[:1], axis=1) for x in args))
    for got, *pieces in zip(together, *apart, strict=True):
        assert error(got, np.concatenate(pieces, axis=1, dtype=np.float64)) < 2**-8  # other blocks round anew


@gpu
@must
@pytest.mark.parametrize("sizes", [(4, 2048, 2048, 8, 4, 128), (1, 4000, 4000, 6, 2, 64)], ids=str)
def test_gradients_repeat_to_the_bit(sizes):
    """With more work tiles than SMs, and then fewer, and up to 32 terms in each sum of dQ."""
    args, run = jax.device_put(inputs(*sizes)), program(is_causal=True)
    first, is_same = run(*args), jax.jit(lambda a, b: jnp.stack(list(map(jnp.array_equal, a, b))).all())
    assert all(is_same(run(*args), first) for _ in range(30))


@gpu
def test_launches_in_a_loop_inherit_nothing_from_one_another():
    """Each iteration has inputs of its own, and reuses the buffers of the counter and the semaphores."""
    iterations, run = [x[:, None] for x in inputs(3, 640, 640, 4, 2, 64)], program(is_causal=True)
    looped = jax.jit(lambda *iterations: jax.lax.map(lambda args: run(*args), iterations))(*iterations)
    for got, *alone in zip(looped, *map(run, *iterations), strict=True):
        np.testing.assert_array_equal(np.float32(got), np.float32(alone))


@gpu
def test_offsets_do_not_wrap_past_2_to_the_31(monkeypatch):
    """The last of 8193 rows, the others being zeros, gives the bits that it gives alone."""
    monkeypatch.setattr(work_order, "key_copies", lambda *_: 1)  # Or a lone row would sum its heads in parts.
    q, k, v, _ = inputs(1, 256, 256, 8, 1, 128)
    run = program(is_causal=True)

    @jax.jit
    def last_of_many(*row):
        q, k, v = (jnp.pad(x, [(8192, 0), (0, 0), (0, 0), (0, 0)]) for x in row)
        return [x[-1:] for x in run(q, k, v, q)]

    assert all(map(np.array_equal, last_of_many(q, k, v), run(q, k, v, q)))


@pytest.mark.lowering
@pytest.mark.parametrize(("dim", "is_masked"), [(64, False), (128, True), (256, True)])
def test_both_kernels_lower_for_hopper(dim, is_masked):
    masks = dict(segment_ids=PACKED, kv_lengths=np.array([900, 1000]), window=200) if is_masked else {}
    with xt.implementation("pallas"), jax.enable_x64(is_masked):
        lowered = xt.testing.lower_for_hopper(
            program(is_causal=True, **masks), *inputs(2, 1000, 1000, 4, 2, dim)
        )
    assert "attention_backward" in lowered.as_text()
