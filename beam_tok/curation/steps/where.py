"""Conditions on fields: the `where` step, `filter.where`, and the `when` setting of any document step.

A missing value fails every condition. In the column `language`, a name matches every spelling of its language.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from beam_tok import languages
from beam_tok.arrays import Mask
from beam_tok.block import ROW, WHERE
from beam_tok.config.values import Condition, Conditions
from beam_tok.curation.columns import as_mask
from beam_tok.curation.step import Finding, Judge, Outcome, Step, field_column, written_values

SKIPPED = "documents_skipped"  # counts the documents that fail a step's `when`
_COMPARISONS = {
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
    "==": "equal",
    "!=": "not_equal",
}
_MEMBERSHIP = {"==": "in", "!=": "not in", "in": "in", "not in": "not in"}


class Where(Step):
    """Drops documents that fail a condition on a column.

    Each is counted under the column of the first condition that it fails.
    """

    name = "where"
    needs_text = False

    conditions: Annotated[Conditions, Field(min_length=1)]
    """The conditions that a document must meet, such as `score >= 3`."""

    @property
    def tested(self) -> list[Condition]:
        return [*super().tested, *map(Condition.parse, self.conditions)]

    @property
    def meanings(self) -> dict[str, str]:
        by_reason: dict[str, list[str]] = {}
        for condition in self.conditions:
            by_reason.setdefault(WHERE + Condition.parse(condition).column, []).append(condition)
        return {reason: f"fails {' or '.join(conditions)}" for reason, conditions in by_reason.items()}

    def load(self, files: Mapping[str, str]) -> Judge:
        return functools.partial(_failing, list(map(Condition.parse, self.conditions)))


class FilterWhere(Where):
    """The same step, under the name that it has when `filter.where` asks for it."""

    name = "filter.where"


def _values(condition: Condition, documents: pa.Table) -> pa.Array:
    return written_values(documents, condition.column, condition.column_type)


def _passes(condition: Condition, documents: pa.Table) -> Mask:
    values, operator, wanted = _values(condition, documents), condition.operator, condition.values
    if (condition.column, condition.column_type) == (languages.COLUMN, "string") and operator in _MEMBERSHIP:
        found = values.drop_null().unique().to_pylist()
        wanted = tuple(value for value in found if any(languages.covers(name, value) for name in condition.values))
        operator = _MEMBERSHIP[operator]
    if operator in _COMPARISONS:
        return as_mask(pc.call_function(_COMPARISONS[operator], [values, wanted[0]]))
    is_in = as_mask(pc.is_in(values, pa.array(wanted, values.type)))
    return is_in if operator == "in" else ~is_in & as_mask(values.is_valid())


def _failing(conditions: list[Condition], documents: pa.Table) -> Outcome:
    fails = np.stack([~_passes(condition, documents) for condition in conditions])
    first_failed = np.where(fails.any(axis=0), fails.argmax(axis=0), -1)
    drops: dict[str, Mask] = {}
    for number, condition in enumerate(conditions):
        drops[WHERE + condition.column] = (first_failed == number) | drops.get(WHERE + condition.column, False)

    def explain(reason: str, row: int) -> Finding:
        column, operator, wanted, _ = condition = conditions[first_failed[row]]
        value = _values(condition, documents)[row]
        found = repr(value.as_py()) if value.is_valid else "missing"
        return Finding(f"{column} is {found}; wanted: {operator} {', '.join(map(repr, wanted))}")

    return Outcome(drops, explain=explain)


def only_when(conditions: list[Condition], judge: Judge) -> Judge:
    """Wrap a judge so that it sees only the documents that pass all conditions. The others stay unchanged."""

    def judge_some(documents: pa.Table) -> Outcome:
        # Documents that were dropped earlier no longer have their fields. Only a masking step gets those, and it masks
        # them all.
        known = [each for each in conditions if field_column(each.column, each.column_type) in documents.column_names]
        chosen = np.logical_and.reduce([np.ones(len(documents), bool), *(_passes(each, documents) for each in known)])
        if chosen.all():
            return judge(documents)
        if not chosen.any():
            return Outcome(counts={SKIPPED: _distinct(documents)})
        outcome = _among_all(judge(documents.filter(chosen).combine_chunks()), chosen, documents)
        return replace(outcome, counts={**outcome.counts, SKIPPED: _distinct(documents.select([ROW]).filter(~chosen))})

    return judge_some if conditions else judge


def _distinct(documents: pa.Table) -> int:
    """Count the documents in a table, which may have a row for each message of a conversation."""
    return len(documents[ROW].unique())


def _among_all(outcome: Outcome, chosen: Mask, documents: pa.Table) -> Outcome:
    """Expand an outcome for the chosen documents to one for all documents, in which the others are unchanged."""
    own_row, names = np.cumsum(chosen) - 1, documents.column_names

    def placed(values: pa.Array, old: pa.Array) -> pa.Array:
        return pc.replace_with_mask(old.cast(values.type), pa.array(chosen), values)

    def before(name: str) -> pa.Array:
        """Return a column as it was. A document that the step `language` skips keeps its record's language."""
        column = field_column(name) if name == languages.COLUMN and field_column(name) in names else name
        return documents[column].chunk(0) if column in names else pa.nulls(len(documents))

    explain, details = outcome.explain, outcome.details
    return replace(
        outcome,
        drops={reason: chosen & np.asarray(marks)[own_row] for reason, marks in outcome.drops.items()},
        text=None if outcome.text is None else placed(outcome.text, documents["text"].chunk(0)),
        columns={name: placed(values, before(name)) for name, values in outcome.columns.items()},
        details=None if details is None else placed(details, pa.nulls(len(documents))),
        explain=explain and (lambda reason, row: explain(reason, int(own_row[row]))),
    )
