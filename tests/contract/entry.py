"""What the table says about an op, and how arguments are made from that."""

import dataclasses
import math
import re
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

# The axes are named alike for all ops: d and f count features, v a table's rows, s and t queries and keys,
# h heads and e pairs within a head. "..." is any number of leading axes.
RAGGED = {"...": (2, 3), "d": 131, "f": 67, "v": 11, "s": 3, "t": 5, "h": 3, "e": 5}
TINY = {"...": (2,), "d": 3, "f": 2, "v": 3, "s": 2, "t": 3, "h": 1, "e": 2}


def axis_name(axis):
    return re.sub(r"[\d+]", "", axis)


@dataclasses.dataclass(frozen=True)
class Arg:
    """One positional array.

    Attributes:
      name: what an error calls it.
      axes: such as "... s h+2 2e".
      below: makes it integers, from 0 to below this number or the size of this axis.
      domain: maps normal values to ones that the op takes.
      wide: it is at least float32, whatever the dtype of the others.
    """

    name: str
    axes: str
    below: int | str | None = None
    domain: Callable = lambda x: x
    wide: bool = False

    @property
    def is_float(self):
        return self.below is None

    @property
    def has_rows(self):
        return "..." in self.axes

    def shape(self, sizes):
        def size(axis):
            factor, name, extra = re.fullmatch(r"(\d*)([a-z])\+?(\d*)", axis).groups()
            return int(factor or 1) * sizes[name] + int(extra or 0)

        return sum((sizes[axis] if axis == "..." else (size(axis),) for axis in self.axes.split()), ())

    def dtype(self, dtype):
        if not self.is_float:
            return jnp.dtype("int32")
        return jnp.dtype("float32" if self.wide and jnp.dtype(dtype).itemsize < 4 else dtype)

    def draw(self, rng, dtype, sizes, batch=(), values=np.random.Generator.standard_normal):
        shape = batch + self.shape(sizes)
        if self.is_float:
            return np.asarray(self.domain(values(rng, shape)), self.dtype(dtype))
        bound = self.below if isinstance(self.below, int) else Arg("", self.below).shape(sizes)[0]
        integers = np.asarray(rng.integers(max(bound, 1), size=shape), np.int32)
        integers.flat[:1] = bound - 1  # A lone position or length of 0 would check nothing.
        return integers


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """One way to call an op.

    Attributes:
      name: the op's public name, and after a comma what sets this entry apart.
      function: from `args` to a pytree of arrays.
      textbook: the same function, sharing no code with it. Its dtypes are the ones expected.
      kernels: which passes are kernels: "both", "forward" or "none".
      float64: the kernels take it. Otherwise it goes to XLA, and they are checked in float32.
      sixteen_bits: if its own kernels take only 16-bit inputs, the sizes that they need beyond TINY. The
        tests of test_sixteen_bits.py then stand in for the others on the kernels' route.
      interpreted: whether every test runs in the interpreter. If not, only those that ask `always` do.
      tensor_cores: the kernels are for Hopper alone. Otherwise they serve sm_80 to sm_120.
      rowwise: each index of the leading axes is computed by itself.
      split: the axis that is split over a mesh's "model" axis, as the first is over "data".
      gathers: the axes over which it falls short of the contract, by gathering where `jax.numpy` would not.
      in_blocks: the axes that may be split only into whole blocks, which a tiny array does not have.
      odd: the axes that have an odd size in some argument, and so cannot be split.
      nonempty: the axes that may not have size 0.
      in_place: the argument that is overwritten under donation.
      padding: from a value and the arguments, the same with that value in the slots that nothing uses.
    """

    name: str
    function: Callable
    textbook: Callable
    args: tuple[Arg, ...]
    kernels: str = "both"
    float64: bool = True
    sixteen_bits: dict | None = None
    interpreted: bool = True
    tensor_cores: bool = False
    rowwise: bool = True
    split: str | None = None
    gathers: str = ""
    in_blocks: str = ""
    odd: str = ""
    nonempty: str = ""
    in_place: int | None = None
    padding: Callable | None = None

    @property
    def __name__(self):
        """What pytest calls the entry."""
        return self.name.replace(", ", "-").replace(" ", "_")

    @property
    def has_kernels(self):
        return self.kernels != "none"

    @property
    def axes(self):
        return list(dict.fromkeys(axis_name(axis) for arg in self.args for axis in arg.axes.split()))

    def rows_past_2_to_the_31(self, sizes):
        """How many make the largest argument with rows that large, or for bare ids an output of width d."""
        row = max(math.prod(arg.shape(sizes | {"...": ()})) for arg in self.args if arg.has_rows)
        return 2**31 // (row if row > 1 else sizes["d"]) + 1

    def widest(self, route):
        return "float64" if self.float64 or route == "xla" else "float32"

    def draw(self, dtype="float32", sizes=RAGGED, *, batch=None, **options):
        """Seeded NumPy arguments. `batch` gives each a further first axis of that size, or None."""
        rng = np.random.default_rng(0)
        batches = [(size,) if size else () for size in batch or [None] * len(self.args)]
        return [arg.draw(rng, dtype, sizes, b, **options) for arg, b in zip(self.args, batches, strict=True)]
