"""Checks kernels with no GPU: runs them in the interpreter, and lowers and compiles them for Hopper."""

import dataclasses
import importlib.util
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from xtrain_jax.dispatch.routing import target_named
from xtrain_jax.table import Table


class KernelError(RuntimeError):
    """A kernel did something illegal in the interpreter, or the compiler refused it."""


def interpret(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, with every `plgpu.kernel` that it launches run by Pallas's interpreter.

    Memory that was never written reads as NaN. The interpreter checks neither layouts nor the size of
    shared memory, which `lower_for_hopper` does, and a kernel that deadlocks hangs it.

    Raises:
        KernelError: on a race, an access out of bounds or a misused barrier. Later calls are unaffected.
    """
    from xtrain_jax.testing import jax_patches

    jax_patches.patch_interpreter()
    cpu = jax.local_devices(backend="cpu")[0]
    interpreting = plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
    level = (logger := logging.getLogger("jax")).level
    logger.setLevel(logging.CRITICAL)  # JAX would log a traceback for each failing callback.
    try:
        with jax.default_device(cpu), target.assume(target.INTERPRETER), interpreting:
            outputs = jax.block_until_ready(jax.jit(function)(*jax.device_put(args, cpu)))
            jax.effects_barrier()
    except jax.errors.JaxRuntimeError as error:
        jax_patches.reset_interpreter()
        # XLA hands back the callback's traceback as text, of which the last exception is the cause.
        cause = re.split(r"^\w*(?:Error|Exception): ", str(error), flags=re.MULTILINE)[-1].strip()
        raise KernelError(cause) from error
    finally:
        logger.setLevel(level)
    return outputs


def lower_for_hopper(function: Callable[..., Any], *args: Any, arch: str = "sm_90") -> jax.stages.Lowered:
    """Lowers `function(*args)` for Hopper, or for another `arch`. Needs neither a GPU nor the CUDA plugin.

    This finds bad layouts, unsupported operations and shared memory that overflows. Nothing runs, so
    `jax.ShapeDtypeStruct`s may stand in for arrays. Our ops take the routes that they would on that GPU.
    A program with no kernel in it is an error, since nothing would have been checked.
    """
    from xtrain_jax.testing import jax_patches

    gpu = target_named(arch)
    jitted = function if isinstance(function, jax.stages.Wrapped) else jax.jit(function)
    with target.assume(gpu), jax_patches.architecture(gpu.capability):
        lowered = jitted.trace(*args).lower(lowering_platforms=("cuda",))
    if "custom_call @mosaic_gpu" not in lowered.as_text():
        raise ValueError(
            f"function launches no kernel on {arch}, so there is nothing to check. If it calls our ops, "
            'xt.implementation("pallas") makes them take their kernels or say why they cannot.'
        )
    return lowered


@dataclasses.dataclass(frozen=True)
class CompiledKernel:
    """What ptxas says of one kernel. Registers and bytes are per thread."""

    name: str
    registers: int
    spill_store_bytes: int
    spill_load_bytes: int
    stack_bytes: int
    log: str = dataclasses.field(repr=False)
    ptx: str = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True, repr=False)
class CompileReport(Table):
    """The `CompiledKernel` of every kernel in a program, by name."""

    arch: str
    kernels: tuple[CompiledKernel, ...]

    def __iter__(self) -> Iterator[CompiledKernel]:
        return iter(self.kernels)

    @property
    def spills(self) -> bool:
        """Whether any kernel ran out of registers."""
        return any(kernel.spill_store_bytes for kernel in self)

    def cells(self) -> list[tuple[str, ...]]:
        def row(k: CompiledKernel) -> tuple[str, ...]:
            sizes = (k.spill_store_bytes, k.spill_load_bytes, k.stack_bytes)
            return (k.name, self.arch, str(k.registers), *(f"{size} B" for size in sizes))

        return [("kernel", "arch", "registers", "spill stores", "spill loads", "stack"), *map(row, self)]


def _read_kernel(log_file: Path) -> CompiledKernel:
    log = log_file.read_text()

    def count(unit: str) -> int:
        return int(re.findall(rf"(\d+) {unit}", log)[0])

    return CompiledKernel(
        name=log_file.stem.rpartition("_")[0],
        registers=count("registers"),
        spill_store_bytes=count("bytes spill stores"),
        spill_load_bytes=count("bytes spill loads"),
        stack_bytes=count("bytes stack frame"),
        log=log,
        ptx=log_file.with_suffix(".ptx").read_text(),
    )


def can_compile() -> bool:
    """Whether JAX's CUDA plugin, which `compile_for_hopper` needs, is installed."""
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def compile_text(program: str, arch: str) -> CompileReport:
    """Compiles StableHLO in a process of its own. Unlike lowering, this may be called from many threads."""
    if not can_compile():
        raise ModuleNotFoundError(
            "compile_for_hopper needs JAX's CUDA plugin, though no GPU: pip install 'xtrain-jax[cuda13]'. "
            "lower_for_hopper works without it."
        )
    gpu = target_named(arch)
    script = Path(__file__).with_name("compiler_process.py")
    with tempfile.TemporaryDirectory() as folder:
        compiler = subprocess.run(
            [sys.executable, "-P", script, *map(str, (*gpu.capability, gpu.num_sms))],
            input=program,
            env=os.environ | {"JAX_PLATFORMS": "cpu", "MOSAIC_GPU_DUMP_TO": folder},
            capture_output=True,
            text=True,
        )
        if compiler.returncode:
            raise KernelError(f"The program does not compile for {arch}:\n{compiler.stderr}")
        return CompileReport(arch, tuple(map(_read_kernel, sorted(Path(folder).glob("*.ptxas")))))


def compile_for_hopper(function: Callable[..., Any], *args: Any, arch: str = "sm_90") -> CompileReport:
    """Compiles `function(*args)` to machine code, and reports each kernel's registers and spills.

    It takes what `lower_for_hopper` takes. It needs JAX's CUDA plugin, but no GPU.

    Raises:
        KernelError: if the compiler refuses a kernel, as for an instruction that `arch` lacks.
    """
    return compile_text(lower_for_hopper(function, *args, arch=arch).as_text(debug_info=True), arch)
