"""Weights that are on a mesh, as training leaves them, give one device's results."""

import dataclasses

import jax
import numpy as np
import pytest

import xtrain_jax as xt
from tests.support.textbook import LLAMA, random_params

CONFIG = dataclasses.replace(LLAMA, layers=1, vocab_size=14)
PARAMS = random_params(CONFIG, dtype=np.float32)


def generate(params, prompts, **options):
    options |= dict(max_tokens=4, key=jax.random.key(0), details=True)
    return xt.generate(CONFIG, params, prompts, repetition_penalty=1.2, **options)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("spec", [jax.P(), jax.P("x")], ids=["replicated", "split"])
@pytest.mark.parametrize("n", [1, 3])
def test_weights_on_explicit_axes_need_no_set_mesh(spec, n):
    mesh, meshes = jax.make_mesh((2,), ("x",), devices=jax.devices()[:2]), []
    params = jax.tree.map(
        lambda w: jax.device_put(w, jax.NamedSharding(mesh, spec if w.ndim > 1 else jax.P())), PARAMS
    )
    options = dict(cache=xt.PromptCache(), on_finish=lambda *_: meshes.append(jax.sharding.get_mesh()))
    for prompt in [3, 1, 4], [3, 1, 4, 1, 5]:
        for got, want in zip(
            generate(params, [prompt], n=n, **options), generate(PARAMS, [prompt], n=n), strict=True
        ):
            assert got.tokens == want.tokens
            np.testing.assert_allclose(got.log_probs, want.log_probs, atol=2e-4)
    assert options["cache"].reused >= 2
    assert len(meshes) == 2 * n and all(x.empty for x in meshes)
