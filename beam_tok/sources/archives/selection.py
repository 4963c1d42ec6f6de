"""Deciding at launch which members of archives are the data, from a sample of the first members of a few archives."""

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
    group_files,
    has_extension,
    kind_of,
    main_kind,
)
from beam_tok.storage import Entry, Storage

logger = logging.getLogger(__name__)

_ARCHIVES_SAMPLED = 3
_MEMBERS_SAMPLED = 2_000  # members of each archive that might be data
_BYTES_SAMPLED = 32 * 10**6
_EXTRA_READING = 8  # how many times further to read while no member might be data


class _MemberSample(NamedTuple):
    """The members that were sampled. `is_all` says that the sample covers every member of every archive."""

    members: list[Listed]  # their sizes are scaled up to stand for all the archives
    skipped: list[tuple[str, str]]
    is_all: bool


def with_tars_marked(candidates: list[Listed], source: SourceConfig, storage: Storage) -> list[Listed]:
    """Mark the files that are tar archives although their names don't say so. One file of each extension is tested."""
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
    with contextlib.suppress(Exception):  # reading the file as data will report the error
        size = min(HEAD_SIZE, candidate.entry.size or HEAD_SIZE)
        return starts_a_tar(storage.read(candidate.entry.path, 0, size), compression)
    return False


def with_members(selection: Selection, source: SourceConfig, storage: Storage, *, is_folder: bool) -> Selection:
    """Set which members of each archive are read.

    In a folder, other files are kept only if they are of the same kind.
    """
    archives = sorted(file for file in selection.files if file.format in ARCHIVES)
    if not archives:
        return selection
    if source.gitignore:
        logger.warning(f'Source "{source.name}": ignore files inside archives have no effect. Unpack, or set exclude.')
    loose = [file for file in selection.files if file.format not in ARCHIVES]
    names = {name.rpartition("/")[2] for name in [file.name for file in archives] + [n for n, _ in selection.skipped]}
    extensions = tuple(each for each in source.extensions if not _picks_archives(each, archives))
    archives = [file._replace(members=Members(extensions, _exclude_in(file, source, names))) for file in archives]
    neighbours = loose if is_folder and not (source.extensions or source.format) else []
    decided = _decide(
        archives, neighbours, source.model_copy(update={"extensions": extensions, "exclude": ()}), storage
    )
    archives = [
        file._replace(members=decided._replace(exclude=file.members.exclude)) for file in archives if file.members
    ]
    others = {file for file in neighbours if file.format != decided.kind}
    skipped = selection.skipped + [(file.name, f"not {decided.kind}") for file in others]
    return selection._replace(files=archives + [file for file in loose if file not in others], skipped=skipped)


def _picks_archives(extension: str, archives: list[File]) -> bool:
    return bool(archive_named(f"name.{extension}")) or any(has_extension(f.name, (extension,)) for f in archives)


def _exclude_in(archive: File, source: SourceConfig, listed_names: set[str]) -> tuple[str, ...]:
    """Return the `exclude` patterns that apply to an archive's members.

    Patterns for other archives are left out, so that adding one changes the plan only for the archive that it names.
    """
    patterns = []
    for pattern in source.exclude:
        negation, segments = "!" * pattern.startswith("!"), pattern.removeprefix("!").removeprefix("./").split("/")
        at = next(
            (n for n, p in enumerate(segments) if archive_named(p) or (may_hide_tar(p) and p in listed_names)), None
        )
        if at is not None:
            outer, inner = "/".join(segments[: at + 1]).removeprefix("**/").lstrip("/"), "/".join(segments[at + 1 :])
            if inner and fnmatch.fnmatchcase(archive.path, f"*/{outer}"):
                patterns.append(f"{negation}/{inner}")
                continue
        if at is None or segments[at] not in listed_names:
            patterns.append(pattern)
    return tuple(patterns)


def _decide(archives: list[File], neighbours: list[File], source: SourceConfig, storage: Storage) -> Members:
    """Choose the members to read.

    `neighbours` are the files beside the archives, which count towards the main kind too.
    """
    where = archives[0].path + (f" and {len(archives) - 1:,} more archive(s)" if len(archives) > 1 else "")
    sample = _sample_archives(archives, source, storage, opens_archives=False)
    if opens_archives := bool(group_files(sample.members, source).archives) and not _has_samples(sample, source):
        sample = _sample_archives(archives, source, storage, opens_archives=True)
    if _has_samples(sample, source):
        return Members(source.extensions, (), None if source.extensions else "text", opens_archives, has_samples=True)
    found = group_files([member._replace(is_tar=False) for member in sample.members], source)
    is_chosen_by_user = bool(source.extensions or source.format)
    if not (found.files or found.by_kind or neighbours) and (sample.is_all or not is_chosen_by_user):
        raise nothing_left(found.skipped + sample.skipped, where)
    for file in neighbours:
        neighbour = Listed(Entry(file.path, file.size, ""), file.name, file.name, False)
        found.by_kind[kind_of(neighbour.base)].append(neighbour)
    return Members(
        source.extensions, (), None if is_chosen_by_user else main_kind(found.by_kind, where), opens_archives
    )


def _has_samples(sample: _MemberSample, source: SourceConfig) -> bool:
    """Return whether the archives are read as WebDataset samples."""
    reads_texts = not source.extensions or has_extension("name.txt", source.extensions)
    is_whole = source.format in (None, "text") and source.document == "file" and source.separator is None
    names = (member.name for member in eligible(sample.members, source, any_extension=True))
    return reads_texts and is_whole and are_samples(names)


def _sample_archives(
    archives: list[File], source: SourceConfig, storage: Storage, *, opens_archives: bool
) -> _MemberSample:
    """Sample a few archives that are spread over the list."""
    count = min(len(archives), _ARCHIVES_SAMPLED)
    chosen = [archives[n * len(archives) // count] for n in range(count)]
    scale = sum(file.size for file in archives) / max(sum(file.size for file in chosen), 1)
    each = [_sample_archive(measured(file, storage), source, storage, opens_archives, max(scale, 1)) for file in chosen]
    is_all = count == len(archives) and all(sample.is_all for sample in each)
    return _MemberSample(
        [m for sample in each for m in sample.members], [s for sample in each for s in sample.skipped], is_all
    )


def _sample_archive(
    archive: File, source: SourceConfig, storage: Storage, opens_archives: bool, scale: float
) -> _MemberSample:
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
                is_far = walk.expansion.used > _BYTES_SAMPLED * (1 if possible else _EXTRA_READING)
                if possible >= _MEMBERS_SAMPLED or count >= _MEMBERS_SAMPLED * _EXTRA_READING or is_far:
                    is_all = False
                    break
    if not is_all:
        scale *= max(archive.size / max(sum(each.entry.size or 0 for each in members), 1), 1)
    scaled = [each._replace(entry=each.entry._replace(size=round((each.entry.size or 0) * scale))) for each in members]
    return _MemberSample(scaled, skipped, is_all)
