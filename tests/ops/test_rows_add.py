"""`rows_add` and `embed`, against loops in float64 NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from pallas_kernels.scatter import rows as kernels
from pallas_kernels.scatter import sort
from tests.support.rowwise_checks import on_gpu
from xtrain_jax.ops.embedding import reference

# Half a unit in the last place for the one rounding of 16-bit results, and a few for the wider sums.
TOLERANCE = {"bfloat16": 2**-8 + 1e-5, "float16": 2**-11 + 1e-5, "float32": 1e-5, "float64": 1e-13}
P = jax.P


def added(x, rows, values):
    out = np.array(x, np.float64)
    values = np.broadcast_to(np.asarray(values, np.float64), np.shape(rows) + out.shape[1:])
    for at, row in np.ndenumerate(np.asarray(rows)):
        if -len(out) <= int(row) < len(out):
            out[int(row)] += values[at]
    return out


def looked_up(table, ids, fill=np.nan):
    table = np.asarray(table, np.float64)
    out = np.full(np.shape(ids) + table.shape[1:], fill)
    for at, row in np.ndenumerate(np.asarray(ids)):
        if -len(table) <= int(row) < len(table):
            out[at] = table[int(row)]
    return out


def problem(size, count, width, dtype="float32"):
    """Skewed rows, some negative and some out of range at either end. The dropped values are NaN."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(2 * size + 4)[rng.zipf(1.3, count) % (2 * size + 4)] - size - 2
    rows = np.where(rng.random(count) < 0.4, size // 2, rows).astype(np.int32)
    if rows.size > 2:
        rows.flat[1:3] = size, -size - 1
    values = rng.normal(size=(*rows.shape, width))
    values[(rows >= size) | (rows < -size)] = np.nan
    return rng.normal(size=(size, width)).astype(jnp.dtype(dtype)), rows, values.astype(jnp.dtype(dtype))


def assert_close(got, want, tolerance=None):
    tolerance = tolerance or TOLERANCE[got.dtype.name]
    assert got.shape == want.shape
    assert np.max(np.abs(np.asarray(got, np.float64) - want) / np.maximum(1, np.abs(want))) <= tolerance


def assert_same(got, want):
    np.testing.assert_array_equal(np.asarray(got, np.float64), want, strict=True)


@pytest.mark.must
def test_three_rows_of_a_wide_array_are_added(route):
    rng = np.random.default_rng(0)
    x, values = (rng.uniform(-1, 1, (n, 6144)).astype(np.float32) for n in (7, 3))
    got = xt.rows_add(x, np.array([1, 4, 6]), values)
    assert_close(got, added(x, [1, 4, 6], values), 1e-6)
    assert_same(np.asarray(got)[::5], x[::5].astype(np.float64))


@pytest.mark.must
def test_a_thousand_bfloat16_ones_in_one_row_all_count(route):
    """The interpreter adds only the last 64. From 256 on, a one is lost to a sum in bfloat16."""
    count = 64 if route == "interpret" else 1024
    x, ones = np.full((2048, 4), 1024 - count, jnp.bfloat16), np.ones((count, 4), jnp.bfloat16)
    assert_same(xt.rows_add(x, np.zeros(count, np.int32), ones), added(x, 0, count))


# An odd width with many groups to a block, a ragged last strip, a single column, and whole strips.
@pytest.mark.parametrize(
    ("dtype", "width"), [("bfloat16", 3), ("float16", 132), on_gpu("float32", 1), on_gpu("float64", 256)]
)
def test_skewed_negative_and_dropped_rows(route, dtype, width):
    with jax.enable_x64(dtype == "float64"):
        x, rows, values = problem(9, 45, width, dtype)
        got = xt.rows_add(x, rows, values)
        assert got.dtype == dtype
        assert_close(got, added(x, rows, values))
        assert_same(xt.embed(x, rows), looked_up(x, rows))


def test_a_segment_longer_than_one_iteration_of_the_fix_up(kernel_route, monkeypatch):
    monkeypatch.setattr(kernels, "FIXUP_DEPTH", 1)  # four chunks an iteration, of the seven here
    monkeypatch.setattr(kernels, "BLOCKS_PER_SM", 1)  # so that an interpreted block examines three
    x, rows, values = problem(5, 100, 128)
    rows[10:], values[10:] = 3, np.nan_to_num(values[10:])
    with target.assume(target.INTERPRETER if kernel_route == "interpret" else None):
        assert_close(jax.jit(kernels.rows_add)(x, rows, values), added(x, rows, values))


def test_the_zeros_of_a_tables_gradient_reach_its_last_element(kernel_route):
    with target.assume(target.INTERPRETER if kernel_route == "interpret" else None):
        zeros, _ = jax.jit(kernels.zeros, static_argnums=(0, 1))((37, 7), jnp.bfloat16, np.int32([0]))
    assert_same(zeros, np.zeros((37, 7)))


def test_an_infinity_stays_in_its_own_row(route):
    x, rows, values = problem(9, 45, 1)
    values[0] = np.inf
    rows[0] = 2
    np.testing.assert_allclose(xt.rows_add(x, rows, values), added(x, rows, values), rtol=1e-5, atol=1e-5)


def test_each_is_the_others_gradient(route):
    x, rows, values = problem(9, (5, 60 if route == "xla" else 9), 2, "bfloat16")

    @jax.jit
    def gradients():
        (by_table,) = jax.vjp(lambda table: xt.embed(table, rows), x)[1](values)
        return by_table, *jax.vjp(lambda x, v: xt.rows_add(x, rows, v), x, values)[1](x)

    by_table, by_x, by_values = gradients()
    assert_close(by_table, added(np.zeros(x.shape), rows, values))
    assert_same(by_x, x.astype(np.float64))
    assert_same(by_values, looked_up(x, rows, fill=0.0))


@pytest.mark.parametrize("dtypes", [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_the_result_has_the_dtype_of_x_and_values_are_not_rounded_first(route, dtypes):
    x, values = np.ones((2, 1), jnp.dtype(dtypes[0])), np.array([[257.0], [-256.0]], jnp.dtype(dtypes[1]))
    got = xt.rows_add(x, np.array([1, 1]), values)
    assert got.dtype == x.dtype
    assert_same(got, added(x, [1, 1], values))


def test_values_broadcast_and_rows_have_any_rank():
    x = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    for rows, values in [(2, 1), ([[0, 0], [3, -1]], np.arange(3.0)), ([1, 1], 0.5)]:
        assert_same(xt.rows_add(x, np.array(rows), values), added(x, rows, values))
        assert_same(xt.embed(x, np.array(rows)), looked_up(x, rows))


@pytest.mark.parametrize(
    ("dtype", "ids"),
    [
        ("int64", [2**32 + 1, -(2**32), -1]),
        ("uint32", [2**32 - 1, 1]),
        ("int8", [-128, 127]),
        ("uint8", [255]),
    ],
)
def test_no_id_wraps_around_in_a_cast(x64, dtype, ids):
    table, ids = np.arange(200.0), np.array(ids, dtype)
    assert_same(xt.embed(table, ids), looked_up(table, ids))
    assert_same(xt.rows_add(table, ids, 1), added(table, ids, 1))


@pytest.mark.parametrize(("size", "count", "width"), [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_axes(route, size, count, width):
    x, rows = np.ones((size, width), np.float32), np.zeros(count, np.int32)
    assert_same(xt.rows_add(x, rows, 1.0), np.ones((size, width)))
    assert_same(xt.embed(x, rows), looked_up(x, rows))


def test_mapped_tables_keep_their_rows_apart():
    tables, ids = np.arange(12, dtype=np.float32).reshape(2, 3, 2), np.array([3, -1, -4, 0])
    assert_same(jax.vmap(xt.embed, (0, None))(tables, ids), np.stack([looked_up(t, ids) for t in tables]))
    got = jax.vmap(xt.rows_add, (0, None, None))(tables, ids, 1.0)
    assert_same(got, np.stack([added(t, ids, 1.0) for t in tables]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xt.embed(jnp.ones((3, 2)), jnp.ones(2)), "ids must be integers; got float32"),
        (lambda: xt.embed(jnp.ones((3, 2), jnp.int32), 0), "table of int32"),
        (lambda: xt.rows_add(jnp.ones(()), 0, 1.0), "x must have an axis of rows"),
        (lambda: xt.rows_add(jnp.ones(3), jnp.ones(3, bool), 1.0), "rows must be integers; got bool"),
        (lambda: xt.rows_add(jnp.ones(3), 0, 1j), "values of complex64"),
        (lambda: xt.rows_add(jnp.ones((3, 2)), jnp.arange(4), jnp.ones((3, 2))), r"\(4, 2\); got \(3, 2\)"),
        (lambda: jax.eval_shape(xt.embed, jax.ShapeDtypeStruct((2**31,), "float16"), 0), "jax_enable_x64"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_donated_array_is_not_copied(dtype):
    x, rows, values = (
        jax.ShapeDtypeStruct(*a) for a in [((4096, 128), dtype), ((8,), "int32"), ((8, 128), dtype)]
    )
    memory = jax.jit(xt.rows_add, donate_argnums=0).lower(x, rows, values).compile().memory_analysis()
    assert memory.alias_size_in_bytes == x.size * x.dtype.itemsize
    assert memory.temp_size_in_bytes < x.size


def test_the_reference_for_gpus():
    x, rows, values = problem(9, 45, 3)
    x = x.astype(jnp.bfloat16)
    assert_close(jax.jit(reference.add_sorted)(x, rows, values), added(x, rows, values))


def check_sort(kernel_route, size, count):
    rows = np.random.default_rng(0).integers(-size - 3, size + 3, count, np.int32)
    with target.assume(target.INTERPRETER if kernel_route == "interpret" else None):
        keys, order = jax.jit(lambda rows: sort.sort_rows(rows, size, rows))(rows)
    want = np.where((rows >= -size) & (rows < size), rows % size, size)
    np.testing.assert_array_equal(order, np.argsort(want, kind="stable"))
    np.testing.assert_array_equal(keys, np.sort(want))


@pytest.mark.parametrize(
    ("size", "count"),
    [
        pytest.param(5, 7, id="one short tile"),
        pytest.param(2**30, 50, id="a table too long to share 32 bits with the positions"),
        pytest.param(40, 1025, id="the fewest keys that are merged", marks=pytest.mark.slow_interpreted),
        on_gpu(151936, 2**16, id="the most keys"),
    ],
)
def test_the_sort_is_stable(kernel_route, size, count):
    check_sort(kernel_route, size, count)


def test_the_merge_of_two_tiles_is_stable(kernel_route, monkeypatch):
    monkeypatch.setattr(sort, "ONE_TILE", 128)
    check_sort(kernel_route, 40, 129)


def cpu_mesh(kind):
    kinds = (jax.sharding.AxisType[kind],) * 2
    return jax.make_mesh((2, 2), ("data", "model"), kinds, devices=jax.devices("cpu")[:4])


def run_sharded(function, mesh, args, specs):
    """The outputs, and whether anything was gathered on the way."""
    args = [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(args, specs, strict=True)]
    compiled = jax.jit(function).lower(*args).compile()
    return compiled(*args), bool(re.search("all-gather|all-to-all", compiled.as_text()))


@pytest.mark.parametrize(
    ("kind", "table", "ids", "gathers"),
    [
        ("Explicit", P(None, None), P("data", "model"), False),
        ("Explicit", P(None, "model"), P("data", None), False),
        ("Explicit", P("model", None), P("data", None), False),
        ("Explicit", P("data", "model"), P(None, None), False),
        ("Explicit", P("data", None), P("data", None), True),
        ("Auto", P(None, None), P("data", None), False),
    ],
    ids=str,
)
def test_sharded_arguments_are_gathered_only_if_they_clash(kind, table, ids, gathers):
    args = x, rows, values = problem(10, (4, 6), 4)

    def everything(x, rows, values):
        found, pull_back = jax.vjp(lambda x: xt.embed(x, rows), x)
        return xt.rows_add(x, rows, values), found, *pull_back(values)

    with xt.implementation("xla"):
        specs = (table, ids, P(*ids, table[1]))
        (total, found, gradient), gathered = run_sharded(everything, cpu_mesh(kind), args, specs)
    assert gathered == gathers
    assert_close(total, added(x, rows, values))
    assert_same(found, looked_up(x, rows))
    assert_close(gradient, added(np.zeros(x.shape), rows, values))


def test_a_few_ids_move_rather_than_the_table_that_they_clash_with():
    table, ids, _ = problem(64, 6, 4)
    shardings = [jax.NamedSharding(cpu_mesh("Explicit"), P("data"))] * 2
    with xt.implementation("xla"):
        args = jax.device_put([table, ids], shardings)
        compiled = xt.embed.lower(*args).compile()
    assert "f32[64,4]" not in compiled.as_text()
    found = compiled(*args)
    assert found.sharding.spec == P("data", None)
    assert_same(found, looked_up(table, ids))


def test_the_devices_parts_of_a_bfloat16_gradient_are_summed_in_float32():
    def gradient(table, ids, cotangent):
        return jax.vjp(lambda table: xt.embed(table, ids), table)[1](cotangent)[0]

    args = np.zeros(3, jnp.bfloat16), np.zeros(4, np.int32), np.array([256, 1, -256, 0], jnp.bfloat16)
    with xt.implementation("xla"):
        got, gathered = run_sharded(gradient, cpu_mesh("Explicit"), args, (P(), P("data"), P("data")))
    assert not gathered
    assert_same(got, np.array([1.0, 0.0, 0.0]))


def test_a_sharded_batch_of_tables_is_not_gathered():
    x, rows, values = problem(5, (2, 6), 3)
    args = np.stack([x, -x]), rows, values
    with xt.implementation("xla"):
        got, gathered = run_sharded(jax.vmap(xt.rows_add), cpu_mesh("Explicit"), args, [P("data")] * 3)
    assert not gathered
    assert_close(got, np.stack(list(map(added, *args))))


def test_the_reference_for_gpus_gathers_nothing_over_auto_axes():
    args, specs = problem(9, 24, 3), (P(), P("data"), P("data"))
    got, gathered = run_sharded(reference.add_by_device, cpu_mesh("Auto"), args, specs)
    assert not gathered
    assert_close(got, added(*args))


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("arch", "dtype", "count", "width"),
    [
        ("sm_80", "bfloat16", 300, 1),
        ("sm_89", "float16", 7, 131),
        ("sm_90", "float32", 16384, 1024),
        ("sm_90", "float64", 2**20, 6),
        ("sm_100", "bfloat16", 65536, 576),
        ("sm_120", "float32", 1000, 64),
    ],
)
def test_the_kernels_lower(arch, dtype, count, width):
    def both(table, ids):
        found, pull_back = jax.vjp(lambda table: xt.embed(table, ids), table)
        return pull_back(found)

    with xt.implementation("pallas"), jax.enable_x64(dtype == "float64"):
        specs = jax.ShapeDtypeStruct((50257, width), dtype), jax.ShapeDtypeStruct((count,), "int32")
        text = xt.testing.lower_for_hopper(both, *specs, arch=arch).as_text()
    assert "stablehlo.scatter" not in text and "stablehlo.gather" not in text


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("setting", "count", "width", "dtype"),
    [
        ("xla", 4096, 128, "bfloat16"),
        pytest.param("pallas", 16384, 1024, "bfloat16", marks=pytest.mark.must),
        ("pallas", 16385, 576, "float16"),
        pytest.param("pallas", 5001, 131, "float64", marks=pytest.mark.must),
        ("pallas", 3_000_000, 1, "float32"),
    ],
)
def test_real_sizes_are_right_and_repeat_to_the_bit(setting, count, width, dtype):
    with xt.implementation(setting), jax.enable_x64(dtype == "float64"):
        x, rows, values = problem(10007, count, width, dtype)
        kept = (rows >= -len(x)) & (rows < len(x))
        want = x.astype(np.float64)
        np.add.at(want, rows[kept], values[kept].astype(np.float64))
        args = jax.device_put((x, rows, values))
        got = xt.rows_add(*args)
        # The error of a long sum follows the size of its terms, however much they cancel.
        scale = np.sqrt(np.bincount(rows[kept] % len(x), minlength=len(x)) + 1.0)[:, None]
        assert_close(np.asarray(got, np.float64) / scale, want / scale, TOLERANCE[dtype])
        assert all(np.array_equal(xt.rows_add(*args), got) for _ in range(3))
        assert_same(np.asarray(xt.embed(*args[:2]))[-4096:], looked_up(x, rows[-4096:]))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 576), ("float32", 131)])
def test_a_large_tables_gradient_is_zero_in_the_rows_that_were_not_read(kernel_route, dtype, width):
    x, rows, values = problem(10007, 300, width, dtype)
    gradient = jax.jit(lambda x, values: jax.vjp(lambda x: xt.embed(x, rows), x)[1](values)[0])
    x, values = jax.device_put((x, values))
    (x + 1).block_until_ready().delete()  # so that the next free memory is not zeros already
    assert_close(gradient(x, values), added(np.zeros(x.shape), rows, values))


@pytest.mark.gpu
def test_a_slice_may_start_at_any_address(kernel_route):
    table, ids, _ = problem(9, 65, 128)
    assert_same(jax.jit(lambda table, ids: xt.embed(table, ids[1:]))(table, ids), looked_up(table, ids[1:]))


@pytest.mark.gpu
def test_a_result_may_be_put_at_any_address(kernel_route):
    table, ids, _ = problem(9, 64, 128)

    def after_a_zero(table, ids):
        return jax.lax.dynamic_update_slice(
            jnp.zeros(64 * 128 + 1, table.dtype), xt.embed(table, ids).ravel(), [1]
        )

    assert_same(jax.jit(after_a_zero)(table, ids)[1:], looked_up(table, ids).ravel())


@pytest.mark.gpu
@pytest.mark.must
def test_offsets_do_not_wrap_past_two_to_the_31(kernel_route):
    size = 2**23 + 16

    @jax.jit
    def there_and_back(rows):
        x = xt.rows_add(jnp.zeros((size, 256), jnp.bfloat16), rows, 1.0)
        return xt.embed(x, rows), x[-1], x[:32]

    found, last, first = there_and_back(np.array([size - 1, -1]))
    assert_same(found, np.full((2, 256), 2.0))
    assert_same(last, np.full(256, 2.0))
    assert_same(first, np.zeros((32, 256)))
