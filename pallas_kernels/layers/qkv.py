"""The QKV product, whose epilogue norms and turns each head and sends it to `q`, `k` or `v`.

Backwards, the three gradients must be one operand before anything can be multiplied. So one pass turns
them back, takes them through the heads' norms, and joins them. It is bound by memory.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import blocks, target
from pallas_kernels.blocks import THREADS, Ref
from pallas_kernels.gemm.fused_epilogue import SIDE, Panel, Piece, by_row
from pallas_kernels.layers.normed import Normed
from pallas_kernels.layers.product import Product
from pallas_kernels.rope import turn

NAMES = ("q", "k", "v")
HEAD_SIZES = (64, 128)
VECTOR = 8


class Heads(NamedTuple):
    """How the product's columns are finished.

    Attributes:
      counts: the heads of `q`, `k` and `v`.
      rotations: `[tokens, dim]`, the cosines and then the sines of each pair `(j, dim / 2 + j)`.
      norms: None, or the weights of the norms on the heads of `q` and of `k`.
    """

    counts: tuple[int, int, int]
    rotations: jax.Array
    norms: Sequence[jax.Array] | None
    eps: float

    @property
    def dim(self) -> int:
        return self.rotations.shape[1]

    def table(self, dtype: jnp.dtype) -> jax.Array:
        """The rotations in float16, where they are good to 2⁻¹², typed to share the slots of `dtype`."""
        return lax.bitcast_convert_type(self.rotations.astype(jnp.float16), dtype)


def _from_table(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32)


def _across(values: jax.Array, like: jax.Array, layout: Any) -> jax.Array:
    return plgpu.layout_cast(by_row(values, like), layout)


def _unit_factor(low: jax.Array, high: jax.Array, eps: float, layout: Any) -> jax.Array:
    """What a head's norm multiplies it by, before its weight."""
    return _across(lax.rsqrt((low * low + high * high).sum(1) / (2 * low.shape[1]) + eps), low, layout)


def forward(norm: Normed, bias: jax.Array | None, heads: Heads, *, keep: bool) -> list[jax.Array]:
    """`q`, `k` and `v` as matrices. With `keep` and norms, also the "raw" `q` and `k` from before those."""
    tokens, dtype, width = len(norm.x), norm.x.dtype, heads.dim // SIDE
    starts = (0, heads.counts[0], heads.counts[0] + heads.counts[1])

    def halves(panels: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return panels if width == 2 else (panels[0][:, : SIDE // 2], panels[0][:, SIDE // 2 :])

    def finish(piece: Piece) -> None:
        head = piece.column
        panels = [piece.sums[:, i * SIDE : (i + 1) * SIDE] for i in range(width)]
        if bias is not None:
            shifts = (piece.columns("bias", head * width + i) for i in range(width))
            panels = [(x.astype(jnp.float32) + b).astype(dtype) for x, b in zip(panels, shifts, strict=True)]

        def plain() -> None:
            for i, panel in enumerate(panels):
                piece.write(panel, Panel("v", (head - starts[2]) * width + i))

        def turned() -> None:
            is_k = head >= starts[1]
            low, high = (x.astype(jnp.float32) for x in halves(panels))
            if heads.norms:
                factor, first = (
                    _unit_factor(low, high, heads.eps, plgpu.Layout.WGMMA),
                    is_k.astype(jnp.int32) * width,
                )
                weights = halves([piece.columns("norms", first + i) for i in range(width)])
                low, high = low * factor * weights[0], high * factor * weights[1]
            pair = [x.astype(dtype) for x in turn(low, high, *map(_from_table, halves(piece.inputs)))]
            for i, panel in enumerate(pair if width == 2 else [jnp.concatenate(pair, 1)]):
                in_k = Panel("k", (head - starts[1]) * width + i, when=is_k)
                piece.write(panel, Panel("q", head * width + i, when=~is_k), in_k)
            for i, panel in enumerate(panels if "raw" in outputs else ()):
                piece.write(panel, Panel("raw", head * width + i))

        piece.either(head < starts[2], turned, plain)

    counts = dict(zip(NAMES, heads.counts, strict=True)) | (
        {"raw": starts[2]} if keep and heads.norms else {}
    )
    outputs = {
        name: jax.ShapeDtypeStruct((tokens, count * heads.dim), dtype) for name, count in counts.items()
    }
    norms = heads.norms and jnp.concatenate([weight.astype(jnp.float32) for weight in heads.norms])
    out = Product(norm.x, norm.folded).fused(
        "qkv",
        finish,
        {"scale": norm.scale, "bias": bias, "table": heads.table(dtype), "norms": norms},
        outputs,
        reads=lambda head: [Panel("table", i) for i in range(width)],
        width=width,
        early_rows=["scale"],
        spare=24 * width,
    )
    return [out[name] for name in outputs]


def backward(
    cotangents: Sequence[jax.Array], outputs: Sequence[jax.Array], scale: jax.Array, heads: Heads
) -> tuple[jax.Array, jax.Array, Sequence[jax.Array]]:
    """What `Normed.gradients` takes, the product's gradient and its row sums; and the norms' gradients.

    A warpgroup takes a few tokens through all their heads. A thread holds both members of each of its pairs.
    """
    tokens, dtype, half = len(cotangents[0]), cotangents[0].dtype, heads.dim // 2
    layout, rows = blocks.row_layout(half // VECTOR, VECTOR), THREADS * VECTOR // half
    shape, count = (rows, half), pl.cdiv(tokens, rows)

    def body(inputs: dict[str, Any], out: dict[str, Any]) -> None:
        block = lax.axis_index("tokens")

        def load(ref: Ref, head: jax.Array | int) -> list[jax.Array]:
            return [blocks.load(ref, (block, 2 * head + i), shape, layout, broadcast=True) for i in range(2)]

        def wide(pair: Sequence[jax.Array]) -> list[jax.Array]:
            return [x.astype(jnp.float32) for x in pair]

        cos, sin = map(_from_table, load(inputs["table"], 0))
        scale = blocks.load(inputs["scale"], (block, 0), shape, layout, broadcast=True)

        def one_head(part: int, head: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            """`sums` are of `dz · z`, and then for the two halves of a norm's weight."""
            column, normed = sum(heads.counts[:part]) + head, bool(heads.norms) and part < 2
            dz = load(inputs["cotangents"][part], head)
            z = load(inputs["raw"], column) if normed else load(inputs[NAMES[part]], head)
            dz, z = wide(dz), wide(z)
            stretch = dz[0] * z[0] + dz[1] * z[1]  # which turning both does not change
            if part < 2:
                dz = list(turn(*dz, cos, -sin))
            if normed:
                factor, weights = (
                    _unit_factor(z[0], z[1], heads.eps, layout),
                    wide(load(inputs["norms"][part], 0)),
                )
                units = [x * factor for x in z]
                sums[1:] = [total + d * unit for total, d, unit in zip(sums[1:], dz, units, strict=True)]
                dz = [d * weight for d, weight in zip(dz, weights, strict=True)]
                along = _across((dz[0] * units[0] + dz[1] * units[1]).sum(1) / heads.dim, factor, layout)
                dz = [(d - unit * along) * factor for d, unit in zip(dz, units, strict=True)]
                stretch = dz[0] * z[0] + dz[1] * z[1]
            for i, d in enumerate(dz):
                blocks.store(out["dz"], (block, 2 * column + i), (d * scale).astype(dtype), layout)
            return [sums[0] + stretch, *sums[1:]]

        stretch = zero = cos * 0
        for part, heads_in_part in enumerate(heads.counts):
            start = [stretch] + [zero] * 2 * (bool(heads.norms) and part < 2)
            stretch, *halves = lax.fori_loop(0, heads_in_part, functools.partial(one_head, part), start)
            for i, total in enumerate(halves):
                blocks.store(out["norms"][part], (block, i), total, layout)
        blocks.store(out["stretch"], (block, 0), _across(stretch.sum(1), scale, layout) * scale, layout)

    # Norms stand between the raw heads and the turned ones, which are then of no use.
    kept = {"v": outputs[2], "raw": outputs[3]} if heads.norms else dict(zip(NAMES, outputs, strict=True))
    norms = [weight[None] for weight in heads.norms or ()]
    out = target.launch(
        body,
        name="qkv_gradient",
        approx_math=True,
        grid=(count,),
        grid_names=("tokens",),
        out_type={
            "dz": jax.ShapeDtypeStruct((tokens, sum(heads.counts) * heads.dim), dtype),
            "stretch": jax.ShapeDtypeStruct((len(scale), 1), jnp.float32),
            "norms": [jax.ShapeDtypeStruct((tokens, heads.dim), jnp.float32) for _ in norms],
        },
    )(
        kept
        | {
            "cotangents": list(cotangents),
            "table": heads.table(dtype),
            "scale": scale[:, None],
            "norms": norms,
        }
    )
    return out["dz"], out["stretch"][:, 0], [partial.sum(0) for partial in out["norms"]]
