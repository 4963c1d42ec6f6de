"""Examples of documents: the parts of a text, or of a change to it, that are worth showing.

The time that this takes and the size of the result are bounded, whatever the text.
"""

import bisect
import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from beam_tok.curation.steps.normalize import normalized
from beam_tok.errors import counted

Kind = Literal["plain", "marked", "removed", "added", "gap"]

_HEAD = 280  # characters, as are the next two
_CONTEXT = 50
_LONGEST_PART = 240
_MOST_PLACES = 4
# Matching takes up to cubic time. What lies beyond these is compared a window at a time.
_LINES_COMPARED = 200
_WORDS_COMPARED = 200
_MOST_WINDOWS = 20
_LINE = re.compile(r"[^\n]+|\n")
_WORD = re.compile(r"\w+(?:[.@:'-]+\w+)*|\s+|.", re.DOTALL)


class Part(NamedTuple):
    kind: Kind
    text: str


def excerpt(text: str, spans: Sequence[tuple[int, int]] = ()) -> list[Part]:
    """Return the spans with the text around them. Without spans, return the text's start."""
    if not spans:
        return [Part("plain", text[:_HEAD]), *_gap(len(text) - _HEAD)]
    edges = [0, *itertools.chain.from_iterable(spans[:_MOST_PLACES]), len(text)]
    pairs = enumerate(itertools.pairwise(edges))
    return _shortened([Part("marked" if n % 2 else "plain", text[start:end]) for n, (start, end) in pairs])


def difference(old: str, new: str) -> list[Part]:
    """Return the first few changes, with the text around them."""
    parts: list[Part] = []
    places = 0
    for before, after in _changes(old, new):
        if before == after:
            parts.append(Part("plain", (parts.pop().text if parts and parts[-1].kind == "plain" else "") + before))
        elif (places := places + 1) > _MOST_PLACES:
            break
        else:
            look_alike = normalized("NFC", before) == normalized("NFC", after)
            texts = [ascii(text)[1:-1] if look_alike else text for text in (before, after)]
            parts += [part for part in (Part("removed", texts[0]), Part("added", texts[1])) if part.text]
    if places <= _MOST_PLACES:
        return _shortened(parts)
    return [*_shortened(parts, is_whole=False), Part("gap", "more changes follow")]


def _changes(old: str, new: str) -> Iterator[tuple[str, str]]:
    """Yield both texts in matching pieces: first by lines, then by words within the lines that differ."""
    for before, after in _aligned(old, new, _LINE, _LINES_COMPARED):
        if before and after and before != after:
            yield from _aligned(before, after, _WORD, _WORDS_COMPARED)
        else:
            yield before, after


def _aligned(old: str, new: str, unit: re.Pattern[str], most: int) -> Iterator[tuple[str, str]]:
    for _ in range(_MOST_WINDOWS):
        same = _shared_start(old, new)
        yield old[:same], new[:same]
        old, new = old[same:], new[same:]
        a, b = ([match[0] for match in itertools.islice(unit.finditer(text), most)] for text in (old, new))
        if not (pieces := list(_matched(a, b, is_cut=most in (len(a), len(b))))):
            break
        yield from pieces
        old, new = old[sum(len(piece) for piece, _ in pieces) :], new[sum(len(piece) for _, piece in pieces) :]
    if old or new:
        yield old, new


def _matched(a: list[str], b: list[str], *, is_cut: bool) -> Iterator[tuple[str, str]]:
    """Yield matching pieces of a window. If it `is_cut`, stop at the last match, since the rest may match later."""
    matches = difflib.SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks()
    in_a = in_b = 0
    for i, j, size in matches[:-1] if is_cut else matches:  # the last is an empty one, at the end
        if (same := "".join(a[i : i + size])).isspace():  # that alone would make unrelated texts seem to match
            continue
        yield from filter(any, [("".join(a[in_a:i]), "".join(b[in_b:j])), (same, same)])
        in_a, in_b = i + size, j + size


def _shared_start(old: str, new: str) -> int:
    """Return the length of the whole words that both texts start with."""
    if old == new:
        return len(old)
    same = bisect.bisect(range(min(len(old), len(new))), False, key=lambda last: old[: last + 1] != new[: last + 1])
    return max(old.rfind(" ", 0, same), old.rfind("\n", 0, same)) + 1


def _shortened(parts: list[Part], *, is_whole: bool = True) -> list[Part]:
    shown: list[Part] = []
    for number, (kind, text) in enumerate(parts):
        head = tail = _CONTEXT if kind == "plain" else _LONGEST_PART // 2
        is_last = number == len(parts) - 1
        if kind == "plain":
            head, tail = head * (number > 0 or is_last), tail * (not is_last)
        if len(text) <= head + tail + _CONTEXT:
            shown.append(Part(kind, text))
        else:
            gap = _gap(len(text) - head - tail) if is_whole or not is_last or tail else []
            shown += [Part(kind, text[:head]), *gap, Part(kind, text[len(text) - tail :])]
    return [part if part.kind in ("plain", "gap") else _spelled_out(part) for part in shown if part.text]


def _spelled_out(part: Part) -> Part:
    """Make spaces and invisible characters visible, so that a change to them can be seen."""
    text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in part.text)
    return Part(part.kind, text.replace(" ", "·") if text.isspace() else text)


def _gap(characters: int) -> list[Part]:
    return [Part("gap", counted(characters, "character"))] if characters > 0 else []


_LONGEST_LABEL = 200


@dataclass(frozen=True)
class Example:
    id: str
    source: str
    note: str
    parts: list[Part]
    survivor: "Example | None" = None  # if this is a copy, the document that was kept

    @classmethod
    def of(cls, id: str, source: str, note: str, parts: list[Part], survivor: "Example | None" = None) -> "Example":
        """Return an example with its id and note shortened, since either may be as long as a document."""
        id, note = (text[:_LONGEST_LABEL] + "…" * (len(text) > _LONGEST_LABEL) for text in (id, note))
        return cls(id, source, note, parts, survivor)
