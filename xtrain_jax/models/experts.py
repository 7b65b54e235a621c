"""The mixture of experts that takes the place of a layer's MLP."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.formulas.dtypes import accumulation_dtype
from xtrain_jax.models.config import ExpertConfig
from xtrain_jax.models.params import Experts
from xtrain_jax.models.router import Routing, load_balancing_loss, top_k_router
from xtrain_jax.models.weights import Observed
from xtrain_jax.ops.cross_entropy.api import IGNORE_INDEX, Reduction
from xtrain_jax.ops.layers.stream import Stream
from xtrain_jax.ops.matmul import matmul
from xtrain_jax.ops.moe.api import moe
from xtrain_jax.ops.norm import rms_norm


@jax.named_scope("experts")
def norm_experts(
    config: ExpertConfig, stream: Stream, norm_weight: jax.Array, experts: Experts, *, eps: float
) -> tuple[Stream, Routing]:
    """The stream plus the experts' mixture of its norm, and the router's choices."""
    x, router = rms_norm(stream.values, norm_weight, eps=eps, dtype=stream.values.dtype), experts.router
    if isinstance(router, Observed):
        router.record(x)
        router = router.base
    # In 16 bits, many logits would tie.
    logits = matmul(x, router, preferred_element_type=accumulation_dtype(x.dtype))
    routing = top_k_router(logits, config.top_k, scoring=config.scoring, normalize=config.normalize)
    y = moe(x, routing.expert_ids, routing.expert_weights, experts.gate, experts.up, experts.down)
    return Stream.of(stream.values + y), routing


def aux_loss_gradient(
    config: ExpertConfig, routings: Sequence[Routing], labels: jax.Array, reduction: Reduction
) -> jax.Array:
    """Zero, with the gradient of `config.balance` times the layers' mean loss, to add to a cross-entropy.

    Each label that counts there adds its sequence's loss once. Taken within a sequence, that loss does not
    depend on how a batch is shared among devices. It leaves out the padding after the last such label.
    """
    counted = labels != IGNORE_INDEX
    used = lax.cummax(counted.astype(jnp.int32), axis=counted.ndim - 1, reverse=True)
    mean = jnp.stack([load_balancing_loss(routing, mask=used) for routing in routings]).mean(0)
    terms = jnp.where(counted, config.balance * (mean - lax.stop_gradient(mean))[..., None], 0)
    if reduction == "none":
        return terms
    return terms.sum() / (jnp.maximum(counted.sum(dtype=terms.dtype), 1) if reduction == "mean" else 1)
