"""Weights as int4 or int8 with scales, and the search for the scales."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.formulas import int_packing as layout
from pallas_kernels.formulas.int_packing import QUANT_BLOCK
from pallas_kernels.gemm.quantized.matmul import MIN_GROUP
from pallas_kernels.primitives.indexing import padded
from xtrain_jax.dispatch.sharding import pieces
from xtrain_jax.weights.protocol import Matrix

CANDIDATES = 24


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedArray(Matrix):
    """A `[k, n]` matrix as signed integers times scales: a pytree, made by `quantize` or a `from_` method.

    The first two axes of both arrays run along k and n, so one `PartitionSpec` shards them as it would
    the matrix, in multiples of 64.

    Attributes:
      codes: the integers, in blocks of 64×64 that are ordered for the tensor cores.
      scales: float32, a row for each group of `group_size` along k. They may be negative.
      group_size: None if each column has one scale.
      padding: the rows and columns that were added to fill the last blocks.
    """

    codes: jax.Array
    scales: jax.Array
    group_size: int | None = jax.tree.static()
    padding: tuple[int, int] = jax.tree.static()

    @property
    def bits(self) -> int:
        return self.codes.shape[-2]

    @property
    def shape(self) -> tuple[int, ...]:
        """`(k, n)`, after any axes that `vmap` has added."""
        *batch, down, across, _, _ = self.codes.shape
        return (*batch, down * QUANT_BLOCK - self.padding[0], across * QUANT_BLOCK - self.padding[1])

    @property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in (self.codes, self.scales))

    @staticmethod
    @functools.partial(jax.jit, static_argnames="in_features")
    def from_packed(codes: ArrayLike, scales: ArrayLike, *, in_features: int) -> "QuantizedArray":
        """The `[in_features, n]` int4 matrix that is stored as one row of bytes for each of its columns.

        Args:
          codes: `uint8[n, ceil(in_features / 2)]`. An even k is in the low nibble, and a weight is its
            nibble minus 8. If `in_features` is odd, the last nibble is ignored.
          scales: `[n]`.

        >>> codes = jnp.array([[0x9F, 0x00]], jnp.uint8)
        >>> QuantizedArray.from_packed(codes, jnp.array([0.5]), in_features=3).dequantize()[:, 0].tolist()
        [3.5, 0.5, -4.0]
        """
        codes, scales, width = jnp.asarray(codes), jnp.asarray(scales), (in_features + 1) // 2
        if codes.dtype != jnp.uint8 or codes.ndim != 2 or codes.shape[1] != width or in_features < 0:
            raise ValueError(
                f"from_packed needs codes of uint8[n, {width}] for in_features={in_features}, two weights to "
                f"a byte; got {codes.dtype}{list(codes.shape)}."
            )
        if scales.shape != codes.shape[:1]:
            raise ValueError(
                f"from_packed needs scales of shape ({len(codes)},), one for each row of codes; "
                f"got {scales.shape}."
            )
        nibbles = jnp.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), 2 * width)
        return _stored(nibbles[:, :in_features].T.astype(jnp.int8) - 8, scales[None], 4, None)

    @staticmethod
    @functools.partial(jax.jit, static_argnames=("bits", "group_size"))
    def from_integers(
        integers: ArrayLike, scales: ArrayLike, *, bits: int, group_size: int | None
    ) -> "QuantizedArray":
        """From signed `[k, n]` integers, clipped to `bits` bits, and `[groups, n]` scales."""
        integers, scales = jnp.asarray(integers), jnp.asarray(scales)
        _check_format("from_integers", bits, group_size)
        if integers.ndim != 2 or not jnp.issubdtype(integers.dtype, jnp.signedinteger):
            raise ValueError(
                f"from_integers needs signed integers [k, n]; got {integers.dtype}{list(integers.shape)}."
            )
        wanted = (-(-len(integers) // group_size) if group_size else 1, integers.shape[1])
        if scales.shape != wanted:
            raise ValueError(
                f"from_integers needs scales of shape {wanted}, a row for each group; got {scales.shape}."
            )
        return _stored(nearest(integers.astype(int), bits), scales, bits, group_size)

    @jax.jit
    def integers(self) -> jax.Array:
        """`int8[k, n]`. With `scales[:, :n]`, it is a form to save that does not depend on the kernels."""
        if self.codes.dtype != jnp.uint16 or self.scales.dtype not in (jnp.float32, jnp.float64):
            raise TypeError(
                f"A QuantizedArray must have uint16 codes and float32 scales; got {self.codes.dtype} and "
                f"{self.scales.dtype}, as after a cast of the whole tree. Pass over it in jax.tree.map, "
                "with is_leaf=lambda x: isinstance(x, xt.QuantizedArray)."
            )
        if self.codes.ndim > 4:
            return jax.vmap(QuantizedArray.integers)(self)
        k, n = self.shape
        return layout.unpack(self.codes)[:k, :n]

    @functools.partial(jax.jit, static_argnames="dtype")
    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The matrix itself. Each weight is rounded to float32, or float64 if asked, and then to `dtype`."""
        if self.codes.ndim > 4:
            return jax.vmap(lambda matrix: matrix.dequantize(dtype))(self)
        with jax.numpy_dtype_promotion("standard"):
            (k, n), wide = self.shape, jnp.promote_types(dtype, jnp.float32)
        groups = _grouped(self.integers(), self.group_size).astype(wide)
        return _ungrouped(groups * self.scales[:, None, :n].astype(wide), k).astype(dtype)

    def dense(self, dtype: DTypeLike) -> jax.Array:
        return self.dequantize(dtype)

    def applied_to(self, x: jax.Array, matmul: Callable[..., jax.Array]) -> jax.Array:
        return matmul(x, self)

    def operand(self) -> layout.PackedInts:
        return layout.PackedInts(self.codes, self.scales.astype(jnp.float32), self.group_size)

    def describe(self) -> str:
        return f"int{self.bits}{list(self.shape)}"


def is_quantized(w: Any) -> bool:
    return isinstance(w, QuantizedArray)


def suits_kernels(w: Any) -> bool:
    """Whether kernels can take `w` as it is stored."""
    return not is_quantized(w) or (w.group_size or 0) % MIN_GROUP == 0


def _check_format(caller: str, bits: int, group_size: int | None) -> None:
    if bits not in (4, 8):
        raise ValueError(f"{caller} needs bits to be 4 or 8; got {bits!r}.")
    if group_size is not None and (not isinstance(group_size, int) or group_size < 1):
        raise ValueError(f"{caller} needs group_size to be a positive int, or None; got {group_size!r}.")


def _check_split(x: jax.Array, axis: int, unit: int, what: str) -> None:
    """Each device must hold whole `what`s, of `unit` along `axis`."""
    size, aval = x.shape[axis], jax.typeof(x)
    devices = pieces(aval, axis)
    if (count := -(-size // unit)) % devices:
        raise ValueError(
            f"Quantised weights are sharded in whole {what}s of {unit}; got {aval}, whose {count} along "
            f"axis {axis} do not divide among {devices} devices. Leave that axis whole, with jax.reshard."
        )


def _grouped(x: jax.Array, group_size: int | None) -> jax.Array:
    """`[groups, group_size, n]`, with zeros to fill the last of several groups."""
    if group_size is None:
        return x[None]
    _check_split(x, 0, group_size, "group")
    if 0 < len(x) < group_size:
        return x[None]
    x = padded(x, group_size, 1)
    return x.reshape(len(x) // group_size, group_size, x.shape[1])


def _ungrouped(groups: jax.Array, k: int) -> jax.Array:
    return lax.collapse(groups, 0, 2)[:k]


def _stored(integers: jax.Array, scales: jax.Array, bits: int, group_size: int | None) -> QuantizedArray:
    for axis in 0, 1:
        _check_split(integers, axis, QUANT_BLOCK, "block")
    rows, columns = (-size % QUANT_BLOCK for size in integers.shape)
    codes = layout.pack(padded(integers, QUANT_BLOCK, QUANT_BLOCK), bits)
    return QuantizedArray(codes, padded(scales.astype(jnp.float32), QUANT_BLOCK), group_size, (rows, columns))


def nearest(x: jax.Array, bits: int) -> jax.Array:
    """0 / 0, from a group of zeros, is 0."""
    return jnp.clip(jnp.round(jnp.nan_to_num(x)), -(1 << bits - 1), (1 << bits - 1) - 1)


def best_scales(
    w: jax.Array, bits: int, group_size: int | None, reaches: np.ndarray, power: jax.Array | None = None
) -> jax.Array:
    """`[groups, n]`: those with the least `Σ power · error²`, where `power` is one for each row.

    Each candidate maps a group's extreme to minus one of `reaches`, as that side of the range is longer.
    """
    groups, powers = _grouped(w, group_size), 1 if power is None else _grouped(power[:, None], group_size)
    low, high = (extreme(groups, axis=1, keepdims=True, initial=0) for extreme in (jnp.min, jnp.max))
    unit = jnp.where(high > -low, -high, -low)
    relative = groups / jnp.where(unit == 0, 1, unit)

    def keep_better(best: tuple[jax.Array, jax.Array], reach: jax.Array) -> tuple[Any, None]:
        integers = nearest(relative * reach, bits)
        residuals = relative * reach - integers
        pairs = (residuals, residuals), (residuals, integers), (integers, integers)
        rr, ri, ii = (jnp.sum(powers * a * b, axis=1, keepdims=True) for a, b in pairs)
        correction = ri / jnp.where(ii == 0, 1, ii)  # by least squares, given these integers
        found = ((rr - correction * ri) / reach**2, (1 + correction) / reach)
        return jax.tree.map(functools.partial(jnp.where, found[0] < best[0]), found, best), None

    start = (jnp.full_like(unit, jnp.inf), jnp.full_like(unit, jnp.nan))
    (_, scales), _ = lax.scan(keep_better, start, jnp.asarray(reaches, groups.dtype))
    return (scales * unit)[:, 0]


@functools.partial(jax.jit, static_argnames=("bits", "group_size"))
def quantize(w: ArrayLike, *, bits: int = 4, group_size: int | None = 64) -> QuantizedArray:
    """Rounds the weights `[k, n]` to integers of `bits` bits times float32 scales, for `matmul(x, ·)`.

    Each scale is searched for, to minimise its group's squared error, which often clips the largest weight.
    A group with a weight that is not finite becomes NaN.

    Args:
      bits: 4 or 8.
      group_size: how many weights along k share a scale; None for a whole column. It need not divide k.

    >>> w = quantize(jnp.array([[-8.0, 0.5], [3.0, -0.25]]), group_size=None)
    >>> w.shape, w.dequantize().tolist()
    ((2, 2), [[-8.0, 0.5], [3.0, -0.25]])
    """
    w = jnp.asarray(w)
    if w.ndim != 2 or not jnp.issubdtype(w.dtype, jnp.floating):
        raise ValueError(
            f"quantize needs w to be a matrix of floats [k, n]; got {w.dtype}{list(w.shape)}. "
            "For a stack of matrices, use jax.vmap."
        )
    _check_format("quantize", bits, group_size)

    w, limit = lax.stop_gradient(w).astype(jnp.float32), 1 << bits - 1
    # From no clipping to clipping over half of the range, in steps that start small.
    reaches = np.array([limit, *(limit - 1) * 2.4 ** np.linspace(0, 1, CANDIDATES - 1) ** 2])
    scales = best_scales(w, bits, group_size, reaches)
    integers = nearest(_grouped(w, group_size) / scales[:, None], bits).astype(jnp.int8)
    return _stored(_ungrouped(integers, len(w)), scales, bits, group_size)
