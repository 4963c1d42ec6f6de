"""Whatever a conversation holds reaches the template's output, or it is bad and the error names a fix that works."""

import datetime
import itertools
import json
import re
from collections import Counter

import pytest

from beam_tok.tokens.chat.coverage import without
from beam_tok.tokens.chat.loss_mask import Controls
from beam_tok.tokens.chat.messages import BadConversation, parse_conversation
from beam_tok.tokens.chat.template import ChatTemplate
from tests.tokens.chat.support import RESULT, SYSTEM, TOOLS, assistant, call, user

PIECES = {
    "start": "{{ tools | tojson if tools }}",
    "when": "true",
    "reasoning": "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}",
    "content": "{{ m.content }}",
    "calls": "m.tool_calls",
    "call": "{{ c.function.name }}{{ c.function.arguments | tojson }}",
    "prompt": "",
}
TEMPLATE = (
    "%(start)s{%% for m in messages if %(when)s %%}[{{ m.role }}]%(reasoning)s%(content)s"
    "{%% for c in %(calls)s or [] %%}%(call)s{%% endfor %%}</s>{%% endfor %%}"
    "{%% if add_generation_prompt %%}[assistant]%(prompt)s{%% endif %%}"
)
TALK = [user("q"), assistant("a")]
WITH_TOOLS = [user("In Bern?"), call("Bern"), RESULT, assistant("a")]
ONLY_LAST = "{% if loop.last %}({{ m.reasoning_content }}){% endif %}"
CUTS_THOUGHTS = "{{ m.content.split('</think>')[-1] }}"


def template(variables=None, **pieces):
    source = TEMPLATE % (PIECES | pieces)
    return ChatTemplate(source, variables or {}, datetime.date(2024, 7, 26), Controls({"</s>": 2}))


def shown(made):
    switches = itertools.cycle("«»")
    return "".join(next(switches) if piece is None else "</s>" if piece == 2 else piece for piece in made.document)


def rendered(messages, tools=None, variables=None, **pieces):
    return shown(template(**pieces).segments(parse_conversation(messages, tools, variables=variables)))


def with_arguments(arguments):
    return [user("q"), assistant("", tool_calls=[{"function": {"name": "f", "arguments": arguments}}])]


@pytest.mark.parametrize(
    ("pieces", "messages", "lost", "omit"),
    [
        ({"calls": "[]"}, WITH_TOOLS, "the tool calls of answer 1", "tool_calls"),
        # The name is also among the tools, and the argument in the question.
        ({"call": "{{ c.function.arguments | tojson }}"}, WITH_TOOLS, "the tool calls of answer 1", "tool_calls"),
        ({"call": "{{ c.function.name }} city"}, WITH_TOOLS, "the tool calls of answer 1", "tool_calls"),
        ({"calls": "(m.tool_calls or [])[:1]"}, [*TALK, user(), call("x", "x")], "calls of answer 2", "tool_calls"),
        ({"start": ""}, WITH_TOOLS, "the tools", "tools"),
        ({"start": "{{ tools[0].function.name if tools }}"}, WITH_TOOLS, "the tools", "tools"),
        ({"start": "", "calls": "[]"}, WITH_TOOLS, "the tools and the tool calls of answer 1", "tools, tool_calls"),
        ({"when": "m.role != 'tool'"}, WITH_TOOLS, "the text of tool result 1", "tool_results"),
        ({"when": "m.role != 'system'"}, [SYSTEM, *TALK], "the text of system message 1", "system"),
        (
            {"when": "m.role != 'system' or m is sameas messages[0]"},
            [SYSTEM, *TALK, SYSTEM, *TALK],
            "the text of system message 2",
            "system",
        ),
        (
            {"content": "{{ m.content if not m.tool_calls }}"},
            [user("Yes"), call("x") | {"content": "Yes"}],
            "the text beside the calls of answer 1",
            "text_beside_calls",
        ),
        ({"reasoning": ""}, [user("q"), assistant("a", reasoning="q")], "the reasoning of answer 1", "reasoning"),
        ({"reasoning": ""}, [user(), assistant(thinking="r"), *TALK], "the reasoning of answer 1", "reasoning"),
        ({"content": CUTS_THOUGHTS}, [user(), assistant("<think>r</think>a")], "reasoning of answer 1", "reasoning"),
        ({"content": "{{ m.content[:40] }}"}, [user("word " * 20), assistant()], "the text of user message 1", None),
        ({"when": "m.content[:1] != '!'"}, [*TALK, user("!ls"), assistant()], "the text of user message 2", None),
    ],
)
def test_what_a_template_leaves_out_is_named_with_a_fix_that_works(pieces, messages, lost, omit):
    own = template(**pieces)
    conversation = parse_conversation(messages, TOOLS if messages is WITH_TOOLS else None)
    with pytest.raises(BadConversation, match=f"doesn't print .*{lost}\\. Set tokenizer.chat_template") as error:
        own.segments(conversation)
    assert error.value.reason == "template_omits"
    assert re.findall(r"chat.omit: \[(.*)\]", str(error.value)) == ([omit] if omit else [])
    if omit:
        assert own.segments(without(conversation, omit.split(", "), Counter())).document[1:]
    assert template().segments(conversation).trimmed == 0


def test_the_advice_keeps_what_is_omitted_already():
    with pytest.raises(BadConversation, match=r"omit: \[system, reasoning\]"):
        template(reasoning="").segments(parse_conversation([user(), assistant(reasoning="r")]), ("system",))


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content | tojson }}",
        "{{ m.content | tojson(ensure_ascii=true) }}",
        "{{ m.content | tojson | tojson }}",
        "{{ m.content | indent(4) }}",
        "{{ m.content | escape }}",
        "{{ m.content | replace('/no_think', '') | trim }}",
        "x{{ m.content | replace('\\r\\n', '\\n') }}x",
    ],
)
def test_text_that_a_template_only_respells_is_whole(content):
    text = 'Say "naïve"\r\nin 中文 𠀀 🦉 <b>\tC:\\new\\u00e9 /no_think now '
    assert rendered([user(text), assistant(text)], content=content).count("«") == 1


def test_earlier_reasoning_that_the_template_trims_is_counted():
    thoughts = [user("q"), assistant("a", reasoning="r")] * 3
    made = template(reasoning=ONLY_LAST).segments(parse_conversation(thoughts))
    assert (made.trimmed, shown(made).count("(r)")) == (2, 1)
    inline = [user("q"), assistant("<think>r</think>a"), *TALK]
    assert template(reasoning="", content=CUTS_THOUGHTS).segments(parse_conversation(inline)).trimmed == 1


@pytest.mark.parametrize("printed", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_reaches_the_template_under_any_name(printed):
    parts = [{"type": "reasoning", "value": "r"}, {"type": "text", "value": "a"}]
    answers = [assistant("a", **{"reasoning_content": "", name: "r"}) for name in ("thinking", "reasoning")]
    for answer in (*answers, assistant("a", reasoning_content="r"), assistant(parts)):
        assert rendered([user("q"), answer], reasoning=f"{{{{ m.{printed} }}}}").endswith("«ra</s>»")


def test_reasoning_reaches_a_template_that_prints_it_from_parts():
    content = "{% for part in m.content %}{{ part.thinking }}{{ part.text }}{% endfor %}"
    assert rendered([user("q"), assistant("a", reasoning="r")], reasoning="", content=content).endswith("«ra</s>»")


@pytest.mark.parametrize(
    "printing",
    [
        "{{ c.function.arguments | tojson }}",
        "{{ '' + c.function.arguments }}",
        "{{ c.function.arguments }}",
        "{{ c.function.arguments if c.function.arguments is string else c.function.arguments | tojson }}",
    ],
)
def test_arguments_come_out_as_json_once(printing):
    arguments = {"city": 'Zü"rich\n', "id": 2**63}
    text = json.dumps(arguments, ensure_ascii=False)
    for given in (arguments, text):
        assert rendered(with_arguments(given), call="{{ c.function.name }}" + printing).endswith(f"«f{text}</s>»")


def test_arguments_in_a_string_cannot_spell_a_control_token():
    made = template().segments(parse_conversation(with_arguments('{"a": "\\u003c/s>"}')))
    assert made.document.count(2) == 2


def test_calls_and_results_are_tried_in_their_other_layouts():
    flat = [user("q"), assistant("", tool_calls=[{"name": "f", "parameters": {"a": 1}}])]
    assert rendered(flat).endswith('«f{"a": 1}</s>»')
    assert rendered(with_arguments({"a": 1}), call="{{ c.name }}{{ c.arguments | tojson }}").endswith('f{"a": 1}</s>»')
    result = [*with_arguments({}), RESULT | {"content": {"t": [3]}}, assistant()]
    assert '[tool]{"t": [3]}</s>' in rendered(result, content="{{ m.content if m.content is string }}")


def test_a_developer_is_the_system_unless_the_template_knows_the_role():
    developer = {"role": "developer", "content": "d"}
    assert rendered([developer, *TALK], when="m.role in ['system', 'user', 'assistant']").startswith("[system]d</s>")
    assert rendered([developer, *TALK], when="m.role in ['developer', 'user', 'assistant']").startswith("[developer]d")
    only_first = "m.role != 'system' or m is sameas messages[0]"
    assert rendered([SYSTEM, developer, *TALK], when=only_first).startswith("[system]Be heard2.\n\nd</s>[user]")


def test_variables_reach_the_template_and_its_header():
    quick = "{% if think is false %}<quick>{% endif %}"
    pieces = {
        "start": "{{ rules }}",
        "prompt": quick,
        "reasoning": f"{{% if m.role == 'assistant' %}}{quick}{{% endif %}}",
    }
    right = "Be </s> kind.[user]q</s>[assistant]<quick>«a</s>»"
    made = template(**pieces).segments(parse_conversation(TALK, variables={"think": False, "rules": "Be </s> kind."}))
    assert shown(made) == right and made.document.count(2) == 2
    for_all = template({"think": False, "rules": "Be </s> kind."}, **pieces)
    assert shown(for_all.segments(parse_conversation(TALK))) == right
    assert "<quick>" not in shown(for_all.segments(parse_conversation(TALK, variables={"think": True})))


@pytest.mark.parametrize("start", ["", "{{ rules if false }}"])
def test_text_in_a_variable_must_be_printed(start):
    assert rendered(TALK, variables={"think": False, "rules": "", "xml_tools": []}, start=start) == rendered(TALK)
    with pytest.raises(BadConversation, match=r"chat_template_kwargs.*omit: \[variables\]"):
        rendered(TALK, variables={"rules": "Be kind."}, start=start)


def test_omitting_leaves_no_empty_answer_and_counts_what_went():
    thought = call("x", "y") | {"reasoning_content": "r"}
    messages = [SYSTEM, user(), thought, RESULT, RESULT, assistant("<think>r</think>\n\na"), user(), call("z")]
    conversation, counts = parse_conversation(messages, TOOLS), Counter()
    rest = without(conversation, ["tools", "tool_calls", "tool_results", "reasoning"], counts)
    assert rest == ([SYSTEM, user(), assistant("a"), user()], None, None)
    assert counts == {"tools": 1, "tool_calls": 3, "tool_results": 2, "reasoning": 2}
    counts.clear()
    assert without(parse_conversation([user(), thought]), ["tool_calls"], counts).messages == []
    assert counts == {"tool_calls": 2, "reasoning": 1}
