"""What steps see of conversations and pairs, and that their changes reach what is tokenized."""

import json

import pyarrow as pa
import pytest

from beam_tok.block import PARTS, Block, BlockKey
from beam_tok.config import NormalizeConfig, load_config
from beam_tok.curation.run_step import Link, run_step
from beam_tok.curation.steps.normalize import Normalize
from beam_tok.curation.steps.pii import Pii
from beam_tok.curation.user_code import UserStep, mapping
from beam_tok.errors import ConfigError, RunError
from beam_tok.tokens.chat.messages import Conversation
from beam_tok.tokens.chat.texts import Pair, joined_texts, parts_in
from tests.tokens.chat.support import TOOLS, assistant, call, user

STAND_IN = "email@example.com"
TALK = Conversation([user(" a\n\nb \n"), call("oslo"), assistant("\nc, and more ")])


def documents_after(step, *documents):
    parts = pa.array([each.to_json() for each in documents], pa.large_string())
    names = [str(n) for n in range(len(parts))]
    block = Block(
        BlockKey("s", 0, 0), pa.table({"id": names, "source": names, "text": joined_texts(parts), PARTS: parts})
    )
    block = run_step(
        block, step if isinstance(step, Link) else Link(step.title, step.load({}), step.only_rewrites, step.masks)
    )
    assert block.array("text").equals(joined_texts(block.array(PARTS)))
    return parts_in(block.array(PARTS))


def after(step, *documents):
    return [each.texts() for each in documents_after(step, *documents)]


def own(name):
    return UserStep(path=f"tests.tokens.chat.steps.{name}", arguments={})


def test_normalize_changes_each_part_and_by_default_none():
    assert after(Normalize(settings=NormalizeConfig()), TALK) == [TALK.texts()]
    assert after(Normalize(settings=NormalizeConfig(strip=True)), TALK) == [["a\n\nb", "", "oslo", "c, and more"]]


def masked(document):
    (found,) = documents_after(Pii(), document)
    return found


def test_pii_masks_every_string_that_can_be_tokenized():
    def conversation(address, other):
        tools = [{"function": {"name": "f", "description": f"Default: {address}"}}]
        calls = [{"id": address, "function": {"name": address, "arguments": {address: 1, other: {"type": address}}}}]
        messages = [
            user("Hi") | {"name": address},
            assistant([{"type": "text", "text": address}], tool_calls=calls, thinking=address),
            {"role": "tool", "content": {"owner": [{address: None}]}},
        ]
        return Conversation(messages, tools, {"rules": f"Ask {address}"})

    assert masked(conversation("ann@firm.com", "bo@firm.com")) == conversation(STAND_IN, f"{STAND_IN} (2)")


@pytest.mark.parametrize(
    ("value", "right"),
    [
        ("Hi,\nann@firm.com\t52.1.2.3", f"Hi,\n{STAND_IN}\t192.0.2.1"),
        ("\fann@firm.com \x01bo@firm.com 🦉cy@firm.com", f"\f{STAND_IN} \x01{STAND_IN} 🦉{STAND_IN}"),
        ("é «ann@firm.com»", f"é «{STAND_IN}»"),
        ({"ann@firm.com": 1, "bo@firm.com": 2}, {STAND_IN: 1, f"{STAND_IN} (2)": 2}),
        (json.dumps(["a\n52.1.2.3"]), json.dumps(["a\n192.0.2.1"])),
        ({"ip": "12.3.4.5", "version": "52.1.2.3"}, {"ip": "192.0.2.1", "version": "52.1.2.3"}),
    ],
)
def test_pii_leaves_json_valid(value, right):
    text = json.dumps({"a": value})
    for spelled in (text, text.replace("@", "\\u0040") if "\\\\" not in text else text):
        assert json.loads(masked(Conversation([user(spelled)])).messages[0]["content"]) == {"a": right}
        assert json.loads(masked(Pair({"q": spelled}, ["q"])).values["q"]) == {"a": right}
    assert masked(Conversation([user({"a": value}), assistant()])).messages[0]["content"] == {"a": right}


def test_pii_keeps_the_spelling_of_what_it_does_not_mask():
    untouched = Conversation([user('{"a":"\\u00e9\\b",  "n":1e3} C:\\bin'), assistant()], TOOLS)
    assert masked(untouched) == untouched


def test_a_pair_without_a_completion_is_dropped():
    pairs = [Pair({"q": "Why?", "a": answer}, ["a"]) for answer in (" ", "So.", "\x00")]
    assert after(Normalize(settings=NormalizeConfig(control_characters=True)), *pairs) == [["Why?", "So."]]


@pytest.mark.parametrize("name", ["shout", "shout_if_long"])
def test_a_users_step_changes_the_messages(name):
    assert after(own(name), TALK) == [[text.upper() for text in TALK.texts()]]


def test_map_documents_drops_and_changes_conversations():
    link = Link("map", mapping(lambda document: None if "heard" in document["text"] else document["text"].upper(), "x"))
    assert after(link, Conversation([user(), assistant()]), TALK) == [[text.upper() for text in TALK.texts()]]


def test_a_change_that_fits_no_message_is_an_error():
    with pytest.raises(RunError, match='sign_if_long" changes document "0"'):
        after(own("sign_if_long"), Conversation([user(), assistant("Yes.")]))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"prompt": "{q}"}, "go together"),
        ({"prompt": "q", "completion": "a"}, "name no field"),
        ({"chat": True, "prompt": "{q}", "completion": "{a}"}, "chat and prompt"),
        ({"chat": True, "text_field": "body"}, "chat and text_field"),
        ({"chat": True, "extract": "trafilatura"}, "chat and extract"),
        ({"chat": {"omit": "thoughts"}}, "choose among system, tools"),
        ({"chat": {"variables": {"messages": []}}}, "set for each conversation"),
        ({"chat": True, "fim": True}, "fim rearranges plain text"),
    ],
)
def test_settings_that_clash_are_refused(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config({"sources": [{"path": "a.jsonl", **settings}]})
