"""PyTorch's KL divergence of two heads, with the student's gradients: `PEER TOKENS D TEACHER_D VOCAB`."""

import sys

from benchmarks.peers import torch_timer


def gradients(peer: str, tokens: int, d: int, teacher_d: int, vocab: int):
    """A function that computes them, on inputs of its own."""
    import torch  # pyright: ignore[reportMissingImports]

    torch.set_default_device("cuda")
    x, teacher_x = (torch.randn(tokens, width, dtype=torch.bfloat16) for width in (d, teacher_d))
    table, teacher_table = (torch.randn(vocab, n, dtype=torch.bfloat16).mul_(n**-0.5) for n in (d, teacher_d))
    args = x.requires_grad_(), table.requires_grad_(), teacher_x, teacher_table

    def whole(x, table, teacher_x, teacher_table):
        log_q, log_p = (z.float().log_softmax(-1) for z in (x @ table.T, teacher_x @ teacher_table.T))
        return torch.nn.functional.kl_div(log_q, log_p, log_target=True, reduction="batchmean")

    if peer == "Liger":
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss  # pyright: ignore[reportMissingImports]

        loss = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=0.0)
        args += (torch.arange(tokens),)
    else:
        loss = torch.compile(whole)
    return lambda: torch.autograd.grad(loss(*args), args[:2])


if __name__ == "__main__":
    torch_timer.serve(gradients(sys.argv[1], *map(int, sys.argv[2:])))
