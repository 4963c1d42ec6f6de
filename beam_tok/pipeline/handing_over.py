"""Passing blocks from the worker that reads a long unit, such as one huge compressed file, to the other workers.

Only one worker can read such a unit, but reading is a small part of the work. The reader stores a block in the scratch
space, and a small ticket for it takes the place of a task. The blocks are the same, whoever works on them.

The workers of a local run hand a block over only when another has run out of tasks (`runners/stages.py`). A cluster's
workers can't tell that, so there a pass begins by storing all blocks of the units that would hold it up.
"""

import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from beam_tok.block import Unit
from beam_tok.pipeline.job import HANDED_OVER
from beam_tok.pipeline.plan.model import Plan
from beam_tok.pipeline.reading import Task
from beam_tok.pipeline.worker import Worker
from beam_tok.storage.store import Store

# It yields blocks, or what stands for them, each with the attributes `key` and `last`.
Read = Callable[[Worker, Task], Iterator[Any]]

_LONG_BLOCKS = 16
_LONG_SHARE = 1 / 32  # of the input. With shorter units than that, a cluster's workers have enough of their own


class Ticket(NamedTuple):
    unit: Unit  # without its spans. As with a task, its source decides which machines may take it
    name: str


def hand_over(worker: Worker, pass_number: int, item: Any) -> Ticket:
    """Store a block, or what stands for it, and return its ticket."""
    buffers: list[pickle.PickleBuffer] = []
    rest = pickle.dumps(item, 5, buffer_callback=buffers.append)
    # Arrays are read in place, so they are padded to stay aligned.
    pieces = [piece for buffer in buffers for piece in (buffer.raw(), bytes(-buffer.raw().nbytes % 8))]
    ticket = Ticket(Unit(item.key.source, item.key.unit, (), 0), f"{pass_number}-{item.key.name}")
    _store(worker).write(ticket.name, [*pieces, rest])
    worker.meter("read", {"blocks_handed_over": 1})
    return ticket


def take_over(worker: Worker, ticket: Ticket) -> Any:
    *pieces, rest = _store(worker).require(ticket.name).pieces
    if worker.job.has_one_pool:  # a cluster may send the ticket again
        worker.job.exchange_folder.remove(ticket.name)
    return pickle.loads(rest, buffers=pieces[::2])


def _store(worker: Worker) -> Store:
    return Store(worker.job.exchange_folder) if worker.job.local else worker.workspace.scratch.below(HANDED_OVER)


def has_long_units(plan: Plan) -> bool:
    return any(_is_long(plan, name, source.largest_unit) for name, source in plan.sources.items())


def _is_long(plan: Plan, source: str, size: int) -> bool:
    return size >= max(_LONG_BLOCKS * plan.sources[source].block_size, _LONG_SHARE * plan.size)


def split_long_unit(worker: Worker, read: Read, pass_number: int, task: Task) -> Iterator[Task | Ticket]:
    """Yield a ticket for each block of a long unit, and any other unit's task as it is."""
    if _is_long(worker.plan, task.unit.source, task.unit.size):
        yield from (hand_over(worker, pass_number, item) for item in read(worker, task))
    else:
        yield task
