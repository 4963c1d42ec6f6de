"""Running a source's document steps: all that a document's own content and place decide."""

from collections.abc import Callable, Iterator
from typing import Any

from beam_tok.blocks import Block, Reached
from beam_tok.curation.chain import Link, run_chain, run_step
from beam_tok.curation.mapping import mapping
from beam_tok.errors import RunError
from beam_tok.job.worker import Worker
from beam_tok.steps.guarding import accounted, check_as_read


def curated(worker: Worker, block: Block, during: str) -> Block:
    """`during` names the pass in the runner's counters."""
    return run_chain(block, worker.chain(block.key.source), worker.meter_for(during))


def curate(worker: Worker, block: Block) -> Iterator[Block]:
    if not (block.has_text or worker.plan.sources[block.key.source].bytes_per_token):
        raise RunError("Normalize needs text. Put it before Tokenize, and before any step that removes the text.")
    if block.reached == Reached.READ:
        check_as_read(worker, block)
    yield curated(worker, accounted(worker, block), "curate")


def map_documents(
    worker: Worker, block: Block, function: Callable[[dict[str, Any]], Any], reason: str
) -> Iterator[Block]:
    if not block.has_text:
        raise RunError("MapDocuments needs text. Put it before Tokenize, and give it a source of text.")
    link = Link(f"MapDocuments({getattr(function, '__name__', reason)})", mapping(function, reason))
    yield run_step(block, link, worker.meter_for("curate"))
