"""Reading conversations in the forms in which they are published, from JSON Lines, Parquet and Arrow."""

import json

import pyarrow as pa
import pytest

import beam_tok
from beam_tok.block import PARTS
from beam_tok.errors import InputError
from beam_tok.tokens.chat.messages import function_of
from beam_tok.tokens.chat.texts import parts_in
from tests.sources.reading import arrow, jsonl, parquet, put, read
from tests.tokens.chat.support import SYSTEM, TOOLS, assistant, call, user

TALK = [user("q"), assistant("a")]
FUNCTION = {"name": "weather", "arguments": '{"city": "Bern"}'}
CALLED = {"role": "assistant", "tool_calls": [{"type": "function", "function": FUNCTION}]}


def parts(text, kind="text", key="value"):
    return {"type": kind, key: text}


def conversations(path, **settings):
    return [each for block in read(path, **{"chat": True} | settings).blocks for each in parts_in(block.array(PARTS))]


def stored(folder, records, format):
    if format == "jsonl":
        return put(folder / "a.jsonl", jsonl(records))
    table = pa.Table.from_struct_array(pa.array(records))
    return put(folder / f"a.{format}", {"parquet": parquet, "arrow": arrow}[format](table))


@pytest.mark.parametrize("format", ["jsonl", "parquet", "arrow"])
@pytest.mark.parametrize(
    ("record", "right"),
    [
        ({"messages": [user("q"), assistant("a", tool_calls=[])], "tools": [], "functions": []}, (TALK, None, None)),
        ({"messages": TALK, "tools": "[]", "system": "", "chat_template_kwargs": "{}"}, (TALK, None, None)),
        ({"messages": TALK, "system": SYSTEM["content"]}, ([SYSTEM, *TALK], None, None)),
        ({"messages": TALK, "functions": [TOOLS[0]["function"]]}, (TALK, TOOLS, None)),
        ({"messages": TALK, "tools": TOOLS, "functions": json.dumps([TOOLS[0]["function"]])}, (TALK, TOOLS, None)),
        ({"messages": TALK, "chat_template_kwargs": {"think": False, "tools": TOOLS}}, (TALK, TOOLS, {"think": False})),
        ({"messages": TALK, "chat_template_kwargs": '{"think": false}'}, (TALK, None, {"think": False})),
        (
            {"messages": [user("q"), assistant(None, function_call=FUNCTION, tool_calls=[])]},
            ([user("q"), CALLED], None, None),
        ),
        ({"messages": [user("q"), assistant(None, refusal="a")]}, (TALK, None, None)),
        ({"messages": TALK, "system_prompt": SYSTEM["content"]}, ([SYSTEM, *TALK], None, None)),
        ({"messages": [user("q")], "completion": "a"}, (TALK, None, None)),
        ({"messages": TALK, "completion": "a", "documents": ["id-1"]}, (TALK, None, None)),
        (
            {"messages": TALK, "documents": [{"text": "A passage."}]},
            (TALK, None, {"documents": [{"text": "A passage."}]}),
        ),
        (
            {"messages": [user("q"), {"role": "tool_call", "content": json.dumps(FUNCTION)}]},
            ([user("q"), CALLED], None, None),
        ),
        *(
            (
                {"messages": [user("q"), assistant("a", **field)]},
                ([user("q"), assistant("a", reasoning_content="t")], None, None),
            )
            for field in ({"thought": "t"}, {"reasoning_details": [{"type": "reasoning.text", "text": "t"}]})
        ),
        (
            {"prompt": [*TALK, user("r")], "completion": [assistant("b")]},
            ([user("q"), assistant("a", weight=0), user("r"), assistant("b")], None, None),
        ),
        ({"prompt": "q", "completion": json.dumps([assistant("a")])}, (TALK, None, None)),
        (
            {
                "messages": [
                    user([parts("q")]),
                    assistant([parts("r", "reasoning"), parts(json.dumps(FUNCTION), "tool_call")]),
                ]
            },
            ([user([parts("q", key="text")]), CALLED | {"content": [parts("r", "thinking", "thinking")]}], None, None),
        ),
    ],
)
def test_published_forms(tmp_path, format, record, right):
    assert conversations(stored(tmp_path, [record, record], format)) == [right, right]


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_each_mark_for_no_loss_is_the_weight_0(tmp_path, format):
    marks = [{"train": False}, {"loss": False}, {"loss_weight": 0.0}, {"train": True}, {"loss_weight": 1.0}, {}]
    found = conversations(stored(tmp_path, [{"messages": [user(), assistant(**mark)]} for mark in marks], format))
    assert [each.messages[1].get("weight") for each in found] == [0, 0, 0, None, None, None]


def test_a_completion_is_never_read_without_its_prompt(tmp_path):
    path = stored(tmp_path, [{"prompt": TALK[:1], "completion": TALK[1:]}], "parquet")
    for field in ("prompt", "completion"):
        assert conversations(path, chat={"field": field}) == [(TALK, None, None)]
    with pytest.raises(InputError, match="Set chat: true in place of prompt and completion"):
        read(path, prompt="{prompt}", completion="{completion}")


def test_another_field_or_none_may_hold_the_system_prompt(tmp_path):
    path = stored(tmp_path, [{"messages": TALK, "system": "Linux", "rules": SYSTEM["content"]}], "parquet")
    assert conversations(path, chat={"system_field": "rules"})[0].messages == [SYSTEM, *TALK]
    assert conversations(path, chat={"system_field": ""})[0].messages == TALK


def test_omitted_kinds_are_gone_before_curation_and_counted(tmp_path):
    records = [{"messages": [user("q"), call("x", "y"), assistant("a", thinking="r")], "tools": TOOLS}]
    found = read(stored(tmp_path, records * 2, "jsonl"), chat={"omit": ["reasoning", "tool_calls"]})
    assert found.texts == ["q\n\na"] * 2
    assert (found.counts["omitted_reasoning"], found.counts["omitted_tool_calls"]) == (2, 4)


@pytest.mark.parametrize("source", [{"chat": True}, {"prompt": "{q}", "completion": "{a}"}])
def test_a_preview_needs_no_tokenizer_and_shows_what_steps_change(tmp_path, source):
    records = [
        {"q": "Ask ann@firm.com", "a": "b", "messages": [user("Ask ann@firm.com"), assistant("b")]},
        {"q": "Hi,  you", "a": "bo@firm.com", "messages": [user("Hi,  you") | {"name": "bo@firm.com"}, assistant("b")]},
        {"q": "", "a": "b", "messages": [user(""), assistant("b")]},
    ]
    config = {
        "sources": [{"path": stored(tmp_path, records, "jsonl"), **source}],
        "normalize": {"collapse_whitespace": True},
        "filter": {"min_chars": 2},
        "curate": ["pii"],
    }
    _, normalize, length, pii = beam_tok.preview_run(config).sources[0].stages
    assert (normalize.changed, length.dropped, pii.changed, pii.counts["email"]) == (1, {"too_short": 1}, 2, 2)
    assert all("email@example.com" in "".join(text for _, text in each.parts) for each in pii.rewrites)


@pytest.mark.parametrize(
    "given",
    [
        {"name": "f", "input": {"city": "Bern"}},
        {"type": "function", "function": {"name": "f"}, "arguments": {"city": "Bern"}},
    ],
)
def test_arguments_are_found_wherever_a_call_has_them(tmp_path, given):
    (found,) = conversations(stored(tmp_path, [{"messages": [user("q"), assistant("", tool_calls=[given])]}], "jsonl"))
    assert function_of(found.messages[1]["tool_calls"][0])["arguments"] == {"city": "Bern"}


def test_a_call_is_never_given_empty_arguments_in_the_place_of_unknown_ones(tmp_path):
    record = {"messages": [user("q"), assistant("", tool_calls=[{"name": "f", "kwargs": {"city": "Bern"}}])]}
    with pytest.raises(InputError, match='has "kwargs", but no "arguments"'):
        conversations(stored(tmp_path, [record], "jsonl"))


@pytest.mark.parametrize(
    ("answer", "left"),
    [
        ("Count them.\n</think>\n\nFour.", "Four."),
        ("Count them.</think>Four.", "Four."),
        ('Use `text.split("</think>")[-1]`.', None),
        ("The </think> tag ends it.", None),
    ],
)
def test_omitting_reasoning_spares_an_answer_that_only_mentions_the_tag(tmp_path, answer, left):
    path = stored(tmp_path, [{"messages": [user("q"), assistant(answer)]}], "jsonl")
    assert conversations(path, chat={"omit": ["reasoning"]})[0].messages[1]["content"] == (left or answer)
