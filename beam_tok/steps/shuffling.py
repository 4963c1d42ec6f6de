"""The two ends of Regroup, the one step that moves tokens."""

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from beam_tok.blocks import COPIES, Block, BlockKey, Reached
from beam_tok.corpus.exchange import Exchange, Parts
from beam_tok.corpus.shuffle import gather, scatter
from beam_tok.job.worker import Worker
from beam_tok.plan.workspace import REGROUPED
from beam_tok.shards.receipts import Receipt
from beam_tok.steps.guarding import accounted
from beam_tok.steps.reading import Findings, finished_receipt
from beam_tok.steps.saving import with_saved_documents
from beam_tok.steps.writing import write_block


def bucket_key(worker: Worker, bucket: int) -> BlockKey:
    return BlockKey(
        next(group.name for group in worker.decision.groups if bucket < group.first + group.buckets), bucket, 0
    )


def list_buckets(worker: Worker, _: object) -> Iterator[int]:
    yield from range(max(worker.decision.buckets, 1))


def check_bucket(worker: Worker, bucket: int) -> Iterator[Findings]:
    receipt = bucket < worker.decision.buckets and finished_receipt(worker, bucket_key(worker, bucket), REGROUPED)
    yield Findings(buckets_are_done=bool(receipt))


def of_all_buckets(findings: Iterable[Findings]) -> Findings:
    return Findings(buckets_are_done=all(each.buckets_are_done for each in findings))


def _exchange(worker: Worker) -> Exchange:
    return worker.exchange(max(worker.decision.buckets, 1))


def send(worker: Worker, item: Block | Receipt, on_written: Callable[[Receipt], None]) -> Parts:
    """A block's receipt travels on to the manifest, as a note to the receiver after the last bucket."""
    decision, origin, exchange = worker.decision, worker.plan.origin_of(item.key), _exchange(worker)
    if isinstance(item, Block):
        block = with_saved_documents(accounted(worker, item), worker.plan)
        yield from exchange.send(
            scatter(block, origin, decision.groups, worker.config.seed, worker.tokenizer.vocab_size)
        )
        worker.meter("regroup", {"documents_sent": int(block.values(COPIES).sum())})
        sent = block.counted(documents_repeated=block.values(COPIES).sum() - len(block)).with_table(pa.table({}))
        item = (worker.job.resumes and finished_receipt(worker, sent.key, sent.made_from)) or write_block(worker, sent)
        on_written(item)
    yield exchange.note(decision.buckets, item.model_dump_json().encode())
    if origin == 0:  # every bucket must leave a receipt, even one that gets nothing
        yield from map(exchange.note, range(decision.buckets))


def relay(worker: Worker, group: tuple[int, Iterable[bytes]]) -> Parts:
    return _exchange(worker).relay(*group)


def receive(worker: Worker, group: tuple[int, Iterable[bytes]]) -> Iterator[Block | Receipt]:
    bucket, parts = group
    if bucket == worker.decision.buckets:
        yield from map(Receipt.model_validate_json, parts)
        return
    key = bucket_key(worker, bucket)
    yield finished_receipt(worker, key, REGROUPED) or Block(
        key, gather(_exchange(worker).receive(parts)), made_from=REGROUPED, reached=Reached.TOKENIZED
    )
