"""What a corpus costs: the rate of tokenising beside the libraries' own, and the peak memory.

python -m benchmarks.corpus_costs rates TEXT TOKENIZER
python -m benchmarks.corpus_costs memory

The rate of `apply_chat_template` needs transformers, here or in the Python that TRANSFORMERS_PYTHON names.
"""

import argparse
import csv
import gzip
import itertools
import json
import multiprocessing
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow
import pyarrow.parquet

from xtrain_jax.models.tokenizer import byte_tokenizer, load_tokenizer
from xtrain_jax.training import load_corpus
from xtrain_jax.training.data.batches import Batches

FORMATS = "txt jsonl json csv jsonl.gz jsonl.zst parquet arrow npy bin chats.jsonl"
# Each case's file, and the length of the strings that the tokenizers library is given.
CASES = dict(text=("a.txt", 16_384), jsonl=("a.jsonl", 1000), parquet=("a.parquet", 1000))
CASES |= dict(chats=("chats.jsonl", None), tools=("tools.jsonl", None))
TRANSFORMERS_LOOP = """
import json, sys, time, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
records = [json.loads(line) for line in open(sys.argv[2])]
tokenizer.apply_chat_template(records[0]["messages"])
wall, cpu = time.perf_counter(), time.process_time()
for record in records:
    tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), tokenize=True)
print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu]))
"""


def _timed(function, *args, **options):
    """Seconds of the clock, of all threads' CPU time, and of the calling thread's."""
    clocks = time.perf_counter, time.process_time, time.thread_time
    starts = [clock() for clock in clocks]
    function(*args, **options)
    return [clock() - start for clock, start in zip(clocks, starts, strict=True)]


def write(path, strings):
    """Writes the documents that `strings` gives, in the format of `path`'s name, holding few at a time."""
    kind = path.name.partition(".")[2]
    if kind in ("parquet", "arrow"):
        schema = pyarrow.schema({"text": pyarrow.string()})
        writer = pyarrow.parquet.ParquetWriter if kind == "parquet" else pyarrow.ipc.new_stream
        with writer(path, schema) as file:
            for some in itertools.batched(strings, 1 << 20 if kind == "parquet" else 1000):  # the usual sizes
                file.write_table(pyarrow.table({"text": some}))
        return
    if kind in ("npy", "bin"):
        ids = np.frombuffer("".join(strings).encode(), np.uint8)
        return np.save(path, ids) if kind == "npy" else ids.tofile(path)
    if kind == "csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            return csv.writer(file).writerows([string] for string in itertools.chain(["text"], strings))
    if kind == "chats.jsonl":
        strings = (
            json.dumps({"prompt": string[:300], "completion": string[300:]}) + "\n" for string in strings
        )
    elif kind == "json":
        items = (("," if i else "[") + json.dumps({"text": string}) for i, string in enumerate(strings))
        strings = itertools.chain(items, "]")
    elif kind != "txt":
        strings = (json.dumps({"text": string}) + "\n" for string in strings)
    with (
        gzip.open(path, "wb", 1)
        if kind.endswith("gz")
        else pyarrow.output_stream(path, buffer_size=1 << 20) as file
    ):
        for string in strings:
            file.write(string.encode())


def _chats(text, size, with_tools):
    """Chats of one to three exchanges, none of which has the same text as another."""
    draw, start = random.Random(0), 0
    port = {
        "type": "object",
        "properties": {"port": {"type": "string", "description": "The name of a port."}},
    }
    functions = [
        {"name": name, "description": f"Gives the {name}.", "parameters": port} for name in ("tide", "wind")
    ]
    while start < size:
        messages = []
        for _ in range(draw.randint(1, 3)):
            for role, max_length in (("user", 300), ("assistant", 900)):
                end = start + draw.randint(30, max_length)
                messages.append({"role": role, "content": f"{start} {text[start:end]}"})
                start = end
        if not with_tools:
            yield {"messages": messages}
            continue
        call = {"type": "function", "function": {"name": "tide", "arguments": {"port": str(start)}}}
        messages[-1:-1] = (
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": f"At {start}."},
        )
        yield {"messages": messages, "tools": [{"type": "function", "function": x} for x in functions]}


def rates(text, name, cases, repeats):
    """Megabytes a second of the clock and of CPU time, the best of `repeats`.

    Ours goes from the file to the cache on disk. The libraries get their input in memory, and their ids are
    never read. `serial` is the rate of our one thread that reads, which bounds what more cores can give.
    """
    tokenizer, results = load_tokenizer(name), {}
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            file, length = CASES[case]
            path, times = Path(folder, file), {"ours": [], "peer": []}
            if length:
                write(path, strings := [text[i : i + length] for i in range(0, len(text), length)])
            else:
                path.write_text(
                    "".join(json.dumps(x) + "\n" for x in _chats(text, len(text), case == "tools"))
                )
            for repeat in range(repeats):
                cache = Path(folder, str(repeat))
                times["ours"].append(_timed(load_corpus, [path], tokenizer, seq_len=2048, cache=cache))
                if length:
                    peer = _timed(tokenizer.backend.encode_batch_fast, strings, add_special_tokens=False)
                else:
                    python = os.environ.get("TRANSFORMERS_PYTHON", sys.executable)
                    peer = json.loads(subprocess.check_output([python, "-c", TRANSFORMERS_LOOP, name, path]))
                times["peer"].append(peer)
            ours, peer = (len(text.encode()) / np.min(own, axis=0) / 1e6 for own in times.values())
            results[case] = {
                clock: dict(ours=round(a, 2), peer=round(b, 2), ratio=round(a / b, 2))
                for clock, a, b in zip(("wall", "cpu"), ours, peer, strict=False)
            } | {"serial": round(ours[2], 2)}
    return results


def _tokenise_and_read(path, tokenizer):
    words = load_tokenizer(tokenizer) if tokenizer else byte_tokenizer()
    dtype = "uint8" if path.suffix == ".bin" else None
    batches = Batches(load_corpus([path], words, seq_len=2048, cache=path.parent, token_dtype=dtype), 16)
    for step in range(1, 501):
        batches.training(step)
    # Unlike `getrusage`, this does not start from the parent's peak.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _peak(name, strings, tokenizer=None, parent=None):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        write(path := Path(folder, name), strings)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_tokenise_and_read, path, tokenizer).result()


def peak_memory(size, parent=None, kind="txt"):
    """The resident bytes of a process that tokenises `size` bytes of text and then draws 500 batches."""
    text = "\n".join(topics.values())
    starts = itertools.cycle(range(0, len(text) - 1500, 1500))
    strings = (
        f"{i:9} {text[start : start + 1490]}" for i, start in zip(range(size // 1500), starts, strict=False)
    )
    return _peak(f"corpus.{kind}", strings, parent=parent)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corpus_costs", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("rates")
    command.add_argument("text", type=Path, help="a UTF-8 file, which is repeated up to --megabytes")
    command.add_argument("tokenizer", help="the folder or name of a model with a chat template")
    command.add_argument("--megabytes", type=int, default=20)
    command.add_argument("--repeats", type=int, default=3)
    command.add_argument("--cases", nargs="*", default=list(CASES)[:4], choices=CASES)
    command = commands.add_parser("memory")
    command.add_argument("--formats", nargs="*", default=FORMATS.split(), choices=FORMATS.split())
    command.add_argument("--tokenizer", help="for the ten million newlines; the formats use bytes")
    options = parser.parse_args()
    if options.command == "rates":
        text = options.text.read_text("utf-8")
        text *= max(1, options.megabytes * 10**6 // len(text))
        for case, result in rates(text, options.tokenizer, options.cases, options.repeats).items():
            print(case, json.dumps(result))
        return
    for kind in options.formats:
        small, large = (peak_memory(size, kind=kind) // 10**6 for size in (10**8, 10**9))
        print(f"{kind}: {small} MB for 100 MB, and {large} MB for 1 GB", flush=True)
    for count in (10**6, 10**7):
        peak = _peak("corpus.txt", ["a", "\n" * count, "b"], options.tokenizer)
        print(f"{count:,} newlines: {peak // 10**6} MB", flush=True)


if __name__ == "__main__":
    main()
