"""Taking a block through its source's list of steps, as far as a pass needs, with the help of the cache."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from beam_tok.block import LABEL, Block, Reached
from beam_tok.curation.run_step import without_fields
from beam_tok.errors import RunError
from beam_tok.pipeline import cache
from beam_tok.pipeline.own_pipeline import accounted, check_as_read, is_as_read, with_its_progress
from beam_tok.pipeline.reading import Sketch
from beam_tok.pipeline.worker import Worker


def advance(worker: Worker, block: Block, position: int, during: str) -> Block:
    """Return the block after so many steps of its list. `during` names the pass in the runner's counters."""
    labels = list(worker.plan.steps(block.key.source))
    cache_name = block.cache_name if block.position or is_as_read(worker, block) else ""
    ahead = [end for end in cache.checkpoints(worker, block.key.source) if block.position < end <= position]
    for end in reversed(ahead) if cache_name else ():
        if (stored := cache.cached_like(worker, block, end)) is not None:
            block = stored
            break
    block = accounted(worker, block)
    for end in sorted({*ahead, position}):
        if end > block.position:
            block = worker.chain.run(block, labels[block.position : end], worker.meter_for(during))
            block = replace(block, position=end, cache_name=cache_name)
            if cache_name and end in ahead:
                cache.store_block(worker, block)
    return block


def use_sketch(
    worker: Worker, name: str, function: Callable[[int, pa.Table], Iterable[Any]], item: Sketch | Block
) -> Iterable[Any]:
    """Call a corpus step's function with a block's sketch, which is made and stored now unless it was before."""
    if isinstance(item, Block):
        step, corpus = worker.plan.deciding[name], worker.chain.corpus(name)
        block = advance(worker, item, worker.plan.position_of(name, item.key.source), step.pass_name)
        item = Sketch(item.key, step.sketch(block.with_table(block.table.combine_chunks()), corpus), item.last)
        if step.stores_sketches:
            corpus.sketches.write_table(item.key.name, item.table, facts=item.last)
    worker.meter(f"decide.{name}", {"sketch_rows": len(item.table)})
    return function(worker.plan.number_of(item.key), item.table)


def curate(worker: Worker, block: Block) -> Iterator[Block]:
    """Take a block through the rest of its list."""
    if not (block.has_text or worker.plan.sources[block.key.source].bytes_per_token):
        raise RunError("Normalize needs text. Put it before Tokenize, and before any step that removes the text.")
    block, steps = with_its_progress(worker, block), worker.plan.steps(block.key.source)
    if block.reached >= Reached.CURATED:  # a second Normalize does again only what can be done twice
        again = [label for label, step in steps.items() if step.may_repeat]
        yield worker.chain.run(accounted(worker, block), again, worker.meter_for("curate"))
        return
    check_as_read(worker, block)
    yield as_curated(advance(worker, block, len(steps), "curate"))


def as_curated(block: Block) -> Block:
    """Mark a block that has passed all its steps. Of the fields that they read, it keeps only the language."""
    if (languages := block.languages) is not None:
        read = block.counts_by_language({"documents_read": np.ones(len(block))})
        block = block.with_column(LABEL, languages).with_counts(read)
    return replace(without_fields(block), reached=Reached.CURATED)
