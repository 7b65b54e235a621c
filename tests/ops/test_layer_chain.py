import jax
import numpy as np
import pytest

import xtrain_jax as xt
from tests.support.quantized_inputs import packed

HEAD, ROTATED = 192, 64


def layer(x, norm, w, positions, stream, rows):
    heads = xt.matmul(xt.rms_norm(x, norm), w).reshape(len(x), -1, HEAD)
    rotated = xt.rope(
        heads, positions, pairing="interleaved_to_half", rotary_dim=ROTATED, offset=HEAD - ROTATED
    )
    return xt.rows_add(stream, rows, xt.silu_mul(rotated, heads).reshape(len(x), -1))


def layer_in_numpy(x, norm, matrix, positions, stream, rows):
    x, stream = np.float64(x), np.float64(stream)
    heads = (x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * norm @ matrix).reshape(len(x), -1, HEAD)
    pairs = heads[..., -ROTATED::2] + 1j * heads[..., 1 - ROTATED :: 2]
    pairs *= np.exp(1j * positions[:, None, None] * 10000.0 ** (-np.arange(0, ROTATED, 2) / ROTATED))
    rotated = np.concatenate([heads[..., :-ROTATED], pairs.real, pairs.imag], axis=-1)
    np.add.at(stream, rows, (rotated / (1 + np.exp(-rotated)) * heads).reshape(len(x), -1))
    return stream


@pytest.mark.parametrize(
    ("width", "heads"), [(515, 1), pytest.param(6144, 4, marks=[pytest.mark.gpu, pytest.mark.must])]
)
def test_a_layer_stays_on_the_device_and_matches_float64(route, width, heads):
    random = np.random.default_rng(0)
    x, norm = np.float32(random.uniform(-3, 3, (7, width))), np.float32(random.uniform(0.9, 1.1, width))
    w, matrix = packed(width, heads * HEAD)
    stream = np.float32(random.normal(size=(9, heads * HEAD)))
    rest = (np.int32(17 * np.arange(7) + 3), stream, np.int32([1, 4, 6, 1, 8, 4, 1]))
    on_device = jax.device_put((x, norm, w, *rest))

    # The interpreter itself keeps a kernel's memory on the host, so there the guard covers the trace alone.
    with jax.transfer_guard("disallow"):
        compiled = jax.jit(layer).lower(*on_device).compile()
    with jax.transfer_guard("allow" if route == "interpret" else "disallow"):
        got = compiled(*on_device).block_until_ready()

    want = layer_in_numpy(x, norm, matrix, *rest)
    assert (abs(np.asarray(got) - want) / np.maximum(1, abs(want))).max() < 1e-4
