"""Data, the step and the loop."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from xtrain_jax.models import transformer
from xtrain_jax.training import data, loop, step
from xtrain_jax.training.settings import PRESETS, Settings

MODEL = xt.ModelConfig(vocab_size=256, width=64, layers=1, heads=1, kv_heads=1, head_dim=64, mlp_width=64)
SETTINGS = Settings(steps=45, batch_size=4, seq_len=16, learning_rate=1e-2, eval_every=20)
TEXT = "Zwölf Boxkämpfer,\n\n十二人の\tボクサー\n"
COUNTING = data.Corpus("counting", np.arange(200, dtype=np.uint8), np.arange(100, 200, dtype=np.uint8))


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (TEXT.encode(), "utf-8"),
        (TEXT.encode("utf-8-sig"), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode(), "utf-8"),
        (TEXT.removesuffix("\n").encode(), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
    ],
    ids=["clean", "bom", "crlf", "no-final-newline", "utf-16"],
)
def test_files_as_people_save_them_give_the_same_bytes(tmp_path, content, encoding):
    (path := tmp_path / "my text.txt").write_bytes(content)
    corpus = data.load_corpus([path], encoding=encoding)
    assert corpus.training.tobytes() + corpus.held_out.tobytes() == TEXT.encode()


def test_the_last_tenth_of_each_text_is_held_out():
    corpus = data.corpus_of("two", ["aaaaaaaaaA", "b" * 18 + "BB"])
    assert (corpus.training.tobytes(), corpus.held_out.tobytes()) == (b"a" * 9 + b"b" * 18, b"ABB")


def test_batches_pair_each_token_with_the_next_and_reach_both_ends():
    tokens, labels = data.training_batch(COUNTING, dataclasses.replace(SETTINGS, batch_size=2000), 1)
    np.testing.assert_array_equal(labels, tokens + 1)
    assert (tokens.min(), labels.max()) == (0, 199)


def test_a_batch_depends_on_the_seed_and_the_step():
    def starts(seed, number):
        return tuple(
            data.training_batch(COUNTING, dataclasses.replace(SETTINGS, seed=seed), number).tokens[:, 0]
        )

    assert len({starts(0, 1), starts(0, 1), starts(0, 2), starts(1, 1), starts(2, 0)}) == 4


def test_held_out_batches_count_each_token_once():
    labels = np.concatenate([batch.labels for batch in data.held_out_batches(COUNTING, SETTINGS)]).ravel()
    assert labels.tolist() == [*range(101, 197), *[-100] * 32]


def test_a_long_held_out_text_is_sampled_from_end_to_end():
    batches = data.held_out_batches(COUNTING, dataclasses.replace(SETTINGS, batch_size=1, seq_len=1))
    assert (len(batches), batches[0].tokens.item(), batches[-1].tokens.item()) == (16, 100, 192)


def test_the_schedule_warms_up_then_falls_to_a_tenth():
    rates = step.schedule(dataclasses.replace(SETTINGS, steps=60, learning_rate=1.0))(jnp.arange(61))
    np.testing.assert_allclose(rates[:4], [0.25, 0.5, 0.75, 1], rtol=1e-6)
    assert np.all(np.diff(rates[3:]) < 0)
    assert rates[-1] == pytest.approx(0.1)


def test_steps_match_optax_with_clipping_and_no_decay_on_norms():
    settings = dataclasses.replace(SETTINGS, steps=3, weight_decay=2.0, max_grad_norm=0.5)
    state = step.init_state(MODEL, settings, jnp.float32)
    decays = jax.tree.map_with_path(lambda path, _: "norm" not in jax.tree_util.keystr(path), state.params)
    rate = optax.cosine_decay_schedule(1e-2, 3, alpha=0.1)
    tx = optax.chain(
        optax.clip_by_global_norm(0.5), optax.adamw(rate, b2=0.95, weight_decay=2.0, mask=decays)
    )

    @jax.jit
    def both(state, moments, batch):
        loss, grads = jax.value_and_grad(transformer.loss, 1)(MODEL, state.params, *batch)
        updates, moments_after = tx.update(grads, moments, state.params)
        want = (
            optax.apply_updates(state.params, updates),
            (loss, optax.tree.norm(grads), rate(state.optimizer.count)),
        )
        return step.train_step(MODEL, settings, state, batch), want, moments_after

    moments = tx.init(state.params)
    for number in range(3):
        (state, metrics), want, moments = both(
            state, moments, data.training_batch(COUNTING, settings, number)
        )
        assert metrics.grad_norm > 0.5
        for ours, theirs in zip(jax.tree.leaves((state.params, metrics)), jax.tree.leaves(want), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def test_training_learns_and_reports_the_true_held_out_loss_without_waiting_for_it(monkeypatch):
    batches, records, steps_begun = mock.Mock(wraps=data.training_batch), [], []
    monkeypatch.setattr(data, "training_batch", batches)

    def report(record):
        records.append(record)
        steps_begun.append(batches.call_count)

    state = loop.train(MODEL, SETTINGS, COUNTING, report)
    assert steps_begun == [*range(5, 46), 45, 45, 45, 45]
    assert [record.step for record in records] == list(range(1, 46))
    assert [record.step for record in records if record.held_out_loss is not None] == [20, 40, 45]
    assert records[0].loss == pytest.approx(np.log(256), abs=0.1)
    assert records[-1].held_out_loss < 2  # A model that ignored its input would have ln 200, or 5.3.

    text = COUNTING.held_out.astype(np.int32)
    logits = np.float64(xt.forward(MODEL, state.compute_params, text[:96].reshape(6, 16))).reshape(96, 256)
    want = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(96), text[1:97]])
    assert records[-1].held_out_loss == pytest.approx(want, rel=1e-2)  # bfloat16 on a GPU


def test_a_vocabulary_too_small_for_bytes_is_refused():
    with pytest.raises(ValueError, match="vocab_size must be at least 256"):
        loop.train(dataclasses.replace(MODEL, vocab_size=100), SETTINGS, COUNTING, print)


@pytest.mark.lowering
def test_on_hopper_all_of_a_step_but_attention_and_the_softmax_is_kernels():
    config, settings = PRESETS["small"]
    config = dataclasses.replace(config, layers=1)
    with target.assume(target.H100):
        entries = step.explain_step(config, settings)
        arguments = step.abstract_arguments(config, settings)
    others = {entry.op for entry in entries if entry.route != "pallas"}
    assert others == {"attention", "attention_backward", "cross_entropy"}
    # Four products a layer and the head's, each with two gradients.
    assert sum(entry.calls for entry in entries if entry.op == "matmul") == 15
    assert {"adamw", "global_norm"} <= {entry.op for entry in entries}
    with target.assume(target.H100):
        xt.testing.lower_for_hopper(functools.partial(step.train_step, config, settings), *arguments)
