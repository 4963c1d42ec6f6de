"""From ids back to text, token by token."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from beam_tok.blocks import Ids
from beam_tok.shards.manifest import TokenizerInfo
from beam_tok.tokenization.engines import Reference

_INCOMPLETE = "\ufffd"  # what the libraries decode part of a character to
_LONGEST_SPAN = 16  # tokens; a text may hold that character itself


class TokenSpan(NamedTuple):
    """One token, or the few that make whole characters only together."""

    text: str
    ids: list[int]
    role: Literal["text", "bos", "eos"] = "text"


@dataclass(frozen=True)
class Decoder:
    reference: Reference
    info: TokenizerInfo

    def body(self, document: Ids) -> range:
        """The positions between BOS and EOS. A document that `tail: drop` cut has no EOS."""
        first = int(document[0] == self.info.bos_id)
        return range(first, max(first, len(document) - int(document[-1] == self.info.eos_id)))

    def text(self, document: Ids) -> str:
        body = self.body(document)
        return self.reference.decode(document[body.start : body.stop].tolist())

    def spans(self, document: Ids, start: int, end: int) -> list[TokenSpan]:
        """Decode part of a document. A character that is cut in two shows in the part that has its last byte."""
        body = self.body(document)
        spans = [self._mark(document[0], "bos")] if start < body.start else []
        position = max(body.start, start - _LONGEST_SPAN)
        for text, ids, _ in self._groups(document[position : min(body.stop, end + _LONGEST_SPAN)].tolist()):
            if own := ids[max(start - position, 0) : max(end - position, 0)]:
                spans.append(TokenSpan(text if position + len(ids) <= end else "", own))
            position += len(ids)
        return [*spans, self._mark(document[-1], "eos")] if end > body.stop else spans

    def _mark(self, token_id: int, role: Literal["bos", "eos"]) -> TokenSpan:
        return TokenSpan(self.reference.token(int(token_id)), [int(token_id)], role)

    def _groups(self, ids: list[int]) -> Iterator[TokenSpan]:
        """A span's text is what it adds to the span before: alone, a token may lose its space or keep its "##"."""
        context = first = 0
        before = ""
        for end in range(1, len(ids) + 1):
            text = self.reference.decode(ids[context:end])
            if text.endswith(_INCOMPLETE) and end < len(ids) and end - first < _LONGEST_SPAN:
                continue
            yield TokenSpan(text[len(before) :], ids[first:end])
            before = self.reference.decode(ids[first:end])
            if before:
                context = first
            else:  # a token that is nothing at a text's start, such as a lone space, can't serve as context
                before = text
            first = end
