"""A loss in plain JAX that holds the logits of one chunk of tokens at a time.

The forward pass takes each chunk's gradients, so no logit is computed twice.
"""

import functools

import jax
import jax.numpy as jnp

from benchmarks.steps.turns import LOSS_CHUNK


def _chunks(x, labels, tokens):
    return x.reshape(-1, tokens, x.shape[-1]), labels.reshape(-1, tokens)


def in_chunks(loss, tokens=LOSS_CHUNK):
    """`loss(x, table, labels)` is a mean over the rows of `x`, whose number `tokens` divides."""

    @jax.custom_vjp
    def chunked(x, table, labels):
        return jax.lax.map(lambda chunk: loss(chunk[0], table, chunk[1]), _chunks(x, labels, tokens)).mean()

    def forward(x, table, labels):
        @functools.partial(jax.value_and_grad, argnums=(0, 1))
        def share(rows, table, labels):
            return loss(rows, table, labels) * (tokens / len(x))

        def step(total, chunk):
            value, (dx, d_table) = share(chunk[0], table, chunk[1])
            return total + d_table, (value, dx)

        zeros = jnp.zeros(table.shape, jnp.float32)
        d_table, (values, dx) = jax.lax.scan(step, zeros, _chunks(x, labels, tokens))
        return values.sum(), (dx.reshape(x.shape), d_table.astype(table.dtype))

    def backward(gradients, cotangent):
        return *((cotangent * x).astype(x.dtype) for x in gradients), None

    chunked.defvjp(forward, backward)
    return chunked
