"""Listing a source's data files from its files, folders, patterns, path lists or Hub dataset."""

import contextlib
import io
import logging
import os
import re
import statistics
from collections import Counter, defaultdict
from typing import NamedTuple

import orjson

from beam_tok.block import UNMEASURED, File
from beam_tok.config import SourceConfig
from beam_tok.config.values import format_size
from beam_tok.errors import ConfigError, InputError, listed
from beam_tok.output.folder import DOCUMENTS
from beam_tok.sources import hub
from beam_tok.sources.advice import why_empty
from beam_tok.sources.archives.selection import with_members, with_tars_marked
from beam_tok.sources.exclusions import TEXT_FOLDERS, IgnoreFiles, own_files, own_reports, unfinished_files
from beam_tok.sources.formats.registry import describe_name
from beam_tok.sources.hub.source import from_hub, hub_token
from beam_tok.sources.records import open_file
from beam_tok.sources.selection import (
    PATH_LIST,
    Listed,
    PassedOver,
    Selection,
    eligible,
    find_table,
    select_files,
    selection_warnings,
)
from beam_tok.sources.streams import LFS_POINTER, is_lfs_pointer, read_up_to
from beam_tok.storage import Entry, Storage, absolute, is_local, join, protocol_of
from beam_tok.storage.remote import at_once
from beam_tok.storage.secrets import redact_urls
from beam_tok.storage.urls import base_name

logger = logging.getLogger(__name__)


# Lists of paths, such as a crawl's warc.paths.gz.

LARGEST_LIST = 256 * 10**6  # bytes after decompression; a Common Crawl list has 12 MB
MOST_MEASURED = 256  # remote files; a request for each of 100,000 would take minutes and hit rate limits
_TYPICAL_FILES = 8
_CONTROL = re.compile(r"[\x00-\x1f]")


def is_path_list(given: str, source: SourceConfig) -> bool:
    """Return whether the path names a list of paths. With `format: text` such a file is read as ordinary text."""
    return bool(PATH_LIST.fullmatch(base_name(given).lower())) and "*" not in given and source.format != "text"


def listed_files(given: str, base: str | None, source: SourceConfig, storage: Storage) -> list[Listed]:
    """Return the files in the list of paths `given`.

    Its lines are relative to `base`, which is inferred from the list's own location if it is None. The files of a long
    remote list are not measured one by one: they get the median size of the first few.
    """
    url = absolute(given)
    lines = _read_lines(url, source, storage)
    base = absolute(base) if base else _base_of(url, next(iter(lines)), storage)
    unmeasured = [Listed(Entry(_url_of(*each, base, url), None, ""), each[0], each[0], True) for each in lines.items()]
    wanted = eligible(unmeasured, source, any_extension=True)
    is_short = len(wanted) <= MOST_MEASURED or all(is_local(each.entry.path) for each in wanted)
    first = MOST_MEASURED if source.limit else _TYPICAL_FILES  # with a limit, workers don't record the sizes
    entries = _measure(wanted if is_short else sorted(wanted, key=lambda each: each.entry.path)[:first], url, storage)
    if not is_short:
        size = int(statistics.median(entry.size or 0 for entry in entries.values()))
        guessed = {each.entry.path: Entry(each.entry.path, size or None, UNMEASURED) for each in wanted}
        entries = guessed | entries if source.limit else guessed
    return [each._replace(entry=entries.get(each.entry.path, each.entry)) for each in unmeasured]


def _read_lines(url: str, source: SourceConfig, storage: Storage) -> dict[str, int]:
    """Map each distinct path in a list to its line number."""
    if (entry := storage.stat(url)) is None:
        raise ConfigError(f'No file was found at {url}, the list of paths of source "{source.name}". Check its path.')
    name = base_name(url)
    file = File(url, name, entry.size or 0, entry.version, "text", describe_name(name)[2], not is_local(url))
    with open_file(file, SourceConfig(name=source.name), storage) as (stream, _):
        content = read_up_to(stream, LARGEST_LIST)
    if len(content) > LARGEST_LIST:
        raise InputError(f"{url} is over {format_size(LARGEST_LIST)}, the limit for a list of paths. Split it up.")
    text = content.decode("utf-8-sig", "replace")
    lines: dict[str, int] = {}
    for number, line in enumerate(map(str.strip, io.StringIO(text, newline=None)), 1):
        if "\ufffd" in line or _CONTROL.search(line):
            raise InputError(f"{url} line {number} is not a path. Save the list as UTF-8, with one path a line.")
        if line and not line.startswith("#"):
            lines.setdefault(line.removeprefix("./"), number)
    if not lines:
        raise ConfigError(f"{url} lists no paths. Write one a line.")
    return lines


def _base_of(url: str, first: str, storage: Storage) -> str:
    """Infer the folder that a list's lines are relative to, from its first line.

    A crawl's list lies in the tree that it describes, at BASE/crawl-data/..., as the listed files do.
    """
    folder = url.rpartition("/")[0]
    above, found, _ = f"{folder}/".rpartition(f"/{first.partition('/')[0]}/")
    if found and not above.endswith("/"):
        return above or "/"
    if "://" in first or first.startswith("/") or storage.stat(join(folder, first)):
        return folder
    raise ConfigError(
        f"{url} is a list of paths such as {first}, and it is not clear where those lie. Give the list as path_list, "
        "and as path the place that they start from, such as https://data.commoncrawl.org or your own copy's folder."
    )


def _url_of(line: str, number: int, base: str, url: str) -> str:
    """Return the URL for a line of the list at `url`."""
    is_whole = "://" in line or (line.startswith("/") and is_local(base))
    path = absolute(line) if is_whole else join(base, line.lstrip("/"))
    if ("?" in line or "@" in line) and redact_urls(path) != path:
        raise ConfigError(f"{url} line {number} holds a password or signature. Move it to storage_options.")
    # Whoever wrote a remote list must not choose which local files are read, or which hosts get our headers.
    if not is_local(url) and (".." in line.split("/") or not path.startswith(join(base, ""))):
        raise ConfigError(f"{url} line {number} leads outside {base}. If you trust the list, give a local copy of it.")
    return path


def _measure(files: list[Listed], url: str, storage: Storage) -> dict[str, Entry]:
    """Look up the size and version of files from the list at `url`. Raise an error if one is missing."""
    paths = [each.entry.path for each in files]
    entries = list((map if all(map(is_local, paths)) else at_once)(storage.stat, paths))
    if missing := [path for path, entry in zip(paths, entries, strict=True) if entry is None]:
        raise ConfigError(
            f"{url} lists {missing[0]}, which is not there ({len(missing):,} of {len(paths):,} checked are not). "
            "Set path to the place that its lines start from, with the list as path_list; or shorten the list."
        )
    return {entry.path: entry for entry in entries if entry}


# Expanding one path.

_WILDCARD = re.compile(r"[*?\[]")


class Listing(NamedTuple):
    """The files that one of a source's paths stands for, before any is left out."""

    candidates: list[Listed]
    root: str  # the given folder, the folder in which a pattern starts, or the path of a single file
    pattern: str = ""  # the rest of a pattern, after the root


def expand(given: str, url: str, source: SourceConfig, storage: Storage) -> Listing:
    """List the files of one path, which is a file, a folder, a pattern or a list. `url` is its absolute form."""
    if source.path_list:
        return Listing(listed_files(source.path_list, url, source, storage), url)
    if is_path_list(given, source) and storage.stat(url):
        return Listing(listed_files(url, None, source, storage), url)
    is_web = protocol_of(url) == "https"
    wildcard = None if is_web or (is_local(url) and os.path.exists(url)) else _first_wildcard(given, url)
    if (wildcard is None or "*" not in given) and (entry := storage.stat(url)):
        return Listing([Listed(entry, base_name(url), given, True)], url)
    if is_web:
        return Listing([], url)
    if wildcard is None:
        root = _split_folder(url, source, storage)
        entries = storage.find(root)
    else:
        root = url[:wildcard].rpartition("/")[0]
        entries = storage.glob(url, literal_part=len(root))
    given_root = os.path.relpath(root).replace(os.sep, "/") if is_local(url) and not os.path.isabs(given) else root
    names = [entry.path[len(join(root, "")) :] for entry in entries]
    found = [Listed(entry, name, join(given_root, name), False) for entry, name in zip(entries, names, strict=True)]
    return Listing(found, root, "" if wildcard is None else url[len(root) :])


def _first_wildcard(given: str, url: str) -> int | None:
    """Return the index of the URL's first wildcard. Brackets in the name of a local folder are not wildcards."""
    match = _WILDCARD.search(given)
    if match is None:
        return None
    folder = given[: match.start()].replace(os.sep, "/").rpartition("/")
    known = len(absolute(folder[0] + folder[1] or ".")) if is_local(url) else 0
    while match := _WILDCARD.search(url, known):
        known = url.find("/", match.start())
        if not is_local(url) or known < 0 or "*" in url[match.start() : known] or not os.path.isdir(url[:known]):
            return match.start()
    return None


def _split_folder(folder: str, source: SourceConfig, storage: Storage) -> str:
    """Return the folder to list. For a `DatasetDict` that was saved to disk, it is that of the chosen split."""
    index = join(folder, "dataset_dict.json")
    if not storage.stat(index):
        if source.split:
            raise ConfigError(f"{folder} is no saved DatasetDict, so split has no meaning there. Use path or exclude.")
        return folder
    try:
        splits = [str(split) for split in orjson.loads(storage.read(index))["splits"]]
        chosen = source.split or ("train" if "train" in splits else splits[0])
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{index} is damaged. Save the dataset again, or give one split's folder.") from None
    if chosen not in splits:
        raise ConfigError(f'{folder} has no split "{chosen}". Set split to one of: {listed(splits)}.')
    if not source.split and splits != ["train"]:
        logger.warning(f'{folder} has the splits {listed(splits)}; reading "{chosen}". Set split to choose.')
    return join(folder, chosen)


# Listing a whole source.

_POINTERS_TRIED = 3  # of each format
_USUAL_POINTER_SIZES = range(126, 153)
_SPECIAL_CHARACTER = re.compile(r"[*?\[\]\\]")  # characters that must be escaped in a pattern
_BLOCK_NUMBERS = re.compile(r"-\d{5,}-\d{3,}\.(?=\w+$)")


def list_files(source: SourceConfig, storage: Storage, output: str | None) -> Selection:
    """Return the source's data files, sorted and without repeats, and the files that were skipped."""
    found = [(from_hub(source, storage), False)] if source.dataset else _from_paths(source, storage, output)
    selections = [
        with_members(
            each._replace(files=_with_downloads_marked(each.files, storage)), source, storage, is_folder=is_folder
        )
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
    """Select the files of all the source's paths.

    Remote paths are listed concurrently, since there may be thousands.
    """
    each = map if is_local(source.path[0]) else at_once
    found = list(each(lambda path: _from_path(path, source, storage, output), source.path))
    # They are merged, so that only a few archives are sampled.
    named = [selection for selection, is_folder in found if not is_folder]
    together = Selection(
        [file for each in named for file in each.files],
        [pair for each in named for pair in each.skipped],
        tuple(file for each in named for file in each.passed_over),
    )
    return [*((selection, True) for selection, is_folder in found if is_folder), (together, False)]


def _from_path(given: str, source: SourceConfig, storage: Storage, output: str | None) -> tuple[Selection, bool]:
    """Select the files of one path. Also return whether they were found in a folder, rather than named one by one."""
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
    unfinished = unfinished_files((found.entry.path for found in candidates if not found.named), storage)
    left_out += [(found.name, "an unfinished append") for found in candidates if found.entry.path in unfinished]
    candidates = [found for found in candidates if found.entry.path not in unfinished]
    if not candidates:
        raise ConfigError(f"{given} holds only files of an unfinished append. Finish that append first.")
    left_out += [(found.name, "ignored by git") for found in candidates if found.entry.path in ignored]
    candidates = [found for found in candidates if found.entry.path not in ignored]
    if not candidates:
        raise ConfigError(f"Git ignores every file at {given}. Check its ignore files, or remove gitignore.")
    is_folder = not listing.candidates[0].named
    if is_folder:
        candidates, reports = _without_reports(candidates, given, storage)
        left_out += reports
        possible = eligible(candidates, source)
        _check_for_tables(possible, listing, storage)
        _check_for_lfs_pointers(possible, source, storage)
    files, skipped, _ = select_files(with_tars_marked(candidates, source, storage), source, given)
    return Selection(files, skipped + left_out, _passed_over(listing, ours, source)), is_folder


def _ignored_by_git(listing: Listing, storage: Storage) -> set[str]:
    paths = {found.entry.path for found in listing.candidates if not found.named}
    rules = IgnoreFiles(listing.root, storage, None if listing.pattern else paths)
    return set(filter(rules.ignores, paths))


def _without_outputs(
    listing: Listing, ours: dict[str, str], given: str, source: SourceConfig, output: str | None
) -> tuple[list[Listed], list[tuple[str, str]]]:
    """Return the candidates that we didn't write, and the name and reason of each skipped file to report."""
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
    """Map the files that are left out because we wrote them to their output folders."""
    paths = [found.entry.path for found in listing.candidates]
    ours = own_files(paths, listing.root, storage, is_whole=not listing.pattern, output=output)
    return {path: url for path, url in ours.items() if url == output or not _is_asked_for(path, listing)}


def _is_asked_for(path: str, listing: Listing) -> bool:
    """Return whether the pattern names an output's text folder that holds the file, as runs/*/documents does."""
    folder = path.rpartition("/")[0]
    name = base_name(folder)
    is_named = name in listing.pattern.split("/") or (bool(listing.pattern) and folder == listing.root)
    return is_named and name in TEXT_FOLDERS


def _passed_over(listing: Listing, ours: dict[str, str], source: SourceConfig) -> tuple[PassedOver, ...]:
    """Return our own files that the source's path could be meant to include, although they are not read.

    Those are the ones that a glob matches, and in a folder the ones that hold text. A folder is never meant to include
    its shards.
    """

    def with_patterns(found: Listed) -> PassedOver:
        by_name = "/" + _BLOCK_NUMBERS.sub("-[0-9]*-[0-9]*.", _SPECIAL_CHARACTER.sub(r"\\\g<0>", found.name))
        output = join(ours[found.entry.path], "").removeprefix(join(listing.root, ""))
        if output and found.name.startswith(output):
            return PassedOver(found.entry.path, "/" + _SPECIAL_CHARACTER.sub(r"\\\g<0>", output), by_name)
        return PassedOver(found.entry.path, by_name, by_name)  # the output folder holds the input too

    own = eligible([found for found in listing.candidates if found.entry.path in ours], source)
    matched = (found for found in own if listing.pattern or found.entry.path.split("/")[-2] in TEXT_FOLDERS)
    return tuple(map(with_patterns, matched))


def _without_reports(
    candidates: list[Listed], given: str, storage: Storage
) -> tuple[list[Listed], list[tuple[str, str]]]:
    reports = own_reports((found.entry for found in candidates), storage)
    others = [found for found in candidates if found.entry.path not in reports]
    if not others:
        raise ConfigError(f"{given} holds no data but beam-tok's report {min(reports)}. Check the path.")
    return others, [(found.name, "a report of beam-tok's") for found in candidates if found.entry.path in reports]


def _check_for_tables(possible: list[Listed], listing: Listing, storage: Storage) -> None:
    """Raise an error if Parquet files belong to a Delta Lake, Hudi or Iceberg table."""
    files = [found.entry.path for found in possible if describe_name(found.name)[1] == "parquet"]
    everything = (found.entry.path for found in listing.candidates)
    if table := find_table(files, storage, everything, None if listing.pattern else listing.root):
        is_part = table.folder.startswith(join(listing.root, ""))
        raise ConfigError(f"{table.problem} {'If it is not wanted, set exclude. ' * is_part}{table.fix}")


def _warn_of_named_table_files(files: list[File], source: SourceConfig, storage: Storage) -> None:
    """Warn if named Parquet files belong to a table.

    This is not an error: the user may have named exactly the live files, although a shell may also have expanded a
    glob.
    """
    named = set(map(absolute, source.path))
    if table := find_table([f.path for f in files if f.format == "parquet" and f.path in named], storage):
        logger.warning(f"{table.problem} The files that are named are read as they are. {table.fix}")


def _check_for_lfs_pointers(possible: list[Listed], source: SourceConfig, storage: Storage) -> None:
    """Raise an error if the files of one format are all Git LFS pointers.

    The format with the most bytes is taken for the data, so any notes beside the pointers would be read in their place.
    """
    if source.extensions or source.format:
        return
    by_kind = defaultdict(list)
    for found in possible:
        by_kind[describe_name(found.name)[1]].append(found.entry)
    for kind, entries in by_kind.items():
        suspects = [entry for entry in entries if entry.size in _USUAL_POINTER_SIZES and kind and len(by_kind) > 1]
        if len(suspects) < len(entries):  # some are real files, and any pointer is reported when it is read
            continue
        for entry in suspects[:_POINTERS_TRIED]:
            with contextlib.suppress(OSError):
                if is_lfs_pointer(storage.read(entry.path)):
                    raise InputError(f"{entry.path} {LFS_POINTER}")


def _with_downloads_marked(files: list[File], storage: Storage) -> list[File]:
    """Mark the files of web servers that ignore ranges, which must be downloaded whole.

    One file per server is tested.
    """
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
