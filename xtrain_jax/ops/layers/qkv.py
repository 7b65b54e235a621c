"""All of a transformer layer that comes before attention: RMSNorm, the QKV product, q/k norm and RoPE."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.hijax import ShapedArray
from jaxtyping import Array, Float, Real

from pallas_kernels.formulas import angles
from pallas_kernels.gemm.epilogues.elementwise import whole_panels
from pallas_kernels.layers import qkv as kernels
from pallas_kernels.layers import qkv_backward
from pallas_kernels.layers import qkv_backward_fp8 as fp8_qkv_gradient
from pallas_kernels.rowwise.rope import Rotation
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import constant
from xtrain_jax.dispatch.op import Arrays
from xtrain_jax.dispatch.sharding import pieces
from xtrain_jax.ops import rope as ropes
from xtrain_jax.ops.layers.decode import ThinQkv
from xtrain_jax.ops.layers.layer import (
    Layer,
    Named,
    Stream,
    check_matrix,
    check_shapes,
    in_form_of,
    values_of,
)
from xtrain_jax.ops.norm import rms_norm
from xtrain_jax.weights.protocol import Weight


@dataclasses.dataclass(frozen=True)
class NormQkv(Layer):
    """Gives `q`, `k`, `v` and `x` itself, whose gradient is then added in an epilogue."""

    name = "norm_qkv"
    by_token = frozenset({"x", "mean_square", "positions"})
    sixteen_bit = frozenset({"x", "w"})

    heads: int
    kv_heads: int
    eps: float
    frequencies: tuple[float, ...]

    @property
    def dim(self) -> int:
        return 2 * len(self.frequencies)

    def composed(self, x: jax.Array, **args: Any) -> Arrays:  # pyright: ignore[reportIncompatibleMethodOverride]
        qkv = self.normed_projection(x, args["norm_weight"], args["w"], args.get("bias"), self.eps)
        count, aval = self.heads + 2 * self.kv_heads, jax.typeof(qkv)
        if count % pieces(aval, -1):  # A head would lie on two devices.
            qkv = jax.reshard(
                qkv, aval.sharding.update(spec=jax.P(*aval.sharding.spec.partitions[:-1], None))
            )
        qkv = qkv.reshape(*x.shape[:-1], count, self.dim)
        turning = dict(positions=args["positions"], frequencies=self.frequencies)
        if "q_norm" not in args:
            return *ropes.rope_qkv(qkv, kv_heads=self.kv_heads, **turning), x
        q, k, v = jnp.split(qkv, [self.heads, self.heads + self.kv_heads], axis=-2)
        q, k = (rms_norm(y, args[n], eps=self.eps, dtype=y.dtype) for y, n in ((q, "q_norm"), (k, "k_norm")))
        return ropes.rope(q, **turning), ropes.rope(k, **turning), v, x

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        whole = jnp.issubdtype(self.named(avals)["positions"].dtype, jnp.integer)
        if self.dim not in kernels.HEAD_SIZES or not whole:
            return "it takes heads of 64 or 128 at whole positions"
        return super().unsupported_reason(target, *avals)

    def _heads(self, args: Named) -> kernels.Heads:
        table = jnp.asarray(angles.split_constant(np.array(self.frequencies)), jnp.float32)[:, None]
        cos_sin = Rotation(0, False, False).cos_sin(args["positions"].astype(jnp.int32)[:, None], [*table])
        norms = [args["q_norm"], args["k_norm"]] if "q_norm" in args else None
        counts = self.heads, self.kv_heads, self.kv_heads
        return kernels.Heads(counts, jnp.concatenate(cos_sin, 1), norms, self.eps)

    def kept_widths(self, args: Named) -> Sequence[int]:
        return [(self.heads + self.kv_heads) * self.dim] * ("q_norm" in args)

    def forward(self, args: Named, keep: bool) -> tuple[Arrays, Arrays]:
        if self.fp8:
            product, scale = self.fp8_norm(args, "w", self.eps).product, None
        else:
            norm = self.norm(args, "w", self.eps)
            product, scale = norm.product, norm.scale
        q, k, v, *kept = kernels.forward(product, scale, args.get("bias"), self._heads(args), keep=keep)
        return (*(y.reshape(len(y), -1, self.dim) for y in (q, k, v)), args["x"]), tuple(kept)

    def gradients(self, args: Named, outputs: Arrays, kept: Arrays, cotangents: Arrays) -> Named:
        heads, passed = self._heads(args), cotangents[3]
        qkv, dqkv = ([lax.collapse(y, 1) for y in arrays[:3]] for arrays in (outputs, cotangents))
        if not self.fp8:
            norm = self.norm(args, "w", self.eps, backwards=True)
            *upstream, dnorms = qkv_backward.backward(dqkv, [*qkv, *kept], norm.scale, heads)
            found = norm.gradients(*upstream, passed=passed, bias=args.get("bias"))
        elif "bias" not in args and fp8_qkv_gradient.suits(heads):
            dz, dnorms = fp8_qkv_gradient.backward(dqkv, kept, heads)
            found = *self.fp8_norm(args, "w", self.eps).gradients(dz, passed), None
        else:
            ones = whole_panels(jnp.ones(len(passed), jnp.float32))
            dz, _, dnorms = qkv_backward.backward(dqkv, [*qkv, *kept], ones, heads)
            found = *self.fp8_norm(args, "w", self.eps).gradients(dz, passed), dz.sum(0, dtype=jnp.float32)
        names = "x", "norm_weight", "w", "bias", "q_norm", "k_norm"
        return dict(zip(names, (*found, *dnorms), strict=False))


@functools.partial(jax.jit, static_argnums=range(6))
def _norm_qkv(
    heads: int,
    kv_heads: int,
    eps: float,
    theta: float,
    frequencies: tuple[float, ...] | None,
    fp8: bool,
    stream: Any,
    positions: jax.Array,
    weights: Named,
) -> Any:
    x, w, count = values_of(stream), weights["w"], heads + 2 * kv_heads
    check_matrix("norm_qkv", "w", w, x)
    if x.ndim < 2:
        raise ValueError(f"norm_qkv: x must be [..., seq, d]; got {x.shape}. For one token, pass x[None].")
    if min(heads, kv_heads) < 1 or w.shape[1] % (2 * count):
        raise ValueError(
            f"norm_qkv: w's columns must be {heads} + 2 * {kv_heads} heads of an even size, at least one "
            f"each for q, k and v; got {w.shape}."
        )
    if (weights["q_norm"] is None) != (weights["k_norm"] is None):
        raise ValueError("norm_qkv: q_norm and k_norm go together; got only one. Pass both or neither.")
    dim = w.shape[1] // count
    shapes = dict(norm_weight=x.shape[-1:], bias=w.shape[1:], q_norm=(dim,), k_norm=(dim,))
    given = {name: (weights[name], shape) for name, shape in shapes.items()}
    spectrum = ropes.default_frequencies(theta, dim) if frequencies is None else np.array(frequencies)
    check_shapes("norm_qkv", f"x is {x.shape} and a head {dim}", frequencies=(spectrum, (dim // 2,)), **given)
    positions = jnp.asarray(positions)
    ropes.check_shapes("norm_qkv", x[..., None, :], positions, None)

    mean_square = Stream.of(stream).mean_square
    q, k, v, x = ThinQkv.or_else(
        NormQkv(heads, kv_heads, eps, tuple(spectrum.tolist()), fp8=fp8),
        x=x,
        mean_square=mean_square,
        positions=jnp.broadcast_to(positions, x.shape[:-1]),
        **weights,
    )
    return (q, k, v), in_form_of(stream, x, mean_square)


def norm_qkv[S: (Array, Stream)](
    x: S,
    norm_weight: Float[Array, " d"],
    w: Weight,
    positions: Real[Array, "*#batch seq"],
    *,
    heads: int,
    kv_heads: int,
    bias: Float[Array, " outputs"] | None = None,
    q_norm: Float[Array, " dim"] | None = None,
    k_norm: Float[Array, " dim"] | None = None,
    eps: float = 1e-5,
    theta: float = 10000.0,
    frequencies: Sequence[float] | np.ndarray | None = None,
    fp8: bool = False,
) -> tuple[tuple[Array, Array, Array], S]:
    """`(q, k, v)` for `attention`, from `rms_norm(x, norm_weight) @ w + bias`; and `x` again.

    The columns of `w` are the heads of `q`, then of `k`, then of `v`. Each head of `q` and `k` is normed
    by `q_norm` and `k_norm`, if given, and turned as by `rope` with the pairing `"half"`.

    Use the returned `x` from here on. It is the same array, but its gradient then joins this layer's inside
    a product, where otherwise it takes a pass of its own.

    Args:
      x: `[..., seq, d]`, or a `Stream` of that shape.
      frequencies: constants in radians per position, one for each pair, in place of `theta`.
      fp8: as for `linear`.

    >>> x, w = jnp.ones((5, 8)), jnp.ones((8, 24))
    >>> (q, k, v), x = norm_qkv(x, jnp.ones(8), w, jnp.arange(5), heads=4, kv_heads=1)
    >>> q.shape, k.shape
    ((5, 4, 4), (5, 1, 4))
    """
    way_out = "To vary it, use rms_norm, matmul and rope."
    fixed = None if frequencies is None else tuple(constant("frequencies", f, way_out) for f in frequencies)
    weights = dict(norm_weight=norm_weight, w=w, bias=bias, q_norm=q_norm, k_norm=k_norm)
    options = heads, kv_heads, constant("eps", eps, way_out), constant("theta", theta, way_out), fixed
    return _norm_qkv(*options, fp8, x, positions, weights)
