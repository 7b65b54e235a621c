"""The PyTorch step with its products in fp8 by `torch._scaled_mm`, following torchao's default recipe.

That has one scale for each tensor, from its current values; e5m2 for gradients; and fast accumulation
forwards. It is torchao's fastest recipe.
"""

import functools

import torch

from benchmarks.steps import torch_compile, turns


def rounded(x, dtype=torch.float8_e4m3fn):
    """The codes and their scale."""
    largest = torch.finfo(dtype).max
    inverse = largest / x.abs().max().float().clamp(min=1e-12)
    return (x.float() * inverse).clamp(-largest, largest).to(dtype), inverse.reciprocal()


def product(a, b, *, fast=False):
    by_column = b[0].t().contiguous().t()
    return torch._scaled_mm(
        a[0].contiguous(), by_column, a[1], b[1], out_dtype=torch.bfloat16, use_fast_accum=fast
    )


def transposed(operand):
    return operand[0].t(), operand[1]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w):
        context.save_for_backward(x, w)
        return product(rounded(x), transposed(rounded(w)), fast=True)

    @staticmethod
    def backward(context, dy):
        (x, w), dy = map(rounded, context.saved_tensors), rounded(dy, torch.float8_e5m2)
        return product(dy, w), product(transposed(dy), x)


def linear(x, w, bias=None):
    y = Product.apply(x.bfloat16().flatten(0, -2), w).unflatten(0, x.shape[:-1])
    return y if bias is None else y + bias.bfloat16()


if __name__ == "__main__":
    turns.serve(functools.partial(torch_compile.stages, linear=linear))
