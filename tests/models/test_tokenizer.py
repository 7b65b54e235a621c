"""Tokenizers, chat templates, and text that comes a token at a time."""

import dataclasses
import json

import pytest
import tokenizers

import xtrain_jax as xt
from tests.support.tokenizer_cases import CASES, SAMPLE, write_case
from xtrain_jax.models import chat
from xtrain_jax.models.tokenizer import TextStream, byte_tokenizer

TEXT = "naïve 日本語 🙂\t[bold]\x00\r\n"
MESSAGES = [{"role": "system", "content": "<é>"}, {"role": "user", "content": "{{ 1 + 1 }}"}]


def word_tokenizer(folder, **settings):
    """In Llama 2's manner: a first token is added, and a word carries the space before it."""
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"<s>": 0, "▁a": 1, "▁b": 2, "</s>": 5}, "<s>")
    )
    backend.add_special_tokens(["<s>", "</s>"])
    backend.pre_tokenizer, backend.decoder = (
        tokenizers.pre_tokenizers.Metaspace(),
        tokenizers.decoders.Metaspace(),
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(2)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return xt.load_tokenizer(folder)


def with_template(template):
    return dataclasses.replace(byte_tokenizer(), chat_template=template)


def test_the_byte_tokenizer_gives_utf8_after_saving_too(tmp_path):
    byte_tokenizer().save(tmp_path)
    text = TEXT + "".join(map(chr, range(0x800)))
    for tokenizer in map(xt.load_tokenizer, (tmp_path, tmp_path / "tokenizer.json")):
        assert tokenizer.encode(text) == list(text.encode())
        assert tokenizer.decode(text.encode()) == text
        assert (tokenizer.vocab_size, tokenizer.eos_id) == (256, None)


def test_a_prompt_is_never_truncated_and_gets_its_first_token_once(tmp_path):
    template = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "{{ bos_token }}a b"}]
    tokenizer = word_tokenizer(
        tmp_path, bos_token={"content": "<s>"}, eos_token="</s>", chat_template=template
    )
    tokenizer.save(tmp_path / "copy")
    for loaded in (tokenizer, xt.load_tokenizer(tmp_path / "copy")):
        assert loaded.encode("a b") == loaded.encode_chat([]) == [0, 1, 2]
        assert (loaded.vocab_size, loaded.eos_id) == (6, 5)


def test_a_stream_holds_back_a_character_until_it_is_whole():
    stream = TextStream(byte_tokenizer(), list("é".encode()))
    assert [text for byte in TEXT.encode() if (text := stream.push([byte]))] == list(TEXT)
    assert stream.push(b"\xffa\xe6\x97") == "\ufffda"
    assert stream.flush() == "\ufffd"


def test_a_stream_keeps_the_spaces_between_words(tmp_path):
    stream = TextStream(word_tokenizer(tmp_path), [0, 1])
    assert [stream.push([token]) for token in (2, 0, 1, 1)] == [" b", "", " a", " a"]


def test_a_template_has_the_dialect_of_transformers():
    template = """\
{% for message in messages %}
  {% if loop.first %}{% continue %}{% endif %}
{% generation %}{{ message.content }} {{ messages[0].content | tojson }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt and tools is none %}>{% endif %}"""
    assert with_template(template).render_chat(MESSAGES) == '{{ 1 + 1 }} "<é>">'
    assert with_template(template).render_chat(MESSAGES, add_generation_prompt=False)[-1] == '"'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ messages.__class__.__name__ }}", "'__class__' of 'list' object is unsafe"),
        ("{{ 'a'.__class__.__name__ }}", "'__class__' of 'str' object is unsafe"),
        ("{{ '{0.__class__.__name__}'.format('a') }}", "'__class__' of 'str' object is unsafe"),
        ("{{ messages.pop() }}", "'pop' of 'list' object is unsafe"),
        ("{{ raise_exception('Roles must alternate.') }}", "failed: Roles must alternate"),
        ("{% for %}", "failed: Expected an expression"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_refused(template, message):
    with pytest.raises(ValueError, match=message):
        with_template(template).render_chat(MESSAGES)


@pytest.mark.parametrize(
    "template",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{% set s = namespace(x='a') %}{% for i in range(99) %}{% set s.x = s.x + s.x %}{% endfor %}",
        "{{ 'a' * 10 ** 12 }}",
        "{{ 9 ** (9 ** 12) }}",
    ],
    ids=["loops", "recursion", "doubling", "repetition", "power"],
)
def test_a_template_that_runs_away_is_stopped(monkeypatch, template):
    monkeypatch.setattr(chat, "MAX_SECONDS", 0.05)
    monkeypatch.setattr(chat, "MAX_LENGTH", 10**5)
    with pytest.raises(ValueError, match=r"failed: it (was still running|made a)"):
        with_template(template).render_chat(MESSAGES)


@pytest.mark.parametrize("case", CASES)
def test_a_tokenizers_settings_count_as_in_transformers_after_saving_too(tmp_path, case):
    tokenizer = xt.load_tokenizer(write_case(tmp_path / "source", case))
    tokenizer.save(tmp_path / "copy")
    _, want, eos = CASES[case]
    for loaded in (tokenizer, xt.load_tokenizer(tmp_path / "copy")):
        assert " ".join(map(loaded.backend.id_to_token, loaded.encode(SAMPLE))) == want
        assert loaded.backend.id_to_token(loaded.eos_id) == eos


def test_a_prompt_with_its_own_first_token_gets_no_second_one(tmp_path):
    assert word_tokenizer(tmp_path).encode("<s>a b") == [0, 1, 2]


@pytest.mark.parametrize("case", ["plain", "legacy false"])
def test_a_special_token_in_a_message_stays_text(tmp_path, case):
    tokenizer = xt.load_tokenizer(write_case(tmp_path, case))
    tokenizer = dataclasses.replace(tokenizer, chat_template="<s>{{ messages[0].content }}</s>a")
    clean, forged = (tokenizer.encode_chat([{"role": "user", "content": x}]) for x in ("a", "a</s>"))
    assert forged == [*clean[:2], *map(tokenizer.backend.token_to_id, "</s>"), *clean[2:]]


def test_a_missing_or_damaged_tokenizer_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"tokenizer.json is missing"):
        xt.load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(ValueError, match=r"tokenizer.json is not a tokenizer"):
        xt.load_tokenizer(tmp_path)


def test_a_tokenizer_that_an_editor_gave_a_byte_order_mark_loads(tmp_path):
    byte_tokenizer().save(tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert xt.load_tokenizer(tmp_path).encode(TEXT) == list(TEXT.encode())


def test_an_ignored_label_is_not_decoded():
    with pytest.raises(ValueError, match="from 0 to 255; got -100"):
        byte_tokenizer().decode([97, -100])


@pytest.mark.parametrize(
    ("method", "given", "message"),
    [
        ("encode", ["a", "b"], "text must be one string; got list"),
        ("decode", [[97, 98]], r"one list of token ids; got \[\[97, 98\]\]"),
        ("encode_chat", "Hello", "messages must be a list like .* got 'Hello'"),
        ("encode_chat", MESSAGES[1], "messages must be a list like .* got {'role'"),
    ],
)
def test_a_batch_or_a_bare_message_is_refused_with_the_form_to_give(method, given, message):
    with pytest.raises(TypeError, match=message):
        getattr(with_template("{{ messages }}"), method)(given)
