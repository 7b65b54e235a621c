"""The contract, for the kernels that take only 16-bit inputs, which the other files' float32 never reaches.

Interpreting them is dear, so without a GPU these are slow tests.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import xtrain_jax as xt
from tests.contract.entry import TINY
from tests.contract.oracle import (
    TOLERANCE,
    assert_matches,
    check,
    cotangents_for,
    of_floats,
    on_the_cpu,
    program,
    values_and_gradients,
)
from tests.contract.table import OPS
from tests.support.hardware import ON_HOPPER

pytestmark = [
    pytest.mark.parametrize("op", [op for op in OPS if op.sixteen_bits is not None]),
    pytest.mark.usefixtures("kernel_arch", "kernel_route"),
    *[pytest.mark.slow] * (not ON_HOPPER),
]


@pytest.fixture(autouse=True)
def with_float16_kernels(op, kernel_arch):
    if kernel_arch != "sm_90" and not op.name.startswith(("attention", "decode_attention", "grouped_matmul")):
        pytest.skip("only Hopper has float16 kernels of this op's own")


def draw(op, sizes=None, **options):
    """In float16, whose tolerance is the tighter."""
    return op.draw("float16", TINY | op.sixteen_bits | (sizes or {}), **options)


@pytest.mark.also_interpreted("sm_80")
def test_its_own_kernel_runs_and_is_right_repeatable_and_blind_to_padding(op):
    args = draw(op)
    assert any(
        e.op.startswith(op.name.partition(",")[0]) and e.route != "xla"
        for e in xt.explain(op.function, *args)
    )

    def run(args):
        return jax.device_get(program(op.function)(list(args), cotangents_for(op.textbook, args)))

    chex.assert_trees_all_equal(jax.device_get(check(op, args)), run(args))
    if op.padding:
        clean, poisoned = (run(op.padding(np.float16(fill), *args)) for fill in (0, np.nan))
        chex.assert_tree_all_finite(poisoned)
        chex.assert_trees_all_equal(poisoned, clean)


def test_there_may_be_no_rows(op):
    if "..." in op.axes and "..." not in op.nonempty:
        check(op, draw(op, {"...": (2, 0)}), floor=1)


def test_scan_of_checkpoint_of_vmap(op):
    def transform(function):
        def scanned(first, *rest):
            mapped = jax.checkpoint(jax.vmap(function, (0, *[None] * len(rest))))
            return lax.scan(lambda _, x: (None, mapped(x, *rest)), None, first[None])[1]

        return scanned

    check(op, draw(op, batch=[2] + [None] * (len(op.args) - 1)), transform=transform)


def test_forward_mode_and_a_second_derivative(op):
    def derivatives(function, args):
        function, floats = of_floats(function, args)
        directions = [jnp.flip(x) / 2 for x in floats]

        def loss(floats):
            return sum(jnp.sin(y / 4).sum() for y in jax.tree.leaves(function(*floats)))

        return jax.jvp(function, floats, directions)[1], jax.jvp(jax.grad(loss), [floats], [directions])[1]

    args = draw(op)
    got = jax.jit(lambda args: derivatives(op.function, args))(args)
    wide = [x.astype(np.float32) if arg.is_float else x for x, arg in zip(args, op.args, strict=True)]
    want = on_the_cpu(lambda args: derivatives(op.textbook, args), wide)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        atol = 4 * TOLERANCE["float16"] * np.abs(theirs).max()  # for four passes' roundings
        np.testing.assert_allclose(np.asarray(ours, np.float32), theirs, rtol=0, atol=atol)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs 2 devices, as the CPU has here")
def test_rows_split_over_devices_have_the_weights_gradients_summed_once(op):
    args = draw(op)
    cotangents = cotangents_for(op.textbook, args)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])):
        placed = jax.device_put(args, [P("data") if arg.has_rows else P() for arg in op.args])
        got = jax.jit(values_and_gradients(op.function))(placed, cotangents)
    assert_matches(got, op.textbook, args, cotangents)
