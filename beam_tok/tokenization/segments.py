"""From segments, each text or a literal id with or without loss, to ids and their loss mask.

A document is encoded whole, so a token may span two segments. It has loss if any of its text has. There are no
offsets to go by: a boundary is found by encoding the text before it, and adding up the widths of those tokens.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from beam_tok.blocks import Ints, Mask, Tokens, runs_of, starts_of
from beam_tok.chat.controls import Controls, Piece
from beam_tok.errors import BeamTokError
from beam_tok.shards.manifest import TokenizerInfo
from beam_tok.tokenization.refusals import one_line
from beam_tok.tokenization.twins import added_tokens, twin_of

_BATCH_CHARACTERS = 1 << 20
_CONTEXT = 32  # characters before a segment, with which its width is measured
_RUN_END = 1 << 40  # wider than any text

Segment = tuple[Piece, bool]  # text or a literal id, and whether it has loss


class Failure(NamedTuple):
    reason: str  # for the count of drops
    message: str  # says what is wrong with the document, without naming it


class Masked(NamedTuple):
    """One entry of `tokens` for each document given. One that failed has no ids."""

    tokens: Tokens
    mask: Mask  # as long as tokens.ids
    failures: dict[int, Failure]  # by the document's index


NO_LOSS = Failure("nothing_to_learn", "none of its tokens would be learned")
_FORGED = Failure("control_token", "the tokenizer can't keep its text apart from its control tokens")

Document = Sequence[Segment] | Failure


class _Boundaries:
    """The places where the loss starts or stops. A run is the text between two literal ids, or a document's ends."""

    def __init__(self) -> None:
        self.literals: list[int] = []  # for each document, how many it has
        self.runs: list[int] = []
        self.widths: list[int] = []  # from the run's start
        self.measured: list[tuple[int, int, int, bool]] = []  # a boundary, two texts, and whether it adds to the last
        self.texts: dict[tuple[Piece, ...], int] = {(): 0}
        self._run = 0

    def add(self, document: Sequence[Segment]) -> None:
        first_run = run = self._run
        has_loss, follows = False, False
        opening: tuple[Piece, ...] = ()
        text = context = ""  # since the last boundary, and just before it
        for piece, loss in document:
            is_text = isinstance(piece, str)
            if loss != has_loss and piece != "":
                has_loss = loss
                if is_text and text:
                    whole, known = ((context + text,), (context,)) if follows else ((*opening, text), opening)
                    self.measured.append((len(self.runs), self._number(whole), self._number(known), follows))
                    text, context, follows = "", (context + text)[-_CONTEXT:], True
                self.runs.append(run)
                self.widths.append(0 if is_text else _RUN_END)
            if isinstance(piece, str):
                text += piece
            else:
                run, opening, text, context, follows = run + 1, (piece,), "", "", False
        if has_loss:
            self.runs.append(run)
            self.widths.append(_RUN_END)
        self.literals.append(run - first_run)
        self._run = run + 1

    def _number(self, pieces: tuple[Piece, ...]) -> int:
        return self.texts.setdefault(pieces, len(self.texts))


class SegmentEncoder:
    """Safe to share between threads. Its control tokens are the special ones, and those of `markers` that it has."""

    def __init__(self, info: TokenizerInfo, content: bytes, markers: Iterable[str] = ()) -> None:
        self.info = info
        wanted = set(markers)
        controls = [t for text, t in added_tokens(info, content).items() if t.get("special") or text in wanted]
        tags = {token["content"] for token in controls if not token.get("special")}
        self.controls = Controls({token["content"]: token["id"] for token in controls}, tags)
        self._twin = twin = twin_of(info, content, controls)
        self._is_forged = np.isin(twin.real_ids, list({*self.controls.ids.values()} - {info.unk_id})) & ~twin.is_literal

    def text(self, text: str, loss: bool) -> list[Segment]:
        """A document's own text, which holds control tokens only with `special_tokens: parse`."""
        if self.info.special_tokens == "parse":
            return [(piece, loss) for piece in self.controls.split(text)]
        return [(text, loss)]

    def encode(self, documents: Sequence[Document]) -> Masked:
        """Nothing is added at either end. A literal id must be one of `controls`. A document without loss fails."""
        failures = {row: each for row, each in enumerate(documents) if isinstance(each, Failure)}
        sound = [() if isinstance(each, Failure) else each for each in documents]
        sizes = np.array([sum([len(p) for p, _ in each if isinstance(p, str)]) for each in sound], np.int64)
        batches = [self._encode_batch(sound[rows], rows.start, failures) for rows in runs_of(sizes, _BATCH_CHARACTERS)]
        ids = np.concatenate([np.empty(0, np.int32), *(tokens.ids for tokens, _ in batches)])
        lengths = np.concatenate([np.empty(0, np.int64), *(tokens.lengths for tokens, _ in batches)])
        mask = np.concatenate([np.empty(0, bool), *(mask for _, mask in batches)])
        tokens = Tokens.from_lengths(ids, lengths)
        has_loss = _sums(mask, tokens) > 0
        if not has_loss.all():
            failures = dict.fromkeys(np.flatnonzero(~has_loss).tolist(), NO_LOSS) | failures
            kept = np.repeat(has_loss, lengths)
            tokens, mask = Tokens.from_lengths(ids[kept], lengths * has_loss), mask[kept]
        return Masked(tokens, mask, failures)

    def _encode_batch(
        self, documents: Sequence[Sequence[Segment]], first: int, failures: dict[int, Failure]
    ) -> tuple[Tokens, Mask]:
        boundaries = _Boundaries()
        for document in documents:
            boundaries.add(document)
        pieces = [[piece for piece, _ in document] for document in documents]
        try:
            tokens = self._twin.encode(pieces)
        except (MemoryError, BeamTokError, KeyError):
            raise
        except Exception:  # the libraries don't say which text it was
            if not (failed := self._unencodable(pieces)):
                raise
        else:
            literals = np.flatnonzero(self._twin.is_literal[tokens.ids])
            is_wrong = np.diff(np.searchsorted(literals, tokens.offsets)) != boundaries.literals
            is_wrong |= np.diff(np.searchsorted(np.flatnonzero(self._is_forged[tokens.ids]), tokens.offsets)) > 0
            if not (failed := dict.fromkeys(np.flatnonzero(is_wrong).tolist(), _FORGED)):
                real = Tokens(self._twin.real_ids[tokens.ids].astype(np.int32, copy=False), tokens.offsets)
                return real, self._mask(tokens, literals, boundaries)
        failures.update({first + row: failure for row, failure in failed.items()})
        return self._encode_batch([() if n in failed else each for n, each in enumerate(documents)], first, failures)

    def _unencodable(self, documents: list[list[Piece]]) -> dict[int, Failure]:
        failed = {}
        for row, document in enumerate(documents):
            try:
                self._twin.encode([document])
            except Exception as error:  # `tokenizers` raises plain Exception
                failed[row] = Failure("unencodable", f"the tokenizer can't encode it: {one_line(error)}")
        return failed

    def _mask(self, tokens: Tokens, literals: Ints, boundaries: _Boundaries) -> Mask:
        runs = np.array(boundaries.runs, np.int64)
        starts = np.sort(np.concatenate([tokens.offsets[:-1], literals + 1]))[runs]
        ends = np.sort(np.concatenate([tokens.offsets[1:], literals]))[runs]
        reached = starts_of(self._twin.widths[tokens.ids])
        places = reached[starts] + self._widths(boundaries)
        # Boundaries come in pairs. A token that one falls into is inside the pair.
        places[::2] = np.searchsorted(reached, places[::2], side="right") - 1
        places[1::2] = np.searchsorted(reached, places[1::2], side="left")
        edges = np.maximum.accumulate(np.concatenate([[0], np.clip(places, starts, ends), [len(tokens.ids)]]))
        return np.repeat(np.arange(len(edges) - 1) % 2 == 1, np.diff(edges))

    def _widths(self, boundaries: _Boundaries) -> Ints:
        widths = boundaries.widths
        if boundaries.measured:
            tokens = self._twin.encode(list(boundaries.texts))
            of_text = _sums(self._twin.widths[tokens.ids], tokens).tolist()
            for number, whole, known, follows in boundaries.measured:
                widths[number] = of_text[whole] - of_text[known] + (widths[number - 1] if follows else 0)
        return np.array(widths, np.int64)


def _sums(values: Ints | Mask, tokens: Tokens) -> Ints:
    """For each document, the sum of its tokens' values."""
    return np.diff(np.concatenate([[0], np.cumsum(values, dtype=np.int64)])[tokens.offsets])


def with_ends(masked: Masked, info: TokenizerInfo, *, bos_has_loss: bool) -> Masked:
    """Put BOS and EOS around each document that lacks them. EOS has loss."""
    (ids, offsets, _), mask, failures = masked
    for token, is_start, loss in ((info.eos_id, False, True), (info.bos_id, True, bos_has_loss)):
        if token is not None:
            lacks = np.diff(offsets) > 0
            lacks[lacks] = ids[offsets[:-1][lacks] if is_start else offsets[1:][lacks] - 1] != token
            places = (offsets[:-1] if is_start else offsets[1:])[lacks]
            ids, mask = np.insert(ids, places, token), np.insert(mask, places, loss)
            offsets = offsets + starts_of(lacks.astype(np.int64))
    return Masked(Tokens(ids, offsets), mask, failures)


def encode_pairs(
    encoder: SegmentEncoder, prompts: Sequence[Sequence[Piece]], completions: Sequence[Sequence[Piece]]
) -> Masked:
    """BOS, prompt, completion and EOS, with the loss on the last two.

    Each is a list of pieces: the fields' text, and what `encoder.controls.split` makes of the text between fields.
    """

    def segments(pieces: Sequence[Piece], loss: bool) -> list[Segment]:
        return [each for p in pieces for each in (encoder.text(p, loss) if isinstance(p, str) else [(p, loss)])]

    pairs = zip(prompts, completions, strict=True)
    documents = [segments(prompt, False) + segments(completion, True) for prompt, completion in pairs]
    return with_ends(encoder.encode(documents), encoder.info, bos_has_loss=False)
