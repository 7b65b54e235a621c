"""A stream's statistic never outlives its values."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xtrain_jax as xt


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.bfloat16)


def written():
    """A stream that a layer has measured. It has too many tokens for the decoding kernels."""
    return xt.linear(normal(0, 40, 64), normal(1, 64, 64) / 8, residual=xt.Stream.of(normal(2, 40, 64)))


CHANGES = {
    "scaled": lambda s: jax.tree.map(lambda leaf: 4 * leaf, s),
    "scaled by dtype": lambda s: jax.tree.map(lambda x: 4 * x if x.dtype == jnp.bfloat16 else x, s),
    "added": lambda s: jax.tree.map(jnp.add, s, s),
    "sliced": lambda s: jax.tree.map(lambda leaf: leaf[:, :8], s),
    "replaced": lambda s: dataclasses.replace(s, values=s.values + 1),
    "scanned": lambda s: lax.scan(lambda s, _: (xt.Stream.of(2 * s.values), None), s, length=2)[0],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_stream_is_measured_again(change):
    values, mean_square = CHANGES[change](written())
    np.testing.assert_allclose(mean_square, np.square(np.float64(values)).mean(-1), rtol=1e-5)


def test_the_kernels_norm_a_changed_stream_by_its_new_values(kernel_route):
    weights, stream = (jnp.ones(64, jnp.bfloat16), normal(3, 64, 128) / 8, normal(4, 64, 64) / 8), written()
    changed = CHANGES["scaled"](stream)
    assert [entry.op for entry in xt.explain(xt.norm_mlp, changed, *weights)] == ["norm_mlp"]
    np.testing.assert_array_equal(
        xt.norm_mlp(changed, *weights).values, xt.norm_mlp(4 * stream.values, *weights)
    )


def test_a_stream_that_goes_from_layer_to_layer_is_not_measured_again():
    def layers(x, w, keep):
        stream = keep(xt.linear(x, w, residual=xt.Stream.of(x)))
        return xt.norm_mlp(stream, w[0], jnp.tile(w, 2), w).values

    def passes(keep):
        x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(512, 64), (64, 64)])
        text = xt.testing.lower_for_hopper(lambda x, w: layers(x, w, keep), x, w).as_text()
        return text.count("(tensor<512x64xf32>, tensor<f32>) -> tensor<512xf32>")

    assert passes(lambda stream: stream) < passes(lambda stream: xt.Stream.of(stream.values))
