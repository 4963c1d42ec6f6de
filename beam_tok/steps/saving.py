"""Saving a block's documents, and those that were dropped from it."""

from dataclasses import replace

import pyarrow as pa

from beam_tok.blocks import DETAIL, Block, document_columns
from beam_tok.config import Config
from beam_tok.shards.folder import DOCUMENTS, DROPPED_DOCUMENTS
from beam_tok.shards.parquet import documents_bytes


def keeping_dropped(block: Block, config: Config) -> Block:
    return replace(block, dropped=()) if config.save_dropped and block.has_text else block


def with_saved_documents(block: Block, config: Config) -> Block:
    if block.dropped:
        dropped = pa.concat_tables(block.dropped)
        block = _with_file(block, DROPPED_DOCUMENTS, dropped if config.curates else dropped.drop_columns([DETAIL]))
    if config.save_documents and len(block):
        block = _with_file(block, DOCUMENTS, document_columns(block.table))
    return replace(block, dropped=None)


def _with_file(block: Block, folder: str, documents: pa.Table) -> Block:
    return block.with_side_file(f"{folder}/{block.key.name}.parquet", documents_bytes(documents))
