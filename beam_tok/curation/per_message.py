"""Applying a step that rewrites text to each message of a conversation, or each field of a prompt.

Steps see such a document as one joined text, but its parts (the messages or fields) are what gets tokenized. So a
change to the joined text has to be carried over to the parts.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.arrays import Ints, Mask
from beam_tok.block import PARTS
from beam_tok.curation.columns import as_mask, texts_of
from beam_tok.curation.step import Judge, Outcome
from beam_tok.errors import RunError
from beam_tok.tokens.chat.texts import SEPARATOR, AllTexts, Parts, joined, parts_in


def judge_parts(judge: Judge, documents: pa.Table, label: str, *, only_rewrites: bool, masks: bool) -> Outcome:
    """Run a step on documents that have parts, and return an outcome that has their new parts.

    The step first judges each joined text. Where it changes one, it is called again with each part alone. A step that
    only rewrites skips the first call. If it masks, it also gets the strings outside the joined text, such as names and
    tools.
    """
    if only_rewrites:
        rows = np.arange(len(documents))
        views = [AllTexts(each) if masks else each for each in parts_in(documents[PARTS])]
        outcome, texts, _ = _on_each_part(judge, documents, rows, views)
        return _with_parts(Outcome(counts=outcome.counts), documents, rows, views, texts)
    outcome = judge(documents)
    if outcome.text is None or len(outcome.text) != len(documents):
        return outcome
    is_new = as_mask(pc.not_equal(texts_of(documents), outcome.text)) & ~outcome.dropped(len(documents))
    # `run_step` drops a document whose new text is empty.
    rows = np.flatnonzero(is_new & as_mask(pc.greater(pc.binary_length(outcome.text), 0)))
    if not len(rows):
        return outcome
    wholes = parts_in(documents[PARTS].take(rows))
    _, texts, has_drop = _on_each_part(judge, documents, rows, wholes)
    for number, (row, whole) in enumerate(zip(rows.tolist(), wholes, strict=True)):
        wanted = outcome.text[row].as_py()
        # The step may behave differently on a short part. Its change to the joined text is then split by lines.
        is_unsure = has_drop[number] or texts[number] == whole.texts()
        if is_unsure and joined(whole.with_texts(texts[number])) != wanted:
            if (by_lines := _split_like(wanted, whole.texts())) is None:
                raise RunError(
                    f'The step "{label}" changes document "{documents["id"][row]!s:.200}", but given its messages or '
                    "fields one by one, it drops one or changes none. Filter in one step and rewrite in another, "
                    "with a rewrite that works on each message; or give the source a curate without this step."
                )
            texts[number] = by_lines
    return _with_parts(outcome, documents, rows, wholes, texts)


def _on_each_part(
    judge: Judge, documents: pa.Table, rows: Ints, wholes: Sequence[Parts | AllTexts]
) -> tuple[Outcome, list[list[str]], Mask]:
    """Run the step on each part that isn't empty.

    Return its outcome, each document's new texts, and whether it dropped any part of each document.
    """
    old = [whole.texts() for whole in wholes]
    owners = np.array([number for number, own in enumerate(old) for text in own if text], np.int64)
    flat = pa.array([text for own in old for text in own if text], pa.large_string())
    table = documents.drop_columns(["text", PARTS]).take(rows[owners]).append_column("text", flat)
    outcome = judge(table.combine_chunks()) if len(table) else Outcome()
    has_drop = np.isin(np.arange(len(wholes)), owners[outcome.dropped(len(table))])
    if outcome.text is None:
        return outcome, old, has_drop
    new = iter(outcome.text.to_pylist())
    return outcome, [[text and next(new) for text in own] for own in old], has_drop


def _split_like(text: str, old: list[str]) -> list[str] | None:
    """Split a rewritten joined text into parts like the `old` ones. Return None if its line structure has changed."""
    lines, before = text.split("\n"), SEPARATOR.join(filter(None, old)).split("\n")
    if list(map(bool, lines)) != list(map(bool, before)):
        return None
    rest = iter(lines)
    # Each part is followed by the separator's empty line.
    return [own and "\n".join(list(itertools.islice(rest, own.count("\n") + 2))[: own.count("\n") + 1]) for own in old]


def _with_parts(
    outcome: Outcome, documents: pa.Table, rows: Ints, wholes: Sequence[Parts | AllTexts], texts: list[list[str]]
) -> Outcome:
    """Return the outcome with new parts in these rows, and with their joined texts made from those parts."""
    changed = [whole.with_texts(own) for whole, own in zip(wholes, texts, strict=True)]
    marked = pa.array(np.isin(np.arange(len(documents)), rows))

    def replaced(column: pa.Array, values: list[str] | list[bytes]) -> pa.Array:
        return pc.replace_with_mask(column.cast(pa.large_string()), marked, pa.array(values, pa.large_string()))

    text = replaced(texts_of(documents) if outcome.text is None else outcome.text, list(map(joined, changed)))
    parts = replaced(documents[PARTS].chunk(0), [each.to_json() for each in changed])
    return replace(outcome, text=text, parts=parts)
