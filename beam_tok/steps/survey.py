"""The survey: a few numbers for each document that dedup keeps, from which the split, mix and shuffle are decided."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from beam_tok.blocks import PLACE, ROW, Block, Ints, Mask, document_columns
from beam_tok.draws import Ranks
from beam_tok.job.worker import Worker
from beam_tok.steps.choosing import split_hashes, without_copies
from beam_tok.steps.fitting import with_ids
from beam_tok.steps.noting import Note, noted
from beam_tok.steps.staging import staged_ids, whole_ids, without_failures


class Survey(NamedTuple):
    high: Ranks  # the first half of the text's hash
    place: Ints
    size: Ints
    tokens: Ints  # zeros unless a decision needs them
    was_validation: Mask
    weight: Ints  # what heavy columns add to a block

    @property
    def hashes(self) -> Ranks:
        return self.high[:, np.newaxis]


def _column_weights(worker: Worker, block: Block, sizes: Ints) -> Ints:
    weights = worker.reader(block.key.source).weights
    columns = document_columns(block.table)
    return weights.of_rows(columns.drop_columns(["source", "text" if block.has_text else "input_ids"]), sizes)


def _take(worker: Worker, block: Block) -> pa.Table:
    block = without_copies(worker, block, "survey")
    sizes, tokens = block.text_sizes.copy(), np.zeros(len(block), np.int64)
    weights = _column_weights(worker, block, sizes)
    if worker.config.counts_tokens_first:
        sound, whole = without_failures(worker, block, staged_ids(worker, block) or whole_ids(worker, block))
        encoded = with_ids(sound, whole, worker.tokenizer, worker.config.tokenizer)
        kept = np.searchsorted(block.values(ROW), encoded.values(ROW))
        sizes[kept] = 0
        np.add.at(sizes, kept, encoded.text_sizes)  # a document may have several windows
        np.add.at(tokens, kept, encoded.tokens().lengths)
    high = split_hashes(worker, block)[:, 0]
    return pa.table(Survey(high, block.values(PLACE), sizes, tokens, block.in_validation, weights)._asdict())


def survey_of(worker: Worker, item: Note | Block) -> Survey:
    table = noted(worker, "survey", item, lambda block: _take(worker, block))
    return Survey(*(column.to_numpy() for column in table.columns))
