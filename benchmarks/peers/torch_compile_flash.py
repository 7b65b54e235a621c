"""The model under `torch.compile` with FlashAttention-2, which is PyTorch's attention on an A100."""

import functools

from benchmarks.peers import torch_compile
from benchmarks.steps import turns

if __name__ == "__main__":
    torch_compile.ATTENTION = torch_compile.SDPBackend.FLASH_ATTENTION
    turns.serve(functools.partial(torch_compile.stages, torch_compile.TorchModel))
