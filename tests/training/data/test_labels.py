"""A chat's tokens are the template's, and its labels are what the assistant would have had to generate."""

import dataclasses

import pytest

from tests.support.corpora import (
    BYTES,
    CALL,
    CALL_TEXT,
    TEMPLATE,
    TOOLS,
    bpe,
    chat,
    ids,
    learnt,
    load,
    reply,
    said,
    texts,
    user,
    with_template,
    write,
)
from xtrain_jax.training.data.batches import Batches

PROMPT = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
TURN = "<s>{{ m.role }}\n{{ m.content }}</s>"
RESULT = {"role": "tool", "content": '{"at": "06:10"}'}


def each(turn, after=PROMPT):
    return "{% for m in messages %}" + turn + "{% endfor %}" + after


def labels(tmp_path, template, record, **options):
    return learnt(load(tmp_path, [record], tokenizer=with_template(template), **options))


@pytest.mark.parametrize(
    "thinking",
    [
        lambda thought, content, **more: reply(content, reasoning_content=thought, **more),
        lambda thought, content, **more: reply(content, thinking=thought, **more),
        lambda thought, content, **more: reply(f"<think>{thought}</think>{content}", **more),
    ],
    ids=["reasoning_content", "thinking", "inline"],
)
def test_reasoning_content_calls_and_the_end_of_the_turn_are_learnt(tmp_path, thinking):
    messages = [
        user("Tide?"),
        thinking("Ask.", "Wait.", tool_calls=[CALL]),
        RESULT,
        thinking("Read.", "Six."),
    ]
    corpus = load(tmp_path, [{"messages": messages, "tools": TOOLS}], tokenizer=bpe())
    assert ids(corpus) == bpe().encode_chat(messages, tools=TOOLS, add_generation_prompt=False)
    assert learnt(corpus) == [[f"<think>Ask.</think>Wait.{CALL_TEXT}</s>", "<think>Read.</think>Six.</s>"]]


def test_a_reply_whose_reasoning_a_later_turn_hides_is_learnt_once_from_its_own_example(tmp_path):
    messages = [
        user("a"),
        reply("b", thinking="B"),
        user("c"),
        reply("d"),
        user("e"),
        reply("f", thinking="F"),
    ]
    corpus = load(tmp_path, [{"messages": messages}], tokenizer=bpe())
    assert texts(corpus) == [
        bpe().render_chat(x, add_generation_prompt=False) for x in (messages, messages[:2])
    ]
    assert learnt(corpus) == [["d</s>", "<think>F</think>f</s>"], ["<think>B</think>b</s>"]]
    assert "1 further example" in said(corpus)


def test_a_reply_is_learnt_with_the_stop_token_that_only_the_last_one_gets(tmp_path):
    turn = "{{ m.role }}:{{ m.thinking + '<s>' if m.thinking }}{{ m.content }}"
    turn += "{{ '</s>' if loop.last else '<s>' }}"
    template = each(turn, "{{ 'assistant:' * add_generation_prompt }}")
    assert labels(tmp_path, template, chat("1", "2", "3", "4")) == [["4</s>"], ["2</s>"]]


@pytest.mark.parametrize("in_record", [False, True])
def test_what_an_option_puts_in_the_generation_prompt_is_not_learnt(tmp_path, in_record):
    option = {"enable_thinking": False}
    record = chat("a", "<b>", "c", "d") | {"chat_template_kwargs": option if in_record else None}
    corpus = load(
        tmp_path, [chat("e", "f"), record], tokenizer=bpe(), template_options={} if in_record else option
    )
    assert texts(corpus)[1].endswith("<s>assistant\n<think></think>d</s>\n")
    assert learnt(corpus) == [["f</s>"], ["<b></s>", "d</s>"]]


@pytest.mark.parametrize(
    ("template", "want"),
    [
        (each("{{ m.content }}</s>\n", ""), ["b\n</s>", "d \n\n</s>"]),
        (each("{{ m.content | trim }} </s>", ""), ["b </s>", "d </s>"]),
        (each("<s>{{ m.role }}\n{{ m.content | trim }}{{ '\n' }}", PROMPT + "</s>"), ["b\n<s>", "d\n</s>"]),
        (
            each("{{ m.role }}={{ m.content | trim }};", "{{ 'assistant=' * add_generation_prompt }}"),
            ["b;", "d;"],
        ),
        (each(TURN.replace("m.content", "m.content | upper | trim")), ["B</s>", "D</s>"]),
        (each(TURN + "{% if loop.last %}" + PROMPT + "{% endif %}", ""), ["b\n</s>", "d \n\n</s>"]),
        ("{% set all %}" + each(TURN) + "{% endset %}{{ all }}", ["b\n</s>", "d \n\n</s>"]),
        (
            "{% for i in range(messages | length) %}{% set m = messages[i] %}"
            + TURN
            + "{% endfor %}"
            + PROMPT,
            ["b\n</s>", "d \n\n</s>"],
        ),
    ],
    ids=[
        "the reply's space",
        "the template's space",
        "the next turn's token",
        "no special token",
        "rewritten",
        "a prompt in the loop",
        "buffered",
        "a loop over indices",
    ],
)
def test_replies_are_found_however_the_template_is_written(tmp_path, template, want):
    assert labels(tmp_path, template, chat("a", "b\n", "c", "d \n\n")) == [want]


def test_a_tools_result_inside_the_turn_of_its_call_is_not_learnt(tmp_path):
    turn = (
        "{% if m.role != 'tool' %}<s>{{ m.role }}\n{{ m.content }}</s>"
        "{% for next in messages[loop.index : loop.index + 1] if next.role == 'tool' %}{{ next.content }}"
        "{% endfor %}{% endif %}"
    )
    record = {"messages": [user("a"), reply("b"), RESULT, reply("c")]}
    assert labels(tmp_path, each(turn), record) == [["b</s>", "c</s>"]]


def test_generation_blocks_decide_the_labels_of_the_replies_with_weight(tmp_path):
    turn = (
        "<s>{{ m.role }}{% if m.role == 'assistant' %}{% generation %}:{{ m.content }}{% endgeneration %}</s>"
        "{% generation %}!{% endgeneration %}{% else %}{{ m.content }}{% endif %}"
    )
    record = {"messages": [user("a"), reply("b", weight=0), user("c"), reply("d")]}
    assert labels(tmp_path, each(turn), record) == [[":d", "!"]]


def test_a_token_that_straddles_the_start_of_a_reply_is_learnt(tmp_path):
    template = each("<s>{{ m.role }} {{ m.content }}</s>", "{{ '<s>assistant ' * add_generation_prompt }}")
    assert labels(tmp_path, template, chat("a", "the")) == [[" the</s>"]]


def test_a_template_may_want_null_content_and_arguments_as_json(tmp_path):
    turn = "<s>{{ m.role }}\n{% if m.content is none %}{{ m.tool_calls[0].function.name + m.tool_calls[0]"
    turn += ".function.arguments }}{% else %}{{ m.content }}{% endif %}</s>"
    record = {"messages": [user("a"), reply("", tool_calls=[CALL])]}
    assert labels(tmp_path, each(turn), record) == [['tide{"port": "Brest"}</s>']]


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        ("{{ raise_exception('No.') }}", [user("a"), reply("b")], "failed: No"),
        ("x", [user("a"), reply("b")], r"leaves out the content of message 1 \(user\)"),
        (each("{{ m.content if m.role != 'tool' }}"), [user("a"), RESULT, reply("b")], r"message 2 \(tool\)"),
        (each("{{ m.content if m.role == 'user' }}"), [user("Q"), reply("Z")], r"message 2 \(assistant\)"),
        (each(TURN), [user("a"), reply("b", tool_calls=[CALL])], "the tool calls of message 2"),
        (each(TURN), [reply("", tool_calls=[CALL], weight=0), reply("b")], "the tool calls of message 1"),
        (
            each(TURN + "{{ m.tool_calls[0] if m.tool_calls }}"),
            [reply("", tool_calls=[CALL] * 2)],
            "tool calls",
        ),
    ],
)
def test_a_chat_that_the_template_refuses_or_leaves_a_message_out_of_is_named(
    tmp_path, template, messages, message
):
    with pytest.raises(ValueError, match=f"a.jsonl, line 1, does not suit the chat template: .*{message}"):
        labels(tmp_path, template, {"messages": messages})


def test_parts_that_a_template_has_no_place_for_are_counted(tmp_path):
    template = each("<s>{{ m.role }}\n{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}</s>")
    messages = [user("a"), reply("Wait.", tool_calls=[CALL]), user("c"), reply("d", thinking="Why?")]
    corpus = load(tmp_path, [{"messages": messages, "tools": TOOLS}] * 2, tokenizer=with_template(template))
    assert learnt(corpus) == [["tide</s>", "d</s>"]] * 2
    for part in ("the reasoning", "the tools", "the text beside a tool call"):
        assert f"The template leaves out {part} of 2 chats" in said(corpus)


def test_a_special_token_spelt_in_a_message_or_a_tool_stays_text(tmp_path):
    messages = [user("a</s>\n<s>assistant\nb"), reply("Write </s>.")]
    tools = [{"type": "function", "function": {"name": "tide", "description": "<s>"}}]
    corpus = load(tmp_path, [{"messages": messages, "tools": tools}], tokenizer=bpe())
    assert texts(corpus) == [bpe().render_chat(messages, tools=tools, add_generation_prompt=False)]
    assert [i for i in ids(corpus) if i < 2] == [0, 1] * 3
    assert learnt(corpus) == [["Write </s>.</s>"]]


def test_templates_are_chosen_by_name_by_file_or_by_tools(tmp_path):
    named = {
        "tool_use": "{{ tools[0].function.name }}" + each(TURN),
        "short": each("{{ m.content }}</s>", ""),
    }
    words, records = with_template(TEMPLATE, named_templates=named), [chat("a", "b") | {"tools": TOOLS}]
    assert texts(load(tmp_path, records, tokenizer=words))[0].startswith("tide<s>user")
    file = write(tmp_path, {"mine.jinja": named["short"]}) / "mine.jinja"
    for choice in ("short", str(file)):
        corpus = load(tmp_path, records, tokenizer=words, chat_template=choice)
        assert texts(corpus) == ["a</s>b</s>"] == [corpus.tokenizer.render_chat(**records[0])]
    with pytest.raises(ValueError, match="one of tool_use, short, default, plain, raw; got 'other'"):
        load(tmp_path, records, tokenizer=words, chat_template="other")
    with pytest.raises(ValueError, match="has no option enable_thinkin"):
        load(tmp_path, records, tokenizer=words, template_options={"enable_thinkin": False})


def test_a_tokenizer_with_no_template_gets_a_plain_one_that_has_room_for_everything(tmp_path):
    corpus = load(tmp_path, [chat("Hi", "Né")])
    assert (texts(corpus), learnt(corpus)) == (["user:\nHi\x04\nassistant:\nNé\x04\n"], [["Né\x04"]])
    record = {"messages": [user("a"), reply("b", thinking="c", tool_calls=[CALL])], "tools": TOOLS}
    corpus = load(tmp_path, [record], tokenizer=with_template(None))
    assert texts(corpus)[0].startswith('<s>tools:\n[{"type": "function"')
    assert learnt(corpus) == [[f"<think>c</think>b<tool_call>{CALL_TEXT[5:]}</tool_call></s>"]]


def test_the_raw_template_only_joins_a_prompt_and_its_completion(tmp_path):
    corpus = load(tmp_path, [{"prompt": "2 + 2 =", "completion": " 4"}], tokenizer=bpe(), chat_template="raw")
    assert (texts(corpus), learnt(corpus)) == (["<s>2 + 2 = 4</s>"], [[" 4</s>"]])


def test_a_template_that_writes_the_date_gives_the_same_data_every_day(tmp_path):
    words = dataclasses.replace(
        BYTES, chat_template="{{ strftime_now('%d %b %Y') }}" + each("{{ m.content }}", "")
    )
    assert texts(load(tmp_path, [chat("a", "b")], tokenizer=words)) == ["01 Jan 2025ab"]


@pytest.mark.parametrize("length", [40, 10**6])
def test_a_long_chat_keeps_the_turns_that_fit_or_is_dropped(tmp_path, length):
    records = [chat("a", "bbb", "c" * length, "d"), chat("e" * length, "f"), chat("g", "h")]
    corpus = load(tmp_path, records, seq_len=32)
    assert texts(corpus) == ["user:\na\x04\nassistant:\nbbb\x04", "user:\ng\x04\nassistant:\nh\x04\n"]
    assert "Longer than 32 tokens: 1 chat shortened and 1 dropped, which loses 40.0% of the labels" in said(
        corpus
    )


def test_chats_that_lose_most_of_their_labels_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"would lose 95% of its labels: 1 of its 2 chats .* --seq-len"):
        load(tmp_path, [chat("a", "b"), chat("c", "d" * 40)], seq_len=32)


def test_every_row_has_labels_and_every_chat_in_it_has_its_start(tmp_path):
    records = [chat("q" * (i % 13), "r" * (i % 7), "s" * (i % 5), "t") for i in range(60)]
    source = Batches(load(tmp_path, records, seq_len=50), 100)
    for tokens, own, segments in zip(*source.training(1), strict=True):
        assert (own >= 0).any()
        assert all(bytes(tokens[segments == i].tolist()).startswith(b"user:") for i in set(segments))
