"""The interpreter reduces a row across warpgroups through shared memory, as a GPU does."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import xtrain_jax as xt
from pallas_kernels import target
from pallas_kernels.rowwise import norm, persistent
from pallas_kernels.rowwise.tiler import choose_tiler

FLOAT32 = jnp.dtype("float32")


def numbered(rows, width):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(0).integers(0, 8, (rows, width)).astype(np.float32)


def sum_in_a_loop(x, warpgroups_per_row):
    """Each row's sum in every column, by a persistent kernel, which reuses the reduction's slots."""
    tiler = choose_tiler(x.shape, 4, FLOAT32, registers=4, row_registers=32)
    assert (tiler.warpgroups_per_row, tiler.segments) == (warpgroups_per_row, 1)

    def body(tile, readers, _weights, _per_row, y_gmem):
        tile.store(y_gmem, *tile.row_sums([readers["x"]()]))
        return ()

    return persistent.run(tiler, body, {"x": x}, [], {}, x, sums=0, name="row_sums")[0]


# Two rows to a program, each with a barrier of its own; and one row, whose last warpgroup is partly outside.
@pytest.mark.parametrize(("shape", "warpgroups_per_row"), [((7, 1024), 2), ((3, 1100), 3)])
def test_each_warpgroup_gets_the_sum_of_its_whole_row(shape, warpgroups_per_row):
    x = numbered(*shape)
    got = xt.testing.interpret(lambda x: sum_in_a_loop(x, warpgroups_per_row), x)
    np.testing.assert_array_equal(got, np.broadcast_to(x.sum(1, keepdims=True), shape))


def test_the_reduction_races_without_its_barriers(monkeypatch):
    monkeypatch.setattr(plgpu, "barrier_arrive", lambda _: None)
    monkeypatch.setattr(plgpu, "barrier_wait", lambda _: None)
    with pytest.raises(xt.testing.KernelError, match=r"(?i)race"):
        xt.testing.interpret(lambda x: sum_in_a_loop(x, 2), numbered(1, 1024))


def test_a_row_is_split_over_sms_and_warpgroups_at_once():
    x, weight = numbered(1, 2500), np.ones(2500, np.float32)

    def layer_norm(x, weight):
        with target.assume(target.Target((9, 0), num_sms=8, interpreted=True)):
            tiler = norm._split_row_tiler([x], [weight])
            assert (tiler.warpgroups_per_row, tiler.vectors_per_thread) == (2, 3)
            return norm.forward(x, [weight], eps=0.0, subtract_mean=True, dtype=FLOAT32)[0]

    want = (x - x.mean(dtype=np.float64)) / x.std(dtype=np.float64)
    np.testing.assert_allclose(xt.testing.interpret(layer_norm, x, weight), want, atol=1e-5)
