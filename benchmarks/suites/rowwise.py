"""Norms, RoPE and SiLU·mul against XLA: on inputs of five times the L2 cache, and on 7 rows."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

import xtrain_jax as xt
from benchmarks.harness.case import Case, Goal, normal, share_of_copy, speedup

ELEMENTS = 2**27
FORWARD, BOTH, FEW = "Row ops, forward", "Row ops, forward and backward", "Row ops, 7 rows"
bf16, f32 = jnp.bfloat16, jnp.float32


def rms_norm(x, weight):
    y = x.astype(f32)
    return (y * lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-5) * weight[None]).astype(x.dtype)


def add_rms_norm(x, weight, residual):
    return rms_norm(x + residual, weight), x + residual


def layer_norm(x, weight, bias):
    return (jax.nn.standardize(x.astype(f32), epsilon=1e-5) * weight[None] + bias[None]).astype(x.dtype)


def rope(x, positions, offset):
    part = x[..., offset:].astype(f32)
    pairs = part.shape[-1] // 2
    angle = positions[:, None, None] * 10000.0 ** (-jnp.arange(pairs)[None, None] / pairs)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    a, b = part[..., ::2], part[..., 1::2]
    rotated = (a * cos - b * sin).astype(x.dtype), (b * cos + a * sin).astype(x.dtype)
    return jnp.concatenate([x[..., :offset], *rotated], -1)


def silu_mul(gate, up=None):
    gate, up = jnp.split(gate, 2, -1) if up is None else (gate, up)
    return jax.nn.silu(gate) * up


def with_backward(function, count):
    """`function` and the gradients of its first `count` arguments. It takes a cotangent before them."""

    def both(cotangent, *args):
        y, pull = jax.vjp(lambda *moving: function(*moving, *args[count:]), *args[:count])
        return y, pull(cotangent)

    return both


def timed(name, shape, inputs, ours, peer, *, passes, differentiated):
    """The cases of one op. `passes` counts the arrays of `shape` that move, forward and backward."""
    label = f"{name} bfloat16 {'×'.join(map(str, shape))}"
    size, case = 2 * math.prod(shape), functools.partial(Case, tolerance=1e-2)
    few = shape[0] == 7
    yield case(
        label, inputs, {"ours": ours, "XLA": peer}, bytes=passes[0] * size, group=FEW if few else FORWARD
    )

    def with_cotangent():
        args = inputs()
        return jax.tree.map(lambda y: normal(9, y.shape, y.dtype), jax.eval_shape(peer, *args)), *args

    contestants = {"ours": with_backward(ours, differentiated), "XLA": with_backward(peer, differentiated)}
    yield case(
        f"{label} with backward",
        with_cotangent,
        contestants,
        bytes=sum(passes) * size,
        group=FEW if few else BOTH,
    )


def norm_cases(name, width, rows=0):
    shape = (rows or ELEMENTS // width, width)

    def inputs():
        more = {"add_rms_norm": [(shape, bf16)], "layer_norm": [((width,), f32)]}.get(name, [])
        return (
            normal(0, shape),
            1 + normal(1, (width,), f32, 0.1),
            *(normal(2, *kind) for kind in more),
        )

    ours, peer, passes, count = {
        "rms_norm": (xt.rms_norm, rms_norm, (2, 3), 2),
        "layer_norm": (xt.layer_norm, layer_norm, (2, 3), 3),
        # The two addends share one gradient, so only one of them is asked for.
        "add_rms_norm": (
            lambda x, w, r, dtype: xt.add_rms_norm(x, r, w, dtype=dtype),
            add_rms_norm,
            (4, 4),
            2,
        ),
    }[name]
    ours = functools.partial(ours, dtype=bf16)
    return timed(name, shape, inputs, ours, peer, passes=passes, differentiated=count)


def rope_cases(name, heads, dim, ours, peer, rows=0):
    shape = (rows or ELEMENTS // (heads * dim), heads, dim)

    def inputs():
        return normal(0, shape), jnp.arange(shape[0]) % 2048

    return timed(name, shape, inputs, ours, peer, passes=(2, 2), differentiated=1)


def silu_cases(width, operands, rows=0):
    shape = (rows or ELEMENTS // width, width)

    def inputs():
        return tuple(normal(i, (shape[0], 2 * width // operands)) for i in range(operands))

    name = "silu_mul" if operands == 2 else "silu_mul of one array"
    return timed(name, shape, inputs, xt.silu_mul, silu_mul, passes=(3, 5), differentiated=operands)


def cases():
    last_64 = (
        functools.partial(xt.rope, offset=128, pairing="interleaved_to_half"),
        functools.partial(rope, offset=128),
    )
    large = [
        *(norm_cases(name, width) for name in ("rms_norm", "layer_norm") for width in (576, 16384)),
        norm_cases("layer_norm", 5120),
        norm_cases("add_rms_norm", 2048),
        rope_cases("rope of the last 64", 64, 192, *last_64),
        silu_cases(576, operands=1),
    ]
    for pair in large:
        yield from pair

    yield from norm_cases("rms_norm", 6144, rows=7)
    few = [
        norm_cases("layer_norm", 6144, rows=7),
        rope_cases("rope of the last 64", 4, 192, *last_64, rows=7),
        silu_cases(2048, operands=2, rows=7),
    ]
    yield from (forward for forward, _ in few)


def least(group, prefixes, figure):
    def worst(rows, limits):
        return min(
            figure(row, limits) for row in rows if row["group"] == group and row["name"].startswith(prefixes)
        )

    return worst


FAMILIES = {
    "RMSNorm": ("rms_norm", "add_rms_norm"),
    "LayerNorm": "layer_norm",
    "RoPE": "rope",
    "SiLU·mul": "silu",
}
TARGETS = [
    Goal(f"{family}, {claim}", goal, least(group, prefixes, figure))
    for family, prefixes in FAMILIES.items()
    for claim, goal, group, figure in (
        ("forward: least share of copy bandwidth", 0.92, FORWARD, share_of_copy),
        ("with backward: least share of copy bandwidth", 0.88, BOTH, share_of_copy),
        ("7 rows: least speed over XLA's", 1.0, FEW, lambda row, _: speedup(row)),
    )
]
