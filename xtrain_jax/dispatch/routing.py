"""Chooses among an op's kernels and its reference form, from the setting, the device and the inputs."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

import jax

from pallas_kernels import target as targets
from pallas_kernels.target import Target
from xtrain_jax.dispatch.op import Args, Op

type Setting = Literal["auto", "pallas", "xla", "interpret"]

_setting = jax.make_user_context("auto")  # a `Setting`, or a whole `Request` that is being replayed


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
    if setting == "interpret":  # Now, since importing the interpreter changes `jit`'s cache key.
        from xtrain_jax.testing import jax_patches

        jax_patches.patch_interpreter()
    return _setting(setting)


def architecture(arch: str) -> contextlib.AbstractContextManager[None]:
    """Inside the `with` block, ops take the routes and the kernels of another GPU, such as `"sm_80"`.

    Those run on the card at hand, or under `implementation("interpret")` in the interpreter. The environment
    variable `XTRAIN_ARCH` does the same for a whole process. With no GPU, `"auto"` still means XLA.
    It is part of `jit`'s cache key, and a backward pass keeps that of its forward pass.
    """
    return targets.routed_as(targets.named(arch))


def auto_unless(has_kernels: bool) -> contextlib.AbstractContextManager[None]:
    """Falls back to "auto" where an op has no kernel, so that a float32 model runs under "pallas"."""
    setting = current_request().setting
    return implementation(setting if has_kernels or setting == "xla" else "auto")


class Request(NamedTuple):
    """The setting and the device in force at a call."""

    setting: Setting
    target: Target | None

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """Puts them in force again, for the call's derivative and batching rules, which run later.

        Those mix dtypes on purpose, whatever promotion the user's own code allows.
        """
        other = None if self.target is None or self.target.is_hopper else self.target
        with _setting(self), targets.routed_as(other), jax.numpy_dtype_promotion("standard"):
            yield


class Route(NamedTuple):
    """How a call runs and why, and the variant of its op that does."""

    name: Literal["pallas", "cudnn", "cublas", "xla", "interpret"]
    reason: str
    variant: Op


def current_request() -> Request:
    setting = _setting.value
    if isinstance(setting, Request):
        return setting
    return Request(setting, targets.interpreter() if setting == "interpret" else targets.detect())


def on_cpu() -> bool:
    """Whether XLA runs everything on a CPU: there is no accelerator, nor is one assumed or interpreted."""
    return jax.default_backend() == "cpu" and current_request().target is None


def spans_auto_mesh(tree: Any) -> bool:
    own = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    meshes = {jax.sharding.get_abstract_mesh(), *own}
    return any(mesh.shape[axis] > 1 for mesh in meshes for axis in mesh.auto_axes)


def choose(op: Op, args: Args, *, strict: bool = True) -> Route:
    """The route of `op` on `args`. If `strict`, it raises when a kernel is demanded and none can run."""
    (setting, target), avals = current_request(), jax.tree.map(jax.typeof, args)
    asked = f'implementation("{setting}") is set'
    if setting == "xla":
        return Route("xla", asked, op)
    if spans_auto_mesh(args):
        reason = "the mesh has Auto axes, over which a kernel would gather; use Explicit axes or shard_map"
        return Route("xla", reason, op)

    reason = 'JAX\'s default device is no NVIDIA GPU (implementation("interpret") needs none)'
    for variant in () if target is None else op.variants(target):
        assert target is not None
        if setting == "auto":
            if not (reason := variant.unsupported_reason(target, *avals) or variant.slower_reason(*avals)):
                return Route(variant.provider, f"it has a kernel for {target}", variant)
        elif variant.provider == "pallas" and not (reason := variant.unsupported_reason(target, *avals)):
            return Route(setting, asked, variant)

    if strict and setting != "auto":
        raise ValueError(
            f"{asked}, but {op.name} of {op.describe(*avals)} cannot run as a kernel: {reason}. "
            'Use implementation("auto") to let it run on XLA.'
        )
    return Route("xla", reason, op)
