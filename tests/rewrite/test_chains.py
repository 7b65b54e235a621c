"""Chains must give what the same layers give in launches of their own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from xtrain_jax.ops.norm import post_norm
from xtrain_jax.rewrite.chains import chained

gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


def inputs(rows, width, hidden, dim, bits=16, layers=1):
    random = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return jnp.asarray(scale * random.normal(size=shape), jnp.bfloat16)

    def matrix(k, n):
        w = normal(k, n, scale=k**-0.5)
        if bits == 16:
            return xt.Queued(w.T, transposed=True)
        return xt.quantize(w, bits=bits, group_size=32 if bits == 4 else None)

    shapes = (2 * dim, width), (width, 2 * hidden), (hidden, width), (width, 4 * dim)
    weights = [
        (*(matrix(*shape) for shape in shapes), 1 + normal(width, scale=0.1), 1 + normal(dim, scale=0.1))
        for _ in range(layers)
    ]
    return normal(rows, 1, width), normal(rows, 1, 2 * dim), weights


def step(norms_after, x, y, weights):
    """A sum of the heads stands for attention."""
    stream, positions = xt.Stream.of(x), 100 + jnp.arange(len(x))[:, None]
    for out, gate_up, down, qkv, gain, head_gain in weights:
        norms = dict(q_norm=head_gain, k_norm=head_gain) if norms_after else {}
        stream = xt.linear(y, out, gain, residual=stream)
        if norms_after:
            branch = xt.norm_mlp(stream, gain, gate_up, down, residual=False).values
            stream = xt.Stream.of(post_norm(branch, stream.values, gain, None, eps=0.1, subtract_mean=False))
        else:
            stream = xt.norm_mlp(stream, gain, gate_up, down)
        (q, k, v), stream = xt.norm_qkv(stream, gain, qkv, positions, heads=2, kv_heads=1, **norms)
        y = (q + k + v).reshape(y.shape)
    return stream.values, y


@pytest.mark.parametrize(
    ("norms_after", "sizes"),
    [
        (True, (1, 32, 16, 64, 16, 2)),
        (False, (3, 40, 16, 32, 8)),
        gpu(True, (1, 1024, 3072, 128, 16, 6)),
        gpu(False, (1, 584, 1552, 64, 4, 3)),
        gpu(True, (1, 1024, 3072, 64, 8, 3)),
        gpu(True, (7, 576, 1536, 256, 16, 3)),
    ],
)
def test_consecutive_layers_take_one_launch(kernel_route, norms_after, sizes):
    args, plain = inputs(*sizes), functools.partial(step, norms_after)
    together = jax.jit(lambda *args: chained(lambda: plain(*args)))
    calls = [entry.op for entry in xt.explain(together, *args) for _ in range(entry.calls)]
    assert calls == ["chain of thin layers"] * len(args[2])
    with xt.implementation("xla"):
        want = jax.jit(plain)(*args)
    for y, expected in zip(got := together(*args), want, strict=True):
        np.testing.assert_allclose(np.float32(y), np.float32(expected), atol=0.03 * abs(expected).max())
    if kernel_route != "interpret":
        for _ in range(200):
            jax.tree.map(np.testing.assert_array_equal, together(*args), got)
