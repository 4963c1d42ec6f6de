"""Finding a template's control tokens and the text of each turn that has loss, by rendering test conversations."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from beam_tok.tokens.chat.messages import GENERATED, BadConversation, Conversation, Message, Stretch

# Digits come through JSON, repr and a change of case as they are. No end of it is also its start.
_MARK = "9207184536102837465018"

Piece = str | int  # text, or a literal id
# A document has text at its even indices, which may be empty. Between two texts stands a literal id, or None where the
# loss starts or stops. It begins and ends without loss.
Document = list[Any]
Cuts = list[int]  # the rising positions in a text at which the loss starts and stops, in turn


def _any_of(words: list[str]) -> str:
    """Return a pattern for the longest of the words. It is a tree, since a flat choice is tried one by one."""
    if len(words) == 1:
        return re.escape(words[0])
    shared = os.path.commonprefix(words)  # noqa: RUF071
    rests = sorted(word[len(shared) :] for word in words if word != shared)
    choices = "|".join(_any_of(list(group)) for _, group in itertools.groupby(rests, lambda rest: rest[0]))
    return f"{re.escape(shared)}(?:{choices}){'?' * (shared in words)}"


class Controls:
    """A tokenizer's control tokens. `tags` are those that aren't special, such as <tool_call>."""

    def __init__(self, ids: Mapping[str, int], tags: Collection[str] = ()) -> None:
        self.ids = dict(ids)
        # A model writes the tags itself, so only the special tokens are defused in its answers.
        self.in_answers: Controls = Controls({t: id for t, id in ids.items() if t not in tags}) if tags else self
        self.pattern = _any_of(list(ids)) if ids else "(?!)"
        unbroken = f"(?<!(?:{_any_of(single)})(?={_MARK}))" if (single := [t for t in ids if len(t) == 1]) else ""
        self._real = re.compile(f"({self.pattern}){unbroken}")
        self._spelled = re.compile(self.pattern)
        self._firsts = {token[0] for token in ids}
        self._starts = {token[:end] for token in ids for end in range(1, len(token))}
        self._longest = max(map(len, ids), default=0)
        self._insides = {token[1:-1] for token in ids if len(token) > 2 and not token[1:-1].isidentifier()}
        suspects = (orjson.dumps(text)[1:-1] for text in (_MARK, *self._firsts))
        self._suspect_json = {*suspects, *(orjson.dumps(key[0])[:-1] for key in self._insides)}

    def split(self, text: str) -> list[Any]:
        """Return text and literal ids in turn, starting and ending with text."""
        pieces: list[Any] = self._real.split(text)
        pieces[1::2] = map(self.ids.__getitem__, pieces[1::2])
        return pieces

    def document(self, text: str, cuts: Cuts, *, is_defused: bool) -> Document:
        """Split a rendered text at its cuts and its control tokens, and remove the marks that defused its values."""
        split, start = self._real.split, 0
        pieces: Document = []
        for cut in cuts:
            pieces += split(text[start:cut])
            pieces.append(None)
            start = cut
        pieces += split(text[start:])
        pieces[1::2] = map(self.ids.get, pieces[1::2])
        if is_defused:
            pieces[::2] = [each.replace(_MARK, "") for each in pieces[::2]]
        return pieces

    def may_start_in(self, text: str) -> bool:
        return any(map(text.__contains__, self._firsts))

    def ends_inside_token(self, text: str) -> bool:
        return any(text[-length:] in self._starts for length in range(1, self._longest))

    def may_need_defusing(self, value: Any) -> bool:
        """Search a value's JSON, which is several times as fast as going through the value."""
        try:
            return any(map(orjson.dumps(value).__contains__, self._suspect_json))
        except TypeError:  # an integer of over 64 bits
            return True

    def defused(self, value: Any) -> Any:
        """Return a JSON value with a mark inside each spelled control token, so that it stays text."""
        if isinstance(value, str):
            return self.defused_text(value)
        if isinstance(value, dict):
            return {self._defused_key(key): self.defused(item) for key, item in value.items()}
        return [self.defused(item) for item in value] if isinstance(value, list) else value

    def _defused_key(self, key: str) -> str:
        """Defuse a key, also against templates that put it between angle brackets."""
        return key + _MARK if key in self._insides else self.defused_text(key)

    def defused_text(self, text: str) -> str:
        if _MARK in text:
            text = text.replace(_MARK, _MARK[0] + _MARK + _MARK[1:])
        for first in self._firsts:
            if first in text:
                cuts = sorted({start + 1 for start in self._starts_in(text)})
                return _MARK.join(text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)]))
        return text

    def _starts_in(self, text: str) -> Iterable[int]:
        """Yield where tokens start, also one that the text's end cuts short, since the next text may complete it."""
        match = self._spelled.search(text)
        while match:
            yield match.start()
            match = self._spelled.search(text, match.start() + 1)
        end = len(text.rstrip())
        for first in self._firsts:
            start = text.rfind(first, max(end - self._longest, 0), end)
            if start >= 0 and text[start:end] in self._starts:
                yield start


Part = tuple[str, bool]  # text, and whether it has loss


def parts_of(text: str, cuts: Cuts) -> list[Part]:
    bounds = itertools.pairwise([0, *cuts, len(text)])
    return [(text[start:end], number % 2 == 1) for number, (start, end) in enumerate(bounds)]


def merged(cuts: Cuts) -> Cuts:
    """Remove each two cuts that have no text between them."""
    return cuts if len(set(cuts)) == len(cuts) else [cut for cut, times in Counter(cuts).items() if times % 2]


def marked_cuts(stretches: list[Stretch]) -> Cuts:
    cuts, place = [], 0
    for owner, text in stretches:
        if owner == GENERATED:
            cuts += [place, place + len(text)]
        place += len(text)
    return cuts


@dataclass
class Turns:
    """How one template frames the assistant's turns."""

    headers: tuple[str, ...] = ()  # the longest first
    bare_after: set[str] = field(default_factory=set)  # the roles after which a turn may have no header
    endings: dict[str, int] = field(default_factory=dict)  # each with the length of what follows its end token
    closers: tuple[str, ...] = ()  # tokens that end a turn from the text after it, such as GLM's <|user|>
    ends_in_space: bool = False  # there is no end token, so the line break must do
    results: re.Pattern[str] | None = None  # tools' results that stand inside the assistant's turn

    def cuts(self, stretches: list[Stretch]) -> Cuts:
        cuts: Cuts = []
        place, previous, is_open = 0, "", False
        for owner, text in stretches:
            if is_open and text:
                closed = self._closer_end(text)
                cuts += place, place + closed
                place, text, is_open = place + closed, text[closed:], False
            if owner == "assistant" and text:
                start, end = self._start(text, previous), self._end(text)
                is_open = end is None
                end = len(text) if end is None else max(start, end)
                if self.results is None:
                    cuts += place + start, place + end
                else:
                    cuts += itertools.accumulate(map(len, self.results.split(text[start:end])), initial=place + start)
            place += len(text)
            previous = owner or previous
        return cuts

    def _start(self, turn: str, previous: str) -> int:
        for header in self.headers:
            if turn.startswith(header):
                return len(header)
        if previous in self.bare_after:
            return 0
        raise BadConversation(
            f'the chat template starts an assistant\'s turn with "{turn:.60}", where its header was expected',
            "unsure_mask",
        )

    def _end(self, turn: str) -> int | None:
        """Return where the turn's loss ends, or None if its end is still to come."""
        for ending, surplus in self.endings.items():
            if turn.endswith(ending):
                return len(turn) - surplus
        return None if self.closers or self.ends_in_space else len(turn.rstrip())

    def _closer_end(self, text: str) -> int:
        bare = text.lstrip()
        return next((len(text) - len(bare) + len(closer) for closer in self.closers if bare.startswith(closer)), 0)


Render = Callable[[Conversation, bool], list[Stretch]]  # the flag asks for the generation prompt

# Made-up words show where a probe's messages end up. The assistant's hold "said", and each has its message's number.
_WORD = re.compile("Zq(said|heard)[0-9]+x")
ANSWER_WORD, REASONING_WORD = "Zqsaid1x", "Zqsaid100x"  # of a probe's second message
_TAG = r"</?[|｜]?[\w▁]+[|｜]?>|\[/?[A-Z_]+\]"  # a tokenizer may lack a template's tokens
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "find", "description": "Zqheard99x", "parameters": _PARAMETERS}}]


def _message(kind: str, number: int) -> Message:
    said, heard = f"Zqsaid{number}x", f"Zqheard{number}x"
    call = {"type": "function", "id": "abcdefghi", "function": {"name": "find", "arguments": {"city": said}}}
    messages: dict[str, Message] = {
        "s": {"role": "system", "content": heard},
        "u": {"role": "user", "content": heard},
        "a": {"role": "assistant", "content": said},
        "p": {"role": "assistant", "content": f" {said}\n"},
        "r": {"role": "assistant", "content": said, "reasoning_content": f"Zqsaid{number}00x"},
        "c": {"role": "assistant", "content": "", "tool_calls": [call]},
        "k": {"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": f"Zqsaid{number}00x"},
        "t": {"role": "tool", "content": heard, "name": "find", "tool_call_id": "abcdefghi"},
    }
    return messages[kind]


def probe(kinds: str) -> Conversation:
    """Make up a conversation, with a message for each letter.

    The letters are s for system, u for user, a for answer, p for an answer with whitespace around it, r for one with
    reasoning, c for a call, k for a call with reasoning, and t for a tool's result.
    """
    return Conversation(
        [_message(kind, n) for n, kind in enumerate(kinds)], _TOOLS if {"c", "k"} & set(kinds) else None
    )


PLAIN_PROBES = ("ua", "uaua", "suaua", "urur", "upup", "uau", "ua" * 12)
TOOL_PROBES = ("uc", "ucta", "suctctaua", "uctta")
ALL_PROBES = (PLAIN_PROBES, TOOL_PROBES)


class _Turn(NamedTuple):
    """The text around what one assistant's message says."""

    before: str  # up to the turn
    lead: str
    trail: str
    after: str


def _text(stretches: list[Stretch]) -> str:
    return "".join(text for _, text in stretches)


def _rendered(render: Render, kinds: str, *, prompts: bool = False) -> list[Stretch]:
    try:
        return render(probe(kinds), prompts)
    except BadConversation:  # not every template takes every kind of conversation
        return []


def prints_reasoning(render: Render) -> bool:
    """Whether the template prints the reasoning of the last turn, be that an answer or a call."""
    return any(REASONING_WORD in _text(_rendered(render, kinds)) for kinds in ("ur", "uk"))


def _turn(render: Render, kinds: str, number: int) -> _Turn | None:
    stretches = _rendered(render, kinds)
    for place, (owner, text) in enumerate(stretches):
        lead, word, trail = text.partition(f"Zqsaid{number}x")
        if word and owner == "assistant" and not _WORD.search(lead):  # some templates merge two messages
            return _Turn(_text(stretches[:place]), lead, trail, _text(stretches[place + 1 :]))
    return None


def learn_turns(render: Render, controls: Controls, bos: str | None) -> Turns:
    turns = Turns()
    for previous, kinds in {"user": "ua", "tool": "ucta", "assistant": "uaa", "system": "sa", "": "a"}.items():
        if turn := _turn(render, kinds, len(kinds) - 1):
            _learn_header(turns, previous, turn, _text(_rendered(render, kinds[:-1], prompts=True)))
    for kinds, number in (("uaua", 1), ("uaua", 3)):
        if (turn := _turn(render, kinds, number)) and not turn.lead.startswith(turns.headers):
            _learn_header(turns, "user", turn, "")
    token = f"(?:{controls.pattern}|{_TAG})"
    _learn_ends(turns, render, token, bos)
    turns.results = _results_pattern(render, controls)
    return turns


def _learn_header(turns: Turns, previous: str, turn: _Turn, prompt: str) -> None:
    """Find what precedes an answer. That is what the generation prompt supplies, since the model writes the rest.

    A prompt may also open a reasoning block that a turn doesn't have, so each cut before a tag is a header too.
    """
    words = [match[0] for match in _WORD.finditer(turn.before)]
    gap = turn.before.rpartition(words[-1])[2] if words else turn.before
    prompted = prompt.rpartition(words[-1])[2] if words else prompt
    headers = _cuts(prompted[len(gap) :]) if prompted.startswith(gap) else set()
    # If the text before a turn may open its reasoning, then closing that is the model's part.
    closes_thought = turn.lead == "</think>" and (turn.before.endswith("<think>") or "user" in turns.bare_after)
    if closes_thought or not turn.lead.strip():
        turns.bare_after.add(previous)
    elif not turn.lead.startswith((*headers, *turns.headers)):
        headers = _cuts(turn.lead)
    turns.headers = tuple(sorted({*headers, *turns.headers}, key=lambda header: (-len(header), header)))


def _cuts(header: str) -> set[str]:
    cuts = {header, header.rstrip(), *(header[: match.start()] for match in re.finditer(r"[<\[]", header))}
    return {cut for cut in cuts if cut.strip()}


def _learn_ends(turns: Turns, render: Render, token: str, bos: str | None) -> None:
    found = [turn for kinds, n in (("uaua", 1), ("ua", 1), ("uaua", 3)) if (turn := _turn(render, kinds, n))]
    trails = [turn.trail for turn in found if turn.trail.strip()]
    further = f"(?:(?!{re.escape(bos)}){token})*" if bos else f"{token}*"
    ends = [match[0] if (match := re.match(f".*?{token}{further}", t, re.DOTALL)) else t.rstrip() for t in trails]
    for trail in sorted(trails, key=len, reverse=True):
        # What only some turns have after the end token belongs to the next turn, or to the end of the whole text.
        turns.endings[trail] = len(trail) - min(len(end) for end in ends if trail.startswith(end))
    if open_ended := [turn.after for turn in found if not turn.trail.strip()]:
        called = _rendered(render, "ucta")
        open_ended += [text for owner, text in called if owner == "tool"] if not trails else []
        matches = (re.match(token, text.lstrip()) for text in open_ended)
        turns.closers = tuple(sorted({match[0] for match in matches if match and match[0] != bos}))
        turns.ends_in_space = not trails


def _results_pattern(render: Render, controls: Controls) -> re.Pattern[str] | None:
    """Find results that lie within an answer's turn. Gemma 4 ends a call with the token that opens its result."""
    alone, answered = _turn(render, "uc", 1), _turn(render, "ucta", 1)
    if not (alone and answered and "Zqheard2x" in answered.trail):
        return None
    shared = os.path.commonprefix([alone.trail, answered.trail])  # noqa: RUF071
    opening, closing = (re.search(f"(?:{controls.pattern})$", text) for text in (shared, answered.trail))
    if not (opening and closing) or opening[0] == closing[0]:
        return None
    start, end = re.escape(opening[0]), re.escape(closing[0])
    return re.compile(f"(?<={start})(.*?{end}(?:{start}.*?{end})*)", re.DOTALL)


def faults(parts: list[Part], kinds: str, *, has_marks: bool) -> Iterator[str]:
    """Yield what is wrong with a probe's mask. Marks may leave out some of the assistant's words, but not all."""
    with_loss, without = (_WORD.findall("\0".join(text for text, loss in parts if loss == side)) for side in (1, 0))
    if "heard" in with_loss:
        yield "the loss would cover what the assistant doesn't say"
    if "said" in without and not has_marks:
        yield "the loss would miss some of what the assistant says"
    if "said" not in with_loss and kinds[-1] in "apr":
        yield "the loss would cover none of the assistant's words"


def lacks_end(parts: list[Part]) -> bool:
    """Whether the loss of the probe "ua" stops with the assistant's words."""
    return not "".join(text for text, loss in parts if loss).partition(ANSWER_WORD)[2].strip()
