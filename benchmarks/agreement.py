"""Checking that a peer wrote the same ids as we did. A faster wrong answer would be no result."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import xxhash

from beam_tok.arrays import Ids
from beam_tok.block import Tokens
from beam_tok.output.reader import Output
from benchmarks.peers import ROW


def our_documents(out: Path) -> Iterator[Ids]:
    output = Output.at(out)
    for shard in output.manifest.shards:
        yield from output.read_documents(shard).tokens.split()


def our_ids(out: Path) -> set[str]:
    shards = Output.at(out).manifest.shards
    columns = (pq.read_table(out / shard.path, columns=["doc_ids"])["doc_ids"] for shard in shards)
    return {id for column in columns for row in column.to_pylist() for id in row}


def _peer_rows(out: Path) -> Iterator[Ids]:
    for path in sorted(out.glob("*.parquet")):
        for batch in pq.ParquetFile(path).iter_batches(1024):
            yield from np.asarray(batch["input_ids"].flatten()).reshape(-1, ROW)


def check_rows(ours: Path, theirs: Path) -> None:
    """Their rows are our documents end to end, but for the tails that they drop at the end of a file or batch."""
    documents = our_documents(ours)
    ahead, starts = np.empty(0, np.int32), np.empty(0, np.int64)
    for number, row in enumerate(_peer_rows(theirs)):
        while len(ahead) < 2 * ROW and (document := next(documents, None)) is not None:
            ahead, starts = np.concatenate([ahead, document]), np.append(starts, len(ahead))
        at = next((at for at in (0, *starts[starts < ROW]) if np.array_equal(ahead[at : at + ROW], row)), None)
        if at is None:
            raise AssertionError(f"Row {number} of {theirs} holds other ids than {ours}.")
        ahead, starts = ahead[at + ROW :], starts[starts >= at + ROW] - (at + ROW)
    if len(ahead) + sum(map(len, documents)) >= ROW:
        raise AssertionError(f"{theirs} ends before {ours} does.")


def _hashes(documents: Iterator[Ids] | list[Ids]) -> Counter[int]:
    return Counter(xxhash.xxh3_64_intdigest(ids.tobytes()) for ids in documents)


def check_datatrove(ours: Path, theirs: Path) -> None:
    found: Counter[int] = Counter()
    for path in theirs.glob("*.ds"):
        ends = np.fromfile(f"{path}.index", np.uint64).astype(np.int64)
        found += _hashes(Tokens(np.fromfile(path, np.uint16).astype(np.int32), np.insert(ends, 0, 0)).split())
    if found != _hashes(our_documents(ours)):
        raise AssertionError(f"{theirs} holds other documents than {ours}.")


def check_same_documents(one: Path, other: Path) -> None:
    if _hashes(our_documents(one)) != _hashes(our_documents(other)):
        raise AssertionError(f"{one} holds other documents than {other}.")
