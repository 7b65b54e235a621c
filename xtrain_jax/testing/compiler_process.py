"""Compiles the StableHLO on standard input for a GPU that is only described: `MAJOR MINOR NUM_SMS`.

`compile_for_hopper` runs this as a process of its own, because the CUDA plugin keeps to the first
architecture that it compiles for, and prints its reports only if the environment asks.
"""

import importlib.util
import os
import re
import sys
from pathlib import Path

from jax.experimental import topologies
from jax.extend import backend
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib.xla_client import DeviceList

# Only the capability and the number of SMs shape a kernel. XLA wants the rest filled in, so it is an H100's.
DESCRIPTION = """
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {extension} }}
  core_count: {num_sms}
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  memory_bandwidth: 3350000000000
  device_memory_size: 85000000000
}}
"""


def _put_ptxas_on_path() -> None:
    """NVIDIA's wheels keep it beside their libraries, where the plugin does not look."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or []
    folders = [str(ptxas.parent) for root in roots for ptxas in Path(root).glob("*/bin/ptxas")]
    os.environ["PATH"] = os.pathsep.join([*folders, os.environ.get("PATH", "")])


def compile_program(program: str, major: int, minor: int, num_sms: int) -> None:
    _put_ptxas_on_path()
    extension = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    description = DESCRIPTION.format(major=major, minor=minor, extension=extension, num_sms=num_sms)
    count = int(re.findall(r"mhlo.num_partitions = (\d+)", program)[0])
    gpus = topologies.get_topology_desc(platform="cuda", target_config=description, topology=f"1x1x{count}")
    options = backend.get_compile_options(1, count, [[gpu.id for gpu in gpus.devices]])
    options.executable_build_options.use_spmd_partitioning = True
    options.executable_build_options.use_shardy_partitioner = True
    with mlir.make_ir_context():
        gpus.devices[0].client.compile(ir.Module.parse(program), DeviceList(tuple(gpus.devices)), options)


if __name__ == "__main__":
    compile_program(sys.stdin.read(), *map(int, sys.argv[1:]))
