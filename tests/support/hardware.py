"""What this machine has, and so how the tests run the kernels."""

import jax

from pallas_kernels import target

jax.config.update("jax_num_cpu_devices", 8)  # before anything touches a device

GPU = target.detect()
ON_HOPPER = GPU is not None and GPU.is_hopper
KERNEL_ROUTE = "pallas" if ON_HOPPER else "interpret"
