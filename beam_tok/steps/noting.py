"""Taking a small table from each curated block, and storing it, so that a stopped pass goes on where it was."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from beam_tok.blocks import Block, BlockKey, Unit
from beam_tok.job.notes import AnyKind
from beam_tok.job.worker import Worker
from beam_tok.steps.curating import curated
from beam_tok.steps.reading import blocks_from


def noted(
    worker: Worker, kind: AnyKind, unit: Unit, take: Callable[[Block], pa.Table]
) -> Iterator[tuple[BlockKey, pa.Table]]:
    done = 0
    for key, table, is_last in worker.notes.of_unit(kind, unit):
        yield key, table
        if is_last:
            return
        done += 1
    for block in blocks_from(worker, unit, done, kind):
        key, is_last, table = block.key, block.last, take(curated(worker, block, kind))
        del block  # the text is not needed while the table is passed on
        worker.notes.write_at(kind, key, table, last=is_last)
        yield key, table
