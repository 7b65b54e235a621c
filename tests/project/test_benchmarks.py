"""The benchmarks need a GPU to time anything, but a CPU shows whether they still fit the library."""

import dataclasses
import functools
import importlib
import math
import pkgutil

import jax
import numpy as np
import pytest

import benchmarks
import xtrain_jax as xt
from benchmarks import accelerate_curves
from benchmarks.__main__ import SUITES
from benchmarks.harness.run import load_suite
from benchmarks.peers import plain_decoder
from benchmarks.steps import accelerated, on_jax, ours_grpo, ours_lora, turns, unmodified
from benchmarks.suites import accelerate, grpo, lora
from benchmarks.user_models import catalog
from pallas_kernels import target
from tests.support import families
from tests.support.textbook import random_params
from xtrain_jax.training.settings import PRESETS

NEED_TORCH = [
    f"benchmarks.peers.torch_{name}"
    for name in (
        "bulk",
        "chunked",
        "compile",
        "compile_flash",
        "fp8",
        "lora",
        "peft",
        "transformers",
        "trl",
        "user_models",
    )
]
WHOLE_MODELS = {
    "accelerate",
    "bulk",
    "decode",
    "families",
    "grpo",
    "lora",
    "start",
    "train_step",
}  # These suites have no function to trace.


def test_every_module_imports():
    names = {module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")}
    assert names > set(NEED_TORCH)
    for name in sorted(names.difference(NEED_TORCH)):
        importlib.import_module(name)


@pytest.mark.slow
@pytest.mark.parametrize("suite", sorted(set(SUITES) - WHOLE_MODELS))
def test_our_side_of_every_case_traces(suite):
    cases = [case for case in load_suite(suite).cases() if "ours" in case.contestants]
    assert cases
    for case in cases:
        with target.assume(target.H100), jax.enable_x64(case.x64), jax.numpy_rank_promotion("allow"):
            prepare = case.prepare.get("ours", lambda *args: args)
            args = jax.eval_shape(prepare, *jax.eval_shape(case.inputs))
            assert jax.tree.leaves(jax.eval_shape(case.contestants["ours"], *args))


@pytest.mark.slow
@pytest.mark.parametrize(
    "module", ["steps.ours", "steps.ours_fp8", "steps.ours_micro_batches", "peers.plain_jax"]
)
def test_a_training_step_is_measured(module):
    config = PRESETS["tiny"].model
    trainer = importlib.import_module(f"benchmarks.{module}").trainer
    with jax.numpy_rank_promotion("allow"):
        *_, result = on_jax.stages(trainer, turns.StepShape(dataclasses.asdict(config), 4, 16))
    assert result["loss"] == pytest.approx(math.log(config.vocab_size), rel=0.05)
    assert result["us"] > 0 and all(any(gradient) for gradient in result["gradients"])


@pytest.mark.slow
def test_a_lora_step_is_measured_and_checked():
    config = dataclasses.replace(PRESETS["tiny"].model, layers=1)
    *_, result = ours_lora.stages(lora.shape(16, dict(fp8=True, offload=True, mlp_chunk=8), config))
    assert lora.checked_row("fp8", {"ours": result}, math.log(config.vocab_size))["correct"]
    assert not lora.checked_row("fp8", {"ours": result}, 1.0)["correct"]


@pytest.mark.slow
def test_a_grpo_update_is_checked_against_one_that_repeats_the_prompt():
    sizes = dataclasses.asdict(dataclasses.replace(PRESETS["tiny"].model, layers=1)) | dict(group=(2, 4))
    shapes = {"ours": "update", "repeated": "repeated"}
    results = {
        who: [*ours_grpo.stages(turns.StepShape(sizes | dict(form=form), 4, 8))][-1]
        for who, form in shapes.items()
    }
    assert grpo.checked_row("", results, 1e-3)["correct"]
    results["ours"]["grad_norm"] *= 1.1
    assert not grpo.checked_row("", results, grpo.TOLERANCE)["correct"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text", "gpt_oss"])
def test_the_plain_decoder_computes_our_model(tmp_path, kind):
    config = families.config_of(tmp_path, families.SMALL[kind])
    params, tokens = random_params(config, scale=0.15, dtype=np.float32), np.arange(12)

    def step(params, kept, place):
        return plain_decoder.step(config, params, place, (place, kept))[::-1]

    kept = [[np.zeros(shape, np.float32)] * 2 for shape in plain_decoder.cache_shapes(config, 12)]
    with jax.numpy_rank_promotion("allow"):
        _, drawn = jax.jit(lambda params: jax.lax.scan(functools.partial(step, params), kept, tokens))(params)
    assert drawn.tolist() == xt.forward(config, params, tokens).argmax(-1).tolist()


@pytest.mark.slow
def test_an_accelerated_step_is_checked_against_the_unmodified_one():
    shape = accelerate.shape("gpt2", **catalog.tiny_sizes("gpt2") | dict(layers=1, seq_len=16))
    got, want = ([*unmodified.stages(module.trainer, shape)][-1] for module in (accelerated, unmodified))
    assert accelerate.checked_row("gpt2", {"ours": got, "unmodified": want})["correct"]
    got["gradients"][0] = np.multiply(got["gradients"][0], 1.5)
    assert not accelerate.checked_row("gpt2", {"ours": got, "unmodified": want})["correct"]


@pytest.mark.slow
def test_the_accelerated_curve_follows_the_unmodified_one():
    tokens = accelerate_curves.tokenized("The quick brown fox jumps over the lazy dog.\n" * 20, 301)
    losses = accelerate_curves.curves(catalog.tiny("gpt2", layers=1, seq_len=16), tokens, 12, 1e-3)
    assert losses["accelerated"][-1] < 0.7 * losses["accelerated"][0]
    assert accelerate_curves.distances(losses)["accelerated"]["largest"] < 0.01
