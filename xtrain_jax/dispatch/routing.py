"""Chooses between an op's kernel and its plain-JAX form, from the setting, the device and the inputs."""

import contextlib
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import jax
from jax.experimental.hijax import ShapedArray

from pallas_kernels import target as targets
from pallas_kernels.target import Target
from xtrain_jax.dispatch.op import Op

type Setting = Literal["auto", "pallas", "xla", "interpret"]

_setting = jax.make_user_context("auto")


def implementation(setting: Setting) -> contextlib.AbstractContextManager[None]:
    """Sets how the ops that are traced inside the `with` block run.

    - `"auto"`, the default: our kernel where the GPU and the inputs suit it, else XLA or cuDNN.
    - `"pallas"`: the kernel, or an error that says why there is none.
    - `"interpret"`: likewise, but in Pallas's interpreter, with race detection. It needs no GPU.
    - `"xla"`: the plain-JAX form.

    The setting is part of `jit`'s cache key, and a backward pass keeps that of its forward pass.
    """
    if setting not in (settings := get_args(Setting.__value__)):
        raise ValueError(f"implementation must be one of {', '.join(map(repr, settings))}; got {setting!r}.")
    return _setting(setting)


class Request(NamedTuple):
    """The setting and device in force at a call. Its derivative and batching rules run later, on these."""

    setting: Setting
    target: Target | None


class Route(NamedTuple):
    name: Literal["pallas", "cudnn", "xla", "interpret"]
    reason: str


def current_request() -> Request:
    setting = _setting.value
    if setting != "interpret":
        return Request(setting, targets.detect())
    from xtrain_jax.testing import jax_patches

    jax_patches.patch_interpreter()
    return Request(setting, targets.INTERPRETER)


def on_cpu() -> bool:
    """Whether XLA runs everything on a CPU: there is no accelerator, nor is one assumed or interpreted."""
    return jax.default_backend() == "cpu" and current_request().target is None


def spans_auto_mesh(avals: Sequence[ShapedArray]) -> bool:
    meshes = {jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals)}
    return any(mesh.shape[axis] > 1 for mesh in meshes for axis in mesh.auto_axes)


def choose(op: Op, request: Request, avals: Sequence[ShapedArray]) -> Route:
    """The route of `op` on these inputs. Raises if the setting demands a kernel that cannot run."""
    setting, target = request
    asked = f'implementation("{setting}") is set'
    if setting == "xla":
        return Route("xla", asked)
    if spans_auto_mesh(avals):
        return Route(
            "xla", "the mesh has Auto axes, over which a kernel would gather; use Explicit axes or shard_map"
        )

    if target is None:
        obstacle = 'JAX\'s default device is no NVIDIA GPU (implementation("interpret") needs none)'
    else:
        obstacle = op.unsupported_reason(target, *avals)

    if setting != "auto":
        if obstacle:
            raise ValueError(
                f"{asked}, but {op.name} of {op.describe(*avals)} cannot run as a kernel: {obstacle}. "
                'Use implementation("auto") to let it run on XLA.'
            )
        return Route(setting, asked)
    if reason := obstacle or op.slower_reason(*avals):
        return Route("xla", reason)
    return Route(op.provider, f"it has a kernel for {target}")
