"""AdamW with gradient clipping folded in."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from xtrain_jax.optim.clipping import global_norm


class AdamWState(NamedTuple):
    count: jax.Array
    mu: Any
    nu: Any
    grad_norm: jax.Array
    skipped: jax.Array
    compute_params: Any


class AdamW(NamedTuple):
    init: Callable[..., AdamWState]
    step: Callable[..., tuple[Any, AdamWState]]


def adamw(
    learning_rate: Any,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-8,
    *,
    weight_decay: Any = 1e-4,
    mask: Any = None,
    max_grad_norm: Any = None,
    compute_dtype: Any = None,
) -> AdamW:
    """AdamW, with `step(params, grads, state, *, pre_scale=1.0) -> (params, state)`."""

    def copies(params: Any) -> Any:
        return None if compute_dtype is None else jax.tree.map(lambda p: jnp.array(p, compute_dtype), params)

    def init(params: Any) -> AdamWState:
        def zeros() -> Any:
            return jax.tree.map(lambda p: jnp.zeros_like(p, jnp.result_type(p, jnp.float32)), params)

        return AdamWState(jnp.int32(0), zeros(), zeros(), jnp.float32(0), jnp.int32(0), copies(params))

    def step(params: Any, grads: Any, state: AdamWState, *, pre_scale: Any = 1.0) -> tuple[Any, AdamWState]:
        norm = (jnp.abs(pre_scale) * global_norm(grads)).astype(jnp.float32)
        scale, ok = pre_scale, jnp.bool(True)
        if max_grad_norm is not None:
            scale, ok = scale * jnp.where(norm > max_grad_norm, max_grad_norm / norm, 1), jnp.isfinite(norm)
        grads = jax.tree.map(lambda g, m: g.astype(m.dtype) * scale, grads, state.mu)
        adam = optax.ScaleByAdamState(state.count, state.mu, state.nu)
        updates, adam = optax.scale_by_adam(b1, b2, eps).update(grads, adam)
        decay = optax.add_decayed_weights(weight_decay, mask)
        updates, _ = decay.update(updates, decay.init(params), params)
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        moved = jax.tree.map(lambda p, u: (p - rate * u).astype(p.dtype), params, updates)
        params, adam = optax.tree.where(ok, (moved, tuple(adam)), (params, state[:3]))
        return params, AdamWState(*adam, norm, state.skipped + ~ok, copies(params))

    return AdamW(init, step)
