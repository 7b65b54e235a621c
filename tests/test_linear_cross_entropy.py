"""`xt.linear_cross_entropy` has no kernel yet, so these run on `auto`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt

RANDOM = np.random.default_rng(0)
X, TABLE, WEIGHTS = RANDOM.normal(size=(2, 3, 16)), RANDOM.normal(size=(11, 16)), RANDOM.uniform(size=(2, 3))
LABELS = np.array([[10, -100, 0], [4, 4, -100]])
CLASSES = np.eye(3, dtype=np.float32)  # as a table, it makes `x` the logits


def textbook(x, table, labels, weights, reduction):
    """The loss, and the gradients of its sum for `x`, `table` and `weights`, by hand in float64."""
    x, table = np.asarray(x, np.float64), np.asarray(table, np.float64)
    probabilities = np.exp(x @ table.T)
    probabilities /= probabilities.sum(-1, keepdims=True)
    one_hot, kept = np.eye(len(table))[np.maximum(labels, 0)], labels >= 0
    losses = -np.log((probabilities * one_hot).sum(-1)) * kept
    total = (weights * kept).sum() if reduction == "mean" else 1
    loss = losses * weights if reduction == "none" else (losses * weights).sum() / total
    d_logits = (probabilities - one_hot) * (weights * kept / total)[..., None]
    d_weights = (losses - loss * kept) / total if reduction == "mean" else losses
    return loss, d_logits @ table, np.einsum("btv,btd->vd", d_logits, x), d_weights


@functools.partial(jax.jit, static_argnames="reduction")
def loss_and_gradients(x, table, labels, weights=None, reduction="mean", cotangent=None):
    def loss(x, table, weights):
        return xt.linear_cross_entropy(x, table, labels, weights=weights, reduction=reduction)

    value, pull = jax.vjp(loss, x, table, weights)
    return value, *pull(jnp.ones_like(value) if cotangent is None else cotangent)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_loss_and_gradients_match_the_textbook_with_nan_in_ignored_rows(x64, reduction):
    ignored = LABELS < 0
    x, weights = np.where(ignored[..., None], np.nan, X), np.where(ignored, np.nan, WEIGHTS)
    got = loss_and_gradients(x, TABLE, LABELS, weights, reduction)
    for ours, theirs in zip(got, textbook(X, TABLE, LABELS, WEIGHTS, reduction), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


# The logits, of size 4 or so, are rounded to the dtype once.
@pytest.mark.parametrize(("dtype", "bound"), [(jnp.bfloat16, 3e-2), (jnp.float16, 4e-3), (jnp.float32, 1e-5)])
def test_narrow_inputs_give_a_float32_loss(dtype, bound):
    x, table = X.astype(dtype), TABLE.astype(dtype)
    loss = xt.linear_cross_entropy(x, table, LABELS)
    assert loss.dtype == jnp.float32
    assert float(loss) == pytest.approx(textbook(x, table, LABELS, np.ones((2, 3)), "mean")[0], abs=bound)


@pytest.mark.parametrize("labels", [[-100, -100], []], ids=["all-ignored", "no-tokens"])
def test_with_no_label_that_counts_the_loss_and_gradients_are_zero(labels):
    results = loss_and_gradients(np.ones((len(labels), 3), np.float32), CLASSES, np.array(labels, np.int32))
    assert not any(np.any(x) for x in results[:3])


def test_each_token_has_its_own_cotangent():
    logits, cotangent = np.zeros((2, 3), np.float32), np.float32([0, 2])
    _, d_logits, *_ = loss_and_gradients(logits, CLASSES, np.array([0, 1]), None, "none", cotangent)
    np.testing.assert_allclose(d_logits, [[0, 0, 0], [2 / 3, -4 / 3, 2 / 3]], atol=1e-6)


def test_a_label_out_of_range_gives_nan_and_low_or_high_logits_do_no_harm():
    logits = np.float32([-5, 1e4, 0, 0])[:, None].repeat(3, 1)
    losses = xt.linear_cross_entropy(logits, CLASSES, np.array([2, 0, 3, -1]), reduction="none")
    np.testing.assert_allclose(losses, [np.log(3), np.log(3), np.nan, np.nan], rtol=1e-6)


def test_the_ignore_index_does_not_wrap_onto_a_byte():
    loss = xt.linear_cross_entropy(
        np.zeros((1, 2), np.float32), np.zeros((256, 2), np.float32), np.uint8([156])
    )
    assert float(loss) == pytest.approx(np.log(256))


def test_tokens_split_over_devices_give_the_same_loss_and_gradients():
    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])):
        x, labels, weights = jax.device_put((np.float32(X), LABELS, np.float32(WEIGHTS)), jax.P("data"))
        got = loss_and_gradients(x, np.float32(TABLE), labels, weights)
    for ours, theirs in zip(got, textbook(X, TABLE, LABELS, WEIGHTS, "mean"), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_explain_lists_the_product_and_says_that_the_rest_is_xla():
    product, rest = xt.explain(xt.linear_cross_entropy, np.float32(X), np.float32(TABLE), LABELS)
    assert (product.op, rest.op, rest.route) == ("matmul", "cross_entropy", "xla")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(table=TABLE.T), "Transpose a table"),
        (dict(labels=LABELS[0]), r"labels .* \[2, 3\]; got int32\[3\]"),
        (dict(labels=WEIGHTS), "labels must be integers"),
        (dict(weights=np.ones(11)), r"weights .* \[2, 3\]; got \[11\]"),
        (dict(reduction="max"), "reduction must be one of 'mean', 'sum', 'none'; got 'max'"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        xt.linear_cross_entropy(**dict(x=X, table=TABLE, labels=LABELS) | change)
