"""Encoding a column of plain text to ids, with BOS and EOS around each document."""

import functools
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from operator import attrgetter
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.arrays import Ints, pooled, runs_of
from beam_tok.block import Tokens
from beam_tok.errors import RunError
from beam_tok.output.folder import Folder
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.output.reader import Output, read_tokenizer
from beam_tok.tokens import fast_engines
from beam_tok.tokens.engines import (
    Engine,
    Reference,
    SentencePiece,
    WithAddedTokens,
    is_sentencepiece,
    load_reference,
    one_line,
)
from beam_tok.tokens.files import parse_spec
from beam_tok.tokens.lost_text import SkipCounter

_BATCH_BYTES = 1 << 18  # small enough that each batch reuses the memory of the last, without page faults
_CHECKED_DOCUMENTS = 8  # how many documents of each block are compared with the reference
_CHECKED_BYTES = 1 << 15  # of a longer document, only the start is compared


def stored_reference(folder: Folder, info: TokenizerInfo) -> Reference:
    """Return the reference library's tokenizer for an output."""
    reference = load_reference(info.file, read_tokenizer(folder, info), info.special_tokens)
    return WithAddedTokens(reference, info.added_tokens) if info.added_tokens else reference


def check_versions(wanted: dict[str, str]) -> None:
    """Raise an error if this worker has another version of a library than the launcher."""
    for library, launchers in wanted.items():
        try:
            own = version(library)
        except PackageNotFoundError:
            own = "none"
        if own.partition("+")[0] != launchers.partition("+")[0]:  # the rest names a build, as in 2.9.0+cpu
            raise RunError(
                f"A worker has {library} {own}, but the run was launched with {launchers}. "
                "Install the same version on both, so that all shards are made alike."
            )


class Encoder:
    """Encodes plain text with the chosen engine. Safe to share between threads."""

    def __init__(self, info: TokenizerInfo, content: bytes) -> None:
        self.info = info
        self.reference = load_reference(info.file, content, info.special_tokens)
        self._engine: Engine = self.reference
        if info.engine != self.reference.name:
            self._engine = fast_engines.Guarded(
                fast_engines.load_fast(info.engine, content, info.special_tokens), self.reference
            )
        self._start = np.array([] if info.bos_id is None else [info.bos_id], np.int32)
        self._end = np.array([] if info.eos_id is None else [info.eos_id], np.int32)
        self._content = content

    @functools.cached_property
    def _skips(self) -> SkipCounter:
        return SkipCounter(parse_spec(self._content), self.info.special_tokens)

    @classmethod
    def of_output(cls, output: Output) -> Self:
        """Load a finished output's tokenizer, with the reference library, since its own engine may not be installed."""
        info = output.tokenizer
        engine = SentencePiece.name if is_sentencepiece(info.file) else "tokenizers"
        return cls(info.model_copy(update={"engine": engine}), output.read_tokenizer())

    def count_skipped(self, texts: pa.Array) -> int:
        """Count the characters that produce no id because the vocabulary lacks them."""
        return self._skips.count(texts) if self.info.skips_characters and len(texts) else 0

    def encode(self, texts: pa.Array, names: pa.Array) -> Tokens:
        """Return the ids of each text, with BOS and EOS. `names` identify the documents in error messages."""
        sizes = pc.binary_length(texts).to_numpy()
        if isinstance(self._engine, SentencePiece) and self._engine.is_unigram:
            # SentencePiece accepts bytes, and a Python str can be up to five times as large.
            texts = texts.cast(pa.large_binary())
        # Untouched pages cost nothing, so the buffer starts at about the most ids that the text can produce.
        ids = pooled(int(sizes.sum()) + 4 * len(texts), np.int32)
        lengths, used = np.empty(len(texts), np.int64), 0
        for rows in runs_of(sizes, _BATCH_BYTES):
            joined, lengths[rows] = self._with_ends(self._encode_batch(texts[rows].to_pylist(), names[rows]))
            end = used + len(joined)
            if end > len(ids):
                ids = np.concatenate([ids[:used], np.empty(end, np.int32)])
            ids[used:end] = joined
            used = end
        tokens = Tokens.from_lengths(ids[:used], lengths)
        if self._engine is not self.reference:
            self._check_sample(texts, sizes, names, tokens)
        return tokens

    def _encode_batch(self, texts: list[str], names: pa.Array) -> Sequence[Ints]:
        try:
            return self._engine.encode(texts)
        except Exception:  # the libraries don't say which text failed
            return [self._encode_alone(text, name) for text, name in zip(texts, names.to_pylist(), strict=True)]

    def _encode_alone(self, text: str, name: str) -> Ints:
        try:
            return self._engine.encode([text])[0]
        except MemoryError:
            raise
        except Exception as error:  # `tokenizers` raises plain Exception
            reason = one_line(error)
            advice = "Use another tokenizer, or filter the document out."
            if "unk" in reason.lower():
                advice = "Add the unknown token to its vocabulary, or use a tokenizer that covers this text."
            raise RunError(
                f'The tokenizer {self.info.name} can\'t encode document "{name!s:.200}": {reason}. {advice}'
            ) from None

    def _with_ends(self, documents: Sequence[Ints]) -> tuple[Ints, Ints]:
        """Concatenate the documents, each with its BOS and EOS. Return the ids and the documents' lengths."""
        if self.info.special_tokens == "parse":  # marked-up text may bring its own BOS and EOS
            documents = [ids[1:] if len(ids) and ids[0] == self.info.bos_id else ids for ids in documents]
            documents = [ids[:-1] if len(ids) and ids[-1] == self.info.eos_id else ids for ids in documents]
        lengths = np.fromiter(map(len, documents), np.int64, len(documents)) + len(self._start) + len(self._end)
        types = set(map(attrgetter("dtype"), documents))
        if len(documents) == 1 or len(types) > 1:  # a single document may be huge, and this copies it only once
            parts = [part for ids in documents for part in (self._start, ids, self._end)]
            return np.concatenate(parts, dtype=np.int32, casting="unsafe"), lengths
        # np.concatenate would release the GIL for each document, and then have to wait for it.
        (id_type,) = types
        start, end = (ids.astype(id_type).tobytes() for ids in (self._start, self._end))
        buffers: Sequence[Any] = documents
        return np.frombuffer(b"".join((start, (end + start).join(buffers), end)), id_type), lengths

    def _check_sample(self, texts: pa.Array, sizes: Ints, names: pa.Array, tokens: Tokens) -> None:
        for row in sorted({n * len(texts) // _CHECKED_DOCUMENTS for n in range(_CHECKED_DOCUMENTS) if len(texts)}):
            text = texts[row].as_py()
            if sizes[row] > _CHECKED_BYTES:
                agrees = not fast_engines.disagreements(self._engine, self.reference, [text[: _CHECKED_BYTES // 4]])
            else:
                right = self._with_ends(self.reference.encode([text]))[0]
                agrees = np.array_equal(right, tokens.ids[tokens.offsets[row] : tokens.offsets[row + 1]])
            if not agrees:
                raise RunError(
                    f'{self._engine.name} and {self.reference.name} give different ids for document "{names[row]}". '
                    "Set tokenizer.engine: reference, and run again with --overwrite."
                )
