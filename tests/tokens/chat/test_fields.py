"""Conversations that templates make of a record's fields, and the loss on the last answer alone."""

import csv
import io
import json
import re

import pytest
import yaml

from beam_tok.block import PARTS
from beam_tok.errors import ConfigError, InputError
from beam_tok.pipeline.plan.columns import settings_to_read
from beam_tok.tokens.chat.messages import Conversation
from beam_tok.tokens.chat.texts import parts_in
from beam_tok.tokens.engines import load_reference
from tests.sources.reading import arrow, jsonl, parquet, plan, put, read
from tests.support import tokenizer_folder
from tests.tokens.chat.support import assistant, chat_encoder, resolved, shown, user

ALPACA = {"system": "{system}", "user": "{instruction}\n\n{input}", "assistant": "{output}"}
FORMATS = ["jsonl", "json", "csv", "parquet", "arrow"]


def stored(path, records):
    columns = {name: [record.get(name) for record in records] for record in records for name in record}
    table = io.StringIO()
    csv.writer(table).writerows([columns, *zip(*columns.values(), strict=True)])
    contents = {"jsonl": jsonl(records), "json": json.dumps(records, indent=2), "csv": table.getvalue()}
    return put(path, (contents | {"parquet": parquet(columns), "arrow": arrow(columns)})[path.suffix[1:]])


def messages(path, **chat):
    found = (each for block in read(path, chat=chat).blocks for each in parts_in(block.array(PARTS)))
    return [[(message["role"], message["content"]) for message in each.messages] for each in found]


@pytest.mark.parametrize("format", FORMATS)
def test_alpacas_records_become_conversations(tmp_path, format):
    records = [
        {"system": "Be brief.", "instruction": "Add.", "input": "1 2", "output": "3"},
        {"system": "", "instruction": "Write {input} {{x}}", "input": " ", "output": " f'{a}' }\n"},
        {"instruction": '[{"role": "user"}]', "output": "{output}"},
        {"system": None, "instruction": "Say nothing.", "input": None, "output": ""},
    ]
    stored(tmp_path / f"a.{format}", records)
    stored(tmp_path / f"b.{format}", [{"instruction": "q", "output": "a"}, {"instruction": "r", "output": "b"}])
    assert messages(tmp_path, **ALPACA) == [
        [("system", "Be brief."), ("user", "Add.\n\n1 2"), ("assistant", "3")],
        [("user", "Write {input} {{x}}"), ("assistant", " f'{a}' }\n")],
        [("user", '[{"role": "user"}]'), ("assistant", "{output}")],
        [],  # which is dropped as empty
        [("user", "q"), ("assistant", "a")],
        [("user", "r"), ("assistant", "b")],
    ]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{none}\n\n{a}", " A "),
        ("{a}\n{none}\n{none}\n", " A "),
        ("{a}\n\n{none}\n\n{a}", " A \n\n A "),
        ("{a} {none}\nEnd {{.}}\n", " A \nEnd {.}\n"),
        ("{a}\nInput: {none}", " A \nInput:"),
        ("({none}){a}{none}{a}", "() A  A "),
    ],
)
def test_a_blank_field_leaves_no_gap(tmp_path, template, text):
    file = stored(tmp_path / "a.jsonl", [{"a": " A ", "none": ""}])
    assert messages(file, user=template, assistant="{a}")[0][0] == ("user", text)


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("role", "template", "meant"),
    [
        ("user", "{instruction} {contxt}", "context"),
        ("assistant", "{ouptut}", "output"),
        ("system", "{system}", "system_msg"),
    ],
)
def test_the_launch_names_a_misspelled_field(tmp_path, format, role, template, meant):
    file = stored(tmp_path / f"a.{format}", [dict.fromkeys(["instruction", "context", "output", "system_msg"], "x")])
    with pytest.raises(ConfigError, match=f'has no field .* In chat.{role}, .* Did you mean "{meant}"'):
        plan(file, chat={"user": "{instruction}", "assistant": "{output}", role: template})


@pytest.mark.parametrize("format", ["json", "csv", "parquet"])
@pytest.mark.parametrize(
    ("record", "settings", "question"),
    [
        ({"instruction": "q", "input": "r", "output": "a"}, {}, "q\n\nr"),
        ({"instruction": "q", "output": "a"}, {"chat": True}, "q"),
        ({"question": "q", "answer": "a"}, {"chat": True}, "q"),
    ],
)
def test_the_error_for_plain_fields_gives_templates_that_work(tmp_path, format, record, settings, question):
    file = stored(tmp_path / f"a.{format}", [record] * 2)
    with pytest.raises(ConfigError) as raised:
        plan(file, **settings)
    advised = yaml.safe_load(re.search(r'chat: (\{user: .*"\})', str(raised.value))[1])
    assert messages(file, **advised) == [[("user", question), ("assistant", "a")]] * 2


def test_a_record_without_its_question_or_answer_is_bad(tmp_path):
    records = [{"instruction": "q", "output": "a"}, {"instruction": "q"}, {"prompt": "q", "input": "", "output": "a"}]
    file = stored(tmp_path / "a.jsonl", records)
    with pytest.raises(InputError, match='line 2 has no field "output"'):
        read(file, chat=ALPACA)
    assert [bad["reason"] for bad in read(file, chat=ALPACA, on_bad_record="skip").bad_records] == ["missing_field"] * 2


def test_a_system_prompt_comes_from_its_template_or_else_from_the_record(tmp_path):
    record = {"messages": [user("q"), assistant("a")], "system": "Own.", "who": "a poet", "q": "q", "a": "a"}
    file, talk = stored(tmp_path / "a.jsonl", [record]), [("user", "q"), ("assistant", "a")]
    assert messages(file, system="You are {who}.") == [[("system", "You are a poet."), *talk]]
    assert messages(file, user="{q}", assistant="{a}") == [[("system", "Own."), *talk]]
    assert messages(file, user="{q}", assistant="{a}", system="") == [talk]


@pytest.mark.parametrize(
    ("chat", "problem"),
    [
        ({"user": "{q}"}, "go together"),
        ({"user": "q", "assistant": "a"}, "name no field"),
        ({"user": "{q", "assistant": "{a}"}, "names no field"),
        (ALPACA | {"assistant": {"output": None}}, "in quotes"),
        (ALPACA | {"field": "turns"}, "keep one"),
        (ALPACA | {"system_field": "persona"}, "keep one"),
    ],
)
def test_faulty_settings_are_refused(tmp_path, chat, problem):
    with pytest.raises(ConfigError, match=problem):
        plan(tmp_path, chat=chat)


def test_saved_conversations_are_read_without_the_templates():
    chat = settings_to_read({"chat": ALPACA | {"loss": "last"}})["chat"]
    assert (chat.templates, chat.field, chat.loss) == ({}, "messages", "last")


def test_loss_last_learns_only_the_last_answer():
    folder = tokenizer_folder("smollm2")
    _, files, _ = resolved(folder)
    decode = load_reference(files.main, files.content, "text").decode
    talks = [
        [user(), assistant("one")],
        [user(), assistant("same"), user(), assistant("other"), user(), assistant("same")],
        [user(), assistant("one"), assistant("two"), user()],
        [user(), assistant("one"), user(), assistant("two", weight=0)],
    ]
    made, usual = (chat_encoder(folder, loss).encode(list(map(Conversation, talks))) for loss in ("last", "assistant"))
    assert {row: failure.reason for row, failure in made.failures.items()} == {3: "nothing_to_learn"}
    for row, answer in enumerate(["one", "same", "two"]):
        own = slice(*made.tokens.offsets[row : row + 2])
        text = shown(made.tokens.ids[own].tolist(), made.mask[own], decode)
        assert text.count("«") == 1 and f"«{answer}<|im_end|>»" in text and "assistant" not in text.partition("»")[2]
        assert made.tokens.ids[own].tolist() == usual.tokens.ids[own].tolist()
