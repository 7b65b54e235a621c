"""`moe` against a dense float64 loop over the experts, and the router against its formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import xtrain_jax as xt

gpu, slow = pytest.mark.gpu, pytest.mark.slow_interpreted
# Of the largest magnitude. In 16 bits, a result passes through up to four roundings.
TOLERANCE = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 1e-5}
SMALL = (40, 24, 72, 4, 2)  # tokens, d, f, experts, top_k

ROUTINGS = {
    "even": lambda slot, experts: slot % experts,
    "all to one expert": lambda slot, experts: 0 * slot + 1,
    "some experts empty": lambda slot, experts: np.random.default_rng(1).choice(
        [0, 0, 0, experts - 2], slot.shape
    ),
    "at random": lambda slot, experts: np.random.default_rng(1).integers(experts, size=slot.shape),
}


def draw(routing, tokens, d, f, experts, top_k, dtype="bfloat16"):
    """The arguments, and then a cotangent."""
    random = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return np.asarray(random.standard_normal(shape, np.float32) * np.float32(scale), jnp.dtype(dtype))

    ids = np.int32(ROUTINGS[routing](np.arange(tokens * top_k).reshape(tokens, top_k), experts))
    matrices = [normal(experts, k, n, scale=k**-0.5) for k, n in [(d, f), (d, f), (f, d)]]
    return [normal(tokens, d), ids, random.random(ids.shape, np.float32), *matrices, normal(tokens, d)]


def by_loop(x, ids, weights, *others):
    """Every expert on every token, weighted by 0 where it was not chosen. The result, then its gradients."""
    x, weights, *matrices, dy = (np.float64(a) for a in (x, weights, *others))
    y, dx, dweights, dgate, dup, ddown = (np.zeros_like(a) for a in (x, x, weights, *matrices))
    for e, (w_gate, w_up, w_down) in enumerate(zip(*matrices, strict=True)):
        share, gate, up = (weights * (ids == e)).sum(1, keepdims=True), x @ w_gate, x @ w_up
        sigmoid = 1 / (1 + np.exp(-gate))
        hidden, dhidden = gate * sigmoid * up, share * dy @ w_down.T
        y += share * (result := hidden @ w_down)
        dweights += (ids == e) * (result * dy).sum(1, keepdims=True)
        into_gate, into_up = dhidden * up * sigmoid * (1 + gate * (1 - sigmoid)), dhidden * gate * sigmoid
        dx += into_gate @ w_gate.T + into_up @ w_up.T
        dgate[e], dup[e], ddown[e] = x.T @ into_gate, x.T @ into_up, hidden.T @ (share * dy)
    return y, dx, dweights, dgate, dup, ddown


@jax.jit
def with_gradients(x, ids, *others):
    *floats, dy = others
    y, pull_back = jax.vjp(lambda x, *floats: xt.moe(x, ids, *floats), x, *floats)
    return y, *pull_back(dy)


def assert_close(results, wanted):
    tolerance = TOLERANCE[results[0].dtype.name]
    for i, (got, want) in enumerate(zip(results, wanted, strict=True)):
        atol = tolerance * np.abs(want).max()
        np.testing.assert_allclose(np.float64(got), want, rtol=0, atol=atol, equal_nan=False, err_msg=str(i))


def check(routing, *sizes):
    """An expert that nobody chose may hold anything, and gets a gradient of exactly 0."""
    args = draw(routing, *sizes)
    wanted, unused = by_loop(*args), ~np.isin(np.arange(len(args[3])), args[1])
    for matrices in args[3:6]:
        matrices[unused] = np.nan
    results = jax.device_get(with_gradients(*args))
    assert_close(results, wanted)
    assert not any(gradient[unused].any() for gradient in results[3:])
    return args, results


@pytest.mark.must
@pytest.mark.parametrize(
    "routing", [*(pytest.param(r, marks=slow) for r in ("even", "all to one expert")), "some experts empty"]
)
def test_values_and_gradients_at_any_routing(route, routing):
    check(routing, *SMALL)


@pytest.mark.parametrize("setting", ["xla", pytest.param("pallas", marks=gpu)])
def test_a_single_token(setting):
    with xt.implementation(setting):
        check("even", 1, *SMALL[1:])


@gpu
@pytest.mark.parametrize(
    "sizes",
    [
        (333, 131, 67, 5, 3, "float16"),
        (3000, 1024, 768, 6, 4),
        (300, 512, 320, 64, 8),
        (9000, 264, 2112, 3, 1),
    ],
    ids=str,
)
def test_many_tiles_are_right_and_repeat_to_the_bit(kernel_route, sizes):
    args, first = check("at random", *sizes)
    for again in (with_gradients(*args), [xt.moe(*args[:-1])]):  # Without a gradient it keeps nothing.
        assert all(np.asarray(a).tobytes() == b.tobytes() for a, b in zip(again, first, strict=False))


@slow
def test_an_id_out_of_range_adds_nothing_and_its_slot_is_inert(route):
    args = draw("even", *SMALL)
    x, ids, weights, *_, dy = args
    ids[3], ids[5, 0], ids[6, 1] = (-1, 4), 2**31 - 1, -(2**31)
    wanted = by_loop(*args)
    x[3], dy[3], weights[(ids < 0) | (ids > 3)] = np.nan, np.nan, np.nan
    assert_close(with_gradients(*args), wanted)


@pytest.mark.parametrize(
    ("setting", "sizes"),
    [
        ("xla", (3, 64, 64, 8, 2, "float32")),
        *(pytest.param("pallas", (tokens, 512, 320, 16, 4), marks=gpu) for tokens in (1, 7, 200)),
    ],
    ids=str,
)
def test_int4_experts_are_read_only_if_chosen(setting, sizes):
    x, ids, weights, *matrices, dy = draw("at random", *sizes)
    quantized = [jax.vmap(xt.quantize)(w) for w in matrices]
    wanted = by_loop(x, ids, weights, *(w.dequantize() for w in quantized), dy)
    unused = ~np.isin(np.arange(len(matrices[0])), ids)[:, None, None]
    spoilt = [
        xt.QuantizedArray(w.codes, jnp.where(unused, np.nan, w.scales), 64, w.padding) for w in quantized
    ]
    with xt.implementation(setting):
        y, pull_back = jax.vjp(lambda x, weights: xt.moe(x, ids, weights, *spoilt), x, weights)
        assert_close([y, *pull_back(dy)], wanted[:3])


@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices, as the CPU has here")
def test_tokens_experts_and_their_width_may_each_be_split_and_stay_where_they_are():
    args = draw("at random", 6, 3, 4, 4, 2, "float32")
    specs = [*[P("data")] * 3, *[P("experts", None, "model")] * 2, P("experts", "model"), P("data")]
    with jax.set_mesh(jax.make_mesh((2, 2, 2), ("data", "experts", "model"))):
        placed = jax.device_put(args, specs)
        compiled = with_gradients.lower(*placed).compile()
        assert_close(compiled(*placed), by_loop(*args))
    assert "all-gather" not in compiled.as_text()


@pytest.mark.skipif(jax.device_count() < 2, reason="needs 2 devices, as the CPU has here")
def test_unused_slots_and_experts_are_inert_on_a_mesh_with_auto_axes():
    args = draw("some experts empty", 6, 3, 4, 4, 2, "float32")
    args[1][2] = -1
    wanted = by_loop(*args)
    for x, unused in zip(args, [2, [], 2, *[[1, 3]] * 3, 2], strict=True):
        x[unused] = np.nan if unused else 0
    with jax.set_mesh(
        jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    ):
        assert_close(with_gradients(*args), wanted)


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((20, 25, 72, 3, 2), marks=slow),
        *(pytest.param((tokens, 513, 328, 16, 4), marks=gpu) for tokens in (1, 7, 3000)),
    ],
    ids=str,
)
def test_the_kernels_add_each_experts_biases_and_sum_their_gradients(kernel_route, sizes):
    """Against matrices with the biases as their last rows, for an input that ends in one."""
    x, ids, weights, gate, up, down, dy = draw("some experts empty", *sizes)
    x[:, -1], dy[:, -1] = 1, 0
    gate[:, -1], up[:, -1] = 4 * gate[:, -1], 4 * up[:, -1]
    y, dx, dweights, dgate, dup, _ = by_loop(x, ids, weights, gate, up, down, dy)
    gate[-1], up[-1] = np.nan, np.nan  # Nobody chose it.

    def layer(x, weights, gate_bias, up_bias):
        stacks = gate[:, :-1], up[:, :-1], down[..., :-1]
        return xt.moe(x, ids, weights, *stacks, gate_bias=gate_bias, up_bias=up_bias)

    args = x[:, :-1], weights, gate[:, -1], up[:, -1]
    assert [entry.op for entry in xt.explain(layer, *args)] == ["moe"]
    got, pull_back = jax.vjp(layer, *args)
    assert_close([got, *pull_back(dy[:, :-1])], [y[:, :-1], dx[:, :-1], dweights, dgate[:, -1], dup[:, -1]])
    few = min(len(x), 7)  # These take the decoding kernels.
    x, ids = x[:few], ids[:few]
    assert_close([layer(x[:, :-1], weights[:few], *args[2:])], [y[:few, :-1]])


@pytest.mark.lowering
@pytest.mark.parametrize("axes", [None, "Explicit", "Auto"])
def test_biases_act_as_the_matrices_rows_for_an_input_of_one(axes):
    if axes and jax.device_count() < 8:
        pytest.skip("needs 8 devices, as the CPU has here")
    x, ids, weights, gate, up, down, dy = draw("at random", 6, 4, 4, 4, 2, "float32")
    x[:, -1], dy[:, -1], ids[2, 0] = 1, 0, 9
    y, dx, dweights, dgate, dup, _ = by_loop(x, ids, weights, gate, up, down, dy)
    bias, chosen = down[:, 0, :-1], ids[..., None] == np.arange(4)
    shares, dy = (chosen * weights[..., None]).sum(1), dy[:, :-1]
    wanted = y[:, :-1] + shares @ bias, dx[:, :-1], dweights + (chosen * (dy @ bias.T)[:, None]).sum(2)

    @jax.jit
    def ours(dy, ids, stacks, *floats):
        def layer(x, weights, *biases):
            return xt.moe(
                x, ids, weights, *stacks, gate_bias=biases[0], up_bias=biases[1], down_bias=biases[2]
            )

        y, pull_back = jax.vjp(layer, *floats)
        return y, *pull_back(dy)

    args = (
        dy,
        ids,
        [gate[:, :-1], up[:, :-1], down[..., :-1]],
        x[:, :-1],
        weights,
        gate[:, -1],
        up[:, -1],
        bias,
    )
    if axes is None:
        results = ours(*args)
    else:
        rows, inner = P("data"), P("experts", "model")
        specs = rows, rows, [*[P("experts", None, "model")] * 2, inner], rows, rows, inner, inner, P()
        with jax.set_mesh(
            jax.make_mesh((2, 2, 2), ("data", "experts", "model"), (jax.sharding.AxisType[axes],) * 3)
        ):
            results = ours(*jax.device_put(args, specs))
    assert_close(results, [*wanted, dgate[:, -1], dup[:, -1], shares.T @ dy])


def test_only_the_gradients_that_are_used_are_computed():
    x, ids, weights, *matrices, _ = draw("even", *SMALL)
    gradient = jax.grad(lambda x, *others: xt.moe(x, *others).sum())
    text = xt.testing.lower_for_hopper(gradient, x, ids, weights, *matrices).as_text()
    assert text.count("custom_call @mosaic_gpu") == 3  # the gate and `up`, their gradient, and x's


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("tokens", "d", "f", "experts", "top_k"),
    [
        pytest.param(1024, 7168, 2048, 256, 8, id="DeepSeek-V3, a few rows to an expert"),
        pytest.param(8192, 2880, 2880, 32, 4, id="gpt-oss, whose widths end inside a tile"),
    ],
)
def test_real_models_lower(x64, tokens, d, f, experts, top_k):
    x, up, down = (
        jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(tokens, d), (experts, d, f), (experts, f, d)]
    )
    ids, weights = (jax.ShapeDtypeStruct((tokens, top_k), dtype) for dtype in (jnp.int64, jnp.float32))
    text = xt.testing.lower_for_hopper(with_gradients, x, ids, weights, up, up, down, x).as_text()
    assert text.count("custom_call @mosaic_gpu") == 7  # two GEMMs forward, and five backward


@pytest.mark.parametrize(
    ("i", "bad", "error", "message"),
    [
        (1, np.ones((40, 2), np.float32), TypeError, "expert_ids must be integers; got float32"),
        (1, np.ones((39, 2), np.int32), ValueError, r"same leading axes; got \(40, 24\) and \(39, 2\)"),
        (2, np.ones((40, 3), np.float32), ValueError, r"expert_weights must be one for each id"),
        (3, np.ones((24, 72), np.float32), ValueError, r"w_gate must be \[experts, d, f\]"),
        (5, np.ones((4, 24, 72), np.float32), ValueError, r"w_down must be \(4, 72, 24\)"),
    ],
)
def test_bad_arguments_are_named(i, bad, error, message):
    args = draw("even", *SMALL)[:-1]
    with pytest.raises(error, match=message):
        xt.moe(*args[:i], bad, *args[i + 1 :])


@pytest.mark.parametrize(
    ("scoring", "normalize"), [("softmax", False), ("sigmoid", False), ("sigmoid", True)]
)
def test_the_router_and_its_loss_follow_their_formulas(scoring, normalize):
    logits = np.random.default_rng(0).standard_normal((2, 9, 5), np.float32)
    bias, mask = np.float32([0, 0.2, 0, -0.3, 0]), np.arange(9) < np.int32([[9], [4]])
    scores = np.exp(logits) / (
        np.exp(logits).sum(-1, keepdims=True) if scoring == "softmax" else 1 + np.exp(logits)
    )
    ids = np.argsort(-scores - bias)[..., :2]
    weights, probabilities = np.take_along_axis(scores, ids, -1), scores / scores.sum(-1, keepdims=True)
    losses = [
        5 * np.bincount(i[m].ravel(), minlength=5) / m.sum() @ p[m].mean(0)
        for i, p, m in zip(ids, probabilities, mask, strict=True)
    ]

    routing = xt.top_k_router(logits, 2, scoring=scoring, normalize=normalize, bias=bias)
    np.testing.assert_array_equal(routing.expert_ids, ids)
    weights /= weights.sum(-1, keepdims=True) if normalize else 1
    np.testing.assert_allclose(routing.expert_weights, weights, rtol=1e-5)
    np.testing.assert_allclose(xt.load_balancing_loss(routing, mask=mask), losses, rtol=1e-5)


def test_scores_too_small_for_float32_keep_their_order_and_their_ratio():
    routing = xt.top_k_router(np.float32([-300, -200, -200 - np.log(3), -400]), 2, scoring="sigmoid")
    assert routing.expert_ids.tolist() == [1, 2]
    np.testing.assert_allclose(routing.expert_weights, [0.75, 0.25], rtol=1e-4)


def test_descending_the_balancing_loss_evens_the_load():
    logits = np.random.default_rng(0).standard_normal((256, 4), np.float32)

    @jax.jit
    def descend(shift):
        return shift - jax.grad(lambda s: xt.load_balancing_loss(xt.top_k_router(logits + s, 1)))(shift)

    shift = np.float32([[4, 0, 0, 0]])
    for _ in range(30):
        shift = descend(shift)
    assert np.bincount(np.argmax(logits + shift, 1)).max() < 70


def test_the_router_names_its_bad_arguments():
    logits = np.zeros((3, 4), np.float32)
    with pytest.raises(ValueError, match="top_k must be from 1 to the number of experts, 4; got 5"):
        xt.top_k_router(logits, 5)
    with pytest.raises(ValueError, match=r"scoring must be .* got 'tanh'"):
        xt.top_k_router(logits, 1, scoring="tanh")
    with pytest.raises(ValueError, match=r"mask must be one for each token, \(3,\); got \(4,\)"):
        xt.load_balancing_loss(xt.top_k_router(logits, 1), mask=np.ones(4, bool))
