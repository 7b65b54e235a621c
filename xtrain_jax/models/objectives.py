"""The losses of post-training: DPO and GRPO, with TRL's default conventions, and distillation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Integer

from pallas_kernels.formulas.dtypes import upcast
from xtrain_jax.dispatch.checks import check_shapes, constant
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.params import Params
from xtrain_jax.models.recompute import Recompute
from xtrain_jax.models.transformer import head_of, hidden_states
from xtrain_jax.ops.cross_entropy.api import Reduction, linear_kl_divergence
from xtrain_jax.weights.fp8 import without_codes
from xtrain_jax.weights.protocol import dense

ADVANTAGE_EPS = 1e-4

# An eager call is then one dispatch, and a traced one is the same program as with no `jit`.
_inlined = functools.partial(jax.jit, inline=True)


@_inlined
def dpo_loss(
    chosen: Float[Array, "*pairs"],
    rejected: Float[Array, "*pairs"],
    reference_chosen: Float[Array, "*pairs"],
    reference_rejected: Float[Array, "*pairs"],
    *,
    beta: float = 0.1,
) -> Float[Array, "*pairs"]:
    """Each pair's `−log σ(beta · ((chosen − reference_chosen) − (rejected − reference_rejected)))`.

    Each argument is a reply's log-probability, summed over its tokens. The reference's get no gradient.

    >>> print(f"{dpo_loss(-3.0, -5.0, -3.0, -5.0):.3f}")  # ln 2, for a model that is still its reference
    0.693
    """
    others = dict(rejected=rejected, reference_chosen=reference_chosen, reference_rejected=reference_rejected)
    shapes = {name: (jnp.asarray(x), jnp.shape(chosen)) for name, x in others.items()}
    check_shapes("dpo_loss", "chosen has", **shapes)
    gain = upcast(chosen) - lax.stop_gradient(upcast(reference_chosen))
    other = upcast(rejected) - lax.stop_gradient(upcast(reference_rejected))
    return -jax.nn.log_sigmoid(beta * (gain - other))


@_inlined
def group_advantages(rewards: Float[Array, "*groups samples"]) -> Float[Array, "*groups samples"]:
    """`(rewards − mean) / (std + 1e-4)` within each group, with the sample's standard deviation.

    A group of equal rewards gets exactly 0.

    >>> group_advantages(jnp.array([[0.0, 1.0, 2.0], [0.1, 0.1, 0.1]])).round(2).tolist()
    [[-1.0, 0.0, 1.0], [0.0, 0.0, 0.0]]
    """
    if (rewards := upcast(rewards)).shape[-1:] < (2,):
        raise ValueError(f"rewards must be [..., samples], with at least 2; got {list(rewards.shape)}.")
    rewards /= jnp.maximum(abs(rewards).max(-1, keepdims=True) / 2.0**40, 1)  # No square may overflow.
    rewards -= rewards[..., :1]  # The mean of equal numbers may round to another.
    spread = rewards.std(-1, ddof=1, keepdims=True)
    return (rewards - rewards.mean(-1, keepdims=True)) / (spread + ADVANTAGE_EPS)


def sampled_kl(log_probs: jax.Array, reference_log_probs: jax.Array) -> jax.Array:
    """Schulman's k3 estimate of KL(policy ‖ reference), from a token that the policy drew."""
    log_ratio = lax.stop_gradient(upcast(reference_log_probs)) - upcast(log_probs)
    return jnp.expm1(log_ratio) - log_ratio


def grpo_loss(
    log_probs: Float[Array, "*samples tokens"],
    advantages: Float[Array, "*samples"],
    *,
    old_log_probs: Float[Array, "*samples tokens"] | None = None,
    reference_log_probs: Float[Array, "*samples tokens"] | None = None,
    beta: float = 0.0,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
) -> Float[Array, "*samples tokens"]:
    """Each token's `−min(r · A, clip(r, 1 − epsilon, 1 + epsilon_high) · A) + beta · r · (eᵈ − d − 1)`.

    `r` is `exp(log_probs − old_log_probs)`, and `d` is `reference_log_probs − log_probs`. Only `log_probs`
    gets a gradient. Take the mean over the tokens that are not padding.

    Args:
      old_log_probs: under the weights that drew the samples. By default those are the present ones, so that
        `r` is 1 and has the gradient of `log_probs`.
      epsilon_high: by default `epsilon`.
    """
    if bool(beta := constant("beta", beta)) != (reference_log_probs is not None):
        raise ValueError(f"reference_log_probs needs a beta other than 0, and the reverse; got beta={beta}.")
    bounds = 1 - epsilon, 1 + (epsilon if epsilon_high is None else epsilon_high)
    return _grpo_loss(log_probs, advantages, old_log_probs, reference_log_probs, bounds, beta)


@_inlined
def _grpo_loss(
    log_probs: jax.Array,
    advantages: jax.Array,
    old_log_probs: jax.Array | None,
    reference_log_probs: jax.Array | None,
    bounds: tuple[float, float],
    beta: float,
) -> jax.Array:
    shape = (log_probs := upcast(log_probs)).shape
    others = dict(old_log_probs=(old_log_probs, shape), reference_log_probs=(reference_log_probs, shape))
    check_shapes("grpo_loss", "log_probs has those axes", advantages=(advantages, shape[:-1]), **others)
    log_ratio = log_probs - lax.stop_gradient(log_probs if old_log_probs is None else old_log_probs)
    ratio, advantages = jnp.exp(log_ratio), lax.stop_gradient(advantages)[..., None]
    low, high = bounds
    # `jnp.clip` would halve the gradient at a bound, and make it NaN where a clipped ratio has overflowed.
    is_clipped = jnp.where(advantages < 0, ratio < low, ratio > high)
    unclipped = jnp.exp(jnp.where(is_clipped, 0, log_ratio))
    losses = -advantages * jnp.where(is_clipped, jnp.where(advantages < 0, low, high), unclipped)
    if reference_log_probs is None:
        return losses
    return losses + beta * ratio * sampled_kl(log_probs, reference_log_probs)


def distillation_loss(
    config: ModelConfig,
    params: Params,
    teacher_config: ModelConfig,
    teacher_params: Params,
    tokens: Integer[Array, "*batch seq"],
    *,
    weights: Float[Array, "*batch seq"] | None = None,
    temperature: float = 1.0,
    reduction: Reduction = "mean",
    segment_ids: Integer[Array, "*batch seq"] | None = None,
    recompute: bool | Recompute = False,
    fp8: bool = False,
) -> Float[Array, "..."]:
    """`temperature²` times KL(teacher ‖ student) of the token after each of `tokens`, with no logits held.

    The models must share a tokenizer. If one pads its vocabulary further, those classes are left out.
    The teacher gets no gradient.

    Args:
      weights, reduction: as for `linear_kl_divergence`.
      segment_ids, recompute, fp8: as for `hidden_states`. The last two are for the student alone.
    """
    classes = min(config.vocab_size, teacher_config.vocab_size)

    def head(config: ModelConfig, params: Params, **options: Any) -> tuple[jax.Array, jax.Array, bool]:
        x = hidden_states(config, params, jnp.asarray(tokens), segment_ids=segment_ids, **options)
        table, transposed = without_codes(head_of(params))
        return x, lax.slice_in_dim(dense(table, x.dtype), 0, classes, axis=int(transposed)), transposed

    x, table, transposed = head(config, params, recompute=recompute, fp8=fp8)
    teacher_x, teacher_table, teacher_transposed = head(teacher_config, lax.stop_gradient(teacher_params))
    return temperature**2 * linear_kl_divergence(
        x,
        table,
        teacher_x,
        teacher_table,
        temperature=temperature,
        weights=weights,
        reduction=reduction,
        soft_cap=config.logit_cap,
        teacher_soft_cap=teacher_config.logit_cap,
        transpose_table=transposed,
        transpose_teacher_table=teacher_transposed,
    )
