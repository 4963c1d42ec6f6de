"""Decoding ids to text token by token, and marking control tokens, loss and search matches in it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from beam_tok.arrays import Ids, Mask, starts_of
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.tokens.engines import Reference, SentencePiece, is_sentencepiece
from beam_tok.tokens.files import parse_spec

_MARKER = re.compile(r"<.+>|\[.+\]")  # such as <think>, which tokenizers add without calling it special


def control_ids(info: TokenizerInfo, content: bytes) -> frozenset[int]:
    """Return the ids that steer a model and stand for no text. `content` is the tokenizer's file."""
    if is_sentencepiece(info.file):
        engine = SentencePiece(content)
        own = list(filter(engine.processor.is_control, range(engine.vocab_size)))
    else:
        added = parse_spec(content).get("added_tokens") or ()
        own = [token["id"] for token in added if token.get("special") or _MARKER.fullmatch(token["content"])]
    return frozenset([*own, *info.added_tokens])


_INCOMPLETE = "\ufffd"  # what the libraries decode part of a character to
_LONGEST_SPAN = 16  # tokens; a limit is needed, since a text may hold U+FFFD itself


class TokenSpan(NamedTuple):
    """One token, or the few that make whole characters only together."""

    text: str
    ids: list[int]
    role: Literal["text", "control", "bos", "eos"] = "text"
    has_loss: bool = True


@dataclass(frozen=True)
class Decoder:
    reference: Reference
    info: TokenizerInfo
    controls: frozenset[int] = frozenset()

    def body(self, document: Ids) -> range:
        """Return the positions between BOS and EOS. A document that `tail: drop` cut has no EOS."""
        first = int(document[0] == self.info.bos_id)
        return range(first, max(first, len(document) - int(document[-1] == self.info.eos_id)))

    def text(self, document: Ids) -> str:
        body = self.body(document)
        return self.reference.decode(document[body.start : body.stop].tolist())

    def control_places(self, ids: Ids) -> list[int]:
        return np.flatnonzero(np.isin(ids, list(self.controls))).tolist()

    def spans(self, document: Ids, start: int, end: int, loss: Mask | None = None) -> list[TokenSpan]:
        """Decode part of a document. A character that is cut in two shows in the part that has its last byte."""
        spans = self._spans(document, start, end)
        if loss is None:
            return spans
        firsts = starts_of([len(span.ids) for span in spans])[:-1]
        learned = np.logical_or.reduceat(loss[start:end], firsts).tolist()
        return [span._replace(has_loss=own) for span, own in zip(spans, learned, strict=True)]

    def inner_spans(self, document: Ids) -> list[TokenSpan]:
        """Decode all between BOS and EOS. Without a control token it becomes one span, which is far quicker."""
        body = self.body(document)
        ids = document[body.start : body.stop]
        if self.control_places(ids):
            return self.spans(document, body.start, body.stop)
        return [TokenSpan(self.text(document), ids.tolist())]

    def _spans(self, document: Ids, start: int, end: int) -> list[TokenSpan]:
        body = self.body(document)
        spans = [self._mark(document[0], "bos")] if start < body.start else []
        position = max(body.start, start - _LONGEST_SPAN)
        for text, ids, role, _ in self._groups(document[position : min(body.stop, end + _LONGEST_SPAN)].tolist()):
            if own := ids[max(start - position, 0) : max(end - position, 0)]:
                spans.append(TokenSpan(text if position + len(ids) <= end else "", own, role))
            position += len(ids)
        return [*spans, self._mark(document[-1], "eos")] if end > body.stop else spans

    def _mark(self, token_id: int, role: Literal["bos", "eos"]) -> TokenSpan:
        return TokenSpan(self.reference.token(int(token_id)), [int(token_id)], role)

    def _groups(self, ids: list[int]) -> Iterator[TokenSpan]:
        """Decode ids into spans. A span's text is what it adds to the span before it.

        Decoded alone, a token may lose its leading space, or keep its "##".
        """
        context = first = 0
        before = ""
        for end in range(1, len(ids) + 1):
            text = self.reference.decode(ids[context:end])
            may_continue = end < len(ids) and self.controls.isdisjoint(ids[end - 1 : end + 1])
            if text.endswith(_INCOMPLETE) and may_continue and end - first < _LONGEST_SPAN:
                continue
            if ids[first] in self.controls:  # SentencePiece decodes them to nothing
                yield TokenSpan(text[len(before) :] or self.reference.token(ids[first]), ids[first:end], "control")
            else:
                yield TokenSpan(text[len(before) :], ids[first:end])
            before = self.reference.decode(ids[first:end])
            if before:
                context = first
            else:  # a token that is nothing at a text's start, such as a lone space, can't serve as context
                before = text
            first = end


KEYS = (
    "⟦ ⟧ marks a special token",
    "⟪ ⟫ marks tokens with loss",
    "❰ ❱ marks the match",
)  # each starts with its opening mark
_SPELLED_OUT = {ord(mark): ascii(mark)[1:-1] for mark in "⟦⟧⟪⟫❰❱"}  # so that no text looks like a mark


def marked(spans: Iterable[TokenSpan], *, shows_loss: bool) -> str:
    runs = ((loss, "".join(map(_shown, run))) for loss, run in groupby(spans, lambda span: span.has_loss))
    return "".join(f"⟪{text}⟫" if loss and shows_loss else text for loss, text in runs)


def marked_match(*parts: str) -> str:
    before, match, after = (part.translate(_SPELLED_OUT) for part in parts)
    return f"{before}❰{match}❱{after}"


def _shown(span: TokenSpan) -> str:
    text = span.text.translate(_SPELLED_OUT)
    if span.role == "text":
        return text
    name = text.lstrip(" ")  # a decoder may put a space between any two tokens
    return f"{text.removesuffix(name)}⟦{name}⟧"
