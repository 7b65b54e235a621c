"""What is timed: our function and a plain one of equal meaning, on random inputs of a given size."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

HEAD = 64


class ProblemSize(NamedTuple):
    """The tokens are in two sequences, each under one chunk of the delta rule or a whole number of them."""

    tokens: int
    width: int
    vocab: int
    kv_heads: int
    gemms: int  # in a batched GEMM


SIZES = {
    "cpu": {"small": ProblemSize(40, 128, 420, 1, 2), "large": ProblemSize(1152, 256, 1500, 2, 48)},
    "gpu": {"small": ProblemSize(384, 512, 2500, 2, 24), "large": ProblemSize(5120, 1792, 50000, 4, 512)},
}


class CallPair(NamedTuple):
    """Two functions of `args`, with gradients in the first `moving` of those.

    Attributes:
      compared: picks from either's results what must agree.
      is_16_bit: whether it rounds to 16 bits, whatever the inputs' dtype.
      is_traceable: if not, it is timed only as an eager call.
    """

    ours: Callable
    plain: Callable
    args: tuple
    moving: int
    compared: Callable = lambda results: results
    is_16_bit: bool = False
    is_traceable: bool = True


class Inputs:
    """Draws arrays on the host, so that nothing compiles. They are the same in every run."""

    def __init__(self, size: ProblemSize, dtype: Any) -> None:
        self.tokens, self.width, self.vocab, self.kv_heads, self.gemms = size
        self.seq, self.heads = self.tokens // 2, self.width // HEAD
        self.dtype, self.rng = dtype, np.random.default_rng(0)

    def normal(self, *shape: int, dtype: Any = None, scale: float | None = None) -> jax.Array:
        """By default, the dot product of two rows is about 1."""
        values = self.rng.standard_normal(shape, np.float32) * (scale or shape[-1] ** -0.25)
        return jax.device_put(values.astype(dtype or self.dtype))

    def wide(self, *shape: int) -> jax.Array:
        return self.normal(*shape, dtype=jnp.float32)

    def ids(self, below: int, *shape: int) -> jax.Array:
        return jax.device_put(self.rng.integers(below, size=shape, dtype=np.int32))

    def rows(self) -> jax.Array:
        return self.normal(self.tokens, self.width)

    def gain(self) -> jax.Array:
        return self.normal(self.width)

    def matrix(self, *outputs: int) -> jax.Array:
        """`[width, outputs]`, or a stack of them, which keeps the size of its input."""
        return self.normal(*outputs[:-1], self.width, outputs[-1], scale=1 / math.sqrt(self.width))

    def table(self) -> jax.Array:
        return self.normal(self.vocab, self.width)

    def labels(self) -> jax.Array:
        return self.ids(self.vocab, self.tokens)

    def sequences(self, *heads: int) -> tuple[jax.Array, ...]:
        return tuple(self.normal(2, self.seq, count, HEAD) for count in heads)


class Pairs(dict[str, Callable[[Inputs], CallPair]]):
    """By name, what makes each pair. A name is the public function's, and after a comma the variant's."""

    def add(self, name: str) -> Callable:
        return lambda make: self.setdefault(name, make)
