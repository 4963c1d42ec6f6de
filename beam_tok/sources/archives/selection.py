"""Deciding at the launch which members are the data, from the start of a few archives."""

import contextlib
import fnmatch
import logging
from collections import defaultdict
from typing import NamedTuple

from beam_tok.block import File, Members
from beam_tok.config import SourceConfig
from beam_tok.sources.advice import nothing_left
from beam_tok.sources.archives.members import HEAD_SIZE, LINK, OTHER_KIND, Walk, are_samples, as_listed, starts_a_tar
from beam_tok.sources.formats.registry import ARCHIVES, archive_named, describe_name, may_hide_tar
from beam_tok.sources.records import measured, open_file
from beam_tok.sources.selection import (
    Listed,
    Selection,
    eligible,
    has_extension,
    kind_of,
    main_kind,
    sort_out,
)
from beam_tok.storage import Entry, Storage

logger = logging.getLogger(__name__)

_ARCHIVES_SEEN = 3
_MEMBERS_SEEN = 2_000  # of each, that might be data
_BYTES_SEEN = 32 * 10**6
_PATIENCE = 8  # how many times further to look while no member might be data


class _Seen(NamedTuple):
    members: list[Listed]  # their sizes are scaled up to stand for all the archives
    skipped: list[tuple[str, str]]
    is_all: bool


def with_tars_marked(candidates: list[Listed], source: SourceConfig, storage: Storage) -> list[Listed]:
    """Of the files whose names don't say what they hold, the first of each extension speaks for all."""
    unclear = defaultdict(list)
    for candidate in candidates:
        extension = describe_name(candidate.base)[0]
        if candidate.entry.size != 0 and (not extension or may_hide_tar(candidate.base)):
            unclear[extension].append(candidate)
    firsts = (eligible(sorted(alike), source, any_extension=True)[:1] for alike in unclear.values())
    kinds = [describe_name(each.base)[0] for first in firsts for each in first if _holds_tar(each, source, storage)]
    tars = {candidate for extension in kinds for candidate in unclear[extension]}
    return [each._replace(is_tar=True) if each in tars else each for each in candidates] if tars else candidates


def _holds_tar(candidate: Listed, source: SourceConfig, storage: Storage) -> bool:
    compression = describe_name(candidate.base)[2] if source.compression == "auto" else source.compression
    with contextlib.suppress(Exception):  # reading it as data will say what is wrong
        size = min(HEAD_SIZE, candidate.entry.size or HEAD_SIZE)
        return starts_a_tar(storage.read(candidate.entry.path, 0, size), compression)
    return False


def with_members(selection: Selection, source: SourceConfig, storage: Storage, *, is_folder: bool) -> Selection:
    """Tell each archive which of its members to read. In a folder, the files beside them must be of the same kind."""
    archives = sorted(file for file in selection.files if file.format in ARCHIVES)
    if not archives:
        return selection
    if source.gitignore:
        logger.warning(f'Source "{source.name}": ignore files inside archives have no effect. Unpack, or set exclude.')
    loose = [file for file in selection.files if file.format not in ARCHIVES]
    names = {name.rpartition("/")[2] for name in [file.name for file in archives] + [n for n, _ in selection.skipped]}
    extensions = tuple(each for each in source.extensions if not _picks_archives(each, archives))
    archives = [file._replace(members=Members(extensions, _exclude_in(file, source, names))) for file in archives]
    rivals = loose if is_folder and not (source.extensions or source.format) else []
    decided = _decide(archives, rivals, source.model_copy(update={"extensions": extensions, "exclude": ()}), storage)
    archives = [
        file._replace(members=decided._replace(exclude=file.members.exclude)) for file in archives if file.members
    ]
    others = {file for file in rivals if file.format != decided.kind}
    skipped = selection.skipped + [(file.name, f"not {decided.kind}") for file in others]
    return selection._replace(files=archives + [file for file in loose if file not in others], skipped=skipped)


def _picks_archives(extension: str, archives: list[File]) -> bool:
    return bool(archive_named(f"name.{extension}")) or any(has_extension(f.name, (extension,)) for f in archives)


def _exclude_in(archive: File, source: SourceConfig, listed_names: set[str]) -> tuple[str, ...]:
    """The patterns for its members. One about another archive is left out, so that adding it changes only that one."""
    patterns = []
    for pattern in source.exclude:
        negation, parts = "!" * pattern.startswith("!"), pattern.removeprefix("!").removeprefix("./").split("/")
        at = next((n for n, p in enumerate(parts) if archive_named(p) or (may_hide_tar(p) and p in listed_names)), None)
        if at is not None:
            outer, inner = "/".join(parts[: at + 1]).removeprefix("**/").lstrip("/"), "/".join(parts[at + 1 :])
            if inner and fnmatch.fnmatchcase(archive.path, f"*/{outer}"):
                patterns.append(f"{negation}/{inner}")
                continue
        if at is None or parts[at] not in listed_names:
            patterns.append(pattern)
    return tuple(patterns)


def _decide(archives: list[File], rivals: list[File], source: SourceConfig, storage: Storage) -> Members:
    where = archives[0].path + (f" and {len(archives) - 1:,} more archive(s)" if len(archives) > 1 else "")
    seen = _look(archives, source, storage, opens_archives=False)
    if opens_archives := bool(sort_out(seen.members, source).archives) and not _has_samples(seen, source):
        seen = _look(archives, source, storage, opens_archives=True)
    if _has_samples(seen, source):
        return Members(source.extensions, (), None if source.extensions else "text", opens_archives, has_samples=True)
    found = sort_out([member._replace(is_tar=False) for member in seen.members], source)
    is_told = bool(source.extensions or source.format)
    if not (found.files or found.by_kind or rivals) and (seen.is_all or not is_told):
        raise nothing_left(found.skipped + seen.skipped, where)
    for file in rivals:
        rival = Listed(Entry(file.path, file.size, ""), file.name, file.name, False)
        found.by_kind[kind_of(rival.base)].append(rival)
    return Members(source.extensions, (), None if is_told else main_kind(found.by_kind, where), opens_archives)


def _has_samples(seen: _Seen, source: SourceConfig) -> bool:
    reads_texts = not source.extensions or has_extension("name.txt", source.extensions)
    is_whole = source.format in (None, "text") and source.document == "file" and source.separator is None
    names = (member.name for member in eligible(seen.members, source, any_extension=True))
    return reads_texts and is_whole and are_samples(names)


def _look(archives: list[File], source: SourceConfig, storage: Storage, *, opens_archives: bool) -> _Seen:
    count = min(len(archives), _ARCHIVES_SEEN)
    chosen = [archives[n * len(archives) // count] for n in range(count)]
    scale = sum(file.size for file in archives) / max(sum(file.size for file in chosen), 1)
    each = [_look_into(measured(file, storage), source, storage, opens_archives, max(scale, 1)) for file in chosen]
    is_all = count == len(archives) and all(seen.is_all for seen in each)
    return _Seen([m for seen in each for m in seen.members], [s for seen in each for s in seen.skipped], is_all)


def _look_into(archive: File, source: SourceConfig, storage: Storage, opens_archives: bool, scale: float) -> _Seen:
    choice = (archive.members or Members((), ()))._replace(opens_archives=opens_archives)
    members, skipped, possible, is_all = [], [], 0, True
    with open_file(archive, source, storage) as (stream, stored):
        walk = Walk(archive, choice, source, stored)
        with contextlib.closing(walk.members(stream)) as found:  # type: ignore[type-var]
            for count, member in enumerate(found, 1):
                candidate = as_listed(member)
                if member.skipped in (LINK, "excluded"):
                    skipped.append((member.name, member.skipped))
                else:
                    members.append(candidate._replace(is_tar=may_hide_tar(candidate.base)))
                possible += member.skipped in (None, OTHER_KIND)
                is_far = walk.allowance.used > _BYTES_SEEN * (1 if possible else _PATIENCE)
                if possible >= _MEMBERS_SEEN or count >= _MEMBERS_SEEN * _PATIENCE or is_far:
                    is_all = False
                    break
    if not is_all:
        scale *= max(archive.size / max(sum(each.entry.size or 0 for each in members), 1), 1)
    scaled = [each._replace(entry=each.entry._replace(size=round((each.entry.size or 0) * scale))) for each in members]
    return _Seen(scaled, skipped, is_all)
