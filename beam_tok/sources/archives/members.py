"""Going through an archive's members, and through those of the archives in it."""

import contextlib
import functools
import io
import itertools
from collections.abc import Iterator
from typing import IO

from beam_tok.blocks import File, Members, Within
from beam_tok.config import SourceConfig
from beam_tok.config.values import format_size
from beam_tok.errors import listed
from beam_tok.sources import content
from beam_tok.sources.archives import tar, zip
from beam_tok.sources.archives.names import archive_named, may_hide_tar
from beam_tok.sources.archives.parts import CHUNK, Allowance, NextChunk, Part, drain
from beam_tok.sources.archives.webdataset import half_of
from beam_tok.sources.formats.base import BadFile
from beam_tok.sources.formats.registry import FORMATS, describe_name
from beam_tok.sources.records import encoding_of, explained, is_streamed
from beam_tok.sources.selection import Listed, exclusion, format_of, kind_of, reason_to_skip
from beam_tok.sources.streams import as_utf8, from_chunks
from beam_tok.storage import Entry

MAX_NESTING = 3  # archives within one another, the outermost included
MOST_HELD = 256 * 10**6  # of a member that can't be streamed
HEAD_SIZE = 1 << 20  # holds the first block of any compression
LINK, OTHER_KIND = "link", "other kind"


def starts_a_tar(head: bytes, compression: str) -> bool:
    with as_utf8(io.BufferedReader(io.BytesIO(head)), compression, "utf-8") as stream:
        return content.is_tar(stream.read(content.HEAD_SIZE))


class Member:
    """It can be opened once, and only until the next one is asked for."""

    def __init__(self, part: Part, name: str, holder: File, file: File, walk: "Walk") -> None:
        self.name, self.file = name, file  # the name is its path in the outermost archive
        self.skipped: str | None = None  # the reason
        self._part, self._holder, self._walk = part, holder, walk
        self._next_chunk: NextChunk | None = None
        self._head = b""

    def _read(self) -> bytes:
        with explained(self._holder, self._walk.source):
            self._next_chunk = self._next_chunk or self._part.start_reading()
            return self._next_chunk()

    def _read_head(self) -> bytes:
        while len(self._head) < min(HEAD_SIZE, self._part.size):
            self._head += self._read()
        return self._head

    def holds_tar(self) -> bool:
        with explained(self.file, self._walk.source):
            return starts_a_tar(self._read_head(), self.file.compression)

    def _stored(self) -> IO[bytes]:
        head = self._read_head()
        if len(head) in content.POINTER_SIZES and content.is_lfs_pointer(head):
            raise BadFile(content.LFS_POINTER)
        if len(head) == self._part.size:
            return io.BufferedReader(io.BytesIO(head))
        return from_chunks(self._read, head)

    def _seekable(self) -> IO[bytes]:
        size = self._part.size
        if self.file.compression != "none":
            raise BadFile(f"is {self.file.format} inside {self.file.compression}, which can't be read. Unpack it.")
        if self._part.in_place and size > HEAD_SIZE:
            with explained(self._holder, self._walk.source):
                return self._part.in_place()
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
        """Yield the stream for its format. Failures name the archive and the member."""
        with explained(self.file, self._walk.source), contextlib.ExitStack() as stack:
            if not self.file.format:
                raise BadFile(f"has a name that doesn't tell its format. Set format to one of {listed(FORMATS)}.")
            yield self._unpacked(stack) if is_streamed(self.file) else self._seekable()
            if self._next_chunk:  # a checksum counts only once all is read
                drain(self._read)


class Walk:
    """One pass through an archive."""

    def __init__(self, archive: File, choice: Members, source: SourceConfig, stored: IO[bytes]) -> None:
        self.source = source.model_copy(update={"extensions": choice.extensions, "exclude": choice.exclude})
        self.allowance = Allowance(_size_of(stored) if archive.download else archive.size)
        self._archive, self._choice = archive, choice
        self._is_excluded = exclusion(self.source)
        self._numbers = itertools.count()

    def counted_chunk(self, stream: IO[bytes]) -> bytes:
        chunk = stream.read(CHUNK)
        self.allowance.take(len(chunk))
        return chunk

    def members(self, stream: IO[bytes]) -> Iterator[Member]:
        """In their stored order. An inner archive that is opened gives its members in place of itself."""
        return self._members(self._archive, stream, "", 1)

    def _members(self, holder: File, stream: IO[bytes], folder: str, depth: int) -> Iterator[Member]:
        for part in (tar if holder.format == "tar" else zip).read_parts(stream, self.allowance):
            member = self._member(part, folder + part.name, holder)
            if not (part.is_file and self._enters(member)):
                member.skipped = self._reason_to_skip(member) if part.is_file else LINK
                yield member
                continue
            with member.open() as inner:
                if depth == MAX_NESTING:
                    raise BadFile(
                        f"is past the limit of {MAX_NESTING} archives nested in one another. "
                        "Unpack the outer ones, or leave it out with exclude."
                    )
                yield from self._members(member.file, inner, f"{member.name}/", depth + 1)

    def _member(self, part: Part, name: str, holder: File) -> Member:
        archive, base = self._archive, name.rpartition("/")[2]
        format, compression = format_of(base, self.source) or "", describe_name(base)[2]
        place = Within(archive, next(self._numbers))
        path, relative = f"{archive.path}/{name}", f"{archive.name}/{name}"
        file = File(path, relative, part.size, archive.version, format, compression, within=place)
        return Member(part, name, holder, file, self)

    def _enters(self, member: Member) -> bool:
        """Whether it is an archive to go into. If so, its file now says which kind."""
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
            member.file = member.file._replace(format="json")  # fields go with their text, whatever the settings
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
