"""Bringing a conversation into the form that one template prints. No form leaves anything out."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from beam_tok.tokens.chat.loss_mask import ANSWER_WORD, REASONING_WORD, probe
from beam_tok.tokens.chat.messages import (
    REASONING_FIELDS,
    RESULT_ROLES,
    SYSTEM_ROLES,
    Conversation,
    Message,
    function_of,
    is_text_parts,
    parse_arguments,
    with_arguments,
    wrapped,
)
from beam_tok.tokens.chat.sandbox import Endless


class Forms:
    """What a template takes, found by rendering made-up conversations. `spelled` is the template's own text."""

    def __init__(self, render: Callable[[Conversation], str], spelled: str) -> None:
        self._render = render
        self._takes_text, self._takes_parts = self._shows(str), self._shows(_as_parts)
        self._has_thinking_parts = self._takes_parts and self._shows_thinking_parts()
        self._roles = _known_roles(spelled)
        # The last two facts are found by fitting probes, which reads both of them, so they start with neutral values.
        self._arguments: Callable[[Any], Any] | None = None
        self._needs_thinking_parts = False
        self._arguments = self._form_of_arguments()
        self._needs_thinking_parts = self._has_thinking_parts and REASONING_WORD not in self._output(
            self._fit(probe("ur"))
        )

    def of(self, conversation: Conversation) -> Iterator[Conversation]:
        """Yield the usual form, and then others to try if the template fails on it or leaves something out."""
        yield (current := self._fit(conversation))
        for change in (_with_contents, _with_results_as_json, _with_one_system_message, _with_both_layouts):
            if (new := change(current)) != current:
                yield self._fit(current := new)
        for form in (_as_object, _as_json):
            if (messages := [_with_calls(message, form) for message in current.messages]) != current.messages:
                yield current._replace(messages=messages)

    def _fit(self, conversation: Conversation) -> Conversation:
        return Conversation(list(map(self._fitted, conversation.messages)), conversation.tools, conversation.variables)

    def _fitted(self, message: Message) -> Message:
        if message["role"] in self._roles:
            message = message | {"role": self._roles[message["role"]]}
        if len(message) > 2 or type(message.get("content")) is not str:
            message = self._with_reasoning(_with_calls(message, self._arguments) if self._arguments else message)
        content = message.get("content")
        if isinstance(content, str):
            return message | {"content": _as_parts(content)} if self._takes_parts and not self._takes_text else message
        if not self._takes_parts and is_text_parts(content):
            return message | {"content": "".join(part["text"] for part in message["content"])}
        return message

    def _with_reasoning(self, message: Message) -> Message:
        """Put the reasoning where the template looks for it: in parts, or else under each of its usual names."""
        if message["role"] in RESULT_ROLES:
            return message
        content = message.get("content", "")
        thoughts = list(dict.fromkeys(filter(None, map(message.get, REASONING_FIELDS))))
        if self._needs_thinking_parts and thoughts:
            parts = [{"type": "thinking", "thinking": thought} for thought in thoughts]
            rest = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
            return rest | {"content": parts + (content if isinstance(content, list) else _as_parts(content))}
        if isinstance(content, list) and not self._has_thinking_parts:
            thoughts += filter(None, ["".join(part["thinking"] for part in content if part["type"] == "thinking")])
            message = message | {"content": [part for part in content if part["type"] == "text"] or ""}
        if thoughts or any(field in message for field in REASONING_FIELDS):
            return message | dict.fromkeys(REASONING_FIELDS, "\n\n".join(dict.fromkeys(thoughts)))
        return message

    def _output(self, conversation: Conversation) -> str:
        """Return an empty text if the template fails."""
        try:
            return self._render(conversation)
        except Endless:
            raise
        except Exception:  # a template can raise anything
            return ""

    def _shows(self, form: Callable[[str], Any]) -> bool:
        """Whether the template prints contents of this form, and not Python's view of them."""
        messages = probe("ua").messages
        text = self._output(Conversation([message | {"content": form(message["content"])} for message in messages]))
        words = [message["content"] for message in messages]
        return all(word in text and f"'{word}'" not in text and f'"text": "{word}"' not in text for word in words)

    def _shows_thinking_parts(self) -> bool:
        question, answer = (message | {"content": _as_parts(message["content"])} for message in probe("ua").messages)
        answer["content"].insert(0, {"type": "thinking", "thinking": REASONING_WORD})
        text = self._output(Conversation([question, answer]))
        return REASONING_WORD in text and not re.search(f"[\"']{REASONING_WORD}", text)  # some print a part as JSON

    def _form_of_arguments(self) -> Callable[[Any], Any] | None:
        """Return how to convert a call's arguments, or None if the template prints an object and its JSON alike."""
        (question, call), tools, _ = self._fit(probe("uc"))
        of_object, of_json = (
            self._output(Conversation([question, _with_calls(call, form)], tools)) for form in (_as_object, _as_json)
        )
        if of_object == of_json:
            return None
        arguments = call["tool_calls"][0]["function"]["arguments"]
        is_spliced = _as_json(arguments) in of_json and (repr(arguments) in of_object or ANSWER_WORD not in of_object)
        return _as_json if is_spliced else _as_object


def _known_roles(spelled: str) -> dict[str, str]:
    """Map each role that the template doesn't name to one of the same meaning."""
    named = set(re.findall(r"(?:^|\0)([a-z]+)(?=\0|$)", spelled))
    roles = {} if "developer" in named else {"developer": "system"}
    if known := [role for role in RESULT_ROLES if role in named]:
        roles |= {role: known[0] for role in RESULT_ROLES if role not in known}
    return roles


def _as_parts(text: str) -> list[Message]:
    return [{"type": "text", "text": text}]


def _with_calls(message: Message, change: Callable[[Any], Any]) -> Message:
    calls = message.get("tool_calls")
    return message | {"tool_calls": [with_arguments(call, change) for call in calls]} if calls else message


def _as_object(arguments: Any) -> Any:
    if not isinstance(arguments, str):
        return arguments
    parsed = parse_arguments(arguments) if arguments.strip() else {}
    return arguments if parsed is None else parsed


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _with_contents(conversation: Conversation) -> Conversation:
    return conversation._replace(messages=[m | {"content": m.get("content", "")} for m in conversation.messages])


def _with_results_as_json(conversation: Conversation) -> Conversation:
    def as_text(result: Any) -> str:
        return "".join(part["text"] for part in result) if is_text_parts(result) else _as_json(result)

    messages = [
        m | {"content": as_text(m["content"])} if m["role"] in RESULT_ROLES else m for m in conversation.messages
    ]
    return conversation._replace(messages=messages)


def _with_one_system_message(conversation: Conversation) -> Conversation:
    """Join the system and developer messages at the start, since many templates print only one."""

    def is_joinable(message: Message) -> bool:
        is_text = isinstance(message["content"], str) or is_text_parts(message["content"])
        return message["role"] in SYSTEM_ROLES and len(message) == 2 and is_text

    first = list(itertools.takewhile(is_joinable, conversation.messages))
    if len(first) < 2:
        return conversation
    texts = (c if isinstance(c := m["content"], str) else "".join(part["text"] for part in c) for m in first)
    joined = {"role": "system", "content": "\n\n".join(texts)}
    return conversation._replace(messages=[joined, *conversation.messages[len(first) :]])


def _with_both_layouts(conversation: Conversation) -> Conversation:
    """Give each tool and call its fields both at the top and under `function`."""

    def in_both(given: Message) -> Message:
        return {"type": "function"} | given | function_of(given) | {"function": wrapped(given)["function"]}

    messages = [
        message | {"tool_calls": list(map(in_both, message["tool_calls"]))} if "tool_calls" in message else message
        for message in conversation.messages
    ]
    return Conversation(messages, conversation.tools and list(map(in_both, conversation.tools)), conversation.variables)
