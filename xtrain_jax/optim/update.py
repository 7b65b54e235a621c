"""One step of AdamW over a pytree: the norm, the step's coefficients, and the update of every leaf."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pallas_kernels import adamw as formula
from pallas_kernels.leaves import Leaf, wide
from xtrain_jax.optim import checks
from xtrain_jax.optim.clipping import AxisName, clip_factor, norm_from, scaled_norm
from xtrain_jax.optim.leafwise import Leafwise, over_leaves


class AdamWState(NamedTuple):
    """The state of `adamw`.

    Attributes:
      count: the steps taken, not counting those skipped. Schedules are evaluated at it.
      mu: the first moments, a tree like the parameters, in float32 or float64.
      nu: the second moments, likewise.
      grad_norm: the global norm of the latest `pre_scale * grads`, before clipping.
      skipped: how many steps were skipped because that norm was not finite.
      compute_params: the parameters in `compute_dtype`, or None if there is none.
    """

    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    mu: Any
    nu: Any
    grad_norm: jax.Array
    skipped: jax.Array
    compute_params: Any


class Scalars(NamedTuple):
    """The numbers that may change from step to step with no recompiling."""

    learning_rate: Any
    b1: Any
    one_minus_b1: Any
    b2: Any
    one_minus_b2: Any
    eps: Any
    weight_decay: Any
    max_grad_norm: Any
    pre_scale: Any


class Options(NamedTuple):
    """What is compiled in. `decays` has an entry for each leaf of the state's moments."""

    decays: tuple[bool, ...]
    gives_update: bool
    compute_dtype: jnp.dtype | None
    axis_name: AxisName


def _sharded_like(x: jax.Array, model: jax.Array) -> jax.Array:
    sharding = jax.typeof(model).sharding
    return x if jax.typeof(x).sharding.spec == sharding.spec else jax.reshard(x, sharding)


def _leaf(path: str, mu: jax.Array, nu: jax.Array, param: jax.Array, grad: jax.Array) -> Leaf:
    """A leaf's arrays, checked. They are split as its moments are, which may be finer than its parameter."""
    checks.real(f"params{path}", param, trained=True)
    checks.real(f"grads{path}", grad)
    if grad.shape != param.shape:
        raise ValueError(f"grads{path} must have its parameter's shape, {param.shape}; got {grad.shape}.")
    for name, moment in (("mu", mu), ("nu", nu)):
        if (moment.shape, moment.dtype) != (param.shape, wide(param.dtype)):
            raise ValueError(
                f"state.{name}{path} must be {wide(param.dtype)}{list(param.shape)}; "
                f"got {moment.dtype}{list(moment.shape)}. Make the state with init(params)."
            )
    return tuple(_sharded_like(x, mu) for x in (mu, nu, param, grad))


def _coefficients(s: Scalars, step: jax.Array, grad_scale: jax.Array, skip: jax.Array) -> jax.Array:
    def correction(one_minus_b: jax.Array) -> jax.Array:
        """`1 / (1 − b^step)`, without the cancellation that would cost float32 three digits."""
        return -1 / jnp.expm1(step.astype(one_minus_b.dtype) * jnp.log1p(-one_minus_b))

    coefficients = formula.Coefficients(
        grad_scale=grad_scale,
        b1=s.b1,
        one_minus_b1=s.one_minus_b1,
        b2=s.b2,
        one_minus_b2=s.one_minus_b2,
        mu_correction=correction(s.one_minus_b1),
        nu_correction=correction(s.one_minus_b2),
        eps=s.eps,
        learning_rate=s.learning_rate,
        weight_decay=s.weight_decay,
        skip=skip.astype(grad_scale.dtype),
    )
    return jnp.stack(coefficients)


@functools.partial(jax.jit, static_argnums=0)
def advance(
    options: Options, scalars: Scalars, params: list[Any], grads: list[Any], state: AdamWState
) -> tuple[list[Any], AdamWState]:
    """The new parameters, or their updates, and the new state.

    `params`, `grads` and the first result have an entry for each leaf of `state.mu`. A leaf whose gradient
    is None keeps its state, and its entry is None.
    """
    paths_and_mus, structure = jax.tree.flatten_with_path(state.mu)
    paths, mus = [jax.tree_util.keystr(path) for path, _ in paths_and_mus], jax.tree.leaves(state.mu)
    nus, copies = jax.tree.leaves(state.nu), jax.tree.leaves(state.compute_params)
    moving = [i for i, grad in enumerate(grads) if grad is not None]
    leaves = [_leaf(paths[i], mus[i], nus[i], params[i], grads[i]) for i in moving]
    dtype = wide(*(x.dtype for leaf in leaves for x in leaf))
    scalars = jax.tree.map(lambda x: x.astype(dtype), scalars)

    norm, grad_scale, skip = None, scalars.pre_scale, jnp.bool(False)
    if scalars.max_grad_norm is not None:
        norm = scaled_norm([grad for *_, grad in leaves], scalars.pre_scale, options.axis_name)
        grad_scale, skip = grad_scale * clip_factor(norm, scalars.max_grad_norm), ~jnp.isfinite(norm)

    # With no clipping the norm is only for show, so the update sums it and reads the gradients just once.
    rule = formula.AdamW(options.gives_update, options.compute_dtype, sums_squares=norm is None)
    step = jnp.asarray(optax.safe_increment(state.count))
    results, sums = over_leaves(
        Leafwise(rule, tables=len(formula.Tables._fields), width=4),
        leaves,
        shared=(_coefficients(scalars, step, grad_scale, skip), step.astype(jnp.uint32)[None]),
        own=(np.array(moving, np.uint32), np.array(options.decays, np.float32)[moving]),
    )

    outputs: list[Any] = [None] * len(mus)
    for i, (mus[i], nus[i], output, *copy) in zip(moving, results, strict=True):
        outputs[i] = _sharded_like(output, params[i])
        if copy:
            copies[i] = _sharded_like(copy[0], copies[i])
    return outputs, AdamWState(
        count=jnp.where(skip, state.count, step),
        mu=structure.unflatten(mus),
        nu=structure.unflatten(nus),
        grad_norm=(norm_from(sums, options.axis_name) if norm is None else norm).astype(
            state.grad_norm.dtype
        ),
        skipped=state.skipped + skip,
        compute_params=jax.tree.structure(state.compute_params).unflatten(copies),
    )
