"""Meshes: each follows one device, gathers a layer at a time, and refuses what cannot work."""

import dataclasses
import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from tests.support.textbook import random_params
from xtrain_jax.models.tokenizer import byte_tokenizer
from xtrain_jax.training import Model, Options, Settings, Task, estimates, gathering, language_model, train
from xtrain_jax.training.data.batches import Batch
from xtrain_jax.training.placement import Placement, put, shardings_of
from xtrain_jax.training.task import Programs, compiled, explain_step

PLAIN = xt.ModelConfig(vocab_size=256, width=32, layers=1, heads=4, kv_heads=2, head_dim=8, mlp_width=48)
BIASED = dataclasses.replace(
    PLAIN, qkv_bias=True, out_bias=True, mlp_bias=True, logit_cap=5.0, mixers=(xt.MixerConfig(sinks=True),)
)
MIXTURE = dataclasses.replace(
    PLAIN, vocab_size=257, experts=xt.ExpertConfig(count=4, top_k=2, mlp_width=16, balance=0.1)
)
IN_BLOCKS = dataclasses.replace(PLAIN, width=64, head_dim=64, mlp_width=128)  # as quantised weights are split
SETTINGS = Settings(steps=3, batch_size=8, seq_len=8, learning_rate=1e-2)


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu_in_float32():
    with jax.default_device(jax.devices("cpu")[0]), pytest.MonkeyPatch.context() as patch:
        patch.setattr(language_model, "compute_dtype", lambda: jnp.float32)
        yield


def batch(step):
    """Rows have different numbers of labels, and documents begin anywhere."""
    random = np.random.default_rng(step)
    tokens, labels = random.integers(256, size=(2, 8, 8), dtype=np.int32)
    labels[np.arange(8) > np.arange(8)[:, None]] = -100
    return Batch(tokens, labels, np.cumsum(random.random((8, 8)) < 0.2, 1, dtype=np.int32))


def bare(config, pretrained=None, **settings):
    model = Model(config, byte_tokenizer(), pretrained)
    return language_model.bare_task(model, dataclasses.replace(SETTINGS, **settings))


def on(mesh, count=8):
    return Placement(jax.devices("cpu")[: count if mesh else 1], mesh=mesh)


def trained(task, mesh, micro_batches=1):
    """Each step's loss, tokens and gradient norm, and the last weights."""
    programs = Programs(task, on(mesh), micro_batches)
    advance, state, curve = compiled(programs.lower_step()), programs.first_state(), []
    frozen = put(task.frozen, shardings_of(programs.frozen))
    for number in (1, 2, 3):
        state, (metrics, _) = advance(state, put(task.batch(number), shardings_of(programs.batch)), *frozen)
        curve.append(metrics[:3])
    return np.array(curve), jax.device_get(state.params)


@pytest.mark.parametrize(
    ("config", "settings", "mesh", "micro_batches", "tolerance"),
    [
        pytest.param(BIASED, {}, "data=2,fsdp=2,tensor=2", 1, 1e-5, id="adamw"),
        pytest.param(
            MIXTURE,
            dict(optimizer="muon", recompute=True),
            "expert=2,context=2,tensor=2",
            2,
            1e-3,  # Muon orthogonalises in float16.
            id="muon",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            IN_BLOCKS,
            dict(lora_rank=4, bits=4),
            "fsdp=4,tensor=2",
            1,
            1e-5,
            id="lora",
            marks=pytest.mark.slow,
        ),
        # Each device chooses its own scales.
        pytest.param(
            PLAIN, dict(fp8=True), "fsdp=2,context=2,tensor=2", 1, 2e-2, id="fp8", marks=pytest.mark.slow
        ),
    ],
)
def test_a_mesh_follows_one_device(config, settings, mesh, micro_batches, tolerance, tmp_path):
    params = random_params(config, scale=0.1, dtype=np.float32)
    if "lora_rank" in settings:
        xt.save_pretrained(tmp_path, config, params)
        task = bare(config, str(tmp_path), **settings)
        params = jax.device_get(task.params())
    else:
        task = bare(config, **settings)
    task = dataclasses.replace(task, params=lambda: params, batch=batch)
    (want, weights), (got, split_weights) = trained(task, None), trained(task, mesh, micro_batches)
    np.testing.assert_allclose(got, want, rtol=tolerance)
    # Adam divides by the gradient's size, which magnifies the rounding of the smallest.
    chex.assert_trees_all_close(split_weights, weights, atol=20 * tolerance)


@pytest.mark.slow
def test_a_checkpoint_moves_to_and_from_the_models_axes(tmp_path):
    task = dataclasses.replace(bare(MIXTURE), batch=batch)
    for steps, mesh in enumerate(["fsdp=8", "expert=2,tensor=2", "context=2,fsdp=4"], 1):
        seen = []
        state = train(
            dataclasses.replace(task, steps=steps), tmp_path, Options(mesh=mesh), report=seen.append
        )
        assert [record.step for record in seen] == [steps]
    chex.assert_trees_all_close(jax.device_get(state.params), trained(task, None)[1], atol=2e-4)


def own_task(layers, checkpoint):
    """A model that knows nothing of devices. Its layers transpose a weight, and it reads a table twice."""

    def layer(x, w):
        return x + jnp.tanh(x @ w["up"]) @ w["down"].T

    def loss(params, x, table):
        y = functools.reduce(jax.checkpoint(layer) if checkpoint else jax.jit(layer), params, x @ table)
        return jnp.square(y @ table.T - x).sum(), len(x)

    normal = np.random.default_rng(0).standard_normal
    params = [{name: normal((16, 256), np.float32) / 16 for name in ("up", "down")} for _ in range(layers)]
    x, table = normal((8, 24), np.float32), normal((24, 16), np.float32) / 4
    return Task(
        loss=loss,
        optimizer=optax.sgd(0.01),
        params=lambda: params,
        batch=lambda _: x,
        steps=3,
        frozen=(table,),
    )


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_model_of_ones_own_is_gathered_a_layer_at_a_time(checkpoint):
    def peak(layers):
        return estimates.estimate_step(own_task(layers, checkpoint), on("fsdp=8"), recompute=False).work

    layer_bytes = 2 * 16 * 256 * 4
    assert peak(12) - peak(4) < 8 * layer_bytes / 4  # They add shards of gradients, and few activations.
    task = own_task(4, checkpoint)
    chex.assert_trees_all_close(trained(task, "data=2,fsdp=4"), trained(task, None), rtol=1e-4, atol=1e-6)


def test_no_weight_travels_while_the_experts_exchange_tokens():
    """XLA keeps one collective in flight, so nothing would hide that transfer."""
    programs = Programs(bare(dataclasses.replace(MIXTURE, layers=2)), on("fsdp=2,expert=2", 4))
    step = jax.make_jaxpr(programs.advance)(programs.state, programs.batch)

    def events(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name in ("optimization_barrier", "all_to_all"):
                yield eqn.primitive.name
            elif gathering.SCOPE in str(eqn.source_info.name_stack):
                yield "transfer"
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from events(inner)

    windows = " ".join(events(step)).split("optimization_barrier")
    exchanges = [window for window in windows if "all_to_all" in window]
    assert len(exchanges) == 4
    assert not any("transfer" in window for window in exchanges)
    assert sum("transfer" in window for window in windows) > 4


def test_the_estimate_counts_what_a_ring_sends_on_each_link():
    task = dataclasses.replace(own_task(1, False), batch=lambda _: np.zeros((32, 24), np.float32), frozen=())
    task = dataclasses.replace(task, loss=lambda w, x: ((x[:, :16] @ w[0]["up"]).sum(), len(x)))
    with estimates.on_any_machine(Options(mesh="fsdp=16", devices=32)) as options:
        estimate = estimates.estimate_step(task, options.placement(), recompute=False)
    matrix = 16 * 256 * 4
    assert estimate.state == 2 * matrix / 16 + 4
    assert estimate.traffic["all-gather", "fsdp", True] == (matrix * 7 / 8, matrix / 16)
    assert estimate.traffic["all-reduce", "data", False] == (0, 2 * matrix / 16)
    assert str(estimate).startswith("An estimate, not a measurement, for 32 H100s")


@pytest.mark.lowering
def test_on_hopper_a_split_model_keeps_its_kernels(monkeypatch):
    monkeypatch.setattr(language_model, "compute_dtype", lambda: jnp.bfloat16)
    task = bare(dataclasses.replace(IN_BLOCKS, width=256), seq_len=512)
    with target.assume(target.H100):
        entries = explain_step(task, estimates.DescribedOptions(mesh="fsdp=2,tensor=2"))
    assert {entry.route for entry in entries} == {"pallas"}
    inputs = {entry.op: entry.inputs for entry in entries}
    assert "[256, 256]" in inputs["norm_qkv"]
    assert "[256, 128], bfloat16[64, 256]" in inputs["norm_mlp"]
    assert "[128, 256]" in inputs["linear_cross_entropy"]


class Shifted(xt.MixerConfig):
    def modify_score(self, score, head, distance):
        return score - head * distance


@pytest.mark.parametrize(
    ("changes", "mesh", "message"),
    [
        ({}, "tensor=4", "tensor=4 must divide the model's kv_heads, 2"),
        ({}, "context=4,tensor=2", "context=4 times tensor=2 must divide the model's heads, 4"),
        (dict(mlp_width=47), "tensor=2", "must divide the model's mlp_width, 47"),
        ({}, "expert=2", "expert=2 needs a model with experts"),
        (dict(experts=MIXTURE.experts), "expert=8", "must divide the number of experts, 4"),
        (dict(qk_norm=True, qk_norm_across_heads=True), "tensor=2", "qk_norm_across_heads"),
        (dict(mixers=(Shifted(),)), "tensor=2", "modify_score"),
        (dict(residual_dropout=0.1), "context=2", "residual_dropout"),
        ({}, "fsdp=3", "must multiply to a divisor of the number of devices, 8"),
        ({}, "data=2,fsdp=2", "must multiply to the number of devices, 8"),
        *(({}, x, "some of data, fsdp, expert") for x in ("tp=2", "fsdp", "fsdp=0", "fsdp=2,fsdp=2", 4)),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(changes, mesh, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Programs(bare(dataclasses.replace(PLAIN, **changes)), on(mesh))


def test_only_our_own_loss_is_split_over_the_models_axes():
    task = bare(PLAIN)
    with pytest.raises(ValueError, match="mesh has tensor, which only the built-in"):
        Programs(dataclasses.replace(task, loss=lambda *args: task.loss(*args)), on("tensor=2"))


def test_devices_that_are_left_over_go_to_data_or_if_fully_sharded_to_fsdp():
    devices = jax.devices("cpu")
    assert list(Placement(devices, False, {"fsdp": 2}).sizes.items()) == [("data", 4), ("fsdp", 2)]
    assert Placement(devices, True, "data=2").sizes == {"data": 2, "fsdp": 4}
    with pytest.raises(ValueError, match="fully_sharded needs devices for fsdp"):
        Placement(devices, True, "data=8").sizes  # noqa: B018
