"""One random call, named by a string that decides all of it: how it is drawn, run and judged."""

import contextlib
import functools
import itertools
import math
import sys
import zlib
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

import xtrain_jax as xt
from pallas_kernels import target
from tests.contract import textbook
from tests.contract.oracle import TOLERANCE, is_float, values_and_gradients
from tests.contract.random_calls import gemms, memory_bound, mixers, optimizers
from tests.contract.random_calls.draw import Array, Draw, Form, TooLarge
from tests.contract.table import PUBLIC_OPS

# An op's calls are drawn by the function of its name.
FUNCTIONS = vars(gemms) | vars(mixers) | vars(memory_bound) | vars(optimizers)
CALLS = {name: FUNCTIONS[name] for name in [*PUBLIC_OPS, "consecutive_layers"] if name in FUNCTIONS}

# An fp8 GEMM is held to the exact product: three units in the last of e4m3's four bits. A cache is exact.
TOLERANCES = TOLERANCE | {"fp8": 3 * 2**-4, "float8_e4m3fn": 0}
FLOOR = 2**-3  # Inputs are near 1, so a result that cancels to less has the rounding errors of larger terms.
MAX_OUTER_GRID = 65535  # CUDA's limit on all but one axis of a grid, which lowering does not check


class Case(NamedTuple):
    """`route` is a setting of `xt.implementation`. After `lower_`, its kernels are lowered and not run."""

    op: str
    route: str
    arch: str
    scale: str
    seed: str

    def __str__(self):
        return "/".join(self)

    @property
    def command(self):
        return f"XTRAIN_RANDOM_CASE={self} {sys.executable} -m pytest tests/contract/test_random_calls.py"


class Trial:
    """A case's call, as functions of a flat list of arrays."""

    def __init__(self, case):
        self.case, self.is_lowered = case, case.route.startswith("lower_")
        for attempt in itertools.count():
            self.draw = Draw(f"{case.op} {case.seed} {attempt}", case.scale)
            with contextlib.suppress(TooLarge):
                self.call = CALLS[case.op](self.draw)
                break
        self.leaves, self.tree = jax.tree.flatten(self.call[1:])
        self.arrays = [x for x in self.leaves if isinstance(x, Array)]
        self.types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.arrays]
        self.has_gradients = self.draw.has_gradients and any(
            is_float(x) and not x.frozen for x in self.arrays
        )
        self.rng = np.random.default_rng(zlib.crc32(case.seed.encode()))

    def __str__(self):
        return f"{self.call}{' with gradients' * self.has_gradients}"

    def outputs(self, side, *arrays):
        def made(x):
            if not isinstance(x, Form):
                return x
            return getattr(x, side)(*jax.tree.map(made, x.parts, is_leaf=lambda x: isinstance(x, Form)))

        each = (jax.lax.stop_gradient(y) if x.frozen else y for x, y in zip(self.arrays, arrays, strict=True))
        given = self.tree.unflatten([next(each) if isinstance(x, Array) else x for x in self.leaves])
        args, options = jax.tree.map(made, given, is_leaf=lambda x: isinstance(x, Form))
        name, module = self.call.function, xt if side == "ours" else textbook
        function = getattr(name, side) if isinstance(name, Form) else getattr(module, name)
        return jax.tree.leaves(function(*args, **options))

    def step(self, side):
        """From the arrays and the cotangents to the values, and any gradients."""
        function = functools.partial(self.outputs, side)
        if self.has_gradients:
            return values_and_gradients(function)
        return lambda arrays, _: {"values": function(*arrays)}

    @contextlib.contextmanager
    def settings(self, route):
        arch, setting = self.case.arch, xt.implementation(route.removeprefix("lower_"))
        gpu = target.assume(target.named(arch)) if self.is_lowered else xt.architecture(arch)
        with jax.enable_x64(self.draw.dtype == "float64"), gpu, setting:
            yield

    def traced(self, route):
        """The outputs' types, and what `explain` says of both passes."""
        with self.settings(route):
            outputs = jax.eval_shape(functools.partial(self.outputs, "ours"), *self.types)
            return outputs, xt.explain(self.step("ours"), self.types, outputs)

    @functools.cached_property
    def plan(self):
        """The route, and `traced` on it. A call that the kernels say they do not take falls to `auto`."""
        try:
            return self.case.route, *self.traced(self.case.route)
        except ValueError as error:
            if "cannot run as a kernel" not in str(error):
                raise
            return "auto", *self.traced("auto")

    @property
    def routes(self):
        """Each op that it runs, and the route. No route launches a kernel on an empty array."""
        is_empty = not all(x.size for x in (*self.types, *self.plan[1]))
        return {(x.op, "empty" if is_empty else x.route) for x in self.plan[2]}

    @property
    def has_kernel(self):
        return any(route in ("pallas", "interpret") for _, route in self.routes)

    @property
    def takes_kernels(self):
        """As asked: it did not fall to `auto`."""
        return self.has_kernel and self.plan[0] == self.case.route

    def check(self):
        route, outputs, _ = self.plan
        if self.is_lowered:
            return self.lower(route, outputs)
        arrays = [np.asarray(x.fill(self.rng, x.shape)).astype(x.dtype) for x in self.arrays]
        # float16 has no room for a loss scale of more.
        scale = min(self.draw.mean_of, 2**13)
        cotangents = [np.asarray(scale * self.rng.standard_normal(y.shape), y.dtype) for y in outputs]
        with self.settings(route):
            got = jax.device_get(jax.jit(self.step("ours"))(arrays, cotangents))
        self.judge(got, (arrays, cotangents))

    def lower(self, route, outputs):
        def kernel(body, *, grid=(), cluster=(), real=plgpu.kernel, **options):
            outer = max((*grid, *cluster)[:-1], default=1)
            assert outer <= MAX_OUTER_GRID, f"{options['kernel_name']} has a grid of {grid}"
            return real(body, grid=grid, cluster=cluster, **options)

        if self.has_kernel:
            with self.settings(route), mock.patch.object(plgpu, "kernel", kernel):
                xt.testing.lower_for_hopper(self.step("ours"), self.types, outputs, arch=self.case.arch)

    def judge(self, got, inputs):
        """Holds each array to the textbook's in float64, by its largest error and by its RMS error.

        Each may be the dtype's tolerance times the same norm of the array. Where that fails, the problem
        may be ill-conditioned, so it may be more by what one more rounding of the inputs does to the exact
        result.
        """
        program, precision = jax.jit(self.step("textbook")), self.draw.precision or self.draw.dtype

        @functools.cache
        def exact(noise):
            def widened(x):
                wide = np.asarray(x, np.float64)
                return wide * (1 + noise * self.rng.uniform(-1, 1, x.shape)) if noise else wide

            with jax.enable_x64(), jax.numpy_rank_promotion("allow"):
                wide = jax.tree.map(lambda x: widened(x) if is_float(x) else x, inputs)
                return jax.tree.leaves(jax.device_get(program(*wide)))

        # The error of a sum grows with the root of its length. In 16 bits the last rounding hides that.
        terms = max(max(math.prod(x.shape[:-1]), *x.shape[-1:], 256) for x in self.arrays)
        growth = {"float32": (terms / 256) ** 0.5, "float64": (terms / 256) ** 0.5}
        for i, ((path, ours), want) in enumerate(zip(jax.tree.leaves_with_path(got), exact(0), strict=True)):
            name = f"{jax.tree_util.keystr(path)}, {ours.dtype}{list(ours.shape)}"
            assert ours.shape == want.shape, f"{name} should have the shape {want.shape}"
            tolerance = max(TOLERANCES[x] * growth.get(x, 1) for x in (precision, ours.dtype.name))
            for norm in largest, rms:
                error, allowed = (
                    norm(difference(np.asarray(ours, np.float64), want)),
                    tolerance * max(norm(want[np.isfinite(want)]), FLOOR),
                )
                if not error <= allowed:
                    allowed += norm(difference(exact(TOLERANCES[precision] / 3)[i], want))
                assert error <= allowed, (
                    f"{name}: the {norm.__name__} error is {error:.3g}, over {allowed:.3g}"
                )


def difference(x, y):
    """0 where both are the same infinity."""
    return np.subtract(x, y, out=np.zeros(x.shape), where=x != y)


def largest(x):
    return np.abs(x).max(initial=0)


def rms(x):
    return np.sqrt(np.square(x).sum() / max(x.size, 1))
