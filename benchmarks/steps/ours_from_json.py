"""Our step, for a model that is given as its config.json, with the `dtype` of its weights and moments."""

import json
import pathlib
import tempfile
from collections.abc import Iterator

from benchmarks.steps import on_jax, ours, turns
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.hf.pretrained import load_config


def config_from(settings: dict) -> ModelConfig:
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "config.json").write_text(json.dumps(settings))
        return load_config(folder)


def stages(shape: turns.StepShape) -> Iterator[dict]:
    config, dtype = config_from(shape.model["settings"]), shape.model["dtype"]
    return on_jax.stages(
        ours.trainer, shape._replace(model=vars(config)), weight_dtype=dtype, moment_dtype=dtype
    )


if __name__ == "__main__":
    turns.serve(stages)
