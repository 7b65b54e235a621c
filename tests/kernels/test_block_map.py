"""A kernel computes a JAX function of scalars as JAX does. The interpreter never runs that code."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

import xtrain_jax as xt
from pallas_kernels import target
from pallas_kernels.formulas import expressions
from pallas_kernels.primitives import scalar_ops
from pallas_kernels.primitives.block_map import Index, block_map
from pallas_kernels.primitives.layouts import WGMMA
from pallas_kernels.primitives.scalarize import scalarize, unsupported

SHAPE = (64, 8)
HEAD, HEADS = 2, 3  # the one `Index`
INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
FLOATS = ["bfloat16", "float16", "float32", "float64"]
# Relative. A 16-bit power rounds twice. `exp(80)` rounds an exponent of 115, and `tanh` has 16 bits.
TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 2**-15, "float64": 2**-44}


def unary(function, *args):
    return lambda x, y: function(x, *args)


def of_lax(one, two):
    return {x: unary(getattr(lax, x)) for x in one.split()} | {x: getattr(lax, x) for x in two.split()}


def bits(x):
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


ANY_DTYPE = of_lax("", "max min eq ne lt le gt ge") | {
    "clamp": lambda x, y: lax.clamp(y, x, jnp.ones_like(x)),
    "select_n of two": lambda x, y: lax.select_n(x < y, y, x),
    "select_n of three": lambda x, y: lax.select_n(jnp.int32(x < y) + (x <= y), x, y, jnp.ones_like(x)),
}
ARITHMETIC = of_lax("neg sign square", "add sub mul div rem") | {"integer_pow": unary(lax.integer_pow, 3)}
BITWISE = of_lax("bitwise_not", "bitwise_and bitwise_or bitwise_xor")
ON_INTEGERS = of_lax("population_count clz", "shift_left shift_right_logical shift_right_arithmetic") | {
    "abs": unary(jnp.abs),
    "floor_divide": jnp.floor_divide,
    "mod": jnp.mod,
    "divide by a constant": lambda x, y: x // 7 + x % 5,
    "constants that wrap": lambda x, y: x + jnp.array(jnp.iinfo(x.dtype).max, x.dtype) + 100 - (y - 9),
}
ON_FLOATS = of_lax(
    "abs is_finite exp expm1 log log1p sqrt rsqrt cbrt sin cos tan asin acos atan sinh cosh tanh asinh "
    "acosh atanh logistic erf erfc floor ceil round",
    "atan2 pow",
) | {
    # JAX 0.11 would round `x · log(2)` to 16 bits.
    "exp2": lambda x, y: lax.exp2(x.astype(jnp.promote_types(x.dtype, jnp.float32))).astype(x.dtype),
    "log2": unary(jnp.log2),
    "round to even": unary(jnp.round),
    "negative integer_pow": unary(lax.integer_pow, -2),
    "pow of an integer": lambda x, y: lax.pow(x, jnp.clip(y.astype(jnp.int32), -3, 3)),
    "divide by a constant": lambda x, y: x / 3,
    "sign of zero": lambda x, y: jnp.signbit(jnp.where(x == 0, -x, -0.0)),
    "bitcast": lambda x, y: lax.bitcast_convert_type(bits(jnp.nan_to_num(x)) ^ 64, x.dtype),
}
ACTIVATIONS = {x: getattr(jax.nn, x) for x in ("relu", "gelu", "silu", "sigmoid", "softplus", "log_sigmoid")}
ACTIVATIONS |= {"tanh": jnp.tanh, "two uses": lambda x: jnp.sin(x) * x}


def t5_bucket(relative, buckets=32, farthest=100):
    half, n = buckets // 2, jnp.abs(relative)
    far = half // 2 + (jnp.log(n / (half // 2)) / np.log(farthest / (half // 2)) * (half // 2)).astype(
        jnp.int32
    )
    return (relative > 0) * half + jnp.where(n < half // 2, n, jnp.minimum(far, half - 1))


class Tables(NamedTuple):
    line: Any
    grid: Any
    cube: Any
    points: Any
    halves: Any
    small: Any


def tables():
    def normal(*shape):
        return np.random.default_rng(0).normal(size=shape).astype(np.float32)

    halves, small = normal(80, 4).astype(jnp.bfloat16), (normal(40) * 30).astype(np.int8)
    return Tables(normal(40), normal(HEADS, 80), normal(HEADS, 20, 7), normal(64, 3), halves, small)


def clamped(table, *index):
    return lax.dynamic_slice(table, index, (1, 1), allow_negative_indices=False)[0, 0]


def filled(table, index, **options):
    return table.at[index].get(mode="fill", **options)


# Of a row, a column, the `Index`, an integer from -60 to 60, and the tables.
INDEXING = {
    "position": lambda r, c, h, i, t: r * 100 + c + h,
    "in range": lambda r, c, h, i, t: clamped(t.grid, h, r - c + 7),
    "one past the end": lambda r, c, h, i, t: clamped(t.grid, h, r + c + 10),
    "one before the start": lambda r, c, h, i, t: clamped(t.grid, h, r - c + 6),
    "negative and out of range": lambda r, c, h, i, t: t.line[i],
    "int8 index": lambda r, c, h, i, t: t.grid[h, i.astype(jnp.int8)],
    "unsigned index": lambda r, c, h, i, t: t.line[i.astype(jnp.uint8)],
    "index from a table": lambda r, c, h, i, t: t.line[t.small[i].astype(jnp.int32)],
    "index from a float": lambda r, c, h, i, t: t.line[(t.line[i] * 1e10 / c).astype(jnp.int32)],
    "constant index": lambda r, c, h, i, t: t.cube[1, -2, 3] + t.grid[-1][i],
    "cast of a table": lambda r, c, h, i, t: (
        t.small.astype(bool)[i] & ~filled(t.small.astype(bool), r) | (c > 5)
    ),
    "three indices": lambda r, c, h, i, t: t.cube[h, i, c],
    "view of a view": lambda r, c, h, i, t: t.cube[h][i, c] + t.cube[h, 2:][r][c],
    "column": lambda r, c, h, i, t: t.cube[:, :, c][h, r] + t.grid[None, :, i][0, h],
    "window": lambda r, c, h, i, t: lax.dynamic_slice(t.line, (i,), (20,))[r],
    "take": lambda r, c, h, i, t: jnp.take(t.line, i),
    "take of a row": lambda r, c, h, i, t: jnp.take(t.points, 2 * i, axis=0).sum(),
    "take of a long row": lambda r, c, h, i, t: jnp.take(t.grid, c, axis=0, mode="clip")[r],
    "take that wraps": lambda r, c, h, i, t: jnp.take(t.line, i, mode="wrap"),
    "get that clips": lambda r, c, h, i, t: t.cube.at[h, i, c].get(mode="clip"),
    "get that fills": lambda r, c, h, i, t: filled(t.cube, (h, i, c), fill_value=-7),
    "fill of integers": lambda r, c, h, i, t: filled(t.small, i),
    "fill of bfloat16": lambda r, c, h, i, t: filled(t.halves, (i, c), fill_value=2),
    "difference of vectors": lambda r, c, h, i, t: (t.points[r] - t.points[c]).sum(),
    "norm": lambda r, c, h, i, t: jnp.linalg.norm(t.points[r] - t.points[c]),
    "reductions": lambda r, c, h, i, t: t.points[r].max() + t.points[c].min() * t.points[i].prod(),
    "all and any": lambda r, c, h, i, t: (t.points[r] > -1).all() ^ (t.points[c] > 1).any(),
    "dot": lambda r, c, h, i, t: jnp.dot(t.points[r], t.points[c]),
    "dot of bfloat16": lambda r, c, h, i, t: jnp.dot(
        t.halves[r], t.halves[c], preferred_element_type=jnp.float32
    ),
    "bilinear form": lambda r, c, h, i, t: t.points[r] @ t.points[:3].T @ t.points[c],
    "batched dot": lambda r, c, h, i, t: jnp.einsum("ab,cb->bac", t.points[:2], t.points[4:5] * r)[2, 1, 0],
    "unpacking": lambda r, c, h, i, t: jnp.arctan2(*(t.points[r] - t.points[c] + 1)[1:]),
    "stack": lambda r, c, h, i, t: (jnp.stack([r, c, i]) * jnp.arange(3)).sum(),
    "concatenate": lambda r, c, h, i, t: jnp.concatenate([t.points[r], t.points[c]]).reshape(2, 3).T[2, 1],
    "split and flip": lambda r, c, h, i, t: jnp.split(jnp.flip(t.points[r]), [1])[1][0] + t.points[c][::2][1],
    "pad": lambda r, c, h, i, t: lax.pad(t.points[r], 2.0, [(-1, 1, 1)]) @ jnp.arange(5.0),
    "gradient in a vector": lambda r, c, h, i, t: jax.grad(lambda p: p[0] * (p @ t.points[c]))(t.points[r])[
        0
    ],
    "T5's buckets": lambda r, c, h, i, t: t.grid[h, t5_bucket(3 * i)],
    "power": lambda r, c, h, i, t: jnp.power(2.0, -(h + c) / 2) + jnp.power(c, h),
    "floor_divide of floats": lambda r, c, h, i, t: jnp.floor_divide(i * 1.5, c + 0.5),
    "mod of a large float": lambda r, c, h, i, t: jnp.mod(i * 2.0**24, c + 0.75),
    "clip, round and sign": lambda r, c, h, i, t: jnp.round(jnp.clip(i / 4, -9, 9)) * jnp.sign(r - c),
    "cond": lambda r, c, h, i, t: lax.switch(c - 1, [jnp.sin, jnp.abs, jnp.negative], t.line[i]),
}


class Suite(NamedTuple):
    """`cases` has by name a function for `block_map`, and its relative and absolute tolerance."""

    cases: dict
    x: np.ndarray
    y: np.ndarray
    tables: tuple = ()


def pairs(values, dtype):
    return np.resize(np.array([*itertools.product(values, values)]).astype(dtype), (*SHAPE, 2)).transpose(
        2, 0, 1
    )


def in_dtype(function, dtype, rtol=0.0, atol=0.0):
    def mapped(row, column, elements, indices, tables):
        result = function(*(x.astype(dtype) for x in elements))
        if jnp.issubdtype(result.dtype, jnp.floating) and not jnp.issubdtype(elements[0].dtype, jnp.floating):
            result = bits(result)
        return result.astype(elements[0].dtype)

    return mapped, rtol, atol


def casts(dtypes):
    has = [x for x in ("bool", *dtypes) if jax.dtypes.canonicalize_dtype(x) == x]
    return {f"to {x}": unary(lax.convert_element_type, x) for x in has}


def floats(*dtypes):
    values = [0, -0.0, 1, -1, 0.5, -0.5, 0.375, 1.5, -1.5, 2, 2.5, -3, 7, -9.25, 2**-6, 80, -80, 300, 2.0**33]
    functions, cases = ANY_DTYPE | ARITHMETIC | ON_FLOATS | casts(INTEGERS + FLOATS), {}
    for dtype, (name, function) in itertools.product(dtypes, functions.items()):
        # Subnormal numbers may be flushed.
        cases[f"{name}, {dtype}"] = in_dtype(
            function, dtype, TOLERANCES[dtype], 4 * float(jnp.finfo(dtype).tiny)
        )
    return Suite(cases, *pairs([*values, np.inf, -np.inf, np.nan], dtypes[-1]))


def integers(*dtypes):
    limits = np.iinfo(dtypes[-1])
    values = [0, 1, -1, 2, -2, 3, 7, -7, 8, 15, 16, 31, 32, 63, 64, 127, -128, 1001, 32767, -32768]
    functions = ANY_DTYPE | BITWISE | casts(INTEGERS + FLOATS)
    cases = {f"{name}, bool": in_dtype(function, "bool") for name, function in functions.items()}
    for dtype, (name, function) in itertools.product(dtypes, (functions | ARITHMETIC | ON_INTEGERS).items()):
        cases[f"{name}, {dtype}"] = in_dtype(function, dtype)
    cases["row"] = lambda row, column, elements, *_: (row + 1).astype(elements[0].dtype), 0, 0
    return Suite(cases, *pairs([*values, limits.min, limits.max], dtypes[-1]))


def spellings():
    def indexed(function, row, column, elements, indices, tables):
        return jnp.float32(function(row, column, *indices, elements[1].astype(jnp.int32), Tables(*tables)))

    cases = {name: (functools.partial(indexed, function), 1e-5, 1e-5) for name, function in INDEXING.items()}
    for (
        name,
        function,
    ) in ACTIVATIONS.items():  # `1 + tanh(x)` cancels, and GELU's derivative scales it by x³.
        cases[name] = in_dtype(unary(function), "float32", 1e-4, 1e-4)
        cases[f"derivative of {name}"] = in_dtype(unary(jax.grad(function)), "float32", 1e-4, 3e-4)
    x, y = np.linspace(-6, 6, 513)[:-1], np.random.default_rng(0).integers(-60, 61, SHAPE)
    return Suite(cases, x.reshape(SHAPE).astype(np.float32), y.astype(np.float32), tuple(tables()))


SUITES = {
    "floats": lambda: floats(*FLOATS[:3]),
    "integers": lambda: integers(*INTEGERS[:4], "uint32", "int32"),
    "spellings": spellings,
    "floats of 64 bits": lambda: floats("float64"),
    "integers of 64 bits": lambda: integers("uint64", "int64"),
}


@pytest.fixture(params=SUITES)
def suite(request):
    with jax.enable_x64("64" in request.param):
        yield SUITES[request.param]()


def in_a_kernel(cases, x, y, *tables):
    def body(head_gmem, x_gmem, y_gmem, *refs):
        *tables_gmem, out_gmem = refs
        blocks = [plgpu.load(ref, layout=WGMMA, optimized=False) for ref in (x_gmem, y_gmem)]
        for i, (function, *_) in enumerate(cases.values()):
            out_gmem[i] = block_map(function, blocks, [Index(head_gmem[0], HEADS)], tables_gmem, WGMMA)

    out_type = jax.ShapeDtypeStruct((len(cases), *SHAPE), x.dtype)
    return target.launch(body, name="block_map", out_type=out_type)(jnp.int32([HEAD]), x, y, *tables)


def on_the_cpu(suite, functions):
    def compute(x, y, tables):
        def at(*place):
            return jnp.stack([function(*place, [jnp.int32(HEAD)], [*tables]) for function in functions])

        return jax.vmap(jax.vmap(at, out_axes=1), out_axes=1)(*jnp.indices(SHAPE, jnp.int32), [x, y])

    args = jax.device_put((suite.x, suite.y, suite.tables), jax.local_devices(backend="cpu")[0])
    return jax.jit(compute, compiler_options={"xla_allow_excess_precision": False})(*args)


def assert_as_jax(suite, results):
    expected, wrong = on_the_cpu(suite, [function for function, *_ in suite.cases.values()]), []
    each = zip(suite.cases.items(), np.asarray(results), np.asarray(expected), strict=True)
    for (name, (_, rtol, atol)), got, want in each:
        is_close = np.isclose(got, want, rtol, atol, equal_nan=True) if rtol else got == want
        if not is_close.all():
            x, y, got, want = (a[~is_close][:3] for a in (suite.x, suite.y, got, want))
            wrong.append(f"{name}: {(~is_close).sum()} differ. At {x} and {y} it gives {got}, not {want}.")
    assert not wrong, "\n".join(wrong)


def scalar_graph(suite, function):
    position, element = (jax.ShapeDtypeStruct((), dtype) for dtype in (np.int32, suite.x.dtype))
    args = position, position, [element] * 2, [position], [*suite.tables]
    (output,), captured = expressions.trace(function, *args, keeps_rules=False)
    assert not captured and unsupported(output) is None
    limits = {0: SHAPE[0], 1: SHAPE[1], 4: HEADS}
    return scalarize(output, {expressions.placeholder(i, position): x for i, x in limits.items()})


@pytest.mark.gpu
def test_a_kernel_computes_what_jax_does(suite):
    assert_as_jax(
        suite, jax.jit(functools.partial(in_a_kernel, suite.cases))(suite.x, suite.y, *suite.tables)
    )


@pytest.mark.gpu
def test_a_table_may_have_more_elements_than_an_index_counts():
    def last_rows(row, column, elements, indices, tables):
        return jnp.float32(tables[0][2**16 - 1 + column, row])

    @jax.jit
    def run(x):
        table = jnp.zeros((2**16 + 7, 2**15), jnp.int8).at[-8:, :64].set(x.T.astype(jnp.int8))
        return in_a_kernel({"": [last_rows]}, x, x, table)[0]

    x = spellings().y
    np.testing.assert_array_equal(run(x), x)


@pytest.mark.ptxas
def test_every_function_compiles(suite):
    function = functools.partial(in_a_kernel, suite.cases)
    (kernel,) = xt.testing.compile_for_hopper(function, suite.x, suite.y, *suite.tables)
    assert "st.global" in kernel.ptx


def test_the_functions_use_every_primitive():
    suites = [SUITES[name]() for name in ("floats", "integers", "spellings")]
    graphs = [scalar_graph(suite, function) for suite in suites for function, *_ in suite.cases.values()]
    known = {x for x in (*scalar_ops._OPS, *scalar_ops._RULES) if x == "add_any" or hasattr(lax, f"{x}_p")}
    assert known - {x.name for x in expressions.in_order(graphs)} == set()


def test_unrolling_keeps_the_value_and_loads_within_bounds():
    def scalar(x, *args):
        assert not x.shape
        if x.op == "constant":
            return x.value
        if x.op == "load":
            return filled(args[0], args[1:], fill_value=111, wrap_negative_indices=False)
        if x.op == "convert_element_type":
            return lax.convert_element_type(*args, x.dtype)
        if x.op in ("mul", "add_any", "one_minus_square"):
            return {"mul": lax.mul, "add_any": lax.add, "one_minus_square": lambda y: 1 - y * y}[x.op](*args)
        return getattr(lax, f"{x.op}_p").bind(*args, **x.params)

    def unrolled(graph, *args):
        return expressions.evaluate([graph], jax.tree.leaves(args), scalar)[0]

    suite = spellings()
    graphs = [scalar_graph(suite, function) for function, *_ in suite.cases.values()]
    assert_as_jax(suite, on_the_cpu(suite, [functools.partial(unrolled, graph) for graph in graphs]))


@pytest.mark.parametrize(
    ("name", "clamps"), [("in range", 0), ("one past the end", 1), ("one before the start", 1)]
)
def test_only_an_index_that_may_be_out_of_range_is_clamped(name, clamps):
    suite = spellings()
    graph = scalar_graph(suite, suite.cases[name][0])
    assert sum(x.name == "clamp" for x in expressions.in_order([graph])) == clamps


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x, i, table: jnp.sin(lax.lgamma(x)) + 1, "lgamma"),
        (lambda x, i, table: table[i].sum(), "reduce_sum of [17]"),
        (lambda x, i, table: jnp.sort(table[i, :3])[0], "sort of [3]"),
        (lambda x, i, table: jnp.stack([x, -x])[i], "dynamic_slice of [2]"),
        (lambda x, i, table: lax.while_loop(lambda x: x < 9, jnp.exp, x), "while"),
        (lambda x, i, table: jnp.float32(x.astype(jnp.float8_e4m3fn)), "convert_element_type"),
        (lambda x, i, table: lax.bitcast_convert_type(x, jnp.int8)[0], "bitcast_convert_type of [4]"),
        (lambda x, i, table: table[i, :16].sum(), None),
    ],
)
def test_the_first_primitive_that_a_thread_cannot_compute_is_named(function, name):
    (output,), _ = expressions.trace(function, np.float32(0), np.int32(0), np.zeros((5, 17), np.float32))
    assert unsupported(output) == name
