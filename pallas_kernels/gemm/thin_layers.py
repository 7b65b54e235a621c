"""A transformer layer's products for a few tokens, each one launch with what comes before and after it.

They are bound by the weights' bytes, or by one trip to memory. So each loads its weights, its activations
and whatever its epilogue needs at once, and an RMS norm in front costs no pass of its own: its weights
scale the activations as they arrive, and its factor for each row scales the sums.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import blocks, rope, silu_mul
from pallas_kernels.blocks import Ref
from pallas_kernels.gemm import thin, thin_codes, thin_dense
from pallas_kernels.gemm.thin import Plan, Site

_HALVES = rope.Rotation(offset=0, reads_adjacent=False, writes_adjacent=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Linear:
    """`rms_norm(x, norm) @ w + bias`, where `norm` and `bias` may be None. In a kernel it holds refs.

    Attributes:
      w: 16-bit floats `[k, outputs]`, or `[outputs, k]` if `k_minor`; or with `scales`, stored codes.
      group: how many inputs share a scale, or None for all.
    """

    x: Any
    w: Any
    outputs: int = dataclasses.field(metadata={"static": True})
    scales: Any = None
    norm: Any = None
    bias: Any = None
    ahead: Any = None
    eps: float = dataclasses.field(default=0.0, metadata={"static": True})
    group: int | None = dataclasses.field(default=None, metadata={"static": True})
    k_minor: bool = dataclasses.field(default=False, metadata={"static": True})

    def plan(self, matrices: int = 1, width: int | None = None) -> Plan:
        bits = 16 if self.scales is None else self.w.shape[2]
        return thin.choose(*self.x.shape, self.outputs // matrices, bits=bits, matrices=matrices, width=width)

    def launch(
        self, body: Callable[..., None], plan: Plan, matrices: int, *extras: Any, **options: Any
    ) -> Any:
        """Runs `body(site, linear, *extras, *outputs)`, for each tile of one of `matrices` alike parts."""
        rows = {
            name: getattr(self, name)[None] for name in ("norm", "bias") if getattr(self, name) is not None
        }
        sizes = dict(k=self.x.shape[1], n=self.outputs // matrices, matrices=matrices + ("norm" in rows))
        kernel = thin.launch(body, plan, approx_math=True, **sizes, **options)
        return kernel(dataclasses.replace(self, **rows), *extras)

    def _columns(self, tile: jax.Array) -> thin.Matrix:
        if self.scales is None:
            return thin_dense.Columns(self.w, tile, self.k_minor)
        return thin_codes.Columns(self.w, self.scales, self.group, tile)

    def compute(
        self, site: Site, tiles: Sequence[jax.Array], epilogue: Callable[[], Callable[..., None]]
    ) -> None:
        """`epilogue()` starts its own loads, and returns what takes the float32 results for `tiles`."""
        matrices = [self._columns(tile) for tile in tiles]
        fetched = site.fetch(matrices)
        HOOK(self, site, 0)
        biases = [None if self.bias is None else _load(site, self.bias, tile) for tile in tiles]
        store = epilogue()

        def norm(slab: jax.Array) -> jax.Array:
            return blocks.load(
                self.norm, (0, slab), (site.plan.rows, thin.SLAB), thin.OPERAND, broadcast=True
            )

        def finish(*sums: jax.Array) -> None:
            if self.norm is not None:
                factor = lax.rsqrt(sums[-1] * (1 / self.x.shape[1]) + self.eps)
                sums = tuple(y * factor for y in sums[:-1])
            store(*(y if b is None else y + b.astype(y.dtype) for y, b in zip(sums, biases, strict=True)))

        sums = site.accumulate(
            matrices, fetched, lambda slab: site.load(self.x, 0, slab), None if self.norm is None else norm
        )
        HOOK(self, site, 1)
        site.finish(sums, finish)


HOOK = lambda *_: None


class HeadNorms(NamedTuple):
    """The weights of an RMS norm on each head of the queries, and of the keys."""

    q: Any
    k: Any


def _load(site: Site, ref: Ref, tile: jax.Array | int) -> jax.Array:
    """A tile of `ref`, whose one row or column may stand for all."""
    return blocks.load(ref, (0, tile), (site.plan.rows, site.plan.width), site.plan.layout, broadcast=True)


def _store(site: Site, ref: Ref, tile: jax.Array, y: jax.Array) -> None:
    blocks.store(ref, (0, tile), y.astype(ref.dtype), site.plan.layout)


def project(
    linear: Linear, residual: jax.Array | None, dtype: Any = None, plan: Plan | None = None
) -> jax.Array:
    """`linear + residual`."""

    def body(site: Site, linear: Linear, residual_gmem: Ref, out_gmem: Ref) -> None:
        def epilogue() -> Callable[..., None]:
            old = None if residual_gmem is None else _load(site, residual_gmem, site.tile)
            return lambda y: _store(site, out_gmem, site.tile, y if old is None else y + old.astype(y.dtype))

        linear.compute(site, [site.tile], epilogue)

    out_type = jax.ShapeDtypeStruct((len(linear.x), linear.outputs), dtype or linear.x.dtype)
    return linear.launch(body, plan or linear.plan(), 1, residual, name="thin_project", out_type=out_type)


def _plan_pairs(linear: Linear, distance: int) -> Plan:
    """For pairs of columns that lie `distance` apart, which is a multiple of 16."""
    plan = linear.plan(2)
    return linear.plan(2, distance & -distance) if distance % plan.width else plan


def swiglu(linear: Linear, plan: Plan | None = None) -> jax.Array:
    """`silu(gate) · up` of the two halves of `linear`, each a multiple of 16 wide."""
    half = linear.outputs // 2

    def body(site: Site, linear: Linear, out_gmem: Ref) -> None:
        def store(gate: jax.Array, up: jax.Array) -> None:
            _store(site, out_gmem, site.tile, silu_mul.gated(gate, up))

        linear.compute(site, [site.tile, site.tile + half // site.plan.width], lambda: store)

    out_type = jax.ShapeDtypeStruct((len(linear.x), half), linear.x.dtype)
    return linear.launch(body, plan or _plan_pairs(linear, half), 2, name="thin_swiglu", out_type=out_type)


def _normed_head(
    site: Site, halves: Sequence[jax.Array], weights: Sequence[jax.Array], eps: float
) -> list[Any]:
    a, b = halves
    factor = lax.rsqrt((a * a + b * b).sum(1) * (0.5 / a.shape[1]) + eps)
    factor = plgpu.layout_cast(lax.broadcast_in_dim(factor, a.shape, (0,)), site.plan.layout)
    return [x * factor * w.astype(x.dtype) for x, w in zip(halves, weights, strict=True)]


def queries_keys_values(
    linear: Linear,
    positions: jax.Array,
    table: jax.Array,
    norms: HeadNorms | None,
    *,
    kv_heads: int,
    plan: Plan | None = None,
) -> tuple[jax.Array, ...]:
    """The three parts of `linear`, as `[rows, heads · dim]`, with RoPE after `norms` on the first two.

    Args:
      table: `[3, dim / 2]`, as `angles.split` makes it. Half a head is a multiple of 16 wide, and with
        `norms` it is one tile: 16, 32 or 64.
    """
    half, rows = table.shape[1], len(linear.x)
    heads = linear.outputs // (2 * half) - 2 * kv_heads
    counts, firsts = (heads, kv_heads, kv_heads), (0, heads, heads + kv_heads)

    def body(
        site: Site, linear: Linear, positions_gmem: Ref, table_gmem: Ref, norms_gmem: Any, *outs: Ref
    ) -> None:
        across = half // site.plan.width
        head, piece = lax.div(site.tile, jnp.int32(across)), lax.rem(site.tile, jnp.int32(across))
        tiles = [(2 * head + i) * across + piece for i in range(2)]

        def epilogue() -> Callable[..., None]:
            places = _load(site, positions_gmem, 0)
            spectrum = [_load(site, table_gmem.at[pl.ds(i, 1)], piece) for i in range(3)]
            weights = [[_load(site, ref, i) for i in range(2)] for ref in norms_gmem or ()]

            def store(part: int, halves: Sequence[jax.Array]) -> None:
                @pl.when((head >= firsts[part]) & (head < firsts[part] + counts[part]))
                def _() -> None:
                    ys = halves
                    if part < 2:
                        ys = _normed_head(site, ys, weights[part], linear.eps) if weights else ys
                        ys = rope.turn(ys[0], ys[1], *_HALVES.cos_sin(places, spectrum))
                    for tile, y in zip(tiles, ys, strict=True):
                        _store(site, outs[part], tile - 2 * across * firsts[part], y)

            return lambda *halves: [store(part, halves) for part in range(3)] and None

        linear.compute(site, tiles, epilogue)

    return linear.launch(
        body,
        plan or (linear.plan(2, half) if norms else _plan_pairs(linear, half)),
        2,
        positions[:, None],
        table,
        norms and HeadNorms(*(weight[None] for weight in norms)),
        name="thin_qkv",
        out_type=tuple(jax.ShapeDtypeStruct((rows, count * 2 * half), linear.x.dtype) for count in counts),
    )
