"""Writes docs/api.md from the docstrings of the public names: `make docs`."""

import ast
import inspect
import itertools
import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import xtrain_jax as xt
from xtrain_jax import training
from xtrain_jax.models.params import Experts, Layer

PAGE = pathlib.Path(__file__).with_name("api.md")
HEAD = """# API reference

<!-- `make docs` writes this page from the docstrings. -->

`xt` is `xtrain_jax`, and `training` is `xtrain_jax.training`. `Layer` and `Experts`, which `xt.Params` holds,
are in `xtrain_jax.models.params`."""
# By the folder that a name is defined in.
SECTIONS = {
    "rewrite": "Accelerate",
    "ops": "Ops",
    "weights": "Weights",
    "formulas": "Weights",
    "dispatch": "Routing",
    "caching": "Routing",
    "optim": "Optimizer",
    "models": "Models",
    "generation": "Generation",
    "training": "Training",
    "testing": "Testing",
}
FIELD_LIST = re.compile(r"(Args|Attributes|Returns|Raises):\n")


def entries() -> dict[str, Any]:
    """Each public function and class, by the name that users write."""
    public = {
        f"{prefix}.{name}": value
        for prefix, module in (("xt", xt), ("training", training), ("xt.testing", xt.testing))
        for name, value in sorted(vars(module).items())
        if not name.startswith("_") and not inspect.ismodule(value)
    }
    return public | {"Layer": Layer, "Experts": Experts}


def _markdown(paragraph: str) -> str:
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    if heading := FIELD_LIST.match(paragraph):
        fields = textwrap.dedent(paragraph[heading.end() :])
        fields = re.sub(r"^([\w*]+(?:, [\w*]+)*):", r"`\1`:", fields, flags=re.MULTILINE)
        return f"{heading[1]}:\n\n" + re.sub(r"^(?=\S)", "- ", fields, flags=re.MULTILINE)
    return paragraph


def _prose(docstring: str | None) -> list[str]:
    return [_markdown(paragraph) for paragraph in (docstring or "").split("\n\n") if paragraph]


def _signature(node: ast.FunctionDef, name: str) -> str:
    """On one line if it fits, and otherwise with a line for each parameter."""
    if node.args.args and node.args.args[0].arg in ("self", "cls"):
        del node.args.args[0]
    result = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    parameters = ast.unparse(node.args).replace("=", " = ")
    if len(name + parameters + result) > 108:
        depths = itertools.accumulate((c in "([{") - (c in ")]}") for c in parameters)
        broken = "".join(
            c + "\n   " * (c == "," and not depth) for c, depth in zip(parameters, depths, strict=True)
        )
        parameters = f"\n    {broken},\n"
    return f"{name}({parameters}){result}"


def _code(text: str) -> str:
    return f"```py\n{text}\n```"  # The tests run only the blocks that are marked `python`.


def _class(node: ast.ClassDef, name: str, lines: list[str]) -> Iterator[str]:
    """Its fields as they are written, comments included, and then its documented methods."""
    fields = [f for f in node.body if isinstance(f, ast.AnnAssign) and ast.unparse(f.target)[0] != "_"]
    methods = {method.name: method for method in node.body if isinstance(method, ast.FunctionDef)}
    if "__init__" in methods:
        methods["__init__"].returns = None
        yield _code(_signature(methods["__init__"], name))
    elif fields:
        written = (line for field in fields for line in lines[field.lineno - 1 : field.end_lineno])
        yield _code("\n".join([f"class {node.name}:", *written]))
    yield from _prose(ast.get_docstring(node))
    for method in methods.values():
        if not method.name.startswith("_") and (docstring := ast.get_docstring(method)):
            yield f"#### `{node.name}.{method.name}`"
            if not any("property" in ast.unparse(decorator) for decorator in method.decorator_list):
                yield _code(_signature(method, method.name))
            yield from _prose(docstring)


def _entry(name: str, value: Any) -> Iterator[str]:
    source = textwrap.dedent(inspect.getsource(value))
    node = ast.parse(source).body[0]
    yield f"### `{name}`"
    if isinstance(node, ast.ClassDef):
        yield from _class(node, name, source.splitlines())
    else:
        yield _code(_signature(node, name))
        yield from _prose(ast.get_docstring(node))


def page() -> str:
    sections = {title: {} for title in SECTIONS.values()}
    for name, value in entries().items():
        sections[SECTIONS[value.__module__.split(".")[1]]][name] = value
    contents, body = ["| Section | Names |", "|---|---|"], []
    for title, named in sections.items():
        links = (f"[`{name.split('.')[-1]}`](#{name.replace('.', '').lower()})" for name in named)
        contents.append(f"| {title} | {', '.join(links)} |")
        body += [f"## {title}", *itertools.chain.from_iterable(map(_entry, named, named.values()))]
    return "\n\n".join([HEAD, "\n".join(contents), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
