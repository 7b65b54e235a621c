"""A document of any length gets the tokens that the tokenizer would give it whole."""

import functools
import random
import threading

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from tests.support.corpora import bpe, ids, load, prose, texts
from xtrain_jax.models.tokenizer import Tokenizer
from xtrain_jax.training.data import encoding, long_text
from xtrain_jax.training.data.prefetch import prefetched

DIGITS = pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}| ?[^\s\d]+|\s*\n|\s+(?!\S)|\s+"), "isolated")
MARKED = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
KINDS = {
    "a mark before the text": (models.BPE, trainers.BpeTrainer, MARKED, None),
    "digits in threes": (models.BPE, trainers.BpeTrainer, None, DIGITS),
    "unigram": (models.Unigram, trainers.UnigramTrainer, normalizers.Strip(), pre_tokenizers.Metaspace()),
    "wordpiece": (models.WordPiece, trainers.WordPieceTrainer, None, pre_tokenizers.BertPreTokenizer()),
}


@functools.cache
def awkward():
    draw = random.Random(0)
    runs = [letter * draw.randint(2500, 4000) for letter in "\n a1語"]
    runs += ["".join(draw.choices(letters, k=4000)) for letters in ("0123456789", "日本語の文", "ab")]
    return "".join(prose()[i * 1500 : (i + 1) * 1500] + run for i, run in enumerate(runs)) + "</s> end"


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_document_gets_the_tokens_of_the_whole(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(long_text, "CHUNK_LENGTH", 1001)
    monkeypatch.setattr(encoding, "GROUP_LENGTH", 10_000)
    model, trainer, normalizer, pre_tokenizer = KINDS[kind]
    backend, text = tokenizers.Tokenizer(model()), awkward()
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    options = dict(vocab_size=300, special_tokens=["[UNK]", "</s>"], show_progress=False)
    samples = [text[start : start + 30] for start in range(0, len(text), 60)]
    backend.train_from_iterator([*samples, *set(text)], trainer(**options))
    assert (
        ids(load(tmp_path, [{"text": text}] * 2, tokenizer=Tokenizer(backend, kind)))
        == 2 * backend.encode(text).ids
    )


def test_a_text_file_is_one_document_with_one_first_and_one_last_token(tmp_path):
    corpus = load(tmp_path, prose() + "\n" * 40_000, "a.txt", bpe())
    assert (ids(corpus), corpus.documents) == ([*bpe().backend.encode(prose()).ids, 1], 1)


def test_text_with_its_own_first_or_last_token_gets_no_second_one(tmp_path):
    records = [{"text": text} for text in ("<s>a", "a</s>", "<s>a</s>", "<s>a</s>\n", f"<s>{prose()}</s>")]
    assert texts(load(tmp_path, records, tokenizer=bpe())) == [
        *["<s>a</s>"] * 3,
        "<s>a</s>\n",
        f"<s>{prose()}</s>",
    ]


@pytest.mark.parametrize("known", ["a", "b"])
def test_text_that_the_tokenizer_cannot_encode_is_refused(tmp_path, known):
    words = Tokenizer(tokenizers.Tokenizer(models.WordLevel({known: 0}, "[UNK]")), "words")
    for encode in (words.encode, lambda text: load(tmp_path, text, "a.txt", words)):
        with pytest.raises(ValueError, match=r"of words cannot encode the text .*UNK"):
            encode("c")


def test_prefetching_runs_ahead_on_another_thread():
    third = threading.Event()
    results = prefetched(lambda i: (i == 2 and third.set(), i)[1], range(5), ahead=2)
    assert next(results) == 0
    assert third.wait(60)
    assert list(results) == [1, 2, 3, 4]
