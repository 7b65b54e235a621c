"""PyTorch's fused AdamW on the layers' matrices alone: `LAYERS ROWS COLUMNS ROWS COLUMNS...`."""

import itertools
import sys

from benchmarks.peers import torch_timer


def main(layers: int, *sizes: int) -> None:
    import torch  # pyright: ignore[reportMissingImports]

    shapes = list(itertools.batched(sizes, 2)) * layers
    params = [torch.nn.Parameter(torch.randn(shape, device="cuda")) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    torch_timer.serve(torch.optim.AdamW(params, fused=True).step, chained=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
