"""Measuring how text is laid out in lines, for `fineweb_quality`."""

import numpy as np
import pyarrow as pa

from beam_tok.curation.columns import Bytes, Offsets
from beam_tok.curation.rules.compiling import entry, part
from beam_tok.curation.rules.lexicon import TERMINAL, last_kind, load_lexicon
from beam_tok.curation.rules.lines import SEEN, count_lfs, forget, is_repeat, lf_line, skip_spaces
from beam_tok.curation.rules.scanning import Record, count_characters, hash_of, new_record, padded_utf8
from beam_tok.curation.rules.words import split_words

_COUNTS = "characters line_ends lines terminal_lines short_lines dup_line_chars words"
_MEASURES = np.dtype([(name, "i8") for name in _COUNTS.split()])


def measure_layout(texts: pa.Array, short_line: int, words_per_line_end: float) -> np.ndarray:
    """Words are counted only until there are more than that many for each line end."""
    measures = np.zeros(len(texts), _MEASURES)
    _measure(*padded_utf8(texts), load_lexicon(), new_record(SEEN), short_line, measures)
    enough = (measures["line_ends"] * words_per_line_end).astype(np.int64) + 2
    for batch in split_words(texts, enough):
        measures["words"][batch.texts] += np.diff(batch.bounds)
    return measures


@entry
def _measure(
    data: Bytes, offsets: Offsets, lexicon: Record, seen: Record, short_line: int, measures: np.ndarray
) -> None:
    for n in range(len(measures)):
        at, end, found = offsets[n], offsets[n + 1], measures[n]
        found.line_ends = count_lfs(data, at, end)
        forget(seen, found.line_ends + 1)
        _count_lines(data, at, end, lexicon, seen, short_line, found)


@part
def _count_lines(data: Bytes, at: int, end: int, lexicon: Record, seen: Record, short_line: int, found: Record) -> None:
    """Blank lines add only their characters."""
    while at < end:
        stop, following = lf_line(data, at, end)
        length = count_characters(data, at, stop)
        found.characters += length
        if skip_spaces(data, at, stop, lexicon) < stop:
            found.lines += 1
            found.terminal_lines += last_kind(data, at, stop, lexicon) & TERMINAL != 0
            found.short_lines += length <= short_line
            found.dup_line_chars += length * is_repeat(seen, hash_of(data, at, stop))
        at = following
