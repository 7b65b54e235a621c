"""What the interpreter's warpgroups compute, an equation at a time, is what XLA computes."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

from tests.support.compilations import compilations
from xtrain_jax.testing import stepping

pytestmark = pytest.mark.oldest


def stepped(function, *args):
    jaxpr = jax.make_jaxpr(function)(*args)
    return stepping.run(jaxpr, jaxpr.consts, *args)


def assert_as_xla(function, *args):
    want = jax.tree.leaves(jax.device_get(jax.jit(function)(*args)))
    chex.assert_trees_all_equal(list(map(np.asarray, stepped(function, *args))), want, strict=True)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8"])
def test_integers_wrap_and_divide_as_on_xla(dtype):
    def arithmetic(x, y):
        binary = lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, jnp.floor_divide
        binary += lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.shift_right_logical
        binary += lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge
        casts = [x.astype(each) for each in ("bool", "uint8", "int16", "uint32", "float32")]
        return [f(x, y) for f in binary], casts, lax.sign(x), ~x, ~(x < y)

    limits = np.iinfo(dtype)
    values = np.array([limits.min, -7, -1, 0, 1, 2, 7, limits.max]).astype(dtype)
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    assert_as_xla(arithmetic, x, y)
    assert_as_xla(lambda x, y: lax.map(lambda pair: arithmetic(*pair), (x, y)), x, y)  # on scalars


@pytest.mark.parametrize("dtype", ["int32", "bfloat16", "float8_e4m3fn"])
def test_data_moves_as_on_xla(dtype):
    def moves(x):
        return (
            lax.broadcast_in_dim(x[:, :1], (2, 5, 3, 4), (0, 2, 3)),
            lax.concatenate([x, x[:, 1:]], 1),
            lax.reshape(x, (6, 4), (2, 0, 1)),
            lax.reshape(x[0, 0, 0], (1, 1)),
            lax.select_n(np.arange(24, dtype=np.int32).reshape(x.shape) % 3, x, x[::-1], x[:, ::-1]),
            lax.select(np.arange(24).reshape(x.shape) % 2 == 0, x, x[::-1]),
            lax.select(False, x, x[::-1]),
            lax.slice(x, (1, 0, 1), (2, 3, 4), (1, 2, 2)),
            x.transpose(2, 0, 1),
        )

    assert_as_xla(moves, np.arange(24).reshape(2, 3, 4).astype(dtype))


def test_loops_branches_and_keys_run_as_on_xla():
    def program(x, n):
        def step(carry, row):
            carry = lax.switch(row[0].astype(int) % 3, [jnp.negative, lambda y: y + row, jax.nn.relu], carry)
            return carry, carry + n

        scans = [lax.scan(step, x[1], x, reverse=reverse) for reverse in (False, True)]
        loop = lax.while_loop(lambda y: y[0, 0] < n, lambda y: y + x[1, 0], x)
        return scans, loop, jax.random.bits(jax.random.split(jax.random.key(n))[1], (3,))

    assert_as_xla(program, np.arange(20, dtype=np.float32).reshape(5, 4), np.int32(11))


def test_a_value_that_was_read_does_not_change_with_the_memory():
    memory = np.zeros(3, np.float32)

    def read_and_overwrite():
        value = io_callback(lambda: memory[:], jax.typeof(memory))
        io_callback(lambda: memory.fill(1), None)
        return value

    assert stepped(read_and_overwrite)[0].tolist() == [0, 0, 0] != memory.tolist()


def test_programs_share_what_xla_compiles():
    x = np.ones(17, np.float32)
    stepped(lambda x: jnp.exp(x) * x, x)
    with compilations() as compiled:
        stepped(lambda x: jnp.exp(x * x), x)
    assert compiled == []
