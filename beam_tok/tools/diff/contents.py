"""Hashing an output's documents, so that a document gets the same hash in two outputs however they were packed.

An output's documents are those in its shards, because that is what a model trains on. Only an output without tokens is
read from `documents/`. BOS, EOS and kept columns are not compared.

With the same tokenizer on both sides, the ids and the loss mask are hashed. Otherwise each document is decoded, and its
text is encoded and decoded again by the other output's tokenizer. Both sides then lack whatever either tokenizer loses,
such as case.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from beam_tok.arrays import Ids, Ints, Mask, runs_of
from beam_tok.block import Tokens
from beam_tok.errors import RunError
from beam_tok.output.folder import DOCUMENTS
from beam_tok.output.manifest import Shard, StoredFile
from beam_tok.output.parquet import LOSS_MASK, ROW_COLUMNS, usage_columns
from beam_tok.pipeline.plan.columns import saved_columns
from beam_tok.seeded import string_hashes
from beam_tok.tokens.encoder import Encoder
from beam_tok.tools.inspect.decoding import marked
from beam_tok.tools.inspect.output import InspectedOutput

_BATCH_BYTES = 1 << 20
_HASH_OF_TEXT = "^[0-9a-f]{32}$"  # the id that a record without one gets
# Texts with what tokenizers are known to lose: case, accents, spaces, control characters, forms and rare characters.
_PROBES = (
    'Don\'t say "Hello" , e.g. to U.S. x+y=z (3.14) !',
    "  two  spaces,\ta tab\r\n\n    and an indent \n",
    "".join(map(chr, range(1, 0x180))),
    "Cafe\u0301 ﬁ ① ｗｉｄｅ … \u2581 \u200b\ufeff\ufffd",
    "Привет 中文 한국어 ひらがな ไทย العربية हिन्दी ᚠ 𒀀 𠜎 🙂",
)


class Hashes(NamedTuple):
    """A file's documents, in the file's order."""

    sources: Ints  # each one's place among the manifest's sources
    ids: Ints
    contents: Ints
    cut_size: int | None  # if `tail: drop` may have cut the last one, the bytes of it that `beginnings` can compare
    without_ids: list[int]  # the sources that have ids which look like hashes of texts


class Shown(NamedTuple):
    """A document for an example."""

    id: str
    text: str
    compared: str  # the text as it was compared


class Contents:
    """Reads one output's documents in the form in which they are compared with those of `other`."""

    def __init__(self, output: InspectedOutput, other: InspectedOutput) -> None:
        self.output, self._other = output, other
        self._info, self._others_info = output.manifest.tokenizer, other.manifest.tokenizer
        self.files: Sequence[StoredFile] = output.manifest.shards if self._info else output.files_in(DOCUMENTS)
        own, others = (info and info.encoding for info in (self._info, self._others_info))
        self.is_alike = own == others  # both have the same tokenizer, or neither has one

    def hashes(self, stored: StoredFile) -> Hashes:
        labels, body = self._read(stored)
        cut_size, last = None, len(labels) - 1
        if isinstance(body, Tokens) and self.output.manifest.pack.tail == "drop":
            # A conversation has an EOS after each turn, so a final one doesn't show that it is whole.
            is_whole = body.ids[-1] == self.output.tokenizer.eos_id and _mask_of(body, last) is None
            cut_size = None if is_whole else len(self._as_bytes(labels, body, last))
        if isinstance(body, Tokens) and self.is_alike:
            contents = self._hash_ids(body)
        else:
            contents = [each for rows in _batches(body) for each in self._hash_texts(labels, body, rows)]
        sources = pc.index_in(labels["source"], pa.array(list(self.output.manifest.sources)))
        if sources.null_count:
            raise self.output.damaged(stored, "it holds a source that the manifest doesn't list")
        return Hashes(
            sources.to_numpy(),
            string_hashes(labels["id"].combine_chunks()).view(np.int64),
            np.array(contents, np.uint64).view(np.int64),
            cut_size,
            pc.unique(sources.filter(pc.match_substring_regex(labels["id"], _HASH_OF_TEXT))).to_pylist(),
        )

    def beginnings(self, stored: StoredFile, wanted: Sequence[tuple[int, int]]) -> list[int]:
        """Hash the start of some of a file's documents. Each is given by its row, and the number of bytes to hash."""
        labels, body = self._read(stored)
        return [xxhash.xxh3_64_intdigest(self._as_bytes(labels, body, row)[:size]) for row, size in wanted]

    def shown(self, stored: StoredFile, rows: Sequence[int]) -> list[Shown]:
        """Return some of a file's documents as text. In a masked document, what has loss is marked."""
        labels, body = self._read(stored)
        found = []
        for row in rows:
            (text,) = self._texts(body, slice(row, row + 1))
            if isinstance(body, Tokens) and (mask := _mask_of(body, row)) is not None:
                spans = self.output.decoder.spans(_ids_of(body, row), 0, len(mask), mask)
                text = compared = marked(spans, shows_loss=True)
            else:
                (compared,) = self.as_other_keeps([text], labels["id"][row : row + 1])
            found.append(Shown(labels["id"][row].as_py(), text, compared))
        return found

    def as_other_keeps(self, texts: Sequence[str], names: pa.Array) -> list[str]:
        """Return what the other output's tokenizer keeps of some texts. `names` identify them in an error."""
        if self.is_alike or self._others_info is None:
            return list(texts)
        encoded = self._others_encoder.encode(pa.array(texts, pa.large_string()), names)
        return [self._other.decoder.text(ids) if len(ids) else "" for ids in encoded.split()]

    @cached_property
    def _others_encoder(self) -> Encoder:
        return Encoder.of_output(self._other)

    @cached_property
    def _kept_columns(self) -> list[str]:
        return list(saved_columns(self.output))

    def _read(self, stored: StoredFile) -> tuple[pa.Table, Tokens | pa.Table]:
        """Return each document's id and source, and then its tokens, or else its text and conversation."""
        if isinstance(stored, Shard):
            columns = [*ROW_COLUMNS, *[LOSS_MASK] * self.output.manifest.has_loss_mask]
            tokens, labels = self.output.read_documents(stored, columns)
            return labels, tokens
        table = self.output.read(stored)
        ignored = {"id", "source", *self._kept_columns, *usage_columns(table.schema)}
        return table.select(["id", "source"]), table.select(sorted(set(table.column_names) - ignored))

    def _as_bytes(self, labels: pa.Table, body: Tokens | pa.Table, row: int) -> bytes:
        """Return a document in a form in which one that was cut short is a prefix of the whole one."""
        if isinstance(body, Tokens) and self.is_alike:
            own = slice(*self._bounds(body.ids, body.offsets[row : row + 2])[0])
            ids = body.ids[own].astype(np.int32)
            return (ids if body.loss is None else np.where(body.loss[own], ids, ~ids)).tobytes()
        (text,) = self._texts(body, slice(row, row + 1))
        # A cut inside a character decodes as U+FFFD.
        return self.as_other_keeps([text.rstrip("\ufffd")], labels["id"][row : row + 1])[0].encode()

    def _bounds(self, ids: Ids, offsets: Ints) -> list[tuple[int, int]]:
        """Return where each document starts and ends, without its BOS and EOS."""
        # A chat template prints its own BOS and EOS, whichever the settings name. So either output's are removed.
        infos = (self.output.tokenizer, self._other.tokenizer)
        starts = offsets[:-1] + _is_any(ids[offsets[:-1]], [info.bos_id for info in infos])
        ends = offsets[1:] - _is_any(ids[offsets[1:] - 1], [info.eos_id for info in infos])
        return list(zip(starts.tolist(), ends.tolist(), strict=True))

    def _hash_ids(self, tokens: Tokens) -> list[int]:
        bounds, content = self._bounds(tokens.ids, tokens.offsets), np.ascontiguousarray(tokens.ids, np.int32).data
        hashes = [xxhash.xxh3_64_intdigest(content[start:end]) for start, end in bounds]
        if tokens.loss is not None:
            for row in np.flatnonzero(tokens.with_loss() < tokens.lengths).tolist():
                hashes[row] = xxhash.xxh3_64_intdigest(tokens.loss[slice(*bounds[row])].tobytes(), hashes[row])
        return hashes

    def _hash_texts(self, labels: pa.Table, body: Tokens | pa.Table, rows: slice) -> list[int]:
        texts = self.as_other_keeps(self._texts(body, rows), labels["id"][rows])
        hashes = [xxhash.xxh3_64_intdigest(text.encode()) for text in texts]
        if isinstance(body, Tokens):
            for number, row in enumerate(range(rows.start, rows.stop)):
                if (mask := _mask_of(body, row)) is not None:
                    learned = self.output.decoder.text(_ids_of(body, row)[mask])
                    hashes[number] = xxhash.xxh3_64_intdigest(learned.encode(), hashes[number])
        return hashes

    def _texts(self, body: Tokens | pa.Table, rows: slice) -> list[str]:
        if isinstance(body, Tokens):
            return [self.output.decoder.text(_ids_of(body, row)) for row in range(rows.start, rows.stop)]
        return list(map(_saved_text, body[rows].to_pylist()))


def _batches(body: Tokens | pa.Table) -> list[slice]:
    sizes = 4 * body.lengths if isinstance(body, Tokens) else pc.binary_length(body["text"]).to_numpy()
    return runs_of(sizes, _BATCH_BYTES)


def _is_any(ids: Ints, wanted: list[int | None]) -> Mask:
    return np.isin(ids, [each for each in wanted if each is not None])


def _ids_of(tokens: Tokens, row: int) -> Ids:
    return tokens.ids[tokens.offsets[row] : tokens.offsets[row + 1]]


def _mask_of(tokens: Tokens, row: int) -> Mask | None:
    """Return a document's loss mask, or None if all of it has loss, as in an output without a mask."""
    mask = tokens.mask_of(row)
    return None if mask is None or mask.all() else mask


def _saved_text(saved: dict[str, object]) -> str:
    """Return a saved document's text, followed by its conversation or its prompt's fields, if it has any."""
    text = str(saved.pop("text"))
    if not any(saved.values()):
        return text
    # The column of fields has a null for each field that only another source uses.
    parts = (
        {k: v for k, v in own.items() if v is not None} if isinstance(own, dict) else own for own in saved.values()
    )
    return "\n".join([text, *(own if isinstance(own, str) else orjson.dumps(own).decode() for own in parts if own)])


class Losses(NamedTuple):
    """What two different tokenizers do to a text, judged by a few probes."""

    are_lossless: bool
    commute: bool  # whether a text comes out the same in either order, so that different hashes mean different texts


def losses_of(one: Contents, other: Contents) -> Losses:
    names = pa.array(["probe"] * len(_PROBES))
    try:
        once = [side.as_other_keeps(_PROBES, names) for side in (one, other)]
        twice = [side.as_other_keeps(texts, names) for side, texts in zip((other, one), once, strict=True)]
    except RunError:  # a tokenizer that has no unknown token can't encode every probe
        return Losses(are_lossless=False, commute=False)
    return Losses(are_lossless=once[0] == once[1] == list(_PROBES), commute=twice[0] == twice[1])
