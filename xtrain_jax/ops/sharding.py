"""Runs a function of whole arrays on each device's shards, as its `Signature` allows.

All of this stands outside the kernel's primitive, so JAX's own rules for `shard_map`, `psum` and `pcast`
put the collectives into the backward pass.
"""

from collections.abc import Callable, Hashable, Sequence

import jax
from jax import lax

from xtrain_jax.ops.op import Arrays, Axes, Signature

type Placement = dict[Hashable, tuple[str, ...]]


def _mesh_axes(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def _place(signature: Signature, specs: Sequence[jax.P]) -> Placement:
    """The mesh axes that split each named axis. Where inputs disagree the earlier one stays as it is."""
    splits: dict[Hashable, list[tuple[str, ...]]] = {}
    for axes, spec in zip(signature.inputs, specs, strict=True):
        for name, entry in zip(axes, spec, strict=True):
            splits.setdefault(name, []).append(_mesh_axes(entry))
    splits.pop(None, None)

    placement: Placement = {}
    kept = {name for axes in signature.outputs for name in axes}
    for name in sorted(splits, key=lambda name: name not in kept):
        if name not in kept and len(set(splits[name])) > 1:
            continue  # A summed axis that only one side splits is gathered, as in `jnp.matmul`.
        beside = [axes for axes in (*signature.inputs, *signature.outputs) if name in axes]
        taken = {mesh_axis for axes in beside for other in axes for mesh_axis in placement.get(other, ())}
        placement[name] = next((split for split in splits[name] if split and taken.isdisjoint(split)), ())
    return placement


def _vary_alike(args: Arrays) -> Arrays:
    """Inside `shard_map`, casts all arguments to vary over the same axes, as JAX's primitives do.

    The cast transposes to a `psum`, which is what sums a replicated weight's gradient, once.
    """
    varying = [jax.typeof(x).manual_axis_type.varying for x in args]
    everywhere = frozenset().union(*varying)
    return tuple(
        x if axes == everywhere else lax.pcast(x, tuple(sorted(everywhere - axes)), to="varying")
        for x, axes in zip(args, varying, strict=True)
    )


def on_shards(
    function: Callable[..., Arrays], signature: Callable[[], Signature | None], args: Arrays
) -> Arrays:
    """`function(*args)`, under `shard_map` over the Explicit axes of the arguments' mesh if it has any."""
    shardings = [jax.typeof(x).sharding for x in args]
    meshes = (jax.sharding.get_abstract_mesh(), *(sharding.mesh for sharding in shardings))
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or not mesh.explicit_axes or (names := signature()) is None:
        return function(*_vary_alike(args))

    inputs, outputs = names
    placement = _place(names, [sharding.spec for sharding in shardings])

    def spec(axes: Axes) -> jax.P:
        return jax.P(*(placement.get(name) or None for name in axes))

    def on_one_device(*shards: jax.Array) -> Arrays:
        results = []
        for result, axes in zip(function(*_vary_alike(shards)), outputs, strict=True):
            summed = {axis for split in placement.values() for axis in split}
            summed -= {axis for name in axes for axis in placement.get(name, ())}
            results.append(lax.psum(result, tuple(sorted(summed))) if summed else result)
        return tuple(results)

    in_specs, out_specs = tuple(map(spec, inputs)), tuple(map(spec, outputs))
    placed = [jax.reshard(x, jax.NamedSharding(mesh, s)) for x, s in zip(args, in_specs, strict=True)]
    return jax.shard_map(
        on_one_device, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=set(mesh.explicit_axes)
    )(*placed)
