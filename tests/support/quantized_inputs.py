"""Random quantised weights, each with the float64 matrix that it stands for."""

import jax
import numpy as np

import xtrain_jax as xt
from pallas_kernels.formulas import int_packing

_pack = jax.jit(int_packing.pack, static_argnums=1)


def packed(k, n):
    """Random bytes, read by `from_packed`."""
    data = np.random.default_rng(1).integers(0, 256, (n, (k + 1) // 2), np.uint8)
    scales = np.float32(0.01 + 0.001 * (np.arange(n) % 7))
    nibbles = data[:, np.arange(k) // 2] >> np.uint8(np.arange(k) % 2 * 4) & 15
    return xt.QuantizedArray.from_packed(data, scales, in_features=k), (nibbles.T - 8.0) * np.float64(scales)


def grouped(k, n, bits=4, group=64):
    """Every integer and scale is random, those in the padding too."""
    random, top = np.random.default_rng(1), 2 ** (bits - 1)
    padding, of_row = (-k % 64, -n % 64), np.arange(k) // (group or k or 1)
    integers = random.integers(-top, top, (k + padding[0], n + padding[1]), np.int8)
    scales = np.float32(random.normal(size=(-(-k // group) if group else 1, n + padding[1])) / top)
    matrix = integers[:k, :n] * np.float64(scales[of_row, :n])
    return xt.QuantizedArray(_pack(integers, bits), jax.device_put(scales), group, padding), matrix
