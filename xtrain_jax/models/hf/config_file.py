"""`ModelConfig` to and from the config.json of transformers, in its old spellings and its new.

A setting with which transformers would compute something that we do not is refused, never ignored.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

from xtrain_jax.models.config import ExpertConfig, ModelConfig, RopeScaling
from xtrain_jax.models.hf.files import read_json

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
FILES = (CONFIG, GENERATION_CONFIG)

# What we write is stamped with one of these formats. The quantised one is also its `model_type`, so that
# transformers refuses it: given only an unknown `quantization_config`, it would run on random weights.
PLAIN, QUANTIZED, VERSION = "huggingface", "xtrain_jax_quantized", 1

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}

_SIZES = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
}
_LLAMA3 = {
    "factor": ("factor", float),
    "low_turns": ("low_freq_factor", float),
    "high_turns": ("high_freq_factor", float),
    "original_context": ("original_max_position_embeddings", int),
}
# Settings of which we compute one value only.
_FIXED = {
    "hidden_act": "silu",
    "attention_dropout": 0.0,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "use_sliding_window": False,
    "is_causal": True,
    "quantization_config": None,
}
_KINDS = {int: "a whole number above 0", float: "a number above 0", bool: "true or false", dict: "an object"}
_REQUIRED = object()


def _get(settings: dict[str, Any], name: str, kind: type, default: Any = _REQUIRED) -> Any:
    value = settings.get(name)
    if value is None and default is not _REQUIRED:
        return default
    if kind is float and type(value) is int:
        value = float(value)
    if type(value) is not kind or (kind in (int, float) and not value > 0):  # pyright: ignore
        got = json.dumps(value) if name in settings else "nothing"
        raise ValueError(f"{name} must be {_KINDS[kind]}; got {got}. Mend the file, or download it again.")
    return value


def _unsupported(name: str, value: Any, supported: str) -> ValueError:
    return ValueError(
        f"{name} is {json.dumps(value):.80}, which is not supported. Use a model with {supported}."
    )


def _rope(settings: dict[str, Any]) -> dict[str, Any]:
    """Old files have `rope_theta` beside `rope_scaling`; new ones have both in `rope_parameters`."""
    name = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    given = _get(settings, name, dict, {})
    theta = _get(given, "rope_theta", float, _get(settings, "rope_theta", float, 10000.0))
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise _unsupported(f"the type of {name}", kind, '"default" or "llama3"')
    fields = _LLAMA3 if kind == "llama3" else {}
    known = {"rope_type", "type", "rope_theta", *(theirs for theirs, _ in fields.values())}
    for key in sorted(given.keys() - known):
        if given[key] not in (None, _FIXED.get(key)):
            raise _unsupported(f"{name}.{key}", given[key], "no such setting")
    scaling = {ours: _get(given, *theirs) for ours, theirs in fields.items()}
    return dict(rope_theta=theta, rope_scaling=RopeScaling(**scaling) if scaling else None)


def _experts(settings: dict[str, Any], layers: int) -> ExpertConfig:
    """New files count the experts in `num_local_experts`. Two settings each keep some layers dense."""
    listed, every = settings.get("mlp_only_layers") or [], _get(settings, "decoder_sparse_step", int, 1)
    if not isinstance(listed, list) or not all(type(layer) is int for layer in listed):
        raise _unsupported("mlp_only_layers", listed, "a list of layer numbers there")
    balanced = settings.get("router_aux_loss_coef") != 0
    return ExpertConfig(
        count=_get(settings, "num_local_experts" if "num_local_experts" in settings else "num_experts", int),
        top_k=_get(settings, "num_experts_per_tok", int),
        mlp_width=_get(settings, "moe_intermediate_size", int),
        normalize=_get(settings, "norm_topk_prob", bool, False),
        balance=_get(settings, "router_aux_loss_coef", float, 0.001) if balanced else 0.0,
        dense_layers=tuple(i for i in range(layers) if i in listed or (i + 1) % every),
    )


def _model_type(settings: dict[str, Any]) -> str:
    stamp = _get(settings, "xtrain_jax", dict, {"format": PLAIN, "version": VERSION})
    if stamp.get("format") not in (PLAIN, QUANTIZED) or stamp.get("version") != VERSION:
        raise ValueError(
            f"its format is {stamp.get('format')!r}, version {stamp.get('version')}, and this release reads "
            f"version {VERSION} of {PLAIN!r} and {QUANTIZED!r}. Upgrade xtrain-jax."
        )
    kind = (stamp if stamp["format"] == QUANTIZED else settings).get("model_type")
    if kind not in list(ARCHITECTURES):
        raise _unsupported("model_type", kind, "one of " + ", ".join(ARCHITECTURES))
    if settings.get("architectures") not in (None, [ARCHITECTURES[kind]]):
        raise _unsupported("architectures", settings["architectures"], ARCHITECTURES[kind])
    return kind


def _parse(settings: dict[str, Any]) -> ModelConfig:
    kind = _model_type(settings)
    for name, only in _FIXED.items():
        if settings.get(name) not in (None, only):
            raise _unsupported(name, settings[name], f"{name} {json.dumps(only)}")
    for layer_type in settings.get("layer_types") or ():
        if layer_type != "full_attention":
            raise _unsupported("one of layer_types", layer_type, '"full_attention" throughout')
    if kind == "llama" and settings.get("sliding_window"):  # Qwen's is off without use_sliding_window.
        raise _unsupported("sliding_window", settings["sliding_window"], "no window")

    sizes = {ours: _get(settings, theirs, int) for ours, theirs in _SIZES.items()}
    bias = kind != "qwen2" and _get(settings, "attention_bias", bool, False)
    return ModelConfig(
        **sizes,
        **_rope(settings),
        kv_heads=_get(settings, "num_key_value_heads", int, sizes["heads"]),
        head_dim=_get(
            settings, "head_dim", int, 128 if kind == "qwen3" else sizes["width"] // sizes["heads"]
        ),
        qk_norm=kind in ("qwen3", "qwen3_moe"),
        qkv_bias=bias or kind == "qwen2",
        out_bias=bias,
        mlp_bias=kind == "llama" and _get(settings, "mlp_bias", bool, False),
        tied_head=_get(settings, "tie_word_embeddings", bool, False),
        norm_eps=_get(settings, "rms_norm_eps", float, 1e-6),
        context=_get(settings, "max_position_embeddings", int, None),
        experts=_experts(settings, sizes["layers"]) if kind == "qwen3_moe" else None,
    )


def _stop_tokens(folder: Path) -> tuple[int, ...]:
    """A chat model often names the end of its turn only in its generation config."""
    for path in (folder / GENERATION_CONFIG, folder / CONFIG):
        if (given := read_json(path, optional=True).get("eos_token_id")) is not None:
            ids = tuple(given) if isinstance(given, list) else (given,)
            if not all(type(token) is int for token in ids):
                raise ValueError(f"{path}: eos_token_id must be a token id or a list of them; got {given!r}.")
            return ids
    return ()


def read_config(folder: Path) -> ModelConfig:
    settings = read_json(folder / CONFIG)
    try:
        config = _parse(settings)
    except ValueError as error:
        raise ValueError(f"{folder / CONFIG}: {error}") from None
    return dataclasses.replace(config, stop_tokens=_stop_tokens(folder))


def _qwen3_moe(config: ModelConfig, experts: ExpertConfig) -> dict[str, Any]:
    if (
        not config.qk_norm
        or config.qkv_bias != config.out_bias
        or config.mlp_bias
        or experts.scoring != "softmax"
    ):
        raise ValueError(
            "Experts are exported as Qwen3-MoE, so this model cannot be. Give it qk_norm, softmax scoring, "
            "no mlp_bias, and both qkv_bias and out_bias or neither."
        )
    return {
        "attention_bias": config.qkv_bias,
        "num_experts": int(experts.count),
        "num_experts_per_tok": int(experts.top_k),
        "moe_intermediate_size": int(experts.mlp_width),
        "norm_topk_prob": experts.normalize,
        "router_aux_loss_coef": float(experts.balance),
        "decoder_sparse_step": 1,
        "mlp_only_layers": [int(layer) for layer in experts.dense_layers],
    }


def _architecture(config: ModelConfig) -> tuple[str, dict[str, Any]]:
    """The `model_type` that has this config's norms, biases and experts, and its settings for them."""
    if config.experts:
        return "qwen3_moe", _qwen3_moe(config, config.experts)
    if config.qkv_bias == config.out_bias and not config.qk_norm:
        return "llama", {"attention_bias": config.qkv_bias, "mlp_bias": config.mlp_bias}
    if config.qkv_bias == config.out_bias and not config.mlp_bias:
        return "qwen3", {"attention_bias": config.qkv_bias}
    if config.qkv_bias and not (config.out_bias or config.mlp_bias or config.qk_norm):
        return "qwen2", {}
    chosen = [name for name in ("qk_norm", "qkv_bias", "out_bias", "mlp_bias") if getattr(config, name)]
    raise ValueError(
        f"None of Llama, Qwen2 and Qwen3 has just {' and '.join(chosen)}, so this model cannot be exported. "
        "Give it both qkv_bias and out_bias or neither, and not both of qk_norm and mlp_bias."
    )


def config_files(config: ModelConfig, dtype: str, *, quantized: bool) -> dict[str, dict[str, Any]]:
    """The contents of `FILES`, in the old spellings, which every version of transformers reads."""
    kind, particulars = _architecture(config)
    scaling = config.rope_scaling and {
        "rope_type": "llama3",
        **{theirs: cast(getattr(config.rope_scaling, ours)) for ours, (theirs, cast) in _LLAMA3.items()},
    }
    stop = {"eos_token_id": [int(token) for token in config.stop_tokens] or None}
    settings = {
        "xtrain_jax": {"format": QUANTIZED if quantized else PLAIN, "version": VERSION, "model_type": kind},
        "architectures": [ARCHITECTURES[kind]],
        "model_type": QUANTIZED if quantized else kind,
        **{theirs: int(getattr(config, ours)) for ours, theirs in _SIZES.items()},
        "num_key_value_heads": int(config.kv_heads),
        "head_dim": int(config.head_dim),
        **particulars,
        "hidden_act": "silu",
        "tie_word_embeddings": config.tied_head,
        "rms_norm_eps": float(config.norm_eps),
        "rope_theta": float(config.rope_theta),
        "rope_scaling": scaling,
        **({"max_position_embeddings": int(config.context)} if config.context else {}),
        "bos_token_id": None,  # or Llama's default, 1, would be assumed
        **stop,
        "torch_dtype": dtype,
    }
    return {GENERATION_CONFIG: stop, CONFIG: settings}
