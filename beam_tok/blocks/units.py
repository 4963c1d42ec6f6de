"""Files, and the units of work that are cut from them."""

from dataclasses import dataclass
from typing import NamedTuple

UNMEASURED = "unmeasured"  # the version of a file from a long list. Its size is a guess, until a worker asks


class Members(NamedTuple):
    """Which of an archive's members are read. It is part of the plan, as the list of a folder's files is."""

    extensions: tuple[str, ...]
    exclude: tuple[str, ...]
    kind: str | None = None  # the main one, where no setting chooses
    opens_archives: bool = False  # those inside it
    has_samples: bool = False  # as in WebDataset, where a .json holds the fields of the .txt beside it


class Within(NamedTuple):
    archive: "File"  # the outermost
    number: int  # tells apart members of the same name


class File(NamedTuple):
    path: str
    name: str  # relative to the path that the source gives
    size: int
    version: str  # changes when the content does
    format: str
    compression: str
    download: bool = False  # it can't be read in ranges, or its listed size can't be trusted
    members: Members | None = None  # of an archive
    within: Within | None = None  # of a member, which no plan holds


class Span(NamedTuple):
    """A range of a file's bytes. It owns the lines or row groups that start in it."""

    file: File
    start: int = 0
    end: int | None = None


@dataclass(frozen=True)
class Unit:
    """The work that one worker reads in one go. Numbers follow the order of the source's files."""

    source: str
    number: int
    spans: tuple[Span, ...]
    size: int  # estimated bytes of text
    first_fingerprint: str = ""  # set once its files have been moved

    @property
    def name(self) -> str:
        """Its blocks' names start with it."""
        return f"{self.source}-{self.number:05}"
