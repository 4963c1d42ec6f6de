"""What a corpus step is: it judges each document by the others, from small values alone.

It sketches each block, passes values from the sketches through a fixed number of rounds (Beam has no loops), leaves a
verdict for every block, and applies that.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, Protocol

import pyarrow as pa

from beam_tok.blocks import Block
from beam_tok.corpus.exchange import Mail
from beam_tok.curation.step import Outcome

Kind = Literal["sketch", "links", "verdict"]


class Notes(Protocol):
    """Tables that are stored for each block. Blocks have numbers, which follow their order in the corpus."""

    def write(self, kind: Kind, block: int, table: pa.Table) -> None: ...

    def read(self, kind: Kind, block: int) -> pa.Table:
        """One that is missing or damaged is an error."""

    def source_of(self, block: int) -> str: ...


class Round(NamedTuple):
    name: str
    receivers: int
    run: Callable[[Iterable[pa.Table]], Iterator[Mail]]  # given one receiver's rows, it writes to the next round


class CorpusStep(Protocol):
    @property
    def rounds(self) -> Sequence[Round]: ...

    @property
    def summary_receivers(self) -> int:
        """How many share the last round's mail."""

    def sketch(self, block: Block) -> pa.Table: ...

    def announce(self, block: int, sketch: pa.Table) -> Iterator[Mail]:
        """Write to the first round."""

    def summarize(self, tables: Iterable[pa.Table]) -> Counter[tuple[str, ...]]:
        """Numbers from one receiver's share of the last round's mail, to be added up."""

    def apply(self, block: Block, verdict: pa.Table) -> Outcome: ...
