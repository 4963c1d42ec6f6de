"""Running one document step on a block: applying its outcome, and counting and timing what it did."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok import languages
from beam_tok.arrays import Mask, document_columns
from beam_tok.block import CHANGED, COLUMN_TYPES, DROPPED, EMPTY_TEXT, FIELD, LABEL, PARTS, REMOVED_BY, Block
from beam_tok.curation.columns import as_mask, is_blank
from beam_tok.curation.detectors import with_scripts
from beam_tok.curation.per_message import judge_parts
from beam_tok.curation.step import Judge, Outcome, field_column
from beam_tok.curation.steps.normalize import Normalize
from beam_tok.errors import RunError
from beam_tok.output.receipts import step_count

# Reports to the runner's counters. It takes a step's label, and the step's numbers for one block.
Meter = Callable[[str, Mapping[str, int]], None]


def unmetered(name: str, numbers: Mapping[str, int]) -> None:
    pass


class Link(NamedTuple):
    """A loaded step, ready to run."""

    label: str
    judge: Judge
    only_rewrites: bool = False  # this and `masks` are copied from the `Step`
    masks: bool = False

    def outcome(self, documents: pa.Table) -> Outcome:
        if PARTS in documents.column_names and "text" in documents.column_names:
            return judge_parts(self.judge, documents, self.label, only_rewrites=self.only_rewrites, masks=self.masks)
        return self.judge(documents)


def run_chain(block: Block, links: Sequence[Link], meter: Meter = unmetered) -> Block:
    """Run the steps in order, and remove the columns that were read only for them."""
    for link in links:
        block = run_step(block, link, meter)
    return without_fields(block)


def without_fields(block: Block) -> Block:
    """Remove the columns that were read only for the steps."""
    return block.with_table(block.table.select([n for n in block.table.column_names if not n.startswith(FIELD)]))


def with_dropped_masked(block: Block, link: Link) -> Block:
    """Apply a masking step to the documents and lines that were dropped before it, since those are saved too."""
    if not block.dropped:
        return block
    masked = []
    for dropped in (table.combine_chunks() for table in dropped_and_removed(block) if table):
        outcome = link.outcome(dropped)
        for name, values in {"text": outcome.text, PARTS: outcome.parts}.items():
            if values is not None:
                dropped = dropped.set_column(dropped.column_names.index(name), name, values)
        masked.append(dropped)
    return replace(block, dropped=tuple(masked))


def dropped_and_removed(block: Block) -> list[pa.Table | None]:
    """Return one table of a block's dropped documents and one of its removed lines, or None where there are none."""
    kinds = ([t for t in block.dropped or () if (REMOVED_BY in t.column_names) == are_lines] for are_lines in (0, 1))
    # A user's step may change the columns.
    return [pa.concat_tables(tables, promote_options="permissive") if tables else None for tables in kinds]


def _keeping_removed(block: Block, outcome: Outcome, label: str) -> Block:
    """Collect the lines that a step cuts out of the documents that it keeps, if what is dropped is to be saved."""
    if block.dropped is None or outcome.removed is None:
        return block
    lines = outcome.removed()
    documents = document_columns(block.with_column("text", lines).table)
    if not len(documents := documents.filter(~is_blank(lines) & ~outcome.dropped(len(block)))):
        return block
    return replace(
        block, dropped=(*block.dropped, documents.append_column(REMOVED_BY, pa.repeat(label, len(documents))))
    )


def without_drops(judge: Judge) -> Judge:
    """Wrap a judge so that it only rewrites and adds columns. A document that it would drop keeps its text."""

    def judge_all(documents: pa.Table) -> Outcome:
        outcome = judge(documents)
        if outcome.text is None or not (dropped := outcome.dropped(len(documents))).any():
            return replace(outcome, drops={})
        return replace(outcome, drops={}, text=pc.if_else(dropped, documents["text"].chunk(0), outcome.text))

    return judge_all


def split_judge(both: Judge, first_name: str) -> tuple[Judge, Judge]:
    """Turn the judge of two steps (see `Step.judge_with`) into one for each, to be called in turn on one block."""
    left: list[Outcome] = []

    def first(documents: pa.Table) -> Outcome:
        outcome = both(documents)
        own = replace(
            outcome, drops={name: mask for name, mask in outcome.drops.items() if name.startswith(first_name)}
        )
        stays = ~own.dropped(len(documents))
        others = {name: mask[stays] for name, mask in outcome.drops.items() if name not in own.drops}
        left.append(Outcome(others, counts=outcome.counts))
        return own

    return first, lambda documents: left.pop()


def run_step(block: Block, link: Link, meter: Meter = unmetered) -> Block:
    return step_with_outcome(block, link, meter)[0]


def step_with_outcome(block: Block, link: Link, meter: Meter = unmetered) -> tuple[Block, Outcome]:
    """Return the block after the step, with the step's counts added, and the step's outcome."""
    started = time.perf_counter()
    if block.has_text:  # a transform in a user's pipeline may have left another string type
        block = block.with_column("text", block.table["text"].cast(pa.large_string()))
    if link.label == Normalize.name:  # all text passes this step, and no earlier one sees a page without its HTML
        block = _labelled(block)
    documents = block.table.combine_chunks()
    outcome = link.outcome(documents) if len(block) else Outcome()
    _check_rows(outcome, link.label, len(block))
    result, changed = _applied(_keeping_removed(block.with_table(documents), outcome, link.label), outcome)
    drops = {name: number for (_, name), number in (result.counts - block.counts).items() if name.startswith(DROPPED)}
    numbers = {"blocks": 1, "documents_in": len(block), "documents_changed": changed, **drops, **outcome.counts}
    meter(link.label, numbers | {"milliseconds": round(1000 * (time.perf_counter() - started))})
    counted = result.counted(**{step_count(block.steps, link.label, name): n for name, n in numbers.items()})
    return replace(counted, steps=block.steps + 1), outcome


def _labelled(block: Block) -> Block:
    """Decide once which script each record's language is in, so that all later steps and counts agree."""
    names, field = block.table.column_names, field_column(languages.SCRIPT)
    if LABEL in names or (values := block.languages) is None:
        return block
    scripts = block.array(field) if field in names else None
    return block.with_column(LABEL, with_scripts(values, block.array("text"), scripts))


def _check_rows(outcome: Outcome, label: str, documents: int) -> None:
    for values in (*outcome.drops.values(), *outcome.columns.values(), outcome.text, outcome.details):
        if values is not None and len(values) != documents:
            raise RunError(
                f'The step "{label}" gave {len(values):,} values for {documents:,} documents. '
                "Give one for each, in order, and remove documents only by marking them as dropped."
            )


def _applied(block: Block, outcome: Outcome) -> tuple[Block, int]:
    """Return the block after the step, and how many texts the step changed. Dropped documents keep their old text."""
    for name, values in outcome.columns.items():
        block = _with_column(block, name, values)
    if outcome.text is None:
        return block.drop_each(outcome.drops, outcome.details), 0
    stays = ~outcome.dropped(len(block))
    is_new = stays & changed_rows(block, outcome)
    if is_new.any() and block.dropped is None:  # no old text is needed any more, so it need not be copied
        block = block.with_column("text", pa.nulls(len(block)))
    block = block.drop_each(outcome.drops, outcome.details)
    if outcome.parts is not None:
        block = block.with_column(PARTS, outcome.parts.filter(stays))
    if is_new.any():
        texts = outcome.text if stays.all() else outcome.text.take(np.flatnonzero(stays))
        block = _with_texts(block, texts, is_new[stays])
    return block.drop(is_blank(block.array("text")), EMPTY_TEXT), int(is_new.sum())


def _with_column(block: Block, name: str, values: pa.Array) -> Block:
    """Set a column. Later steps that read a field of the same name get the new values too."""
    if name == languages.COLUMN and LABEL in block.table.column_names:
        old, new = (block.without(LABEL).languages, values.cast(pa.large_string()))
        is_same = False if old is None else pc.equal(old, new).fill_null(False)
        block = block.with_column(LABEL, pc.if_else(is_same, block.array(LABEL), new))
    for kind, arrow_type in COLUMN_TYPES.items():
        if field_column(name, kind) in block.table.column_names:
            try:
                block = block.with_column(field_column(name, kind), values.cast(arrow_type))
            except pa.ArrowException as error:
                raise RunError(f'A step reads the column "{name}" as {kind}, which it is not: {error}') from None
    return block.with_column(name, values)


def changed_rows(block: Block, outcome: Outcome) -> Mask:
    """Mark the documents that an outcome rewrites. A conversation may change outside its text, as in its tools."""
    is_new = np.zeros(len(block), bool)
    for column, values in (("text", outcome.text), (PARTS, outcome.parts)):
        if values is not None:
            is_new |= _differences(block.array(column), values)
    return is_new


def _differences(old: pa.Array, new: pa.Array) -> np.ndarray:
    is_same = old.offset == new.offset and all(map(_is_same_buffer, old.buffers(), new.buffers()))
    return np.zeros(len(old), bool) if is_same else as_mask(pc.not_equal(old, new))


def _is_same_buffer(one: pa.Buffer | None, other: pa.Buffer | None) -> bool:
    return (one and one.address) == (other and other.address)


def _with_texts(block: Block, texts: pa.Array, is_new: np.ndarray) -> Block:
    """Set the new texts. A document is counted as changed only once, however many steps change it."""
    was_changed = block.values(CHANGED) if CHANGED in block.table.column_names else np.zeros(len(block), bool)
    block = block.with_column("text", texts).with_column(CHANGED, was_changed | is_new)
    return block.counted(documents_changed=(is_new & ~was_changed).sum())
