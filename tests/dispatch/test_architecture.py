"""Running another GPU's routes on the card at hand."""

import types

import jax
import jax.numpy as jnp
import pytest

import xtrain_jax as xt
from pallas_kernels import target

Q = jax.ShapeDtypeStruct((1, 128, 2, 64), jnp.bfloat16)


@pytest.fixture
def card(monkeypatch):
    """Makes JAX's default device look like a GPU of some capability, with 7 SMs."""

    def install(capability):
        client = types.SimpleNamespace(platform_version="CUDA")
        gpu = types.SimpleNamespace(
            platform="gpu", client=client, compute_capability=capability, core_count=7
        )
        monkeypatch.setattr(jax, "local_devices", lambda backend=None: [gpu])

    return install


def test_the_card_keeps_its_sms_and_a_block_overrides_the_environment(card, monkeypatch):
    card("9.0")
    monkeypatch.setenv("XTRAIN_ARCH", "sm_89")
    assert target.detect() == target.Target((8, 9), num_sms=7)
    with xt.architecture("sm_80"):
        assert target.detect() == target.Target((8, 0), num_sms=7)


@pytest.mark.parametrize(("capability", "arch"), [("10.0", "sm_90"), ("8.9", "sm_80"), ("8.9", "sm_120")])
def test_a_card_refuses_routes_that_it_cannot_run(card, capability, arch):
    card(capability)
    with xt.architecture(arch), pytest.raises(ValueError, match=f"shared memory that {arch}'s kernels need"):
        target.detect()


def test_an_unknown_architecture_is_named(monkeypatch):
    with pytest.raises(ValueError, match=r"arch must be one of .* got 'A100'"):
        xt.architecture("A100")
    monkeypatch.setenv("XTRAIN_ARCH", "80")
    with pytest.raises(ValueError, match=r"XTRAIN_ARCH must be one of .* got '80'"):
        target.interpreter()


def test_it_is_in_jits_key_and_a_backward_pass_keeps_it():
    attend = jax.jit(lambda q: xt.attention(q, q, q))

    def kernels(arch):
        def both(q):
            with xt.implementation("interpret"), xt.architecture(arch):
                out, pull_back = jax.vjp(attend, q)
            return pull_back(out)

        def targets(jaxpr):
            for equation in jaxpr.eqns:
                yield from (x.request.target for x in equation.params.values() if hasattr(x, "request"))
                for inner in jax.extend.core.jaxprs_in_params(equation.params):
                    yield from targets(inner)

        return [str(x) for x in targets(jax.make_jaxpr(both)(Q))]

    assert kernels("sm_90") == ["sm_90"] * 2 and kernels("sm_80") == ["sm_80"] * 2
