"""Whether LoRA over an fp8 base learns as well as over a bfloat16 one, from the same adapters and batches.

The base is first trained on Python source, as in `fp8_curves`. The adapters then learn other files, read
backwards, so that there is much to learn. It fails if the last held-out losses are more than 1% apart.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import xtrain_jax as xt
from benchmarks import fp8_curves
from benchmarks.fp8_curves import BOUND, CONFIG
from xtrain_jax.models.tokenizer import byte_tokenizer
from xtrain_jax.training import language_model, lora
from xtrain_jax.training.data.batches import Batch
from xtrain_jax.training.placement import Placement
from xtrain_jax.training.task import Programs, Task, compiled

BASE_STEPS, LORA_STEPS, RANK = 500, 400, 16


def _task(steps: int, **changes: Any) -> Task:
    settings = dataclasses.replace(fp8_curves.SETTINGS, steps=steps, warmup_steps=steps // 10, **changes)
    return language_model.bare_task(language_model.Model(CONFIG, byte_tokenizer()), settings)


def _adapted_loss(fp8: bool, adapters: Any, batch: Batch, base: xt.Params) -> tuple[jax.Array, int]:
    options: Any = dict(reduction="sum", fp8=fp8)
    return xt.loss(CONFIG, xt.add_adapters(base, adapters), *batch[:2], **options), batch.labels.size


def _as_base(fp8: bool, params: xt.Params) -> xt.Params:
    base = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    return lora.with_fp8_codes(base) if fp8 else base


def prepare() -> Callable[[list[Batch], list[Batch]], dict[str, float]]:
    """Compiles, and returns what trains and gives the held-out losses."""
    place, pretraining = Placement(jax.devices()[:1]), _task(BASE_STEPS)
    shapes = jax.eval_shape(pretraining.params)
    first = jax.device_get(xt.init_adapters(shapes, jax.random.key(1), rank=RANK))

    def tuning(fp8: bool) -> Programs:
        parts: Any = dict(loss=functools.partial(_adapted_loss, fp8), params=lambda: first)
        base = jax.eval_shape(functools.partial(_as_base, fp8), shapes)
        return Programs(
            dataclasses.replace(_task(LORA_STEPS, learning_rate=5e-4), frozen=(base,), **parts), place
        )

    programs = [Programs(pretraining, place), tuning(False), tuning(True)]
    with ThreadPoolExecutor() as pool:
        steps = pool.map(compiled, [each.lower_step() for each in programs])
        summed_losses = pool.map(compiled, [each.lower_summed_loss() for each in programs[1:]])
        starts = [each.first_state() for each in programs]
    steps, summed_losses = list(steps), list(summed_losses)

    def trained(i: int, batches: Sequence[Batch], *frozen: xt.Params) -> Any:
        return functools.reduce(lambda state, batch: steps[i](state, batch, *frozen)[0], batches, starts[i])

    def results(held_out: list[Batch], texts: list[Batch]) -> dict[str, float]:
        def backwards(batches: list[Batch]) -> list[Batch]:
            return [Batch(batch.labels[:, ::-1], batch.tokens[:, ::-1]) for batch in batches]

        def loss(fp8: bool, state: Any) -> float:
            sums = [summed_losses[fp8](state, batch, bases[fp8]) for batch in backwards(held_out)]
            return round(float(np.divide(*np.sum(jax.device_get(sums), 0))), 4)

        params = trained(0, texts[:BASE_STEPS]).params
        bases = [_as_base(fp8, params) for fp8 in (False, True)]
        before, further = loss(False, starts[1]), backwards(texts[BASE_STEPS:][:LORA_STEPS])
        plain, in_fp8 = (trained(1 + fp8, further, bases[fp8]) for fp8 in (False, True))
        after = {"bfloat16": loss(False, plain), "fp8": loss(True, in_fp8)}
        return {"before": before, **after, "fp8's adapters on the bfloat16 base": loss(False, in_fp8)}

    return results


def main() -> None:
    losses = prepare()(*fp8_curves.batches())
    print(jax.devices()[0].device_kind, losses)
    print(f"fp8 ends {(gap := losses['fp8'] / losses['bfloat16'] - 1):+.2%} from bfloat16")
    sys.exit(not abs(gap) <= BOUND)


if __name__ == "__main__":
    main()
