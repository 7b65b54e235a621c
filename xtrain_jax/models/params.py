"""The transformer's weights. A matrix is `[in, out]`, and a table has a row for each token."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.weights import Weight, is_weight
from xtrain_jax.ops import routing
from xtrain_jax.ops.quantize import QuantizedArray

INIT_SCALE = 0.02
MATRICES = ("qkv", "out", "gate_up", "down")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    """`qkv` holds the query heads' columns, then the keys', then the values'; `gate_up` the gate's first."""

    attention_norm: Float[Array, " width"]
    qkv: Weight  # [width, qkv_width]
    qkv_bias: Float[Array, " qkv_width"] | None
    q_norm: Float[Array, " head_dim"] | None
    k_norm: Float[Array, " head_dim"] | None
    out: Weight  # [heads · head_dim, width]
    mlp_norm: Float[Array, " width"]
    gate_up: Weight  # [width, 2 · mlp_width]
    down: Weight  # [mlp_width, width]
    out_bias: Float[Array, " width"] | None = None
    gate_up_bias: Float[Array, " 2*mlp_width"] | None = None
    down_bias: Float[Array, " width"] | None = None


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


def compute_dtype() -> DTypeLike:
    """bfloat16, except where XLA runs everything on a CPU, which would have to emulate it."""
    on_cpu = jax.default_backend() == "cpu" and routing.current_request().target is None
    return jnp.float32 if on_cpu else jnp.bfloat16


def init_params(config: ModelConfig, key: PRNGKeyArray, *, dtype: DTypeLike = jnp.float32) -> Params:
    """Fresh weights: normal with a deviation of 0.02, norms at 1 and biases at 0.

    The two matrices of a layer that write to the residual stream start `sqrt(2 · layers)` times smaller,
    so that the stream's size does not grow with depth.
    """
    keys = iter(jax.random.split(key, 4 * config.layers + 2))
    width, head_dim = config.width, config.head_dim
    qkv_width = (config.heads + 2 * config.kv_heads) * head_dim
    residual_scale = INIT_SCALE / math.sqrt(2 * config.layers)

    def normal(rows: int, columns: int, scale: float = INIT_SCALE) -> jax.Array:
        return (jax.random.normal(next(keys), (rows, columns), jnp.float32) * scale).astype(dtype)

    def layer() -> Layer:
        return Layer(
            attention_norm=jnp.ones(width, dtype),
            qkv=normal(width, qkv_width),
            qkv_bias=jnp.zeros(qkv_width, dtype) if config.qkv_bias else None,
            q_norm=jnp.ones(head_dim, dtype) if config.qk_norm else None,
            k_norm=jnp.ones(head_dim, dtype) if config.qk_norm else None,
            out=normal(config.heads * head_dim, width, residual_scale),
            mlp_norm=jnp.ones(width, dtype),
            gate_up=normal(width, 2 * config.mlp_width),
            down=normal(config.mlp_width, width, residual_scale),
            out_bias=jnp.zeros(width, dtype) if config.out_bias else None,
            gate_up_bias=jnp.zeros(2 * config.mlp_width, dtype) if config.mlp_bias else None,
            down_bias=jnp.zeros(width, dtype) if config.mlp_bias else None,
        )

    return Params(
        embedding=normal(config.vocab_size, width),
        layers=tuple(layer() for _ in range(config.layers)),
        final_norm=jnp.ones(width, dtype),
        head=None if config.tied_head else normal(config.vocab_size, width),
    )


def abstract_params(config: ModelConfig) -> Params:
    """The shapes of the weights, as `jax.ShapeDtypeStruct`s. Nothing is allocated."""
    return jax.eval_shape(lambda: init_params(config, jax.random.key(0)))


def _shapes(params: Params) -> dict[str, list[int]]:
    weights = jax.tree.leaves_with_path(params, is_leaf=is_weight)
    return {jax.tree_util.keystr(path): list(weight.shape) for path, weight in weights}


def check_params(config: ModelConfig, params: Params) -> None:
    """Refuses weights that are not those of `config`."""
    wanted, given = _shapes(abstract_params(config)), _shapes(params)
    if isinstance(params.head, QuantizedArray):
        wanted[".head"] = [config.width, config.vocab_size]
    for name in wanted | given:
        if wanted.get(name) != given.get(name):
            raise ValueError(
                f"params{name} is {given.get(name, 'absent')}, but by config it is "
                f"{wanted.get(name, 'absent')}. Pass the config that the params were made with."
            )


def count_params(config: ModelConfig) -> int:
    return sum(x.size for x in jax.tree.leaves(abstract_params(config)))
