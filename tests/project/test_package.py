"""The package as a user gets it: built, installed outside the checkout, and imported."""

import os
import pathlib
import re
import subprocess
import sys
import tarfile
import zipfile

import jax
import pytest

from pallas_kernels import target
from xtrain_jax.commands import info

ROOT = pathlib.Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv"]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("gpu", "driver", "variables", "advice"),
    [
        (target.H100, True, {}, "all kernels"),
        (target.Target((8, 9), 128), True, {}, "with cuBLAS for matmuls"),
        (target.Target((7, 5), 40), True, {}, "sm_80 or later"),
        (None, False, {}, "No NVIDIA driver"),
        (None, True, {}, "jax[cuda13]"),
        (None, True, {"JAX_PLATFORMS": "cpu"}, "JAX_PLATFORMS is 'cpu'"),
        (None, True, {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES is ''"),
    ],
)
def test_info_says_why_kernels_are_not_in_use(monkeypatch, gpu, driver, variables, advice):
    cpu = jax.devices("cpu")[0]
    monkeypatch.setattr(info.os, "environ", variables)
    monkeypatch.setattr(info.shutil, "which", lambda name: name if driver else None)
    with target.assume(gpu), jax.default_device(cpu):
        assert advice in info._verdict()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_elsewhere_it_trains_and_generates(tmp_path, source):
    if source == "wheel":  # `uv build` makes the wheel from the sdist.
        run(*UV, "build", "--out-dir", tmp_path, ROOT, cwd=tmp_path)
        (package,), (sdist,) = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz")
        with zipfile.ZipFile(package) as wheel, tarfile.open(sdist) as archive:
            assert {"xtrain_jax/py.typed", "pallas_kernels/py.typed"} <= set(wheel.namelist())
            assert any(name.endswith("xtrain_jax/py.typed") for name in archive.getnames())
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this copy is no git repository")
    run(*UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    run(*UV, "pip", "install", "--python", "env", package, cwd=tmp_path)
    xtrain = tmp_path / "env/bin/xtrain"
    run(
        xtrain,
        "train",
        "--steps",
        "3",
        "--out",
        "run",
        "--cache",
        "cache",
        "--sample-tokens",
        "0",
        cwd=tmp_path,
    )
    assert run(xtrain, "generate", "run", "The", "--max-tokens", "4", cwd=tmp_path).startswith("The")


@pytest.mark.slow
@pytest.mark.parametrize("cuda", ["cuda12", "cuda13"])
def test_the_cuda_extras_resolve_to_a_tested_series_of_jax(tmp_path, cuda):
    options = ["--extra", cuda, "--python-platform", "x86_64-manylinux_2_34", "--python", sys.executable]
    resolved = run(*UV, "pip", "compile", ROOT / "pyproject.toml", *options, cwd=tmp_path)
    assert re.search(rf"^jax-{cuda}-plugin==0\.1[12]\.", resolved, re.MULTILINE)
