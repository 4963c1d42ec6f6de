"""Putting spaces between the words of scripts that are written without them, so that the other kernels can find them.

ICU's dictionaries find the words of Japanese, Thai, Lao, Khmer and Burmese. They know Chinese too, but a text that is
known to be Chinese goes to jieba, which is twice as fast, and which FineWeb-2's limits were made with. Both are much
slower than the kernels, so they get only the *runs* of letters of those scripts.
"""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from beam_tok.arrays import Mask
from beam_tok.curation.columns import Bytes, Offsets, from_utf8
from beam_tok.curation.kernels.compiled import helper
from beam_tok.curation.kernels.lexicon import DECIMAL, DIVIDER, ENGLISH, LETTER, UNSPACED, first_kind, load_lexicon
from beam_tok.curation.kernels.lines import copy
from beam_tok.curation.kernels.scanning import (
    HIGH_BITS,
    LF,
    Record,
    block_at,
    code_at,
    entry_point,
    find,
    first_flag,
    next_character,
    padded_utf8,
)

LEAST_SHARE = 0.1  # of a text's bytes, for it to be written in a script
LONGEST_RUN = 2**16  # in bytes; a longer run is cut, which bounds the memory that a segmenter needs

_BLANK = ord(" ")
_ZERO_WIDTH_SPACE = 0x200B


# Takes lines of text, and returns their words in order. Each LF is a word too.
Segmenter = Callable[[str], Iterable[str]]


def _icu_words(runs: str) -> Iterable[str]:
    from icu4py.breakers import WordBreaker

    # ICU loads a dictionary at the first letter of its script. Before that, it splits a run that begins with a sign of
    # several scripts, such as the long vowel ー, in another way. So each call starts with Chinese letters.
    words = list(WordBreaker(f"漢字\n{runs}", "und"))
    return words[words.index("\n") + 1 :]


def _jieba_words(runs: str) -> Iterable[str]:
    import rjieba

    return list(rjieba.cut(runs))


_BY_SPLITTER: dict[str, Segmenter] = {"chinese": _jieba_words, "japanese": _icu_words, "unspaced": _icu_words}


def is_written_in(texts: pa.Array, kind: int) -> Mask:
    """Mark the texts of which a good share is characters of this kind, which may not include ASCII."""
    (data, offsets), sizes = padded_utf8(texts), np.zeros(len(texts), np.int64)
    _count_bytes(data, offsets, load_lexicon(), kind, sizes)
    return np.asarray(sizes > LEAST_SHARE * np.diff(offsets))


def with_spaces(texts: pa.Array, splitter: str = ENGLISH) -> pa.Array:
    """Return the texts with a space before each word of a script without spaces. Their lines stay the same.

    For a language that has spaces, a text stays as it is if it only quotes a little of such a script.
    """
    chosen = np.ones(len(texts), bool) if splitter in _BY_SPLITTER else is_written_in(texts, UNSPACED | DIVIDER)
    if not chosen.any():
        return texts
    data, offsets = padded_utf8(texts)
    # A run has at least three bytes, and gets one more.
    runs = np.empty(np.diff(offsets)[chosen].sum() * 4 // 3, np.uint8)
    runs = runs[: _list_runs(data, offsets, chosen, load_lexicon(), runs)]
    words = np.frombuffer(_segmented(runs.tobytes(), _BY_SPLITTER.get(splitter, _icu_words)).ljust(8), np.uint8)
    out = np.empty((offsets[-1] - offsets[0]) * 4 // 3 + len(words), np.uint8)
    ends = np.zeros(len(offsets), np.int64)
    _replace_runs(data, offsets, chosen, load_lexicon(), words, out, ends)
    return from_utf8(out[: ends[-1]], ends)


def _segmented(runs: bytes, segmenter: Segmenter) -> bytes:
    """Put a space before each word of the runs, and before the LF that ends each run."""
    pieces, start = list[bytes](), 0
    while start < len(runs):
        end = runs.find(b"\n", start + LONGEST_RUN) + 1 or len(runs)
        pieces += b" ", " ".join(segmenter(runs[start:end].decode())).encode()
        start = end
    return b"".join(pieces)


@entry_point
def _count_bytes(data: Bytes, offsets: Offsets, lexicon: Record, kind: int, sizes: Offsets) -> None:
    for n in range(len(sizes)):
        end, size = offsets[n + 1], 0
        at = _ascii_end(data, offsets[n], end)
        while at < end:
            following = next_character(data, at)
            size += (following - at) * (first_kind(data, at, end, lexicon) & kind != 0)
            at = _ascii_end(data, following, end)
        sizes[n] = size


@helper
def _ascii_end(data: Bytes, at: int, end: int) -> int:
    while at < end:
        flags = block_at(data, at) & HIGH_BITS
        if flags:
            return min(at + first_flag(flags), end)
        at += 8
    return end


@helper
def _run_end(data: Bytes, at: int, end: int, lexicon: Record) -> int:
    """Return the end of the run that starts at `at`, or `at` if none does."""
    limit = at + LONGEST_RUN
    while at < limit and first_kind(data, at, end, lexicon) & UNSPACED:
        at = next_character(data, at)
    return at


@entry_point
def _list_runs(data: Bytes, offsets: Offsets, chosen: Mask, lexicon: Record, out: Bytes) -> int:
    """Write each run of the chosen texts on a line of its own, and return the size of the list."""
    to = 0
    for n in range(len(chosen)):
        end = offsets[n + 1]
        at = _ascii_end(data, offsets[n], end) if chosen[n] else end
        while at < end:
            stop = _run_end(data, at, end, lexicon)
            if stop > at:
                to = copy(data, at, stop, out, to)
                out[to], to = LF, to + 1
            at = _ascii_end(data, stop if stop > at else next_character(data, at), end)
    return to


@entry_point
def _replace_runs(
    data: Bytes, offsets: Offsets, chosen: Mask, lexicon: Record, words: Bytes, out: Bytes, ends: Offsets
) -> None:
    """Copy the texts, and replace each run with the next line of `words`. A space also follows each divider.

    Punctuation stays on the word before it, as it does in English.
    """
    line = to = 0
    for n in range(len(chosen)):
        at, end = offsets[n], offsets[n + 1]
        while at < end:
            start = _ascii_end(data, at, end) if chosen[n] else end
            to = copy(data, at, start, out, to)
            at, kind = _run_end(data, start, end, lexicon), first_kind(data, start, end, lexicon)
            if at > start:
                lf = find(words, line, len(words), LF)
                to, line = copy(words, line, lf - 1, out, to), lf + 1
            elif start < end:
                at = next_character(data, start)
                to = copy(data, start, at, out, to)
                if code_at(data, start) == _ZERO_WIDTH_SPACE:
                    out[to - 3], to = _BLANK, to - 2
            if kind & (UNSPACED | DIVIDER) and first_kind(data, at, end, lexicon) & (LETTER | DECIMAL):
                out[to], to = _BLANK, to + 1
        ends[n + 1] = to
