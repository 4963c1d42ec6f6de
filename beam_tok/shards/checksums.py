"""Checksums inside the files that a run keeps for itself. One that fails its check counts as missing."""

import json
from typing import Any, TypeVar

import xxhash
from pydantic import BaseModel

M = TypeVar("M", bound=BaseModel)

_KEY = "checksum"
_SIZE = 16


def _checksum(name: str, *pieces: bytes | memoryview) -> bytes:
    """It covers the file's name too, so that one file can't stand in for another."""
    checksum = xxhash.xxh3_128(seed=xxhash.xxh3_64_intdigest(name.encode()))
    for piece in pieces:
        checksum.update(piece)
    return checksum.digest()


def sealed(name: str, *pieces: bytes | memoryview) -> bytes:
    return b"".join([*pieces, _checksum(name, *pieces)])


def unsealed(name: str, stored: bytes | None) -> memoryview | None:
    content = memoryview(stored or b"")[:-_SIZE]
    return content if stored and stored[-_SIZE:] == _checksum(name, content) else None


def _json_checksum(fields: dict[str, Any]) -> str:
    return _checksum("", json.dumps(fields, sort_keys=True).encode()).hex()


def sealed_json(model: BaseModel) -> bytes:
    """Still plain JSON, with one more key."""
    fields = model.model_dump(mode="json")
    return json.dumps({**fields, _KEY: _json_checksum(fields)}, separators=(",", ":")).encode()


def unsealed_json(kind: type[M], stored: bytes | None, *, may_lack_checksum: bool = False) -> M | None:
    """The first release wrote no checksums."""
    try:
        fields = dict(json.loads(stored or b""))
        stated = fields.pop(_KEY, None)
        is_sound = may_lack_checksum if stated is None else stated == _json_checksum(fields)
        return kind.model_validate(fields) if is_sound else None
    except (ValueError, TypeError, RecursionError):
        return None
