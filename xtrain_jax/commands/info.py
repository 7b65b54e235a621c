"""`xtrain info`."""

import platform

import jax
import optax
import typer

from xtrain_jax.training.language_model import bare_task, open_model
from xtrain_jax.training.task import Options, explain_step


def info() -> None:
    """Show the versions, the devices, and the route that each op of a training step takes here."""
    typer.echo(f"Python {platform.python_version()}, JAX {jax.__version__}, optax {optax.__version__}")
    for device in jax.devices():
        typer.echo(f"Device {device.id}: {device.device_kind}")
    entries = explain_step(bare_task(*open_model("small")), Options(devices=1))
    routes = dict.fromkeys((entry.op, entry.route, entry.reason) for entry in entries)
    width = max(len(op) for op, _, _ in routes)
    for op, route, reason in routes:
        typer.echo(f"{op:{width}}  {route:6}  {reason}")
