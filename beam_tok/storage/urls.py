"""Paths and URLs, always with forward slashes."""

import os
import re
from pathlib import Path

_PROTOCOL = re.compile(r"([A-Za-z][\w+.-]+)://")
_ALIASES = {"gcs": "gs", "s3a": "s3", "http": "https", "local": "file"}


def protocol_of(url: str) -> str:
    """The key under which `storage_options` holds the options for this URL."""
    match = _PROTOCOL.match(url)
    return canonical_protocol(match[1]) if match else "file"


def canonical_protocol(name: str) -> str:
    return _ALIASES.get(name.lower(), name.lower())


def is_local(url: str) -> bool:
    return protocol_of(url) == "file"


def absolute(url: str) -> str:
    """The form of a path that means the same in every working folder."""
    if not is_local(url):
        return url.rstrip("/")
    return Path(os.path.abspath(os.path.expanduser(_PROTOCOL.sub("", url, count=1)))).as_posix()


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"


def base_name(url: str) -> str:
    path = url.partition("?")[0] if protocol_of(url) == "https" else url
    return path.rstrip("/").rpartition("/")[2]
