"""The rules of docs/architecture.md on what may stand where. Each is also shown a tree that breaks it."""

import ast
import functools
import graphlib
import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[2]
KERNELS = """target formulas primitives rowwise scatter multi_tensor
gemm.tile_config gemm.tile_scheduler gemm.protocols gemm.sm90 gemm.epilogues
gemm.dense gemm.fp8 gemm.grouped gemm.quantized gemm.skinny
attention attention.sm80 attention.sm90 attention.operand_gradient delta layers cross_entropy moe"""
LIBRARY = """table testing.stepping testing.jax_patches dispatch.jax_0_11 caching dispatch weights ops
rewrite optim models generation evaluation training testing commands cli __init__"""
# A layer may import only itself and those before it.
LAYERS = [f"pallas_kernels.{x}" for x in KERNELS.split()] + [f"xtrain_jax.{x}" for x in LIBRARY.split()]
PRIVATE_JAX = {"xtrain_jax.dispatch.jax_0_11", "xtrain_jax.testing.jax_patches"}
UNLISTED_FOLDERS = {"qkv", "embedding"}  # the helpers of one layer or op
OTHER_TEST_FOLDERS = {"kernels", "contract", "project", "support"}


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def source(tree):
    return {name: module for name, module in tree.items() if within(name, "pallas_kernels", "xtrain_jax")}


@functools.cache
def nodes(module):
    return list(ast.walk(module))


def imports(name, module):
    """The full name of all that a module imports, inside functions too."""
    for node in nodes(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            stem = name.split(".")[: -node.level] if node.level else []
            yield from (".".join(filter(None, [*stem, node.module, alias.name])) for alias in node.names)


def attributes(module):
    return {node.attr for node in nodes(module) if isinstance(node, ast.Attribute)}


def rank(name):
    """That of the innermost layer which holds `name`. A name in no layer comes last."""
    holders = [layer for layer in LAYERS if within(name, layer)]
    return LAYERS.index(max(holders, key=len)) if holders else len(LAYERS)


def modules_in_no_layer(tree):
    return [name for name, module in source(tree).items() if rank(name) == len(LAYERS) and module.body[1:]]


def imports_from_above(tree):
    return [
        f"{name} imports {imported}"
        for name, module in source(tree).items()
        for imported in imports(name, module)
        if within(imported, "pallas_kernels", "xtrain_jax", "tests", "benchmarks")
        and rank(imported) > rank(name)
    ]


def import_cycles(tree):
    graph = {
        name: {found for x in imports(name, module) for found in (x, x.rpartition(".")[0]) if found in tree}
        for name, module in source(tree).items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def above_primitives(tree):
    below = "pallas_kernels.primitives", "pallas_kernels.target"
    return {name: module for name, module in source(tree).items() if not within(name, *below)}


def inline_code_above_primitives(tree):
    def has_any(name, module):
        banned = r"\.(ptx|inline_mgpu|inline_asm)\b"
        if within(name, "pallas_kernels"):  # The library reads whole programs as MLIR.
            banned += r"|\.mlir\b|\.mosaic\.gpu\b"
        used = [*imports(name, module), *(f".{x}" for x in attributes(module) - {"ptx"})]
        return any(re.search(banned, x) for x in used)

    return [name for name, module in above_primitives(tree).items() if has_any(name, module)]


def interpreter_checks_above_primitives(tree):
    return [name for name, module in above_primitives(tree).items() if "interpreted" in attributes(module)]


def private_jax_elsewhere(tree):
    return [
        name
        for name, module in source(tree).items()
        if "_src" in attributes(module) or any(within(x, "jax._src") for x in imports(name, module))
        if name not in PRIVATE_JAX
    ]


def imports_of_private_names(tree):
    return [
        f"{name} imports {imported}"
        for name, module in source(tree).items()
        for imported in imports(name, module)
        if within(imported, "pallas_kernels", "xtrain_jax") and re.search(r"\._[^\W_]", imported)
    ]


def parts_that_the_page_omits(tree):
    """Its tree has every folder, and its table every primitive."""
    page, names = (ROOT / "docs" / "architecture.md").read_text(), [x.split(".") for x in source(tree)]
    folders = {f"{name[-2]}/" for name in names if name[-2] not in UNLISTED_FOLDERS}
    primitives = {f"`{name[-1]}.py`" for name in names if name[-2] == "primitives"} - {"`__init__.py`"}
    return sorted(x for x in folders | primitives if x not in page)


def classes_that_share_a_name(tree):
    every = (node for module in source(tree).values() for node in nodes(module))
    names = [node.name.lstrip("_") for node in every if isinstance(node, ast.ClassDef)]
    return sorted({name for name in names if names.count(name) > 1})


def imports_of_tests(tree):
    return [
        f"{name} imports {imported}"
        for name, module in tree.items()
        for imported in imports(name, module)
        if re.match(r"(tests\.(\w+\.)*)?(conftest|test_\w+)\b", imported)
    ]


def unmirrored_folders(tree):
    def folders(package):
        return {name.split(".")[1] for name in tree if within(name, package) and name.count(".") > 1}

    loose = [name for name in tree if name.startswith("tests.test_")]
    return sorted(folders("xtrain_jax") ^ (folders("tests") - OTHER_TEST_FOLDERS)) + loose


BREACHES = [
    (modules_in_no_layer, "xtrain_jax.utils", "a = 1\nb = 2"),
    (imports_from_above, "pallas_kernels.moe.new", "import xtrain_jax"),
    (imports_from_above, "pallas_kernels.gemm.sm90.new", "from ..dense import matmul"),
    (imports_from_above, "xtrain_jax.ops.new", "def f():\n    from xtrain_jax.models import params"),
    (imports_from_above, "pallas_kernels.attention.new", "from .sm90 import forward"),
    (import_cycles, "xtrain_jax.ops.norm", "from xtrain_jax.ops.layers.mlp import norm_mlp"),
    (inline_code_above_primitives, "pallas_kernels.moe.new", "from pallas_kernels.primitives import ptx"),
    (inline_code_above_primitives, "pallas_kernels.moe.new", "from jaxlib.mlir import ir"),
    (inline_code_above_primitives, "xtrain_jax.ops.new", "plgpu.inline_mgpu()"),
    (interpreter_checks_above_primitives, "pallas_kernels.moe.new", "target.current().interpreted"),
    (private_jax_elsewhere, "xtrain_jax.ops.new", "from jax import _src"),
    (imports_of_private_names, "xtrain_jax.ops.new", "from xtrain_jax.ops.norm import _norm"),
    (parts_that_the_page_omits, "pallas_kernels.primitives.new", ""),
    (parts_that_the_page_omits, "pallas_kernels.gemm.sm100.new", ""),
    (classes_that_share_a_name, "xtrain_jax.ops.new", "class _Target: ..."),
    (imports_of_tests, "tests.ops.test_new", "from tests.conftest import route"),
    (imports_of_tests, "tests.ops.test_new", "from . import test_norm"),
    (unmirrored_folders, "xtrain_jax.new.module", ""),
    (unmirrored_folders, "tests.test_new", ""),
]


@pytest.fixture(scope="module")
def tree():
    """Each module's syntax tree, by its dotted name."""
    packages = "pallas_kernels", "xtrain_jax", "tests", "benchmarks", "docs"
    files = (file for package in packages for file in (ROOT / package).rglob("*.py"))
    return {".".join(f.relative_to(ROOT).with_suffix("").parts): ast.parse(f.read_bytes()) for f in files}


@pytest.mark.parametrize("rule", dict.fromkeys(rule for rule, *_ in BREACHES))
def test_there_are_no(rule, tree):
    assert rule(tree) == []


@pytest.mark.parametrize(("rule", "name", "text"), BREACHES)
def test_a_breach_is_found(rule, name, text, tree):
    assert len(rule(tree | {name: ast.parse(text)})) > len(rule(tree))
