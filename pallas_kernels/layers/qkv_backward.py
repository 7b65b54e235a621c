"""From the gradients of `q`, `k` and `v` to that of the GEMM which made them.

They must be one operand before anything can be multiplied. So one pass un-rotates them, takes them through
the heads' norms, and concatenates them. It is bound by memory. A warpgroup takes a few tokens through all
their heads, loading each head while it works on the one before. A thread holds both elements of a RoPE pair.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.formulas.angles import rotate
from pallas_kernels.layers.qkv import Heads, from_table, unit_factor
from pallas_kernels.primitives import layouts, masked
from pallas_kernels.primitives.indexing import broadcast_along
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Layout, Ref

type Halves = Sequence[jax.Array]

VECTOR = 4
# Rows past the edge are zeros, and must add no 0 · ∞ to a sum.
MIN_EPS = float(jnp.finfo(jnp.float32).tiny)


def _float32(halves: Halves) -> list[jax.Array]:
    return [x.astype(jnp.float32) for x in halves]


def _dot(a: Halves, b: Halves) -> jax.Array:
    """The terms of each row's inner product."""
    return a[0] * b[0] + a[1] * b[1]


def _through_norm(dy: Halves, z: Halves, weight: Halves, eps: float, layout: Layout) -> tuple[Halves, Halves]:
    """The gradient of a head `z` that was normed, and the terms of the weight's."""
    factor = unit_factor(z[0], z[1], max(eps, MIN_EPS), layout)
    unit, dunit = [x * factor for x in z], [d * w for d, w in zip(dy, weight, strict=True)]
    along = broadcast_along(_dot(dunit, unit).sum(1) / (2 * factor.shape[1]), factor.shape, 0, layout)
    dz = [(d - u * along) * factor for d, u in zip(dunit, unit, strict=True)]
    return dz, [d * u for d, u in zip(dy, unit, strict=True)]


def through_head(
    dy: Halves, z: Halves, rotation: Any, weight: Any, eps: float, layout: Layout
) -> tuple[Halves, jax.Array, Halves]:
    """A head's gradient `dz`, the terms of `dz · z`, and those of the gradient of its norm's `weight`.

    The `rotation` is a cosine and a sine. It and the `weight` are falsy for a head that has none.
    """
    dy, z = _float32(dy), _float32(z)
    dz = rotate(dy[0], dy[1], rotation[0], -rotation[1]) if rotation else dy
    if not weight:  # Then `z` is the rotated head, and rotating both does not change their inner product.
        return dz, _dot(dy, z), ()
    dz, dweight = _through_norm(dz, z, _float32(weight), eps, layout)
    return dz, _dot(dz, z), dweight


@dataclasses.dataclass(frozen=True)
class _Tokens:
    """One warpgroup's rows, of which it handles half a head at a time."""

    half: int

    @property
    def layout(self) -> Layout:
        return layouts.row_layout(self.half // VECTOR, VECTOR)

    @property
    def rows(self) -> int:
        return WARPGROUP_SIZE * VECTOR // self.half

    def load(self, ref: Ref, column: jax.Array | int, *, broadcast: bool = False) -> jax.Array:
        at = lax.axis_index("tokens"), column
        return masked.load(ref, at, (self.rows, self.half), self.layout, broadcast=broadcast)

    def head(self, ref: Ref, head: jax.Array | int, *, broadcast: bool = False) -> list[jax.Array]:
        return [self.load(ref, 2 * head + i, broadcast=broadcast) for i in range(2)]

    def store(self, ref: Ref, column: jax.Array | int, value: jax.Array) -> None:
        masked.store(ref, (lax.axis_index("tokens"), column), value.astype(ref.dtype), self.layout)


def _body(heads: Heads, parts: Any, table_gmem: Ref, scale_gmem: Ref, out: dict[str, Ref]) -> None:
    tokens = _Tokens(heads.dim // 2)
    cos, sin = map(from_table, tokens.head(table_gmem, 0))
    scale = tokens.load(scale_gmem, 0, broadcast=True)

    def one_part(
        part: int, sum_dz_z: jax.Array, dy_gmem: Ref, z_gmem: Ref, weight_gmem: Ref | None
    ) -> jax.Array:
        """Does the heads of `q`, `k` or `v`, and adds their terms of `dz · z` to `sum_dz_z`."""
        first = sum(heads.counts[:part])
        weight = weight_gmem is not None and tokens.head(weight_gmem, 0, broadcast=True)

        def load(head: jax.Array | int) -> tuple[Halves, Halves]:
            return tokens.head(dy_gmem, head), tokens.head(z_gmem, first + head if weight else head)

        def one_head(head: jax.Array, carry: Any) -> Any:
            (dy, z), sum_dz_z, dweight = carry
            following = load(head + 1)
            dz, along, terms = through_head(dy, z, part < 2 and (cos, sin), weight, heads.eps, tokens.layout)
            for i, half in enumerate(dz):
                tokens.store(out["dz"], 2 * (first + head) + i, half * scale)
            return following, sum_dz_z + along, [x + y for x, y in zip(dweight, terms, strict=True)]

        start = load(0), sum_dz_z, [cos * 0] * 2 * bool(weight)
        _, sum_dz_z, dweight = lax.fori_loop(0, heads.counts[part], one_head, start)
        for i, terms in enumerate(dweight):
            out["norms"][lax.axis_index("tokens"), 2 * part + i] = terms.sum(0)
        return sum_dz_z

    sum_dz_z = cos * 0
    for part, refs in enumerate(parts):
        sum_dz_z = one_part(part, sum_dz_z, *refs)
    tokens.store(out["sum_dz_z"], 0, broadcast_along(sum_dz_z.sum(1), scale.shape, 0, tokens.layout) * scale)


def backward(
    cotangents: Sequence[jax.Array], outputs: Sequence[jax.Array], scale: jax.Array, heads: Heads
) -> tuple[jax.Array, jax.Array, Sequence[jax.Array]]:
    """What `FoldedNorm.gradients` takes, the GEMM's gradient and its row sums; and the norms' gradients."""
    tokens, dtype, half = len(cotangents[0]), cotangents[0].dtype, heads.dim // 2
    count = pl.cdiv(tokens, _Tokens(half).rows)
    parts: list[Any] = [(dy, z, None) for dy, z in zip(cotangents, outputs, strict=False)]
    out_type = {
        "dz": jax.ShapeDtypeStruct((tokens, sum(heads.counts) * heads.dim), dtype),
        "sum_dz_z": jax.ShapeDtypeStruct((len(scale), 1), jnp.float32),
    }
    if heads.norms:
        parts[:2] = [(dy, outputs[3], w[None]) for dy, w in zip(cotangents, heads.norms, strict=False)]
        out_type["norms"] = jax.ShapeDtypeStruct((count, 4, half), jnp.float32)
    out = target.launch(
        functools.partial(_body, heads),
        name="qkv_backward",
        approx_math=True,
        grid=(count,),
        grid_names=("tokens",),
        out_type=out_type,
    )(parts, heads.table(dtype), scale[:, None])
    return out["dz"], out["sum_dz_z"][:, 0], [*out["norms"].sum(0).reshape(2, -1)] if heads.norms else []
