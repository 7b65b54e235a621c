"""Compiles the `small` preset's step for eight H100s that are only described, and prints what is in it.

It is a process of its own, because the CUDA plugin keeps to the first architecture that it compiles for.
"""

import json
import math
import re
import sys

import jax
from jax.experimental import topologies

from pallas_kernels import target
from xtrain_jax.ops import repeatable
from xtrain_jax.testing import compiler_process
from xtrain_jax.training.language_model import bare_task, open_model
from xtrain_jax.training.placement import Placement
from xtrain_jax.training.task import Programs, compiled


def main(fully_sharded):
    compiler_process._put_ptxas_on_path()
    h100 = compiler_process.DESCRIPTION.format(
        major=9, minor=0, extension="ACCELERATED_FEATURES", num_sms=132
    )
    devices = topologies.get_topology_desc(platform="cuda", target_config=h100, topology="1x1x8").devices
    repeatable.COMPILER_OPTIONS.clear()  # XLA needs a real device for this option.
    with target.assume(target.H100):
        programs = Programs(bare_task(*open_model("small")), Placement(devices, fully_sharded))
        step = compiled(programs.lower_step())

    text, state = step.as_text(), jax.tree.leaves(programs.state)
    gathered = 0
    for result, is_start in re.findall(r"= (.*?) all-gather(-start)?\(", text):
        shapes = re.findall(r"\w+\[([\d,]*)\]", result)
        outputs = shapes[len(shapes) // 2 :] if is_start else shapes  # A start lists its operands first.
        gathered += sum(math.prod(map(int, shape.split(","))) for shape in outputs)
    return dict(
        kernels=text.count('custom_call_target="mosaic_gpu'),
        gathered_elements=gathered,
        matrix_elements=sum(x.size for x in jax.tree.leaves(programs.state.params) if x.ndim == 2),
        other_collectives=len(re.findall(r" (all-to-all|collective-permute)(-start)?\(", text)),
        state=sum(x.size * x.dtype.itemsize for x in state),
        state_on_each=step.memory_analysis().output_size_in_bytes,
    )


if __name__ == "__main__":
    print(json.dumps(main(fully_sharded=sys.argv[1] == "True")))
