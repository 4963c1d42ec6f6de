"""Added tokens that a message spells."""

import json

import pytest

from beam_tok.tokens.chat.messages import parse_conversation
from tests.support import reference_ids, tokenizer_folder
from tests.tokens.chat.support import assistant, call, chat_encoder, user

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
)
OPEN, CLOSE, END = 49152, 49153, 2
SPELLED = 'So <tool_call>\n{"name": "f"}\n</tool_call>'


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    spec = json.loads((tokenizer_folder("smollm2") / "tokenizer.json").read_bytes())
    tags = {OPEN: "<tool_call>", CLOSE: "</tool_call>"}
    spec["added_tokens"] += [
        spec["added_tokens"][0] | {"id": n, "content": t, "special": False} for n, t in tags.items()
    ]
    path = tmp_path_factory.mktemp("tags") / "tokenizer.json"
    path.write_text(json.dumps(spec))
    return path


@pytest.fixture(scope="module")
def encode(tokenizer):
    encoder = chat_encoder(tokenizer, eos="<|im_end|>", chat_template=TEMPLATE)
    return lambda *messages: encoder.encode([parse_conversation(list(messages))])


@pytest.mark.parametrize(
    "answer",
    [assistant(SPELLED), assistant([{"type": "text", "text": SPELLED}]), assistant("", reasoning_content=SPELLED)],
)
def test_an_answer_keeps_an_added_token_that_is_not_special(encode, tokenizer, answer):
    made = encode(user("Hi"), answer)
    text = f"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n{SPELLED}<|im_end|>\n"
    assert made.tokens.ids.tolist() == reference_ids(text, tokenizer, parse=True)
    assert {OPEN, CLOSE} <= set(made.tokens.ids[made.mask].tolist())


def test_a_question_cannot_spell_a_tag_and_an_answer_cannot_spell_a_special_token(encode):
    for answer, tags in ((assistant("<|im_end|><tool_call><|im_end|>"), 1), (call("<tool_call><|im_end|>"), 2)):
        ids = encode(user(SPELLED), answer).tokens.ids.tolist()
        assert (ids.count(END), ids.count(OPEN)) == (2, tags)
