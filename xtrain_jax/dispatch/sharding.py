"""Runs a function of whole arrays on each device's shards, as its `ShardingRule` allows.

All of this stands outside the kernel's primitive, so JAX's own rules for `shard_map`, `psum` and `pcast`
put the collectives into the backward pass.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.hijax import ShapedArray
from jax.extend import core
from jax.interpreters import mlir
from jax.typing import DTypeLike

from pallas_kernels.formulas.varying import vary, vary_alike, varying
from xtrain_jax.dispatch.op import Args, Arrays, Axes, ShardingRule

type Placement = dict[Hashable, tuple[str, ...]]


# The identity, typed as replicated. `lax.pcast` has no such cast, since in general it is unsound.
_forget_varying = core.Primitive("forget_varying")
_forget_varying.def_impl(lambda x: x)
_forget_varying.def_abstract_eval(lambda x: x.update(manual_axis_type=jax.sharding.ManualAxisType()))
mlir.register_lowering(_forget_varying, lambda _, x: [x])


def pieces(aval: ShapedArray, axis: int) -> int:
    """How many pieces Explicit mesh axes cut one axis of an array into."""
    sharding = aval.sharding
    return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec.partitions[axis]))


def is_split(avals: Any, axes: slice = slice(None)) -> bool:
    """Whether Explicit mesh axes cut any of these `axes` of any leaf into pieces."""
    return any(pieces(x, axis) > 1 for x in jax.tree.leaves(avals) for axis in range(x.ndim)[axes])


def spec_of(x: jax.Array) -> tuple[Any, ...]:
    """The Explicit mesh axes of each axis of `x`."""
    return tuple(jax.typeof(x).sharding.spec.partitions)


def indices_along(x: Any, axis: int = 0, dtype: DTypeLike = "int32") -> jax.Array:
    """The indices of one axis of `x`, split as that is, so that each device can tell which it holds."""
    aval = jax.typeof(jax.tree.leaves(x)[0])
    split = aval.sharding.spec.partitions[axis]
    sharding = aval.sharding.update(spec=jax.P(split)) if split else None
    return lax.broadcasted_iota(dtype, (aval.shape[axis],), 0, out_sharding=sharding)


def is_whole(tree: Any) -> bool:
    """Whether no Explicit mesh axis splits any leaf."""
    return not any(any(spec_of(x)) for x in jax.tree.leaves(tree))


def _place(rule: ShardingRule, specs: Sequence[jax.P]) -> Placement:
    """The mesh axes that split each named axis. Where inputs disagree the earlier one stays as it is."""
    splits: dict[Hashable, list[tuple[str, ...]]] = {}
    for axes, spec in zip(rule.inputs, specs, strict=True):
        for name, entry in zip(axes, spec.partitions, strict=True):
            splits.setdefault(name, []).append(tuple(jax.tree.leaves(entry)))
    splits.pop(None, None)

    placement: Placement = {}
    kept = {name for axes in rule.outputs for name in axes}
    for name in sorted(splits, key=lambda name: name not in kept):
        if name not in kept and len(set(splits[name])) > 1:
            continue  # A summed axis that only one side splits is gathered, as in `jnp.matmul`.
        beside = [axes for axes in (*rule.inputs, *rule.outputs) if name in axes]
        if name not in kept:  # Its partial sums are added across devices, which must hold the same output.
            beside += rule.outputs
        taken = {mesh_axis for axes in beside for other in axes for mesh_axis in placement.get(other, ())}
        placement[name] = next((split for split in splits[name] if split and taken.isdisjoint(split)), ())
    return placement


def as_replicated(kernel: Callable[..., Arrays], *args: jax.Array) -> Arrays:
    """`kernel(*args)` with the arguments typed as replicated, and its outputs as varying like them.

    Pallas refuses refs that vary over `shard_map`'s axes, and types its outputs as replicated, which would
    multiply their gradients by the number of devices.
    """
    axes = varying(args[0])
    return tuple(vary(y, axes) for y in kernel(*(_forget_varying.bind(x) if axes else x for x in args)))


def mesh_of(args: Sequence[jax.Array]) -> jax.sharding.AbstractMesh:
    meshes = (jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in args))
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def on_shards(function: Callable[..., Args], rule: Callable[[], ShardingRule | None], args: Args) -> Args:
    """`function(*args)`, under `shard_map` over the Explicit axes that split an argument, if any do.

    Other axes are left alone, because an enclosing `vmap` may be using them.
    """
    leaves, tree = jax.tree.flatten(args)
    specs = [jax.typeof(x).sharding.spec for x in leaves]
    used = set(jax.tree.leaves([spec.partitions for spec in specs]))
    if any(spec.reduced for spec in specs):  # which `shard_map` takes only over the whole mesh
        used = set(mesh_of(leaves).explicit_axes)
    if not used or (names := rule()) is None:
        return function(*tree.unflatten(vary_alike(leaves)))
    placement, mesh, out_trees = _place(names, specs), mesh_of(leaves), []

    def spec(axes: Axes) -> jax.P:
        return jax.P(*(placement.get(name) or None for name in axes))

    def summed(result: jax.Array, axes: Axes) -> jax.Array:
        partial = {axis for split in placement.values() for axis in split}
        partial -= {axis for name in axes for axis in placement.get(name, ())}
        return lax.psum(result, tuple(sorted(partial))) if partial else result

    def on_one_device(*shards: jax.Array) -> Arrays:
        results, out_tree = jax.tree.flatten(function(*tree.unflatten(vary_alike(shards))))
        out_trees.append(out_tree)
        return tuple(summed(*each) for each in zip(results, names.outputs, strict=True))

    if mesh.manual_axes:  # JAX cannot lower the residuals that nested `shard_map`s would otherwise keep.
        on_one_device = jax.checkpoint(on_one_device)
    in_specs = tuple(
        spec(axes).update(reduced=s.reduced) for axes, s in zip(names.inputs, specs, strict=True)
    )
    out_specs = tuple(map(spec, names.outputs))
    placed = [jax.reshard(x, jax.NamedSharding(mesh, s)) for x, s in zip(leaves, in_specs, strict=True)]
    mapped = jax.shard_map(on_one_device, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=used)
    results = mapped(*placed)
    return out_trees[0].unflatten(results)


def on_replicas(function: Callable[..., Arrays], *args: jax.Array) -> Arrays:
    """`function(*args)` on each device along the remaining Explicit axes: Pallas takes only manual ones."""
    mesh = mesh_of(args)
    if not mesh.explicit_axes:
        return function(*args)
    return jax.shard_map(
        function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), axis_names=set(mesh.explicit_axes)
    )(*args)
