"""Which copy stays: putting the documents in the order in which `keep` prefers them.

Dedup keeps the first of the copies. To keep the longest or the highest, it sorts the sketches first, and then treats
each sorted range as a block. So every dropped document is still compared with the very one that is kept for it.
"""

import email.utils
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from beam_tok.arrays import grouped
from beam_tok.block import Block
from beam_tok.corpus.dedup.sorting import column
from beam_tok.corpus.ranges import sortable
from beam_tok.corpus.step import Corpus

ORDER = ("kind", "rank", "fine rank")  # columns of a sketch; the document with the lowest values is preferred
ORDER_BYTES = 17


class Kind(IntEnum):
    """What a document is ranked by. Those of an earlier kind are preferred."""

    REFERENCE = 0  # it is in `against`, and so is never dropped
    NUMBER = 1
    DATE = 2
    MISSING = 3


class Ranks(NamedTuple):
    """Each document's value, as the sum of two floats, which holds 31 digits exactly."""

    kinds: NDArray[np.uint8]
    values: NDArray[np.float64]
    rests: NDArray[np.float64]

    @classmethod
    def alike(cls, kind: Kind, documents: int) -> "Ranks":
        return cls(np.full(documents, kind, np.uint8), np.zeros(documents), np.zeros(documents))

    def columns(self) -> dict[str, NDArray[np.uint8] | NDArray[np.uint64]]:
        return dict(zip(ORDER, (self.kinds, ~sortable(self.values), ~sortable(self.rests)), strict=True))


def by_length(block: Block) -> Ranks:
    """Rank texts by their characters, and stored tokens by their number."""
    lengths = pc.utf8_length(block.array("text")).to_numpy() if block.has_text else block.tokens().lengths
    return Ranks.alike(Kind.NUMBER, len(block))._replace(values=lengths.astype(np.float64))


def by_value(texts: pa.Array) -> tuple[Ranks, list[int]]:
    """Rank numbers and dates that are written as text. Also return the rows of other text, which count as missing."""
    encoded = texts.fill_null("").dictionary_encode()
    distinct, which = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    ranks, is_unreadable = Ranks.alike(Kind.MISSING, len(distinct)), np.zeros(len(distinct), bool)
    for at, text in enumerate(distinct):
        try:
            ranks.kinds[at], value = _parsed(text.strip())
        except (ValueError, ArithmeticError):
            is_unreadable[at] = True
            continue
        ranks.values[at] = nearest = float(value)
        ranks.rests[at] = value - Decimal(nearest) if abs(nearest) < np.inf else 0
    return Ranks(*(each[which] for each in ranks)), np.flatnonzero(is_unreadable[which]).tolist()


_WORDS = dict.fromkeys(("", "nan", "nat"), (Kind.MISSING, 0)) | {"false": (Kind.NUMBER, 0), "true": (Kind.NUMBER, 1)}
_NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf|infinity)")
_YEAR_FIRST = re.compile(r"(\d{4})[-/](\d\d?)(?:[-/](\d\d?)|$)")
_WITH_WEEKDAY = re.compile(r"[a-z]{3}, ")
_PAST_MICROSECONDS = re.compile(r"[.,]\d{6}(\d+)")
_EPOCH, _MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)


def _parsed(text: str) -> tuple[Kind, Decimal]:
    """Return a number, or a date as the microseconds since 1970. Raise `ValueError` for other text."""
    lower = text.lower()
    if lower in _WORDS:
        return _WORDS[lower][0], Decimal(_WORDS[lower][1])
    if _NUMBER.fullmatch(lower):
        return Kind.NUMBER, Decimal(text)
    if _WITH_WEEKDAY.match(lower):  # as in HTTP and e-mail
        moment = email.utils.parsedate_to_datetime(text)
    else:
        if day := _YEAR_FIRST.match(text):
            text = f"{day[1]}-{day[2]:0>2}-{day[3] or 1:0>2}{text[day.end() :]}"
        moment = datetime.fromisoformat(text.upper().removesuffix("UTC").rstrip())
    whole = Decimal((moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MICROSECOND)
    finer = _PAST_MICROSECONDS.search(text)
    return Kind.DATE, whole + Decimal(f"0.{finer[1]}") if finer else whole


@dataclass(frozen=True)
class Ranges:
    """The sorted sketches. A range's rows are numbered from 0, and a second table says where each came from."""

    corpus: Corpus

    def store(self, number: int, rows: pa.Table) -> pa.Table:
        """Store a sorted range, and return it as a block's sketch."""
        self.corpus.scratch.write_table(f"origins/{number}", rows.select(["block", "row"]))
        sketch = rows.drop_columns(["block", "row", *ORDER]).combine_chunks()
        sketch = sketch.add_column(0, "row", pa.array(np.arange(len(rows), dtype=np.uint32)))
        self.corpus.scratch.write_table(f"ranges/{number}", sketch)
        return sketch

    def sketch(self, number: int) -> pa.Table:
        return self.corpus.scratch.require(f"ranges/{number}").table

    def restored(self, rows: pa.Table, block: str, row: str) -> Iterator[pa.Table]:
        """Yield the rows, with the documents' own blocks and rows in these columns, in place of those in the ranges."""
        for number, at in grouped(column(rows, block)):
            own = rows.take(at)
            origins = self.corpus.scratch.require(f"origins/{number}").table.take(own[row])
            for name, values in zip((block, row), origins.columns, strict=True):
                own = own.set_column(own.column_names.index(name), name, values)
            yield own
