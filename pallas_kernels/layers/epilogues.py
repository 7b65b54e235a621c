"""The residual and activation epilogues, which the 16-bit, fp8 and expert layers share."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.formulas.activations import Activation
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.epilogues.elementwise import SUBTILE, Fragment, Subtile, in_strips, pad_to_subtiles
from pallas_kernels.primitives import masked, warp
from pallas_kernels.primitives.block_map import map_elements
from pallas_kernels.primitives.layouts import WGMMA

type Kept = Literal["z", "derivative"] | None


def linear(gemm: DenseGemm, bias: Any, residual: Any, *, measures: bool) -> tuple[jax.Array, jax.Array]:
    """`gemm + bias + residual`, and the mean square of each row of it, which the next norm needs.

    Unless the kernel `measures` the rows, XLA does, and only if something reads the result.
    """
    _, rows, width, _ = gemm.problem

    def added(*terms: jax.Array) -> list[jax.Array]:
        y = sum(terms[1:], terms[0])
        return [y, (y * y).sum(1)] if measures else [y]

    def finish(fragment: Fragment) -> None:
        shifts = [] if bias is None else [fragment.columns("bias", fragment.column, dtype=None)]
        y, *squares = in_strips(added, fragment.acc, *shifts, *fragment.inputs)
        fragment.write(y, Subtile("y", fragment.column))
        if measures:
            fragment.write_rows("squares", *squares)

    outputs = {"y": jax.ShapeDtypeStruct((rows, width), gemm.dtype)}
    out = gemm.fused(
        "linear",
        finish,
        {"bias": None if bias is None else pad_to_subtiles(bias), "residual": residual},
        outputs | {"squares": gemm.row_sums_type()} if measures else outputs,
        reads=lambda column: [] if residual is None else [Subtile("residual", column)],
    )
    squares = out["squares"].sum(0)[:rows] if measures else jnp.square(out["y"].astype(jnp.float32)).sum(1)
    return out["y"], squares / width


def finish_activation(activation: Activation, fragment: Fragment) -> None:
    """Writes "hidden" and, if they are outputs, "z" or the activation's "derivative".

    It may add a "bias", which has a row for each part of each of the GEMM's matrices.
    """
    parts = [fragment.acc[:, i * SUBTILE : (i + 1) * SUBTILE] for i in range(activation.parts)]
    for i, part in enumerate(parts):
        if fragment.gmem.get("bias") is not None:
            bias = fragment.columns(
                "bias", fragment.column, fragment.ctx.work.batch * len(parts) + i, dtype=None
            )
            is_packed = bias.dtype == part.dtype  # One instruction then adds two.
            parts[i] = part + bias if is_packed else in_strips(lambda z, b: [z + b], part, bias)[0]
        if "z" in fragment.gmem:
            fragment.write(parts[i], Subtile("z", fragment.column, i))
    places = [
        Subtile("derivative", fragment.column, i) for i in range(len(parts)) if "derivative" in fragment.gmem
    ]
    function = activation.with_derivative if places else activation.forward
    results = in_strips(lambda *strips: map_elements(function, strips, WGMMA), *parts)
    for place, result in zip([*places, Subtile("hidden", fragment.column)], results, strict=True):
        fragment.write(result, place)


def activated(
    gemm: DenseGemm, scale: Any, bias: Any, activation: Activation, width: int, kept: Kept
) -> list[jax.Array]:
    """The `width` hidden values of `scale · gemm + bias`, and then what is `kept`, as a matrix."""
    tokens, parts = gemm.problem.m, activation.parts
    outputs = {"hidden": jax.ShapeDtypeStruct((tokens, width), gemm.dtype)}
    if kept:
        outputs[kept] = jax.ShapeDtypeStruct((tokens, parts, width), gemm.dtype)
    biases = None if bias is None else jax.vmap(pad_to_subtiles)(bias.reshape(parts, width))
    out = (gemm if parts == 1 else gemm.interleaved()).fused(
        "activation",
        functools.partial(finish_activation, activation),
        {"row_scale": scale, "bias": biases},
        outputs,
        width=parts,
        extra_registers=16 * (kept == "derivative" and parts == 1),
    )
    return [out[name].reshape(tokens, -1) for name in outputs]


def times(gemm: DenseGemm, factors: jax.Array, *, sums: bool) -> tuple[jax.Array, jax.Array | None]:
    """`gemm` times each part of `factors` elementwise and, if it `sums`, the sum of each column of those."""
    _, tokens, width, _ = gemm.problem
    factors = factors.reshape(tokens, -1, width)
    parts = range(factors.shape[1])

    def finish(fragment: Fragment) -> None:
        for i, factor in enumerate(fragment.inputs):
            fragment.write(product := fragment.acc * factor, Subtile("product", fragment.column, i))
            if sums:
                ref, at = fragment.gmem["sums"].at[i], (fragment.ctx.row_block, fragment.column)
                masked.store(ref, at, *warp.column_sums_by_warp(product.astype(jnp.float32)))

    outputs = {"product": jax.ShapeDtypeStruct(factors.shape, factors.dtype)}
    if sums:
        outputs["sums"] = jax.ShapeDtypeStruct((len(parts), 4 * pl.cdiv(tokens, SUBTILE), width), jnp.float32)
    arrays = {"factors": factors}
    out = gemm.fused(
        "multiplied", finish, arrays, outputs, lambda column: [Subtile("factors", column, i) for i in parts]
    )
    return out["product"].reshape(tokens, -1), out["sums"].sum(1).ravel() if sums else None
