"""SwiGLU and its gradients."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def _sigmoid(x: jax.Array) -> jax.Array:
    """`1 / (1 + exp(−x))`. A GPU's exact division branches, and its reciprocal root does not."""
    root = lax.rsqrt(1 + jnp.exp(-x))
    return root * root


def swiglu(gate: jax.Array, up: jax.Array, sigmoid: Callable[[jax.Array], jax.Array] = _sigmoid) -> jax.Array:
    return gate * sigmoid(gate) * up


def swiglu_gradients(gate: jax.Array, up: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    sigmoid = _sigmoid(gate)
    silu = gate * sigmoid
    return cotangent * up * (sigmoid + silu * (1 - sigmoid)), cotangent * silu
