"""Llama, and models in its format such as SmolLM2: optional biases on attention and on the MLP."""

from typing import Any

from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.hf.config_values import ConfigJson, get, unsupported

ARCHITECTURE: str = "LlamaForCausalLM"


def read(settings: ConfigJson) -> dict[str, Any]:
    if settings.get("sliding_window"):  # Qwen's files have one too, but it is off without use_sliding_window.
        raise unsupported("sliding_window", settings["sliding_window"], "no window")
    bias = get(settings, "attention_bias", bool, False)
    return dict(qkv_bias=bias, out_bias=bias, mlp_bias=get(settings, "mlp_bias", bool, False))


def write(config: ModelConfig) -> ConfigJson | None:
    if config.experts or config.qk_norm or config.qkv_bias != config.out_bias:
        return None
    return {"attention_bias": config.qkv_bias, "mlp_bias": config.mlp_bias}
