"""The peers that are written here compute what we do, as far as a CPU can show."""

import functools
import os
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.peers import attention_variants, cudnn_packed
from benchmarks.peers.chunked_loss import in_chunks
from benchmarks.suites import attention, loss

(PACKED,) = attention_variants.PACKED.values()
(IDS,) = PACKED.arrays(*PACKED.shape)


@pytest.mark.oldest
@pytest.mark.parametrize("row_length", attention.CUDNN_ROWS.values())
def test_cudnn_is_given_each_document_once(row_length):
    lengths, offsets = cudnn_packed.layout(IDS, row_length)
    q = jax.ShapeDtypeStruct((len(lengths), row_length, 1, 1), jnp.bfloat16)
    for_cudnn = jax.jit(lambda *x: cudnn_packed.cudnn._fix_seqlen_offsets(*x, q, q))
    sizes, _, starts, _ = map(np.ravel, for_cudnn(lengths, lengths, offsets, offsets))
    documents = np.concatenate([np.bincount(row) for row in IDS])
    assert sizes.tolist() == np.pad(documents, (0, len(sizes) - len(documents))).tolist()
    assert starts[: len(sizes) + 1].tolist() == [0, *sizes.cumsum()]


def test_a_document_longer_than_cudnns_rows_is_refused():
    with pytest.raises(ValueError, match="3 tokens does not fit rows of 2"):
        cudnn_packed.layout(np.array([[0, 1, 1, 1]]), 2)


@pytest.mark.oldest
@pytest.mark.parametrize("peer", attention.CUDNN_ROWS)
def test_both_passes_lower_to_cudnns_packed_layout(peer, monkeypatch):
    monkeypatch.setattr(cudnn_packed.cudnn, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(cudnn_packed.cudnn, "check_compute_capability", lambda _: True)
    case = attention.packed()
    args = jax.eval_shape(lambda: case.prepare[peer](*case.inputs()))
    lowered = jax.jit(case.contestants[peer]).trace(*args).lower(lowering_platforms=("cuda",))
    assert [x.shape for x in jax.tree.leaves(lowered.out_info)] == [x.shape for x in args[:4]]
    assert args[4].shape[1] > 1  # With one document a row, JAX would drop the offsets.


def test_flex_attentions_mask_is_causal_within_each_document():
    _, mask_mod = PACKED.functions(np, np.array([[0, 0, 0], [0, 1, 1]]))
    mask = mask_mod(1, 0, *np.ogrid[:3, :3])
    assert mask.tolist() == [[1, 0, 0], [0, 1, 0], [0, 1, 1]]


@pytest.mark.parametrize("transposed", [False, True])
def test_the_loss_in_chunks_has_the_whole_ones_value_and_gradients(transposed):
    random = np.random.default_rng(0)
    x, table = random.standard_normal((12, 5), np.float32), random.standard_normal((7, 5), np.float32)
    args = x, table.T if transposed else table, random.integers(7, size=12)
    whole = functools.partial(loss.plain, transpose_table=transposed)

    def results(f):
        return jax.jit(lambda *args: (f(*args), jax.value_and_grad(lambda *x: -3 * f(*x), (0, 1))(*args)))(
            *args
        )

    with jax.default_matmul_precision("highest"):
        got, want = (jax.tree.leaves(results(f)) for f in (in_chunks(whole, 4), whole))
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


IN_TORCH = """
import torch
from benchmarks.peers.torch_chunked import ChunkedLoss

torch.manual_seed(0)
x, table = (torch.randn(rows, 8, requires_grad=True) for rows in (2500, 11))
labels = torch.randint(11, (2500,))
losses = ChunkedLoss.apply(x, table, labels), torch.nn.functional.cross_entropy(x @ table.T, labels)
got, want = ((y, *torch.autograd.grad(-300 * y, (x, table))) for y in losses)
torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
"""


@pytest.mark.transformers
def test_pytorchs_loss_in_chunks_has_the_whole_ones_value_and_gradients():
    command, environment = [os.environ["TRANSFORMERS_PYTHON"], "-c", IN_TORCH], {"TORCHDYNAMO_DISABLE": "1"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | environment, check=True)
