"""The `repeat` step, which has each document written as often as its value in a column says.

The step makes no copy. It only sets the column `REPEATS`, so later steps see each document once, and so does the
validation split. The copies are made of the ids, on their way to the shards (`corpus/shuffle.py`).
"""

import math
from collections.abc import Mapping
from typing import Annotated

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field, ValidationInfo, field_validator

from beam_tok.block import PLACE, REPEATS
from beam_tok.config.values import OTHERS, NotNegative, Text, Whole, check_keys, key_for
from beam_tok.curation.step import Finding, Judge, Outcome, Step, field_values
from beam_tok.errors import RunError
from beam_tok.seeded import RANKS, draw

MOST_COPIES = 1_000_000  # of one document


class Repeat(Step):
    """Writes each document several times, depending on its value in a column."""

    name = "repeat"
    needs_text = False

    column: Text
    """The column whose value is looked up in `times`."""
    times: Annotated[dict[Text, Annotated[NotNegative, Field(le=MOST_COPIES)]], Field(min_length=1)]
    """The number of copies for each value, up to 1,000,000. A numeric key covers all values from it up to the next.

    A key that is text applies to that value alone. The key "*" covers all other documents.
    """
    seed: Annotated[Whole, Field(ge=0, le=2**63 - 1)] | None = None  # `list_steps` sets it from the run's
    """The seed for fractional counts. Unset, it follows the run's."""

    @field_validator("times")
    @classmethod
    def _check_keys(cls, times: dict[str, float], info: ValidationInfo) -> dict[str, float]:
        numbers = [_number(key) for key in times if key != OTHERS]
        if None in numbers and set(numbers) != {None}:
            raise ValueError("its keys must all be numbers, each the lowest value for its count, or all be text")
        if None in numbers:
            check_keys(times, info.data.get("column", ""))
        elif len(set(numbers)) < len(numbers):
            raise ValueError("two of its keys are the same number; keep one")
        return times

    @property
    def _type(self) -> str:
        return "string" if all(_number(key) is None for key in self.times) else "float"

    @property
    def _reason(self) -> str:
        return f"repeat_{self.column}"

    @property
    def reads(self) -> dict[str, str]:
        return {self.column: self._type}

    @property
    def meanings(self) -> dict[str, str]:
        return {self._reason: "repeated zero times"}

    @property
    def intended_drops(self) -> tuple[str, ...]:
        return (self._reason,)

    def load(self, files: Mapping[str, str]) -> Judge:
        return self._judge

    def _judge(self, documents: pa.Table) -> Outcome:
        values = field_values(documents, self.column, self._type)
        found = self._by_range(values) if self._type == "float" else self._by_name(values)
        times = np.nan_to_num(found, nan=self.times.get(OTHERS, 1))
        before = documents[REPEATS].fill_null(1).to_numpy() if REPEATS in documents.column_names else 1
        fraction, whole = np.modf(times * before)
        copies = whole.astype(np.int64) + (
            draw(documents[PLACE].to_numpy(), self.seed or 0, "repeat") / RANKS < fraction
        )
        if copies.max() > MOST_COPIES:
            raise RunError(
                f"Together, the repeat steps ask for {copies.max():,} copies of document "
                f'"{documents["id"][int(copies.argmax())]!s:.200}", and the most is {MOST_COPIES:,}. Lower their times.'
            )

        def explain(reason: str, row: int) -> Finding:
            value = repr(values[row].as_py()) if values[row].is_valid else "missing"
            return Finding(f"{self.column} is {value}, for which times gives {times[row]:g}")

        counts = {"copies_wanted": int(copies.sum()), "documents_without_key": int(np.isnan(found).sum())}
        return Outcome({self._reason: copies == 0}, columns={REPEATS: pa.array(copies)}, counts=counts, explain=explain)

    def _by_range(self, values: pa.Array) -> NDArray[np.float64]:
        """Return the count of the highest key that each value reaches, or NaN if there is none."""
        keys, times = zip(*sorted((float(key), n) for key, n in self.times.items() if key != OTHERS), strict=True)
        numbers = values.to_numpy(zero_copy_only=False)
        reached = np.where(np.isnan(numbers), 0, np.searchsorted(keys, numbers, side="right"))
        return np.array([np.nan, *times])[reached]

    def _by_name(self, values: pa.Array) -> NDArray[np.float64]:
        """Return the count of the key that names each value, or NaN if there is none."""
        encoded = values.dictionary_encode(null_encoding="encode")
        keys = (key_for(value, self.times, self.column) for value in encoded.dictionary.to_pylist())
        return np.array([np.nan if key is None else self.times[key] for key in keys])[encoded.indices.to_numpy()]


def _number(key: str) -> float | None:
    try:
        return None if math.isnan(number := float(key)) else number
    except ValueError:
        return None
