"""MinHash signatures over word 5-grams, and the bands that a threshold calls for."""

import math
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tok.curation.columns import utf8_of
from beam_tok.draws import Ranks, draw

HASHES = 112
_FOUND_AT_THRESHOLD = 0.9  # the least share of pairs right at the threshold that must meet in a band
_MARGIN = 2.6  # standard deviations of the estimate, so that checking a pair loses few that are at the threshold


class Bands(NamedTuple):
    number: int
    width: int  # hashes in each
    least_agreement: int  # hashes that two signatures must share

    @classmethod
    def for_threshold(cls, similarity: float) -> Self:
        """The widest bands, which give the fewest false candidates, that still find most pairs at the threshold."""
        width = max(w for w in range(2, HASHES + 1) if 1 - (1 - similarity**w) ** (HASHES // w) >= _FOUND_AT_THRESHOLD)
        deviation = math.sqrt(similarity * (1 - similarity) * HASHES)
        return cls(HASHES // width, width, math.ceil(similarity * HASHES - _MARGIN * deviation))


def signatures(texts: pa.Array, own_hashes: Ranks, bands: Bands, salt: int) -> tuple[pa.Array, NDArray[np.uint64]]:
    """A byte of each hash for each text, and for each band the texts' keys. One without words matches only itself."""
    from beam_tok.corpus.dedup.minhash_kernel import sign
    from beam_tok.curation.ngram_index import folding

    factors = draw(np.arange(HASHES), 0, "minhash factors").astype(np.uint32) | np.uint32(1)
    terms = draw(np.arange(HASHES), 0, "minhash terms").astype(np.uint32)
    marks, keys = np.empty((len(texts), HASHES), np.uint8), np.empty((bands.number, len(texts)), np.uint64)
    if len(texts):
        own = np.ascontiguousarray(own_hashes)
        sign(*utf8_of(texts), *folding(__package__), own, factors, terms, np.uint64(salt), bands.width, marks, keys)
    return pa.FixedSizeBinaryArray.from_buffers(pa.binary(HASHES), len(texts), [None, pa.py_buffer(marks)]), keys


def warm_minhash() -> None:
    signatures(pa.array(["a text"], pa.large_string()), np.zeros(1, np.uint64), Bands.for_threshold(0.8), 0)
