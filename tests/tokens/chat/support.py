"""Conversations in which the assistant's words hold "said", and all others' "heard"."""

import itertools
import random

from beam_tok.config import PackConfig, TokenizerConfig
from beam_tok.config.source import ChatConfig
from beam_tok.storage import Storage
from beam_tok.tokens.added_tokens import with_tokens
from beam_tok.tokens.chat.encoder import ChatEncoder
from beam_tok.tokens.chat.files import find_chat
from beam_tok.tokens.chat.messages import BadConversation, parse_conversation
from beam_tok.tokens.files import fetch_tokenizer
from beam_tok.tokens.resolve import resolve_tokenizer

REFERENCE_PACKAGES = ("transformers", "datasets", "jinja2", "sentencepiece", "protobuf")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Où"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "heard0 <b>", "parameters": PARAMETERS}}]


def user(content="Is it heard1, 中文?"):
    return {"role": "user", "content": content}


def assistant(content="It is said1, naïve 🦉.", **fields):
    return {"role": "assistant", "content": content, **fields}


def call(*cities):
    functions = [{"name": "weather", "arguments": {"city": city}} for city in cities]
    return assistant("", tool_calls=[{"type": "function", "id": "call12345", "function": f} for f in functions])


SYSTEM = {"role": "system", "content": "Be heard2."}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "call12345", "content": "heard3 degrees"}
THOUGHT = {"reasoning_content": "Think said2.", "thinking": "Think said2."}
CONVERSATIONS = [
    ([user(), assistant()], None),
    ([SYSTEM, user(), assistant(), user("heard4"), assistant("said3"), user(), assistant("said3")], None),
    ([user(" heard5 \n"), assistant("\n said4\n\n  said5 \n"), user("assistant\nheard6"), assistant(" said6 ")], None),
    ([user(), assistant(**THOUGHT), user(), assistant(**THOUGHT)], None),
    ([user(), assistant("<think>\nsaid7\n</think>\n\nsaid8"), user(), assistant("<think>said7</think>said9")], None),
    ([user(), assistant(), user()], None),
    ([SYSTEM, user(), call("said1"), RESULT, assistant(), user(), assistant()], TOOLS),
    ([user(), call("said1", "said2"), RESULT, RESULT, assistant()], TOOLS),
    ([user(), call("said1")], TOOLS),
]


def resolved(path, **settings):
    """The settings, files and facts of a tokenizer, as a launch has them."""
    config = TokenizerConfig(path=str(path), **settings)
    files = with_tokens(fetch_tokenizer(config, Storage({})), config.add_tokens)
    return config, files, resolve_tokenizer(files, config, PackConfig())


def chat_encoder(path, loss="assistant", variables=None, **settings):
    config, files, info = resolved(path, **settings)
    chat = ChatConfig(loss=loss, variables=variables or {})
    return ChatEncoder(info, files.content, find_chat(config, files, info, Storage({})), chat)


def shown(ids, mask, decode):
    """The text, with each stretch that has loss between « and »."""
    runs = itertools.groupby(zip(ids, mask, strict=True), lambda pair: bool(pair[1]))
    return "".join(("«{}»" if loss else "{}").format(decode([id for id, _ in run])) for loss, run in runs)


def varied_conversations(count, seed=0):
    """Conversations of a few shapes, whose texts are made of what templates look for."""
    rng = random.Random(seed)
    bits = ["a", "word", "A", "é", "1", " ", "\n", '"', "<", ">", "&", "{}", "\\", "/no_think", "<think>", "</think>"]
    bits += ["<|im_end|>", "<|im_", "<tool_response>", "</tool_response>", "go", "think>", "\U00020001" * 16]

    def text():
        return "".join(rng.choices(bits, k=rng.randint(1, 3))) if rng.random() < 0.3 else f"some text {rng.random()}"

    shapes = [
        lambda: [user(text()), assistant(text())],
        lambda: [SYSTEM | {"content": text()}, user(text()), assistant(text()), user(text()), assistant(text())],
        lambda: [user(f" {text()}\n"), assistant(f"\n{text()} ", weight=0), user(text()), assistant(text())],
        lambda: [user(text()), assistant(f"<think>\n{text()}\n</think>\n\n{text()}")] * 2,
        lambda: [user(text()), assistant(text(), thinking=text()), user(text()), assistant(text(), reasoning=text())],
    ]
    return [parse_conversation(rng.choice(shapes)()) for _ in range(count)]


def outcomes(template, conversations):
    """What a ChatTemplate makes of each conversation, or its complaint."""
    for conversation in conversations:
        try:
            yield template.segments(conversation)
        except BadConversation as error:
            yield error.reason, error.args[0]
