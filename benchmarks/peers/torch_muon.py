"""Muon in PyTorch on the layers' matrices, in the faster of two forms: `LAYERS ROWS COLUMNS ROWS COLUMNS...`.

One is `torch.optim.Muon`. The other is the usual hand-written one: like matrices stacked, in bfloat16, under
`torch.compile`.
"""

import itertools
import sys

from benchmarks.peers import torch_timer


def batched_step(params, grads, momentum) -> None:
    momentum.lerp_(grads, 0.05)
    is_tall = params.size(1) > params.size(2)
    x = grads.lerp(momentum, 0.95).bfloat16()
    x = x.mT if is_tall else x
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    params.sub_(1e-3 * (x.mT if is_tall else x))


def main(layers: int, *sizes: int) -> None:
    import torch  # pyright: ignore[reportMissingImports]

    torch.set_default_device("cuda")
    stacks = [[torch.randn(layers, *shape) for _ in range(3)] for shape in itertools.batched(sizes, 2)]
    step, params = torch.compile(batched_step, dynamic=False), []
    for weights, grads, _ in stacks:
        for weight, grad in zip(weights, grads, strict=True):
            params.append(torch.nn.Parameter(weight))
            params[-1].grad = grad
    torch_timer.serve(torch.optim.Muon(params).step, lambda: [step(*stack) for stack in stacks], chained=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
