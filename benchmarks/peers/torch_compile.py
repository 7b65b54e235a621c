"""The same model in PyTorch: `torch.compile` on each layer and the head, cuDNN's attention, fused AdamW."""

import contextlib
import functools
import gc
import types

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.steps import turns

ATTENTION = SDPBackend.CUDNN_ATTENTION


@contextlib.contextmanager
def mixed_precision():
    with torch.autocast("cuda", torch.bfloat16), sdpa_kernel(ATTENTION):
        yield


def matrix(rows, columns):
    return nn.Parameter(0.02 * torch.randn(rows, columns))


def ones(size, present=True):
    return nn.Parameter(torch.ones(size)) if present else None


def norm(x, weight):
    if weight is None:
        return x
    upcast = x.float()
    return (upcast * torch.rsqrt(upcast.square().mean(-1, keepdim=True) + 1e-5) * weight).to(x.dtype)


def rotate(x, cos, sin):
    low, high = x.float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, low * sin + high * cos], -1).bfloat16()


class TorchLayer(nn.Module):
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
        q, k = rotate(norm(q, self.q_norm), cos, sin), rotate(norm(k, self.k_norm), cos, sin)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.linear(mixed.transpose(1, 2).flatten(2), self.out)
        gate, up = self.linear(norm(x, self.mlp_norm), self.gate_up).chunk(2, -1)
        return x + self.linear(functional.silu(gate) * up, self.down)


@torch.compile(dynamic=False)
def head_loss(linear, x, weight, table, labels):
    logits = linear(norm(x, weight), table).float()
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


class TorchModel(nn.Module):
    """With `depth` layers, and a batch of random tokens."""

    def __init__(self, shape, depth, linear=functional.linear):
        super().__init__()
        c, self.linear = types.SimpleNamespace(**shape.model), linear
        self.table, self.final_norm = matrix(c.vocab_size, c.width), ones(c.width)
        self.layers = nn.ModuleList(TorchLayer(c, linear) for _ in range(depth))
        for layer in self.layers:
            layer.compile(dynamic=False)
        half = c.head_dim // 2
        angles = torch.arange(shape.seq_len)[:, None, None] * 1e4 ** (-torch.arange(half) / half)
        self.cos, self.sin = angles.cos(), angles.sin()
        self.tokens = torch.randint(c.vocab_size, (shape.batch_size, shape.seq_len + 1))

    def hidden(self):
        x = functional.embedding(self.tokens[:, :-1], self.table).bfloat16()
        with mixed_precision():
            return functools.reduce(lambda x, layer: layer(x, self.cos, self.sin), self.layers, x)

    def loss(self):
        x = self.hidden()
        with mixed_precision():
            return head_loss(self.linear, x, self.final_norm, self.table, self.tokens[:, 1:])


def compile_both_passes(forward):
    """And gives their memory back."""
    output = forward()
    output.backward(torch.ones_like(output))
    del output
    gc.collect()
    torch.cuda.empty_cache()


def stages(make_model, shape):
    """`make_model(shape, depth)` gives a module with a batch of its own, and `hidden()` and `loss()`."""
    torch.set_default_device("cuda")
    compile_both_passes(lambda: make_model(shape, depth=0).loss())
    yield {}

    compile_both_passes(lambda: make_model(shape, depth=1).hidden())  # Layers share their code.
    yield {}

    model = make_model(shape, shape.model["layers"])
    optimizer = torch.optim.AdamW(params := list(model.parameters()), 1e-4, fused=True)

    def steps(count):
        for _ in range(count):
            (loss := model.loss()).backward()
            nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    loss = steps(1)
    yield {}

    torch.cuda.reset_peak_memory_stats()
    us = turns.microseconds(steps)
    yield dict(us=us, gib=torch.cuda.max_memory_allocated() / 2**30, loss=loss)


if __name__ == "__main__":
    turns.serve(functools.partial(stages, TorchModel))
