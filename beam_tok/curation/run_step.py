"""Running document steps over a block, counting what they do, and applying their changes to each message or field."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.arrays import Ints, Mask
from beam_tok.block import CHANGED, COLUMN_TYPES, DROPPED, EMPTY_TEXT, FIELD, PARTS, Block
from beam_tok.curation.columns import as_mask, is_blank, texts_of
from beam_tok.curation.step import Judge, Outcome, field_column
from beam_tok.errors import RunError
from beam_tok.output.receipts import step_count
from beam_tok.tokens.chat.texts import SEPARATOR, AllTexts, Parts, joined, parts_in


def judge_parts(judge: Judge, documents: pa.Table, label: str, *, only_rewrites: bool, masks: bool) -> Outcome:
    """A step judges each whole text. Where it changes one, it is then given each part on its own.

    A step that masks is given every string, also those that are no part of the joined text, such as names and tools.
    """
    if only_rewrites:
        rows = np.arange(len(documents))
        views = [AllTexts(each) if masks else each for each in parts_in(documents[PARTS])]
        outcome, texts, _ = _on_each_part(judge, documents, rows, views)
        return _with_parts(Outcome(counts=outcome.counts), documents, rows, views, texts)
    outcome = judge(documents)
    if outcome.text is None or len(outcome.text) != len(documents):
        return outcome
    is_new = as_mask(pc.not_equal(texts_of(documents), outcome.text)) & ~_dropped(outcome, len(documents))
    rows = np.flatnonzero(is_new & as_mask(pc.greater(pc.binary_length(outcome.text), 0)))  # the chain drops the blank
    if not len(rows):
        return outcome
    wholes = parts_in(documents[PARTS].take(rows))
    _, texts, refused = _on_each_part(judge, documents, rows, wholes)
    for number, (row, whole) in enumerate(zip(rows.tolist(), wholes, strict=True)):
        wanted = outcome.text[row].as_py()
        is_unsure = refused[number] or texts[number] == whole.texts()
        if is_unsure and joined(whole.with_texts(texts[number])) != wanted:
            if (by_lines := _cut_alike(wanted, whole.texts())) is None:
                raise RunError(
                    f'The step "{label}" changes document "{documents["id"][row]!s:.200}", but given its messages or '
                    "fields one by one, it drops one or changes none. Filter in one step and rewrite in another, "
                    "with a rewrite that works on each message; or give the source a curate without this step."
                )
            texts[number] = by_lines
    return _with_parts(outcome, documents, rows, wholes, texts)


def _dropped(outcome: Outcome, count: int) -> Mask:
    return np.asarray(np.logical_or.reduce([np.zeros(count, bool), *outcome.drops.values()]))


def _on_each_part(
    judge: Judge, documents: pa.Table, rows: Ints, wholes: Sequence[Parts | AllTexts]
) -> tuple[Outcome, list[list[str]], Mask]:
    """Also each document's new texts, and whether the step dropped one of them. Empty ones stay as they are."""
    old = [whole.texts() for whole in wholes]
    owners = np.array([number for number, own in enumerate(old) for text in own if text], np.int64)
    flat = pa.array([text for own in old for text in own if text], pa.large_string())
    table = documents.drop_columns(["text", PARTS]).take(rows[owners]).append_column("text", flat)
    outcome = judge(table.combine_chunks()) if len(table) else Outcome()
    refused = np.isin(np.arange(len(wholes)), owners[_dropped(outcome, len(table))])
    if outcome.text is None:
        return outcome, old, refused
    new = iter(outcome.text.to_pylist())
    return outcome, [[text and next(new) for text in own] for own in old], refused


def _cut_alike(text: str, old: list[str]) -> list[str] | None:
    """The parts of a text that has been changed only within its lines."""
    lines, before = text.split("\n"), SEPARATOR.join(filter(None, old)).split("\n")
    if list(map(bool, lines)) != list(map(bool, before)):
        return None
    rest = iter(lines)
    # Each part is followed by the separator's empty line.
    return [own and "\n".join(list(itertools.islice(rest, own.count("\n") + 2))[: own.count("\n") + 1]) for own in old]


def _with_parts(
    outcome: Outcome, documents: pa.Table, rows: Ints, wholes: Sequence[Parts | AllTexts], texts: list[list[str]]
) -> Outcome:
    changed = [whole.with_texts(own) for whole, own in zip(wholes, texts, strict=True)]
    marked = pa.array(np.isin(np.arange(len(documents)), rows))

    def replaced(column: pa.Array, values: list[str] | list[bytes]) -> pa.Array:
        return pc.replace_with_mask(column.cast(pa.large_string()), marked, pa.array(values, pa.large_string()))

    text = replaced(texts_of(documents) if outcome.text is None else outcome.text, list(map(joined, changed)))
    parts = replaced(documents[PARTS].chunk(0), [each.to_json() for each in changed])
    return replace(outcome, text=text, parts=parts)


# Takes what has just been done, for the runner's counters: a name, and numbers under it.
Meter = Callable[[str, Mapping[str, int]], None]


def unmetered(name: str, numbers: Mapping[str, int]) -> None:
    pass


class Link(NamedTuple):
    """A step that is ready to run."""

    label: str
    judge: Judge
    only_rewrites: bool = False  # see Step
    masks: bool = False

    def outcome(self, documents: pa.Table) -> Outcome:
        if PARTS in documents.column_names and "text" in documents.column_names:
            return judge_parts(self.judge, documents, self.label, only_rewrites=self.only_rewrites, masks=self.masks)
        return self.judge(documents)


def run_chain(block: Block, links: Sequence[Link], meter: Meter = unmetered) -> Block:
    for link in links:
        block = run_step(block, link, meter)
    return without_fields(block)


def without_fields(block: Block) -> Block:
    """Remove the columns that were read only for the steps."""
    return block.with_table(block.table.select([n for n in block.table.column_names if not n.startswith(FIELD)]))


def with_dropped_masked(block: Block, link: Link) -> Block:
    """Apply a masking step to the documents that were dropped so far, since they are saved."""
    if not block.dropped:
        return block
    dropped = pa.concat_tables(block.dropped, promote_options="permissive").combine_chunks()
    outcome = link.outcome(dropped)
    for name, values in {"text": outcome.text, PARTS: outcome.parts}.items():
        if values is not None:
            dropped = dropped.set_column(dropped.column_names.index(name), name, values)
    return replace(block, dropped=(dropped,))


def run_step(block: Block, link: Link, meter: Meter = unmetered) -> Block:
    return step_with_outcome(block, link, meter)[0]


def step_with_outcome(block: Block, link: Link, meter: Meter = unmetered) -> tuple[Block, Outcome]:
    started = time.perf_counter()
    if block.has_text:  # a user's step may have left another type of string
        block = block.with_column("text", block.table["text"].cast(pa.large_string()))
    documents = block.table.combine_chunks()
    outcome = link.outcome(documents) if len(block) else Outcome()
    _check_rows(outcome, link.label, len(block))
    result, changed = _applied(block.with_table(documents), outcome)
    drops = {name: number for (_, name), number in (result.counts - block.counts).items() if name.startswith(DROPPED)}
    numbers = {"blocks": 1, "documents_in": len(block), "documents_changed": changed, **drops, **outcome.counts}
    meter(link.label, numbers | {"milliseconds": round(1000 * (time.perf_counter() - started))})
    counted = result.counted(**{step_count(block.steps, link.label, name): n for name, n in numbers.items()})
    return replace(counted, steps=block.steps + 1), outcome


def _check_rows(outcome: Outcome, label: str, documents: int) -> None:
    for values in (*outcome.drops.values(), *outcome.columns.values(), outcome.text, outcome.details):
        if values is not None and len(values) != documents:
            raise RunError(
                f'The step "{label}" gave {len(values):,} values for {documents:,} documents. '
                "Give one for each, in order, and remove documents only by marking them as dropped."
            )


def _applied(block: Block, outcome: Outcome) -> tuple[Block, int]:
    """Return the block after the step, and how many texts it changed. A document that it drops is saved as it came."""
    for name, values in outcome.columns.items():
        block = _with_column(block, name, values)
    if outcome.text is None:
        return block.drop_each(outcome.drops, outcome.details), 0
    stays = ~np.logical_or.reduce([np.zeros(len(block), bool), *outcome.drops.values()])
    is_new = stays & changed_rows(block, outcome)
    block = block.drop_each(outcome.drops, outcome.details)
    if outcome.parts is not None:
        block = block.with_column(PARTS, outcome.parts.filter(stays))
    if is_new.any():
        block = _with_texts(block, outcome.text if stays.all() else outcome.text.filter(stays), is_new[stays])
    return block.drop(is_blank(block.array("text")), EMPTY_TEXT), int(is_new.sum())


def _with_column(block: Block, name: str, values: pa.Array) -> Block:
    """Later steps that read a field of this name get these values too."""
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
    """A document counts as changed once, however many steps change it."""
    was_changed = block.values(CHANGED) if CHANGED in block.table.column_names else np.zeros(len(block), bool)
    block = block.with_column("text", texts).with_column(CHANGED, was_changed | is_new)
    return block.counted(documents_changed=(is_new & ~was_changed).sum())
