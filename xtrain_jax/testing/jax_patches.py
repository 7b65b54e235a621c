"""What testing needs of JAX's private modules. It is loaded on first use, not before.

Pallas has no public way to fill the gaps in its interpreter, to recover from a kernel that failed there, or
to lower for a GPU that the machine lacks.
"""

import contextlib
import dataclasses
import functools
import math
import operator
import time
import types
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src import callback as host_callbacks
from jax._src import dispatch
from jax._src.core import Tracer
from jax._src.interpreters import mlir
from jax._src.pallas import fuser  # noqa: F401, or the first kernel imports it, and changes `jit`'s cache key
from jax._src.pallas.mosaic.interpret import race_detection_state as shared_races
from jax._src.pallas.mosaic.interpret import thread_map, vector_clock
from jax._src.pallas.mosaic_gpu.interpret import (
    gpu_callbacks,
    interpret_pallas_call,
    jaxpr_interpret,
    shared_memory,
)
from jax._src.pallas.mosaic_gpu.interpret import race_detection_state as gpu_races
from jax._src.pallas.mosaic_gpu.interpret.jaxpr_interpret import JaxprInterpreter
from jax._src.pallas.mosaic_gpu.primitives import async_store_smem_p, inline_mgpu_p
from jax.experimental import io_callback
from jax.experimental.mosaic.gpu import core as mosaic_core
from jax.experimental.mosaic.gpu import utils as mosaic_utils

from xtrain_jax.testing import stepping

_add_callback = mlir.ModuleContext.add_host_callback
_call_back = host_callbacks.io_callback_impl
_copy_out = gpu_callbacks.copy_smem_to_gmem
_bind = JaxprInterpreter._interpret_arithmetic_primitive
_expand = interpret_pallas_call.interpret_pallas_call
_finish_cluster = gpu_callbacks.cluster_finished
_interpret = JaxprInterpreter.interpret
_inline = JaxprInterpreter._interpret_inline_mgpu_p


@functools.lru_cache(maxsize=256)
def _expansion(*kernel: Any) -> list[Callable[..., Any]]:
    """A cache slot for the expansion of `kernel`. Its other parameters are new objects on each call."""
    return []


def _expand_once(*args: jax.Array, **params: Any) -> Any:
    known = ("jaxpr", "mesh", "input_output_aliases", "compiler_params", "interpret_params")
    if not (slot := _expansion(*(params[name] for name in known))):
        slot.append(jax.jit(functools.partial(_expand, **params), inline=True))
    return slot[0](*args)


def _raise_race(report: str) -> None:
    raise RuntimeError(report)


def _keeping_x64(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, in the x64 mode of now, in whichever thread it is called."""
    x64 = jax.enable_x64.value

    def call(*args: Any) -> Any:
        with jax.enable_x64(x64):
            return function(*args)

    return call


def _add_callback_keeping_x64(module: mlir.ModuleContext, callback: Any) -> None:
    _add_callback(module, _keeping_x64(callback) if jax.enable_x64.value and callable(callback) else callback)


def _call_back_on_numpy(*args: Any, callback: Any, **params: Any) -> Any:
    """Other callbacks than those of the interpreter's memory are still given JAX arrays."""
    function = getattr(callback.callback_func, "func", callback.callback_func)
    if getattr(function, "__module__", None) in (gpu_callbacks.__name__, __name__):
        return stepping.call_back(callback, *args)
    return _call_back(*args, callback=callback, **params)


def _to_int(x: Any) -> Any:
    return x if isinstance(x, Tracer) else int(x)


def _is_earlier(clock: Any, other: Any) -> bool:
    first, second = clock.clock.tolist(), other.clock.tolist()
    return first != second and all(map(operator.le, first, second))


class _WarpgroupPool(futures.ThreadPoolExecutor):
    def submit(self, function: Callable[..., Any], /, *args: Any) -> futures.Future[Any]:  # type: ignore[override]
        return super().submit(_keeping_x64(function), *args)


def _map_threads(body: Any, count: int, token: Any, *args: Any, on_exception: Any, **options: Any) -> Any:
    """As JAX's, which however would make a lone warpgroup a part of the caller's program."""

    def thread(index: Any, *args: Any) -> Any:
        return body(index, jnp.int32(thread_map.NESTED_TOKEN_VALUE), *args)

    jaxpr, ordered = jax.make_jaxpr(thread)(jnp.int32(0), *args), options.get("use_ordered_callback", False)
    return thread_map._call_threadmap_callback(
        token, options.get("device_id"), jaxpr, count, jaxpr.consts, args, ordered, on_exception
    )


@gpu_callbacks.fail_on_exception
def _finish_cluster_on_all_devices(*, token: jax.Array) -> jax.Array:
    devices = gpu_callbacks._get_shared_memory().barrier
    devices.wait()
    token = _finish_cluster(token=token)
    devices.wait()
    return token


def _copy_out_if(*, predicate: Any, **copy: Any) -> jax.Array:
    skipped = predicate is not None and not predicate
    return copy["token"] if skipped else _copy_out(predicate=None, **copy)


def _bind_or_emulate(interpreter: JaxprInterpreter, equation: Any, operands: Callable[[], Any]) -> Any:
    match equation.primitive.name:
        case "mma":
            acc, a, b = operands()
            return acc + jnp.matmul(a.astype(acc.dtype), b.astype(acc.dtype), precision="highest")
        case "griddepcontrol_wait" | "griddepcontrol_launch_dependents":
            return []  # Interpreted kernels never overlap.
        case _:
            return _bind(interpreter, equation, operands)


def _interpret_with_dsmem(interpreter: JaxprInterpreter, jaxpr: Any, *args: Any) -> Any:
    """Sends `async_store_smem` to the rule for inline code, as the default rule is given no token."""
    equations = [
        each.replace(primitive=inline_mgpu_p)
        if each.primitive is async_store_smem_p and not each.params["atomic"]
        else each
        for each in jaxpr.eqns
    ]
    return _interpret(interpreter, jaxpr.replace(eqns=equations), *args)


@gpu_callbacks.fail_on_exception
def _store_to_block(*, token: Any, caller: Any, hops: Any, keys: Any, window: Any, value: Any) -> Any:
    callbacks: Any = gpu_callbacks  # They are annotated for JAX's arrays, but run on NumPy's.
    memory, own = callbacks._get_shared_memory(), map(callbacks.HostAllocationKey.from_array, keys)
    buffer, barrier = (dataclasses.replace(key, block_id=key.block_id + int(hops)) for key in own)
    # On a GPU, no block of a cluster starts its body before all have their shared memory.
    while buffer not in memory.mem or barrier not in memory.mem:
        memory.check_failed()
        time.sleep(1e-3)
    callbacks._swap(token, *caller, buffer.as_np_array, window, value, None)
    return callbacks._barrier_arrive(token, *caller, barrier.as_np_array)


def _inline_or_dsmem_store(interpreter: Any, equation: Any, token: Any, operands: Callable[[], Any]) -> Any:
    if "cluster_dim" not in (params := equation.params):
        return _inline(interpreter, equation, token, operands)
    (value, buffer, barriers, block, *leaves), tree = operands(), params["ref_transforms_treedef"]
    barrier = jaxpr_interpret._get_barrier_allocation_key_from_inval(
        barriers, params["barrier_transforms_treedef"], leaves[tree.num_leaves :]
    )
    location, axis = interpreter.mesh_location, interpreter.mesh.cluster_names.index(params["cluster_dim"])
    hops = (block - location.block_coords[axis]) * math.prod(interpreter.cluster_dims[axis + 1 :])
    store = functools.partial(io_callback, _store_to_block, gpu_callbacks.TOKEN_SHAPE_DTYPE, token=token)
    caller, window = (location, interpreter.thread), tree.unflatten(leaves[: tree.num_leaves])
    return store(caller=caller, hops=hops, keys=(buffer, barrier), window=window, value=value), []


PATCHES = [
    # JAX 0.11 reports a race with `print`, and these two modules print nothing else.
    (shared_races, "print", _raise_race),
    (gpu_races, "print", _raise_race),
    # `with jax.enable_x64()` holds for one thread, but memory accesses and warpgroups run in others.
    (mlir.ModuleContext, "add_host_callback", _add_callback_keeping_x64),
    (thread_map, "futures", types.SimpleNamespace(ThreadPoolExecutor=_WarpgroupPool)),
    # It would compile each warpgroup, which takes longer than running it. And one that waited on a barrier
    # would hold one of XLA's threads, so that with few cores none was left.
    (thread_map, "_run_jaxpr", stepping.run),
    (thread_map, "thread_map", _map_threads),
    # Each access is a callback, and would spend most of its time on making JAX arrays of its arguments.
    (host_callbacks, "io_callback_impl", _call_back_on_numpy),
    (shared_memory, "_to_int", _to_int),
    # Each access is compared with all before it, by clocks that are too short for NumPy to pay.
    (vector_clock.NpVectorClock, "lt", _is_earlier),
    # The end of a block resets the race detector of every device, so none may be in the middle of one.
    (gpu_callbacks, "cluster_finished", _finish_cluster_on_all_devices),
    # It would trace a kernel, and prepare its warpgroups, again for each program that launches it.
    (interpret_pallas_call, "interpret_pallas_call", _expand_once),
    # It lacks `mma`, dependent launch, and the predicated copy behind `emit_pipeline`'s `out_specs`.
    (JaxprInterpreter, "_interpret_arithmetic_primitive", _bind_or_emulate),
    (gpu_callbacks, "copy_smem_to_gmem", _copy_out_if),
    # It lacks `async_store_smem`, the store to another block's shared memory behind cluster split-K.
    (JaxprInterpreter, "interpret", _interpret_with_dsmem),
    (JaxprInterpreter, "_interpret_inline_mgpu_p", _inline_or_dsmem_store),
]


@functools.cache
def patch_interpreter() -> None:
    """Patches the interpreter, for good: a kernel is lowered and run long after the op that traced it."""
    for owner, name, replacement in PATCHES:
        setattr(owner, name, replacement)


def reset_interpreter() -> None:
    """Forgets a kernel that failed, whose token would fail every program that is ordered after it."""
    dispatch.runtime_tokens.clear()
    gpu_callbacks.reset_gpu_interpret_mode_state()


@contextlib.contextmanager
def architecture(capability: tuple[int, int], smem_bytes: int) -> Iterator[None]:
    """Makes Mosaic lower for such a GPU. It would ask the default device, and take a CPU for sm_90."""
    bounded = mock.patch.object(mosaic_core, "_SMEM_SIZE_BOUND", smem_bytes)
    with mock.patch.object(mosaic_utils, "_infer_arch", lambda: capability), bounded:
        yield
