"""The mixture of experts that takes the place of a layer's MLP: its router, and its load-balancing loss."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Integer

from pallas_kernels.formulas.dtypes import accumulation_dtype
from xtrain_jax.dispatch.checks import wide_dtype
from xtrain_jax.models.config import ExpertConfig, Scoring, check_choice
from xtrain_jax.models.expert_parallel import split_mixture
from xtrain_jax.models.mesh_axes import own_tokens, token_axes
from xtrain_jax.models.params import Experts
from xtrain_jax.models.weights import CalibrationObserver
from xtrain_jax.ops.activation import ActivationFunction
from xtrain_jax.ops.cross_entropy.api import IGNORE_INDEX, Reduction
from xtrain_jax.ops.matmul import matmul
from xtrain_jax.ops.moe.api import moe
from xtrain_jax.weights.prefetched import Queued


class Routing(NamedTuple):
    """The first two are `moe`'s arguments. `probabilities` are the scores, scaled to sum to 1 for a token."""

    expert_ids: Integer[Array, "... top_k"]
    expert_weights: Float[Array, "... top_k"]
    probabilities: Float[Array, "... experts"]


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
    logits = logits.astype(wide_dtype("top_k_router", logits=logits))

    # Logarithms keep their order, and their ratios, where the scores themselves would round to 0.
    logs = jax.nn.log_softmax(logits) if scoring == "softmax" else jax.nn.log_sigmoid(logits)
    ranking = logits if bias is None else jnp.exp(logs) + jnp.broadcast_to(bias, logs.shape)
    ids = lax.top_k(lax.stop_gradient(ranking), top_k)[1]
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
        sums = jnp.where(counted, x, 0).sum(-2, probabilities.dtype), counted.sum(-2, probabilities.dtype)
        total, count = lax.psum(sums, token_axes())
        return total / jnp.maximum(count, 1)

    return experts * (mean(_chosen(ids, experts).sum(-2)) * mean(probabilities)).sum(-1)


def mix_experts(
    config: ExpertConfig, x: jax.Array, experts: Experts, activation: ActivationFunction
) -> tuple[jax.Array, Routing]:
    """The experts' mixture of `x`, and the router's choices."""
    if isinstance(router := experts.router, CalibrationObserver):
        router.record(x)
        router = router.base
    # In 16 bits, many logits would tie.
    multiply = functools.partial(matmul, preferred_element_type=accumulation_dtype(x.dtype))
    logits = router.applied_to(x, multiply) if isinstance(router, Queued) else multiply(x, router)
    if experts.router_bias is not None:
        logits += jnp.broadcast_to(experts.router_bias.astype(logits.dtype), logits.shape)
    routing = top_k_router(logits, config.top_k, scoring=config.scoring, normalize=config.normalize)
    own = dict(w_gate=experts.gate, w_up=experts.up, w_down=experts.down)
    own |= dict(gate_bias=experts.gate_bias, up_bias=experts.up_bias, down_bias=experts.down_bias)
    mix = functools.partial(moe, activation=activation)
    return split_mixture(mix, config.count, x, routing.expert_ids, routing.expert_weights, own), routing


def aux_loss_gradient(
    config: ExpertConfig, routings: Sequence[Routing], labels: jax.Array, reduction: Reduction
) -> jax.Array:
    """Zero, with the gradient of `config.balance` times the layers' mean loss, to add to a cross-entropy.

    Each label that counts there adds its sequence's loss once. Taken within a sequence, that loss does not
    depend on how a batch is shared among devices. It leaves out the padding after the last such label.
    `labels` are of whole rows, and `routings` of this device's own tokens.
    """
    counted = labels != IGNORE_INDEX
    used = lax.cummax(counted.astype(jnp.int32), axis=counted.ndim - 1, reverse=True)
    counted, used = own_tokens(counted), own_tokens(used)
    mean = jnp.stack([load_balancing_loss(routing, mask=used) for routing in routings]).mean(0)
    terms = jnp.where(counted, config.balance * (mean - lax.stop_gradient(mean))[..., None], 0)
    if reduction == "none":
        return terms
    return terms.sum() / (jnp.maximum(counted.sum(dtype=terms.dtype), 1) if reduction == "mean" else 1)
