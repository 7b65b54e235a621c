"""The gated delta rule over a sequence, on Hopper's kernels."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.delta import chunks, rule
from pallas_kernels.delta.chunks import Prepared
from pallas_kernels.primitives.indexing import padded
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import not_hopper
from xtrain_jax.dispatch.op import Args, Arrays, ShardingRule
from xtrain_jax.dispatch.rowwise import WithBackwardKernel
from xtrain_jax.ops.attention.op import ALIGNMENT
from xtrain_jax.ops.delta.reference import NORM_EPS, unit


@dataclasses.dataclass(frozen=True)
class ChunkedDeltaRule(WithBackwardKernel):
    """A variant of `op`, a `GatedDeltaRule`, which treats documents and padding as it does on XLA.

    The residuals are what `Prepared` holds.
    """

    name = "gated_delta_rule"
    row_rank = 3
    op: Any

    def reference(self, *args: Any) -> Arrays:
        return self.op.reference(*args)

    def sharding_rule(self, *avals: Any) -> ShardingRule:
        return self.op.sharding_rule(*avals)

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        q, _, v, g = avals[:4]
        if reason := not_hopper(target):
            return reason
        if q.dtype not in (jnp.bfloat16, jnp.float16) or g.dtype != jnp.float32:
            return "it takes bfloat16 or float16, with a state in float32"
        if max(q.shape[-1], v.shape[-1]) > chunks.MAX_HEAD_SIZE:
            return f"it takes heads of up to {chunks.MAX_HEAD_SIZE}"
        return "one token is a decoding step" if q.shape[-3] == 1 else None

    def residual_types(self, *args: Any) -> Sequence[jax.ShapeDtypeStruct]:
        return Prepared.types(args[3].shape, args[0].dtype)

    def _around(self, run: Callable[[Arrays, dict[str, Any]], Arrays]) -> Any:
        """`op`, with `run(arrays, options)` in the place of its plain chunked form."""

        def in_chunks(tokens: Arrays, state: jax.Array, scale: float, normalize_qk: bool) -> Arrays:
            (q, k, v, g, beta), (dk, dv) = tokens, state.shape[-2:]
            # The kernels put the norms' factors on other operands, for which float16 lacks the range.
            if normalize_qk and q.dtype == jnp.float16:
                q, k, normalize_qk = *(unit(x, state.dtype).astype(x.dtype) for x in (q, k)), False
            arrays = *(padded(x, ALIGNMENT) for x in (q, k, v)), g, beta, padded(state, ALIGNMENT, ALIGNMENT)
            out, state = run(arrays, dict(scale=scale, norm_eps=NORM_EPS if normalize_qk else None))
            return out[..., :dv], state[..., :dk, :dv]

        return dataclasses.replace(self.op, in_chunks=in_chunks)

    def kernel(self, *args: Any, keep: bool = False) -> Arrays:
        residuals = []

        def run(arrays: Arrays, options: dict[str, Any]) -> Arrays:
            out, state, prepared = rule.forward(*arrays, **options)
            residuals.extend(prepared if keep else ())
            return out, state

        return *self._around(run).reference(*args), *residuals

    def backward_kernel(
        self, args: Args, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        def run(arrays: Arrays, options: dict[str, Any]) -> Arrays:
            """Only its gradient is used, so it gives any arrays of the outputs' types."""

            def pull_back(arrays: Arrays, cotangents: Arrays) -> Arrays:
                q, k, v, _, _, state = arrays
                given = q, k, v, state, Prepared(*saved[2:]), *cotangents
                return rule.backward(*given, starts_at_zero=args[5] is None, **options)

            outputs = jax.custom_vjp(lambda *arrays: (arrays[2], arrays[5]))
            outputs.defvjp(lambda *arrays: (outputs(*arrays), arrays), pull_back)
            return outputs(*arrays)

        op = self._around(run)
        _, residuals = op.fwd(args, wanted) or ((), ())
        return op.bwd(args, residuals, cotangents, wanted)
