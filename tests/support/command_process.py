"""Runs `xtrain train` on the CPU in processes of its own, forked from a server that has done the imports."""

import contextlib
import functools
import multiprocessing
import os
import resource
import shlex
import sys
import time
from pathlib import Path

import jax

from xtrain_jax import cli, training
from xtrain_jax.commands import train
from xtrain_jax.training import loop

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["xtrain_jax.cli", "orbax.checkpoint"])


def close_stdout():
    reader, writer = os.pipe()
    os.dup2(writer, 1)
    os.close(reader)
    sys.stdout = os.fdopen(1, "w", closefd=False)  # The old object takes itself for a file that can seek.


def _delayed(function, seconds):
    def delayed(*args):
        result = function(*args)
        if jax.process_index() == 0:
            time.sleep(seconds)
        return result

    return delayed


def export_and_sample_slowly():
    """Each takes longer than JAX waits at exit."""
    jax.distributed.initialize = functools.partial(jax.distributed.initialize, shutdown_timeout_seconds=3)
    training.export, train._sample = _delayed(training.export, 6), _delayed(train._sample, 6)


def _stall(*args, **options):
    Path(f"stalled{jax.process_index()}").touch()
    time.sleep(600)


def stall_in_tokenising():
    training.load_corpus = _stall


def stall_in_compiling_after_a_plain_initialize():
    training.join_processes, loop.compiled = jax.distributed.initialize, _stall


def _main(command, folder, log, environment, devices, file_size_limit, prepare):
    os.chdir(folder)
    os.environ.update(environment)
    with open(log, "w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_enable_compilation_cache", True)
    if file_size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    if prepare:
        prepare()
    cli.app([*shlex.split(command), "--cache", "tokens"])


@contextlib.contextmanager
def started(command, folder, *, log="log", environment=(), devices=1, file_size_limit=None, prepare=None):
    """The process, which calls `prepare` first, and is killed if it outlives the block."""
    process = _CONTEXT.Process(
        target=_main, args=(command, folder, folder / log, environment, devices, file_size_limit, prepare)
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
