"""Every way to call AdamW and clipping, donated or not, beside the same in optax."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import optax

import xtrain_jax as xt
from benchmarks.harness.case import Case, Goal, normal, speedup
from xtrain_jax.models.params import abstract_params
from xtrain_jax.training.settings import PRESETS

FORMS = "Every form of AdamW and clipping, on four layers of llama-1b"
TARGETS = [
    Goal("The slowest form of AdamW or clipping, over optax", 0.98, lambda rows, _: min(map(speedup, rows)))
]


def through_update(tx):
    def step(params, grads, state):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def form(name, shapes, contestants, *, donated, dtype=jnp.float32, **options):
    """The inputs are a tree of weights and a tree of gradients."""

    def inputs():
        return tuple([normal(2 * i + j, x.shape, dtype, 0.02) for i, x in enumerate(shapes)] for j in (0, 1))

    tolerance = 1e-5 if dtype == jnp.float32 else 6e-3  # We round stochastically, and optax to nearest.
    name += ", donated" if donated else ", not donated"
    return Case(name, inputs, contestants, tolerance, chained=donated, group=FORMS, **options)


def adamw_form(shapes, method, *, donated, clips, moments=None, dtype=jnp.float32):
    """optax has no `nu_dtype` and no 8 bits, so beside lean moments it keeps its first in bfloat16."""
    ours = xt.adamw(1e-3, eps=1e-4, max_grad_norm=1.0 if clips else None, mu_dtype=moments, nu_dtype=moments)
    peer = optax.adamw(1e-3, eps=1e-4, mu_dtype=moments and jnp.bfloat16)
    peer = optax.chain(optax.clip_by_global_norm(1.0), peer) if clips else peer
    steps = {"ours": ours.step if method == "step" else through_update(ours), "optax": through_update(peer)}
    name = method + " with clipping" * clips + (f", {moments} moments" if moments else "")
    per_parameter = (3 + clips) * jnp.dtype(dtype).itemsize + 4 * jnp.dtype(moments or "float32").itemsize
    return form(
        name + (", bfloat16 weights" if dtype == jnp.bfloat16 else ""),
        shapes,
        {who: lambda state, grads, step=step: step(state[0], grads, state[1]) for who, step in steps.items()},
        donated=donated,
        dtype=dtype,
        bytes=per_parameter * sum(x.size for x in shapes),
        prepare={
            who: lambda params, grads, tx=tx: ((params, tx.init(params)), grads)
            for who, tx in dict(ours=ours, optax=peer).items()
        },
        compare=dict.fromkeys(steps, lambda state: state[0]),
    )


def cases():
    """`update` is followed by `optax.apply_updates`."""
    shapes = jax.tree.leaves(abstract_params(dataclasses.replace(PRESETS["llama-1b"].model, layers=4)).layers)
    clipping = {
        "ours": lambda tree, _: xt.clip_by_global_norm(tree, 1.0)[0],
        "optax": lambda tree, _: optax.clip_by_global_norm(1.0).update(tree, ())[0],
    }
    for donated in (True, False):
        yield form("clipping", shapes, clipping, donated=donated, bytes=12 * sum(x.size for x in shapes))
        for method, clips in itertools.product(("step", "update"), (False, True)):
            yield adamw_form(shapes, method, donated=donated, clips=clips)
    yield adamw_form(shapes, "step", donated=True, clips=True, moments="bfloat16")
    yield adamw_form(shapes, "step", donated=True, clips=True, moments="int8", dtype=jnp.bfloat16)
