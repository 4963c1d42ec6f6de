"""Finding the local input files that were replaced or moved since a run read them.

Before anything is stored of a block, its worker stores the readings that went into it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import orjson
import xxhash

from beam_tok.blocks import File, Unit
from beam_tok.plan.changes import InputChanges
from beam_tok.plan.measures import with_files
from beam_tok.plan.units import fingerprint
from beam_tok.plan.workspace import Workspace
from beam_tok.sources.partitions import partition_of
from beam_tok.sources.readings import Reading, confirmed, decode_readings, encode_readings, stamp_of
from beam_tok.storage import is_local
from beam_tok.storage.concurrency import at_once

_FOLDER = "readings"


class StoredReadings(NamedTuple):
    path: str  # in the output
    unit: Unit
    readings: list[Reading]

    def input_of(self, reading: Reading) -> str:
        return self.unit.spans[reading.span].file.path


def store_readings(workspace: Workspace, made_from: str, readings: list[Reading]) -> None:
    """The file is named after its content, so a later reading of a replaced input never hides an earlier one."""
    if readings:
        content = encode_readings(readings)
        name = f"{_FOLDER}/{made_from}-{xxhash.xxh3_64_hexdigest(content)}"
        if workspace.store.read(name) is None:
            workspace.store.write(name, [content])


def _paths_of(workspace: Workspace, units: Iterable[Unit]) -> list[tuple[str, Unit]]:
    by_unit = defaultdict(list)
    for path in workspace.folder.sizes(workspace.path(_FOLDER)):
        by_unit[path.rpartition("/")[2].partition("-")[0]].append(path)
    return [(path, unit) for unit in units for path in by_unit[fingerprint(unit)]] if by_unit else []


def _stored(workspace: Workspace, units: Iterable[Unit]) -> Iterator[StoredReadings]:
    def read(item: tuple[str, Unit]) -> StoredReadings:
        entry = workspace.store.read(item[0].removeprefix(workspace.store.prefix))
        return StoredReadings(*item, decode_readings(entry.pieces[0]) if entry else [])

    return workspace.folder.each(read, _paths_of(workspace, units))


def find_replaced(
    workspace: Workspace, units: Iterable[Unit], known: Collection[str] = ()
) -> tuple[set[str], list[StoredReadings]]:
    """Return the files that no longer hold what was read from them, and the readings of touched files that still do.

    Only touched files are read, and none of those that are `known` to differ.
    """

    def is_touched(stored: StoredReadings) -> bool:
        return any(stamp_of(stored.input_of(reading)) != reading.stamp for reading in stored.readings)

    def compare(stored: StoredReadings) -> tuple[StoredReadings, list[Reading | None]]:
        paths = map(stored.input_of, stored.readings)
        return stored, [None if p in known else confirmed(r, p) for r, p in zip(stored.readings, paths, strict=True)]

    replaced, renewed = set(), []
    for stored, now in at_once(compare, filter(is_touched, _stored(workspace, units))):
        replaced |= {stored.input_of(old) for old, new in zip(stored.readings, now, strict=True) if new is None}
        if None not in now:
            renewed.append(stored._replace(readings=list(filter(None, now))))
    return replaced.difference(known), renewed


def renew_readings(workspace: Workspace, renewed: Collection[StoredReadings]) -> None:
    """Store the files' new stamps, so that the next launch doesn't read them again."""
    list(workspace.folder.each(lambda each: store_readings(workspace, fingerprint(each.unit), each.readings), renewed))
    workspace.folder.remove_all(each.path for each in renewed)


def remove_readings(workspace: Workspace, units: Iterable[Unit]) -> None:
    workspace.folder.remove_all(path for path, _ in _paths_of(workspace, units))


def replaced_between_readings(workspace: Workspace, units: Iterable[Unit]) -> list[str]:
    """Return the files of which a run has read two different versions."""
    stamps: dict[str, str] = {}
    suspects: dict[str, Unit] = {}
    touched = set()
    for stored in _stored(workspace, units):
        suspects[stored.unit.name] = stored.unit
        paths = map(stored.input_of, stored.readings)
        touched |= {p for r, p in zip(stored.readings, paths, strict=True) if stamps.setdefault(p, r.stamp) != r.stamp}
    if not touched:
        return []
    return sorted(find_replaced(workspace, suspects.values(), stamps.keys() - touched)[0])


def find_moved(changes: InputChanges) -> dict[str, File]:
    """Pair the local files that are gone with new ones that differ only in where they lie, by their old paths."""

    def identity(file: File) -> tuple[File, bytes]:
        return file._replace(path=""), orjson.dumps(partition_of(file.path))  # key=value folders give fields

    candidates = defaultdict(list)
    for file in sorted(changes.added, reverse=True) if changes.removed else ():
        if is_local(file.path):
            candidates[identity(file)].append(file)
    gone = (file for file in changes.removed if is_local(file.path))
    return {file.path: alike.pop() for file in gone if (alike := candidates.get(identity(file)))}


def with_moved_files(unit: Unit, moved: Mapping[str, File]) -> Unit:
    """The unit keeps its fingerprint, by which its receipts and cache entries are found."""
    if not any(span.file.path in moved for span in unit.spans):
        return unit
    return replace(with_files(unit, moved), first_fingerprint=fingerprint(unit))
