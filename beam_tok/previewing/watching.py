"""Running one step as a run would, and noting what it does to single documents."""

from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa

from beam_tok.blocks import PARTS, ROW, Block
from beam_tok.blocks.reasons import EMPTY_TEXT
from beam_tok.curation.chain import Link, changed_rows, step_with_outcome
from beam_tok.curation.step import Finding, Outcome
from beam_tok.pages.excerpts import difference, excerpt
from beam_tok.pages.funnel import Example, Stage

_MOST_REASONS = 100  # of one step, that get examples


def watched(block: Block, link: Link, examples: int) -> tuple[Block, Stage]:
    """Return the block after the step, and the step's account."""
    after, outcome = step_with_outcome(block, link)
    stays = np.isin(block.values(ROW), after.values(ROW))
    by_reason = defaultdict(list)
    for row in np.flatnonzero(~stays).tolist():
        by_reason[next((reason for reason, marks in outcome.drops.items() if marks[row]), EMPTY_TEXT)].append(row)
    stage = Stage(link.label, len(block), Counter({block.key.source: len(after)}), counts=Counter(outcome.counts))
    stage.dropped = Counter({reason: len(rows) for reason, rows in by_reason.items()})
    for reason, _ in stage.dropped.most_common(_MOST_REASONS if examples else 0):
        stage.examples[reason] = [_dropped(block, outcome, reason, row) for row in _spread(by_reason[reason], examples)]
    if outcome.text is not None:
        changed = np.flatnonzero(stays & changed_rows(block, outcome)).tolist()
        stage.changed = len(changed)
        stage.rewrites = [_rewritten(block, outcome.text, outcome.parts, row) for row in _spread(changed, examples)]
    return after, stage


def _spread(rows: list[int], most: int) -> list[int]:
    count = min(most, len(rows))
    return [rows[n * len(rows) // count] for n in range(count)]


def _dropped(block: Block, outcome: Outcome, reason: str, row: int) -> Example:
    if reason not in outcome.drops:
        finding = Finding("nothing but whitespace is left")
    elif outcome.explain:
        finding = outcome.explain(reason, row)
    else:
        finding = Finding("" if outcome.details is None else outcome.details[row].as_py() or "")
    parts = excerpt(block.array("text")[row].as_py(), finding.spans) if block.has_text else []
    return Example.of(block.array("id")[row].as_py(), block.key.source, finding.note, parts)


def _rewritten(block: Block, texts: pa.Array, parts: pa.Array | None, row: int) -> Example:
    old, new = block.array("text")[row].as_py(), texts[row].as_py()
    if old == new and parts is not None:  # the change lies outside the joined text
        old, new = block.array(PARTS)[row].as_py(), parts[row].as_py()
    note = f"from {len(old):,} to {len(new):,} characters"
    return Example.of(block.array("id")[row].as_py(), block.key.source, note, difference(old, new))
