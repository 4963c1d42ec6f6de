"""Regrouping through local files, since the local runner would hold a shuffle in memory.

Each block leaves one file: its parts in the order of the buckets, and then each part's start, size and checksum.
"""

import os
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import xxhash

from beam_tok.corpus.decision import Decision
from beam_tok.errors import RunError
from beam_tok.shards.folder import Folder
from beam_tok.storage.files import write_local

_PARTS = "parts"
_ENTRY_SIZE = 24


def _path(block: str) -> str:
    return f"{_PARTS}/{block}.bin"


def _checksum(path: str, bucket: int, part: bytes) -> int:
    return xxhash.xxh3_64_intdigest(part, seed=xxhash.xxh3_64_intdigest(f"{path} {bucket}".encode()))


def write_spill(scratch: Folder, block: str, parts: Iterable[tuple[int, bytes]], buckets: int) -> None:
    path = _path(block)

    def with_index() -> Iterator[bytes]:
        index, start = np.array([(0, 0, _checksum(path, bucket, b"")) for bucket in range(buckets)], np.uint64), 0
        for bucket, part in parts:
            index[bucket] = np.array([start, len(part), _checksum(path, bucket, part)], np.uint64)
            start += len(part)
            yield part
        yield index.tobytes()

    with scratch.explaining("write", path):
        write_local(scratch.url_of(path), with_index(), scratch.url_of("tmp"), scratch.guard)


def _read_part(stream: IO[bytes], path: str, bucket: int, buckets: int) -> bytes | None:
    """None if the file is damaged."""
    end = stream.seek(0, os.SEEK_END) - _ENTRY_SIZE * buckets
    if end < 0:
        return None
    stream.seek(end + _ENTRY_SIZE * bucket)
    start, size, checksum = np.frombuffer(stream.read(_ENTRY_SIZE), np.uint64).tolist()
    if start + size > end:
        return None
    stream.seek(start)
    part = stream.read(size)
    return part if _checksum(path, bucket, part) == checksum else None


def has_spill(scratch: Folder, block: str, buckets: int) -> bool:
    path = _path(block)
    if not scratch.exists(path):
        return False
    with scratch.explaining("read", path), open(scratch.url_of(path), "rb") as stream:
        return all(_read_part(stream, path, bucket, buckets) is not None for bucket in range(buckets))


def read_spills(scratch: Folder, bucket: int, decision: Decision) -> Iterator[bytes]:
    sound = 0
    with scratch.explaining("read", _PARTS):
        for path in (f"{_PARTS}/{name}" for name in os.listdir(scratch.url_of(_PARTS))):
            with open(scratch.url_of(path), "rb") as stream:
                if (part := _read_part(stream, path, bucket, decision.buckets)) is not None:
                    sound += 1
                    yield part
    if sound != decision.blocks:
        scratch.guard()
        raise RunError(
            f"A file in {scratch.url_of(_PARTS)} was damaged or removed during the run. Run the same command again."
        )
