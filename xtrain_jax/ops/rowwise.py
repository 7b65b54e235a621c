"""What the ops that treat each row alike have in common: their dtypes, their GPUs and their `vmap` rule."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from xtrain_jax.ops.op import Apply, Arrays, Op

FLOATS = tuple(map(jnp.dtype, ("bfloat16", "float16", "float32", "float64")))


def float_dtype(op: str, dtype: DTypeLike | None = None, /, **arrays: jax.Array | None) -> jnp.dtype:
    """`dtype`, or by default what `arrays` promote to. Raises unless both are among `FLOATS`."""
    given = {name: x for name, x in arrays.items() if x is not None}
    promoted = jnp.result_type(*given.values())
    if promoted not in FLOATS:
        got = ", ".join(f"{name} of {x.dtype}" for name, x in given.items())
        raise TypeError(f"{op} takes bfloat16, float16, float32 or float64; got {got}. Cast with astype.")
    if dtype is not None and jnp.dtype(dtype) not in FLOATS:
        raise TypeError(f"{op}: dtype must be bfloat16, float16, float32 or float64; got {jnp.dtype(dtype)}.")
    return jnp.dtype(promoted if dtype is None else jax.dtypes.canonicalize_dtype(dtype))


def as_floats(dtype: jnp.dtype, *arrays: jax.Array | None) -> Arrays:
    """The arrays that are not None, with any integers among them cast to `dtype`."""
    return tuple(x if x.dtype in FLOATS else x.astype(dtype) for x in arrays if x is not None)


def fold_rows(
    op: Op, apply: Apply, args: Arrays, mapped: Sequence[bool], shared: Sequence[bool]
) -> Arrays | None:
    """`Op.fold` for an op with any leading axes, to which a mapped axis is just more rows.

    The `shared` arguments, such as weights, serve every row. If one of them is mapped this gives None.
    """
    if any(m and s for m, s in zip(mapped, shared, strict=True)):
        return None
    size = args[list(mapped).index(True)].shape[0]
    stacked = (
        x if m or s else jax.lax.broadcast(x, (size,)) for x, m, s in zip(args, mapped, shared, strict=True)
    )
    return apply(op, *stacked)
