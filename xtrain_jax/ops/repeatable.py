"""Compiling so that XLA and cuDNN give the same bits on every run, as our kernels always do.

By default XLA picks GPU algorithms by timing them, and lets cuDNN add attention's dQ in any order. One
compiler option stops both. An op cannot set that option or see it, so whoever compiles has to say so.
"""

import contextlib
import json
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.mlir import ir

COMPILER_OPTIONS = {"xla_gpu_exclude_nondeterministic_ops": True}

_promised = jax.make_user_context(False)


def promise() -> contextlib.AbstractContextManager[None]:
    """Tells the ops traced inside the `with` block that they will go through `compile_lowered`."""
    return _promised(True)


def is_promised() -> bool:
    return _promised.value


def _mark_cudnn_call(operation: ir.Operation) -> ir.WalkResult:
    """XLA marks only the first of several alike backward calls as deterministic, and then cannot find the
    compiled code of the others (https://github.com/openxla/xla/pull/46500). So we mark them all."""
    attributes = operation.attributes
    if "call_target_name" in attributes and "$fmhaSoftmaxBackward" in str(attributes["call_target_name"]):
        config = json.loads(ir.StringAttr(attributes["backend_config"]).value)
        config["cudnn_fmha_backend_config"]["force_deterministic"] = True
        attributes["backend_config"] = ir.StringAttr.get(json.dumps(config), operation.context)
    return ir.WalkResult.ADVANCE


def compile_lowered(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Keeps the promise for a program that was traced under it."""
    module: Any = lowered.compiler_ir("stablehlo")
    module.operation.walk(_mark_cudnn_call)
    return lowered.compile(COMPILER_OPTIONS)


def compile_for(function: Callable[..., Any], *args: Any, **jit_options: Any) -> jax.stages.Compiled:
    """`jax.jit(function, **jit_options)`, compiled for arguments like `args` so that it is repeatable."""
    with promise():
        return compile_lowered(jax.jit(function, **jit_options).lower(*args))
