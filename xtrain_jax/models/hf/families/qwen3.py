"""Qwen3: an RMSNorm on each head of the queries and keys, and optional biases on attention."""

from typing import Any

from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.hf.config_values import ConfigJson, get

ARCHITECTURE: str = "Qwen3ForCausalLM"


def read(settings: ConfigJson) -> dict[str, Any]:
    bias = get(settings, "attention_bias", bool, False)
    return dict(qk_norm=True, qkv_bias=bias, out_bias=bias, head_dim=get(settings, "head_dim", int, 128))


def write(config: ModelConfig) -> ConfigJson | None:
    if config.experts or not config.qk_norm or config.mlp_bias or config.qkv_bias != config.out_bias:
        return None
    return {"attention_bias": config.qkv_bias}
