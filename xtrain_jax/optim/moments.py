"""How a moment is stored: as an array of floats, or as block-scaled 8-bit codes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.formulas import block_scaling
from pallas_kernels.formulas.block_scaling import BLOCK_SIZE
from pallas_kernels.formulas.dtypes import accumulation_dtype
from xtrain_jax.dispatch.sharding import pieces, spec_of

EIGHT_BITS = jnp.dtype("int8")  # how a caller asks for `BlockScaled`


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockScaled:
    """A moment as uint8 `codes` of its own shape, and an exponent for every 64 along the last axis."""

    codes: jax.Array
    exponents: jax.Array
    signed: bool = jax.tree.static()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def dtype(self) -> jnp.dtype:
        return EIGHT_BITS

    def dense(self) -> jax.Array:
        """The moment in float32."""
        values = block_scaling.decode(_in_blocks(self.codes), self.exponents[..., None], signed=self.signed)
        return values.reshape(self.shape)


def is_block_scaled(node: Any) -> bool:
    return isinstance(node, BlockScaled)


def checked_dtype(name: str, dtype: DTypeLike | None, *others: str) -> jnp.dtype | None:
    """The argument `name` as a dtype. `others` are allowed beside those that every moment may have."""
    allowed = ("int8", "bfloat16", *others, "float32", "float64")
    if dtype is not None and (dtype := jnp.dtype(dtype)).name not in allowed:
        raise TypeError(f"{name} must be None or one of {', '.join(allowed)}; got {dtype}.")
    return None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)


def stored_dtype(param: Any, asked: jnp.dtype | None) -> jnp.dtype:
    """Vectors, and rows that are not whole blocks, get bfloat16 in place of 8 bits."""
    if asked is None:
        return jnp.dtype(accumulation_dtype(param.dtype))
    has_blocks = param.ndim > 1 and param.size > 0 and param.shape[-1] % BLOCK_SIZE == 0
    return jnp.dtype(jnp.bfloat16) if asked == EIGHT_BITS and not has_blocks else asked


@jax.jit
def _in_blocks(x: jax.Array) -> jax.Array:
    """`x` with a last axis of one block. Rows are gathered if their split over devices would cut a block."""
    aval, blocks = jax.typeof(x), x.shape[-1] // BLOCK_SIZE
    if blocks % pieces(aval, -1):
        x = jax.reshard(x, aval.sharding.update(spec=jax.P(*spec_of(x)[:-1], None)))
    return x.reshape(*x.shape[:-1], blocks, BLOCK_SIZE)


def zeros(param: jax.Array, asked: jnp.dtype | None, *, signed: bool) -> jax.Array | BlockScaled:
    """A moment of zero, which is split over devices as `param` is."""
    if (dtype := stored_dtype(param, asked)) != EIGHT_BITS:
        return jnp.zeros_like(param, dtype)
    codes = jnp.zeros_like(param, jnp.uint8)
    return BlockScaled(codes, _in_blocks(codes)[..., 0], signed)
