"""What a pass made of a block, stored so that no later pass does the work again. A damaged stage counts as none."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import orjson

from beam_tok.blocks import Block, BlockKey, Ints, Reached, Tokens, from_ipc, ipc_buffer, smallest_id_type, starts_of
from beam_tok.shards.checksums import sealed, unsealed
from beam_tok.shards.folder import Folder


@dataclass(frozen=True)
class Stages:
    """A stage's name must hold all that went into it: then any number of runs may share the folder."""

    folder: Folder

    def _write(self, name: str, facts: object, pieces: list[bytes | memoryview]) -> None:
        head = orjson.dumps([facts, [len(piece) for piece in pieces]], option=orjson.OPT_APPEND_NEWLINE)
        aligned = head.rjust(len(head) + -len(head) % 8)
        self.folder.write(name, sealed(name, aligned, *pieces))

    def _read(self, name: str) -> tuple[Any, list[memoryview]] | None:
        stored = self.folder.read_if_present(name) or b""
        if (content := unsealed(name, stored)) is None:
            return None
        end = stored.index(b"\n") + 1
        facts, sizes = orjson.loads(content[:end])
        return facts, [content[end + start : end + stop] for start, stop in pairwise(starts_of(sizes).tolist())]

    def write_curated(self, name: str, block: Block) -> None:
        facts = {
            "last": block.last,
            "steps": block.steps,
            "counts": [(*key, number) for key, number in block.counts.items()],
            "files": list(block.side_files),
            "readings": block.readings.decode(),
            "read_digest": block.read_digest,
            "keeps_dropped": block.dropped is not None,
        }
        tables = [memoryview(ipc_buffer(table, "lz4")) for table in (block.table, *(block.dropped or ()))]
        self._write(name, facts, [*tables, *block.side_files.values()])

    def read_curated(self, name: str, key: BlockKey, made_from: str) -> Block | None:
        if (stored := self._read(name)) is None:
            return None
        facts, pieces = stored
        tables = len(pieces) - len(facts["files"])
        table, *dropped = map(from_ipc, pieces[:tables])
        return Block(
            key,
            table,
            Counter({(source, count): number for source, count, number in facts["counts"]}),
            last=facts["last"],
            made_from=made_from,
            side_files=dict(zip(facts["files"], map(bytes, pieces[tables:]), strict=True)),
            reached=Reached.CURATED,
            readings=facts["readings"].encode(),
            read_digest=facts["read_digest"],
            steps=facts["steps"],
            dropped=tuple(dropped) if facts["keeps_dropped"] else None,
        )

    def write_ids(self, name: str, tokens: Tokens, vocab_size: int, trimmed: int = 0) -> None:
        """`trimmed` is the number of answers whose reasoning the chat template trimmed."""
        ids: Ints = tokens.ids.astype(smallest_id_type(vocab_size), copy=False)
        arrays = [tokens.offsets, ids, *([] if tokens.loss is None else [np.packbits(tokens.loss)])]
        self._write(name, [ids.dtype.str, trimmed], [array.data.cast("B") if len(array) else b"" for array in arrays])

    def read_ids(self, name: str) -> tuple[Tokens, int] | None:
        if (stored := self._read(name)) is None:
            return None
        (id_type, trimmed), (offsets, stored_ids, *bits) = stored
        ids = np.frombuffer(stored_ids, id_type).astype(np.int32, copy=False)
        loss = np.unpackbits(np.frombuffer(bits[0], np.uint8), count=len(ids)).view(bool) if bits else None
        return Tokens(ids, np.frombuffer(offsets, np.int64).copy(), loss), trimmed
