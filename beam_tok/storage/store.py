"""The store for what a run keeps for itself: cache entries, sketches, verdicts, decisions and notes of its state.

Every entry has a checksum. One that fails its check counts as missing, so the work that made it is done again. An
entry's file holds one line of JSON (its facts, and the sizes of its pieces), then the pieces, then the checksum.

Files are not flushed to the disk one by one. After a power cut, the checksums show which ones have to be made again.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import orjson
import pyarrow as pa
import xxhash
from pydantic import BaseModel

from beam_tok.arrays import from_ipc, ipc_buffer
from beam_tok.errors import RunError
from beam_tok.storage.remote import at_once

M = TypeVar("M", bound=BaseModel)

_CHECKSUM_KEY = "checksum"
_CHECKSUM_SIZE = 16
CHECKED_BYTES = 256 << 20
_REQUEST_BYTES = 64 << 10  # what a request costs, in bytes that could be read in that time


class Files(Protocol):
    """The folder that a store lies in."""

    @property
    def guard(self) -> Any: ...

    def url_of(self, path: str) -> str: ...

    def write(self, path: str, content: bytes | memoryview) -> None: ...

    def read_if_present(self, path: str) -> bytes | None: ...

    def sizes(self, path: str) -> dict[str, int]: ...


class Entry(NamedTuple):
    """What is stored under one name: a small JSON value, and any number of byte strings."""

    facts: Any  # a JSON value
    pieces: list[memoryview]

    @property
    def table(self) -> pa.Table:
        return from_ipc(self.pieces[0])


@dataclass(frozen=True)
class Store:
    """Reads and writes entries by name. Writes are atomic, so any number of workers and runs may share a store."""

    files: Files
    prefix: str = ""
    empties_lost: bool = False  # whether `require` empties a damaged entry, so that `count_sound` finds it

    def below(self, name: str) -> Self:
        """Return the part of the store whose names start with `name/`."""
        return replace(self, prefix=f"{self.prefix}{name}/")

    def names(self) -> list[str]:
        return [path.removeprefix(self.prefix) for path in self.files.sizes(self.prefix.rstrip("/"))]

    def count_sound(self) -> int:
        """Count the entries that are not known to be damaged, at a cost that doesn't grow with the corpus.

        Only the smallest are read, up to `CHECKED_BYTES`. The others are checked by the workers that need them.
        """
        sizes = self.files.sizes(self.prefix.rstrip("/"))
        paths = sorted(sizes, key=sizes.__getitem__)
        costs = accumulate(sizes[path] + _REQUEST_BYTES for path in paths)
        names = [
            path.removeprefix(self.prefix) for path, cost in zip(paths, costs, strict=True) if cost <= CHECKED_BYTES
        ]
        return len(paths) - sum(at_once(lambda name: self.read(name) is None, names))

    def write(self, name: str, pieces: Iterable[bytes | memoryview] = (), facts: Any = None) -> None:
        pieces = list(pieces)
        header = orjson.dumps([facts, [len(piece) for piece in pieces]], option=orjson.OPT_APPEND_NEWLINE)
        pieces.insert(0, header.rjust(len(header) + -len(header) % 8))  # arrays are read in place, so they are aligned
        self.files.write(self.prefix + name, b"".join([*pieces, _checksum(self.prefix + name, *pieces)]))

    def write_table(self, name: str, table: pa.Table, facts: Any = None) -> None:
        self.write(name, [memoryview(ipc_buffer(table))], facts)

    def write_model(self, name: str, model: BaseModel) -> None:
        self.write(name, [json.dumps(model.model_dump(mode="json")).encode()])

    def read(self, name: str) -> Entry | None:
        """Return the entry, or None if it is missing or damaged."""
        stored = self.files.read_if_present(self.prefix + name) or b""
        content = memoryview(stored)[:-_CHECKSUM_SIZE]
        if stored[-_CHECKSUM_SIZE:] != _checksum(self.prefix + name, content):
            return None
        start = stored.index(b"\n") + 1
        facts, sizes = orjson.loads(content[:start])
        return Entry(facts, [content[first:end] for first, end in pairwise(accumulate(sizes, initial=start))])

    def read_model(self, name: str, kind: type[M]) -> M | None:
        """Return what `write_model` stored, or None if it is missing or damaged."""
        entry = self.read(name)
        return None if entry is None else kind.model_validate(json.loads(bytes(entry.pieces[0])))

    def require(self, name: str) -> Entry:
        """Return an entry that an earlier part of the run wrote. If it is gone, the run has to stop."""
        if (entry := self.read(name)) is None:
            if self.empties_lost:
                self.files.write(self.prefix + name, b"")
            raise lost(self.files, self.prefix + name)
        return entry


def lost(files: Files, path: str) -> RunError:
    """Return the error for a file that the run needs and can't read."""
    files.guard()  # if another launch has taken the output, that is the cause, and this raises it
    return RunError(f"{files.url_of(path)} was damaged or removed during the run. Run the same command again.")


def _checksum(name: str, *pieces: bytes | memoryview) -> bytes:
    """Hash the content together with its name, so that one file can't stand in for another."""
    checksum = xxhash.xxh3_128(seed=xxhash.xxh3_64_intdigest(name.encode()))
    for piece in pieces:
        checksum.update(piece)
    return checksum.digest()


def _json_checksum(fields: dict[str, Any]) -> str:
    return _checksum("", json.dumps(fields, sort_keys=True).encode()).hex()


def to_checked_json(model: BaseModel) -> bytes:
    """Return a model as plain JSON, with its checksum under one more key.

    This form is for the few files that people and other releases read too: the plan, receipts and written.json.
    """
    fields = model.model_dump(mode="json")
    return json.dumps({**fields, _CHECKSUM_KEY: _json_checksum(fields)}, separators=(",", ":")).encode()


def from_checked_json(kind: type[M], stored: bytes | None) -> M | None:
    """Parse what `to_checked_json` made, or return None if it is missing or damaged.

    JSON without a checksum is accepted, since the first release's plans and receipts still show which files are ours.
    """
    try:
        fields = dict(json.loads(stored or b""))
        stated = fields.pop(_CHECKSUM_KEY, None)
        return kind.model_validate(fields) if stated in (None, _json_checksum(fields)) else None
    except (ValueError, TypeError, RecursionError):
        return None
