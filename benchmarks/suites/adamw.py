"""Clipping and AdamW over whole parameter trees, beside optax under `jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import xtrain_jax as xt
from benchmarks.harness.case import Case, Goal, share_of_copy, speedup
from xtrain_jax.models.params import abstract_params
from xtrain_jax.training.settings import PRESETS

QWEN, SMOL, MANY = "qwen3-0.6b", "smol-135m", "1000 leaves of 4096"
PACKED = ", packed moments"


def row(rows, name):
    return next(row for row in rows if row["name"] == name)


def goals(form):
    qwen, smol, many = (name + form for name in (QWEN, SMOL, MANY))
    return [
        Goal(
            f"Clip + AdamW on {qwen}, as a share of copy bandwidth",
            0.92,
            lambda rows, limits: share_of_copy(row(rows, qwen), limits),
        ),
        Goal(f"Clip + AdamW on {smol}, over optax", 2.0, lambda rows, _: speedup(row(rows, smol))),
        Goal(f"Clip + AdamW on {many}, over optax", 2.0, lambda rows, _: speedup(row(rows, many))),
        Goal(
            f"10 s over the time to compile clip + AdamW on {many}",
            1.0,
            lambda rows, _: 10 / row(rows, many)["compile_s"]["ours"],
        ),
    ]


TARGETS = [*goals(""), *goals(PACKED)]


@functools.cache
def noise(size, dtype):
    period = 0.02 * np.random.default_rng(0).standard_normal(1_000_003)
    return np.resize(period.astype(dtype), size)


def random_tree(shapes, dtype, start=0):
    """Each leaf is another window on the same noise, which is quick to make."""
    values = noise(max(x.size for x in shapes) + len(shapes), dtype)
    return jax.device_put([values[i : i + x.size].reshape(x.shape) for i, x in enumerate(shapes, start)])


def case(name, shapes, compute_dtype=None, pack_moments=False):
    """With a `compute_dtype`, the gradients are in it, and so is a copy of the weights that both keep."""
    # An eps of the size of a clipped gradient makes the first step, which is checked, depend on the clipping.
    ours = xt.adamw(1e-3, eps=1e-4, max_grad_norm=1.0, compute_dtype=compute_dtype, pack_moments=pack_moments)
    peer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, eps=1e-4))

    def inputs():
        return random_tree(shapes, jnp.float32), random_tree(shapes, compute_dtype or jnp.float32, start=1)

    def copies(params):
        return compute_dtype and optax.tree.cast(params, compute_dtype)

    def with_state(init):
        """Both states start as zeros, but for the copy, which no step reads. Nothing need be compiled."""

        def prepare(params, grads):
            zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(init, params))
            return (params, *jax.device_put(zeros)), grads

        return prepare

    def peer_step(state, grads):
        params, moments, _ = state
        updates, moments = peer.update(optax.tree.cast(grads, jnp.float32), moments, params)
        params = optax.apply_updates(params, updates)
        return params, moments, copies(params)

    # The gradients are read twice, the float32 weights and moments read and written, and the copy written.
    per_parameter = 24 + (3 * jnp.dtype(compute_dtype).itemsize if compute_dtype else 8)
    return Case(
        name,
        inputs,
        {"ours": lambda state, grads: ours.step(state[0], grads, state[1]), "optax": peer_step},
        tolerance=1e-5,
        bytes=per_parameter * sum(x.size for x in shapes),
        chained=True,
        prepare={
            "ours": with_state(lambda params: (ours.init(params),)),
            "optax": with_state(lambda params: (peer.init(params), copies(params))),
        },
        compare=dict.fromkeys(("ours", "optax"), lambda state: state[0]),
        group="Clip + AdamW",
    )


def cases():
    qwen, smol = (jax.tree.leaves(abstract_params(PRESETS[name].model)) for name in (QWEN, SMOL))
    many = [jax.ShapeDtypeStruct((4096,), jnp.float32)] * 1000
    trees = [
        (QWEN, qwen),
        (f"{QWEN}, bfloat16 gradients and copy", qwen, jnp.bfloat16),
        (SMOL, smol),
        (MANY, many),
    ]
    return [
        case(name + PACKED * packed, *rest, pack_moments=packed)
        for name, *rest in trees
        for packed in (False, True)
    ]
