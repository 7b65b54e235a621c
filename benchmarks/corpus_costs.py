"""What a corpus costs: the tokenising rate beside the tokenizers library's own, and the peak memory.

python -m benchmarks.corpus_costs TEXT TOKENIZER
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

from xtrain_jax.models.tokenizer import byte_tokenizer, load_tokenizer
from xtrain_jax.training import load_corpus
from xtrain_jax.training.data.batches import Batches


def _tokenise_and_read(path: Path) -> int:
    batches = Batches(load_corpus([path], byte_tokenizer(), seq_len=2048, cache=path.parent), 16)
    for step in range(1, 2001):
        batches.training(step)
    # Unlike `getrusage`, this does not start from the parent's peak.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_memory(size: int, parent: Path | None = None) -> int:
    """The resident bytes of a process that tokenises `size` bytes and then draws 2000 batches from them."""
    text = "\n".join(topics.values()).encode()
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        with (path := Path(folder, "corpus.txt")).open("wb") as file:
            file.writelines([text] * (size // len(text)))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_tokenise_and_read, path).result()


def tokenising(text: str, name: str, repeats: int) -> dict[str, dict[str, float]]:
    """Megabytes a second, the best of `repeats`. Ours goes from the file to the cache on disk.

    The library is given strings that are already in memory, and its ids are never read.
    """
    tokenizer, rates = load_tokenizer(name), {}
    with tempfile.TemporaryDirectory() as folder:
        for file, length in (("one document.txt", 16_384), ("short documents.jsonl", 1000)):
            strings = [text[start : start + length] for start in range(0, len(text), length)]
            records = "".join(json.dumps({"text": string}) + "\n" for string in strings)
            (path := Path(folder, file)).write_text(text if file.endswith(".txt") else records, "utf-8")
            times = {"ours": [], "encode_batch_fast": []}
            for repeat in range(repeats):
                start = time.perf_counter()
                load_corpus([path], tokenizer, seq_len=2048, cache=Path(folder, str(repeat)))
                middle = time.perf_counter()
                tokenizer.backend.encode_batch_fast(strings, add_special_tokens=False)
                times["ours"].append(middle - start)
                times["encode_batch_fast"].append(time.perf_counter() - middle)
            rate = {name: len(text.encode()) / min(seconds) / 1e6 for name, seconds in times.items()}
            rates[path.stem] = rate | {"ratio": rate["ours"] / rate["encode_batch_fast"]}
    return {case: {name: round(x, 3) for name, x in rate.items()} for case, rate in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corpus_costs", description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file, which is repeated up to --megabytes")
    parser.add_argument("tokenizer", help="a tokenizer.json, a model's folder, or a name on the hub")
    parser.add_argument("--megabytes", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-memory", action="store_true", help="leave out the peak memory")
    options = parser.parse_args()
    text = options.text.read_text("utf-8")
    text *= max(1, options.megabytes * 10**6 // len(text))
    results = {"tokenising_mb_s": tokenising(text, options.tokenizer, options.repeats)}
    if not options.no_memory:
        results["peak_memory_mb"] = {f"{mb} MB": peak_memory(mb * 10**6) // 10**6 for mb in (100, 1000)}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
