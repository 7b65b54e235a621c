"""`xt.matmul` in bfloat16 against cuBLAS, on every GEMM in the training steps of three models."""

import functools
import statistics

import jax.numpy as jnp

import xtrain_jax as xt
from benchmarks.harness.case import Case, Goal, normal, speedup, with_flags

# Without this XLA may pick a Triton kernel of its own, and the peer would not be cuBLAS.
CUBLAS = with_flags(xla_gpu_enable_triton_gemm=False)

WEIGHTS = ("qkv", "out", "gate_up", "down", "head")
# Tokens a step, and the [k, n] of each weight. The head is the embedding table, so it is stored [n, k].
MODELS = {
    "smol-135m": (32768, [(576, 960), (576, 576), (576, 3072), (1536, 576), (576, 49152)]),
    "qwen3-0.6b": (16384, [(1024, 4096), (2048, 1024), (1024, 6144), (3072, 1024), (1024, 151936)]),
    "llama-1b": (16384, [(2048, 3072), (2048, 2048), (2048, 16384), (8192, 2048), (2048, 128256)]),
}


def operands(m, k, n, transposed=(False, False), dtype=jnp.bfloat16):
    shapes = (k, m) if transposed[0] else (m, k), (n, k) if transposed[1] else (k, n)
    return normal(0, shapes[0], dtype), normal(1, shapes[1], dtype)


def ours(transposed=(False, False), **options):
    return lambda a, b: xt.matmul(a, b, transpose_a=transposed[0], transpose_b=transposed[1], **options)


def plain(transposed=(False, False), **options):
    return lambda a, b: jnp.matmul(a.T if transposed[0] else a, b.T if transposed[1] else b, **options)


def gemms():
    """The name, `(m, k, n)` and transposes of each forward GEMM and its two gradients."""
    for model, (tokens, weights) in MODELS.items():
        for weight, (k, n) in zip(WEIGHTS, weights, strict=True):
            head = weight == "head"
            yield f"{model} {weight} forward", (tokens, k, n), (False, head)
            yield f"{model} {weight} dA", (tokens, n, k), (False, not head)
            yield f"{model} {weight} dB", (n, tokens, k) if head else (k, tokens, n), (True, False)


def cases():
    for name, (m, k, n), transposed in gemms():
        yield Case(
            f"{name} {m}×{k}×{n}",
            functools.partial(operands, m, k, n, transposed),
            {"ours": ours(transposed), "cuBLAS": plain(transposed)},
            compilers={"cuBLAS": CUBLAS},
            tolerance=4e-3,  # one rounding to bfloat16 on each side
            flops=2 * m * k * n,
            group="bfloat16 GEMMs of three models",
        )


TARGETS = [
    Goal(
        "bfloat16 model GEMMs over cuBLAS, geometric mean",
        1.0,
        lambda rows, _: statistics.geometric_mean(map(speedup, rows)),
    ),
    Goal("bfloat16 model GEMMs over cuBLAS, worst shape", 0.9, lambda rows, _: min(map(speedup, rows))),
]
