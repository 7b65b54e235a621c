"""Finds the kernel launches and the inline code in the source, and records which of them are executed.

Calls are recognised by the function that they resolve to, whatever it is imported as and wherever they are.
"""

import ast
import contextlib
import dis
import functools
import importlib
import re
import sys
from pathlib import Path
from typing import NamedTuple

from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm

from pallas_kernels import target
from pallas_kernels.primitives import ptx

WATCHED = target.launch, plgpu.kernel, ptx.inline, plgpu.inline_mgpu, ptx.asm, ptx.execute, llvm.inline_asm
# A dotted opcode at the start of a statement, after its predicate if it has one.
OPCODE = re.compile(r"(?:^|[;{])\s*(?:@\S*\s+)?([a-z]\w*(?:\.[\w:]+)+)")


class Site(NamedTuple):
    """Where a call ends, or with no column, the first line of a function."""

    file: str
    line: int
    column: int | None = None

    def __str__(self):
        return f"{self.file}:{self.line}"


def modules_of(package):
    root = Path(package.__file__).parent
    files = (file.relative_to(root.parent).with_suffix("") for file in sorted(root.rglob("[!_]*.py")))
    return [importlib.import_module(".".join(file.parts)) for file in files]


@functools.cache
def _nodes(module):
    return list(ast.walk(ast.parse(Path(module.__file__).read_text(encoding="utf-8"))))


def _resolve(node, module):
    match node:
        case ast.Name(name):
            return getattr(module, name, None)
        case ast.Attribute(owner, name):
            return getattr(_resolve(owner, module), name, None)


def _is_watched(node, module):
    """Kernel families wrap `target.launch` in functions and methods of that name, which count too."""
    if not isinstance(node, ast.Call):
        return False
    function = _resolve(node.func, module)
    return ast.unparse(node.func).endswith("launch") or any(function is each for each in WATCHED)


def sites(module):
    """Each launch, inline block and `asm` call, and each block's function, which only lowering runs."""
    for node in _nodes(module):
        if _is_watched(node, module):
            yield Site(module.__file__, node.end_lineno, node.end_col_offset)
        elif isinstance(node, ast.FunctionDef) and any(_is_watched(d, module) for d in node.decorator_list):
            yield Site(module.__file__, node.decorator_list[0].lineno)


def opcodes(module):
    """Those in the module's strings of PTX. Of one that an f-string completes, the fixed beginning."""
    docstrings = {node.value for node in _nodes(module) if isinstance(node, ast.Expr)}
    for node in _nodes(module):
        match node:
            case ast.Constant(str(text)) if node not in docstrings:
                pass
            case ast.JoinedStr(parts):
                text = "".join(part.value if isinstance(part, ast.Constant) else "$" for part in parts)
            case _:
                continue
        if ";" in text:
            yield from OPCODE.findall(text)


def _calls(code):
    calls = (each for each in dis.get_instructions(code) if each.opname.startswith("CALL"))
    return {
        c.offset: Site(code.co_filename, c.positions.end_lineno, c.positions.end_col_offset) for c in calls
    }


@contextlib.contextmanager
def recording(modules):
    """Gives the set to which each `Site` in `modules` is added when it is first executed."""
    monitor, events, reached = sys.monitoring, sys.monitoring.events, set()
    files, calls = {module.__file__ for module in modules}, {}

    def started(code, offset):
        if code.co_filename in files:
            reached.add(Site(code.co_filename, code.co_firstlineno))
            calls[id(code)] = code, _calls(code)  # Holding `code` keeps its id its own.
            monitor.set_local_events(tool, code, events.INSTRUCTION)
        return monitor.DISABLE

    def executed(code, offset):  # Python 3.12 has no CALL event for a call with `*args`.
        if site := calls[id(code)][1].get(offset):
            reached.add(site)
        return monitor.DISABLE

    tool = 4  # one that Python has not reserved for debuggers, profilers or coverage
    monitor.use_tool_id(tool, __name__)
    monitor.register_callback(tool, events.PY_START, started)
    monitor.register_callback(tool, events.INSTRUCTION, executed)
    monitor.set_events(tool, events.PY_START)
    monitor.restart_events()
    try:
        yield reached
    finally:
        monitor.set_events(tool, events.NO_EVENTS)
        for code, _ in calls.values():
            monitor.set_local_events(tool, code, events.NO_EVENTS)
        monitor.free_tool_id(tool)
