"""Which device holds what: the batch sharded by rows, and the state replicated or fully sharded."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

AXIS = "data"

type Rule = Callable[[Any], jax.sharding.Sharding]


def choose_devices(count: int | None) -> list[Any]:
    """The first `count` of JAX's devices, or all of them."""
    devices = jax.devices()
    if count is not None and count > len(devices):
        raise ValueError(f"devices must be at most {len(devices)}, which is all that JAX sees; got {count}.")
    if count not in (None, len(devices)) and jax.process_count() > 1:
        raise ValueError(f"a run of several processes uses all {len(devices)} devices. Leave out --devices.")
    return devices[:count]


@dataclasses.dataclass(frozen=True)
class Placement:
    """`rows` and `weights` are rules: each gives the sharding of an array."""

    devices: Sequence[Any]
    fully_sharded: bool = False

    def _sharding(self, *spec: str | None) -> jax.sharding.Sharding:
        if len(self.devices) == 1:
            return jax.sharding.make_single_device_sharding(self.devices[0])
        mesh = jax.sharding.Mesh(self.devices, (AXIS,), axis_types=(jax.sharding.AxisType.Explicit,))
        return jax.NamedSharding(mesh, jax.P(*spec))

    def rows(self, x: Any) -> jax.sharding.Sharding:
        if not x.shape or x.shape[0] % len(self.devices):
            raise ValueError(
                f"a batch's arrays must have rows that {len(self.devices)} devices can share equally; "
                f"got shape {list(x.shape)}."
            )
        return self._sharding(AXIS)

    def weights(self, x: Any) -> jax.sharding.Sharding:
        """If fully sharded, the first axis that the devices divide is split. Vectors are replicated."""
        axes = [axis for axis, size in enumerate(x.shape) if size % len(self.devices) == 0]
        if self.fully_sharded and len(x.shape) > 1 and axes:
            return self._sharding(*[None] * axes[0], AXIS)
        return self._sharding()


def abstract(tree: PyTree, rule: Rule) -> PyTree:
    """The types that `put` would give. Nothing is allocated."""
    types = jax.eval_shape(lambda tree: tree, tree)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=rule(x)), types)


def put(tree: PyTree, shardings: PyTree) -> PyTree:
    """A copy on the devices of a tree that every process has in full."""

    def one(x: Any, sharding: jax.sharding.Sharding) -> jax.Array:
        if sharding.is_fully_addressable:
            return jax.device_put(x, sharding, may_alias=False)
        x = np.asarray(x)
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    return jax.tree.map(one, tree, shardings)


def shardings_of(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.sharding, tree)


def to_host(tree: PyTree) -> PyTree:
    """`tree` as unsharded NumPy arrays. Every process must call it."""

    def one(x: jax.Array) -> np.ndarray:
        is_here = x.is_fully_addressable or x.is_fully_replicated
        return np.asarray(x if is_here else multihost_utils.process_allgather(x, tiled=True))

    return jax.tree.map(one, tree)
