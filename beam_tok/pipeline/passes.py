"""The whole run on one page.

`steps.py` gives the ordered list of steps. Each corpus step in it needs one or more passes of its own, which read the
blocks as the earlier steps leave them. The last pass then takes each block through the whole list, and tokenizes,
packs and writes it. A pass starts when the one before it has ended.

A pass is only a list of operations (`corpus/operations.py`). Every runner builds its graph from these lists, and every
worker makes them again from the plan, so no function has to travel.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from beam_tok.block import Block
from beam_tok.corpus.operations import Map, Operation, Reduce, Shuffle, Spread, Start
from beam_tok.corpus.shuffle import BUCKET
from beam_tok.corpus.step import split_into_passes
from beam_tok.output.receipts import Receipt
from beam_tok.pipeline import curating, finishing, reading, regrouping, tokenizing
from beam_tok.pipeline.prefetch import ReadAhead
from beam_tok.pipeline.worker import Worker
from beam_tok.pipeline.writing import WriteBehind

LAST_PASS = 9999  # its number for the progress line


class Pass(NamedTuple):
    name: str
    operations: list[Operation]
    step: str | None = None  # the name of the corpus step that it decides for


def passes(worker: Worker) -> list[Pass]:
    """Return what is left to do of the run. Steps that an earlier launch has decided need no pass."""
    last = [Pass("TokenizeAndWrite", last_pass(worker))] if worker.job.has_main_pass else []
    return deciding_passes(worker) + last


def deciding_passes(worker: Worker) -> list[Pass]:
    """Return the passes of the corpus steps. Each reads the sketches, and the first also makes them."""
    found: list[Pass] = []
    for name in worker.job.undecided:
        step, corpus = worker.plan.deciding[name], worker.chain.corpus(name)
        own = split_into_passes(step.decide(corpus))
        for number, (each_sketch, rounds) in enumerate(own, 1):
            read = ReadAhead(worker, partial(reading.sketches_or_blocks, name=name))
            operations: list[Operation] = [
                Start("ListUnits", _announced(worker, len(found), 0, partial(reading.list_tasks, worker, name))),
                Spread("SpreadUnits", reads_text=number == 1),
                Map("ReadUnit", read.take, read.flush),
                Map(each_sketch.name, partial(curating.use_sketch, worker, name, each_sketch.function)),
                *(_counted(worker, name, len(found), *pair) for pair in enumerate(rounds, 1)),
            ]
            end = partial(worker.end_pass, name, is_last=number == len(own))
            title = "".join(word.title() for word in name.replace(".", "_").split("_"))
            found.append(Pass(f"{title} {number}" if len(own) > 1 else title, _ending_with(end, operations), name))
    return found


def last_pass(worker: Worker) -> list[Operation]:
    return [
        *read_documents(worker),
        each_block("Curate", worker, curating.curate),
        each_block("Tokenize", worker, tokenizing.tokenize),
        *regroup(worker),
        each_block("Pack", worker, tokenizing.pack),
        *write_shards(worker),
    ]


def read_documents(worker: Worker) -> list[Operation]:
    """Return operations that yield each block, or its receipt if an earlier launch has written it."""
    read = ReadAhead(worker, reading.read_unit)
    list_units: Callable[..., Any] = partial(reading.list_tasks, worker)
    if worker.job.undecided:
        list_units = _announced(worker, LAST_PASS, 0, list_units)
    start: list[Operation] = [Start("ListUnits", list_units)]
    if worker.plan.regroups and worker.job.resumes:  # if all shards are there, no token has to be made again
        start = [
            Start("ListBuckets", lambda: range(worker.buckets.count)),
            Spread("SpreadBuckets", reads_text=False),
            Map("CheckBucket", lambda bucket: [regrouping.is_written(worker, bucket)]),
            Reduce("ListUnits", lambda written: list_units(None, all(written))),
        ]
    return [*start, Spread("SpreadUnits", reads_text=True), Map("ReadUnit", read.take, read.flush)]


def regroup(worker: Worker) -> list[Operation]:
    """Return the one shuffle that moves tokens, if the run mixes or shuffles."""
    if not worker.plan.regroups:
        return []
    receive = partial(regrouping.receive, worker)
    return [
        each_block("Send", worker, regrouping.send),
        Shuffle("Regroup", BUCKET, lambda: worker.buckets.count, receive, by_number=True),
    ]


def write_shards(worker: Worker) -> list[Operation]:
    write = WriteBehind(worker)
    return [Map("WriteAndCount", write.take, write.flush), Reduce("WriteManifest", partial(finishing.finish, worker))]


def each_block(name: str, worker: Worker, function: Callable[[Worker, Block], Iterable[Any]]) -> Map:
    """Return a map over blocks, through which the receipts of finished blocks pass."""
    return Map(name, lambda block: [block] if isinstance(block, Receipt) else function(worker, block))


def _ending_with(end: Callable[[], None], operations: list[Operation]) -> list[Operation]:
    """Have `end` called once, when all else in the pass is done."""
    last = operations[-1]
    reduction = last if isinstance(last, Reduce) else Reduce("End", lambda _: None, lambda _: None)

    def conclude(elements: Iterable[Any]) -> None:
        for _ in reduction.function(elements) or ():
            pass
        end()

    return [*operations[: -1 if reduction is last else None], replace(reduction, function=conclude)]


def _announced(worker: Worker, number: int, round: int, function: Callable[..., Any]) -> Callable[..., Any]:
    """Have a function tell the progress line that this round of this pass has begun."""

    def announce(*arguments: Any) -> Any:
        worker.begin(number, round)
        return function(*arguments)

    return announce


def _counted(worker: Worker, name: str, number: int, round: int, operation: Map | Shuffle | Reduce) -> Operation:
    """Have one of a step's own operations report its start, and count the rows that it yields."""
    function = _announced(worker, number, round, operation.function)

    def count(*arguments: Any) -> Iterator[Any]:
        for element in function(*arguments) or ():
            if isinstance(element, pa.Table):
                worker.meter(f"{name}.{operation.name}", {"rows_sent": len(element)})
            yield element

    return replace(operation, function=count)  # type: ignore[arg-type]
