"""Times transformers' continuous batching on each round of the workload on standard input.

It picks its own paged attention, CUDA graphs and asynchronous batching. Install flash-attn for its best form.
"""

import json
import sys
import time

import torch
import transformers
from transformers.generation.continuous_batching.utils import WorkloadHints


def _model(model: dict):
    config = transformers.AutoConfig.for_model(
        "qwen3" if model["qk_norm"] else "llama",
        vocab_size=model["vocab_size"],
        hidden_size=model["width"],
        num_hidden_layers=model["layers"],
        num_attention_heads=model["heads"],
        num_key_value_heads=model["kv_heads"],
        head_dim=model["head_dim"],
        intermediate_size=model["mlp_width"],
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    with torch.device(torch.accelerator.current_accelerator(check_available=True) or "cpu"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def measure(model: dict, rounds: list, options: dict, batching: dict) -> dict:
    budgets, n, seconds, tokens = options["max_tokens"], options["n"], [], []
    sampling = dict(do_sample=True, top_k=0, num_return_sequences=n, eos_token_id=-1)
    with _model(model).continuous_batching_context_manager(
        transformers.GenerationConfig(max_new_tokens=max(budgets), **sampling),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**batching),
        workload_hints=WorkloadHints(max(map(len, rounds[0])), max(budgets), n * len(budgets)),
    ) as manager:
        for prompts in rounds:
            start = time.perf_counter()
            for prompt, budget in sorted(zip(prompts, budgets, strict=True), key=lambda pair: -pair[1]):
                manager.add_request(prompt, max_new_tokens=budget)
            results = [manager.get_result(timeout=600) for _ in range(n * len(prompts))]
            seconds.append(time.perf_counter() - start)
            tokens.append(sum(len(result.generated_tokens) for result in results))
        return dict(seconds=seconds, tokens=tokens, attention=manager.model.config._attn_implementation)


if __name__ == "__main__":
    print(json.dumps(measure(**json.load(sys.stdin))))
