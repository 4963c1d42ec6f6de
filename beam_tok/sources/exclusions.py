"""Leaving files out of a source: those that Git ignores, and our own outputs, exports and reports.

Git's patterns are translated to regular expressions here. `pathspec` lets a pattern match everything below a folder,
whereas Git decides for each folder on the way, and the two differ once a pattern is negated.
"""

import contextlib
import os
import re
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from beam_tok.errors import RunError
from beam_tok.output.folder import (
    BAD_RECORDS,
    DATA_FOLDERS,
    DOCUMENTS,
    DROPPED_DOCUMENTS,
    EXPORT_RECORD,
    MANIFEST,
    REMOVED_LINES,
    TOKENIZER,
    WORK,
    Folder,
)
from beam_tok.output.ownership import (
    PAGE_RECORD_WITHIN,
    Status,
    listed_in,
    manifest_if_sound,
    page_status,
    recorded_paths,
)
from beam_tok.sources.formats.registry import describe_name
from beam_tok.sources.selection import folders_above
from beam_tok.storage import Entry, Storage, is_local, join
from beam_tok.storage.remote import at_once

_TOKEN = re.compile(rb"\\.|\*+|\[[!^]?+\]?+(?:\[:\w*:\]|\\.|[^\]\\])*+\]|.", re.S)
_IN_BRACKETS = re.compile(rb"\[:(\w*):\]|(\\.|.)(?:-(\\.|.))?", re.S)
_TRAILING_SPACES = re.compile(rb"((?:\\.|[^\\ ]| +(?=[^ ]))*+) *", re.S)
_CLASSES = {
    b"alnum": b"a-zA-Z0-9", b"alpha": b"a-zA-Z", b"blank": rb" \t", b"cntrl": rb"\0-\x1f\x7f", b"digit": b"0-9",
    b"graph": b"!-~", b"lower": b"a-z", b"print": b" -~", b"punct": rb"!-/:-@\[-`{-~", b"space": rb" \t\n\r",
    b"upper": b"A-Z", b"xdigit": b"0-9a-fA-F",
}  # fmt: skip
_NEVER = b"(?!)"


def _brackets(token: bytes) -> bytes:
    """Translate a character class such as `[a-z]`."""
    is_negated = token[1:2] in b"!^"
    members = b""
    for name, first, last in _IN_BRACKETS.findall(token[1 + is_negated : -1]):
        if not first and name not in _CLASSES:
            return _NEVER
        members += b"\\x%02x-\\x%02x" % (first[-1], max(first[-1:], last[-1:])[0]) if first else _CLASSES[name]
    return b"(?!/)[%s%s]" % (b"^" * is_negated, members)


def _one_character(token: bytes) -> bytes:
    if token in (b"[", b"\\"):  # an unclosed bracket or a trailing backslash
        return _NEVER
    return b"[^/]" if token == b"?" else _brackets(token) if token.startswith(b"[") else re.escape(token[-1:])


def _name(tokens: list[bytes]) -> bytes:
    """Translate the pattern for one file or folder name. Atomic groups keep many stars from taking exponential time."""
    runs = [b""]
    for token in tokens:
        if token.startswith(b"*"):
            runs.append(b"")
        else:
            runs[-1] += _one_character(token)
    middle = b"".join(b"(?>[^/]*?%s)" % run for run in runs[1:-1])
    return runs[0] + middle + (b"[^/]*" + runs[-1] if len(runs) > 1 else b"")


def _translate(pattern: bytes) -> bytes:
    """Translate a gitignore pattern to a regular expression for a path relative to the ignore file."""
    names: list[list[bytes]] = [[]]
    for token in _TOKEN.findall(pattern.removeprefix(b"/")):
        if token in (b"/", b"\\/"):
            names.append([])
        else:
            names[-1].append(token)
    if b"/" not in pattern:
        return b"(?>(?:.*/)?)" + _name(names[0])
    runs = [b""]  # the runs of names between double stars
    for number, tokens in enumerate(names, 1):
        is_any_depth = len(tokens) == 1 and tokens[0].startswith(b"**")
        if is_any_depth:
            runs.append(b"")
        if number == len(names):
            runs[-1] += b"[^/]+" if is_any_depth else _name(tokens)
        elif not is_any_depth:
            runs[-1] += _name(tokens) + b"/"
    middle = b"".join(b"(?>(?:[^/]+/)*?%s)" % run for run in runs[1:-1])
    return runs[0] + middle + (b"(?:[^/]+/)*" + runs[-1] if len(runs) > 1 else b"")


class _Rules(NamedTuple):
    """The patterns of one ignore file in reverse order, since the last match decides."""

    folder: str
    # The pattern, whether it ignores, whether it is for folders only.
    patterns: list[tuple[re.Pattern[bytes], bool, bool]]

    def decide(self, path: str, is_folder: bool) -> bool | None:
        """Return whether these rules ignore the path, or None if no pattern matches it."""
        relative = os.fsencode(path[len(self.folder) + 1 :])
        for pattern, ignores, only_folders in self.patterns:
            if (is_folder or not only_folders) and pattern.fullmatch(relative):
                return ignores
        return None


def parse_rules(content: bytes, folder: str) -> _Rules:
    patterns = []
    for line in content.removeprefix(BOM_UTF8).replace(b"\r\n", b"\n").split(b"\n"):
        trimmed = _TRAILING_SPACES.fullmatch(line)
        if trimmed and trimmed[1] and not line.startswith(b"#"):
            pattern = re.compile(_translate(trimmed[1].removeprefix(b"!").removesuffix(b"/")), re.S)
            patterns.append((pattern, not line.startswith(b"!"), trimmed[1].endswith(b"/")))
    return _Rules(folder, patterns[::-1])


class IgnoreFiles:
    """The ignore files that apply below the folder `root`.

    `listed` holds all the files below it, if they are known. That saves requests to a remote store.
    """

    def __init__(self, root: str, storage: Storage, listed: Collection[str] | None) -> None:
        self._storage, self._is_local = storage, is_local(root)
        self._listed = None if self._is_local else listed
        self._top = ((self._is_local and _repository_above(root)) or root).rstrip("/")
        self._in_force: dict[str, list[_Rules] | None] = {}

    def ignores(self, path: str) -> bool:
        return self._ignores(path, is_folder=False)

    def _ignores(self, path: str, *, is_folder: bool) -> bool:
        in_force = self._rules_in(path.rpartition("/")[0])
        decisions = (rules.decide(path, is_folder) for rules in in_force or ())
        return in_force is None or next((decide for decide in decisions if decide is not None), False)

    def _rules_in(self, folder: str) -> list[_Rules] | None:
        """Return the rules that apply in a folder, nearest first.

        Return None if the folder itself is ignored, since no pattern can then include a file in it again.
        """
        unknown: list[str] = []
        while folder not in self._in_force and len(folder) >= len(self._top) and self._top not in unknown[-1:]:
            unknown.append(folder)
            folder = folder.rpartition("/")[0]
        for each in reversed(unknown):
            is_ignored = each != self._top and self._ignores(each, is_folder=True)
            self._in_force[each] = None if is_ignored else self._read_rules(each)
        return self._in_force[unknown[0] if unknown else folder]

    def _read_rules(self, folder: str) -> list[_Rules]:
        git = self._git_folder(folder)
        above = self._in_force.get(folder.rpartition("/")[0]) if folder != self._top and not git else None
        files = [join(folder, ".gitignore"), *([join(git, "info/exclude")] if git else [])]
        return [parse_rules(content, folder) for content in map(self._read, files) if content] + (above or [])

    def _read(self, path: str) -> bytes | None:
        if self._is_local:
            is_followed = not (os.path.islink(path) and path.endswith(".gitignore"))
            return self._storage.read(path) if os.path.isfile(path) and is_followed else None
        return self._storage.read_if_present(path) if self._listed is None or path in self._listed else None

    def _git_folder(self, folder: str) -> str | None:
        """Return the Git directory of a repository whose root is this folder, or None.

        In a worktree or a submodule, `.git` is a file that points to it.
        """
        git = join(folder, ".git")
        if not self._is_local:
            is_known = folder == self._top or join(git, "HEAD") in (self._listed or ())
            return git if is_known else None
        if os.path.isfile(git):
            git = os.path.join(folder, os.fsdecode(self._storage.read(git).removeprefix(b"gitdir:").strip()))
            with contextlib.suppress(OSError, ValueError):
                return os.path.join(git, os.fsdecode(self._storage.read(join(git, "commondir")).strip()))
        return git if os.path.isdir(git) else None


def _repository_above(folder: str) -> str | None:
    while folder and not os.path.exists(join(folder, ".git")):
        folder = folder.rpartition("/")[0]
    return folder or None


# Our own files. They are left out of a source, while users' files beside them are read.

TEXT_FOLDERS = {DOCUMENTS, DROPPED_DOCUMENTS, REMOVED_LINES, BAD_RECORDS}
# The formats of our tokenizer files, cards and exports.
_OTHER_KINDS = [("json", "none"), ("text", "none"), (None, "none")]
_OUTPUT_MARKER = re.compile(rf"/({re.escape(WORK)}/|({re.escape(MANIFEST)}|{re.escape(EXPORT_RECORD)})$)")
_NEVER_DATA = re.compile(rf"{re.escape(WORK)}/|{TOKENIZER}/[^/]+\.(json|model)$")  # in an output, whoever wrote it
_MOST_PAGES = 200  # any more are a corpus of web pages, and opening each would delay the start


def own_files(paths: list[str], root: str, storage: Storage, *, is_whole: bool, output: str | None) -> dict[str, str]:
    """Map each of the paths that we wrote to its output folder, which is `output` or lies at or below `root`.

    `is_whole` says that the paths are all the files below `root`.
    """
    if is_whole:
        candidates = {path[: marker.start()] for path in paths if (marker := _OUTPUT_MARKER.search(path, len(root)))}
    else:
        candidates = {folder for folder in folders_above(filter(_may_be_ours, paths)) if len(folder) >= len(root)}
    if output and any(path.startswith(f"{output}/") for path in paths):
        candidates.add(output)
    records = at_once(lambda url: recorded_paths(Folder(url, storage)), candidates)
    ours = {f"{url}/{name}": url for url, names in zip(candidates, records, strict=True) for name in names}
    outputs = set(ours.values())
    for path in paths if ours else ():
        url = path.partition(f"/{WORK}/")[0] if f"/{WORK}/" in path else path.rsplit("/", 2)[0]
        if url in outputs and _NEVER_DATA.match(path, len(url) + 1):
            ours[path] = url
    return {path: ours[path] for path in paths if path in ours}


def unfinished_files(paths: Iterable[str], storage: Storage) -> set[str]:
    """Return the paths that an unfinished append wrote to an output's text folders. Its manifest doesn't list them."""
    names = defaultdict(set)
    for path in paths:
        folder, _, name = path.rpartition("/")
        output, _, kind = folder.rpartition("/")
        if kind in TEXT_FOLDERS:
            names[output].add(f"{kind}/{name}")

    def unfinished_in(url: str) -> set[str]:
        folder = Folder(url, storage)
        with contextlib.suppress(RunError):  # the user may have no access above the source's own folder
            if (manifest := manifest_if_sound(folder)) and (unlisted := names[url] - listed_in(manifest)):
                return set(map(folder.url_of, unlisted & recorded_paths(folder)))
        return set()

    return set().union(*at_once(unfinished_in, list(names)))


def own_reports(entries: Iterable[Entry], storage: Storage) -> set[str]:
    """Return the paths of the reports and previews that we wrote, even if they were edited since."""

    def is_report(page: Entry) -> bool:
        size = min(page.size or 0, PAGE_RECORD_WITHIN)
        with contextlib.suppress(OSError):  # reading the file as data will report the error
            return size > 0 and page_status(storage.read(page.path, 0, size)) is not Status.FOREIGN
        return False

    pages = [entry for entry in entries if entry.path.lower().endswith((".html", ".htm"))]
    if not 0 < len(pages) <= _MOST_PAGES:
        return set()
    return {page.path for page, is_ours in zip(pages, at_once(is_report, pages), strict=True) if is_ours}


def _may_be_ours(path: str) -> bool:
    """Return whether the path looks like a file of an output. This saves requests for each folder of a corpus."""
    folder, _, name = path.rpartition("/")
    return folder.rpartition("/")[2] in DATA_FOLDERS or describe_name(name)[1:] in _OTHER_KINDS
