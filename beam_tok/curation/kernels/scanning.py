"""The decorator and the UTF-8 readers that the kernels of the FineWeb steps share.

The readers work on eight bytes at a time where that is faster. In this folder, a "block" is eight bytes in one integer,
a span is `data[start:end]`, and `at` is a byte offset in `data`.
"""

import importlib
import mmap
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy import uint64
from numpy.typing import NDArray

from beam_tok.curation.columns import Bytes, Offsets, utf8_of
from beam_tok.curation.kernels.compiled import F, helper, kernel

trailing_zeros = importlib.import_module("numba.cpython.unsafe.numbers").trailing_zeros

_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def entry_point(function: F) -> F:
    """Compile a kernel that Python calls.

    Its cache is named after the source of this whole folder, because numba doesn't notice when a function that it calls
    changes in another file.
    """
    function.__qualname__ += f"_{_SOURCES:08x}"
    return kernel(function)


# A NumPy record, whose fields may be arrays. Kernels pass it as one pointer.
Record = Any
# Hashes and blocks are unsigned, so that they may overflow. Everything else is signed, because numba gives a float when
# it combines a signed and an unsigned number.
signed: Callable[[Any], int] = np.int64  # type: ignore[assignment]

LF, CR = 10, 13
LAST_CODE = 0x31FFF  # later code points are read as this one, since no rule tells them apart
ONES = uint64(0x0101010101010101)
HIGH_BITS = uint64(0x8080808080808080)
LOW_BITS = uint64(0x7F7F7F7F7F7F7F7F)
CASE_BITS = uint64(0x2020202020202020)
_ALL_BITS = uint64(2**64 - 1)
_GOLDEN = uint64(0x9E3779B97F4A7C15)


def padded_utf8(texts: pa.Array) -> tuple[Bytes, Offsets]:
    """Return what `utf8_of` does, but with at least eight bytes of data, which `block_at` needs."""
    data, offsets = utf8_of(texts)
    return (data if len(data) >= 8 else np.frombuffer(data.tobytes().ljust(8), np.uint8)), offsets


def new_record(layout: np.dtype[Any]) -> Record:
    """Allocate a zeroed record whose arrays take memory only as far as they are used.

    With NumPy's own allocation, each array would take a huge page.
    """
    return np.frombuffer(mmap.mmap(-1, layout.itemsize, access=mmap.ACCESS_COPY), layout)[0]


def packed(text: str) -> uint64:
    """Return a text of up to eight bytes as one integer, in the form that `bytes_at` returns."""
    return uint64(int.from_bytes(text.encode(), "little"))


@helper
def byte_at(data: Bytes, at: int) -> int:
    return signed(data[uint64(at)])  # an unsigned index saves the test for a negative one


@helper
def _load(data: Bytes, at: int) -> uint64:
    block = uint64(0)
    for n in range(8):  # the compiler turns this loop into one instruction
        block |= uint64(data[uint64(at + n)]) << uint64(8 * n)
    return block


@helper
def block_at(data: Bytes, at: int) -> uint64:
    """Read eight bytes as a little-endian integer. They may run into the next text; bytes past the data are zeros."""
    last = len(data) - 8
    return _load(data, at) if at <= last else _load(data, last) >> uint64(8 * (at - last))


@helper
def bytes_at(data: Bytes, at: int, size: int) -> uint64:
    """Read one to eight bytes as a little-endian integer."""
    return block_at(data, at) & (_ALL_BITS >> uint64(64 - 8 * size))


@helper
def holds(data: Bytes, at: int, end: int, text: uint64, size: int) -> bool:
    """Return whether the `packed` text of `size` bytes is found at `at`."""
    return at + size <= end and bytes_at(data, at, size) == text


@helper
def _count_continuations(block: uint64) -> int:
    """Count the UTF-8 continuation bytes in a block, which are those that begin with the bits 10."""
    return signed((((block >> uint64(7)) & ~(block >> uint64(6)) & ONES) * ONES) >> uint64(56))


@helper
def first_flag(flags: uint64) -> int:
    """Return the index of the first byte whose high bit is set, or 8 if there is none."""
    return signed(trailing_zeros(flags)) >> 3


@helper
def flag_range(block: uint64, least: int, most: int) -> uint64:
    """Set the high bit of each byte that lies in the ASCII range from `least` to `most`, and clear all other bits."""
    low = block & LOW_BITS
    return (low + ONES * uint64(128 - least)) & ~(low + ONES * uint64(127 - most)) & ~block & HIGH_BITS


@helper
def find(data: Bytes, at: int, end: int, byte: int) -> int:
    """Return the offset of the next occurrence of `byte`, or `end` if there is none."""
    while at < end:
        flags = flag_range(block_at(data, at) ^ (ONES * uint64(byte)), 0, 0)
        if flags:
            return min(at + first_flag(flags), end)
        at += 8
    return end


@helper
def count_characters(data: Bytes, at: int, end: int) -> int:
    count = end - at
    while at + 8 < end:
        block = block_at(data, at)
        if block & HIGH_BITS:
            count -= _count_continuations(block)
        at += 8
    return count - _count_continuations(bytes_at(data, at, end - at)) if at < end else count


@helper
def mix(key: uint64, more: uint64) -> uint64:
    """Add 64 bits to a hash. Texts with equal hashes count as equal, and the high bits choose a hash table's slot."""
    return ((key >> uint64(29) | key << uint64(35)) ^ more) * _GOLDEN


@helper
def hash_of(data: Bytes, at: int, end: int) -> uint64:
    key = uint64(end - at) * _GOLDEN
    while at + 8 < end:
        key = mix(key, block_at(data, at))
        at += 8
    return mix(key, bytes_at(data, at, end - at)) if at < end else key


@entry_point
def _hash_each(data: Bytes, offsets: Offsets, keys: NDArray[uint64]) -> None:
    for n in range(len(keys)):
        keys[n] = hash_of(data, offsets[n], offsets[n + 1])


def hashes_of(texts: list[str]) -> NDArray[uint64]:
    keys = np.empty(len(texts), uint64)
    _hash_each(*padded_utf8(pa.array(texts, pa.large_string())), keys)
    return keys


@helper
def next_character(data: Bytes, at: int) -> int:
    lead = byte_at(data, at)
    if lead < 0xC0:  # branch prediction lets the CPU continue without waiting for this byte
        return at + 1
    return at + 2 + (lead >= 0xE0) + (lead >= 0xF0)


@helper
def last_character(data: Bytes, start: int, end: int) -> int:
    """Return the offset of the last character of a span. The span must not be empty."""
    at = end - 1
    while at > start and byte_at(data, at) & 0xC0 == 0x80:
        at -= 1
    return at


@helper
def code_at(data: Bytes, at: int) -> int:
    """Return the code point that starts at `at`."""
    lead = byte_at(data, at)
    if lead < 0x80:
        return lead
    block = signed(block_at(data, at))
    more = 1 + (lead >= 0xE0) + (lead >= 0xF0)
    bits = (lead & 63 >> more) << 18 | (block >> 8 & 63) << 12 | (block >> 16 & 63) << 6 | block >> 24 & 63
    return min(bits >> 6 * (3 - more), LAST_CODE)
