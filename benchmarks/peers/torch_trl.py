"""A whole GRPO step of TRL, which generates with transformers and not with vLLM.

It has its fastest set-up short of that: bfloat16 weights, and no recomputation.
"""

import tempfile
import time
from collections.abc import Iterator

import datasets
import torch
import transformers
import trl

from benchmarks.steps import turns
from benchmarks.steps.grpo_work import GrpoWork, reward, word_tokenizer

STEPS = 2


class StepEnds(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args, **options) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    on_train_begin = on_step_end


def trained(work: GrpoWork, steps: int) -> tuple[list[float], dict]:
    """The time at the start and at the end of each step, and the last one's metrics."""
    c, words = work.model, word_tokenizer(work)
    last = str(c["vocab_size"] - 1)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=last, pad_token=last)
    config = transformers.Qwen3Config(
        vocab_size=c["vocab_size"],
        hidden_size=c["width"],
        intermediate_size=c["mlp_width"],
        num_hidden_layers=c["layers"],
        num_attention_heads=c["heads"],
        num_key_value_heads=c["kv_heads"],
        head_dim=c["head_dim"],
        tie_word_embeddings=True,
    )
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    prompts = [" ".join(map(str, ids)) for ids in work.prompt_ids().tolist()]
    with tempfile.TemporaryDirectory() as folder:
        options = trl.GRPOConfig(
            folder,
            max_steps=steps,
            per_device_train_batch_size=work.samples,
            gradient_accumulation_steps=work.prompts,
            num_generations=work.samples,
            max_completion_length=work.completion_tokens,
            gradient_checkpointing=False,
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        data, ends = datasets.Dataset.from_dict({"prompt": prompts * steps}), StepEnds()
        trainer = trl.GRPOTrainer(model, reward, options, data, processing_class=tokenizer, callbacks=[ends])
        trainer.train()
    return ends.times, trainer.state.log_history[steps - 1]


def stages(shape: turns.StepShape) -> Iterator[dict]:
    work = GrpoWork.of(shape)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would make a plan for each length of the cache.
    trained(work._replace(model=work.model | dict(layers=1), completion_tokens=2), 1)  # for Triton to compile
    yield from ({}, {}, {})
    times, metrics = trained(work, 1 + STEPS)
    figures = dict(grad_norm=metrics["grad_norm"], completion_tokens=metrics["completions/mean_length"])
    yield dict(us=(times[-1] - times[1]) / STEPS * 1e6, **figures)


if __name__ == "__main__":
    turns.serve(stages)
