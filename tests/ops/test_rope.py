"""RoPE against complex multiplication in float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from tests.support.rowwise_checks import assert_close, on_gpu, precision, random, value_and_vjp


def oracle(
    x, positions, *, pairing="half", offset=0, rotary_dim=None, theta=1e4, frequencies=None, transposed=False
):
    x = np.array(x, np.float64)
    j = np.arange((rotary_dim or x.shape[-1] - offset) // 2 if frequencies is None else len(frequencies))
    frequencies = theta ** (-j / len(j)) if frequencies is None else np.float64(frequencies)
    phase = np.exp(1j * np.float64(positions)[..., None, None] * frequencies)
    halves, adjacent = (offset + j, offset + len(j) + j), (offset + 2 * j, offset + 2 * j + 1)
    source, destination = (
        halves if pairing == "half" else adjacent,
        adjacent if pairing == "interleaved" else halves,
    )
    if transposed:
        source, destination, phase = destination, source, phase.conj()
    rotated = (x[..., source[0]] + 1j * x[..., source[1]]) * phase
    x[..., destination[0]], x[..., destination[1]] = rotated.real, rotated.imag
    return x


def check(shape, positions, dtype=jnp.float32, **options):
    x, cotangent = random(0, shape, dtype), random(1, shape, dtype)
    y, (dx,) = value_and_vjp(lambda x: xt.rope(x, positions, **options), (x,), cotangent)
    want = oracle(x, positions, **options), oracle(cotangent, positions, transposed=True, **options)
    assert_close((y, dx), want, dtype)


def check_qkv(tokens, heads, kv_heads, dim, dtype=jnp.float32, **options):
    qkv, cotangent = (random(i, (tokens, heads + 2 * kv_heads, dim), dtype) for i in range(2))
    positions, cuts = np.arange(tokens) + 5, (heads, heads + kv_heads)
    results, (dqkv,) = value_and_vjp(
        lambda x: xt.rope_qkv(x, positions, kv_heads=kv_heads, **options),
        (qkv,),
        tuple(np.split(cotangent, cuts, 1)),
    )
    want, dwant = oracle(qkv, positions, **options), oracle(cotangent, positions, transposed=True, **options)
    want[:, cuts[1] :], dwant[:, cuts[1] :] = qkv[:, cuts[1] :], cotangent[:, cuts[1] :]
    assert_close((*results, dqkv), (*np.split(want, cuts, 1), dwant), dtype)


@pytest.mark.must
@pytest.mark.parametrize("heads", [4, on_gpu(1)])
def test_the_last_64_of_192_rotate_and_the_rest_keep_their_bits(route, heads):
    x, positions = random(0, (7, heads, 192)), 17 * np.arange(7) + 3
    x[0, 0, :3] = np.array([0x7FC12345, 0x80000000, 1], np.uint32).view(np.float32)  # a NaN, −0, a subnormal
    options = dict(pairing="interleaved_to_half", offset=128, rotary_dim=64)
    y, want = np.asarray(xt.rope(x, positions, **options)), oracle(x, positions, **options)[..., 128:]
    assert np.max(np.abs(y[..., 128:] - want) / np.maximum(1, np.abs(want))) < 3e-4
    np.testing.assert_array_equal(y[..., :128].view(np.uint32), x[..., :128].view(np.uint32))


@pytest.mark.parametrize(
    ("dtype", "pairing"),
    [
        (jnp.bfloat16, "half"),
        on_gpu(jnp.float16, "interleaved"),
        on_gpu(jnp.float32, "interleaved_to_half"),
        (jnp.float64, "interleaved"),
    ],
)
def test_every_dtype_keeps_its_precision(route, dtype, pairing):
    with precision(dtype):
        check((2, 5, 2, 32), np.arange(10).reshape(2, 5) * 31 - 40, dtype, pairing=pairing, theta=5e5)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        pytest.param((3, 2, 10), dict(offset=1, rotary_dim=6, pairing="interleaved"), id="unaligned slice"),
        pytest.param((2, 2, 200), dict(offset=4, rotary_dim=2), id="one pair of a long head"),
        pytest.param((2, 1, 1100), dict(offset=8, rotary_dim=1040), id="more pairs than a block"),
        on_gpu((70, 6, 48), dict(pairing="interleaved_to_half"), id="several heads together"),
    ],
)
def test_any_slice_of_any_head_rotates(route, shape, options):
    check(shape, np.arange(shape[0]) + 1, **options)


def test_one_row_of_positions_serves_a_batch(route):
    check((3, 2, 1, 4), np.array([7, 300], np.uint16))


def test_fractional_positions_are_not_rounded(route):
    check((4, 1, 8), [0.25, -3.5, 1000.75, 131072.5])


@pytest.mark.must
def test_bfloat16_rotates_by_the_right_angle_at_position_257(route):
    y = xt.rope(jnp.array([[[1, 0]]], jnp.bfloat16), jnp.array([257]))
    np.testing.assert_allclose(np.float32(y).ravel(), [0.819, -0.573], atol=4e-3)


@pytest.mark.parametrize("x64", [pytest.param(False, marks=pytest.mark.must), True])
def test_float32_keeps_its_precision_at_far_positions(route, x64):
    with jax.enable_x64(x64):
        check((4, 1, 128), np.array([131071, 131072, -131072, 2**24 + 1]))


def test_frequencies_from_numpy_keep_float64_precision(route):
    check((2, 1, 16), np.array([3, 131072]), frequencies=np.array([7.1, 1 / 3, -0.01]), offset=2)


def test_traced_frequencies_are_exact_at_far_positions_and_have_gradients(route):
    x, cotangent, frequencies = (
        random(0, (3, 2, 8)),
        random(1, (3, 2, 8)),
        np.float32([7.1, 0.9, 0.013, -1e-4]),
    )
    positions = np.float32([2, 77.5, 131072])
    y, (_, dpositions, dfrequencies) = value_and_vjp(
        lambda x, p, f: xt.rope(x, p, frequencies=f), (x, positions, frequencies), cotangent
    )
    want = oracle(x, positions, frequencies=frequencies)
    dangle = (cotangent[..., 4:] * want[..., :4] - cotangent[..., :4] * want[..., 4:]).sum(1)
    assert_close((y, dpositions, dfrequencies), (want, dangle @ frequencies, positions @ dangle), jnp.float32)


def test_one_qkv_array_is_split_and_its_gradient_joined(route):
    check_qkv(40, 4, 2, 64, pairing="interleaved_to_half", offset=8)


@pytest.mark.gpu
@pytest.mark.must
def test_a_qkv_array_that_fills_the_gpu_is_right(kernel_route):
    check_qkv(4099, 9, 3, 64, jnp.bfloat16)


@pytest.mark.gpu
def test_a_slice_of_an_input_that_fills_the_gpu_is_right(kernel_route):
    check(
        (2, 1025, 8, 192), np.arange(1025) * 128, jnp.float16, pairing="interleaved", offset=64, rotary_dim=96
    )


@pytest.mark.parametrize(
    ("shape", "rotary_dim"), [((0, 2, 4), 4), ((2, 0, 4), 4), ((2, 2, 0), 0), ((2, 2, 3), 0)]
)
def test_nothing_to_rotate_leaves_the_input_as_it_is(route, shape, rotary_dim):
    x = random(0, shape)
    np.testing.assert_array_equal(xt.rope(x, np.arange(shape[0]), rotary_dim=rotary_dim), x, strict=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(x=np.ones((3, 8))), r"x must be \[..., seq, heads, dim\]; got \(3, 8\)"),
        (dict(positions=np.arange(4)), r"positions must broadcast to \(3,\).*got \(4,\)"),
        (dict(pairing="neox"), "pairing must be one of .*got 'neox'"),
        (dict(rotary_dim=3), "rotary_dim must be even.*rotary_dim=3"),
        (dict(offset=4, rotary_dim=6), "head of 8; got offset=4 and rotary_dim=6"),
        (dict(offset=-2), "got offset=-2"),
        (dict(theta=0.0), "theta must be positive"),
        (dict(rotary_dim=8, frequencies=[1.0]), "needs 4 frequencies; got 1"),
        (dict(frequencies=np.ones((2, 2))), r"frequencies must be a vector.*\(2, 2\)"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        xt.rope(**dict(x=np.ones((3, 2, 8)), positions=np.arange(3)) | changes)


def test_a_traced_theta_is_pointed_to_frequencies():
    with pytest.raises(TypeError, match=r"theta must be a constant.*frequencies="):
        jax.jit(lambda theta: xt.rope(np.ones((2, 1, 4)), [0, 1], theta=theta))(1e4)


def test_kv_heads_must_leave_some_for_q():
    with pytest.raises(ValueError, match=r"the 4 heads of qkv.*got kv_heads=2"):
        xt.rope_qkv(np.ones((3, 4, 8)), np.arange(3), kv_heads=2)


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("dtype", "positions", "arch", "options"),
    [
        (jnp.bfloat16, jnp.int32, "sm_90", {}),
        (jnp.float16, jnp.float32, "sm_80", dict(pairing="interleaved", offset=1, rotary_dim=6)),
        (jnp.float32, jnp.uint32, "sm_120", dict(pairing="interleaved_to_half", offset=32)),
        (jnp.float64, jnp.int64, "sm_90", dict(pairing="interleaved")),
    ],
)
def test_qkv_is_one_kernel_each_way(dtype, positions, arch, options):
    def both(qkv, positions):
        results, pull = jax.vjp(
            functools.partial(xt.rope_qkv, positions=positions, kv_heads=4, **options), qkv
        )
        return pull(results)

    with precision(dtype), xt.implementation("pallas"):
        args = jax.ShapeDtypeStruct((8192, 16, 64), dtype), jax.ShapeDtypeStruct((8192,), positions)
        program = xt.testing.lower_for_hopper(both, *args, arch=arch).as_text()
    assert program.count("custom_call @mosaic_gpu") == 2
    assert not any(f"stablehlo.{op}" in program for op in ("slice", "concatenate", "pad"))
