"""Finding exact copies from hashes and positions alone."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from beam_tok.blocks import Ints, Mask

# `origin` numbers the block so that the source listed first, and then the earliest position, sorts lowest.
_SIGHTING = np.dtype([("high", "<u8"), ("low", "<u8"), ("origin", "<u8"), ("row", "<u4")])


def repeats(hashes: NDArray[np.uint64]) -> Mask:
    """Mark each hash that also stands earlier."""
    order = np.lexsort((hashes[:, 1], hashes[:, 0]))
    repeated = np.zeros(len(hashes), bool)
    repeated[order[1:]] = (hashes[order[1:]] == hashes[order[:-1]]).all(axis=1)
    return repeated


def grouped(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct key, with the indices at which it stands."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


def sightings(hashes: NDArray[np.uint64], origin: int, rows: Ints, buckets: int) -> Iterator[tuple[int, bytes]]:
    """A block's hashes by bucket. It reports each text once, so that a million copies can't swamp a bucket."""
    first = ~repeats(hashes)
    seen = np.empty(int(first.sum()), _SIGHTING)
    seen["high"], seen["low"], seen["origin"], seen["row"] = *hashes[first].T, origin, rows[first]
    for bucket, members in grouped(seen["low"] % np.uint64(buckets)):
        yield bucket, seen[members].tobytes()


def later_copies(bucket: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """For each origin, its rows whose text an earlier block holds too."""
    seen = np.frombuffer(b"".join(bucket), _SIGHTING)
    seen = seen[np.argsort(seen["origin"], kind="stable")]
    copies = seen[repeats(np.column_stack([seen["high"], seen["low"]]))]
    for origin, members in grouped(copies["origin"]):
        yield origin, copies["row"][members].tobytes()


def join_rows(parts: Iterable[bytes]) -> bytes:
    return np.sort(np.frombuffer(b"".join(parts), "<u4")).tobytes()


def duplicates(hashes: NDArray[np.uint64], rows: Ints, copied_rows: bytes) -> Mask:
    return repeats(hashes) | np.isin(rows, np.frombuffer(copied_rows, "<u4"))
