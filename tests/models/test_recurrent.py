"""Recurrent token mixers, ours and a user's. test_families.py has Qwen3-Next among the other families."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from tests.support.textbook import LLAMA, random_params
from xtrain_jax import training
from xtrain_jax.models.hf.config_file import export_family
from xtrain_jax.models.recurrent import MixerInputs
from xtrain_jax.training import config_values

DELTA_NET = xt.GatedDeltaNet(key_heads=1, heads=2, key_dim=4, value_dim=8)


@dataclasses.dataclass(frozen=True)
class Shift(xt.RecurrentMixer):
    """Each token's output is the input of the one before, which is the state."""

    widths = xt.MixerWidths(qkv=8, out=8)

    def empty_state(self, batch, dtype):
        return jnp.zeros((batch, 1, 8), dtype)

    def mix(self, weights, inputs, state):
        state = self.empty_state(len(inputs.x), inputs.x.dtype) if state is None else state
        tokens, lengths = jnp.concatenate([state, inputs.qkv], 1), (~inputs.is_padding).sum(1)
        last = jnp.take_along_axis(tokens, lengths[:, None, None], 1)
        return jnp.where(inputs.is_first[..., None], 0, tokens[:, :-1]), last


CONFIG = dataclasses.replace(LLAMA, layers=2, mixers=(DELTA_NET, Shift()))


def test_packed_documents_equal_separate_ones_and_generation_follows_the_full_pass():
    params, text = random_params(CONFIG, dtype=np.float32), np.random.default_rng(0).integers(13, size=9)
    prompts = [text[:2].tolist(), text[2:].tolist()]
    short, long = map(
        list.__add__, prompts, xt.generate(CONFIG, params, prompts, max_tokens=4, temperature=0)
    )

    ids = np.array([[0] * 6 + [1] * 11, [0] * 11 + [1] * 6])
    first, second = np.asarray(xt.forward(CONFIG, params, [short + long, long + short], segment_ids=ids))
    np.testing.assert_allclose(first, np.roll(second, 6, axis=0), atol=1e-4)
    assert [first[1:5].argmax(-1).tolist(), second[6:10].argmax(-1).tolist()] == [short[2:], long[7:]]


def test_a_shape_describes_each_kind_of_mixer_and_the_preset_is_a_qwen3_5():
    config = training.open_model("tiny-hybrid")[0].config
    assert export_family(config).model_type == "qwen3_5_text"
    assert training.open_model("tiny", shape=config_values.plain(config))[0].config == config
    mixers = config_values.updated(config, dict(mixers=[dataclasses.asdict(DELTA_NET), {}]), "shape").mixers
    assert mixers == (DELTA_NET, xt.MixerConfig())
    with pytest.raises(ValueError, match=r"mixers\[0\] also needs key_heads and key_dim and value_dim"):
        training.open_model("tiny", shape=dict(mixers=[dict(heads=2)]))
    with pytest.raises(ValueError, match="No model family has this config"):
        export_family(CONFIG)


def test_a_matrix_that_is_quantised_apart_from_its_gate_is_exported_apart(tmp_path):
    """A checkpoint interleaves the two, which only plain ones can be."""
    config = training.open_model("tiny-hybrid")[0].config
    params = random_params(config, dtype=np.float32)
    last = dataclasses.replace(params.layers[1], gate=xt.quantize(params.layers[1].gate, bits=8))
    xt.save_pretrained(
        tmp_path, config, params := dataclasses.replace(params, layers=(params.layers[0], last))
    )
    jax.tree.map(np.testing.assert_array_equal, xt.load_pretrained(tmp_path, dtype=jnp.float32)[1], params)


def test_a_window_limits_attention_alone_so_a_result_may_pass_the_context():
    config = dataclasses.replace(CONFIG, mixers=(Shift(), xt.MixerConfig()), context=6)
    params = random_params(config, dtype=np.float32)
    (tokens,) = xt.generate(config, params, [[3, 1]], max_tokens=12, temperature=0, window=4)
    windowed = dataclasses.replace(config, mixers=(Shift(), xt.MixerConfig(window=4)), context=None)
    assert xt.forward(windowed, params, [[3, 1, *tokens]])[0, 1:-1].argmax(-1).tolist() == tokens
    assert len(tokens) == 12


@pytest.mark.parametrize(
    ("dtype", "seq", "rule"),
    [("bfloat16", 8, "interpret"), ("float32", 1, "interpret"), ("float32", 8, "xla")],
)
def test_a_demand_for_kernels_reaches_the_delta_rule_wherever_it_has_one(dtype, seq, rule):
    mixer = xt.GatedDeltaNet(key_heads=1, heads=1, key_dim=8, value_dim=8)
    weights = jax.eval_shape(lambda key: mixer.init(key, 8), jax.random.key(0))
    x, qkv = (jax.ShapeDtypeStruct((1, seq, width), dtype) for width in (8, 24))

    def mix(weights, x, qkv):
        return mixer.mix(weights, MixerInputs(x, qkv, x, None, None, 1e-6), None)

    with jax.default_device(jax.devices("cpu")[0]), xt.implementation("interpret"):
        routes = {entry.op: entry.route for entry in xt.explain(mix, weights, x, qkv)}
    assert routes.pop("gated_delta_rule") == rule
    assert routes["causal_conv"] == routes["gated_rms_norm"] == "interpret"
