"""From files to batches."""

import dataclasses
import json
import os
import threading
from unittest import mock

import numpy as np
import pytest
import tokenizers

from xtrain_jax.models.tokenizer import Tokenizer, byte_tokenizer
from xtrain_jax.training.data import batches, sources
from xtrain_jax.training.data.batches import Batches
from xtrain_jax.training.data.corpus import load_corpus
from xtrain_jax.training.data.prefetch import prefetched

BYTES = byte_tokenizer()
TEXT = "  Zwölf Boxkämpfer,\n\n十二人の\tボクサー\u2028!\n"
RECORDS = "".join(json.dumps({"text": x}, ensure_ascii=False) + "\n" for x in (TEXT, "", "عربي 🥊"))
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


@pytest.fixture
def load(tmp_path):
    """Writes a file and gives its corpus."""

    def load(content, name="my text.txt", tokenizer=BYTES, seq_len=8, **options):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_corpus([path], tokenizer, seq_len=seq_len, cache=tmp_path / "cache", **options)

    return load


@pytest.fixture(scope="module")
def prose():
    from pydoc_data.topics import topics

    return "\n".join(topics.values())[:100_000].strip() + "\n"


@pytest.fixture(scope="module")
def bpe(prose):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    options = dict(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([prose], tokenizers.trainers.BpeTrainer(vocab_size=600, **options))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return Tokenizer(backend, "bpe", {"eos_token": "</s>"}, CHAT_TEMPLATE)


def ids(corpus):
    return (np.frombuffer(corpus.memory, corpus.format.dtype) % corpus.format.given).tolist()


def everything(corpus):
    """One batch with each sequence of a short corpus."""
    source = Batches(corpus, 1)
    sequences = (corpus.tokens - 1) // corpus.seq_len
    return dataclasses.replace(source, size=sequences)._batch(np.arange(sequences) * corpus.seq_len)


def counting(count):
    """A tokenizer whose ids are numbers, and a text in which each token says where it is."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(count)}, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return dict(content=" ".join(map(str, range(count))), tokenizer=Tokenizer(backend, "numbers"))


SAVED_AS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no-final-newline": lambda text: text.removesuffix("\n").encode(),
    "blank-lines": lambda text: f"\n \r\n{text}\n\t\n".encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them_give_the_same_tokens(load, form):
    encoding = "utf-16" if form == "utf-16" else "utf-8"
    assert bytes(ids(load(SAVED_AS[form](TEXT), encoding=encoding))) == TEXT.encode()
    records = load(SAVED_AS[form](RECORDS.replace("}\n{", "}\n\n{")), "my data.JSONL", encoding=encoding)
    assert (bytes(ids(records)).decode(), records.documents) == (f"{TEXT}عربي 🥊", 2)


def test_a_long_document_in_pieces_gives_the_tokens_of_the_whole(load, prose, bpe, monkeypatch):
    monkeypatch.setattr("xtrain_jax.training.data.encoding.GROUP", 30_000)
    want = [*bpe.backend.encode(prose).ids, 1]
    assert want[0] == 0
    for corpus in (
        load(prose + "\n" * 40_000, tokenizer=bpe),
        load(json.dumps({"text": prose}), "a.jsonl", bpe),
    ):
        assert (ids(corpus), corpus.documents) == (want, 1)


def test_text_with_no_spaces_loses_nothing_at_the_cuts(load):
    text = "語" * 50_000 + " " * 40_000 + "語\n"
    assert bytes(ids(load(text))).decode() == text


def test_a_folder_gives_its_text_files_in_order_and_not_its_runs(tmp_path):
    names = "b.txt a.md sub/c.txt .hidden.txt .git/d.txt picture.png run/run.json run/metrics.jsonl"
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    corpus = load_corpus([tmp_path], BYTES, seq_len=4, cache=tmp_path / ".cache")
    assert (bytes(ids(corpus)), corpus.documents) == (b"a.md\nb.txt\nsub/c.txt\n", 3)


def chat(*contents):
    roles = ("user", "assistant")
    return json.dumps({"messages": [{"role": roles[i % 2], "content": x} for i, x in enumerate(contents)]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n\n{"text": "b"\n', r"a.jsonl, line 3, is not JSON \(Expecting ',' .*column 13"),
        ('{"body": "a"}', 'line 1, has no "text" field; it has "body". Name one with --field'),
        ('{"text": null}', 'line 1, has null as its "text"'),
        ('[{"text": "a"}]', "line 1, is a list, but must be an object"),
        ('{"text": "\\ud83e"}', "line 1, has half of a surrogate pair"),
        ("[" * 100_000, "line 1, is not JSON"),
        ('{"messages": "hi"}', 'line 1, has a string as its "messages"'),
        ('{"messages": [{"role": "user"}]}', 'line 1, message 1, has no "content" field'),
        (chat("a", "b").replace("assistant", "Assistant"), "message 2, has the role 'Assistant'"),
        (chat("Anyone?"), 'line 1, has no message whose role is "assistant"'),
        (chat("a", "\0"), "line 1, message 2, holds a NUL"),
        ('{"text": ""}\n', "a.jsonl is empty"),
        (b'{"text": "a"}\n' * 9000 + b'{"text": "\xe9"}', "a.jsonl, line 9001, is not utf-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "is not utf-8 text: line 1 holds a NUL"),
    ],
    ids=lambda value: "".join(filter(str.isalpha, str(value)))[:24],
)
def test_a_bad_record_is_named_by_file_line_and_cause(load, tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        load(content, "a.jsonl")
    assert not list(tmp_path.glob("cache/*.partial"))


def test_a_record_past_the_limit_is_refused_without_reading_the_rest(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "')
    os.truncate(path, 1 << 40)  # A terabyte, which takes no room.
    with pytest.raises(ValueError, match="line 2, is over the limit of 16,777,216 characters"):
        list(sources.read(path))
    path.unlink()


def test_another_field_can_be_named(load):
    assert bytes(ids(load('{"text": "a", "body": "b"}', "a.jsonl", field="body"))) == b"b"


def test_the_cache_is_used_until_the_source_changes(tmp_path, bpe):
    (path := tmp_path / "a.txt").write_text("first\n")

    def load(tokenizer=BYTES, seq_len=2):
        progress = mock.Mock()
        corpus = load_corpus([path], tokenizer, seq_len=seq_len, cache=tmp_path / "cache", progress=progress)
        return corpus, progress.call_args and progress.call_args.args

    first, tokenised = load()
    assert (tokenised, load(seq_len=3)[1]) == ((6, 6), None)

    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The file system's clock is coarse.
        path.write_text("other\n")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    second, _ = load()
    assert (bytes(ids(first)), bytes(ids(second))) == (b"first\n", b"other\n")
    assert first.digest != second.digest

    (words,) = tmp_path.glob("cache/*.tokens")
    os.truncate(words, 4)
    assert bytes(ids(load()[0])) == b"other\n"
    assert bpe.decode(ids(load(bpe)[0])) == "other\n"


def test_documents_are_packed_with_segment_ids_and_no_label_crosses_between_them(load):
    corpus = load(
        "\n".join(json.dumps({"text": x}) for x in ("abc", "de", "fghij", "klm")), "a.jsonl", seq_len=6
    )
    tokens, labels, segment_ids = everything(corpus)
    assert [bytes(row.tolist()) for row in tokens] == [b"abcdef", b"ghijkl"]
    assert [bytes(row.tolist()) for row in np.where(labels == -100, ord("-"), labels)] == [
        b"bc-e-g",
        b"hij-lm",
    ]
    assert (segment_ids - segment_ids[:, :1]).tolist() == [[0, 0, 0, 1, 1, 2], [0, 0, 0, 0, 1, 1]]
    assert Batches(corpus, 1, mask_documents=False).training(1).segment_ids is None
    assert Batches(load("one document" * 9), 1).training(1).segment_ids is None


def test_chats_stay_whole_and_only_replies_and_their_ends_have_labels(load, bpe):
    lines = [
        chat("the class?", " yes é\n", "yes?", "no"),
        chat("a", "b"),
        chat("c", "d"),
        chat("is " * 20, "e"),
    ]
    tokens, labels, _ = everything(load("\n".join(lines), "a.jsonl", bpe, seq_len=48))
    learnt = [bpe.decode(row[row != -100], skip_special_tokens=False) for row in labels]
    assert learnt == ["yes é</s>no</s>", "b</s>d</s>", "e</s>"]
    first = bpe.encode_chat(json.loads(lines[0])["messages"], add_generation_prompt=False)
    assert tokens[0, : len(first)].tolist() == first
    # Another length needs other padding.
    assert load("\n".join(lines), "a.jsonl", bpe, seq_len=200).tokens == 201


def turns(turn):
    """Bytes and one token to end a turn, with `turn` as the template of each message."""
    (words := byte_tokenizer()).backend.add_special_tokens(["</s>"])
    return dataclasses.replace(words, chat_template="{% for m in messages %}" + turn + "{% endfor %}")


@pytest.mark.parametrize(
    ("turn", "learnt"),
    [
        ("{{ m.content }}</s>\n", "b\n</s>d \n\n</s>f</s>"),
        ("{{ m.content | trim }} </s>", "b </s>d </s>f </s>"),
        ("{{ m.role }}:{{ m.content | trim }}\n\n", "b\nd\nf\n"),
    ],
    ids=["the reply's space", "the template's space", "no token ends a turn"],
)
def test_the_end_of_a_turn_is_learnt_across_white_space(load, turn, learnt):
    words = turns(turn)
    corpus = load(chat("a", "b\n", "c", "d \n\n", "e", "f"), "a.jsonl", words, seq_len=4)
    labels = everything(corpus).labels
    assert words.decode(labels[labels != -100], skip_special_tokens=False) == learnt


def test_chats_have_the_digest_that_stored_runs_recorded(load):
    assert load(chat("a", "b\n"), "a.jsonl", turns("{{ m.content }}</s>")).digest == "07dd0fa60e93d84e"


def test_a_template_that_writes_the_date_gives_the_same_data_every_day(load):
    template = "{{ strftime_now('%d %b %Y') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    corpus = load(chat("a", "b"), "a.jsonl", dataclasses.replace(BYTES, chat_template=template), seq_len=4)
    assert bytes(ids(corpus)).rstrip(b"\0") == b"01 Jan 2025ab"


@pytest.mark.parametrize("known", ["a", "b"])
def test_text_that_the_tokenizer_cannot_encode_is_refused(load, known):
    words = Tokenizer(tokenizers.Tokenizer(tokenizers.models.WordLevel({known: 0}, "[UNK]")), "words")
    for encode in (words.encode, lambda text: load(text, tokenizer=words)):
        with pytest.raises(ValueError, match=r"of words cannot encode the text .*UNK"):
            encode("c")


def test_a_tokenizer_with_no_chat_template_gets_a_plain_one(load):
    tokens, labels, _ = everything(load(chat("Hi", "Né") + "\n" + chat("?", "!"), "a.jsonl", seq_len=24))
    assert bytes(tokens[0].tolist()).decode() == "user:\nHi\nassistant:\nNé\n"
    assert bytes(labels[labels != -100].tolist()).decode() == "Né\n!\n"


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ raise_exception('no') }}", "does not suit the chat template"), ("x", "the chat template rewrites")],
)
def test_a_chat_that_the_template_refuses_or_drops_is_named(load, template, message):
    with pytest.raises(ValueError, match=f"a.jsonl, line 1, .*{message}"):
        load(chat("a", "b"), "a.jsonl", dataclasses.replace(BYTES, chat_template=template))


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(batches.shuffled(i, count, 7) for i in range(count)) == list(range(count))


@pytest.mark.parametrize("stretches", [1, 3])
def test_epochs_cover_the_text_once_in_new_orders_and_never_touch_the_held_out_part(
    load, monkeypatch, stretches
):
    monkeypatch.setattr(batches, "STRETCH_TOKENS", 18_000 // stretches)
    corpus = load(**counting(18_001), seq_len=20)  # The ids need 32-bit words.
    source, each = Batches(corpus, 3), 18_000 // stretches
    held_out = np.concatenate([batch.labels for batch in source.held_out(1000)]).ravel()
    assert held_out.tolist() == [i + 1 for i in range(18_000) if i % each >= 0.9 * each]

    source = Batches(corpus, 810 - stretches)
    epochs = [source.training(step) for step in range(1, 6)]
    for tokens, labels, _ in epochs:
        np.testing.assert_array_equal(labels, tokens + 1)
        assert len(np.unique(labels)) == labels.size
        assert not np.isin(labels, held_out).any()
        assert abs(np.corrcoef(tokens[:, 0], np.arange(len(tokens)))[0, 1]) < 0.15
    assert len({tuple(np.argsort(batch.tokens[:, 0])) for batch in epochs}) == 5
    assert len({batch.tokens[0, 0] % 20 for batch in epochs}) > 1


def test_the_order_is_the_one_that_saved_runs_began_with(load):
    assert Batches(load(**counting(1000)), 4, seed=3).training(50).tokens[:, 0].tolist() == [
        293,
        149,
        277,
        429,
    ]


def test_a_batch_depends_on_the_seed_and_the_step_alone(load):
    corpus = load(**counting(1000))

    def starts(seed, step):
        return tuple(Batches(corpus, 4, seed).training(step).tokens[:, 0])

    assert len({starts(0, 1), starts(0, 1), starts(0, 2), starts(1, 1), starts(2, 1)}) == 4


def test_rows_with_nothing_to_learn_fill_a_batch_for_the_devices(load):
    corpus = load(**counting(1000))
    plain, filled = Batches(corpus, 4).training(1), Batches(corpus, 4, multiple=3).training(1)
    assert filled.labels.tolist() == [*plain.labels.tolist(), *[[-100] * 8] * 2]


def test_a_long_held_out_part_is_sampled_from_end_to_end(load):
    (batch,) = Batches(load(**counting(1001), seq_len=2), 5).held_out(1)
    assert batch.tokens[:, 0].tolist() == [900, 920, 940, 960, 980]


def test_prefetching_runs_ahead_on_another_thread():
    third = threading.Event()
    results = prefetched(lambda i: (i == 2 and third.set(), i)[1], range(5), ahead=2)
    assert next(results) == 0
    assert third.wait(60)
    assert list(results) == [1, 2, 3, 4]
