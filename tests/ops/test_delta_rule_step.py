"""The kernel for one token of the gated delta rule, against the recurrence in float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from tests.contract import textbook
from tests.contract.oracle import assert_matches, cotangents_for, program
from tests.support.rowwise_checks import on_gpu, precision, random


@dataclasses.dataclass(frozen=True)
class StepCase:
    """Two key heads serve four heads. The second row has finished, and its token is NaN."""

    dk: int
    dv: int
    dtype: type = jnp.bfloat16
    normalize_qk: bool = True
    batch: int = 2

    def args(self):
        wide, gates = np.promote_types(self.dtype, np.float32), (self.batch, 1, 4)
        q, k = (random(i, (self.batch, 1, 2, self.dk), self.dtype) for i in (0, 1))
        g, beta = -np.abs(random(2, gates, wide)), np.abs(np.sin(random(3, gates, wide)))
        g[0, 0, 0] = -1e4
        state = random(5, (self.batch, 4, self.dk, self.dv), wide)
        return [
            q,
            k,
            random(4, (*gates, self.dv), self.dtype),
            g,
            beta,
            state,
            np.int32(np.arange(self.batch) != 1),
        ]

    def ours(self, *args):
        return xt.gated_delta_rule(
            *args[:5], initial_state=args[5], lengths=args[6], normalize_qk=self.normalize_qk
        )

    def textbook(self, *args):
        return textbook.gated_delta_rule(
            *args[:6], jnp.zeros((self.batch, 1), int), args[6], self.normalize_qk
        )


CASES = [
    pytest.param(StepCase(13, 70, jnp.float32), id="ragged"),
    pytest.param(StepCase(1, 3, jnp.float32), id="a key of one"),
    on_gpu(StepCase(128, 128, batch=67), id="a model's"),
    on_gpu(StepCase(64, 256, jnp.float16, normalize_qk=False), id="not normalised"),
    on_gpu(StepCase(256, 64), id="the longest keys"),
    on_gpu(StepCase(200, 33, jnp.float64), id="float64"),
]


@pytest.mark.must
@pytest.mark.parametrize("case", CASES)
def test_a_step_is_the_recurrence(kernel_route, case):
    with precision(case.dtype):
        args = case.args()
        cotangents, poisoned = cotangents_for(case.textbook, args), [x.copy() for x in args]
        for x in poisoned[:5]:
            x[1] = np.nan
        found = program(case.ours)(poisoned, cotangents)
        assert_matches(found, case.textbook, args, cotangents, floor=1)
    np.testing.assert_array_equal(found["values"][1][1], args[5][1])


@pytest.mark.gpu
def test_a_donated_state_is_updated_in_place(kernel_route):
    case = StepCase(128, 128, batch=64)
    args = jax.tree.map(jnp.array, case.args())
    step, address = (
        jax.jit(case.ours, donate_argnums=5).lower(*args).compile(),
        args[5].unsafe_buffer_pointer(),
    )
    assert step.memory_analysis().temp_size_in_bytes < args[5].nbytes / 8
    assert step(*args)[1].unsafe_buffer_pointer() == address


def test_with_no_state_a_step_starts_from_zero(kernel_route):
    k, v = np.float32([[[0.6, 0.8]]]), np.float32([[[2, 3]]])
    out, state = xt.gated_delta_rule(
        k, k, v, np.zeros((1, 1), np.float32), np.ones((1, 1), np.float32), scale=1
    )
    np.testing.assert_allclose(out, v, rtol=1e-6)
    np.testing.assert_allclose(state[0], np.outer(k, v), rtol=1e-6)


def test_decoding_takes_the_kernel_on_ampere_too():
    case = StepCase(128, 128)
    with target.assume(target.Target((8, 0), num_sms=108)):
        assert [entry.route for entry in xt.explain(case.ours, *case.args())] == ["pallas"]
