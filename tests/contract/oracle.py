"""Holds an op's values and gradients against those of its textbook formula in float64."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np

# Of the largest magnitude in the array. 16 bits: three units in the last place, as for a few roundings.
# Wider: room for sums of hundreds of terms, and for the GPU's approximate exp and sin.
TOLERANCE = {"bfloat16": 3 * 2**-7, "float16": 3 * 2**-10, "float32": 1e-5, "float64": 1e-11}


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def of_floats(function, args):
    """`function` of the float arguments alone, and those arguments."""

    def partial(*floats):
        given = iter(floats)
        return function(*(next(given) if is_float(x) else x for x in args))

    return partial, [x for x in args if is_float(x)]


def values_and_gradients(function, total=lambda loss: loss):
    """From arguments and a cotangent for each output to the outputs and the float arguments' gradients."""

    def both(args, cotangents):
        partial, floats = of_floats(function, args)

        def loss(floats):
            outputs = partial(*floats)
            terms = jax.tree.map(lambda y, c: (y * c).sum(), outputs, cotangents)
            return total(sum(jax.tree.leaves(terms))), outputs

        gradients, outputs = jax.grad(loss, has_aux=True)(floats)
        return {"values": outputs, "gradients": gradients}

    return both


@functools.cache
def program(function):
    """One `jit` for each function, so that tests with the same shapes share its compilation."""
    return jax.jit(values_and_gradients(function))


def on_the_cpu(textbook, *args):
    with jax.numpy_rank_promotion("allow"), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(textbook)(*args))


def cotangents_for(textbook, args, values=np.random.Generator.standard_normal):
    """Seeded, and of the shapes and dtypes that the outputs must have."""
    rng = np.random.default_rng(1)
    with jax.numpy_rank_promotion("allow"):
        return jax.tree.map(
            lambda y: np.asarray(values(rng, y.shape), y.dtype), jax.eval_shape(textbook, *args)
        )


def assert_matches(got, textbook, args, cotangents, *, floor=0):
    """`got` is what `program(textbook)` gives in float64, to within its own dtype's tolerance.

    `floor` is the least magnitude that an error is measured against, for arrays that may cancel to 0.
    """
    expected = {"values": cotangents, "gradients": [x for x in args if is_float(x)]}
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.device_get(got), jax.device_get(expected))
    wide = jax.tree.map(
        lambda x: np.asarray(x, np.float64) if is_float(x) else np.asarray(x), (args, cotangents)
    )
    with jax.enable_x64():
        want = on_the_cpu(program(textbook), *wide)

    # A result is no finer than the finest of what it came from.
    least = min(TOLERANCE[x.dtype.name] for x in args[:2] if is_float(x))
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        atol = max(TOLERANCE[ours.dtype.name], least) * np.abs(theirs).max(initial=floor)
        np.testing.assert_allclose(
            np.asarray(ours, np.float64),
            theirs,
            rtol=0,
            atol=atol,
            equal_nan=False,
            err_msg=jax.tree_util.keystr(path),
        )


def check(op, args, *, transform=None, values=np.random.Generator.standard_normal, floor=0):
    """Runs `op`, under `transform` if there is one, and holds it to its textbook under the same."""
    function, textbook = (transform(f) if transform else f for f in (op.function, op.textbook))
    cotangents = cotangents_for(textbook, args, values)
    got = program(function)(args, cotangents)
    assert_matches(got, textbook, args, cotangents, floor=floor)
    return got
