"""The stored outcomes of a device step. The output keeps them by block, and the cache by the texts' digest."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import pyarrow as pa

from beam_tok.block import BlockKey
from beam_tok.curation.columns import digest_of_texts
from beam_tok.curation.step import Outcome
from beam_tok.errors import RunError
from beam_tok.storage.store import Entry, Store

_COMPLETE = "complete"


class Request(NamedTuple):
    """Names the outcome that a block needs. It is small enough to travel in the block's place."""

    key: BlockKey
    last: bool  # of its unit
    texts: str  # a digest of the texts that the step judges

    @classmethod
    def of(cls, key: BlockKey, last: bool, texts: pa.Array) -> Self:
        return cls(key, last, digest_of_texts(texts))


@dataclass(frozen=True)
class Outcomes:
    title: str  # of the step
    own: Store  # they stay, so that repairing and verifying the output need no model
    marks: Store  # says whether the step's pass has ended; an append has another
    cache: Store | None

    def is_last(self, key: BlockKey) -> bool | None:
        """Tell whether a block is the last of its unit, or return None if the block has no outcome yet."""
        entry = self.own.read(key.name)
        return None if entry is None else bool(entry.facts["last"])

    def read(self, request: Request) -> Outcome | None:
        entry = self.own.read(request.key.name)
        return _outcome_in(entry) if entry and entry.facts["texts"] == request.texts else None

    def require(self, request: Request) -> Outcome:
        """Return an outcome that the step's pass has stored."""
        entry = self.own.require(request.key.name)
        if entry.facts["texts"] != request.texts:
            raise RunError(
                f"Block {request.key.name} has other texts than {self.title} saw in it. The input must stay the same, "
                "and a step must give the same result each time. Correct that, and start over with --overwrite."
            )
        return _outcome_in(entry)

    def find(self, request: Request) -> Outcome | None:
        """Return the outcome if the output or the cache has it. From then on, the output has it."""
        outcome = self.read(request)
        if outcome is None and self.cache and (entry := self.cache.read(f"{request.texts}.entry")):
            outcome = _outcome_in(entry)
            _write(self.own, request.key.name, request, outcome)
        return outcome

    def write(self, request: Request, outcome: Outcome) -> None:
        if self.cache:
            _write(self.cache, f"{request.texts}.entry", request, outcome)
        _write(self.own, request.key.name, request, outcome)

    def mark_complete(self) -> None:
        self.marks.write(_COMPLETE, facts=self.own.count_sound())

    def is_complete(self) -> bool:
        """Tell whether the step's pass has ended, and nothing that it stored is known to be damaged."""
        mark = self.marks.read(_COMPLETE)
        return mark is not None and mark.facts == self.own.count_sound()


def _write(store: Store, name: str, request: Request, outcome: Outcome) -> None:
    facts = {"last": request.last, "texts": request.texts, "counts": dict(outcome.counts)}
    store.write_table(name, pa.table(dict(outcome.columns)), facts)


def _outcome_in(entry: Entry) -> Outcome:
    table = entry.table
    return Outcome(
        columns={name: table[name].combine_chunks() for name in table.column_names}, counts=entry.facts["counts"]
    )
