"""A kernel that reads one element too far. `make memcheck` must report it, or its silence means nothing."""

import jax
import jax.numpy as jnp

from pallas_kernels import target


@jax.jit
def element(x, index):
    """Of the middle one of three temporaries, which XLA would by default put in one allocation."""

    def body(x_gmem, index_gmem, y_gmem):
        y_gmem[0] = x_gmem[index_gmem[0]]

    kernel = target.launch(body, name="past_the_end", out_type=jax.ShapeDtypeStruct((1,), x.dtype))
    return sum(
        map(kernel, jax.lax.optimization_barrier([2 * x, 3 * x, 4 * x]), [0 * index, index, 0 * index])
    )


if __name__ == "__main__":
    print(element(jnp.ones(97), jnp.array([97])))
