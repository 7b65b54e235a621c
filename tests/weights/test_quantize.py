import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def squared_errors(w, rounded, group):
    return np.square(np.float64(rounded) - w).reshape(-1, group, w.shape[1]).sum(1)


@pytest.mark.parametrize(("bits", "group", "gain"), [(4, 64, 0.8), (4, None, 0.6), (8, 64, 0.92)])
def test_scales_beat_the_largest_magnitude_and_come_near_the_best(bits, group, gain):
    w, top = normal(1024, 8), 2 ** (bits - 1)
    size = group or len(w)
    largest = abs(w).reshape(-1, size, 8).max(1).repeat(size, 0)

    def errors_with(scales):
        return squared_errors(w, np.clip(np.rint(w / scales), -top, top - 1) * scales, size)

    ours = squared_errors(w, xt.quantize(w, bits=bits, group_size=group).dequantize(), size)
    naive = errors_with(largest / (top - 1))
    reaches = np.linspace(top - 1, 2.5 * top, 300)
    best = np.min([errors_with(sign * largest / reach) for reach in reaches for sign in (1, -1)], axis=0)
    assert (ours <= naive * 1.001).all()
    assert ours.sum() < gain * naive.sum()
    assert ours.sum() < 1.1 * best.sum()


@pytest.mark.parametrize(("bits", "k", "group"), [(4, 131, 64), (8, 67, 20), (4, 1, None)])
def test_weights_on_the_grid_survive(bits, k, group):
    random, top = np.random.default_rng(0), 2 ** (bits - 1)
    integers = random.integers(-top, top, (k, 70))
    integers[:: group or k] = -top
    w = np.float32(integers * random.uniform(-2, 2, (k, 70))[np.arange(k) // (group or k)])
    quantized = xt.quantize(w, bits=bits, group_size=group)
    assert (quantized.shape, quantized.bits) == (w.shape, bits)
    np.testing.assert_allclose(quantized.dequantize(), w, rtol=2e-6)  # A GPU divides to two ulps.


def test_zeros_extremes_and_nan_keep_to_their_own_groups():
    w = normal(128, 4) * np.float32([[0, 1e-30, 1e30, 1]])
    w[3, 3], w[3, 2] = np.nan, np.inf
    got = np.array(xt.quantize(w).dequantize())
    assert np.isnan(got[:64, 2:]).all()
    got[:64, 2:] = w[:64, 2:] = 0
    assert (abs(got - w) <= 0.25 * abs(w).max(0)).all()


@pytest.mark.parametrize("k", [6, 129])
def test_from_packed_reads_low_nibbles_first_and_ignores_a_spare_one(k):
    codes = np.random.default_rng(0).integers(0, 256, (5, (k + 1) // 2), np.uint8)
    scales = normal(5)
    want = [[((int(codes[j, i // 2]) >> i % 2 * 4) % 16 - 8) * scales[j] for j in range(5)] for i in range(k)]
    np.testing.assert_array_equal(
        xt.QuantizedArray.from_packed(codes, scales, in_features=k).dequantize(), want
    )


def test_integers_come_back_clipped_to_their_bits():
    integers = np.random.default_rng(0).integers(-10, 10, (70, 3), np.int8)
    w = xt.QuantizedArray.from_integers(integers, np.ones((3, 3), np.float32), bits=4, group_size=32)
    np.testing.assert_array_equal(w.integers(), integers.clip(-8, 7), strict=True)


def test_storage_is_the_codes_and_a_float_for_each_group():
    w = jax.eval_shape(xt.quantize, jax.ShapeDtypeStruct((4096, 1024), jnp.bfloat16))
    assert 8 * w.nbytes / (4096 * 1024) == 4.5
    assert len(jax.tree.leaves(w)) == 2


def test_vmap_quantises_a_stack():
    w = normal(2, 70, 3)
    stack = jax.vmap(xt.quantize)(w)
    assert stack.shape == w.shape
    np.testing.assert_allclose(stack.dequantize()[1], xt.quantize(w[1]).dequantize(), rtol=1e-6)


BYTES = np.zeros((3, 2), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xt.quantize(normal(2, 2, 2)), r"float32\[2, 2, 2\].*vmap"),
        (lambda: xt.quantize(BYTES), "floats.*uint8"),
        (lambda: xt.quantize(normal(2, 2), bits=3), "bits.*got 3"),
        (lambda: xt.quantize(normal(2, 2), group_size=0), "group_size.*got 0"),
        (lambda: xt.QuantizedArray.from_packed(BYTES, normal(3), in_features=5), r"\[n, 3\].*uint8\[3, 2\]"),
        (lambda: xt.QuantizedArray.from_packed(BYTES, normal(2), in_features=4), r"\(3,\).*\(2,\)"),
        (lambda: xt.QuantizedArray.from_integers(BYTES, normal(1, 2), bits=4, group_size=None), "uint8"),
        (lambda: xt.QuantizedArray.from_integers([[1]], normal(1), bits=4, group_size=2), r"\(1, 1\)"),
    ],
)
def test_errors_say_what_was_received(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_wide_integers_are_clipped_and_do_not_wrap(x64):
    integers = np.int64([[2**32 + 1, 2**31, -(2**32)]])
    w = xt.QuantizedArray.from_integers(integers, np.ones((1, 3)), bits=4, group_size=None)
    assert w.integers().tolist() == [[7, 7, -8]]


def test_a_group_longer_than_k_costs_no_memory():
    w = np.float32([[-8, 0.5], [3, -0.25]])
    compiled = jax.jit(lambda w: xt.quantize(w, group_size=2**20).dequantize()).lower(w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20
    np.testing.assert_array_equal(compiled(w), w)


@pytest.mark.parametrize(
    ("shape", "spec", "message"),
    [
        ((128, 576), jax.P(None, "d"), "blocks of 64.*9 along axis 1"),
        ((384, 64), jax.P("d"), "groups of 128"),
    ],
)
def test_shards_that_cut_a_block_or_group_are_refused_with_the_way_out(shape, spec, message):
    if len(jax.devices()) < 2:
        pytest.skip("needs two devices")
    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices()[:2])):
        w = jax.device_put(np.ones(shape, np.float32), spec)
        with pytest.raises(ValueError, match=f"{message}.*2 devices.*jax.reshard"):
            xt.quantize(w, group_size=128)


@pytest.mark.parametrize("only_floats", [False, True])
def test_a_cast_of_its_leaves_is_refused_by_name(route, only_floats):
    def cast(leaf):
        return leaf if only_floats and leaf.dtype == jnp.uint16 else leaf.astype(jnp.bfloat16)

    x, w = jnp.ones((2, 64), jnp.bfloat16), jax.tree.map(cast, xt.quantize(normal(64, 64)))
    stack = jax.tree.map(lambda leaf: leaf[None], w)
    for use in (
        w.dequantize,
        lambda: xt.matmul(x, w),
        lambda: xt.linear(x, w, residual=x),
        lambda: xt.grouped_matmul(x, stack, jnp.array([2])),
        lambda: xt.moe(x, jnp.zeros((2, 1), int), jnp.ones((2, 1)), stack, stack, stack),
    ):
        with pytest.raises(
            TypeError, match=r"QuantizedArray must have uint16 codes and float32 scales.*bfloat16"
        ):
            use()
