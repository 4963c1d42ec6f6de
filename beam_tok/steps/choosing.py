"""Applying the decisions over the whole corpus to a block: its copies, its split and its part in the mix."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from beam_tok.blocks import COPIES, NOT_IN_MIX, PLACE, ROW, VALIDATION, Block, BlockKey, Reached
from beam_tok.corpus.decision import copies_wanted, in_validation, validation_cutoff
from beam_tok.corpus.dedup import duplicates
from beam_tok.curation.chain import Link, run_step
from beam_tok.curation.step import Outcome
from beam_tok.draws import content_hashes
from beam_tok.job.worker import Worker


def copied_rows(worker: Worker, key: BlockKey) -> bytes:
    """Dedup's verdict on a block. A missing one is an error, and never means that there are no copies."""
    path = worker.workspace.copies_path(key)
    if (verdict := worker.workspace.read_checked(path)) is None:
        raise worker.workspace.lost(path)
    return bytes(verdict)


def choose(worker: Worker, block: Block) -> Iterator[Block]:
    if block.reached != Reached.READ:  # a second Normalize
        yield block
        return
    config, source = worker.config, worker.config.source(block.key.source)
    cutoff = validation_cutoff(config, worker.decision)
    hashes = content_hashes(block) if cutoff or config.dedup == "exact" else np.zeros((len(block), 2), np.uint64)
    block = block.with_column(VALIDATION, in_validation(hashes, block.in_validation, source, config.seed, cutoff))
    if config.dedup == "exact":
        copies = Outcome({"duplicate": duplicates(hashes, block.values(ROW), copied_rows(worker, block.key))})
        block = run_step(block, Link("dedup", lambda _: copies), worker.meter_for("curate"))
    wanted = copies_wanted(
        block.values(PLACE), block.in_validation, worker.decision.shares.get(source.name), config.seed
    )
    block = replace(block.with_column(COPIES, wanted), reached=Reached.CHOSEN)
    yield block if config.save_documents else only_mixed(block)  # saved documents are all of them, for another mix


def only_mixed(block: Block) -> Block:
    return block.drop(block.values(COPIES) == 0, NOT_IN_MIX)
