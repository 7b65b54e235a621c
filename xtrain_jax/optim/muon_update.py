"""One step of Muon over its leaves: the momentum, like matrices orthogonalised together, and the update."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from pallas_kernels.formulas.adamw import noise, round_stochastically
from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.formulas.momentum import MomentumFactors, MomentumRule
from pallas_kernels.gemm.dense.newton_schulz import Quintic
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.sharding import mesh_of
from xtrain_jax.ops.orthogonalize import (
    Orthogonalize,
    Preconditioning,
)
from xtrain_jax.optim.muon_layout import MuonLayout
from xtrain_jax.optim.muon_momentum import Momentum
from xtrain_jax.optim.update import bias_correction

NORMUON_EPS = 1e-10


class MuonOptions(NamedTuple):
    """What is compiled in."""

    quintics: tuple[Quintic, ...]
    preconditioning: Preconditioning
    nesterov: bool
    adaptive: bool
    gives_update: bool = False


class MuonScalars(NamedTuple):
    """What may change with no recompiling. `count` is that of the steps before this one."""

    count: Any
    skip: Any
    grad_scale: Any
    learning_rate: Any
    weight_decay: Any
    one_minus_beta: Any
    eps: Any
    consistent_rms: Any
    normuon_beta: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MuonLeaf:
    """A parameter with its gradient and state. `nu` is NorMuon's, and `number` seeds the rounding."""

    param: jax.Array
    grad: jax.Array
    mu: jax.Array
    nu: jax.Array
    number: int
    layout: MuonLayout = jax.tree.static()
    decays: bool = jax.tree.static()


class _Stack(NamedTuple):
    """The matrices that are one `part` of the leaves at these `places`."""

    matrices: jax.Array
    part: int
    places: list[int]


def _grouped[T](items: Iterable[T], kind: Callable[[T], Hashable]) -> Iterable[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(kind(item), []).append(item)
    return groups.values()


def _unstacked(stack: jax.Array, like: Sequence[jax.Array]) -> list[jax.Array]:
    """`stack` in parts as long as those of `like`. What is left over is dropped."""
    ends = itertools.accumulate(map(len, like), initial=0)
    return [stack[start:end] for start, end in itertools.pairwise(ends)]


def _factors(options: MuonOptions, c: MuonScalars, param: jax.Array) -> jax.Array:
    """The stacked `MomentumFactors`, in the dtype of the parameter's arithmetic."""
    dtype, step = accumulation_dtype(param.dtype), jnp.asarray(optax.safe_increment(c.count))
    rate = c.one_minus_beta.astype(dtype)
    now, ahead = (bias_correction(rate, t) for t in (step, step.astype(dtype) + 1))
    of_mu, of_grad = ((1 - rate) * ahead, rate * now) if options.nesterov else (now, 0)
    factors = MomentumFactors(
        c.grad_scale, 1 - rate, rate, of_mu * (1 - rate), of_mu * rate + of_grad, c.skip
    )
    return jnp.stack([x.astype(dtype) for x in factors])


def _momenta(options: MuonOptions, c: MuonScalars, leaves: list[MuonLeaf]) -> tuple[dict, list[_Stack], Any]:
    """Each new `mu` by the leaf's place, the stacks to orthogonalise, and the gradients' squared norm."""

    def kind(i: int) -> Hashable:
        return leaves[i].layout, *map(jax.typeof, (leaves[i].param, leaves[i].mu, leaves[i].grad))

    mus, stacks, total = {}, [], 0
    for places in _grouped(range(len(leaves)), kind):
        first, arrays = leaves[places[0]], [(leaves[i].mu, leaves[i].grad) for i in places]
        op = Momentum(first.layout, options.preconditioning)
        new, parts, squares = op(_factors(options, c, first.param), c.eps, arrays)
        mus, total = mus | dict(zip(places, new, strict=True)), total + squares
        stacks += [_Stack(x, part, places) for part, x in enumerate(parts)]
    return mus, stacks, total


def _per_output(c: MuonScalars, x: jax.Array, nu: jax.Array) -> tuple[jax.Array, jax.Array]:
    """NorMuon: each output divided by its running RMS, with the matrix's norm kept. Also the new `nu`."""
    squares, beta = jnp.mean(x * x, 1, keepdims=True), c.normuon_beta.astype(x.dtype)
    nu = beta * nu + (1 - beta) * squares
    factor = 1 / (jnp.sqrt(nu) + NORMUON_EPS)
    before, after = (jnp.sum(y, 2, keepdims=True) for y in (squares, squares * factor**2))
    return x * (factor * jnp.sqrt(before / jnp.where(after == 0, 1, after))), nu


@functools.partial(jax.jit, static_argnums=0)
def _update(
    options: MuonOptions, c: MuonScalars, leaf: MuonLeaf, parts: list[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The new parameter or its update, and the new `nu`, from the orthogonalised `parts`."""
    dtype, shape, nu = accumulation_dtype(leaf.param.dtype), leaf.param.shape, leaf.nu
    parts = [x.astype(dtype) for x in parts]
    if c.normuon_beta is not None:
        old = leaf.layout.cut(nu.reshape(len(parts[0]), 1, -1))
        pairs = [_per_output(c, *each) for each in zip(parts, old, strict=True)]
        parts = [x for x, _ in pairs]
        nu = jnp.where(c.skip, nu, jnp.concatenate([new for _, new in pairs], -1).ravel())
    if options.adaptive:
        blends = leaf.layout.split(
            MomentumRule().blend([_factors(options, c, leaf.param)], leaf.mu, leaf.grad)
        )
        parts = [jnp.sum(blend * x) * x for blend, x in zip(blends, parts, strict=True)]

    def scale(inputs: int, outputs: int) -> Any:
        if c.consistent_rms is None:
            return max(1, outputs / inputs) ** 0.5
        return max(inputs, outputs) ** 0.5 * c.consistent_rms.astype(dtype)

    direction, p = leaf.layout.join([x * scale(*x.shape[1:]) for x in parts], shape), leaf.param.astype(dtype)
    direction += c.weight_decay.astype(dtype) * p if leaf.decays else 0
    update = jnp.where(c.skip, 0, -c.learning_rate.astype(dtype) * direction)
    new = p + update
    if leaf.param.dtype.itemsize == 2:
        indices = lax.iota(jnp.uint32, p.size).reshape(shape)
        bits = noise(jnp.uint32(c.count), jnp.uint32(leaf.number), indices)
        new = round_stochastically(new, leaf.param.dtype, bits)
        update = jnp.where(new == p, 0, new - p)
    return (update if options.gives_update else new).astype(leaf.param.dtype), nu


def _advance(options: MuonOptions, c: MuonScalars, leaves: list[MuonLeaf], orthogonalize: Callable) -> Any:
    mus, stacks, squares = _momenta(options, c, leaves)
    results: list[list[Any]] = [[None] * max(len(leaf.layout.widths), 1) for leaf in leaves]
    for group in _grouped(stacks, lambda stack: (stack.matrices.shape[1:], stack.matrices.dtype)):
        alike = [stack.matrices for stack in group]
        for stack, x in zip(group, _unstacked(orthogonalize(jnp.concatenate(alike)), alike), strict=True):
            for i, own in zip(stack.places, jnp.split(x, len(stack.places)), strict=True):
                results[i][stack.part] = own
    moved = (_update(options, c, *each) for each in zip(leaves, results, strict=True))
    return [(output, mus[i], nu) for i, (output, nu) in enumerate(moved)], squares


@functools.partial(jax.jit, static_argnums=0)
def advance_matrices(options: MuonOptions, c: MuonScalars, leaves: list[MuonLeaf]) -> tuple[list[tuple], Any]:
    """For each leaf, the new parameter or its update, and the new `mu` and `nu`; then the squared norm.

    On a mesh with Explicit axes, each device orthogonalises its share of every stack of like matrices. The
    compiler places the rest, so that the matrices travel once each way, in float16.
    """
    if not leaves:
        return [], 0
    mesh = mesh_of(jax.tree.leaves(leaves))
    axes = mesh.explicit_axes

    def orthogonalize(stack: jax.Array) -> jax.Array:
        return apply(Orthogonalize(options.quintics), stack)[0]

    if not axes:
        return _advance(options, c, leaves, orthogonalize)

    def shared_out(stack: jax.Array) -> jax.Array:
        spare = -len(stack) % math.prod(mesh.shape[axis] for axis in axes)
        on_shares = jax.shard_map(
            orthogonalize, in_specs=jax.P(axes), out_specs=jax.P(axes), axis_names=set(axes)
        )
        return on_shares(jnp.pad(stack, [(0, spare), (0, 0), (0, 0)]))

    def placed(x: jax.Array) -> jax.NamedSharding:
        return jax.NamedSharding(mesh, jax.typeof(x).sharding.spec)

    shardings = [tuple(map(placed, (leaf.param, leaf.mu, leaf.nu))) for leaf in leaves]
    step = functools.partial(_advance, options, orthogonalize=shared_out)
    out_sharding = shardings, jax.NamedSharding(mesh, jax.P())
    placed_step: Any = jax.sharding.auto_axes(step, axes=axes, out_sharding=out_sharding)
    return placed_step(c, leaves)
