"""Reading the entries of a zip file in bounded memory.

`zipfile` would hold the whole directory, and decompress bzip2 and LZMA without a limit.
"""

import bz2
import functools
import io
import lzma
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from beam_tok.sources.archives.entries import (
    CHUNK,
    ArchiveEntry,
    ExpansionLimit,
    NextChunk,
    Window,
    damaged,
    drain,
    tidy_name,
)
from beam_tok.sources.formats.base import BadFile

_END = struct.Struct("<4sH4xHLLH")  # magic, disk, members, the directory's size and offset, the comment's size
_END_64 = struct.Struct("<4s12xL12xQQQ")
_LOCATOR_SIZE = 20
_DIRECTORY_ENTRY = struct.Struct("<4s4xHH4xLLLHHH4xLL")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LONGEST_COMMENT = 0xFFFF
_IN_ZIP64_FIELD = 0xFFFFFFFF
_ENCRYPTED = 0x41
_DIRECTORY_BUFFER = 1 << 20


class _ZipEntry(NamedTuple):
    """An entry of a zip file's central directory."""

    name: str
    raw_name: bytes
    flags: int
    method: int
    checksum: int
    size: int
    packed_size: int
    offset: int
    mode: int


def read_zip(stream: IO[bytes], expansion: ExpansionLimit) -> Iterator[ArchiveEntry]:
    """Yield a zip file's entries in the order of its central directory."""
    count, start, size, shift = _find_directory(stream)
    directory = io.BufferedReader(Window(stream, start, size, "its directory"), min(size + 1, _DIRECTORY_BUFFER))
    found = 0
    while directory.peek(1):
        entry = _next_entry(directory, shift)
        found += 1
        expansion.take_entry(0)
        if not 0 <= entry.offset <= start - entry.packed_size:
            raise damaged(f"its directory puts {entry.name} outside the file")
        if entry.raw_name.endswith((b"/", b"\\")) and not entry.size:
            continue
        start_reading = functools.partial(_start_reading, stream, entry, expansion)
        in_place = functools.partial(_in_place, stream, entry, expansion)
        is_plain = entry.method == zipfile.ZIP_STORED
        yield ArchiveEntry(
            entry.name, entry.size, not stat.S_ISLNK(entry.mode), start_reading, in_place if is_plain else None
        )
    if (found - count) % 0x10000 and count != 0xFFFF:  # old programs let the count overflow
        raise damaged(f"its directory lists {found:,} members where it states {count:,}")


def _find_directory(stream: IO[bytes]) -> tuple[int, int, int, int]:
    """Return the central directory's number of entries, start and size, and the size of any data before the archive."""
    length = stream.seek(0, io.SEEK_END)
    tail_start = stream.seek(max(length - _LONGEST_COMMENT - _END.size - _LOCATOR_SIZE - _END_64.size, 0))
    tail = stream.read()
    at = tail.rfind(b"PK\5\6", 0, max(len(tail) - _END.size + 4, 0))
    if at < 0:
        raise BadFile("is cut short or not a zip archive: it has no directory at its end. Fetch it again.")
    _, disk, count, size, offset, comment = _END.unpack_from(tail, at)
    if tail[at + _END.size + comment :].strip(b"\0\r\n"):  # this directory belongs to a zip file inside it
        raise BadFile("is cut short or damaged: it has more data after its directory. Fetch it again.")
    if at >= _LOCATOR_SIZE + _END_64.size and tail.startswith(b"PK\6\7", at - _LOCATOR_SIZE):
        at -= _LOCATOR_SIZE + _END_64.size
        _, disk, count, size, offset = _END_64.unpack_from(tail, at)
    if disk:
        raise BadFile("is one piece of a split zip archive. Join the pieces with `zip -s 0 FILE --out whole.zip`.")
    start = tail_start + at - size
    stream.seek(0)
    if start < offset or (start > offset and stream.read(4) == b"PK\3\4"):
        raise damaged("its directory is not where it says")
    return count, start, size, start - offset


def _next_entry(directory: IO[bytes], shift: int) -> _ZipEntry:
    try:
        mark, flags, method, checksum, packed, size, *lengths, attributes, offset = _DIRECTORY_ENTRY.unpack(
            directory.read(_DIRECTORY_ENTRY.size)
        )
        if mark != b"PK\1\2":
            raise damaged("its directory can't be read")
        raw_name, extra, _ = map(directory.read, lengths)
        size, packed, offset = _with_zip64([size, packed, offset], extra)
    except struct.error:
        raise damaged("its directory can't be read") from None
    try:
        name = raw_name.decode()  # many programs write UTF-8 without setting its flag
    except UnicodeDecodeError:
        name = raw_name.decode("cp437")
    name = tidy_name(name.replace("\\", "/"))
    return _ZipEntry(name, raw_name, flags, method, checksum, size, packed, offset + shift, attributes >> 16)


def _with_zip64(numbers: list[int], extra: bytes) -> list[int]:
    """Replace the numbers that don't fit four bytes by their values in the Zip64 extra field."""
    at = 0
    while _IN_ZIP64_FIELD in numbers and at < len(extra):
        kind, length = struct.unpack_from("<HH", extra, at)
        if kind == 1:
            wide = iter(struct.unpack_from(f"<{numbers.count(_IN_ZIP64_FIELD)}Q", extra, at + 4))
            return [next(wide) if number == _IN_ZIP64_FIELD else number for number in numbers]
        at += 4 + length
    return numbers


def _compressed_bytes(stream: IO[bytes], entry: _ZipEntry) -> Window:
    """Check an entry's local header, and return its compressed bytes."""
    if entry.flags & _ENCRYPTED:
        raise BadFile(f"holds {entry.name} encrypted. Unpack it with its password, and give the folder.")
    stream.seek(entry.offset)
    header = stream.read(_LOCAL_HEADER.size + len(entry.raw_name))
    if (
        not header.startswith(b"PK\3\4")
        or header[_LOCAL_HEADER.size :] != entry.raw_name
        or len(header) < _LOCAL_HEADER.size
    ):
        raise damaged(f"{entry.name} is not where its directory says")
    _, name_size, extra_size = _LOCAL_HEADER.unpack_from(header)
    return Window(stream, entry.offset + _LOCAL_HEADER.size + name_size + extra_size, entry.packed_size, entry.name)


def _in_place(stream: IO[bytes], entry: _ZipEntry, expansion: ExpansionLimit) -> IO[bytes]:
    drain(_start_reading(stream, entry, expansion))  # this verifies the checksum
    return io.BufferedReader(_compressed_bytes(stream, entry))


def _start_reading(stream: IO[bytes], entry: _ZipEntry, expansion: ExpansionLimit) -> NextChunk:
    """Return a function that gives an entry's next decompressed chunk, and verifies the checksum at the end."""
    expansion.take(entry.size)
    chunks = _unpacked(_compressed_bytes(stream, entry), entry)
    size = checksum = 0

    def next_chunk() -> bytes:
        nonlocal size, checksum
        try:
            chunk = next(chunks, b"") if size < entry.size else b""
        except (zlib.error, lzma.LZMAError, EOFError, struct.error, OSError) as error:
            if isinstance(error, OSError) and (type(error) is not OSError or error.errno):  # bz2 raises a plain OSError
                raise
            raise damaged(f"{entry.name} can't be unpacked ({error})") from None
        size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
        if (size >= entry.size or not chunk) and (size, checksum) != (entry.size, entry.checksum):
            raise damaged(f"{entry.name} doesn't match its checksum")
        return chunk

    return next_chunk


def _unpacked(packed: Window, entry: _ZipEntry) -> Iterator[bytes]:
    if entry.method == zipfile.ZIP_STORED:
        yield from iter(lambda: packed.read(CHUNK), b"")
    elif entry.method == zipfile.ZIP_DEFLATED:
        yield from _inflated(packed)
    elif entry.method in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        with bz2.BZ2File(packed) if entry.method == zipfile.ZIP_BZIP2 else _open_lzma(packed, entry) as file:
            for start in range(0, entry.size, CHUNK):  # LZMA may have no end mark
                yield file.read(min(CHUNK, entry.size - start))
    else:
        method = {9: "Deflate64", 93: "Zstandard", 95: "XZ", 98: "PPMd"}.get(entry.method, f"method {entry.method}")
        raise BadFile(f"holds {entry.name} packed by {method}, which can't be read. Unpack it, and give the folder.")


def _inflated(packed: Window) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof:
        given = inflater.unconsumed_tail or packed.read(CHUNK)
        if chunk := inflater.decompress(given, CHUNK):
            yield chunk
        elif not given:
            return


def _open_lzma(packed: Window, entry: _ZipEntry) -> lzma.LZMAFile:
    bits, window = struct.unpack("<4xBL", packed.read(9))
    options = {"lc": bits % 9, "lp": bits // 9 % 5, "pb": bits // 45, "dict_size": max(min(window, entry.size), 4096)}
    filters = [{"id": lzma.FILTER_LZMA1, **options}]
    return lzma.LZMAFile(io.BufferedReader(packed), format=lzma.FORMAT_RAW, filters=filters)
