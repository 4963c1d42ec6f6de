"""Counting sentences as spaCy's sentencizer does, for `c4`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.curation.columns import Offsets
from beam_tok.curation.rules.compiling import entry
from beam_tok.curation.rules.lexicon import NOT_PUNCTUATION, SENTENCE_END
from beam_tok.curation.rules.scanning import Record
from beam_tok.curation.rules.words import split_words


def count_inner_sentences(texts: pa.Array) -> np.ndarray:
    """Those that begin within a line. Each line begins one more."""
    lines = pc.split_pattern(texts, "\n")
    counts = np.zeros(len(lines.values), np.int64)
    for batch in split_words(lines.values):
        _count(batch.words, batch.bounds, counts[batch.texts])
    return np.add.reduceat(counts, lines.offsets.to_numpy()[:-1])


@entry
def _count(words: Record, bounds: Offsets, counts: np.ndarray) -> None:
    """After a full stop or the like, the next word that is not punctuation begins a sentence."""
    for line in range(len(counts)):
        has_ended = False
        for word in range(bounds[line], bounds[line + 1]):
            if words.kinds[word] & SENTENCE_END and words.lengths[word] == 1:
                has_ended = True
            elif has_ended and words.kinds[word] & NOT_PUNCTUATION:
                counts[line] += 1
                has_ended = False
