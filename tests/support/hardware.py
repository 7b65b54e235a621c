"""What this machine has, and so how the tests run the kernels."""

import jax
import pytest

from pallas_kernels import target
from pallas_kernels.attention.sm80.backward import widest_head

jax.config.update("jax_num_cpu_devices", 8)  # before anything touches a device

GPU = target.detect()
ON_HOPPER = GPU is not None and GPU.is_hopper
KERNEL_ROUTE = "pallas" if ON_HOPPER else "interpret"


def can_run(arch):
    """Whether this machine's GPU runs the kernels of `arch`."""
    return GPU is not None and GPU.can_run(target.named(arch))


def skip_if_too_wide(*head_sizes):
    if max(head_sizes) > widest_head(target.interpreter()):
        pytest.skip("such a head does not fit this architecture's shared memory")
