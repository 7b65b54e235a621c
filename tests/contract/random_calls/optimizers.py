"""Random calls of the optimizers, and of the ops that they are made of."""

import math

import jax.numpy as jnp

import xtrain_jax as xt
from tests.contract import textbook
from tests.contract.random_calls.draw import Form, call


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


def one_step(optimizer, params, grads, mu, nu, step):
    state = optimizer.init(params)._replace(count=jnp.int32(step - 1), mu=mu, nu=nu)
    params, state = optimizer.step(params, grads, state)
    return params, state.mu, state.nu, state.compute_params


def adamw_step(params, grads, mu, nu, *, step, **options):
    optimizer = xt.adamw(**options, mu_dtype=mu[0].dtype, nu_dtype=nu[0].dtype)
    return one_step(optimizer, params, grads, mu, nu, step)


def textbook_adamw_step(
    params, grads, mu, nu, *, mask, weight_decay, max_grad_norm=None, compute_dtype=None, fp8=None, **options
):
    grads = textbook.clip_by_global_norm(grads, max_grad_norm)[0] if max_grad_norm else grads
    each = zip(params, grads, mu, nu, mask, strict=True)
    stepped = (textbook.adamw(*x, weight_decay=weight_decay * decays, **options) for *x, decays in each)
    params, mu, nu = zip(*stepped, strict=True)
    return params, mu, nu, params if compute_dtype else None


def compute_copies(draw, shapes):
    """The options for copies in the compute dtype, after the shapes, which fp8 codes round up."""
    compute_dtype = draw.maybe("bfloat16", 0.5) if draw.dtype == "float32" else None
    if not (compute_dtype and draw.chance(0.5)):
        return shapes, dict(compute_dtype=compute_dtype)
    shapes = [tuple(-(-size // 16) * 16 for size in x) for x in shapes]
    return shapes, dict(compute_dtype=compute_dtype, fp8=tuple(len(x) == 2 and all(x) for x in shapes))


def adamw(draw):
    shapes, draw.precision, draw.has_gradients = leaf_shapes(draw), draw.wide, False
    shapes, copies = compute_copies(draw, shapes)
    grads, mu, nu = (draw.one_of(draw.wide, draw.wide, x) for x in (draw.dtype, "bfloat16", "bfloat16"))
    return call(
        Form(adamw_step, textbook_adamw_step, ()),
        *(tuple(draw.normal(*x, dtype=dtype) for x in shapes) for dtype in (draw.dtype, grads, mu)),
        tuple(draw.normal(*x, dtype=nu, then=lambda x: x * x + 0.1) for x in shapes),
        **dict(step=draw.one_of(1, 2, 1000), learning_rate=0.3, b1=0.8, b2=0.9, weight_decay=0.5),
        mask=tuple(draw.chance(0.7) for _ in shapes),
        eps=draw.maybe(0.1),
        eps_root=draw.maybe(0.1),
        nesterov=draw.maybe(True),
        max_grad_norm=draw.maybe(draw.one_of(3.0, 1e6), 0.5),
        **copies,
    )


def iteration(draw):
    return dict(
        ns_coeffs=draw.one_of((3.4445, -4.7750, 2.0315), (1.875, -1.25, 0.375)),
        ns_steps=draw.randint(1, 5),
        preconditioning=draw.maybe(draw.one_of("schatten", "aol")),
    )


def orthogonalize(draw):
    draw.prefer("bfloat16", "float16")
    shape = *draw.batch(8), draw.size(200, 4096, real=(576, 1024)), draw.size(200, 8192, real=(576, 3072))
    return call("orthogonalize", draw.normal(*shape), eps=draw.maybe(3.0), **iteration(draw))


def muon_step(params, grads, mu, nu, *, step, **options):
    return one_step(xt.muon(**options, mu_dtype=mu[0].dtype), params, grads, mu, nu, step)


def textbook_muon_step(
    params,
    grads,
    mu,
    nu,
    *,
    weight_decay,
    weight_decay_mask,
    max_grad_norm=None,
    compute_dtype=None,
    fp8=None,
    **options,
):
    grads = textbook.clip_by_global_norm(grads, max_grad_norm)[0] if max_grad_norm else grads
    adam = {name[5:]: options.pop(name) for name in list(options) if name.startswith("adam_")}
    adam |= {name: options[name] for name in ("step", "nesterov", "eps") if name in options}
    stepped = (
        textbook.muon(*x, weight_decay=weight_decay * decays, **options)
        if x[0].ndim == 2
        else textbook.adamw(*x, **adam)
        for *x, decays in zip(params, grads, mu, nu, weight_decay_mask, strict=True)
    )
    params, mu, nu = zip(*stepped, strict=True)
    return params, mu, nu, params if compute_dtype else None


def muon(draw):
    """Matrices of one shape are orthogonalised as a batch. At this rate the update outweighs `p`."""
    draw.prefer("float32", "float32", "bfloat16")
    # The iteration is in float16, and each quintic amplifies the rounding errors of the last.
    draw.precision, draw.has_gradients = "float64" if draw.dtype == "float64" else "bfloat16", False
    shapes, normuon_beta = [(draw.width(least=1),)] * draw.chance(0.5), draw.maybe(0.6)
    for _ in range(draw.randint(1, 2)):
        shape = tuple(
            draw.size(130, 4096, multiple=draw.one_of(1, 8), real=(576, 1024), least=1) for _ in "io"
        )
        shapes += [shape] * draw.size(2, 40, least=1)
    draw.budget(sum(map(math.prod, shapes)))
    shapes, copies = compute_copies(draw, shapes)
    grads, mu = (draw.one_of(draw.wide, draw.wide, "bfloat16") for _ in range(2))
    nus = (x if len(x) == 1 else x[1:] if normuon_beta else () for x in shapes)
    return call(
        Form(muon_step, textbook_muon_step, ()),
        *(tuple(draw.normal(*x, dtype=dtype) for x in shapes) for dtype in (draw.dtype, grads, mu)),
        tuple(draw.normal(*x, dtype=draw.wide, then=lambda x: (x * x + 0.1) / 100) for x in nus),
        **dict(step=draw.one_of(1, 2, 1000), learning_rate=8.0, beta=0.8, weight_decay=0.05),
        **dict(adam_learning_rate=0.3, adam_b1=0.7, adam_b2=0.9, adam_weight_decay=0.5),
        adam_eps_root=draw.maybe(0.1),
        weight_decay_mask=tuple(draw.chance(0.7) for _ in shapes),
        nesterov=draw.chance(0.7),
        adaptive=draw.maybe(True, 0.15),
        consistent_rms=draw.maybe(0.2),
        normuon_beta=normuon_beta,
        max_grad_norm=draw.maybe(draw.one_of(3.0, 1e6), 0.5),
        eps=draw.maybe(0.1),
        **copies,
        **iteration(draw),
    )
