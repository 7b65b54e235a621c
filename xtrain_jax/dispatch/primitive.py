"""The one mechanism that gives every kernel its derivative, batching and sharding rules.

`apply(op, *args)` routes an `Op`. On a kernel route it binds a `Call`, a primitive that stays whole under
JAX's transformations and expands into the kernel last. On the XLA route it runs the reference form, inside
a `Call` if the op has its `own_backward`.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import hijax

from pallas_kernels import target as targets
from xtrain_jax.caching import kernels
from xtrain_jax.dispatch import jax_0_11, routing
from xtrain_jax.dispatch.donation import if_donated
from xtrain_jax.dispatch.op import Args, Arrays, Op, ShardingRule
from xtrain_jax.dispatch.routing import Request, Route
from xtrain_jax.dispatch.sharding import as_replicated, on_replicas, on_shards

# While `explain` traces, ops on the XLA route bind a `Call` too, so that they show in the jaxpr.
explaining = jax.make_user_context(False)
# While `probe` traces, so do ops that are written from others, and none raises for want of a kernel.
probing = jax.make_user_context(False)


class CompositeOp(Op):
    """An op that is written from other ops. Where no kernel of its own suits, each of those is routed."""

    @abc.abstractmethod
    def composed(self, *args: Any) -> Args: ...

    def reference(self, *args: Any) -> Args:
        with routing.implementation("xla"):
            return self.composed(*args)

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        return jax.vjp(self.composed, *args)[1](cotangents)


def apply(op: Op, /, *args: Any) -> Args:
    """`op` of `args`, by the route that the current `implementation` setting gives."""
    request = routing.current_request()
    route = routing.choose(op, args, strict=not (isinstance(op, CompositeOp) or probing.value))
    if route.name == "xla" and isinstance(op, CompositeOp) and not probing.value:
        return op.composed(*args)

    def bind(*args: Any) -> Args:
        if jax.__version_info__ < (0, 12):
            jax_0_11.patch_dispatch()
        leaves, tree = jax.tree.flatten(args)
        call = Call(op, request, route, tree, tuple(map(jax.typeof, leaves)))
        return call.outputs_tree.unflatten(call(*leaves))

    bare = route.name == "xla" and not (op.own_backward or explaining.value or probing.value)
    function = op.reference if bare else bind
    return on_shards(function, lambda: op.sharding_rule(*jax.tree.map(jax.typeof, args)), args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _reference(op: Op, tree: Any, *leaves: jax.Array) -> Args:
    return op.reference(*tree.unflatten(leaves))


def _launch(op: Op, target: targets.Target, tree: Any, types: Any, *leaves: jax.Array) -> Arrays:
    with targets.assume(target), jax.numpy_dtype_promotion("standard"):
        outputs = _leaves(op.kernel(*op.operands(tree.unflatten(leaves))))
        return tuple(y.reshape(like.shape) for y, like in zip(outputs, types, strict=True))


@functools.partial(jax.jit, static_argnums=range(5))
def _kernel(
    op: Op, target: targets.Target, tree: Any, types: Any, stored: bool, *leaves: jax.Array
) -> Arrays:
    """The kernel, traced once per shape however many layers call it, or if `stored` once on this machine."""
    if jax.sharding.get_abstract_mesh().size > 1:  # Collectives may then run beside the kernel.
        target = dataclasses.replace(target, shares_sms=True)
    static = op, target, tree, types
    if stored:
        return as_replicated(functools.partial(kernels.stored_call, _launch, static, types), *leaves)
    return as_replicated(functools.partial(_launch, *static), *leaves)


def _leaves(tree: Any) -> Arrays:
    return tuple(jax.tree.leaves(tree))


class Call(hijax.HiPrim):
    """One op on one device's shards, by a route that is already chosen. It takes and gives flat leaves."""

    op: Op
    request: Request
    route: Route
    tree: Any

    def __init__(self, op: Op, request: Request, route: Route, tree: Any, avals: tuple[Any, ...]) -> None:
        with probing(False):
            traced = _reference.trace(op, tree, *avals)
        self.in_avals, self.out_aval = avals, tuple(traced.jaxpr.out_avals)
        self.params = dict(op=op, request=request, route=route, tree=tree, avals=avals)
        super().__init__()
        self.outputs_tree = jax.tree.structure(traced.out_info)

    def reference(self, *leaves: jax.Array) -> Arrays:
        return _leaves(_reference(self.op, self.tree, *leaves))

    def expand(self, *leaves: jax.Array) -> Arrays:
        if self.route.name == "xla" or not all(x.size for x in leaves):
            return self.reference(*leaves)
        route, (setting, target) = self.route, self.request
        types = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self.out_aval)
        # cuDNN's call holds the address of a Python function, so it is good only in this process.
        stored = setting == "auto" and route.name != "cudnn" and kernels.are_stored()
        on_one_device = functools.partial(_kernel, route.variant, target, self.tree, types, stored)
        kernel = functools.partial(on_replicas, on_one_device)
        if route.variant.donated:
            kernel = functools.partial(if_donated, route.variant.donated, kernel, self.reference)
        if setting == "auto":
            # Arrays put on the CPU of a GPU machine look like any others until the program is lowered.
            return lax.platform_dependent(*leaves, cuda=kernel, default=self.reference)
        return kernel(*leaves)

    def _by_argument[T](self, combine: Callable[[Any], T], per_leaf: Iterable[Any]) -> list[T]:
        """`combine` of the entries of each argument's leaves."""
        each = iter(per_leaf)
        return [combine([*itertools.islice(each, argument.num_leaves)]) for argument in self.tree.children()]

    def _fwd(self, primals: Arrays, perturbed: Iterable[bool]) -> tuple[Arrays, Args]:
        with self.request.replayed():
            found = self.route.variant.fwd(self.tree.unflatten(primals), self._by_argument(any, perturbed))
        if found is None:
            outputs = self(*primals)
            return outputs, self.outputs_tree.unflatten(outputs)
        return _leaves(found[0]), found[1]

    def jvp(self, primals: Arrays, tangents: Any) -> tuple[Arrays, Arrays]:
        tangents = tuple(None if isinstance(tangent, hijax.Zero) else tangent for tangent in tangents)
        outputs, residuals = self._fwd(primals, (tangent is not None for tangent in tangents))
        args = (primals, residuals, tangents)
        return outputs, Tangent(self, jax.tree.map(jax.typeof, args))(*args)

    lin, linearized = hijax.linearize_from_jvp
    vjp_fwd, vjp_bwd_retval = hijax.vjp_from_lin

    def transpose(self, cotangents: Any, *leaves: Any) -> None:
        """For an op that is linear in the leaves that come as accumulators, whose values cannot matter."""
        zeros = (hijax.instantiate_zeros(hijax.Zero(aval)) for aval in self.in_avals)
        linear = [isinstance(x, hijax.GradAccum) for x in leaves]
        primals = tuple(zero if m else x for x, zero, m in zip(leaves, zeros, linear, strict=True))
        self.pull_back(cotangents, primals, self._fwd(primals, linear)[1], leaves)

    def pull_back(self, cotangents: Any, primals: Arrays, residuals: Args, accumulators: Any) -> None:
        """Adds the op's backward pass into those of `accumulators` that are any."""
        groups = self._by_argument(
            list, (x if isinstance(x, hijax.GradAccum) else None for x in accumulators)
        )
        wanted = [any(x is not None for x in group) for group in groups]
        cotangents = self.outputs_tree.unflatten(map(hijax.instantiate_zeros, cotangents))
        with self.request.replayed():
            gradients = self.route.variant.bwd(self.tree.unflatten(primals), residuals, cotangents, wanted)
        for group, gradient, tree in zip(groups, gradients, self.tree.children(), strict=True):
            is_bare = gradient is None or isinstance(gradient, jax.Array)
            leaves = [gradient] if is_bare else tree.flatten_up_to(gradient)
            for accumulator, leaf in zip(group, leaves, strict=False):
                if accumulator is not None and leaf is not None:
                    accumulator.accum(leaf)

    def batch(self, axis_data: Any, leaves: Arrays, dims: Sequence[int | None]) -> tuple[Arrays, Any]:
        mapped = [dim is not None for dim in dims]
        if not any(mapped):
            return self(*leaves), (None,) * len(self.out_aval)
        leaves = tuple(x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(leaves, dims, strict=True))
        is_uniform = self._by_argument(lambda flags: len(set(flags)) <= 1, mapped)
        with self.request.replayed():
            outputs = all(is_uniform) and self.op.batch(
                self.tree.unflatten(leaves), self._by_argument(any, mapped)
            )
            return _leaves(outputs or self._loop(leaves, mapped)), (0,) * len(self.out_aval)

    def _loop(self, leaves: Arrays, mapped: Sequence[bool]) -> Args:
        """The op on each slice of the `mapped` leaves, one after another."""

        def sharding_rule() -> ShardingRule | None:
            names, batch = self.op.sharding_rule(*self.tree.unflatten(self.in_avals)), object()
            return names and ShardingRule(
                [(batch, *axes) if m else axes for axes, m in zip(names.inputs, mapped, strict=True)],
                [(batch, *axes) for axes in names.outputs],
            )

        def loop(*leaves: jax.Array) -> Args:
            def one(slices: list[jax.Array | None]) -> Args:
                inputs = (x if piece is None else piece for x, piece in zip(leaves, slices, strict=True))
                return apply(self.op, *self.tree.unflatten(inputs))

            return lax.map(one, [x if m else None for x, m in zip(leaves, mapped, strict=True)])

        return on_shards(loop, sharding_rule, leaves)


class Tangent(hijax.HiPrim):
    """The derivative of a `Call`, linear in its last argument, where None stands for a zero tangent.

    Run forwards it is plain JAX. Transposed it is the op's own backward pass, so that reverse mode
    gets the kernels however JAX comes to it: `checkpoint`, for one, transposes a JVP.
    """

    call: Call

    def __init__(self, call: Call, avals: Any) -> None:
        self.in_avals = avals
        self.out_aval = tuple(aval.to_tangent_aval() for aval in call.out_aval)
        self.params = dict(call=call, avals=avals)
        super().__init__()

    def expand(self, primals: Arrays, residuals: Args, tangents: Sequence[jax.Array | None]) -> Arrays:
        def reference(moved: Sequence[jax.Array | None]) -> Arrays:
            return self.call.reference(*(x if m is None else m for x, m in zip(primals, moved, strict=True)))

        perturbed = tuple(None if t is None else x for x, t in zip(primals, tangents, strict=True))
        return jax.jvp(reference, (perturbed,), (tuple(tangents),))[1]

    def transpose(self, cotangents: Any, primals: Arrays, residuals: Args, accumulators: Any) -> None:
        self.call.pull_back(cotangents, primals, residuals, accumulators)

    def jvp(self, primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
        tangents = jax.tree.map(
            hijax.instantiate_zeros, tangents, is_leaf=lambda t: isinstance(t, hijax.Zero)
        )
        return jax.jvp(self.expand, primals, tangents)

    lin, linearized = hijax.linearize_from_jvp
    vjp_fwd, vjp_bwd_retval = hijax.vjp_from_jvp

    def batch(self, axis_data: Any, args: Any, dims: Any) -> tuple[Arrays, Any]:
        outputs = jax.vmap(self.expand, dims, axis_size=axis_data.size)(*args)
        return outputs, (0,) * len(outputs)
