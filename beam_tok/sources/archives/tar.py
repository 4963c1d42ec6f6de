"""Reading the entries of a tar file in one pass and in bounded memory.

`tarfile` is used only to parse single headers: on its own it would keep every header in memory, and take a truncated or
damaged one for the end.

A plain tar has no checksum of its members' content. Nor can it be told from a whole one if it is zeroed from exactly
one member's header to its end, and its size fits a blocking factor.
"""

import io
import math
import re
import tarfile
from collections.abc import Iterator
from typing import IO

from beam_tok.sources.archives.entries import (
    CHUNK,
    ArchiveEntry,
    ExpansionLimit,
    NextChunk,
    Window,
    cut_short,
    damaged,
    drain,
    tidy_name,
)
from beam_tok.sources.formats.base import BadFile

_BLOCK = tarfile.BLOCKSIZE
_ZEROS = bytes(_BLOCK)
_END_MARK = 2 * _BLOCK
_LARGEST_RECORD = 16 << 20  # the record size of `tar -b 32768`
_LARGEST_USUAL_RECORD = 1 << 20
_LARGEST_HEADER = 16 << 20
_PAX = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
_EXTENDED_HEADERS = (*_PAX, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_WITHOUT_CONTENT = (tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE)
_FOLDERS_AND_LABELS = (tarfile.DIRTYPE, b"D", b"V")
_PAX_FIELD = re.compile(rb"(\d{1,9}) ([^=]+)=")


class _Content:
    """The bytes that follow a tar header."""

    def __init__(self, stream: IO[bytes], size: int, name: str) -> None:
        self._stream, self._left, self._name = stream, size, name
        self._padding = -size % _BLOCK
        self.start = stream.tell() if stream.seekable() else None
        self._size = size

    def next_chunk(self) -> bytes:
        wanted = min(self._left, CHUNK)
        if len(chunk := self._stream.read(wanted)) < wanted:
            raise cut_short(f"inside {self._name}")
        self._left -= wanted
        return chunk

    def start_reading(self) -> NextChunk:
        return self.next_chunk

    def in_place(self) -> IO[bytes]:
        return io.BufferedReader(Window(self._stream, self.start or 0, self._size, self._name))

    def ends_in_zeros(self) -> bool:
        """Return whether content that was skipped ends in zeros.

        A stream that can't seek is not checked, since it is compressed and has a checksum.
        """
        if self.start is None or not self._size:
            return False
        position, size = self._stream.tell(), min(self._size, 64)
        self._stream.seek(self.start + self._size - size)
        tail = self._stream.read(size)
        self._stream.seek(position)
        return not any(tail)

    def skip(self) -> None:
        if self.start is None:
            self._left += self._padding
            drain(self.next_chunk)
        else:
            self._stream.seek(self.start + self._size + self._padding)


class _PaddingCheck:
    """Distinguishes the zeros that pad a tar archive's last record from zeros in the place of lost members."""

    def __init__(self) -> None:
        self._common_length = self._most_padding = 0
        self.place = ""  # where the first unusually long padding is, for the error message

    def fits(self, zeros: int, length: int, last: _Content | None, place: str) -> bool:
        """Return whether an archive of `length` bytes can end in so many zeros.

        Lost members look like the padding of a record of an unusual size. So that size must fit every archive in the
        file, and the zeros must not start inside the last member.
        """
        padding = zeros - _END_MARK
        self._common_length = math.gcd(self._common_length, length)
        if padding > max(tarfile.RECORDSIZE, min(length & -length, _LARGEST_USUAL_RECORD)):
            self.place = self.place or place
            if last and last.ends_in_zeros():
                return False
            self._most_padding = max(self._most_padding, padding)
        records = range(self._most_padding + _BLOCK, min(self._common_length, _LARGEST_RECORD) + 1, _BLOCK)
        return not self._most_padding or any(self._common_length % record == 0 for record in reversed(records))


def read_tar(stream: IO[bytes], expansion: ExpansionLimit) -> Iterator[ArchiveEntry]:
    """Yield a tar file's entries. Reading continues past the end mark, to concatenated archives and the checksum."""
    fields: dict[bytes, bytes] = {}
    offset = start = 0
    place, padding_check, content = "before its first member", _PaddingCheck(), None
    while True:
        block, zeros = _next_block(stream)
        if zeros or len(block) < _BLOCK:
            expansion.take(zeros)
            if not (offset or zeros) and block:
                raise _no_header(0, place)
            if zeros < _BLOCK:
                raise cut_short(f"{place}, without an end mark")
            if (
                fields
                or (block and zeros < _END_MARK)
                or not padding_check.fits(zeros, offset + zeros - start, content, place)
            ):
                raise damaged(f"it has zeros in place of members {padding_check.place or place}")
            if not block:
                return
            offset = start = offset + zeros
        header = _header(block, offset, place)
        if header.type in _EXTENDED_HEADERS:
            size = header.size
            expansion.take_entry(size)
            fields |= _fields(stream, header, place)
        else:
            name, size = _name_and_size(header, fields)
            expansion.take_entry(size)
            content = _Content(stream, size, name)
            if header.type not in _FOLDERS_AND_LABELS:
                in_place = None if content.start is None else content.in_place
                yield ArchiveEntry(name, size, header.isreg(), content.start_reading, in_place)
            content.skip()
            fields, place = {}, f"after the start of {name or 'its top folder'}"
        offset += _BLOCK + size + -size % _BLOCK


def _next_block(stream: IO[bytes]) -> tuple[bytes, int]:
    """Return the next block that is not all zeros, and the number of zeros before it."""
    zeros = 0
    while (block := stream.read(_BLOCK)) and _ZEROS.startswith(block) and zeros <= _LARGEST_RECORD + _END_MARK:
        zeros += len(block)
    return block, zeros


def _no_header(offset: int, place: str) -> BadFile:
    if offset:
        return damaged(f"it has no valid header at byte {offset:,}, {place}")
    return BadFile(
        "is not a tar archive, or is damaged at its start. If it is compressed, set compression or give it the "
        "suffix, as in .tar.gz. Else fetch it again, or leave it out with exclude."
    )


def _header(block: bytes, offset: int, place: str) -> tarfile.TarInfo:
    try:
        header = tarfile.TarInfo.frombuf(block, "utf-8", "backslashreplace")
    except tarfile.HeaderError:
        raise _no_header(offset, place) from None
    if header.size < 0:
        raise _no_header(offset, place)
    if block[257:265] == tarfile.GNU_MAGIC:  # `tar -g` stores times where tarfile expects the start of the name
        header.name = block[:100].partition(b"\0")[0].decode(errors="backslashreplace")
    return header


def _fields(stream: IO[bytes], header: tarfile.TarInfo, place: str) -> dict[bytes, bytes]:
    """Read an extended header (pax or GNU), and return what it says about the next entry."""
    if header.size > _LARGEST_HEADER:
        raise damaged(f"it has a header of over {_LARGEST_HEADER >> 20} MiB {place}")
    content = _Content(stream, header.size, f"a header {place}")
    text = b"".join(iter(content.next_chunk, b""))
    content.skip()
    if header.type == tarfile.GNUTYPE_LONGNAME:
        return {b"path": text.partition(b"\0")[0]}
    fields, at = {}, 0
    while header.type in _PAX and at < len(text) and text[at]:
        field = _PAX_FIELD.match(text, at)
        end = at + int(field[1]) if field else 0
        if not field or end <= field.end() or text[end - 1 : end] != b"\n":
            raise damaged(f"it has an extended header that can't be read {place}")
        if field[2] in (b"path", b"size"):
            fields[field[2]] = text[field.end() : end - 1]
        elif field[2].startswith(b"GNU.sparse."):
            fields[b"sparse"] = b""
        at = end
    return fields


def _name_and_size(header: tarfile.TarInfo, fields: dict[bytes, bytes]) -> tuple[str, int]:
    name = tidy_name(fields[b"path"].decode(errors="backslashreplace") if b"path" in fields else header.name)
    if header.type == tarfile.GNUTYPE_SPARSE or b"sparse" in fields:
        raise BadFile(f"holds {name} as a sparse file, which can't be streamed. Pack it again without --sparse.")
    if header.type in _WITHOUT_CONTENT or header.isdir():
        return name, 0
    if b"size" in fields and not re.fullmatch(rb"\d{1,19}", fields[b"size"]):
        raise damaged(f"the size of {name} is no number")
    return name, int(fields.get(b"size", header.size))
