"""Random calls of the row-wise ops, the scatters and the optimizer."""

import math

import jax.numpy as jnp

import xtrain_jax as xt
from tests.contract import textbook
from tests.contract.random_calls.draw import VOCABULARIES, Form, call


def rows_and_width(draw):
    """Some rows are wider than a block holds."""
    return *draw.rows(40), draw.one_of(draw.width(small=600), draw.size(600, 2**17))


def norm(name, draw, *, arrays=1, vectors=1):
    shape = rows_and_width(draw)
    rows = (draw.normal(*shape, mean=draw.one_of(0, 1)) for _ in range(arrays))
    gains = (draw.vector(shape[-1], mean=1.0) for _ in range(vectors))
    return call(name, *rows, *gains, eps=draw.maybe(0.1), dtype=draw.maybe(draw.dtype, 0.5))


def rms_norm(draw):
    return norm("rms_norm", draw)


def add_rms_norm(draw):
    return norm("add_rms_norm", draw, arrays=2)


def gated_rms_norm(draw):
    return norm("gated_rms_norm", draw, arrays=2)


def layer_norm(draw):
    return norm("layer_norm", draw, vectors=draw.randint(1, 2))


def rotation(name, draw, heads, **options):
    rows, pairs = draw.rows(20) or (1,), draw.head_size(2) // 2 or 1
    before, after = (draw.maybe(draw.size(64, 128), 0.25) or 0 for _ in range(2))
    return call(
        name,
        draw.normal(*rows, heads, before + 2 * pairs + after),
        draw.integers(*draw.broadcast(*rows[-draw.randint(1, 3) :]), below=draw.one_of(100, 5000)),
        theta=draw.maybe(5e5),
        pairing=draw.maybe(draw.one_of("interleaved", "interleaved_to_half"), 0.5),
        rotary_dim=2 * pairs if after else None,
        offset=before,
        **options,
    )


def rope(draw):
    return rotation("rope", draw, draw.size(4, 128))


def rope_qkv(draw):
    heads, kv_heads = draw.heads()
    return rotation("rope_qkv", draw, heads + 2 * kv_heads, kv_heads=kv_heads)


def silu_mul(draw):
    *rows, d = rows_and_width(draw)
    if draw.chance(0.4):
        return call("silu_mul", draw.normal(*rows, 2 * d))
    return call("silu_mul", *(draw.normal(*rows, d) for _ in range(draw.randint(2, 3))))


def table_and_rows(draw):
    rows, count = draw.rows(70, 2**17), draw.size(200, 2**18, real=VOCABULARIES, least=1)
    draw.budget(*rows, count)
    table = draw.normal(count, draw.width(small=300))
    draw.budget(*rows, table.shape[1])
    return table, rows, count


def embed(draw):
    table, rows, count = table_and_rows(draw)
    return call("embed", table, draw.integers(*rows, low=draw.one_of(0, -count), below=count))


def rows_add(draw):
    table, rows, count = table_and_rows(draw)
    ids = draw.integers(*rows, low=draw.one_of(0, -count - 2), below=count + draw.one_of(0, 2))
    values = draw.normal(*rows, table.shape[1], dtype=draw.one_of(draw.dtype, draw.wide))
    return call("rows_add", table, ids, values)


def leaf_shapes(draw):
    """On a GPU, sometimes more leaves than one launch takes."""
    count = draw.size(3, 100, least=1)
    most = 4096 if count < 10 else 512
    shapes = [tuple(draw.size(130, most) for _ in range(draw.one_of(0, 1, 2, 2))) for _ in range(count)]
    draw.budget(sum(map(math.prod, shapes)))
    return shapes


def leaves(draw):
    return tuple(draw.normal(*x, dtype=draw.one_of(draw.dtype, draw.wide)) for x in leaf_shapes(draw))


def global_norm(draw):
    draw.precision = draw.wide
    return call("global_norm", leaves(draw))


def clip_by_global_norm(draw):
    draw.precision = draw.wide
    return call("clip_by_global_norm", leaves(draw), draw.one_of(0.5, 30.0, 1e6), pre_scale=draw.maybe(0.5))


def adamw_step(params, grads, mu, nu, *, step, **options):
    optimizer = xt.adamw(**options, mu_dtype=mu[0].dtype, nu_dtype=nu[0].dtype)
    state = optimizer.init(params)._replace(count=jnp.int32(step - 1), mu=mu, nu=nu)
    params, state = optimizer.step(params, grads, state)
    return params, state.mu, state.nu, state.compute_params


def textbook_step(
    params, grads, mu, nu, *, mask, weight_decay, max_grad_norm=None, compute_dtype=None, fp8=None, **options
):
    grads = textbook.clip_by_global_norm(grads, max_grad_norm)[0] if max_grad_norm else grads
    each = zip(params, grads, mu, nu, mask, strict=True)
    stepped = (textbook.adamw(*x, weight_decay=weight_decay * decays, **options) for *x, decays in each)
    params, mu, nu = zip(*stepped, strict=True)
    return params, mu, nu, params if compute_dtype else None


def adamw(draw):
    shapes, draw.precision, draw.has_gradients = leaf_shapes(draw), draw.wide, False
    compute_dtype = draw.maybe("bfloat16", 0.5) if draw.dtype == "float32" else None
    if has_codes := compute_dtype and draw.chance(0.5):
        shapes = [tuple(-(-size // 16) * 16 for size in x) for x in shapes]
    grads, mu, nu = (draw.one_of(draw.wide, draw.wide, x) for x in (draw.dtype, "bfloat16", "bfloat16"))
    return call(
        Form(adamw_step, textbook_step, ()),
        *(tuple(draw.normal(*x, dtype=dtype) for x in shapes) for dtype in (draw.dtype, grads, mu)),
        tuple(draw.normal(*x, dtype=nu, then=lambda x: x * x + 0.1) for x in shapes),
        **dict(step=draw.one_of(1, 2, 1000), learning_rate=0.3, b1=0.8, b2=0.9, weight_decay=0.5),
        mask=tuple(draw.chance(0.7) for _ in shapes),
        eps=draw.maybe(0.1),
        eps_root=draw.maybe(0.1),
        nesterov=draw.maybe(True),
        max_grad_norm=draw.maybe(draw.one_of(3.0, 1e6), 0.5),
        compute_dtype=compute_dtype,
        fp8=tuple(len(x) == 2 and all(x) for x in shapes) if has_codes else None,
    )
