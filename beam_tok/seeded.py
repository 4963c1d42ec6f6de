"""Seeded random numbers and hashes for documents. They are the same on every worker and in every retry."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from beam_tok.arrays import Ints, Mask
from beam_tok.block import Block

Ranks = NDArray[np.uint64]
RANKS = 2**64


def draw(keys: Ints, seed: int, purpose: str) -> Ranks:
    """Return a uniform 64-bit number for each key, by SplitMix64. Each `purpose` gives an independent draw."""
    salt = np.uint64(xxhash.xxh3_64_intdigest(f"{seed} {purpose}".encode()))
    mixed = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + salt
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def below(ranks: Ranks, cutoff: int) -> Mask:
    """Mark the numbers that are under a cutoff. With `cutoff_for`, this chooses a random share."""
    return np.ones(len(ranks), bool) if cutoff >= RANKS else ranks < np.uint64(cutoff)


def cutoff_for(share: float) -> int:
    return int(share * RANKS)


def string_hashes(strings: pa.Array) -> Ranks:
    """Return the XXH3-64 of each string."""
    contents = strings.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, contents), np.uint64, len(contents))


def content_hashes(block: Block) -> NDArray[np.uint64]:
    """Return the XXH3-128 of each text, as two numbers. For stored tokens, which have no text, hash the ids."""
    if not len(block):
        return np.empty((0, 2), np.uint64)
    if block.has_text:
        contents = block.array("text").cast(pa.large_binary())
        bounds = np.frombuffer(contents.buffers()[1], np.int64)[contents.offset :][: len(contents) + 1]
        data = memoryview(contents.buffers()[2])
    else:
        tokens = block.tokens()
        bounds, data = tokens.offsets * tokens.ids.itemsize, tokens.ids.data.cast("B")
    digests = [xxhash.xxh3_128_digest(data[start:end]) for start, end in pairwise(bounds.tolist())]
    return np.frombuffer(b"".join(digests), ">u8").astype(np.uint64).reshape(-1, 2)
