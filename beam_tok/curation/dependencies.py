"""Finding what a user's code depends on besides its settings: the files that those name, and what it imports.

The result is a set of facts, each a description and a digest or version. A run resumes only if they are unchanged.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from types import ModuleType
from typing import Any

from beam_tok.errors import ConfigError
from beam_tok.storage import Entry, Storage, absolute, is_local, protocol_of
from beam_tok.storage.secrets import redact_urls, reveal

FILE_OF = "the content of "  # the prefix of the description of a fact about a file
OF_FOLDER = "files "  # the prefix of the digest of a local folder or glob
# The protocols that are watched. A web address is never fetched, since it may be a service or a site to block.
_STORES = ("s3", "gs", "az", "abfs", "memory")
_WILDCARD = re.compile(r"[*?\[]")
_LONGEST_PATH = 4096
_MOST_READ = 10**9  # the most bytes that are hashed for one folder or glob


@dataclass(frozen=True)
class Watch:
    """Gives access to the files that steps depend on, and records in `seen` which ones were looked at."""

    storage: Storage
    passes_over: Callable[[str], bool]  # says which files of a folder or glob to ignore
    seen: set[str] = field(default_factory=set)


def named_files(arguments: Mapping[str, Any], watch: Watch) -> dict[str, str]:
    """Return a digest for each argument, at any depth, that names a file, a folder or a glob."""
    digests = {}
    for key, given in _strings(arguments, ""):
        path = given if given.startswith("secret:") else reveal(given)
        if not _may_be_path(path):
            continue
        shown = f"{key} ({given if given != path else redact_urls(given)})"
        try:
            if digest := _digest(absolute(path), watch):
                digests[shown] = digest
        except OSError as error:
            raise ConfigError(
                f"Can't read the file that the argument {shown} names: {error.strerror or error}. "
                "Check your access to it, or list the argument under unwatched."
            ) from None
    return digests


def strings_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string among the nested values, with its dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping | list):
        for inner, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from strings_in(item, _below(key, inner))


def with_strings(value: Any, others: Mapping[str, str], key: str = "") -> Any:
    """Return a copy of the nested values in which the strings at the dotted keys of `others` are replaced."""
    if isinstance(value, Mapping):
        return {inner: with_strings(item, others, _below(key, inner)) for inner, item in value.items()}
    if isinstance(value, list):
        return [with_strings(item, others, _below(key, index)) for index, item in enumerate(value)]
    return others.get(key, value)


def _below(key: str, inner: str | int) -> str:
    return f"{key}.{inner}" if key else str(inner)


def _strings(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Yield what `strings_in` does, and also the keys of nested mappings."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping | list):
        for inner, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if key and isinstance(inner, str):  # as in {lists: {banned.txt: 0.5}}
                yield f"{_below(key, inner)}'s key", inner
            yield from _strings(item, _below(key, inner))


def _may_be_path(text: Any) -> bool:
    """Return whether a string may name files. A bare "/" or "." doesn't: it is more likely meant as a separator."""
    if not isinstance(text, str) or len(text) > _LONGEST_PATH or "\0" in text or not re.search(r"\w", text):
        return False
    return protocol_of(text) in _STORES or (is_local(text) and (os.path.exists(absolute(text)) or _is_glob(text)))


def _is_glob(text: str) -> bool:
    """Return whether a string looks like a glob rather than a regular expression: it names a folder or an extension.

    A glob with a wildcard directly below the root is rejected, so that the whole disk is never searched.
    """
    is_path = bool(re.fullmatch(r"[^\\()|^$]*(/[^\\()|^$]*|\.\w+|\w-?\*)", text)) and not text.startswith(".*")
    return is_path and bool(_WILDCARD.search(text)) and not re.match(r"/[^/]*[*?\[]", text)


def _digest(url: str, watch: Watch) -> str | None:
    """Return a digest of the files at a URL, or None if there are none.

    Local files are identified by their content, and files in an object store by their sizes and versions.
    """
    if is_local(url) and os.path.isfile(url):
        watch.seen.add(url)
        return _file_digest(url)
    found = _entries(url, watch.storage)
    watch.seen.update(entry.path for entry in found)
    entries = sorted(entry for entry in found if not watch.passes_over(entry.path))
    entries = [entry for entry in entries if not re.search(r"/(\.|__pycache__/)", entry.path[len(url) :])]
    if not (entries and is_local(url)):
        return _short_digest(repr(list(map(tuple, entries))).encode()) if entries else None
    # Hashing more than this would slow down every launch. Larger folders use change times instead, which detect a
    # replaced file, but also differ for an identical copy.
    is_small = sum(entry.size or 0 for entry in entries) <= _MOST_READ
    root = os.path.commonpath([url, *(entry.path for entry in entries)])
    facts = [
        (entry.path[len(root) :], _file_digest(entry.path) if is_small else os.stat(entry.path).st_ctime_ns)
        for entry in entries
        if os.path.isfile(entry.path)
    ]
    return f"{OF_FOLDER}{_short_digest(repr(facts).encode())}"


def _file_digest(path: str) -> str:
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def _entries(url: str, storage: Storage) -> list[Entry]:
    if entry := storage.stat(url):
        return [entry]
    wildcard = _WILDCARD.search(url, len(os.getcwd()) if url.startswith(f"{os.getcwd()}/") else 0)
    if wildcard is None or os.path.isdir(url):
        return storage.find(url)
    return storage.glob(url, literal_part=len(url[: wildcard.start()].rpartition("/")[0]))


def _short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def imported_code(module: ModuleType) -> dict[str, str]:
    """Return the version of each library that a module imports, and a digest of each of the user's own modules.

    The imports are read from the source, because those inside functions have not run yet.
    """
    facts, seen, pending = {}, {module.__name__}, [(module.__name__, getattr(module, "__file__", None))]
    own_package = module.__name__.partition(".")[0]
    while pending:
        name, file = pending.pop()
        source = _source(file)
        if name != module.__name__:
            facts[f"the code of the module {name}"] = _short_digest(source)
        package = name if os.path.basename(file or "") == "__init__.py" else name.rpartition(".")[0]
        for imported in sorted(set(_imports(source, package)) - seen):
            seen.add(imported)
            top = imported.partition(".")[0]
            if top in sys.stdlib_module_names or top == "beam_tok" or not (found := _file_of(imported)):
                continue
            if top != own_package and (libraries := _libraries_of(top, found)):
                facts |= library_versions(*libraries)
            else:
                pending.append((imported, found))
    return facts


def library_versions(*libraries: str) -> dict[str, str]:
    return {f"the version of {library}": metadata.version(library) for library in libraries}


def _source(file: str | None) -> bytes:
    with contextlib.suppress(OSError), open(file or "", "rb") as stream:
        return stream.read()
    return b""


def _imports(source: bytes, package: str) -> Iterator[str]:
    """Yield every dotted name that may be an imported module, and the packages above it."""
    with contextlib.suppress(SyntaxError, ValueError, ImportError):  # compiled code, or an invalid relative import
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                above = [] if isinstance(node, ast.Import) else ["." * node.level + (node.module or "")]
                start = [importlib.util.resolve_name(name, package) for name in above]
                for parts in (".".join([*start, alias.name]).split(".") for alias in node.names):
                    yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _file_of(name: str) -> str | None:
    """Return a module's file without importing the module, which can take many seconds for a library."""
    top, *below = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:
        return None
    if spec is None or not below:
        return spec.origin if spec else None
    stems = [os.path.join(folder, *below) for folder in spec.submodule_search_locations or ()]
    return next(filter(os.path.isfile, (stem + end for stem in stems for end in (".py", "/__init__.py"))), None)


def _libraries_of(top: str, file: str) -> list[str]:
    """Return the installed distributions that provide a package.

    An editable install counts as the user's own code, because its code changes while its version stays the same.
    """
    is_installed = any(part in file for part in ("site-packages", "dist-packages"))
    return sorted(set(_distributions().get(top, ()))) if is_installed else []


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()
