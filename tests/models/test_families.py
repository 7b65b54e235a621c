"""What every family must do beyond matching transformers, which test_against_transformers.py checks."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from tests.support.decoding import prefilled
from tests.support.families import QWEN3_5, REAL, SMALL, config_of
from tests.support.textbook import LLAMA, random_params
from xtrain_jax import training
from xtrain_jax.generation import cache
from xtrain_jax.models.params import abstract_params, count_params
from xtrain_jax.training import config_values

TOKENS = np.random.default_rng(0).integers(13, size=(2, 16))


def each(*usual, of=SMALL):
    """Every family, with those that are not `usual` marked slow."""
    kinds = [pytest.param(kind, marks=[] if kind in usual else pytest.mark.slow) for kind in of]
    return pytest.mark.parametrize("kind", kinds)


def small(folder, kind):
    config = config_of(folder, (SMALL | QWEN3_5)[kind])
    return config, random_params(config, scale=0.15, dtype=np.float32)


def assert_decoding_equals_the_full_pass(config, params):
    """One prompt is shorter than a window of 5 and one is longer, and both rows go round the ring."""
    lengths, steps = np.array([2, 8]), 8

    @jax.jit
    def decoded(params):
        def step(kept, places):
            return cache.decode(config, params, kept, jnp.asarray(TOKENS)[np.arange(2), places], places)[::-1]

        kept = prefilled(config, params, TOKENS[:, :12], lengths, 16)
        return jax.lax.scan(step, kept, lengths + np.arange(steps)[:, None])

    (kept, logits), whole = jax.device_get((decoded(params), xt.forward(config, params, TOKENS)))
    for mixer, (keys, _) in zip(config.layer_mixers, kept, strict=True):
        assert isinstance(mixer, xt.RecurrentMixer) or keys.shape[2] == (mixer.window or 16)
    for row, start in enumerate(lengths):
        np.testing.assert_allclose(logits[:, row], whole[row, start : start + steps], atol=1e-4)


@each("gpt2", "gemma2", "gpt_oss")
def test_decoding_with_the_cache_equals_the_full_pass(tmp_path, kind):
    assert_decoding_equals_the_full_pass(*small(tmp_path, kind))


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvenDistances(xt.MixerConfig):
    def modify_score(self, score, head, distance):
        return score - 3.0 * head * (distance % 2) - 0.1 * distance


def test_a_mixer_of_ones_own_sees_the_same_distances_when_decoding():
    config = dataclasses.replace(LLAMA, mixers=[EvenDistances(window=5), EvenDistances()])
    plain = dataclasses.replace(LLAMA, mixers=[xt.MixerConfig(window=5), xt.MixerConfig()])
    params = random_params(config, dtype=np.float32)
    assert np.abs(xt.forward(config, params, TOKENS) - xt.forward(plain, params, TOKENS)).max() > 0.1
    assert_decoding_equals_the_full_pass(config, params)


@pytest.mark.parametrize("options", [{}, dict(prefill=False, window=3)], ids=str)
def test_generation_goes_round_the_ring(options):
    """A window in every layer is the same as `generate`'s own, which keeps the whole cache."""
    config = dataclasses.replace(LLAMA, layers=1)
    params, prompts = random_params(config, dtype=np.float32), [TOKENS[0, :2], TOKENS[1], TOKENS[0, :7]]
    windowed = dataclasses.replace(config, mixers=[xt.MixerConfig(window=4)])
    wanted = xt.generate(
        config, params, prompts, max_tokens=9, temperature=0, window=options.get("window", 4)
    )
    assert xt.generate(windowed, params, prompts, max_tokens=9, temperature=0, **options) == wanted


@each()
def test_a_family_takes_lora_over_int4_and_its_quantised_export_loads_to_the_bit(tmp_path, kind):
    config, exact = small(tmp_path, kind)
    params = xt.quantize_params(config, exact)
    rounded = xt.dequantize_params(config, dataclasses.replace(params, head=exact.head))
    xt.save_pretrained(tmp_path, config, params)
    loaded = xt.load_pretrained(tmp_path, dtype=jnp.float32)
    assert loaded[0] == config
    chex.assert_trees_all_equal(loaded[1], params)

    @jax.jit
    def gradient(base):
        loss = lambda adapters: xt.loss(config, xt.add_adapters(base, adapters), TOKENS, TOKENS)  # noqa: E731
        return jax.grad(loss)(xt.init_adapters(exact, jax.random.key(0), rank=2, alpha=2.0))

    got, wanted = gradient(dataclasses.replace(params, head=exact.head)), gradient(rounded)
    assert all(np.any(factors.b) for layer in got for factors in layer.values())
    chex.assert_trees_all_close(got, wanted, atol=1e-4)


@pytest.mark.parametrize("kind", SMALL | QWEN3_5)
def test_a_config_that_was_not_loaded_is_exported_as_its_family(tmp_path, kind):
    config, params = small(tmp_path, kind)
    xt.save_pretrained(tmp_path, dataclasses.replace(config, source_files=None), params)
    assert f'"model_type": "{kind}"' in (tmp_path / "config.json").read_text()
    assert xt.load_pretrained(tmp_path, dtype=jnp.float32)[0] == config


@pytest.mark.parametrize(
    ("kind", "published"),
    [
        ("mistral", 7_241_732_096),
        ("smollm3", 3_075_098_624),
        ("gpt2", 124_439_808),
        ("gemma2", 2_614_341_888),
        ("gemma3_text", 999_885_952),
        ("gpt_oss", 20_914_757_184),
        ("qwen3_5_text", 752_393_024),
    ],
)
def test_a_real_config_has_its_models_number_of_parameters(tmp_path, kind, published):
    assert count_params(config_of(tmp_path, REAL[kind])) == published


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text", "gpt_oss"])
def test_at_its_real_widths_a_familys_greedy_tokens_are_the_full_pass_s_best(tmp_path, kind):
    """Past a window of 16. The best of 512 logits is three deviations above their mean."""
    config = config_of(tmp_path, REAL[kind])
    mixers = [dataclasses.replace(x, window=x.window and 16) for x in config.layer_mixers[-2:]]
    experts = config.experts and dataclasses.replace(config.experts, count=4, mlp_width=512)
    config = dataclasses.replace(
        config, layers=2, mixers=mixers, experts=experts, vocab_size=512, stop_tokens=()
    )
    params, prompt = (
        jax.device_put(random_params(config, scale=0.04, dtype=jnp.bfloat16)),
        TOKENS[0, :9].tolist(),
    )
    (row,) = xt.generate(config, params, [prompt], max_tokens=40, temperature=0)
    with xt.implementation("xla"):
        exact = jax.tree.map(lambda x: x.astype(jnp.float32), params)
        logits = np.asarray(xt.forward(config, exact, jnp.array([prompt + row[:-1]])))[0, -40:]
    assert np.all(logits.max(-1) - logits[np.arange(40), row] < 0.15 * logits.std(-1))


@each("gemma3_text", of=REAL)
def test_at_its_real_sizes_a_family_trains_and_decodes_on_the_kernels(tmp_path, kind):
    config = config_of(tmp_path, REAL[kind])
    config = dataclasses.replace(config, layers=max(len(config.mixers), 1))
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16), abstract_params(config))
    tokens = jnp.zeros((8, 1024), jnp.int32)

    def decode(params):
        return cache.decode(config, params, cache.empty(config, params.embedding, 8, 8192), *tokens.T[:2])

    with target.assume(target.H100):
        step = xt.explain(jax.grad(lambda params: xt.loss(config, params, tokens, tokens)), params)
        entries = [*step, *xt.explain(decode, params)]
    assert {"attention", "decode_attention", "linear_cross_entropy with gradients"} <= {x.op for x in entries}
    assert {x.op for x in step if x.route != "pallas"} == set()
    reasons = {x.reason for x in entries if x.route != "pallas"}
    assert reasons <= {"the matrices are smaller than a tile"}


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("mistral", dict(layer_types=["full_attention"] * 2), "layer_types is"),
        ("smollm3", dict(use_sliding_window=True), "use_sliding_window is true"),
        ("smollm3", dict(no_rope_layers=[1]), "no_rope_layers is"),
        ("gpt2", dict(scale_attn_by_inverse_layer_idx=True), "scale_attn_by_inverse_layer_idx is true"),
        ("gpt2", dict(activation_function="tanh"), 'activation_function is "tanh"'),
        ("gemma2", dict(hidden_activation="relu"), 'hidden_activation is "relu"'),
        ("gemma2", dict(layer_types=["chunked_attention"] * 2), "chunked_attention"),
        ("gemma3_text", dict(use_bidirectional_attention=True), "use_bidirectional_attention is true"),
        ("gemma3_text", dict(attn_logit_softcapping=50.0), "attn_logit_softcapping is 50"),
        ("olmo3", dict(rope_parameters={"sliding_attention": dict(type="linear", factor=2)}), "no scaling"),
        ("gpt_oss", dict(swiglu_limit=9.0), "swiglu_limit is 9"),
        ("gpt_oss", dict(quantization_config={"quant_method": "awq"}), "awq"),
        ("gpt_oss", dict(rope_scaling=SMALL["gpt_oss"]["rope_scaling"] | {"mscale": 2}), "mscale is 2"),
        ("qwen3_next", dict(attention_bias=True), "attention_bias is true"),
        ("qwen3_next", dict(layer_types=["sliding_attention"] * 2), "sliding_attention"),
        ("qwen3_next", dict(partial_rotary_factor=1.5), "rotary_dim must be even and at most head_dim"),
        ("qwen3_5_moe_text", dict(mlp_only_layers=[0]), "mlp_only_layers is"),
    ],
)
def test_a_setting_that_we_would_ignore_is_refused(tmp_path, kind, settings, words):
    with pytest.raises(ValueError, match=words):
        config_of(tmp_path, (SMALL | QWEN3_5)[kind] | settings)


def test_learnt_positions_end_with_the_context(tmp_path):
    config = config_of(tmp_path, SMALL["gpt2"] | dict(n_positions=8, n_layer=1))
    params = random_params(config, scale=0.15, dtype=np.float32)
    with pytest.raises(ValueError, match="tokens must be at most 8 long"):
        xt.forward(config, params, TOKENS)
    assert len(xt.generate(config, params, [[1, 2, 3]], max_tokens=20, temperature=0, window=8)[0]) == 6


@pytest.mark.parametrize("kind", ["gpt2", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_a_folder_with_only_a_config_trains_from_fresh_weights_and_again_from_its_resolved_config(
    tmp_path, kind
):
    config = config_of(tmp_path, SMALL[kind] | dict(vocab_size=256))
    model, settings = training.open_model(
        str(tmp_path), steps=12, batch_size=2, seq_len=32, learning_rate=1e-2
    )
    assert (model.config, model.pretrained) == (config, None)
    assert training.open_model(str(tmp_path), shape=config_values.plain(config))[0].config == config

    corpus, one, records = (
        training.load_corpus([], model.tokenizer, seq_len=32, cache=tmp_path),
        training.Options(devices=1),
        [],
    )
    task = dataclasses.replace(training.make_task(model, settings, corpus, one), held_out=())
    state = training.train(task, tmp_path / "run", one, report=records.append)
    assert records[-1].loss < 0.8 * records[0].loss
    training.export(tmp_path / "model", model, settings, corpus, task, state)
    assert training.open_model(str(tmp_path / "model"))[0].pretrained

    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json is missing"):
        training.open_model(str(tmp_path))
