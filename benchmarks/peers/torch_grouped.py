"""PyTorch's grouped GEMM, in whichever layout of the weights it is faster with: `K N SIZE...`."""

import functools
import sys

from benchmarks.peers import torch_timer


def main(k: int, n: int, *sizes: int) -> None:
    import torch  # pyright: ignore[reportMissingImports]

    x, w = (
        torch.randn(s, dtype=torch.bfloat16, device="cuda") for s in ((sum(sizes), k), (len(sizes), k, n))
    )
    multiply = functools.partial(
        torch._grouped_mm, x, offs=torch.tensor(sizes, device="cuda").cumsum(0).int()
    )
    torch_timer.serve(*(functools.partial(multiply, layout) for layout in (w, w.mT.contiguous().mT)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
