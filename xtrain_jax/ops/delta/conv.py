"""The short causal convolution that comes before a linear attention."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Integer, PyTree

from pallas_kernels.delta import conv as kernels
from pallas_kernels.formulas.activations import Activation
from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.formulas.varying import varying
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import FLOATS, check_shapes, float_dtype, too_old, wide_dtype
from xtrain_jax.dispatch.op import Args, Arrays, Axes, ShardingRule, unsplit
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.routing import on_cpu
from xtrain_jax.dispatch.rowwise import WithBackwardKernel
from xtrain_jax.dispatch.sharding import is_whole, on_shards
from xtrain_jax.ops.activation import Activate, ActivationFunction, trace_activation
from xtrain_jax.ops.activation import unsupported_reason as activation_unsupported_reason
from xtrain_jax.ops.delta.segments import Segments, select


def _taps(segments: Segments, seq: int, width: int) -> jax.Array | None:
    """How many tokens each reads, itself included, or None if all read `width`. Padding reads none."""
    is_token = segments.is_token(seq)
    if segments.segment_ids is None:
        return None if is_token is None else is_token * jnp.int32(width)
    starts, taps = segments.starts(), jnp.full_like(segments.segment_ids, width, jnp.int32)
    starts = jnp.pad(starts, [(0, 0)] * (starts.ndim - 1) + [(width, 0)])
    for distance in reversed(range(width - 1)):  # The nearest start wins.
        taps = jnp.where(starts[..., width - distance :][..., :seq], distance + 1, taps)
    return select(is_token, taps, 0)


def _after(state: jax.Array | None, x: jax.Array, past: int) -> jax.Array:
    """`x` after the `past` tokens of `state`, which by default are 0."""
    if state is None:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(past, 0), (0, 0)])
    return jnp.concatenate([state, x], -2)


def _token_axes(args: Args, channels: str | None) -> tuple[list[Axes], Axes]:
    """For a `ShardingRule`: the axes of those given among `x`, the state and the segments; and of `x`."""
    batch = tuple(range(args[0].ndim - 2))
    axes = (*batch, None, channels), (*batch, None, channels), (*batch, None), batch
    return [a for a, x in zip(axes, args, strict=True) if x is not None], axes[0]


@dataclasses.dataclass(frozen=True)
class CausalConv(WithBackwardKernel):
    """Takes `x`, the state, the segment ids, the lengths, the weight, the bias and captured arrays."""

    name = "causal_conv"
    row_rank = 2
    first_weight = 4
    activation: Activation
    splits: tuple[int, ...]
    dtype: jnp.dtype

    def reference(self, *args: Any) -> Arrays:
        # Otherwise the residuals would be in float32.
        return jax.checkpoint(self._convolve, prevent_cse=not on_cpu())(*args)

    def _convolve(self, *args: Any) -> Arrays:
        (x, state, taps, weight, bias), wide = self._inputs(args), self.activation.output.dtype
        seq, past = x.shape[-2], len(weight) - 1

        def if_read(distance: int, y: jax.Array) -> jax.Array:
            return select(None if taps is None else taps > distance, y, 0)

        inputs = _after(state, x, past).astype(wide)  # once, so that the taps' gradients are summed unrounded
        total = 0 if bias is None else lax.broadcast_to_rank(bias.astype(wide), x.ndim)
        for tap, row in enumerate(weight.astype(wide)):
            total += if_read(past - tap, inputs[..., tap : tap + seq, :]) * lax.broadcast_to_rank(row, x.ndim)
        (out,) = Activate(self.activation).reference([jnp.asarray(total)], args[-1])
        out = if_read(0, out).astype(self.dtype)
        return tuple(jnp.split(out, self.splits, -1)) if self.splits else (out,)

    def _inputs(self, args: Args) -> kernels.ConvInputs:
        x, state, segment_ids, lengths, weight, bias, _ = args
        taps = _taps(Segments(segment_ids, lengths), x.shape[-2], len(weight))
        return kernels.ConvInputs(x, state, taps, weight, bias)

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        if avals[4].shape[0] > kernels.MAX_WIDTH:
            return f"the kernel takes a width of at most {kernels.MAX_WIDTH}"
        return activation_unsupported_reason(self.activation) or too_old(target)

    def slower_reason(self, *avals: Any) -> str | None:
        return "most threads would have no channel" if 2 * avals[0].shape[-1] < WARPGROUP_SIZE else None

    def kernel(self, *args: Any) -> Sequence[jax.Array]:
        return kernels.forward(self._inputs(args), self.activation, self.splits, self.dtype)

    def backward_kernel(self, args: Args, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]) -> Args:
        dx, dstate, _, dweight, dbias = kernels.backward(self._inputs(args), self.activation, cotangents)
        return dx, dstate, None, None, dweight, dbias

    def sharding_rule(self, *avals: Any) -> ShardingRule:
        channels = None if self.splits else "channels"
        tokens, rows = _token_axes(avals[:4], channels)
        weights = [(None, channels)] + [(channels,)] * (avals[5] is not None)
        return ShardingRule([*tokens, *weights, *unsplit(avals[6])], [rows] * (len(self.splits) + 1))


def _last_inputs(past: int, x: jax.Array, state: jax.Array | None, *rest: Any) -> Arrays:
    """The next state. It is a few rows, and so left to XLA, which drops it if nothing reads it."""
    segments, axis = Segments(*rest), x.ndim - 2

    def last(y: jax.Array) -> jax.Array:
        if segments.lengths is None:
            return lax.slice_in_dim(y, x.shape[axis], None, axis=axis)
        one_row = lambda y, length: lax.dynamic_slice_in_dim(y, length, past)  # noqa: E731
        for _ in range(axis):
            one_row = jax.vmap(one_row)
        return one_row(y, jnp.maximum(segments.lengths, 0))

    is_own = None
    if segments.segment_ids is not None:
        numbers = jnp.pad(segments.numbers(), [(0, 0)] * axis + [(past, 0)])
        is_own = last(numbers) == numbers[..., -1:]
    return (select(is_own, last(_after(state, x, past)), 0),)


@functools.partial(jax.jit, static_argnums=0)
def _causal_conv(
    op: CausalConv, tokens: Args, weights: Sequence[Any], captured: Sequence[Any]
) -> tuple[Arrays, jax.Array]:
    (x, state, *segments), wide, past = tokens, op.activation.output.dtype, len(weights[0]) - 1
    x, state, *weights = (
        y if y is None or y.dtype in FLOATS else y.astype(wide) for y in (x, state, *weights)
    )
    if not is_whole(tokens) or varying(x):  # A weight's gradient is all-reduced in the weight's dtype.
        weights = jax.tree.map(lambda w: w.astype(wide), weights)
    inputs, rows = _token_axes(tokens, "channels")
    last_inputs = functools.partial(_last_inputs, past)
    (last,) = on_shards(last_inputs, lambda: ShardingRule(inputs, [rows]), tokens)
    return apply(op, x, state, *segments, *weights, captured), last


def causal_conv(
    x: Float[Array, "*batch seq channels"],
    weight: Float[Array, "width channels"],
    bias: Float[Array, " channels"] | None = None,
    *,
    activation: ActivationFunction | None = jax.nn.silu,
    initial_state: Float[Array, "*batch width-1 channels"] | None = None,
    segment_ids: Integer[Array, "*batch seq"] | None = None,
    lengths: Integer[Array, "*batch"] | None = None,
    split: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
) -> tuple[PyTree[Float[Array, "*batch seq _"]], Float[Array, "*batch width-1 channels"]]:
    """`activation(bias + Σⱼ weight[j] · x[t − (width − 1) + j])` for each channel, and the last inputs.

    The weight's last row is the current token's: it is `w[:, 0].T` of PyTorch's depthwise `Conv1d`. The sum
    and the activation run in at least float32, and `dtype` is as in `rms_norm`. The state is the last
    `width − 1` inputs, oldest first. It, `segment_ids` and `lengths` act as in `gated_delta_rule`.

    With `split`, the output is a tuple of arrays, cut at those channels as by `jnp.split`. The kernel writes
    each directly, where slicing its output would be another pass.

    >>> out, state = causal_conv(jnp.array([[1.0], [2.0]]), jnp.array([[10.0], [1.0]]), activation=None)
    >>> out.tolist(), state.tolist()
    ([[1.0], [12.0]], [[2.0]])
    """
    name = CausalConv.name
    if x.ndim < 2 or weight.shape[1:] != x.shape[-1:] or not len(weight):
        raise ValueError(
            f"{name}: x must be [batch, seq, channels] and weight [width, channels], with a width of 1 or "
            f"more; got x {x.shape} and weight {weight.shape}."
        )
    reason, shape = f"x is {x.shape} and weight {weight.shape}", (*x.shape[:-2], len(weight) - 1, x.shape[-1])
    check_shapes(name, reason, bias=(bias, x.shape[-1:]), initial_state=(initial_state, shape))
    splits = () if split is None else tuple(map(operator.index, split))
    if splits and any(a >= b for a, b in itertools.pairwise((0, *splits, x.shape[-1]))):
        raise ValueError(
            f"{name}: split must rise strictly between 0 and the {x.shape[-1]} channels; got {split}."
        )
    segments = Segments(*(None if y is None else jnp.asarray(y) for y in (segment_ids, lengths)))
    segments.check(name, reason, x.shape[:-1])
    dtype = float_dtype(name, dtype, x=x, weight=weight, bias=bias)
    wide = accumulation_dtype(dtype, wide_dtype(name, x=x, weight=weight, bias=bias, state=initial_state))
    function = (lambda y: y) if activation is None else activation
    traced, captured = trace_activation(name, function, gated=False, dtype=wide)
    op = CausalConv(traced, splits, dtype)
    parts, state = _causal_conv(op, (x, initial_state, *segments), (weight, bias), captured)
    return parts[0] if split is None else parts, state
