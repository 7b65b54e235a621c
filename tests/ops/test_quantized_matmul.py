import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from pallas_kernels.formulas import int_packing
from pallas_kernels.gemm.quantized import matmul
from pallas_kernels.gemm.quantized.heuristics import QuantizedPlan
from tests.support.quantized_inputs import grouped, packed

bf16, f16, f32 = jnp.bfloat16, jnp.float16, jnp.float32
gpu = functools.partial(pytest.param, marks=[pytest.mark.gpu, pytest.mark.must])

# Of the largest entry. A 16-bit result is rounded once, and may come from weights that are rounded too.
TOLERANCE = {"bfloat16": 7e-3, "float16": 1e-3, "float32": 2e-6, "float64": 1e-14}


def normal(shape, dtype=f32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def assert_close(got, want, dtype=f32):
    assert (got.shape, got.dtype) == (want.shape, dtype)
    np.testing.assert_allclose(
        np.float64(got), want, rtol=0, atol=TOLERANCE[got.dtype.name] * abs(want).max()
    )


@pytest.mark.must
def test_float32_by_packed_int4_at_full_size(route):
    x = np.random.default_rng(0).uniform(-1, 1, (7, 6144)).astype(f32)
    outputs = 256 if route == "interpret" else 2048  # The interpreter takes a second for each hundred.
    w, matrix = packed(6144, outputs)
    got, want = np.asarray(xt.matmul(x, w)), np.float64(x) @ matrix
    assert (abs(got - want) / np.maximum(1, abs(want))).max() < 2e-5
    assert len(np.unique(got, axis=1).T) == outputs
    if route != "interpret":
        np.testing.assert_array_equal(xt.matmul(jax.device_put(x), w), got)


@pytest.mark.parametrize(
    ("rows", "k", "n", "bits", "group", "dtype", "out"),
    [
        (1, 1, 1, 4, 64, bf16, bf16),
        (9, 201, 70, 8, 128, f16, f16),
        (70, 129, 72, 4, 48, bf16, bf16),
        (5, 97, 33, 8, 32, f32, f32),
        (3, 130, 64, 4, None, bf16, f32),
        gpu(16, 4096, 4096, 4, 64, bf16, bf16),
        gpu(31, 1001, 36871, 8, None, bf16, bf16),
        gpu(2049, 1100, 4104, 4, 128, f16, f16),
        gpu(300, 2050, 1027, 4, 64, f32, f32),
    ],
)
def test_matmul_and_gradient_match_float64(route, rows, k, n, bits, group, dtype, out):
    (w, matrix), x, cotangent = (
        grouped(k, n, bits, group),
        normal((rows, k), dtype),
        normal((rows, n), out, 1),
    )

    @jax.jit
    def both(x, w, cotangent):
        y, pull = jax.vjp(lambda x: xt.matmul(x, w, preferred_element_type=out), x)
        return y, *pull(cotangent)

    y, dx = both(x, w, cotangent)
    assert_close(y, np.float64(x) @ matrix, out)
    assert_close(dx, np.float64(cotangent) @ matrix.T, dtype)


def run_plan(plan, transposed, x, w):
    weights = int_packing.PackedInts(w.codes, w.scales, w.group_size)
    return matmul.QuantizedGemm(x, weights, w.shape[not transposed], transposed, x.dtype).run(plan)


@pytest.mark.parametrize(
    ("plan", "rows", "inputs", "outputs", "group", "transposed"),
    [
        (QuantizedPlan(8, 4, k_blocks=4), 7, 520, 300, 128, False),
        (QuantizedPlan(16, 2, k_slices=2, k_blocks=1), 17, 260, 130, 64, False),
        (QuantizedPlan(8, 1, k_slices=2, k_splits=2), 1, 770, 64, None, False),
        (QuantizedPlan(64, 2, k_blocks=1, k_splits=2), 40, 128, 128, 32, True),
        (QuantizedPlan(128, 2, k_blocks=1), 130, 130, 136, 16, True),
        (QuantizedPlan(8, 3, k_blocks=1), 5, 64, 390, 128, True),  # The second tile starts inside a group.
        gpu(QuantizedPlan(16, 1, k_slices=4, k_splits=3), 16, 6144, 2048, 64, False),
        gpu(QuantizedPlan(32, 1, k_slices=4, k_blocks=1), 32, 1000, 20001, 256, True),
        gpu(QuantizedPlan(128, 2, k_splits=2), 500, 2048, 2040, 64, False),
        gpu(QuantizedPlan(256, 2, k_blocks=1), 2100, 4096, 4099, 32, False),
        gpu(QuantizedPlan(192, 3, k_blocks=1), 2100, 4096, 4104, 128, True),
    ],
    ids=lambda value: (
        "-".join(map(str, dataclasses.astuple(value))) if isinstance(value, QuantizedPlan) else None
    ),
)
def test_every_kind_of_plan_is_right_and_repeatable(
    kernel_route, plan, rows, inputs, outputs, group, transposed
):
    w, matrix = grouped(*(inputs, outputs)[:: -1 if transposed else 1], group=group)
    x, run = normal((rows, inputs), bf16), functools.partial(run_plan, plan, transposed)
    if kernel_route == "interpret":
        got = xt.testing.interpret(run, x, w)
    else:
        run = jax.jit(run)
        np.testing.assert_array_equal(got := run(x, w), run(x, w))
    assert_close(got, np.float64(x) @ (matrix.T if transposed else matrix), bf16)


def test_float32_keeps_every_bit_unless_precision_says_less(kernel_route):
    w = xt.QuantizedArray.from_packed(np.uint8([[9]]), np.float32([1]), in_features=1)
    x = np.float32([1 + 2**-9 + 2**-23])
    assert xt.matmul(x, w) == x
    assert xt.matmul(x, w, precision="BF16_BF16_F32") == 1


@pytest.mark.parametrize(("rows", "k", "n"), [(0, 5, 3), (2, 0, 3), (2, 5, 0)])
def test_empty_axes(route, rows, k, n):
    w = xt.quantize(normal((k, n)))
    np.testing.assert_array_equal(xt.matmul(normal((rows, k)), w), np.zeros((rows, n), f32), strict=True)


def test_composes_with_vmap_scan_checkpoint_and_second_derivatives(kernel_route):
    (w, matrix), x = grouped(20, 20), normal((2, 3, 20))
    stack = jax.tree.map(lambda leaf: np.stack([leaf] * 2), w)

    def loss(x):
        layer = jax.checkpoint(lambda x, w: (jax.vmap(xt.matmul, (1, None), 1)(x, w), None))
        return (jax.lax.scan(layer, x, stack)[0] ** 2).sum() / 2

    gradient, curvature = jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (x,)))(x)
    want = np.float64(x) @ matrix @ matrix @ matrix.T @ matrix.T
    assert_close(gradient, want)
    assert_close(curvature, want)


def test_vmap_over_weights_and_transposed_operands(route):
    (w, matrix), x = grouped(20, 9), normal((9, 3))
    stack = dataclasses.replace(w, codes=np.stack([w.codes] * 2), scales=np.stack([w.scales, 2 * w.scales]))
    got = jax.vmap(lambda w: xt.matmul(x, w, transpose_a=True, transpose_b=True))(stack)
    assert_close(got, np.stack([x.T @ matrix.T, 2 * x.T @ matrix.T]))


def test_scales_have_a_gradient_too(route):
    (w, matrix), x = grouped(64, 64), normal((2, 64))
    got = jax.jit(jax.grad(lambda scales: xt.matmul(x, dataclasses.replace(w, scales=scales)).sum()))(
        w.scales
    )
    assert_close(got, (x @ matrix).sum(0) / np.float64(w.scales))


@pytest.mark.parametrize(("x_spec", "w_spec"), [(jax.P(), jax.P(None, "d")), (jax.P(None, "d"), jax.P("d"))])
def test_sharded_weights_are_never_gathered(route, x_spec, w_spec):
    if len(jax.devices()) < 2:
        pytest.skip("needs two devices")
    x, dense = normal((3, 128)), normal((128, 128), seed=1)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices()[:2])):
        w = xt.quantize(jax.device_put(dense, w_spec))
        f = jax.jit(jax.value_and_grad(lambda x, w: xt.matmul(x, w).sum()))
        compiled = f.lower(placed := jax.device_put(x, x_spec), w).compile()
        (total, dx), matrix = compiled(placed, w), np.float64(w.dequantize())
    assert all(leaf.addressable_shards[0].data.size == leaf.size // 2 for leaf in jax.tree.leaves(w))
    assert route == "interpret" or "all-gather" not in compiled.as_text()
    np.testing.assert_allclose(total, (x @ matrix).sum(), rtol=1e-4)
    assert_close(dx, np.ones((3, 128)) @ matrix.T)


def test_float64_and_odd_groups_go_to_xla_and_say_so(x64):
    (w, matrix), x = grouped(50, 9, group=10), normal((2, 50), np.float64)
    assert_close(xt.matmul(x, w), x @ matrix, np.float64)
    with target.assume(target.H100):
        assert "only bfloat16" in str(xt.explain(xt.matmul, x, w))
        assert "multiple of 16" in str(xt.explain(xt.matmul, np.float32(x), w))


def test_errors_show_the_way_out():
    w, _ = grouped(20, 9)
    with pytest.raises(ValueError, match=r"9 columns of a but 20 rows.*transpose_b"):
        xt.matmul(normal((2, 9)), w)
    with pytest.raises(TypeError, match="only b quantised"):
        xt.matmul(w, normal((9, 2)))
    with pytest.raises(ValueError, match=r"\(1, 20, 9\).*vmap"):
        xt.matmul(normal((2, 20)), jax.tree.map(lambda leaf: leaf[None], w))


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("rows", "k", "n", "bits", "group", "dtype"),
    [(16, 6144, 2048, 4, None, bf16), (4096, 4096, 4099, 8, 32, f16), (7, 1001, 28672, 4, 64, f32)],
)
def test_kernels_lower_for_hopper(rows, k, n, bits, group, dtype):
    quantize = functools.partial(xt.quantize, bits=bits, group_size=group)
    x, w = jax.ShapeDtypeStruct((rows, k), dtype), jax.eval_shape(quantize, jax.ShapeDtypeStruct((k, n), f32))
    with xt.implementation("pallas"):
        xt.testing.lower_for_hopper(jax.value_and_grad(lambda x, w: xt.matmul(x, w).sum()), x, w)


@pytest.mark.parametrize("out", [bf16, f32])
def test_the_reference_takes_strict_dtype_promotion(out):
    (w, matrix), x = grouped(20, 9), normal((2, 20), bf16)
    with jax.numpy_dtype_promotion("strict"), xt.implementation("xla"):
        got = xt.matmul(x, w, preferred_element_type=out)
    assert_close(got, np.float64(x) @ matrix, out)
