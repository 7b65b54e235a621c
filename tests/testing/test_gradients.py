"""The gradient checker catches planted faults, and passes what is right, however awkward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from xtrain_jax.testing import assert_grad, check_grad, numeric_grad, sweep

BOTH = pytest.mark.parametrize("dtype", ["float32", "float64"])


@pytest.fixture(autouse=True)
def on_the_cpu():
    """Nothing here depends on the device, and a GPU compiles slowly."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def normal(*shape, dtype="float64"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def planted(function, *, cotangent=lambda c: c, gradients=lambda *g: g):
    """`function`, with a backward pass that passes its cotangent and its gradients through these."""
    faulty = jax.custom_vjp(function)
    faulty.defvjp(lambda *args: jax.vjp(function, *args), lambda back, c: gradients(*back(cotangent(c))))
    return faulty


def tanh(x):
    return jnp.tanh(x)


def biased(x, bias):
    return x + bias[None, None]


def bias_over_one_axis(x, bias):
    faulty = jax.custom_vjp(biased)
    faulty.defvjp(lambda *args: (biased(*args), None), lambda _, c: (c, c[0].sum(0)))
    return faulty(x, bias)


def total(x):
    return jnp.sin(x).sum()


FAULTS = {
    "1% too large": (tanh, planted(tanh, gradients=lambda g: (1.01 * g,)), [(5, 3)]),
    "one entry": (tanh, planted(tanh, gradients=lambda g: (g.at[4, 77].add(0.05),)), [(7, 128)]),
    "transposed": (tanh, planted(tanh, gradients=lambda g: (g.T,)), [(4, 4)]),
    "cotangent rows permuted": (tanh, planted(tanh, cotangent=lambda c: jnp.roll(c, 1, 0)), [(7, 128)]),
    "bias summed over one axis": (biased, bias_over_one_axis, [(2, 3, 4), (4,)]),
    "arguments swapped": (
        jnp.multiply,
        planted(lambda a, b: a * b, gradients=lambda a, b: (b, a)),
        [(3,), (3,)],
    ),
    "scalar cotangent ignored": (total, planted(total, cotangent=jnp.ones_like), [(5,)]),
}


@BOTH
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_and_the_right_version_passes(fault, dtype):
    right, wrong, shapes = FAULTS[fault]
    assert sweep(right, [shapes], [dtype]).passed
    (report,) = sweep(wrong, [shapes], [dtype]).reports
    assert not report.passed and not report and not report.worst.noisy


def test_the_report_names_the_entry_and_both_values():
    def loss(scale, params):
        return scale * total(params["a"]) + total(
            planted(tanh, gradients=lambda g: (g.at[1, 2].mul(1.5),))(params["b"])
        )

    b = normal(2, 3)
    report = check_grad(loss, np.float64(2), {"a": normal(4), "b": b})
    true = np.cos(np.tanh(b[1, 2])) / np.cosh(b[1, 2]) ** 2
    worst = report.worst
    assert (worst.argument, worst.index) == ("params['b']", (1, 2))
    assert (worst.numeric, worst.analytic, report.max_error) == pytest.approx((true, 1.5 * true, 0.5))
    assert [array.passed for array in report.arrays] == [True, True, False]
    assert (
        str(report).splitlines()[0]
        == "Gradient check FAILED: the relative error is 5.0e-01 at params['b'][1, 2]."
    )
    assert report._repr_html_().count("<tr>") == 4 and "params[&#x27;b&#x27;][1, 2]" in report._repr_html_()
    with pytest.raises(AssertionError, match=r"FAILED.*params\['b'\]\[1, 2\]"):
        assert_grad(loss, np.float64(2), {"a": normal(4), "b": b})


@pytest.mark.parametrize("directions", [None, 2])
@pytest.mark.parametrize(
    "function",
    [
        planted(tanh, gradients=lambda g: (g.at[1].set(jnp.nan),)),
        planted(tanh, gradients=lambda g: (g.at[1].set(jnp.inf),)),
        lambda x: x + jnp.array([0, jnp.nan, 0]),
    ],
    ids=["nan gradient", "infinite gradient", "nan result"],
)
def test_what_is_not_finite_never_passes(function, directions):
    report = check_grad(function, normal(3), rtol=1e9, atol=np.inf, directions=directions)
    assert not report.passed and "not finite" in report.summary()


def test_float64_is_float64_with_x64_off():
    off_by_1e_5 = planted(tanh, gradients=lambda g: ((1 + 1e-5) * g,))
    report = check_grad(off_by_1e_5, normal(5))
    assert report.worst.dtype == "float64" and report.max_error == pytest.approx(1e-5, rel=0.01)
    assert not report.passed and not sweep(off_by_1e_5, [(5,)], [jnp.float64]).passed
    assert not jax.enable_x64.value


def test_a_function_that_drops_to_float32_is_no_float64_check():
    with pytest.raises(TypeError, match="inputs are float64, but the function returns float32"):
        check_grad(lambda x: tanh(x.astype(jnp.float32)), normal(5))
    assert not check_grad(lambda x: tanh(x.astype(jnp.float32)).astype(x.dtype), normal(5))


def test_numeric_grad_has_the_structure_of_the_arguments():
    def loss(params, ids, scale, power):
        return scale * (params["table"][ids] ** power).sum() + params["empty"].sum()

    table = normal(3, 2)
    params, ids, scale, power = numeric_grad(
        loss, {"table": table, "empty": normal(0, 2)}, np.array([2, 2, 0]), np.float64(0.5), 3
    )
    want = 1.5 * table**2 * np.array([[1], [0], [2]])
    np.testing.assert_allclose(
        params["table"], want, rtol=1e-7, atol=1e-10
    )  # the loss's rounding over a step
    assert scale == pytest.approx((table[[2, 2, 0]] ** 3).sum())
    assert params["empty"].shape == (0, 2) and ids is None and power is None


def test_the_step_and_the_weights_are_those_given():
    weights = np.array([2.0, -1.0])
    got = numeric_grad(lambda x: x**3, np.array([1.0, 2.0]), eps=0.5, weights=weights)
    np.testing.assert_array_equal(got, weights * [3.25, 12.25])  # 3x² + eps²


def test_default_weights_are_seeded_and_differ_from_slot_to_slot():
    first, again, other = (numeric_grad(lambda x: x, np.zeros((7, 16)), seed=seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([first, other])) == 2 * first.size and np.abs(first).min() >= 0.5


def test_tolerances_are_those_given():
    wrong = planted(tanh, gradients=lambda g: (1.01 * g,))
    assert check_grad(wrong, normal(5), rtol=0.011, atol=0)
    assert not check_grad(wrong, normal(5), rtol=0.009, atol=0)
    assert check_grad(wrong, normal(5), rtol=0, atol=0.02)
    assert not check_grad(tanh, normal(5, dtype="float32"), rtol=1e-9)


AWKWARD = {
    "tiny gradients": (lambda x: 1e-9 * jnp.tanh(x), normal(6)),
    "huge inputs": (jnp.square, 1e6 * normal(6)),
    "fast far from 0": (jnp.sin, 1000 + normal(6)),
    "near a pole": (jnp.log, np.array([2e-3, 1.0, 50.0])),
    "near a kink": (jnp.abs, np.array([1e-3, -3e-3, 1.0])),
    "a long sum": (lambda x: (x**2).sum(), normal(300)),
    "many kinks": (lambda x: x.max(-1), normal(64, 300)),
    "a mean of many": (lambda x: (x**2).mean(), normal(64, 64)),
}


@BOTH
@pytest.mark.parametrize("case", AWKWARD)
def test_defaults_suit_awkward_functions_and_still_see_a_fault(case, dtype):
    function, x = AWKWARD[case]
    assert_grad(function, x.astype(dtype))
    assert not check_grad(planted(lambda x: function(x), gradients=lambda g: (1.05 * g,)), x.astype(dtype))


@BOTH
def test_a_gradient_that_is_truly_zero_passes(dtype):
    assert_grad(lambda x: (jax.nn.softmax(x).sum(), (x - x.mean()).sum()), normal(9, dtype=dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_tell_a_gross_fault(dtype):
    assert sweep(tanh, [(3, 5)], [dtype])
    assert not sweep(planted(tanh, gradients=lambda g: (1.5 * g,)), [(3, 5)], [dtype])


def test_noise_that_drowns_the_gradient_fails_and_says_so():
    report = check_grad(lambda x: 1e8 + x.sum(), normal(3, dtype="float32"))
    assert not report.passed and "too noisy" in report.summary()


def test_a_million_parameters_take_few_evaluations_and_one_wrong_entry_is_found():
    evaluations = []

    def model(params, x, layer=tanh):
        jax.debug.callback(lambda: evaluations.append(1))
        return jnp.tanh(x @ layer(params["w"]) + params["b"])

    params, x = {"w": normal(1000, 1000) / 30, "b": normal(1000)}, normal(1000)
    assert_grad(model, params, x)
    assert len(evaluations) < 200
    wrong = planted(tanh, gradients=lambda g: (g.at[617, 283].add(0.1),))
    worst = check_grad(lambda params: model(params, x, wrong), params).worst
    assert (worst.passed, worst.argument, worst.index) == (False, "params['w']", (617, 283))


def test_a_function_that_jit_cannot_trace_is_checked_under_disable_jit():
    with jax.disable_jit():
        assert_grad(lambda x: x**2 if x > 0 else -x, 1.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: check_grad(tanh, np.arange(3)), "args hold no floats"),
        (lambda: check_grad(jnp.argmax, normal(3)), "returns no floats"),
        (lambda: check_grad(tanh, 1j * normal(3)), "x is complex"),
        (lambda: check_grad(tanh, normal(3), eps=0), "eps must be positive.*got 0"),
        (lambda: check_grad(tanh, normal(3), rtol=np.nan), "rtol must be at least 0.*got nan"),
        (lambda: check_grad(tanh, normal(3), directions=0), "directions must be at least 1"),
        (lambda: check_grad(tanh, normal(3), weights=normal(4)), r"weights must.*\[\(3,\)\]; got \[\(4,\)\]"),
        (lambda: sweep(tanh, (2, 3)), "Each entry of shapes.*got 2"),
        (lambda: sweep(tanh, []), "would check nothing"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_sweep_is_a_table_of_shapes_by_dtypes():
    table = sweep(planted(tanh, gradients=lambda g: (g.T.reshape(g.shape),)), [(), (2, 3)])
    rows = [(row[0], row[1], row[-1]) for row in table.cells()[1:]]
    assert rows == [
        ("[]", "float32", "ok"),
        ("[]", "float64", "ok"),
        ("[2, 3]", "float32", "FAILED"),
        ("[2, 3]", "float64", "FAILED"),
    ]
    assert not table.passed and table[0].passed and not table[2]
    with pytest.raises(AssertionError, match="FAILED"):
        table[3].assert_grad()


@pytest.mark.parametrize("case", sweep(jnp.matmul, [[(2, 3), (3,)]], ["float64"]))
def test_a_sweep_gives_pytest_its_parameters_and_their_names(case, request):
    case.assert_grad()
    assert request.node.name.endswith("[float64-2x3-3]")


def test_a_sweep_runs_late_but_on_the_route_it_was_made_under():
    with xt.implementation("interpret"):
        table = sweep(lambda q: xt.matmul(q, q, precision="F64_F64_F64"), [(2, 2)])
    with pytest.raises(ValueError, match=r'implementation\("interpret"\) is set'):
        table.reports  # noqa: B018
