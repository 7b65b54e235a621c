"""The host's side of `generate` on random requests, with a cache in NumPy and no model.

In place of its key, a token's slot holds a hash of the text up to it, as does a recurrent state. Each pass
and each step checks all that it would attend to, so a page that is stale, shared or lost shows at once.
"""

import dataclasses
import zlib

import numpy as np
import pytest

import xtrain_jax as xt
from tests.support.textbook import LLAMA, random_params
from xtrain_jax.generation import budget, cache, decoder, loop, paged_cache, prefill, prefixes, reader
from xtrain_jax.generation.cache import STATE

VOCAB, STOP, STALE = LLAMA.vocab_size, 0, -1
RECURRENT = xt.GatedDeltaNet(key_heads=1, heads=2, key_dim=4, value_dim=4)
MIXERS = [xt.MixerConfig(), xt.MixerConfig(window=6), xt.MixerConfig(window=16), RECURRENT]
PAIRS = (0, 0), (0, 1), (1, 2), (3, 0), (3, 2)
CONFIGS = [dataclasses.replace(LLAMA, context=None, mixers=[MIXERS[i] for i in pair]) for pair in PAIRS]
PARAMS = {config: random_params(config, dtype=np.float32) for config in CONFIGS}


def hashes(ids, before=0):
    return [before := zlib.crc32(bytes([x]), before) for x in ids]


def drawn(hashed, seed):
    """One in 40 is the stop token."""
    number = zlib.crc32(seed.tobytes(), hashed)
    return STOP if number % 40 == 0 else 1 + number % (VOCAB - 1)


class FakeDevice:
    """Stands for every program of `generate`. A layer's pool is one flat array of slots."""

    def __init__(self, monkeypatch):
        self.previous = {}  # From each hash to the one before it.
        monkeypatch.setattr(paged_cache.PagedCache, "arrays", property(self.pools))
        monkeypatch.setattr(paged_cache, "_read", self.read)
        monkeypatch.setattr(paged_cache, "_written", self.written)
        monkeypatch.setattr(prefill, "prefill", self.prefill)
        monkeypatch.setattr(decoder.Decoder, "_launch", lambda *args: self.steps(*args))

    def pools(self, own):
        pools = vars(own).setdefault("fake", [np.zeros(0, int) for _ in own._kinds])
        for i, kind in enumerate(own._kinds):
            if more := len(own.pools[kind]) * kind.page - len(pools[i]):
                pools[i] = np.append(pools[i], [STALE] * more)
        return pools

    def read(self, kinds, places, pools):
        each = zip(map(places.get, kinds), pools, strict=True)
        return [(np.where(at < 0, STALE, pool.take(at, mode="clip"))[None],) for at, pool in each]

    def written(self, kinds, places, pools, contents):
        for kind, pool, ((new,),) in zip(kinds, pools, contents, strict=True):
            pool[places[kind][places[kind] >= 0]] = new[places[kind] >= 0]

    def last_hash(self, kinds, rows, length):
        """Of the first `length` tokens, after checking that every layer's slots hold those in its window."""
        last = int(rows[0][(length - 1) % kinds[0].slots]) if length else 0
        for kind, row in zip(kinds, rows, strict=True):
            hashed = last
            for position in reversed(range(max(length - kind.slots, 0), length)):
                assert row[position % kind.slots] == hashed
                hashed = self.previous[hashed]
        return last

    def extended(self, before, ids):
        new = hashes(ids, before)
        self.previous |= zip(new, [before, *new], strict=False)
        return new

    def prefill(self, config, window, fp8, params, packed, piece, past):
        kinds, parts = cache.kinds(config, window), range(piece.parts.max() + 1)
        assert len(parts) == 1 or (packed and STATE not in kinds)
        before = self.last_hash(kinds, [x[0][0] for x in past], piece.positions[0]) if past else 0
        new = [x for part in parts for x in self.extended(before, piece.tokens[piece.parts == part])]
        padded = new + [STALE] * (len(piece.tokens) - len(new))
        return [(np.array([new[-1:] if kind == STATE else padded]),) for kind in kinds]

    def steps(self, own, pages, orders):
        kinds, pools, seeds = own.cache._kinds, own.cache.arrays, np.asarray(own._seeds)
        (steps, fewest), (lengths, tokens, left) = orders[:2], orders[2:].reshape(3, -1)
        results = np.full((len(left), steps), decoder.NO_TOKEN)

        def slots(kind, row):
            table = pages[kind][row] if pages else np.arange(len(own.cache.pools[kind]))
            return (table[table >= 0, None] * kind.page + np.arange(kind.page)).ravel()

        for step in range(steps):
            if (left > 0).sum() <= fewest:
                break
            for row in range(len(own._seated)):
                if left[row] or step == 0:
                    places = [slots(kind, row) for kind in kinds]
                    before = self.last_hash(kinds, list(map(np.take, pools, places)), lengths[row])
                    (new,) = self.extended(before, [tokens[row]])
                    for kind, pool, place in zip(kinds, pools, places, strict=True):
                        pool[place[lengths[row] % kind.slots]] = new
                if left[row]:
                    results[row, step] = tokens[row] = drawn(new, seeds[row])
                    lengths[row], left[row] = lengths[row] + 1, (left[row] - 1) * (tokens[row] != STOP)
        return results, None


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    FakeDevice(monkeypatch)
    sizes = {
        cache: dict(PAGE=4),
        paged_cache: dict(COPIED_PAGES=2),
        budget: dict(MIN_TOKENS=8, ROOM=8, ROOM_ALONE=8, SKINNY_ROWS=4),
        loop: dict(SHARED_STEPS=5, MAX_STEPS=8),
        prefixes: dict(MIN_SHARED=3, MIN_SAVED=6, MAX_STEPS=8),
        reader: dict(MIN_PIECE=2, MIN_SPLIT_PIECE=4, MAX_PIECE=16, CPU_MAX_PIECE=16),
        decoder: dict(STRIDES={}),
    }
    for module, constants in sizes.items():
        for name, value in constants.items():
            monkeypatch.setattr(module, name, value)


def expected(prompts, budgets, n):
    """Each greedy sample alone."""
    arrays = [np.int32(prompt) for prompt in prompts]
    for i, seed in enumerate(loop.seeds(np.zeros(0, np.uint32), arrays, n)):
        hashed, tokens = hashes(prompts[i // n])[-1], []
        while len(tokens) < budgets[i // n] and STOP not in tokens:
            tokens.append(drawn(hashed, seed))
            (hashed,) = hashes(tokens[-1:], hashed)
        yield tokens


def continued(random, text, most):
    """`text`, or a start of it, and then some more."""
    kept = text if random.random() < 0.5 else text[: random.integers(len(text) + 1)]
    return kept + random.integers(VOCAB, size=random.integers(not kept, most)).tolist()


def check(random, config, prompts, **options):
    """Mostly with barely enough memory. The counts are NumPy's integers, which `generate` must take too."""
    budgets, n = random.integers(random.choice([3, 40]), size=len(prompts)).tolist(), random.choice([1, 1, 3])
    options |= dict(max_tokens=budgets, n=n, temperature=0, stop_tokens=[STOP], prefill=random.random() < 0.8)
    options |= dict(max_rows=random.choice([1, 3, 16]), on_tokens=random.choice([None, len]))
    for memory in random.choice([1, 1, 300]) * 1000 * 1.3 ** np.arange(40):
        try:
            results = xt.generate(config, PARAMS[config], prompts, max_memory=memory, **options)
        except MemoryError:
            continue
        assert results == list(expected(prompts, budgets, n))
        return results
    raise AssertionError("No memory was enough.")


@pytest.mark.parametrize("config", CONFIGS, ids=map(str, PAIRS))
def test_every_row_sees_its_own_text_however_requests_share_and_give_up_pages(config, monkeypatch):
    for seed in range(30):
        random, prompts = np.random.default_rng(seed), [[1]]
        for _ in range(random.integers(10)):
            prompts.append(continued(random, prompts[random.integers(len(prompts))], 25))
        slots = random.choice([np.inf, 100])
        monkeypatch.setattr(loop, "step_slots", lambda *_, slots=slots: slots)
        check(random, config, prompts[-8:], window=random.choice([None, None, np.int64(9)]))


@pytest.mark.parametrize("config", CONFIGS, ids=map(str, PAIRS))
def test_each_turn_of_a_chat_sees_its_own_text(config):
    for seed in range(15):
        random, text, kept = np.random.default_rng(seed), [], xt.PromptCache()
        for _ in range(5):
            text = continued(random, text, 10)
            text += check(random, config, [text], cache=kept)[0]
