"""The work of a GRPO step, which ours and TRL's share. It imports neither JAX nor PyTorch."""

from typing import NamedTuple

import numpy as np
import tokenizers

from benchmarks.steps.turns import StepShape


class GrpoWork(NamedTuple):
    """So many `samples` are drawn for each of the `prompts`, from random weights that next to never stop."""

    model: dict
    prompts: int
    prompt_tokens: int
    samples: int
    completion_tokens: int

    @classmethod
    def of(cls, shape: StepShape) -> "GrpoWork":
        """`shape.model` also has our step's `form`, and a `group`: its samples, and the tokens of each."""
        sizes = {name: x for name, x in shape.model.items() if name not in ("form", "group")}
        return cls(sizes, *shape[1:], *shape.model["group"])

    def prompt_ids(self) -> np.ndarray:
        return np.random.default_rng(0).integers(self.model["vocab_size"] - 1, size=self[1:3])


def word_tokenizer(work: GrpoWork) -> tokenizers.Tokenizer:
    """Each id is spelt as its number."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(i): i for i in range(work.model["vocab_size"])})
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return words


def reward(completion_ids, **others) -> list[float]:
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]
