"""Runs `xtrain train` on the CPU in processes of its own, forked from a server that has done the imports."""

import contextlib
import multiprocessing
import os
import resource
import shlex

import jax

from xtrain_jax import cli

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["xtrain_jax.cli", "orbax.checkpoint"])


def _main(command, folder, log, environment, devices, file_size_limit):
    os.chdir(folder)
    os.environ.update(environment)
    with open(log, "w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if file_size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    cli.app([*shlex.split(command), "--cache", "tokens"])


@contextlib.contextmanager
def started(command, folder, *, log="log", environment=(), devices=1, file_size_limit=None):
    """The process, which is killed if it outlives the block."""
    process = _CONTEXT.Process(
        target=_main, args=(command, folder, folder / log, environment, devices, file_size_limit)
    )
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def run(command, folder, *, status=0, **options):
    """What the command printed."""
    with started(command, folder, **options) as process:
        process.join()
    output = (folder / "log").read_text()
    assert process.exitcode == status, output
    return output
