"""Moving the rows of tables to their receivers, for every shuffle.

If each of n senders wrote to each of n receivers, there would be n * n parts. So past a few senders, rows go through
relays: each serves √n senders and √n receivers, and holds about as much as one of them.

On a cluster, a part holds its rows. The local runner would keep those in memory, so there, and on Slurm, each sender
writes one file, and a part only says where its rows lie. Such a file never outlives its launch.
"""

import contextlib
import math
import struct
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from beam_tok.arrays import Ints, from_ipc, ipc_buffer, to_ipc
from beam_tok.block import take_rows
from beam_tok.errors import RunError
from beam_tok.output.folder import Folder

MOST_DIRECT_SENDERS = 32
_PART_BYTES, _LEAST_RELAY_BYTES, _MOST_RELAY_BYTES = 256 << 10, 12 << 20, 48 << 20
_RECEIVER = "_receiver"
_POINTER = struct.Struct("<16sqqQ")  # a file's name; and a part's offset in it, its size and its checksum

Part = tuple[int, bytes]  # the key that the runner groups by, and rows or a pointer to them


def spread(numbers: Ints, receivers: int) -> Ints:
    """Choose a receiver for each number, evenly, whatever pattern the numbers have."""
    return ((numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) % np.uint64(receivers)).astype(
        np.uint32
    )


def in_batches(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """Join tables until they have this many bytes."""
    batch, held = [], 0
    for table in tables:
        batch.append(table)
        if (held := held + table.nbytes) >= size:
            yield pa.concat_tables(batch)
            batch, held = [], 0
    if batch:
        yield pa.concat_tables(batch)


@dataclass(frozen=True)
class Exchange:
    senders: int  # an estimate will do
    receivers: int
    scratch: Folder | None  # on the local runner

    @property
    def has_relays(self) -> bool:
        return self.senders > MOST_DIRECT_SENDERS

    @property
    def relay_bytes(self) -> int:
        """The size of the batches in which a relay passes rows on. It needs several times as much memory.

        A batch makes a part for each of the relay's receivers, so it is only large where there are many of them.
        """
        size = _PART_BYTES * self.receivers // math.isqrt(self.senders)
        return min(max(size, _LEAST_RELAY_BYTES), _MOST_RELAY_BYTES)

    def send(self, table: pa.Table, receivers: Ints) -> Iterator[Part]:
        """Address each row to its receiver."""
        if not self.has_relays:
            return self._parts(table, receivers)
        side = math.isqrt(self.senders)
        # Senders must spread evenly over the rows of relays, and a retry must choose the same row again.
        sample = [column[:1].to_pylist() for column in table.columns if pa.types.is_integer(column.type)]
        row = xxhash.xxh3_64_intdigest(repr([len(table), sample]).encode()) % side
        relays = row * side + receivers.astype(np.int64) * side // self.receivers
        return self._parts(table.append_column(_RECEIVER, pa.array(receivers.astype(np.uint32))), relays)

    def message(self, receiver: int, content: bytes = b"") -> Part:
        """Address bytes that reach a receiver as they are. An empty message only makes sure that it is called."""
        return ~receiver if self.has_relays else receiver, content

    def relay(self, key: int, parts: Iterable[bytes]) -> Iterator[Part]:
        if key < 0:
            yield from ((~key, message) for message in parts)
            return
        for table in in_batches(self.receive(parts), self.relay_bytes):
            yield from self._parts(table.drop_columns([_RECEIVER]), table[_RECEIVER].to_numpy())

    def receive(self, parts: Iterable[bytes]) -> Iterator[pa.Table]:
        """Return a receiver's tables, in no particular order."""
        return (from_ipc(self._pointed_at(part) if self.scratch else part) for part in parts if part)

    def _parts(self, table: pa.Table, keys: Ints) -> Iterator[Part]:
        if not len(keys):
            return
        # NumPy sorts 16-bit numbers by radix, several times as fast as wider ones.
        order = np.argsort(keys.astype(np.uint16) if keys.max() < 2**16 else keys, kind="stable")
        keys, table = keys[order], take_rows(table, order)
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        ranges = zip(starts.tolist(), np.diff(starts, append=len(keys)).tolist(), strict=True)
        parts = (table.slice(start, rows) for start, rows in ranges)
        yield from zip(keys[starts].tolist(), self._stored(parts) if self.scratch else map(to_ipc, parts), strict=True)

    def _stored(self, parts: Iterable[pa.Table]) -> list[bytes]:
        """Write the parts to one file, and return a pointer to each. A receiver then reads only its own bytes."""
        assert self.scratch is not None
        name, file, pointers = uuid.uuid4(), pa.BufferOutputStream(), []
        for part in map(ipc_buffer, parts):
            pointers.append(_POINTER.pack(name.bytes, file.tell(), len(part), xxhash.xxh3_64_intdigest(part)))
            file.write(part)
        self.scratch.write(name.hex, memoryview(file.getvalue()))
        return pointers

    def _pointed_at(self, pointer: bytes) -> pa.Buffer:
        assert self.scratch is not None
        name, start, size, checksum = _POINTER.unpack(pointer)
        path = self.scratch.url_of(name.hex())
        with contextlib.suppress(FileNotFoundError), pa.OSFile(path) as file:
            file.seek(start)
            if xxhash.xxh3_64_intdigest(part := file.read_buffer(size)) == checksum:
                return part
        self.scratch.guard()
        raise RunError(f"{path} was changed or removed during the run. Run the same command again.")
