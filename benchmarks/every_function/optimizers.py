"""The optimizers, clipping and orthogonalising, beside optax."""

import operator

import jax.numpy as jnp
import optax

import xtrain_jax as xt
from benchmarks.every_function.pair import CallPair, Pairs
from xtrain_jax.ops.orthogonalize import STANDARD

PAIRS = Pairs()
RATE = 1.0  # so large that a wrong update shows in the weights


def _tree(s):
    return [s.wide(s.vocab, s.width), s.wide(s.width, 2 * s.width), s.wide(s.width)]


@PAIRS.add("global_norm")
def _global_norm(s):
    return CallPair(xt.global_norm, optax.tree.norm, (_tree(s),), 1)


@PAIRS.add("clip_by_global_norm")
def _clip_by_global_norm(s):
    clip = optax.clip_by_global_norm(1.0)
    ours, plain = lambda g: xt.clip_by_global_norm(g, 1.0)[0], lambda g: clip.update(g, ())[0]
    return CallPair(ours, plain, (_tree(s),), 1)


def _steps(ours, theirs, params, grads, **options):
    def plain(params, grads, _, state):
        updates, state = theirs.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def step(params, grads, state, _):
        return ours.step(params, grads, state)

    args = params, grads, ours.init(params), theirs.init(params)
    return CallPair(step, plain, args, 0, operator.itemgetter(0), **options)


@PAIRS.add("adamw")
def _adamw(s):
    theirs = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE))
    return _steps(xt.adamw(RATE, max_grad_norm=1.0), theirs, _tree(s), _tree(s))


@PAIRS.add("muon")
def _muon(s):
    params, grads = ([s.wide(s.width, 2 * s.width), s.wide(s.width, s.width), s.wide(s.width)] for _ in "pg")
    rate = RATE * s.width**0.25  # An orthogonal matrix has smaller entries than the weights.
    return _steps(xt.muon(rate), optax.contrib.muon(rate), params, grads, is_16_bit=True)


@PAIRS.add("orthogonalize")
def _orthogonalize(s):
    def plain(x):
        (a, b, c), y = STANDARD, x.astype(jnp.float32)
        y /= jnp.linalg.matrix_norm(y, keepdims=True) + 1e-8
        for _ in range(5):
            gram = y @ y.mT
            y = a * y + (b * gram + c * gram @ gram) @ y
        return y.astype(x.dtype)

    return CallPair(xt.orthogonalize, plain, (s.normal(2, s.width // 2, s.width),), 1)
