"""The data that flows through a run: units of input, blocks of documents, token ids, and the shared drop reasons."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from beam_tok.arrays import Ids, Ints, Mask, document_columns, pooled, starts_of, to_mask
from beam_tok.errors import RunError

UNMEASURED = "unmeasured"  # the version of a file from a long list. Its size is a guess until a worker looks it up


class Members(NamedTuple):
    """Says which of an archive's members are read. It is stored in the plan, like the list of a folder's files."""

    extensions: tuple[str, ...]
    exclude: tuple[str, ...]
    kind: str | None = None  # the main kind of member, if no setting chooses one
    opens_archives: bool = False  # whether archives inside the archive are opened
    has_samples: bool = False  # as in WebDataset, where a .json holds the fields of the .txt beside it


class Within(NamedTuple):
    """Says where in an archive a member is."""

    archive: "File"  # the outermost archive
    number: int  # tells apart members of the same name


class File(NamedTuple):
    """An input file, or a member of an archive."""

    path: str
    name: str  # relative to the path that the source gives
    size: int
    version: str  # changes when the content does
    format: str
    compression: str
    download: bool = False  # True if it can't be read in ranges, or its listed size can't be trusted
    members: Members | None = None  # set for an archive
    within: Within | None = None  # set for a member; a plan lists only the archives


class Span(NamedTuple):
    """A range of a file's bytes. The lines or row groups that start in the range belong to it."""

    file: File
    start: int = 0
    end: int | None = None


@dataclass(frozen=True)
class Unit:
    """The input that one worker reads as one task. Units are numbered in the order of the source's files."""

    source: str
    number: int
    spans: tuple[Span, ...]
    size: int  # estimated bytes of text
    first_fingerprint: str = ""  # its original fingerprint, if its files have been moved since

    @property
    def name(self) -> str:
        """The unit's name, which starts the names of its blocks."""
        return f"{self.source}-{self.number:05}"


LOSS = "_loss_mask"  # the column beside `input_ids`; the underscore keeps it apart from users' columns


class Tokens(NamedTuple):
    """The ids of many documents, end to end. Document n is ids[offsets[n]:offsets[n + 1]]."""

    ids: Ids
    offsets: NDArray[np.int64]
    loss: Mask | None = None  # for each id, whether the model learns from it. None means that all ids have loss

    @classmethod
    def from_lengths(cls, ids: Ids, lengths: Ints | Sequence[int]) -> "Tokens":
        return cls(ids, starts_of(lengths))

    @classmethod
    def join(cls, documents: Sequence[Ints], id_type: type = np.int32) -> "Tokens":
        offsets = starts_of([len(document) for document in documents])
        ids = pooled(int(offsets[-1]), id_type)
        return cls(np.concatenate([ids[:0], *documents], out=ids, casting="unsafe"), offsets)

    @classmethod
    def concatenate(cls, batches: Sequence["Tokens"]) -> "Tokens":
        """Join batches of documents. Either all of them have a loss mask, or none has."""
        masks = [batch.loss for batch in batches if batch.loss is not None]
        offsets = starts_of(np.concatenate([batch.lengths for batch in batches]))
        return cls(np.concatenate([batch.ids for batch in batches]), offsets, np.concatenate(masks) if masks else None)

    @classmethod
    def from_arrow(cls, lists: pa.Array, masks: pa.Array | None = None) -> "Tokens":
        # A slice's `.values` starts where its parent does; `flatten` starts at the slice.
        offsets = np.asarray(lists.offsets, dtype=np.int64) if len(lists) else np.zeros(1, np.int64)
        if masks is not None and not np.array_equal(masks.value_lengths(), np.diff(offsets)):
            raise RunError(
                "A loss mask is not as long as its input_ids. "
                f"A step that changes input_ids must change the column {LOSS} alike."
            )
        loss = None if masks is None else np.asarray(masks.flatten(), bool)
        return cls(np.asarray(lists.flatten()), offsets - offsets[0], loss)

    def to_arrow(self) -> pa.Array:
        return pa.LargeListArray.from_arrays(pa.array(self.offsets), pa.array(self.ids))

    def masks_to_arrow(self) -> pa.Array:
        loss = np.ones(len(self.ids), bool) if self.loss is None else self.loss
        return pa.LargeListArray.from_arrays(pa.array(self.offsets), pa.array(loss))

    def columns(self) -> dict[str, pa.Array]:
        """Return the columns in which a block holds these tokens."""
        return ({} if self.loss is None else {LOSS: self.masks_to_arrow()}) | {"input_ids": self.to_arrow()}

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def take(self, rows: Ints) -> "Tokens":
        return self.stretches(self.offsets[rows], self.lengths[rows])

    def stretches(self, starts: Ints, lengths: Ints) -> "Tokens":
        """Return the given ranges of the ids, each as a document of its own."""
        loss = None if self.loss is None else _stretches(self.loss.view(np.uint8), starts, lengths).view(bool)
        return Tokens(_stretches(self.ids, starts, lengths), starts_of(lengths), loss)

    def split(self) -> list[Ids]:
        return [self.ids[start:end] for start, end in pairwise(self.offsets.tolist())]

    def mask_of(self, row: int) -> Mask | None:
        return None if self.loss is None else self.loss[self.offsets.item(row) : self.offsets.item(row + 1)]

    def with_loss(self, first: Ints | None = None) -> Ints:
        """Count each document's ids that have loss. With `first`, count only among that many of its first ids."""
        lengths = self.lengths if first is None else first
        if self.loss is None:
            return lengths
        edges = np.flatnonzero(np.diff(self.loss, prepend=False, append=False))
        # Sum over the runs of the mask, which are few. A running sum over the ids would take eight bytes for each id.
        sums = np.cumsum(np.diff(edges, prepend=edges[:1]) * (np.arange(len(edges)) % 2))
        bounds = np.stack([self.offsets[:-1], self.offsets[:-1] + lengths])
        before, after = np.rint(np.interp(bounds, edges, sums)) if len(edges) else np.zeros_like(bounds)
        return np.asarray(after - before, np.int64)

    def is_learnable(self) -> Mask:
        """Mark the documents that a model can learn from.

        A masked document needs loss on an id after its first, because nothing predicts the first id.
        """
        lengths = self.lengths
        learned = self.with_loss(lengths)
        return np.asarray((learned == lengths) | (learned > self.with_loss(np.minimum(lengths, 1))))


def _stretches(values: NDArray[Any], starts: Ints, lengths: Ints) -> NDArray[Any]:
    """Concatenate ranges of an array. It copies whole ranges, where Arrow's `take` would copy value by value."""
    views = pa.LargeListViewArray.from_arrays(starts, lengths.astype(np.int64, copy=False), pa.array(values))
    return np.asarray(views.flatten())


def smallest_id_type(vocab_size: int) -> type:
    return np.uint16 if vocab_size <= 2**16 else np.int32


def take_rows(table: pa.Table, rows: Ints) -> pa.Table:
    """Return these rows of a table. For token ids, it is faster than `Table.take`."""
    if np.array_equal(rows, np.arange(len(table))):
        return table.combine_chunks()
    if "input_ids" not in table.column_names:
        return table.take(rows)
    masks = table[LOSS].combine_chunks() if LOSS in table.column_names else None
    columns = Tokens.from_arrow(table["input_ids"].combine_chunks(), masks).take(rows).columns()
    taken = table.drop_columns(list(columns)).take(rows)
    for place, name in enumerate(table.column_names):
        taken = taken.add_column(place, name, columns[name]) if name in columns else taken
    return taken


NOT_SAMPLED, NOT_IN_MIX = "not_sampled", "not_in_mix"
TRAINED_EARLIER, HELD_OUT_EARLIER = "trained_earlier", "held_out_earlier"
EMPTY_TEXT, TOO_SHORT, TOO_LONG, LANGUAGE = "empty_text", "too_short", "too_long", "language"
DUPLICATE, NEAR_DUPLICATE = "duplicate", "near_duplicate"
USER_STEP = "user_step"
NO_TOKENS, TOO_MANY_TOKENS, NO_LOSS = "no_tokens", "too_many_tokens", "no_loss"
TAIL = "tail"
TEMPLATE_OMITS = "template_omits"
WHERE = "where_"  # followed by the column
CONTAMINATED = "contaminated_"  # followed by the benchmark

BY_MIX = (TRAINED_EARLIER, HELD_OUT_EARLIER, NOT_IN_MIX)
LEFT_OUT = (*BY_MIX, NOT_SAMPLED)  # left out on purpose; nothing is wrong with these documents
BY_TOKENIZING = (NO_TOKENS, TOO_MANY_TOKENS, NO_LOSS)
UNSAVED_DROPS = (*LEFT_OUT, *BY_TOKENIZING)  # these documents are not saved, even with save_dropped
BAD_RECORD_REASONS = frozenset(
    {
        *("invalid_json", "invalid_quotes", "invalid_record", "invalid_utf8", "missing_field", "not_an_object"),
        *("binary_text", "repeated_header", "too_deep", "too_large", "wrong_cell_count", "wrong_digest", "wrong_type"),
        *("bad_messages", "control_token", "nothing_to_learn", "template_rejects", "unencodable", "unsure_mask"),
        TEMPLATE_OMITS,
    }
)
_NO_DOCUMENT_STARTS = ("binary_file", "member_", "warc_", "http_", "not_html", "not_text", "page_too_large")


def means_no_document(reason: str) -> bool:
    """Return whether a drop reason stands for a valid record that holds no document, such as a crawler's request."""
    return reason.startswith(_NO_DOCUMENT_STARTS)


# Numbers by (source, name). The name for a drop is "dropped_" followed by its reason.
Counts = Counter[tuple[str, str]]
DROPPED = "dropped_"
BY_LANGUAGE = "language "  # starts the name of a count for one language. The label, a tab and the usual name follow
_MOST_LANGUAGES = 5000  # GlotLID has about 2,100. A column with more values in one block holds something else
DETAIL = "reason_detail"  # a column of saved dropped documents: what the step matched or measured
REMOVED_BY = "_removed_by"  # marks a table in `Block.dropped` that holds removed lines, and names their step
KEEPER = "duplicate_of"  # a column of saved duplicates: the id of the document that dedup kept

SPLITS = ("train", "validation")
COLUMN_TYPES = {"string": pa.large_string(), "int": pa.int64(), "float": pa.float64(), "bool": pa.bool_()}

# Columns that steps leave for later ones. They never reach the output.
ROW = "_row"  # the document's index in its block, when the block was read
PLACE = "_place"  # a number made from its file and position, which is the key for seeded random choices
SIZE = "_size"  # bytes of text
VALIDATION = "_validation"  # whether the document belongs to the validation split
REPEATS = "_repeats"  # how many copies the step `repeat` asks for; null means one
EARLIER = "_earlier"  # whether the outputs in `mix.after` trained on it or held it out
COPIES = "_copies"  # how many copies of the document are written
CHANGED = "_changed"  # whether a step has changed its text
PARTS = "_parts"  # the JSON of a conversation or a prompt; `text` is then these parts joined
FILE = "_file"  # the file that the document came from, for errors that tokenizing may raise
FIELD = "_where "  # prefix of the columns that hold a record's field for a step
LABEL = "_language"  # the column `language` with each document's script added. It outlasts the fields that steps read


class BlockKey(NamedTuple):
    source: str
    unit: int
    part: int

    @property
    def name(self) -> str:
        return f"{self.source}-{self.unit:05}-{self.part:03}"


class Reached(IntEnum):
    """How far through the run a block has come."""

    READ = 0
    CURATED = 1  # it has passed its whole list of steps
    TOKENIZED = 2


@dataclass(frozen=True)
class Block:
    """A table of documents or packed rows, with the counts so far. It depends only on the input and the config."""

    key: BlockKey
    table: pa.Table
    counts: Counts = field(default_factory=Counter)
    last: bool = True  # whether it is the last block of its unit
    made_from: str = ""  # the fingerprint of its unit
    side_files: Mapping[str, bytes] = field(default_factory=dict)  # by path in the output; written with the shard
    reached: Reached = Reached.READ
    as_read: str = ""  # a digest of its documents as they were read, to detect a change by a user's transform
    cache_name: str = ""  # its cache key, which is cleared when anything but its listed steps changes the block
    readings: bytes = b"[]"  # which bytes of local files were read for it, as JSON; stored in its cache entry
    read_digest: str = ""  # a digest of those bytes, and of all that were read earlier for its unit
    position: int = 0  # how many steps of its source's list it has passed
    steps: int = 0  # how many steps have counted it, those of a user's own pipeline included
    dropped: tuple[pa.Table, ...] | None = None  # the documents and lines dropped so far; None if they aren't saved
    texts: pa.Table | None = None  # the table before tokenizing, if documents are to be saved

    @property
    def has_text(self) -> bool:
        return "text" in self.table.column_names

    @property
    def has_mask(self) -> bool:
        return LOSS in self.table.column_names

    @property
    def in_validation(self) -> Mask:
        """Which documents are in the validation split. Before the split step, only stored tokens can be."""
        return self.values(VALIDATION) if VALIDATION in self.table.column_names else np.zeros(len(self), bool)

    @property
    def text_sizes(self) -> Ints:
        return pc.binary_length(self.array("text")).to_numpy() if self.has_text else self.values(SIZE)

    @property
    def languages(self) -> pa.Array | None:
        """Each document's language, if a step adds or reads the column `language`, or the source keeps it."""
        for column in (LABEL, f"{FIELD}{LANGUAGE} string", LANGUAGE):
            if column in self.table.column_names and self.table[column].type in (pa.string(), pa.large_string()):
                return self.array(column).cast(pa.large_string())
        return None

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

    def counts_by_language(self, by_document: Mapping[str, NDArray[Any]]) -> Counts:
        """Sum each array, which has a number for each document, by language. Documents without one are left out."""
        counts: Counts = Counter()
        if (languages := self.languages) is None:
            return counts
        encoded = languages.dictionary_encode()
        if len(labels := encoded.dictionary.to_pylist()) > _MOST_LANGUAGES:
            return counts
        which = encoded.indices.fill_null(len(labels)).to_numpy()
        for name, values in by_document.items():
            sums = np.bincount(which, values, len(labels))[: len(labels)]
            for index in np.flatnonzero(sums).tolist():
                counts[self.key.source, f"{BY_LANGUAGE}{labels[index]}\t{name}"] = int(sums[index])
        return counts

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
        # `take` copies long texts faster than `filter`, which grows its buffer as it goes.
        return block if block is self else block.with_table(self.table.take(np.flatnonzero(stays)))

    def _noting_drop(self, unwanted: Mask, reason: str, details: pa.Array | None) -> Self:
        block = self.counted(**{DROPPED + reason: int(unwanted.sum())})
        # A language's documents count as read when a step drops them or they have passed all steps, since a step may
        # change their language.
        names = [DROPPED + reason, *["documents_read"] * (self.reached < Reached.CURATED)]
        if by_language := self.counts_by_language(dict.fromkeys(names, unwanted)):
            block = block.with_counts(by_language)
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
        """Count the documents that a user's transform removed or added without counting them."""
        if not self.counts:  # a shuffled block has no counts; its documents were counted where they were read
            return self
        expected = 0
        for (_, name), number in self.counts.items():
            if name in ("documents_read", "documents_repeated"):
                expected += number
            elif name.startswith(DROPPED):
                expected -= number
        missing = expected - len(self)
        return self.counted(**{DROPPED + USER_STEP: max(missing, 0)}, documents_repeated=max(-missing, 0))
