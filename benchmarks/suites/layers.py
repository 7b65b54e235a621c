"""The fused layers with their gradients, beside the same formulas in plain JAX and in our single ops."""

import functools

import jax
import jax.numpy as jnp

import xtrain_jax as xt
from benchmarks.harness.case import Case, normal, with_flags

TARGETS = []

# tokens, width, the MLP's width, heads, key heads, head size, whether q and k are normed
SHAPES = {
    "smol-135m": (32768, 576, 1536, 9, 3, 64, False),
    "qwen3-0.6b": (16384, 1024, 3072, 16, 8, 128, True),
    "llama-1b": (16384, 2048, 8192, 32, 8, 64, False),
    "a small odd shape": (3000, 896, 4864, 14, 2, 64, False),
}


def plain_norm(x, weight):
    upcast = x.astype(jnp.float32)
    return (upcast * jax.lax.rsqrt((upcast * upcast).mean(-1, keepdims=True) + 1e-5) * weight).astype(x.dtype)


def plain_rope(x, positions):
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def plain_mlp(x, weight, gate_up, down):
    gate, up = jnp.split(plain_norm(x, weight) @ gate_up, 2, -1)
    return x + (jax.nn.silu(gate) * up) @ down


def single_ops_mlp(x, weight, gate_up, down):
    return x + xt.matmul(xt.silu_mul(xt.matmul(xt.rms_norm(x, weight), gate_up)), down)


def with_gradients(function):
    """The outputs serve as their own cotangents."""

    def both(*args):
        outputs, pull_back = jax.vjp(function, *args)
        return outputs, pull_back(outputs)

    return both


def case(name, shapes, flops, contestants):
    def inputs():
        return tuple(
            normal(i, s, scale=s[0] ** -0.5 if i and len(s) == 2 else 1) for i, s in enumerate(shapes)
        )

    return Case(
        name=name,
        group="Fused layers, with gradients",
        inputs=inputs,
        contestants={who: with_gradients(function) for who, function in contestants.items()},
        compilers={"XLA and cuBLAS": with_flags(xla_gpu_enable_triton_gemm=False)},
        tolerance=2e-2,  # two chains of bfloat16 roundings
        flops=flops,
    )


def qkv_contestants(tokens, heads, kv_heads):
    def positions():
        return jnp.arange(tokens) % 2048

    def ours(x, weight, w, *norms):
        options = dict(zip(("q_norm", "k_norm"), norms, strict=False), heads=heads, kv_heads=kv_heads)
        return xt.norm_qkv(x, weight, w, positions(), **options)

    def plain(x, weight, w, *norms):
        qkv = (plain_norm(x, weight) @ w).reshape(tokens, heads + 2 * kv_heads, -1)
        *rotated, v = jnp.split(qkv, [heads, heads + kv_heads], 1)
        rotated = map(plain_norm, rotated, norms) if norms else rotated
        return (*map(functools.partial(plain_rope, positions=positions()), rotated), v), x

    return {"ours": ours, "XLA and cuBLAS": plain}


def cases():
    mlps = {"ours": xt.norm_mlp, "XLA and cuBLAS": plain_mlp, "our single ops": single_ops_mlp}
    for model, (tokens, d, f, heads, kv_heads, dim, normed) in SHAPES.items():
        stream, n = [(tokens, d), (d,)], (heads + 2 * kv_heads) * dim
        yield case(f"norm_mlp, {model}", [*stream, (d, 2 * f), (f, d)], 18 * tokens * d * f, mlps)
        shapes = [*stream, (d, n), *[(dim,)] * 2 * normed]
        yield case(f"norm_qkv, {model}", shapes, 6 * tokens * d * n, qkv_contestants(tokens, heads, kv_heads))
