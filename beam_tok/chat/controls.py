"""Telling the control tokens that a template writes from text that only spells one.

Before rendering, a spelled token is broken by a mark, which is taken out again once the real ones have been found.
"""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

# Digits come through JSON, repr and a change of case as they are. No end of it is also its start.
_MARK = "9207184536102837465018"

Piece = str | int  # text, or a literal id


def _any_of(words: list[str]) -> str:
    """A pattern for the longest of the words, as a tree: a flat choice among a thousand would be tried one by one."""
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

    def split(self, text: str) -> list[Any]:
        """Text and literal ids in turn, starting and ending with text."""
        pieces: list[Any] = self._real.split(text)
        pieces[1::2] = map(self.ids.__getitem__, pieces[1::2])
        return pieces

    def pieces(self, rendered: str) -> list[Piece]:
        """Like `split`, for text that was made of defused values."""
        pieces = self.split(rendered)
        if _MARK in rendered:
            pieces[::2] = [text.replace(_MARK, "") for text in pieces[::2]]
        return pieces

    def defused(self, value: Any) -> Any:
        """Any JSON value, in which no string or key can become a control token."""
        if isinstance(value, str):
            return self.defused_text(value)
        if isinstance(value, dict):
            return {self._defused_key(key): self.defused(item) for key, item in value.items()}
        return [self.defused(item) for item in value] if isinstance(value, list) else value

    def _defused_key(self, key: str) -> str:
        """Some templates make a tag of a key."""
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
        """Where a token starts; also one that the text's end cuts short, since the next text may complete it."""
        match = self._spelled.search(text)
        while match:
            yield match.start()
            match = self._spelled.search(text, match.start() + 1)
        end = len(text.rstrip())
        for first in self._firsts:
            start = text.rfind(first, max(end - self._longest, 0), end)
            if start >= 0 and text[start:end] in self._starts:
                yield start
