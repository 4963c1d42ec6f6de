"""Listing a source's data files, from its paths or its Hub dataset, without what we wrote ourselves."""

import contextlib
import logging
import re
from collections import Counter, defaultdict

from beam_tok.blocks import File
from beam_tok.config import SourceConfig
from beam_tok.errors import ConfigError, InputError, listed
from beam_tok.shards.folder import BAD_RECORDS, DOCUMENTS, DROPPED_DOCUMENTS
from beam_tok.sources import content, hub
from beam_tok.sources.archives.choosing import with_members, with_tars_marked
from beam_tok.sources.formats.registry import describe_name
from beam_tok.sources.gitignore import IgnoreFiles
from beam_tok.sources.hub.source import from_hub, hub_token
from beam_tok.sources.own_files import own_files, own_reports
from beam_tok.sources.paths import Listing, expand, why_empty
from beam_tok.sources.selection import (
    Listed,
    PassedOver,
    Selection,
    eligible,
    select_files,
)
from beam_tok.sources.selection_checks import selection_warnings
from beam_tok.sources.tables import find_table
from beam_tok.storage import Storage, absolute, is_local, join, protocol_of
from beam_tok.storage.concurrency import at_once
from beam_tok.storage.urls import base_name

logger = logging.getLogger(__name__)

_POINTERS_TRIED = 3  # of each format
_USUAL_POINTER_SIZES = range(126, 153)
_TEXT_FOLDERS = {DOCUMENTS, DROPPED_DOCUMENTS, BAD_RECORDS}
_LITERAL = re.compile(r"[*?\[\]\\]")  # needs a backslash in a pattern
_BLOCK_NUMBERS = re.compile(r"-\d{5,}-\d{3,}\.(?=\w+$)")


def list_files(source: SourceConfig, storage: Storage, output: str | None) -> Selection:
    """The source's data files in sorted order, each once, and the files that were passed over."""
    found = [(from_hub(source, storage), False)] if source.dataset else _from_paths(source, storage, output)
    selections = [
        with_members(each._replace(files=_marking_downloads(each.files, storage)), source, storage, is_folder=is_folder)
        for each, is_folder in found
    ]
    files = sorted({file.path: file for selection in selections for file in selection.files}.values())
    skipped = sorted(pair for selection in selections for pair in selection.skipped)
    for warning in selection_warnings(files, skipped, source):
        logger.warning(warning)
    _warn_of_named_table_files(files, source, storage)
    passed_over = tuple(each for selection in selections for each in selection.passed_over)
    return Selection(files, skipped, passed_over)


def _from_paths(source: SourceConfig, storage: Storage, output: str | None) -> list[tuple[Selection, bool]]:
    """A list of thousands of URLs takes a request for each."""
    each = map if is_local(source.path[0]) else at_once
    found = list(each(lambda path: _from_path(path, source, storage, output), source.path))
    named = [selection for selection, is_folder in found if not is_folder]  # together, so that few are looked into
    together = Selection(
        [file for each in named for file in each.files],
        [pair for each in named for pair in each.skipped],
        tuple(file for each in named for file in each.passed_over),
    )
    return [*((selection, True) for selection, is_folder in found if is_folder), (together, False)]


def _from_path(given: str, source: SourceConfig, storage: Storage, output: str | None) -> tuple[Selection, bool]:
    """Also whether its files were found in a folder, and not named."""
    url = hub.pin_hub_path(given, hub_token(storage)) if protocol_of(given) == "hf" else absolute(given)
    try:
        listing = expand(given, url, source, storage)
        ignored = _ignored_by_git(listing, storage) if source.gitignore else set()
    except OSError as error:
        raise InputError(f"Can't list {given}: {error}. Check your access to it, and storage_options.") from error
    if not listing.candidates:
        raise ConfigError(f'No file was found at {given}, the path of source "{source.name}".{why_empty(given, url)}')
    ours = _written_by_us(listing, storage, output)
    candidates, left_out = _without_outputs(listing, ours, given, source, output)
    left_out += [(found.name, "ignored by git") for found in candidates if found.entry.path in ignored]
    candidates = [found for found in candidates if found.entry.path not in ignored]
    if not candidates:
        raise ConfigError(f"Git ignores every file at {given}. Check its ignore files, or remove gitignore.")
    is_folder = not listing.candidates[0].named
    if is_folder:
        candidates, reports = _without_reports(candidates, given, storage)
        left_out += reports
        possible = eligible(candidates, source)
        _refuse_tables(possible, listing, storage)
        _refuse_pointers_among_kinds(possible, source, storage)
    files, skipped, _ = select_files(with_tars_marked(candidates, source, storage), source, given)
    return Selection(files, skipped + left_out, _passed_over(listing, ours, source)), is_folder


def _ignored_by_git(listing: Listing, storage: Storage) -> set[str]:
    paths = {found.entry.path for found in listing.candidates if not found.named}
    rules = IgnoreFiles(listing.root, storage, None if listing.pattern else paths)
    return set(filter(rules.ignores, paths))


def _without_outputs(
    listing: Listing, ours: dict[str, str], given: str, source: SourceConfig, output: str | None
) -> tuple[list[Listed], list[tuple[str, str]]]:
    """The candidates that we didn't write, and the names of those that the user should hear of, with the reason."""
    others = [found for found in listing.candidates if found.entry.path not in ours]
    earlier = eligible([found for found in listing.candidates if ours.get(found.entry.path, output) != output], source)
    left_out = [(found.name, "an earlier output") for found in earlier]
    if output and output.startswith(join(listing.root, "")):
        beside = eligible([found for found in others if found.entry.path.startswith(f"{output}/")], source)
        left_out += [(found.name, "in the output folder") for found in beside]
        others = [found for found in others if not found.entry.path.startswith(f"{output}/")]
        if beside:
            logger.warning(f"Files such as {beside[0].entry.path} lie in the output folder, and are not read.")
    folders = Counter(ours[found.entry.path] for found in earlier)
    if len(others) < len(listing.candidates) and not eligible(others, source):
        if not folders:
            raise ConfigError(f"{output} is both a source and the output. Give another output.")
        raise ConfigError(
            f"{given} holds no data but what beam-tok wrote to {listed(sorted(folders), 3)}. "
            f"To read an output, give its own folder as the path, or for its text its {DOCUMENTS} folder."
        )
    if folders:
        logger.warning(
            f'Source "{source.name}": {folders.total():,} file(s) of an earlier output or export are not read, in '
            f"{listed(sorted(folders), 3)}. To read an output, make its folder a source."
        )
    return others, left_out


def _written_by_us(listing: Listing, storage: Storage, output: str | None) -> dict[str, str]:
    paths = [found.entry.path for found in listing.candidates]
    ours = own_files(paths, listing.root, storage, is_whole=not listing.pattern, output=output)
    return {path: url for path, url in ours.items() if url == output or not _is_asked_for(path, listing)}


def _is_asked_for(path: str, listing: Listing) -> bool:
    """Whether a pattern names the file's folder of text, as runs/*/documents and out/dropped/* do."""
    folder = path.rpartition("/")[0]
    name = base_name(folder)
    is_named = name in listing.pattern.split("/") or (bool(listing.pattern) and folder == listing.root)
    return is_named and name in _TEXT_FOLDERS


def _passed_over(listing: Listing, ours: dict[str, str], source: SourceConfig) -> tuple[PassedOver, ...]:
    """Return our files that a glob matches, or those in a folder that hold text. A folder doesn't mean its shards."""

    def excluded_by(found: Listed) -> str:
        output = join(ours[found.entry.path], "").removeprefix(join(listing.root, ""))
        if output and found.name.startswith(output):
            return "/" + _LITERAL.sub(r"\\\g<0>", output)
        # The output holds the input too, so only the names that we give are left out.
        return "/" + _BLOCK_NUMBERS.sub("-[0-9]*-[0-9]*.", _LITERAL.sub(r"\\\g<0>", found.name))

    own = eligible([found for found in listing.candidates if found.entry.path in ours], source)
    matched = (found for found in own if listing.pattern or found.entry.path.split("/")[-2] in _TEXT_FOLDERS)
    return tuple(PassedOver(found.entry.path, excluded_by(found)) for found in matched)


def _without_reports(
    candidates: list[Listed], given: str, storage: Storage
) -> tuple[list[Listed], list[tuple[str, str]]]:
    reports = own_reports((found.entry for found in candidates), storage)
    others = [found for found in candidates if found.entry.path not in reports]
    if not others:
        raise ConfigError(f"{given} holds no data but beam-tok's report {min(reports)}. Check the path.")
    return others, [(found.name, "a report of beam-tok's") for found in candidates if found.entry.path in reports]


def _refuse_tables(possible: list[Listed], listing: Listing, storage: Storage) -> None:
    files = [found.entry.path for found in possible if describe_name(found.name)[1] == "parquet"]
    everything = (found.entry.path for found in listing.candidates)
    if table := find_table(files, storage, everything, None if listing.pattern else listing.root):
        is_part = table.folder.startswith(join(listing.root, ""))
        raise ConfigError(f"{table.problem} {'If it is not wanted, set exclude. ' * is_part}{table.fix}")


def _warn_of_named_table_files(files: list[File], source: SourceConfig, storage: Storage) -> None:
    """They may be the very files that the log lists, or what a shell made of a glob."""
    named = set(map(absolute, source.path))
    if table := find_table([f.path for f in files if f.format == "parquet" and f.path in named], storage):
        logger.warning(f"{table.problem} The files that are named are read as they are. {table.fix}")


def _refuse_pointers_among_kinds(possible: list[Listed], source: SourceConfig, storage: Storage) -> None:
    """Where sizes decide which format is the data, pointers would lose to any notes beside them."""
    if source.extensions or source.format:
        return
    by_kind = defaultdict(list)
    for found in possible:
        by_kind[describe_name(found.name)[1]].append(found.entry)
    for kind, entries in by_kind.items():
        suspects = [entry for entry in entries if entry.size in _USUAL_POINTER_SIZES and kind and len(by_kind) > 1]
        if len(suspects) < len(entries):  # some are real, and pointers among those that are read show then
            continue
        for entry in suspects[:_POINTERS_TRIED]:
            with contextlib.suppress(OSError):
                if content.is_lfs_pointer(storage.read(entry.path)):
                    raise InputError(f"{entry.path} {content.LFS_POINTER}")


def _marking_downloads(files: list[File], storage: Storage) -> list[File]:
    """Files of a web server that ignores ranges are fetched whole. One file of each server tells."""
    on_web = {_host(file): file for file in files if file.size > 1 and protocol_of(file.path) == "https"}
    try:
        whole_only = {host for host, file in on_web.items() if not storage.serves_ranges(file.path)}
    except OSError as error:
        raise InputError(f"Can't read from {listed(on_web)}: {error}. Check your access to it.") from error
    if not whole_only:
        return files
    return [file._replace(download=True) if _host(file) in whole_only else file for file in files]


def _host(file: File) -> str:
    return file.path.partition("://")[2].partition("/")[0]
