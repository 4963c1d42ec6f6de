"""Reading the next block while the last one is processed, where that means waiting for a remote store."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from beam_tok.pipeline.handing_over import Read, Ticket, take_over
from beam_tok.pipeline.reading import Task
from beam_tok.pipeline.worker import Worker
from beam_tok.storage import is_local
from beam_tok.storage.remote import in_background


class ReadAhead:
    """Yields what `read` gives of each task, and the block of each ticket.

    It holds one at most. Only a unit's last is held until the next task, so no worker sits on a unit that another
    could take. `flush` yields it when the runner's bundle ends, so retries are safe.
    """

    def __init__(self, worker: Worker, read: Read) -> None:
        self._worker, self._read = worker, read
        self._held: list[Any] = []

    def take(self, task: Task | Ticket) -> Iterator[Any]:
        worker = self._worker
        if isinstance(task, Ticket):
            yield from self.flush()
            yield take_over(worker, task)
            return
        places = (worker.folder.url, worker.config.cache or "", *(span.file.path for span in task.unit.spans))
        if all(map(is_local, places)):
            yield from self.flush()
            yield from self._read(worker, task)
            return
        # A runner counts only on the thread that it called.
        counts: list[tuple[str, Mapping[str, int]]] = []
        reader = copy.copy(worker)
        reader.meter = lambda name, numbers: counts.append((name, numbers))
        items = self._read(reader, task)
        while True:
            coming = in_background(next, items, None)
            yield from self.flush()
            if coming.result() is not None:
                self._held.append(coming.result())
            while counts:
                worker.meter(*counts.pop())
            if not self._held or self._held[0].last:
                return

    def flush(self) -> Iterator[Any]:
        if self._held:
            yield self._held.pop()
