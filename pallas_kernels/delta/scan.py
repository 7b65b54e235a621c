"""The serial part of the gated delta rule: the state from chunk to chunk, and its gradient back again.

The state's columns are independent, so a warpgroup keeps 64 of them in registers, in float32. It works on the
transposes of `chunks`' formulas. Each GEMM's result is then the next one's left operand, and never leaves the
registers. With enough heads it is bound by memory, and with few by the latency of three GEMMs a chunk.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.attention import persistent, tiles
from pallas_kernels.delta import chunks
from pallas_kernels.delta.chunks import CHUNK
from pallas_kernels.primitives import masked, smem_tiles
from pallas_kernels.primitives.barriers import Pipeline
from pallas_kernels.primitives.indexing import divide, fori_loop
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WGMMA, WGMMA_M, Ref
from pallas_kernels.primitives.wgmma import Tile, multiply_unrolled, wait_unrolled

MAX_STAGES = 4
BARRIER_BYTES = 1024
MAX_OPERAND_SUBTILES = 2  # of a state that has a whole 16-bit copy beside it in the registers


class ScanInputs(NamedTuple):
    """Three of `[batch, seq, heads, dim]`, and what `Prepared` holds. `Scan` says what `x` is."""

    q: Ref | None
    k: Ref
    x: Ref | None
    t: Ref
    p: Ref | None
    vectors: Ref


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scan:
    """Each span of chunks starts from its own `initial` state, which None makes 0.

    Forwards, `x` is the values, and the tokens that it gives are the outputs, or without `q` they are `U`.
    With no `x`, the values are 0 and the state is square. In `reverse`, the state is its own gradient, `x` is
    that of the outputs, and the tokens are that of the values.
    """

    inputs: ScanInputs
    initial: Ref | None = None
    reverse: bool = jax.tree.static(default=False)


class ScanOutputs(NamedTuple):
    """States are transposed, and rounded up to whole subtiles. What is not asked for is None."""

    last: Ref  # `[batch, heads, spans, dv, dk]`: the state after each span
    tokens: Ref  # shaped like the values
    states: Ref  # `[batch, heads, chunks, dk / 64, dv, 64]` in 16 bits: the state before each chunk


@dataclasses.dataclass(frozen=True)
class _ScanKernel:
    """One thread block: one span of one head's chunks, and 64 of the state's columns for each consumer."""

    reverse: bool
    consumers: int
    row: jax.Array
    head: jax.Array
    span: jax.Array
    first_subtile: jax.Array
    gmem: ScanInputs
    initial: Ref | None
    outputs: ScanOutputs
    smem: ScanInputs
    staging: ScanOutputs
    pipe: Pipeline

    def _each_chunk(self, step: Any, carry: Any) -> Any:
        count = self.gmem.t.shape[2]
        length = pl.cdiv(count, self.outputs.last.shape[2])
        start = self.span * length
        stop = jnp.minimum(start + length, count)

        def iterate(i: jax.Array, both: Any) -> Any:
            slot, carry = both
            return self.pipe.after(slot), step(stop - 1 - i if self.reverse else start + i, slot, carry)

        return fori_loop(0, stop - start, iterate, (jnp.int32(0), carry))[1]

    def load(self) -> None:
        """The producer warp."""
        gmem, smem = self.gmem, self.smem
        key_head, _ = divide(self.head, gmem.t.shape[1] // gmem.k.shape[2])

        def load_chunk(chunk: jax.Array, slot: jax.Array, _: None) -> None:
            barrier, at = self.pipe.acquire(slot), (self.row, self.head, chunk)
            for source, stages in (gmem.k, smem.k), (gmem.q, smem.q):
                if stages is not None:
                    tiles.load(source, (self.row, chunk * CHUNK, key_head), stages.at[slot], barrier)
            if smem.x is not None:
                coords = self.row, chunk * CHUNK, self.head
                tiles.load(gmem.x, coords, smem.x.at[slot], barrier, self.first_subtile)
            for source, stages in (gmem.t, smem.t), (gmem.p, smem.p):
                if source is not None and stages is not None:
                    plgpu.copy_gmem_to_smem(source.at[at], stages.at[slot, 0], barrier)
            vectors = gmem.vectors.at[*at, : chunks.SCAN_VECTORS]
            plgpu.copy_gmem_to_smem(vectors, smem.vectors.at[slot], barrier)

        self._each_chunk(load_chunk, None)
        self.pipe.close()

    def consume(self, consumer: jax.Array) -> None:
        """A consumer warpgroup."""
        at, block = (self.row, self.head, self.span), (self.first_subtile + consumer, 0)
        shape = WGMMA_M, self.outputs.last.shape[-1]

        def step(chunk: jax.Array, slot: jax.Array, state: jax.Array) -> jax.Array:
            stage = ScanInputs(*(None if x is None else x.at[slot] for x in self.smem))
            self.pipe.wait(slot)
            state = (self._backward if self.reverse else self._forward)(consumer, chunk, stage, state)
            self.pipe.release(slot)
            return state

        self.pipe.open()
        given = self.initial
        state = tiles.zeros(*shape) if given is None else masked.load(given.at[at], block, shape, WGMMA)
        masked.store(self.outputs.last.at[at], block, self._each_chunk(step, state), WGMMA)

    def _start_reads(self, consumer: jax.Array, chunk: jax.Array, state: jax.Array, *readers: Ref) -> Any:
        """Starts `Sᵀ Xᵀ` for each of the `readers`, and stores the rounded state if that is wanted."""
        count, staging = self.smem.k.shape[1], self.staging.states
        size = count if count <= MAX_OPERAND_SUBTILES else 1
        results: Any = [None] * len(readers)
        for first in range(0, count, size):
            if first:
                results = wait_unrolled(*results)
            part = state[:, first * SWIZZLE_COLUMNS : (first + size) * SWIZZLE_COLUMNS]
            part = part.astype(self.smem.k.dtype)
            operands = (Tile(x.at[pl.ds(first, size)], True) for x in readers)
            results = [multiply_unrolled(part, x, acc) for x, acc in zip(operands, results, strict=True)]
            if staging is not None:
                if not first:  # TMA must have read the previous state, but not yet the tokens after it.
                    plgpu.wait_smem_to_gmem(1, wait_read_only=True)
                for i in range(size):
                    subtile = part[:, i * SWIZZLE_COLUMNS : (i + 1) * SWIZZLE_COLUMNS]
                    smem_tiles.write(staging.at[consumer, first + i], subtile)
        if staging is not None:
            plgpu.commit_smem()  # TMA reads it next.
            own = pl.ds((self.first_subtile + consumer) * WGMMA_M, WGMMA_M)
            for i in range(count):
                states_gmem = self.outputs.states.at[self.row, self.head, chunk, i, own]
                plgpu.copy_smem_to_gmem(staging.at[consumer, i], states_gmem)
        return results

    def _store_tokens(self, consumer: jax.Array, chunk: jax.Array, transposed: jax.Array) -> None:
        if self.staging.tokens is None:
            return
        staging, later = self.staging.tokens.at[consumer], self.smem.k.shape[1]
        # TMA must have read the previous tokens, but not yet the state after them.
        plgpu.wait_smem_to_gmem(0 if self.staging.states is None else later, wait_read_only=True)
        smem_tiles.write_transposed(staging, transposed.astype(staging.dtype))
        plgpu.commit_smem()  # TMA reads them next.
        coords, subtile = (self.row, chunk * CHUNK, self.head), self.first_subtile + consumer
        plgpu.copy_smem_to_gmem(staging, tiles.window(self.outputs.tokens, coords, CHUNK, subtile))

    def _forward(self, consumer: jax.Array, chunk: jax.Array, stage: Any, state: jax.Array) -> jax.Array:
        """One chunk. `read` and `out` are empty without `q`."""
        dtype, readers = stage.k.dtype, [x for x in (stage.k, stage.q) if x is not None]
        recalled, *read = self._start_reads(consumer, chunk, state, *readers)
        v = 0 if stage.x is None else smem_tiles.to_float32(smem_tiles.read_transposed(stage.x.at[consumer]))
        state, factor = _decayed(stage, state), _factor(stage, chunks.K_STATE)
        (recalled,) = wait_unrolled(recalled, pending=len(read))
        u = multiply_unrolled((v - factor * recalled).astype(dtype), Tile(stage.t, True))
        read = [_factor(stage, chunks.Q_STATE) * wait_unrolled(x, pending=1)[0] for x in read]
        factor = _factor(stage, chunks.UPDATE)
        (u,) = wait_unrolled(u)
        out = [multiply_unrolled(u.astype(dtype), Tile(stage.p, True), x) for x in read]
        state = multiply_unrolled((factor * u).astype(dtype), Tile(stage.k, False), state)
        self._store_tokens(consumer, chunk, wait_unrolled(*out, pending=1)[0] if out else u)
        return wait_unrolled(state)[0]

    def _backward(self, consumer: jax.Array, chunk: jax.Array, stage: Any, dstate: jax.Array) -> jax.Array:
        """`dV = Tᵀ (Pᵀ dout + e β · K dS)`, and `dS ← d[-1] dS + Qᵀ (scale d · dout) − Kᵀ (d · dV)`."""
        dtype = stage.k.dtype
        (from_state,) = self._start_reads(consumer, chunk, dstate, stage.k)
        dout = smem_tiles.read_transposed(stage.x.at[consumer])
        from_out = multiply_unrolled(dout, Tile(stage.p, False))
        dstate, factor = _decayed(stage, dstate), _factor(stage, chunks.UPDATE)
        from_state, from_out = wait_unrolled(from_state, from_out)
        dv = multiply_unrolled((from_out + factor * from_state).astype(dtype), Tile(stage.t, False))
        dread = (_factor(stage, chunks.Q_STATE) * smem_tiles.to_float32(dout)).astype(dtype)
        dstate = multiply_unrolled(dread, Tile(stage.q, False), dstate)
        factor = -_factor(stage, chunks.K_STATE)
        (dv,) = wait_unrolled(dv, pending=1)
        dstate = multiply_unrolled((factor * dv).astype(dtype), Tile(stage.k, False), dstate)
        self._store_tokens(consumer, chunk, dv)
        return wait_unrolled(dstate)[0]


def _factor(stage: ScanInputs, which: int) -> jax.Array:
    return chunks.columns(chunks.by_column(stage.vectors.at[which]))


def _decayed(stage: ScanInputs, state: jax.Array) -> jax.Array:
    return state * stage.vectors[chunks.FROM_START, CHUNK - 1]


def _bytes(buffers: Any) -> int:
    return sum(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in buffers if x is not None)


def _needed(buffers: ScanInputs, scan: Scan) -> ScanInputs:
    return buffers._replace(q=None, p=None) if scan.inputs.q is None else buffers


def run_scans(*scans: Scan, spans: int, tokens: bool = False, states: bool = False) -> list[ScanOutputs]:
    """Runs them side by side in one launch, each in `spans` equal runs of chunks. `states` needs `tokens`.

    Their states have one shape, and the first takes every kind of input that any other does.
    """
    _, k, x, t, *_ = scans[0].inputs
    (batch, heads, count), dtype, gpu = t.shape[:3], k.dtype, target.current()
    across, down = chunks.subtiles(k), chunks.subtiles(k if x is None else x)
    dk, dv, sequences = across * SWIZZLE_COLUMNS, down * WGMMA_M, len(scans) * batch * heads * spans
    # Two consumers share their loads, but one alone on an SM finishes sooner.
    pairs = sequences * down > gpu.num_sms and down % 2 == 0 and across <= MAX_OPERAND_SUBTILES
    consumers = 2 if pairs else 1

    def stage_buffers(stages: int) -> ScanInputs:
        keys, square = (tiles.buffers((stages,), CHUNK, width, dtype) for width in (dk, CHUNK))
        values = None if x is None else tiles.buffers((stages,), CHUNK, consumers * WGMMA_M, dtype)
        vectors = plgpu.SMEM((stages, chunks.SCAN_VECTORS, CHUNK), jnp.float32)
        return _needed(ScanInputs(keys, keys, values, square, square, vectors), scans[0])

    def body(
        scans: Sequence[Scan],
        outputs: Sequence[ScanOutputs],
        smem: ScanInputs,
        staging: ScanOutputs,
        pipes: Any,
    ) -> None:
        which, row, span, head, part = chunks.unravel(
            lax.axis_index("block"), batch, spans, heads, down // consumers
        )
        place = row, head, span, part * consumers
        for i, scan in enumerate(scans):
            buffers = outputs[i], _needed(smem, scan), staging, pipes[i]
            block = _ScanKernel(scan.reverse, consumers, *place, scan.inputs, scan.initial, *buffers)
            pl.when(which == i)(functools.partial(persistent.run, consumers, block.consume, block.load))

    def pipeline(scan: Scan) -> Pipeline:
        copies = (across + 1) * (1 + (scan.inputs.q is not None)) + consumers * (x is not None) + 1
        return Pipeline.scratch_type(stages, copies, consumers)

    staging = ScanOutputs(
        None,
        tiles.buffers((), CHUNK, consumers * WGMMA_M, dtype) if tokens else None,
        tiles.buffers((consumers,), WGMMA_M, dk, dtype) if states else None,
    )
    stages = min((gpu.smem_bytes - BARRIER_BYTES - _bytes(staging)) // _bytes(stage_buffers(1)), MAX_STAGES)
    outputs = ScanOutputs(
        jax.ShapeDtypeStruct((batch, heads, spans, dv, dk), jnp.float32),
        jax.ShapeDtypeStruct(x.shape, dtype) if tokens and x is not None else None,
        jax.ShapeDtypeStruct((batch, heads, count, across, dv, SWIZZLE_COLUMNS), dtype) if states else None,
    )
    scratch = stage_buffers(stages), staging, [pipeline(scan) for scan in scans]
    name = "delta_scan_backward" if scans[0].reverse else "delta_scan"
    threads = dict(num_threads=consumers + 1, thread_name="warpgroup")
    kernel = chunks.launch(
        body, name, sequences * down // consumers, [[outputs] * len(scans)], scratch, **threads
    )
    return kernel(scans)[0]
