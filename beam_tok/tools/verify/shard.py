"""The checks on one shard, and the findings that all checks report.

The checks share no code with packing or with `Output`'s reading, so that a fault there can't hide itself.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from beam_tok.arrays import Ints, Mask, starts_of
from beam_tok.block import Counts, Tokens
from beam_tok.output.manifest import Packing, Shard, TokenizerInfo
from beam_tok.output.parquet import IGNORED_LABEL, ITEM_TYPES, LABELS, LOSS_MASK, OUR_COLUMNS, has_mask, own_columns
from beam_tok.output.receipts import LENGTH, WITH_LOSS
from beam_tok.tools.inspect.output import InspectedOutput

RUN_AGAIN = "Run the job again with the same command: it rewrites only what is damaged or missing."
RUN_AGAIN_FOR_TOKENIZER = (
    f"{RUN_AGAIN} It keeps your edits to the tokenizer's settings file; to undo them, remove that file first."
)
START_OVER = "Copy the output again from where it was made, or run the job again with --overwrite."
IF_IT_STAYS = "Run the job again. If a difference remains, run it with --overwrite and tokenizer.engine: reference."
MAY_READ_DIFFERENTLY = (
    "An older release made this output, and may have read the source differently. Run the job again with --overwrite."
)
MOVE_IT = "Move the files that beam-tok didn't write out of the output: a run never removes them."


@dataclass(frozen=True)
class Problem:
    path: str  # in the output
    text: str
    fix: str = RUN_AGAIN


@dataclass(frozen=True)
class Verification:
    problems: list[Problem]
    shards: int
    other_files: int  # saved documents, dropped ones and bad records
    documents: int
    tokens: int
    documents_compared: int  # with the source

    @property
    def ok(self) -> bool:
        return not self.problems


@dataclass(frozen=True)
class Contents:
    """What one file was found to hold. The counts mean something only where there is no fault."""

    faults: list[str]
    counts: Counts = field(default_factory=Counter)


def differences(found: dict[str, object], stated: dict[str, object]) -> list[str]:
    """Return a sentence for each key of `found` on which the manifest says something else."""
    return [
        f"{key} is {_shown(value)}, but the manifest says {_shown(stated.get(key))}"
        for key, value in found.items()
        if value != stated.get(key)
    ]


def _shown(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value!s:.200}"


def kept_names(output: InspectedOutput) -> list[str]:
    """Return the names that the kept columns have in the files. Each file has those of all sources."""
    fields = (field for source in output.settings.sources for field in source.keep_columns)
    names = (
        f"original_{field}" if field.lower() in OUR_COLUMNS or field.startswith("_") else field for field in fields
    )
    return list(dict.fromkeys(names))


def names_to_check(output: InspectedOutput, schema: pa.Schema) -> list[str]:
    """Return the kept columns that a file must have. A user's own pipeline may use a column and then remove it."""
    may_be_removed = output.plan and output.plan.is_users_pipeline
    return [name for name in kept_names(output) if name in schema.names or not may_be_removed]


def is_kept_type(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.int64(), pa.float64(), pa.bool_())


def value_hashes(columns: Sequence[pa.Array | pa.ChunkedArray], count: int) -> Ints:
    """Return a hash of each row's values. Unlike the values, it is small, and equals itself even for NaN."""
    if not columns:
        return np.zeros(count, np.uint64)
    rows = zip(*(column.to_pylist() for column in columns), strict=True)
    return np.fromiter((xxhash.xxh3_64_intdigest(repr(row).encode()) for row in rows), np.uint64, count)


class _Fault(Exception):
    """A fault after which the other checks would mean nothing."""


class _Documents(NamedTuple):
    ids: pa.ChunkedArray
    sources: pa.ChunkedArray
    lengths: Ints
    pieces: Ints
    first_ids: Ints
    last_ids: Ints
    with_loss: Ints
    starts_with_loss: Ints


def check_shard(file: pq.ParquetFile, shard: Shard, output: InspectedOutput) -> Contents:
    info, pack = output.manifest.tokenizer, output.manifest.pack
    if info is None:
        return Contents(["is listed as a shard, but the manifest has no tokenizer"])
    masked = output.manifest.has_loss_mask
    try:
        kept = names_to_check(output, file.schema_arrow)
        _check_schema(file.schema_arrow, kept)
        _check_mask_columns(file.schema_arrow, masked, output.manifest.has_labels)
        pieces, used, padding = _read_pieces(file, info, pack, kept)
        documents = _documents(pieces)
    except _Fault as fault:
        return Contents([str(fault)])
    counts = _counts(documents, shard.split, masked)
    found: dict[str, object] = {
        "split": shard.path.partition("/")[0],
        "rows": file.metadata.num_rows,
        "tokens": int(documents.lengths.sum()),
        "padding": padding,
        "documents": len(documents.lengths),
        "sources": sorted({source for source, _ in counts}),
        WITH_LOSS: int(documents.with_loss.sum()) if masked else None,
    }
    faults = [*_document_faults(documents, info, output), *differences(found, dict(shard))]
    if pack.strategy == "concat" and (short := int((used < pack.seq_len).sum())) > 1:
        faults.append(f"{short:,} rows are not full, though concat fills all but one")
    return Contents(faults, counts)


def _check_schema(schema: pa.Schema, kept: list[str]) -> None:
    items = {field.name: field.type.value_type for field in schema if pa.types.is_list(field.type)}
    for name, item in ITEM_TYPES.items():
        if schema.names.count(name) != 1 or items.get(name) != item:
            raise _Fault(f"has no column {name} that is a list of {item}")
    for name in kept:
        if schema.names.count(name) != 1 or not is_kept_type(items.get(name, pa.null())):
            raise _Fault(f"has no column {name} that is a list of plain values, though keep_columns names it")


def _check_mask_columns(schema: pa.Schema, masked: bool, has_labels: bool) -> None:
    if has_mask(schema) and not masked:
        raise _Fault(f"has a {LOSS_MASK}, which readers ignore at the manifest's format_version")
    own = own_columns(schema)
    for name, item, is_due in ((LOSS_MASK, "bool", masked), (LABELS, "int32", has_labels or LABELS in own)):
        if is_due and not (name in own and schema.field(name).type == pa.list_(pa.field("element", item, False))):
            raise _Fault(f"has no column {name} that is a list of {item} and can't be null")


def _read_pieces(
    file: pq.ParquetFile, info: TokenizerInfo, pack: Packing, kept: list[str]
) -> tuple[pa.Table, Ints, int]:
    """Check the rows. Return a table of their pieces, the tokens in each row, and the total padding."""
    tables, used, first_row, padding = [], [], 0, 0
    for number in range(file.num_row_groups):
        table = file.read_row_group(
            number, [*own_columns(file.schema_arrow), *kept], use_threads=False
        ).combine_chunks()
        if len(table):
            rows = _Rows(table, first_row)
            rows.check(info, pack)
            tables.append(rows.pieces())
            used.append(rows.used)
            first_row += len(table)
            padding += rows.padding
    if not tables:
        raise _Fault("has no rows")
    return pa.concat_tables(tables), np.concatenate(used), padding


class _Rows:
    """The checks on one row group."""

    def __init__(self, table: pa.Table, first_row: int) -> None:
        self._first_row = first_row
        lists = {name: table[name].chunk(0) for name in table.column_names}
        self._flat = {name: column.flatten() for name, column in lists.items()}
        for name in lists:
            if lists[name].null_count or (name in ITEM_TYPES and self._flat[name].null_count):
                raise _Fault(f"has nulls in {name}")
        self._tokens = Tokens.from_arrow(lists.pop("input_ids"))
        if has_mask(table.schema):
            lengths = lists.pop(LOSS_MASK).value_lengths().to_numpy()
            self._fail_where(lengths != self._tokens.lengths, f"has a {LOSS_MASK} that is not as long as its ids")
            self._tokens = self._tokens._replace(loss=np.asarray(self._flat.pop(LOSS_MASK)))
        self._labels = None
        if LABELS in own_columns(table.schema):
            lengths = lists.pop(LABELS).value_lengths().to_numpy()
            self._fail_where(lengths != self._tokens.lengths, f"has {LABELS} that are not as long as its ids")
            self._labels = np.asarray(self._flat.pop(LABELS))
        self._counts = lists["seq_lengths"].value_lengths().to_numpy()
        for name, column in lists.items():
            self._fail_where(
                column.value_lengths().to_numpy() != self._counts, f"doesn't have one value of {name} for each piece"
            )
        self._lengths = self._flat["seq_lengths"].to_numpy()
        self._row_of_piece = np.repeat(np.arange(len(table)), self._counts)
        self._packed_starts = starts_of(self._lengths)
        self._packed_rows = self._packed_starts[starts_of(self._counts)]
        self.used = np.diff(self._packed_rows)
        self.padding = len(self._tokens.ids) - int(self.used.sum())

    def _fail_where(self, wrong: Mask, text: str) -> None:
        if wrong.any():
            raise _Fault(f"its row {self._first_row + int(wrong.argmax())} {text}")

    def check(self, info: TokenizerInfo, pack: Packing) -> None:
        self._check_lengths(pack)
        ids, starts, loss = self._tokens
        if ids.view(np.uint32).max() >= info.vocab_size:  # seen as unsigned, a negative id is a large one
            at = int((ids.view(np.uint32) >= info.vocab_size).argmax())
            text = f"has the id {ids[at]}, but the tokenizer's ids go from 0 to {info.vocab_size - 1}"
            self._fail_where(starts[1:] > at, text)
        wrongly_padded = np.zeros(len(self.used), bool)
        for row in np.flatnonzero(self.used < self._tokens.lengths).tolist():
            wrongly_padded[row] = (ids[starts[row] + self.used[row] : starts[row + 1]] != info.pad_id).any()
        self._fail_where(wrongly_padded, f"has other ids than the pad id, {info.pad_id}, after its last piece")
        if loss is not None:
            self._fail_where(self._tokens.with_loss() > self._tokens.with_loss(self.used), "has loss on its padding")
        if self._labels is not None:
            wrong = self._labels != (ids if loss is None else np.where(loss, ids, IGNORED_LABEL))
            text = f"has {LABELS} that are not its ids with {IGNORED_LABEL} wherever the {LOSS_MASK} is false"
            self._fail_where(np.logical_or.reduceat(wrong, starts[:-1]), text)

    def _check_lengths(self, pack: Packing) -> None:
        stored = self._tokens.lengths
        self._fail_where(self._counts == 0, "has no piece")
        self._fail_where(np.bincount(self._row_of_piece, self._lengths < 1) > 0, "has a piece without ids")
        self._fail_where(self.used > stored, "has seq_lengths that add up to more than its ids")
        if pack.strategy == "none":
            self._fail_where(self._counts > 1, "has several pieces, though the strategy is none")
        elif pack.tail == "keep":
            self._fail_where(stored > pack.seq_len, f"has more than {pack.seq_len:,} ids")
        else:
            self._fail_where(stored != pack.seq_len, f"doesn't have {pack.seq_len:,} ids")
        if pack.strategy == "none" or pack.tail != "pad":
            self._fail_where(self.used < stored, "has ids that belong to no piece, though rows are not padded")

    def pieces(self) -> pa.Table:
        ids, row_starts, loss = self._tokens
        starts = self._packed_starts[:-1] + (row_starts - self._packed_rows)[self._row_of_piece]
        labels = {name: values for name, values in self._flat.items() if name != "input_ids"}
        kept = value_hashes([labels.pop(name) for name in list(labels) if name not in ITEM_TYPES], len(starts))
        ends = {"first_id": ids[starts], "last_id": ids[starts + self._lengths - 1]}
        losses = {"with_loss": self._lengths, "starts_with_loss": np.ones(len(starts), bool)}
        if loss is not None:  # the padding after a row's last piece has none
            losses = {"with_loss": np.add.reduceat(loss, starts, dtype=np.int32), "starts_with_loss": loss[starts]}
        return pa.table({**labels, "kept": kept, **ends, **losses})


def _documents(pieces: pa.Table) -> _Documents:
    """Put the pieces in order, and check that each document's pieces follow one another without a gap."""
    pieces = pieces.sort_by([("doc_indices", "ascending"), ("doc_offsets", "ascending")])
    indices, starts = pieces["doc_indices"].to_numpy(), starts_of(pieces["seq_lengths"].to_numpy())
    numbers, firsts = np.unique(indices, return_index=True)
    if numbers[0] != 0 or numbers[-1] != len(numbers) - 1:
        raise _Fault("its doc_indices don't number the documents from 0 without a gap")
    ends = np.append(firsts[1:], len(pieces))
    ids, sources = pieces["doc_ids"], pieces["sources"]
    misplaced = pieces["doc_offsets"].to_numpy() != starts[:-1] - starts[firsts][indices]
    relabelled = pc.or_(*(pc.not_equal(labels, labels.take(firsts[indices])) for labels in (ids, sources)))
    kept = pieces["kept"].to_numpy()
    for wrong, text in (
        (misplaced, "has doc_offsets that leave a gap or overlap"),
        (relabelled.to_numpy(), "has pieces that differ in id or source"),
        (kept != kept[firsts][indices], "has pieces that differ in a kept column"),
    ):
        if wrong.any():
            raise _Fault(f'document "{ids[int(wrong.argmax())]!s:.200}" {text}')
    return _Documents(
        ids=ids.take(firsts),
        sources=sources.take(firsts),
        lengths=starts[ends] - starts[firsts],
        pieces=ends - firsts,
        first_ids=pieces["first_id"].to_numpy()[firsts],
        last_ids=pieces["last_id"].to_numpy()[ends - 1],
        with_loss=np.add.reduceat(pieces["with_loss"].to_numpy(), firsts, dtype=np.int64),
        starts_with_loss=pieces["starts_with_loss"].to_numpy()[firsts],
    )


def _document_faults(documents: _Documents, info: TokenizerInfo, output: InspectedOutput) -> Iterator[str]:
    pack, max_tokens = output.manifest.pack, output.settings.tokenizer.max_tokens
    masking = [name for name, source in output.manifest.sources.items() if source.masks_loss]
    is_plain = ~pc.is_in(documents.sources, pa.array(masking, pa.string())).to_numpy()
    is_masked = documents.with_loss < documents.lengths
    rules: dict[str, Mask] = {
        "has ids without loss, though its source has no loss mask": is_masked & is_plain,
        "has no token with loss": is_masked & (documents.with_loss <= documents.starts_with_loss),
    }
    # A conversation has the ends that its template gives it.
    if info.bos_id is not None:
        rules[f"doesn't start with BOS ({info.bos_id})"] = is_plain & (documents.first_ids != info.bos_id)
    if info.eos_id is not None and not output.manifest.inherits_cut_documents:
        without_end = is_plain & (documents.last_ids != info.eos_id)
        without_end[-1] &= not output.manifest.may_hold_cut_documents  # `tail: drop` can cut only a shard's last
        rules[f"doesn't end with EOS ({info.eos_id})"] = without_end
    if max_tokens:
        rules[f"is longer than max_tokens ({max_tokens:,})"] = documents.lengths > max_tokens
    if pack.strategy != "concat":
        fits = (documents.lengths <= pack.seq_len) | (pack.strategy == "none")
        rules[f"is cut, though it fits a row and the strategy is {pack.strategy}"] = fits & (documents.pieces > 1)
    for text, wrong in rules.items():
        if count := int(wrong.sum()):
            others = f", like {count - 1:,} more" if count > 1 else ""
            yield f'document "{documents.ids[int(wrong.argmax())]!s:.200}" {text}{others}'


def _counts(documents: _Documents, split: str, masked: bool) -> Counts:
    """Count a shard's documents and tokens, under the names that receipts use."""
    counts: Counts = Counter()
    for source in documents.sources.unique().to_pylist():
        own = pc.equal(documents.sources, source).to_numpy()
        lengths = documents.lengths[own]
        counts[source, "documents_written"] = len(lengths)
        counts[source, "documents_cut"] = int((documents.pieces[own] > 1).sum())
        counts[source, "tokens"] = counts[source, f"{split}_tokens"] = int(lengths.sum())
        if masked:
            counts[source, WITH_LOSS] = int(documents.with_loss[own].sum())
        for power, number in enumerate(np.bincount(np.log2(lengths).astype(int)).tolist()):
            counts[source, f"{LENGTH}{2**power}"] = number
    return counts
