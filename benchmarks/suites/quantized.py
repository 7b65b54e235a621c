"""`xt.matmul` with quantised weights: few rows against XLA and PyTorch, many against our bfloat16 product."""

import functools
import importlib.util
import math

import jax
import jax.numpy as jnp

import xtrain_jax as xt
from benchmarks import torch_int4
from benchmarks.case import Case, Target, normal, share_of_copy, speedup
from pallas_kernels.gemm import codes

FEW, MANY = "Quantised weights, few rows, not in cache", "Quantised weights, many rows"
SMALL, LARGE = (6144, 2048), (8192, 28672)
ROTATED_BYTES = 2**27  # well over the L2 cache
DENSE = "our bfloat16"


def _name(rows, k, n, bits=4, group=None):
    return f"int{bits} {rows}×{k}×{n}" + (f", groups of {group}" if group else "")


def _weights(k, n, bits, group):
    return xt.quantize(normal(1, (k, n), scale=0.02), bits=bits, group_size=group)


def _reference(x, w, *_, transposed=False):
    matrix = w.dequantize()
    return jnp.matmul(x.astype(jnp.float32), matrix.T if transposed else matrix, precision="highest")


def _xla(x, integers, scales):
    """`integers` are `[n, k]`. XLA fuses their conversion into its own product."""
    w = integers.astype(x.dtype)
    if len(scales) == 1:
        return (x @ w.T * scales).astype(x.dtype)
    return x @ (w.reshape(len(w), len(scales), -1) * scales.T[..., None].astype(x.dtype)).reshape(w.shape).T


def few_rows(rows, k, n, bits=4, group=None):
    copies = max(2, ROTATED_BYTES // (k * n * bits // 8))

    def inputs():
        w = _weights(k, n, bits, group)
        return normal(0, (rows, k)), w, codes.unpack(w.codes).T.astype(f"int{bits}")

    def rotated(*args):
        return [jax.device_put(args, may_alias=False) for _ in range(copies)]

    with_torch = (bits, group) == (4, None) and importlib.util.find_spec("torch")
    return Case(
        _name(rows, k, n, bits, group),
        inputs,
        {
            "ours": lambda *sets: [xt.matmul(*operands) for operands in sets],
            "XLA": lambda *sets: [_xla(*operands) for operands in sets],
        },
        tolerance=5e-3,
        reference=_reference,
        bytes=k * n * bits // 8 + 4 * n * (k // (group or k)),
        prepare={"ours": lambda x, w, _: rotated(x, w), "XLA": lambda x, w, q: rotated(x, q, w.scales)},
        compare=dict.fromkeys(["ours", "XLA"], lambda products: products[-1]),
        foreign={"PyTorch": functools.partial(torch_int4.start, rows, k, n, copies)} if with_torch else {},
        repeats=copies,
        group=FEW,
    )


def many_rows(rows, k, n, bits=4, group=64, transposed=False):
    def inputs():
        w = _weights(k, n, bits, group)
        return normal(0, (rows, n if transposed else k)), w, w.dequantize(jnp.bfloat16)

    return Case(
        _name(rows, k, n, bits, group) + ", gradient in x" * transposed,
        inputs,
        {
            "ours": lambda x, w, _: xt.matmul(x, w, transpose_b=transposed),
            DENSE: lambda x, _, w: xt.matmul(x, w, transpose_b=transposed),
        },
        tolerance=5e-3,
        reference=functools.partial(_reference, transposed=transposed),
        flops=2 * rows * k * n,
        group=MANY,
    )


def cases():
    for shape in LARGE, SMALL:
        yield from (few_rows(rows, *shape, group=group) for group in (None, 64) for rows in (1, 16))
    yield few_rows(16, *LARGE, bits=8)
    yield from (many_rows(rows, *LARGE) for rows in (64, 512, 4096))
    yield from (many_rows(rows, *SMALL) for rows in (512, 4096))
    yield many_rows(4096, *LARGE, transposed=True)


def _row(rows, *shape, **options):
    return next(row for row in rows if row["name"] == _name(*shape, **options))


def _bandwidth(rows, limits):
    return min(share_of_copy(_row(rows, m, *LARGE), limits) for m in (1, 16))


def _over_both_peers(m, rows, _):
    row = _row(rows, m, *SMALL)
    return speedup(row) if "PyTorch" in row["us"] else math.nan


def _over_dense(rows, _):
    return min(speedup(row) for row in rows if row["group"] == MANY and " 64×" not in row["name"])


def _groups(rows, limits):
    shapes = [(m, *shape) for shape in (LARGE, SMALL) for m in (1, 16)]
    pairs = ([share_of_copy(_row(rows, *shape, group=g), limits) for g in (64, None)] for shape in shapes)
    return min(grouped / plain for grouped, plain in pairs)


TARGETS = [
    Target("int4 8192→28672, 1 and 16 rows, share of copy", 0.88, _bandwidth),
    Target("int4 6144→2048, 16 rows, over XLA and PyTorch", 2, functools.partial(_over_both_peers, 16)),
    Target("int4 6144→2048, 1 row, over XLA and PyTorch", 1.5, functools.partial(_over_both_peers, 1)),
    Target("int4 from 512 rows, over our bfloat16 product, worst", 0.85, _over_dense),
    Target("int4 bytes a second, groups of 64 over none, worst", 1, _groups),
]
