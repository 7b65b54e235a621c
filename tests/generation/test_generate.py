"""Generation against the textbook model, which reads the whole text again for every token."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from tests.support.decoding import prefilled
from tests.support.families import QWEN3_5, SMALL, config_of
from tests.support.textbook import ORNATE, random_params, textbook_greedy, textbook_logits
from xtrain_jax.generation import cache, decoder
from xtrain_jax.generation.sampler import Sampler
from xtrain_jax.generation.weights import for_decoding

CONFIG = dataclasses.replace(ORNATE, context=40)
PARAMS = random_params(CONFIG, seed=11, scale=1.0, dtype=np.float32)
PROMPTS = [[3], [5, 1, 12, 0, 7], np.random.default_rng(0).integers(13, size=29).tolist()]
GREEDY = [textbook_greedy(CONFIG, PARAMS, prompt, 11) for prompt in PROMPTS]


def generate(prompts=PROMPTS, params=PARAMS, **options):
    """Most tests keep to three prompts, and so share two compiled programs."""
    return xt.generate(CONFIG, params, prompts, **{"max_tokens": 11, "temperature": 0} | options)


def draws(logits, temperature=1.0, **options):
    seeds, positions = np.zeros((len(logits), 2), np.uint32), np.arange(len(logits))
    return jax.jit(Sampler.draw)(Sampler(temperature, **options), logits, seeds, positions)


def cached_logits(config, params, tokens, lengths, steps):
    """The logits of `steps` places in each row, from `lengths` on. The rest of the cache holds NaN."""
    kept = prefilled(config, params, tokens, lengths, 2 * tokens.shape[1])
    filled = (np.arange(2 * tokens.shape[1]) < lengths[:, None])[:, None, :, None]

    def step(kept, places):
        logits, kept = cache.decode(config, params, kept, jnp.asarray(tokens)[np.arange(2), places], places)
        return kept, logits

    kept = jax.tree.map(lambda x: jnp.where(filled, x, np.nan), kept)
    return jax.lax.scan(step, kept, lengths + np.arange(steps)[:, None])[1].swapaxes(0, 1)


def test_decoding_with_the_cache_equals_the_full_pass(x64):
    params, lengths = random_params(CONFIG), np.array([0, 4])
    tokens = np.random.default_rng(0).integers(13, size=(2, 9))
    logits = jax.jit(lambda params: cached_logits(CONFIG, params, tokens, lengths, 5))(params)
    for got, row, start in zip(np.asarray(logits), tokens, lengths, strict=True):
        np.testing.assert_allclose(got, textbook_logits(CONFIG, params, row)[start : start + 5], atol=1e-10)


WIDE = xt.ModelConfig(vocab_size=300, width=320, layers=2, heads=6, kv_heads=2, head_dim=64, mlp_width=448)


@pytest.mark.must
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("changes", "bits"),
    [
        ({}, 16),
        ({"tied_head": False, "qk_norm": True, "head_dim": 128}, 16),
        ({"tied_head": False}, 4),
    ],
    ids=str,
)
def test_on_the_kernels_each_greedy_token_is_the_full_pass_s_best_but_for_rounding(
    kernel_route, changes, bits
):
    config = dataclasses.replace(WIDE, **changes)
    params = exact = jax.device_put(random_params(config, scale=0.06, dtype=jnp.bfloat16))
    if bits < 16:
        quantized = lambda w: xt.quantize(w, bits=bits, group_size=32) if w.ndim == 2 else w  # noqa: E731
        params = dataclasses.replace(params, layers=jax.tree.map(quantized, params.layers))
        exact = xt.dequantize_params(config, params)
    prompts = [[7], np.random.default_rng(0).integers(300, size=140).tolist()]
    rows = xt.generate(config, params, prompts, max_tokens=20, temperature=0)
    assert len({token for row in rows for token in row}) > 4
    for prompt, row in zip(prompts, rows, strict=True):
        logits = textbook_logits(config, jax.tree.map(np.float64, exact), np.array(prompt + row[:-1]))[-20:]
        # The best of 300 is three deviations above the mean, and bfloat16's error is a few hundredths of one.
        assert np.all(logits.max(-1) - logits[np.arange(20), row] < 0.15 * logits.std(-1))


@pytest.mark.gpu
@pytest.mark.parametrize(("fp8_cache", "tolerance"), [(False, 0.02), (True, 0.2)])  # fp8 has 4 bits fewer
def test_on_the_kernels_many_samples_in_shared_pages_follow_the_full_pass(kernel_route, fp8_cache, tolerance):
    """The rows are enough for cascades, the rings wrap, and the last requests wait for a row."""
    recurrent = xt.GatedDeltaNet(key_heads=1, heads=2, key_dim=64, value_dim=64)
    config = dataclasses.replace(
        WIDE, layers=3, mixers=[xt.MixerConfig(window=150), recurrent, xt.MixerConfig()]
    )
    params = jax.device_put(random_params(config, scale=0.06, dtype=jnp.bfloat16))
    prompts = np.random.default_rng(0).integers(300, size=(5, 140)).tolist()
    options = dict(max_tokens=20, n=35, key=jax.random.key(0), max_rows=160, fp8_cache=fp8_cache)
    results = xt.generate(config, params, prompts, details=True, **options)
    texts = np.array([prompts[i // 35] + result.tokens for i, result in enumerate(results)])
    want = np.float32(xt.log_probs(config, params, texts))[:, -20:]
    assert np.abs([result.log_probs for result in results] - want).mean(1).max() < tolerance


@pytest.mark.gpu
def test_in_bfloat16_on_the_kernels_decoding_follows_the_full_pass(kernel_route):
    params, lengths = random_params(WIDE, scale=0.06, dtype=jnp.bfloat16), np.array([0, 150])
    tokens = np.random.default_rng(0).integers(300, size=(2, 160))
    logits = jax.jit(lambda params: cached_logits(WIDE, params, tokens, lengths, 3))(params)
    for got, row, start in zip(np.asarray(logits), tokens, lengths, strict=True):
        want = textbook_logits(WIDE, jax.tree.map(np.float64, params), row)[start : start + 3]
        assert np.linalg.norm(got - want) < 3e-2 * np.linalg.norm(want)  # about 30 roundings to 8 bits


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text"])
def test_a_norm_offset_may_be_added_before_decoding(tmp_path, kind):
    config = config_of(tmp_path, (SMALL | QWEN3_5)[kind])
    params, tokens = random_params(config, scale=0.15, dtype=np.float32), np.arange(6)[None]
    with target.assume(target.H100):
        arranged = for_decoding(config, params, room=0)
    assert (config.norm_offset, arranged[0].norm_offset) == (1, 0)
    np.testing.assert_allclose(xt.forward(*arranged, tokens), xt.forward(config, params, tokens), atol=1e-5)


def test_greedy_rows_follow_the_textbook_whatever_their_batch_mates():
    assert len({token for row in GREEDY for token in row}) > 4
    assert generate() == GREEDY
    assert generate([PROMPTS[1], [9, 9], PROMPTS[1]])[::2] == [GREEDY[1]] * 2
    assert generate(PROMPTS[1:2]) == GREEDY[1:2]


def test_prompts_may_be_read_by_the_loop_itself():
    assert generate(prefill=False) == GREEDY


def test_a_row_ends_with_its_stop_token_while_the_others_go_on():
    stop = GREEDY[1][3]
    want = [row[: row.index(stop) + 1] if stop in row else row for row in GREEDY]
    assert len({len(row) for row in want}) > 1
    assert generate(stop_tokens=[stop]) == generate(stop_tokens=stop, stop_strings=None) == want


def test_rows_end_exactly_though_the_loop_looks_up_only_now_and_then(monkeypatch):
    monkeypatch.setitem(decoder.STRIDES, jax.default_backend(), 3)
    stop = GREEDY[1][3]
    want = [row[: row.index(stop) + 1] if stop in row else row for row in GREEDY[1:]]
    assert generate(PROMPTS[1:], stop_tokens=[stop]) == want  # No other test has two rows.
    assert generate(PROMPTS[1:]) == GREEDY[1:]


def test_a_row_ends_when_the_context_is_full():
    rows = generate(max_tokens=30)
    assert [len(row) for row in rows] == [30, 30, 12]
    assert rows[2] == textbook_greedy(CONFIG, PARAMS, PROMPTS[2], 12)


def test_a_window_slides_past_the_context_and_padding_rows_are_never_drawn():
    want = textbook_greedy(CONFIG, PARAMS, PROMPTS[2], 20, window=5, vocab_size=9)
    assert want != textbook_greedy(CONFIG, PARAMS, PROMPTS[2], 20, window=5)
    assert want != textbook_greedy(CONFIG, PARAMS, PROMPTS[2], 20, vocab_size=9)
    assert generate(PROMPTS[2:], max_tokens=20, window=5, vocab_size=9) == [want]


def test_streaming_gives_the_same_draws_in_pieces():
    options, pieces = dict(temperature=2.0, top_p=0.95, key=jax.random.key(0)), []
    rows = generate(**options, on_tokens=pieces.append)
    assert [len(piece[0]) for piece in pieces] == (
        [1, 10] if jax.default_backend() == "gpu" else [1, 4, 4, 2]
    )
    assert (
        [[token for piece in pieces for token in piece[i]] for i in range(3)] == rows == generate(**options)
    )
    assert rows != generate(**options | {"key": jax.random.key(1)})
    assert len({tuple(row) for row in generate([[3]] * 3, **options)}) == 3


def test_new_prompts_and_settings_compile_nothing(caplog):
    params = jax.device_put(PARAMS, jax.devices()[0])
    generate(params=params, temperature=2.0, top_p=0.95, key=jax.random.key(0))
    options = dict(temperature=0.3, top_p=0.5, key=jax.random.key(1), stop_tokens={1, 2}, on_tokens=len)
    with jax.log_compiles():
        generate([[1, 2], [4] * 31, [7]], params, max_tokens=200, **options)
        assert "Compiling" not in caplog.text
        generate(PROMPTS, params, prefill=False, **options)
        assert "Compiling jit(_advance)" not in caplog.text
        caplog.clear()
        jax.jit(lambda: 0)()
        assert "Compiling" in caplog.text


def test_the_loop_updates_its_cache_in_place():
    config = dataclasses.replace(CONFIG, layers=8)
    keys = jax.ShapeDtypeStruct((config.kv_heads, 1 << 13, cache.PAGE, config.head_dim), jnp.float32)
    model = config, None, False, random_params(config, dtype=np.float32), Sampler(), np.zeros(13, bool)
    pages = {kind: np.zeros((3, 4), np.int32) for kind in cache.kinds(config, None)}
    rows = [(keys, keys)] * 8, pages, None, np.zeros((3, 2), np.uint32), np.zeros(11, np.int32)
    memory = decoder._advance.lower(*model, *rows).compile().memory_analysis()
    cache_bytes = 16 * keys.size * 4
    assert memory.alias_size_in_bytes >= cache_bytes
    assert memory.temp_size_in_bytes < cache_bytes / 2


def test_one_nan_among_many_logits_is_an_error():
    config = dataclasses.replace(CONFIG, vocab_size=20000, layers=1, tied_head=False)
    params = random_params(config, seed=0, scale=1.0, dtype=np.float32)
    params = dataclasses.replace(params, head=jnp.asarray(params.head).at[5].set(np.nan))
    with pytest.raises(FloatingPointError, match="logits are not finite"):
        xt.generate(config, params, [[3]], max_tokens=2, temperature=0)


def test_logits_that_are_not_finite_are_an_error_and_no_text():
    with pytest.raises(FloatingPointError, match="logits are not finite"):
        generate(params=dataclasses.replace(PARAMS, final_norm=PARAMS.final_norm * np.nan))


@pytest.mark.parametrize(
    ("options", "odds"),
    [
        (dict(temperature=1.0), [2, 8, 1, 4, 5]),
        (dict(temperature=0.5), [4, 64, 1, 16, 25]),
        (dict(temperature=1e-45), [0, 1, 0, 0, 0]),
        (dict(top_k=2), [0, 8, 0, 0, 5]),
        (dict(top_k=99, top_p=0.7), [0, 8, 0, 4, 5]),
        (dict(top_k=3, top_p=0.7), [0, 8, 0, 0, 5]),  # 13 of the 17 that top-k leaves
        (dict(top_p=0.7, temperature=0.5), [0, 64, 0, 0, 25]),
        (dict(top_p=1e-9), [0, 1, 0, 0, 0]),
        (dict(min_p=0.3, temperature=0.5), [0, 64, 0, 0, 25]),
    ],
    ids=str,
)
def test_draws_follow_the_softmax_of_the_tokens_allowed(options, odds):
    logits = np.log(np.tile(np.float32([2, 8, 1, 4, 5]), (4000, 1))) - 5
    tokens = draws(logits, **options)
    shares, odds = np.bincount(np.asarray(tokens), minlength=5) / 4000, np.array(odds)
    np.testing.assert_allclose(shares, odds / odds.sum(), atol=0.028)  # 3.5 deviations
    assert not shares[odds == 0].any()


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (dict(top_k=1), [2]),
        (dict(top_p=1e-9), [2]),
        (dict(top_k=2), [2, 300]),
        (dict(top_k=5), [0, 1, 2, 300, 599]),
        (dict(top_p=0.34), [2, 300]),
        (dict(top_p=0.7), [0, 2, 300, 599]),
        (dict(top_k=4, top_p=0.5), [2, 300]),  # 4 of the 7 that top-k leaves
    ],
    ids=str,
)
def test_of_tokens_that_tie_the_lowest_ids_are_kept(options, kept):
    logits = np.full((200, 600), -np.inf, np.float32)
    logits[:, [0, 1, 256]], logits[:, [2, 300, 599]] = 0, np.log(2)
    tokens = draws(logits, **options)
    assert np.unique(tokens).tolist() == kept


def test_a_choice_of_one_token_is_the_greedy_one_however_many_tie():
    logits = np.random.default_rng(0).integers(-3, 1, (8, 5000)).astype(np.float32)
    for options in (dict(top_k=1), dict(top_p=1e-9)):
        tokens = draws(logits, **options)
        np.testing.assert_array_equal(tokens, logits.argmax(-1))


def test_the_padding_of_a_quantised_head_reaches_no_loss_or_draw():
    """Three classes with logits of −5, in a head padded with zeros to 64 columns."""
    config = xt.ModelConfig(vocab_size=3, width=2, layers=1, heads=1, kv_heads=1, head_dim=2, mlp_width=2)
    params = jax.tree.map(np.zeros_like, random_params(config, dtype=np.float32))
    ones, head = np.ones((3, 2), np.float32), xt.quantize(np.full((2, 3), -2.5, np.float32), bits=8)
    params = dataclasses.replace(params, embedding=ones, final_norm=ones[0], head=head)
    np.testing.assert_allclose(xt.forward(config, params, [[0]]), [[[-5] * 3]], atol=1e-3)
    (tokens,) = xt.generate(config, params, [[0]], max_tokens=250, key=jax.random.key(0))
    assert set(tokens) == {0, 1, 2}


def test_no_prompts_or_no_tokens_give_nothing():
    assert generate([]) == []
    assert generate(max_tokens=0) == [[], [], []]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(prompts=[[1], []]), "prompt 1 is empty"),
        (dict(prompts=[[1, 13]]), "prompt 0 must hold token ids from 0 to 12; got 13"),
        (dict(prompts=[[-1]]), "from 0 to 12; got -1"),
        (dict(prompts=[[2**32]]), "from 0 to 12; got 4294967296"),
        (dict(prompts=["hello"]), "got 'hello'. Turn text into ids"),
        (dict(prompts=[1, 2]), r"For one prompt, pass \[ids\]"),
        (dict(prompts=[[1] * 41]), "41 tokens, but the model's context is 40"),
        (dict(temperature=1.0), "needs a random key; got None"),
        (dict(temperature=1.0, key=0), "needs a random key; got 0"),
        (dict(temperature=float("nan")), "temperature must be a finite number"),
        (dict(temperature=None), "temperature must be a finite number .*; got None"),
        (dict(temperature=[1, 0.5, 0]), "temperature must be one number for all prompts"),
        (dict(top_k=np.arange(1, 4)), "top_k must be one number for all prompts"),
        (dict(repetition_penalty=None), "repetition_penalty must be finite and above 0; got None"),
        (dict(max_memory="40GB"), "max_memory must be a number of bytes above 0; got '40GB'"),
        (dict(cache=True), r"cache must be an xt.PromptCache\(\), or left out; got True"),
        (dict(max_tokens=-1), "max_tokens must be a whole number"),
        (dict(top_k=0), "top_k must be a whole number of at least 1"),
        (dict(top_p=0), "top_p must be above 0"),
        (dict(min_p=1.5), "min_p must be from 0 to 1; got 1.5"),
        (dict(repetition_penalty=0), "repetition_penalty must be finite and above 0"),
        (dict(n=0), "n must be a whole number of at least 1"),
        (dict(n=None), "n must be a whole number .*; got None"),
        (dict(max_rows=None), "max_rows must be a whole number .*; got None"),
        (dict(max_tokens=[4, 2.5, 1]), "max_tokens must be a whole number .*; got 2.5"),
        (dict(max_tokens=[4, 5]), "one for each of the 3 prompts; got 2"),
        (
            dict(temperature=1.0, key=[jax.random.key(0)] * 2),
            r"one for each of the 3 prompts; got \[2\] keys",
        ),
        (dict(stop_strings="."), "Pass the model's tokenizer"),
        (dict(stop_strings=[""]), "stop_strings must be strings that are not empty"),
        (dict(cache=xt.PromptCache()), "cache keeps one prompt; got 3"),
        (dict(stop_tokens=[13]), "stop_tokens must hold token ids from 0 to 12; got 13"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        generate(**options)
