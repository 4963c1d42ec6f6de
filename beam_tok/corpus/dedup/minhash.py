"""MinHash over word 5-grams. Bands find the pairs that may be close, and signatures then decide whether they are.

The bands are cut from 112 MinHash values. That many estimate a similarity only to within 0.1, so a signature is a finer
sample: shingles are dealt into 512 bins, and it holds four bits of the least one in each (one-permutation hashing).
"""

import functools
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tok.arrays import Ints, Mask
from beam_tok.curation.columns import utf8_of
from beam_tok.seeded import Ranks, draw

HASHES = 112
SIGNATURE_BYTES = 256
_FOUND_AT_THRESHOLD = 0.95  # the least share of pairs right at the threshold that must meet in a band


class Bands(NamedTuple):
    number: int
    width: int  # hashes in each
    threshold: float

    @classmethod
    @functools.cache
    def for_threshold(cls, threshold: float) -> "Bands":
        """Choose the widest bands, which give the fewest false candidates, that still find most pairs at it."""
        width = max(w for w in range(2, HASHES + 1) if 1 - (1 - threshold**w) ** (HASHES // w) >= _FOUND_AT_THRESHOLD)
        return cls(HASHES // width, width, float(threshold))


def signatures(texts: pa.Array, own_hashes: Ranks, salts: Ranks, bands: Bands) -> tuple[pa.Array, NDArray[np.uint64]]:
    """Return each text's signature, and for each band the texts' keys.

    Texts with different salts share no key. A text without words is signed by its own hash, and so matches only itself.
    """
    from beam_tok.corpus.dedup.minhash_kernel import sign
    from beam_tok.curation.kernels.ngram_index import folding

    factors = draw(np.arange(HASHES), 0, "minhash factors").astype(np.uint32) | np.uint32(1)
    terms = draw(np.arange(HASHES), 0, "minhash terms").astype(np.uint32)
    signed, keys = np.empty((len(texts), SIGNATURE_BYTES), np.uint8), np.empty((bands.number, len(texts)), np.uint64)
    if len(texts):
        hashes = np.array(own_hashes), np.array(salts)
        sign(*utf8_of(texts), *folding(__package__), *hashes, factors, terms, bands.width, signed, keys)
    buffers = [None, pa.py_buffer(np.arange(len(texts) + 1) * SIGNATURE_BYTES), pa.py_buffer(signed)]
    return pa.Array.from_buffers(pa.large_binary(), len(texts), buffers), keys


def close_pairs(signed: pa.Array, ones: Ints, others: Ints, bands: Bands) -> Mask:
    """Tell which pairs of rows in a column of signatures reach the threshold."""
    from beam_tok.corpus.dedup import minhash_kernel

    rows = ones.astype(np.int64), others.astype(np.int64)
    return minhash_kernel.close_pairs(*utf8_of(signed), *rows, bands.threshold).astype(bool)


def are_close(one: bytes, other: bytes, bands: Bands) -> bool:
    from beam_tok.corpus.dedup import minhash_kernel

    return minhash_kernel.are_close(np.frombuffer(one, np.uint8), np.frombuffer(other, np.uint8), bands.threshold)


def warm_minhash() -> None:
    zero, bands = np.zeros(1, np.uint64), Bands.for_threshold(0.8)
    signed, _ = signatures(pa.array(["a text"], pa.large_string()), zero, zero, bands)
    close_pairs(signed, zero, zero, bands)
    are_close(signed[0].as_py(), signed[0].as_py(), bands)
