"""The transformer's weights. A matrix is `[in, out]`, and a table has a row for each token."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from xtrain_jax.dispatch import routing
from xtrain_jax.models.config import ExpertConfig, Mixer, ModelConfig
from xtrain_jax.models.recurrent import RecurrentMixer
from xtrain_jax.models.weights import CalibrationObserver
from xtrain_jax.optim.muon_layout import MuonLayout, default_layouts
from xtrain_jax.weights.lazy import Destination, LazyArray, made
from xtrain_jax.weights.protocol import Weight, is_weight
from xtrain_jax.weights.quantized import QuantizedArray

INIT_SCALE = 0.02
MATRICES = ("qkv", "gate", "out", "gate_up", "down")
ROUTER, STACKS = "experts.router", ("experts.gate", "experts.up", "experts.down")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Experts:
    """A layer's router, and its experts' matrices in stacks."""

    router: Float[Array, "width count"] | CalibrationObserver
    gate: Float[Array, "count width mlp_width"] | QuantizedArray
    up: Float[Array, "count width mlp_width"] | QuantizedArray
    down: Float[Array, "count mlp_width width"] | QuantizedArray
    router_bias: Float[Array, " count"] | None = None
    gate_bias: Float[Array, "count mlp_width"] | None = None
    up_bias: Float[Array, "count mlp_width"] | None = None
    down_bias: Float[Array, "count width"] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    """`qkv` holds the query heads' columns, then the keys', then the values'; `gate_up` the gate's first.

    `gate` is for a token mixer with a gated output, and `mixer` holds a recurrent one's further weights.
    Beside `experts`, any `gate_up` and `down` are the shared expert. In an MLP with no gate, `gate_up` is
    `up` alone. A `post_norm` is the norm after the token mixer or the MLP.
    """

    attention_norm: Float[Array, " width"] | None
    qkv: Weight  # [width, qkv_width]
    qkv_bias: Float[Array, " qkv_width"] | None
    q_norm: Float[Array, " _"] | None  # of a head, or of all of them
    k_norm: Float[Array, " _"] | None
    gate: Weight | None = dataclasses.field(default=None, kw_only=True)  # [width, heads · head_dim]
    out: Weight  # [heads · head_dim, width]
    mlp_norm: Float[Array, " width"] | None
    gate_up: Weight | None  # [width, 2 · mlp_width]
    down: Weight | None  # [mlp_width, width]
    out_bias: Float[Array, " width"] | None = None
    gate_up_bias: Float[Array, " 2*mlp_width"] | None = None
    down_bias: Float[Array, " width"] | None = None
    experts: Experts | None = None
    sinks: Float[Array, " heads"] | None = None
    attention_norm_bias: Float[Array, " width"] | None = None
    mlp_norm_bias: Float[Array, " width"] | None = None
    attention_post_norm: Float[Array, " width"] | None = None
    attention_post_norm_bias: Float[Array, " width"] | None = None
    mlp_post_norm: Float[Array, " width"] | None = None
    mlp_post_norm_bias: Float[Array, " width"] | None = None
    mixer: dict[str, jax.Array] | None = None
    shared_expert_gate: Float[Array, "1 width"] | None = None

    @property
    def matrices(self) -> dict[str, Weight]:
        """Those of `MATRICES` that it has, by name."""
        return {name: w for name in MATRICES if (w := getattr(self, name)) is not None}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Params:
    """`head` is None when it is tied to `embedding`.

    A quantised head is a matrix `[width, vocab_size]`, so that its groups run along the sum. A tied model
    may have one too, as a copy of `embedding`, which is always a plain array.
    """

    embedding: Float[Array, "vocab_size width"]
    layers: tuple[Layer, ...]
    final_norm: Float[Array, " width"]
    head: Float[Array, "vocab_size width"] | QuantizedArray | None
    final_norm_bias: Float[Array, " width"] | None = None
    positions: Float[Array, "context width"] | None = None


def compute_dtype() -> DTypeLike:
    """bfloat16, except where XLA runs everything on a CPU, which would have to emulate it."""
    return jnp.float32 if routing.on_cpu() else jnp.bfloat16


def _normal(
    key: PRNGKeyArray, shape: tuple[int, ...], scale: float, dtype: DTypeLike, sharding: Destination
) -> jax.Array:
    """Each device draws its own shard. Under the same `jit`, the scale could round otherwise."""
    draw = jax.random.normal
    if sharding is not None:
        draw = jax.jit(draw, static_argnums=(1, 2), out_shardings=sharding)
    return (draw(key, shape, jnp.float32) * scale).astype(dtype)


def init_params(config: ModelConfig, key: PRNGKeyArray, *, dtype: DTypeLike = jnp.float32) -> Params:
    """Fresh weights: normal with a deviation of 0.02, gains of 1 and biases at 0.

    The two matrices of a layer that write to the residual stream start `sqrt(2 · layers)` times smaller,
    so that the stream's size does not grow with depth.
    """
    return made(lazy_params(config, key, dtype))


def lazy_params(config: ModelConfig, key: PRNGKeyArray, dtype: DTypeLike) -> Params:
    """`init_params` with each matrix as a `LazyArray`, whose values do not depend on its sharding."""
    keys = iter(jax.random.split(key, 8 * config.layers + 2))
    width, head_dim = config.width, config.head_dim
    residual_scale = INIT_SCALE / math.sqrt(2 * config.layers)

    def normal(*shape: int, scale: float = INIT_SCALE, keys: Iterator[jax.Array] = keys) -> Any:
        return LazyArray(shape, jnp.dtype(dtype), functools.partial(_normal, next(keys), shape, scale, dtype))

    def bias(present: bool, *shape: int) -> jax.Array | None:
        return jnp.zeros(shape, dtype) if present else None

    def gain(present: bool, size: int = width) -> jax.Array | None:
        return jnp.full(size, 1 - config.norm_offset, dtype) if present else None

    def norms(present: bool, *names: str) -> dict[str, Any]:
        biases = {f"{name}_bias": bias(present and config.norm == "layer", width) for name in names}
        return {name: gain(present) for name in names} | biases

    def experts(sizes: ExpertConfig) -> Experts:
        own, count, inner = iter(jax.random.split(next(keys), 4)), sizes.count, sizes.mlp_width
        return Experts(
            router=normal(width, count, keys=own),
            gate=normal(count, width, inner, keys=own),
            up=normal(count, width, inner, keys=own),
            down=normal(count, inner, width, scale=residual_scale, keys=own),
            router_bias=bias(sizes.bias, count),
            gate_bias=bias(sizes.bias, count, inner),
            up_bias=bias(sizes.bias, count, inner),
            down_bias=bias(sizes.bias, count, width),
        )

    def own_weights(mixer: Mixer) -> dict[str, Any]:
        if isinstance(mixer, RecurrentMixer):
            weights = jax.tree.map(lambda w: w.astype(dtype), mixer.init(next(keys), width))
            return dict(q_norm=None, k_norm=None, mixer=weights)
        across = config.qk_norm_across_heads
        return dict(
            q_norm=gain(config.qk_norm, head_dim * (config.heads if across else 1)),
            k_norm=gain(config.qk_norm, head_dim * (config.kv_heads if across else 1)),
            sinks=bias(mixer.sinks, config.heads),
        )

    def layer(number: int) -> Layer:
        mixer, mixture, inner = (
            config.mixer_of(number),
            config.experts_of(number),
            config.mlp_width_of(number),
        )
        widths, gate_up_width = config.widths_of(mixer), (1 + config.gated_mlp) * (inner or 0)
        mlp_bias = config.mlp_bias and bool(inner)
        return Layer(
            **norms(config.norm_places != "after", "attention_norm", "mlp_norm"),
            **norms(config.norm_places != "before", "attention_post_norm", "mlp_post_norm"),
            **own_weights(mixer),
            qkv=normal(width, widths.qkv),
            qkv_bias=bias(config.qkv_bias, widths.qkv),
            gate=normal(width, widths.out) if widths.gated else None,
            out=normal(widths.out, width, scale=residual_scale),
            gate_up=normal(width, gate_up_width) if inner else None,
            down=normal(inner, width, scale=residual_scale) if inner else None,
            out_bias=bias(config.out_bias, width),
            gate_up_bias=bias(mlp_bias, gate_up_width),
            down_bias=bias(mlp_bias, width),
            experts=experts(mixture) if mixture else None,
            shared_expert_gate=normal(1, width) if mixture and inner else None,
        )

    def positions(rows: int) -> jax.Array:
        return normal(rows, width, keys=iter([jax.random.fold_in(key, 2**31 - 1)]))

    return Params(
        embedding=normal(config.vocab_size, width),
        layers=tuple(map(layer, range(config.layers))),
        **norms(True, "final_norm"),
        head=None if config.tied_head else normal(config.vocab_size, width),
        positions=positions(config.context) if config.learnt_positions and config.context else None,
    )


def abstract_params(config: ModelConfig) -> Params:
    """The shapes of the weights, as `jax.ShapeDtypeStruct`s. Nothing is allocated."""
    return jax.eval_shape(lambda: init_params(config, jax.random.key(0)))


def _shapes(params: Params) -> dict[str, list[int]]:
    weights = jax.tree.leaves_with_path(params, is_leaf=is_weight)
    return {jax.tree_util.keystr(path): list(weight.shape) for path, weight in weights}


@functools.lru_cache(16)
def _shapes_of(config: ModelConfig) -> dict[str, list[int]]:
    return _shapes(abstract_params(config))


def check_params(config: ModelConfig, params: Params) -> None:
    """Refuses weights that are not those of `config`."""
    wanted, given = dict(_shapes_of(config)), _shapes(params)
    if isinstance(params.head, QuantizedArray):
        wanted[".head"] = [config.width, config.vocab_size]
    for name in wanted | given:
        if wanted.get(name) != given.get(name):
            raise ValueError(
                f"params{name} is {given.get(name, 'absent')}, but by config it is "
                f"{wanted.get(name, 'absent')}. Pass the config that the params were made with."
            )


def map_weights(function: Callable[..., Any], params: Params, names: Collection[str] = MATRICES) -> Params:
    """`params` with `function(layer_number, name, weight)` for each layer's weights of these `names`."""

    def one(path: Any, weight: Any) -> Any:
        name = jax.tree_util.keystr(path[1:], simple=True, separator=".")
        return function(path[0].idx, name, weight) if name in names else weight

    return dataclasses.replace(params, layers=jax.tree.map_with_path(one, params.layers, is_leaf=is_weight))


def in_fp8_products(params: Params) -> Params:
    """For `adamw`'s `fp8`: which weights the model multiplies by under `fp8=True`."""
    flags = map_weights(lambda *_: True, jax.tree.map(lambda _: False, params))
    return dataclasses.replace(flags, **{"embedding" if params.head is None else "head": True})


def takes_weight_decay(params: Any) -> Any:
    """For `adamw`'s `mask`: the matrices and tables, and not the norms and biases."""
    return jax.tree.map_with_path(
        lambda path, x: x.ndim > 1 and not jax.tree_util.keystr(path).endswith("_bias"), params
    )


@default_layouts.register
def muon_layouts(params: Params) -> Params:
    """Muon's matrices: q, k, v, out, gate, up, down, and each expert's. Tables and routers are not."""

    def layout(layer: int, name: str, w: Any) -> MuonLayout:
        if name == "qkv" and params.layers[layer].mixer is None:
            queries = params.layers[layer].out.shape[0]
            return MuonLayout(widths=(queries, *[(w.shape[1] - queries) // 2] * 2))
        if name == "gate_up":  # It may have no gate.
            width = params.layers[layer].matrices["down"].shape[0]
            return MuonLayout(widths=(width,) * (w.shape[1] // width))
        return MuonLayout(-2, -1)

    marked = map_weights(layout, params, MATRICES + STACKS)
    return jax.tree.map(lambda x: x if isinstance(x, MuonLayout) else None, marked)


def layer_columns(config: ModelConfig) -> int:
    """How many vectors of `width` weights a token meets in all the `MATRICES`, routers and chosen experts."""

    def columns(layer: int) -> int:
        (qkv, out, gated), mixture = config.widths_of(config.mixer_of(layer)), config.experts_of(layer)
        routed = mixture.count + 3 * mixture.top_k * mixture.mlp_width if mixture else 0
        return qkv + (1 + gated) * out + (2 + config.gated_mlp) * (config.mlp_width_of(layer) or 0) + routed

    return sum(map(columns, range(config.layers)))


def count_params(config: ModelConfig) -> int:
    return sum(x.size for x in jax.tree.leaves(abstract_params(config)))
