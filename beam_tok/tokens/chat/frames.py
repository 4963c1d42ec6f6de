"""Rendering conversations of one shape only once. The result is a frame, into which each conversation's texts are put.

A conversation's shape is all that is left when its texts are replaced with placeholders: the roles, the other fields,
the whitespace around each text, and the tags around reasoning. A frame is used only for texts that meet the conditions
of its trace, so it gives the same document as rendering would.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import orjson

from beam_tok.tokens.chat.coverage import END_THINK, changed_message
from beam_tok.tokens.chat.loss_mask import Controls, Document
from beam_tok.tokens.chat.messages import Conversation, Message
from beam_tok.tokens.chat.tracing import (
    MAX_PLACEHOLDERS,
    PLACEHOLDER_CHARACTER,
    Trace,
    placeholder,
    split_at_placeholders,
)

_CACHED_SHAPES = 2048
_LARGEST_SHAPE = 1 << 13  # characters
_MOST_COPIES = 2  # of a text. A render with more could pass the sandbox's limit on length
_SCALARS = frozenset((str, int, float, bool))
_first, _last = itemgetter(0), itemgetter(-1)

Shape = tuple[str | bytes, ...]


class Segments(NamedTuple):
    document: Document
    trimmed: int  # how many earlier answers the template printed without their reasoning


class _Frame(NamedTuple):
    made: Segments  # each of its texts ends where its first placeholder was
    holes: list[tuple[int, int, str]]  # an index in the document, the text to add there, and what follows that text
    trace: Trace


def _with_placeholders(message: Message, texts: list[str]) -> Message:
    """Replace the message's texts with placeholders, and add them to `texts`."""

    def replace(value: Any) -> Any:
        if type(value) is not str or not (text := value.strip()):
            return value
        texts.append(text)
        start = value.index(text[0])
        return value[:start] + placeholder(len(texts) - 1) + value[start + len(text) :]

    return changed_message(message, lambda kind: replace)


def _shape_of(conversation: Conversation, texts: list[str]) -> Shape | None:
    """Return the shape, and add the texts to `texts`. A conversation with calls or with typed parts has no shape."""
    messages, tools, variables = conversation
    if len(messages) > MAX_PLACEHOLDERS:
        return None
    shape: list[str | bytes] = [orjson.dumps((tools, variables))] if tools or variables else []
    for message in messages:
        text = message.get("content")
        text = text if type(text) is str and len(message) == 2 else ""
        if text and text.strip() == text and ("<" not in text or END_THINK not in text):
            shape += message["role"], next(iter(message))  # a template can tell the order of the fields
            texts.append(text)
        elif _SCALARS.issuperset(map(type, message.values())):
            shape.append(orjson.dumps(_with_placeholders(message, texts)))
        else:
            return None
    return tuple(shape) if len(texts) <= MAX_PLACEHOLDERS and sum(map(len, shape)) <= _LARGEST_SHAPE else None


def _spells_placeholder(conversation: Conversation) -> bool:
    """Return whether the shape has a placeholder's characters outside of its texts, as in a name or a tool."""
    messages = [changed_message(message, lambda kind: lambda text: "") for message in conversation.messages]
    return bool(PLACEHOLDER_CHARACTER.search(str((messages, *conversation[1:]))))


class Frames:
    """Holds one template's frames. Threads may share it.

    `render` takes a conversation with placeholders, and returns None if it is no sound one.
    """

    def __init__(self, render: Callable[[Conversation], tuple[Segments, Trace] | None], controls: Controls) -> None:
        self._render, self._controls = render, controls
        self._frames: dict[Shape, _Frame | None] = {}
        self._seen: set[int] = set()  # the hashes of shapes
        self._lock = threading.Lock()

    def filled(self, conversation: Conversation) -> Segments | None:
        """Return the conversation's segments, or None if it must be rendered."""
        texts: list[str] = []
        if (shape := _shape_of(conversation, texts)) is None:
            return None
        if (frame := self._frames.get(shape) or self._new_frame(shape, conversation)) is None:
            return None
        (document, trimmed), holes, trace = frame
        if not (trace.firsts.isdisjoint(map(_first, texts)) and trace.lasts.isdisjoint(map(_last, texts))):
            return None
        joined = "".join(texts)
        for word in trace.words:
            if word[0] in joined and word in joined:  # a single character is found many times as fast
                return None
        if self._controls.may_start_in(joined) and list(map(self._controls.defused_text, texts)) != texts:
            return None
        document = document.copy()
        for index, number, after in holes:
            document[index] = f"{document[index]}{texts[number]}{after}"
        return Segments(document, trimmed)

    def _new_frame(self, shape: Shape, conversation: Conversation) -> _Frame | None:
        """Make a frame when a shape comes for the second time, since a trace costs as much as several renders."""
        with self._lock:
            if shape in self._frames:
                return self._frames[shape]
            if hash(shape) not in self._seen:
                if len(self._seen) >= 16 * _CACHED_SHAPES:
                    self._seen.clear()
                self._seen.add(hash(shape))
                return None
            if len(self._frames) >= _CACHED_SHAPES:
                self._frames.clear()
                self._seen.clear()
            frame = self._frames[shape] = self._frame_of(conversation)
            return frame

    def _frame_of(self, conversation: Conversation) -> _Frame | None:
        texts: list[str] = []
        blank = conversation._replace(messages=[_with_placeholders(each, texts) for each in conversation.messages])
        if _spells_placeholder(conversation) or (rendered := self._render(blank)) is None:
            return None
        (document, trimmed), trace = rendered
        trace.words.add(END_THINK)  # our own code looks for it
        holes: list[tuple[int, int, str]] = []
        for index in range(0, len(document), 2):
            around, numbers = split_at_placeholders(document[index])
            document[index] = around[0]
            holes += zip(itertools.repeat(index), numbers, around[1:])
        trace.require(max(Counter(number for _, number, _ in holes).values(), default=0) <= _MOST_COPIES)
        return None if trace.has_failed else _Frame(Segments(document, trimmed), holes, trace)
