"""The same model in PyTorch: `torch.compile` on each layer and the head, cuDNN's attention, fused AdamW."""

import functools
import time
import types

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.steps import turns


def matrix(rows, columns):
    return nn.Parameter(0.02 * torch.randn(rows, columns))


def ones(size, present=True):
    return nn.Parameter(torch.ones(size)) if present else None


def norm(x, weight):
    if weight is None:
        return x
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5) * weight).to(x.dtype)


def turn(x, cos, sin):
    low, high = x.float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, low * sin + high * cos], -1).bfloat16()


class Layer(nn.Module):
    def __init__(self, c, linear):
        super().__init__()
        self.linear = linear
        self.heads, self.head_dim = [c.heads, c.kv_heads, c.kv_heads], c.head_dim
        self.attention_norm, self.mlp_norm = ones(c.width), ones(c.width)
        self.q_norm, self.k_norm = ones(c.head_dim, c.qk_norm), ones(c.head_dim, c.qk_norm)
        self.qkv, self.out = (
            matrix(sum(self.heads) * c.head_dim, c.width),
            matrix(c.width, c.heads * c.head_dim),
        )
        self.qkv_bias = ones(len(self.qkv), c.qkv_bias)
        self.gate_up, self.down = matrix(2 * c.mlp_width, c.width), matrix(c.width, c.mlp_width)

    def forward(self, x, cos, sin):
        qkv = self.linear(norm(x, self.attention_norm), self.qkv, self.qkv_bias)
        q, k, v = qkv.unflatten(-1, (-1, self.head_dim)).split(self.heads, 2)
        q, k = turn(norm(q, self.q_norm), cos, sin), turn(norm(k, self.k_norm), cos, sin)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.linear(mixed.transpose(1, 2).flatten(2), self.out)
        gate, up = self.linear(norm(x, self.mlp_norm), self.gate_up).chunk(2, -1)
        return x + self.linear(functional.silu(gate) * up, self.down)


@torch.compile(dynamic=False)
def head_loss(linear, x, weight, table, labels):
    logits = linear(norm(x, weight), table).float()
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def training(shape, linear, depth):
    """A fresh model of `depth` layers, as a function that runs some steps and gives the last loss."""
    c = types.SimpleNamespace(**shape.model)
    table, final_norm = matrix(c.vocab_size, c.width), ones(c.width)
    layers = nn.ModuleList(Layer(c, linear) for _ in range(depth))
    for layer in layers:
        layer.compile(dynamic=False)
    params = [table, final_norm, *layers.parameters()]
    optimizer = torch.optim.AdamW(params, 1e-4, fused=True)
    half = c.head_dim // 2
    angles = torch.arange(shape.seq_len)[:, None, None] * 1e4 ** (-torch.arange(half) / half)
    cos, sin = angles.cos(), angles.sin()
    tokens = torch.randint(c.vocab_size, (shape.batch_size, shape.seq_len + 1))

    def steps(count):
        for _ in range(count):
            with torch.autocast("cuda", torch.bfloat16):
                x = functional.embedding(tokens[:, :-1], table).bfloat16()
                with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                    x = functools.reduce(lambda x, layer: layer(x, cos, sin), layers, x)
                loss = head_loss(linear, x, final_norm, table, tokens[:, 1:])
            loss.backward()
            nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return steps


def first_step(steps):
    begun = time.perf_counter()
    return steps(1), time.perf_counter() - begun


def prepare(shape, linear=functional.linear):
    torch.set_default_device("cuda")
    _, compiling = first_step(training(shape, linear, depth=1))  # All layers share this one's code.
    torch.cuda.empty_cache()

    def measure():
        steps = training(shape, linear, shape.model["layers"])
        loss, seconds = first_step(steps)
        torch.cuda.reset_peak_memory_stats()
        us = turns.microseconds(steps)
        return dict(
            us=us, gib=torch.cuda.max_memory_allocated() / 2**30, first_s=compiling + seconds, loss=loss
        )

    return measure


if __name__ == "__main__":
    turns.serve(prepare)
