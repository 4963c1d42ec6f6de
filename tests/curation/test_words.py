import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_tok.curation.kernels.word_boundaries import LONGEST_CHUNK
from beam_tok.curation.kernels.words import MOST_WORDS, split_words
from tests.curation.plain_rules import SPECIALS, words_of
from tests.curation.rule_texts import column, jumbles, split, texts

# What spaCy 3.8 gives, but that it finds no words in Chinese.
EXAMPLES = {
    'He said, "Stop!" (twice).': 'He said , " Stop ! " ( twice ) .',
    "I don't know; it’s Ann's, and we cannot.": "I do n't know ; it ’s Ann 's , and we can not .",
    "Dr. Lee of the U.S. met NASA. Plan B. e.g. vs. etc.": "Dr. Lee of the U.S. met NASA . Plan B. e.g. vs. etc .",
    "well-known 1990-1995 COVID-19 and/or his/her a--b": "well - known 1990 - 1995 COVID-19 and/or his / her a -- b",
    "$5 US$3 10km 50% 3.5 1,000 5pm +1 20°C.": "$ 5 US$ 3 10 km 50 % 3.5 1,000 5 pm +1 20 ° C .",
    "(https://a-b.example.org/x-y?q=z), ann-b@a-b.org.": "( https://a-b.example.org/x-y?q=z ) , ann-b@a-b.org .",
    "wait...what… end.Next one,two": "wait ... what … end . Next one , two",
    "thanks:) (see): #tag C++ hi😀there": "thanks :) ( see ): # tag C++ hi 😀 there",
    "Привет,\xa0мир!\u2028你好，世界。": "Привет , мир ! 你好 ， 世界 。",
}


@pytest.mark.parametrize(("text", "words"), EXAMPLES.items())
def test_words_are_those_of_spacy(text, words):
    assert split([text]) == [words_of(text)] == [words.split()]


def test_special_cases_are_found_alone_and_between_marks():
    documents = [f"{case} {case}, ({case}) {case}. x" for case in SPECIALS]
    assert split(documents) == [words_of(text) for text in documents]


@given(st.lists(texts, max_size=4))
def test_any_text_is_split_by_the_plain_rules(documents):
    assert split(documents) == [words_of(text) for text in documents]


def test_jumbles_are_split_by_the_plain_rules():
    documents = list(jumbles(600))
    assert split(documents) == [words_of(text) for text in documents]


@pytest.mark.parametrize("text", ["", "a", "é.", "a b, c.", "12345678"])
def test_a_column_may_be_shorter_than_one_load(text):
    (batch,) = split_words(pa.array([text], pa.large_string()))
    assert batch.bounds.tolist() == [0, len(words_of(text))]


def count_words(*documents):
    counts = np.zeros(len(documents), int)
    for batch in split_words(column(documents)):
        counts[batch.texts] += np.diff(batch.bounds)
    return counts.tolist()


def test_a_long_text_goes_on_in_the_next_batch():
    fullest = "a " * (MOST_WORDS - 1) + "!" * LONGEST_CHUNK + " b c"
    assert count_words("x " * 60_000, fullest, "", "y z") == [60_000, MOST_WORDS + LONGEST_CHUNK + 1, 0, 2]


def test_a_chunk_past_the_limit_is_one_word():
    assert count_words("!" * LONGEST_CHUNK, "!" * (LONGEST_CHUNK + 1)) == [LONGEST_CHUNK, 1]
