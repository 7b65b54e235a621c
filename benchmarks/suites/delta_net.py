"""What a Gated DeltaNet layer has besides the chunked rule, against XLA, at the sizes of Qwen3.5."""

import jax
import jax.numpy as jnp
from jax import lax

import xtrain_jax as xt
from benchmarks.harness.case import Case, normal
from benchmarks.suites.rowwise import with_backward
from xtrain_jax.models.recurrent import MixerInputs

MIXER = xt.GatedDeltaNet(key_heads=16, heads=32, key_dim=128, value_dim=128)
WIDTH, CHANNELS, SPLIT = 2560, MIXER.widths.qkv, (2048, 4096)
LAYERS, STEPS = 24, 8  # The states of so many layers do not all stay in the L2 cache.
TRAINING, DECODING = "Gated DeltaNet's convolution and norm", "Gated DeltaNet's decoding step, for each layer"


def on_xla(function):
    def plain(*args):
        with xt.implementation("xla"):
            return function(*args)

    return plain


def case(name, inputs, function, **options):
    return Case(name, inputs, {"ours": function, "XLA": on_xla(function)}, tolerance=1e-2, **options)


def both_passes(name, inputs, function, count, *, size, passes):
    """`passes` counts the arrays of `size` bytes that move, forward and backward."""

    def with_cotangent():
        args = inputs()
        return jax.tree.map(lambda y: normal(9, y.shape, y.dtype), jax.eval_shape(function, *args)), *args

    yield case(name, inputs, function, bytes=passes[0] * size, group=TRAINING)
    both = with_backward(function, count)
    yield case(f"{name} with backward", with_cotangent, both, bytes=sum(passes) * size, group=TRAINING)


def convolution(batch, seq, packed):
    def inputs():
        ids = jnp.cumsum(normal(2, (batch, seq)) > 3, 1) if packed else None
        return normal(0, (batch, seq, CHANNELS)), normal(1, (4, CHANNELS)), ids

    def convolve(x, weight, segment_ids):
        return xt.causal_conv(x, weight, segment_ids=segment_ids, split=SPLIT)[0]

    name = f"causal_conv {batch}×{seq}×{CHANNELS}" + " packed" * packed
    return both_passes(name, inputs, convolve, 2, size=2 * batch * seq * CHANNELS, passes=(2, 3))


def gated_norm(tokens):
    shape = tokens, MIXER.heads, MIXER.value_dim

    def inputs():
        return normal(0, shape), normal(1, shape), normal(2, shape[-1:])

    name, size = f"gated_rms_norm {'×'.join(map(str, shape))}", 2 * tokens * MIXER.widths.out
    return both_passes(name, inputs, xt.gated_rms_norm, 3, size=size, passes=(3, 5))


def decoding(batch):
    """The mixer from its projections' outputs on. Each layer's output is the next one's gate."""
    layers = min(LAYERS, max(2, 256 // batch))

    def inputs():
        weights = MIXER.init(jax.random.key(0), WIDTH)
        weights |= {name: weights[name].astype(jnp.bfloat16) for name in ("conv", "gates", "norm")}
        states = [MIXER.empty_state(batch, jnp.bfloat16) for _ in range(layers)]
        gate = normal(2, (batch, 1, MIXER.widths.out))
        return (gate, states), weights, normal(0, (batch, 1, WIDTH)), normal(1, (batch, 1, CHANNELS))

    def steps(carry, weights, x, qkv):
        def step(_, carry):
            (y, states), given = carry, (x, qkv, weights)
            for i, state in enumerate(states):
                y, given = lax.optimization_barrier((y, given))  # so that no layer shares another's work
                y, states[i] = MIXER.mix(given[2], MixerInputs(*given[:2], y, None, None, 1e-6), state)
            return y, states

        return lax.fori_loop(0, STEPS, step, carry)

    size = 4 * batch * MIXER.heads * MIXER.key_dim * MIXER.value_dim
    compare = dict.fromkeys(("ours", "XLA"), lambda carry: carry[1])  # A chain of gates magnifies rounding.
    options = dict(chained=True, compare=compare, repeats=STEPS * layers, bytes=2 * size, group=DECODING)
    return case(f"batch {batch}, {MIXER.heads} heads of {MIXER.key_dim}", inputs, steps, **options)


def cases():
    for shape in ((4, 4096, False), (4, 4096, True), (1, 1024, False)):
        yield from convolution(*shape)
    yield from gated_norm(16384)
    yield from map(decoding, (1, 16, 128))
