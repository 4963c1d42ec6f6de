"""Encoding a huge text in pieces, with the ids of one whole call.

Neighbouring pieces overlap, and the overlap is also encoded alone. The left piece ends where the overlap does, so
their last ids are alike; the right piece starts where it does, so their first ids are. Where those two stretches
meet, three different contexts gave the same ids, and the pieces are joined there. Where they don't, there is no cut.
"""

from collections.abc import Callable, Sequence

import numpy as np

from beam_tok.blocks import Ints

PIECE = 1_000_000  # characters
OVERLAP = 4_000
_AGREEING = 32  # ids that all three must share

Encode = Callable[[list[str]], Sequence[Ints]]


def encode_in_pieces(encode: Encode, texts: list[str], piece: int = PIECE) -> Sequence[Ints]:
    if all(len(text) <= 2 * piece for text in texts):
        return encode(texts)
    return [_encode_one(encode, text, piece) for text in texts]


def _encode_one(encode: Encode, text: str, piece: int) -> Ints:
    def ids_of(start: int, end: int) -> Ints:
        return encode([text[start:end]])[0]

    parts = []
    start = skip = 0  # the current piece starts here, and its first ids belong to the piece before
    for seam in range(piece, len(text) - piece, piece):
        overlap = ids_of(seam, seam + OVERLAP)
        # Short stand-ins for the two pieces rule out a hopeless seam cheaply.
        if _joint(ids_of(max(seam - OVERLAP - 1, 0), seam + OVERLAP), overlap, ids_of(seam, seam + 2 * OVERLAP + 1)):
            left = ids_of(start, seam + OVERLAP)
            if joint := _joint(left, overlap, ids_of(seam, seam + 4 * OVERLAP)):
                parts.append(left[skip : len(left) - len(overlap) + joint])
                start, skip = seam, joint
    return np.concatenate([*parts, ids_of(start, len(text))[skip:]])


def _joint(left: Ints, overlap: Ints, right: Ints) -> int | None:
    """The index in the overlap at which to change from the left piece to the right one."""
    first = len(overlap) - _common_prefix(left[::-1], overlap[::-1])
    end = _common_prefix(right, overlap)
    shared = overlap[first:end]
    # In a run such as "aaaa", ids can agree by chance while they stand for different places.
    if len(shared) < _AGREEING or len(np.unique(shared)) < 3:
        return None
    return (first + end) // 2


def _common_prefix(one: Ints, other: Ints) -> int:
    length = min(len(one), len(other))
    differing = np.flatnonzero(one[:length] != other[:length])
    return int(differing[0]) if len(differing) else length
