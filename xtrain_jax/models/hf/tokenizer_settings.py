"""What a tokenizer's settings add to its tokenizer.json, by the rules of transformers."""

import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import tokenizers

LISTED = "added_tokens_decoder"
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def merged(
    settings: dict[str, Any], special_tokens_map: dict[str, Any], added: dict[str, int]
) -> dict[str, Any]:
    """The older files count only if tokenizer_config.json lists no added tokens, and then they prevail."""
    if LISTED in settings:
        return settings
    return settings | special_tokens_map | {LISTED: {i: text for text, i in added.items()}}


def _content(token: Any) -> Any:
    """A token is spelt as its text, or as an object with that `content`."""
    return token.get("content") if isinstance(token, dict) else token


def _by_role(settings: dict[str, Any]) -> dict[str, Any]:
    extra = settings.get("extra_special_tokens")
    roles = {role: token for role, token in settings.items() if role.endswith("_token")}
    roles |= extra if isinstance(extra, dict) else {}
    # New tokens get their ids in this order.
    usual = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    return {role: roles[role] for role in (*usual, *roles) if isinstance(_content(roles.get(role)), str)}


def special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Their text by role, such as `"eos_token"`."""
    return {role: _content(token) for role, token in _by_role(settings).items()}


def add_tokens(backend: "tokenizers.Tokenizer", settings: dict[str, Any]) -> None:
    """Adds the listed tokens in order of id, and then the special tokens that are still missing."""
    import tokenizers

    def made(token: Any, **overrides: bool) -> tokenizers.AddedToken:
        options = {x: token[x] for x in _TOKEN_OPTIONS if isinstance(token, dict) and x in token}
        return tokenizers.AddedToken(_content(token), **options | overrides)

    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    special = [*_by_role(settings).values(), *(extra if isinstance(extra, list) else [])]
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    spellings, added = set(map(_content, special)), {}
    for _, token in sorted(settings[LISTED].items(), key=lambda item: int(item[0])):
        if (text := _content(token)) not in known or isinstance(token, dict):
            added[text] = made(token, special=True) if text in spellings else made(token)
    for token in special:
        if _content(token) not in known:
            added.setdefault(_content(token), made(token, special=True))
    backend.add_tokens([token for text, token in added.items() if repr(token) != repr(known.get(text))])


def apply_legacy_setting(backend: "tokenizers.Tokenizer", settings: dict[str, Any]) -> None:
    """With `legacy: false`, Llama 2's tokenizer puts its space mark only at the start of the text.

    Older tokenizer.json files put one after each special token too.
    """
    import tokenizers

    if settings.get("legacy") is not False or "Llama" not in str(settings.get("tokenizer_class")):
        return
    stages = [json.loads(x.__getstate__()) for x in (backend.normalizer, backend.pre_tokenizer) if x]
    if "▁" in str(stages):  # Some byte-level tokenizers name that class too.
        scheme = "never" if settings.get("add_prefix_space") is False else "first"
        backend.normalizer = None  # pyright: ignore[reportAttributeAccessIssue]
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", scheme, split=False)
