"""Seeded choices of sizes, options and arrays, from which a call of an op is made."""

import dataclasses
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

# The most elements in one array, the textbook's temporaries included. Huge calls are only lowered.
ELEMENTS = {"small": 2**17, "large": 2**26, "huge": 2**32}
PRIMES = (2, 3, 5, 7, 13, 31, 61, 127, 131, 257, 509, 1021, 2053, 4099, 8191, 32003, 65537)
WIDTHS = (576, 768, 896, 1024, 1536, 2048, 2560, 2880, 3072, 3584, 4096, 4864, 5120, 8192, 11008, 14336)
HEAD_SIZES = (32, 64, 64, 80, 96, 128, 128, 192, 256)
VOCABULARIES = (32000, 49152, 50257, 128256, 151936, 262144)


class TooLarge(Exception):
    """The call is over its budget, and is drawn again."""


@dataclasses.dataclass(frozen=True, repr=False)
class Array:
    """An argument, whose values are `fill(rng, shape)` if the call is run. A frozen one has no gradient."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fill: Callable
    frozen: bool

    def __repr__(self):
        return f"{self.dtype}{list(self.shape)}"


class Form(NamedTuple):
    """An argument that is `ours(*parts)` to the op, and `textbook(*parts)` to the formula."""

    ours: Callable
    textbook: Callable
    parts: tuple

    def __repr__(self):
        return f"{self.ours.__name__}({', '.join(map(repr, self.parts))})"


class Call(NamedTuple):
    """`function(*args, **options)`, where that is an op's name or a `Form` of two functions."""

    function: str | Form
    args: tuple
    options: dict[str, Any]

    def __repr__(self):
        options = (f"{name}={getattr(x, '__name__', None) or repr(x)}" for name, x in self.options.items())
        name = self.function if isinstance(self.function, str) else self.function.ours.__name__
        return f"{name}({', '.join([*map(repr, self.args), *options])})"


def call(function, *args, **options):
    """An option of None is left out."""
    return Call(function, args, {name: x for name, x in options.items() if x is not None})


class Draw(random.Random):
    """The choices for one call.

    Attributes:
      dtype: of most of its arrays.
      precision: the entry of `oracle.TOLERANCE` that it is held to, if not that of `dtype`.
      has_gradients: whether the backward pass runs too. Without it, some ops launch other kernels.
      mean_of: how many losses its result is the mean of. The cotangent is scaled up to match.
    """

    def __init__(self, seed, scale):
        super().__init__(seed)
        self.scale, self.precision, self.has_gradients, self.mean_of = scale, None, self.chance(0.8), 1
        self.dtype = self.one_of(*["bfloat16", "float16", "float32"] * 3, "float64")

    def chance(self, probability):
        return self.random() < probability

    def one_of(self, *choices):
        return self.choice(choices)

    def maybe(self, value, probability=0.3):
        return value if self.chance(probability) else None

    def prefer(self, *dtypes):
        """For kernels that take only these."""
        self.dtype = self.choice(dtypes) if self.chance(0.92) else self.dtype

    def size(self, small, large, *, multiple=1, real=(), least=0):
        """Up to `small` or `large`: 0, 1, a prime, a tile's size or one off it, a model's, or any.

        It is mostly rounded up to the `multiple` that a kernel needs.
        """
        most = small if self.scale == "small" else large
        tile = 2 ** self.randint(min(3, int(math.log2(most))), int(math.log2(most)))
        edge = tile * self.randint(1, min(3, most // tile)) + multiple * self.one_of(-1, 0, 1)
        anything = round(most ** self.random() ** 0.5)
        prime, real = (self.choice([x for x in xs if x <= most] or [edge]) for xs in (PRIMES, real))
        size = max(least, *self.choices([0, 1, prime, edge, real, anything], [1, 6, 12, 30, 30, 21]))
        return max(least, -(-size // multiple) * multiple) if self.chance(0.96) else size

    def width(self, multiple=1, *, small=200, least=0):
        return self.size(small, 16384, multiple=multiple, real=WIDTHS, least=least)

    def head_size(self, multiple=1):
        return self.size(self.one_of(64, 128, 256), 256, multiple=multiple, real=HEAD_SIZES, least=multiple)

    def heads(self):
        """Of queries and of keys."""
        kv_heads = self.size(2, 16, least=1)
        return kv_heads * self.one_of(
            1, 1, 2, 3, *[4, 7, 8, 16] * (self.scale != "small" or self.chance(0.2))
        ), kv_heads

    def batch(self, large=32):
        """Up to two leading axes."""
        return tuple(self.size(2, x) for x in self.one_of((), (large,), (large,), (large,), (3, 3)))

    def rows(self, small=200, large=32768):
        """Up to three axes, of about so many rows in all."""
        outer = tuple(self.randint(1, 3) for _ in range(self.one_of(0, 0, 1, 2)))
        rows = *outer, -(-self.size(small, large) // math.prod(outer))
        return () if self.chance(0.03) else rows

    def budget(self, *sizes):
        """Draws again if an array of this shape is too large."""
        if math.prod(sizes) > ELEMENTS[self.scale]:
            raise TooLarge

    def array(self, shape, dtype, fill, *, frozen=None):
        self.budget(*shape)
        return Array(tuple(shape), jnp.dtype(dtype), fill, self.chance(0.1) if frozen is None else frozen)

    def normal(self, *shape, std=1.0, mean=0.0, dtype=None, then=lambda x: x, frozen=None):
        def fill(rng, shape):
            return then(mean + std * rng.standard_normal(shape))

        return self.array(shape, dtype or self.dtype, fill, frozen=frozen)

    @property
    def wide(self):
        return "float64" if self.dtype == "float64" else "float32"

    def vector(self, *shape, mean=0.0):
        """A gain or a bias, which users often keep in float32."""
        return self.normal(*shape, std=0.5, mean=mean, dtype=self.one_of(self.dtype, self.wide))

    def integers(self, *shape, low=0, below):
        """A quarter of them are one of the two extremes."""

        def fill(rng, shape):
            extremes = rng.choice([low, below - 1], shape)
            return np.where(rng.random(shape) < 0.25, extremes, rng.integers(low, below, shape))

        return self.array(shape, "int32", fill)

    def booleans(self, *shape):
        return self.array(shape, bool, lambda rng, shape: rng.random(shape) < 0.8)

    def segment_ids(self, *shape):
        rate = self.one_of(1, 4, 30) / max(shape[-1], 1)
        return self.array(shape, "int32", lambda rng, shape: (rng.random(shape) < rate).cumsum(-1))

    def frequencies(self, pairs):
        """For RoPE, as float64 constants."""
        return Form(np.geomspace, np.geomspace, (self.uniform(0.5, 2), 1e-4, pairs))

    def broadcast(self, *shape):
        """A shape that broadcasts to this one."""
        return tuple(self.one_of(1, size, size) for size in shape)
