"""Tokenizing a block's documents, and packing their ids into rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import xxhash

from beam_tok.arrays import Ints, document_columns
from beam_tok.block import (
    COPIES,
    DROPPED,
    EMPTY_TEXT,
    HELD_OUT_EARLIER,
    LOSS,
    NOT_IN_MIX,
    ROW,
    SIZE,
    TAIL,
    TEMPLATE_OMITS,
    TRAINED_EARLIER,
    VALIDATION,
    Block,
    Counts,
    Reached,
    Tokens,
)
from beam_tok.corpus.split import PACKED
from beam_tok.corpus.survey import Traits
from beam_tok.curation.columns import is_blank
from beam_tok.errors import RunError
from beam_tok.output.receipts import CHECKED, LENGTH, WITH_LOSS
from beam_tok.pipeline.cache import encoded
from beam_tok.pipeline.curating import curate
from beam_tok.pipeline.own_pipeline import accounted, check_parts_kept, with_its_progress
from beam_tok.pipeline.saving import keeping_texts, with_saved_documents
from beam_tok.pipeline.worker import Worker
from beam_tok.seeded import draw
from beam_tok.sources.conversations import without_bad_records
from beam_tok.sources.formats.base import BadRecord
from beam_tok.tokens.lost_text import count_unknown
from beam_tok.tokens.max_tokens import with_ids
from beam_tok.tokens.packing import Pieces, build_rows, lay_out, reorder_rows, trim_tail_without_loss

# A failure's own message says what to do about `template_omits`.
_ADVICE = {TEMPLATE_OMITS: "", "template_rejects": " Repair it, or set tokenizer.chat_template to one that takes it."}
_BY_LANGUAGE = ("documents_written", DROPPED + TAIL, "tokens", "bytes_written", "tokens_unknown")


def _with_all_steps(worker: Worker, block: Block) -> Block:
    """Run the steps if a user's pipeline left out Normalize, and drop the texts that its own steps have emptied."""
    block = with_its_progress(worker, block)
    if block.reached < Reached.CURATED:
        (block,) = curate(worker, block)
    block = accounted(worker, block)
    check_parts_kept(worker, block)
    may_be_blank = block.has_text and worker.plan.is_users_pipeline
    return block.drop(is_blank(block.array("text")), EMPTY_TEXT) if may_be_blank else block


def tokenize(worker: Worker, block: Block) -> Iterator[Block]:
    block = _with_all_steps(worker, block)
    if worker.config.tokenizes and block.reached < Reached.TOKENIZED:
        block = replace(_tokenized(worker, block), reached=Reached.TOKENIZED)
    yield block


def _tokenized(worker: Worker, block: Block) -> Block:
    """Tokenize all documents, and then drop those that the mix leaves out, so stored ids serve another mix too."""
    sound, whole = _without_failures(worker, block)
    is_mixed, traits = sound.values(COPIES) > 0, Traits.of(sound.table)
    earlier = {TRAINED_EARLIER: traits.was_trained_on, HELD_OUT_EARLIER: (traits.earlier > 0) & ~is_mixed}
    block = sound.drop_each(earlier | {NOT_IN_MIX: ~is_mixed})
    lengths = whole.lengths
    if not is_mixed.all():
        whole = whole.take(np.flatnonzero(is_mixed))
    if block.has_text:
        block = block.counted(characters_skipped=worker.encoders.count_skipped(block))
    block = _with_planned_mask(worker, with_ids(block, whole, worker.tokenizer, worker.config.tokenizer))
    return keeping_texts(block, sound, lengths, worker.config)


def _without_failures(worker: Worker, block: Block) -> tuple[Block, Tokens]:
    """Return the documents that can be tokenized, and their whole ids. The others are bad records."""
    tokens, failures, trimmed = encoded(worker, block)
    block = block.counted(reasoning_trimmed=trimmed) if trimmed else block
    if not failures:
        return block, tokens
    found = {
        row: BadRecord(why, f"can't be tokenized: {what}." + _ADVICE.get(why, " Repair it."))
        for row, (why, what) in failures.items()
    }
    with worker.noting_bad_file():
        block = without_bad_records(block, found, worker.reader(block.key.source))
    return block, tokens.take(np.delete(np.arange(len(tokens.lengths)), list(failures)))


def _with_planned_mask(worker: Worker, block: Block) -> Block:
    """Give the block a mask if any source has one, and else none. Plain text then has loss everywhere."""
    if block.has_mask and not worker.plan.masks_loss(block.key.source):
        tokens = block.tokens()
        if (tokens.with_loss() < tokens.lengths).any():
            raise RunError(
                f'Block {block.key.name} has a loss mask, but source "{block.key.source}" was planned without one. '
                "Start over with --overwrite."
            )
    if not worker.plan.has_loss_mask:
        return block.without(LOSS)
    return block if block.has_mask else block.with_column(LOSS, block.tokens().masks_to_arrow())


def measure(worker: Worker, block: Block) -> tuple[Ints, Ints, Ints]:
    """Return each document's bytes of text, its tokens if any step counts them, and the bytes of its columns."""
    sizes, tokens = block.text_sizes.copy(), np.zeros(len(block), np.int64)
    columns = document_columns(block.table).drop_columns(["source", "text" if block.has_text else "input_ids"])
    weights = worker.reader(block.key.source).weights.of_rows(columns, sizes)
    if worker.plan.counts_tokens:
        fitted = with_ids(*_without_failures(worker, block), worker.tokenizer, worker.config.tokenizer)
        kept = np.searchsorted(block.values(ROW), fitted.values(ROW))
        sizes[kept] = 0
        np.add.at(sizes, kept, fitted.text_sizes)  # a document may have several windows
        np.add.at(tokens, kept, fitted.tokens().lengths)
    return sizes, tokens, weights


def pack(worker: Worker, block: Block) -> Iterator[Block]:
    """Turn documents into rows, each split on its own, and count what is written."""
    block = with_saved_documents(_with_all_steps(worker, block), worker.plan)
    if not worker.config.tokenizes:
        written = {"documents_written": np.ones(len(block)), "bytes_written": block.text_sizes}
        counted = block.counted(**{name: values.sum() for name, values in written.items()})
        yield counted.with_counts(block.counts_by_language(written)).with_table(pa.table({}))
        return
    tables = []
    validation = block.in_validation
    for is_validation in np.unique(validation).tolist():
        side = validation == is_validation
        rows, counts = _pack_split(worker, block if side.all() else block.with_table(block.table.filter(side)))
        tables.append(rows.append_column(VALIDATION, pa.array(np.full(len(rows), is_validation))))
        if not is_validation:
            counts += Counter({(source, "train_tokens"): n for (source, name), n in counts.items() if name == "tokens"})
        block = block.with_counts(counts)
    yield block.with_table(pa.concat_tables(tables) if tables else pa.table({}))


def _pack_split(worker: Worker, block: Block) -> tuple[pa.Table, Counts]:
    config, tokens = worker.config, block.tokens()
    pieces = lay_out(tokens.lengths, config.pack)
    if config.pack.tail == "drop" and tokens.loss is not None:
        pieces = trim_tail_without_loss(pieces, tokens)
    if config.shuffle and len(pieces.row):
        rows = np.arange(pieces.row[-1] + 1) + xxhash.xxh32_intdigest(block.key.name.encode()) * 2**31
        pieces = reorder_rows(pieces, draw(rows, config.seed, "rows"))
    labels = document_columns(block.table).drop_columns(["input_ids"])
    rows = build_rows(tokens, labels, pieces, config.pack, worker.tokenizer.pad_id)
    return rows, _count(block, tokens, pieces, worker)


def _count(block: Block, tokens: Tokens, pieces: Pieces, worker: Worker) -> Counts:
    info = worker.tokenizer
    written = np.bincount(pieces.document, pieces.length, len(block)).astype(np.int64)
    by_document = {
        "documents_written": written > 0,
        DROPPED + TAIL: written == 0,
        "documents_cut": np.bincount(pieces.document, minlength=len(block)) > 1,
        "tokens": written,
        "tokens_dropped": tokens.lengths - written,
        "bytes_written": block.values(SIZE) * written // tokens.lengths,
    }
    if tokens.loss is not None:
        is_masked = tokens.with_loss() < tokens.lengths
        is_cut = by_document["documents_cut"] | ((written > 0) & (written < tokens.lengths))
        by_document |= {WITH_LOSS: tokens.with_loss(written), "masked_documents_cut": is_masked & is_cut}
    by_document |= {CHECKED: written, "tokens_unknown": count_unknown(tokens, written, info)}
    if worker.plan.is_users_pipeline and worker.plan.counts_tokens:
        by_document[PACKED[bool(block.in_validation[0])]] = tokens.lengths
    sources = block.array("source").dictionary_encode()
    counts = block.counts_by_language({name: by_document[name] for name in _BY_LANGUAGE})
    for index, source in enumerate(sources.dictionary.to_pylist()):
        own = sources.indices.to_numpy() == index
        counts.update({(source, name): int(values[own].sum()) for name, values in by_document.items()})
        powers = np.bincount(np.frexp(written[own & (written > 0)])[1] - 1)
        counts.update({(source, f"{LENGTH}{2**power}"): number for power, number in enumerate(powers.tolist())})
    return counts
