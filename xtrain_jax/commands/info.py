"""`xtrain info`."""

import os
import platform
import shutil

import jax
import optax
import typer

from pallas_kernels import target
from xtrain_jax.dispatch.checks import too_old
from xtrain_jax.training.language_model import bare_task, open_model
from xtrain_jax.training.task import Options, explain_step


def _verdict() -> str:
    """Which kernels run on this machine, and what would bring in the rest."""
    if gpu := target.detect():
        if gpu.is_hopper:
            return f"This GPU is {gpu} (Hopper), so all kernels can run."
        if too_old(gpu):
            return f"This GPU is {gpu}. The kernels need sm_80 or later, so every op runs on XLA."
        return f"This GPU is {gpu}, so attention and the memory-bound kernels run, with cuBLAS for matmuls."
    if not shutil.which("nvidia-smi"):
        return "No NVIDIA driver was found, so every op runs as plain JAX."
    unused = "This machine has an NVIDIA driver, but JAX is not using a GPU"
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return f"{unused}: JAX_PLATFORMS is {platforms!r}. Unset it."
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"{unused}: CUDA_VISIBLE_DEVICES is {visible!r}. Unset it."
    return f"{unused}. Install JAX for CUDA: pip install 'jax[cuda13]', or 'jax[cuda12]' before driver 580."


def info() -> None:
    """Show the versions, the devices, and which kernels run here."""
    typer.echo(f"Python {platform.python_version()}, JAX {jax.__version__}, optax {optax.__version__}")
    for device in jax.devices():
        typer.echo(f"Device {device.id}: {device.device_kind}")
    typer.echo(_verdict())
    entries = explain_step(bare_task(*open_model("small")), Options(devices=1))
    routes = dict.fromkeys((entry.op, entry.route, entry.reason) for entry in entries)
    width = max(len(op) for op, _, _ in routes)
    for op, route, reason in routes:
        typer.echo(f"{op:{width}}  {route:6}  {reason}")
