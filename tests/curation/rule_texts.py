"""Texts for the tests of the `fineweb` preset's steps, and ways to judge them."""

import random

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

from beam_tok.curation.kernels.scanning import hashes_of
from beam_tok.curation.kernels.segmenter import with_spaces
from beam_tok.curation.kernels.words import split_words

PIECES = [
    *"the of a A I U S C k km g s it n't 's ’s don't cannot Mr e.g com www http :// 1 80 2024 ٣ é Ж ж 中 😀".split(),
    *". . . , , ! ? : ; ( ) [ ] { \" ' ” - - -- — … ... # • / @ + * $ US$ % _ ° 。 ² ~ = :) \x00".split(" "),
    *["今天天气", "ー", "ภาษาไทย", "བོད་", "\u200b", "।", "हिन्दी", "мир"],
    *["internationalization", "[1]", "[edit]", "[citation needed]", "Lorem IPSUM", "JavaScript", "Terms of use"],
    *[" "] * 24,
    *["\n"] * 6,
    *["\n\n", "\r\n", "\r\n\r\n", "\r", "\t", "\xa0", "\x85", "\u2028", "\u3000", "\x1f"],
]
_phrases = st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.text(max_size=4)
# Drawn again and again from a few phrases, so that lines and n-grams repeat.
texts = st.lists(_phrases, min_size=1, max_size=6).flatmap(
    lambda phrases: st.lists(st.sampled_from([*phrases, " ", "\n", "\n\n"]), max_size=24).map("".join)
)

_VOCABULARY = """river garden window teacher morning village market letter winter bridge kitchen painter station harbour
    carries watches follows borrows repairs answers crosses quiet narrow yellow distant careful heavy early""".split()


def prose(lines=12, seed=0):
    """Passes every rule."""
    rng = random.Random(seed)
    shape = "Some {} {} {} the {} {} and {} {} with {} {}."
    return "\n".join(shape.format(*rng.choices(_VOCABULARY, k=9)) for _ in range(lines))


def jumbles(count, seed=0):
    """Denser than what hypothesis draws."""
    rng = random.Random(seed)
    for _ in range(count):
        phrases = ["".join(rng.choices(PIECES, k=rng.randrange(14))) for _ in range(rng.randrange(1, 12))]
        yield "".join(rng.choices([*phrases, " ", "\n", "\n\n"], k=rng.randrange(30)))


def column(documents):
    """A slice, between neighbours that would change a verdict if they were read."""
    return pa.array(["lorem {..", *documents, "s.] ipsum\n"], pa.large_string())[1:-1]


def split(documents, splitter="en"):
    """Each text's words, rebuilt from their lengths."""
    found = [[] for _ in documents]
    rests = [iter("".join(text.split())) for text in with_spaces(column(documents), splitter).to_pylist()]
    for taken, bounds, words in split_words(column(documents), splitter):
        for n, start, end in zip(range(taken.start, taken.stop), bounds, bounds[1:], strict=False):
            spelled = ["".join(next(rests[n]) for _ in range(length)) for length in words["lengths"][start:end]]
            assert np.array_equal(words["hashes"][start:end], hashes_of(spelled))
            found[n] += spelled
    return found


def judge(step, *documents):
    return step.load({})(pa.table({"text": column(documents)}))


def reasons(outcome):
    marks = zip(*outcome.drops.values(), strict=True)
    return [next((reason for reason, marked in zip(outcome.drops, row, strict=True) if marked), None) for row in marks]


def reason(step, text):
    return reasons(judge(step, text))[0]
