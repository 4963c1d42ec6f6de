"""From a conversation to segments with and without loss, in one render."""

import datetime
import json
from collections.abc import Iterator
from typing import Any

import jinja2
import orjson

from beam_tok.chat import probes
from beam_tok.chat.controls import Controls, Piece
from beam_tok.chat.limits import Endless
from beam_tok.chat.messages import (
    REASONING_FIELDS,
    BadConversation,
    Conversation,
    Message,
    is_text_parts,
    with_arguments,
)
from beam_tok.chat.sandbox import Rejection, Renderer, Stretch
from beam_tok.chat.turns import Part, marked_parts

_THINK, _END_THINK = "<think>", "</think>"


class UnsureTemplate(Exception):
    """Its argument says why the template can't be used."""


class ChatTemplate:
    """Safe to share between threads. With `parses`, text that spells a control token becomes that token."""

    def __init__(
        self,
        source: str,
        variables: dict[str, str],
        date: datetime.date,
        controls: Controls,
        *,
        masks: bool = True,
        parses: bool = False,
    ) -> None:
        self._controls, self._masks, self._parses = controls, masks, parses
        self.warnings: list[str] = []
        try:
            self._plain = Renderer(source, variables, date, shows_owners=False)
            self._renderer = Renderer(source, variables, date, shows_owners=True) if masks else self._plain
        except jinja2.TemplateSyntaxError as error:
            raise UnsureTemplate(f"line {error.lineno} is not valid Jinja ({error.message})") from None
        except (RecursionError, SyntaxError, ValueError) as error:  # Jinja makes Python of it, which has limits
            raise UnsureTemplate(f"it is nested too deeply, or Jinja can't compile it ({error})") from None
        self._takes_text, self._takes_parts = self._shows(str), self._shows(_as_parts)
        self._doubt_about_tools: str | None = None
        if masks:
            self._turns = probes.learn_turns(self._render, controls, variables.get("bos_token"))
            self._check()

    def segments(self, conversation: Conversation) -> list[tuple[Piece, bool]]:
        if self._doubt_about_tools and any(m.get("tool_calls") or m["role"] == "tool" for m in conversation.messages):
            raise BadConversation(f"with tools in this chat template, {self._doubt_about_tools}", "unsure_mask")
        split = self._controls.split if self._parses else self._controls.pieces
        try:
            parts = _joined(self._parts(self._render(conversation)))
        except Endless as error:
            raise BadConversation(f"the chat template doesn't finish on it: {error}", "template_rejects") from None
        if self._masks and any(m.get("weight") == 0 and m["role"] == "assistant" for m in conversation.messages):
            parts = _by_weight(list(parts), conversation.messages)
        return [(piece, loss) for text, loss in parts for piece in split(text) if piece != ""]

    def _parts(self, stretches: list[Stretch]) -> list[Part]:
        if not self._masks:
            return [(text, True) for _, text in stretches]
        return marked_parts(stretches) if self._renderer.has_marks else self._turns.parts(stretches)

    def _defused(self, message: Message) -> Message:
        """Break up the control tokens that a message spells. An answer keeps those that aren't special.

        It also keeps those of a reasoning block at its start, since that is how most data sets store one.
        """
        controls = self._controls.in_answers if message["role"] == "assistant" else self._controls
        content, defuse = message.get("content"), controls.defused_text
        if type(content) is not str:
            return controls.defused(message)
        if message["role"] == "assistant" and _END_THINK in content and not any(map(message.get, REASONING_FIELDS)):
            thought, _, answer = content.partition(_END_THINK)
            start = thought.index(_THINK) + len(_THINK) if thought.lstrip().startswith(_THINK) else 0
            content = thought[:start] + defuse(thought[start:]) + _END_THINK + defuse(answer)
        else:
            content = defuse(content)
        if len(message) == 2 and content is message["content"]:
            return message
        others = message if len(message) == 2 else controls.defused(message)
        return {**others, "content": content}

    def _render(
        self, conversation: Conversation, prompts: bool = False, renderer: Renderer | None = None
    ) -> list[Stretch]:
        """Where the template fails on the messages as they are, their other usual forms are tried."""
        failure = ""
        tools = conversation.tools if self._parses else self._controls.defused(conversation.tools)
        for form in _forms(conversation.messages):
            try:
                messages = [self._fitted(message if self._parses else self._defused(message)) for message in form]
                return (renderer or self._renderer).render(messages, tools, prompts=prompts)
            except (MemoryError, Endless):
                raise
            except Exception as error:  # a template can raise anything
                failure = failure or str(error)  # the error itself would hold this frame, and the block, in a cycle
                if isinstance(error, Rejection):
                    break
        raise BadConversation(f"the chat template rejects it: {failure:.300}", "template_rejects")

    def _fitted(self, message: Message) -> Message:
        """With the content in a form that the template prints, and reasoning under the names that templates read."""
        content = message.get("content")
        if isinstance(content, str):
            if self._takes_parts and not self._takes_text:
                message = message | {"content": _as_parts(content)}
            if len(message) == 2:
                return message
        elif not self._takes_parts and is_text_parts(content):
            message = message | {"content": "".join(str(part["text"]) for part in message["content"])}
        for field in REASONING_FIELDS:
            if field in message:
                return {"thinking": message[field], **message, "reasoning_content": message[field]}
        return message

    def _shows(self, form: Any) -> bool:
        """Whether the template prints contents of this form, and not Python's view of them."""
        messages = [message | {"content": form(message["content"])} for message in probes.probe("ua").messages]
        try:
            text = "".join(text for _, text in self._plain.render(messages, None))
        except Endless:
            raise
        except Exception:
            return False
        words = [message["content"] for message in probes.probe("ua").messages]
        return all(word in text and f"'{word}'" not in text and f'"text": "{word}"' not in text for word in words)

    def _check(self) -> None:
        try:
            parts = self._parts(self._render(probes.probe("ua")))
        except BadConversation as error:
            raise UnsureTemplate(f"on one question with its answer, {error}") from None
        if fault := next(self._faults(probes.PLAIN_PROBES), None):
            raise UnsureTemplate(fault)
        self._doubt_about_tools = next(self._faults(probes.TOOL_PROBES), None)
        if self._doubt_about_tools:
            self.warnings.append(f"with tools, {self._doubt_about_tools}, so such conversations are bad records")
        if probes.lacks_end(parts):
            self.warnings.append("no end token with loss follows the last answer, so a model may not learn to stop")

    def _faults(self, all_kinds: tuple[str, ...]) -> Iterator[str]:
        for kinds in all_kinds:
            try:
                ((_, right),) = self._render(probes.probe(kinds), renderer=self._plain)
                parts = self._parts(self._render(probes.probe(kinds)))
            except BadConversation as error:
                yield from [str(error)] * (error.reason == "unsure_mask")
                continue
            if "".join(text for text, _ in parts) != right:
                yield "it changes the text of a generation block after making it"
            yield from probes.faults(parts, kinds, has_marks=self._renderer.has_marks)


def _joined(parts: list[Part]) -> Iterator[Part]:
    texts: list[str] = []
    current = False
    for text, loss in parts:
        if text and loss != current:
            yield "".join(texts), current
            texts, current = [], loss
        texts.append(text)
    yield "".join(texts), current


def _by_weight(parts: list[Part], messages: list[Message]) -> Iterator[Part]:
    """OpenAI's format and ShareGPT give an answer that is not to be learned the weight 0."""
    wanted = [message.get("weight") != 0 for message in messages if message["role"] == "assistant"]
    if sum(loss for _, loss in parts) != len(wanted):
        raise BadConversation("an answer has weight 0, but the chat template doesn't keep answers apart", "unsure_mask")
    is_wanted = iter(wanted)
    return ((text, loss and next(is_wanted)) for text, loss in parts)


def _as_parts(text: str) -> list[Message]:
    return [{"type": "text", "text": text}]


def _forms(messages: list[Message]) -> Iterator[list[Message]]:
    yield messages
    if any("content" not in message for message in messages):
        messages = [{"content": "", **message} for message in messages]
        yield messages
    if any(message.get("tool_calls") for message in messages):
        for change in (_as_object, _as_json):
            yield [_with_calls(message, change) for message in messages]


def _with_calls(message: Message, change: Any) -> Message:
    calls = message.get("tool_calls")
    return message | {"tool_calls": [with_arguments(call, change) for call in calls]} if calls else message


def _as_object(arguments: Any) -> Any:
    try:
        return orjson.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
