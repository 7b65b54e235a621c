"""The chat template that a run trains with, and exports."""

import dataclasses
import json
import re
from collections.abc import Iterable
from pathlib import Path

from xtrain_jax.models.hf.tokenizer_files import read_utf8
from xtrain_jax.models.tokenizer import Tokenizer

# A tokenizer with no end-of-text token, such as the byte tokenizer, ends a turn with ASCII's EOT.
_END = r"{%- set end = eos_token or '\x04' %}"
PLAIN = r"""
{%- if tools %}{{ 'tools:\n' + tools | tojson + end + '\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role + ':\n' }}
    {%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- end + '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'assistant:\n' }}{% endif %}"""
RAW = """
{%- for message in messages %}
    {{- message.content + (end if message.role == 'assistant' else '') }}
{%- endfor %}"""
BUILT_IN = {"plain": PLAIN, "raw": RAW}


def with_chat_template(tokenizer: Tokenizer, choice: str | None = None) -> Tokenizer:
    """`tokenizer` with the template that `choice` names: one of its own, one of `BUILT_IN`, or a file.

    By default it keeps its own, or gets the plain one if it has none.
    """
    own = {name: template for name, template in tokenizer.templates.items() if template}
    if choice is None and own:
        return tokenizer
    if (choice := choice or "plain") in own:
        template = own[choice]
    elif choice in BUILT_IN:
        opening = tokenizer.spelling(tokenizer.affixes[0])
        template = "{{ " + json.dumps(opening, ensure_ascii=False) + " }}" + _END + BUILT_IN[choice]
    elif Path(choice).is_file():
        template = read_utf8(Path(choice)).decode()
    else:
        names = ", ".join(own | BUILT_IN)
        raise ValueError(f"chat_template must be a file or one of {names}; got {choice!r}.")
    # Whoever loads the export must get this template for chats with tools too.
    others = {name: x for name, x in own.items() if name != "tool_use"}
    return dataclasses.replace(tokenizer, chat_template=template, named_templates=others)


def check_options(tokenizer: Tokenizer, names: Iterable[str]) -> None:
    templates = " ".join(tokenizer.templates.values())
    for name in names:
        if name in ("messages", "add_generation_prompt", "template"):
            raise ValueError(f"The template option {name} is set by the run itself. Leave it out.")
        if name not in re.findall(r"\w+", templates):
            raise ValueError(f"The chat template of {tokenizer.origin} has no option {name}. Check its name.")
