"""Encoding segments of text and literal ids into ids and a loss mask, so that no text becomes a control token.

A document is encoded whole, since cutting it at each segment would change its ids. To keep literal ids apart from text
that spells a control token, it goes through a `Twin`. The mask is then found by measuring how much of the text each id
covers.
"""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import orjson

from beam_tok.arrays import Ints, Mask, runs_of, starts_of
from beam_tok.block import Tokens
from beam_tok.errors import BeamTokError, RunError
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.tokens import fast_engines
from beam_tok.tokens.chat.loss_mask import Controls, Document, Piece
from beam_tok.tokens.engines import (
    CONTROL,
    Engine,
    SentencePiece,
    is_sentencepiece,
    load_reference,
    one_line,
    parse_model,
)
from beam_tok.tokens.files import parse_spec
from beam_tok.tokens.lost_text import is_byte_level

_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")
_CHECKED_DOCUMENTS = 2  # how many documents of each batch are compared with the reference
_CHECKED_CHARACTERS = 1 << 13

Added = dict[str, Any]  # an entry of added_tokens


class Twin(Protocol):
    """A modified copy of the tokenizer, in which only a literal id produces a control token.

    Its arrays are indexed by its own ids. `real_ids` maps those back to the tokenizer's.
    """

    real_ids: Ints
    is_literal: Mask
    widths: Ints  # how much of the normalized text each id covers; 1 for a literal id

    def encode(self, documents: Sequence[Document]) -> Tokens: ...


@functools.lru_cache(maxsize=1)
def _listed_in(content: bytes) -> list[Added]:
    return parse_spec(content).get("added_tokens") or []


def added_tokens(info: TokenizerInfo, content: bytes) -> dict[str, Added]:
    """Return the tokenizer's added and control tokens, by their text."""
    if not is_sentencepiece(info.file):
        return {token["content"]: token for token in _listed_in(content)}
    engine = SentencePiece(content)
    own = filter(engine.processor.is_control, range(engine.vocab_size))
    tokens = [*({"id": n, "content": engine.token(n), "special": True} for n in own), *info.listed_tokens]
    return {token["content"]: token for token in tokens}


def twin_of(info: TokenizerInfo, content: bytes, controls: Collection[Added]) -> Twin:
    return _ModelTwin(info, content, controls) if is_sentencepiece(info.file) else _JsonTwin(info, content, controls)


def _width(piece: str) -> int:
    return 1 if _BYTE_PIECE.fullmatch(piece) else len(piece.encode())


class _JsonTwin(Twin):
    """The twin of a tokenizer.json. Its control tokens are renamed to strings that no ordinary text contains."""

    def __init__(self, info: TokenizerInfo, content: bytes, controls: Collection[Added]) -> None:
        spec = parse_spec(content)
        model = spec["model"]
        is_unigram = isinstance(model["vocab"], list)
        vocab = {piece: n for n, (piece, _) in enumerate(model["vocab"])} if is_unigram else model["vocab"]
        self._names = {token["id"]: f"<q7x{info.sha256[:8]}n{token['id']}>" for token in controls}
        self._spelling = {None: "", **self._names}.__getitem__
        # Unigram would match the piece in ordinary text.
        for token_id, name in self._names.items() if is_unigram else ():
            if token_id < len(model["vocab"]) and token_id != info.unk_id:
                model["vocab"][token_id][0] = name.replace("n", "m")
        kept = [token for token in spec.get("added_tokens") or () if token["id"] not in self._names]
        renamed = [token | {"content": self._names[token["id"]], "single_word": False} for token in controls]
        unused = itertools.count(max(vocab.values()) + 1)
        added = [t | {"id": vocab[t["content"]] if t["content"] in vocab else next(unused)} for t in kept + renamed]
        twin = orjson.dumps(spec | {"added_tokens": added, "post_processor": None, "padding": None})
        self._reference = load_reference(info.file, twin, "parse")  # the launcher's threads find it in the cache
        self._engine = self._fastest(info.engine, twin)

        size = max(next(unused), info.vocab_size)
        self.real_ids, self.widths = np.arange(size, dtype=np.int32), np.ones(size, np.int64)
        prefix, suffix = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
        width = len if is_byte_level(spec) else _width
        self.widths[list(vocab.values())] = [width(p.removeprefix(prefix).removesuffix(suffix)) or 1 for p in vocab]
        self.is_literal = np.zeros(size, bool)
        for token in kept + renamed:
            own, is_literal = self._reference.token_id(token["content"]), token["id"] in self._names
            self.real_ids[own], self.is_literal[own] = token["id"], is_literal
            self.widths[own] = 1 if is_literal else len(token["content"].encode())
        if info.unk_id is not None:
            self.widths[info.unk_id] = 1

    def _fastest(self, engine: str, twin: bytes) -> Engine:
        marks = list(self._names.values())[:4]
        if engine not in fast_engines.ENGINES or not fast_engines.passes_probe(
            engine, twin, "parse", self._reference, marks
        ):
            return self._reference
        return fast_engines.Guarded(fast_engines.load_fast(engine, twin, "parse"), self._reference)

    def encode(self, documents: Sequence[Document]) -> Tokens:
        texts = []
        for pieces in map(list.copy, documents):
            pieces[1::2] = map(self._spelling, pieces[1::2])
            texts.append("".join(pieces))
        if self._engine is not self._reference:
            sample = [text[:_CHECKED_CHARACTERS] for text in texts[:_CHECKED_DOCUMENTS]]
            if fast_engines.disagreements(self._engine, self._reference, sample):
                raise RunError(
                    f"{self._engine.name} and {self._reference.name} give different ids for a document. "
                    "Set tokenizer.engine: reference, and run again with --overwrite."
                )
        return Tokens.join(self._engine.encode(texts), np.intp)  # the type with which NumPy indexes fastest


class _ModelTwin(Twin):
    """The twin of a .model.

    SentencePiece can't parse control tokens, so the text between two of them is encoded alone, as in `transformers`.
    """

    def __init__(self, info: TokenizerInfo, content: bytes, controls: Collection[Added]) -> None:
        self._controls = {token["id"]: token for token in controls}
        model = parse_model(content)
        for token_id in self._controls.keys() - {info.unk_id}:
            model.pieces[token_id].type = CONTROL
        self._first = SentencePiece(model.SerializeToString())
        model.normalizer_spec.add_dummy_prefix &= info.space_after_tokens
        self._later = SentencePiece(model.SerializeToString())
        self._size = size = len(model.pieces)
        self.real_ids, self.is_literal = np.tile(np.arange(size, dtype=np.int32), 2), np.arange(2 * size) >= size
        self.widths = np.array([_width(piece.piece) for piece in model.pieces] + [1] * size, np.int64)
        self.widths[info.unk_id] = 1

    def encode(self, documents: Sequence[Document]) -> Tokens:
        split = [self._runs(document) for document in documents]
        first = self._first.encode([runs[0] for runs, _ in split])
        texts = [run for runs, _ in split for run in runs[1:]]
        later = iter(self._later.encode(texts) if texts else ())
        return Tokens.join(
            [
                np.concatenate([start, *(ids for literal in literals for ids in ([literal + self._size], next(later)))])
                for start, (_, literals) in zip(first, split, strict=True)
            ]
        )

    def _runs(self, document: Document) -> tuple[list[str], list[int]]:
        """Return the texts around a document's literal ids, and those ids."""
        texts: list[list[str]] = [[]]
        literals = []
        for piece in document:
            if isinstance(piece, str):
                texts[-1].append(piece)
            elif piece is not None:
                literals.append(piece)
                texts.append([])
        runs = list(map("".join, texts))
        for place, literal in enumerate(literals):
            if self._controls[literal].get("lstrip"):
                runs[place] = runs[place].rstrip()
            if self._controls[literal].get("rstrip"):
                runs[place + 1] = runs[place + 1].lstrip()
        return runs, literals


_BATCH_CHARACTERS = 1 << 20
_CONTEXT = 32  # how many preceding characters are included when a segment's width is measured
_RUN_END = 1 << 40  # wider than any text

Segment = tuple[Piece, bool]  # text or a literal id, and whether it has loss


class Failure(NamedTuple):
    reason: str  # the reason under which the drop is counted
    message: str  # says what is wrong with the document, without naming it


class Masked(NamedTuple):
    """Encoded documents with their loss mask. `tokens` has an entry for each document; a failed one has no ids."""

    tokens: Tokens
    mask: Mask  # as long as tokens.ids
    failures: dict[int, Failure]  # by the document's index


NO_LOSS = Failure("nothing_to_learn", "none of its tokens would be learned")
_FORGED = Failure("control_token", "the tokenizer can't keep its text apart from its control tokens")


def _document(segments: Iterable[Segment]) -> Document:
    pieces: Document = [""]
    has_loss = False
    for piece, loss in segments:
        if loss != has_loss and piece != "":
            pieces += None, ""
            has_loss = loss
        if isinstance(piece, str):
            pieces[-1] += piece
        else:
            pieces += piece, ""
    return [*pieces, None, ""] if has_loss else pieces


class _Boundaries:
    """Collects the positions at which the loss starts or stops.

    A run is the text between two literal ids, or between one and a document's start or end. A boundary is a run's index
    and a width from that run's start.
    """

    def __init__(self) -> None:
        self.literals: list[int] = []  # the number of literal ids in each document
        self.runs: list[int] = []
        self.widths: list[int] = []  # from the run's start
        # The boundaries whose width must be measured. Each has its index, two texts whose widths are subtracted, and
        # whether the result adds to the previous boundary's.
        self.measured: list[tuple[int, int, int, bool]] = []
        self.texts: dict[tuple[Piece, ...], int] = {}  # short documents, each with its number
        self._run = 0

    def add(self, document: Document) -> None:
        run, texts, between = self._run, self.texts, document[1::2]
        switches, at, context = between.count(None), -1, ""  # the context is the text just before the last boundary
        for earlier in range(switches):
            at = between.index(None, at + 1)
            text, is_last_in_run = document[2 * at], not document[2 * at + 2]
            if text and not is_last_in_run:
                whole: tuple[Piece, ...]
                known: tuple[Piece, ...]
                if not at or between[at - 1] is not None:  # the text starts its run
                    known, context = ("", between[at - 1], "") if at else ("",), ""
                elif not document[2 * at - 2]:  # so does this one, after a boundary
                    known, context = ("", between[at - 2], "") if at > 1 else ("",), ""
                else:
                    known = (context,)
                whole = (*known[:-1], context + text)
                numbers = texts.setdefault(whole, len(texts)), texts.setdefault(known, len(texts))
                self.measured.append((len(self.runs), *numbers, bool(context)))
                context = (context + text)[-_CONTEXT:]
            self.runs.append(run + at - earlier)
            self.widths.append(_RUN_END if is_last_in_run else 0)
        self.literals.append(len(between) - switches)
        self._run += len(between) - switches + 1


class SegmentEncoder:
    """Encodes documents that are made of segments. Safe to share between threads.

    Its control tokens are the tokenizer's special tokens, and those of `markers` that the tokenizer has.
    """

    def __init__(self, info: TokenizerInfo, content: bytes, markers: Iterable[str] = ()) -> None:
        self.info = info
        wanted = set(markers)
        controls = [t for text, t in added_tokens(info, content).items() if t.get("special") or text in wanted]
        tags = {token["content"] for token in controls if not token.get("special")}
        self.controls = Controls({token["content"]: token["id"] for token in controls}, tags)
        self._twin = twin = twin_of(info, content, controls)
        self._is_control = np.isin(twin.real_ids, list({*self.controls.ids.values()} - {info.unk_id})) | twin.is_literal

    def text(self, text: str, loss: bool) -> list[Segment]:
        """Return the segments of a document's own text. Only `special_tokens: parse` finds control tokens in it."""
        if self.info.special_tokens == "parse":
            return [(piece, loss) for piece in self.controls.split(text)]
        return [(text, loss)]

    def encode(self, documents: Iterable[Iterable[Segment]]) -> Masked:
        return self.encode_documents(list(map(_document, documents)))

    def encode_documents(self, documents: Sequence[Document | Failure]) -> Masked:
        """Encode documents, adding nothing at either end. A document without any loss is reported as a failure.

        Each literal id must be one of `controls`.
        """
        failures = {row: each for row, each in enumerate(documents) if isinstance(each, Failure)}
        sound = [[""] if isinstance(each, Failure) else each for each in documents]
        sizes = np.array([sum(map(len, each[::2])) for each in sound], np.int64)
        batches = [self._encode_batch(sound[rows], rows.start, failures) for rows in runs_of(sizes, _BATCH_CHARACTERS)]
        ids = np.concatenate([np.empty(0, np.int32), *(tokens.ids for tokens, _ in batches)])
        lengths = np.concatenate([np.empty(0, np.int64), *(tokens.lengths for tokens, _ in batches)])
        mask = np.concatenate([np.empty(0, bool), *(mask for _, mask in batches)])
        tokens = Tokens.from_lengths(ids, lengths)
        has_loss = tokens._replace(loss=mask).with_loss() > 0
        if not has_loss.all():
            failures = dict.fromkeys(np.flatnonzero(~has_loss).tolist(), NO_LOSS) | failures
            kept = np.repeat(has_loss, lengths)
            tokens, mask = Tokens.from_lengths(ids[kept], lengths * has_loss), mask[kept]
        return Masked(tokens, mask, failures)

    def _encode_batch(
        self, documents: Sequence[Document], first: int, failures: dict[int, Failure]
    ) -> tuple[Tokens, Mask]:
        boundaries = _Boundaries()
        for document in documents:
            boundaries.add(document)
        try:
            tokens = self._twin.encode(documents)
        except (MemoryError, BeamTokError, KeyError):
            raise
        except Exception:  # the libraries don't say which text failed
            if not (failed := self._unencodable(documents)):
                raise
        else:
            controls = np.flatnonzero(self._is_control.take(tokens.ids))
            is_literal = self._twin.is_literal[tokens.ids[controls]]
            literals, forged = controls[is_literal], controls[~is_literal]
            is_wrong = np.diff(np.searchsorted(literals, tokens.offsets)) != boundaries.literals
            is_wrong |= np.diff(np.searchsorted(forged, tokens.offsets)) > 0
            if not (failed := dict.fromkeys(np.flatnonzero(is_wrong).tolist(), _FORGED)):
                real = Tokens(self._twin.real_ids.take(tokens.ids).astype(np.int32, copy=False), tokens.offsets)
                return real, self._mask(tokens, literals, boundaries)
        failures.update({first + row: failure for row, failure in failed.items()})
        return self._encode_batch([[""] if n in failed else each for n, each in enumerate(documents)], first, failures)

    def _unencodable(self, documents: Sequence[Document]) -> dict[int, Failure]:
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
        reached = starts_of(self._twin.widths.take(tokens.ids))
        places = reached[starts] + self._widths(boundaries)
        # Boundaries come in pairs of a start and a stop. A token that spans a boundary gets loss.
        places[::2] = np.searchsorted(reached, places[::2], side="right") - 1
        places[1::2] = np.searchsorted(reached, places[1::2], side="left")
        edges = np.maximum.accumulate(np.concatenate([[0], np.clip(places, starts, ends), [len(tokens.ids)]]))
        return np.repeat(np.arange(len(edges) - 1) % 2 == 1, np.diff(edges))

    def _widths(self, boundaries: _Boundaries) -> Ints:
        widths = boundaries.widths
        if boundaries.measured:
            tokens = self._twin.encode(list(map(list, boundaries.texts)))
            of_text = np.diff(starts_of(self._twin.widths[tokens.ids])[tokens.offsets]).tolist()
            for number, whole, known, follows in boundaries.measured:
                widths[number] = of_text[whole] - of_text[known] + (widths[number - 1] if follows else 0)
        return np.array(widths, np.int64)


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
    """Encode each pair as BOS, prompt, completion and EOS, with loss on the completion and EOS.

    A prompt or completion is a list of pieces: the fields' text, and what `encoder.controls.split` makes of the
    template's text between them.
    """

    def segments(pieces: Sequence[Piece], loss: bool) -> list[Segment]:
        return [each for p in pieces for each in (encoder.text(p, loss) if isinstance(p, str) else [(p, loss)])]

    pairs = zip(prompts, completions, strict=True)
    documents = [segments(prompt, False) + segments(completion, True) for prompt, completion in pairs]
    return with_ends(encoder.encode(documents), encoder.info, bos_has_loss=False)
