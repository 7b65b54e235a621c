"""The gated delta rule and its convolution, against their token-by-token recurrences in float64."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.linalg import norm

import xtrain_jax as xt
from benchmarks.peers import plain_delta
from tests.contract import textbook
from tests.contract.oracle import cotangents_for, on_the_cpu, program
from tests.support.hardware import ON_HOPPER

SEQ = 9 * 64  # two spans, the second with a chunk of padding


def draw(seq, dtype="float32", *, dk=16, dv=8, batch=1):
    """`q`, `k`, `v`, `g`, `beta` and the state, with two heads to each of two key heads."""
    rng = np.random.default_rng(0)
    q, k = (x / norm(x, axis=-1, keepdims=True) for x in rng.normal(size=(2, batch, seq, 2, dk)))
    g, beta = rng.random((2, batch, seq, 4), np.float32)
    v, state = rng.normal(size=(batch, seq, 4, dv)), rng.standard_normal((batch, 4, dk, dv), np.float32)
    g *= np.float32([-0.01, -0.1, -1, -5])
    return [*(x.astype(jnp.dtype(dtype)) for x in (q, k, v)), g, beta, state]


def ours(*args):
    return xt.gated_delta_rule(*args[:5], initial_state=args[5])


def recurrence(*args):
    batch, seq = args[0].shape[:2]
    documents = jnp.zeros((batch, seq), int), jnp.full(batch, seq)
    return textbook.gated_delta_rule(*args, *documents, normalize_qk=False)


CASES = {
    "ordinary": lambda k, g, beta: (k, g, beta),
    "no decay": lambda k, g, beta: (k, 0 * g, beta),
    "total decay": lambda k, g, beta: (k, 0 * g - 1e4, beta),
    "some total decay": lambda k, g, beta: (k, np.where(beta > 0.95, -1e4, g), beta),
    "beta 0": lambda k, g, beta: (k, g, 0 * beta),
    "beta near 0": lambda k, g, beta: (k, g, beta / 1000),
    "beta 1": lambda k, g, beta: (k, g, 0 * beta + 1),
    "repeated keys": lambda k, g, beta: (np.broadcast_to(k[:, :1], k.shape), 0 * g, 0 * beta + 1),
}


def errors(args):
    """Ours and the plain chunked form's, for the outputs and each gradient, relative to the true norm."""
    cotangents = cotangents_for(recurrence, args)
    with jax.enable_x64():
        wide = jax.tree.map(lambda x: x.astype(np.float64), (args, cotangents))
        want = jax.tree.leaves(on_the_cpu(program(recurrence), *wide))
    for function in (ours, plain_delta.gated_delta_rule):
        got = (np.asarray(x, np.float64) for x in jax.tree.leaves(program(function)(args, cotangents)))
        yield np.array([norm(x - y) / (norm(y) or 1) for x, y in zip(got, want, strict=True)])


def assert_within_twice_the_plain_error(case, args):
    args[1], args[3], args[4] = CASES[case](args[1], args[3], args[4])
    found, plain = errors(args)
    np.testing.assert_array_less(found, 2 * plain + np.finfo(np.float32).eps, err_msg=case)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
def test_the_error_is_within_twice_the_plain_chunked_forms(dtype):
    with jax.default_matmul_precision("highest" if dtype == "float32" else None), xt.implementation("xla"):
        for case in CASES:
            assert_within_twice_the_plain_error(case, draw(SEQ, dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.gpu)])
def test_and_so_it_is_on_the_kernels(kernel_route, dtype):
    # Most of g's gradient is one number a chunk, so its error is steady only over many rows.
    sizes = dict(batch=16, dk=64, dv=64) if ON_HOPPER else dict(dk=32, dv=32)
    for case in CASES:
        assert_within_twice_the_plain_error(case, draw(192, dtype, **sizes))


@pytest.mark.slow
def test_and_so_it_is_at_32768_tokens():
    """On Hopper, this is on the kernels."""
    for case in ("ordinary", "no decay"):
        assert_within_twice_the_plain_error(case, draw(32768, "bfloat16", dk=8, dv=4))


def test_a_log_decay_of_minus_infinity_is_total_decay():
    args = draw(SEQ, "bfloat16")
    cotangents, where = cotangents_for(recurrence, args), args[4] > 0.9
    found, want = (
        program(ours)([*args[:3], np.where(where, g, args[3]), *args[4:]], cotangents)
        for g in (-np.inf, -1e4)
    )
    chex.assert_tree_all_finite(found)
    chex.assert_trees_all_equal(found, want)


def layer(q, k, v, g, beta, state, past, segment_ids, lengths):
    """Both ops, so that one program tests them."""
    options = dict(segment_ids=segment_ids, lengths=lengths)
    weight = jnp.linspace(-1, 1, 4 * past.shape[-1]).reshape(4, -1)
    x, past = xt.causal_conv(v.reshape(*v.shape[:2], -1), weight, initial_state=past, **options)
    out, state = xt.gated_delta_rule(
        q, k, x.reshape(v.shape), g, beta, initial_state=state, normalize_qk=True, **options
    )
    return out, state, past


def layer_inputs(seq=150):
    *tokens, state = draw(seq, dk=4, dv=2, batch=2)
    return tokens, [state, np.random.default_rng(1).standard_normal((2, 3, 8), np.float32)]


def run_layer(tokens, states, cotangents, *, start=0, stop=150, segment_ids=None):
    """On `tokens[start:stop]`, moved to the front and padded, so that every call has the same shapes."""
    ids = np.zeros((2, 150), np.int32) if segment_ids is None else segment_ids
    *tokens, dout = (np.roll(x, -start, 1) for x in (*tokens, cotangents[0]))
    args = [*tokens, *states, ids, np.full(2, stop - start, np.int32)]
    found = jax.device_get(program(layer)(args, (dout, *cotangents[1:])))
    (out, *states), gradients = found["values"], found["gradients"]
    return [x[:, : stop - start] for x in (out, *gradients[:5])], states, gradients[5:]


@functools.cache
def packed_case():
    tokens, states = layer_inputs()
    cotangents = np.cos(tokens[2]), *map(np.sin, states)
    edges = 0, 1, 3, 64, 100, 148, 150
    return tokens, states, cotangents, edges, np.tile(np.repeat(np.int32([7, 2] * 3), np.diff(edges)), (2, 1))


def assert_close(got, want):
    chex.assert_trees_all_close(got, want, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("cut", [0, 1, 2, 63, 64, 101, 149, 150])
def test_a_sequence_split_anywhere_equals_the_whole(cut):
    tokens, states, cotangents, *_ = packed_case()
    carried = run_layer(tokens, states, cotangents, stop=cut)[1]
    second, last, passed_back = run_layer(tokens, carried, cotangents, start=cut)
    first, _, dstates = run_layer(tokens, states, (cotangents[0], *passed_back), stop=cut)
    joined = [np.concatenate(both, 1) for both in zip(first, second, strict=True)]
    assert_close((joined, last, dstates), run_layer(tokens, states, cotangents))


def test_packed_documents_equal_separate_ones():
    tokens, states, (dout, *dstates), edges, ids = packed_case()
    zeros = [0 * x for x in states]
    separate = [
        run_layer(tokens, zeros if a else states, (dout, *(dstates if b == 150 else zeros)), start=a, stop=b)
        for a, b in itertools.pairwise(edges)
    ]
    joined = [np.concatenate(parts, 1) for parts in zip(*(each[0] for each in separate), strict=True)]
    packed = run_layer(tokens, states, (dout, *dstates), segment_ids=ids)
    assert_close(packed, (joined, separate[-1][1], separate[0][2]))


@pytest.mark.parametrize("fill", [np.nan, np.inf])
@pytest.mark.parametrize("which", ["q", "k", "v", "g", "beta", "state", "past", "dout", "dstate"])
def test_a_nan_stays_in_its_document(which, fill):
    tokens, states, cotangents, _, ids = packed_case()
    clean = run_layer(tokens, states, cotangents, segment_ids=ids)[0]
    names = ["q", "k", "v", "g", "beta", "state", "past", "dout", "dstate", "dpast"]
    arrays = dict(zip(names, map(np.copy, (*tokens, *states, *cotangents)), strict=True))
    own = {"state": slice(1), "past": slice(1), "dstate": slice(148, 150)}.get(which, slice(64, 100))
    arrays[which][0, 99 if own.start == 64 else -1] = fill
    values = list(arrays.values())
    found = run_layer(values[:5], values[5:7], values[7:], segment_ids=ids)[0]
    others = np.ones((2, 150), bool)
    others[0, own] = False
    chex.assert_trees_all_equal([x[others] for x in found], [x[others] for x in clean])
    assert np.isnan(found[1][~others]).all() and np.isnan(found[0]).any() != which.startswith("d")


def test_decoding_continues_a_padded_prompt_in_place():
    tokens, states, cotangents, *_ = packed_case()
    want, last, _ = run_layer(tokens, states, cotangents, stop=73)
    states = jax.tree.map(jnp.array, run_layer(tokens, states, cotangents, stop=70)[1])
    step, address = jax.jit(layer, donate_argnums=(5, 6)), states[0].unsafe_buffer_pointer()
    for i in range(70, 74):  # The last is no token, as for a row that has finished.
        out, *states = step(*(x[:, i : i + 1] for x in tokens), *states, None, np.full(2, int(i < 73)))
        assert_close(out, want[0][:, i : i + 1] if i < 73 else 0 * out)
    assert_close(states, last)
    assert states[0].unsafe_buffer_pointer() == address


def test_the_backward_pass_keeps_far_less_than_a_state_a_chunk():
    args = draw(4096, "bfloat16", dk=128, dv=128)
    with xt.implementation("xla"):
        residuals = jax.eval_shape(lambda *args: jax.vjp(ours, *args)[1], *args)
    kept = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(residuals)) - sum(x.nbytes for x in args)
    assert kept < 4096 // 64 * args[5].nbytes / 4


def test_heads_may_be_split_over_more_devices_than_there_are_key_heads():
    if jax.device_count() < 4:
        pytest.skip("needs 4 devices, as the CPU has here")
    args = draw(1)
    with jax.set_mesh(jax.make_mesh((4,), ("model",), devices=jax.devices()[:4])):
        out, state = ours(*args[:2], jax.device_put(args[2], jax.P(None, None, "model")), *args[3:])
    assert state.sharding.spec[1] == "model"
    assert_close(*jax.device_get(((out, state), ours(*args))))


def test_errors_name_the_way_out():
    q, k, v, g, beta, _ = draw(2)
    with pytest.raises(ValueError, match="multiple of k's"):
        xt.gated_delta_rule(q, k, v[:, :, :3], g, beta)
    with pytest.raises(TypeError, match="lengths must be integers"):
        xt.gated_delta_rule(q, k, v, g, beta, lengths=[1.5])
    with pytest.raises(ValueError, match=r"weight \[width, channels\]"):
        xt.causal_conv(g, np.ones((4, 1, 4)))
