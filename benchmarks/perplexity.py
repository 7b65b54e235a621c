"""A model's perplexity on a text file, in each precision, as a Markdown table. It needs no GPU.

    python -m benchmarks.perplexity HuggingFaceTB/SmolLM2-135M-Instruct input.txt

The text's tokens are cut into windows, and some, evenly spread, are each scored with nothing before them.
Calibration takes other windows of the same text.
"""

import argparse
import dataclasses
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import xtrain_jax as xt
from xtrain_jax.models import transformer
from xtrain_jax.models.params import map_weights


def plainly_quantized(config, params):
    """`xt.quantize` on each matrix, which knows nothing of its inputs."""
    layers = map_weights(lambda layer, name, w: xt.quantize(w, group_size=32), params).layers
    return dataclasses.replace(xt.quantize_params(config, params, bits=8), layers=layers)


def variants(config, params, calibration):
    """Each row's name and a function that makes its weights. The first is the baseline."""

    def quantized(**options):
        return lambda: xt.quantize_params(config, params, **options)

    return {
        "bfloat16": lambda: params,
        "int8": quantized(bits=8),
        "int4": quantized(),
        "int4, `calibration=`": quantized(calibration=calibration),
        "int4, `last_layer_bits=4`": quantized(last_layer_bits=4),
        "int4, `group_size=16`": quantized(group_size=16),
        "int4, `group_size=64`": quantized(group_size=64),
        "int4, `head_bits=4`": quantized(head_bits=4),
        "int4, `xt.quantize` on each matrix": lambda: plainly_quantized(config, params),
    }


@jax.jit(static_argnums=0)
def token_losses(config, params, hidden, labels):
    logits = transformer.head_logits(config, params, hidden, jnp.float32)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1)[:, 0]


def losses(config, params, windows):
    # Outside `jit`, one layer is compiled and serves them all.
    hidden = (transformer.hidden_states(config, params, window[None, :-1])[0] for window in windows)
    return np.concatenate(
        [token_losses(config, params, x, window[1:]) for x, window in zip(hidden, windows, strict=True)]
    )


def megabytes_a_token(params):
    """The weights that are read for each token: all but the embedding, unless that is the head too."""
    read = params if params.head is None else dataclasses.replace(params, embedding=None)
    return sum(x.nbytes for x in jax.tree.leaves(read)) / 1e6


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--seq", type=int, default=512, help="tokens scored in each window")
    parser.add_argument("--rows", nargs="+", help="the rows to measure, by name, beside the baseline")
    options = parser.parse_args()

    ids = np.int32(xt.load_tokenizer(options.model).encode(options.text.read_text(encoding="utf-8-sig")))
    count = len(ids) // (options.seq + 1)
    if count < 2 * options.windows:
        parser.error(
            f"{options.text} has {count} windows, and {2 * options.windows} are needed. Lower --windows."
        )
    windows = ids[: count * (options.seq + 1)].reshape(count, -1)
    chosen = windows[np.linspace(0, count - 1, 2 * options.windows).astype(int)]
    scored, calibration = chosen[::2], chosen[1::2, :-1].ravel()

    print(f"{scored[:, 1:].size} tokens, on {jax.devices()[0].device_kind}, with JAX {jax.__version__}\n")
    print("| Weights | MB read a token | Perplexity | Over bfloat16 | CPU-seconds |\n|---|---|---|---|---|")
    config, params = xt.load_pretrained(options.model)
    baseline = None
    for name, make in variants(config, params, calibration).items():
        if baseline is not None and name not in (options.rows or [name]):
            continue
        start = time.process_time()
        weights = jax.block_until_ready(make())
        seconds = time.process_time() - start
        nats = losses(config, weights, scored)
        baseline = nats if baseline is None else baseline
        by_window = (nats - baseline).reshape(len(scored), -1).mean(1)
        rise, error = np.expm1(by_window.mean()), by_window.std(ddof=1) / np.sqrt(len(scored))
        change = "" if nats is baseline else f"{rise:+.1%} ± {(1 + rise) * error:.1%}"
        print(
            f"| {name} | {megabytes_a_token(weights):.0f} | {np.exp(nats.mean()):.2f} | {change} "
            f"| {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
