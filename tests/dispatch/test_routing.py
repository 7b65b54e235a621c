"""`implementation`, `explain`, and what `import xtrain_jax` leaves alone."""

import dataclasses
import json
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xtrain_jax as xt
from pallas_kernels import target
from xtrain_jax.dispatch.op import Op
from xtrain_jax.dispatch.primitive import apply

ROOT = Path(__file__).parents[2]
X, W = jax.ShapeDtypeStruct((256, 512), jnp.bfloat16), jax.ShapeDtypeStruct((512,), jnp.bfloat16)
ONE = np.float32(1)
PLAIN, KERNEL = 2, 3


@dataclasses.dataclass(frozen=True)
class Telltale(Op):
    """Multiplies by a number that tells which route ran, forward and backward."""

    name = "telltale"

    def reference(self, x):
        return (PLAIN * x,)

    def unsupported_reason(self, target, x):
        return "it takes no float16" if x.dtype == jnp.float16 else None

    def slower_reason(self, x):
        return "it is a scalar" if x.ndim == 0 else None

    def kernel(self, x):
        if x.size == 13:
            raise NotImplementedError("unlucky")
        return (KERNEL * x,)

    def bwd(self, args, residuals, cotangents, wanted):
        return apply(self, *cotangents)


def telltale(x):
    return apply(Telltale(), x)[0]


def test_the_setting_is_part_of_the_cache_key_and_nests(kernel_route):
    jitted = jax.jit(telltale)
    assert jitted(ONE) == KERNEL
    with xt.implementation("xla"):
        assert jitted(ONE) == PLAIN
    assert jitted(ONE) == KERNEL


def test_the_setting_ends_with_its_block_and_stays_in_its_thread():
    with pytest.raises(ZeroDivisionError), xt.implementation("interpret"):
        seen = []
        thread = threading.Thread(target=lambda: seen.append(telltale(ONE)))
        thread.start()
        thread.join()
        raise ZeroDivisionError
    assert seen == [PLAIN] and telltale(ONE) == PLAIN


def scanned(x):
    return lax.scan(lambda x, _: (telltale(x), None), x, length=1)[0]


WRAPPED = {
    "bare": telltale,
    "jit": jax.jit(telltale),
    "checkpoint": jax.checkpoint(telltale),
    "scan": scanned,
    "vmap": lambda x: jax.vmap(telltale)(x[None])[0],
}


@pytest.mark.parametrize("wrapper", WRAPPED)
@pytest.mark.parametrize(("forward", "backward"), [("interpret", "xla"), ("xla", "interpret")])
def test_a_backward_pass_keeps_the_route_of_its_forward_pass(wrapper, forward, backward):
    with xt.implementation(forward):
        y, pull_back = jax.vjp(WRAPPED[wrapper], jnp.asarray(ONE))
    with xt.implementation(backward):
        assert pull_back(ONE)[0] == y == (PLAIN if forward == "xla" else KERNEL)


def test_a_setting_inside_a_function_holds_for_its_gradient():
    def mixed(x):
        with xt.implementation("interpret"):
            x = telltale(x)
        with xt.implementation("xla"):
            return telltale(x)

    assert jax.jit(jax.grad(mixed))(ONE) == KERNEL * PLAIN


def test_a_demand_for_the_kernel_overrides_a_drawback_but_not_an_obstacle(kernel_route):
    assert telltale(ONE) == KERNEL
    message = rf'implementation\("{kernel_route}"\) is set, but telltale of float16\[\].*no float16.*"auto"'
    with pytest.raises(ValueError, match=message):
        telltale(np.float16(1))


def test_a_kernel_that_fails_is_not_replaced_by_xla():
    with pytest.raises(NotImplementedError, match="unlucky"):
        xt.testing.lower_for_hopper(telltale, np.ones(13, np.float32))


def test_arrays_on_the_cpu_of_a_gpu_machine_take_the_plain_form():
    x = jax.device_put(np.ones(2, np.float32), jax.devices("cpu")[0])
    with target.assume(target.H100):
        assert [entry.route for entry in xt.explain(telltale, x)] == ["pallas"]
        assert jax.jit(telltale)(x).tolist() == [PLAIN, PLAIN]


def test_an_unknown_setting_is_refused():
    with pytest.raises(ValueError, match=r"one of 'auto', 'pallas', 'xla', 'interpret'; got 'triton'"):
        xt.implementation("triton")


def test_explain_gives_each_route_its_reason():
    def function(*arrays):
        return [telltale(x) for x in arrays]

    with target.assume(target.H100):
        entries = xt.explain(function, W, W, ONE, np.ones(2, np.float16))
    assert [tuple(entry) for entry in entries] == [
        ("telltale", "bfloat16[512]", "pallas", "it has a kernel for sm_90", 2),
        ("telltale", "float32[]", "xla", "it is a scalar", 1),
        ("telltale", "float16[2]", "xla", "it takes no float16", 1),
    ]
    assert repr(entries).splitlines()[0].split() == ["op", "inputs", "calls", "route", "why"]
    assert entries._repr_html_().count("<tr>") == 4


def test_explain_sees_through_transformations_and_passes_other_arguments_as_they_are():
    hidden = jax.custom_vjp(lambda x: telltale(x))
    hidden.defvjp(lambda x: (telltale(x), None), lambda _, cotangent: (cotangent,))

    def function(x, *, wrappers, label):
        assert label == "static"
        return [WRAPPED[name](x) for name in wrappers], hidden(x), lax.cond(x > 0, telltale, jnp.sin, x)

    entries = xt.explain(function, ONE, wrappers=["bare", "jit", "checkpoint", "scan"], label="static")
    assert [(entry.op, entry.calls) for entry in entries] == [("telltale", 6)]


def test_explain_lists_a_backward_pass_and_leaves_no_trace_in_the_cache():
    def loss(x, weight):
        return xt.rms_norm(x, weight).sum()

    with target.assume(target.H100):
        assert [entry.op for entry in xt.explain(jax.grad(loss), X, W)] == ["rms_norm", "rms_norm backward"]
    with xt.implementation("xla"):
        assert [entry.reason for entry in xt.explain(loss, X, W)] == ['implementation("xla") is set']
        assert "rsqrt" in str(jax.make_jaxpr(loss)(X, W))


@pytest.mark.oldest
def test_a_jitted_function_with_a_kernel_is_dispatched_without_python():
    jitted, x = jax.jit(lambda x: telltale(x)), jnp.ones(3)
    with target.assume(target.H100), xt.implementation("pallas"):
        first = jitted(x)
        with jax.no_tracing():  # which refuses any call that misses the cache in C++
            np.testing.assert_array_equal([first, jitted(x)], KERNEL)


IMPORT = """
import json, sys
import jax, optax

def state():
    return {name: repr(value) for name, value in jax.config.values.items()}

before = state()
import xtrain_jax
after = state()
changed = [name for name in before if before[name] != after[name]]
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a device has been touched.
print(json.dumps({"changed": changed, "modules": list(sys.modules)}))
"""
HEAVY = "orbax safetensors tokenizers huggingface_hub jinja2 typer rich pytest hypothesis torch transformers"


def test_importing_touches_no_device_changes_no_setting_and_loads_nothing_heavy():
    process = subprocess.run([sys.executable, "-c", IMPORT], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    found = json.loads(process.stdout)
    assert found["changed"] == []
    assert {*HEAVY.split(), "xtrain_jax.testing.jax_patches"}.isdisjoint(found["modules"])


def test_explain_shows_the_routes_of_a_named_gpu_on_any_machine():
    q = jax.ShapeDtypeStruct((1, 512, 2, 64), jnp.bfloat16)
    gradient = jax.grad(lambda q: xt.attention(q, q, q).sum())
    assert [entry.route for entry in xt.explain(gradient, q, arch="sm_90")] == ["pallas"] * 2
    assert "sm_80" in xt.explain(gradient, q, arch="sm_80").entries[-1].reason
    with pytest.raises(ValueError, match=r"arch must be one of .*'sm_90'.*got 'hopper'"):
        xt.explain(gradient, q, arch="hopper")


@dataclasses.dataclass(frozen=True)
class WithVariants(Telltale):
    """Its argument is a pytree. It prefers a kernel that takes only vectors."""

    def reference(self, tree):
        return ({"y": PLAIN * tree["x"]},)

    def variants(self, target):
        return ForVectors(), self

    def unsupported_reason(self, target, tree):
        return None

    def slower_reason(self, tree):
        return None

    def kernel(self, tree):
        return ({"y": KERNEL * tree["x"]},)


class ForVectors(WithVariants):
    name = "telltale for vectors"

    def unsupported_reason(self, target, tree):
        return None if tree["x"].ndim == 1 else "it takes vectors"

    def kernel(self, tree):
        return ({"y": 5 * tree["x"]},)


def test_an_op_of_pytrees_runs_its_first_variant_that_suits(kernel_route):
    def function(x):
        return apply(WithVariants(), {"x": x, "absent": None})[0]["y"]

    assert function(jnp.ones(1)) == 5 and function(jnp.ones((1, 1))) == KERNEL
    assert [entry.op for entry in xt.explain(function, jnp.ones(1))] == ["telltale for vectors"]


class Flat(Telltale):
    def kernel(self, x):
        assert x.size
        return (KERNEL * x.ravel(),)


def test_a_kernel_gets_no_empty_array_and_has_its_outputs_reshaped(kernel_route):
    assert apply(Flat(), jnp.ones((2, 1)))[0].tolist() == [[KERNEL], [KERNEL]]
    assert apply(Flat(), jnp.ones((2, 0)))[0].shape == (2, 0)
