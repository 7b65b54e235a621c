"""Random calls of the GEMMs, the fused layers, the experts and the heads."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

import xtrain_jax as xt
from tests.contract import textbook
from tests.contract.random_calls import weights
from tests.contract.random_calls.draw import VOCABULARIES, Form, call
from xtrain_jax.rewrite.chains import chained


def squared_relu(x):
    return jnp.maximum(x, 0) ** 2 / 2


def own_gate(gate, up):
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


ACTIVATIONS = (jax.nn.gelu, jnp.tanh, squared_relu)


def activation(draw, is_gated):
    """None for the default."""
    return draw.maybe(draw.one_of(*ACTIVATIONS, *[own_gate] * is_gated), 0.5)


def precision_options(draw):
    return dict(precision=draw.maybe("highest"), preferred_element_type=draw.maybe(draw.wide))


def matmul(draw):
    transpose_a, transpose_b, multiple = draw.chance(0.3), draw.chance(0.3), draw.one_of(1, 8)
    m, k, n, batch = (
        draw.size(200, 16384),
        draw.width(multiple),
        draw.width(multiple),
        draw.maybe(draw.batch()) or (),
    )
    draw.budget(*batch, m, n)
    a = draw.normal(*batch, *((k, m) if transpose_a else (m, k)))
    b = weights.plain(draw, *draw.one_of((), batch, draw.broadcast(*batch)), k, n, transposed=transpose_b)
    options = precision_options(draw)
    draw.precision = options["preferred_element_type"]
    return call("matmul", a, b, transpose_a=transpose_a, transpose_b=transpose_b, **options)


def quantize(draw):
    draw.prefer("bfloat16", "bfloat16", "float16", "float32")
    draw.precision = "float32" if draw.dtype == "float64" else None  # that of the scales
    rows, k, n, transposed = (
        draw.one_of(draw.rows(), draw.rows(32, 32)),
        draw.width(),
        draw.width(),
        draw.chance(0.3),
    )
    draw.budget(*rows, n)
    make = draw.one_of(weights.from_integers, weights.by_quantize)
    w = weights.quantized(draw, k, n, transposed=transposed, make=make)
    return call("matmul", draw.normal(*rows, k), w, transpose_b=transposed)


class Layers:
    """What the fused layers of one call share: their tokens, and the form of their matrices."""

    def __init__(self, draw, *, is_decoding=None):
        self.draw = draw
        self.is_decoding = draw.chance(0.35) if is_decoding is None else is_decoding
        self.fp8 = not self.is_decoding and draw.chance(0.25)
        self.is_quantized = not self.fp8 and draw.chance(0.5 if self.is_decoding else 0.1)
        self.has_lora = not self.is_decoding and draw.chance(0.4)
        self.multiple = 16 if self.fp8 or self.is_decoding else 8
        draw.prefer("bfloat16", "bfloat16" if self.is_decoding else "float16")
        draw.precision = "fp8" if self.fp8 else "float32" if draw.dtype == "float64" else None
        if self.is_decoding:
            most = 32 if self.is_quantized else draw.one_of(8, 32, 256, 256)
            self.rows, draw.has_gradients = (draw.size(most, most), 1), draw.chance(0.1)
        else:
            self.rows = draw.rows() or (1,)
        self.d = self.width()

    def width(self):
        return self.draw.width(self.multiple, least=1)

    def matrix(self, k, n):
        draw = self.draw
        draw.budget(*self.rows, n)
        if self.is_decoding and draw.chance(0.9):
            return weights.queued(draw, k, n, is_quantized=self.is_quantized)
        if self.has_lora and draw.chance(0.85):
            return weights.adapted(draw, k, n, fp8=self.fp8)
        return (
            weights.quantized if self.is_quantized else weights.with_codes if self.fp8 else weights.plain
        )(draw, k, n)

    def stream(self, width):
        x = self.draw.normal(*self.rows, width)
        return self.draw.one_of(x, Form(xt.Stream.of, lambda x: x, (x,)))

    def norm(self):
        """The gain, and the options."""
        draw = self.draw
        if draw.chance(0.08):
            return None, dict(norm=None)
        offset = draw.maybe(1.0, 0.2)
        options = dict(norm=draw.maybe("layer", 0.15), norm_bias=draw.maybe(draw.vector(self.d), 0.15))
        options |= dict(norm_offset=offset, eps=draw.maybe(0.1))
        gain = draw.vector(self.d) if offset else draw.maybe(draw.vector(self.d, mean=1.0), 0.9)
        return gain, {name: x for name, x in options.items() if x is not None}

    def call(self, *args, norm=None, **options):
        found = call(*args, fp8=self.fp8 or None, **options)
        return found._replace(options=found.options | (norm or {}))

    def linear(self, n, residual):
        k = self.width()
        bias = [self.draw.vector(n)] * self.draw.chance(0.4)
        return self.call(
            "linear", self.draw.normal(*self.rows, k), self.matrix(k, n), *bias, residual=residual
        )

    def mlp(self, x, outputs, residual):
        draw, f, is_gated, (gain, norm) = self.draw, self.width(), self.draw.chance(0.75), self.norm()
        return self.call(
            *("norm_mlp", x, gain, self.matrix(self.d, f * (1 + is_gated)), self.matrix(f, outputs)),
            activation=activation(draw, is_gated),
            gate_up_bias=draw.maybe(draw.vector(f * (1 + is_gated)), 0.2),
            down_bias=draw.maybe(draw.vector(outputs), 0.2),
            residual=residual,
            norm=norm,
        )

    def qkv(self, x):
        draw, (heads, kv_heads), dim = self.draw, self.draw.heads(), self.draw.head_size(self.multiple)
        columns, (gain, norm) = (heads + 2 * kv_heads) * dim, self.norm()
        positions = draw.maybe(draw.integers(*self.rows[-draw.randint(1, 3) :], below=2**17), 0.75)
        pairs = draw.maybe(dim // 4, 0.2) or dim // 2
        if not positions:
            table = draw.normal(
                *draw.broadcast(*self.rows), pairs, dtype=draw.wide, then=np.sin, frozen=draw.chance(0.8)
            )
            rotation = dict(rotations=draw.maybe((table, table), 0.6 * bool(pairs)))
        elif pairs and draw.chance(0.2):
            rotation = dict(frequencies=draw.frequencies(pairs))
        else:
            rotation = dict(theta=draw.maybe(5e5), rotary_dim=2 * pairs if 2 * pairs < dim else None)
        head_norms = {name: draw.vector(dim, mean=0.5) for name in ("q_norm", "k_norm")}
        return self.call(
            *("norm_qkv", x, gain, self.matrix(self.d, columns), positions),
            heads=heads,
            kv_heads=kv_heads,
            bias=draw.maybe(draw.vector(columns)),
            norm=norm,
            **rotation,
            **(draw.maybe(head_norms, 0.4) or {}),
        )


def linear(draw):
    layers = Layers(draw)
    return layers.linear(layers.d, draw.maybe(layers.stream(layers.d), 0.7))


def norm_mlp(draw):
    layers = Layers(draw)
    if draw.chance(0.6):
        return layers.mlp(layers.stream(layers.d), layers.d, None)
    outputs = layers.width()
    return layers.mlp(layers.stream(layers.d), outputs, draw.one_of(False, layers.stream(outputs)))


def norm_qkv(draw):
    layers = Layers(draw)
    return layers.qkv(layers.stream(layers.d))


def in_turn(ops, stream, first, mlp, qkv):
    stream = ops.linear(*first[0], residual=stream, **first[1])
    stream = ops.norm_mlp(stream, *mlp[0][1:], **mlp[1])
    return ops.norm_qkv(stream, *qkv[0][1:], **qkv[1])


def layers_in_turn(*args, is_chained):
    run = functools.partial(in_turn, xt, *args)
    return chained(run) if is_chained else run()


def consecutive_layers(draw):
    """From one attention to the next. Each hands on its mean squares, and in decoding they are chained."""
    layers = Layers(draw, is_decoding=draw.chance(0.75))
    if layers.is_decoding and draw.chance(0.7):  # Chains take few rows, and weights that fit the registers.
        layers.rows, draw.has_gradients = (draw.size(4, 8, least=1), 1), False
        layers.width = lambda: draw.size(200, 3072, multiple=16, real=(576, 1024, 1536), least=1)
        layers.d = layers.width()
    stream = Form(xt.Stream.of, lambda x: x, (draw.normal(*layers.rows, layers.d),))
    each = layers.linear(layers.d, None), layers.mlp(None, layers.d, None), layers.qkv(None)
    both = Form(layers_in_turn, lambda *args, is_chained: in_turn(textbook, *args), ())
    return call(both, stream, *(x[1:] for x in each), is_chained=not draw.has_gradients)


def accumulate_gradient(draw):
    draw.prefer("bfloat16", "float16")
    rows, d, f, draw.precision = draw.rows(), draw.width(8), draw.width(8), draw.wide
    total = draw.normal(d, f, dtype=draw.wide)
    return call("accumulate_gradient", total, draw.normal(*rows, d), draw.normal(*rows, f))


def expert_matrices(draw):
    return weights.quantized if draw.dtype != "float64" and draw.chance(0.3) else weights.plain


def grouped_matmul(draw):
    draw.prefer("bfloat16", "float16")
    m, groups, transposed = draw.size(300, 32768), draw.size(8, 256), draw.chance(0.3)
    k, n = (draw.width(draw.one_of(1, 8, 8), small=140) for _ in range(2))
    draw.budget(m, max(groups, 1), max(k, n) // 8)  # The textbook multiplies each row by each matrix.
    total, evenness = round(m * draw.one_of(1, 1, 0.7, 1.2)), draw.one_of(0.1, 1, 100)

    def sizes(rng, shape):
        return rng.multinomial(total, rng.dirichlet([evenness] * groups)) if groups else np.zeros(0)

    w = expert_matrices(draw)(draw, groups, k, n, transposed=transposed)
    arrays = draw.normal(m, k), w, draw.array((groups,), "int32", sizes)
    return call("grouped_matmul", *arrays, transpose_w=transposed, **precision_options(draw))


def moe(draw):
    draw.prefer("bfloat16", "bfloat16", "float16")
    rows, experts = draw.one_of(draw.rows(100, 16384), draw.rows(16, 16)), draw.size(6, 128, least=1)
    d, f = (draw.size(140, 4096, multiple=draw.one_of(1, 16, 16), real=(512, 768, 2048, 2880)) for _ in "df")
    draw.budget(*rows, experts, max(d, f))
    top_k, is_gated, matrix = draw.size(3, 8), draw.chance(0.8), expert_matrices(draw)
    skipped = draw.chance(0.3)  # Ids of no expert.
    biases = dict(up_bias=draw.vector(experts, f), down_bias=draw.vector(experts, d))
    biases["gate_bias"] = draw.vector(experts, f) if is_gated else None
    return call(
        "moe",
        draw.normal(*rows, d),
        draw.integers(*rows, top_k, low=-skipped, below=experts + skipped),
        draw.normal(*rows, top_k, dtype=draw.one_of(draw.dtype, draw.wide)),
        matrix(draw, experts, d, f) if is_gated else None,
        *(matrix(draw, experts, d, f), matrix(draw, experts, f, d)),
        activation=activation(draw, is_gated),
        **(draw.maybe(biases) or {}),
    )


def head_options(draw):
    """The tokens' axes, the vocabulary's size, and the options that both losses have."""
    draw.prefer("bfloat16", "bfloat16", "float16")
    rows, vocab = draw.rows(), draw.size(600, 2**18, real=VOCABULARIES, least=1)
    draw.budget(*rows, vocab)
    tokens = max(math.prod(rows), 1)
    options = dict(
        weights=draw.maybe(draw.normal(*rows, dtype=draw.wide, then=lambda x: abs(x) + 0.5)),
        reduction=draw.one_of("mean", "sum", "none"),
        chunk_tokens=draw.maybe(draw.randint(-(-tokens // 4), tokens)),
        soft_cap=draw.maybe(3.0, 0.25),
        transpose_table=draw.chance(0.3),
    )
    draw.mean_of = tokens if options["reduction"] == "mean" else 1
    return rows, vocab, options


def linear_cross_entropy(draw):
    (rows, vocab, options), fp8 = head_options(draw), draw.maybe(True, 0.2)
    d, matrix = draw.width(16 if fp8 else draw.one_of(1, 8, 8)), weights.with_codes if fp8 else weights.plain
    if fp8:
        draw.precision = "fp8"
    elif draw.dtype != "float64" and draw.chance(0.1):
        matrix = weights.quantized
    ignored, ignore_index = draw.one_of(0, 0.3, 0.9), draw.maybe(draw.one_of(-1, 0, vocab))

    def labels(rng, shape):
        chosen = np.where(rng.random(shape) < 0.1, vocab - 1, rng.integers(vocab, size=shape))
        return np.where(rng.random(shape) < ignored, -100 if ignore_index is None else ignore_index, chosen)

    table = matrix(draw, d, vocab, transposed=not options["transpose_table"])
    return call(
        *("linear_cross_entropy", draw.normal(*rows, d), table, draw.array(rows, "int32", labels)),
        bias=draw.maybe(draw.vector(vocab), 0.25),
        # With one class, the smoothing's term of the gradient cancels the rest, and only rounding is left.
        label_smoothing=draw.maybe(0.3, 0.25 * (vocab > 1)),
        ignore_index=ignore_index,
        z_loss=draw.maybe(0.05, 0.25),
        fp8=fp8,
        **options,
    )


def linear_kl_divergence(draw):
    (rows, vocab, options), arrays = head_options(draw), []
    options |= dict(transpose_teacher_table=draw.chance(0.3), teacher_soft_cap=draw.maybe(2.0, 0.25))
    for name, frozen in ("transpose_table", None), ("transpose_teacher_table", draw.chance(0.8)):
        d = draw.width(draw.one_of(1, 8, 8))
        table = weights.plain(draw, d, vocab, transposed=not options[name], frozen=frozen)
        arrays += draw.normal(*rows, d, frozen=frozen), table
    return call("linear_kl_divergence", *arrays, temperature=draw.maybe(draw.one_of(0.7, 2.0)), **options)
