"""`xt.linear_cross_entropy`. In bfloat16 its kernels are the fused ones, and otherwise those of `matmul`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import xtrain_jax as xt
from pallas_kernels import target

BF16 = jnp.bfloat16
CLASSES = np.eye(3, dtype=BF16)  # as a table, it makes `x` the logits
# Two chunks, one padded, of over 64 rows. The vocabulary ends inside a tile, and TMA takes no row as it is.
SMALL, SMALL_OPTIONS = (131, 20, 67), dict(z_loss=0.01, chunk_tokens=66)


def draw(tokens, d, vocab, dtype=BF16, spread=2.0):
    """`x`, the table, the labels and the weights. The logits have a deviation of `spread`."""
    rng = np.random.default_rng(0)
    x, table = rng.normal(size=(tokens, d)), rng.normal(size=(vocab, d)) * spread / d**0.5
    labels = rng.integers(vocab, size=tokens, dtype=np.int32)
    labels[:3] = vocab - 1, -100, 0
    return x.astype(dtype), table.astype(dtype), labels, rng.uniform(0.5, 1.5, tokens).astype(np.float32)


def textbook(x, table, labels, *, weights, reduction="mean", z_loss=0.0, transpose_table=False, **_):
    logits = x @ (table if transpose_table else table.T)
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    target_log_p = jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.maximum(labels, 0)[:, None], 1)[:, 0]
    weights = weights * (labels >= 0)
    losses = weights * (z_loss * jax.nn.logsumexp(logits, 1) ** 2 - target_log_p)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]


@functools.cache
def program(function, **options):
    """From the arguments and a cotangent, to the loss and the gradients of `x`, the table and the weights."""

    def run(x, table, labels, weights, cotangent):
        value, pull = jax.vjp(lambda x, t, w: function(x, t, labels, weights=w, **options), x, table, weights)
        return value, *pull(jnp.broadcast_to(cotangent, value.shape).astype(value.dtype))

    return jax.jit(run)


def ours(*args, cotangent=1.0, **options):
    results = program(xt.linear_cross_entropy, **options)(*args, np.float32(cotangent))
    return [np.asarray(y, np.float64) for y in results]


def exact(x, table, labels, weights, cotangent=1.0, **options):
    with jax.enable_x64():
        wide = (np.asarray(y, np.float64) for y in (x, table, weights, cotangent))
        return jax.device_get(program(textbook, **options)(next(wide), next(wide), labels, *wide))


def error(got, want, axis=None):
    return np.linalg.norm(np.asarray(got, np.float64) - want, axis=axis) / np.linalg.norm(want, axis=axis)


def assert_as_exact_as_plain_jax(got, args, cotangent=1.0, **options):
    """Twice the error of the textbook form in the same dtype, or else a few roundings to float32."""
    with jax.default_matmul_precision("highest"):
        plain = program(textbook, **options)(*args, np.float32(cotangent))
    names = ("loss", "x", "table", "weights")
    for name, mine, theirs, want in zip(names, got, plain, exact(*args, cotangent, **options), strict=True):
        assert error(mine, want) <= max(2 * error(theirs, want), 1e-6), name


@pytest.mark.usefixtures("kernel_arch")
@pytest.mark.also_interpreted("sm_80")
def test_a_weighted_mean_with_z_loss_is_right_with_nan_in_ignored_rows(route):
    x, table, labels, weights = args = draw(*SMALL)
    x, weights = np.where((labels < 0)[:, None], BF16(np.nan), x), np.where(labels < 0, np.nan, weights)
    got = ours(x, table, labels, weights, cotangent=-0.3, **SMALL_OPTIONS)
    assert_as_exact_as_plain_jax(got, args, -0.3, **SMALL_OPTIONS)


@pytest.mark.must
@pytest.mark.usefixtures("kernel_arch")
@pytest.mark.also_interpreted("sm_80")
def test_losses_in_the_hundreds_are_right_beside_ordinary_ones(route):
    """Their exponentials overflow under the first shift that is tried. Only the second chunk has any."""
    x, table, labels, weights = draw(*SMALL)
    x[67::2] *= BF16(64)
    got, want = (f(x, table, labels, weights, **SMALL_OPTIONS) for f in (ours, exact))
    assert want[0] > 100 and error(got[0], want[0]) < 1e-5
    counted = labels >= 0
    assert error(got[1][counted], want[1][counted], axis=1).max() < 2**-7 and error(got[2], want[2]) < 2**-7


@pytest.mark.must
@pytest.mark.usefixtures("kernel_arch")
@pytest.mark.also_interpreted("sm_80")
def test_the_loss_alone_is_right(kernel_route):
    x, table, labels, weights = args = draw(*SMALL)
    got = xt.linear_cross_entropy(x, table, labels, weights=weights, **SMALL_OPTIONS)
    assert error(got, exact(*args, **SMALL_OPTIONS)[0]) < 1e-5


def test_with_every_label_ignored_the_loss_and_gradients_are_zero(route):
    x, table, labels, weights = draw(*SMALL)
    assert not any(y.any() for y in ours(x, table, np.full_like(labels, -100), weights, **SMALL_OPTIONS))


def each_token(logits, labels, cotangent):
    """The losses and the logits' gradients."""
    args = np.asarray(logits, BF16), CLASSES, np.int32(labels), np.ones(len(labels), np.float32)
    return ours(*args, cotangent=cotangent, reduction="none", transpose_table=True)[:2]


@pytest.mark.usefixtures("kernel_arch")
def test_each_token_has_its_own_cotangent_and_no_gradient_is_too_small(route):
    logits = [[0, 0, 0], [0, 0, 0], [30, 0, -30], [0, 0, 0], [-200, 0, 0]]
    losses, d_logits = each_token(logits, [0, 1, 0, 2, 0], [0, 2, 1, 3e-20, 1])
    np.testing.assert_allclose(losses, [np.log(3)] * 2 + [np.exp(-30), np.log(3), 200 + np.log(2)], rtol=1e-5)
    sure = [-np.exp(-30), np.exp(-30), np.exp(-60)]
    want = [[0, 0, 0], [2 / 3, -4 / 3, 2 / 3], sure, [1e-20, 1e-20, -2e-20], [-1, 0.5, 0.5]]
    np.testing.assert_allclose(d_logits, want, rtol=2**-7)


@pytest.mark.parametrize("options", [{}, dict(soft_cap=5.0, transpose_table=True)], ids=["plain", "capped"])
def test_under_a_frozen_table_the_forward_pass_makes_each_tokens_gradient(route, options):
    x, table, labels, cotangents = draw(40, 16, 67)
    x[5] = 8 * table[labels[5]]  # a token that the model is sure of
    table = table.T if options else table

    def gradient(x, table, trained):
        def loss(x, table):
            each = xt.linear_cross_entropy(x, table, labels, reduction="none", z_loss=0.01, **options)
            return (each * cotangents).sum()

        return np.asarray(jax.jit(jax.grad(loss, trained))(x, table)[0], np.float64)

    with jax.enable_x64(), xt.implementation("xla"):
        want = gradient(x.astype(np.float64), table.astype(np.float64), (0, 1))
    got, counted = gradient(x, table, (0,)), labels >= 0
    assert error(got[counted], want[counted], axis=1).max() < 1e-2 and not got[~counted].any()


def test_a_token_far_ahead_under_scaled_logits_and_a_frozen_table_has_no_gradient(route):
    x, table, labels, _ = draw(40, 16, 67)
    labels = np.maximum(labels, 0)
    x[5] = 64 * table[labels[5]]

    def loss(x):
        logits = 10 * jnp.matmul(x, table.T, preferred_element_type=jnp.float32)
        return jnp.sqrt(1 + optax.softmax_cross_entropy_with_integer_labels(logits, labels)).sum()

    assert "linear_cross_entropy" in str(xt.explain(xt.accelerate(loss), x)) or route == "xla"
    got = np.float32(jax.jit(jax.grad(xt.accelerate(loss)))(x))
    assert np.isfinite(got).all() and not got[5].any() and got[6].any()


def test_an_ignored_token_has_no_gradient_whatever_its_cotangent(route):
    """As under `sqrt(losses)`, whose slope at an ignored token's 0 is infinite."""
    args = np.zeros((5, 3), BF16), CLASSES, np.int32([0, 0, 0, -100, -100]), np.ones(5, np.float32)
    options = dict(reduction="none", transpose_table=True)
    got, want = (ours(*args, cotangent=[1, 1, 1, *last], **options) for last in ([np.inf, np.nan], [0, 0]))
    assert all(np.array_equal(*pair) for pair in zip(got, want, strict=True))


@pytest.mark.usefixtures("kernel_arch")
def test_a_label_out_of_range_gives_nan_and_low_or_high_logits_do_no_harm(route):
    """Were the columns past the vocabulary counted, their logits of 0 would outweigh those of −5."""
    losses, _ = each_token(np.outer([-5, 1e4, -1e4, 0, 0], [1, 1, 1]), [2, 0, 1, 3, -1], np.ones(5))
    np.testing.assert_allclose(losses, [np.log(3)] * 3 + [np.nan] * 2, rtol=1e-6)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_float64_is_exact_in_chunks(x64, reduction):
    x, table, labels, weights = draw(*SMALL, np.float64)
    args, options = (x, table.T, labels, np.float64(weights)), dict(reduction=reduction, transpose_table=True)
    for got, want in zip(*(f(*args, **options, **SMALL_OPTIONS) for f in (ours, exact)), strict=True):
        assert error(got, want) < 1e-13


def test_float16_gradients_survive_until_the_loss_scale_reaches_them():
    x, table, labels, weights = draw(*SMALL, np.float16)
    args, options = (x, table, labels, weights * 2**-30), dict(cotangent=2.0**30, reduction="sum")
    for got, want in zip(ours(*args, **options), exact(*args, **options), strict=True):
        assert error(got, want) < 2**-10


def test_many_chunks_are_summed_in_float32():
    """Each adds the same to the table's gradient, so a total in bfloat16 would stall at 256 of them."""
    args = np.ones((1024, 1), BF16), np.zeros((2, 1), BF16), np.zeros(1024, np.int32), np.ones(1024, "f")
    assert ours(*args, reduction="sum", chunk_tokens=1)[2].tolist() == [[-512], [512]]


def test_the_sum_is_linear_in_the_weights_and_can_be_transposed():
    loss = functools.partial(xt.linear_cross_entropy, np.zeros((2, 3), "f"), CLASSES, np.int32([1, -100]))
    transposed = jax.linear_transpose(lambda w: loss(weights=w, reduction="sum"), np.ones(2, "f"))
    np.testing.assert_allclose(transposed(np.float32(2))[0], [2 * np.log(3), 0], rtol=1e-6)


def test_a_quantised_head_is_as_its_weights():
    x, table, labels, _ = draw(*SMALL, np.float32)
    head = xt.quantize(table.T, bits=8, group_size=None)
    step = jax.jit(jax.value_and_grad(functools.partial(xt.linear_cross_entropy, transpose_table=True)))
    want = exact(x, head.dequantize().T, labels, np.ones(len(x)))
    assert all(error(*pair) < 1e-5 for pair in zip(step(x, head, labels), want, strict=False))


def test_the_ignore_index_and_the_vocabulary_do_not_wrap_onto_a_byte():
    loss = xt.linear_cross_entropy(np.zeros((1, 2), "f"), np.zeros((300, 2), "f"), np.uint8([156]))
    assert float(loss) == pytest.approx(np.log(300))


def specs(tokens, d, vocab, dtype=BF16):
    shapes = [((tokens, d), dtype), ((vocab, d), dtype), ((tokens,), jnp.int32)]
    return [jax.ShapeDtypeStruct(*shape) for shape in shapes]


def summed(x, table, labels, **options):
    return xt.linear_cross_entropy(x, table, labels, **options).sum()


def mapped(x, table, labels):
    return jax.vmap(summed, (0, None, 0))(x.reshape(8, -1, x.shape[1]), table, labels.reshape(8, -1)).sum()


@pytest.mark.parametrize(
    ("function", "gemms"),
    [
        (summed, 1),
        (jax.value_and_grad(summed), 2),
        (jax.value_and_grad(summed, 1), 2),
        (jax.value_and_grad(summed, (0, 1)), 3),
        (jax.value_and_grad(functools.partial(summed, reduction="none"), (0, 1)), 4),
        (jax.value_and_grad(functools.partial(summed, reduction="none")), 2),
        (jax.value_and_grad(mapped, (0, 1)), 4),
    ],
    ids=["loss", "x", "table", "both", "each token", "each token with a frozen table", "vmap"],
)
def test_xla_makes_only_the_gemms_that_are_needed_and_never_all_logits(function, gemms):
    tokens, _, vocab = sizes = 65536, 64, 8192  # so many that cuBLAS's workspace is nothing beside them
    with xt.implementation("xla"):
        lowered = jax.jit(function).lower(*specs(*sizes))
    assert lowered.as_text().count("dot_general") == gemms
    assert lowered.compile().memory_analysis().temp_size_in_bytes < tokens * vocab  # a byte for each logit


@pytest.mark.lowering
@pytest.mark.parametrize(("wanted", "transposed"), [((0, 1), True), ((0,), False)])
def test_the_kernels_are_one_for_each_gemm_and_read_the_table_as_it_lies(wanted, transposed):
    x, table, labels = specs(16384, 1024, 151936)
    table = table.update(shape=table.shape[:: -1 if transposed else 1])
    step = jax.value_and_grad(functools.partial(xt.linear_cross_entropy, transpose_table=transposed), wanted)
    text = xt.testing.lower_for_hopper(step, x, table, labels).as_text()
    assert text.count("custom_call @mosaic_gpu") == 1 + len(wanted)
    assert not [line for line in text.splitlines() if "stablehlo.transpose" in line and "151936" in line]


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices, as the CPU has here")
@pytest.mark.parametrize(
    ("axis_type", "table_axis"),
    [
        (jax.sharding.AxisType.Explicit, "model"),
        (jax.sharding.AxisType.Explicit, "data"),
        (jax.sharding.AxisType.Auto, "model"),
    ],
)
def test_chunks_of_split_tokens_and_classes_are_right_and_gather_no_activations(axis_type, table_axis):
    args = draw(136, 20, 66, np.float32)
    step = program(xt.linear_cross_entropy, **SMALL_OPTIONS)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)):
        placed = jax.device_put(args, tuple(jax.P(axis) for axis in ("data", table_axis, "data", "data")))
        compiled = step.lower(*placed, np.float32(1)).compile()
        got = compiled(*placed, np.float32(1))
    assert all(error(*pair) < 1e-5 for pair in zip(got, exact(*args, **SMALL_OPTIONS), strict=True))
    assert compiled.as_text().count(" all-gather(") == (table_axis == "data")  # the table, as `jnp` would


def test_explain_shows_where_the_gradients_are_made():
    with target.assume(target.H100):
        entries = xt.explain(jax.grad(xt.linear_cross_entropy), *specs(4096, 512, 32000))
    shown = ("linear_cross_entropy with gradients", "bfloat16[4096, 512] @ bfloat16[32000, 512]ᵀ", "pallas")
    assert [entry[:3] for entry in entries] == [shown]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            dict(table=np.ones((20, 67))),
            r"table \[vocab, d\]; got \[131, 20\] and \[20, 67\]. Pass transpose",
        ),
        (dict(transpose_table=True), r"table \[d, vocab\]; got \[131, 20\] and \[67, 20\]"),
        (dict(table=np.ones((0, 20))), r"at least one class; got \[0, 20\]"),
        (dict(labels=np.ones(3, int)), r"labels .* \[131\]; got int32\[3\]"),
        (dict(labels=np.ones(131)), "labels must be integers"),
        (dict(weights=np.ones(67)), r"weights .* \[131\]; got \[67\]"),
        (dict(reduction="max"), "reduction must be one of 'mean', 'sum', 'none'; got 'max'"),
        (dict(chunk_tokens=0), "chunk_tokens must be a positive int"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        xt.linear_cross_entropy(**dict(zip(("x", "table", "labels"), draw(*SMALL), strict=False)) | change)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "dtype", "spread", "options"),
    [
        ((4096, 576, 49152), BF16, 0.5, {}),
        pytest.param(
            (3001, 768, 50257),
            BF16,
            3,
            dict(z_loss=1e-4, chunk_tokens=1024, transpose_table=True),
            marks=pytest.mark.must,
        ),
        ((2500, 1024, 32003), BF16, 3, dict(reduction="none", z_loss=1e-4)),
        ((1500, 100, 9000), BF16, 30, dict(reduction="sum", chunk_tokens=512)),
        ((20000, 256, 256), BF16, 1, dict(chunk_tokens=8192)),
        ((7, 512, 32000), BF16, 1, {}),
        ((1000, 256, 8000), np.float16, 2, dict(reduction="sum")),
        ((1000, 256, 8000), np.float32, 2, {}),
    ],
)
def test_real_sizes_are_right_and_repeatable(kernel_route, kernel_arch, sizes, dtype, spread, options):
    if kernel_arch != "sm_90" and dtype != BF16:
        pytest.skip("only Hopper has kernels for it")
    x, table, labels, weights = draw(*sizes, dtype, spread)
    weights = weights if options else np.ones_like(weights)  # which spares plain JAX a rounding
    args = x, table.T if options.get("transpose_table") else table, labels, weights
    cotangent = np.random.default_rng(1).normal(size=len(x)) if options.get("reduction") == "none" else 1
    got, again = (ours(*args, cotangent=cotangent, **options) for _ in range(2))
    assert all(np.array_equal(*pair) for pair in zip(got, again, strict=True))
    assert_as_exact_as_plain_jax(got, args, cotangent, **options)


@pytest.mark.gpu
def test_a_chunk_may_have_more_than_2_to_the_31_logits(kernel_route):
    x, table, labels, weights = last = draw(16, 64, 2**17)
    x, labels, weights = (
        np.concatenate([np.full((2**14, *y.shape[1:]), fill, y.dtype), y])
        for y, fill in [(x, 1), (labels, -100), (weights, 1)]
    )
    loss, dx, d_table, d_weights = ours(x, table, labels, weights, chunk_tokens=len(x))
    assert_as_exact_as_plain_jax([loss, dx[-16:], d_table, d_weights[-16:]], last)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes", [(0, 8, 5), (4, 0, 5), (4, 1, 1), (3, 1, 257), (129, 257, 2), (1025, 31, 4099)]
)
@pytest.mark.usefixtures("kernel_arch")
def test_any_shape(kernel_route, sizes):
    x, table, labels, weights = draw(max(sizes[0], 3), max(sizes[1], 1), sizes[2])
    args = x[: sizes[0], : sizes[1]], table[:, : sizes[1]], labels[: sizes[0]], weights[: sizes[0]]
    options = dict(reduction="sum", z_loss=0.01, chunk_tokens=sizes[0] // 3 + 1)
    for got, want in zip(ours(*args, **options), exact(*args, **options), strict=True):
        np.testing.assert_allclose(got, want, atol=2**-7 * np.abs(want).max(initial=0))


@pytest.mark.gpu
@pytest.mark.usefixtures("kernel_arch")
def test_the_fused_kernels_compose_with_scan_checkpoint_and_vmap(kernel_route):
    def composed(function):
        def loss(x, table, labels, *, weights, chunk_tokens):
            def one(x, labels, weights):
                return function(x, table, labels, weights=weights, chunk_tokens=chunk_tokens)

            def step(total, part):
                return total + jax.checkpoint(one)(*(y[0] for y in part)) * jax.vmap(one)(*part).prod(), None

            parts = [y.reshape(2, 2, -1, *y.shape[1:]) for y in (x, labels, weights)]
            return jax.lax.scan(step, 0.0, parts)[0]

        return loss

    args = draw(800, 64, 1000)
    got = program(composed(xt.linear_cross_entropy), chunk_tokens=128)(*args, np.float32(1))
    wide = (y.astype(np.float32) if y.dtype == BF16 else y for y in args)
    with jax.default_matmul_precision("highest"):
        want = program(composed(textbook), chunk_tokens=128)(*wide, np.float32(1))
    assert all(error(*pair) < 2**-7 for pair in zip(got, want, strict=True))
