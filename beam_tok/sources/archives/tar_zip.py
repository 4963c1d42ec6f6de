"""Reading the entries of tar and zip files in one pass and in bounded memory.

`tarfile` is used only to parse single headers: on its own it would keep every header in memory, and take a truncated or
damaged one for the end. `zipfile` would hold the whole directory, and decompress bzip2 and LZMA without a limit.
"""

import bz2
import functools
import io
import lzma
import math
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from beam_tok.config.values import format_size
from beam_tok.sources.formats.base import BadFile

CHUNK = 1 << 18
MAX_EXPANSION = 500
ALWAYS_ALLOWED = 256 * 10**6  # unpacked bytes, however small the archive
_COST_OF_AN_ENTRY = 256  # bytes that are counted for each entry, so that empty ones count too

NextChunk = Callable[[], bytes]  # returns b"" at the end


class ArchiveEntry(NamedTuple):
    """A file or a link in an archive. It can be read until the next entry is requested."""

    name: str
    size: int
    is_file: bool
    start_reading: Callable[[], NextChunk]
    in_place: Callable[[], IO[bytes]] | None = None  # opens it for seeking, if it is stored uncompressed


class ExpansionLimit:
    """The limit on how many bytes an archive may unpack to, including the archives and compressed files in it."""

    def __init__(self, stored_size: int) -> None:
        self.used, self._most = 0, max(ALWAYS_ALLOWED, MAX_EXPANSION * stored_size)

    def take(self, size: int) -> None:
        self.used += size
        if self.used > self._most:
            raise BadFile(
                f"unpacks past the limit of {format_size(self._most)}: an archive may grow to {MAX_EXPANSION} times "
                f"its size, or to {format_size(ALWAYS_ALLOWED)}. If you trust it, unpack it and give the folder."
            )

    def take_entry(self, size: int) -> None:
        self.take(size + _COST_OF_AN_ENTRY)


def cut_short(place: str) -> BadFile:
    return BadFile(f"is cut short: it ends {place}. Fetch it again.")


def damaged(sign: str) -> BadFile:
    return BadFile(f"is damaged: {sign}. Fetch it again.")


def tidy_name(name: str) -> str:
    """Return the path that unpacking would give an entry."""
    return "/".join(segment for segment in name.split("/") if segment not in ("", ".", ".."))


def drain(next_chunk: NextChunk) -> None:
    while next_chunk():
        pass


class Window(io.RawIOBase):
    """A byte range of a stream, as a stream of its own. It seeks before each read, since others share the stream."""

    def __init__(self, stream: IO[bytes], start: int, size: int, name: str) -> None:
        self._stream, self._start, self._size, self._name = stream, start, size, name
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        wanted = left if size < 0 else min(size, left)
        if not wanted:
            return b""
        self._stream.seek(self._start + self._position)
        if len(content := self._stream.read(wanted)) < wanted:
            raise cut_short(f"inside {self._name}")
        self._position += wanted
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


# Tar.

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


# Zip.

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
        raise BadFile("is cut short or damaged: it goes on after its directory. Fetch it again.")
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
