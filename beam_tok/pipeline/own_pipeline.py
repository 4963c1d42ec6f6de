"""Checks on the blocks of a user's own pipeline, whose steps may break what the config promises."""

from dataclasses import replace

import xxhash

from beam_tok.block import COPIES, PARTS, ROW, Block, Reached
from beam_tok.corpus.split import AS_A_STEP
from beam_tok.errors import RunError
from beam_tok.pipeline.worker import Worker
from beam_tok.seeded import content_hashes
from beam_tok.tokens.chat.texts import joined_texts


def accounted(worker: Worker, block: Block) -> Block:
    """Count the documents that a user's step removed or added. If a step of ours did that, raise an error."""
    reconciled = block.reconciled()
    if reconciled.counts != block.counts and not worker.plan.is_users_pipeline:
        raise RunError(
            f"Block {block.key.name} has {len(block):,} documents, which its counts don't explain. "
            "This is a fault in beam-tok; please report it with your config."
        )
    return reconciled


def with_its_progress(worker: Worker, block: Block) -> Block:
    """Restore `reached` from the columns of a block that a user's step has rebuilt."""
    if block.reached > Reached.READ:
        return block
    is_curated, config = COPIES in block.table.column_names, worker.config
    is_tokenized = is_curated and not block.has_text and not worker.plan.sources[block.key.source].bytes_per_token
    if (config.save_dropped and block.dropped is None and (block.has_text or is_tokenized)) or (
        config.save_documents and is_tokenized
    ):
        raise RunError("A step of yours builds a new Block, and so loses what is to be saved. Use block.with_table.")
    return replace(block, reached=Reached.TOKENIZED if is_tokenized else Reached.CURATED) if is_curated else block


def _digest(block: Block) -> str:
    return xxhash.xxh3_128_hexdigest(content_hashes(block).tobytes() + block.values(ROW).tobytes())


def _judged_as_read(worker: Worker) -> list[str]:
    """Return the corpus steps whose verdicts hold only for the documents as they were read."""
    return [step.title for step in worker.plan.deciding.values() if step.curates]


def stamped(worker: Worker, block: Block) -> Block:
    """Record a digest of the documents as they were read, if a later change to them has to be noticed."""
    needs_stamp = worker.plan.is_users_pipeline and (block.cache_name or _judged_as_read(worker))
    return replace(block, as_read=_digest(block)) if needs_stamp else block


def is_as_read(worker: Worker, block: Block) -> bool:
    return not worker.plan.is_users_pipeline or (bool(block.as_read) and block.as_read == _digest(block))


def check_as_read(worker: Worker, block: Block) -> None:
    if (titles := _judged_as_read(worker)) and not is_as_read(worker, block):
        raise RunError(
            f"A step of yours changes or removes documents before Normalize, but {titles[0]} has judged them as they "
            f"were read. Put Normalize before your step. Or: {AS_A_STEP}"
        )


def check_parts_kept(worker: Worker, block: Block) -> None:
    if not (worker.plan.is_users_pipeline and block.has_text and worker.config.source(block.key.source).has_parts):
        return
    texts = block.array("text").cast("large_string")
    if PARTS not in block.table.column_names or not joined_texts(block.array(PARTS)).equals(texts):
        raise RunError(
            f'A step of yours changes the text of source "{block.key.source}" or removes its column {PARTS}, but what '
            "is tokenized is the messages or fields in that column. Keep it, and change texts with MapDocuments."
        )
