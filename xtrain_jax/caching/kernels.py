"""Calls of a kernel whose StableHLO is read from the store, in place of being traced and lowered.

JAX's compilation cache is keyed by the lowered program, so by itself it saves none of that time. Here a
kernel is keyed by what it is made from. The program around it is still traced, so a user's code never is.
"""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend import backend, core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from pallas_kernels import target
from xtrain_jax.caching.digests import NoDigestError, digest, source_digest
from xtrain_jax.caching.store import ProgramStore, is_distributed
from xtrain_jax.dispatch import jax_0_11

_stores: list[ProgramStore] = []
_stored_call = core.Primitive("stored_call")
_stored_call.multiple_results = True
_stored_call.def_abstract_eval(lambda *_, types, **__: [ShapedArray(x.shape, x.dtype) for x in types])
_stored_call.def_impl(lambda *args, function, static, types: function(*static, *args))  # for `jax.debug_nans`


@contextlib.contextmanager
def lowering_through(store: ProgramStore) -> Iterator[None]:
    _stores.append(store)
    try:
        yield
    finally:
        _stores.remove(store)


def are_stored() -> bool:
    return bool(_stores) and not (jax.config.jax_disable_jit or is_distributed())


def stored_call(
    function: Callable[..., Any], static: tuple[Any, ...], types: Sequence[Any], *args: jax.Array
) -> tuple[jax.Array, ...]:
    """`function(*static, *args)` on one GPU, whose results have `types`. It has no derivative."""
    return tuple(_stored_call.bind(*args, function=function, static=static, types=tuple(types)))


def _bytecode(function: Callable[..., Any], inputs: Sequence[Any]) -> bytes:
    lowered = jax_0_11.lower_for_cuda(jax.jit(function, keep_unused=True).trace(*inputs))
    module: Any = lowered.compiler_ir("stablehlo")
    module.operation.write_bytecode(buffer := io.BytesIO())
    return buffer.getvalue()


def _key(*parts: Any) -> str | None:
    """Mosaic lowers for the card at hand, whichever GPU's routes are taken."""
    try:
        card = backend.get_default_device().device_kind, target.ptx_version()
        return digest([source_digest(), jax_0_11.lowering_settings(), card, *parts])
    except NoDigestError:
        return None


def _lower(
    ctx: mlir.LoweringRuleContext, *args: Any, function: Callable[..., Any], static: Any, types: Any
) -> Sequence[Any]:
    avals: Any = ctx.avals_in
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        inputs = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]
        key = _key(function, static, inputs) if _stores else None
        if not (code := key and _stores[-1].get(key)):
            code = _bytecode(functools.partial(function, *static), inputs)
            if key:
                _stores[-1].put(key, code)
    outer, module = ctx.module_context, ir.Module.parse(code)
    main: Any = ir.SymbolTable(module.operation)["main"]
    results = main.type.results
    name = mlir.merge_mlir_modules(outer.module, "kernel", module, dst_symtab=outer.symbol_table)
    return func.CallOp(results, name, [*args]).results


mlir.register_lowering(_stored_call, _lower, platform="cuda")
