"""One step of training, as a pure function of an explicit state, for any loss and any optax optimizer.

The arguments' shardings say how it is spread. Each device runs the loss on its own rows of the batch, with
whole weights, so the loss needs to know nothing of devices.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import PyTree

from xtrain_jax.optim.adamw import AdamW, AdamWState
from xtrain_jax.weights.fp8 import without_codes

# `loss(params, batch, *frozen)` gives the loss summed over the batch, and how many tokens it is summed over.
type Loss = Callable[..., tuple[jax.Array, jax.Array]]


class State(NamedTuple):
    """The weights that are trained, the optimizer's state, and how many steps were not skipped."""

    params: PyTree
    optimizer: PyTree
    updates: jax.Array

    @property
    def for_loss(self) -> PyTree:
        """What a step's loss is given: `xt.adamw`'s `compute_params`, if it keeps any."""
        copy = self.optimizer.compute_params if isinstance(self.optimizer, AdamWState) else None
        return self.params if copy is None else copy

    @property
    def compute_params(self) -> PyTree:
        """The weights in the dtype that the loss computes in, as plain arrays."""
        return without_codes(self.for_loss)


class Metrics(NamedTuple):
    """`loss` is the mean over `tokens` before the update, and `grad_norm` is from before any clipping."""

    loss: jax.Array
    tokens: jax.Array
    grad_norm: jax.Array
    skipped: jax.Array


def map_adamw_states(function: Callable[..., AdamWState], tree: PyTree, *others: PyTree) -> PyTree:
    """`tree` with `function` applied to each `AdamWState` in it, and to what `others` have there."""

    def is_state(node: Any) -> bool:
        return isinstance(node, AdamWState)

    return jax.tree.map(
        lambda x, *ys: function(x, *ys) if is_state(x) else x, tree, *others, is_leaf=is_state
    )


def init_state(optimizer: optax.GradientTransformation, params: PyTree) -> State:
    """The moments are never packed, so that a state has one structure on every machine."""
    return State(
        params, map_adamw_states(AdamWState.unpacked, optimizer.init(params)), jnp.zeros((), "int32")
    )


def _wide(x: jax.Array) -> jax.Array:
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))


def _summed(function: Callable[[PyTree], PyTree], batch: PyTree, parts: int) -> PyTree:
    """The sum of `function` over `parts` equal parts of the batch, one after another."""
    if parts == 1:
        return function(batch)
    if (rows := len(jax.tree.leaves(batch)[0])) % parts:
        raise ValueError(f"micro_batches must divide the {rows} rows that a device has; got {parts}.")
    batches = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), batch)
    function = jax.jit(function)  # to be traced once
    shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], batches))
    zeros = jax.tree.map(lambda x: _wide(jnp.zeros(x.shape, x.dtype)), shapes)
    sums, _ = lax.scan(lambda sums, part: (jax.tree.map(jnp.add, sums, function(part)), None), zeros, batches)
    return sums


def _specs(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.typeof(x).sharding.spec, tree)


def _splits(spec: jax.P) -> list[tuple[int, Any]]:
    return [(axis, names) for axis, names in enumerate(spec) if names]


def _gathered(shard: jax.Array, spec: jax.P) -> jax.Array:
    for axis, names in _splits(spec):
        shard = lax.all_gather(shard, names, axis=axis, tiled=True)
    return shard


def _scattered(grad: jax.Array, spec: jax.P) -> jax.Array:
    for axis, names in _splits(spec):
        grad = lax.psum_scatter(_wide(grad), names, scatter_dimension=axis, tiled=True)
    return grad


def _mesh(batch: PyTree) -> jax.sharding.AbstractMesh:
    return jax.typeof(jax.tree.leaves(batch)[0]).sharding.mesh


def _totals(
    function: Callable[..., tuple[PyTree, PyTree]],
    params: PyTree,
    batch: PyTree,
    frozen: tuple[PyTree, ...],
    micro_batches: int,
    *,
    with_grads: bool,
) -> tuple[PyTree, PyTree]:
    """The sums and gradients that `function` gives, added up over micro-batches and devices."""
    if (mesh := _mesh(batch)).size <= 1:
        return _summed(lambda part: function(params, part, *frozen), batch, micro_batches)
    axes, specs = mesh.axis_names, _specs((params, batch, frozen))
    param_specs, batch_specs, frozen_specs = specs
    grad_specs = without_codes(param_specs) if with_grads else None
    if len(axes) > 1 or not all(spec[0] for spec in jax.tree.leaves(batch_specs)):
        raise ValueError(
            f"batch must have its rows split over a mesh of one Explicit axis; got {batch_specs} on {mesh}."
        )

    def on_one_device(params: PyTree, batch: PyTree, frozen: tuple[PyTree, ...]) -> tuple[PyTree, PyTree]:
        params, frozen = jax.tree.map(_gathered, (params, frozen), (param_specs, frozen_specs))

        def one(part: PyTree) -> tuple[PyTree, PyTree]:
            sums, grads = function(params, part, *frozen)
            return sums, jax.tree.map(_scattered, grads, grad_specs)

        sums, grads = _summed(one, batch, micro_batches)
        grads = jax.tree.map(lambda g, s: g if _splits(s) else lax.psum(_wide(g), axes), grads, grad_specs)
        return lax.psum(sums, axes), grads

    # No collective is differentiated, so the loss can be spared the tracking of what varies by device.
    return jax.shard_map(
        on_one_device, mesh=mesh, in_specs=specs, out_specs=(jax.P(), grad_specs), check_vma=False
    )(params, batch, frozen)


def _checked(loss: Loss, *args: PyTree) -> tuple[jax.Array, jax.Array]:
    result = loss(*args)
    if not isinstance(result, tuple) or len(result) != 2 or any(map(jnp.ndim, result)):
        raise TypeError(
            "loss must return two scalars, the summed loss and the number of tokens in the sum; "
            f"got {jax.tree.map(jax.typeof, result)}."
        )
    return _wide(result[0]), _wide(result[1])


def _with_gradients(loss: Loss, *args: PyTree) -> tuple[tuple[jax.Array, jax.Array], PyTree]:
    sums, grads = jax.value_and_grad(functools.partial(_checked, loss), has_aux=True)(*args)
    return sums, without_codes(grads)


def _update(
    optimizer: optax.GradientTransformation, state: State, grads: PyTree, scale: jax.Array
) -> tuple[State, jax.Array]:
    """The next state and the norm of `scale * grads`. If that is not finite, the weights and moments stay."""
    if isinstance(optimizer, AdamW) and cast(Any, optimizer.update).max_grad_norm is not None:
        params, moments = optimizer.step(state.params, grads, state.optimizer, pre_scale=scale)
        norm = moments.grad_norm
    else:
        grads = jax.tree.map(lambda g: _wide(g) * scale, grads)
        norm = jnp.asarray(optax.tree.norm(grads))
        grads = optax.tree.cast_like(grads, state.params)
        updates, moments = optimizer.update(grads, state.optimizer, state.params)
        params, moments = jax.tree.map(
            lambda new, old: jnp.where(jnp.isfinite(norm), new, old),
            (optax.apply_updates(state.params, updates), moments),
            (state.params, state.optimizer),
        )
    return State(params, moments, state.updates + jnp.isfinite(norm)), norm


def train_step(
    loss: Loss,
    optimizer: optax.GradientTransformation,
    state: State,
    batch: PyTree,
    *frozen: PyTree,
    micro_batches: int = 1,
) -> tuple[State, Metrics]:
    """One update by the gradient of the mean loss a token. A step that is not finite changes no weight.

    Args:
      loss: from `(params, batch, *frozen)` to the summed loss and the number of tokens in that sum.
      batch: arrays with a first axis of rows. For several devices, split that over an Explicit mesh axis;
        `state` and `frozen` may be split over it too.
      micro_batches: runs the rows in so many parts, which saves memory and leaves the result the same.

    >>> def loss(w, x):
    ...     return ((x - w) ** 2).sum(), x.size
    >>> tx = optax.sgd(0.25)
    >>> state, metrics = train_step(loss, tx, init_state(tx, jnp.zeros(())), jnp.array([1.0, 3.0]))
    >>> float(state.params), float(metrics.loss)
    (1.0, 5.0)
    """
    mesh = _mesh(batch)
    with contextlib.nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh):
        function = functools.partial(_with_gradients, loss)
        (total, tokens), grads = _totals(
            function, state.for_loss, batch, frozen, micro_batches, with_grads=True
        )
        scale = 1 / jnp.where(tokens == 0, 1, tokens)
        state, norm = _update(optimizer, state, grads, jnp.where(jnp.isfinite(total), scale, jnp.nan))
        return state, Metrics(total * scale, tokens, norm, ~jnp.isfinite(norm))


def summed_loss(
    loss: Loss, params: PyTree, batch: PyTree, *frozen: PyTree, micro_batches: int = 1
) -> tuple[jax.Array, jax.Array]:
    """`loss` of a batch, spread over micro-batches and devices as in `train_step`."""

    def function(*args: PyTree) -> tuple[PyTree, None]:
        return _checked(loss, *args), None

    return _totals(function, params, batch, frozen, micro_batches, with_grads=False)[0]
