"""Measuring the lines and characters of source files in one pass, for the `code` step."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from beam_tok.arrays import Mask
from beam_tok.curation.columns import Bytes, Offsets, as_mask, utf8_of
from beam_tok.curation.kernels.compiled import helper, kernel

_LF, _CR = 10, 13
_IS_BLANK = np.isin(np.arange(256), list(b" \t"))
_IS_SYNTAX = np.isin(np.arange(256), list(b"(){}[];:="))


class Measures(NamedTuple):
    """Arrays with one value for each text. Lengths are in characters, and a line's length excludes its line end."""

    length: NDArray[np.int64]
    alphanumerics: NDArray[np.int64]
    lines: NDArray[np.int64]
    longest_line: NDArray[np.int64]
    in_lines: NDArray[np.int64]
    in_minified_lines: NDArray[np.int64]


def alphanumeric_table() -> Mask:
    """Return whether each code point is alphanumeric.

    The table comes from Arrow, whose version a run pins. Python's own tables change with Python's version.
    """
    points = np.arange(0x110000, dtype="<u4")
    points[0xD800:0xE000] = 0
    data = np.frombuffer(points.tobytes().decode("utf-32-le").encode(), np.uint8)
    offsets = np.append(np.flatnonzero(data & 0xC0 != 0x80), len(data))
    characters = pa.LargeStringArray.from_buffers(len(points), pa.py_buffer(offsets), pa.py_buffer(data))
    return as_mask(pc.utf8_is_alnum(characters))


def measure(texts: pa.Array, is_alphanumeric: Mask, longer: int, blanks: float, syntax: float) -> Measures:
    """Measure each text.

    A line is minified if it is longer than `longer`, its share of blanks is under `blanks`, and its share of syntax
    characters is over `syntax`.
    """
    return Measures(*_measure(*utf8_of(texts), is_alphanumeric, longer, float(blanks), float(syntax)))


@kernel
def _measure(
    data: Bytes, offsets: Offsets, is_alphanumeric: Mask, longer: int, most_blanks: float, least_syntax: float
) -> NDArray[np.int64]:
    measures = np.zeros((6, len(offsets) - 1), np.int64)
    for n in range(len(offsets) - 1):
        place, end = offsets[n], offsets[n + 1]
        length = alphanumerics = lines = longest = in_lines = in_minified = 0
        while place < end:
            width = blanks = syntax = 0
            while place < end and data[place] != _LF and data[place] != _CR:
                blanks += _IS_BLANK[data[place]]
                syntax += _IS_SYNTAX[data[place]]
                point, place = _decode(data, place)
                alphanumerics += is_alphanumeric[point]
                width += 1
            is_crlf = place + 1 < end and data[place] == _CR and data[place + 1] == _LF
            length += width + (place < end)  # CRLF counts as one, so the kind of line end has no effect
            place += 1 + is_crlf
            lines += 1
            in_lines += width
            longest = max(longest, width)
            if width > longer and blanks < most_blanks * width and syntax > least_syntax * width:
                in_minified += width
        for row, value in enumerate((length, alphanumerics, lines, longest, in_lines, in_minified)):
            measures[row, n] = value
    return measures


@helper
def _decode(data: Bytes, place: int) -> tuple[int, int]:
    """Return the code point at this offset in valid UTF-8, and the offset of the next one."""
    point = int(np.int64(data[place]))
    if point < 0x80:
        return point, place + 1
    size = 2 if point < 0xE0 else 3 if point < 0xF0 else 4
    point &= 0x7F >> size
    for following in range(place + 1, place + size):
        point = point << 6 | data[following] & 0x3F
    return point, place + size
