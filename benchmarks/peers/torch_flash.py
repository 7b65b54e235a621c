"""PyTorch's FlashAttention-2, causal and with its backward pass: `BATCH LENGTH HEADS KV_HEADS DIM`."""

import functools
import sys

from benchmarks.peers import torch_timer


def main(batch: int, length: int, heads: int, kv_heads: int, dim: int) -> None:
    import torch  # pyright: ignore[reportMissingImports]
    from torch.nn.attention import SDPBackend, sdpa_kernel  # pyright: ignore[reportMissingImports]

    def both_passes(q, k, v, cotangent):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return torch.autograd.grad(out, (q, k, v), cotangent)

    counts, options = (heads, kv_heads, kv_heads, heads), dict(dtype=torch.bfloat16, device="cuda")
    arrays = [torch.randn(batch, length, n, dim, **options).transpose(1, 2) for n in counts]
    layouts = ([x.requires_grad_() for x in each] for each in ([x.contiguous() for x in arrays], arrays))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        torch_timer.serve(*(functools.partial(both_passes, *each) for each in layouts))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
