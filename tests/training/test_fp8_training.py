"""A run in fp8: what it launches on Hopper, and that it resumes in either arithmetic."""

import dataclasses
import json
import re
import shutil

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import xtrain_jax as xt
from xtrain_jax import training
from xtrain_jax.models import transformer
from xtrain_jax.models.tokenizer import byte_tokenizer
from xtrain_jax.training import language_model
from xtrain_jax.training.placement import Placement
from xtrain_jax.training.task import Programs
from xtrain_jax.weights.fp8 import without_codes

CONFIG = xt.ModelConfig(vocab_size=256, width=64, layers=1, heads=1, kv_heads=1, head_dim=64, mlp_width=80)
MODEL = training.Model(CONFIG, byte_tokenizer())
SETTINGS = training.Settings(steps=4, batch_size=2, seq_len=64, learning_rate=1e-2, fp8=True)


@pytest.mark.slow_interpreted
@pytest.mark.timeout(900)  # Interpreted, it takes minutes.
def test_a_run_resumes_to_the_same_bits_and_in_either_arithmetic(route, tmp_path):
    (tmp_path / "sums.txt").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(400)))
    corpus = training.load_corpus([tmp_path / "sums.txt"], MODEL.tokenizer, seq_len=64, cache=tmp_path)
    options = training.Options(devices=1, save_every=2)

    def run(folder, fp8):
        task = training.make_task(MODEL, dataclasses.replace(SETTINGS, fp8=fp8), corpus, options)
        state = training.train(dataclasses.replace(task, held_out=()), tmp_path / folder, options)
        last = (tmp_path / folder / "metrics.jsonl").read_text().splitlines()[-1]
        return jax.device_get(state), json.loads(last)["loss"]

    def resumed(fp8):
        shutil.copytree(tmp_path / "whole", tmp_path / f"{fp8}", ignore=shutil.ignore_patterns("4"))
        return run(f"{fp8}", fp8)

    state, loss = run("whole", fp8=True)
    chex.assert_trees_all_equal(resumed(fp8=True)[0], state)
    other_state, other_loss = resumed(fp8=False)
    chex.assert_trees_all_equal_shapes_and_dtypes(other_state, without_codes(state))
    assert loss != other_loss == pytest.approx(loss, rel=1e-2)


@pytest.mark.slow
def test_the_logits_in_fp8_are_those_of_the_loss():
    params, tokens = xt.init_params(CONFIG, jax.random.key(0)), jnp.arange(12).reshape(2, 6)
    with xt.implementation("xla"):
        logits = xt.forward(CONFIG, params, tokens, fp8=True)
        losses = transformer.loss(CONFIG, params, tokens, tokens, reduction="none", fp8=True)
    want = optax.softmax_cross_entropy_with_integer_labels(logits, tokens)
    chex.assert_trees_all_close(losses, want, rtol=2e-5)


@pytest.mark.lowering
@pytest.mark.parametrize("fully_sharded", [False, True])
def test_on_hopper_every_product_of_a_step_is_in_fp8(monkeypatch, fully_sharded):
    monkeypatch.setattr(language_model, "compute_dtype", lambda: jnp.bfloat16)
    model = dataclasses.replace(MODEL, config=dataclasses.replace(CONFIG, heads=16, kv_heads=8, qk_norm=True))
    task = language_model.bare_task(model, dataclasses.replace(SETTINGS, batch_size=32))
    programs = Programs(
        task, Placement(jax.devices("cpu")[:2], fully_sharded), micro_batches=1 if fully_sharded else 2
    )
    text = xt.testing.lower_for_hopper(programs.advance, programs.state, programs.batch).as_text()
    gemms = set(re.findall(r"\\00(\w+)_\d+x\d+_mosaic_gpu", text))
    names = "qkv linear gate_up dx dw loss_exp_logits head_dx"
    assert gemms == {f"fp8_{name}" for name in names.split()}
    assert "fp8_dqkv" in text
    assert ("fp8_weights" in text, "adamw_fp8" in text) == (fully_sharded, not fully_sharded)


def test_a_quantised_base_is_refused():
    with pytest.raises(ValueError, match="fp8 and bits each round"):
        dataclasses.replace(SETTINGS, lora_rank=4, bits=4)
