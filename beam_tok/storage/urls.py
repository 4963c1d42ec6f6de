"""Working with paths and URLs, which always have forward slashes."""

import functools
import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

_PROTOCOL = re.compile(r"([A-Za-z][\w+.-]+)://")
_ALIASES = {"gcs": "gs", "s3a": "s3", "http": "https", "local": "file"}


def protocol_of(url: str) -> str:
    """Return a URL's protocol as `storage_options` names it. A local path has the protocol "file"."""
    match = _PROTOCOL.match(url)
    return canonical_protocol(match[1]) if match else "file"


def canonical_protocol(name: str) -> str:
    return _ALIASES.get(name.lower(), name.lower())


def is_local(url: str) -> bool:
    return protocol_of(url) == "file"


def absolute(url: str) -> str:
    """Return a form of the path that doesn't depend on the working folder."""
    if not is_local(url):
        return url.rstrip("/")
    return Path(os.path.abspath(os.path.expanduser(_PROTOCOL.sub("", url, count=1)))).as_posix()


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"


def base_name(url: str) -> str:
    path = url.partition("?")[0] if protocol_of(url) == "https" else url
    return path.rstrip("/").rpartition("/")[2]


def real_places(urls: Iterable[str]) -> list[str]:
    """Return a canonical path for each URL, with links resolved, so that two paths to one file compare equal."""
    real_folder = functools.cache(os.path.realpath)

    def place(url: str) -> str:
        if not is_local(url):
            return f"{protocol_of(url)}://{posixpath.normpath(url.partition('://')[2].lstrip('/'))}"
        folder, name = os.path.split(url)
        real = os.path.realpath(url) if os.path.islink(url) else os.path.join(real_folder(folder), name)
        return os.path.normcase(real).replace(os.sep, "/")

    return list(map(place, urls))
