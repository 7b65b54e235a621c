"""Loading, computing and exporting as transformers does.

These need torch and transformers, here or in the Python that XTRAIN_ORACLE_PYTHON names.
"""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from tests.support.hardware import ON_HOPPER
from tests.support.textbook import LLAMA, random_params
from xtrain_jax.models import transformer
from xtrain_jax.models.config import RopeScaling
from xtrain_jax.models.tokenizer import byte_tokenizer

INSTALLED = all(map(importlib.util.find_spec, ("torch", "transformers")))
ORACLE = os.environ.get("XTRAIN_ORACLE_PYTHON") or (sys.executable if INSTALLED else None)
pytestmark = pytest.mark.skipif(ORACLE is None, reason="needs transformers, or XTRAIN_ORACLE_PYTHON")

SIZES = dict(
    vocab_size=128,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    max_position_embeddings=256,
    eos_token_id=None,
)
# With 16 pairs, some are slowed, some blended and some left alone.
LLAMA3 = dict(
    rope_type="llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
MODELS = {
    "llama": dict(tie_word_embeddings=True, rope_scaling=LLAMA3, attention_bias=True, mlp_bias=True),
    "qwen2": dict(rope_theta=1e6),
    "qwen3": dict(head_dim=64, tie_word_embeddings=True, rms_norm_eps=1e-3),
    "qwen3_moe": dict(
        num_experts=5,
        num_experts_per_tok=2,
        moe_intermediate_size=24,
        norm_topk_prob=True,
        mlp_only_layers=[0],
    ),
}
TOKENS = np.random.default_rng(0).integers(128, size=(2, 32), dtype=np.int32)
MESSAGES = [{"role": "user", "content": "Why is the sky blue? Réponds en deux phrases."}]


def ask(folder, jobs):
    """One process for all the jobs, since importing transformers takes longer than any of them."""
    jobs = [{"tokens": TOKENS.tolist(), **job, "out": folder / f"{i}.npz"} for i, job in enumerate(jobs)]
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    command = [ORACLE, Path(__file__).parents[1] / "support/transformers_oracle.py", folder / "jobs.json"]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert done.returncode == 0, done.stderr
    results = []
    for job in jobs:
        with np.load(job["out"]) as file:
            results.append(dict(file))
    return results


@pytest.mark.must
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_that_transformers_made_has_its_logits_loss_and_gradients(tmp_path, kind):
    """On the kernels where there is a Hopper. The tied table's gradient is the sum of its two uses."""
    job = dict(make=dict(model_type=kind, **SIZES, **MODELS[kind]), source=tmp_path / "model")
    job |= dict(gradients=tmp_path / "gradients", shard_size="1GB" if kind == "qwen2" else "60KB")
    (theirs,) = ask(tmp_path, [job])
    assert (tmp_path / "model/model.safetensors").exists() == (kind == "qwen2")
    config, params = xt.load_pretrained(tmp_path / "model", dtype=jnp.float32)
    labels = np.pad(TOKENS[:, 1:], [(0, 0), (0, 1)], constant_values=-100)

    def ours(params):
        return transformer.loss(config, params, TOKENS, labels), xt.forward(config, params, TOKENS)

    # The experts' kernels take no float32.
    with xt.implementation("pallas" if ON_HOPPER and not config.experts else "auto"):
        (loss, logits), grads = jax.jit(jax.value_and_grad(ours, has_aux=True))(params)
    np.testing.assert_allclose(logits, theirs["logits"], atol=1e-4)
    assert float(loss) == pytest.approx(theirs["loss"], abs=1e-5)
    _, wanted = xt.load_pretrained(tmp_path / "gradients", dtype=jnp.float32)
    for got, want in zip(jax.tree.leaves(grads), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())


def test_transformers_loads_our_exports_and_agrees_but_refuses_a_quantised_one(tmp_path):
    base = dataclasses.replace(LLAMA, vocab_size=256, context=64)
    scaling = RopeScaling(factor=4, low_turns=1, high_turns=3, original_context=16)
    configs = [
        dataclasses.replace(base, rope_scaling=scaling, rope_theta=30.0),
        dataclasses.replace(base, qkv_bias=True, tied_head=False),
        dataclasses.replace(base, qk_norm=True, qkv_bias=True, out_bias=True, norm_eps=1e-2),
        dataclasses.replace(
            base, qk_norm=True, experts=xt.ExpertConfig(count=3, top_k=2, mlp_width=8, normalize=False)
        ),
    ]
    template = "{% for m in messages %}\n  {{ m | tojson }}\n  {% endfor %}\n{{ add_generation_prompt }}"
    tokenizer = dataclasses.replace(byte_tokenizer(), chat_template=template)
    models = [(config, random_params(config, dtype=np.float32)) for config in configs]
    for i, (config, params) in enumerate(models):
        xt.save_pretrained(tmp_path / str(i), config, params, tokenizer, shard_bytes=5000 if i else 1 << 20)
    config, params = models[0]
    xt.save_pretrained(
        tmp_path / "4", config, dataclasses.replace(params, head=xt.quantize(params.embedding.T))
    )

    *results, quantised = ask(tmp_path, [dict(source=tmp_path / str(i), messages=MESSAGES) for i in range(5)])
    for (config, params), theirs in zip(models, results, strict=True):
        np.testing.assert_allclose(xt.forward(config, params, TOKENS), theirs["logits"], atol=1e-3)
        assert tokenizer.encode_chat(MESSAGES) == theirs["chat"].tolist()
    assert "xtrain_jax_quantized" in quantised["refusal"].item()


@pytest.mark.network
@pytest.mark.timeout(900)
def test_smollm2_by_name_has_the_logits_and_greedy_text_of_transformers(tmp_path, pytestconfig):
    if "network" not in pytestconfig.option.markexpr:
        pytest.skip("downloads 270 MB, so it runs only with -m network")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    (config, params), tokenizer = xt.load_pretrained(name, dtype=jnp.float32), xt.load_tokenizer(name)
    prompt = tokenizer.encode_chat(MESSAGES)
    xt.save_pretrained(tmp_path / "export", config, params, tokenizer)
    job = dict(tokens=[prompt], messages=MESSAGES)
    theirs, exported = ask(
        tmp_path, [dict(job, source=name, max_tokens=32), dict(job, source=tmp_path / "export")]
    )

    assert params.head is None
    assert prompt == theirs["chat"].tolist() == exported["chat"].tolist()
    error = np.abs(xt.forward(config, params, [prompt]) - theirs["logits"]).max()
    print(f"largest error in a logit: {error:.1e}")
    assert error < 1e-3
    np.testing.assert_allclose(exported["logits"], theirs["logits"], atol=1e-5)
    greedy = xt.generate(config, params, [prompt], max_tokens=32, temperature=0)
    assert greedy == theirs["greedy"].tolist()
    assert tokenizer.decode(greedy[0]) == theirs["text"].item()
