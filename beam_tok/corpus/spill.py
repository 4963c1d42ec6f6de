"""Regrouping through local files, since the local runner would hold a shuffle in memory.

Each block leaves one file: its parts in the order of the buckets, and then where each bucket's part starts.
"""

import os
from collections.abc import Iterable, Iterator

import numpy as np

from beam_tok.blocks import starts_of
from beam_tok.shards.folder import Folder
from beam_tok.storage.files import write_local

_PARTS = "parts"


def _path(block: str) -> str:
    return f"{_PARTS}/{block}.bin"


def has_spill(scratch: Folder, block: str) -> bool:
    return scratch.exists(_path(block))


def write_spill(scratch: Folder, block: str, parts: Iterable[tuple[int, bytes]], buckets: int) -> None:
    def with_index() -> Iterator[bytes]:
        sizes = np.zeros(buckets, np.int64)
        for bucket, part in parts:
            sizes[bucket] = len(part)
            yield part
        yield starts_of(sizes).tobytes()

    with scratch.explaining("write", _path(block)):
        write_local(scratch.url_of(_path(block)), with_index(), scratch.url_of("tmp"))


def read_spills(scratch: Folder, bucket: int, buckets: int) -> Iterator[bytes]:
    with scratch.explaining("read", _PARTS):
        for name in os.listdir(scratch.url_of(_PARTS)):
            with open(scratch.url_of(f"{_PARTS}/{name}"), "rb") as stream:
                stream.seek(-8 * (buckets + 1 - bucket), os.SEEK_END)
                start, end = np.frombuffer(stream.read(16), np.int64).tolist()
                stream.seek(start)
                yield stream.read(end - start)
