"""Attention as an op: our kernels, on sm_100 cuDNN's forward pass, or plain JAX."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.hijax import ShapedArray

from pallas_kernels import target as targets
from pallas_kernels.attention import backward, block_mask, forward, persistent, tiles
from pallas_kernels.attention import output_low_bits as low_bits
from pallas_kernels.attention.backward_preprocess import preprocess
from pallas_kernels.attention.mods import Mods
from pallas_kernels.attention.operand_gradient import operand_gradient
from pallas_kernels.attention.sm80.backward import Sm80Backward, widest_head
from pallas_kernels.attention.sm80.forward import Sm80Forward
from pallas_kernels.attention.sm90.backward import Sm90Backward
from pallas_kernels.attention.sm90.forward import Sm90Forward
from pallas_kernels.primitives.indexing import padded
from pallas_kernels.primitives.layouts import WGMMA_M
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import too_old
from xtrain_jax.dispatch.op import Args, Arrays, Op, ShardingRule
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.rowwise import WithBackwardKernel, broadcast_unmapped
from xtrain_jax.dispatch.sharding import mesh_of, spec_of
from xtrain_jax.ops.attention import operand_gradients, reference
from xtrain_jax.ops.attention.hoisting import broadcasting_axes

MIN_SCORES = 64 * 64  # With fewer scores a head, `auto` takes XLA.
ALIGNMENT = 8  # TMA needs a head size that is a multiple of this.
SINKS = 5  # its place among the arguments. It and those after it broadcast over the batch and the heads.


class Broadcasting(NamedTuple):
    """The sinks and the operands, whose leading axes are those of `batch` or have size 1."""

    batch: tuple[int, ...]
    arrays: Args

    def merge(self, x: jax.Array) -> jax.Array:
        """With one leading axis, which has size 1 if all had."""
        leading, rest = x.shape[: len(self.batch)], x.shape[len(self.batch) :]
        return (jnp.broadcast_to(x, (*self.batch, *rest)) if {*leading} - {1} else x).reshape(-1, *rest)

    def merged(self) -> Args:
        return jax.tree.map(self.merge, self.arrays)

    def gradient(self, index: int, merged: jax.Array) -> jax.Array:
        x = self.arrays[index]
        return jax.vjp(self.merge, x.astype(merged.dtype))[1](merged)[0].astype(x.dtype)


def batched(op: Op, args: Args, mapped: Sequence[bool], first: int) -> Args:
    """For `Op.batch`: a mapped axis is one more of the batch. The arguments from `first` on broadcast."""
    args = broadcast_unmapped(args, mapped, shared=range(first, len(args)))
    return apply(op, *(x if i < first or mapped[i] or x is None else x[None] for i, x in enumerate(args)))


def unsupported_function(mods: Mods) -> str | None:
    return (
        mods.unsupported
        and f"score_mod or mask_mod needs {mods.unsupported} at each score, which no kernel runs"
    )


def _aligned(x: jax.Array) -> jax.Array:
    return padded(x, ALIGNMENT)


@dataclasses.dataclass(frozen=True)
class Attention(WithBackwardKernel):
    """Takes `q`, `k`, `v`, `segment_ids`, `kv_lengths` and `sinks`, of which the last three may be None.

    The operands of `mods` follow. If those have a mask or a gradient, all other masks must be part of it.
    The residuals are the two terms of each query's log-sum-exp, and the low bits of the output.
    """

    name = "attention"
    row_rank = 3

    scale: float
    is_causal: bool
    window: int | None
    mods: Mods = Mods()
    return_lse: bool = False

    def as_[T](self, kind: type[T]) -> T:
        return kind(**vars(self))

    def _masks(self, q: jax.Array, k: jax.Array) -> reference.FixedMasks:
        return reference.FixedMasks(q.shape[-3], k.shape[-3], self.is_causal, self.window)

    def reference(self, *args: Any) -> Arrays:
        return reference.attention(self._masks(*args[:2]), self.scale, self.mods, *args)[
            : 1 + self.return_lse
        ]

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule | None:
        q, k = avals[:2]
        batch = tuple(range(q.ndim - 3))
        query = (*batch, None, "heads", None)
        key = (*batch, None, "heads" if k.shape[-2] > 1 else None, None)
        masks = [(*batch, None)[: mask.ndim] for mask in avals[3:SINKS] if mask is not None]
        inputs = [query, key, key, *masks, *broadcasting_axes(avals[SINKS:], (*batch, "heads"))]
        return ShardingRule(inputs, [query, query[:-1]][: 1 + self.return_lse])

    def batch(self, args: Args, mapped: Sequence[bool]) -> Args:
        return batched(self, args, mapped, SINKS)

    def variants(self, target: Target) -> Sequence[Op]:
        return (self.as_(CudnnAttention), self) if target.capability == (10, 0) else (self,)

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        q, k, v = avals[:3]
        if reason := too_old(target):
            return reason
        if q.dtype not in (jnp.bfloat16, jnp.float16):
            return "it takes bfloat16 or float16"
        if max(q.shape[-1], v.shape[-1]) > (widest := widest_head(target)):
            return f"it takes heads of up to {widest}"
        if self.mods.mask and max(q.shape[-3], k.shape[-3]) > (longest := persistent.MAX_BLOCKS * WGMMA_M):
            return f"with a mask function it takes up to {longest} queries and keys"
        return unsupported_function(self.mods)

    def slower_reason(self, *avals: ShapedArray) -> str | None:
        is_small = avals[0].shape[-3] * avals[1].shape[-3] < MIN_SCORES
        return "a head's scores do not fill one tile" if is_small else None

    def residual_types(self, *args: Any) -> Sequence[jax.ShapeDtypeStruct]:
        (*batch, queries, heads, _), words = (
            args[0].shape,
            tiles.width_for(args[0], args[2]) // low_bits.DIGITS,
        )
        stats = jax.ShapeDtypeStruct((*batch, heads, 2, queries), jnp.float32)
        return stats, jax.ShapeDtypeStruct((*batch, heads, queries, words), low_bits.DTYPE)

    def operands(self, args: Args) -> Args:
        return *self.merged(args[:SINKS], args[0]), Broadcasting(args[0].shape[:-3], args[SINKS:])

    def _prepare(self, args: Args) -> tuple[Arrays, jax.Array | None, dict[str, Any]]:
        """`q`, `k` and `v` as the kernels need them, each row's and head's sink, and the other options."""
        (q, k, v, segment_ids, kv_lengths), (sinks, *operands) = args[:SINKS], args[SINKS].merged()
        if blocks := block_mask.summarize(self.mods, operands, q.shape[1], k.shape[1]):
            used = (x if isinstance(x, jax.Array) or not x.all() else None for x in blocks[2:])
            arrays = reference.zero_unused((q, k, v), *used)
        else:
            arrays = self._masks(q, k).zero_unused((q, k, v), segment_ids, kv_lengths)
        options = dict(segment_ids=segment_ids, kv_lengths=kv_lengths, operands=operands, blocks=blocks)
        options |= dict(scale=self.scale, is_causal=self.is_causal, window=self.window, mods=self.mods)
        sinks = None if sinks is None else jnp.broadcast_to(sinks, (len(q), q.shape[2]))
        return tuple(map(_aligned, arrays)), sinks, options

    def kernel(self, *args: Any, keep: bool = False) -> Arrays:
        arrays, sinks, options = self._prepare(args)
        kernel = Sm90Forward if targets.current().is_hopper else Sm80Forward
        out, stats, *bits = forward.forward(kernel, *arrays, **options, sinks=sinks, residuals=keep)
        lse = [stats.sum(2).mT] if self.return_lse else []
        return out[..., : args[2].shape[-1]], *lse, *([stats, *bits] if keep else [])

    def backward_kernel(
        self, args: Args, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        (arrays, _, options), (out, *_, stats, bits) = self._prepare(args), saved
        dout, dlse = _aligned(cotangents[0]), cotangents[1].mT if self.return_lse else None
        kernel = Sm90Backward if targets.current().is_hopper else Sm80Backward
        size = kernel.config_for(tiles.width_for(args[0], args[2]), self.mods).queries
        statistics = preprocess(_aligned(out), stats, bits, dout, dlse, self.scale, size)
        gradients: list[Any] = [None] * len(wanted)
        if any(wanted[:3]):
            q, k, v = arrays
            results = backward.backward(kernel, q, k, v, dout, statistics, **options)
            gradients[:3] = (y[..., : x.shape[-1]] for x, y in zip(args, results, strict=False))
        broadcasting, (merged_sinks, *operands) = args[SINKS], args[SINKS].merged()
        if wanted[SINKS]:  # A sink is a key whose value, and so whose dP, is 0.
            row_max, log2_sum, delta = jnp.unstack(statistics.rows[:, :, :3, : out.shape[1]], axis=2)
            terms = -jnp.exp(merged_sinks[..., None] - row_max) * jnp.exp2(-log2_sum) * delta
            total = terms.sum((0, 2) if len(merged_sinks) == 1 else 2)
            gradients[SINKS] = broadcasting.gradient(0, total.reshape(merged_sinks.shape))
        given = (*arrays, dout), statistics.rows, self.mods, operands, options["blocks"], self.scale
        launch = functools.partial(operand_gradient, *given)
        for i in np.flatnonzero(wanted[SINKS + 1 :]).tolist():
            gradient = operand_gradients.of(launch, self.mods, operands, i, out.shape[1], args[1].shape[1])
            gradients[SINKS + 1 + i] = broadcasting.gradient(1 + i, gradient)
        return gradients


class CudnnAttention(Attention):
    """cuDNN in the place of a kernel. On sm_100 it has tensor cores that `mma.sync` does not reach."""

    provider = "cudnn"

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        q, k, v = avals[:3]
        (queries, _, dim), keys = q.shape[-3:], k.shape[-3]
        if any(x is not None for x in avals[3:]) or self.mods != Mods() or self.return_lse:
            needs = "no option but scale, is_causal and window"
        elif q.dtype not in (jnp.bfloat16, jnp.float16):
            needs = "bfloat16 or float16"
        elif dim % 8 or dim > 128 or v.shape[-1] != dim:
            needs = "one head size, a multiple of 8 up to 128"
        elif min(queries, keys) < 64 or queries % 2 or keys % 2 or q.size == 0:
            needs = "even numbers of queries and keys, from 64"
        elif self.is_causal and queries != keys:
            needs = "as many queries as keys to line up a causal mask"
        elif self.window is not None and not self.is_causal:
            needs = "a window to be causal"
        elif jax.default_backend() != "gpu":
            needs = "a GPU to be present"
        else:
            return None
        return f"cuDNN needs {needs}"

    def fwd(self, args: Args, perturbed: Sequence[bool]) -> tuple[Args, Args] | None:
        """The backward pass that JAX asks of cuDNN is not repeatable, and ours needs our forward pass."""
        return self.as_(Attention).fwd(args, perturbed)

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        return self.as_(Attention).bwd(args, residuals, cotangents, wanted)

    def kernel(self, q: jax.Array, k: jax.Array, v: jax.Array, *unused: None) -> Arrays:
        window = (self.window - 1, 0) if self.window and self.window < k.shape[-3] else None
        options: Any = dict(scale=self.scale, is_causal=self.is_causal, local_window_size=window)
        return (jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **options),)


class ShardedAttention(Attention):
    """The XLA route for inputs split along a sequence or within a head, which XLA partitions by itself."""

    def variants(self, target: Target) -> Sequence[Op]:
        return (self,)

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        return "no kernel suits these inputs, which are split along a sequence or within a head"

    def sharding_rule(self, *avals: ShapedArray) -> None:
        return None

    def reference(self, q: jax.Array, k: jax.Array, v: jax.Array, *rest: Any) -> Arrays:
        *rows, dim = spec_of(q)
        specs = jax.P(*rows, dim if q.shape[-1] == v.shape[-1] else None), jax.P(*rows)
        mesh = mesh_of((q, k, v))
        shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs[: 1 + self.return_lse])
        attend: Any = jax.sharding.auto_axes(
            super().reference, axes=mesh.explicit_axes, out_sharding=shardings
        )
        return attend(q, k, v, *rest)
