"""The losses of post-training against their formulas in float64 NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from tests.support.textbook import LLAMA, random_params, textbook_logits

RANDOM = np.random.default_rng(0)
PROMPTS = np.array([[3, 1, 4, 1, 5], [9, -1, -1, -1, -1], [2, 6, 5, -1, -1]])
COMPLETIONS = np.where(
    np.arange(4) <= RANDOM.integers(4, size=(3, 2, 1)), RANDOM.integers(13, size=(3, 2, 4)), -1
)
ONE_LAYER = dataclasses.replace(LLAMA, layers=1)


def log_softmax(z):
    return z - np.log(np.exp(z).sum(-1, keepdims=True))


def assert_value_and_gradient(ours, formula, point):
    """The gradient is checked along a random direction of each array, by differences of `formula`."""
    value, grads = jax.jit(jax.value_and_grad(ours))(point)
    assert value == pytest.approx(formula(point), abs=1e-10)
    leaves, tree = jax.tree.flatten(point)
    for i, grad in enumerate(jax.tree.leaves(grads)):
        direction = np.random.default_rng(i).normal(size=grad.shape)
        moved = ([*leaves[:i], leaves[i] + h * direction, *leaves[i + 1 :]] for h in (1e-6, -1e-6))
        up, down = (formula(tree.unflatten(x)) for x in moved)
        assert np.vdot(grad, direction) == pytest.approx((up - down) / 2e-6, abs=1e-6)


def test_dpo(x64):
    policy, reference = RANDOM.normal(size=(2, 2, 9)) * 5

    def formula(policy):
        chosen, rejected = policy - reference
        return np.log1p(np.exp(-0.3 * (chosen - rejected))).sum()

    assert_value_and_gradient(lambda x: xt.dpo_loss(*x, *reference, beta=0.3).sum(), formula, policy)


@pytest.mark.parametrize("on_policy", [False, True])
def test_grpo(x64, on_policy):
    (policy, old, reference), rewards = RANDOM.normal(size=(3, 2, 4, 6)) / 3, RANDOM.normal(size=(2, 4))
    options = dict(reference_log_probs=reference, beta=0.5, epsilon_high=0.3)
    options |= {} if on_policy else dict(old_log_probs=old)

    def formula(x):
        a = ((rewards.T - rewards.mean(1)) / (rewards.std(1, ddof=1) + 1e-4)).T[..., None]
        r, q = np.exp(x - (policy if on_policy else old)), np.exp(reference - x)
        gain = np.where(a > 0, np.minimum(r, 1.3), np.maximum(r, 0.8)) * a
        return (0.5 * r * (q - np.log(q) - 1) - gain).sum()

    assert_value_and_gradient(
        lambda x: xt.grpo_loss(x, xt.group_advantages(rewards), **options).sum(), formula, policy
    )


@pytest.mark.parametrize("bounds", [dict(epsilon=0.0), dict(epsilon_high=0.0)])
def test_a_ratio_at_its_bound_has_its_whole_gradient(bounds):
    loss = jax.jit(jax.grad(lambda x: xt.grpo_loss(x, np.float32([2, -3]), **bounds).sum()))
    assert loss(np.zeros((2, 1))).tolist() == [[-2], [3]]


def test_a_clipped_ratio_may_overflow():
    def loss(x):
        return xt.grpo_loss(x, np.float32([2, 0]), old_log_probs=np.full((2, 1), -100.0), epsilon=0.25).sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(np.zeros((2, 1)))
    assert value == -2.5 and not gradient.any()


def test_rewards_may_be_as_large_as_float32_allows():
    advantages = jax.jit(xt.group_advantages)(np.float32([[-1e20, 0, 1e20], [-3e38, 0, 3e38]]))
    np.testing.assert_allclose(advantages, [[-1, 0, 1]] * 2, atol=1e-6)


def test_distilling_from_a_wider_teacher_with_a_padded_vocabulary(x64):
    config = dataclasses.replace(ONE_LAYER, width=20, vocab_size=16, tied_head=False)
    teacher, tokens = random_params(config, seed=1), PROMPTS[0]
    log_p = log_softmax(textbook_logits(config, teacher, tokens)[:, :13] / 2)

    def formula(params):
        log_q = log_softmax(textbook_logits(ONE_LAYER, params, tokens) / 2)
        return 4 * (np.exp(log_p) * (log_p - log_q)).sum(1).mean()

    assert_value_and_gradient(
        lambda params: xt.distillation_loss(ONE_LAYER, params, config, teacher, tokens, temperature=2),
        formula,
        random_params(ONE_LAYER),
    )


@pytest.mark.parametrize("window", [pytest.param(None, marks=pytest.mark.slow), 3])
def test_sharing_a_prompt_changes_no_log_probability_or_gradient(x64, window):
    config = dataclasses.replace(LLAMA, mixers=(xt.MixerConfig(window=window),))
    cotangents = np.random.default_rng(1).normal(size=COMPLETIONS.shape)

    def formula(params):
        total = 0
        for i, j in np.ndindex(COMPLETIONS.shape[:2]):
            prompt, reply = (x[x >= 0] for x in (PROMPTS[i], COMPLETIONS[i, j]))
            logits = textbook_logits(config, params, [*prompt, *reply[:-1]], window)[len(prompt) - 1 :]
            total += log_softmax(logits / 0.7)[range(len(reply)), reply] @ cotangents[i, j, : len(reply)]
        return total

    def ours(params):
        return jnp.vdot(
            xt.completion_log_probs(config, params, PROMPTS, COMPLETIONS, temperature=0.7), cotangents
        )

    assert_value_and_gradient(ours, formula, random_params(config))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xt.dpo_loss(*np.zeros((3, 2)), np.zeros((2, 1))), "reference_rejected"),
        (lambda: xt.grpo_loss(np.zeros((2, 3)), np.zeros((2, 3))), "advantages"),
        (lambda: xt.grpo_loss(np.zeros((2, 3)), np.zeros(2), beta=0.1), "reference_log_probs"),
        (lambda: xt.group_advantages(np.zeros((4, 1))), "at least 2"),
        (lambda: xt.completion_log_probs(LLAMA, None, PROMPTS, COMPLETIONS[0]), r"and int32\[2, 4\]"),
    ],
)
def test_arguments_that_do_not_fit_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_bfloat16_model_is_distilled_and_scored_under_strict_dtype_promotion():
    params = jax.device_put(random_params(ONE_LAYER, dtype=jnp.bfloat16))

    def loss(params):
        distilled = xt.distillation_loss(ONE_LAYER, params, ONE_LAYER, params, PROMPTS[0])
        scored = xt.completion_log_probs(ONE_LAYER, params, PROMPTS, COMPLETIONS, temperature=0.5)
        return distilled + scored.sum()

    with jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(jax.value_and_grad(loss), params)[0].dtype == jnp.float32
