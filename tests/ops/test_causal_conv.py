"""The convolution's kernels against the token-by-token form, at shapes that the contract lacks."""

import dataclasses

import chex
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
class ConvCase:
    """`given` names the optional arguments. Documents are about four tokens long."""

    shape: tuple[int, int, int]
    given: str = ""
    split: tuple[int, ...] = ()
    width: int = 4
    dtype: type = jnp.bfloat16

    def args(self):
        (batch, seq, channels), rng = self.shape, np.random.default_rng(0)
        optional = dict(
            bias=random(2, channels, self.dtype),
            initial_state=random(3, (batch, self.width - 1, channels), self.dtype),
            segment_ids=np.cumsum(rng.random((batch, seq)) < 0.25, 1, np.int32),
            lengths=np.int32(seq - 1 - np.arange(batch) * seq // batch),
        )
        weight = random(1, (self.width, channels), self.dtype)
        return [random(0, self.shape, self.dtype), weight, *(optional[name] for name in self.given.split())]

    def ours(self, x, weight, *rest):
        return xt.causal_conv(x, weight, split=self.split, **dict(zip(self.given.split(), rest, strict=True)))

    def textbook(self, x, weight, *rest):
        batch, seq, channels = self.shape
        optional = dict(
            bias=jnp.zeros(channels, x.dtype),
            initial_state=jnp.zeros((batch, self.width - 1, channels), x.dtype),
            segment_ids=jnp.zeros((batch, seq), int),
            lengths=jnp.full(batch, seq),
        )
        optional |= zip(self.given.split(), rest, strict=True)
        out, state = textbook.causal_conv(x, weight, *optional.values())
        return tuple(jnp.split(out, self.split, -1)), state


EVERYTHING = "bias initial_state segment_ids lengths"
CASES = [
    pytest.param(ConvCase((1, 43, 300), "segment_ids", (128, 256)), id="chunks and parts"),
    on_gpu(ConvCase((2, 4099, 2048), split=(512, 1024)), id="a model's"),
    on_gpu(ConvCase((3, 3001, 1540), EVERYTHING, (512, 1024)), id="ragged"),
    on_gpu(ConvCase((2, 515, 259), EVERYTHING, (3, 200), dtype=jnp.float32), id="parts within a strip"),
    on_gpu(ConvCase((5, 1, 2048), "initial_state", (512, 1024)), id="one token"),
    on_gpu(ConvCase((3, 2, 512), EVERYTHING, dtype=jnp.float16), id="fewer tokens than the state"),
    on_gpu(ConvCase((2, 300, 1024), "lengths", width=1), id="width 1"),
    on_gpu(ConvCase((2, 300, 1024), EVERYTHING, width=9), id="width 9"),
    on_gpu(ConvCase((2, 300, 514), EVERYTHING, dtype=jnp.float64), id="float64"),
]


@pytest.mark.must
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_the_textbooks(kernel_route, case):
    with precision(case.dtype):
        args = case.args()
        cotangents = cotangents_for(case.textbook, args)
        assert_matches(program(case.ours)(args, cotangents), case.textbook, args, cotangents)


def test_a_nan_crosses_no_documents_edge(kernel_route):
    """The first document ends inside a block of tokens, and the second at a block's edge."""
    case, ids = ConvCase((1, 12, 8), "segment_ids"), np.int32([[0] * 3 + [1] * 5 + [2] * 4])

    def run(fill):
        x, weight, _ = case.args()
        dy, dstate = np.where(ids[..., None] == 1, fill, x).astype(x.dtype), np.zeros_like(x[:, :3])
        found = program(case.ours)([dy, weight, ids], ((dy,), dstate))
        return [np.asarray(y)[ids != 1] for y in (*found["values"][0], found["gradients"][0])]

    chex.assert_trees_all_equal(run(np.nan), run(0.0))


@pytest.mark.parametrize("activation", [None, on_gpu(jax.nn.gelu), on_gpu(jax.nn.relu)])
def test_the_kernel_takes_another_activation(kernel_route, activation):
    x = random(0, (3, 8))
    out, _ = xt.causal_conv(x, np.full((1, 8), 2, np.float32), activation=activation)
    np.testing.assert_allclose(out, activation(2 * x) if activation else 2 * x, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "activation", "reason"),
    [
        ((10, 1024), None, "width of at most 9"),
        ((4, 1024), lambda z: z * jnp.asarray(np.ones(1))[0], "captures an array"),
        ((4, 32), None, "no channel"),
    ],
)
def test_what_does_not_suit_the_kernel_goes_to_xla(shape, activation, reason):
    x, weight = jnp.ones((64, shape[1])), jnp.ones(shape)
    with target.assume(target.H100):
        (entry,) = xt.explain(lambda x: xt.causal_conv(x, weight, activation=activation), x)
    assert entry.route == "xla" and reason in entry.reason


@pytest.mark.parametrize("split", [(0,), (8,), (4, 4), (5, 3)])
def test_a_split_with_an_empty_part_is_refused(split):
    with pytest.raises(ValueError, match="split must rise strictly between 0 and the 8 channels"):
        xt.causal_conv(np.ones((2, 8)), np.ones((4, 8)), split=split)
