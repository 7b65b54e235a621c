"""Choosing each token's experts, and the loss that keeps the choices even. Both are plain JAX."""

import functools
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Integer

from xtrain_jax.dispatch.checks import float_dtype

type Scoring = Literal["softmax", "sigmoid"]


class Routing(NamedTuple):
    """The first two are `moe`'s arguments. `probabilities` are the scores, scaled to sum to 1 for a token."""

    expert_ids: Integer[Array, "... top_k"]
    expert_weights: Float[Array, "... top_k"]
    probabilities: Float[Array, "... experts"]


def check_choice(experts: int, top_k: int, scoring: str) -> None:
    if scoring not in get_args(Scoring.__value__):
        raise ValueError(f'scoring must be "softmax" or "sigmoid"; got {scoring!r}.')
    if not 1 <= top_k <= experts:
        raise ValueError(f"top_k must be from 1 to the number of experts, {experts}; got {top_k}.")


def _chosen(ids: jax.Array, experts: int) -> jax.Array:
    """`[..., top_k, experts]`. Sums over it need no scatter, whose order a GPU would not repeat."""
    return jax.nn.one_hot(ids, experts, dtype=bool)


@functools.partial(jax.jit, static_argnames=("top_k", "scoring", "normalize"))
def top_k_router(
    logits: Float[Array, "... experts"],
    top_k: int,
    *,
    scoring: Scoring = "softmax",
    normalize: bool = True,
    bias: Float[Array, " experts"] | None = None,
) -> Routing:
    """Each token's `top_k` experts, best first and the lower id on a tie, weighted by their scores.

    Scores and weights are at least float32.

    Args:
      scoring: from logits to scores.
      normalize: scales a token's weights to sum to 1.
      bias: added to the scores for the choice alone, and not for the weights, as in DeepSeek-V3.

    >>> ids, weights, _ = top_k_router(jnp.log(jnp.array([[1.0, 6.0, 2.0]])), 2)
    >>> print(ids, weights.round(2))
    [[1 2]] [[0.75 0.25]]
    """
    if logits.ndim == 0:
        raise ValueError("top_k_router: logits must be [..., experts]; got a scalar.")
    experts = logits.shape[-1]
    check_choice(experts, top_k, scoring)
    if bias is not None and bias.shape != (experts,):
        raise ValueError(f"top_k_router: bias must be one for each expert, ({experts},); got {bias.shape}.")
    logits = logits.astype(jnp.promote_types(float_dtype("top_k_router", logits=logits), jnp.float32))

    # Logarithms keep their order, and their ratios, where the scores themselves would round to 0.
    logs = jax.nn.log_softmax(logits) if scoring == "softmax" else jax.nn.log_sigmoid(logits)
    merits = logits if bias is None else jnp.exp(logs) + jnp.broadcast_to(bias, logs.shape)
    ids = lax.top_k(lax.stop_gradient(merits), top_k)[1]
    kept = jnp.where(_chosen(ids, experts), logs[..., None, :], 0).sum(-1)
    return Routing(ids, jax.nn.softmax(kept) if normalize else jnp.exp(kept), jax.nn.softmax(logs))


@jax.jit
def load_balancing_loss(
    routing: Routing, *, mask: Bool[Array, "... tokens"] | None = None
) -> Float[Array, "..."]:
    """`experts · Σ share · probability`, with each expert's two means taken over the last axis of tokens.

    An expert's share is the fraction of tokens that chose it, so an even routing has a loss of `top_k`, as in
    transformers. The Switch Transformer's is this over `top_k`. Only the probabilities carry a gradient.

    Args:
      mask: the tokens that count. With none, the loss is 0.

    >>> print(load_balancing_loss(top_k_router(jnp.eye(4), 1)).round(3))
    1.0
    """
    ids, _, probabilities = routing
    tokens, experts = probabilities.shape[:-1], probabilities.shape[-1]
    if not tokens:
        raise ValueError(
            f"load_balancing_loss: routing must be of [..., tokens]; got ids of shape {ids.shape}."
        )
    if mask is not None and mask.shape != tokens:
        raise ValueError(f"load_balancing_loss: mask must be one for each token, {tokens}; got {mask.shape}.")
    counted = (jnp.ones(tokens, bool) if mask is None else mask.astype(bool))[..., None]

    def mean(x: jax.Array) -> jax.Array:
        dtype = probabilities.dtype
        return jnp.where(counted, x, 0).sum(-2, dtype) / jnp.maximum(counted.sum(-2, dtype), 1)

    return experts * (mean(_chosen(ids, experts).sum(-2)) * mean(probabilities)).sum(-1)
