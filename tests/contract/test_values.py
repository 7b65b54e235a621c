"""Every op is right in any dtype and with empty axes, pure, repeatable, and blind to its padding."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.contract.entry import RAGGED, TINY
from tests.contract.oracle import check, cotangents_for, on_the_cpu, program
from tests.contract.table import OPS, PUBLIC_OPS, on_each_route
from tests.support.hardware import KERNEL_ROUTE


def test_every_public_op_is_in_the_table():
    # `muon` is made of `orthogonalize` and `adamw`, which are in it.
    assert set(PUBLIC_OPS) - {"muon"} == {op.name.partition(",")[0] for op in OPS}


def run(op, args):
    return jax.device_get(program(op.function)(args, cotangents_for(op.textbook, args)))


def bits(tree):
    return jax.tree.map(lambda x: np.asarray(x).tobytes(), tree)


@on_each_route(always=True, must=True)
def test_float32_is_right_pure_and_repeatable(op, route):
    originals = op.draw()
    args = jax.tree.map(jnp.array, originals)
    first = check(op, args)
    assert bits(args) == bits(originals)
    assert bits(run(op, args)) == bits(first)

    if op.padding:
        clean, poisoned = (list(op.padding(np.float32(fill), *originals)) for fill in (0, np.nan))
        assert any(np.isnan(x).any() for x in poisoned)
        chex.assert_tree_all_finite(found := run(op, poisoned))
        chex.assert_trees_all_equal(found, run(op, clean))

    if op.rowwise and op.args[0].has_rows:
        # A tile that runs past its row's end meets the next row.
        originals[0][1, 1] = np.nan
        others = np.arange(6).reshape(RAGGED["..."]) != 4
        found, first = (
            [*jax.tree.leaves(r["values"]), r["gradients"][0]] for r in (run(op, originals), first)
        )
        for ours, before in zip(found, first, strict=True):
            np.testing.assert_allclose(ours[others], np.asarray(before)[others], rtol=1e-5, atol=1e-5)


@on_each_route(lambda op: op.has_kernels)
def test_float16_is_right(op, route):
    check(op, op.draw("float16"))


@on_each_route()
def test_float64_stays_float64_or_is_refused(op, route, x64):
    if op.widest(route) == "float64":
        check(op, op.draw("float64"))
    else:
        with pytest.raises(ValueError, match=r"float64.*cannot run as a kernel"):
            op.function(*op.draw("float64"))


@on_each_route(lambda op: op.has_kernels, always=KERNEL_ROUTE == "pallas")
def test_bfloat16_is_summed_in_float32(op, route):
    """A running sum of a thousand of these would lose a quarter in bfloat16. The interpreter gets fewer."""

    def positive(rng, shape):
        return np.abs(rng.standard_normal(shape))

    cases = [{"...": (1000,)}, {"d": 1000, "t": 1000}][: 2 if {"d", "t"} & set(op.axes) else 1]
    for sizes in [{"...": (37,), "d": 40}] if route == "interpret" else cases:
        check(op, op.draw("bfloat16", TINY | sizes, values=positive), values=positive)


@on_each_route(lambda op: sum(arg.is_float for arg in op.args) > 1)
def test_dtypes_promote_as_in_jax_and_x64_widens_nothing(op, route, x64):
    first, *rest = op.draw()
    check(op, [first.astype(jnp.bfloat16), *(x.astype(np.int64) if x.dtype == np.int32 else x for x in rest)])


@on_each_route()
def test_any_axis_may_be_empty(op, route):
    for axis in op.axes:
        if axis not in op.nonempty:
            check(op, op.draw(sizes=TINY | {axis: (2, 0) if axis == "..." else 0}), floor=1)


@on_each_route(lambda op: op.in_place is not None, always=True)
def test_a_donated_array_is_overwritten(op, route):
    sizes = TINY if route == "interpret" else TINY | {"...": (512,), "d": 1024, "v": 8192}
    args = jax.tree.map(jnp.array, op.draw(sizes=sizes))
    want = jax.device_get(op.function(*args))
    address, size = args[op.in_place].unsafe_buffer_pointer(), args[op.in_place].nbytes
    donated = [i for i, arg in enumerate(op.args) if i == op.in_place or arg.wide]
    compiled = jax.jit(op.function, donate_argnums=donated).lower(*args).compile()
    got = compiled(*args)
    assert jax.tree.leaves(got)[0].unsafe_buffer_pointer() == address
    chex.assert_trees_all_close(got, want, atol=1e-5)
    if route == "pallas":
        assert compiled.memory_analysis().temp_size_in_bytes < size / 2


@pytest.mark.gpu
@pytest.mark.timeout(300)
def test_offsets_do_not_wrap_past_2_to_the_31(kernel_route):
    """One op after another, so that only one has the card's memory. Their last rows alone are not zero."""
    for op in OPS:
        if not op.rowwise or any(arg.wide for arg in op.args):
            continue
        sizes = {"...": (16,), "d": 256, "f": 256, "v": 16, "s": 16, "t": 1024, "h": 2, "e": 32}
        last = op.draw("bfloat16", sizes)
        rows = op.rows_past_2_to_the_31(sizes) + 16

        def at_the_end(*last, op=op, rows=rows):
            args = [
                jnp.pad(x, [(rows - 16, 0)] + [(0, 0)] * (x.ndim - 1)) if arg.has_rows else x
                for x, arg in zip(last, op.args, strict=True)
            ]
            return jax.tree.map(lambda y: y[-16:], jax.lax.optimization_barrier(op.function(*args)))

        want = on_the_cpu(op.textbook, *(x if x.dtype == np.int32 else x.astype(np.float32) for x in last))
        got = jax.tree.map(lambda y: np.asarray(y, np.float32), jax.jit(at_the_end)(*last))
        chex.assert_trees_all_close(got, want, rtol=0.02, atol=0.05, custom_message=op.name)
