"""The decorators and UTF-8 readers of FineWeb's kernels. A span is `data[start:end]`, and `at` is a byte offset."""

import importlib
import mmap
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy import uint64
from numpy.typing import NDArray

from beam_tok.curation.columns import Bytes, Offsets, utf8_of
from beam_tok.curation.kernels.compiled import F, kernel, numba

trailing_zeros = importlib.import_module("numba.cpython.unsafe.numbers").trailing_zeros

_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def entry(function: F) -> F:
    """A kernel whose cache is named after this whole folder, since numba sees no change in another file's callee."""
    function.__qualname__ += f"_{_SOURCES:08x}"
    return kernel(function)


def part(function: F) -> F:
    """Called by kernels only. It can't allocate, and so spends no time on counting references to arrays."""
    return cast(F, numba.extending.register_jitable(_nrt=False, no_cfunc_wrapper=True, error_model="numpy")(function))


# A NumPy record, whose fields may be arrays. Kernels pass it as one pointer.
Record = Any
# Hashes and blocks are unsigned, so that they may overflow. All else is signed, since numba makes a float of a mix.
signed: Callable[[Any], int] = np.int64  # type: ignore[assignment]

LF, CR = 10, 13
ONES = uint64(0x0101010101010101)
HIGH_BITS = uint64(0x8080808080808080)
LOW_BITS = uint64(0x7F7F7F7F7F7F7F7F)
CASE_BITS = uint64(0x2020202020202020)
_ALL_BITS = uint64(2**64 - 1)
_GOLDEN = uint64(0x9E3779B97F4A7C15)


def padded_utf8(texts: pa.Array) -> tuple[Bytes, Offsets]:
    """As `utf8_of`, with the eight bytes at least that `block_at` needs."""
    data, offsets = utf8_of(texts)
    return (data if len(data) >= 8 else np.frombuffer(data.tobytes().ljust(8), np.uint8)), offsets


def new_record(layout: np.dtype[Any]) -> Record:
    """Its arrays take memory only as far as they are used. NumPy's own would each take a huge page."""
    return np.frombuffer(mmap.mmap(-1, layout.itemsize, access=mmap.ACCESS_COPY), layout)[0]


def packed(text: str) -> uint64:
    """Up to eight bytes, as `bytes_at` gives them."""
    return uint64(int.from_bytes(text.encode(), "little"))


@part
def byte_at(data: Bytes, at: int) -> int:
    return signed(data[uint64(at)])  # an unsigned index spares the test for a negative one


@part
def _load(data: Bytes, at: int) -> uint64:
    block = uint64(0)
    for n in range(8):  # the compiler makes one instruction of this
        block |= uint64(data[uint64(at + n)]) << uint64(8 * n)
    return block


@part
def block_at(data: Bytes, at: int) -> uint64:
    """Eight bytes, the first lowest. They may run into the next text; past the last they are zeros."""
    last = len(data) - 8
    return _load(data, at) if at <= last else _load(data, last) >> uint64(8 * (at - last))


@part
def bytes_at(data: Bytes, at: int, size: int) -> uint64:
    """From one to eight bytes."""
    return block_at(data, at) & (_ALL_BITS >> uint64(64 - 8 * size))


@part
def holds(data: Bytes, at: int, end: int, text: uint64, size: int) -> bool:
    """Whether a `packed` text of that size stands here."""
    return at + size <= end and bytes_at(data, at, size) == text


@part
def _count_continuations(block: uint64) -> int:
    """Bytes that begin with the bits 10."""
    return signed((((block >> uint64(7)) & ~(block >> uint64(6)) & ONES) * ONES) >> uint64(56))


@part
def first_flag(flags: uint64) -> int:
    """Which byte is the first to be flagged by its high bit; 8 if none is."""
    return signed(trailing_zeros(flags)) >> 3


@part
def flag_range(block: uint64, least: int, most: int) -> uint64:
    """Flags the bytes that lie in a range of ASCII."""
    low = block & LOW_BITS
    return (low + ONES * uint64(128 - least)) & ~(low + ONES * uint64(127 - most)) & ~block & HIGH_BITS


@part
def find(data: Bytes, at: int, end: int, byte: int) -> int:
    """Where the byte next stands, or `end`."""
    while at < end:
        flags = flag_range(block_at(data, at) ^ (ONES * uint64(byte)), 0, 0)
        if flags:
            return min(at + first_flag(flags), end)
        at += 8
    return end


@part
def count_characters(data: Bytes, at: int, end: int) -> int:
    count = end - at
    while at + 8 < end:
        block = block_at(data, at)
        if block & HIGH_BITS:
            count -= _count_continuations(block)
        at += 8
    return count - _count_continuations(bytes_at(data, at, end - at)) if at < end else count


@part
def mix(key: uint64, more: uint64) -> uint64:
    """One step of the hash. Texts with the same 64 bits count as the same, and the high bits choose a table's slot."""
    return ((key >> uint64(29) | key << uint64(35)) ^ more) * _GOLDEN


@part
def hash_of(data: Bytes, at: int, end: int) -> uint64:
    key = uint64(end - at) * _GOLDEN
    while at + 8 < end:
        key = mix(key, block_at(data, at))
        at += 8
    return mix(key, bytes_at(data, at, end - at)) if at < end else key


@entry
def _hash_each(data: Bytes, offsets: Offsets, keys: NDArray[uint64]) -> None:
    for n in range(len(keys)):
        keys[n] = hash_of(data, offsets[n], offsets[n + 1])


def hashes_of(texts: list[str]) -> NDArray[uint64]:
    keys = np.empty(len(texts), uint64)
    _hash_each(*padded_utf8(pa.array(texts, pa.large_string())), keys)
    return keys


@part
def next_character(data: Bytes, at: int) -> int:
    lead = byte_at(data, at)
    if lead < 0xC0:  # a branch, which the processor guesses, lets it read on without waiting for this byte
        return at + 1
    return at + 2 + (lead >= 0xE0) + (lead >= 0xF0)


@part
def last_character(data: Bytes, start: int, end: int) -> int:
    """Where the last character of a span begins. The span is not empty."""
    at = end - 1
    while at > start and byte_at(data, at) & 0xC0 == 0x80:
        at -= 1
    return at


@part
def code_at(data: Bytes, at: int) -> int:
    lead = byte_at(data, at)
    if lead < 0x80:
        return lead
    block = signed(block_at(data, at))
    more = 1 + (lead >= 0xE0) + (lead >= 0xF0)
    bits = (lead & 63 >> more) << 18 | (block >> 8 & 63) << 12 | (block >> 16 & 63) << 6 | block >> 24 & 63
    return min(bits >> 6 * (3 - more), 0x10FFFF)
