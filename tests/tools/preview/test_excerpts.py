import random

import pytest

from beam_tok.errors import beside_limit
from beam_tok.tools.pages.examples import _changes, difference
from tests.support import make_texts


def changed(old, new):
    return [part for part in difference(old, new) if part.kind in ("removed", "added")]


@pytest.mark.parametrize("seed", range(20))
def test_the_pieces_of_a_difference_make_up_both_texts(seed):
    rng = random.Random(seed)
    words = rng.choices(["a", "bc", "d.e", " ", " ", "\n", "\r", "é"], k=rng.choice([0, 9, 900]))
    old, new = ("".join(word for word in words if rng.random() < 0.97) for _ in range(2))
    pieces = list(_changes(old, new))
    assert ("".join(a for a, _ in pieces), "".join(b for _, b in pieces)) == (old, new)
    assert bool(changed(old, new)) == (old != new)


@pytest.mark.parametrize("gap", [" ", "\n"])
def test_changes_far_apart_in_a_long_text_are_each_found(gap):
    filler = gap.join(make_texts(2000))
    old, new = (gap.join([filler, word, filler, word, filler]) for word in ("jo@mail.org", "email@example.com"))
    assert changed(old, new) == [("removed", "jo@mail.org"), ("added", "email@example.com")] * 2
    assert sum(len(part.text) for part in difference(old, new)) < 600


def test_a_difference_of_unrelated_texts_stays_small():
    assert sum(len(part.text) for part in difference("ab \n" * 100_000, "\n".join(make_texts(500)))) < 3000


def test_changes_that_cannot_be_seen_are_spelled_out():
    assert changed("a\xa0b", "a b") == [("removed", "\\xa0"), ("added", "·")]
    assert changed("cafe\u0301", "café") == [("removed", "cafe\\u0301"), ("added", "caf\\xe9")]


def test_a_measure_is_never_rounded_onto_its_limit():
    assert beside_limit(0.79996, "min_share", 0.8) == "measured 0.79996, under min_share 0.8"


def test_a_replaced_word_that_comes_again_does_not_shift_the_rest():
    old = "gifts and bribes are defined in the law and as provided in the law are barred"
    changes = [part for part in difference(old, old.replace("and", "&", 1)) if part.kind != "plain"]
    assert changes == [("removed", "and"), ("added", "&")]
