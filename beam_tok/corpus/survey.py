"""The survey: the sketch from which the validation split, the mix and the shuffle are decided.

The split and the mix both take documents in a seeded order until they have a wanted number of tokens. Each document has
a random rank, and two passes find the cutoff without gathering the documents: a histogram of tokens by rank narrows it
to one bin, and the documents of that bin alone then settle it.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tok.arrays import Ints, Mask, starts_of
from beam_tok.block import PLACE, Block
from beam_tok.corpus.step import Corpus, CorpusStep, Scratch, Volume
from beam_tok.seeded import Ranks, content_hashes

K = TypeVar("K")

_BITS = 14
_SHIFT = 64 - _BITS
_SURVEY_BYTES = 41  # for each document


class Survey(NamedTuple):
    """A few numbers for each document of a block."""

    hashes: Ranks
    places: Ints
    sizes: Ints  # bytes of text
    tokens: Ints  # zeros unless a step counts tokens
    weights: Ints  # bytes that heavy columns add to a block
    was_validation: Mask  # stored tokens that come from a validation split

    @classmethod
    def of(cls, sketch: pa.Table) -> Self:
        return cls(*(column.to_numpy() for column in sketch.columns))


class SurveyStep(CorpusStep):
    pass_name = "survey"
    shared_sketch = "survey"
    needs_text = False
    curates = False

    def sketch(self, block: Block, corpus: Corpus) -> pa.Table:
        assert corpus.tokenizing is not None
        measures = corpus.tokenizing.measure(block)
        survey = Survey(split_hashes(block, corpus), block.values(PLACE), *measures, block.in_validation)
        return pa.table(survey._asdict())

    def scratch(self, volume: Volume) -> Scratch:
        return Scratch(sketches=volume.documents * _SURVEY_BYTES)


def split_hashes(block: Block, corpus: Corpus) -> Ranks:
    """Return what each document's split is drawn from: its content, so that copies stay together.

    Stored windows of one document go by their id, which is all that they still share.
    """
    if corpus.plan.sources[block.key.source].holds_windows:
        block = block.with_column("text", block.array("id"))
    return content_hashes(block)[:, 0]


def merged(parts: Iterable[dict[K, Any]], add: Callable[[Any, Any], Any]) -> dict[K, Any]:
    """Merge dicts, adding up the values that have the same key."""
    total: dict[K, Any] = {}
    for part in parts:
        for key, value in part.items():
            total[key] = add(total[key], value) if key in total else value
    return total


class Bin(NamedTuple):
    """The bin of ranks in which a cutoff lies."""

    number: int
    below: int  # tokens in the lower bins
    wanted: int  # tokens from this one


class Cutoff(NamedTuple):
    rank: int
    tokens: int  # of the documents below it


def _bins(ranks: Ranks) -> Ints:
    return (ranks >> np.uint64(_SHIFT)).astype(np.int64)


def histogram(ranks: Ranks, tokens: Ints) -> NDArray[np.int64]:
    return np.bincount(_bins(ranks), tokens, minlength=1 << _BITS).astype(np.int64)


def find_bin(tokens_by_bin: Ints, wanted: int) -> Bin:
    """Find the bin in which the wanted tokens are reached. `wanted` is at least 1, and at most all the tokens."""
    before = starts_of(tokens_by_bin)
    number = int(np.searchsorted(before, wanted)) - 1
    return Bin(number, int(before[number]), wanted - int(before[number]))


def in_bin(ranks: Ranks, tokens: Ints, found: Bin) -> NDArray[np.uint64]:
    """Return a (rank, tokens) pair for each rank in the bin."""
    inside = _bins(ranks) == found.number
    return add_pairs(np.column_stack([ranks[inside], tokens[inside].astype(np.uint64)]))


def add_pairs(*parts: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Sort (rank, tokens) pairs, and add up those of one rank: copies of a text are chosen together."""
    pairs = np.concatenate(parts)
    ranks, which = np.unique(pairs[:, 0], return_inverse=True)
    return np.column_stack([ranks, np.bincount(which, pairs[:, 1], len(ranks)).astype(np.uint64)])


def find_cutoff(pairs: NDArray[np.uint64], found: Bin, *, may_be_empty: bool) -> Cutoff:
    """Find the cutoff within a bin that comes nearest to the wanted tokens."""
    before = starts_of(pairs[:, 1].astype(np.int64))
    taken = int(np.abs(before - found.wanted).argmin())
    if not (found.below or may_be_empty):
        taken = max(taken, 1)
    return Cutoff(int(pairs[taken - 1, 0]) + 1 if taken else found.number << _SHIFT, found.below + int(before[taken]))
