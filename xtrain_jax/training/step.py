"""One step of training, as a pure function of an explicit state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from xtrain_jax.models import transformer
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.params import Params, init_params
from xtrain_jax.ops import repeatable, routing
from xtrain_jax.ops.explain import Explanation, explain
from xtrain_jax.optim.adamw import AdamW, AdamWState, adamw
from xtrain_jax.training.data import Batch
from xtrain_jax.training.settings import Settings

B2 = 0.95  # with Adam's 0.999, a sudden large gradient takes too large a step


class State(NamedTuple):
    """Float32 weights, and the optimizer's moments and its copy of the weights in the compute dtype."""

    params: Params
    optimizer: AdamWState

    @property
    def compute_params(self) -> Params:
        return self.params if self.optimizer.compute_params is None else self.optimizer.compute_params


class Metrics(NamedTuple):
    """`loss` is from before the update, and `grad_norm` from before clipping."""

    loss: jax.Array
    grad_norm: jax.Array
    learning_rate: jax.Array


def compute_dtype() -> DTypeLike:
    """bfloat16, except where XLA runs everything on a CPU, which would have to emulate it."""
    on_cpu = jax.default_backend() == "cpu" and routing.current_request().target is None
    return jnp.float32 if on_cpu else jnp.bfloat16


def schedule(settings: Settings) -> optax.Schedule:
    """A straight rise over the first twentieth of the steps, then a cosine down to a tenth of the peak."""
    peak, warmup = settings.learning_rate, settings.steps // 20
    return optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, settings.steps, peak / 10)


def optimizer(settings: Settings, dtype: DTypeLike) -> AdamW:
    """Clipping and AdamW, with no weight decay on norms and biases."""
    return adamw(
        schedule(settings),
        b2=B2,
        weight_decay=settings.weight_decay,
        mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params),
        max_grad_norm=settings.max_grad_norm,
        compute_dtype=None if jnp.dtype(dtype) == jnp.float32 else dtype,
    )


def init_state(config: ModelConfig, settings: Settings, dtype: DTypeLike) -> State:
    params = init_params(config, jax.random.key(settings.seed))
    return State(params, optimizer(settings, dtype).init(params))


def train_step(config: ModelConfig, settings: Settings, state: State, batch: Batch) -> tuple[State, Metrics]:
    """Forward, backward, clipping and AdamW. With `state` donated, the update is in place."""
    weights = state.compute_params
    loss, grads = jax.value_and_grad(transformer.loss, argnums=1)(config, weights, *batch)
    rate = jnp.asarray(schedule(settings)(state.optimizer.count))
    state = State(*optimizer(settings, weights.embedding.dtype).step(state.params, grads, state.optimizer))
    return state, Metrics(loss, state.optimizer.grad_norm, rate)


def abstract_arguments(config: ModelConfig, settings: Settings) -> tuple[State, Batch]:
    """The shapes and dtypes of a state and a batch on this machine. Nothing is allocated."""
    tokens: Any = jax.ShapeDtypeStruct((settings.batch_size, settings.seq_len), jnp.int32)
    return jax.eval_shape(lambda: init_state(config, settings, compute_dtype())), Batch(tokens, tokens)


def explain_step(config: ModelConfig, settings: Settings) -> Explanation:
    """The route of every op in the step, as the training loop would compile it here."""
    with repeatable.promise():
        return explain(train_step, config, settings, *abstract_arguments(config, settings))
