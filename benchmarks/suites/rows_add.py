"""`rows_add` into a donated table, sorting included, and `embed`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import xtrain_jax as xt
from benchmarks.harness.case import Case, Goal, normal, share_of_copy, with_flags

SIZE, COUNT, WIDTH = 49152, 16384, 1024
BATCHES = 15  # of rows and values to a call, which keeps them out of the cache and hides the dispatch
DRAWS = {
    "Zipf": lambda rng, count: rng.zipf(1.2, count) % SIZE,
    "equal": lambda rng, count: np.full(count, rng.integers(SIZE)),
    "distinct": lambda rng, count: rng.permutation(SIZE)[:count],
}


def scatter(x, rows, values):
    return x.at[rows].add(values)


def widened_scatter(x, rows, values):
    return scatter(x.astype(jnp.float32), rows, values.astype(jnp.float32)).astype(x.dtype)


def in_turn(add):
    def run(x, *batches):
        for rows, values in batches:
            x = jax.lax.optimization_barrier(add(x, rows, values))
        return x

    return run


def adding(name, draw, dtype, contestants, *, count=COUNT, width=WIDTH, batches=BATCHES, **options):
    rows = [DRAWS[draw](np.random.default_rng(seed), count).astype(np.int32) for seed in range(batches)]
    changed = np.mean([len(np.unique(one)) for one in rows])

    def inputs():
        values = normal(1, (batches, count, width), dtype)
        return normal(0, (SIZE, width), dtype), *zip(map(jnp.asarray, rows), values, strict=True)

    return Case(
        name,
        inputs,
        {who: in_turn(add) for who, add in contestants.items()},
        tolerance=5e-5 if dtype == "float32" else 2**-8,
        bytes=float(count + 2 * changed) * width * jnp.dtype(dtype).itemsize,
        chained=batches > 1,  # A lone call takes the host longer than the GPU, so there kernels are timed.
        repeats=batches,
        group="Adding and reading rows",
        **options,
    )


def embedding(dtype):
    ids = DRAWS["distinct"](np.random.default_rng(0), 2 * COUNT).astype(np.int32)
    return Case(
        f"embed {len(ids)}×{WIDTH} {dtype}",
        lambda: (normal(0, (SIZE, WIDTH), dtype), jnp.asarray(ids)),
        {"ours": xt.embed, "XLA": functools.partial(jnp.take, axis=0)},
        tolerance=0,
        bytes=2 * len(ids) * WIDTH * jnp.dtype(dtype).itemsize,
        group="Adding and reading rows",
    )


def embedding_gradient(size, count, width):
    ids = (np.random.default_rng(0).zipf(1.2, count) % size).astype(np.int32)

    def gradient(embed):
        return lambda table, ids, cotangent: jax.vjp(lambda table: embed(table, ids), table)[1](cotangent)

    def widened(table, ids):
        return table.astype(jnp.float32)[ids].astype(table.dtype)

    return Case(
        f"embed's gradient, {count} Zipf ids into {size}×{width} bfloat16",
        lambda: (normal(0, (size, width)), jnp.asarray(ids), normal(1, (count, width))),
        {"ours": gradient(xt.embed), "XLA in float32": gradient(widened)},
        tolerance=2**-8,
        bytes=2 * (size + count) * width,
        group="Adding and reading rows",
    )


def name(draw, dtype, count=COUNT):
    return f"rows_add {count}×{WIDTH} {draw} {dtype}"


def cases():
    for dtype, peer in [("float32", {"XLA": scatter}), ("bfloat16", {"XLA in float32": widened_scatter})]:
        for draw in DRAWS:
            yield adding(name(draw, dtype), draw, dtype, {"ours": xt.rows_add, **peer})
    yield embedding("bfloat16")
    yield embedding_gradient(49152, 32768, 576)
    yield embedding_gradient(151936, 16384, 1024)
    for draw in ("equal", "distinct"):
        contestants = {"ours": xt.rows_add, "XLA in float32": widened_scatter}
        yield adding(name(draw, "bfloat16", 1024), draw, "bfloat16", contestants, count=1024, batches=1)
    contestants = {"ours": xt.rows_add, "XLA": scatter}
    yield adding(
        "rows_add 2097152×64 Zipf float32", "Zipf", "float32", contestants, count=2**21, width=64, batches=1
    )
    yield adding(
        name("Zipf", "float32") + ", one call",
        "Zipf",
        "float32",
        {"ours": xt.rows_add, "XLA repeatable": scatter},
        batches=1,
        compilers={"XLA repeatable": with_flags(xla_gpu_deterministic_ops=True)},
    )


def find(rows, *key):
    return next(row for row in rows if row["name"] == name(*key))


def against_float32_scatter(draw, dtype):
    return lambda rows, _: find(rows, "Zipf", "float32")["us"]["XLA"] / find(rows, draw, dtype)["us"]["ours"]


def against_own(draw, other, *key):
    return lambda rows, _: find(rows, other, *key)["us"]["ours"] / find(rows, draw, *key)["us"]["ours"]


def against_copy(dtype):
    return lambda rows, limits: share_of_copy(find(rows, "distinct", dtype), limits)


TARGETS = [
    Goal(f"`rows_add`, {dtype}, {claim}", goal, figure)
    for dtype in ("float32", "bfloat16")
    for claim, goal, figure in [
        ("Zipf rows, against XLA's float32 scatter", 1.3, against_float32_scatter("Zipf", dtype)),
        ("equal rows, against Zipf rows", 1.0, against_own("equal", "Zipf", dtype)),
        ("distinct rows, share of copy bandwidth", 0.75, against_copy(dtype)),
    ]
] + [
    Goal(
        "`rows_add`, 1024 equal rows against distinct",
        1.0,
        against_own("equal", "distinct", "bfloat16", 1024),
    )
]
