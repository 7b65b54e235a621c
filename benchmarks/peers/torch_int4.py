"""PyTorch's int4 GEMM, with each of so many copies of the weights: `ROWS K N COPIES`.

It takes groups of 128 and bfloat16 scales. The figure is the wall time of a replayed CUDA graph.
"""

import sys
import time

GROUP = 128
REPLAYS = 50


def main(rows: int, k: int, n: int, copies: int) -> None:
    import torch  # pyright: ignore[reportMissingImports]

    def weights():
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
        return torch._convert_weight_to_int4pack(codes, 8)

    x, scales = (torch.randn(shape).bfloat16().cuda() for shape in ((rows, k), (k // GROUP, n, 2)))
    every = [weights() for _ in range(copies)]

    def gemms():
        return [torch._weight_int4pack_mm(x, w, GROUP, scales) for w in every]

    gemms()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gemms()

    def microseconds() -> float:
        begun = time.perf_counter()
        for _ in range(REPLAYS):
            graph.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - begun) / REPLAYS * 1e6

    print("ready", flush=True)
    input()  # until the GPU is free
    print(min(microseconds() for _ in range(5)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
