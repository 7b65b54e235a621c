"""Programs on the public API that between them launch every kernel and reach every block of inline PTX.

tests/kernels/test_assembly.py compiles them, and names any block that none reaches.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

import xtrain_jax as xt
from tests.support.activations import erf_gelu
from xtrain_jax.generation import cache
from xtrain_jax.generation.weights import for_decoding
from xtrain_jax.models.params import abstract_params, in_fp8_products
from xtrain_jax.models.transformer import loss
from xtrain_jax.models.weights import Adapted
from xtrain_jax.optim.muon_momentum import Momentum
from xtrain_jax.training.settings import PRESETS


class Program(NamedTuple):
    function: Callable
    args: tuple
    x64: bool = False
    arch: str = "sm_90"


def _maker(dtype):
    return lambda *shape: jax.ShapeDtypeStruct(shape, dtype)


bf16, f16, f32, f64, i32 = map(_maker, ("bfloat16", "float16", "float32", "float64", "int32"))


def forward(function, *args, **options):
    return Program(functools.partial(function, **options), args)


def both_passes(function, *args, **options):
    def program(*args):
        outputs, pull_back = jax.vjp(functools.partial(function, **options), *args)
        return outputs, [x for x in jax.tree.leaves(pull_back(outputs)) if x.dtype != jax.dtypes.float0]

    return Program(program, args)


def on(arch, program):
    return program._replace(arch=arch)


def quantized(*shape, **options):
    quantize = functools.partial(xt.quantize, **options)
    return jax.eval_shape(quantize if len(shape) == 2 else jax.vmap(quantize), f32(*shape))


def model_step(preset, *, fp8=False, packed=False, **changes):
    """Both passes of one layer and the head, and AdamW."""
    config = dataclasses.replace(PRESETS[preset].model, layers=1, **changes)
    params = jax.eval_shape(functools.partial(xt.init_params, config), jax.random.key(0))
    tx = xt.adamw(1e-3, max_grad_norm=1.0, compute_dtype="bfloat16", fp8=fp8 and in_fp8_products)

    def step(params, state, tokens):
        options = dict(segment_ids=tokens if packed else None, fp8=fp8)
        grads = jax.grad(lambda p: loss(config, p, tokens, tokens, **options))(state.compute_params)
        return tx.step(params, grads, state)

    return Program(
        jax.jit(step, donate_argnums=(0, 1)), (params, jax.eval_shape(tx.init, params), i32(8, 2048))
    )


def decoder_layer(rows, matrix, *, head_norms=False, transposed=False):
    def layer(x, norm, head_norm, positions, qkv, out, gate_up, down):
        norms = dict(q_norm=head_norm, k_norm=head_norm) if head_norms else {}
        queued = xt.Queued(qkv, out, transposed=transposed)
        (q, k, v), x = xt.norm_qkv(x, norm, queued, positions, heads=32, kv_heads=8, **norms)
        x = xt.linear(q.reshape(x.shape), out, residual=x)
        return xt.norm_mlp(x, norm, gate_up, down), k, v

    shapes = (3072, 2048) if transposed else (2048, 3072), (2048, 2048), (2048, 16384), (8192, 2048)
    args = bf16(rows, 1, 2048), bf16(2048), bf16(64), i32(rows, 1)
    return Program(layer, (*args, *(matrix(*shape) for shape in shapes)))


def decoding_step(rows):
    """Two layers of a decoding step, with norms after the branches and on the heads."""
    config = dataclasses.replace(PRESETS["qwen3-0.6b"].model, layers=2, norm_places="both")

    def step(params, tokens):
        kept = cache.empty(config, params.embedding, rows, 64)
        return cache.decode(*for_decoding(config, params, math.inf), kept, tokens, tokens)

    return Program(step, (jax.tree.map(lambda x: bf16(*x.shape), abstract_params(config)), i32(rows)))


def qkv_layer(tokens, dim, passes=both_passes, *, head_norms=False, **options):
    def layer(x, norm, w, bias, head_norm, positions):
        given = dict(q_norm=head_norm, k_norm=head_norm) if head_norms else {}
        given |= dict(positions=positions) if "rotary_dim" in options else {}
        return xt.norm_qkv(x, norm, w, heads=12, kv_heads=12, bias=bias, **given, **options)

    return passes(
        layer, bf16(tokens, 768), bf16(768), bf16(768, 36 * dim), bf16(36 * dim), bf16(dim), i32(tokens)
    )


def decode_attention(rows, slots, dim, **options):
    new, cache = bf16(rows, 8, dim), bf16(rows, 8, slots, dim)
    return forward(xt.decode_attention, bf16(rows, 32, dim), new, new, cache, cache, i32(rows), **options)


def paged_decode_attention(rows, dtype):
    new, pool = bf16(rows, 8, 128), jax.ShapeDtypeStruct((8, 1024, 64, 128), dtype)

    def attend(pages, *args):
        return xt.decode_attention(*args, pages=pages)

    return Program(attend, (i32(rows, 32), bf16(rows, 16, 128), new, new, pool, pool, i32(rows)))


def attention(q, k, dim, dtype=bf16, *, heads=8, kv_heads=2, lengths=False, **options):
    def attend(q, k, v, kv_lengths):
        return xt.attention(q, k, v, kv_lengths=kv_lengths if lengths else None, **options)

    keys = dtype(2, k, kv_heads, dim)
    return both_passes(attend, dtype(2, q, heads, dim), keys, keys, i32(2))


def delta_rule(batch, seq, key_heads, heads, dim, dtype=bf16, **options):
    keys, gates = dtype(batch, seq, key_heads, dim), f32(batch, seq, heads)
    return both_passes(
        xt.gated_delta_rule, keys, keys, dtype(batch, seq, heads, dim), gates, gates, **options
    )


def programmed_attention():
    def attend(q, k, v, slopes, sinks, prefixes):
        return xt.attention(
            *(q, k, v),
            score_mod=lambda score, batch, head, query, key: score + slopes[head] * (key - query),
            mask_mod=lambda batch, head, query, key: (key <= query) | (key < prefixes[batch]),
            sinks=sinks,
            return_lse=True,
        )

    q, keys = bf16(2, 1000, 8, 128), bf16(2, 1000, 2, 128)
    return both_passes(attend, q, keys, keys, f32(8), f32(8), i32(2))


def programmed_decode_attention():
    def attend(sinks, key, *args):
        options = dict(soft_cap=30.0, sinks=sinks, dropout=0.1, key=key, return_lse=True)
        return xt.decode_attention(
            *args, mask_mod=lambda batch, head, query, key: abs(key - head) > 1, **options
        )

    return Program(attend, (f32(32), jax.eval_shape(jax.random.key, 0), *decode_attention(1, 4096, 64).args))


def experts(tokens, matrix, passes, bias=None):
    def layer(bias, *args):
        return xt.moe(*args, gate_bias=bias, up_bias=bias)

    stacks = matrix(8, 1024, 512), matrix(8, 1024, 512), matrix(8, 512, 1024)
    return passes(layer, bias, bf16(tokens, 1024), i32(tokens, 2), f32(tokens, 2), *stacks)


def convolution():
    def convolve(x, weight, segment_ids):
        return xt.causal_conv(x, weight, segment_ids=segment_ids, split=(2048, 4096))[0]

    return both_passes(convolve, bf16(4, 4096, 8192), bf16(4, 8192), i32(4, 4096))


def delta_rule_step():
    def step(*args):
        return xt.gated_delta_rule(*args[:-1], initial_state=args[-1], normalize_qk=True)

    keys, gates = bf16(8, 1, 16, 128), f32(8, 1, 32)
    return forward(step, keys, keys, bf16(8, 1, 32, 128), gates, gates, f32(8, 32, 128, 128))


def in_float64(make, *args, **options):
    with jax.enable_x64():
        return make(*args, **options)._replace(x64=True)


def on_a_mesh(program):
    """Each of two devices runs all of `program`, whose GEMMs then have the dynamic tile schedule."""
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    args = (x.update(sharding=jax.NamedSharding(mesh, jax.P())) for x in program.args)
    return Program(program.function, tuple(args))


def adamw(params, **options):
    tx = xt.adamw(1e-3, **options)
    return Program(jax.jit(tx.step, donate_argnums=(0, 2)), (params, params, jax.eval_shape(tx.init, params)))


def gelu_mlp(tokens, passes=both_passes, parts=1):
    def layer(x, norm, up, down, bias):
        biases = dict(norm_bias=norm, gate_up_bias=bias, down_bias=norm)
        return xt.norm_mlp(x, norm, up, down, activation=erf_gelu, norm="layer", **biases)

    return passes(layer, bf16(tokens, 768), bf16(768), bf16(768, 3072), bf16(3072 // parts, 768), bf16(3072))


def biased_head(**options):
    def head(x, table, bias, labels):
        return xt.linear_cross_entropy(x, table, labels, bias=bias, **options)

    return both_passes(head, bf16(4096, 768), bf16(50257, 768), f32(50257), i32(4096))


def lora_mlp(matrix, **options):
    def layer(x, factors, norm, bases):
        def of_trained(x, factors):
            return xt.norm_mlp(
                x, norm, *(Adapted(w, *ab) for w, ab in zip(bases, factors, strict=True)), **options
            )

        y, pull_back = jax.vjp(of_trained, x, factors)
        return y, pull_back(y)

    shapes = (2048, 8192), (4096, 2048)
    factors = [(bf16(k, 16), bf16(16, n)) for k, n in shapes]
    return Program(layer, (bf16(4096, 2048), factors, bf16(2048), [matrix(*shape) for shape in shapes]))


int4, int8 = (functools.partial(quantized, bits=bits) for bits in (4, 8))
int4_by_column = functools.partial(int4, group_size=None)

# Each makes its program, so that importing this module traces nothing.
PROGRAMS = {
    "step_qwen3": lambda: model_step("qwen3-0.6b"),
    "step_smol_packed_biases": lambda: model_step("smol-135m", packed=True, qkv_bias=True, mlp_bias=True),
    "step_llama": lambda: model_step("llama-1b"),
    "fp8_step_qwen3": lambda: model_step("qwen3-0.6b", fp8=True),
    "fp8_step_smol": lambda: model_step("smol-135m", fp8=True),
    "fp8_matmul": lambda: both_passes(xt.linear, bf16(1000, 4112), bf16(4112, 528), fp8=True),
    "qkv_layer_norm": lambda: qkv_layer(32768, 64, norm="layer"),
    "qkv_partial_rope": lambda: qkv_layer(4096, 80, norm="layer", rotary_dim=32, head_norms=True),
    "qkv_decode": lambda: qkv_layer(4, 80, forward, rotary_dim=32, head_norms=True),
    "gemm_16_bits": lambda: on_a_mesh(both_passes(xt.matmul, f16(4096, 4096), f16(4096, 4096))),
    "gemm_unaligned": lambda: both_passes(xt.matmul, bf16(1001, 515), bf16(515, 259)),
    "gemm_split_k": lambda: forward(xt.matmul, bf16(128, 65536), bf16(65536, 128)),
    "gemm_float32": lambda: forward(xt.matmul, f32(4096, 4096), f32(4096, 4096)),
    "gemm_float32_small": lambda: forward(xt.matmul, f32(257, 130), f32(130, 67)),
    "gemm_tf32": lambda: forward(xt.matmul, f32(1024, 1024), f32(1024, 1024), precision="default"),
    "gemm_float64": lambda: in_float64(forward, xt.matmul, f64(257, 130), f64(130, 67)),
    "gemm_accumulate": lambda: forward(
        xt.accumulate_gradient, f32(1024, 512), bf16(4096, 1024), bf16(4096, 512)
    ),
    "grouped_gemm": lambda: both_passes(xt.grouped_matmul, bf16(4096, 1024), bf16(8, 1024, 512), i32(8)),
    "grouped_int4": lambda: forward(xt.grouped_matmul, bf16(4096, 1024), int4(8, 1024, 512), i32(8)),
    "quantized_int4": lambda: both_passes(xt.matmul, bf16(2048, 2048), int4(2048, 2048)),
    "quantized_int8_split_k": lambda: forward(xt.matmul, f16(64, 8192), int8(8192, 1024)),
    "quantized_float32": lambda: forward(xt.matmul, f32(7, 6144), int4_by_column(6144, 2048)),
    "skinny_int4": lambda: forward(xt.matmul, bf16(16, 6144), int4_by_column(6144, 2048)),
    "skinny_int4_large": lambda: forward(xt.matmul, bf16(16, 8192), int4(8192, 28672)),
    "skinny_layer_1": lambda: decoder_layer(1, bf16, transposed=True),
    "skinny_layer_32": lambda: decoder_layer(32, bf16, head_norms=True),
    "skinny_chain": lambda: decoding_step(1),
    "skinny_tiled": lambda: decoding_step(100),
    "skinny_layer_int4_1": lambda: decoder_layer(1, int4),
    "skinny_layer_int8_8": lambda: decoder_layer(8, int8),
    "decode_attention_1": lambda: decode_attention(1, 4096, 64, ring=True),
    "decode_attention_32": lambda: decode_attention(32, 512, 128, window=256),
    "decode_attention_192": lambda: decode_attention(8, 1024, 192),
    "decode_attention_paged_4": lambda: paged_decode_attention(4, jnp.bfloat16),
    "decode_attention_cascade_fp8": lambda: paged_decode_attention(256, jnp.float8_e4m3fn),
    "decode_attention_programmed": programmed_decode_attention,
    "attention_lengths": lambda: attention(500, 1000, 128, f16, lengths=True, is_causal=True),
    "attention_window_256": lambda: attention(2048, 2048, 256, kv_heads=1, window=512),
    "attention_programmed": programmed_attention,
    "sm80_attention_lengths": lambda: on(
        "sm_86", attention(500, 1000, 96, f16, lengths=True, is_causal=True)
    ),
    "sm80_attention": lambda: on("sm_120", attention(2048, 2048, 64, is_causal=True)),
    "sm80_decode_attention_256": lambda: on("sm_80", decode_attention(8, 2048, 256)),
    "sm80_skinny_int8": lambda: on("sm_86", forward(xt.matmul, bf16(32, 2048), int8(2048, 32000))),
    "sm80_moe": lambda: on("sm_89", experts(4096, bf16, both_passes)),
    "sm80_cross_entropy": lambda: on("sm_80", biased_head(soft_cap=30.0)),
    "sm80_cross_entropy_forward": lambda: on(
        "sm_80", forward(xt.linear_cross_entropy, bf16(4096, 768), bf16(32000, 768), i32(4096))
    ),
    "delta_rule": lambda: delta_rule(4, 4096, 16, 32, 128, normalize_qk=True),
    "moe": lambda: experts(4096, bf16, both_passes),
    "moe_int4": lambda: experts(4096, int4, forward),
    "moe_biases": lambda: experts(4096, bf16, forward, bf16(8, 512)),
    "moe_decode": lambda: experts(1, int4, forward, bf16(8, 512)),
    "cross_entropy_by_token": lambda: both_passes(
        xt.linear_cross_entropy,
        bf16(4096, 512),
        bf16(512, 32001),
        i32(4096),
        reduction="none",
        transpose_table=True,
    ),
    "mlp_gelu": lambda: gelu_mlp(32768),
    "mlp_gelu_gated": lambda: gelu_mlp(512, parts=2),
    "mlp_gelu_decode": lambda: gelu_mlp(4, forward),
    "cross_entropy_bias_cap": lambda: biased_head(soft_cap=30.0),
    "cross_entropy_bias_fp8": lambda: biased_head(fp8=True),
    "kl_divergence": lambda: forward(
        jax.grad(xt.linear_kl_divergence), *(bf16(rows, d) for d in (512, 768) for rows in (4096, 32001))
    ),
    "lora_int4": lambda: lora_mlp(int4),
    "lora_fp8": lambda: lora_mlp(bf16, fp8=True),
    "rowwise_rms_norm": lambda: both_passes(
        xt.add_rms_norm, bf16(16384, 4096), bf16(16384, 4096), bf16(4096)
    ),
    "rowwise_rms_norm_7": lambda: both_passes(xt.rms_norm, f32(7, 6144), f32(6144)),
    "rowwise_layer_norm": lambda: both_passes(xt.layer_norm, f32(1000, 771), f32(771), f32(771)),
    "rowwise_layer_norm_wide": lambda: both_passes(
        xt.layer_norm, bf16(512, 131072), bf16(131072), bf16(131072)
    ),
    "rowwise_rms_norm_l2_prefetch": lambda: both_passes(xt.rms_norm, f32(2048, 16384), f32(16384)),
    "rowwise_float64": lambda: in_float64(both_passes, xt.layer_norm, f64(1000, 771), f64(771), f64(771)),
    "rowwise_rope": lambda: both_passes(xt.rope, bf16(4, 512, 8, 192), i32(4, 512), pairing="interleaved"),
    "rowwise_rope_qkv": lambda: both_passes(xt.rope_qkv, bf16(4, 512, 12, 64), i32(4, 512), kv_heads=2),
    "rowwise_silu_mul": lambda: both_passes(xt.silu_mul, bf16(4096, 2048)),
    "causal_conv": convolution,
    "delta_rule_step": delta_rule_step,
    "scatter_rows_add": lambda: both_passes(xt.rows_add, f32(32000, 1001), i32(5000), bf16(5000, 1001)),
    "scatter_few_rows": lambda: forward(xt.rows_add, bf16(7, 6144), i32(3), bf16(3, 6144)),
    "orthogonalize_wide": lambda: forward(xt.orthogonalize, f16(16, 2048, 8192)),
    "orthogonalize_tall": lambda: forward(xt.orthogonalize, bf16(30, 1531, 570)),
    "muon_momentum": lambda: forward(
        Momentum(xt.MuonLayout(), "frobenius"), f32(6), f32(), [(f32(577, 192), bf16(577, 192))] * 3
    ),
    "multi_tensor_adamw": lambda: adamw([bf16(1000 + i) for i in range(5)]),
    "multi_tensor_float64": lambda: in_float64(adamw, [f64(1000), f64(64, 33)]),
    "multi_tensor_packed": lambda: adamw([f32(8 * i + 8, 64) for i in range(40)], pack_moments=True),
    "multi_tensor_8bit": lambda: adamw([bf16(1000, 576)] * 3 + [bf16(576)], mu_dtype="int8", nu_dtype="int8"),
    "multi_tensor_nesterov": lambda: adamw([f32(99, 64)], nesterov=True, eps_root=1e-9, nu_dtype="int8"),
    "multi_tensor_clip": lambda: both_passes(xt.clip_by_global_norm, [f32(4096, 64), f32(100)], max_norm=1.0),
}
