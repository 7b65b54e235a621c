"""The few sizes that programs are compiled for, and the memory that they may take."""

import math

import jax

from xtrain_jax.dispatch.memory import capacity
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.ops.attention.decode import has_kernel

MAX_ROWS = 256
MAX_STEPS = 512  # between visits to the host
# Of what is free, by platform. The rest is for a piece's activations and the logits, or for other programs.
MEMORY_SHARE, CPU_MEMORY_SHARE = 0.85, 0.5
GATHERED_SHARE = 0.1  # of the same, for one layer's keys and values where attention gathers them


def bucket(length: int, minimum: int) -> int:
    """The next power of two, or from 768 on three quarters of it if that will do.

    >>> [bucket(length, 32) for length in (5, 33, 300, 600, 4097)]
    [32, 64, 512, 768, 6144]
    """
    power = max(minimum, 1 << max(length - 1, 0).bit_length())
    return power * 3 // 4 if power > 512 and length <= power * 3 // 4 else power


def rounded_down(count: int) -> int:
    """To four significant bits, so that a little more or less free memory seldom compiles a program.

    >>> [rounded_down(count) for count in (15, 17, 1000, 1023)]
    [15, 16, 960, 960]
    """
    shift = max(count.bit_length() - 4, 0)
    return count >> shift << shift


def row_bucket(count: int) -> int:
    """Up to 4 as it is, then the next power of two, and from 64 on the next multiple of 32.

    >>> [row_bucket(count) for count in (3, 5, 33, 65, 250)]
    [3, 8, 64, 96, 256]
    """
    return count if count <= 4 else min(bucket(count, 8), -(-count // 32) * 32)


def default_memory(like: jax.Array) -> float:
    """The bytes that a cache may take on the devices of `like`."""
    device = min(like.sharding.addressable_devices, key=lambda device: device.id)
    if device.platform == "cpu":
        return CPU_MEMORY_SHARE * capacity(device)
    return MEMORY_SHARE * (capacity(device) - (device.memory_stats() or {}).get("bytes_in_use", 0))


def step_slots(config: ModelConfig, like: jax.Array, fp8: bool = False) -> float:
    """The most slots in all a step's rows. Without its kernel, attention gathers every row at full length."""
    if has_kernel(like, config.head_dim, fp8):
        return math.inf
    return (
        GATHERED_SHARE * default_memory(like) / (2 * config.kv_heads * config.head_dim * like.dtype.itemsize)
    )
