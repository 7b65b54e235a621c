"""The feed-forward half of a transformer layer: a norm, two GEMMs around an activation, and the residual."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.formulas.activations import Activation
from pallas_kernels.layers import decode
from pallas_kernels.layers.decode import RunLink
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import check_shapes, constant
from xtrain_jax.dispatch.op import Args, Arrays
from xtrain_jax.ops import activation as activations
from xtrain_jax.ops.activation import ActivationFunction, activate, trace_activation
from xtrain_jax.ops.layers.layer import FusedLayer, check_matrix, gemm_dtype, skinny_linear
from xtrain_jax.ops.layers.linear import Linear, norm_and_project, project
from xtrain_jax.ops.layers.low_rank import apply_layer
from xtrain_jax.ops.layers.norm_options import Norm, layer_input
from xtrain_jax.ops.layers.stream import Parts, Stream, from_parts, measured, parts_of
from xtrain_jax.weights.fp8 import for_gemm
from xtrain_jax.weights.protocol import LowRankSum, Weight, operand


@dataclasses.dataclass(frozen=True)
class NormMlp(FusedLayer):
    """Takes `x`, its mean squares, the residual, the norm's gain, `gate_up`, `down` and their biases.

    Any arrays that the activation captures follow. With `adds_x`, `x` is the residual too, and the two
    gradients are added in an epilogue. The outputs are as `Linear`'s.

    Two kernels run forwards and four backwards. The residuals are `z`, or else the activation's
    derivative and value.
    """

    name = "norm_mlp"
    first_weight = 3
    matrices = (0, 2, 4, 5)

    activation: Activation
    eps: float
    adds_x: bool
    measures: bool

    def composed(self, *args: Any) -> Args:
        x, _, residual, gain, gate_up, down, gate_up_bias, down_bias, *captured = args
        z = norm_and_project(x, gain, gate_up, gate_up_bias, eps=self.eps, fp8=self.fp8)
        hidden, residual = activate(self.activation, [z], captured), x if self.adds_x else residual
        if down_bias is None and residual is None:
            return measured(project(hidden, down, fp8=self.fp8), self.measures)
        return apply_layer(Linear(self.measures, fp8=self.fp8), hidden, residual, down, down_bias)

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        down, gate_up_bias = avals[5:7]
        if self.fp8 and (gate_up_bias is not None or down.shape[0] % 16):
            return "in fp8 it takes a hidden width that is a multiple of 16, and no gate_up_bias"
        if down.shape[0] % 8:
            return "it takes widths that are multiples of 8"
        return super().unsupported_reason(target, *avals) or activations.unsupported_reason(self.activation)

    def residual_types(self, *args: Any) -> Sequence[jax.ShapeDtypeStruct]:
        x, _, _, gain, gate_up, down, *_ = args
        options = dict(folds_norm=gain is not None, has_low_rank=isinstance(down, LowRankSum))
        widths = [gate_up.shape[1]] + [down.shape[0]] * self.kernels.keeps_derivative(
            self.activation, **options
        )
        return [jax.ShapeDtypeStruct((*x.shape[:-1], width), x.dtype) for width in widths]

    def _kernel_args(self, args: Args) -> Args:
        x, mean_square, _, gain, gate_up, down, gate_up_bias, _ = map(operand, args)
        return self.kernels.norm(x, mean_square, gain, gate_up, self.eps), gate_up_bias, self.activation, down

    def kernel(self, *args: Any, keep: bool = False) -> Sequence[jax.Array]:
        down_bias, residual = args[7], args[0] if self.adds_x else args[2]
        return self.kernels.mlp(
            *self._kernel_args(args), down_bias, residual, measures=self.measures, keep=keep
        )

    def gradients(self, args: Args, saved: Arrays, cotangents: Arrays) -> Sequence[Any]:
        dy = cotangents[0]
        dx, dgain, dgate_up, dbias, ddown = self.kernels.mlp_backward(
            *self._kernel_args(args), saved, dy, dy if self.adds_x else None
        )
        return dx, None, dy, dgain, dgate_up, ddown, dbias, dy.sum(0, dtype=jnp.float32)

    def fits_decode_tiles(self, *avals: Any) -> bool:
        fits = self.activation.parts == 1 or avals[5].shape[0] % 16 == 0
        return fits and not activations.unsupported_reason(self.activation)

    def decode_kernel(self, *args: Any, run_link: RunLink = None) -> Sequence[jax.Array]:
        x, _, residual, gain, gate_up, down, gate_up_bias, down_bias = args
        normed = skinny_linear(x, gate_up, bias=gate_up_bias, norm=gain, eps=self.eps, run_link=run_link)
        second = skinny_linear(
            decode.activate(normed, self.activation), down, bias=down_bias, run_link=run_link
        )
        return measured(decode.project(second, x if self.adds_x else residual), self.measures)


def _check(x: jax.Array, adds_x: bool, residual: Any, gate_up: Any, down: Any, *biases: Any) -> None:
    check_matrix("norm_mlp", "gate_up", gate_up, x)
    reason, columns = f"x is {x.shape} and gate_up {gate_up.shape}", gate_up.shape[1]
    outputs = x.shape[-1] if adds_x or not down.shape else down.shape[-1]
    shapes = [(columns // parts, outputs) for parts in (2, 1) if columns % parts == 0]
    if down.shape not in shapes:
        raise ValueError(
            f"norm_mlp: down must have shape {' with a gate, or '.join(map(str, shapes))} without a gate, "
            f"as {reason}; got {down.shape}." + " For another width than x's, pass residual=False." * adds_x
        )
    check_shapes(
        "norm_mlp",
        f"{reason} and down {down.shape}",
        gate_up_bias=(biases[0], (columns,)),
        down_bias=(biases[1], (outputs,)),
        residual=(residual, (*x.shape[:-1], outputs)),
    )


@functools.partial(jax.jit, static_argnums=range(3))
def _norm_mlp(
    op: NormMlp,
    norm: Norm,
    norm_offset: float,
    stream: Parts,
    residual: jax.Array | None,
    norm_weight: jax.Array | None,
    norm_bias: jax.Array | None,
    *weights: Any,
) -> Parts:
    _check(stream[0], op.adds_x, residual, *weights[:4])
    # Backwards, a fused norm scales the activation's cotangent.
    options = norm_weight, norm, norm_bias, norm_offset, op.eps
    may_fuse = not op.activation.has_custom_vjp
    given = layer_input("norm_mlp", stream, weights[0], *options, fp8=op.fp8, may_fuse=may_fuse)
    if op.adds_x and given.passed_on is not None:
        op, residual = dataclasses.replace(op, adds_x=False), given.passed_on
    if residual is not None and residual.dtype != given.x.dtype:  # The epilogue adds only its own dtype.
        op = dataclasses.replace(op, measures=False)
        return apply_layer(op, given.x, given.mean_square, None, given.gain, *weights)[0] + residual, None
    outputs = apply_layer(op, given.x, given.mean_square, residual, given.gain, *weights)
    return outputs[0], outputs[1] if op.measures else None


def norm_mlp[S: (Array, Stream)](
    x: S,
    norm_weight: Float[Array, " d"] | None,
    gate_up: Weight,
    down: Weight,
    *,
    activation: ActivationFunction = jax.nn.silu,
    gate_up_bias: Float[Array, " columns"] | None = None,
    down_bias: Float[Array, " outputs"] | None = None,
    norm: Norm = "rms",
    norm_bias: Float[Array, " d"] | None = None,
    norm_offset: float = 0.0,
    residual: bool | Float[Array, "*tokens outputs"] | Stream = True,
    eps: float = 1e-5,
    fp8: bool = False,
) -> S:
    """`x + activation(norm(x) @ gate_up) @ down`, by default with RMSNorm and SwiGLU.

    It returns a `Stream` if `x` or `residual` is one. Either matrix may be quantised. The norm's weights and
    the biases may be kept in float32 without changing the result's dtype.

    Args:
      norm_weight: None for no gain.
      gate_up: `[d, 2·f]` for a gated layer, with the gate's columns first; or `[d, f]` for one with no gate.
      down: `[f, outputs]`.
      activation: any elementwise JAX function, which is computed in at least float32. A gated layer takes
        `activation(gate) · up`, or `activation(gate, up)` if it has two required arguments.
      norm: `"rms"`, `"layer"`, or None for no norm.
      norm_offset: a constant that is added to `norm_weight` in float32, such as Gemma's 1.
      residual: what is added to the result: `x` if True, nothing if False, or else this array.
      fp8: as for `linear`.

    >>> y = norm_mlp(jnp.array([3.0]), jnp.ones(1), jnp.array([[20.0, 0.5]]), jnp.ones((1, 1)))
    >>> round(y.item(), 3)
    13.0
    >>> x, w = jnp.array([-2.0, 3.0]), jnp.eye(2)
    >>> norm_mlp(x, None, w, w, activation=lambda z: jax.nn.relu(z) ** 2, norm=None, residual=False).tolist()
    [0.0, 9.0]
    """
    if not isinstance(residual, bool | Stream) and not hasattr(residual, "shape"):
        raise TypeError(f"norm_mlp: residual must be True, False, an array or a Stream; got {residual!r}.")
    stream, matrices = parts_of(x), (for_gemm(gate_up, fp8), for_gemm(down, fp8))
    gated = gate_up.shape[-1:] != down.shape[:1] or 0 in down.shape[:1]
    dtype = gemm_dtype(stream[0], matrices[0])
    traced, captured = trace_activation("norm_mlp", activation, gated=gated, dtype=dtype)
    measures = isinstance(x, Stream) or isinstance(residual, Stream)
    op = NormMlp(traced, constant("eps", eps), residual is True, measures, fp8=fp8)
    added = None if isinstance(residual, bool) else parts_of(residual)[0]
    weights = norm_weight, norm_bias, *matrices, gate_up_bias, down_bias, *captured
    y, known = _norm_mlp(op, norm, constant("norm_offset", norm_offset), stream, added, *weights)
    return cast(S, from_parts(y, known) if measures else y)
