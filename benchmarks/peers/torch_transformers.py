"""A model of transformers, with `torch.compile` on each layer and on the head, and fused AdamW.

It is given what a careful user would add: attention with no dense masks and with block masks made once, a
vocabulary padded to whole tiles, and for Qwen3.5 FLA and a convolution that Inductor fuses. It computes in
bfloat16, the residual stream included, whatever its weights and moments are kept in.
"""

import functools
import importlib

import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex

from benchmarks.peers import torch_compile
from benchmarks.steps import turns

BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
TABLE_ROWS = 64
BLOCK_MASKS = {}  # by window, for the layers that FlexAttention runs


def block_mask(window, length):
    def visible(batch, head, query, key):
        return (query >= key) & (query - key < window) if window else query >= key

    return flex.create_block_mask(visible, None, None, length, length, device=torch.get_default_device())


def attend(module, q, k, v, mask, *, scaling, sliding_window=None, s_aux=None, **_):
    """In transformers' attention interface. `s_aux` are gpt-oss's sinks, which need FlexAttention."""
    options = dict(scale=scaling, enable_gqa=q.shape[1] > k.shape[1])
    if sliding_window not in BLOCK_MASKS:
        assert sliding_window is None and s_aux is None
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, **options)
    elif s_aux is None:
        out = flex.flex_attention(q, k, v, block_mask=BLOCK_MASKS[sliding_window], **options)
    else:
        options |= dict(block_mask=BLOCK_MASKS[sliding_window], return_aux=flex.AuxRequest(lse=True))
        out, aux = flex.flex_attention(q, k, v, **options)
        out = (out * torch.sigmoid(aux.lse - s_aux[:, None])[..., None]).to(q.dtype)
    return out.transpose(1, 2).contiguous(), None


def short_convolution(x, weight, bias=None, activation=None, **_):
    """Qwen3.5's, with its SiLU, as a sum of shifted products. `x` is `[batch, channels, seq]`."""
    length, padded = x.shape[2], functional.pad(x.transpose(1, 2), (0, 0, weight.shape[1] - 1, 0))
    total = sum(padded[:, i : i + length].float() * tap for i, tap in enumerate(weight.unbind(1)))
    return functional.silu(total).to(x.dtype).transpose(1, 2)


def fla_rule():
    """Under `torch.compile`, transformers would take its slow reference even where FLA is installed."""
    rule = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    return lambda *qkv, g, beta, **_: rule(*qkv, g=g, beta=beta, use_qk_l2norm_in_kernel=True)


@torch.compile(dynamic=False)
def head_loss(x, table, labels):
    return functional.cross_entropy(
        functional.linear(x, table.bfloat16()).float().flatten(0, 1), labels.flatten()
    )


class TransformersModel(nn.Module):
    """`shape.model` has config.json as `settings`, and the `dtype` of the weights and moments.

    Its `flex` are the windows whose layers take FlexAttention. The window of a layer that has none is None.
    """

    def __init__(self, shape, depth):
        super().__init__()
        config = transformers.AutoConfig.for_model(**shape.model["settings"], use_cache=False)
        self.tokens = torch.randint(config.vocab_size, (shape.batch_size, shape.seq_len + 1))
        config.vocab_size += -config.vocab_size % TABLE_ROWS
        if depth < config.num_hidden_layers:  # One layer of each type is enough to compile them all.
            config.layer_types = sorted(set(getattr(config, "layer_types", None) or ["full_attention"]))
            config.num_hidden_layers = len(config.layer_types)
        if "linear_attention" in (getattr(config, "layer_types", None) or ()):
            module = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
            module.causal_conv1d_fn, module.torch_chunk_gated_delta_rule = short_convolution, fla_rule()
        for window in set(shape.model["flex"]) - BLOCK_MASKS.keys():
            BLOCK_MASKS[window] = block_mask(window, shape.seq_len)
        transformers.AttentionInterface.register("fastest", attend)
        experts = dict(experts_implementation="grouped_mm") if hasattr(config, "num_local_experts") else {}
        self.model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, shape.model["dtype"]), attn_implementation="fastest", **experts
        ).train()
        body = self.model.base_model
        for table in (module for module in body.children() if isinstance(module, nn.Embedding)):
            table.register_forward_hook(lambda module, ids, rows: rows.bfloat16())
        for layer in body.h if config.model_type == "gpt2" else body.layers:
            layer.compile(dynamic=False)
        self.has_layers = depth > 0

    def hidden(self):
        if not self.has_layers:
            return self.model.get_input_embeddings()(self.tokens[:, :-1])
        casts = torch.autocast("cuda", torch.bfloat16, enabled=self.model.dtype != torch.bfloat16)
        with casts, sdpa_kernel(BACKENDS, set_priority=True):
            return self.model.base_model(self.tokens[:, :-1]).last_hidden_state.bfloat16()

    def loss(self):
        return head_loss(self.hidden(), self.model.lm_head.weight, self.tokens[:, 1:])


if __name__ == "__main__":
    torch._dynamo.config.recompile_limit = 64
    turns.serve(functools.partial(torch_compile.stages, TransformersModel))
