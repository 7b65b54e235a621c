"""Every form of a record gives the same tokens, and no part of one is dropped in silence."""

import json

import pytest

from tests.support.corpora import CALL, CALL_TEXT, TOOLS, bpe, chat, learnt, load, reply, said, texts, user

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = "Add them.\n\n2, 2"
FUNCTION = CALL["function"]
AS_JSON = FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}


def sharegpt(**turns):
    return [{"from": role, "value": value} for role, value in turns.items()]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"messages": [SYSTEM, user(QUESTION), reply("4")], "prompt": QUESTION, "text": None}, None),
        ({"messages": [SYSTEM, user(QUESTION), reply("4")], "system": "Be brief.", "tools": []}, None),
        (chat(parts(QUESTION[:3], QUESTION[3:]), parts("4")) | {"system": "Be brief."}, None),
        ({"messages": [SYSTEM, user(QUESTION), reply("4", tool_calls=[], thinking="", weight=1.0)]}, None),
        ({"conversations": sharegpt(system="Be brief.", human=QUESTION, gpt="4")}, None),
        ({"instruction": "Add them.", "input": "2, 2", "output": "4", "system": "Be brief."}, None),
        ({"instruction": QUESTION, "input": "", "output": "4", "system": "Be brief."}, None),
        (
            {"instruction": QUESTION, "output": "4", "system": "Be brief.", "text": "x"},
            "instruction,input,output",
        ),
        ({"prompt": QUESTION, "completion": "4", "system": "Be brief."}, None),
        ({"prompt": [SYSTEM, user(QUESTION)], "completion": [reply("4")]}, None),
        ({"chosen": [SYSTEM, user(QUESTION), reply("4")], "text": "x"}, "chosen"),
        ({"question": QUESTION, "answer": "4", "system": "Be brief."}, "question,answer"),
    ],
)
def test_each_form_of_a_chat_gives_the_same_tokens_and_labels(tmp_path, record, field):
    corpus = load(tmp_path, [record], tokenizer=bpe(), field=field)
    assert texts(corpus) == [f"<s>system\nBe brief.</s>\n<s>user\n{QUESTION}</s>\n<s>assistant\n4</s>\n"]
    assert learnt(corpus) == [["4</s>"]]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [user("Tide?"), reply(None, tool_calls=[CALL | {"function": AS_JSON}])], "tools": TOOLS},
        {"messages": [user("Tide?"), {"role": "assistant", "tool_calls": [FUNCTION]}], "tools": TOOLS},
        {"messages": [user("Tide?"), reply("", function_call=AS_JSON)], "functions": [TOOLS[0]["function"]]},
        {
            "conversations": sharegpt(human="Tide?", function_call=json.dumps(FUNCTION)),
            "tools": json.dumps(TOOLS),
        },
    ],
)
def test_each_form_of_a_tool_call_gives_what_the_template_writes(tmp_path, record):
    corpus = load(tmp_path, [record], tokenizer=bpe())
    messages = [user("Tide?"), reply("", tool_calls=[CALL])]
    assert texts(corpus) == [bpe().render_chat(messages, tools=TOOLS, add_generation_prompt=False)]
    assert learnt(corpus) == [[f"{CALL_TEXT}</s>"]]


@pytest.mark.parametrize(
    ("record", "replies"),
    [
        ({"messages": [user("a"), reply("b", weight=0), user("c"), reply("d")]}, "d"),
        ({"messages": [user("a"), reply("b"), user("c"), reply("d", loss=False)]}, "b"),
        ({"prompt": chat("a", "b", "c")["messages"], "completion": "d"}, "d"),
        ({"history": [["a", "b"]], "instruction": "c", "output": "d"}, "bd"),
    ],
)
def test_replies_of_weight_0_and_those_in_a_prompt_are_seen_but_not_learnt(tmp_path, record, replies):
    corpus = load(tmp_path, [record], tokenizer=bpe())
    assert texts(corpus) == texts(load(tmp_path, [chat(*"abcd")], "b.jsonl", bpe()))
    assert learnt(corpus) == [[f"{letter}</s>" for letter in replies]]


def test_the_run_names_the_fields_and_counts_the_chats_that_it_does_not_use(tmp_path):
    records = [chat("a", "b") | {"id": 1}, {"messages": [user("a"), reply("b", weight=0)], "score": 2}]
    output = said(load(tmp_path, records))
    assert "Fields not read: id, score." in output and "1 chat with no reply to learn" in output


def test_json_in_a_string_is_text_except_in_a_csv_cell(tmp_path):
    cell = json.dumps(chat("a", "b")["messages"])
    assert (
        texts(load(tmp_path, [{"text": cell}])) == texts(load(tmp_path, [{"x": cell}], field="x")) == [cell]
    )
    assert learnt(load(tmp_path, [{"prompt": "Write one.", "completion": cell}])) == [[f"{cell}\x04"]]
    assert "learnt as plain text in 1 document" in said(load(tmp_path, [{"x": cell}], field="x"))
    quoted = cell.replace('"', '""')
    assert learnt(load(tmp_path, f'x\n"{quoted}"\n', "a.csv", field="x")) == [["b\x04"]]


def test_tools_reach_the_template_as_they_are_written(tmp_path):
    record = chat("a", "b") | {"tools": [{"name": "tide"}]}
    assert texts(load(tmp_path, [record], tokenizer=bpe()))[0].startswith('<s>tools:[{"name": "tide"}]</s>')


def test_a_named_field_may_lie_beside_other_text_and_among_chats(tmp_path):
    corpus = load(tmp_path, [{"text": "a", "body": "b"}, chat("c", "d")], field="body")
    assert texts(corpus) == ["b", "user:\nc\x04\nassistant:\nd\x04\n"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"body": "a"}, 'has no "text" field; it has "body". Name one with --field'),
        ({"text": None}, 'has null as its "text"'),
        ({"text": "\ud83e"}, "has half of a surrogate pair"),
        (chat("a", "\ud83e"), "has half of a surrogate pair"),
        (chat("a", "b") | {"text": "c"}, "is ambiguous.* --field text or --field messages"),
        ({"instruction": "a", "output": "b", "text": "c"}, "is ambiguous.*--field instruction,input,output"),
        ({"messages": [SYSTEM, user("a"), reply("b")], "system": "Other."}, "is ambiguous"),
        ({"messages": [user("a"), reply("b", thinking="c", reasoning="d")]}, "message 2, is ambiguous"),
        ({"messages": "hi"}, 'has a string as its "messages"'),
        ({"messages": ["hi"]}, "message 1, is a string"),
        ({"messages": [{"role": "user", "text": "a"}]}, 'message 1, has no "content"'),
        ({"messages": [user("a"), reply(None)]}, 'message 2, has no "content" and no tool call'),
        (
            {"messages": [user("a"), {"role": "Assistant", "content": "b"}]},
            "message 2, has the role 'Assistant'",
        ),
        ({"messages": [user("a"), reply("b", weight=0.5)]}, "message 2, has the weight 0.5"),
        ({"messages": [user("a") | {"weight": 1}, reply("b")]}, "message 1, .*only a reply may have"),
        (chat([{"type": "image"}], "b"), "message 1, has a part of type 'image'"),
        ({"messages": [reply("", tool_calls=[FUNCTION | {"arguments": "{"}])]}, 'message 1, .*"arguments"'),
        (chat("Anyone?"), 'has no message whose role is "assistant"'),
        ({"prompt": "a", "completion": "b", "label": False}, "has .*a reply to avoid"),
        ({"prompt": None, "completion": "b"}, 'has an empty "prompt"'),
        ({"instruction": "", "input": "", "output": "b"}, 'has an empty "instruction"'),
        ({"prompt": "a", "completion": None}, 'has null as its "completion"'),
    ],
    ids=lambda value: "".join(filter(str.isalpha, value))[:24] if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_by_file_line_and_cause(tmp_path, record, message):
    with pytest.raises(ValueError, match=f"a.jsonl, line 2, {message}"):
        load(tmp_path, [{"text": "fine"}, record])


def test_messages_that_python_printed_into_a_csv_cell_are_refused(tmp_path):
    with pytest.raises(ValueError, match="line 2, has messages as Python prints them"):
        load(tmp_path, f'prompt,completion\n"{[user("a")]}","{[reply("b")]}"\n', "a.csv")


def test_a_misspelt_field_between_the_prompt_and_the_reply_is_refused(tmp_path):
    with pytest.raises(ValueError, match="--field applies to nothing"):
        load(tmp_path, [{"q": "a", "context": "b", "r": "c"}], field="q,contxt,r")


def test_the_nulls_that_a_table_adds_to_tools_and_calls_are_not_learnt(tmp_path):
    def text(schemas, arguments):
        tool = {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}} | schemas}}
        call = {"name": "tide", "arguments": {"port": "Brest"} | arguments}
        record = {"messages": [user("a"), reply(None, tool_calls=[call])], "tools": [{"function": tool}]}
        return texts(load(tmp_path, [record]))[0]

    assert text({"city": None}, {"city": None}) == text({}, {})
    assert '"city": null' in text({"city": {"type": "null"}}, {"city": None})
