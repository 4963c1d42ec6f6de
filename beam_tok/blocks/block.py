"""The block that every step takes and returns."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from beam_tok.blocks.arrays import Ints, Mask, document_columns, to_mask
from beam_tok.blocks.reasons import UNSAVED_DROPS, USER_STEP
from beam_tok.blocks.tokens import LOSS, Tokens

# (source, name) -> number. A drop is named "dropped_" and its reason.
Counts = Counter[tuple[str, str]]
DROPPED = "dropped_"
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
PARTS = "_parts"  # the JSON of a conversation or a prompt, of which the text is only a view
FILE = "_file"  # where the document was read, if tokenizing may still find it bad
FIELD = "_where "  # prefix of the columns that hold a record's field for a step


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
    CURATED = 1  # it has passed its whole list of steps
    TOKENIZED = 2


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
    cache_name: str = ""  # names it in the cache. It is cleared when anything but its listed steps changes it
    readings: bytes = b"[]"  # which bytes of local files were read for it; stored with its curated form
    read_digest: str = ""  # of those bytes, and of all that were read for its unit before them
    position: int = 0  # how many steps of its source's list it has passed
    steps: int = 0  # how many steps have counted it, those of a user's own pipeline included
    dropped: tuple[pa.Table, ...] | None = None  # the documents dropped so far, while they are kept for saving
    texts: pa.Table | None = None  # the table as it went into tokenizing, while it is kept for saving

    @property
    def has_text(self) -> bool:
        return "text" in self.table.column_names

    @property
    def has_mask(self) -> bool:
        return LOSS in self.table.column_names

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

    def tokens(self) -> Tokens:
        return Tokens.from_arrow(self.array("input_ids"), self.array(LOSS) if self.has_mask else None)

    def with_tokens(self, tokens: Tokens) -> Self:
        block = self.without(LOSS)
        for name, values in tokens.columns().items():
            block = block.with_column(name, values)
        return block

    def without(self, *columns: str) -> Self:
        return self.with_table(self.table.drop_columns([name for name in columns if name in self.table.column_names]))

    def with_table(self, table: pa.Table) -> Self:
        return replace(self, table=table, cache_name="")

    def with_column(self, name: str, values: Any) -> Self:
        array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
        if name in self.table.column_names:
            return self.with_table(self.table.set_column(self.table.column_names.index(name), name, array))
        return self.with_table(self.table.append_column(name, array))

    def with_side_file(self, path: str, content: bytes) -> Self:
        return replace(self, side_files={**self.side_files, path: content}, cache_name="")

    def counted(self, **numbers: int) -> Self:
        """Add to the counts of the block's source."""
        return self.with_counts(Counter({(self.key.source, name): int(number) for name, number in numbers.items()}))

    def with_counts(self, added: Counts) -> Self:
        return replace(self, counts=self.counts + added, cache_name="")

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
        if self.dropped is None or reason in UNSAVED_DROPS:
            return block
        table = self.table.filter(pa.array(unwanted))
        if self.texts is not None:
            table = self.texts.take(pc.index_in(table[ROW], self.texts[ROW]))
        documents = document_columns(table)
        documents = documents.append_column(PARTS, table[PARTS]) if PARTS in table.column_names else documents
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
        return self.counted(**{DROPPED + USER_STEP: max(missing, 0)}, documents_repeated=max(-missing, 0))
