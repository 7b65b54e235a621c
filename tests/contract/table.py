"""The table of ops. An entry here holds an op to the whole contract."""

import functools
import math

import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from tests.contract import textbook
from tests.contract.entry import Arg, Entry
from tests.support.hardware import KERNEL_ROUTE

CLIPPING = dict(max_norm=0.25, pre_scale=0.5)
ADAMW = dict(learning_rate=0.3, b1=0.8, b2=0.9, weight_decay=0.1)


def fourth_adamw_step(param, grad, mu, nu):
    optimizer = xt.adamw(**ADAMW)
    state = optimizer.init(param)._replace(count=jnp.int32(3), mu=mu, nu=nu)
    param, state = optimizer.step(param, grad, state)
    return param, state.mu, state.nu


def matmul_by_quantized(a, nibbles):
    return xt.matmul(a, xt.quantize(textbook.exact_in_int4(nibbles), bits=4, group_size=64))


def positive(x):
    return abs(x) + 0.5


def small(x):
    """Keeps logits near 1, where 16 bits still resolve them, even if all inputs are positive."""
    signs = np.broadcast_to((-1) ** np.arange(x.shape[-1]), x.shape)
    return x * signs / max(x.shape[-1], 1) ** 0.5


def per_input(w):
    return w / max(w.shape[-2], 1) ** 0.5


def rows_never_read(fill, table, ids):
    return np.where(np.isin(np.arange(len(table)), ids)[:, None], table, fill), ids


def rows_out_of_range(fill, x, rows, values):
    dropped = rows % 2 == 0
    return x, np.where(dropped, len(x), rows), np.where(dropped[..., None], fill, values)


def past_kv_lengths(fill, q, k, v, kv_lengths):
    valid = (np.arange(k.shape[-3]) < kv_lengths[..., None])[..., None, None]
    return q, np.where(valid, k, fill), np.where(valid, v, fill), kv_lengths


def ignored_tokens(fill, x, table, labels, weights):
    ignored = labels % 2 == 0
    return np.where(ignored[..., None], fill, x), table, np.where(ignored, -100, labels), weights


def tokens_of_no_weight(fill, x, table, teacher_x, teacher_table, weights):
    ignored = weights == weights.max()
    x, teacher_x = (np.where(ignored[..., None], fill, y) for y in (x, teacher_x))
    return x, table, teacher_x, teacher_table, np.where(ignored, 0, weights)


def past_lengths(count):
    """For an op whose first `count` arguments are `[*batch, seq, ...]`, and whose last is the lengths."""

    def padding(fill, *args):
        valid = np.arange(args[-2].shape[-1]) < args[-1][..., None]
        return *(np.where(valid.T, x.T, fill).T for x in args[:count]), *args[count:]

    return padding


def with_state(op, **options):
    def function(*args):
        return op(*args[:-3], initial_state=args[-3], segment_ids=args[-2], lengths=args[-1], **options)

    return function


def grouped_matmul_of_any_rows(x, w, group_sizes):
    y = xt.grouped_matmul(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), w, group_sizes)
    return y.reshape(*x.shape[:-1], y.shape[-1])


def rows_past_the_groups(fill, x, w, group_sizes):
    first_alone = np.int32(np.arange(len(w)) == 0)
    used = np.arange(math.prod(x.shape[:-1])).reshape(*x.shape[:-1], 1) == 0
    return np.where(used, x, fill), np.where(first_alone[:, None, None], w, fill), first_alone


def slots_with_no_expert(fill, x, ids, weights, *matrices):
    ids = np.where(ids == ids.max(), -1, ids)
    chosen = np.isin(np.arange(len(matrices[0])), ids)[:, None, None]
    return x, ids, np.where(ids < 0, fill, weights), *(np.where(chosen, w, fill) for w in matrices)


X, WEIGHT = Arg("x", "... d"), Arg("weight", "d")
POSITIONS = Arg("positions", "... s", below=5000)
DOCUMENTS = Arg("segment_ids", "... t", below=2), Arg("lengths", "...", below="t+1")
LEAVES = (Arg("tree", "... d"), Arg("tree", "f"))


def on_both(call):
    """An entry's function and its textbook formula, from one call on either module."""
    return functools.partial(call, xt), functools.partial(call, textbook)


def programmed_attention(ops, q, k, v, bias, sinks):
    return ops.attention(
        *(q, k, v),
        bias=bias,
        sinks=sinks,
        score_mod=lambda score, batch, head, query, key: jnp.sin(score) * jnp.asarray(sinks)[head],
        mask_mod=lambda batch, head, query, key: (head + query + key) % 3 > 0,
    )


OPS = [
    Entry(
        "matmul", xt.matmul, jnp.matmul, (Arg("a", "... d"), Arg("b", "d f")), tensor_cores=True, split="f"
    ),
    Entry(
        "matmul, transposed",
        *on_both(lambda ops, a, b: ops.matmul(a, b, transpose_a=True, transpose_b=True)),
        (Arg("a", "... t s"), Arg("b", "f t")),
        tensor_cores=True,
        split="s",
    ),
    Entry(
        "quantize",
        matmul_by_quantized,
        lambda a, nibbles: a @ textbook.exact_in_int4(nibbles).astype(a.dtype),
        (Arg("a", "... d"), Arg("b", "d f", below=16)),
        float64=False,
        in_blocks="df",
        tensor_cores=True,
    ),
    Entry(
        "orthogonalize",
        *on_both(lambda ops, x: ops.orthogonalize(x, ns_coeffs=(1.875, -1.25, 0.375), ns_steps=3)),
        (Arg("x", "... d f"),),
        kernels="forward",
        sixteen_bits={},
        tensor_cores=True,
        gathers="df",
    ),
    Entry("rms_norm", xt.rms_norm, textbook.rms_norm, (X, WEIGHT)),
    Entry("add_rms_norm", xt.add_rms_norm, textbook.add_rms_norm, (X, Arg("residual", "... d"), WEIGHT)),
    Entry(
        "gated_rms_norm",
        xt.gated_rms_norm,
        textbook.gated_rms_norm,
        (X, Arg("gate", "... d"), WEIGHT),
        interpreted=False,
    ),
    Entry("layer_norm", xt.layer_norm, textbook.layer_norm, (X, WEIGHT, Arg("bias", "d"))),
    Entry("rope", xt.rope, textbook.rope, (Arg("x", "... s h 2e"), POSITIONS), split="h"),
    Entry(
        "rope_qkv",
        *on_both(lambda ops, x, positions: ops.rope_qkv(x, positions, kv_heads=1)),
        (Arg("x", "... s h+2 2e"), POSITIONS),
        split="s",
        gathers="h",
        nonempty="h",
    ),
    Entry(
        "silu_mul",
        xt.silu_mul,
        textbook.silu_mul,
        (Arg("gate", "... d"), Arg("up", "... d"), Arg("residual", "... d")),
        split="d",
    ),
    Entry(
        "silu_mul, packed",
        xt.silu_mul,
        textbook.silu_mul,
        (Arg("gate", "... 2d"),),
    ),
    Entry(
        "embed",
        xt.embed,
        textbook.embed,
        (Arg("table", "v d"), Arg("ids", "...", below="v")),
        split="d",
        nonempty="v",
        padding=rows_never_read,
    ),
    Entry(
        "rows_add",
        xt.rows_add,
        textbook.rows_add,
        (Arg("x", "v d"), Arg("rows", "...", below="v"), Arg("values", "... d")),
        rowwise=False,
        split="d",
        in_place=0,
        padding=rows_out_of_range,
    ),
    Entry(
        "attention",
        *on_both(
            lambda ops, q, k, v, kv_lengths: ops.attention(q, k, v, is_causal=True, kv_lengths=kv_lengths)
        ),
        (
            Arg("q", "... s 2h e"),
            Arg("k", "... t h e"),
            Arg("v", "... t h e"),
            Arg("kv_lengths", "...", below="t+1"),
        ),
        sixteen_bits={},
        split="h",
        nonempty="h",
        padding=past_kv_lengths,
    ),
    Entry(
        "attention, programmed",
        *on_both(programmed_attention),
        (
            Arg("q", "... s 2h e"),
            Arg("k", "... t h e"),
            Arg("v", "... t h e"),
            Arg("bias", "... 2h s t"),
            Arg("sinks", "2h"),
        ),
        sixteen_bits={},
        split="h",
        nonempty="h",
    ),
    Entry(
        "decode_attention",
        xt.decode_attention,
        textbook.decode_attention,
        (
            Arg("q", "... 2h e"),
            *(Arg(name, "... h e") for name in ("k", "v")),
            *(Arg(name, "... h t e") for name in ("keys", "values")),
            Arg("lengths", "...", below="t"),
        ),
        kernels="forward",
        sixteen_bits={},
        split="h",
        gathers="te",
        nonempty="ht",
    ),
    Entry(
        "gated_delta_rule",
        with_state(xt.gated_delta_rule, normalize_qk=True),
        textbook.gated_delta_rule,
        (
            *(Arg(name, "... t h e") for name in ("q", "k")),
            Arg("v", "... t 2h s"),
            Arg("g", "... t 2h", wide=True, domain=lambda x: -x * x / 8),
            Arg("beta", "... t 2h", domain=lambda x: 1 / (1 + x * x)),
            Arg("initial_state", "... 2h e s", wide=True),
            *DOCUMENTS,
        ),
        sixteen_bits={},
        tensor_cores=True,
        split="h",
        gathers="e",
        nonempty="h",
        padding=past_lengths(5),
    ),
    Entry(
        "causal_conv",
        with_state(xt.causal_conv),
        textbook.causal_conv,
        (
            Arg("x", "... t d"),
            Arg("weight", "h+1 d"),
            Arg("bias", "d"),
            Arg("initial_state", "... h d"),
            *DOCUMENTS,
        ),
        interpreted=False,
        split="d",
        odd="h",
        padding=past_lengths(1),
    ),
    Entry(
        "linear_cross_entropy",
        *on_both(lambda ops, *args: ops.linear_cross_entropy(*args[:3], weights=args[3])),
        (
            X,
            Arg("table", "v d", domain=small),
            Arg("labels", "...", below="v"),
            Arg("weights", "...", domain=positive),
        ),
        kernels="forward",
        sixteen_bits={"v": 11},
        rowwise=False,
        split="v",
        gathers="d",
        nonempty="v",
        padding=ignored_tokens,
    ),
    Entry(
        "linear_kl_divergence",
        *on_both(lambda ops, *args: ops.linear_kl_divergence(*args[:4], weights=args[4])),
        (
            X,
            Arg("table", "v d", domain=small),
            Arg("teacher_x", "... d+2"),
            Arg("teacher_table", "v d+2", domain=small),
            Arg("weights", "...", domain=positive),
        ),
        kernels="forward",
        sixteen_bits={"v": 11},
        tensor_cores=True,
        rowwise=False,
        split="v",
        gathers="d",
        nonempty="v",
        padding=tokens_of_no_weight,
    ),
    Entry(
        "linear",
        *on_both(lambda ops, x, w, bias, residual: ops.linear(x, w, bias, residual=residual)),
        (X, Arg("w", "d f"), Arg("bias", "f"), Arg("residual", "... f")),
        sixteen_bits={"d": 8, "f": 16},
        tensor_cores=True,
        split="f",
    ),
    Entry(
        "norm_mlp",
        xt.norm_mlp,
        textbook.norm_mlp,
        (
            X,
            Arg("norm_weight", "d"),
            Arg("gate_up", "d 2f", domain=per_input),
            Arg("down", "f d", domain=per_input),
        ),
        sixteen_bits={"d": 16, "f": 8},
        tensor_cores=True,
        split="d",
    ),
    Entry(
        "norm_qkv",
        *on_both(lambda ops, *args: ops.norm_qkv(*args, heads=1, kv_heads=1)),
        (Arg("x", "... s d"), Arg("norm_weight", "d"), Arg("w", "d 6e", domain=per_input), POSITIONS),
        sixteen_bits={"d": 16, "e": 32},
        tensor_cores=True,
        split="s",
    ),
    Entry(
        "accumulate_gradient",
        xt.accumulate_gradient,
        textbook.accumulate_gradient,
        (Arg("total", "d f", wide=True), X, Arg("dy", "... f")),
        sixteen_bits={"d": 8, "f": 16},
        tensor_cores=True,
        rowwise=False,
        split="f",
        in_place=0,
    ),
    Entry(
        "grouped_matmul",
        grouped_matmul_of_any_rows,
        textbook.grouped_matmul,
        (X, Arg("w", "s d f"), Arg("group_sizes", "s", below="t")),
        sixteen_bits={"d": 8, "f": 8},
        rowwise=False,
        split="f",
        padding=rows_past_the_groups,
    ),
    Entry(
        "moe",
        xt.moe,
        textbook.moe,
        (
            X,
            Arg("expert_ids", "... h", below="s"),
            Arg("expert_weights", "... h", wide=True),
            *(Arg(name, "s d f", domain=per_input) for name in ("w_gate", "w_up")),
            Arg("w_down", "s f d", domain=per_input),
        ),
        sixteen_bits={"h": 2},
        tensor_cores=True,
        split="f",
        gathers="d",
        padding=slots_with_no_expert,
    ),
    Entry(
        "global_norm",
        *on_both(lambda ops, *tree: ops.global_norm(tree)),
        LEAVES,
        rowwise=False,
        split="d",
    ),
    Entry(
        "clip_by_global_norm",
        *on_both(lambda ops, *tree: ops.clip_by_global_norm(tree, **CLIPPING)),
        LEAVES,
        rowwise=False,
        split="d",
        in_place=0,
    ),
    Entry(
        "adamw",
        fourth_adamw_step,
        functools.partial(textbook.adamw, step=4, **ADAMW),
        (
            Arg("params", "... d"),
            Arg("grads", "... d"),
            Arg("state", "... d", wide=True),
            Arg("state", "... d", wide=True, domain=positive),
        ),
        kernels="forward",
        split="d",
        in_place=0,
    ),
]

PACKAGES = ("xtrain_jax.ops.", "xtrain_jax.weights.", "xtrain_jax.dispatch.", "xtrain_jax.optim.")
PUBLIC_OPS = sorted(
    {
        name
        for name, value in vars(xt).items()
        if callable(value) and not isinstance(value, type) and value.__module__.startswith(PACKAGES)
    }
    - {"architecture", "explain", "implementation", "without_codes"}
)
WITH_KERNELS = [op for op in OPS if op.has_kernels]
ANY_DTYPE = [op for op in WITH_KERNELS if op.sixteen_bits is None]


def routes_of(op, *, always=False):
    """XLA, and the kernels if they take any dtype. Only tests that ask `always` get the dearest cases.

    Those are the kernels of an op's second entry, which it shares with the first, and the XLA route on a
    GPU, which differs from the CPU's in its numbers alone.
    """
    xla = always or KERNEL_ROUTE == "interpret" or op not in ANY_DTYPE
    is_dear = "," in op.name or (KERNEL_ROUTE == "interpret" and not op.interpreted)
    kernels = op in ANY_DTYPE and (always or not is_dear)
    return ["xla"] * xla + [KERNEL_ROUTE] * kernels


def on_each_route(where=lambda op: True, *, always=False, must=False):
    """Gives a test its `op` and `route`. With `must`, its real kernels run first on a GPU.

    For an op with no kernel, a test is slow unless it asks `always`.
    """

    def marks(op, route):
        is_slow = not (always or op.has_kernels)
        return [pytest.mark.must] * (must and route == "pallas") + [pytest.mark.slow] * is_slow

    cases = [
        pytest.param(op, route, marks=marks(op, route))
        for op in filter(where, OPS)
        for route in routes_of(op, always=always)
    ]
    return pytest.mark.parametrize(("op", "route"), cases, indirect=["route"])
