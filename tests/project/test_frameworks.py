"""Models of other libraries train with our ops and optimizer, just as with their own layers and optax."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState

import xtrain_jax as xt
from pallas_kernels import target

VOCAB, WIDTH, STEPS = 8, 16, 8
IDS = np.array([0, 1, 2, 3, 4, 5, 6, 7, 3, 3], np.int32)
LABELS = (3 * IDS + 1) % VOCAB
OURS = xt.adamw(0.05, weight_decay=0.1, max_grad_norm=0.5)
THEIRS = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.05, weight_decay=0.1))


def loss_of(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()


def train(step, state):
    losses = []
    for _ in range(STEPS):
        state, loss = step(state)
        losses.append(float(loss))
    return state, losses


def assert_trains_alike(our_step, our_state, their_step, their_state, params_of):
    ours, losses = train(our_step, our_state)
    with jax.default_matmul_precision("highest"):
        theirs, their_losses = train(their_step, their_state)
    assert losses[-1] < losses[0] / 4
    np.testing.assert_allclose(losses, their_losses, rtol=1e-3)
    chex.assert_trees_all_close(params_of(ours), params_of(theirs), atol=1e-3)


class EquinoxModel(eqx.Module):
    """Of one token, as is usual in equinox. It has leaves that are no arrays, too."""

    embedding: eqx.nn.Embedding
    norm: eqx.nn.RMSNorm
    head: eqx.nn.Linear
    activation: object

    def __init__(self):
        self.embedding = eqx.nn.Embedding(VOCAB, WIDTH, key=jax.random.key(0))
        self.norm = eqx.nn.RMSNorm(WIDTH, use_bias=False)
        self.head = eqx.nn.Linear(WIDTH, VOCAB, use_bias=False, key=jax.random.key(1))
        self.activation = jax.nn.gelu

    def with_our_ops(self, token):
        x = xt.rms_norm(xt.embed(self.embedding.weight, token), self.norm.weight)
        return xt.matmul(self.activation(x), self.head.weight, transpose_b=True)

    def with_its_layers(self, token):
        return self.head(self.activation(self.norm(self.embedding(token))))


def test_an_equinox_model_trains_with_the_fused_step(route):
    @eqx.filter_jit
    def our_step(carry):
        model, state = carry
        loss, grads = eqx.filter_value_and_grad(lambda m: loss_of(jax.vmap(m.with_our_ops)(IDS)))(model)
        params, rest = eqx.partition(model, eqx.is_array)
        params, state = OURS.step(params, grads, state)
        return (eqx.combine(params, rest), state), loss

    @eqx.filter_jit
    def their_step(carry):
        model, state = carry
        loss, grads = eqx.filter_value_and_grad(lambda m: loss_of(jax.vmap(m.with_its_layers)(IDS)))(model)
        updates, state = THEIRS.update(grads, state, eqx.filter(model, eqx.is_array))
        return (eqx.apply_updates(model, updates), state), loss

    model = EquinoxModel()
    params = eqx.filter(model, eqx.is_array)
    assert_trains_alike(
        our_step,
        (model, OURS.init(params)),
        their_step,
        (model, THEIRS.init(params)),
        lambda carry: eqx.filter(carry[0], eqx.is_array),
    )


class OurBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        scale = self.param("scale", nn.initializers.ones, (WIDTH,))
        bias = self.param("bias", nn.initializers.zeros, (WIDTH,))
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (WIDTH, 2 * VOCAB))
        return xt.silu_mul(xt.matmul(xt.layer_norm(x, scale, bias), kernel))


def with_linen_layers(variables, x):
    params = variables["params"]
    x = nn.LayerNorm(epsilon=1e-5).apply({"params": {name: params[name] for name in ("scale", "bias")}}, x)
    x = nn.Dense(2 * VOCAB, use_bias=False).apply({"params": {"kernel": params["kernel"]}}, x)
    return nn.silu(x[:, :VOCAB]) * x[:, VOCAB:]


def test_a_rematerialised_linen_module_trains_in_a_train_state(route):
    x = np.random.default_rng(0).standard_normal((VOCAB, WIDTH), np.float32)[IDS]

    @jax.jit
    def step(state):
        loss, grads = jax.value_and_grad(lambda p: loss_of(state.apply_fn({"params": p}, x)))(state.params)
        return state.apply_gradients(grads=grads), loss

    def start(apply_fn, tx):
        return TrainState.create(apply_fn=apply_fn, params=params, tx=tx).replace(step=np.int32(0))

    module = nn.remat(OurBlock)()
    params = jax.jit(module.init)(jax.random.key(0), x)["params"]
    assert_trains_alike(
        step, start(module.apply, OURS), step, start(with_linen_layers, THEIRS), lambda state: state.params
    )


def test_flax_serialises_the_state_of_many_leaves_as_made_on_a_gpu():
    params = {f"w{i}": np.full(2, i, np.float32) for i in range(40)}
    with target.assume(target.H100):
        like = jax.eval_shape(OURS.init, params)
    state = OURS.init(params)._replace(mu=params)
    restored = serialization.from_bytes(like, serialization.to_bytes(state))
    assert isinstance(restored, xt.AdamWState)
    chex.assert_trees_all_equal(restored, state)


@pytest.mark.oldest
@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="flax.nnx does not import on this JAX")
@pytest.mark.filterwarnings("ignore::DeprecationWarning:flax")
def test_an_nnx_optimizer_takes_the_steps_of_optax(monkeypatch):
    from flax import nnx

    monkeypatch.setattr(jax, "device_count", lambda: 1)

    def trained(tx):
        model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(i)) for i in range(17)))  # 34 leaves
        with target.assume(target.H100):
            optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        update = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m(np.ones(2, np.float32)).var())(m)))
        for _ in range(2):
            update(model, optimizer)
        return jax.tree.leaves(nnx.state(model))

    with jax.default_matmul_precision("highest"):
        chex.assert_trees_all_close(trained(OURS), trained(THEIRS), atol=1e-3)
