"""The model under `torch.compile` with FlashAttention-2, which is PyTorch's attention on an A100."""

import functools

from torch.nn.attention import SDPBackend

from benchmarks.peers import torch_compile
from benchmarks.steps import turns

if __name__ == "__main__":
    torch_compile.ATTENTION = SDPBackend.FLASH_ATTENTION
    turns.serve(functools.partial(torch_compile.stages, torch_compile.TorchModel))
