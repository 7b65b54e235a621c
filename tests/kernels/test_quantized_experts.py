"""The kernels for stacks of quantised matrices. What no result uses is NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from tests.support.quantized_inputs import grouped

bf16, f16 = jnp.bfloat16, jnp.float16
gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


def stack(factors, k, n, bits, group):
    """One matrix times each of `factors`, quantised and in float64."""
    w, matrix = grouped(k, n, bits, group)
    factors = np.float32(factors)[:, None, None]
    codes = np.broadcast_to(w.codes, (len(factors), *w.codes.shape))
    return xt.QuantizedArray(codes, factors * np.asarray(w.scales), group, w.padding), factors * matrix


def assert_close(got, want, share):
    np.testing.assert_allclose(np.float64(got), want, rtol=0, atol=share * abs(want).max())


@pytest.mark.parametrize(
    ("sizes", "k", "n", "bits", "group", "transposed", "dtype"),
    [
        ([0, 3, 2], 20, 9, 4, None, False, bf16),
        gpu([0, 65, 1, 0, 130, 7], 1001, 1030, 4, 32, False, bf16),
        gpu([5, 0, 90], 128, 320, 4, 64, False, bf16),  # a tile with whole blocks of 64 columns past the edge
        gpu([0, 700, 129, 0, 256], 520, 2001, 8, 128, True, f16),
    ],
    ids=str,
)
def test_each_group_takes_its_own_weights(kernel_route, sizes, k, n, bits, group, transposed, dtype):
    w, matrices = stack([i + 1 if size else np.nan for i, size in enumerate(sizes)], k, n, bits, group)
    x = np.random.default_rng(0).normal(size=(sum(sizes) + 2, n if transposed else k)).astype(dtype)
    x[-2:] = np.nan
    got = xt.grouped_matmul(x, w, np.int32(sizes), transpose_w=transposed)
    groups = np.split(np.float64(x), np.cumsum(sizes))[:-1]
    want = [rows @ (m.T if transposed else m) for rows, m in zip(groups, matrices, strict=True)]
    assert_close(got, np.pad(np.concatenate(want), [(0, 2), (0, 0)]), 7e-3)


@pytest.mark.parametrize(
    ("ids", "d", "f", "bits", "group"),
    [
        ([[2, -1], [2, 1]], 16, 9, 4, 64),
        gpu([[3, 1, 1, 9]], 2000, 770, 4, 32),
        gpu(np.random.default_rng(0).integers(1, 6, (13, 3)), 1030, 2001, 8, None),
    ],
    ids=["two", "one", "thirteen"],
)
def test_a_few_tokens_read_only_their_experts(kernel_route, ids, d, f, bits, group):
    random, ids, factors = np.random.default_rng(0), np.int32(ids), np.float32([np.nan, 1, -2, 0.5, 3]) / 8
    shapes = (factors, d, f), (factors[[0, 2, 1, 4, 3]], d, f), (factors, f, d)
    stacks, (gate, up, down) = zip(*(stack(*shape, bits, group) for shape in shapes), strict=True)
    x, weights = random.normal(size=(len(ids), d)).astype(bf16), random.random(ids.shape, np.float32)
    want = np.zeros(x.shape)
    for (token, slot), e in np.ndenumerate(ids):
        if 0 <= e < len(factors):
            gates, ups = np.float64(x[token]) @ gate[e], np.float64(x[token]) @ up[e]
            want[token] += weights[token, slot] * (gates / (1 + np.exp(-gates)) * ups) @ down[e]
    assert_close(xt.moe(x, ids, weights, *stacks), want, 1e-2)


@pytest.mark.lowering
@pytest.mark.parametrize("tokens", [4, 400])
def test_the_kernels_lower_for_hopper(tokens):
    w = jax.eval_shape(jax.vmap(xt.quantize), jax.ShapeDtypeStruct((4, 512, 512), bf16))
    x, ids = np.zeros((tokens, 512), bf16), np.zeros((tokens, 2), np.int32)
    with xt.implementation("pallas"):
        xt.testing.lower_for_hopper(xt.moe, x, ids, np.float32(ids), w, w, w)
