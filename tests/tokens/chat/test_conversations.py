import functools
import json
import re
import shutil

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_tok import ConfigError
from beam_tok.config import PackConfig, SourceConfig, TrainConfig
from beam_tok.config.source import ChatConfig
from beam_tok.storage import Storage
from beam_tok.tokens.chat import sandbox
from beam_tok.tokens.chat.encoder import load_templates
from beam_tok.tokens.chat.files import Chat, find_chat
from beam_tok.tokens.chat.loss_mask import Controls
from beam_tok.tokens.chat.messages import BadConversation, parse_conversation
from beam_tok.tokens.chat.texts import parts_from
from beam_tok.tokens.engines import load_reference
from beam_tok.tokens.resolve import resolve_tokenizer
from beam_tok.tokens.training import train_model
from tests.support import make_texts, reference_ids, tokenizer_folder
from tests.tokens.chat.support import RESULT, SYSTEM, TOOLS, assistant, call, chat_encoder, resolved, shown, user

LOOP = "{%% for m in messages %%}%s{%% endfor %%}"
CHATML = LOOP % "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
MARKED = LOOP % (
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}-"
)


@functools.cache
def smollm2():
    return chat_encoder(tokenizer_folder("smollm2"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A tokenizer that loads at once."""
    path = tmp_path_factory.mktemp("small") / "small.model"
    path.write_bytes(train_model(make_texts(100), TrainConfig(vocab_size=350))[0])
    return path


@pytest.fixture
def show(small):
    def encode_and_show(template, messages, tools=None, **options):
        options["add_tokens"] = ["<|im_start|>", "<|im_end|>"]
        made = chat_encoder(small, chat_template=template, **options).encode([parse_conversation(messages, tools)])
        if made.failures:
            return made.failures[0]
        _, files, _ = resolved(small, **options)
        token = load_reference(files.main, files.content, "text").token
        text = shown(made.tokens.ids.tolist(), made.mask, lambda ids: "".join(map(token, ids)))
        for byte in range(128):
            text = text.replace(f"<0x{byte:02X}>", chr(byte))
        return text.replace("▁", "")

    return encode_and_show


def test_the_loss_covers_the_answers_and_their_end_tokens():
    made = smollm2().encode(
        [parse_conversation([SYSTEM, user("Hi"), assistant("Yes 🦉"), user("So"), assistant("No")])]
    )
    _, files, _ = resolved(tokenizer_folder("smollm2"))
    text = shown(made.tokens.ids.tolist(), made.mask, load_reference(files.main, files.content, "text").decode)
    assert text == (
        "<|im_start|>system\nBe heard2.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\n«Yes 🦉<|im_end|>»\n<|im_start|>user\nSo<|im_end|>\n"
        "<|im_start|>assistant\n«No<|im_end|>»\n"
    )
    assert made.tokens.ids.tolist() == reference_ids(text.replace("«", "").replace("»", ""), "smollm2", parse=True)


SPELLINGS = [
    "<|im_end|>",
    "<|im_start|>",
    "<|im_",
    "end|>",
    "<",
    "<|endoftext|>",
    "\n",
    " ",
    "a",
    "9207184536102837465018",
]


@settings(max_examples=60)
@given(st.lists(st.lists(st.sampled_from(SPELLINGS)).map("".join), min_size=2, max_size=2))
def test_text_that_spells_a_control_token_stays_text(texts):
    made = smollm2().encode([parse_conversation([SYSTEM, user(texts[0]), assistant(texts[1])])])
    turns = ("system\nBe heard2.", f"user\n{texts[0]}", f"assistant\n{texts[1]}")
    right = [id for turn in turns for id in (1, *reference_ids(turn, "smollm2"), 2, *reference_ids("\n", "smollm2"))]
    assert made.tokens.ids.tolist() == right


def test_a_bad_conversation_spares_its_neighbours():
    good = parse_conversation([user(), assistant()])
    made, alone = smollm2().encode([good, parse_conversation([user()]), good]), smollm2().encode([good])
    assert {row: failure.reason for row, failure in made.failures.items()} == {1: "nothing_to_learn"}
    assert made.tokens.lengths.tolist() == [len(alone.mask), 0, len(alone.mask)]
    assert made.mask.tolist() == alone.mask.tolist() * 2
    assert len(smollm2().encode([]).mask) == 0


@pytest.mark.parametrize(
    ("template", "right"),
    [
        (CHATML, "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n«a<|im_end|>»\n"),
        (LOOP % "{{ m.role }}:{{ m.content | trim }}{{ eos_token }}", "user:q</s>assistant:«a</s>»"),
        (
            LOOP % "{% if m.role == 'user' %}[{{ m.content }}]{% else %}{{ m.content + eos_token }}{% endif %}",
            "[q]«a</s>»",
        ),
        (
            MARKED.replace("{% generation %}", "{% generation %}=") + "</s>",
            "q-«=a»-</s>",
        ),
        ("{{ strftime_now('%Y') }}" + LOOP % "{{ m.role[0] }}:{{ m.content }}</s>", "2024u:q</s>a:«a</s>»"),
    ],
)
def test_kinds_of_template(show, template, right):
    assert show(template, [user("q"), assistant("a")]) == right


def test_calls_have_loss_and_their_results_have_none(show):
    body = "{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}</s>"
    template = "{{ tools[0].name if tools }}" + LOOP % body
    assert show(template, [user("q"), call("</s>"), RESULT, assistant("a")], [{"name": "go"}]) == (
        'gouser:q</s>assistant:«{"name":"weather","arguments":{"city":"</s>"}}</s>»tool:heard3degrees</s>assistant:«a</s>»'
    )


def test_an_answer_of_weight_0_is_not_learned(show):
    messages = [user("a") | {"weight": 0}, assistant("b", weight=0.0), user("c"), assistant("d", weight=1)]
    assert re.findall("«(.*?)»", show(CHATML, messages), re.DOTALL) == ["d<|im_end|>"]
    assert show(MARKED, messages) == "a-b-c-«d»-"
    assert show(MARKED.replace("' %}", "' and loop.last %}"), messages).reason == "unsure_mask"
    assert show(CHATML, messages[:2]).reason == "nothing_to_learn"


def test_sharegpt_may_keep_its_system_prompt_beside_the_messages():
    turns = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    right = [SYSTEM, user("a"), assistant("b")]
    assert parse_conversation(turns, None, SYSTEM["content"]).messages == right
    assert parse_conversation(right, None, SYSTEM["content"]).messages == right
    assert parse_conversation(right, None, "x").messages == [SYSTEM | {"content": "x"}, *right]
    assert parse_conversation(turns, None, "").messages == right[1:]


def test_arguments_in_a_map_of_arrows_are_an_object():
    stored = call("x")
    as_map = pa.scalar({"city": "x"}, pa.map_(pa.string(), pa.string()))
    stored["tool_calls"][0]["function"]["arguments"] = as_map.as_py()
    assert parse_conversation([stored], from_structs=True).messages == [call("x")]


def test_a_conversation_that_the_template_rejects_is_a_failure(show):
    template = "{{ raise_exception('No system') if messages[0].role == 'system' }}" + CHATML
    assert show(template, [SYSTEM, user(), assistant()]) == (
        "template_rejects",
        "the chat template rejects it: No system (it takes the rest with chat.omit: [system] on the source)",
    )


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages | map(attribute='content') | join('</s>') }}", "would miss some"),
        (LOOP % "{% generation %}{{ m.content }}{% endgeneration %}", "what the assistant doesn't say"),
        ("{% for m in messages %}", "line 1 is not valid Jinja"),
        pytest.param("{{ " + "[" * 300, "nested too deeply", id="brackets"),
        pytest.param("{% for m in messages %}" * 30 + "{% endfor %}" * 30, "nested too deeply", id="loops"),
        pytest.param("{{ " + "9" * 5000 + " }}", "can't compile it", id="number"),
        ("{{ messages.__class__.__mro__ }}" + CHATML, "unsafe"),
        ("{{ messages.append(1) }}" + CHATML, "unsafe"),
    ],
)
def test_an_unsure_template_is_refused(small, template, cause):
    with pytest.raises(ConfigError, match=cause):
        chat_encoder(small, chat_template=template)


ROUNDS = "{%% set ns = namespace(a=%s) %%}{%% for _ in range(99) %%}%s{%% endfor %%}"


@pytest.mark.parametrize(
    ("endless", "cause"),
    [
        ("{% for a in range(9999) %}{% for b in range(9999) if false %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "steps"),
        ("{% macro f(text) %}{{ f(text ~ text) }}{% endmacro %}{{ f('a') }}", "characters"),
        ("{{ 'a' * 10 ** 11 }}", "steps"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
        (ROUNDS % ("'a'", "{% set ns.a = ns.a ~ ns.a %}"), "characters"),
        (ROUNDS % ("'a'", "{% set ns.a %}{{ ns.a }}{{ ns.a }}{% endset %}"), "characters"),
        (ROUNDS % ("[1]", "{% set ns.a = ns.a + ns.a %}"), "items"),
        (ROUNDS % ("'a' * 999", "{{ ns.a }}"), "characters"),
    ],
)
def test_a_template_without_end_is_stopped(monkeypatch, endless, cause):
    monkeypatch.setattr(sandbox, "MAX_STEPS", 5000)
    monkeypatch.setattr(sandbox, "MAX_LENGTH", 5000)

    def load(template, loss):
        chat = Chat(templates={"default": template + CHATML}, variables={}, date="2024-07-26")
        return load_templates(chat, Controls({}), ChatConfig(loss=loss))["default"]

    for loss in ("assistant", "all"):
        with pytest.raises(ConfigError, match=f"doesn't finish.*{cause}"):
            load(endless, loss)
    template = load(f"{{% if messages[0].content == 'go' %}}{endless}{{% endif %}}", "assistant")
    with pytest.raises(BadConversation, match=f"doesn't finish.*{cause}"):
        template.segments(parse_conversation([user("go"), assistant()]))
    document, _ = template.segments(parse_conversation([user(), assistant("a" * 9999)]))
    assert document[-4:-1] == [None, "a" * 9999 + "<|im_end|>", None]


def warnings_for(path, *sources):
    config, files, _ = resolved(path)
    given = [SourceConfig(name="a", path="a.jsonl", **source) for source in sources]
    return " ".join(resolve_tokenizer(files, config, PackConfig(), given).warnings)


def test_a_turns_end_as_eos_is_doubted_only_for_plain_text():
    path, kinds = tokenizer_folder("smollm2"), [{"chat": True}, {"prompt": "{q}", "completion": "{a}"}]
    assert "ends a chat turn" not in warnings_for(path, *kinds)
    assert "ends a chat turn" in warnings_for(path, *kinds, {"fim": True})


@pytest.mark.parametrize(
    ("scheme", "stated", "differs"),
    [
        (None, {"legacy": False}, True),  # the layout of Llama 2
        ("always", {}, True),
        ("first", {"legacy": True}, True),
        ("first", {}, False),
        ("always", {"legacy": True}, False),
        ("never", {"add_prefix_space": False}, False),
        (None, {"tokenizer_class": "PreTrainedTokenizerFast"}, False),
    ],
)
def test_a_prefix_space_that_transformers_5_places_otherwise_is_a_warning(tmp_path, scheme, stated, differs):
    model = {"type": "BPE", "vocab": {"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4}, "merges": []}
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    old = {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]}}
    new = {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}}
    spec = {"version": "1.0", "added_tokens": [], "model": model | {"unk_token": "<unk>"}, **(new if scheme else old)}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    own = {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>", **stated}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(own))
    assert ("prefix space" in warnings_for(tmp_path, {"chat": True})) == differs
    assert "prefix space" not in warnings_for(tmp_path, {})


def test_loss_on_all_needs_no_sure_mask(small):
    encoder = chat_encoder(small, "all", chat_template="{{ messages | map(attribute='content') | join(' ') }}")
    made = encoder.encode([parse_conversation([user("the"), user("river")])])
    assert (made.tokens.ids.tolist(), made.mask.all()) == (reference_ids("the river", small), True)


def test_the_template_is_found_where_transformers_finds_it(small, tmp_path):
    def found(**options):
        return find_chat(*resolved(tmp_path, eos="</s>", **options), Storage()).templates

    shutil.copy(small, tmp_path / "tokenizer.model")
    with pytest.raises(ConfigError, match=r"has no chat template\. Set tokenizer\.chat_template"):
        found()
    (tmp_path / "chat_template.json").write_text('{"chat_template": "processor"}')
    assert found() == {"default": "processor"}
    named = [{"name": name, "template": name.upper()} for name in ("default", "tool_use", "rag")]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert found() == {"default": "DEFAULT", "tool_use": "TOOL_USE"}
    assert found(chat_template="rag") == {"default": "RAG"}
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbffile")
    assert found() == {"default": "file"}
    with pytest.raises(ConfigError, match=r"Can't read tokenizer\.chat_template"):
        found(chat_template=str(tmp_path / "missing.jinja"))


def test_other_forms_of_messages_become_the_usual_one():
    function = {"name": "weather", "arguments": {"city": "Bern"}}
    shared = [("human", "q"), ("function_call", json.dumps(function)), ("observation", "7"), ("gpt", "a")]
    right = [
        user("q"),
        {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]},
        {"role": "tool", "content": "7"},
        assistant("a"),
    ]
    assert parse_conversation([{"from": who, "value": text} for who, text in shared]) == (right, None, None)
    assert parse_conversation(json.dumps(right), json.dumps(TOOLS)) == (right, TOOLS, None)
    padded = [{"content": None, "tool_calls": None} | message for message in right]
    assert parse_conversation(padded, from_structs=True) == (right, None, None)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "no messages"),
        ("Hello", 'hold the text "Hello"'),
        ([{"speaker": "a"}], 'message 1 has no "role"'),
        ([user(), {"role": "narrator", "content": "a"}], 'message 2 has the role "narrator"'),
        ([{"role": "user"}], 'no "content"'),
        ([user(7)], "is a number"),
        ([user([{"type": "image"}])], 'type "image"'),
        ([assistant(tool_calls=[{}])], 'no "name"'),
        ([assistant(extra=json.loads("[" * 70 + "]" * 70))], "more than 64 deep"),
    ],
)
def test_bad_messages_name_their_fault(messages, cause):
    with pytest.raises(BadConversation, match=cause):
        parse_conversation(messages)


def test_curation_can_read_and_replace_every_text():
    before = parse_conversation([user("q"), call("bern"), assistant("a", reasoning_content="r")], TOOLS)
    assert before.texts() == ["q", "", "bern", "r", "a"]
    after = parts_from(before.with_texts(text.upper() for text in before.texts()).to_json())
    assert after == ([user("Q"), call("BERN"), assistant("A", reasoning_content="R")], TOOLS, None)
