"""Models with expert layers: their values, training, saving, quantising and generating."""

import dataclasses
import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import xtrain_jax as xt
from tests.support.hardware import ON_HOPPER
from tests.support.textbook import LLAMA, random_params, textbook_greedy, textbook_logits
from xtrain_jax import training
from xtrain_jax.models import transformer
from xtrain_jax.models.hf.pretrained import load_config
from xtrain_jax.models.tokenizer import byte_tokenizer

EXPERTS = xt.ExpertConfig(count=4, top_k=2, mlp_width=12, balance=0.5, dense_layers=(0,))
CONFIG = dataclasses.replace(LLAMA, qk_norm=True, context=16, experts=EXPERTS)
PARAMS = random_params(CONFIG, dtype=np.float32)
TOKENS = np.random.default_rng(0).integers(13, size=(2, 7), dtype=np.int32)


def with_experts(config=CONFIG, **changes):
    return dataclasses.replace(config, experts=dataclasses.replace(config.experts, **changes))


@pytest.mark.parametrize(
    "config", [CONFIG, with_experts(scoring="sigmoid", normalize=False)], ids=["softmax", "sigmoid"]
)
def test_logits_are_the_textbooks(config):
    wanted = [textbook_logits(config, PARAMS, row) for row in TOKENS]
    np.testing.assert_allclose(xt.forward(config, PARAMS, TOKENS), wanted, atol=1e-4)


@pytest.mark.gpu
def test_in_16_bits_the_kernels_give_the_logits_and_gradients_of_float32():
    config = with_experts(dataclasses.replace(CONFIG, width=64, head_dim=64, layers=1), dense_layers=())
    narrow = random_params(config, scale=0.1, dtype=np.float16)
    tokens = np.random.default_rng(0).integers(13, size=(2, 16), dtype=np.int32)

    def results(params):
        gradient = jax.grad(
            lambda p: transformer.loss(config, p, tokens, tokens, reduction="sum", balanced=True)
        )
        return xt.forward(config, params, tokens), gradient(params).layers[0].experts

    assert {(e.op, e.route) for e in xt.explain(results, narrow)} >= {
        ("moe", "pallas"),
        ("moe backward", "pallas"),
    }
    with xt.implementation("xla"):
        wanted = jax.jit(results)(jax.tree.map(np.float32, narrow))
    for got, want in zip(*map(jax.tree.leaves, (jax.jit(results)(narrow), wanted)), strict=True):
        assert np.linalg.norm(np.float32(got) - want) < 0.02 * np.linalg.norm(want)


def test_greedy_generation_is_the_textbooks():
    prompts = [[3, 1, 4, 1, 5], [9, 2]]
    wanted = [textbook_greedy(CONFIG, PARAMS, prompt, 4) for prompt in prompts]
    assert xt.generate(CONFIG, PARAMS, prompts, max_tokens=4, temperature=0) == wanted


def test_balancing_adds_each_sequences_loss_once_a_label_to_the_gradient_alone():
    @jax.jit
    def both(labels):
        def loss(params, balanced):
            return transformer.loss(CONFIG, params, TOKENS, labels, reduction="sum", balanced=balanced)

        return loss(PARAMS, False), *jax.value_and_grad(loss)(PARAMS, True)

    def textbook_objective(shift, labels):
        experts = PARAMS.layers[1].experts
        layer = dataclasses.replace(
            PARAMS.layers[1], experts=dataclasses.replace(experts, router=experts.router + shift)
        )
        total, params = 0, dataclasses.replace(PARAMS, layers=(PARAMS.layers[0], layer))
        for row, own in zip(TOKENS, labels, strict=True):
            end = np.flatnonzero(own >= 0)[-1] + 1  # What follows is padding.
            logits = textbook_logits(CONFIG, params, row[:end], imbalances=(imbalances := []))
            losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(end), own[:end].clip(0)]
            total += (losses + EXPERTS.balance * np.mean(imbalances)) @ (own[:end] >= 0)
        return total

    labels = np.where([[1, 1, 1, 1, 1, 1, 1], [0, 1, 0, 1, 0, 0, 0]], TOKENS[:, ::-1], -100)
    plain, balanced, gradient = both(labels)
    assert float(balanced) == pytest.approx(float(plain), rel=1e-6)
    shift = 1e-6 * np.random.default_rng(1).normal(size=(12, 4))
    slope = (textbook_objective(shift, labels) - textbook_objective(-shift, labels)) / 2
    assert (np.float64(gradient.layers[1].experts.router) * shift).sum() == pytest.approx(slope, rel=1e-3)


def test_an_export_has_the_names_of_qwen3_moe_and_loads_to_the_bit(tmp_path):
    xt.save_pretrained(tmp_path, CONFIG, PARAMS)
    tensors, experts = load_file(tmp_path / "model.safetensors"), PARAMS.layers[1].experts
    np.testing.assert_array_equal(tensors["model.layers.1.mlp.gate.weight"], experts.router.T)
    np.testing.assert_array_equal(tensors["model.layers.1.mlp.experts.3.up_proj.weight"], experts.up[3].T)
    assert "model.layers.0.mlp.up_proj.weight" in tensors
    config, params = xt.load_pretrained(tmp_path, dtype=jnp.float32)
    assert config == CONFIG
    chex.assert_trees_all_equal(jax.device_get(params), PARAMS)

    settings = json.loads((tmp_path / "config.json").read_text())
    changes = dict(num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[3], router_aux_loss_coef=0)
    (tmp_path / "config.json").write_text(json.dumps(settings | changes | {"num_local_experts": 5}))
    assert load_config(tmp_path).experts == dataclasses.replace(
        EXPERTS, count=5, balance=0, dense_layers=(0, 2, 3, 4)
    )


def test_quantised_experts_compute_with_their_rounded_weights_and_load_to_the_bit(tmp_path):
    config = with_experts(dataclasses.replace(CONFIG, layers=1, heads=2), dense_layers=())
    exact = random_params(config, dtype=np.float32)
    params = xt.quantize_params(config, exact, group_size=4, last_layer_bits=4, head_bits=None)
    assert params.layers[0].experts.down.bits == 4
    rounded = jax.device_get(xt.dequantize_params(config, params))
    gain = exact.layers[0].mlp_norm[:, None]  # Rounding errors move to the smaller inputs.
    stacks = (
        (gain * x.gate, gain * x.up, x.down) for x in (rounded.layers[0].experts, exact.layers[0].experts)
    )
    for got, want in zip(*stacks, strict=True):
        assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(want)
    wanted = [textbook_logits(config, rounded, row) for row in TOKENS]
    np.testing.assert_allclose(xt.forward(config, params, TOKENS), wanted, atol=1e-4)

    xt.save_pretrained(tmp_path, config, params)
    chex.assert_trees_all_equal(xt.load_pretrained(tmp_path, dtype=jnp.float32)[1], params)


@(pytest.mark.gpu if ON_HOPPER else pytest.mark.slow)
def test_a_run_learns_and_resumes_to_the_bit_and_its_export_takes_lora_over_int4(tmp_path):
    sizes = dict(vocab_size=256, width=64, layers=1, heads=1, kv_heads=1, head_dim=64, context=64)
    model = training.Model(
        with_experts(dataclasses.replace(CONFIG, **sizes), balance=0.01, dense_layers=()), byte_tokenizer()
    )
    settings = training.Settings(steps=30, batch_size=8, seq_len=64, learning_rate=1e-2)
    corpus, one = (
        training.load_corpus([], model.tokenizer, seq_len=64, cache=tmp_path),
        training.Options(devices=1),
    )

    def train(folder, task, **changes):
        records = []
        state = training.train(
            dataclasses.replace(task, held_out=(), **changes), tmp_path / folder, one, report=records.append
        )
        return state, [record.loss for record in records]

    task = training.make_task(model, settings, corpus, one)
    whole, losses = train("whole", task)
    assert losses[-1] < 0.7 * losses[0]
    train("stopped", task, steps=11)
    chex.assert_trees_all_equal(train("stopped", task)[0], whole)

    training.export(tmp_path / "model", model, settings, corpus, task, whole)
    tuned = training.open_model(str(tmp_path / "model"), steps=2, seq_len=64, lora_rank=2, bits=4)
    task = training.make_task(*tuned, corpus, one)
    assert task.frozen[0].layers[0].experts.gate.bits == 4
    assert train("tuned", task)[1][-1] < 0.7 * losses[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: with_experts(top_k=5), "top_k must be from 1 to the number of experts, 4; got 5"),
        (lambda _: with_experts(balance=-1), "balance must be a finite number of at least 0"),
        (lambda _: with_experts(dense_layers=[2]), r"dense_layers must be from 0 to 1; got \(2,\)"),
        (lambda _: xt.forward(with_experts(count=3), PARAMS, TOKENS), r"experts.router is \[12, 4\]"),
        (
            lambda folder: xt.save_pretrained(folder, with_experts(scoring="sigmoid"), PARAMS),
            "qwen3_moe, with experts.scoring='softmax'",
        ),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, make, message):
    with pytest.raises(ValueError, match=message):
        make(tmp_path)
