"""The residual and activation epilogues, which the 16-bit, fp8 and expert layers share."""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.formulas.activations import Activation
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.epilogues.elementwise import SUBTILE, Fragment, Subtile, in_strips, pad_to_subtiles
from pallas_kernels.primitives.block_map import map_elements
from pallas_kernels.primitives.layouts import WGMMA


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
    names = ["derivative"] * ("derivative" in fragment.gmem) + ["hidden"]
    function = activation.with_derivative if "derivative" in names else activation.forward
    results = in_strips(lambda *strips: map_elements(function, strips, WGMMA), *parts)
    for name, result in zip(names, results, strict=True):
        fragment.write(result, Subtile(name, fragment.column))
