"""From documents as read to the documents that are tokenized."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.blocks import CONDITION, COPIES, PLACE, ROW, VALIDATION, Block, BlockKey, Mask, document_columns
from beam_tok.config import Config
from beam_tok.corpus.decision import copies_wanted, in_validation, validation_cutoff
from beam_tok.corpus.dedup import duplicates
from beam_tok.corpus.draws import below, content_hashes, cutoff_for, draw
from beam_tok.errors import RunError
from beam_tok.shards.folder import DOCUMENTS, DROPPED_DOCUMENTS
from beam_tok.shards.parquet import documents_bytes
from beam_tok.steps.job import Worker
from beam_tok.text.filters import Filter
from beam_tok.text.normalize import is_blank, normalize_texts

# Removes the marked documents from a block, under a reason.
Drop = Callable[[Block, Mask, str], Block]


def has_text(block: Block) -> bool:
    return "text" in block.table.column_names


def clean(block: Block, config: Config, filters: list[Filter], drop: Drop = Block.drop) -> Block:
    """All that a document's own content and place decide: sampling, normalizing and filters."""
    if share := config.source(block.key.source).sample:
        block = block.drop(~below(draw(block.values(PLACE), config.seed, "sample"), cutoff_for(share)), "not_sampled")
    if not has_text(block):
        return block
    texts, changed = normalize_texts(block.array("text"), config.normalize)
    block = drop(block.with_column("text", texts).counted(documents_changed=changed), is_blank(texts), "empty_text")
    for judge in filters:
        if not len(block):
            break
        remaining = np.ones(len(block), bool)
        for reason, unwanted in judge(block).items():
            block = drop(block, unwanted[remaining], reason)
            remaining &= ~unwanted
    return block.with_table(block.table.select([n for n in block.table.column_names if not n.startswith(CONDITION)]))


def was_validation(block: Block) -> Mask:
    return block.values(VALIDATION) if VALIDATION in block.table.column_names else np.zeros(len(block), bool)


def copied_rows(worker: Worker, key: BlockKey) -> bytes:
    """Dedup's verdict on a block. A missing one is an error, and never means that there are no copies."""
    path = worker.workspace.copies_path(key)
    if (verdict := worker.workspace.read_checked(path)) is None:
        raise worker.workspace.lost(path)
    return bytes(verdict)


def normalize(worker: Worker, block: Block) -> Iterator[Block]:
    """Clean a block, and apply the decisions over the whole corpus to it."""
    config, dropped = worker.config, []

    def drop(block: Block, unwanted: Mask, reason: str) -> Block:
        if config.save_dropped and has_text(block) and unwanted.any():
            documents = document_columns(block.table).filter(pa.array(unwanted))
            dropped.append(documents.append_column("reason", pa.repeat(reason, len(documents))))
        return block.drop(unwanted, reason)

    block = clean(block.reconciled(), config, worker.filters(block.key.source), drop)
    cutoff = validation_cutoff(config, worker.decision)
    hashes = content_hashes(block) if cutoff or config.dedup == "exact" else np.zeros((len(block), 2), np.uint64)
    source = config.source(block.key.source)
    block = block.with_column(VALIDATION, in_validation(hashes, was_validation(block), source, config.seed, cutoff))
    if config.dedup == "exact":
        block = drop(block, duplicates(hashes, block.values(ROW), copied_rows(worker, block.key)), "duplicate")
    if dropped:
        block = _with_saved(block, DROPPED_DOCUMENTS, pa.concat_tables(dropped))
    if config.save_documents and config.tokenizes:
        block = save_documents(block)
    share = worker.decision.shares.get(source.name)
    copies = copies_wanted(block.values(PLACE), block.values(VALIDATION), share, config.seed)
    yield block.with_column(COPIES, copies).drop(copies == 0, "not_in_mix")


def save_documents(block: Block) -> Block:
    return _with_saved(block, DOCUMENTS, document_columns(block.table)) if len(block) else block


def _with_saved(block: Block, folder: str, documents: pa.Table) -> Block:
    return block.with_side_file(f"{folder}/{block.key.name}.parquet", documents_bytes(documents))


def map_documents(
    worker: Worker, block: Block, function: Callable[[dict[str, Any]], Any], reason: str
) -> Iterator[Block]:
    if not has_text(block):
        raise RunError("MapDocuments needs text. Put it before Tokenize, and give it a source of text.")
    documents = document_columns(block.table).to_pylist()
    results = [function(document) for document in documents]
    block = block.drop(np.array([result is None for result in results], bool), reason)
    changes = [{"text": result} if isinstance(result, str) else result for result in results if result is not None]
    if not all(isinstance(change, Mapping) for change in changes):
        raise RunError("The function of MapDocuments must return a dict, a text, or None to drop the document.")
    names = set(document_columns(block.table).column_names)
    for name in sorted({name for change in changes for name in change} - {"source"}):
        if name not in names:
            raise RunError(f'The function of MapDocuments returned "{name}", which is no column. Remove that key.')
        old = block.array(name)
        values = [change.get(name, value) for change, value in zip(changes, old.to_pylist(), strict=True)]
        block = block.with_column(name, pa.array(values, old.type))
    yield block.with_column("text", pc.fill_null(block.array("text"), ""))
