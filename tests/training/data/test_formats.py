"""Every format, as people really save it, gives the same tokens or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.corpora import BYTES, CALL, TOOLS, bpe, ids, lines, load, reply, texts, user, write
from xtrain_jax.training.data import formats
from xtrain_jax.training.data.batches import Batches
from xtrain_jax.training.data.corpus import load_corpus

TEXT = '  Zwölf "Boxkämpfer",\n\n十二人の\tボクサー\u2028!\n'
# Type inference would change all but the first.
DOCUMENTS = [TEXT, "007", "2020-01-01", "NA", "null", "", "[1, 2]", "عربي 🥊"] * 3
OTHER_CALL = {"type": "function", "function": {"name": "wind", "arguments": {"height": 10}}}
CHATS = [
    {"messages": [user("Tide?"), reply(None, tool_calls=[CALL])], "tools": TOOLS},
    {"messages": [user("Wind?"), reply("Wait.", tool_calls=[OTHER_CALL], reasoning_content="Ask.")]},
    {"messages": [user("1"), reply("2", weight=0), user("3"), reply("4")], "system": "Count."},
] * 3


def columns(records):
    return {name: [x.get(name) for x in records] for name in dict.fromkeys(n for x in records for n in x)}


def table(writer):
    def written(records):
        data, file = pyarrow.table(columns(records)), io.BytesIO()
        with writer(file, data.schema) as sink:
            sink.write_table(data, 2)
        return file.getvalue()

    return written


def delimited(delimiter):
    def written(records):
        writer = csv.writer(file := io.StringIO(), delimiter=delimiter)
        writer.writerow(data := columns(records))
        for row in zip(*data.values(), strict=True):
            writer.writerow(json.dumps(x) if isinstance(x, list) else x for x in row)
        return file.getvalue().encode("utf-8-sig")

    return written


def in_two_parts(compress):
    return lambda records: b"".join(compress(lines(part).encode()) for part in (records[:2], records[2:]))


WRITERS = {
    "a.json": json.dumps,
    "pretty.JSON": lambda records: json.dumps(records, indent=2, ensure_ascii=False),
    "lines.json": lines,
    "a.csv": delimited(","),
    "a.tsv": delimited("\t"),
    "a.parquet": table(pyarrow.parquet.ParquetWriter),
    "stream.arrow": table(pyarrow.ipc.new_stream),
    "file.arrow": table(pyarrow.ipc.new_file),
    "a.jsonl.gz": in_two_parts(gzip.compress),
    "a.jsonl.zst": in_two_parts(lambda data: pyarrow.compress(data, "zstd", asbytes=True)),
    "a.jsonl.bz2": in_two_parts(bz2.compress),
    "a.jsonl.xz": in_two_parts(lzma.compress),
    "a.csv.gz": lambda records: gzip.compress(delimited(",")(records)),
}


def batches(corpus):
    source = Batches(corpus, 2)
    return np.array([*map(source.training, range(1, 6)), *source.held_out(2)])


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_batches(tmp_path, monkeypatch, name):
    monkeypatch.setattr(formats, "BLOCK_LENGTH", 7)  # so that a block ends at every kind of place
    for records, seq_len in (([{"text": text} for text in DOCUMENTS], 16), (CHATS, 160)):
        want = load(tmp_path, records, "want.jsonl", bpe(), seq_len)
        got = load(tmp_path, WRITERS[name](records), name, bpe(), seq_len)
        assert texts(got) == texts(want)
        np.testing.assert_array_equal(batches(got), batches(want))


def test_csv_may_have_another_delimiter(tmp_path):
    assert texts(load(tmp_path, 'id;text\n1;a,b\n2;"c;d"\n', "a.csv", delimiter=";")) == ["a,b", "c;d"]


def test_a_column_of_json_is_decoded(tmp_path):
    kind = pyarrow.list_(pyarrow.string())
    messages = pyarrow.array([list(map(json.dumps, CHATS[1]["messages"]))], kind)
    data = pyarrow.table({"messages": messages.cast(pyarrow.list_(pyarrow.json_())), "image": [b"\xff"]})
    pyarrow.parquet.write_table(data, file := io.BytesIO())
    assert texts(load(tmp_path, file.getvalue(), "a.parquet")) == texts(load(tmp_path, CHATS[1:2]))


@pytest.mark.parametrize("name", ["a.npy", "a.bin"])
def test_token_shards_are_mapped_and_give_the_batches_of_their_text(tmp_path, name):
    want = load(tmp_path, [{"text": text} for text in DOCUMENTS], tokenizer=bpe(), seq_len=16)
    (folder := tmp_path / "shards").mkdir()
    tokens = np.array(ids(want), np.uint16)
    for i, part in enumerate(np.split(tokens, [len(tokens) // 3])):
        np.save(folder / f"{i}.npy", part.astype(">i8")) if "npy" in name else part.tofile(
            folder / f"{i}.bin"
        )
    dtype = "uint16" if "bin" in name else None
    got = load_corpus([folder], bpe(), seq_len=16, token_dtype=dtype, cache=tmp_path / "cache")
    np.testing.assert_array_equal(batches(got), batches(want))
    assert [segment.path.parent for segment in got.pools[0].segments] == [folder, folder]


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def test_each_row_of_a_shard_is_a_document(tmp_path):
    assert texts(load(tmp_path, npy(np.arange(97, 103).reshape(2, 3)), "a.npy")) == ["abc", "def"]


SAVED_AS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no-final-newline": lambda text: text.removesuffix("\n").encode(),
    "blank-lines": lambda text: f"\n \r\n{text}\n\t\n".encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("block", [1, formats.BLOCK_LENGTH])
@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them_give_the_same_tokens(tmp_path, monkeypatch, form, block):
    monkeypatch.setattr(formats, "BLOCK_LENGTH", block)
    encoding, saved = "utf-16" if form == "utf-16" else "utf-8", SAVED_AS[form]
    assert texts(load(tmp_path, saved(TEXT), "my text.txt", encoding=encoding)) == [TEXT]
    assert texts(load(tmp_path, gzip.compress(saved(TEXT)), "a.txt.gz", encoding=encoding)) == [TEXT]
    records = "\n\n".join(json.dumps({"text": x}, ensure_ascii=False) for x in (TEXT, "", "🥊")) + "\n"
    assert texts(load(tmp_path, saved(records), "my data.JSONL", encoding=encoding)) == [TEXT, "🥊"]
    assert texts(load(tmp_path, saved('id,text \n1,"a\nb"\n,\n2,c\n'), "a.csv", encoding=encoding)) == [
        "a\nb",
        "c",
    ]


@pytest.mark.parametrize(
    ("content", "cells"),
    [
        ("instruction, input\nAdd, 1\n", ["Add", "1"]),
        ('\n,\n"instruction", "input"\nAdd, " 1, 2"\n', ["Add", " 1, 2"]),
        (" instruction,input\n Add, 1\n", [" Add", " 1"]),
        ("instruction¦ input\nAdd¦ 1\n", ["Add", "1"]),
    ],
)
def test_spaces_after_a_delimiter_are_dropped_only_if_the_header_has_them(tmp_path, content, cells):
    delimiter = "¦" if "¦" in content else None
    rows = formats.read_records(tmp_path / "a.csv", io.BytesIO(content.encode()), "utf-8", None, delimiter)
    assert [record for record, _ in rows] == [dict(zip(["instruction", "input"], cells, strict=True))]


@pytest.mark.parametrize("delimiter", ["\\t", '"'])
def test_a_delimiter_that_csv_cannot_have_is_refused(tmp_path, delimiter):
    with pytest.raises(ValueError, match=r"must be one character.* name the file \.tsv"):
        next(formats.read_records(tmp_path / "a.csv", io.BytesIO(b"a\tb\n"), "utf-8", None, delimiter))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n', r"a.jsonl, line 3, is not JSON \(Expecting ','"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}\n]', r"line 3, is not JSON .*line 3, column 10"),
        ("a.json", '[{"text": "a"},\n', "ends inside a JSON array"),
        ("a.json", '[["a"]]', "line 1, is a list, but must be an object"),
        ("a.jsonl", "[" * 100_000, "line 1, is not JSON"),
        ("a.jsonl", '{"text": ""}\n', "a.jsonl is empty"),
        ("a.jsonl", b'{"text": "a"}\n' * 9000 + b'{"text": "\xe9"}', "a.jsonl, line 9001, is not utf-8"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16-le"), "is not utf-8 text: line 1 holds a NUL"),
        ("a.jsonl.gz", gzip.compress(b'\n{"text": "\xe9"}'), "a.jsonl.gz, line 2, is not utf-8"),
        ("a.txt.gz", gzip.compress(b"text" * 99)[:-9], "cannot read .*a.txt.gz: .* cut short"),
        ("a.txt.zst", pyarrow.compress(b"text" * 99, "zstd", asbytes=True)[:-2], "a.txt.zst: .* cut short"),
        ("a.csv", 'text\n"a\nb"\nc,d\n', "a.csv, line 4, has 2 cells, but the header has 1"),
        ("a.csv", 'text\na\n"b\n', "a.csv, line 3, is not valid CSV"),
        ("a.csv", "Exported today\nid,text\n1,a\n", "line 2, has 2 cells.* lines above the header"),
        ("a.csv", "id\ttext\n1\ta\n", "line 1, has only the column .* name the file .tsv"),
        ("a.csv", "text,text\na,b\n", 'two columns named "text"'),
        ("a.csv", "id;text\n1;a\n", "line 1, has only the column 'id;text'. Give --delimiter"),
        ("a.parquet", WRITERS["a.parquet"]([{"text": "a"}])[:-9], "cannot read .*a.parquet"),
        ("a.parquet", WRITERS["a.parquet"]([{"body": "a"}]), 'row 1, has no "text" field; it has "body"'),
        ("a.parquet", WRITERS["a.parquet"]([{"text": "a"}, {"text": None}]), "row 2, has null as its"),
        ("a.arrow", b"no table", "cannot read .*a.arrow"),
        ("a.bin", b"ab", "Give --token-dtype"),
        ("a.npy", npy(np.ones(3)), "must hold whole numbers"),
        ("a.npy", npy(np.arange(9))[:-1], "cannot read .*a.npy"),
        ("a.npy", npy(np.array([1, 256])), "has the id 256 at place 1, but the tokenizer has 256"),
        ("a.npy", npy(np.array([-100])), "has the id -100"),
        ("a.npy.gz", gzip.compress(npy(np.arange(9))), "Decompress it"),
    ],
    ids=lambda value: "".join(filter(str.isalpha, value))[:24] if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, content, name)
    assert not list(tmp_path.glob(".cache/*.partial"))


def test_a_record_past_the_limit_is_refused_without_reading_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_RECORD_LENGTH", 100_000)
    with pytest.raises(ValueError, match="line 2, is over the limit of 100,000 characters"):
        load(tmp_path, b'{"text": "a"}\n{"text": "' + b"a" * 10**6 + b"\xff")


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_ten_million_newlines_are_not_held_in_memory(tmp_path, name):
    record = '{"text": "a"}'
    path = write(tmp_path, {name: record + "\n" * 10**7 + record}) / name
    tracemalloc.start()
    with path.open("rb") as raw:
        parts = (
            formats.read_text(path, raw, "utf-8")
            if "txt" in name
            else formats.read_records(path, raw, "utf-8", ())
        )
        length = sum(map(len, parts))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length == (10**7 + 27 if "txt" in name else 4)
    assert peak < 2 * 10**6


def test_pythons_help_topics_are_the_text_when_none_is_named(tmp_path):
    (text,) = texts(load_corpus([], BYTES, seq_len=8, cache=tmp_path))
    assert "assert" in text[:100] and len(text) > 100_000


@pytest.mark.parametrize(("written", "stated"), [("<u4", "uint16"), ("<i8", "int32"), ("<i8", "uint16")])
def test_token_ids_that_are_read_too_narrow_are_refused(tmp_path, written, stated):
    with pytest.raises(ValueError, match="Give a wider --token-dtype"):
        load(tmp_path, np.arange(256, dtype=written).tobytes(), "a.bin", token_dtype=stated)
