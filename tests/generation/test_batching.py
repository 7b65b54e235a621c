"""Many requests through few rows. Each result's log-probabilities must be those of one pass over its text."""

import dataclasses

import jax
import numpy as np
import pytest

import xtrain_jax as xt
from tests.support.textbook import LLAMA, random_adapters, random_params, textbook_logits
from xtrain_jax.generation import budget, cache, decoder, loop, prefill, reader
from xtrain_jax.generation.prefixes import queued
from xtrain_jax.generation.requests import SampleRequest
from xtrain_jax.models.tokenizer import byte_tokenizer


class NearBias(xt.MixerConfig):
    def modify_score(self, score, head, distance):
        return score - 0.2 * distance


PLAIN = dataclasses.replace(LLAMA, layers=1)
RING = dataclasses.replace(LLAMA, mixers=[NearBias(window=5), xt.MixerConfig()])
HYBRID = dataclasses.replace(
    LLAMA, mixers=[xt.GatedDeltaNet(key_heads=1, heads=2, key_dim=4, value_dim=4), xt.MixerConfig()]
)
PARAMS = {config: random_params(config, dtype=np.float32) for config in (PLAIN, RING, HYBRID)}
KEY = jax.random.key(0)


def ids(count, seed):
    return np.random.default_rng(seed).integers(13, size=count).tolist()


START = ids(37, 0)
PROMPTS = [START + ids(4, 1), [3], ids(70, 2), START + ids(9, 3), ids(6, 4), START + ids(2, 5), ids(11, 6)]
BUDGETS = [9, 14, 3, 0, 20, 6, 1]


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(reader, "CPU_MAX_PIECE", 32)
    monkeypatch.setattr(reader, "MAX_PIECE", 32)
    monkeypatch.setattr(budget, "MIN_TOKENS", 128)
    monkeypatch.setattr(cache, "PAGE", 8)
    monkeypatch.setattr("xtrain_jax.generation.prefixes.MIN_SAVED", 32)


@pytest.fixture
def read(monkeypatch):
    """The count of real tokens in each piece."""
    counts, original = [], prefill.prefill

    def counted(*args):
        counts.append(int((np.asarray(args[-2].parts) >= 0).sum()))
        return original(*args)

    monkeypatch.setattr(prefill, "prefill", counted)
    return counts


def generate(prompts, config=PLAIN, **options):
    options = dict(max_tokens=12, key=KEY, details=True, max_rows=3) | options
    return xt.generate(config, PARAMS[config], prompts, **options)


def tokens(results):
    return [result.tokens for result in results]


def assert_follow_the_full_pass(config, prompts, results):
    for prompt, result in zip(prompts, results, strict=True):
        text = np.array(prompt + result.tokens)
        if config == PLAIN:
            logits = textbook_logits(config, PARAMS[config], text)[:-1]
            want = logits[np.arange(len(logits)), text[1:]] - np.log(np.exp(logits).sum(1))
        else:
            want = np.asarray(xt.log_probs(config, PARAMS[config], np.pad(text, (0, 128 - len(text)))))
        np.testing.assert_allclose(result.log_probs, want[len(prompt) - 1 : len(text) - 1], atol=2e-4)


FAMILIES = [
    pytest.param(PLAIN, id="plain"),
    pytest.param(RING, id="ring", marks=pytest.mark.slow),
    pytest.param(HYBRID, id="recurrent", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("config", FAMILIES)
def test_packed_chunked_and_shared_prompts_take_turns_in_three_rows(config, read):
    finished = {}
    results = generate(PROMPTS, config, max_tokens=BUDGETS, n=2, on_finish=finished.__setitem__)
    assert [len(result.tokens) for result in results] == np.repeat(BUDGETS, 2).tolist()
    assert [finished[i] for i in range(14)] == results
    assert results[2].tokens != results[3].tokens
    assert_follow_the_full_pass(config, [prompt for prompt in PROMPTS for _ in range(2)], results)
    assert sum(read) == 37 + 3 + 1 + 69 + 5 + 10  # Nothing is read twice.
    assert tokens(generate(PROMPTS, config, max_tokens=BUDGETS, n=2, prefill=False)) == tokens(results)


def test_draws_depend_on_the_key_and_the_prompt_and_not_on_the_others_or_the_loops_stride(monkeypatch):
    results = tokens(generate(PROMPTS))
    assert tokens(generate(PROMPTS[:0:-1])) == results[:0:-1]
    assert tokens(generate([PROMPTS[1]] * 3)) == tokens(generate(PROMPTS[1:2], n=3))
    others = tokens(generate(PROMPTS, key=(other := jax.random.key(1))))
    assert all(a != b for a, b in zip(results, others, strict=True))
    mixed = generate([PROMPTS[0], PROMPTS[2], PROMPTS[0]], key=jax.numpy.stack([KEY, other, KEY]))
    assert tokens(mixed) == [results[0], others[2], results[0]]
    monkeypatch.setitem(decoder.STRIDES, jax.default_backend(), 5)
    assert generate(PROMPTS, max_rows=4, details=False) == results  # No other test has four rows.


def test_the_queue_keeps_together_the_prompts_that_share_a_start():
    texts = [START + ids(20, 1) + [i, 0] for i in range(3)] + [ids(90, 2), START + [0] * 9, [1, 2], [1, 3]]
    queue = queued([SampleRequest(i, np.int32(x), 5, "max_tokens", None) for i, x in enumerate(texts)], None)
    starts = [(request.index, [len(prefix.ids) for prefix in request.prefixes]) for request in queue]
    assert starts == [(3, []), (0, [37, 57]), (1, [37, 57]), (2, [37, 57]), (4, [37]), (5, [1]), (6, [1])]


@pytest.fixture
def visits(monkeypatch):
    """For each run of the loop, the pages in the last layer's pool and their table."""
    found, launch = [], decoder._advance

    def noted(*args):
        found.append((args[6][-1][0].shape[1], args[7] and max(args[7].items())[1]))
        return launch(*args)

    monkeypatch.setattr(decoder, "_advance", noted)
    return found


def test_too_little_memory_is_refused_before_any_work(read, visits):
    with pytest.raises(MemoryError, match=r"70 tokens with 5,000 more needs 1\.12 MiB .* 0\.50 MiB may be"):
        generate(PROMPTS[2:3], max_tokens=5000, max_memory=2**19)
    assert not read + visits


def test_memory_follows_the_tokens_drawn_and_samples_share_their_prompt_s_pages(visits, monkeypatch):
    monkeypatch.setattr(loop, "SHARED_STEPS", 8)
    for name in ("ROOM", "ROOM_ALONE"):
        monkeypatch.setattr(budget, name, 8)
    generate([ids(43, 0)], n=3, max_tokens=10**6, stop_tokens=range(6))
    pool, table = visits[0]
    assert pool == 64
    assert (table[:, :5] == table[0, :5]).all()
    assert len(np.unique(table[table >= 0])) == 5 + 3 * 2


@pytest.mark.parametrize("prompts", [1, 2])
def test_the_cache_grows_with_its_requests(visits, monkeypatch, prompts):
    monkeypatch.setattr(loop, "MAX_STEPS", 64)
    monkeypatch.setattr(loop, "SHARED_STEPS", 64)
    for name in ("ROOM", "ROOM_ALONE"):
        monkeypatch.setattr(budget, name, 8)
    results = generate([PROMPTS[0]] * prompts, max_tokens=110)
    assert visits[0][0] < visits[-1][0]
    assert (visits[0][1] is None) == (prompts == 1)
    assert_follow_the_full_pass(PLAIN, [PROMPTS[0]] * prompts, results)


def test_layers_wider_than_the_embedding_decode_with_no_prefill():
    params = dataclasses.replace(PARAMS[PLAIN], embedding=PARAMS[PLAIN].embedding.astype(jax.numpy.bfloat16))
    (result,) = xt.generate(PLAIN, params, [[3]], max_tokens=4, key=KEY, details=True)
    want = xt.log_probs(PLAIN, params, np.array([[3, *result.tokens]]))[0]
    np.testing.assert_allclose(result.log_probs, want, atol=3e-2)  # The first norm rounds to bfloat16.


@pytest.mark.parametrize("wide", ["positions", "experts", "adapted", "factors", "norms"])
def test_the_cache_is_as_wide_as_the_stream(wide):
    experts = xt.ExpertConfig(count=2, top_k=1, mlp_width=4) if wide == "experts" else None
    config = dataclasses.replace(PLAIN, context=8, learnt_positions=True, experts=experts)
    names = dict(positions=".positions", experts=".experts.", adapted=".qkv", norms="_norm")

    def cast(path, w):
        return w.astype("float32" if names.get(wide, "?") in jax.tree_util.keystr(path) else "bfloat16")

    params = jax.tree.map_with_path(cast, random_params(config))
    if wide in ("adapted", "factors"):
        params = xt.add_adapters(params, random_adapters(config))
    stream = jax.eval_shape(lambda: xt.hidden_states(config, jax.device_put(params), np.int32([[3]])))
    assert cache.widest_dtype(params) == stream.dtype


def test_rows_give_way_when_a_longer_cache_lets_a_step_cover_fewer(monkeypatch):
    monkeypatch.setattr(loop, "SHARED_STEPS", 16)
    monkeypatch.setattr(loop, "step_slots", lambda *_: 260)
    for name in ("ROOM", "ROOM_ALONE"):
        monkeypatch.setattr(budget, name, 8)
    prompts = [[3], ids(40, 0)]
    assert_follow_the_full_pass(PLAIN, prompts, generate(prompts, max_tokens=[111, 110]))


@pytest.mark.parametrize(
    ("config", "memory"),
    [
        (PLAIN, 27e3),
        pytest.param(HYBRID, 31e3, marks=pytest.mark.slow),
        pytest.param(RING, 32e3, marks=pytest.mark.slow),
    ],
)
def test_requests_that_give_way_when_pages_run_out_draw_the_same_tokens(config, memory, read, monkeypatch):
    monkeypatch.setattr(loop, "SHARED_STEPS", 8)
    options = dict(config=config, max_tokens=[50, 60, 30, 40, 20, 45, 55], n=2, repetition_penalty=1.2)
    results, first = generate(PROMPTS, **options), sum(read)
    assert tokens(generate(PROMPTS, max_memory=memory, **options)) == tokens(results)
    assert sum(read) > 2 * first + 50


def test_an_fp8_cache_is_near_the_full_pass_however_its_prompts_were_read():
    results, plain = (generate(PROMPTS, n=2, fp8_cache=fp8) for fp8 in (True, False))
    stepped = generate(PROMPTS, n=2, fp8_cache=True, prefill=False)
    assert tokens(stepped) == tokens(results)
    np.testing.assert_allclose(*([x.log_probs for x in each] for each in (stepped, results)), atol=2e-4)
    errors = [
        a.log_probs[0] - b.log_probs[0]
        for a, b in zip(results, plain, strict=True)
        if a.tokens[0] == b.tokens[0]
    ]
    assert 1e-3 < np.abs(errors).mean() < 0.1


@pytest.mark.parametrize("config", FAMILIES)
def test_a_chat_reads_only_what_is_new(config, read):
    cache, text = xt.PromptCache(), ids(20, 0)
    for turn, options in enumerate([{}, {}, dict(prefill=False)]):
        read.clear()
        last = len(text) - 5 - (12 if config != PLAIN else 0)
        results = generate([text], config, cache=cache, n=3, **options)
        assert cache.reused == (last - 1 if turn else 0)
        assert sum(read) == (0 if options else len(text) - 1 - cache.reused)
        assert_follow_the_full_pass(config, [text] * 3, results)
        text = text + results[0].tokens + ids(5, turn)

    text[9] = (text[9] + 1) % 13
    assert_follow_the_full_pass(config, [text] * 3, generate([text], config, cache=cache, n=3))
    assert cache.reused == (9 if config == PLAIN else 0)
    xt.generate(
        config,
        jax.tree.map(np.copy, PARAMS[config]),
        [text],
        max_tokens=1,
        n=3,
        key=KEY,
        cache=cache,
        details=True,
    )
    assert cache.reused == 0


def test_a_result_ends_with_the_token_that_completes_a_stop_string():
    tokenizer, whole = byte_tokenizer(), tokens(generate(PROMPTS, max_tokens=30))
    stops = [bytes(whole[0][3:6]).decode(), bytes(whole[4][15:17]).decode()]
    results = generate(PROMPTS, max_tokens=30, stop_strings=stops, tokenizer=tokenizer)
    assert {result.finish_reason for result in results} == {"stop_string", "max_tokens"}
    for row, result in zip(whole, results, strict=True):
        text = bytes(row).decode()
        end, start = min(
            ((text.index(x) + len(x), text.index(x)) for x in stops if x in text), default=(30, 30)
        )
        assert (result.tokens, result.text, len(result.log_probs)) == (row[:end], text[:start], end)


def test_penalties_count_each_rows_own_tokens():
    penalties = dict(repetition_penalty=1.7, presence_penalty=0.4, frequency_penalty=0.3)
    prompts = [ids(2 + seed, seed) for seed in range(5)]
    results = generate(prompts, temperature=0, max_tokens=[12, 5, 9, 12, 7], **penalties)
    assert_follow_the_full_pass(PLAIN, prompts, results)
    for prompt, drawn in zip(prompts, tokens(results), strict=True):
        rows = textbook_logits(PLAIN, PARAMS[PLAIN], np.array(prompt + drawn))[len(prompt) - 1 :]
        for i, (token, logits) in enumerate(zip(drawn, rows, strict=False)):
            for seen in set(prompt + drawn[:i]):
                logits[seen] *= 1.7 if logits[seen] < 0 else 1 / 1.7
                logits[seen] -= 0.4 * (seen in drawn[:i]) + 0.3 * drawn[:i].count(seen)
            assert token == logits.argmax()
