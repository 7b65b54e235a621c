"""Every op composes with JAX's transformations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import lax
from jax.test_util import check_grads

import xtrain_jax as xt
from tests.contract.entry import TINY
from tests.contract.oracle import check, of_floats, on_the_cpu
from tests.contract.table import OPS, on_each_route, routes_of
from tests.support.compilations import compilations


def test_a_compilation_is_heard():
    with compilations() as compiled:
        jax.jit(lambda x: x + 1)(1)
    assert compiled


class TestVariants(chex.TestCase):
    """A class, because chex makes its variants as methods."""

    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    @parameterized.named_parameters(
        (f"_{op.__name__}_{route}", op, route) for op in OPS for route in routes_of(op)
    )
    def test_strided_inputs_are_right_and_compile_once(self, op, route):
        args = [np.stack([x, x, x], -1)[..., 1] for x in op.draw(sizes=TINY)]
        want = on_the_cpu(op.textbook, *args)
        with xt.implementation(route):
            call = self.variant(op.function)
            chex.assert_trees_all_close(jax.device_get(call(*args)), want, rtol=1e-3, atol=1e-3)
            with compilations() as compiled:
                call(*args)
            assert not compiled


@pytest.mark.timeout(300)  # about ten programs
@on_each_route()
def test_forward_and_reverse_mode_to_the_second_order(op, route, x64):
    function, floats = of_floats(op.function, op.draw(op.widest(route), TINY))
    check_grads(
        jax.jit(function),
        floats,
        order=2,
        modes=("fwd", "rev"),
        eps=1e-4 if floats[0].itemsize == 8 else 1e-2,
    )


@on_each_route()
def test_scan_of_checkpoint_of_vmap_over_the_first_argument(op, route):
    def transform(function):
        def scanned(first, *rest):
            mapped = jax.checkpoint(jax.vmap(function, (0, *[None] * len(rest))))
            return lax.scan(
                lambda _, x: (None, mapped(x, *rest)), None, first.reshape(2, 3, *first.shape[1:])
            )[1]

        return scanned

    check(op, op.draw(sizes=TINY, batch=[6] + [None] * (len(op.args) - 1)), transform=transform)


@pytest.mark.gpu
@pytest.mark.parametrize("op", [op for op in OPS if op.in_place is not None or op.name == "decode_attention"])
def test_in_a_loop_over_slices_an_update_lands_in_the_result(op, kernel_route):
    """XLA would hand the kernel its slices in place, and lose track of which result is which argument."""
    dtype, sizes = ("float32", TINY) if op.sixteen_bits is None else ("float16", TINY | op.sixteen_bits)
    args = op.draw(dtype, sizes | {"d": 64, "f": 64, "e": 64}, batch=[2] * len(op.args))
    check(op, args, transform=lambda function: lambda *args: lax.map(lambda one: function(*one), args))


@on_each_route(lambda op: len(op.args) > 1)
def test_vmap_over_the_last_axis_of_the_other_arguments(op, route):
    others = len(op.args) - 1
    first, *rest = op.draw(sizes=TINY, batch=[None] + [3] * others)
    args = [first, *(jnp.moveaxis(x, 0, -1) for x in rest)]
    check(op, args, transform=lambda function: jax.vmap(function, (None, *[-1] * others)))
