"""`linear_kl_divergence`'s options against the formula in float64. The contract suite has the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels.cross_entropy import divergence
from tests.support.hardware import ON_HOPPER
from tests.support.layer_checks import errors

RANDOM = np.random.default_rng(0)
ARGS = [RANDOM.normal(size=shape) for shape in [(3, 7, 5), (11, 5), (3, 7, 8), (11, 8)]]
WEIGHTS = RANDOM.uniform(size=(3, 7)) * (np.arange(7) != 2)


def formula(x, table, teacher_x, teacher_table):
    q = jax.nn.softmax(4 * jnp.tanh(x @ table.T / 4) / 2)
    p = jax.nn.softmax(6 * jnp.tanh(teacher_x @ teacher_table.T / 6) / 2)
    return WEIGHTS * (p * jnp.log(p / q)).sum(-1)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_every_option_at_once_is_exact_in_chunks_and_blind_to_tokens_of_no_weight(x64, reduction):
    def ours(x, table, teacher_x, teacher_table):
        x, teacher_x = (y + np.where(WEIGHTS, 0, np.nan)[..., None] for y in (x, teacher_x))
        options = dict(temperature=2, soft_cap=4, teacher_soft_cap=6, chunk_tokens=4, reduction=reduction)
        return xt.linear_kl_divergence(
            x, table, teacher_x, teacher_table.T, weights=WEIGHTS, transpose_teacher_table=True, **options
        )

    def results(function):
        return jax.jit(jax.value_and_grad(lambda args: jnp.sin(function(*args)).sum()))(ARGS)

    want = results(formula if reduction == "none" else lambda *args: formula(*args).sum())
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-12), results(ours), want)


def test_the_cotangent_of_a_token_of_no_weight_may_be_infinite():
    def roots(args):
        return jnp.sqrt(xt.linear_kl_divergence(*args, weights=WEIGHTS, reduction="none")).sum()

    assert all(np.isfinite(x).all() for x in jax.jit(jax.grad(roots))(ARGS))


def test_in_float16_a_teacher_far_from_its_student_has_its_gradients():
    args = [np.float16(x) for x in ([[1]], [[0], [-30]], [[1]], [[0], [0.125]])]
    gradients = jax.jit(jax.grad(xt.linear_kl_divergence, range(4)))
    for got, want in zip(gradients(*args), gradients(*map(np.float32, args)), strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-3)


def heads(tokens, vocab, widths, size):
    """Logits with a standard deviation of `size`."""
    rng = np.random.default_rng(1)
    drawn = (
        rng.normal(size=(rows, d)) * (size / d**0.5) ** i
        for d in widths
        for i, rows in enumerate((tokens, vocab))
    )
    return [x.astype(jnp.bfloat16) for x in drawn]


@pytest.mark.slow_interpreted
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (3, dict(chunk_tokens=2048 if ON_HOPPER else 16)),
        (40, dict(reduction="none", temperature=2.0, soft_cap=90.0, teacher_soft_cap=50.0)),
    ],
)
def test_the_fused_kernels_lose_no_more_than_the_gradients_roundings(
    kernel_route, monkeypatch, size, options
):
    if not ON_HOPPER:
        monkeypatch.setattr(divergence, "MIN_ROWS", 8)  # so that the teacher takes a chunk in two pieces
    args = heads(*((4096, 5003, (264, 100)) if ON_HOPPER else (30, 300, (24, 20))), size)

    def results(*args):
        value, pull_back = jax.vjp(
            lambda *student: xt.linear_kl_divergence(*student, *args[2:], **options), *args[:2]
        )
        return value, *pull_back(jnp.cos(jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape))

    got = jax.jit(results)(*args)
    with jax.enable_x64(), xt.implementation("xla"):
        want = jax.tree.map(np.asarray, jax.jit(results)(*(x.astype(np.float64) for x in args)))
    value, *gradients = errors(got, want).values()
    assert value < 5e-4 and max(gradients) < 4e-3


@pytest.mark.slow_interpreted
def test_a_student_that_is_its_teacher_has_no_divergence(kernel_route):
    args = heads(*((1500, 5003) if ON_HOPPER else (5, 70)), (16,), 5)
    assert abs(xt.linear_kl_divergence(*args, *args, reduction="none")).max() < 1e-6


def test_memory_is_far_below_that_of_all_logits():
    tokens, vocab = 16384, 32768
    args = [jax.ShapeDtypeStruct((rows, d), "float32") for d in (16, 32) for rows in (tokens, vocab)]
    compiled = jax.jit(jax.grad(xt.linear_kl_divergence, (0, 1))).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens * vocab


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(teacher_table=ARGS[3][:9]), r"the 11 classes of table; got \[9, 8\]"),
        (dict(teacher_x=ARGS[2][:2]), r"the tokens of x; got \[2, 7, 8\]"),
        (dict(teacher_table=ARGS[3].T), "Pass transpose_teacher_table=True"),
        (dict(temperature=0), "temperature must be positive"),
        (dict(teacher_soft_cap=-1), "teacher_soft_cap must be positive"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        xt.linear_kl_divergence(*ARGS[:2], **dict(teacher_x=ARGS[2], teacher_table=ARGS[3]) | change)
