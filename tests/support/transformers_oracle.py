"""What transformers computes, as a script, so that torch may live in another Python than the tests do.

    python transformers_oracle.py JOBS.json

A job names a model's `source`, `tokens` and an `out` file for the results. With `make`, the model is first
made at random from those settings and saved there. With `gradients`, those are saved there as a model.
"""

import json
import sys

import numpy as np
import torch
import transformers


def make(source, settings, shard_size):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    with torch.no_grad():
        for weight in model.parameters():  # No norm at 1 and no bias at 0, where a mistake would not show.
            weight.normal_(0, 0.15 if weight.ndim > 1 else 0.7)
    model.save_pretrained(source, max_shard_size=shard_size)


def run(job):
    if "make" in job:
        make(job["source"], job["make"], job["shard_size"])
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            job["source"], dtype=torch.float32, output_loading_info=True
        )
    except ValueError as error:
        return {"refusal": str(error)}
    assert not any(report.values()), report

    results, tokens = {}, torch.tensor(job["tokens"])
    if "messages" in job:
        tokenizer = transformers.AutoTokenizer.from_pretrained(job["source"])
        chat = tokenizer.apply_chat_template(job["messages"], add_generation_prompt=True, tokenize=False)
        results["chat"] = tokenizer(chat, add_special_tokens=False)["input_ids"]
    if "max_tokens" in job:
        drawn = model.generate(
            tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=job["max_tokens"], do_sample=False
        )
        results["greedy"] = drawn[:, tokens.shape[1] :].numpy()
        if "messages" in job:
            results["text"] = tokenizer.decode(results["greedy"][0], skip_special_tokens=True)
    with torch.set_grad_enabled("gradients" in job):
        output = model(tokens, labels=tokens)
    if "gradients" in job:
        output.loss.backward()
        for weight in model.parameters():
            weight.data = weight.grad
        model.save_pretrained(job["gradients"])
    return results | {"logits": output.logits.detach().numpy(), "loss": output.loss.item()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    with open(sys.argv[1]) as file:
        for job in json.load(file):
            np.savez(job["out"], **run(job))
