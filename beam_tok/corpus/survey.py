"""The survey: the sketch from which the validation split, the mix and the shuffle are decided.

The split and the mix both take documents in a seeded order until they have a wanted number of tokens. Each document has
a random rank, and two passes find the cutoff without gathering the documents: a histogram of tokens by rank narrows it
to one bin, and the documents of that bin alone then settle it. A mix by a column may have thousands of cutoffs to find,
so it narrows twice, with small histograms.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tok.arrays import Ints, Mask, starts_of
from beam_tok.block import EARLIER, PLACE, REPEATS, Block
from beam_tok.config import Config
from beam_tok.corpus.step import Corpus, CorpusStep, Scratch, Volume
from beam_tok.curation.step import field_column, field_values
from beam_tok.seeded import Ranks, content_hashes

K = TypeVar("K")

BITS = 14  # of a rank, that one histogram settles
COPIES_AT_ONCE = 1 << 20
TRAINED, HELD_OUT = 1, 2  # the bits of the column EARLIER
_VALUE = "_value"
_SURVEY_BYTES = 41  # for each document


class Traits(NamedTuple):
    """What decides how often each document of a block is written, besides its source, its place and its split."""

    repeats: Ints  # its copies in one epoch, which `repeat` sets
    earlier: Ints  # what the outputs in `mix.after` did with it
    values: pa.Array | None  # in the column `mix.by`

    @classmethod
    def of(cls, table: pa.Table) -> Self:
        """Read them from a sketch, or from a block's table, which gives no values. Few runs have these columns."""

        def numbers(name: str, default: int) -> Ints:
            if name not in table.column_names:
                return np.full(len(table), default, np.int64)
            return np.asarray(table[name].fill_null(default), np.int64)

        values = table[_VALUE].combine_chunks() if _VALUE in table.column_names else None
        return cls(numbers(REPEATS, 1), numbers(EARLIER, 0), values)

    @classmethod
    def of_block(cls, block: Block, config: Config) -> Self:
        return cls.of(block.table)._replace(values=mix_values(block, config))

    @property
    def was_trained_on(self) -> Mask:
        return np.asarray(self.earlier & TRAINED, bool)


def mix_values(block: Block, config: Config) -> pa.Array | None:
    """Return the documents' values in the column `mix.by` as a dictionary array, or None if there is no such mix."""
    if not (by := config.mixes_by) or config.source(block.key.source).to_split == "validation":
        return None
    if field_column(by) not in block.table.column_names:  # a kept or added column is not read a second time
        block = block.with_column(field_column(by), block.array(by).cast(pa.large_string()))
    return field_values(block.table, by).dictionary_encode()


class Survey(NamedTuple):
    """A few numbers for each document of a block."""

    hashes: Ranks
    places: Ints
    sizes: Ints  # bytes of text
    tokens: Ints  # zeros unless a step counts tokens
    weights: Ints  # bytes that heavy columns add to a block
    was_validation: Mask  # stored tokens that come from a validation split
    traits: Traits

    @classmethod
    def of(cls, sketch: pa.Table) -> Self:
        return cls._make([*(sketch[name].to_numpy() for name in cls._fields[:-1]), Traits.of(sketch)])


class SurveyStep(CorpusStep):
    pass_name = "survey"
    shared_sketch = "survey"
    needs_text = False
    curates = False

    def sketch(self, block: Block, corpus: Corpus) -> pa.Table:
        assert corpus.tokenizing is not None
        measures = corpus.tokenizing.measure(block)
        columns = [split_hashes(block, corpus), block.values(PLACE), *measures, block.in_validation]
        traits = {name: block.array(name) for name in (REPEATS, EARLIER) if name in block.table.column_names}
        if (values := mix_values(block, corpus.config)) is not None:
            traits[_VALUE] = values
        return pa.table(dict(zip(Survey._fields, columns, strict=False)) | traits)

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


def each_copy(counts: Ints, most: int) -> Iterator[tuple[Ints, Ints]]:
    """List the copies of documents that have these counts, `most` at a time. Yield their rows and their numbers."""
    starts = starts_of(counts)
    for first in range(0, int(starts[-1]), most):
        end = min(first + most, int(starts[-1]))
        rows = np.repeat(np.arange(len(counts)), np.diff(starts.clip(first, end)))
        yield rows, np.arange(first, end) - starts[rows]


class Bin(NamedTuple):
    """The bin of ranks in which a cutoff lies."""

    number: int
    below: int  # tokens in the lower bins
    wanted: int  # tokens from this one
    bits: int = BITS  # the bin holds the ranks that start with `number`, written in so many bits

    @classmethod
    def of_all(cls, wanted: int) -> Self:
        return cls(0, 0, wanted, 0)


class Cutoff(NamedTuple):
    rank: int
    tokens: int  # of the documents below it


def _bins(ranks: Ranks, bits: int) -> Ints:
    return (ranks >> np.uint64(64 - bits)).astype(np.int64) if bits else np.zeros(len(ranks), np.int64)


def histogram(ranks: Ranks, tokens: Ints, bits: int = BITS, within: Bin | None = None) -> NDArray[np.int64]:
    """Add up the tokens in each of 2 ** `bits` equal parts of a bin, or of all ranks."""
    number, _, _, known = within or Bin.of_all(0)
    inside = _bins(ranks, known) == number
    return np.bincount(_bins(ranks[inside], known + bits) - (number << bits), tokens[inside], 1 << bits).astype(
        np.int64
    )


def find_bin(tokens_by_bin: Ints, within: Bin) -> Bin:
    """Find the part of a bin in which its wanted tokens are reached. They are at least 1, and at most all it has."""
    before, bits = starts_of(tokens_by_bin), len(tokens_by_bin).bit_length() - 1
    part = int(np.searchsorted(before, within.wanted)) - 1
    skipped = int(before[part])
    return Bin((within.number << bits) + part, within.below + skipped, within.wanted - skipped, within.bits + bits)


def in_bin(ranks: Ranks, tokens: Ints, found: Bin) -> NDArray[np.uint64]:
    """Return a (rank, tokens) pair for each rank in the bin."""
    inside = _bins(ranks, found.bits) == found.number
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
    rank = int(pairs[taken - 1, 0]) + 1 if taken else found.number << (64 - found.bits)
    return Cutoff(rank, found.below + int(before[taken]))
