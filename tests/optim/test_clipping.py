"""The global norm and clipping against float64 NumPy and optax."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xtrain_jax as xt
from xtrain_jax.optim import multi_tensor


def tree_of(shapes, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return [jnp.asarray(rng.normal(size=shape).astype(jnp.dtype(dtype))) for shape in shapes]


def exact_norm(tree):
    return np.linalg.norm(np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)]))


def assert_close(got, want, rtol=2e-6):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_allclose(np.asarray(a, np.float64), np.asarray(b, np.float64), rtol=rtol, atol=rtol / 100)


def textbook_clip(tree, max_norm, pre_scale):
    scaled = optax.tree.scale(pre_scale, tree)
    return optax.clip_by_global_norm(max_norm).update(scaled, optax.EmptyState())[0], optax.tree.norm(scaled)


def our_clip(tree, max_norm, pre_scale):
    return xt.clip_by_global_norm(tree, max_norm, pre_scale=pre_scale)


@pytest.mark.parametrize(
    ("dtype", "leaf_bound", "norm_bound"),
    [
        ("bfloat16", 2**-8, 2e-6),
        ("float16", 2**-11, 2e-6),
        ("float32", 2e-6, 2e-6),
        ("float64", 1e-14, 1e-14),
    ],
)
def test_clipping_matches_numpy(route, dtype, leaf_bound, norm_bound):
    with jax.enable_x64(dtype == "float64"):
        tree = {"leaves": tree_of([(), (3,), (0, 2), (8193,), (2, 4100)], dtype), "none": None}
        clipped, norm = xt.clip_by_global_norm(tree, 20.0, pre_scale=0.3)
    assert jax.tree.map(jax.typeof, clipped) == jax.tree.map(jax.typeof, tree)
    assert norm.dtype == ("float64" if dtype == "float64" else "float32")
    assert_close(norm, 0.3 * exact_norm(tree), norm_bound)
    assert_close(
        clipped, [np.asarray(x, np.float64) * 20 / exact_norm(tree) for x in tree["leaves"]], leaf_bound
    )


def test_clipping_matches_optax_above_and_below_the_limit(route):
    tree = tree_of([(2, 2), (3,)])
    for max_norm, pre_scale in [(1.0, 1.0), (100.0, 1.0), (1.0, 0.125), (1.0, -4.0)]:
        assert_close(our_clip(tree, max_norm, pre_scale), textbook_clip(tree, max_norm, pre_scale))


@pytest.mark.must
def test_clipping_neither_divides_by_zero_nor_hides_nan(route):
    assert_close(xt.clip_by_global_norm(jnp.zeros(2), 0.0), (np.zeros(2), 0))
    assert_close(xt.clip_by_global_norm(jnp.array([3.0, 4.0]), 1.0), (np.array([0.6, 0.8]), 5))
    assert_close(xt.clip_by_global_norm(jnp.array([3.0, 4.0]), np.inf), (np.array([3, 4]), 5))
    assert_close(xt.clip_by_global_norm(jnp.array([np.nan, 4.0]), 1.0), (np.full(2, np.nan), np.nan))


def test_pre_scale_comes_before_squaring(route):
    assert_close(our_clip(jnp.array([3e30, 4e30]), 1.0, 1e-30), (np.array([0.6, 0.8]), 5))


def test_mixed_dtypes_are_summed_in_float32(route):
    tree = [jnp.full(400, 300, jnp.float16), jnp.ones(1000, jnp.bfloat16), np.array([3, 4]), 2.0]
    norm = xt.global_norm(tree)
    assert norm.dtype == jnp.float32
    assert_close(norm, exact_norm(tree))
    assert_array_equal(xt.global_norm(tree), norm)


def test_an_empty_tree_has_norm_zero(route):
    assert xt.global_norm(None) == xt.global_norm([jnp.zeros(0)]) == 0
    assert xt.clip_by_global_norm({}, 1.0) == ({}, 0)


def test_leaves_return_to_their_places_from_several_launches(route, monkeypatch):
    monkeypatch.setattr(multi_tensor.MultiTensorOp, "max_leaves", 2)
    tree = tree_of([(8,), (24,), (3,), (8,), (24,)])
    assert [e.calls for e in xt.explain(xt.global_norm, tree)] == [1, 1, 1]
    assert_close(our_clip(tree, 1.0, 1.0), textbook_clip(tree, 1.0, 1.0))


def weighted(clip):
    def loss(tree, max_norm, pre_scale):
        clipped, norm = clip(tree, max_norm, pre_scale)
        return optax.tree.vdot(clipped, tree_of([x.shape for x in tree], seed=1)) + 0.7 * norm

    return loss


def test_gradients_match_the_textbook_and_run_as_kernels(route):
    tree = tree_of([(2, 3), (5,)])
    ours, theirs = (jax.jit(jax.grad(weighted(clip), (0, 1, 2))) for clip in (our_clip, textbook_clip))
    for max_norm in (0.5, 50.0):
        assert_close(ours(tree, max_norm, 0.8), theirs(tree, max_norm, 0.8), rtol=2e-5)
    if route != "xla":
        entries = xt.explain(ours, tree, jnp.float32(1), jnp.float32(1))
        assert {(e.op, e.route) for e in entries} >= {("scale_leaves", route), ("inner_product", route)}


def test_gradients_at_zero_are_finite(route):
    assert_array_equal(jax.grad(xt.global_norm)(jnp.zeros(3)), 0)
    assert_array_equal(jax.grad(lambda x: our_clip(x, 1.0, 0.5)[0].sum())(jnp.zeros(3)), 0.5)


def test_second_derivatives_and_vmap_match_the_textbook(route):
    x, limits = tree_of([(3,)])[0], jnp.array([0.1, 10.0])

    def curvature(clip):
        slope = jax.grad(lambda x, limit: weighted(clip)([x], limit, 0.8))
        return jax.jit(jax.vmap(lambda limit: jax.jvp(lambda x: slope(x, limit), (x,), (x**2,))))(limits)

    assert_close(curvature(our_clip), curvature(textbook_clip), rtol=1e-4)


def test_donated_leaves_are_overwritten(route):
    tree = tree_of([(16,), (3,)])
    before = [x.unsafe_buffer_pointer() for x in tree]
    clipped, _ = jax.jit(xt.clip_by_global_norm, donate_argnums=0)(tree, 1.0)
    assert [x.unsafe_buffer_pointer() for x in clipped] == before


SPECS = [jax.P("x"), jax.P(None, ("x", "y")), jax.P()]
several_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


@several_devices
def test_sharded_leaves_are_clipped_and_differentiated_in_place(route):
    tree, mesh = tree_of([(4, 8)] * 3), jax.make_mesh((2, 2), ("x", "y"))

    def both(clip, tree):
        def loss(tree):
            return sum(jnp.sum(jnp.sin(x)) for x in clip(tree, 3.0, 0.5)[0])

        return clip(tree, 3.0, 0.5), jax.grad(loss)(tree)

    want = jax.jit(both, static_argnums=0)(textbook_clip, tree)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(tree, SPECS)
        program = jax.jit(both, static_argnums=0).lower(our_clip, sharded).compile()
        assert_close(program(sharded), want, rtol=2e-5)
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())


@several_devices
def test_under_shard_map_the_norm_is_local_unless_axes_are_named(route):
    tree, mesh = tree_of([(4, 8)] * 3), jax.make_mesh((2, 2), ("x", "y"))

    @jax.jit
    @jax.shard_map(in_specs=(SPECS,), out_specs=(jax.P("x"), jax.P()))
    def norms(tree):
        return xt.global_norm(tree[0])[None], xt.global_norm(tree, axis_name=("x", "y"))

    @jax.jit
    @jax.shard_map(in_specs=jax.P("x"), out_specs=jax.P(), check_vma=False)
    def unchecked(x):
        return xt.global_norm(x, axis_name="x")

    halves = np.array([exact_norm(half) for half in np.split(tree[0], 2)])
    want = halves, exact_norm(tree), exact_norm(tree[0])
    with jax.set_mesh(mesh):
        sharded = jax.device_put(tree, SPECS)
        assert_close((*norms(sharded), unchecked(sharded[0])), want)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(max_norm=-1.0), ValueError, "max_norm must be at least 0; got -1.0"),
        (dict(max_norm=None), TypeError, "max_norm must be one real number"),
        (dict(pre_scale=np.ones(2)), TypeError, r"pre_scale must be .* got float64\[2\]"),
        (dict(tree={"z": np.ones(2, np.complex64)}), TypeError, r"tree\['z'\] must be a real float array"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        xt.clip_by_global_norm(**dict(tree=[1.0], max_norm=1.0) | arguments)


def test_eight_bit_floats_go_to_xla():
    tree = jnp.array([3, 4], jnp.float8_e4m3fn)
    assert xt.global_norm(tree) == 5
    with xt.implementation("interpret"), pytest.raises(ValueError, match="not float8_e4m3fn"):
        xt.global_norm(tree)


@pytest.mark.gpu
def test_a_large_tree_gives_the_same_bits_every_time(kernel_route):
    tree = tree_of([(1000, 1001), (2048, 1024), (7,)] * 4)
    norms = {float(xt.global_norm(tree)) for _ in range(20)}
    assert len(norms) == 1
    assert_close(norms.pop(), exact_norm(tree))


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("dtype", "arch"),
    [("bfloat16", "sm_90"), ("float16", "sm_80"), ("float32", "sm_120"), ("float64", "sm_90")],
)
def test_the_kernels_and_their_gradients_lower(x64, dtype, arch):
    tree = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(2**16, 2**15 + 8), (8,), (3, 5)]]

    def both(tree, scale):
        outputs, pull_back = jax.vjp(our_clip, tree, scale, scale)
        return outputs, pull_back(outputs)

    with xt.implementation("pallas"):
        xt.testing.lower_for_hopper(both, tree, jnp.float32(1), arch=arch)
