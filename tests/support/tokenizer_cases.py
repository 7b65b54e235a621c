"""Tokenizers in Llama 2's manner, whose other files change what tokenizer.json alone would give."""

import json

import tokenizers
from tokenizers import normalizers

SAMPLE = "a</s>a<e>a"
_VOCABULARY = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "<", ">", "/", "s", "e"]
_LISTED = {"added_tokens_decoder": {"11": {"content": "<e>", "special": True, "normalized": False}}}
_LLAMA = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}
_SPLIT, _WHOLE = "<s> ▁a </s> ▁a < e > a", "<s> ▁a </s> ▁a <e> ▁a"
# The files, the tokens of `SAMPLE`, and the end-of-text token.
CASES = {
    "plain": ({}, _SPLIT, "</s>"),
    "listed": ({"tokenizer_config": _LISTED}, _WHOLE, "</s>"),
    "only a role": ({"tokenizer_config": {"eos_token": "<e>"}}, _WHOLE, "<e>"),
    "additional": ({"tokenizer_config": {"additional_special_tokens": ["<e>"]}}, _WHOLE, "</s>"),
    "the map": ({"special_tokens_map": {"eos_token": "<e>"}}, _WHOLE, "<e>"),
    "the map beside a list": (
        {"tokenizer_config": _LISTED, "special_tokens_map": {"eos_token": "<e>"}},
        _WHOLE,
        "</s>",
    ),
    "legacy false": ({"tokenizer_config": _LLAMA}, "<s> ▁a </s> a < e > a", "</s>"),
}


def write_case(folder, case):
    model = tokenizers.models.BPE({x: i for i, x in enumerate(_VOCABULARY)}, [("▁", "a")], unk_token="<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_special_tokens(_VOCABULARY[:3])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    files = CASES[case][0]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    for name, content in (files | {"tokenizer_config": settings | files.get("tokenizer_config", {})}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
