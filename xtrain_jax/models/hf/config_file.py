"""`ModelConfig` to and from the config.json of transformers, in its old spellings and its new.

A setting with which transformers would compute something that we do not is refused, never ignored.
"""

import dataclasses
import json
from typing import Any

from xtrain_jax.models.config import ExpertConfig, ModelConfig, RopeScaling
from xtrain_jax.models.hf.families import FAMILIES, FLAGS, Family
from xtrain_jax.models.hf.files import ModelFolder, read_json

type ConfigJson = dict[str, Any]

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
FILES = (CONFIG, GENERATION_CONFIG)

# What we write states one of these formats. The quantised one is also its `model_type`, so that
# transformers refuses it: given only an unknown `quantization_config`, it would run on random weights.
PLAIN, QUANTIZED, VERSION = "huggingface", "xtrain_jax_quantized", 1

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
# Keys of a source that could contradict `ModelConfig`, or that name files which an export lacks.
_DROPPED = (
    *("rope_parameters", "num_local_experts", "layer_types", "max_position_embeddings"),
    *("auto_map", "transformers_weights"),
)
# transformers takes these from config.json only if there is no generation config.
_GENERATION_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_length"),
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty"),
)
_KINDS = {int: "a whole number above 0", float: "a number above 0", bool: "true or false", dict: "an object"}
_REQUIRED = object()


def _get(settings: ConfigJson, name: str, kind: type, default: Any = _REQUIRED) -> Any:
    value = settings.get(name)
    if value is None and default is not _REQUIRED:
        return default
    if kind is float and type(value) is int:
        value = float(value)
    if type(value) is not kind or (kind in (int, float) and not value > 0):  # pyright: ignore
        got = json.dumps(value) if name in settings else "nothing"
        raise ValueError(f"{name} must be {_KINDS[kind]}; got {got}. Fix the file, or download it again.")
    return value


def _unsupported(name: str, value: Any, supported: str) -> ValueError:
    shown = json.dumps(value)
    return ValueError(f"{name} is {shown:.80}, which is not supported. Use a model with {supported}.")


def _rope(settings: ConfigJson) -> dict[str, Any]:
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


def _experts(settings: ConfigJson, layers: int) -> ExpertConfig:
    """New files count the experts in `num_local_experts`. Two settings each keep some layers dense."""
    listed, every = settings.get("mlp_only_layers") or [], _get(settings, "decoder_sparse_step", int, 1)
    if not isinstance(listed, list) or not all(type(layer) is int for layer in listed):
        raise _unsupported("mlp_only_layers", listed, "a list of layer numbers there")
    is_balanced = settings.get("router_aux_loss_coef") != 0
    return ExpertConfig(
        count=_get(settings, "num_local_experts" if "num_local_experts" in settings else "num_experts", int),
        top_k=_get(settings, "num_experts_per_tok", int),
        mlp_width=_get(settings, "moe_intermediate_size", int),
        normalize=_get(settings, "norm_topk_prob", bool, False),
        balance=_get(settings, "router_aux_loss_coef", float, 0.001) if is_balanced else 0.0,
        dense_layers=tuple(i for i in range(layers) if i in listed or (i + 1) % every),
    )


def _flags(family: Family, settings: ConfigJson) -> set[str]:
    """Those that are on."""
    switched = (flags for key, flags in family.switches.items() if _get(settings, key, bool, False))
    return set(family.always).union(*switched)


def _model_type(settings: ConfigJson) -> str:
    stated = _get(settings, "xtrain_jax", dict, {"format": PLAIN, "version": VERSION})
    if stated.get("format") not in (PLAIN, QUANTIZED) or stated.get("version") != VERSION:
        raise ValueError(
            f"its format is {stated.get('format')!r}, version {stated.get('version')}, and this release "
            f"reads version {VERSION} of {PLAIN!r} and {QUANTIZED!r}. Upgrade xtrain-jax."
        )
    model_type = (stated if stated["format"] == QUANTIZED else settings).get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise _unsupported("model_type", model_type, "one of " + ", ".join(FAMILIES))
    return model_type


def _parse(settings: ConfigJson) -> ModelConfig:
    family = FAMILIES[_model_type(settings)]
    if settings.get("architectures") not in (None, [family.architecture]):
        raise _unsupported("architectures", settings["architectures"], family.architecture)
    for name, only in _FIXED.items():
        if settings.get(name) not in (None, only):
            raise _unsupported(name, settings[name], f"{name} {json.dumps(only)}")
    for layer_type in settings.get("layer_types") or ():
        if layer_type != "full_attention":
            raise _unsupported("one of layer_types", layer_type, '"full_attention" throughout')
    for name in filter(settings.get, family.refused):
        raise _unsupported(name, settings[name], family.refused[name])

    sizes = {ours: _get(settings, theirs, int) for ours, theirs in _SIZES.items()}
    flags: dict[str, Any] = dict.fromkeys(_flags(family, settings), True)
    return ModelConfig(
        **sizes,
        **flags,
        **_rope(settings),
        kv_heads=_get(settings, "num_key_value_heads", int, sizes["heads"]),
        head_dim=_get(settings, "head_dim", int, family.head_dim or sizes["width"] // sizes["heads"]),
        tied_head=_get(settings, "tie_word_embeddings", bool, False),
        norm_eps=_get(settings, "rms_norm_eps", float, 1e-6),
        context=_get(settings, "max_position_embeddings", int, None),
        experts=_experts(settings, sizes["layers"]) if family.scoring else None,
    )


def _stop_tokens(settings: ConfigJson) -> tuple[Any, ...] | None:
    given = settings.get("eos_token_id")
    return None if given is None else tuple(given) if isinstance(given, list) else (given,)


def read_config(folder: ModelFolder) -> ModelConfig:
    files = {name: read_json(folder / name) for name in (CONFIG, *folder.find(GENERATION_CONFIG))}
    # A chat model often names the end of its turn only in its generation config.
    name = CONFIG if _stop_tokens(files.get(GENERATION_CONFIG, {})) is None else GENERATION_CONFIG
    try:
        config = _parse(files[CONFIG])
    except ValueError as error:
        raise ValueError(f"{folder / CONFIG}: {error}") from None
    stops = _stop_tokens(files[name]) or ()
    if not all(type(token) is int for token in stops):
        given = files[name]["eos_token_id"]
        raise ValueError(
            f"{folder / name}: eos_token_id must be a token id or a list of them; got {given!r}."
        )
    return dataclasses.replace(config, stop_tokens=stops, source_files=files)


def _expert_settings(experts: ExpertConfig) -> ConfigJson:
    return {
        "num_experts": int(experts.count),
        "num_experts_per_tok": int(experts.top_k),
        "moe_intermediate_size": int(experts.mlp_width),
        "norm_topk_prob": experts.normalize,
        "router_aux_loss_coef": float(experts.balance),
        "decoder_sparse_step": 1,
        "mlp_only_layers": [int(layer) for layer in experts.dense_layers],
    }


def _family_settings(config: ModelConfig) -> tuple[str, ConfigJson]:
    """The `model_type` that has this config's norms, biases and experts, and its settings for them."""
    chosen, experts = [flag for flag in FLAGS if getattr(config, flag)], config.experts
    for model_type, family in FAMILIES.items():
        settings = {key: flags[0] in chosen for key, flags in family.switches.items()}
        if family.scoring == (experts and experts.scoring) and _flags(family, settings) == set(chosen):
            return model_type, settings | (_expert_settings(experts) if experts else {})
    if experts:
        raise ValueError(
            "Experts are exported as Qwen3-MoE, so this model cannot be. Give it qk_norm, softmax scoring, "
            "no mlp_bias, and both qkv_bias and out_bias or neither."
        )
    raise ValueError(
        f"None of Llama, Qwen2 and Qwen3 has just {' and '.join(chosen)}, so this model cannot be exported. "
        "Give it both qkv_bias and out_bias or neither, and not both of qk_norm and mlp_bias."
    )


def _inherited(config: ModelConfig, model_type: str) -> tuple[ConfigJson, ConfigJson]:
    """What still holds of the source's config.json and generation_config.json, with the stop tokens."""
    source = config.source_files or {}  # pyright: ignore[reportAttributeAccessIssue]
    settings = source.get(CONFIG, {})
    generation = {key: settings[key] for key in _GENERATION_KEYS if settings.get(key) is not None}
    if settings and _model_type(settings) != model_type:  # Another family's keys may mean something else.
        settings = generation
    generation = dict(source.get(GENERATION_CONFIG, generation))
    settings = {key: value for key, value in settings.items() if key not in _DROPPED}
    if _stop_tokens(generation) != config.stop_tokens:
        generation["eos_token_id"] = [int(token) for token in config.stop_tokens] or None
        if _stop_tokens(settings) != config.stop_tokens:
            settings["eos_token_id"] = generation["eos_token_id"]
    for kept in (settings, generation):
        for key in ("bos_token_id", "pad_token_id"):
            if isinstance(kept.get(key), int) and kept[key] >= config.vocab_size:
                kept[key] = None
    return settings, generation


def config_files(config: ModelConfig, dtype: str, *, quantized: bool) -> dict[str, ConfigJson]:
    """The contents of `FILES`, in the old spellings, which every version of transformers reads."""
    model_type, family_settings = _family_settings(config)
    inherited, generation = _inherited(config, model_type)
    scaling = config.rope_scaling and {
        "rope_type": "llama3",
        **{theirs: cast(getattr(config.rope_scaling, ours)) for ours, (theirs, cast) in _LLAMA3.items()},
    }
    settings = {
        "bos_token_id": None,  # or Llama's default, 1, would be assumed
        "eos_token_id": generation.get("eos_token_id"),
        **inherited,
        "xtrain_jax": dict(format=QUANTIZED if quantized else PLAIN, version=VERSION, model_type=model_type),
        "architectures": [FAMILIES[model_type].architecture],
        "model_type": QUANTIZED if quantized else model_type,
        **{theirs: int(getattr(config, ours)) for ours, theirs in _SIZES.items()},
        "num_key_value_heads": int(config.kv_heads),
        "head_dim": int(config.head_dim),
        **family_settings,
        "hidden_act": "silu",
        "tie_word_embeddings": config.tied_head,
        "rms_norm_eps": float(config.norm_eps),
        "rope_theta": float(config.rope_theta),
        "rope_scaling": scaling,
        **({"max_position_embeddings": int(config.context)} if config.context else {}),
        "torch_dtype": dtype,
        "dtype": dtype,
    }
    return {GENERATION_CONFIG: generation, CONFIG: settings}
