"""The model under `torch.compile`, with a loss that holds the logits of one chunk of tokens at a time.

The forward pass takes each chunk's gradients, so no logit is computed twice.
"""

import functools

import torch
from torch.nn import functional

from benchmarks.peers import torch_compile
from benchmarks.steps import turns

norm = torch.compile(torch_compile.norm, dynamic=False)


@torch.compile(dynamic=False)
def share_of_loss(x, table, labels, tokens):
    return functional.cross_entropy(functional.linear(x, table).float(), labels, reduction="sum") / tokens


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, table, labels):
        rounded = table.detach().to(x.dtype).requires_grad_()
        loss, dx, d_table = 0, torch.empty_like(x), torch.zeros_like(table)
        for rows, targets, d_rows in zip(*(a.split(turns.LOSS_CHUNK) for a in (x, labels, dx)), strict=True):
            with torch.enable_grad():
                share = share_of_loss(rows := rows.detach().requires_grad_(), rounded, targets, len(x))
            gradients = torch.autograd.grad(share, (rows, rounded))
            loss += share.detach()
            d_rows.copy_(gradients[0])
            d_table += gradients[1]
            del gradients  # before the next chunk's are made
        ctx.save_for_backward(dx, d_table)
        return loss

    @staticmethod
    def backward(ctx, cotangent):
        return *(x.mul_(cotangent) for x in ctx.saved_tensors), None


class ChunkedModel(torch_compile.TorchModel):
    def loss(self):
        x = norm(self.hidden(), self.final_norm)
        return ChunkedLoss.apply(x.flatten(0, 1), self.table, self.tokens[:, 1:].flatten())


if __name__ == "__main__":
    turns.serve(functools.partial(torch_compile.stages, ChunkedModel))
