"""The one mechanism that gives every kernel its derivative, batching and sharding rules.

`apply(op, *args)` routes an `Op`. On a kernel route it binds a `Call`, a primitive that stays whole under
JAX's transformations and expands into the kernel last. On the XLA route it runs the plain-JAX form, inside
a `Call` if the op has its `own_backward`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import hijax

from pallas_kernels import target as targets
from xtrain_jax.dispatch import routing
from xtrain_jax.dispatch.op import Arrays, Op, ShardingRule
from xtrain_jax.dispatch.routing import Request, Route
from xtrain_jax.dispatch.sharding import as_if_alone, on_replicas, on_shards

# While `explain` traces, ops on the XLA route bind a `Call` too, so that they show in the jaxpr.
explaining = jax.make_user_context(False)


def apply(op: Op, /, *args: jax.Array) -> Arrays:
    """`op` of `args`, by the route that the current `implementation` setting gives."""
    return apply_for(routing.current_request(), op, *args)


def apply_for(request: Request, op: Op, /, *args: jax.Array) -> Arrays:
    """`apply`, under a setting that was in force earlier."""
    avals = tuple(map(jax.typeof, args))
    route = routing.choose(op, request, avals)

    def bind(*args: jax.Array) -> Arrays:
        if jax.__version_info__ < (0, 12):
            from xtrain_jax.dispatch import jax_0_11

            jax_0_11.patch_dispatch()
        return Call(op, request, route, tuple(map(jax.typeof, args)))(*args)

    plain = route.name == "xla" and not (op.own_backward or explaining.value)
    return on_shards(op.reference if plain else bind, lambda: op.sharding_rule(*avals), args)


@functools.partial(jax.jit, static_argnums=0)
def _reference(op: Op, *args: jax.Array) -> Arrays:
    return op.reference(*args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _kernel(op: Op, target: targets.Target, *args: jax.Array) -> Arrays:
    """The kernel, traced once per shape however many layers call it."""
    with targets.assume(target), jax.numpy_dtype_promotion("standard"):
        return as_if_alone(op.kernel, *args)


class Call(hijax.HiPrim):
    """One op on one device's shards, by a route that is already chosen."""

    op: Op
    request: Request
    route: Route

    def __init__(self, op: Op, request: Request, route: Route, avals: tuple[hijax.ShapedArray, ...]) -> None:
        self.in_avals = avals
        self.out_aval = tuple(_reference.trace(op, *avals).jaxpr.out_avals)
        self.params = dict(op=op, request=request, route=route, avals=avals)
        super().__init__()

    def expand(self, *args: jax.Array) -> Arrays:
        plain = functools.partial(_reference, self.op)
        kernel = functools.partial(on_replicas, functools.partial(_kernel, self.op, self.request.target))
        if self.route.name == "xla":
            return plain(*args)
        if self.request.setting == "auto":
            # Arrays put on the CPU of a GPU machine look like any others until the program is lowered.
            return lax.platform_dependent(*args, cuda=kernel, default=plain)
        return kernel(*args)

    def _with_kept(self, primals: Arrays, perturbed: Sequence[bool]) -> Arrays:
        """The outputs, and after them whatever else the op's backward pass is to be given."""
        keeping = self.op.keeping(perturbed)
        return apply_for(self.request, keeping, *primals) if keeping else self(*primals)

    def jvp(self, primals: Arrays, tangents: Any) -> tuple[Arrays, Arrays]:
        perturbed = tuple(None if isinstance(tangent, hijax.Zero) else tangent for tangent in tangents)
        outputs = self._with_kept(primals, [tangent is not None for tangent in perturbed])
        args = (primals, outputs, perturbed)
        return outputs[: len(self.out_aval)], Tangent(self, jax.tree.map(jax.typeof, args))(*args)

    lin, linearized = hijax.linearize_from_jvp
    vjp_fwd, vjp_bwd_retval = hijax.vjp_from_lin

    def transpose(self, cotangents: Any, *args: Any) -> None:
        """For an op that is linear in the arguments that come as accumulators, whose values cannot matter."""
        zeros = (hijax.instantiate_zeros(hijax.Zero(aval)) for aval in self.in_avals)
        perturbed = [isinstance(x, hijax.GradAccum) for x in args]
        primals = tuple(zero if m else x for x, zero, m in zip(args, zeros, perturbed, strict=True))
        self.pull_back(cotangents, primals, self._with_kept(primals, perturbed), args)

    def pull_back(self, cotangents: Any, primals: Arrays, outputs: Arrays, accumulators: Any) -> None:
        """Adds the op's backward pass into those of `accumulators` that are any."""
        wanted = [isinstance(accumulator, hijax.GradAccum) for accumulator in accumulators]
        cotangents = tuple(map(hijax.instantiate_zeros, cotangents))
        gradients = self.op.backward(
            functools.partial(apply_for, self.request), primals, outputs, cotangents, wanted
        )
        for accumulator, gradient, is_wanted in zip(accumulators, gradients, wanted, strict=True):
            if is_wanted and gradient is not None:
                accumulator.accum(gradient)

    def batch(self, axis_data: Any, args: Arrays, dims: Sequence[int | None]) -> tuple[Arrays, Any]:
        mapped = [dim is not None for dim in dims]
        if not any(mapped):
            return self(*args), (None,) * len(self.out_aval)
        args = tuple(x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims, strict=True))
        outputs = self.op.batch(functools.partial(apply_for, self.request), args, mapped)
        return outputs or self._loop(args, mapped), (0,) * len(self.out_aval)

    def _loop(self, args: Arrays, mapped: Sequence[bool]) -> Arrays:
        """The op on each slice of the `mapped` arguments in turn."""

        def signature() -> ShardingRule | None:
            names, batch = self.op.sharding_rule(*self.in_avals), object()
            return names and ShardingRule(
                [(batch, *axes) if m else axes for axes, m in zip(names.inputs, mapped, strict=True)],
                [(batch, *axes) for axes in names.outputs],
            )

        def loop(*args: jax.Array) -> Arrays:
            def one(slices: list[jax.Array | None]) -> Arrays:
                inputs = (x if piece is None else piece for x, piece in zip(args, slices, strict=True))
                return apply_for(self.request, self.op, *inputs)

            return lax.map(one, [x if m else None for x, m in zip(args, mapped, strict=True)])

        return on_shards(loop, signature, args)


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

    def expand(self, primals: Arrays, outputs: Arrays, tangents: Sequence[jax.Array | None]) -> Arrays:
        def plain(moved: Sequence[jax.Array | None]) -> Arrays:
            return self.call.op.reference(
                *(x if m is None else m for x, m in zip(primals, moved, strict=True))
            )

        perturbed = tuple(None if t is None else x for x, t in zip(primals, tangents, strict=True))
        return jax.jvp(plain, (perturbed,), (tuple(tangents),))[1]

    def transpose(self, cotangents: Any, primals: Arrays, outputs: Arrays, accumulators: Any) -> None:
        self.call.pull_back(cotangents, primals, outputs, accumulators)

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
