"""Quantising a whole model, and saving it."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import xtrain_jax as xt
from tests.support.textbook import random_params, textbook_logits
from xtrain_jax.generation.quantizing import MAX_OWN_SEQ, ROWS, sample_text
from xtrain_jax.models.calibration import quantize_layer
from xtrain_jax.models.gptq import quantize_for_inputs
from xtrain_jax.models.params import abstract_params, map_weights

# Only two shapes of matrix, to compile little. Their 9 rows fill neither a byte nor a group.
CONFIG = xt.ModelConfig(
    vocab_size=18, width=9, layers=2, heads=1, kv_heads=1, head_dim=6, mlp_width=9, context=16
)
PARAMS = random_params(CONFIG, dtype=np.float32)
TOKENS = np.random.default_rng(0).integers(18, size=16)
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def int4():
    return xt.quantize_params(CONFIG, PARAMS, group_size=4, last_layer_bits=4)


def test_a_quantised_model_computes_with_its_rounded_weights(int4):
    assert (int4.layers[1].down.bits, int4.head.bits) == (4, 8)
    rounded = jax.device_get(xt.dequantize_params(CONFIG, int4))
    assert rounded.head is None
    others = (map_weights(lambda *_: None, params) for params in (rounded, PARAMS))
    jax.tree.map(np.testing.assert_array_equal, *others)
    # A step is an eighth of the extreme. Errors move to the smaller inputs, and later matrices are refitted.
    got, exact = (x.layers[0].attention_norm[:, None] * x.layers[0].qkv for x in (rounded, PARAMS))
    assert np.linalg.norm(got - exact) < 0.1 * np.linalg.norm(exact)
    rounded = dataclasses.replace(rounded, head=np.asarray(int4.head.dequantize()).T)
    logits = xt.forward(CONFIG, int4, TOKENS[None])
    np.testing.assert_allclose(logits, textbook_logits(CONFIG, rounded, TOKENS)[None], atol=1e-4)


def test_a_quantised_model_is_saved_in_the_stated_format_and_loads_to_the_bit(tmp_path, int4):
    xt.save_pretrained(tmp_path, CONFIG, int4)
    config, loaded = xt.load_pretrained(tmp_path, dtype=jnp.float32)
    assert config == CONFIG
    jax.tree.map(np.testing.assert_array_equal, loaded, int4)

    stamp = json.loads((tmp_path / "config.json").read_text())["xtrain_jax"]
    assert stamp == {"format": "xtrain_jax_quantized", "version": 1, "model_type": "llama"}
    with safetensors.safe_open(tmp_path / "model.safetensors", "numpy") as file:
        assert json.loads(file.metadata()[f"{DOWN}.codes"]) == {"bits": 4, "group_size": 4}
        codes, scales = (file.get_tensor(f"{DOWN}.{part}") for part in ("codes", "scales"))
    weights = [
        [((int(codes[n, k // 2]) >> k % 2 * 4) % 16 - 8) * scales[n, k // 4] for n in range(9)]
        for k in range(9)
    ]
    np.testing.assert_array_equal(weights, int4.layers[1].down.dequantize())


def test_codes_whose_format_is_not_stated_are_refused(tmp_path, int4):
    xt.save_pretrained(tmp_path, CONFIG, int4)
    save_file(load_file(tmp_path / "model.safetensors"), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"model.safetensors does not say how .*codes is quantised"):
        xt.load_pretrained(tmp_path)


def test_the_default_calibrates_on_the_model_s_own_draws(int4):
    text = np.asarray(sample_text(CONFIG, PARAMS, np.arange(32, dtype=np.int32) % 18, 8))
    exact = np.array([textbook_logits(CONFIG, PARAMS, row) for row in text])
    scores = (exact - np.log(np.exp(exact).sum(-1, keepdims=True)))[:, :-1]
    surprise, entropy = -np.take_along_axis(scores, text[:, 1:, None], -1), -(np.exp(scores) * scores).sum(-1)
    assert abs(surprise.mean() - entropy.mean()) < 0.2 < -scores.mean() - entropy.mean()

    def error(params):
        params = jax.device_get(xt.dequantize_params(CONFIG, params))
        return np.square([textbook_logits(CONFIG, params, row) for row in text] - exact).mean()

    assert error(int4) < 0.8 * error(map_weights(lambda layer, name, w: xt.quantize(w, group_size=4), PARAMS))


@pytest.mark.parametrize("options", [{}, dict(bits=8), dict(calibration=np.arange(18))])
def test_it_can_be_traced(options):
    shapes = jax.eval_shape(
        lambda params: xt.quantize_params(CONFIG, params, group_size=4, **options), PARAMS
    )
    assert [layer.down.bits for layer in shapes.layers] == [options.get("bits", 4), 8]


def test_knowing_more_of_the_inputs_lowers_the_error_of_a_product():
    random = np.random.default_rng(0)
    w = random.normal(size=(70, 40)).astype(np.float32)
    x = random.normal(size=(400, 8)) @ random.normal(size=(8, 70)) + 0.3 * random.normal(size=(400, 70))
    x[:, ::32] *= 30
    x[:, 5], w[:, 7] = 0, 0  # An input that is never used, and groups of zeros.
    gram = np.float32(x.T @ x)
    options = dict(bits=4, group_size=32)
    change = 0.1 * x @ random.normal(size=w.shape)

    def error(gram, change):
        rounded = quantize_for_inputs(w, gram, np.float32(x.T @ change), tokens=len(x), **options)
        return np.linalg.norm(x @ (np.asarray(rounded.dequantize()) - w) - change)

    blind = np.linalg.norm(x @ (w - np.asarray(xt.quantize(w, **options).dequantize())))
    weighted, compensated = (error(g, 0 * change) for g in (np.diag(np.diag(gram)), gram))
    assert compensated < 0.7 * weighted and weighted < 0.6 * blind
    assert error(gram, change) < 0.4 * np.linalg.norm(change)
    assert error(gram * np.float32(np.nan), 0 * change) < 1.5 * blind  # as after an overflow


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(bits=3), "bits must be 4 or 8"),
        (dict(head_bits=16), "head_bits 4, 8 or None; got 4 and 16"),
        (dict(last_layer_bits=None), "last_layer_bits must be 4 or 8"),
        (dict(group_size=0), "group_size must be"),
        (dict(calibration=[]), "calibration is empty"),
        (dict(calibration=[18]), "calibration must hold token ids from 0 to 17"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        xt.quantize_params(CONFIG, PARAMS, **options)


@pytest.mark.slow
def test_calibrating_a_layer_of_an_8b_model_holds_under_10_gib():
    """With 15 GiB for the model and 5 for the result, that fits the 30 that JAX takes of a card of 40."""
    sizes = dict(width=4096, layers=1, heads=32, kv_heads=8, head_dim=128, mlp_width=14336)
    config = xt.ModelConfig(vocab_size=128256, **sizes)
    (layer,) = jax.tree.map(lambda x: x.update(dtype=jnp.bfloat16), abstract_params(config).layers)
    streams = jax.ShapeDtypeStruct((2 * ROWS, MAX_OWN_SEQ, config.width), jnp.bfloat16)
    lowered = quantize_layer.lower(config, *config.layer_mixers, layer, streams, bits=4, group_size=32)
    memory = lowered.compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 10 * 2**30
