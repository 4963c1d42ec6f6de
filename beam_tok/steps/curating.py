"""Running a source's document steps: all that a document's own content and place decide."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from beam_tok.blocks import Block, Reached
from beam_tok.curation.chain import Link, run_chain, run_step, with_dropped_masked
from beam_tok.curation.mapping import mapping
from beam_tok.errors import RunError
from beam_tok.job.worker import Worker
from beam_tok.steps.guarding import accounted, check_as_read, is_as_read, with_its_progress
from beam_tok.steps.staging import staged_like


def curated(worker: Worker, block: Block, during: str) -> Block:
    """`during` names the pass in the runner's counters."""
    if block.reached == Reached.CURATED:
        return block
    stage = block.stage if block.stage and is_as_read(worker, block) else ""
    if stage and (stored := staged_like(worker, block)) is not None:
        return stored
    links, steps = worker.chain(block.key.source), worker.plan.steps(block.key.source)
    block = run_chain(accounted(worker, block), links, worker.meter_for(during))
    block = with_dropped_masked(block, [link for link in links if steps[link.label].masks])
    if stage:
        worker.stages.write_curated(stage, block)
    return replace(block, reached=Reached.CURATED)


def curate(worker: Worker, block: Block) -> Iterator[Block]:
    if not (block.has_text or worker.plan.sources[block.key.source].bytes_per_token):
        raise RunError("Normalize needs text. Put it before Tokenize, and before any step that removes the text.")
    block = with_its_progress(worker, block)
    if block.reached >= Reached.CHOSEN:  # a second Normalize does again only what can be done twice
        steps = worker.plan.steps(block.key.source)
        again = [link for link in worker.chain(block.key.source) if steps[link.label].may_repeat]
        yield run_chain(accounted(worker, block), again, worker.meter_for("curate"))
        return
    if block.reached == Reached.READ:
        check_as_read(worker, block)
    yield curated(worker, block, "curate")


def map_documents(
    worker: Worker, block: Block, function: Callable[[dict[str, Any]], Any], reason: str
) -> Iterator[Block]:
    if not block.has_text:
        raise RunError("MapDocuments needs text. Put it before Tokenize, and give it a source of text.")
    link = Link(f"MapDocuments({getattr(function, '__name__', reason)})", mapping(function, reason))
    yield run_step(block, link, worker.meter_for("curate"))
