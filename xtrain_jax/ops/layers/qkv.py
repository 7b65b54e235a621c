"""All of a transformer layer that comes before attention: a norm, the QKV GEMM, q/k norm and RoPE."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from pallas_kernels.formulas import angles
from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.layers.decode import RunLink
from pallas_kernels.layers.qkv import decode, gemms
from pallas_kernels.layers.qkv.heads import DIM_MULTIPLE, MAX_DIM, Heads
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import broadcasts_to, check_shapes, constant
from xtrain_jax.dispatch.op import Args, Arrays
from xtrain_jax.dispatch.sharding import pieces, spec_of
from xtrain_jax.ops import rope as ropes
from xtrain_jax.ops.layers.layer import FusedLayer, check_matrix, skinny_linear
from xtrain_jax.ops.layers.linear import norm_and_project
from xtrain_jax.ops.layers.low_rank import apply_layer
from xtrain_jax.ops.layers.norm_options import Norm, layer_input
from xtrain_jax.ops.layers.stream import Parts, Stream, like, parts_of
from xtrain_jax.ops.norm import rms_norm
from xtrain_jax.weights.fp8 import for_gemm
from xtrain_jax.weights.protocol import Weight, operand


class QkvArgs(NamedTuple):
    """The arguments of `NormQkv`. All but `x` and `w` may be None.

    `rotations` stands in place of `positions`: `[*tokens, 2 · pairs]`, the cosines and then the sines.
    """

    x: Any
    mean_square: Any
    positions: Any
    rotations: Any
    gain: Any
    w: Any
    bias: Any
    q_norm: Any
    k_norm: Any


def _rotated_by(rotations: jax.Array, y: jax.Array) -> jax.Array:
    cos, sin = jnp.split(rotations[..., None, :], 2, -1)
    a, b, rest = jnp.split(y, [cos.shape[-1], rotations.shape[-1]], -1)
    return jnp.concatenate([*angles.rotate(a, b, cos, sin), rest], -1)


@dataclasses.dataclass(frozen=True)
class NormQkv(FusedLayer):
    """From `QkvArgs` to `q`, `k` and `v`. With q/k norm, the one residual is `q` and `k` from before it.

    Attributes:
      counts: the heads of `q`, `k` and `v`.
      frequencies: one for each pair that `positions` rotate.
      passes_x: whether `x` itself is a fourth output, whose gradient is then added in an epilogue.
    """

    name = "norm_qkv"
    first_weight = QkvArgs._fields.index("gain")
    matrices = (0, QkvArgs._fields.index("w"))

    counts: tuple[int, int, int]
    dim: int
    eps: float
    frequencies: tuple[float, ...]
    passes_x: bool

    def composed(self, *args: Any) -> Args:
        a, (heads, kv_heads, _) = QkvArgs(*args), self.counts
        qkv = norm_and_project(a.x, a.gain, a.w, a.bias, eps=self.eps, fp8=self.fp8)
        count, aval, passed = sum(self.counts), jax.typeof(qkv), [a.x] * self.passes_x
        if count % pieces(aval, -1):  # A head would lie on two devices.
            qkv = jax.reshard(qkv, aval.sharding.update(spec=jax.P(*spec_of(qkv)[:-1], None)))
        qkv = qkv.reshape(*a.x.shape[:-1], count, self.dim)
        if a.positions is not None and a.q_norm is None:
            return *ropes.rope_qkv(qkv, a.positions, kv_heads=kv_heads, frequencies=self.frequencies), *passed

        def finished(y: jax.Array, gain: jax.Array | None) -> jax.Array:
            y = y if gain is None else rms_norm(y, gain, eps=self.eps, dtype=y.dtype)
            if a.positions is not None:
                return ropes.rope(y, a.positions, frequencies=self.frequencies)
            return y if a.rotations is None else _rotated_by(a.rotations, y)

        q, k, v = jnp.split(qkv, [heads, heads + kv_heads], axis=-2)
        return finished(q, a.q_norm), finished(k, a.k_norm), v, *passed

    def _pairs(self, a: QkvArgs) -> int:
        return len(self.frequencies) if a.rotations is None else a.rotations.shape[-1] // 2

    def _heads_reason(self, a: QkvArgs) -> str | None:
        if self.dim % DIM_MULTIPLE or 2 * self._pairs(a) % DIM_MULTIPLE:
            return f"it takes heads, and a rotary_dim, that are multiples of {DIM_MULTIPLE}"
        if self.dim > MAX_DIM and (self._pairs(a) or a.q_norm is not None):
            return f"it norms and rotates heads of up to {MAX_DIM}"
        return None

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        return self._heads_reason(QkvArgs(*avals)) or super().unsupported_reason(target, *avals)

    def residual_types(self, *args: Any) -> Sequence[jax.ShapeDtypeStruct]:
        a, columns = QkvArgs(*args), sum(self.counts[:2]) * self.dim
        return [] if a.q_norm is None else [jax.ShapeDtypeStruct((*a.x.shape[:-1], columns), a.x.dtype)]

    def _angles(self, positions: jax.Array) -> decode.Angles:
        table = jnp.asarray(angles.split_constant(np.array(self.frequencies)), jnp.float32)
        dtype = jnp.int32 if jnp.issubdtype(positions.dtype, jnp.integer) else jnp.float32
        return decode.Angles(positions.astype(dtype), table)

    def _heads(self, a: QkvArgs, rotations: jax.Array | None) -> Heads:
        return Heads(
            self.counts, self.dim, rotations, None if a.q_norm is None else (a.q_norm, a.k_norm), self.eps
        )

    def _kernel_args(self, a: QkvArgs) -> tuple[Any, Any, Heads]:
        rotations = a.rotations if a.positions is None else self._angles(a.positions).rotations()
        heads = self._heads(a, rotations).regrouped()
        return self.kernels.norm(a.x, a.mean_square, a.gain, operand(a.w), self.eps), a.bias, heads

    def kernel(self, *args: Any, keep: bool = False) -> Sequence[jax.Array]:
        q, k, v, *residuals = gemms.qkv(*self._kernel_args(QkvArgs(*args)), keep=keep)
        return q, k, v, *args[: self.passes_x], *residuals

    def has_gradients(self, wanted: Sequence[bool]) -> bool:
        return not (QkvArgs(*wanted).positions or QkvArgs(*wanted).rotations)

    def gradients(self, args: Args, saved: Arrays, cotangents: Arrays) -> Sequence[Any]:
        qkv, dqkv = ([y.reshape(len(y), -1) for y in arrays[:3]] for arrays in (saved, cotangents))
        saved, dx = (*qkv, *saved[len(cotangents) :]), cotangents[3] if self.passes_x else None
        dx, *dweights = gemms.qkv_backward(*self._kernel_args(QkvArgs(*args)), saved, dqkv, dx)
        return dx, None, None, None, *dweights, *[None] * (5 - len(dweights))

    def fits_decode_tiles(self, *avals: Any) -> bool:
        return bool(decode.split_widths(self.counts, self.dim)) and not self._heads_reason(QkvArgs(*avals))

    def decode_kernel(self, *args: Any, run_link: RunLink = None) -> Sequence[jax.Array]:
        a = QkvArgs(*args)
        normed = skinny_linear(a.x, a.w, bias=a.bias, norm=a.gain, eps=self.eps, run_link=run_link)
        by_position = None if a.positions is None else self._angles(a.positions)
        return *decode.qkv(normed, self._heads(a, a.rotations), by_position), *args[: self.passes_x]


class _QkvOptions(NamedTuple):
    """The arguments of `norm_qkv` that are not arrays."""

    heads: int
    kv_heads: int
    norm: Norm
    norm_offset: float
    eps: float
    theta: float
    frequencies: tuple[float, ...] | None
    rotary_dim: int | None
    fp8: bool


def _check_pairs(source: str, pairs: int, rotary_dim: int | None, dim: int) -> None:
    if not 0 <= 2 * pairs <= dim or rotary_dim not in (None, 2 * pairs):
        raise ValueError(
            f"norm_qkv: rotary_dim must be twice the number of pairs, and at most the head's {dim}; "
            f"got {pairs} pairs from {source}, and rotary_dim={rotary_dim}."
        )


def _frequencies(options: _QkvOptions, dim: int) -> tuple[float, ...]:
    """Of the pairs that positions rotate."""
    if options.frequencies is not None:
        _check_pairs("frequencies", len(options.frequencies), options.rotary_dim, dim)
        return options.frequencies
    rotary_dim = dim if options.rotary_dim is None else options.rotary_dim
    _check_pairs("theta", rotary_dim // 2, rotary_dim, dim)
    return tuple(ropes.default_frequencies(options.theta, rotary_dim).tolist())


def _rotation_table(rotations: Any, x: jax.Array, rotary_dim: int | None, dim: int) -> jax.Array | None:
    """`QkvArgs.rotations`, from the caller's."""
    tokens, shapes = x.shape[:-1], jax.tree.map(jnp.shape, rotations)
    if (
        not isinstance(rotations, tuple | list)
        or len(rotations) != 2
        or not all(
            shape and broadcasts_to(shape[:-1], tokens) and shape[-1] == shapes[0][-1] for shape in shapes
        )
    ):
        raise ValueError(
            f"norm_qkv: rotations must be (cos, sin), each [..., pairs] with leading axes that broadcast "
            f"to {tokens}; got {shapes}."
        )
    _check_pairs("rotations", pairs := shapes[0][-1], rotary_dim, dim)
    dtype = accumulation_dtype(x.dtype)
    tables = [jnp.broadcast_to(y.astype(dtype), (*tokens, pairs)) for y in rotations]
    return jnp.concatenate(tables, -1) if pairs else None


@functools.partial(jax.jit, static_argnums=0)
def _norm_qkv(
    options: _QkvOptions, stream: Parts, positions: Any, rotations: Any, *weights: Any
) -> tuple[Any, Parts]:
    x, (norm_weight, norm_bias, w, bias, *gains) = stream[0], weights
    counts = options.heads, options.kv_heads, options.kv_heads
    check_matrix("norm_qkv", "w", w, x)
    if x.ndim < 2:
        raise ValueError(f"norm_qkv: x must be [..., seq, d]; got {x.shape}. For one token, pass x[None].")
    if min(counts) < 1 or w.shape[1] % sum(counts):
        raise ValueError(
            f"norm_qkv: w's columns must be {options.heads} + 2 * {options.kv_heads} heads of one size, at "
            f"least one each for q, k and v; got {w.shape}."
        )
    if (gains[0] is None) != (gains[1] is None):
        raise ValueError("norm_qkv: q_norm and k_norm go together; got only one. Pass both or neither.")
    dim, frequencies = w.shape[1] // sum(counts), ()
    shapes = dict(bias=(bias, w.shape[1:]), q_norm=(gains[0], (dim,)), k_norm=(gains[1], (dim,)))
    check_shapes("norm_qkv", f"x is {x.shape} and a head {dim}", **shapes)

    if positions is not None and rotations is not None:
        raise ValueError("norm_qkv: positions and rotations each give the angles; got both. Pass one.")
    if positions is not None:
        positions = jnp.asarray(positions)
        ropes.check_heads("norm_qkv", x[..., None, :], positions, None)
        frequencies = _frequencies(options, dim)
        positions = jnp.broadcast_to(positions, x.shape[:-1]) if frequencies else None
    elif options.frequencies is not None or (options.rotary_dim is not None and rotations is None):
        raise ValueError("norm_qkv: frequencies and rotary_dim need positions; got None. Pass positions.")
    elif rotations is not None:
        rotations = _rotation_table(rotations, x, options.rotary_dim, dim)

    offset = options.norm_offset
    if offset and gains[0] is not None:
        gains = [gain.astype(accumulation_dtype(gain.dtype)) + offset for gain in gains]
        offset *= norm_weight is not None  # It may be for the heads alone.
    norm = norm_weight, options.norm, norm_bias, offset, options.eps
    given = layer_input("norm_qkv", stream, w, *norm, fp8=options.fp8)
    op = NormQkv(counts, dim, options.eps, frequencies, given.passed_on is None, fp8=options.fp8)
    q, k, v, *passed = apply_layer(
        op, given.x, given.mean_square, positions, rotations, given.gain, w, bias, *gains
    )
    return (q, k, v), (passed[0] if given.passed_on is None else given.passed_on, stream[1])


def norm_qkv[S: (Array, Stream)](
    x: S,
    norm_weight: Float[Array, " d"] | None,
    w: Weight,
    positions: Real[Array, "*#batch seq"] | None = None,
    *,
    heads: int,
    kv_heads: int,
    bias: Float[Array, " outputs"] | None = None,
    norm: Norm = "rms",
    norm_bias: Float[Array, " d"] | None = None,
    norm_offset: float = 0.0,
    q_norm: Float[Array, " dim"] | None = None,
    k_norm: Float[Array, " dim"] | None = None,
    eps: float = 1e-5,
    theta: float = 10000.0,
    frequencies: Sequence[float] | np.ndarray | None = None,
    rotary_dim: int | None = None,
    rotations: tuple[Float[Array, "*#batch #seq pairs"], Float[Array, "*#batch #seq pairs"]] | None = None,
    fp8: bool = False,
) -> tuple[tuple[Array, Array, Array], S]:
    """`(q, k, v)` for `attention`, from `norm(x) @ w + bias`; and `x` again.

    The columns of `w` are the heads of `q`, then of `k`, then of `v`. Each head of `q` and `k` gets an
    RMSNorm under `q_norm` and `k_norm`, if given. Given `positions` or `rotations`, it is then rotated as by
    `rope` with the pairing `"half"`.

    Use the returned `x` from here on. It is the same array, but its gradient then joins this layer's inside
    a kernel, where otherwise it takes a pass of its own.

    The GEMM's epilogue norms and rotates heads of 64 and 128. Heads of other sizes take one more pass, over
    `q` and `k`. LayerNorm, or a `norm_bias`, takes a pass over `x`.

    Args:
      x: `[..., seq, d]`, or a `Stream` of that shape.
      norm_weight: the norm's gain, or None for none.
      norm: `"rms"`, `"layer"`, or None for no norm.
      norm_bias: added after the norm.
      norm_offset: added in float32 to `norm_weight`, `q_norm` and `k_norm`. Gemma's is 1.
      frequencies: constants in radians per position, one for each pair, in place of `theta`.
      rotary_dim: how much of the start of each head is rotated. By default, twice the number of
        `frequencies` or of the pairs of `rotations`, or else all of it.
      rotations: your own `(cos, sin)`, in place of `positions`. The kernels round them to float16, so they
        should be about 1 or less. Differentiating them moves the backward pass to the single ops.
      fp8: as for `linear`.

    >>> x, w = jnp.ones((5, 8)), jnp.ones((8, 24))
    >>> (q, k, v), x = norm_qkv(x, jnp.ones(8), w, jnp.arange(5), heads=4, kv_heads=1)
    >>> q.shape, k.shape
    ((5, 4, 4), (5, 1, 4))
    >>> (q, k, v), x = norm_qkv(x, None, w, heads=2, kv_heads=2, norm=None)
    >>> q[0, 0].tolist()
    [8.0, 8.0, 8.0, 8.0]
    """
    way_out = "To vary it, use rms_norm, matmul and rope."
    fixed = None if frequencies is None else tuple(constant("frequencies", f, way_out) for f in frequencies)
    named = dict(norm_offset=norm_offset, eps=eps, theta=theta)
    constants = {name: constant(name, value, way_out) for name, value in named.items()}
    options = _QkvOptions(
        heads, kv_heads, norm, **constants, frequencies=fixed, rotary_dim=rotary_dim, fp8=fp8
    )
    weights = norm_weight, norm_bias, for_gemm(w, fp8), bias, q_norm, k_norm
    qkv, parts = _norm_qkv(options, parts_of(x), positions, rotations, *weights)
    return qkv, like(x, parts)
