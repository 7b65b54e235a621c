"""flash-linear-attention's gated delta rule with its backward pass: `BATCH LENGTH HEADS KEY_HEADS DIM`."""

import sys

from benchmarks.peers import torch_timer


def main(batch: int, length: int, heads: int, key_heads: int, dim: int) -> None:
    import torch  # pyright: ignore[reportMissingImports]
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # pyright: ignore[reportMissingImports]

    torch.set_default_device("cuda")
    q, k, v, cotangent = (
        torch.randn(batch, length, n, dim, dtype=torch.bfloat16) for n in (key_heads, key_heads, heads, heads)
    )
    q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
    g, beta = torch.nn.functional.logsigmoid(torch.randn(v.shape[:3]) + 3), torch.rand(v.shape[:3])
    inputs = [x.requires_grad_() for x in (q, k, v, g, beta.bfloat16())]

    def both_passes():
        return torch.autograd.grad(chunk_gated_delta_rule(*inputs)[0], inputs, cotangent)

    # Its launches take the host longer than its kernels take the GPU.
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        both_passes()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        both_passes()
    torch_timer.serve(both_passes, graph.replay)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
