import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_routes_agree_on_many_leaves(dtype):
    rng = np.random.default_rng(0)
    params = [jnp.asarray(rng.normal(size=n), dtype) for n in (1, 3, 8, 2047, 2048, 2049, 4096, 10000, 70001) * 3]
    tx, results = xt.adamw(1e-2, max_grad_norm=1.0, compute_dtype="bfloat16"), []
    for route in ("xla", "pallas"):
        with xt.implementation(route):
            results.append(jax.tree.leaves(tx.step(params, params[:], tx.init(params))))
    for want, got in zip(*results, strict=True):
        np.testing.assert_allclose(np.float64(got), np.float64(want), rtol=1e-5 if got.itemsize == 4 else 1e-2, atol=1e-7)
