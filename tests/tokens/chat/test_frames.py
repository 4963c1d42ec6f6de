"""A frame gives what rendering gives, whatever a template does with a text."""

import datetime

import pytest

from beam_tok.tokens.chat.frames import Frames
from beam_tok.tokens.chat.loss_mask import Controls
from beam_tok.tokens.chat.template import ChatTemplate
from tests.tokens.chat.support import outcomes, varied_conversations

CONVERSATIONS = varied_conversations(120)
TEMPLATE = (
    "{%% macro same(text) %%}{{ text }}{%% endmacro %%}{%% for m in messages %%}{%% set c = m.content %%}"
    "<|im_start|>{{ m.role }}\n{{ m.thinking }}{{ c }} {{ %s }}<|im_end|>\n{%% endfor %%}"
    "{%% if add_generation_prompt %%}<|im_start|>assistant\n{%% endif %%}"
)
TRACED = [
    "same(c) | trim",
    "[c.strip('\"a'), c.lstrip('1')][loop.index0 % 2]",
    "'think>' in c ~ '>', c.startswith(('A', 'wo')), ('<' + c).endswith('<a')",
    "c.split('&')[0] | replace('\\\\', '/')",
    "c == 'go', c in ['a', 'A'], c | length > 0, messages | selectattr('content', 'eq', 'word') | list | length",
]
UNTRACED = [
    *("c | length", "c[0]", "c[:2]", "c.upper()", "c | tojson", "[c]", "c ~ [c]", "c < 'some text 0.5'", "c * 2"),
    *("'%.3s' % c", "'{:.3}'.format(c)", "('' | safe) + c", "c == messages[0].content", "c.split() | length"),
    *("messages | map(attribute='content') | map('first') | join", "{c: 1}.go", "c is lower", "'a'.startswith(c)"),
]


@pytest.mark.parametrize("expression", TRACED + UNTRACED)
def test_frames_change_nothing(monkeypatch, expression):
    controls = Controls({"<|im_start|>": 1, "<|im_end|>": 2, "<think>": 3, "</think>": 4}, ["<think>", "</think>"])
    template = ChatTemplate(TEMPLATE % f"({expression})", {}, datetime.date.min, controls, loss="all")
    conversations = CONVERSATIONS if expression in TRACED else CONVERSATIONS[:12]
    made = list(outcomes(template, conversations))
    framed = sum(template._frames.filled(each) is not None for each in conversations)
    assert framed > 20 if expression in TRACED else framed == 0
    monkeypatch.setattr(Frames, "filled", lambda self, conversation: None)
    assert made == list(outcomes(template, conversations))
