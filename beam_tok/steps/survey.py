"""The survey: one read of the corpus that keeps a few numbers for each document, and the search for copies in them."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from beam_tok.blocks import PLACE, ROW, Block, BlockKey, Ints, Mask, Unit, from_ipc, to_ipc
from beam_tok.corpus import dedup
from beam_tok.corpus.draws import Ranks, content_hashes
from beam_tok.errors import RunError
from beam_tok.steps.documents import clean, was_validation
from beam_tok.steps.job import Worker
from beam_tok.steps.reading import Task, read_blocks
from beam_tok.steps.tokens import encode, text_sizes

_NOBODY = -1  # a key that keeps the pipeline going when there is nothing to say


class Survey(NamedTuple):
    """One block's documents that passed the filters."""

    row: Ints
    high: Ranks  # with `low`, the hash of the text
    low: Ranks
    place: Ints
    size: Ints
    tokens: Ints  # zeros unless a decision needs them
    was_validation: Mask

    @property
    def hashes(self) -> Ranks:
        return np.column_stack([self.high, self.low])


def _take(worker: Worker, block: Block) -> Survey:
    block = clean(block, worker.config, worker.filters(block.key.source))
    rows, sizes, tokens = block.values(ROW), text_sizes(block).copy(), np.zeros(len(block), np.int64)
    if worker.config.counts_tokens_first:
        encoded = encode(block, worker.encoder, worker.config.tokenizer.max_tokens)
        kept = np.searchsorted(rows, encoded.values(ROW))
        sizes[kept], tokens[kept] = text_sizes(encoded), encoded.tokens().lengths
    high, low = content_hashes(block).T
    return Survey(rows, high, low, block.values(PLACE), sizes, tokens, was_validation(block))


def _stored(worker: Worker, unit: Unit) -> Iterator[tuple[BlockKey, Survey, bool]]:
    """The unit's surveys that are stored, each with whether it is the last."""
    for part in itertools.count():
        key = BlockKey(unit.source, unit.number, part)
        if (content := worker.folder.read_if_present(worker.workspace.survey_path(key))) is None:
            return
        table = from_ipc(content)
        is_last = table.schema.metadata[b"last"] == b"True"
        yield key, Survey(*(column.to_numpy() for column in table.columns)), is_last
        if is_last:
            return


def survey_unit(worker: Worker, task: Task) -> Iterator[Unit]:
    are_last = [is_last for _, _, is_last in _stored(worker, task.unit)]
    if not any(are_last):
        for block in itertools.islice(read_blocks(worker, task.unit), len(are_last), None):
            table = pa.table(_take(worker, block)._asdict(), metadata={"last": str(block.last)})
            worker.folder.write(worker.workspace.survey_path(block.key), to_ipc(table))
    yield task.unit


def _surveys(worker: Worker, unit: Unit) -> Iterator[tuple[BlockKey, Survey]]:
    for key, survey, is_last in _stored(worker, unit):
        yield key, survey
        if is_last:
            return
    raise RunError(f"Scratch files under {worker.folder.url} were removed. Run the same command again.")


def survivors(worker: Worker, unit: Unit) -> Iterator[tuple[BlockKey, Survey]]:
    """The unit's surveys without the documents that dedup removes."""
    for key, survey in _surveys(worker, unit):
        if worker.config.dedup == "exact":
            copied_rows = worker.folder.read_if_present(worker.workspace.copies_path(key)) or b""
            kept = ~dedup.duplicates(survey.hashes, survey.row, copied_rows)
            survey = Survey._make(column[kept] for column in survey)
        yield key, survey


def report_hashes(worker: Worker, unit: Unit) -> Iterator[tuple[int, bytes]]:
    # The square root keeps both a bucket's size and the number of messages in bounds.
    buckets = 2 * math.isqrt(worker.plan.units)
    yield 0, b""
    for key, survey in _surveys(worker, unit):
        yield from dedup.sightings(survey.hashes, worker.plan.origin_of(key), survey.row, buckets)


def find_copies(worker: Worker, bucket: tuple[int, Iterable[bytes]]) -> Iterator[tuple[int, bytes]]:
    yield _NOBODY, b""
    yield from dedup.later_copies(bucket[1])


def store_copies(worker: Worker, found: tuple[int, Iterable[bytes]]) -> Iterator[None]:
    origin, rows = found
    if origin != _NOBODY:
        worker.folder.write(worker.workspace.copies_path(worker.plan.key_at(origin)), dedup.join_rows(rows))
    yield None
