"""The fused layers on a few tokens, with plain and quantised matrices, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt

TOLERANCE = 8e-3  # of each row's norm: three or four roundings to bfloat16
gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


class Inputs:
    """Draws arguments, and remembers what each is in float64."""

    def __init__(self, bits):
        self.rng, self.bits, self.exact = np.random.default_rng(0), bits, {}

    def array(self, name, *shape, scale=1.0, mean=0.0):
        x = (mean + scale * self.rng.standard_normal(shape, np.float32)).astype(jnp.bfloat16)
        self.exact[name] = np.float64(x)
        return x

    def matrix(self, name, k, n):
        if self.bits == 16:
            return self.array(name, k, n, scale=k**-0.5)
        group, limit = 32 if self.bits == 4 else 128, 1 << self.bits - 1
        integers = self.rng.integers(-limit, limit, (k, n), np.int8)
        scales = np.float32(self.rng.uniform(1, 3, (-(-k // group), n)) / limit / k**0.5)
        self.exact[name] = integers * np.repeat(np.float64(scales), group, 0)[:k]
        return xt.QuantizedArray.from_integers(integers, scales, bits=self.bits, group_size=group)


@pytest.fixture
def on_each_arch(kernel_arch, bits):
    if kernel_arch != "sm_90" and bits == 16:
        pytest.skip("other GPUs leave plain matrices to cuBLAS")


def queued(tokens, w):
    """More than 32 tokens take these kernels only with a `Queued` matrix. An odd count gets it transposed."""
    return w if tokens <= 32 else xt.Queued(w.T if tokens % 2 else w, transposed=bool(tokens % 2))


def normed(x, weight):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 0.1) * weight


def rotated(x, positions):
    a, b = np.split(x, 2, -1)
    z = (a + 1j * b) * np.exp(
        1j * positions[..., None, None] * 1e4 ** -(np.arange(a.shape[-1]) / a.shape[-1])
    )
    return np.concatenate([z.real, z.imag], -1)


def run(layer, *args, **kwargs):
    assert [entry.op.split()[0] for entry in xt.explain(layer, *args, **kwargs)] == ["thin"]
    return layer(*args, **kwargs)


def assert_close(got, want):
    assert got.shape == want.shape
    assert got.dtype == jnp.bfloat16
    errors = np.linalg.norm(np.float64(got) - want, axis=-1) / np.linalg.norm(want, axis=-1)
    assert errors.max() < TOLERANCE


@pytest.mark.must
@pytest.mark.parametrize(
    ("tokens", "k", "n", "bits"),
    [
        (3, 70, 19, 16),
        (1, 1072, 19, 4),
        gpu(1, 8192, 2048, 4),
        gpu(1, 2048, 2048, 8),
        gpu(1, 2048, 2048, 4),
        gpu(32, 2048, 2048, 16),
        gpu(9, 576, 576, 8),
        gpu(255, 2048, 1000, 16),
    ],
)
@pytest.mark.usefixtures("on_each_arch")
def test_linear_adds_its_bias_and_residual(kernel_route, tokens, k, n, bits):
    new = Inputs(bits)
    args = new.array("x", tokens, k), queued(tokens, new.matrix("w", k, n)), new.array("bias", n)
    got, e = run(xt.linear, *args, residual=new.array("residual", tokens, n)), new.exact
    assert_close(got, e["x"] @ e["w"] + e["bias"] + e["residual"])


@pytest.mark.must
@pytest.mark.parametrize(
    ("tokens", "d", "f", "bits"),
    [
        pytest.param(2, 72, 48, 4, marks=pytest.mark.also_interpreted("sm_80")),
        gpu(1, 576, 1536, 16),
        gpu(1, 2048, 8192, 4),
        gpu(32, 2048, 8192, 16),
        gpu(11, 896, 4864, 8),
        gpu(33, 1024, 3072, 16),
        gpu(200, 2048, 8192, 16),
    ],
)
@pytest.mark.usefixtures("on_each_arch")
def test_the_mlp_norms_gates_and_adds(kernel_route, tokens, d, f, bits):
    new = Inputs(bits)
    args = new.array("x", tokens, d, scale=0.5), new.array("norm", d, scale=0.3, mean=1)
    matrices = queued(tokens, new.matrix("gate_up", d, 2 * f)), new.matrix("down", f, d)
    biases = dict(gate_up_bias=new.array("first", 2 * f), down_bias=new.array("second", d))
    got, e = run(xt.norm_mlp, *args, *matrices, eps=0.1, **biases), new.exact
    gate, up = np.split(normed(e["x"], e["norm"]) @ e["gate_up"] + e["first"], 2, -1)
    assert_close(got, e["x"] + gate / (1 + np.exp(-gate)) * up @ e["down"] + e["second"])


@pytest.mark.must
@pytest.mark.parametrize(
    ("tokens", "d", "heads", "kv_heads", "dim", "bits", "head_norms"),
    [
        (3, 40, 2, 1, 32, 16, True),
        (1, 64, 1, 1, 64, 8, False),
        (17, 40, 1, 1, 128, 16, True),
        (2, 40, 1, 1, 48, 16, True),
        (67, 40, 1, 1, 32, 16, True),
        gpu(255, 1024, 16, 8, 128, 16, True),
        gpu(40, 576, 9, 3, 64, 16, False),
        gpu(1, 1152, 4, 1, 256, 16, True),
        gpu(1, 576, 9, 3, 64, 16, False),
        gpu(2, 1024, 16, 8, 128, 4, True),
        gpu(1, 2048, 32, 8, 64, 4, False),
        gpu(20, 1024, 16, 8, 128, 16, True),
        gpu(32, 2048, 16, 8, 128, 4, True),
        gpu(32, 2048, 32, 8, 64, 16, False),
    ],
)
@pytest.mark.usefixtures("on_each_arch")
def test_queries_and_keys_are_normed_and_rotated(
    kernel_route, tokens, d, heads, kv_heads, dim, bits, head_norms
):
    new, n = Inputs(bits), (heads + 2 * kv_heads) * dim
    args = (
        new.array("x", tokens, 1, d, scale=0.5),
        new.array("norm", d, scale=0.3, mean=1),
        queued(tokens, new.matrix("w", d, n)),
    )
    options = {name: new.array(name, dim, scale=0.3, mean=1) for name in ("q_norm", "k_norm") if head_norms}
    options |= dict(heads=heads, kv_heads=kv_heads, eps=0.1, bias=new.array("bias", n))
    positions, e = new.rng.integers(131072, size=(tokens, 1)), new.exact
    qkv = (normed(e["x"], e["norm"]) @ e["w"] + e["bias"]).reshape(tokens, 1, -1, dim)
    q, k, v = np.split(qkv, [heads, heads + kv_heads], 2)
    if head_norms:
        q, k = normed(q, e["q_norm"]), normed(k, e["k_norm"])
    wanted = rotated(q, positions), rotated(k, positions), v
    for got, want in zip(run(xt.norm_qkv, *args, positions, **options)[0], wanted, strict=True):
        assert_close(got, want)


@pytest.mark.must
@pytest.mark.parametrize(("k", "n"), [(24, 20), gpu(1536, 576)])
def test_a_queued_matrix_may_be_transposed_and_ignores_the_one_it_prefetches(kernel_route, k, n):
    new = Inputs(16)
    x, w = (
        new.array("x", 1, k),
        xt.Queued(new.matrix("w", k, n).T, jnp.full((n, 999), jnp.nan), transposed=True),
    )
    assert_close(run(xt.linear, x, w), new.exact["x"] @ new.exact["w"])


def test_a_queued_matrix_may_be_both_quantised_and_transposed(kernel_route):
    new = Inputs(4)
    x, w = new.array("x", 2, 16), xt.Queued(new.matrix("w", 16, 16), transposed=True)
    got, e = xt.linear(x, w, new.array("bias", 16)), new.exact
    assert_close(got, e["x"] @ e["w"].T + e["bias"])


def test_a_norm_may_be_kept_in_float32(kernel_route):
    new = Inputs(16)
    x, norm = new.array("x", 2, 72), np.float32(new.array("norm", 72, scale=0.3, mean=1))
    matrices = new.matrix("gate_up", 72, 32), new.matrix("down", 16, 72)
    got, e = run(xt.norm_mlp, x, norm, *matrices, eps=0.1), new.exact
    gate, up = np.split(normed(e["x"], e["norm"]) @ e["gate_up"], 2, -1)
    assert_close(got, e["x"] + gate / (1 + np.exp(-gate)) * up @ e["down"])


def test_slices_of_a_map_are_more_tokens_and_gradients_come_from_the_single_ops(kernel_route):
    new = Inputs(16)
    x, w, bias = new.array("x", 3, 1, 16), new.matrix("w", 16, 8), new.array("bias", 8)
    (y, pull_back), e = jax.vjp(jax.vmap(lambda x: xt.linear(x, w, bias)), x), new.exact
    assert_close(y, e["x"] @ e["w"] + e["bias"])
    assert_close(*pull_back(new.array("dy", 3, 1, 8)), e["dy"] @ e["w"].T)


@pytest.mark.lowering
@pytest.mark.parametrize(("tokens", "bits"), [(1, 4), (3, 16)])
def test_the_layers_lower_for_hopper(tokens, bits):
    new = Inputs(bits)
    x, norm, head = new.array("x", tokens, 64), new.array("norm", 64), new.array("head", 32)

    def layers(x, w, down):
        qkv = xt.norm_qkv(x, norm, w, np.arange(tokens), heads=1, kv_heads=1, q_norm=head, k_norm=head)
        return qkv, xt.norm_mlp(x, norm, xt.Queued(w, down), down)

    xt.testing.lower_for_hopper(layers, x, new.matrix("w", 64, 96), new.matrix("down", 48, 64))


@pytest.mark.lowering
@pytest.mark.parametrize(("tokens", "transposed"), [(17, True), (32, False)])
def test_many_tokens_lower_with_wide_normed_heads_and_float32_norms(tokens, transposed):
    """Such a head is one tile, whose sums crowd both registers and shared memory."""
    x, w = np.zeros((tokens, 1024), jnp.bfloat16), np.zeros((1024, 1024), jnp.bfloat16)

    def layer(x, w, norm, head):
        options = dict(heads=4, kv_heads=2, q_norm=head, k_norm=head)
        return xt.norm_qkv(x, norm, xt.Queued(w, transposed=transposed), np.arange(tokens), **options)

    xt.testing.lower_for_hopper(layer, x, w, np.ones(1024, np.float32), np.ones(128, np.float32))


def test_explain_shows_a_queued_matrix_as_the_one_that_it_holds():
    x, w = jnp.ones((4, 64), jnp.bfloat16), jax.eval_shape(xt.quantize, jnp.ones((64, 64)))
    (entry,) = xt.explain(xt.linear, x, xt.Queued(w), residual=x, arch="sm_90")
    assert entry.inputs.endswith("int4[64, 64]")
