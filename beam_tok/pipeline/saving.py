"""Saving a block's documents, and the documents and lines that were dropped from it."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.arrays import Ints, document_columns
from beam_tok.block import COPIES, DETAIL, DUPLICATE, KEEPER, NEAR_DUPLICATE, REMOVED_BY, ROW, SPLITS, Block
from beam_tok.config import Config
from beam_tok.curation.run_step import dropped_and_removed
from beam_tok.output.folder import DOCUMENTS, DROPPED_DOCUMENTS, REMOVED_LINES
from beam_tok.output.parquet import documents_bytes, usage_columns, with_usage
from beam_tok.pipeline.plan.columns import with_saved_parts
from beam_tok.pipeline.plan.model import Plan

CARRIED = "documents_carried"  # the count of the saved documents that a run on stored tokens takes over
_IS_TOKENIZED, _LENGTH = "_is_tokenized", "_length"


def keeping_dropped(block: Block, config: Config) -> Block:
    """Have the block collect the documents that steps drop, if they are to be saved."""
    return replace(block, dropped=()) if config.save_dropped and block.has_text else block


def keeping_texts(tokenized: Block, before: Block, lengths: Ints, config: Config) -> Block:
    """Keep the texts beside the ids. They are saved only on the way into Pack, since a user's step may drop some.

    `lengths` holds the number of tokens in each whole document of `before`.
    """
    if not (before.has_text and (config.save_documents or config.save_dropped)):
        return tokenized
    is_tokenized = np.isin(before.values(ROW), tokenized.values(ROW))
    return replace(tokenized, texts=before.with_column(_IS_TOKENIZED, is_tokenized).with_column(_LENGTH, lengths).table)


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
        usage = _usage_without_tokens(block, config) if texts is None else _usage(documents, block)
        block = _with_file(block, DOCUMENTS, with_usage(document_columns(with_saved_parts(documents, config)), usage))
    return replace(block, dropped=None, texts=None)


def _usage(documents: pa.Table, tokenized: Block) -> dict[str, pa.Array]:
    """Return each document's split, its tokens in one copy, and its number of copies in the shards.

    A document that is in no shard has no split, and the tokens of its whole text. The windows of a long one count
    together. The figures are taken before packing, so they include the tokens that `tail: drop` removes.
    """
    rows, tokenized_rows = documents[ROW].to_numpy(), tokenized.values(ROW)
    place = pc.index_in(documents[ROW], tokenized.array(ROW)).combine_chunks()  # null if it is in no shard
    sums = np.bincount(tokenized_rows, tokenized.array("input_ids").value_lengths(), rows.max() + 1).astype(np.int64)
    tokens = np.where(np.isin(rows, tokenized_rows), sums[rows], documents[_LENGTH].to_numpy())
    is_unknown = np.bincount(rows)[rows] > 1  # a user's transform has made several documents of one
    return {
        "split": _splits(tokenized).take(place),
        "tokens": pa.array(tokens, mask=is_unknown),
        "times_written": tokenized.array(COPIES).take(place).fill_null(0),
    }


def _usage_without_tokens(block: Block, config: Config) -> dict[str, pa.Array]:
    """Return the usage columns for `save_documents: only`. A split by `validation.tokens` is then unknown too."""
    unknown = pa.nulls(len(block))
    split = unknown if config.validation.tokens else _splits(block)
    return {"split": split, "tokens": unknown, "times_written": pa.repeat(1, len(block))}


def _splits(block: Block) -> pa.Array:
    return pa.array(SPLITS).take(block.in_validation.astype(np.int8))


def with_carried_documents(
    block: Block, saved: Iterable[pa.Table], curate: Callable[[Block], Block], config: Config
) -> Block:
    """Add a file with those of an earlier output's saved documents that the steps keep.

    The steps' own counts are left out, since they count the same documents among the tokens. The usage columns are
    left out if this run splits, mixes or shortens the documents again, since a saved text can't be matched to its ids.
    """
    tables = [document_columns(curate(Block(block.key, table)).table) for table in saved]
    if not (count := sum(map(len, tables))):
        return block
    documents = pa.concat_tables(tables)
    splits = config.validation.fraction or config.validation.tokens or any(each.to_split for each in config.sources)
    if splits or config.mixes or config.tokenizer.max_tokens:
        documents = documents.drop_columns(usage_columns(documents.schema))
    return _with_file(block, DOCUMENTS, documents).counted(**{CARRIED: count})


def _with_keepers(dropped: pa.Table) -> pa.Table:
    is_copy = pc.is_in(dropped["reason"], pa.array([DUPLICATE, NEAR_DUPLICATE]))
    return dropped.add_column(len(dropped.columns) - 1, KEEPER, pc.if_else(is_copy, dropped[DETAIL], None))


def _with_file(block: Block, folder: str, documents: pa.Table) -> Block:
    return block.with_side_file(f"{folder}/{block.key.name}.parquet", documents_bytes(documents))
