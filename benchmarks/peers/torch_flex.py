"""FlexAttention under `torch.compile`, with its backward pass, on the variant that is named.

Its block mask is made beforehand and is not timed, even where ours is made in each call.
"""

import functools
import sys

from benchmarks.peers import torch_timer
from benchmarks.peers.attention_variants import PACKED, TRACED, TUNED, UNTUNED


def main(name: str) -> None:
    import torch  # pyright: ignore[reportMissingImports]
    from torch.nn.attention import flex_attention as flex  # pyright: ignore[reportMissingImports]

    variant = (TUNED | UNTUNED | TRACED | PACKED)[name]
    batch, length, heads, kv_heads, dim = variant.shape
    q, k, v, cotangent = (
        torch.randn(batch, n, length, dim, dtype=torch.bfloat16, device="cuda")
        for n in (heads, kv_heads, kv_heads, heads)
    )
    arrays = [torch.tensor(x, device="cuda") for x in variant.arrays(*variant.shape)]
    inputs = [x.requires_grad_() for x in (q, k, v, *arrays[: variant.learnt])]
    score_mod, mask_mod = variant.functions(torch, *arrays)
    blocks = mask_mod and flex.create_block_mask(
        mask_mod, batch if name in TRACED | PACKED else None, None, length, length
    )
    mode = "max-autotune-no-cudagraphs" if name in PACKED else None
    attend = torch.compile(flex.flex_attention, dynamic=False, mode=mode)

    def both_passes(**options):
        out = attend(q, k, v, score_mod, blocks, enable_gqa=True, kernel_options=options or None)
        return torch.autograd.grad(out, inputs, cotangent)

    # With a learnt table its default tiles overflow shared memory, so it gets the faster of two that fit.
    smaller = dict(BLOCK_M=128, BLOCK_N=64), dict(BLOCK_M=64, BLOCK_N=64)
    torch_timer.serve(*(functools.partial(both_passes, **x) for x in (smaller if variant.learnt else [{}])))


if __name__ == "__main__":
    main(sys.argv[1])
