"""Qwen2 and Qwen2.5: a bias on the queries, keys and values, and no other."""

from typing import Any

from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.hf.config_values import ConfigJson

ARCHITECTURE: str = "Qwen2ForCausalLM"


def read(settings: ConfigJson) -> dict[str, Any]:
    return dict(qkv_bias=True)


def write(config: ModelConfig) -> ConfigJson | None:
    if config.experts or config.qk_norm or config.out_bias or config.mlp_bias or not config.qkv_bias:
        return None
    return {}
