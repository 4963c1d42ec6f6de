"""The unit of work, and the block that every step takes and returns."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from beam_tok.errors import RunError

Ints = NDArray[np.integer[Any]]
Ids = NDArray[np.int32]
Mask = NDArray[np.bool_]

# (source, name) -> number. A drop is named "dropped_" and its reason.
Counts = Counter[tuple[str, str]]
DROPPED = "dropped_"
NOT_SAMPLED, NOT_IN_MIX, NO_TOKENS = "not_sampled", "not_in_mix", "no_tokens"  # these are not saved as dropped
DETAIL = "reason_detail"  # beside a saved document's reason: what it matched or measured
KEEPER = "duplicate_of"  # beside a saved copy: the id of the document that dedup kept

SPLITS = ("train", "validation")
COLUMN_TYPES = {"string": pa.large_string(), "int": pa.int64(), "float": pa.float64(), "bool": pa.bool_()}

# Columns that steps leave for later ones. They never reach the output.
ROW = "_row"  # the document's number in its block as read
PLACE = "_place"  # a number for its file and position; seeded choices draw on it
SIZE = "_size"  # bytes of text
VALIDATION = "_validation"  # whether the document belongs to the validation split
COPIES = "_copies"  # how often the mix wants the document
CHANGED = "_changed"  # whether a step has changed its text
FIELD = "_where "  # prefix of the columns that hold a record's field for a step


class File(NamedTuple):
    path: str
    name: str  # relative to the path that the source gives
    size: int
    version: str  # changes when the content does
    format: str
    compression: str
    download: bool = False  # it can't be read in ranges, or its listed size can't be trusted


class Span(NamedTuple):
    """A range of a file's bytes. It owns the lines or row groups that start in it."""

    file: File
    start: int = 0
    end: int | None = None


@dataclass(frozen=True)
class Unit:
    """The work that one worker reads in one go. Numbers follow the order of the source's files."""

    source: str
    number: int
    spans: tuple[Span, ...]
    size: int  # estimated bytes of text

    @property
    def name(self) -> str:
        """Its blocks' names start with it."""
        return f"{self.source}-{self.number:05}"


class BlockKey(NamedTuple):
    source: str
    unit: int
    part: int

    @property
    def name(self) -> str:
        return f"{self.source}-{self.unit:05}-{self.part:03}"


class Reached(IntEnum):
    """How far a block has come."""

    READ = 0
    CURATED = 1
    CHOSEN = 2  # the decisions over the whole corpus are applied
    TOKENIZED = 3


@dataclass(frozen=True)
class Block:
    """Documents or packed rows, with the counts so far. Its content depends on the input and the config alone."""

    key: BlockKey
    table: pa.Table
    counts: Counts = field(default_factory=Counter)
    last: bool = True  # of its unit
    made_from: str = ""  # fingerprint of its unit
    side_files: Mapping[str, bytes] = field(default_factory=dict)  # by path in the output; written with the shard
    reached: Reached = Reached.READ
    as_read: str = ""  # a digest of its documents, where a user's step must not change them yet
    stage: str = ""  # the name under which its curated form is stored, for as long as it is as it was read
    steps: int = 0  # how many document steps it has passed
    dropped: tuple[pa.Table, ...] | None = None  # the documents dropped so far, while they are kept for saving
    texts: pa.Table | None = None  # the table as it went into tokenizing, while it is kept for saving

    @property
    def has_text(self) -> bool:
        return "text" in self.table.column_names

    @property
    def in_validation(self) -> Mask:
        """Until the split is chosen, this marks only the stored tokens that come from a validation split."""
        return self.values(VALIDATION) if VALIDATION in self.table.column_names else np.zeros(len(self), bool)

    @property
    def text_sizes(self) -> Ints:
        return pc.binary_length(self.array("text")).to_numpy() if self.has_text else self.values(SIZE)

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def array(self, column: str) -> pa.Array:
        chunks = self.table[column]
        return chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()

    def values(self, column: str) -> NDArray[Any]:
        return np.asarray(self.array(column).to_numpy(zero_copy_only=False))

    def tokens(self) -> "Tokens":
        return Tokens.from_arrow(self.array("input_ids"))

    def with_table(self, table: pa.Table) -> Self:
        return replace(self, table=table, stage="")

    def with_column(self, name: str, values: Any) -> Self:
        array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
        if name in self.table.column_names:
            return self.with_table(self.table.set_column(self.table.column_names.index(name), name, array))
        return self.with_table(self.table.append_column(name, array))

    def with_side_file(self, path: str, content: bytes) -> Self:
        return replace(self, side_files={**self.side_files, path: content}, stage="")

    def counted(self, **numbers: int) -> Self:
        """Add to the counts of the block's source."""
        return self.with_counts(Counter({(self.key.source, name): int(number) for name, number in numbers.items()}))

    def with_counts(self, added: Counts) -> Self:
        return replace(self, counts=self.counts + added, stage="")

    def drop(self, unwanted: Mask | pa.Array | pa.ChunkedArray, reason: str) -> Self:
        """Remove the marked documents, and count them under `reason`. In an Arrow mask, a null marks none."""
        return self.drop_each({reason: to_mask(unwanted, len(self))})

    def drop_each(self, drops: Mapping[str, Mask], details: pa.Array | None = None) -> Self:
        """Remove each document under the first reason that marks it."""
        block, stays = self, np.ones(len(self), bool)
        for reason, marked in drops.items():
            if (unwanted := marked & stays).any():
                block = block._noting_drop(unwanted, reason, details)
                stays &= ~unwanted
        return block if block is self else block.with_table(self.table.filter(pa.array(stays)))

    def _noting_drop(self, unwanted: Mask, reason: str, details: pa.Array | None) -> Self:
        block = self.counted(**{DROPPED + reason: int(unwanted.sum())})
        if self.dropped is None or reason in (NOT_SAMPLED, NOT_IN_MIX, NO_TOKENS):
            return block
        table = self.table.filter(pa.array(unwanted))
        if self.texts is not None:
            table = self.texts.take(pc.index_in(table[ROW], self.texts[ROW]))
        documents = document_columns(table)
        own = pa.nulls(len(documents), pa.string()) if details is None else details.filter(unwanted).cast(pa.string())
        saved = documents.append_column(DETAIL, own).append_column("reason", pa.repeat(reason, len(documents)))
        return replace(block, dropped=(*self.dropped, saved))

    def reconciled(self) -> Self:
        """Count the documents that a user's step removed or added without saying so."""
        if not self.counts:  # a regrouped block: its documents were counted where they were read
            return self
        expected = 0
        for (_, name), number in self.counts.items():
            if name in ("documents_read", "documents_repeated"):
                expected += number
            elif name.startswith(DROPPED):
                expected -= number
        missing = expected - len(self)
        return self.counted(dropped_user_step=max(missing, 0), documents_repeated=max(-missing, 0))


class Tokens(NamedTuple):
    """The ids of many documents, end to end. Document n is ids[offsets[n]:offsets[n + 1]]."""

    ids: Ids
    offsets: NDArray[np.int64]

    @classmethod
    def from_lengths(cls, ids: Ids, lengths: Ints | Sequence[int]) -> "Tokens":
        return cls(ids, starts_of(lengths))

    @classmethod
    def join(cls, documents: Sequence[Ints], id_type: type = np.int32) -> "Tokens":
        offsets = starts_of([len(document) for document in documents])
        ids = pooled(int(offsets[-1]), id_type)
        return cls(np.concatenate([ids[:0], *documents], out=ids, casting="unsafe"), offsets)

    @classmethod
    def from_arrow(cls, lists: pa.Array) -> "Tokens":
        # A slice's `.values` starts where its parent does; `flatten` starts at the slice.
        offsets = np.asarray(lists.offsets, dtype=np.int64) if len(lists) else np.zeros(1, np.int64)
        return cls(np.asarray(lists.flatten()), offsets - offsets[0])

    def to_arrow(self) -> pa.Array:
        return pa.LargeListArray.from_arrays(pa.array(self.offsets), pa.array(self.ids))

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def take(self, rows: Ints) -> "Tokens":
        """Arrow's `take` would copy id by id."""
        lengths = self.lengths[rows]
        views = pa.LargeListViewArray.from_arrays(self.offsets[rows], lengths, pa.array(self.ids))
        return Tokens.from_lengths(np.asarray(views.flatten()), lengths)

    def split(self) -> list[Ids]:
        return [self.ids[start:end] for start, end in pairwise(self.offsets.tolist())]


def to_mask(flags: Any, length: int) -> Mask:
    """From Arrow's, NumPy's or a list's truth values."""
    if isinstance(flags, pa.Array | pa.ChunkedArray) and pa.types.is_boolean(flags.type):
        flags = flags.fill_null(False).to_numpy(zero_copy_only=False)
    mask = np.asarray(flags)
    if mask.shape != (length,) or (length and mask.dtype != bool):
        raise RunError(
            f"A mask must hold True or False for each of the {length:,} documents, "
            f"but this one has {mask.size:,} values of type {mask.dtype}."
        )
    return mask.astype(bool, copy=False)


def pooled(count: int, dtype: type) -> NDArray[Any]:
    """Like `np.empty`. Arrow's pool keeps what the last block freed, while fresh pages cost a tenth of a run."""
    return np.frombuffer(pa.allocate_buffer(count * np.dtype(dtype).itemsize), dtype)


def starts_of(lengths: Ints | Sequence[int]) -> NDArray[np.int64]:
    """Where items of these lengths start when laid end to end, followed by where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def runs_of(lengths: Ints, most: int) -> list[slice]:
    """Cut items into consecutive runs whose lengths add up to `most` or less. A longer item is a run alone."""
    starts = starts_of(lengths)
    runs, first = [], 0
    while first < len(lengths):
        end = max(first + 1, int(np.searchsorted(starts, starts[first] + most, side="right")) - 1)
        runs.append(slice(first, end))
        first = end
    return runs


def document_columns(table: pa.Table) -> pa.Table:
    """The table without the columns that only steps use."""
    return table.select([name for name in table.column_names if not name.startswith("_")])


def grouped(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct key, with the indices at which it stands."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


def smallest_id_type(vocab_size: int) -> type:
    return np.uint16 if vocab_size <= 2**16 else np.int32


def take_rows(table: pa.Table, rows: Ints) -> pa.Table:
    if np.array_equal(rows, np.arange(len(table))):
        return table.combine_chunks()
    if "input_ids" not in table.column_names:
        return table.take(rows)
    ids = Tokens.from_arrow(table["input_ids"].combine_chunks()).take(rows).to_arrow()
    place = table.column_names.index("input_ids")
    return table.remove_column(place).take(rows).add_column(place, "input_ids", ids)


def ipc_buffer(table: pa.Table, compression: str | None = None) -> pa.Buffer:
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue()


def to_ipc(table: pa.Table) -> bytes:
    """A pickled slice would carry its parent's whole buffer; this holds only the table's own rows."""
    return bytes(ipc_buffer(table).to_pybytes())


def from_ipc(content: bytes | memoryview) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()
