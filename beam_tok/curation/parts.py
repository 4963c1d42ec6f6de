"""Carrying what a step does to a joined text over to the messages or fields that get tokenized."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.blocks import PARTS, Ints, Mask
from beam_tok.chat.masking import AllTexts
from beam_tok.chat.parts import SEPARATOR, Parts, joined, parts_in
from beam_tok.curation.columns import as_mask, texts_of
from beam_tok.curation.step import Judge, Outcome
from beam_tok.errors import RunError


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
