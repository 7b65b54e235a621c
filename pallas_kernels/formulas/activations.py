"""An MLP's activation as an expression, with its gradients; and SwiGLU written out, for `silu_mul`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.formulas import expressions
from pallas_kernels.formulas.expressions import Expr

# Of log2(erfc(x)) / x for x ≥ 0, from the highest power down: a fit with the least largest error in erfc.
_ERFC_COEFFICIENTS = (-0.0029441027, 0.029589859, -0.14866543, -0.91850944, -1.627889)
_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at 0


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


@jax.custom_jvp
def _erfc(x: jax.Array) -> jax.Array:
    """To within 10⁻⁶, in nine instructions."""
    size = jnp.abs(x)
    tail = jnp.exp2(size * functools.reduce(lambda total, c: total * size + c, _ERFC_COEFFICIENTS))
    return jnp.where(x < 0, 2 - tail, tail)


@jax.custom_jvp
def _erf(x: jax.Array) -> jax.Array:
    """Near 0, where `1 − erfc` cancels, it is its tangent."""
    return jnp.where(jnp.abs(x) < 2**-7, x * _ERF_SLOPE, 1 - _erfc(x))


def _gaussian(x: jax.Array) -> jax.Array:
    return jnp.exp2(x * x * -math.log2(math.e))


_erf.defjvps(lambda tangent, _, x: tangent * (_gaussian(x) * _ERF_SLOPE))
_erfc.defjvps(lambda tangent, _, x: tangent * (_gaussian(x) * -_ERF_SLOPE))
_logistic = jax.custom_jvp(lambda x: lax.logistic(x))
_logistic.defjvps(lambda tangent, y, _: tangent * (y - y * y))
# What JAX has for these is good to the last bit of float32, and takes more instructions.
_SHORT_FORMS = {"erf": _erf, "erfc": _erfc, "logistic": _logistic}


def _for_sixteen_bits(outputs: Sequence[Expr], args: Sequence[jax.Array]) -> list[jax.Array]:
    """`expressions.evaluate`, for results that are rounded to 16 bits."""

    def apply(x: Expr, *inputs: Any) -> Any:
        short = _SHORT_FORMS.get(x.name) if x.dtype == jnp.float32 else None
        return short(*inputs) if short else expressions.bind(x, *inputs)

    return [jnp.asarray(y) for y in expressions.evaluate(outputs, args, apply)]


@dataclasses.dataclass(frozen=True)
class Activation:
    """A function of `parts` scalars: 2 for a gate and `up`, or else 1. Equal code gives equal activations.

    Any further inputs of `output` are the arrays that the function `captures`. The kernels take none.
    """

    output: Expr
    parts: int
    captures: bool

    def __call__(self, *args: jax.Array) -> jax.Array:
        return jnp.asarray(expressions.evaluate([self.output], args)[0])

    @property
    def has_custom_vjp(self) -> bool:
        """Such a rule may clip its cotangent, say, and so must not be given a multiple of it."""
        return any(x.op == "custom_vjp_call" for x in expressions.in_order([self.output]))

    @functools.cached_property
    def backward_outputs(self) -> Sequence[Expr]:
        """A kernel's gradient of each part and then its value, from the parts and the cotangent."""

        def backward(*args: jax.Array) -> Sequence[jax.Array]:
            value, pull_back = jax.vjp(lambda *parts: _for_sixteen_bits([self.output], parts)[0], *args[:-1])
            return *pull_back(args[-1]), value

        scalars = [jax.ShapeDtypeStruct((), self.output.dtype)] * (self.parts + 1)
        return expressions.trace(backward, *scalars, keeps_rules=False)[0]

    def forward(self, *parts: jax.Array) -> list[jax.Array]:
        """The value, as a kernel computes it."""
        return _for_sixteen_bits(self.backward_outputs[-1:], parts)

    def with_derivative(self, *parts: jax.Array) -> list[jax.Array]:
        """The derivative by each part, and the value."""
        return self.backward(*parts, jnp.ones_like(parts[0]))

    def backward(self, *parts_and_cotangent: jax.Array) -> list[jax.Array]:
        """The values of `backward_outputs`."""
        return _for_sixteen_bits(self.backward_outputs, parts_and_cotangent)
