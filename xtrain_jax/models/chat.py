"""Chat templates. They come with a model from anyone, so they run in jinja2's sandbox."""

import functools
import json
import time
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from xtrain_jax.models.hf.files import first_line


class _GenerationTag(ext.Extension):
    """Some templates mark the replies with `{% generation %}`, which changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # pyright: ignore[reportIncompatibleVariableOverride]

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    """With the settings and names that templates written for transformers count on."""
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # not escaped for HTML
    return environment.from_string(
        template, {"raise_exception": _raise_exception, "strftime_now": time.strftime}
    )


def render(template: str, origin: str, **variables: Any) -> str:
    try:
        return _compiled(template).render({"tools": None, "documents": None} | variables)
    except Exception as error:  # A template is a program, and can raise anything.
        raise ValueError(
            f"The chat template of {origin} failed: {first_line(error)}. "
            "Change the messages or the template, or give plain text."
        ) from None
