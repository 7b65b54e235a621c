"""Getting a program of many kernels compiled soon.

XLA compiles Mosaic kernels one after another, but keeps each for the life of the process, under the hash of
its code. So threads compile a program for each kernel, which is never run, while XLA optimises the whole.
"""

import contextlib
import gc
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.extend.mlir import ir

_MOSAIC = "mosaic_gpu_v2"


def _config_value(attribute: ir.Attribute) -> bytes | bool:
    return attribute.value_bytes if isinstance(attribute, ir.StringAttr) else bool(attribute)


def kernels(lowered: jax.stages.Lowered) -> list[dict[str, Any]]:
    """The attributes of each distinct kernel's call, the longest code first."""
    found = {}

    def visit(operation: ir.Operation) -> ir.WalkResult:
        attributes: Any = operation.attributes
        if "call_target_name" in attributes and attributes["call_target_name"].value == _MOSAIC:
            config = {entry.name: _config_value(entry.attr) for entry in attributes["mhlo.backend_config"]}
            found[config["kernel_hash"]] = config
        return ir.WalkResult.ADVANCE

    module: Any = lowered.compiler_ir("stablehlo")
    module.operation.walk(visit)
    return sorted(found.values(), key=lambda config: -len(config["module"]))


def _alone(config: dict[str, Any]) -> jax.stages.Lowered:
    call = jax.ffi.ffi_call(_MOSAIC, jax.ShapeDtypeStruct((1,), "int32"))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.jit(lambda: call(**config)).lower()


@contextlib.contextmanager
def kernels_in_parallel(lowered: jax.stages.Lowered) -> Iterator[None]:
    """For the `with` block to compile `lowered` in. A kernel that does not compile is reported by that."""
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        for config in kernels(lowered):
            pool.submit(_alone(config).compile)
        yield
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Lowering kernels makes millions of objects, and searching them for cycles adds a sixth to its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
