"""What format 1 saved, before there were experts, still loads and resumes.

`saved/format_1` was written by running this file as a script on the first release. Never write it again.
"""

import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from xtrain_jax import training
from xtrain_jax.models.tokenizer import byte_tokenizer
from xtrain_jax.training import checkpoints
from xtrain_jax.training.folder import resume_step

SAVED = Path(__file__).parents[1] / "saved/format_1"
CONFIG = xt.ModelConfig(vocab_size=256, width=4, layers=1, heads=1, kv_heads=1, head_dim=4, mlp_width=6)
SETTINGS = training.Settings(steps=4, batch_size=2, seq_len=8, learning_rate=0.1)
ONE = training.Options(devices=1)
TOKENS = [[50, 32, 116, 105]]


def train(folder, steps):
    """The state after `steps` of the run's four, and the loss of each step so far."""
    model = training.Model(CONFIG, byte_tokenizer())
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch, "text.txt")).write_text(
            "".join(f"{i} times 7 is {7 * i}.\n" for i in range(200))
        )
        corpus = training.load_corpus([text], model.tokenizer, seq_len=SETTINGS.seq_len, cache=scratch)
        task = training.make_task(model, SETTINGS, corpus, ONE)
        state = training.train(dataclasses.replace(task, steps=steps, held_out=()), folder, ONE)
    return state, [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def first_logits(folder):
    config, params = xt.load_pretrained(folder, dtype=jnp.float32)
    assert config == CONFIG
    return np.asarray(xt.forward(config, params, TOKENS))[0, :, :8].tolist()


@pytest.mark.parametrize("kind", ["plain", "quantized"])
def test_an_export_loads_and_gives_the_logits_that_it_gave(kind):
    wanted = json.loads((SAVED / "results.json").read_text())[kind]
    np.testing.assert_allclose(first_logits(SAVED / kind), wanted, atol=1e-5)


def test_a_run_resumes_from_its_checkpoint_and_goes_on_as_it_would_have(tmp_path):
    state, losses = train(Path(shutil.copytree(SAVED / "run", tmp_path / "run")), steps=4)
    wanted = json.loads((SAVED / "results.json").read_text())["losses"]
    assert losses[:2] == wanted[:2]
    in_16_bits = state.compute_params.embedding.dtype.itemsize == 2
    np.testing.assert_allclose(losses, wanted, rtol=1e-2 if in_16_bits else 1e-5)


def test_a_truncated_checkpoint_without_checksums_is_set_aside(tmp_path):
    run = Path(shutil.copytree(SAVED / "run", tmp_path / "run"))
    assert not checkpoints.is_damaged(run / "checkpoints/2")
    largest = max(run.glob("checkpoints/2/ocdbt.process_0/d/*"), key=lambda path: path.stat().st_size)
    names = ("_METADATA", "_CHECKPOINT_METADATA", "_sharding", "manifest.ocdbt", "array_metadatas/process_0")
    for path in (*(run / "checkpoints/2" / name for name in names), *run.glob("checkpoints/2/d/*"), largest):
        contents = path.read_bytes()
        path.write_bytes(contents[: len(contents) // 2])
        assert checkpoints.is_damaged(run / "checkpoints/2"), path
        path.write_bytes(contents)
    largest.unlink()
    assert resume_step(run, 4) == 0
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["2.damaged"]


if __name__ == "__main__":
    params = train(SAVED / "run", steps=2)[0].params
    xt.save_pretrained(SAVED / "plain", CONFIG, params)
    xt.save_pretrained(SAVED / "quantized", CONFIG, xt.quantize_params(CONFIG, params))
    results = {kind: first_logits(SAVED / kind) for kind in ("plain", "quantized")}
    with tempfile.TemporaryDirectory() as whole:
        (SAVED / "results.json").write_text(json.dumps(results | {"losses": train(Path(whole), steps=4)[1]}))
