"""Saving a block's documents, and the documents and lines that were dropped from it."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.arrays import document_columns
from beam_tok.block import DETAIL, DUPLICATE, KEEPER, NEAR_DUPLICATE, REMOVED_BY, ROW, Block
from beam_tok.config import Config
from beam_tok.curation.run_step import dropped_and_removed
from beam_tok.output.folder import DOCUMENTS, DROPPED_DOCUMENTS, REMOVED_LINES
from beam_tok.output.parquet import documents_bytes
from beam_tok.pipeline.plan.columns import with_saved_parts
from beam_tok.pipeline.plan.model import Plan

CARRIED = "documents_carried"  # the count of the saved documents that a run on stored tokens takes over
_IS_TOKENIZED = "_is_tokenized"


def keeping_dropped(block: Block, config: Config) -> Block:
    """Have the block collect the documents that steps drop, if they are to be saved."""
    return replace(block, dropped=()) if config.save_dropped and block.has_text else block


def keeping_texts(tokenized: Block, before: Block, config: Config) -> Block:
    """Keep the texts beside the ids. They are saved only on the way into Pack, since a user's step may drop some."""
    if not (before.has_text and (config.save_documents or config.save_dropped)):
        return tokenized
    is_tokenized = np.isin(before.values(ROW), tokenized.values(ROW))
    return replace(tokenized, texts=before.table.append_column(_IS_TOKENIZED, pa.array(is_tokenized)))


def with_saved_documents(block: Block, plan: Plan) -> Block:
    """Add the files of saved and dropped documents to the block, to be written with its shard."""
    config, documents = plan.config, block.table if block.has_text else None
    dropped, removed = dropped_and_removed(block)
    if removed:
        lines = removed.select(["id", "source", "text"]).append_column("step", removed[REMOVED_BY])
        block = _with_file(block, REMOVED_LINES, lines)
    if dropped:
        dropped = document_columns(with_saved_parts(dropped, config))
        dropped = dropped.drop_columns(["reason"]).append_column("reason", dropped["reason"])
        if plan.drops_copies:
            dropped = _with_keepers(dropped)
        block = _with_file(block, DROPPED_DOCUMENTS, dropped if config.curates else dropped.drop_columns([DETAIL]))
    if (texts := block.texts) is not None:  # with those that only the mix left out
        documents = texts.filter(pc.or_(pc.invert(texts[_IS_TOKENIZED]), pc.is_in(texts[ROW], block.array(ROW))))
    if config.save_documents and documents is not None and len(documents):
        block = _with_file(block, DOCUMENTS, document_columns(with_saved_parts(documents, config)))
    return replace(block, dropped=None, texts=None)


def with_carried_documents(block: Block, saved: Iterable[pa.Table], curate: Callable[[Block], Block]) -> Block:
    """Add a file with those of an earlier output's saved documents that the steps keep.

    The steps' own counts are left out, since they count the same documents among the tokens.
    """
    tables = [document_columns(curate(Block(block.key, table)).table) for table in saved]
    if not (count := sum(map(len, tables))):
        return block
    return _with_file(block, DOCUMENTS, pa.concat_tables(tables)).counted(**{CARRIED: count})


def _with_keepers(dropped: pa.Table) -> pa.Table:
    is_copy = pc.is_in(dropped["reason"], pa.array([DUPLICATE, NEAR_DUPLICATE]))
    return dropped.add_column(len(dropped.columns) - 1, KEEPER, pc.if_else(is_copy, dropped[DETAIL], None))


def _with_file(block: Block, folder: str, documents: pa.Table) -> Block:
    return block.with_side_file(f"{folder}/{block.key.name}.parquet", documents_bytes(documents))
