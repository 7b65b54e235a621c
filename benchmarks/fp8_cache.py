"""What `fp8_cache=True` costs a model in perplexity on a text file. It needs no GPU.

    python -m benchmarks.fp8_cache HuggingFaceTB/SmolLM2-135M-Instruct input.txt

Evenly spread windows of the text are each read as `xt.generate` reads a prompt, with each kind of cache.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import xtrain_jax as xt
from benchmarks.perplexity import token_losses
from xtrain_jax.generation.prefill import PieceContext, PrefillPiece
from xtrain_jax.models.transformer import run_layers


def losses(config, params, window, fp8):
    """Each token's loss, and the largest magnitude in the cache."""
    places = jnp.arange(len(window) - 1)
    contexts = [PieceContext(None, PrefillPiece(window[:-1], places, 0 * places), False, None, fp8)]
    hidden, contexts, _ = run_layers(
        config, params, window[None, :-1], contexts * config.layers, False, False
    )
    largest = max(np.abs(np.float32(x)).max() for context in contexts for x in context.kept)
    return token_losses(config, params, hidden[0], window[1:]), largest


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--seq", type=int, default=512, help="tokens scored in each window")
    options = parser.parse_args()

    ids = np.int32(xt.load_tokenizer(options.model).encode(options.text.read_text(encoding="utf-8-sig")))
    starts = np.linspace(0, len(ids) - options.seq - 1, options.windows).astype(int)
    config, params = xt.load_pretrained(options.model)
    (plain, largest), (rounded, _) = (
        zip(*(losses(config, params, ids[i : i + options.seq + 1], fp8) for i in starts), strict=True)
        for fp8 in (False, True)
    )
    rises = np.mean(rounded, 1) - np.mean(plain, 1)
    print(
        f"{np.size(plain)} tokens, on {jax.devices()[0].device_kind}: "
        f"perplexity {np.exp(np.mean(plain)):.2f}, "
        f"and with fp8 {np.exp(np.mean(rounded)):.2f}, {np.expm1(rises.mean()):+.2%} ± "
        f"{rises.std(ddof=1) / np.sqrt(len(rises)):.2%}. The largest key or value is {max(largest):.0f}."
    )


if __name__ == "__main__":
    main()
