"""The short causal convolution with its activation, and its gradients, in one memory-bound pass each.

A program has one strip of channels and one chunk of a sequence, which it reads a block of tokens at a time.
Each thread keeps a sliding window of its own channels in registers, so threads exchange nothing. The backward
pass goes from the last token to the first. It recomputes the sums, and adds up the weights' gradients as it
goes, in a fixed order.

The output may be several arrays side by side, such as q, k and v, which saves the copies of a split.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.formulas.activations import Activation
from pallas_kernels.primitives import masked
from pallas_kernels.primitives.block_map import map_elements
from pallas_kernels.primitives.indexing import divide, fori_loop, padded
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Layout, Ref, row_layout

type Rows = list[jax.Array]  # one for each token, of `[1, columns]`

MAX_WIDTH = 9  # The window, the weights and their gradients are all in registers.
BLOCK_TOKENS = 8  # whose loads are in flight together
# For each SM. The backward pass has longer chunks, since each costs a further block and its partial sums.
FORWARD_PROGRAMS, BACKWARD_PROGRAMS = 16, 8


class ConvInputs(NamedTuple):
    """`x` is `[batch, seq, channels]`, the `state` has the tokens before it, and `weight` a row for each tap.

    `taps` is `[batch, seq]`: how many tokens each reads, itself included. Padding reads none, and gives 0.
    """

    x: Any
    state: Any
    taps: Any
    weight: Any
    bias: Any


@dataclasses.dataclass(frozen=True)
class ConvTiler:
    """Cuts `x` into strips of `vector` channels a thread, and chunks of `chunk` blocks of `tokens`."""

    shape: tuple[int, int, int]
    vector: int
    tokens: int
    chunk: int
    dtype: jnp.dtype

    @classmethod
    def choose(
        cls, inputs: ConvInputs, splits: Sequence[int], dtype: Any, programs_per_sm: int
    ) -> "ConvTiler":
        (batch, seq, channels), width = inputs.x.shape, len(inputs.weight)
        longest = 4 if width * dtype.itemsize <= 16 else 2
        needed = pl.next_power_of_2(pl.cdiv(channels, WARPGROUP_SIZE))
        vector = math.gcd(longest, needed, *(split // WARPGROUP_SIZE for split in splits))
        tokens = max(min(BLOCK_TOKENS, seq), width - 1)  # A window reaches only into the block before.
        blocks, strips = pl.cdiv(seq, tokens), pl.cdiv(channels, vector * WARPGROUP_SIZE)
        chunks = max(programs_per_sm * target.current().num_sms // (batch * strips), 1)
        return cls(inputs.x.shape, vector, tokens, pl.cdiv(blocks, chunks), dtype)

    @property
    def layout(self) -> Layout:
        return row_layout(WARPGROUP_SIZE, self.vector)

    @property
    def columns(self) -> int:
        return WARPGROUP_SIZE * self.vector

    @property
    def blocks(self) -> int:
        return pl.cdiv(self.shape[1], self.tokens)

    @property
    def chunks(self) -> int:
        return pl.cdiv(self.blocks, self.chunk)

    def run(self, body: Callable[..., None], inputs: ConvInputs, more: Any, outputs: Any, name: str) -> Any:
        """Calls `body(program, more_refs, output_refs)` in each program."""
        strips = pl.cdiv(self.shape[2], self.columns)

        def program(gmem: ConvInputs, *refs: Any) -> None:
            rest, strip = divide(lax.axis_index("program"), strips)
            body(_ConvProgram(self, gmem, *divide(rest, self.chunks), strip), *refs)

        taps = None if inputs.taps is None else padded(inputs.taps, self.tokens)
        inputs = inputs._replace(taps=taps, bias=None if inputs.bias is None else inputs.bias[None])
        grid = (self.shape[0] * self.chunks * strips,)
        options: Any = dict(grid=grid, grid_names=("program",), auto_barriers=False)
        return target.launch(program, name=name, out_type=[outputs], **options)(inputs, more)[0]


@dataclasses.dataclass(frozen=True)
class _ConvProgram:
    """One program's view of the arrays. Beyond their edges it reads zeros and writes nothing."""

    tiler: ConvTiler
    gmem: ConvInputs
    batch: jax.Array
    chunk: jax.Array
    strip: jax.Array

    @property
    def past(self) -> int:
        return self.gmem.weight.shape[0] - 1

    def extent(self) -> tuple[jax.Array, jax.Array]:
        """The chunk's first block, and the one after its last."""
        first = self.chunk * self.tiler.chunk
        return first, jnp.minimum(first + self.tiler.chunk, self.tiler.blocks)

    def zeros(self, count: int) -> Rows:
        row = jnp.zeros((1, self.tiler.columns), self.tiler.dtype)
        return [plgpu.layout_cast(row, self.tiler.layout)] * count

    def rows(self, block: jax.Array) -> Rows:
        return [block[i : i + 1].astype(self.tiler.dtype) for i in range(len(block))]

    def load(self, ref: Ref, index: Any, count: int) -> Rows:
        """Block number `index`, of `count` rows, of a matrix."""
        shape = count, self.tiler.columns
        return self.rows(masked.load(ref, (index, self.strip), shape, self.tiler.layout))

    def store(self, ref: Ref, index: Any, rows: Rows) -> None:
        masked.store(ref, (index, self.strip), jnp.concatenate(rows).astype(ref.dtype), self.tiler.layout)

    def in_part[T](self, parts: Sequence[Ref], i: jax.Array, access: Callable[[Ref, masked.Index], T]) -> T:
        """`access(matrix, index)` of block `i`, in whichever of the `parts` has this strip."""
        starts = [0, *itertools.accumulate(ref.shape[2] // self.tiler.columns for ref in parts[:-1])]

        def branch(ref: Ref, start: int) -> T:
            return access(ref.at[self.batch], (i, self.strip - start))

        branches = [functools.partial(branch, *each) for each in zip(parts, starts, strict=True)]
        return lax.switch(sum(jnp.int32(self.strip >= start) for start in starts[1:]), branches)

    def weights(self) -> tuple[Rows, jax.Array]:
        (bias,) = self.zeros(1) if self.gmem.bias is None else self.load(self.gmem.bias, 0, 1)
        return self.load(self.gmem.weight, 0, self.past + 1), bias

    def block(self, i: jax.Array) -> tuple[Rows, list[Any]]:
        """Block `i` of `x`, and the `taps` of its tokens."""
        count, taps_gmem = self.tiler.tokens, self.gmem.taps
        taps = [None if taps_gmem is None else taps_gmem[self.batch, i * count + t] for t in range(count)]
        return self.load(self.gmem.x.at[self.batch], i, count), taps

    def before(self, i: jax.Array) -> Rows:
        """The tokens that block `i` reads ahead of its own."""

        def from_x() -> Rows:
            x_gmem, first = self.gmem.x.at[self.batch], i * self.tiler.tokens
            return [self.load(x_gmem, first + t, 1)[0] for t in range(-self.past, 0)]

        def from_state() -> Rows:
            state = self.gmem.state
            return self.zeros(self.past) if state is None else self.load(state.at[self.batch], 0, self.past)

        return lax.cond(i > 0, from_x, from_state)


def _if_read(taps: Any, distance: int, value: jax.Array, otherwise: jax.Array) -> jax.Array:
    """A select, since a product with 0 would let a NaN through from another document."""
    return value if taps is None else jnp.where(taps > distance, value, otherwise)


def _weighted_sum(window: Rows, weights: Rows, total: jax.Array, taps: Any) -> jax.Array:
    for j, (x, weight) in enumerate(zip(window, weights, strict=False)):
        total = _if_read(taps, len(weights) - 1 - j, total + x * weight, total)
    return total


def _are_between_strips(splits: Sequence[int]) -> bool:
    """Whether the narrowest strips would each lie in one of the parts that begin at these channels."""
    return all(split % WARPGROUP_SIZE == 0 for split in splits)


def forward(
    inputs: ConvInputs, activation: Activation, splits: Sequence[int], dtype: Any
) -> Sequence[jax.Array]:
    """The output in `dtype`, as `jnp.split` would cut its channels. No part may be empty."""
    if not _are_between_strips(splits):
        return jnp.split(forward(inputs, activation, (), dtype)[0], splits, -1)
    tiler = ConvTiler.choose(inputs, splits, activation.output.dtype, FORWARD_PROGRAMS)

    def body(program: _ConvProgram, _: None, parts_gmem: Sequence[Ref]) -> None:
        (first, stop), (weights, bias), (zero,) = program.extent(), program.weights(), program.zeros(1)

        def convolve(i: jax.Array, window: Rows) -> Rows:
            (rows, taps), out = program.block(i), []
            window = [*window, *rows]
            for t, own in enumerate(taps):
                total = _weighted_sum(window[t:], weights, bias, own)
                out.append(_if_read(own, 0, map_elements(activation.forward, [total], tiler.layout)[0], zero))
            block = jnp.concatenate(out).astype(dtype)
            program.in_part(parts_gmem, i, functools.partial(masked.store, block=block, layout=tiler.layout))
            return window[tiler.tokens :]

        lax.fori_loop(first, stop, convolve, program.before(first))

    edges = itertools.pairwise((0, *splits, tiler.shape[2]))
    parts = [jax.ShapeDtypeStruct((*tiler.shape[:2], stop - start), dtype) for start, stop in edges]
    return tiler.run(body, inputs, None, parts, "causal_conv")


def backward(inputs: ConvInputs, activation: Activation, cotangents: Sequence[jax.Array]) -> ConvInputs:
    """The gradient of each of the `inputs`, from the cotangents of the output's parts."""
    splits = list(itertools.accumulate(part.shape[2] for part in cotangents[:-1]))
    if not _are_between_strips(splits):
        return backward(inputs, activation, [jnp.concatenate(cotangents, -1)])
    tiler = ConvTiler.choose(inputs, splits, activation.output.dtype, BACKWARD_PROGRAMS)
    tokens, width, has_bias = tiler.tokens, len(inputs.weight), inputs.bias is not None

    def body(program: _ConvProgram, cotangents_gmem: Sequence[Ref], outputs_gmem: Sequence[Ref]) -> None:
        (first, stop), (weights, bias), (zero,) = program.extent(), program.weights(), program.zeros(1)
        (dx_gmem, dstate_gmem, sums_gmem), past = outputs_gmem, program.past
        # The tokens just after the chunk read its last ones, so their block is computed here too.
        last = jnp.minimum(stop, tiler.blocks - 1)
        load = functools.partial(masked.load, shape=(tokens, tiler.columns), layout=tiler.layout)

        def pull_back(step: jax.Array, carry: tuple[Rows, Rows]) -> tuple[Rows, Rows]:
            i, dwindow, sums = last - step, program.zeros(tokens) + carry[0], list(carry[1])
            (rows, taps), cotangent = program.block(i), program.in_part(cotangents_gmem, i, load)
            window = program.before(i) + rows
            for t, dy in reversed(list(enumerate(program.rows(cotangent)))):
                total = _weighted_sum(window[t:], weights, bias, taps[t])
                dz = map_elements(lambda *each: activation.backward(*each)[0], [total, dy], tiler.layout)
                for j, weight in enumerate(weights):
                    dwindow[t + j] = _if_read(taps[t], past - j, dwindow[t + j] + dz * weight, dwindow[t + j])
                    sums[j] = _if_read(taps[t], past - j, sums[j] + dz * window[t + j], sums[j])
                if has_bias:
                    sums[-1] = _if_read(taps[t], 0, sums[-1] + dz, sums[-1])
            program.store(dx_gmem.at[program.batch], jnp.where(i < stop, i, tiler.blocks), dwindow[past:])
            return dwindow[:past], [jnp.where(i < stop, each, zero) for each in sums]

        carry = program.zeros(past), program.zeros(width + has_bias)
        dstate, sums = fori_loop(0, last - first + 1, pull_back, carry)
        program.store(sums_gmem, program.batch * tiler.chunks + program.chunk, sums)
        if dstate_gmem is not None:  # Only the first chunk's is inside the array.
            program.store(dstate_gmem.at[program.batch], program.chunk, dstate)

    batch, _, channels = tiler.shape
    dx, dstate = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (inputs.x, inputs.state))
    partials = jax.ShapeDtypeStruct((batch * tiler.chunks * (width + has_bias), channels), tiler.dtype)
    dx, dstate, partials = tiler.run(body, inputs, cotangents, (dx, dstate, partials), "causal_conv_backward")
    sums = partials.reshape(-1, width + has_bias, channels).sum(0)
    dbias = sums[width].astype(inputs.bias.dtype) if has_bias else None
    return ConvInputs(dx, dstate, None, sums[:width].astype(inputs.weight.dtype), dbias)
