"""Applying `max_tokens`: a longer document is truncated, split into windows or dropped, and the loss is counted.

A long document that was rearranged for fill-in-the-middle is put back in order, cut, and rearranged again, so that each
window has its three markers.
"""

from typing import NamedTuple

import numpy as np

from beam_tok.arrays import Ints, Mask, starts_of
from beam_tok.block import FILE, LOSS, NO_LOSS, NO_TOKENS, PARTS, PLACE, SIZE, TOO_MANY_TOKENS, Block, Tokens
from beam_tok.config import TokenizerConfig
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.seeded import draw

_MARKERS = 3


def with_ids(block: Block, whole: Tokens, info: TokenizerInfo, config: TokenizerConfig) -> Block:
    """Replace a block's text with its ids, apply `max_tokens`, and drop the documents with nothing to learn from.

    All windows of a document keep its `ROW`, its split and its number of copies in the mix.
    """
    may_be_bare = block.has_text and whole.loss is None  # a chat template adds its own BOS and EOS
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
    return drop_without_loss(block.drop(np.asarray(block.array("input_ids").value_lengths()) <= ends, NO_TOKENS))


def drop_without_loss(block: Block) -> Block:
    """Drop and count the masked documents that a model can't learn from."""
    if not block.has_mask:
        return block
    tokens = block.tokens()
    unlearnable = ~tokens.is_learnable()
    return block.counted(tokens_dropped=tokens.lengths[unlearnable].sum()).drop(unlearnable, NO_LOSS)


def _truncated(block: Block, whole: Tokens, info: TokenizerInfo, max_tokens: int) -> Block:
    tokens = fit(whole, max_tokens, info, splits=False).tokens
    block = block.with_column(SIZE, block.values(SIZE) * tokens.lengths // np.maximum(whole.lengths, 1))
    return block.with_tokens(tokens).counted(tokens_dropped=len(whole.ids) - len(tokens.ids))


def _in_windows(block: Block, whole: Tokens, info: TokenizerInfo, max_tokens: int) -> Block:
    """Split the long documents. Each window after a document's first counts as a repeat, so that the counts add up."""
    windows = fit(whole, max_tokens, info, splits=True)
    places = block.values(PLACE)[windows.document]
    # Each window gets a place of its own, so that a shuffle separates the windows of a document.
    places = np.where(windows.number > 0, draw(places, 0, "window") + windows.number.astype(np.uint64), places)
    fitted = block.with_table(block.without("input_ids", LOSS).table.take(windows.document))
    fitted = fitted.with_column(PLACE, places).with_column(SIZE, windows.shares(block.values(SIZE)))
    return fitted.with_tokens(windows.tokens).counted(documents_repeated=len(fitted) - len(block))


class Windows(NamedTuple):
    """The pieces that documents are split into. Each becomes a document. A document that fits is a single window."""

    tokens: Tokens
    document: Ints
    number: Ints  # the window's index within its document
    end: Ints  # this and the earlier windows hold `end / whole` of the document
    whole: Ints

    def shares(self, amounts: Ints) -> Ints:
        """Divide each document's amount among its windows, in proportion and with no remainder."""
        so_far = amounts[self.document] * self.end // self.whole
        return np.where(self.number > 0, np.diff(so_far, prepend=0), so_far)


def _is_unmasked(tokens: Tokens) -> Mask:
    return np.asarray(tokens.with_loss() == tokens.lengths)


def truncate(tokens: Tokens, max_tokens: int | Ints, eos_id: int | None) -> Tokens:
    """Cut each document to `max_tokens` ids, the last of which is still EOS."""
    too_long = tokens.lengths > max_tokens
    cut = _writable(tokens.stretches(tokens.offsets[:-1], np.minimum(tokens.lengths, max_tokens)))
    if eos_id is not None:
        lasts = cut.offsets[1:][too_long] - 1
        if cut.loss is not None:
            cut.loss[lasts] &= (cut.ids[lasts] == eos_id) | _is_unmasked(tokens)[too_long]
        cut.ids[lasts] = eos_id
    return cut


def _writable(tokens: Tokens) -> Tokens:
    return Tokens(tokens.ids.copy(), tokens.offsets, None if tokens.loss is None else tokens.loss.copy())


def split(tokens: Tokens, max_tokens: int | Ints, bos_id: int | None, eos_id: int | None) -> Windows:
    """Split the ids between BOS and EOS into windows that don't overlap. Only a document's last one may be short."""
    is_long = tokens.lengths > max_tokens
    # A document may lack BOS or EOS: a conversation has only those that its template adds, and `tail: drop` may have
    # removed an EOS.
    own_start, own_end = np.zeros((2, len(is_long)), bool)
    own_start[is_long] = tokens.ids[tokens.offsets[:-1][is_long]] == bos_id
    own_end[is_long] = tokens.ids[tokens.offsets[1:][is_long] - 1] == eos_id
    bodies = tokens.lengths - own_start - own_end
    room = np.where(is_long, max_tokens - (bos_id is not None) - (eos_id is not None), max_tokens)
    counts = np.maximum(-(-bodies // room), 1)

    document = np.repeat(np.arange(len(counts)), counts)
    number = np.arange(len(document)) - starts_of(counts)[document]
    start = number * room[document]
    end = np.minimum(start + room[document], bodies[document])
    gets_bos, gets_eos = (is_long[document] & (mark is not None) for mark in (bos_id, eos_id))
    # Copy the document's first and last ids around each window as placeholders. BOS and EOS replace them below.
    first, last = tokens.offsets[document], np.maximum(tokens.offsets[document + 1] - 1, 0)
    origins = np.column_stack([first, first + own_start[document] + start, last])
    lengths = np.column_stack([gets_bos, end - start, gets_eos])
    windows = _writable(tokens.stretches(origins.ravel(), lengths.ravel()))
    windows = windows._replace(offsets=starts_of(lengths.sum(axis=1)))

    for mark, gets, places, is_own in (
        (bos_id, gets_bos, windows.offsets[:-1], own_start[document] & (number == 0)),
        (eos_id, gets_eos, windows.offsets[1:] - 1, own_end[document] & (end == bodies[document])),
    ):
        windows.ids[places[gets]] = mark or 0
        if windows.loss is not None:
            windows.loss[places[gets]] &= (is_own | _is_unmasked(tokens)[document])[gets]
    return Windows(windows, document, number, end, np.maximum(bodies[document], 1))


class _Infilling(NamedTuple):
    """How a document was rearranged for fill-in-the-middle."""

    markers: tuple[int, int, int]
    prefix: int  # this and the next two are the lengths of its parts
    suffix: int
    middle: int


def fit(tokens: Tokens, max_tokens: int, info: TokenizerInfo, *, splits: bool) -> Windows:
    """Split or truncate the long documents. A truncated document is a single window."""
    head, tail = int(info.bos_id is not None), int(info.eos_id is not None)
    infilled = _infilled(tokens, tokens.lengths > max_tokens, info) if info.fim_markers else {}
    limits = np.full(len(tokens.lengths), max_tokens)
    if infilled:
        tokens = _in_order(tokens, infilled, head)
        if max_tokens <= head + _MARKERS + tail:  # the markers would leave no room for text
            infilled = {}
        limits[list(infilled)] -= _MARKERS
    if splits:
        windows = split(tokens, limits, info.bos_id, info.eos_id)
    else:
        rows, ones = np.arange(len(limits)), np.ones_like(limits)
        windows = Windows(truncate(tokens, limits, info.eos_id), rows, np.zeros_like(rows), ones, ones)
    return windows._replace(tokens=_rearranged(windows, infilled, head, tail)) if infilled else windows


def _infilled(tokens: Tokens, is_long: Mask, info: TokenizerInfo) -> dict[int, _Infilling]:
    """Find the long documents that have the three FIM markers in order, by row. They may come from stored tokens."""
    found, head = {}, int(info.bos_id is not None)
    for row in np.flatnonzero(is_long & _is_unmasked(tokens)).tolist():
        ids = tokens.ids[tokens.offsets[row] + head : tokens.offsets[row + 1]]
        for markers in info.fim_markers:
            if ids[0] == markers[0]:
                suffix = int(np.argmax(ids == markers[1]))
                middle = suffix + int(np.argmax(ids[suffix:] == markers[2]))
                if 0 < suffix < middle:
                    end = len(ids) - int(ids[-1] == info.eos_id)
                    found[row] = _Infilling(markers, suffix - 1, middle - suffix - 1, end - middle - 1)
    return found


def _in_order(tokens: Tokens, infilled: dict[int, _Infilling], head: int) -> Tokens:
    """Take the markers out, and put the middle back between prefix and suffix."""
    spans = {}
    for row, (_, prefix, suffix, middle) in infilled.items():
        at_suffix = head + prefix + 2
        at_middle = at_suffix + suffix + 1
        end, length = at_middle + middle, int(tokens.offsets[row + 1] - tokens.offsets[row])
        spans[row] = [(0, head), (head + 1, prefix), (at_middle, middle), (at_suffix, suffix), (end, length - end)]
    return _reordered(tokens, spans)


def _rearranged(windows: Windows, infilled: dict[int, _Infilling], head: int, tail: int) -> Tokens:
    """Rearrange each window of a FIM document, with its parts in the same proportions, and insert the markers."""
    spans, places, marks = {}, list[int](), list[int]()
    for row in np.flatnonzero(np.isin(windows.document, list(infilled))).tolist():
        markers, *parts = infilled[int(windows.document[row])]
        start, end = windows.tokens.offsets[row : row + 2].tolist()
        length, whole = end - start - head - tail, max(sum(parts), 1)
        prefix, suffix = parts[0] * length // whole, parts[1] * length // whole
        middle = length - prefix - suffix
        at_middle = head + prefix
        spans[row] = [(0, at_middle), (at_middle + middle, suffix), (at_middle, middle), (head + length, tail)]
        places += start + head, start + at_middle, start + at_middle + suffix
        marks += markers
    ids, offsets, loss = _reordered(windows.tokens, spans)
    gained = np.zeros(len(offsets) - 1, np.int64)
    gained[list(spans)] = _MARKERS
    loss = None if loss is None else np.insert(loss, places, True)
    return Tokens(np.insert(ids, places, marks), offsets + starts_of(gained), loss)


def _reordered(tokens: Tokens, spans: dict[int, list[tuple[int, int]]]) -> Tokens:
    """Rebuild some documents from their own spans, each a start and a length. All must have equally many spans."""
    given = np.array(list(spans.values()), np.int64)
    starts, lengths = np.zeros((2, len(tokens.offsets) - 1, given.shape[1]), np.int64)
    lengths[:, 0] = tokens.lengths
    starts[list(spans)], lengths[list(spans)] = given[..., 0], given[..., 1]
    made = tokens.stretches((starts + tokens.offsets[:-1, None]).ravel(), lengths.ravel())
    return made._replace(offsets=starts_of(lengths.sum(axis=1)))
