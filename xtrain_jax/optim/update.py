"""One step of AdamW over a pytree: the norm, the step's coefficients, and the update of every leaf."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pallas_kernels.formulas.adamw import AdamWRule, Coefficients
from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.formulas.elementwise import Leaf
from pallas_kernels.formulas.fp8_scaling import Fp8Matrix
from pallas_kernels.multi_tensor.apply import FlatBuffers
from xtrain_jax.dispatch.checks import check_real
from xtrain_jax.dispatch.routing import current_request
from xtrain_jax.dispatch.sharding import is_whole
from xtrain_jax.optim import packing
from xtrain_jax.optim.clipping import AxisName, clip_or_skip, norm_from, scaled_norm
from xtrain_jax.optim.moments import EIGHT_BITS, is_block_scaled, stored_dtype
from xtrain_jax.optim.multi_tensor import MultiTensorBlocks, MultiTensorFp8, MultiTensorOp, over_leaves
from xtrain_jax.optim.packing import Packed
from xtrain_jax.weights.fp8 import StoredWeight, codes_as_leaves, codes_hidden, is_rounded


class _Fields(NamedTuple):
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    mu: Any
    nu: Any
    grad_norm: jax.Array
    skipped: jax.Array
    compute_params: Any


class AdamWState(_Fields):
    """The state of `adamw`: a named tuple.

    Attributes:
      count: the steps taken, not counting those skipped. Schedules are evaluated at it.
      mu: the first moments: a tree like the parameters, unless they are packed. One of 8 bits is a node
        whose `dense()` gives its values.
      nu: the second moments, likewise.
      grad_norm: the global norm of the latest `pre_scale * grads`, before clipping.
      skipped: how many steps were skipped because that norm was not finite.
      compute_params: the parameters in `compute_dtype`, or None if there is none. Those that `fp8` names
        are `RoundedMatrix`es.
    """

    __slots__ = ()

    @property
    def compute_params(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The tuple holds the fp8 codes as leaves, so that they pass through `jit`. A reader must not."""
        return codes_hidden(self[-1])

    def _replace(self, **fields: Any) -> "AdamWState":
        return super()._replace(**codes_as_leaves(fields, StoredWeight))

    def unpacked(self) -> "AdamWState":
        """This state with `mu` and `nu` as trees like the parameters. Steps take either form, and keep it."""
        return self._replace(mu=packing.unpack(self.mu), nu=packing.unpack(self.nu))


class StepOptions(NamedTuple):
    """What is compiled in. `decays` has an entry for each parameter."""

    decays: tuple[bool, ...]
    gives_update: bool
    compute_dtype: jnp.dtype | None
    axis_name: AxisName
    moment_dtypes: tuple[jnp.dtype | None, jnp.dtype | None]
    nesterov: bool


type Update = Callable[..., tuple[list[Leaf], list[jax.Array], Leaf]]
type Updated = tuple[dict[int, Leaf], list[jax.Array], Any, Any]


def sharded_like(x: jax.Array, *models: jax.Array) -> jax.Array:
    """`x`, split as the first of `models` that has been placed on a mesh, or else whole."""
    own, shardings = jax.typeof(x).sharding, [jax.typeof(model).sharding for model in models]
    whole = own.update(spec=jax.P(*[None] * x.ndim))
    sharding = next((sharding for sharding in shardings if not sharding.mesh.empty), whole)
    return x if own.spec == sharding.spec else jax.reshard(x, sharding)


def _check_leaf(path: str, param: jax.Array, grad: jax.Array, moments: Any, dtypes: Any) -> None:
    check_real(f"params{path}", param, trained=True)
    check_real(f"grads{path}", grad)
    if grad.shape != param.shape:
        raise ValueError(f"grads{path} must have its parameter's shape, {param.shape}; got {grad.shape}.")
    for name, moment, asked in zip(("mu", "nu"), moments, dtypes, strict=True):
        if (moment.shape, moment.dtype) != (param.shape, dtype := stored_dtype(param, asked)):
            raise ValueError(
                f"state.{name}{path} must be {dtype}{list(param.shape)}; "
                f"got {moment.dtype}{list(moment.shape)}. Make the state with init(params)."
            )


def _check(options: StepOptions, pairs: dict[int, Leaf], state: AdamWState, copies: Sequence[Any]) -> None:
    types = jax.eval_shape(AdamWState.unpacked, state)
    mus, nus = (jax.tree.leaves_with_path(tree, is_block_scaled) for tree in (types.mu, types.nu))
    for i, (param, grad) in pairs.items():
        (path, mu), (_, nu) = mus[i], nus[i]
        _check_leaf(name := jax.tree_util.keystr(path), param, grad, (mu, nu), options.moment_dtypes)
        if isinstance(state.mu, Packed) and any(spec := jax.typeof(param).sharding.spec):
            raise ValueError(
                f"params{name} is split as {spec}, which packed moments cannot follow. "
                "Leave out adamw's pack_moments, or pass state.unpacked()."
            )
        if copies and is_rounded(copies[i]) and not is_whole((param, mu)):
            raise ValueError(
                f"params{name} is split over devices, which its fp8 codes cannot follow. "
                "Split it before init, or leave it out of fp8=."
            )


def _update_trees(update: Update, pairs: dict[int, Leaf], mu: Any, nu: Any) -> Updated:
    """Each leaf's other results, the sums, and the new moments.

    The work is split as the moments are, or as their exponents are, so that every block is on one device.
    """
    (mus, mu_tree), (nus, nu_tree) = (jax.tree.flatten(tree, is_block_scaled) for tree in (mu, nu))
    leaves, others = [], {}
    for i, (param, grad) in pairs.items():
        arrays = jax.tree.leaves((mus[i], nus[i]))
        model = min(arrays, key=jnp.size)
        leaves.append(tuple(sharded_like(x, model, param) for x in (*arrays, param, grad)))
    results, sums, _ = update(list(pairs), leaves, FlatBuffers())
    for (i, (param, _)), result in zip(pairs.items(), results, strict=True):
        old, structure = jax.tree.flatten((mus[i], nus[i]))
        new = (
            sharded_like(x, was, param) if len(old) > 2 else x for x, was in zip(result, old, strict=False)
        )
        (mus[i], nus[i]), others[i] = structure.unflatten(new), result[len(old) :]
    return others, sums, mu_tree.unflatten(mus), nu_tree.unflatten(nus)


def _update_packed(update: Update, pairs: dict[int, Leaf], mu: Packed, nu: Packed) -> Updated:
    """The same, a pair of buffers at a time."""
    others, sums, moments = {}, [], []
    for members, *buffers in zip(mu.layout.members, mu.buffers, nu.buffers, strict=True):
        starts = mu.layout.bounds(members)[:-1]
        offsets = {i: start for i, start in zip(members, starts, strict=True) if i in pairs}
        leaves = [tuple(map(sharded_like, pairs[i])) for i in offsets]
        packs = FlatBuffers(tuple(buffers), tuple(offsets.values()))
        results, more, new = update(list(offsets), leaves, packs)
        others.update(zip(offsets, results, strict=True))
        sums += more
        moments.append(tuple(map(sharded_like, new, buffers)))
    mus, nus = zip(*moments, strict=True)
    return others, sums, Packed(mus, mu.layout), Packed(nus, nu.layout)


def bias_correction(one_minus_b: jax.Array, step: jax.Array) -> jax.Array:
    """`1 / (1 − b^step)`, without the cancellation that would cost float32 three digits."""
    return -1 / jnp.expm1(step.astype(one_minus_b.dtype) * jnp.log1p(-one_minus_b))


@functools.partial(jax.jit, static_argnums=0)
def advance(
    options: StepOptions,
    given: Coefficients,
    max_norm: Any,
    params: Any,
    grads: Any,
    state: AdamWState,
    norm: Any = None,
) -> tuple[list[Any], AdamWState]:
    """The new parameters, or their updates, and the new state.

    `params`, `grads` and the first result have an entry for each parameter. One whose gradient is None
    keeps its state, and its entry is None. `norm` is the global norm, if the caller has it.
    """
    pairs = {i: pair for i, pair in enumerate(zip(params, grads, strict=True)) if pair[1] is not None}
    copies, structure = jax.tree.flatten(state[-1], is_leaf=is_rounded)
    _check(options, pairs, state, copies)
    dtype = accumulation_dtype(*(x.dtype for pair in pairs.values() for x in pair))
    given, max_norm = jax.tree.map(lambda x: x.astype(dtype), (given, max_norm))

    if max_norm is not None and norm is None:
        norm = scaled_norm([grads[i] for i in pairs], given.grad_scale, options.axis_name)
    grad_scale, skip = clip_or_skip(given.grad_scale, norm, max_norm)

    step = jnp.asarray(optax.safe_increment(state.count))
    coefficients = given._replace(
        grad_scale=grad_scale,
        mu_correction=bias_correction(given.one_minus_b1, step),
        nu_correction=bias_correction(given.one_minus_b2, step),
        skip=skip.astype(dtype),
    )
    if options.nesterov:
        following = bias_correction(given.one_minus_b1, step.astype(dtype) + 1)
        coefficients = coefficients._replace(next_mu_correction=following)
    table = {name: x for name, x in coefficients._asdict().items() if x is not None}
    shared = jnp.stack(list(table.values())), step.astype(jnp.uint32)[None]
    # With no clipping the norm is only reported, so the update sums it and reads the gradients just once.
    rule = AdamWRule(options.gives_update, options.compute_dtype, norm is None, tuple(table))

    guesses = {i: copy.codes.scale for i, copy in enumerate(copies) if is_rounded(copy)}
    overwritten = sum(param.size for param, _ in pairs.values()) * rule.overwrites

    def op_for(i: int) -> MultiTensorOp:
        if i in guesses:
            return MultiTensorFp8(rule)
        mu_scaled, nu_scaled = (stored_dtype(params[i], x) == EIGHT_BITS for x in options.moment_dtypes)
        if mu_scaled or nu_scaled:
            return MultiTensorBlocks(dataclasses.replace(rule, block_scaled=(mu_scaled, nu_scaled)))
        return MultiTensorOp(rule, donated=overwritten if current_request().setting == "auto" else 0)

    def update(op: MultiTensorOp, numbers: list[int], leaves: Sequence[Leaf], packs: FlatBuffers) -> Any:
        own = [np.array(numbers, np.uint32), np.array([options.decays[i] for i in numbers], np.float32)]
        if scales := [guesses[i] for i in numbers if i in guesses]:
            own.append(jnp.concatenate(scales))
        return over_leaves(op, leaves, shared, own, packs)

    is_packed = isinstance(state.mu, Packed) and isinstance(state.nu, Packed)
    state = state if is_packed else state.unpacked()
    results, sums, mu, nu = {}, [], state.mu, state.nu
    ops = {i: op_for(i) for i in pairs}
    for op in sorted(set(ops.values()), key=lambda op: op.name):
        alike = {i: pair for i, pair in pairs.items() if ops[i] == op}
        over = _update_packed if is_packed else _update_trees
        found, more, mu, nu = over(functools.partial(update, op), alike, mu, nu)
        results, sums = results | found, sums + more

    outputs: list[Any] = [None] * len(params)
    for i, (output, *copy) in results.items():
        outputs[i] = sharded_like(output, params[i])
        if i in guesses:
            copies[i] = StoredWeight(copy[0], Fp8Matrix(*copy[1:]))
        elif copy:
            copies[i] = sharded_like(copy[0], copies[i], params[i])
    norm = norm_from(sums, options.axis_name) if norm is None else norm
    count, norm = jnp.where(skip, state.count, step), norm.astype(state.grad_norm.dtype)
    skipped = jnp.where(skip, state.skipped + 1, state.skipped)
    return outputs, AdamWState(count, mu, nu, norm, skipped, structure.unflatten(copies))
