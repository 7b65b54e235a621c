"""A linear regression for the loop to train, and what its folder then holds."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import optax

import xtrain_jax as xt
from xtrain_jax.training import Options, Task

TRUTH = np.linspace(-1, 1, 16, dtype=np.float32).reshape(8, 2)


def batch(step):
    x = np.random.default_rng(step).standard_normal((24, 8), np.float32)
    return x, x @ TRUTH


def squared_error(params, batch):
    x, y = batch
    return ((jnp.matmul(x, params["w"].astype(x.dtype), precision="highest") - y) ** 2).sum(), len(x)


SCHEDULE = optax.linear_schedule(0.2, 0.1, 10)
TASK = Task(
    loss=squared_error,
    optimizer=xt.adamw(SCHEDULE, max_grad_norm=1.0, compute_dtype=jnp.bfloat16, pack_moments=True),
    params=lambda: {"w": np.zeros((8, 2), np.float32)},
    batch=batch,
    steps=10,
    held_out=[batch(1000), batch(1001)],
    schedule=SCHEDULE,
    identity={"data": "lines"},
)
PLAIN = dataclasses.replace(TASK, optimizer=optax.adam(SCHEDULE))
ONE = Options(devices=1, eval_every=4)


def lines(path):
    """A run's metrics, timings aside."""
    rows = map(json.loads, (path / "metrics.jsonl").read_text().splitlines())
    return [{k: x for k, x in row.items() if k not in ("tokens_per_second", "share_of_peak")} for row in rows]


def saved(path):
    return sorted(
        int(child.name) for child in (path / "checkpoints").iterdir() if "damaged" not in child.name
    )


def contents(path):
    return {child: child.read_bytes() for child in path.rglob("*") if child.is_file()}
