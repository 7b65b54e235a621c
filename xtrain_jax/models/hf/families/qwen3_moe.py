"""Qwen3-MoE: Qwen3's attention, and experts behind a softmax router."""

import dataclasses
from typing import Any

from xtrain_jax.models.config import ExpertConfig, ModelConfig
from xtrain_jax.models.hf.config_values import ConfigJson, get, unsupported
from xtrain_jax.models.hf.families import qwen3

ARCHITECTURE: str = "Qwen3MoeForCausalLM"


def _experts(settings: ConfigJson) -> ExpertConfig:
    """New files count the experts in `num_local_experts`. Two settings each keep some layers dense."""
    listed, every = settings.get("mlp_only_layers") or [], get(settings, "decoder_sparse_step", int, 1)
    if not isinstance(listed, list) or not all(type(layer) is int for layer in listed):
        raise unsupported("mlp_only_layers", listed, "a list of layer numbers there")
    layers, balanced = get(settings, "num_hidden_layers", int), settings.get("router_aux_loss_coef") != 0
    return ExpertConfig(
        count=get(settings, "num_local_experts" if "num_local_experts" in settings else "num_experts", int),
        top_k=get(settings, "num_experts_per_tok", int),
        mlp_width=get(settings, "moe_intermediate_size", int),
        normalize=get(settings, "norm_topk_prob", bool, False),
        balance=get(settings, "router_aux_loss_coef", float, 0.001) if balanced else 0.0,
        dense_layers=tuple(i for i in range(layers) if i in listed or (i + 1) % every),
    )


def read(settings: ConfigJson) -> dict[str, Any]:
    bias = get(settings, "attention_bias", bool, False)
    return dict(qk_norm=True, qkv_bias=bias, out_bias=bias, experts=_experts(settings))


def write(config: ModelConfig) -> ConfigJson | None:
    if (experts := config.experts) is None:
        return None
    attention = qwen3.write(dataclasses.replace(config, experts=None))
    if attention is None or experts.scoring != "softmax":
        raise ValueError(
            "Experts are exported as Qwen3-MoE, so this model cannot be. Give it qk_norm, softmax scoring, "
            "no mlp_bias, and both qkv_bias and out_bias or neither."
        )
    return attention | {
        "num_experts": int(experts.count),
        "num_experts_per_tok": int(experts.top_k),
        "moe_intermediate_size": int(experts.mlp_width),
        "norm_topk_prob": experts.normalize,
        "router_aux_loss_coef": float(experts.balance),
        "decoder_sparse_step": 1,
        "mlp_only_layers": [int(layer) for layer in experts.dense_layers],
    }
