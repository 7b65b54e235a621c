"""The model families, by `model_type`: what each has beyond the settings that all share."""

from collections.abc import Mapping
from typing import NamedTuple

FLAGS = ("qk_norm", "qkv_bias", "out_bias", "mlp_bias")  # fields of `ModelConfig`


class Family(NamedTuple):
    """A flag that is in neither `always` nor `switches` is off.

    Attributes:
      always: the flags that are on in every model of the family.
      switches: for each boolean key of config.json, the flags that it turns on.
      head_dim: where config.json has none. By default the heads share the width.
      scoring: that of its router, or None if it has no experts.
      refused: the keys that must not be set, each with what we support in its place.
    """

    architecture: str
    always: tuple[str, ...] = ()
    switches: Mapping[str, tuple[str, ...]] = {}
    head_dim: int | None = None
    scoring: str | None = None
    refused: Mapping[str, str] = {}


_ATTENTION_BIAS = {"attention_bias": ("qkv_bias", "out_bias")}
FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        switches=_ATTENTION_BIAS | {"mlp_bias": ("mlp_bias",)},
        # Qwen's files have a window too, but it is off without `use_sliding_window`.
        refused={"sliding_window": "no window"},
    ),
    "qwen2": Family("Qwen2ForCausalLM", ("qkv_bias",)),
    "qwen3": Family("Qwen3ForCausalLM", ("qk_norm",), _ATTENTION_BIAS, head_dim=128),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", ("qk_norm",), _ATTENTION_BIAS, scoring="softmax"),
}
