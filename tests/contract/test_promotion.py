"""An op's own casts to float32, and its float32 states and totals, pass under strict dtype promotion."""

import jax
import pytest

import xtrain_jax as xt
from tests.contract.oracle import of_floats
from tests.contract.table import OPS

# The tests' own code around these mixes dtypes.
MIXED = "quantize", "attention, programmed"


@pytest.mark.parametrize("op", [op for op in OPS if op.name not in MIXED], ids=lambda op: op.name)
def test_both_passes_in_bfloat16_take_strict_dtype_promotion(op):
    function, floats = of_floats(op.function, op.draw("bfloat16"))

    def both_passes(*floats):
        outputs, pull_back = jax.vjp(function, *floats)
        return outputs, pull_back(outputs)

    with xt.implementation("xla"):
        expected = jax.eval_shape(both_passes, *floats)
        with jax.numpy_dtype_promotion("strict"):
            assert jax.eval_shape(both_passes, *floats) == expected
