"""A Llama of one layer, beside the same in plain JAX, and the losses of post-training."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import xtrain_jax as xt
from benchmarks.every_function.pair import HEAD, CallPair, Inputs, Pairs
from benchmarks.peers import plain_decoder
from benchmarks.suites import kl
from benchmarks.user_models.llama import llama_hidden_states, llama_loss
from benchmarks.user_models.model import random_params
from xtrain_jax.models.params import abstract_params

PAIRS = Pairs()
SAMPLES, NEW_TOKENS = 4, 24


class Llama:
    """Its config, random weights and tokens, and the plain form of each function."""

    def __init__(self, s: Inputs) -> None:
        sizes = dict(heads=s.heads, kv_heads=s.kv_heads, head_dim=HEAD)
        self.config = xt.ModelConfig(
            vocab_size=s.vocab, width=s.width, layers=1, mlp_width=2 * s.width, **sizes
        )
        params = random_params(abstract_params(self.config), s.width, s.dtype)
        self.params = jax.tree.map(lambda x: x.astype(s.dtype), params)
        self.tokens, self.labels = s.ids(s.vocab, 2, s.seq), s.ids(s.vocab, 2, s.seq)
        self.hidden_states = functools.partial(llama_hidden_states, **sizes, dtype=s.dtype)
        self.loss = functools.partial(llama_loss, **sizes, dtype=s.dtype)

    def forward(self, params, tokens):
        return self.hidden_states(params, tokens) @ params.embedding.T

    def log_probs(self, params, tokens, first=1):
        """Of the tokens from `first` on."""
        x = self.hidden_states(params, tokens)[:, first - 1 : -1]
        logits = (x @ params.embedding.T).astype(jnp.float32)
        return jnp.take_along_axis(logits, tokens[:, first:, None], -1)[..., 0] - jax.nn.logsumexp(logits, -1)

    def pair(self, ours, plain, *args):
        return CallPair(functools.partial(ours, self.config), plain, (self.params, *args), 1)


def _of_tokens(name, s):
    model = Llama(s)
    return model.pair(getattr(xt, name), getattr(model, name), model.tokens)


PAIRS.update(
    {name: functools.partial(_of_tokens, name) for name in ("hidden_states", "forward", "log_probs")}
)


@PAIRS.add("loss")
def _loss(s):
    model = Llama(s)
    return model.pair(xt.loss, model.loss, model.tokens, model.labels)


@PAIRS.add("accelerate")
def _accelerate(s):
    model = Llama(s)
    return CallPair(xt.accelerate(model.loss), model.loss, (model.params, model.tokens, model.labels), 1)


@PAIRS.add("completion_log_probs")
def _completion_log_probs(s):
    def plain(params, prompts, completions):
        rows = jnp.concatenate([jnp.repeat(prompts, SAMPLES, 0), lax.collapse(completions, 0, 2)], 1)
        return model.log_probs(params, rows, prompts.shape[1]).reshape(completions.shape)

    model, length = Llama(s), s.seq // (SAMPLES + 1)
    ids = s.ids(s.vocab, 2, length), s.ids(s.vocab, 2, SAMPLES, length)
    return model.pair(xt.completion_log_probs, plain, *ids)


@PAIRS.add("distillation_loss")
def _distillation_loss(s):
    def ours(config, params, teacher, tokens):
        return xt.distillation_loss(config, params, config, teacher, tokens)

    def plain(params, teacher, tokens):
        return kl.plain(
            *(x for p in (params, teacher) for x in (model.hidden_states(p, tokens), p.embedding))
        )

    model = Llama(s)
    return model.pair(ours, plain, jax.tree.map(jnp.flip, model.params), model.tokens)


@PAIRS.add("generate")
def _generate(s):
    """Greedy, from one token. Only the first two are compared, as one near tie changes all that follow."""
    config, params = (model := Llama(s)).config, model.params

    @jax.jit
    def loop(params, token):
        def step(state, place):
            state = plain_decoder.step(config, params, place, state)
            return state, state[0]

        cache = [[jnp.zeros(x, s.dtype)] * 2 for x in plain_decoder.cache_shapes(config, NEW_TOKENS)]
        return lax.scan(step, (token, cache), jnp.arange(NEW_TOKENS))[1]

    return CallPair(
        lambda params, token: xt.generate(config, params, [[token]], max_tokens=NEW_TOKENS, temperature=0)[0],
        lambda params, token: loop(params, np.int32(token)).tolist(),
        (params, 7),
        0,
        lambda tokens: tokens[:2],
        is_traceable=False,
    )


@PAIRS.add("dpo_loss")
def _dpo_loss(s):
    def plain(chosen, rejected, reference_chosen, reference_rejected):
        return -jax.nn.log_sigmoid(0.1 * (chosen - reference_chosen - rejected + reference_rejected))

    return CallPair(xt.dpo_loss, plain, tuple(s.wide(s.tokens) for _ in range(4)), 2)


@PAIRS.add("group_advantages")
def _group_advantages(s):
    def plain(rewards):
        return (rewards - rewards.mean(-1, keepdims=True)) / (rewards.std(-1, ddof=1, keepdims=True) + 1e-4)

    return CallPair(xt.group_advantages, plain, (s.wide(s.tokens, 2 * SAMPLES),), 0)


@PAIRS.add("grpo_loss")
def _grpo_loss(s):
    def ours(log_probs, advantages, old, reference):
        return xt.grpo_loss(
            log_probs, advantages, old_log_probs=old, reference_log_probs=reference, beta=0.04
        )

    def plain(log_probs, advantages, old, reference):
        ratio, gap, advantages = jnp.exp(log_probs - old), reference - log_probs, advantages[:, None]
        gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
        return 0.04 * ratio * (jnp.expm1(gap) - gap) - gain

    log_probs, old, reference = (s.wide(8 * SAMPLES, s.tokens) for _ in range(3))
    return CallPair(ours, plain, (log_probs, s.wide(8 * SAMPLES), old, reference), 1)
