"""Keeping a user's own pipeline true to the config: what it leaves out is done, and what can't be is an error."""

from dataclasses import replace

import xxhash

from beam_tok.blocks import ROW, Block, Counts
from beam_tok.draws import content_hashes
from beam_tok.errors import RunError
from beam_tok.job.worker import Worker

PACKED = ("train_tokens_packed", "validation_tokens_packed")  # counts of the tokens that reach Pack
_TOLERANCE = 0.005  # of the tokens that were planned
_AS_A_STEP = "Name your step under curate in the config, where every pass sees it."


def accounted(worker: Worker, block: Block) -> Block:
    """A user's step may remove or add documents without saying so. Ours may not."""
    reconciled = block.reconciled()
    if reconciled.counts != block.counts and not worker.plan.is_users_pipeline:
        raise RunError(
            f"Block {block.key.name} has {len(block):,} documents, which its counts don't explain. "
            "This is a fault in beam-tok; please report it with your config."
        )
    return reconciled


def _digest(block: Block) -> str:
    return xxhash.xxh3_128_hexdigest(content_hashes(block).tobytes() + block.values(ROW).tobytes())


def _needs_stamp(worker: Worker) -> bool:
    return worker.plan.is_users_pipeline and worker.config.dedup != "none"


def stamped(worker: Worker, block: Block) -> Block:
    return replace(block, as_read=_digest(block)) if _needs_stamp(worker) else block


def check_as_read(worker: Worker, block: Block) -> None:
    if _needs_stamp(worker) and block.as_read != _digest(block):
        raise RunError(
            "A step of yours changes or removes documents before Normalize, but dedup has judged them as they were "
            f"read. Put Normalize before your step. Or: {_AS_A_STEP}"
        )


def check_planned_tokens(worker: Worker, counts: Counts) -> None:
    """The mix and validation.tokens count each document's tokens before the user's steps."""
    planned = worker.decision.planned_tokens if worker.plan.is_users_pipeline else {}
    for pool, wanted in planned.items():
        by_source = (counts[name, PACKED[not pool]] for name in ([pool] if pool else worker.plan.sources))
        reached = sum(by_source)
        if abs(reached - wanted) > _TOLERANCE * wanted:
            what = (
                f'The mix planned {wanted:,} tokens of source "{pool}"'
                if pool
                else f"The validation split was to have {wanted:,} tokens"
            )
            raise RunError(f"{what}, but after your steps there are {reached:,}, so there is no manifest. {_AS_A_STEP}")
