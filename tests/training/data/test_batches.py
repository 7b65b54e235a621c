"""The order of the sequences, mixtures, and the held-out part."""

import numpy as np
import pytest

from tests.support.corpora import counting, load, numbers, said, write
from xtrain_jax.training import load_corpus
from xtrain_jax.training.data import batches
from xtrain_jax.training.data.batches import Batches


def one_document(tmp_path, count, seq_len=8):
    return load(tmp_path, counting(0, count), "a.txt", numbers(count), seq_len)


def records(start, stop, length=25):
    return [{"text": counting(i, min(i + length, stop))} for i in range(start, stop, length)]


@pytest.fixture
def mixture(tmp_path, monkeypatch):
    """Sources in which each token is its own place: 9,500 tokens, then 500, and then 40."""
    monkeypatch.chdir(
        write(tmp_path, {"set/a.jsonl": records(1, 9501), "set/b.jsonl": records(9501, 10_001)})
    )
    write(tmp_path, {"c.jsonl": records(10_001, 10_041)})
    return lambda *sources, **options: load_corpus(
        sources, numbers(20_000), seq_len=10, cache="cache", **options
    )


def labels(batches):
    own = np.concatenate([batch.labels for batch in batches]).ravel()
    return own[own >= 0]


def test_documents_are_packed_with_segment_ids_and_no_label_crosses_between_them(tmp_path):
    corpus = load(tmp_path, [{"text": x} for x in ("abc", "de", "fghij", "klm")], seq_len=6)
    other = load(tmp_path, "other", "b.txt", seq_len=6, eval_data=[tmp_path / "a.jsonl"])
    ((tokens, own, segment_ids),) = Batches(other, 2).held_out(1)
    assert [bytes(row.tolist()) for row in tokens] == [b"abcdef", b"ghijkl"]
    assert [bytes(row.tolist()) for row in np.where(own == -100, ord("-"), own)] == [b"bc-e-g", b"hij-lm"]
    assert (segment_ids - segment_ids[:, :1]).tolist() == [[0, 0, 0, 1, 1, 2], [0, 0, 0, 0, 1, 1]]
    assert Batches(other, 2).training(1).segment_ids is not None  # One program runs on both.
    assert Batches(corpus, 1, mask_documents=False).training(1).segment_ids is None
    assert Batches(one_document(tmp_path, 100), 1).training(1).segment_ids is None


@pytest.mark.parametrize(
    "sources", [["set"], ["set/a.jsonl", "set/b.jsonl", "c.jsonl"], ["set", "set/b.jsonl"]]
)
def test_every_label_is_either_held_out_or_trained_on_and_all_files_have_both(mixture, sources):
    corpus = mixture(*sources)
    held_out = labels(Batches(corpus, 7).held_out(100))
    assert 0.09 < len(held_out) / corpus.tokens <= 0.1 and (held_out > 9500).sum() > 40
    source = Batches(corpus, round(1 / Batches(corpus, 1).epochs(1)[0]))
    epochs = [source.training(step) for step in range(1, 9)]
    for batch in epochs:
        has_label = batch.labels >= 0
        np.testing.assert_array_equal(batch.labels[has_label], batch.tokens[has_label] + 1)
        # Where tokens do not follow on, as across a held-out sequence, attention must not either.
        jumps = (np.diff(batch.tokens) != 1) & (batch.tokens[:, 1:] > 0)
        assert np.diff(batch.segment_ids)[jumps].all()
        assert len(np.unique(own := labels([batch]))) == len(own) > 0.85 * corpus.tokens
        assert not np.isin(own, held_out).any()
    missed = set(range(1, corpus.tokens + 1)) - {*labels(epochs), *held_out}
    assert len({i for i in missed if i % 25 != 1}) <= 100  # the one after each held-out sequence


def test_a_small_source_is_in_the_held_out_batches(mixture, monkeypatch):
    monkeypatch.setattr(batches, "MAX_HELD_OUT", 6)
    (batch,) = Batches(mixture("set/a.jsonl", "set/b.jsonl"), 4).held_out(1)
    assert (batch.tokens[:, 0] > 9500).tolist() == [False, False, False, True]


def test_a_source_shorter_than_two_sequences_is_never_held_out(mixture, tmp_path):
    for place in range(100, 200, 7):
        files = {
            "x.txt": counting(1, place),
            "y.txt": counting(15_000, 15_008),
            "z.txt": counting(place, 900),
        }
        held_out = labels(Batches(mixture(*(write(tmp_path, files) / x for x in files)), 9).held_out(1))
        assert len(held_out) >= 70 and held_out.max() < 15_000


def test_weights_are_kept_at_every_step_and_each_source_is_gone_through_in_epochs(mixture):
    corpus = mixture("set/a.jsonl::weight=0.5", "set/b.jsonl::weight=0.3", "c.jsonl::weight=0.2")
    source = Batches(corpus, 10, seed=5)
    steps = [source.training(step) for step in range(1, 16)]
    for batch in steps:
        assert np.bincount(np.searchsorted([9500, 10_000], batch.tokens.max(1))).tolist() == [5, 3, 2]
    own = labels(steps)
    own = own[(own > 9500) & (own <= 10_000)]
    assert len(np.unique(own)) == len(own) > 420
    held_out = labels(source.held_out(1))
    assert set(np.searchsorted([9500, 10_000], held_out)) == {0, 1, 2}
    assert not np.isin(labels(steps), held_out).any()
    assert [line.split(", ", 2)[2] for line in said(corpus, 15, 10).splitlines()] == [
        "50.0% of the sequences, 0.0877 epochs",
        "30.0% of the sequences, 1 epoch",
        "20.0% of the sequences, 10 epochs",
    ]
    resumed = Batches(
        mixture("set/a.jsonl::weight=5", "set/b.jsonl::weight=3", "c.jsonl::weight=2"), 10, seed=5
    )
    np.testing.assert_array_equal(resumed.training(13), steps[12])


def test_the_identity_tells_weights_and_held_out_parts_apart(mixture):
    corpora = [mixture("set"), mixture("set", eval_data=["c.jsonl"]), mixture("set", "c.jsonl")]
    corpora += [mixture("set", f"c.jsonl::weight={weight}") for weight in (1, 2)]
    assert len({Batches(corpus, 1).identity for corpus in corpora}) == 5


def test_with_data_for_evaluation_nothing_else_is_held_out(mixture):
    source = Batches(mixture("set/b.jsonl", eval_data=["c.jsonl"]), 50)
    assert sorted(labels(source.held_out(8))) == [i for i in range(10_001, 10_041) if i % 25 != 1]
    assert sorted(labels([source.training(1)])) == [i for i in range(9501, 10_001) if i % 25 != 1]


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(batches.shuffled(i, count, 7) for i in range(count)) == list(range(count))


@pytest.mark.parametrize("sections", [1, 3])
def test_epochs_cover_one_document_once_in_new_orders_and_never_touch_the_held_out_part(
    tmp_path, monkeypatch, sections
):
    monkeypatch.setattr(batches, "MIN_SECTION_TOKENS", 18_000 // sections)
    corpus = one_document(tmp_path, 18_001, seq_len=20)  # The ids need 32-bit words.
    source, each = Batches(corpus, 3), 18_000 // sections
    held_out = np.concatenate([batch.labels for batch in source.held_out(1000)]).ravel()
    assert held_out.tolist() == [i + 1 for i in range(18_000) if i % each >= 0.9 * each]

    source = Batches(corpus, 810 - sections)
    epochs = [source.training(step) for step in range(1, 6)]
    for tokens, own, _ in epochs:
        np.testing.assert_array_equal(own, tokens + 1)
        assert len(np.unique(own)) == own.size
        assert not np.isin(own, held_out).any()
        assert abs(np.corrcoef(tokens[:, 0], np.arange(len(tokens)))[0, 1]) < 0.15
    assert len({tuple(np.argsort(batch.tokens[:, 0])) for batch in epochs}) == 5
    assert len({batch.tokens[0, 0] % 20 for batch in epochs}) > 1


def test_the_order_is_the_one_that_saved_runs_began_with(tmp_path):
    assert Batches(one_document(tmp_path, 1000), 4, seed=3).training(50).tokens[:, 0].tolist() == [
        293,
        149,
        277,
        429,
    ]


def test_a_batch_depends_on_the_seed_and_the_step_alone(tmp_path):
    corpus = one_document(tmp_path, 1000)

    def starts(seed, step):
        return tuple(Batches(corpus, 4, seed).training(step).tokens[:, 0])

    assert len({starts(0, 1), starts(0, 1), starts(0, 2), starts(1, 1), starts(2, 1)}) == 4


def test_rows_with_nothing_to_learn_fill_a_batch_for_the_devices(tmp_path):
    corpus = one_document(tmp_path, 1000)
    plain, filled = Batches(corpus, 4).training(1), Batches(corpus, 4, multiple=3).training(1)
    assert filled.labels.tolist() == [*plain.labels.tolist(), *[[-100] * 8] * 2]


def test_a_long_held_out_part_is_sampled_from_end_to_end(tmp_path):
    (batch,) = Batches(one_document(tmp_path, 1001, seq_len=2), 5).held_out(1)
    assert batch.tokens[:, 0].tolist() == [900, 920, 940, 960, 980]
