"""The two ends of Regroup, the one step that moves tokens."""

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from beam_tok.blocks import COPIES, Block, BlockKey, Reached
from beam_tok.corpus.regroup import gather, scatter
from beam_tok.corpus.spill import read_spills, write_spill
from beam_tok.job.worker import Worker
from beam_tok.plan.workspace import REGROUPED
from beam_tok.shards.receipts import Receipt
from beam_tok.steps.guarding import accounted
from beam_tok.steps.reading import Findings, finished_receipt
from beam_tok.steps.writing import write_block

_RECEIPTS = -1  # the key under which the senders' receipts travel on to the manifest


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


def send(worker: Worker, item: Block | Receipt, on_written: Callable[[Receipt], None]) -> Iterator[tuple[int, bytes]]:
    """Yield a block's parts by bucket. Locally they go into a file, and only the receipt travels."""
    decision, origin = worker.decision, worker.plan.origin_of(item.key)
    if isinstance(item, Block):
        block = accounted(worker, item)
        parts = scatter(block, origin, decision.groups, worker.config.seed, worker.tokenizer.vocab_size)
        if worker.job.local:
            write_spill(worker.job.spill_folder, block.key.name, parts, decision.buckets)
        else:
            yield from parts
        worker.meter("regroup", {"documents_sent": int(block.values(COPIES).sum())})
        sent = block.counted(documents_repeated=block.values(COPIES).sum() - len(block))
        item = write_block(worker, sent.with_table(pa.table({})))
        on_written(item)
    yield _RECEIPTS, item.model_dump_json().encode()
    if origin == 0:  # every bucket must leave a receipt, even one that gets nothing
        yield from ((bucket, b"") for bucket in range(decision.buckets))


def receive(worker: Worker, group: tuple[int, Iterable[bytes]]) -> Iterator[Block | Receipt]:
    bucket, parts = group
    if bucket == _RECEIPTS:
        yield from map(Receipt.model_validate_json, parts)
        return
    key = bucket_key(worker, bucket)
    if receipt := finished_receipt(worker, key, REGROUPED):
        yield receipt
        return
    table = gather(read_spills(worker.job.spill_folder, bucket, worker.decision) if worker.job.local else parts)
    yield Block(key, pa.table({}) if table is None else table, made_from=REGROUPED, reached=Reached.TOKENIZED)
