"""Choosing which of the listed files are data, and checking for table formats and other likely mistakes.

A file's kind is its format, or its extension if the format is unknown. Unless the user chooses files, a folder is read
for its main kind: the one that holds nearly all its bytes.
"""

import contextlib
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from beam_tok.block import File
from beam_tok.config import SourceConfig
from beam_tok.config.values import format_size
from beam_tok.errors import ConfigError, listed
from beam_tok.output.folder import CACHE
from beam_tok.sources.advice import how_to_pick, nothing_left
from beam_tok.sources.formats.registry import (
    ARCHIVES,
    FORMATS,
    UNREADABLE_ARCHIVES,
    WEB_FORMATS,
    archive_named,
    describe_name,
    reads_markup_as_text,
)
from beam_tok.storage import Entry, Storage, is_local, protocol_of
from beam_tok.storage.remote import at_once
from beam_tok.storage.urls import real_places

MAIN_KIND_SHARE = 0.9  # the share of a folder's bytes that one format must hold to be read without `extensions`
COMPRESSION_RATIO = 4  # assumed when the size of a compressed file's text must be estimated

PATH_LIST = re.compile(r".+\.paths(\.(gz|zst|bz2|xz))?")

_ALWAYS_BESIDE_DATA = re.compile(
    r"(provenance|dataset_infos?|dataset_dict|state|manifest)\.json|cache-[0-9a-f]{16}.*\.arrow|_success"
)
_USUALLY_BESIDE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog|copying)([-_.][a-z]{2})?(\.(md|txt|rst|cff))?"
    r"|(meta|metadata|stats|statistics|info|index|config|schema|croissant)\.json|(md5|sha\d+|check)sums?(\.txt)?"
    r"|_(common_)?metadata|_(started|committed)_\d+|thumbs\.db|desktop\.ini|[\w-]+\.paths\.gz"
)
_WORK_FOLDERS = {"_temporary", "_delta_log", "__pycache__", "__MACOSX", CACHE}


class Listed(NamedTuple):
    """A file that was listed, and may or may not be data."""

    entry: Entry
    name: str  # relative to the path that the user gave
    as_given: str  # the user's own path, followed by the name
    named: bool  # this exact file was named by the user, a dataset's card or a list of paths
    is_tar: bool = False  # its content shows that it is a tar archive, although its name doesn't

    @property
    def base(self) -> str:
        return self.name.rpartition("/")[2].lower()


class PassedOver(NamedTuple):
    """A file of one of our outputs, which a source's path matches but which is not read."""

    path: str
    # Patterns for `exclude` that leave out this file. They may also match files under the source's other paths.
    folder_pattern: str
    name_pattern: str


class Selection(NamedTuple):
    """The files that a source reads, and those that it doesn't."""

    files: list[File]
    skipped: list[tuple[str, str]]  # name and reason
    passed_over: tuple[PassedOver, ...] = ()


def folders_above(paths: Iterable[str]) -> set[str]:
    """Return every folder that holds one of the paths, at any depth."""
    folders: set[str] = set()
    for path in paths:
        folder = path.rpartition("/")[0]
        while folder and folder not in folders and not folder.endswith(("/", ":")):  # stop at a URL's protocol
            folders.add(folder)
            folder = folder.rpartition("/")[0]
    return folders


class FileGroups(NamedTuple):
    """Listed files, grouped by how it is decided whether they are read."""

    files: list[Listed]  # the user chose these
    by_kind: dict[str, list[Listed]]  # only the main kind of these is read
    archives: list[Listed]  # these are opened
    skipped: list[tuple[str, str]]


def eligible(candidates: list[Listed], source: SourceConfig, *, any_extension: bool = False) -> list[Listed]:
    """Return the candidates that no rule or setting leaves out, whichever kind turns out to be the main one."""
    is_excluded = exclusion(source)
    return [
        each
        for each in candidates
        if not (is_excluded(each) or reason_to_skip(each, source, any_extension=any_extension or _is_archive(each)))
    ]


def kind_of(base: str) -> str:
    """Return the kind of a file, from its base name."""
    extension, format, _ = describe_name(base)
    return format or extension or "no extension"


def _is_archive(candidate: Listed) -> bool:
    return candidate.is_tar or archive_named(candidate.base) is not None


def group_files(candidates: list[Listed], source: SourceConfig) -> FileGroups:
    is_excluded = exclusion(source)
    found = FileGroups([], defaultdict(list), [], [])
    not_chosen: list[Listed] = []
    for each in candidates:
        is_archive = _is_archive(each)
        is_chosen = each.named or (has_extension(each.base, source.extensions) if source.extensions else source.format)
        if reason := "excluded" if is_excluded(each) else reason_to_skip(each, source, any_extension=is_archive):
            found.skipped.append((each.name, reason))
        elif is_archive:
            (found.archives if is_chosen else not_chosen).append(each)
        else:
            (found.files if is_chosen else found.by_kind[kind_of(each.base)]).append(each)
    if not_chosen and _are_the_data(not_chosen, found):
        found.archives.extend(not_chosen)
    elif source.extensions:
        found.skipped.extend((each.name, "other extension") for each in not_chosen)
    else:
        for each in not_chosen:
            found.by_kind[_archive_kind(each)].append(each)
    return found


def _archive_kind(archive: Listed) -> str:
    return describe_name(archive.base)[0] or "tar"


def _are_the_data(archives: list[Listed], others: FileGroups) -> bool:
    """Return whether archives that the user didn't choose should be opened.

    If the files beside them are clearly the data, the archives are taken for copies of it, or for a project's test
    fixtures.
    """
    if others.files or others.archives:
        return False
    sizes = _sizes({**others.by_kind, "archives": archives})
    unknown = sum(size for kind, size in sizes.items() if kind not in (*FORMATS, "archives"))
    return _dominant_kind(sizes) is None and unknown <= (1 - MAIN_KIND_SHARE) * sizes.total()


def select_files(candidates: list[Listed], source: SourceConfig, where: str) -> Selection:
    """Choose the files to read. If there are archives to open, the main kind is decided later, from their members."""
    files, by_kind, archives, skipped = group_files(candidates, source)
    kind = main_kind(by_kind, where) if by_kind and not archives else None
    for other, members in by_kind.items():
        if other == kind or (archives and other in FORMATS):
            files += members
        else:
            skipped += [(member.name, f"not {kind or 'an archive'}") for member in members]
    if not (files or archives):
        raise nothing_left(skipped, where)
    return Selection([_as_file(candidate, source) for candidate in files + archives], skipped)


def exclusion(source: SourceConfig) -> Callable[[Listed], bool]:
    """Return a test of whether the source's `exclude` patterns match a file."""
    if not source.exclude:
        return lambda candidate: False
    import pathspec

    try:
        patterns = pathspec.GitIgnoreSpec.from_lines(pattern.removeprefix("./") for pattern in source.exclude)
        # A pattern with a slash may also be written from the working folder.
        anchored = pathspec.GitIgnoreSpec.from_lines(
            pattern.removeprefix("./") for pattern in source.exclude if "/" in pattern[:-1] and pattern[0] != "*"
        )
    except ValueError as error:
        raise ConfigError(
            f'exclude of source "{source.name}": {error}. Write a glob, such as "**/drafts/**".'
        ) from None
    return lambda candidate: patterns.match_file(candidate.name) or anchored.match_file(candidate.as_given)


@functools.cache
def _suffixes(extensions: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(each if each.startswith(".") else f".{each.lower()}" for each in extensions)


def has_extension(name: str, extensions: tuple[str, ...]) -> bool:
    base = name.rpartition("/")[2].lower()
    return base.endswith(_suffixes(extensions)) or any(base == each.lower() for each in extensions)


def reason_to_skip(candidate: Listed, source: SourceConfig, *, any_extension: bool = False) -> str | None:
    """Return why a file is not data, judging by its name, or None if it may be."""
    base = candidate.base
    if source.extensions and not (any_extension or has_extension(base, source.extensions)):
        return "other extension"
    if candidate.named:
        return None
    if any(segment.startswith(".") or segment in _WORK_FOLDERS for segment in candidate.name.split("/")):
        return "hidden"
    if _ALWAYS_BESIDE_DATA.fullmatch(base) or (not source.extensions and _USUALLY_BESIDE_DATA.fullmatch(base)):
        return "describes the data"
    return None


def _sizes(by_kind: dict[str, list[Listed]]) -> Counter[str]:
    """Estimate the uncompressed bytes of each kind."""
    sizes: Counter[str] = Counter()
    for kind, members in by_kind.items():
        for member in members:
            is_packed = kind == "parquet" or (kind in FORMATS and describe_name(member.name)[2] != "none")
            sizes[kind] += (member.entry.size or 0) * (COMPRESSION_RATIO if is_packed else 1)
    return sizes


def _dominant_kind(sizes: Counter[str]) -> str | None:
    """Return the format that holds nearly all the bytes, if there is one."""
    known = Counter({kind: size for kind, size in sizes.items() if kind in FORMATS})
    if known:
        kind, size = known.most_common(1)[0]
        # Beside text files, files of an unknown kind are probably text too. Beside a data format they aren't.
        beside = sum(known[other] for other in WEB_FORMATS if kind not in WEB_FORMATS)
        competing = sizes.total() if kind == "text" else known.total() - beside
        if size >= MAIN_KIND_SHARE * competing and 2 * size >= sizes.total():
            return kind
    return None


def main_kind(by_kind: dict[str, list[Listed]], where: str) -> str:
    """Return the kind of file that is the data, or raise an error if that is not clear."""
    if kind := _dominant_kind(_sizes(by_kind)):
        return kind
    stored: Counter[str] = Counter()
    for member in (member for members in by_kind.values() for member in members):
        stored[describe_name(member.name.rpartition("/")[2])[0] or "no extension"] += member.entry.size or 0
    kinds = listed((f"{extension} ({format_size(size)})" for extension, size in stored.most_common()), 8)
    raise ConfigError(f"It is not clear which files at {where} are the data: it holds {kinds}. {how_to_pick(stored)}")


def format_of(base: str, source: SourceConfig) -> str | None:
    """Return the format in which the source reads a file of this base name, or None if that is unknown."""
    extension, known, named_compression = describe_name(base)
    if known == "html" and reads_markup_as_text(source):
        known = "text"
    is_bare = named_compression != "none" and extension.count(".") == 1  # part-0.gz could hold anything
    return source.format or known or ("text" if source.extensions and not is_bare else None)


def formats_in(files: Iterable[File], source: SourceConfig) -> dict[str, File]:
    """Map each format that may be read to the first file of that format, or the first archive with such members."""
    formats: dict[str, File] = {}
    for file in files:
        own: Iterable[str | None] = (file.format,)
        if members := file.members:
            suffixes = FORMATS[members.kind].suffixes[:1] if members.kind else _suffixes(members.extensions)
            own = [format_of(f"name{suffix}", source) for suffix in suffixes] or [source.format]
        for format in filter(None, own):
            formats.setdefault(format, file)
    return formats


def _as_file(candidate: Listed, source: SourceConfig) -> File:
    entry = candidate.entry
    extension, _, named_compression = describe_name(candidate.base)
    if extension in UNREADABLE_ARCHIVES and not source.format:
        raise ConfigError(f"{entry.path} is an archive, but neither tar nor zip. Unpack it.")
    if not entry.path.isascii() and re.search("[\ud800-\udfff]", entry.path):
        raise ConfigError(f"The name of {entry.path} is not valid UTF-8. Rename it, or set exclude.")
    archive = archive_named(candidate.base, is_tar=candidate.is_tar)
    format, named_compression = archive or (format_of(candidate.base, source), named_compression)
    if format is None:
        raise ConfigError(f"The name of {entry.path} doesn't tell its format. Set format to one of {listed(FORMATS)}.")
    compression = named_compression if source.compression == "auto" else source.compression
    if format == "zip" or not (archive or FORMATS[format].is_text or FORMATS[format].is_stream):
        if named_compression != "none" and compression != "none":
            raise ConfigError(
                f"{entry.path} is {format} inside {named_compression}, which can't be read in place. Unpack it."
            )
        compression = "none"
    # A store that decompresses a file as it serves it still lists the compressed size.
    download = entry.size is None or (named_compression != compression == "none" and not is_local(entry.path))
    return File(entry.path, candidate.name, entry.size or 0, entry.version, format, compression, download)


_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")


def selection_warnings(files: list[File], skipped: list[tuple[str, str]], source: SourceConfig) -> list[str]:
    """Return warnings about signs that the selected files are not those that the user meant."""
    warnings = []
    is_tree = source.document == "file" and files[0].format == "text"
    words = {word for file in files for word in _SPLIT_WORD.findall(file.name.lower())}
    if "train" in words and len(words) > 1 and not (is_tree and len(files) > 1000):
        others = " and ".join(sorted(words - {"train"}))
        warnings.append(f"both train and {others} files are being read. To leave some out, set exclude.")
    stems = Counter(file.path.rpartition(".")[0] if file.compression != "none" else file.path for file in files)
    if twice := [stem for stem, count in stems.items() if count > 1 and source.compression == "auto"]:
        warnings.append(f"{twice[0]} is there in two compressions, and both are read. To read one, set extensions.")
    if empty := [file.path for file in files if not file.size and not file.download and file.format != "text"]:
        warnings.append(f"{len(empty):,} file(s) such as {empty[0]} are empty. If an export failed, repeat it.")
    if files[0].format == "text" and source.text_field != ("text",):
        warnings.append(f"{files[0].path} is read as plain text, which has no fields. If it holds records, set format.")
    is_code = any(
        describe_name(f"name{each}")[1] is None and not archive_named(f"name{each}") for each in source.extensions
    )
    if source.extensions and not (is_code or source.format or source.extract):
        markup = (file.path for file in files if file.format == "text" and describe_name(file.name)[1] == "html")
        if page := next(markup, None):
            warnings.append(f"{page} keeps its markup. To extract pages, give them a source of their own.")
    formats = {file.format for file in files} - {"text"}
    alike = [n for n, reason in skipped if reason == "other extension" and describe_name(n)[1] in formats]
    if alike:
        warnings.append(f"{len(alike):,} file(s) such as {alike[0]} are skipped. To read them, add to extensions.")
    unopened = [n for n, reason in skipped if reason.startswith(("not ", "other ext")) and archive_named(n)]
    if unopened and not any(file.format in ARCHIVES for file in files):
        warnings.append(
            f"{len(unopened):,} archive(s) such as {unopened[0]} are skipped. To open them, add to extensions."
        )
    return [f'Source "{source.name}": {warning}' for warning in warnings]


# Table formats. Their folders keep replaced and deleted rows, and only their logs say which rows are live.

_TABLE_LOG = re.compile(
    r"/(?:(?P<delta>_delta_log/)|(?P<hudi>\.hoodie/)"
    r"|(?P<iceberg>metadata/(?:v\d+|\d+-[^/]+?)(?:\.gz)?\.metadata\.json(?:\.gz)?$))"
)
_TABLE_NAMES = {"delta": "a Delta Lake", "hudi": "an Apache Hudi", "iceberg": "an Apache Iceberg"}


class Table(NamedTuple):
    """A Delta Lake, Hudi or Iceberg table."""

    folder: str
    kind: str

    @property
    def problem(self) -> str:
        name = _TABLE_NAMES[self.kind]
        return f"{self.folder} is {name} table, whose Parquet files also hold replaced and deleted rows."

    @property
    def fix(self) -> str:
        ways = f'spark.read.format("{self.kind}").load(TABLE).write.parquet(NEW)'
        if self.kind == "delta":
            ways += (
                " or pyarrow.dataset.write_dataset(deltalake.DeltaTable(TABLE).to_pyarrow_dataset(), NEW, "
                'format="parquet")'
            )
        return f"Write its current rows to a folder outside it, and give that folder: {ways}"


def find_table(
    files: list[str], storage: Storage, listed: Iterable[str] = (), whole: str | None = None
) -> Table | None:
    """Return a table that holds one of the files, or the target of one that is a link.

    `listed` holds all the paths below the folder `whole`, so no request is needed for that folder.
    """
    elsewhere = sorted(set(real_places(filter(is_local, files))).difference(files))
    return _table_above(files, storage, listed, whole) or _table_above(elsewhere, storage, (), None)


def _table_above(files: list[str], storage: Storage, listed: Iterable[str], whole: str | None) -> Table | None:
    if not files:
        return None
    folders = folders_above(files)
    unknown = [folder for folder in folders if not (whole and f"{folder}/".startswith(f"{whole}/"))]
    logs = at_once(lambda folder: _logs_in(folder, f"{folder}/data" in folders, storage), unknown)
    tables = {*tables_logged_by(listed), *tables_logged_by(path for paths in logs for path in paths)}
    return min((table for table in tables if table.folder in folders), default=None)


def tables_logged_by(paths: Iterable[str]) -> Iterator[Table]:
    """Yield the table of each path that belongs to a table's log."""
    return (Table(log.string[: log.start()], str(log.lastgroup)) for log in map(_TABLE_LOG.search, paths) if log)


def _logs_in(folder: str, has_data_folder: bool, storage: Storage) -> list[str]:
    """Return the files of a table's log, if the folder has one."""
    # These are many, and never a table's root.
    is_partition = "=" in folder.rpartition("/")[2] and protocol_of(folder) != "file"
    if is_partition or protocol_of(folder) == "https" or (protocol_of(folder) == "hf" and "@" not in folder):
        return []
    with contextlib.suppress(OSError):  # the user may have no access above the source's own folder
        found = storage.find(f"{folder}/_delta_log") or storage.find(f"{folder}/.hoodie")
        if not found and has_data_folder:
            found = storage.glob(f"{folder}/metadata/*.metadata.json*", literal_part=len(folder))
        return [entry.path for entry in found]
    return []
