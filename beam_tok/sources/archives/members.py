"""Reading the members of an archive as records, including nested archives and WebDataset samples."""

import contextlib
import functools
import io
import itertools
import re
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import IO

from beam_tok.block import File, Members, Span, Within
from beam_tok.config import SourceConfig
from beam_tok.config.values import format_size
from beam_tok.errors import listed
from beam_tok.sources import streams
from beam_tok.sources.archives.entries import CHUNK, ArchiveEntry, ExpansionLimit, NextChunk, drain
from beam_tok.sources.archives.tar import read_tar
from beam_tok.sources.archives.zip import read_zip
from beam_tok.sources.formats.base import BadFile, BadRecord, FileTooLarge, NoDocument, Request
from beam_tok.sources.formats.json_parser import parse_object
from beam_tok.sources.formats.registry import FORMATS, archive_named, describe_name, is_streamed, may_hide_tar
from beam_tok.sources.records import LocatedRecord, Read, encoding_of, explained
from beam_tok.sources.selection import (
    MAIN_KIND_SHARE,
    Listed,
    Table,
    exclusion,
    folders_above,
    format_of,
    kind_of,
    reason_to_skip,
    tables_logged_by,
)
from beam_tok.sources.streams import as_utf8, from_chunks
from beam_tok.storage import Entry

# WebDataset samples.

MOST_WAITING = 10_000  # samples that are held while the first of them still lacks its .txt or .json
_MOST_WAITING_BYTES = 32 * 10**6
_HALF = re.compile(r"(.*)\.(txt|json)(?:\.(?:gz|zst|bz2|xz))?", re.I | re.S)


def half_of(name: str) -> tuple[str, str] | None:
    """Return the key of a member's WebDataset sample, and "txt" or "json". Return None for other names."""
    match = _HALF.fullmatch(name)
    return (match[1], match[2].lower()) if match else None


def are_samples(names: Iterable[str]) -> bool:
    """Return whether members look like WebDataset samples: at least half of the .txt and .json files are in pairs."""
    halves = set(filter(None, map(half_of, names)))
    paired = sum((key, "json") in halves for key, kind in halves if kind == "txt")
    return paired > 0 and 4 * paired >= len(halves)


@dataclass
class _Sample:
    key: str
    halves: dict[str, LocatedRecord] = field(default_factory=dict)
    size: int = 0


class Samples:
    """Joins the two halves of each WebDataset sample: a .txt with the text, and a .json with its fields.

    `tar` doesn't always store the halves next to each other. Samples are yielded in the order of their first halves.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._waiting: deque[_Sample] = deque()
        self._open: dict[str, _Sample] = {}
        self._size = 0

    def add(self, key: str, kind: str, half: LocatedRecord, size: int) -> Iterator[LocatedRecord]:
        """Add one half, and yield the samples that are complete or can't be held any longer."""
        sample = self._open.get(key)
        if sample is None or kind in sample.halves:
            sample = self._open[key] = _Sample(key)
            self._waiting.append(sample)
        sample.halves[kind] = half
        sample.size += size
        self._size += size
        while self._waiting and (len(self._waiting[0].halves) == 2 or self._is_full()):
            yield self._first()

    def rest(self) -> Iterator[LocatedRecord]:
        """Yield the samples that are still held at the end of the archive."""
        while self._waiting:
            yield self._first()

    def _is_full(self) -> bool:
        return len(self._waiting) > (MOST_WAITING if self._size <= _MOST_WAITING_BYTES else 1)

    def _first(self) -> LocatedRecord:
        sample = self._waiting.popleft()
        self._size -= sample.size
        if self._open.get(sample.key) is sample:
            del self._open[sample.key]
        if "txt" not in sample.halves:
            return self._without_text(sample.halves["json"][0])
        file, position, text = sample.halves["txt"]
        beside, _, fields = sample.halves.get("json", (file, 0, {}))
        if isinstance(text, BadRecord):
            return file, position, text
        if isinstance(fields, BadRecord):
            return beside, 0, fields
        return file, position, self._joined(text, fields)

    def _without_text(self, file: File) -> LocatedRecord:
        self._request.warn(
            f"{self._request.span.file.path} has .json members with no .txt near them, which are skipped. "
            "If their texts lie elsewhere in it, pack it again with `tar --sort=name`."
        )
        return file, 0, NoDocument("member_without_text")

    def _joined(self, text: Mapping[str, object], fields: Mapping[str, object]) -> dict[str, object]:
        source = self._request.source
        content = text[source.text_field[0]]
        own_id = {} if source.id_field == "id" else {"id": text["id"]}
        return {**fields, **own_id, "text": content, "txt": content}


# Walking through the members.

MAX_NESTING = 3  # levels of archives, including the outermost
MOST_HELD = 256 * 10**6  # bytes of a member that must be read into memory, since its format needs to seek
HEAD_SIZE = 1 << 20  # enough for the first block of any compression
LINK, OTHER_KIND = "link", "other kind"


def starts_a_tar(head: bytes, compression: str) -> bool:
    with as_utf8(io.BufferedReader(io.BytesIO(head)), compression, "utf-8") as stream:
        return streams.is_tar(stream.read(streams.HEAD_SIZE))


class Member:
    """A file in an archive. It can be opened once, and only until the walk moves on to the next member."""

    def __init__(self, entry: ArchiveEntry, name: str, parent: File, file: File, walk: "Walk") -> None:
        self.name, self.file = name, file  # the name is its path in the outermost archive
        self.skipped: str | None = None  # the reason, if the member is not read
        self._entry, self._parent, self._walk = entry, parent, walk
        self._next_chunk: NextChunk | None = None
        self._head = b""

    def _read(self) -> bytes:
        with explained(self._parent, self._walk.source):
            self._next_chunk = self._next_chunk or self._entry.start_reading()
            return self._next_chunk()

    def _read_head(self) -> bytes:
        while len(self._head) < min(HEAD_SIZE, self._entry.size):
            self._head += self._read()
        return self._head

    def holds_tar(self) -> bool:
        with explained(self.file, self._walk.source):
            return starts_a_tar(self._read_head(), self.file.compression)

    def _stored(self) -> IO[bytes]:
        head = self._read_head()
        if len(head) in streams.POINTER_SIZES and streams.is_lfs_pointer(head):
            raise BadFile(streams.LFS_POINTER)
        if len(head) == self._entry.size:
            return io.BufferedReader(io.BytesIO(head))
        return from_chunks(self._read, head)

    def _seekable(self) -> IO[bytes]:
        size = self._entry.size
        if self.file.compression != "none":
            raise BadFile(f"is {self.file.format} inside {self.file.compression}, which can't be read. Unpack it.")
        if self._entry.in_place and size > HEAD_SIZE:
            with explained(self._parent, self._walk.source):
                return self._entry.in_place()
        if size > MOST_HELD:
            raise BadFile(
                f"is {self.file.format}, which can't be streamed, and over {format_size(MOST_HELD)}. "
                "Unpack the archive, or pack it again without compression."
            )
        return io.BytesIO(self._stored().read(size))

    def _unpacked(self, stack: contextlib.ExitStack) -> IO[bytes]:
        stream = self._stored()
        if self.file.compression != "none":
            inflated = stack.enter_context(as_utf8(stream, self.file.compression, "utf-8"))
            stream = from_chunks(functools.partial(self._walk.counted_chunk, inflated))
        return stack.enter_context(as_utf8(stream, "none", encoding_of(self.file, self._walk.source)))

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yield the stream that the member's format reads. Errors name the archive and the member."""
        with explained(self.file, self._walk.source), contextlib.ExitStack() as stack:
            if not self.file.format:
                raise BadFile(f"has a name that doesn't tell its format. Set format to one of {listed(FORMATS)}.")
            yield self._unpacked(stack) if is_streamed(self.file) else self._seekable()
            if self._next_chunk:  # the checksum is verified only at the member's end
                drain(self._read)


class Walk:
    """One pass through an archive, which decides for each member whether it is read."""

    def __init__(self, archive: File, choice: Members, source: SourceConfig, stored: IO[bytes]) -> None:
        self.source = source.model_copy(update={"extensions": choice.extensions, "exclude": choice.exclude})
        self.expansion = ExpansionLimit(_size_of(stored) if archive.download else archive.size)
        self._archive, self._choice = archive, choice
        self._is_excluded = exclusion(self.source)
        self._numbers = itertools.count()

    def counted_chunk(self, stream: IO[bytes]) -> bytes:
        """Read a decompressed chunk, and count it towards the limit on the archive's expansion."""
        chunk = stream.read(CHUNK)
        self.expansion.take(len(chunk))
        return chunk

    def members(self, stream: IO[bytes]) -> Iterator[Member]:
        """Yield the members in their stored order. A nested archive that is opened is replaced by its own members."""
        return self._members(self._archive, stream, "", 1)

    def _members(self, parent: File, stream: IO[bytes], folder: str, depth: int) -> Iterator[Member]:
        for entry in (read_tar if parent.format == "tar" else read_zip)(stream, self.expansion):
            member = self._member(entry, folder + entry.name, parent)
            if not (entry.is_file and self._enters(member)):
                member.skipped = self._reason_to_skip(member) if entry.is_file else LINK
                yield member
                continue
            with member.open() as inner:
                if depth == MAX_NESTING:
                    raise BadFile(
                        f"is past the limit of {MAX_NESTING} archives nested in one another. "
                        "Unpack the outer ones, or leave it out with exclude."
                    )
                yield from self._members(member.file, inner, f"{member.name}/", depth + 1)

    def _member(self, entry: ArchiveEntry, name: str, parent: File) -> Member:
        archive, base = self._archive, name.rpartition("/")[2]
        format, compression = format_of(base, self.source) or "", describe_name(base)[2]
        place = Within(archive, next(self._numbers))
        path, relative = f"{archive.path}/{name}", f"{archive.name}/{name}"
        file = File(path, relative, entry.size, archive.version, format, compression, within=place)
        return Member(entry, name, parent, file, self)

    def _enters(self, member: Member) -> bool:
        """Return whether the member is a nested archive to open. If so, set its file's format and compression."""
        base = member.name.rpartition("/")[2]
        if not (self._choice.opens_archives and (archive_named(base) or may_hide_tar(base))):
            return False
        if self._left_out(member, any_extension=True):
            return False
        if inner := archive_named(base, is_tar=may_hide_tar(base) and member.holds_tar()):
            member.file = member.file._replace(format=inner[0], compression=inner[1])
        return inner is not None

    def _left_out(self, member: Member, *, any_extension: bool) -> str | None:
        candidate = as_listed(member)
        if self._is_excluded(candidate):
            return "excluded"
        return reason_to_skip(candidate, self.source, any_extension=any_extension)

    def _reason_to_skip(self, member: Member) -> str | None:
        if self._choice.has_samples and (half := half_of(member.name)) and half[1] == "json":
            member.file = member.file._replace(format="json")  # a sample's fields are read whatever the settings
            return self._left_out(member, any_extension=True)
        base = member.name.rpartition("/")[2]
        is_other = archive_named(base) or self._choice.kind not in (None, kind_of(base))
        return self._left_out(member, any_extension=False) or (OTHER_KIND if is_other else None)


def as_listed(member: Member) -> Listed:
    return Listed(Entry(member.file.path, member.file.size, ""), member.name, member.name, False)


def _size_of(stored: IO[bytes]) -> int:
    position, size = stored.tell(), stored.seek(0, io.SEEK_END)
    stored.seek(position)
    return size


# Reading their records.

_NAMES_REMEMBERED = 100_000


def read_archive(
    stream: IO[bytes], stored: IO[bytes], choice: Members, request: Request, read: Read
) -> Generator[LocatedRecord]:
    """Yield the records of the chosen members, and a `NoDocument` for each member that is skipped."""
    walk = Walk(request.span.file, choice, request.source, stored)
    samples, warnings, tables = Samples(request), _MemberWarnings(request, choice), _TableCheck()
    for member in walk.members(stream):
        warnings.note(member)
        tables.note(member)
        if member.skipped:
            yield member.file, 0, NoDocument(f"member_{member.skipped.replace(' ', '_')}")
        elif choice.has_samples and (half := half_of(member.name)):
            yield from samples.add(*half, *_read_half(member, half[1], request, read))
        else:
            with member.open() as content:
                own = replace(request, span=Span(member.file))
                for position, record in read(content, own):
                    yield member.file, position, record
    yield from samples.rest()
    warnings.finish()


def _read_half(member: Member, kind: str, request: Request, read: Read) -> tuple[LocatedRecord, int]:
    """Return the one record of a sample's half, and the bytes that it takes in memory."""
    own = replace(request, span=Span(member.file))
    with member.open() as stream:
        if kind == "txt":
            position, record = next(read(stream, own))
            size = 0 if isinstance(record, Exception) else len(record[request.source.text_field[0]])
            size += len(record.head) if isinstance(record, FileTooLarge) else 0
            return (member.file, position, record), size
        content = streams.read_up_to(stream, request.max_record_size)
    fields = request.too_large() if len(content) > request.max_record_size else parse_object(bytes(content), own)
    return (member.file, 0, fields), len(content)


class _TableCheck:
    """Raises an error if Parquet members belong to a table, whether its log comes before or after them."""

    def __init__(self) -> None:
        self._tables: dict[str, Table] = {}
        self._folders: set[str] = set()

    def note(self, member: Member) -> None:
        logged = {table.folder: table for table in tables_logged_by([member.file.path])}
        above = folders_above([member.file.path] if member.file.format == "parquet" and not member.skipped else [])
        self._tables |= logged
        self._folders |= above
        for folder in (*logged, *above):
            if folder in self._folders and (table := self._tables.get(folder)):
                raise BadFile(f"can't be read as it is: {table.problem} Unpack it. {table.fix}")


class _MemberWarnings:
    """Warns of repeated names and of much skipped data, which the launcher's sample of a few archives can miss."""

    def __init__(self, request: Request, choice: Members) -> None:
        self._path, self._warn, self._choice = request.span.file.path, request.warn, choice
        self._names: set[int] = set()
        self._has_repeats = False
        self._read_size = 0
        self._other_sizes: Counter[str] = Counter()

    def note(self, member: Member) -> None:
        if member.skipped == OTHER_KIND and (kind := kind_of(member.name.rpartition("/")[2])) in FORMATS:
            self._other_sizes[kind] += member.file.size
        if member.skipped:
            return
        self._read_size += member.file.size
        if hash(member.name) in self._names and not self._has_repeats:
            self._has_repeats = True
            self._warn(f"{self._path} holds {member.name} more than once, and each is read. To read one, unpack it.")
        if len(self._names) == _NAMES_REMEMBERED:
            self._names.clear()
        self._names.add(hash(member.name))

    def finish(self) -> None:
        if self._read_size < MAIN_KIND_SHARE * (self._read_size + self._other_sizes.total()):
            self._warn(
                f"{self._path} holds {self._other_sizes.most_common(1)[0][0]} members, which are skipped since the "
                f"source's data is {self._choice.kind}. To read them, set extensions."
            )
