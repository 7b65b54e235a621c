"""`xt.orthogonalize`, beside the same quintics applied to the singular values in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from tests.support.hardware import ON_HOPPER
from xtrain_jax.ops.orthogonalize import CublasOrthogonalize

ROWS, COLUMNS = (570, 1531) if ON_HOPPER else (27, 45)
STANDARD = [(3.4445, -4.7750, 2.0315)] * 5


def by_svd(x, quintics=STANDARD):
    u, s, vt = np.linalg.svd(np.asarray(x, np.float64), full_matrices=False)
    s /= np.linalg.norm(s, axis=-1, keepdims=True) + 1e-8
    for a, b, c in quintics:
        s = a * s + b * s**3 + c * s**5
    return u * s[..., None, :] @ vt


def with_singular_values(values, rows=ROWS, columns=COLUMNS):
    random = np.random.default_rng(0)
    u, v = (np.linalg.qr(random.standard_normal((size, len(values))))[0] for size in (rows, columns))
    return u * values @ v.T


def errors(got, want):
    return np.linalg.norm(np.asarray(got, np.float64) - want, axis=(-2, -1)) / np.linalg.norm(
        want, axis=(-2, -1)
    )


@functools.cache
def awkward():
    noise, ranks = np.random.default_rng(1).standard_normal((ROWS, COLUMNS)), np.arange(1, ROWS + 1)
    one_entry = np.zeros_like(noise)
    one_entry[3, 5] = 1
    return dict(
        noise=noise,
        power_law=with_singular_values(1 / ranks),
        huge=1e30 * noise,
        ill_conditioned=with_singular_values(np.logspace(0, -8, ROWS)),
        rank_one=with_singular_values(np.ones(1)),
        constant=np.ones_like(noise),
        one_entry=one_entry,
        tiny=1e-30 * noise,
        zero=0 * noise,
    )


@pytest.mark.must
@pytest.mark.parametrize("tall", [False, pytest.param(True, marks=[pytest.mark.slow_interpreted])])
def test_awkward_matrices_stay_bounded_and_the_others_are_accurate(route, tall):
    x = jnp.asarray(np.stack([x.T if tall else x for x in awkward().values()]), jnp.bfloat16)
    got = np.asarray(xt.orthogonalize(x), np.float64)
    assert np.linalg.matrix_norm(got, ord=2).max() < 1.25  # The quintic's own maximum is 1.2.
    assert errors(got[:3], by_svd(x[:3])).max() < 0.02
    assert abs(got[-2]).max() < 1e-15
    assert not got[-1].any()


@pytest.mark.parametrize("tall", [False, True])
def test_the_gram_form_on_another_gpus_gemms_is_as_bounded_and_accurate(tall):
    x = jnp.asarray(np.stack([x.T if tall else x for x in awkward().values()]), jnp.bfloat16)
    op = CublasOrthogonalize(((3.4445, -4.7750, 2.0315),) * 5, "frobenius", 1e-8)
    with target.assume(target.A100):
        (entry,) = xt.explain(xt.orthogonalize, jax.ShapeDtypeStruct((8, 1024, 4096), x.dtype))
        got = np.asarray(jax.jit(op.kernel)(x)[0], np.float64)
    assert entry.route == "cublas" and np.linalg.matrix_norm(got, ord=2).max() < 1.25
    assert errors(got[:3], by_svd(x[:3])).max() < 0.02 and not got[-1].any()


@pytest.mark.slow_interpreted
def test_polar_express_stays_bounded_and_converges(route):
    x = jnp.asarray(np.stack(list(awkward().values())), jnp.bfloat16)
    got = np.asarray(xt.orthogonalize(x, ns_coeffs="polar_express", ns_steps=8), np.float64)
    assert np.linalg.matrix_norm(got, ord=2).max() < 1.05
    assert errors(got[0], np.matmul(*np.linalg.svd(np.float64(x[0]), full_matrices=False)[::2])) < 0.01


@pytest.mark.gpu
@pytest.mark.must
@pytest.mark.parametrize("shape", [(12, 2048, 2560), (28, 3072, 1024)])
def test_a_model_s_matrices(shape):
    x = jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32), jnp.float16)
    with xt.implementation("pallas"):
        got = xt.orthogonalize(x)
    want = xt.orthogonalize(x.astype(jnp.float32))
    assert (jnp.linalg.matrix_norm(got - want) / jnp.linalg.matrix_norm(want)).max() < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(ns_coeffs="muon"), "one of standard, dion, polar_express"),
        (dict(ns_coeffs=(1.0, 2.0)), r"shape \(3,\) or \(steps, 3\)"),
        (dict(ns_coeffs="dion", ns_steps=4), "has 5 steps, but ns_steps is 4"),
        (dict(ns_steps=0), "ns_steps must be"),
        (dict(preconditioning="nuclear"), "one of frobenius"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        xt.orthogonalize(jnp.ones((2, 2)), **options)
