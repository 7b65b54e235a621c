"""The gated delta rule's kernels against its plain form in float32, which tests/ops holds to float64."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.linalg import norm

import xtrain_jax as xt
from pallas_kernels import target
from pallas_kernels.delta import rule
from tests.contract.oracle import cotangents_for, program

# Of an array's norm. The plain form in the same dtype has about a third of this error.
TOLERANCE = {"bfloat16": 3 * 2**-8, "float16": 3 * 2**-10}


def draw(batch, seq, key_heads, heads, dk, dv, dtype="bfloat16"):
    """`mix`'s arguments: one document, whose heads decay slowly and quickly in turn."""
    rng = np.random.default_rng(0)
    q, k = rng.standard_normal((2, batch, seq, key_heads, dk), np.float32) * np.float32(3)
    v = rng.standard_normal((batch, seq, heads, dv), np.float32)
    g, beta = rng.random((2, batch, seq, heads), np.float32)
    g *= np.resize(np.float32([-0.002, -2]), heads)
    state = rng.standard_normal((batch, heads, dk, dv), np.float32)
    documents = np.zeros((batch, seq), np.int32), np.full(batch, seq, np.int32)
    return [*(x.astype(jnp.dtype(dtype)) for x in (q, k, v)), g, beta, state, *documents]


def mix(q, k, v, g, beta, state, segment_ids, lengths):
    options = dict(initial_state=state, segment_ids=segment_ids, lengths=lengths, normalize_qk=True)
    return xt.gated_delta_rule(q, k, v, g, beta, **options)


def run(args, cotangents):
    """The output and the tokens' gradients; the last state; and the first state's gradient."""
    found = jax.device_get(program(mix)(args, cotangents))
    (out, state), (*gradients, dstate) = found["values"], found["gradients"]
    return [out, *gradients], state, dstate


def assert_close(got, want, dtype="bfloat16"):
    pairs = zip(*([np.float64(x) for x in jax.tree.leaves(each)] for each in (got, want)), strict=True)
    np.testing.assert_array_less([norm(x - y) / norm(y) for x, y in pairs], TOLERANCE[dtype])


def check(args):
    cotangents = cotangents_for(mix, args)
    got = run(args, cotangents)
    wide = jax.tree.map(lambda x: np.float32(x) if x.dtype.itemsize == 2 else x, (args, cotangents))
    with xt.implementation("xla"):
        assert_close(got, run(*wide), args[0].dtype.name)
    return got, cotangents


SEQ, EDGES = 150, (0, 1, 3, 64, 100, 148, 150)
SHAPE = 1, SEQ, 1, 2, 72, 128  # Keys overhang their second subtile, and the interpreter takes two consumers.


@functools.cache
def packed():
    args = draw(*SHAPE)
    args[6] = np.repeat(np.int32([7, 2] * 3), np.diff(EDGES))[None]
    return args, *check(args)


def run_part(args, cotangents, start, stop):
    """On those tokens alone, moved to the front, with the same shapes as the whole and NaN for padding."""
    tokens = [np.roll(x, -start, 1) for x in args[:5]]
    for x in tokens:
        x[:, stop - start :] = np.nan
    part = [*tokens, args[5], 0 * args[6], np.int32([stop - start])]
    found, *states = run(part, (np.roll(cotangents[0], -start, 1), cotangents[1]))
    assert not any(x[:, stop - start :].any() for x in found)
    return [x[:, : stop - start] for x in found], *states


def joined(parts):
    return [np.concatenate(each, 1) for each in zip(*(part[0] for part in parts), strict=True)]


@pytest.mark.must
def test_packed_documents_match_the_plain_form_and_a_nan_stays_in_its_own(kernel_route):
    args, clean, cotangents = packed()
    k = args[1].copy()
    k[0, 99] = np.nan
    found, others = run([args[0], k, *args[2:]], cotangents), np.r_[:64, 100:SEQ]
    chex.assert_trees_all_equal(*(([x[:, others] for x in each[0]], each[1:]) for each in (found, clean)))
    assert all(np.isnan(x[:, 64:100]).all() for x in found[0])


@pytest.mark.gpu
def test_packed_documents_equal_separate_ones(kernel_route):
    args, whole, (dout, dstate) = packed()
    parts = [
        run_part([*args[:5], args[5] * (a == 0), args[6]], (dout, dstate * (b == SEQ)), a, b)
        for a, b in itertools.pairwise(EDGES)
    ]
    assert_close(whole, (joined(parts), parts[-1][1], parts[0][2]))


@pytest.mark.gpu
@pytest.mark.parametrize("cut", [1, 64, 101, 149])
def test_a_sequence_split_anywhere_equals_the_whole(kernel_route, cut):
    args = draw(*SHAPE)
    whole, cotangents = check(args)
    carried = run_part(args, cotangents, 0, cut)[1]
    second = run_part([*args[:5], carried, args[6]], cotangents, cut, SEQ)
    first = run_part(args, (cotangents[0], second[2]), 0, cut)
    assert_close((joined([first, second]), second[1], first[2]), whole)


@pytest.mark.slow_interpreted
def test_spans_run_side_by_side_lose_nothing(kernel_route, monkeypatch):
    """Five chunks, in spans of two, two and one. The state decays too slowly for a span to forget it."""
    asked = []
    monkeypatch.setattr(rule, "count_spans", lambda *args: asked.append(args) or 3)
    args = draw(1, 300, 1, 1, 60, 20, "float16")
    args[4] /= 8
    check(args)
    assert asked


@pytest.mark.parametrize(
    ("batch", "seq", "heads", "spans"),
    [(1, 32768, 4, 16), (1, 32768, 16, 4), (4, 4096, 32, 1), (1, 512, 1, 1)],
)
def test_only_a_long_sequence_with_few_heads_is_cut_into_spans(batch, seq, heads, spans):
    with target.assume(target.H100):
        assert rule.count_spans(jax.ShapeDtypeStruct((batch, seq, heads, 128), jnp.bfloat16)) == spans


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        (3, 2, 1, 1, 64, 64),
        (2, 65, 2, 6, 5, 3, "float16"),
        (5, 1000, 16, 32, 128, 128),  # two consumers a block, and more blocks than SMs
        (2, 1000, 2, 4, 256, 256),
        (1, 777, 1, 8, 192, 72),
        (2, 4000, 1, 2, 72, 200, "float16"),  # in spans, as is the next
        (1, 32768, 2, 2, 128, 128),
    ],
    ids=str,
)
def test_any_shape_is_right_and_repeatable(kernel_route, shape):
    args = draw(*shape)
    got, cotangents = check(args)
    chex.assert_trees_all_equal(run(args, cotangents), got)


@pytest.mark.parametrize(
    ("changes", "words"),
    [(dict(dtype="float32"), "bfloat16 or float16"), (dict(dv=264), "heads of up to 256")],
)
def test_what_the_kernels_do_not_take_goes_to_xla(changes, words):
    args = draw(**dict(batch=1, seq=64, key_heads=1, heads=1, dk=64, dv=64) | changes)
    with target.assume(target.H100):
        [entry] = xt.explain(mix, *args)
    assert entry.route == "xla" and words in entry.reason
