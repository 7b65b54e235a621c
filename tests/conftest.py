"""Every test that takes `route` runs on XLA and on the kernels: real ones on Hopper, else interpreted."""

import gc
import os
import shutil

if not shutil.which("nvidia-smi"):
    # The CUDA plugin may be installed to compile, and would log that it fails.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share one GPU
os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")  # or a command would use the home folder's
# On a GPU, XLA's GEMMs then go straight to cuBLAS. Timing Triton candidates would take most of the run.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0")

import hypothesis
import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

import xtrain_jax as xt
from tests.support.hardware import GPU, KERNEL_ROUTE, can_run
from xtrain_jax.testing import jax_patches

jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=8, database=None)
hypothesis.settings.load_profile("quick")

# On a CPU the tests compile for far longer than they run.
jax.config.update("jax_disable_most_optimizations", GPU is None)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
collect_ignore = ["support/transformers_oracle.py"]  # a script, for whichever interpreter has transformers

# `make test` holds the interpreted kernels to their values and gradients, and `make test-slow` to these.
SLOW_INTERPRETED = tuple(
    f"tests/contract/test_{x}.py" for x in ("transformations", "sharding", "gradient_sweep")
)
# These start the same run again and again. Elsewhere few programs recur, and storing one adds to its time.
SHARING_PROGRAMS = ("tests/training/", "tests/commands/")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a Hopper GPU")
    config.addinivalue_line("markers", "must: the quickest proof of a kernel on a GPU; run these first")
    config.addinivalue_line("markers", "lowering: lowers kernels for sm_90; also run on the oldest JAX")
    config.addinivalue_line("markers", "oldest: also run on the oldest JAX, which has flax.nnx")
    config.addinivalue_line("markers", "also_interpreted(*archs): `kernel_arch`s besides sm_90, with no GPU")
    config.addinivalue_line("markers", "slow_interpreted: `slow` on the interpret route alone")


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_wanted(item):
    """Another GPU's kernels are interpreted only where a test asks, and XLA's route is tested once."""
    arch, asked = _parameters(item).get("kernel_arch", "sm_90"), item.get_closest_marker("also_interpreted")
    runs = can_run(arch) or (asked and arch in asked.args)
    return arch == "sm_90" or (runs and _parameters(item).get("route") != "xla")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    items[:] = filter(_is_wanted, items)
    for item in items:
        is_interpreted = "interpret" in [x for x in _parameters(item).values() if isinstance(x, str)]
        is_long = item.get_closest_marker("slow_interpreted") or item.nodeid.startswith(SLOW_INTERPRETED)
        if is_interpreted and is_long:
            item.add_marker("slow")


def pytest_collection_finish():
    """Tracing makes millions of objects, and each search for cycles would visit every module's too."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not can_run(_parameters(item).get("kernel_arch", "sm_90")):
        pytest.skip("needs a Hopper GPU")


def pytest_exception_interact():
    jax_patches.reset_interpreter()  # or one failed kernel would fail the next test too


@pytest.fixture(scope="module", autouse=True)
def shared_programs(request, tmp_path_factory):
    """Not on a GPU, where a run that repeats its bits also shows that two compilations agree."""
    if GPU is not None:
        return
    is_sharing = request.node.nodeid.startswith(SHARING_PROGRAMS)
    folder = str(tmp_path_factory.getbasetemp() / "compiled") if is_sharing else None
    if folder != jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_enable_compilation_cache", is_sharing)
        compilation_cache.reset_cache()


@pytest.fixture(params=["sm_90", "sm_80", "sm_86"])
def kernel_arch(request):
    """For an op with kernels for other GPUs too: Hopper's, those for an A100, and those for 99 KB."""
    with xt.architecture(request.param):
        yield request.param


def _routed(request):
    is_real = request.param != "xla" and can_run(_parameters(request.node).get("kernel_arch", "sm_90"))
    with xt.implementation(setting := "pallas" if is_real else request.param):
        yield setting


@pytest.fixture(params=["xla", KERNEL_ROUTE])
def route(request):
    yield from _routed(request)


@pytest.fixture(params=[KERNEL_ROUTE])
def kernel_route(request):
    yield from _routed(request)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
