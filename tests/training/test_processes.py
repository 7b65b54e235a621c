"""Which GPUs a process takes. JAX reads the launcher's variables itself, and its network is a mock."""

import os
from unittest import mock

import jax
import pytest
from jax._src import distributed

from xtrain_jax import training

SLURM = dict(SLURM_JOB_ID="7", SLURM_STEP_NODELIST="127.0.0.1", SLURM_NTASKS="8", SLURM_PROCID="1")
EIGHT = "0,1,2,3,4,5,6,7"


def slurm(tasks, rank, visible, **others):
    node = dict(SLURM_STEP_TASKS_PER_NODE=tasks, SLURM_LOCALID=str(rank), CUDA_VISIBLE_DEVICES=visible)
    return SLURM | node | others


def open_mpi(tasks, rank):
    sizes = dict(SIZE="8", RANK="1", LOCAL_SIZE=str(tasks), LOCAL_RANK=str(rank))
    uri = {"OMPI_MCA_orte_hnp_uri": "1.0;tcp://127.0.0.1:1"}
    return uri | {f"OMPI_COMM_WORLD_{name}": value for name, value in sizes.items()}


@pytest.mark.parametrize(
    ("environment", "gpus"),
    [
        pytest.param(slurm("1(x8)", 0, EIGHT), "all", id="one task a node"),
        pytest.param(slurm("2(x4)", 1, EIGHT), "4,5,6,7", id="two tasks a node"),
        pytest.param(slurm("8", 1, EIGHT), "1", id="a task for each GPU"),
        pytest.param(slurm("8", 1, "1"), "all", id="bound to one GPU"),
        pytest.param(slurm("2(x4)", 1, "4,5,6,7", SLURM_GPUS_PER_TASK="h100:4"), "all", id="bound to four"),
        pytest.param(slurm("8", 1, EIGHT, SLURM_GPUS_PER_TASK="1"), "1", id="not bound"),
        pytest.param(slurm("1,7", 0, EIGHT), "0", id="uneven nodes"),
        pytest.param(slurm("1(x8)", 0, EIGHT, JAX_LOCAL_DEVICE_IDS="2,3"), "2,3", id="the user's choice"),
        pytest.param(open_mpi(1, 0), "all", id="one MPI rank a node"),
        pytest.param(slurm("1(x4)", 0, EIGHT) | open_mpi(2, 1), "4,5,6,7", id="MPI within Slurm"),
    ],
)
def test_the_tasks_on_a_node_share_all_its_gpus(monkeypatch, environment, gpus):
    settings = {"jax_cuda_visible_devices": "all"}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(distributed.config, "update", settings.__setitem__)
    monkeypatch.setattr(distributed, "_jax", mock.Mock())
    monkeypatch.setattr(distributed, "global_state", state := distributed.State())
    monkeypatch.setattr(distributed.xla_bridge, "backends_are_initialized", lambda: False)
    training.join_processes()
    assert (settings["jax_cuda_visible_devices"], state.process_id) == (gpus, 1)
