"""One layer of the decoder, as its config describes it: a token mixer, and then an MLP or experts."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.tiles import WIDTHS
from pallas_kernels.formulas.dtypes import accumulation_dtype
from xtrain_jax.dispatch.routing import auto_unless
from xtrain_jax.models import tensor_parallel
from xtrain_jax.models.chunks import in_chunks
from xtrain_jax.models.config import ActivationName, Mixer, MixerConfig, ModelConfig
from xtrain_jax.models.dropout import RowKeys, by_row, dropped, folded
from xtrain_jax.models.experts import Routing, mix_experts
from xtrain_jax.models.params import Layer
from xtrain_jax.models.recurrent import MixerInputs, RecurrentMixer, Scan
from xtrain_jax.models.rope_scaling import YarnScaling
from xtrain_jax.ops.activation import ActivationFunction
from xtrain_jax.ops.attention.api import attention
from xtrain_jax.ops.layers.linear import linear
from xtrain_jax.ops.layers.mlp import norm_mlp
from xtrain_jax.ops.layers.qkv import norm_qkv
from xtrain_jax.ops.layers.stream import Parts, Stream, from_parts, parts_of
from xtrain_jax.ops.norm import layer_norm, post_norm, pre_norm, rms_norm
from xtrain_jax.ops.rope import rope

SWIGLU_LIMIT, SWIGLU_ALPHA = 7.0, 1.702


def _clamped_swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    gate, up = jnp.minimum(gate, SWIGLU_LIMIT), jnp.clip(up, -SWIGLU_LIMIT, SWIGLU_LIMIT)
    return gate * jax.nn.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)


ACTIVATIONS: dict[ActivationName, ActivationFunction] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "relu_squared": lambda z: jnp.square(jax.nn.relu(z)),
    "clamped_swiglu": _clamped_swiglu,
}


class AttentionContext(Protocol):
    """A pytree that runs a layer's token mixer, and also returns itself with any cache or state updated."""

    def positions(self, seq: int) -> jax.Array: ...

    def attend(self, mixer: MixerConfig, *qkv: jax.Array, **options: Any) -> tuple[jax.Array, Self]:
        """It sees to the mixer's window and `modify_score`. The `options` are for `causal_attention`."""
        ...

    def recur(self, scan: Scan) -> tuple[jax.Array, Self]:
        """It calls `scan` with a recurrent mixer's state, and keeps the next one."""
        ...


def attention_setting(q: jax.Array) -> AbstractContextManager[None]:
    return auto_unless(q.dtype.itemsize == 2 and q.shape[-1] <= max(WIDTHS))


def score_mod(
    mixer: MixerConfig, distance: Callable[..., jax.Array], first_head: jax.Array | None = None
) -> Callable[..., jax.Array] | None:
    """The mixer's `modify_score` as attention takes it, given the `distance(batch, query, key)`."""
    if not mixer.modifies_scores:
        return None
    return lambda score, batch, head, query, key: mixer.modify_score(
        score, head if first_head is None else first_head + head, distance(batch, query, key)
    )


def causal_attention(
    mixer: MixerConfig, q: jax.Array, k: jax.Array, v: jax.Array, **options: Any
) -> jax.Array:
    """`options` are `attention`'s, except that a `key` is one for each row.

    `first_head` is the number in the model of `q`'s first head, if that is not 0.
    """
    modified = score_mod(mixer, lambda batch, query, key: query - key, options.pop("first_head", None))
    rows = {name: options.pop(name, None) for name in ("segment_ids", "key")}
    attend = functools.partial(attention, is_causal=True, score_mod=modified, **options)
    with attention_setting(q):
        return (attend if rows["key"] is None else by_row(attend, rows["key"]))(q, k, v, **rows)


def _gain(config: ModelConfig, weight: jax.Array) -> jax.Array:
    offset = config.norm_offset
    return weight.astype(accumulation_dtype(weight.dtype)) + offset if offset else weight


def normed(config: ModelConfig, x: jax.Array, weight: jax.Array | None, bias: jax.Array | None) -> jax.Array:
    """The model's norm as a pass of its own, or `x` where it has none."""
    if weight is None:
        return x
    if config.norm == "layer":
        return layer_norm(x, _gain(config, weight), bias, eps=config.norm_eps, dtype=x.dtype)
    return rms_norm(x, _gain(config, weight), eps=config.norm_eps, dtype=x.dtype)


def _mixer_input(config: ModelConfig, layer: Layer, stream: Stream) -> tuple[jax.Array, Stream]:
    """The norm before the token mixer as a pass of its own, for several GEMMs to read; and `stream` again."""
    if layer.attention_norm is None:
        return stream.values, stream
    options: Any = dict(eps=config.norm_eps, subtract_mean=config.norm == "layer", dtype=stream.values.dtype)
    x, passed = pre_norm(
        stream.values, _gain(config, layer.attention_norm), layer.attention_norm_bias, **options
    )
    return x, Stream.of(passed)


def _norm_options(config: ModelConfig, weight: jax.Array | None, bias: jax.Array | None) -> dict[str, Any]:
    """Those of a fused layer, for the norm before it."""
    if weight is None:
        return dict(norm=None, eps=config.norm_eps)
    return dict(norm=config.norm, norm_bias=bias, norm_offset=config.norm_offset, eps=config.norm_eps)


def _qkv(
    config: ModelConfig, mixer: MixerConfig, fp8: bool, layer: Layer, stream: Stream, positions: jax.Array
) -> tuple[tuple[jax.Array, ...], Stream]:
    theta = mixer.rope_theta or config.rope_theta
    scaling = config.rope_scaling if mixer.rope and not mixer.rope_theta else None
    frequencies = scaling and scaling.frequencies(theta, mixer.rotary_dim or config.head_dim)
    angles: Any = dict(theta=theta, frequencies=frequencies, rotary_dim=mixer.rotary_dim)
    options = _norm_options(config, layer.attention_norm, layer.attention_norm_bias)
    options |= dict(heads=config.heads, kv_heads=config.kv_heads, bias=layer.qkv_bias, fp8=fp8)
    project = functools.partial(norm_qkv, stream, layer.attention_norm, layer.qkv, **options)
    gains = layer.q_norm, layer.k_norm
    if not config.qk_norm_across_heads:
        if layer.attention_norm is None:  # Then `norm_qkv` takes no offset.
            gains = jax.tree.map(functools.partial(_gain, config), gains)
        return project(positions if mixer.rope else None, q_norm=gains[0], k_norm=gains[1], **angles)

    def finished(x: jax.Array, weight: Any) -> jax.Array:
        y = rms_norm(lax.collapse(x, -2), _gain(config, weight), eps=config.norm_eps, dtype=x.dtype)
        return rope(y.reshape(x.shape), positions, **angles) if mixer.rope else y.reshape(x.shape)

    (q, k, v), stream = project()
    return (*map(finished, (q, k), gains), v), stream


def _scaled(config: ModelConfig, mixer: MixerConfig, q: jax.Array) -> tuple[jax.Array, float | None]:
    """The queries and the scores' scale, with YaRN's factor on the part of a score that RoPE rotates."""
    if not (mixer.rope and not mixer.rope_theta and isinstance(config.rope_scaling, YarnScaling)):
        return q, mixer.scale
    factor = config.rope_scaling.score_factor
    if mixer.rotary_dim is None:
        return q, (mixer.scale or config.head_dim**-0.5) * factor
    rotated, rest = jnp.split(q.astype(accumulation_dtype(q.dtype)), [mixer.rotary_dim], axis=-1)
    return jnp.concatenate([rotated * factor, rest], -1).astype(q.dtype), mixer.scale


def _sigmoid_gated(y: jax.Array, gate: jax.Array) -> jax.Array:
    return (y * jax.nn.sigmoid(gate.astype(accumulation_dtype(gate.dtype)))).astype(y.dtype)


@dataclasses.dataclass(frozen=True)
class _BranchEnd:
    """The norm and the dropout of what the token mixer or the MLP adds to the stream."""

    config: ModelConfig
    norm_weight: jax.Array | None
    norm_bias: jax.Array | None
    keys: RowKeys

    @property
    def drops(self) -> bool:
        return self.keys is not None and self.config.residual_dropout > 0

    @property
    def is_plain(self) -> bool:
        """With neither, and no sum over devices, the branch's last GEMM adds the stream in its epilogue."""
        return self.norm_weight is None and not self.drops and not tensor_parallel.is_split()

    def add(self, stream: Stream, y: jax.Array) -> Stream:
        if self.norm_weight is not None and not self.drops:
            options: Any = dict(eps=self.config.norm_eps, subtract_mean=self.config.norm == "layer")
            gain = _gain(self.config, self.norm_weight)
            return Stream.of(post_norm(y, stream.values, gain, self.norm_bias, **options))
        y = normed(self.config, y, self.norm_weight, self.norm_bias)
        return Stream.of(stream.values + dropped(y, self.config.residual_dropout, self.keys))


@jax.named_scope("attention")
def _attention[C: AttentionContext](
    config: ModelConfig,
    mixer: MixerConfig,
    fp8: bool,
    layer: Layer,
    stream: Stream,
    context: C,
    keys: RowKeys,
) -> tuple[jax.Array, Stream, C]:
    positions, gate = context.positions(stream.values.shape[-2]), None
    if layer.gate is None:
        (q, k, v), stream = _qkv(config, mixer, fp8, layer, stream, positions)
    else:
        x, stream = _mixer_input(config, layer, stream)
        unnormed = dataclasses.replace(layer, attention_norm=None)
        (q, k, v), passed = _qkv(config, mixer, fp8, unnormed, Stream.of(x), positions)
        gate = linear(passed.values, layer.gate, fp8=fp8)
    q, scale = _scaled(config, mixer, q)
    options: Any = dict(scale=scale, soft_cap=mixer.soft_cap, sinks=layer.sinks)
    if keys is not None and config.attention_dropout:
        options |= dict(dropout=config.attention_dropout, key=keys)
    out, context = context.attend(mixer, q, k, v, **options)
    y = lax.collapse(out, -2)
    return y if gate is None else _sigmoid_gated(y, gate), stream, context


@jax.named_scope("recurrent")
def _recurrent[C: AttentionContext](
    config: ModelConfig, mixer: RecurrentMixer, fp8: bool, layer: Layer, stream: Stream, context: C
) -> tuple[jax.Array, Stream, C]:
    x, stream = _mixer_input(config, layer, stream)
    qkv = linear(x, layer.qkv, layer.qkv_bias, fp8=fp8)
    gate = None if layer.gate is None else linear(x, layer.gate, fp8=fp8)

    def scan(
        state: Any, *, segment_ids: jax.Array | None, lengths: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        rows = jax.tree.map(lambda a: lax.collapse(a, 0, x.ndim - 2), (x, qkv, gate, segment_ids, lengths))
        return mixer.mix(layer.mixer or {}, MixerInputs(*rows, eps=config.norm_eps), state)

    y, context = context.recur(scan)
    return y.reshape(*x.shape[:-1], mixer.widths.out).astype(x.dtype), stream, context


@jax.named_scope("out")
def _out(fp8: bool, layer: Layer, stream: Stream, y: jax.Array, end: _BranchEnd) -> Stream:
    project = functools.partial(linear, y, layer.out, layer.out_bias, fp8=fp8)
    return project(residual=stream) if end.is_plain else end.add(stream, tensor_parallel.scattered(project()))


def _dense_mlp[S: (jax.Array, Stream)](
    config: ModelConfig, fp8: bool, layer: Layer, x: S, norm_weight: jax.Array | None, residual: bool
) -> S:
    assert layer.gate_up is not None and layer.down is not None
    return norm_mlp(
        x,
        norm_weight,
        layer.gate_up,
        layer.down,
        activation=ACTIVATIONS[config.activation],
        gate_up_bias=layer.gate_up_bias,
        down_bias=layer.down_bias,
        residual=residual,
        fp8=fp8,
        **_norm_options(config, norm_weight, layer.mlp_norm_bias),
    )


@jax.named_scope("mlp")
def _mlp(config: ModelConfig, fp8: bool, layer: Layer, parts: Parts, residual: bool) -> tuple[Parts, None]:
    stream = from_parts(*tensor_parallel.gathered(parts))
    y = _dense_mlp(config, fp8, layer, stream, layer.mlp_norm, residual)
    return (tensor_parallel.scattered(y.values), None) if tensor_parallel.is_split() else parts_of(y), None


@jax.named_scope("experts")
def _experts(config: ModelConfig, fp8: bool, layer: Layer, parts: Parts) -> tuple[Parts, Routing]:
    assert config.experts and layer.experts
    x = normed(config, parts[0], layer.mlp_norm, layer.mlp_norm_bias)
    y, routing = mix_experts(config.experts, x, layer.experts, ACTIVATIONS[config.activation])
    if layer.shared_expert_gate is not None:
        row = lax.broadcast_to_rank(layer.shared_expert_gate, x.ndim)
        gate = (x.astype(accumulation_dtype(x.dtype)) * row).sum(-1, keepdims=True)
        y += _sigmoid_gated(_dense_mlp(config, fp8, layer, x, None, residual=False), gate)
    return (y, None), routing


@functools.partial(jax.jit, static_argnums=(0, 1, 2), static_argnames="mlp_chunk")
def run_layer[C: AttentionContext](
    config: ModelConfig,
    mixer: Mixer,
    fp8: bool,
    layer: Layer,
    parts: Parts,
    context: C,
    keys: RowKeys,
    *,
    mlp_chunk: int | None = None,
) -> tuple[Parts, C, Routing | None]:
    """The last result is the choice of experts. Jitted, so that identical layers share one trace."""
    config, layer = tensor_parallel.own_part(config, layer)
    stream = from_parts(*tensor_parallel.gathered(parts))
    if isinstance(mixer, RecurrentMixer):
        y, stream, context = _recurrent(config, mixer, fp8, layer, stream, context)
    else:
        y, stream, context = _attention(config, mixer, fp8, layer, stream, context, folded(keys, 0))
    end = _BranchEnd(config, layer.attention_post_norm, layer.attention_post_norm_bias, folded(keys, 1))
    stream = _out(fp8, layer, from_parts(*parts) if tensor_parallel.is_split() else stream, y, end)
    end = _BranchEnd(config, layer.mlp_post_norm, layer.mlp_post_norm_bias, folded(keys, 2))
    adds = end.is_plain and layer.experts is None
    branch = _experts if layer.experts else functools.partial(_mlp, residual=adds)
    own = dataclasses.replace(layer, qkv=None, gate=None, out=None)  # or each gets a gradient of zeros
    parts, routing = in_chunks(functools.partial(branch, config, fp8), own, parts_of(stream), mlp_chunk)
    return parts if adds else parts_of(end.add(stream, parts[0])), context, routing
