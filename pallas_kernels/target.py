"""The GPU that kernels are traced for, and the one way to launch a kernel on it."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
from jax.core import ShapedArray
from jax.experimental.mosaic.gpu import fragmented_array
from jax.experimental.pallas import mosaic_gpu as plgpu


@dataclasses.dataclass(frozen=True)
class Target:
    """What a kernel needs to know of the GPU: its architecture and how many SMs to fill.

    With `shares_sms`, kernels of another stream, such as NCCL's, may hold some of those SMs.
    """

    capability: tuple[int, int]
    num_sms: int
    interpreted: bool = False
    shares_sms: bool = False

    @property
    def smem_bytes(self) -> int:
        """The most shared memory that a block may have."""
        return 1024 * {(8, 0): 163, (9, 0): 227, (10, 0): 227}.get(self.capability, 99)

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    def can_run(self, other: "Target") -> bool:
        """Whether this GPU has all that the `other`'s kernels use. Only Hopper has wgmma."""
        has_instructions = self.capability[0] >= min(other.capability[0], 9)
        return has_instructions and self.smem_bytes >= other.smem_bytes and self.is_hopper >= other.is_hopper

    def __str__(self) -> str:
        return "sm_{}{}".format(*self.capability)


A100 = Target((8, 0), num_sms=108)
H100 = Target((9, 0), num_sms=132)
# Few SMs, so that small inputs already take several iterations of a persistent loop.
INTERPRETER = Target((9, 0), num_sms=2, interpreted=True)
# Each with the SM count of a well-known card: A100, A10, L40S, H100, B200, RTX 5090.
ARCHITECTURES = {
    str(gpu): gpu
    for gpu in (
        A100,
        Target((8, 6), num_sms=72),
        Target((8, 9), num_sms=142),
        H100,
        Target((10, 0), num_sms=148),
        Target((12, 0), num_sms=170),
    )
}

_assumed = jax.make_user_context(None)
_routed_as = jax.make_user_context(None)


def named(arch: str, argument: str = "arch") -> Target:
    if arch not in ARCHITECTURES:
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, ARCHITECTURES))}; got {arch!r}.")
    return ARCHITECTURES[arch]


def routed_as(other: Target | None) -> contextlib.AbstractContextManager[None]:
    """Gives the card at hand, and the interpreter, the `other`'s architecture. Part of `jit`'s cache key."""
    return _routed_as(other)


def _as_routed(card: Target) -> Target:
    arch = os.environ.get("XTRAIN_ARCH")
    if not (other := _routed_as.value or (arch and named(arch, "XTRAIN_ARCH"))):
        return card
    if not (card.interpreted or card.can_run(other)):
        raise ValueError(
            f"This GPU is {card}, which lacks instructions or shared memory that {other}'s kernels need. "
            'Name another architecture, or use implementation("interpret").'
        )
    return dataclasses.replace(card, capability=other.capability)


def interpreter() -> Target:
    """What the interpreter runs: Hopper's kernels, unless it is routed as another GPU."""
    return _as_routed(INTERPRETER)


def assume(target: Target | None) -> contextlib.AbstractContextManager[None]:
    """Traces kernels for `target`, whatever this machine has. Part of `jit`'s cache key."""
    return _assumed(target)


def detect() -> Target | None:
    """The assumed target, or else JAX's default device if that is an NVIDIA GPU."""
    if _assumed.value is not None:
        return _assumed.value
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return None
    major, minor = device.compute_capability.split(".")
    return _as_routed(Target((int(major), int(minor)), device.core_count))


def current() -> Target:
    """The target of the kernel being traced. With no GPU that is an H100, to lower for."""
    return detect() or H100


@functools.cache
def _ask_ptxas_once() -> None:
    """Mosaic runs `ptxas --version` to lower each conversion of a boolean, and so for each `pl.when`.

    That is hundreds of processes for a training step. The name is private, and absent without CUDA's plugin.
    """
    with contextlib.suppress(AttributeError):
        extension: Any = fragmented_array.mgpu_lib._mosaic_gpu_ext  # pyright: ignore
        extension._get_ptxas_isa_version = functools.cache(extension._get_ptxas_isa_version)


def ptx_version() -> int | None:
    """The newest that ptxas takes, which decides how Mosaic converts narrow types. None with no plugin."""
    _ask_ptxas_once()
    library: Any = fragmented_array.mgpu_lib  # pyright: ignore
    return library and library._mosaic_gpu_ext._get_ptxas_isa_version()


def _in_own_buffer(x: Any) -> Any:
    """Keeps XLA from giving a kernel, for an argument or a result, a slice of some larger array in place.

    Mosaic refuses a slice that is not aligned, such as `ids[1:]`. Worse, XLA then forgets that a result is
    an argument's buffer, so that under `scan` an update would land in the input and leave the result blank.
    """
    return jax.lax.optimization_barrier(x) if isinstance(jax.typeof(x), ShapedArray) else x


def ref_to(x: jax.Array) -> Any:
    """`jax.new_ref`, for an array that a kernel updates in place."""
    return jax.new_ref(_in_own_buffer(x))


def value_of(ref: Any) -> jax.Array:
    """`jax.freeze`, for a `ref_to` after the kernel has updated it."""
    return _in_own_buffer(jax.freeze(ref))


def launch(
    body: Callable[..., None],
    *,
    name: str,
    auto_barriers: bool = True,
    approx_math: bool = False,
    reduction_scratch_bytes: int = 2048,
    detect_races: bool = True,
    **options: Any,
) -> Any:
    """`plgpu.kernel` for the current target, interpreted with race detection if that is the interpreter.

    Lane semantics take layouts as written. They skip layout inference, which is most of the lowering time.
    """
    _ask_ptxas_once()
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        unsafe_no_auto_barriers=not auto_barriers,
        approx_math=approx_math,
        reduction_scratch_bytes=reduction_scratch_bytes,
    )
    interpret = plgpu.InterpretGPUParams(detect_races=detect_races) if current().interpreted else None
    kernel = plgpu.kernel(body, kernel_name=name, compiler_params=params, interpret=interpret, **options)
    return lambda *args: jax.tree.map(_in_own_buffer, kernel(*jax.tree.map(_in_own_buffer, args)))
