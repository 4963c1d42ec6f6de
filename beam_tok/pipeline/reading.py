"""Reading units into blocks, leaving out the work that is already done."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from beam_tok.block import Block, BlockKey, Unit
from beam_tok.output.receipts import Receipt, read_receipt
from beam_tok.pipeline.cache import cached_blocks, checkpoints, with_cache_names
from beam_tok.pipeline.own_pipeline import stamped
from beam_tok.pipeline.plan.changes import store_readings
from beam_tok.pipeline.plan.model import Plan, fingerprint
from beam_tok.pipeline.plan.workspace import noting_measures
from beam_tok.pipeline.saving import keeping_dropped, with_carried_documents
from beam_tok.pipeline.worker import Worker
from beam_tok.sources.fingerprints import ReadLog, digest_after, encode_readings
from beam_tok.sources.reader import Reader
from beam_tok.sources.stored_tokens import saved_documents, stored_blocks


class Task(NamedTuple):
    unit: Unit
    buckets_are_done: bool = False  # whether every regrouped shard is already written


class Sketch(NamedTuple):
    key: BlockKey
    table: pa.Table
    last: bool  # of its unit


def list_tasks(worker: Worker, step: str | None = None, buckets_are_done: bool = False) -> Iterator[Task]:
    """Yield a task for each unit that is written, or for those of the sources that a corpus step spans."""
    sources = next((each.sources for each in worker.plan.step_list if each.name == step), worker.plan.written_sources)
    return (Task(unit, buckets_are_done) for unit in worker.workspace.units(worker.plan) if unit.source in sources)


def unit_blocks(plan: Plan, reader: Reader, unit: Unit) -> Iterator[Block]:
    bytes_per_token = plan.sources[unit.source].bytes_per_token
    reader = replace(reader, block_size=min(reader.block_size, plan.sources[unit.source].block_size_of(unit)))
    if not bytes_per_token:
        return reader.blocks(unit)
    as_text = any(step.needs_text for step in plan.steps(unit.source).values())  # only a reference has such steps
    return stored_blocks(unit, reader, bytes_per_token, as_text=as_text)


def _read_blocks(worker: Worker, unit: Unit, during: str) -> Iterator[Block]:
    made_from, log, read_digest = fingerprint(unit), ReadLog(), ""
    with worker.noting_bad_file():
        reader = replace(worker.reader(unit.source), log=log)
        if not reader.source.limit:  # its one unit has all files, and few of them are reached
            unit = noting_measures(unit, worker.workspace, reader.storage)
        for block in unit_blocks(worker.plan, reader, unit):
            worker.meter(during, {name: block.counts[unit.source, name] for name in ("documents_read", "bytes_read")})
            if block.last and worker.config.save_documents and not block.has_text:
                steps = [label for label, step in worker.plan.steps(unit.source).items() if step.curates]
                curate = functools.partial(worker.chain.run, labels=steps)
                block = with_carried_documents(block, saved_documents(unit, reader), curate, worker.config)
            readings = log.take()
            store_readings(worker.workspace, made_from, readings)
            read_digest = digest_after(read_digest, readings)
            origin: dict[str, Any] = {"readings": encode_readings(readings), "read_digest": read_digest}
            yield keeping_dropped(replace(block, made_from=made_from, **origin), worker.config)


def blocks_from(worker: Worker, unit: Unit, part: int, position: int, during: str) -> Iterator[Block]:
    """Yield a unit's blocks from this part on, each as far along its steps as the cache has it, up to `position`."""
    for checkpoint in reversed(checkpoints(worker, unit.source)):
        for block in cached_blocks(worker, unit, part, checkpoint) if checkpoint <= position else ():
            yield block
            if block.last:
                return
            part += 1
    blocks = with_cache_names(worker, _read_blocks(worker, unit, during), unit)
    yield from (stamped(worker, block) for block in itertools.islice(blocks, part, None))


def sketches_or_blocks(worker: Worker, task: Task, name: str) -> Iterator[Sketch | Block]:
    """Yield the sketches that a corpus step has stored of a unit, and then the blocks that have none."""
    unit, step, sketches = task.unit, worker.plan.deciding[name], worker.chain.corpus(name).sketches
    for part in itertools.count():
        key = BlockKey(unit.source, unit.number, part)
        if (entry := sketches.read(key.name) if step.stores_sketches else None) is None:
            break
        yield Sketch(key, entry.table, entry.facts)
        if entry.facts:
            return
    yield from blocks_from(worker, unit, part, worker.plan.position_of(name, unit.source), step.pass_name)


def finished_receipt(worker: Worker, key: BlockKey, made_from: str) -> Receipt | None:
    if worker.plan.is_users_pipeline:
        return None
    receipt = read_receipt(worker.folder, worker.workspace.receipt_path(key, made_from))
    if receipt is None or receipt.made_from != made_from:
        return None
    is_same_tokenizer = not worker.config.tokenizes or receipt.tokenizer == worker.tokenizer.sha256
    return receipt if is_same_tokenizer and receipt.is_intact(worker.folder) else None


def read_unit(worker: Worker, task: Task) -> Iterator[Block | Receipt]:
    """Yield a unit's blocks, with a receipt in the place of each that is already written."""
    unit, buckets_are_done = task
    if not unit.spans:  # it is fed by ToBlocks
        return
    made_from = fingerprint(unit)

    def finished(part: int) -> Receipt | None:
        key = BlockKey(unit.source, unit.number, part)
        must_send_again = worker.plan.regroups and not buckets_are_done
        return None if must_send_again else finished_receipt(worker, key, made_from)

    for done in itertools.count():
        if (receipt := finished(done)) is None:
            break
        yield receipt
        if receipt.last:
            return
    position = 0 if worker.plan.is_users_pipeline else len(worker.plan.steps(unit.source))  # its steps may come first
    for block in blocks_from(worker, unit, done, position, "read"):
        yield (block.key.part > done and finished(block.key.part)) or block
