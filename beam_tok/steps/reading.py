"""Reading units into blocks, leaving out the work that is already done."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from beam_tok.blocks import Block, BlockKey, Unit
from beam_tok.corpus.decision import Decision
from beam_tok.job.job import Local
from beam_tok.job.worker import Worker
from beam_tok.plan.input_checks import store_readings
from beam_tok.plan.measures import noting_measures
from beam_tok.plan.model import Plan
from beam_tok.plan.units import fingerprint
from beam_tok.shards.receipts import Receipt, read_receipt
from beam_tok.sources.reader import Reader
from beam_tok.sources.readings import ReadLog, digest_after, encode_readings
from beam_tok.sources.stored import stored_blocks
from beam_tok.steps.guarding import stamped
from beam_tok.steps.saving import keeping_dropped
from beam_tok.steps.staging import staged_blocks, with_stage_names


class Findings(NamedTuple):
    """What the passes so far hand to the next one. A pass that stores all of its result hands over None."""

    decision: Decision | None = None  # while it is still being made
    buckets_are_done: bool = False


class Task(NamedTuple):
    unit: Unit
    findings: Findings


def list_tasks(worker: Worker, findings: Findings | None) -> Iterator[Task]:
    return (Task(unit, findings or Findings()) for unit in worker.workspace.units(worker.plan))


def list_lanes(
    worker: Worker, findings: Findings | None, local: Local
) -> Iterator[tuple[int, tuple[str, Findings | None]]]:
    """The local runner splits work once, and never again. So each worker gets one element, and then helps itself."""
    claims = tempfile.mkdtemp(dir=local.folder)
    return ((lane, (claims, findings)) for lane in range(local.workers))


def claim_tasks(worker: Worker, group: tuple[int, Iterable[tuple[str, Findings | None]]]) -> Iterator[Task]:
    """Yield the next unit that no other lane has taken. A lane that runs again gets its own units again."""
    lane, ((claims, findings),) = group
    for number, task in enumerate(list_tasks(worker, findings)):
        mine = os.path.join(claims, f"{number}.{lane}")
        with contextlib.suppress(FileExistsError):
            open(os.path.join(claims, str(number)), "x").close()
            open(mine, "x").close()
        if os.path.exists(mine):
            yield task


def unit_blocks(plan: Plan, reader: Reader, unit: Unit) -> Iterator[Block]:
    bytes_per_token = plan.sources[unit.source].bytes_per_token
    return stored_blocks(unit, reader, bytes_per_token) if bytes_per_token else reader.blocks(unit)


def _read_blocks(worker: Worker, unit: Unit, during: str) -> Iterator[Block]:
    made_from, log, read_digest = fingerprint(unit), ReadLog(), ""
    with worker.noting_bad_file():
        reader = replace(worker.reader(unit.source), log=log)
        if not reader.source.limit:  # its one unit has all files, and few of them are reached
            unit = noting_measures(unit, worker.workspace, reader.storage)
        for block in unit_blocks(worker.plan, reader, unit):
            worker.job.check_not_stopped()
            worker.meter(during, {name: block.counts[unit.source, name] for name in ("documents_read", "bytes_read")})
            readings = log.take()
            store_readings(worker.workspace, made_from, readings)
            read_digest = digest_after(read_digest, readings)
            origin: dict[str, Any] = {"readings": encode_readings(readings), "read_digest": read_digest}
            yield keeping_dropped(replace(block, made_from=made_from, **origin), worker.config)


def blocks_from(worker: Worker, unit: Unit, part: int, during: str, *, as_read: bool = False) -> Iterator[Block]:
    """The unit's blocks from this part on. Unless `as_read`, those that are stored come curated."""
    for block in () if as_read else staged_blocks(worker, unit, part):
        worker.job.check_not_stopped()
        yield block
        if block.last:
            return
        part += 1
    blocks = with_stage_names(worker, _read_blocks(worker, unit, during), unit)
    yield from (stamped(worker, block) for block in itertools.islice(blocks, part, None))


def finished_receipt(worker: Worker, key: BlockKey, made_from: str) -> Receipt | None:
    if worker.plan.is_users_pipeline:
        return None
    receipt = read_receipt(worker.folder, worker.workspace.receipt_path(key, made_from))
    if receipt is None or receipt.made_from != made_from:
        return None
    is_same_tokenizer = not worker.config.tokenizes or receipt.tokenizer == worker.tokenizer.sha256
    return receipt if is_same_tokenizer and receipt.is_intact(worker.folder) else None


def read_unit(worker: Worker, task: Task) -> Iterator[Block | Receipt]:
    """Yield a receipt in place of each block that is done."""
    unit, buckets_are_done = task.unit, task.findings.buckets_are_done
    if not unit.spans:  # it is fed by ToBlocks
        return
    made_from = fingerprint(unit)

    def finished(part: int) -> Receipt | None:
        key = BlockKey(unit.source, unit.number, part)
        must_send_again = worker.config.regroups and not buckets_are_done
        return None if must_send_again else finished_receipt(worker, key, made_from)

    for done in itertools.count():
        if (receipt := finished(done)) is None:
            break
        yield receipt
        if receipt.last:
            return
    for block in blocks_from(worker, unit, done, "read", as_read=worker.plan.is_users_pipeline):
        yield (block.key.part > done and finished(block.key.part)) or block
