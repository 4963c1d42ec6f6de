"""The two ends of the shuffle that moves tokens into buckets, for a mix or a shuffle."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from beam_tok.block import COPIES, Block, Reached
from beam_tok.corpus.shuffle import gather, scatter
from beam_tok.output.receipts import Receipt
from beam_tok.pipeline.own_pipeline import accounted
from beam_tok.pipeline.plan.workspace import REGROUPED
from beam_tok.pipeline.reading import finished_receipt
from beam_tok.pipeline.saving import with_saved_documents
from beam_tok.pipeline.worker import Worker
from beam_tok.pipeline.writing import count_written, write_block


def is_written(worker: Worker, bucket: int) -> bool:
    return finished_receipt(worker, worker.buckets.key_of(bucket), REGROUPED) is not None


def send(worker: Worker, block: Block) -> Iterator[pa.Table | Receipt]:
    """Yield a block's documents with their buckets. Then write its saved documents, and yield its receipt."""
    block, origin = with_saved_documents(accounted(worker, block), worker.plan), worker.plan.origin_of(block.key)
    yield from scatter(block, origin, worker.buckets.groups, worker.config.seed, worker.tokenizer.vocab_size)
    copies = int(block.values(COPIES).sum())
    worker.meter("regroup", {"documents_sent": copies})
    sent = block.counted(documents_repeated=copies - len(block)).with_table(pa.table({}))
    receipt = (worker.job.resumes and finished_receipt(worker, sent.key, sent.made_from)) or write_block(worker, sent)
    count_written(worker, receipt)
    yield receipt


def receive(worker: Worker, bucket: int, tables: Iterable[pa.Table]) -> Iterator[Block | Receipt]:
    key = worker.buckets.key_of(bucket)
    receipt = finished_receipt(worker, key, REGROUPED)
    yield receipt or Block(key, gather(tables), made_from=REGROUPED, reached=Reached.TOKENIZED)
