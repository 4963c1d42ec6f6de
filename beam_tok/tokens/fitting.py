"""Putting ids in the place of a block's text, with `max_tokens` applied and all that it costs counted."""

import numpy as np

from beam_tok.block import FILE, LOSS, NO_LOSS, NO_TOKENS, PARTS, PLACE, SIZE, TOO_MANY_TOKENS, Block, Tokens
from beam_tok.config import TokenizerConfig
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.seeded import draw
from beam_tok.tokens.documents import fit


def with_ids(block: Block, whole: Tokens, info: TokenizerInfo, config: TokenizerConfig) -> Block:
    """The windows of a document share its `ROW`, its split and its part in the mix."""
    may_be_bare = block.has_text and whole.loss is None  # a template gives its own ends
    ends = (info.bos_id is not None) + (info.eos_id is not None) if may_be_bare else 0
    block = block.with_column(SIZE, block.text_sizes).without("text", PARTS, FILE)
    if config.max_tokens is None or not (too_long := whole.lengths > config.max_tokens).any():
        block = block.with_tokens(whole)
    elif config.overflow == "drop":
        block = block.with_tokens(whole).counted(tokens_dropped=whole.lengths[too_long].sum())
        block = block.drop(too_long, TOO_MANY_TOKENS)
    elif config.overflow == "split":
        block = _in_windows(block, whole, info, config.max_tokens).counted(documents_split=too_long.sum())
    else:
        block = _truncated(block, whole, info, config.max_tokens).counted(documents_truncated=too_long.sum())
    return without_lossless(block.drop(np.asarray(block.array("input_ids").value_lengths()) <= ends, NO_TOKENS))


def without_lossless(block: Block) -> Block:
    if not block.has_mask:
        return block
    tokens = block.tokens()
    lossless = ~tokens.teaches()
    return block.counted(tokens_dropped=tokens.lengths[lossless].sum()).drop(lossless, NO_LOSS)


def _truncated(block: Block, whole: Tokens, info: TokenizerInfo, max_tokens: int) -> Block:
    tokens = fit(whole, max_tokens, info, splits=False).tokens
    block = block.with_column(SIZE, block.values(SIZE) * tokens.lengths // np.maximum(whole.lengths, 1))
    return block.with_tokens(tokens).counted(tokens_dropped=len(whole.ids) - len(tokens.ids))


def _in_windows(block: Block, whole: Tokens, info: TokenizerInfo, max_tokens: int) -> Block:
    """Each window past a document's first counts as a repeat, so that the documents still add up."""
    windows = fit(whole, max_tokens, info, splits=True)
    places = block.values(PLACE)[windows.document]
    # With places of their own, a shuffle parts the windows.
    places = np.where(windows.number > 0, draw(places, 0, "window") + windows.number.astype(np.uint64), places)
    fitted = block.with_table(block.without("input_ids", LOSS).table.take(windows.document))
    fitted = fitted.with_column(PLACE, places).with_column(SIZE, windows.shares(block.values(SIZE)))
    return fitted.with_tokens(windows.tokens).counted(documents_repeated=len(fitted) - len(block))
