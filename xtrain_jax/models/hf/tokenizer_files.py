"""A tokenizer's files, as transformers reads and writes them. What we do not use is passed on unchanged."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xtrain_jax.models.hf import tokenizer_settings
from xtrain_jax.models.hf.files import Contents, ModelFolder, Source, first_line, locate, read_json

if TYPE_CHECKING:
    import tokenizers

TOKENIZER, SETTINGS, SPECIAL_TOKENS = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE, NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"
ADDED_TOKENS = "added_tokens.json"
# Other programs read the vocabulary from these.
_VOCABULARY = ("vocab.json", "merges.txt", "tokenizer.model", ADDED_TOKENS)
_GENERIC_CLASS = "PreTrainedTokenizerFast"


def read_utf8(path: Path) -> bytes:
    """Without a byte order mark, which transformers would not skip."""
    try:
        return path.read_text(encoding="utf-8-sig").encode()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Download it again, or save it as UTF-8.") from None


def read(source: Source) -> tuple["tokenizers.Tokenizer", Contents]:
    """The tokenizer of a model or of a tokenizer.json file, and the files that came with it."""
    if (path := Path(source).expanduser()).is_file():
        folder = ModelFolder(path.parent)
    else:
        needed = (TOKENIZER, SETTINGS, SPECIAL_TOKENS, TEMPLATE)
        folder = locate(source, needed, unless_offline=(NAMED_TEMPLATES, *_VOCABULARY))
        path = folder / TOKENIZER
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Save the model's tokenizer there, as a {TOKENIZER}.")
    files: dict[str, Any] = {TOKENIZER: read_utf8(path)}
    files |= {name: read_json(folder / name) for name in folder.find(SETTINGS, SPECIAL_TOKENS)}
    files |= {name: read_utf8(folder / name) for name in folder.find(TEMPLATE, NAMED_TEMPLATES)}
    if path.name == TOKENIZER:
        files |= {name: (folder / name).read_bytes() for name in folder.find(*_VOCABULARY)}
    try:
        return _backend(files), files
    except Exception as error:  # The library raises nothing narrower.
        cause = first_line(error)
        raise ValueError(
            f"{path} is not a tokenizer, or its settings are not valid ({cause}). Download it again."
        ) from None


def plain_backend(files: Contents) -> "tokenizers.Tokenizer":
    """That of tokenizer.json alone."""
    import tokenizers

    backend = tokenizers.Tokenizer.from_str(files[TOKENIZER].decode())
    # A file may ask for either, which would silently change a prompt.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _settings(files: Contents) -> dict[str, Any]:
    added = json.loads(files.get(ADDED_TOKENS, "{}"))
    return tokenizer_settings.merged(files.get(SETTINGS, {}), files.get(SPECIAL_TOKENS, {}), added)


def _backend(files: Contents) -> "tokenizers.Tokenizer":
    backend, settings = plain_backend(files), _settings(files)
    tokenizer_settings.apply_legacy_setting(backend, settings)
    tokenizer_settings.add_tokens(backend, settings)
    return backend


def special_tokens(files: Contents) -> dict[str, str]:
    """Their text by role, such as `"eos_token"`."""
    return tokenizer_settings.special_tokens(_settings(files))


def _listed_templates(settings: Mapping[str, Any]) -> dict[str, str]:
    given, templates = settings.get("chat_template"), {}
    for entry in given if isinstance(given, list) else [{"name": "default", "template": given}]:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates[name] = template
    return templates


def _template_files(files: Contents) -> dict[str, str]:
    named = {Path(name).stem: name for name in files if Path(name).match(NAMED_TEMPLATES)}
    return named | ({"default": TEMPLATE} if TEMPLATE in files else {})


def chat_templates(files: Contents) -> dict[str, str]:
    """By name, of which one is usually "default". Files of their own hide those in the settings."""
    in_files = {name: files[file].decode() for name, file in _template_files(files).items()}
    return in_files or _listed_templates(files.get(SETTINGS, {}))


def _set_templates(files: dict[str, Any], templates: Mapping[str, str]) -> None:
    """A list of templates stays in the settings: any template's file would hide it from transformers."""
    settings, own_files = files[SETTINGS], _template_files(files)
    is_list = isinstance(settings.get("chat_template"), list)
    if is_list:
        settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    elif "chat_template" in settings:
        settings["chat_template"] = templates.get("default")
    for file in own_files.values():
        del files[file]
    for name, text in templates.items() if own_files or not is_list else ():
        files[TEMPLATE if name == "default" else NAMED_TEMPLATES.replace("*", Path(name).name)] = (
            text.encode()
        )


def _make_portable(settings: dict[str, Any]) -> None:
    """Respells what transformers 4 or 5 would fail on."""
    # We copy no code, and version 4 lacks this name of the generic class.
    if settings.pop("auto_map", None) or settings.get("tokenizer_class") in (None, "TokenizersBackend"):
        settings["tokenizer_class"] = _GENERIC_CLASS
    if isinstance(settings.get("extra_special_tokens"), list):  # In version 4 this key holds an object.
        extra = settings.pop("extra_special_tokens")
        settings["additional_special_tokens"] = extra or settings.get("additional_special_tokens", [])
    # Version 4 would otherwise add `token_type_ids`, which `generate` refuses.
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    settings.setdefault("clean_up_tokenization_spaces", False)


def contents(
    source: Contents, backend: "tokenizers.Tokenizer", tokens: Mapping[str, str], templates: Mapping[str, str]
) -> Contents:
    """The files of `source`, rewritten wherever the other arguments are no longer what they say."""
    before = special_tokens(source)
    changes = {
        role: tokens.get(role) for role in {**before, **tokens} if tokens.get(role) != before.get(role)
    }
    files = {SETTINGS: {}, **source}
    for name in files.keys() & {SETTINGS, SPECIAL_TOKENS}:
        files[name] = files[name] | changes
    definition = backend.to_str()
    if TOKENIZER not in source or _backend(source).to_str() != definition:
        files = {name: x for name, x in files.items() if name not in _VOCABULARY}
        files[TOKENIZER] = definition.encode()
        for key in ("tokenizer_class", "added_tokens_decoder"):  # Both describe the earlier vocabulary.
            files[SETTINGS].pop(key, None)
        if tokenizer_settings.LISTED in source.get(
            SETTINGS, {}
        ):  # Without that list, this file would prevail.
            files.pop(SPECIAL_TOKENS, None)
    _set_templates(files, templates)
    _make_portable(files[SETTINGS])
    return files


def existing(path: Path) -> list[str]:
    """The files of the tokenizer that is in a folder. With none there, a vocab.json is someone else's."""
    folder = ModelFolder(path)
    vocabulary = _VOCABULARY if folder.find(TOKENIZER, SETTINGS) else ()
    return folder.find(TOKENIZER, SETTINGS, SPECIAL_TOKENS, TEMPLATE, NAMED_TEMPLATES, *vocabulary)
