"""`xt.matmul` with quantised weights: few rows against XLA and PyTorch, many against our bfloat16 GEMM."""

import functools
import importlib.util
import math

import jax
import jax.numpy as jnp

import xtrain_jax as xt
from benchmarks.harness.case import Case, Goal, normal, share_of_copy, speedup
from benchmarks.peers import torch_int4, torch_timer

FEW, MANY = "Quantised weights, few rows, not in cache", "Quantised weights, many rows"
SMALL, LARGE = (6144, 2048), (8192, 28672)
ROTATED_BYTES = 2**27  # well over the L2 cache


def _name(rows, k, n, group=None):
    return f"int4 {rows}×{k}×{n}" + (f", groups of {group}" if group else "")


def _weights(k, n, group):
    integers = jnp.round(normal(1, (k, n), jnp.float32, 3)).astype(jnp.int8)
    scales = normal(2, (k // (group or k), n), jnp.float32, 0.01)
    return xt.QuantizedArray.from_integers(integers, scales, bits=4, group_size=group)


def _xla(x, integers, scales):
    """`integers` are int4 `[n, k]`. XLA fuses their conversion into its own GEMM."""
    return (x @ integers.astype(x.dtype).T * scales).astype(x.dtype)


def _few_rows(rows, k, n, group):
    copies = max(2, ROTATED_BYTES // (k * n // 2))

    def inputs():
        w = _weights(k, n, group)
        return normal(0, (rows, k)), w, w.integers().T.astype(jnp.int4)

    def rotated(*args):
        return [jax.device_put(args, may_alias=False) for _ in range(copies)]

    contestants = {"ours": lambda *sets: [xt.matmul(*operands) for operands in sets]}
    if group is None:
        contestants["XLA"] = lambda *sets: [_xla(*operands) for operands in sets]
    with_torch = (k, n, group) == (*SMALL, None) and importlib.util.find_spec("torch")
    return Case(
        _name(rows, k, n, group),
        inputs,
        contestants,
        tolerance=5e-3,
        reference=lambda x, w, _: (x[:, :, None] * w.dequantize()[None]).sum(1),
        bytes=k * n // 2 + 4 * n * (k // (group or k)),
        prepare={"ours": lambda x, w, _: rotated(x, w), "XLA": lambda x, w, q: rotated(x, q, w.scales)},
        compare=dict.fromkeys(contestants, lambda outputs: outputs[-1]),
        foreign={"PyTorch": functools.partial(torch_timer.start, torch_int4.__name__, rows, k, n, copies)}
        if with_torch
        else {},
        repeats=copies,
        group=FEW,
    )


def _many_rows(rows, k, n, transposed=False):
    def inputs():
        w = _weights(k, n, 64)
        return normal(0, (rows, n if transposed else k)), w, w.dequantize(jnp.bfloat16)

    return Case(
        _name(rows, k, n, 64) + ", gradient in x" * transposed,
        inputs,
        {
            "ours": lambda x, w, _: xt.matmul(x, w, transpose_b=transposed),
            "our bfloat16": lambda x, _, w: xt.matmul(x, w, transpose_b=transposed),
        },
        tolerance=5e-3,
        flops=2 * rows * k * n,
        group=MANY,
    )


def cases():
    for shape in LARGE, SMALL:
        yield from (_few_rows(rows, *shape, group) for group in (None, 64) for rows in (1, 16))
    yield from (_many_rows(rows, *shape) for shape in (LARGE, SMALL) for rows in (512, 4096))
    yield _many_rows(4096, *LARGE, transposed=True)


def _row(rows, *shape, **options):
    return next(row for row in rows if row["name"] == _name(*shape, **options))


def _bandwidth(rows, limits):
    return min(share_of_copy(_row(rows, m, *LARGE), limits) for m in (1, 16))


def _over_both_peers(m, rows, _):
    row = _row(rows, m, *SMALL)
    return speedup(row) if "PyTorch" in row["us"] else math.nan


def _over_dense(rows, _):
    return min(speedup(row) for row in rows if row["group"] == MANY)


def _groups(rows, limits):
    shapes = [(m, *shape) for shape in (LARGE, SMALL) for m in (1, 16)]
    pairs = ([share_of_copy(_row(rows, *shape, group=g), limits) for g in (64, None)] for shape in shapes)
    return min(grouped / plain for grouped, plain in pairs)


TARGETS = [
    Goal("int4 8192→28672, 1 and 16 rows, share of copy", 0.88, _bandwidth),
    Goal("int4 6144→2048, 16 rows, over XLA and PyTorch", 2, functools.partial(_over_both_peers, 16)),
    Goal("int4 6144→2048, 1 row, over XLA and PyTorch", 1.5, functools.partial(_over_both_peers, 1)),
    Goal("int4 from 512 rows, over our bfloat16 GEMM, worst", 0.85, _over_dense),
    Goal("int4 bytes a second, groups of 64 over none, worst", 1, _groups),
]
