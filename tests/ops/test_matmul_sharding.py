"""`xt.matmul` on a mesh with two axes, in the layouts of data, tensor and fully sharded parallelism."""

import jax
import numpy as np
import pytest
from jax import P

import xtrain_jax as xt

OVER_DATA = jax.vmap(xt.matmul, (0, None))


def manual_over_data(x, w):
    return jax.shard_map(xt.matmul, in_specs=(P("data"), P()), out_specs=P("data"), axis_names={"data"})(x, w)


LAYOUTS = {
    "fully sharded weight": (xt.matmul, P("data"), P("data")),
    "summed axis split": (xt.matmul, P("data", None, "tensor"), P("tensor")),
    "vmap over one axis": (OVER_DATA, P("data"), P(None, "tensor")),
    "shard_map over one axis": (manual_over_data, P("data"), P(None, "tensor")),
    "reduced weight": (xt.matmul, P("data"), P(reduced={"data"})),
}


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "tensor"), devices=jax.devices("cpu")[:4])):
        yield


def gradients(gemm):
    return jax.jit(jax.grad(lambda x, w: (gemm(x, w) ** 2).sum() / 2, (0, 1)))


@pytest.mark.parametrize("setting", ["xla", "interpret"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_equal_those_of_one_device(setting, layout):
    if setting == "interpret" and jax.default_backend() != "cpu":
        pytest.skip("the interpreter's threads would run on the GPU")
    gemm, x_spec, w_spec = LAYOUTS[layout]
    random = np.random.default_rng(0)
    x, w = random.integers(-3, 4, (2, 4, 8)).astype("f"), random.integers(-3, 4, (8, 6)).astype("f")
    with xt.implementation(setting):
        dx, dw = gradients(gemm)(jax.device_put(x, x_spec), jax.device_put(w, w_spec))
    np.testing.assert_array_equal(dx, x @ w @ w.T)
    np.testing.assert_array_equal(jax.reshard(dw, P()), np.einsum("bmk,bmn->kn", x, x @ w))


@pytest.mark.lowering
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sharded_gemms_lower_for_hopper(layout):
    gemm, x_spec, w_spec = LAYOUTS[layout]
    x = jax.ShapeDtypeStruct((4, 512, 256), "bfloat16", sharding=x_spec)
    w = jax.ShapeDtypeStruct((256, 512), "bfloat16", sharding=w_spec)
    with xt.implementation("pallas"):
        assert "dot_general" not in xt.testing.lower_for_hopper(gradients(gemm), x, w).as_text()
