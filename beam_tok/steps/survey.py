"""The survey: one read of the corpus that keeps a few numbers for each document, and the search for copies in them."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from beam_tok.blocks import PLACE, ROW, Block, BlockKey, Ints, Mask, Unit, document_columns, from_ipc, to_ipc
from beam_tok.corpus import dedup
from beam_tok.draws import Ranks, content_hashes
from beam_tok.job.worker import Worker
from beam_tok.steps.choosing import copied_rows
from beam_tok.steps.curating import curated
from beam_tok.steps.reading import Task, read_blocks
from beam_tok.steps.tokens import encode, text_sizes


class Survey(NamedTuple):
    """One block's documents that passed the filters."""

    row: Ints
    high: Ranks  # with `low`, the hash of the text
    low: Ranks
    place: Ints
    size: Ints
    tokens: Ints  # zeros unless a decision needs them
    was_validation: Mask
    weight: Ints  # what heavy columns add to a block

    @property
    def hashes(self) -> Ranks:
        return np.column_stack([self.high, self.low])


def _column_weights(worker: Worker, block: Block, sizes: Ints) -> Ints:
    weights = worker.reader(block.key.source).weights
    if weights is None:
        return np.zeros(len(block), np.int64)
    columns = document_columns(block.table)
    return weights.of_rows(columns.drop_columns(["source", "text" if block.has_text else "input_ids"]), sizes)


def _take(worker: Worker, block: Block) -> Survey:
    block = curated(worker, block, "survey")
    rows, sizes, tokens = block.values(ROW), text_sizes(block).copy(), np.zeros(len(block), np.int64)
    weights = _column_weights(worker, block, sizes)
    if worker.config.counts_tokens_first:
        encoded = encode(block, worker.encoder, worker.config.tokenizer.max_tokens)
        kept = np.searchsorted(rows, encoded.values(ROW))
        sizes[kept], tokens[kept] = text_sizes(encoded), encoded.tokens().lengths
    high, low = content_hashes(block).T
    return Survey(rows, high, low, block.values(PLACE), sizes, tokens, block.in_validation, weights)


def _stored(worker: Worker, unit: Unit) -> Iterator[tuple[BlockKey, Survey, bool]]:
    """The unit's surveys that are stored, each with whether it is the last."""
    for part in itertools.count():
        key = BlockKey(unit.source, unit.number, part)
        if (content := worker.workspace.read_checked(worker.workspace.survey_path(key))) is None:
            return
        table = from_ipc(content)
        is_last = table.schema.metadata[b"last"] == b"True"
        yield key, Survey(*(column.to_numpy() for column in table.columns)), is_last
        if is_last:
            return


def survey_unit(worker: Worker, task: Task) -> Iterator[Unit]:
    are_last = [is_last for _, _, is_last in _stored(worker, task.unit)]
    if not any(are_last):
        for block in itertools.islice(read_blocks(worker, task.unit, "survey"), len(are_last), None):
            table = pa.table(_take(worker, block)._asdict(), metadata={"last": str(block.last)})
            worker.workspace.write_checked(worker.workspace.survey_path(block.key), to_ipc(table))
    yield task.unit


def _surveys(worker: Worker, unit: Unit) -> Iterator[tuple[BlockKey, Survey]]:
    for key, survey, is_last in _stored(worker, unit):
        yield key, survey
        if is_last:
            return
    raise worker.workspace.lost(worker.workspace.path("scratch/survey"))


def survivors(worker: Worker, unit: Unit) -> Iterator[tuple[BlockKey, Survey]]:
    """The unit's surveys without the documents that dedup removes."""
    for key, survey in _surveys(worker, unit):
        if worker.config.dedup == "exact":
            kept = ~dedup.duplicates(survey.hashes, survey.row, copied_rows(worker, key))
            survey = Survey._make(column[kept] for column in survey)
        yield key, survey


def report_hashes(worker: Worker, unit: Unit) -> Iterator[tuple[int, bytes]]:
    # The square root keeps both a bucket's size and the number of messages in bounds.
    buckets = 2 * math.isqrt(worker.plan.units)
    for key, survey in _surveys(worker, unit):
        origin = worker.plan.origin_of(key)
        yield ~origin, b""  # so that even a block without copies gets a verdict
        yield from dedup.sightings(survey.hashes, origin, survey.row, buckets)


def find_copies(worker: Worker, bucket: tuple[int, Iterable[bytes]]) -> Iterator[tuple[int, bytes]]:
    number, sightings = bucket
    yield from [(~number, b"")] if number < 0 else dedup.later_copies(sightings)


def store_copies(worker: Worker, found: tuple[int, Iterable[bytes]]) -> Iterator[None]:
    origin, rows = found
    verdict = dedup.join_rows(rows)
    worker.workspace.write_checked(worker.workspace.copies_path(worker.plan.key_at(origin)), verdict)
    worker.meter("dedup", {"blocks": 1, "copies_of_other_blocks": len(verdict) // 4})
    yield None
