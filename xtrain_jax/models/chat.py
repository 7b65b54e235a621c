"""Chat templates. They come with a model from anyone, so they run in jinja2's sandbox, under limits.

Calls that write nothing are added to the template's syntax tree. They stop it if it runs away, and they
record which part of the text each message gave.
"""

import functools
import itertools
import json
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, cast

import jinja2
from jinja2 import ext, nodes, parser, runtime, sandbox, utils, visitor

from xtrain_jax.models.hf.files import first_line

MAX_SECONDS = 3  # for one chat
MAX_LENGTH = 1 << 26  # of the text, and of any string or list on the way to it
_DICT_ATTRIBUTES = frozenset(dir(dict))
_SEQUENCES = (str, list, tuple)
_PLAIN_TYPES = (str, utils.Namespace, runtime.LoopContext)
_OPENS, _CLOSES = "generation opens", "generation closes"

type Message = Mapping[str, Any]
type Span = tuple[int, int]


class Rendering(NamedTuple):
    """A chat's text, and spans of its characters.

    Attributes:
      turns: by a message's index, what the template wrote while its outermost loop was at that message.
      generated: the `{% generation %}` blocks.
    """

    text: str
    turns: dict[int, Span]
    generated: list[Span]


class _Trace(threading.local):
    """The state of the rendering that this thread is making."""

    deadline: float
    cpu_deadline: float | None
    chunks: list[str]
    events: list[tuple[int, Any]]  # the number of chunks so far, and what the template came to


_trace = _Trace()


def _check(length: int = 0) -> None:
    if length > MAX_LENGTH:
        raise jinja2.TemplateError(f"it made a value of over {MAX_LENGTH:,} characters or items")
    # A stopped or starved process is no runaway, so the second half of the limit is in CPU time. That takes
    # a system call to read.
    if time.monotonic() > _trace.deadline:
        _trace.cpu_deadline = _trace.cpu_deadline or time.thread_time() + MAX_SECONDS / 2
        if time.thread_time() > _trace.cpu_deadline:
            raise jinja2.TemplateError(f"it was still running after {MAX_SECONDS} seconds")


def _bounded(value: Any) -> Any:
    if isinstance(value, _SEQUENCES) and len(value) > MAX_LENGTH:
        _check(len(value))
    return value


def _record(event: Any) -> None:
    _check()
    _trace.events.append((len(_trace.chunks), event))


# A template cannot spell these names.
_HOOKS = {"hook check": _check, "hook bounded": _bounded, "hook record": _record}


def _hook(name: str, argument: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(argument, f"hook {name}", [], [], None, None, lineno=1)


def _statement(name: str, argument: nodes.Expr) -> nodes.Stmt:
    return nodes.ExprStmt(_hook(name, argument), lineno=1)


class _GenerationTag(ext.Extension):
    tags: ClassVar[set[str]] = {"generation"}  # pyright: ignore[reportIncompatibleVariableOverride]

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opens, closes = (_statement("record", nodes.Const(event)) for event in (_OPENS, _CLOSES))
        return nodes.Scope([opens, *body, closes], lineno=1)


class _Instrumenter(visitor.NodeTransformer):
    def visit_For(self, node: nodes.For, nested: bool = False) -> list[nodes.Node]:
        self.generic_visit(node, nested=True)
        if nested or not isinstance(node.target, nodes.Name):
            node.body.insert(0, _statement("check", nodes.Const(0)))
            return [node]
        node.body.insert(0, _statement("record", nodes.Name(node.target.name, "load")))
        return [node, _statement("record", nodes.Const(None))]

    def visit_Macro(self, node: nodes.Macro, nested: bool = False) -> nodes.Node:
        return self.generic_visit(node, nested=True)

    def visit_Assign(self, node: nodes.Assign, nested: bool = False) -> nodes.Node:
        node.node = _hook("bounded", cast(nodes.Expr, node.node))
        return node


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: runtime.Context, operator: str, left: Any, right: Any) -> Any:
        for value, count in ((left, right), (right, left)):
            if isinstance(count, int) and isinstance(value, _SEQUENCES):
                _check(len(value) * count)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > 4096:
                raise jinja2.TemplateError("it made a number of over 4,096 bits")
        return super().call_binop(context, operator, left, right)

    def call(self, context: runtime.Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check()
        return _bounded(super().call(context, function, *map(_bounded, args), **kwargs))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """The base class takes most of a rendering's time over lookups that none of its rules can refuse."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        is_plain = type(obj) in _PLAIN_TYPES and not attribute.startswith(("_", "format"))
        if is_plain and (value := getattr(obj, attribute, None)) is not None:
            return value
        return super().getattr(obj, attribute)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike jinja2's, it keeps the order of keys and does not escape for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.cache
def _environment() -> jinja2.Environment:
    """With the settings and names that templates written for transformers count on."""
    # The optimizer would call the hooks while compiling.
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[ext.loopcontrols, _GenerationTag]
    )
    environment.filters |= _HOOKS | {"tojson": _tojson}
    environment.globals |= {"raise_exception": _raise_exception, "strftime_now": time.strftime}
    del environment.globals["lipsum"]  # It writes any amount of text in one call.
    return environment


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    environment = _environment()
    tree = _Instrumenter().visit(environment.parse(template))
    compiled = environment.from_string(tree.set_environment(environment))
    compiled.globals = dict(compiled.globals)  # A `ChainMap` is slow to copy for each chat.
    return compiled


def _rendering(messages: Sequence[Message]) -> Rendering:
    """The result of the trace that has just ended."""
    offsets = [0, *itertools.accumulate(map(len, _trace.chunks))]
    _check(offsets[-1])
    indices = {id(message): index for index, message in enumerate(messages)}
    turns, generated, index, start, opened = {}, [], None, 0, 0
    for chunks, event in _trace.events:
        offset = offsets[chunks]
        if event == _OPENS:
            opened = offset
        elif event == _CLOSES:
            generated += [(opened, offset)] * (offset > opened)
        else:
            if index is not None and offset > start:
                turns[index] = start, offset
            index, start = indices.get(id(event)), offset
    return Rendering("".join(_trace.chunks), turns, generated)


def render(template: str, origin: str, messages: Sequence[Message], **variables: Any) -> Rendering:
    _trace.deadline, _trace.cpu_deadline = time.monotonic() + MAX_SECONDS / 2, None
    _trace.chunks, _trace.events = [], []
    try:
        messages = list(map(dict, messages))  # The trace tells them apart by identity.
        variables = {"messages": messages, "tools": None, "documents": None, **variables}
        _trace.chunks.extend(_compiled(template).generate(variables))
        return _rendering(messages)
    except Exception as error:  # A template is a program, and can raise anything.
        raise ValueError(
            f"The chat template of {origin} failed: {first_line(error)}. "
            "Change the messages or the template, or give plain text."
        ) from None
