import functools
import random
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from uniseg import wordbreak

from beam_tok.block import ROW
from beam_tok.corpus import repeated_passages
from beam_tok.corpus.repeated_passages import RepeatedPassages
from beam_tok.curation.kernels.passages import Ngrams
from tests.corpus.rounds import blocks_of, decided


@functools.cache
def words_of(line):
    return [word for word in wordbreak.words(line) if not word.isspace()]


def plainly(texts, size=13, threshold=0.8):
    """Apply the rule in order, with a set. A dropped document gives None."""
    known, left = set(), []
    for text in texts:
        kept, all_seen, all_ngrams = "", 0, 0
        for number, line in enumerate(text.split("\n")):
            words = words_of(line)
            ngrams = [tuple(words[n : n + size]) for n in range(len(words) - size + 1)]
            seen = sum(ngram in known for ngram in ngrams)
            known.update(ngrams)
            all_seen, all_ngrams = all_seen + seen, all_ngrams + len(ngrams)
            if not ngrams or seen / len(ngrams) <= threshold:
                kept += "\n" * bool(number) + line
        left.append(None if all_ngrams and all_seen / all_ngrams > threshold else kept)
    return left


def cleaned(texts, block_size=1000, counts=None, **settings):
    step, blocks, left = RepeatedPassages(**settings), blocks_of(texts, block_size), []
    corpus = decided(step, blocks)
    for block in blocks:
        outcome = step.apply(block, corpus)
        new = (block.array("text") if outcome.text is None else outcome.text).to_pylist()
        left += [None if is_dropped else text for text, is_dropped in zip(new, outcome.dropped(len(new)), strict=True)]
        (Counter() if counts is None else counts).update(outcome.counts)
    return left


def run_of(first, count):
    return " ".join(f"w{n}" for n in range(first, first + count))


def hashes_of(text, size=1):
    return [int(each) for hashes, _ in Ngrams(pa.array([text]), size).batches(64) for each in hashes]


def test_words_are_those_of_the_unicode_standard():
    # One character of each kind, with those that are also pictographs or whitespace.
    alphabet = "aéℹא1١カ_\u202f:·,;.’'\" \u3000\t\u00a0\r\u2028\u0301\u00ad\u200d🇩🇪😀©漢かก-"
    rng = random.Random(0)
    texts = ["".join(rng.choices(alphabet, k=rng.randint(1, 7))) for _ in range(3000)]
    texts += [
        "can't 3.14 1,000.5 a:b e.g. snake_case_1 well-known",
        "צה\"ל ג' 🇩🇪🇫🇷🇮 👩‍👩‍👧",
        "a.\u0301b a.\u0301 1,\u200d2",
    ]
    # A word has the same hash wherever it stands, so the pieces are compared by their hashes.
    alone = functools.cache(hashes_of)
    for text in texts:
        assert [[each] for each in hashes_of(text)] == [alone(word) for word in words_of(text)], ascii(text)


@pytest.mark.parametrize(
    ("text", "count"),
    [("Don't stop, it's 3.5 km.", 7), ("東京タワーへ行く", 6), ("ภาษาไทย", 7), ("한국어 문장", 2), ("हिन्दी भाषा।", 3)],
)
def test_punctuation_counts_and_scripts_without_spaces_have_no_dictionary(text, count):
    assert len(hashes_of(text)) == count


def test_the_first_copy_stays_and_a_later_line_goes_with_the_line_feed_before_it():
    passage, counts = run_of(0, 13), Counter()
    one, two, three = run_of(100, 20), run_of(200, 20), run_of(300, 20)
    texts = [f"{one}\n{passage}\n{passage}\nend", f"{passage}\n{two}", f"{three}\n\n  {passage}\r\n", f"short\n{one}"]
    assert cleaned(texts, counts=counts) == [f"{one}\n{passage}\nend", f"\n{two}", f"{three}\n\n", None]
    assert counts == {"lines_removed": 3, "bytes_removed": 3 * len(passage) + 5, "bytes_dropped": len(texts[3])}


def test_exactly_the_threshold_stays_and_so_do_short_lines_and_other_spellings():
    first, fresh = run_of(0, 17), run_of(100, 40)
    stay = [f"{run_of(0, 16)} new", run_of(0, 12), first.upper(), first.replace("w8", "w8,")]
    assert cleaned([first, *stay]) == [first, *stay]
    assert cleaned([first, f"{fresh}\n{first} new", first.replace(" ", " \t")]) == [first, fresh, None]


def test_a_line_has_not_seen_its_own_ngrams():
    assert cleaned(["-" * 500, "=" * 13, f"{run_of(0, 20)} {'=' * 500}"]) == ["-" * 500, "=" * 13, None]


def pages(count):
    """Pages whose lines overlap by all degrees, some of them with a short period."""
    rng = random.Random(1)
    words = rng.choices(["the", "Straße", "3.5", ",", "東", "京", "мир", "it's", "😀", "."], k=1200)

    def line():
        start, length = rng.randrange(len(words)), rng.choice([0, 3, 5, 9, 14, 30])
        return " ".join(words[start : start + length] if rng.random() < 0.9 else words[start % 3 :][:2] * length)

    return ["\n".join(line() for _ in range(rng.randint(1, 6))) for _ in range(count)]


@pytest.mark.parametrize(("block_size", "batch_bits"), [(1000, 20), (17, 20), (2, 20), (30, 4)])
def test_the_result_is_that_of_the_plain_rule_whatever_the_blocks_and_batches(block_size, batch_bits, monkeypatch):
    monkeypatch.setattr(repeated_passages, "_BATCH_BITS", batch_bits)
    texts = pages(70)
    wanted = plainly(texts, 5, 0.6)
    assert (
        5 < wanted.count(None) < 50 and sum(new not in (old, None) for old, new in zip(texts, wanted, strict=True)) > 5
    )
    assert cleaned(texts, block_size, words=5, threshold=0.6) == wanted


def test_blocks_without_ngrams_or_documents_are_no_trouble():
    step, (block,) = RepeatedPassages(), blocks_of(["", "a", "\n\n"])
    assert step.apply(block, decided(step, [block])).text is None
    empty = block.with_table(block.table.slice(0, 0))
    assert decided(step, [empty]).verdict(empty.key) is None


def sent(texts):
    """Yield the tables that a block sends, in a corpus of eight."""
    step, (block,) = RepeatedPassages(), blocks_of(texts)
    corpus = decided(step, blocks_of(["a"] * 8, 1))
    return step.decide(corpus)[0].function(0, block.table.select([ROW, "text"]))


def test_a_passage_that_every_document_holds_is_sent_once_by_a_block():
    rows = pa.concat_tables(sent([f"{run_of(0, 20)}\n{'-' * 1000}"] * 500))
    assert sum(map(len, rows["hashes"].to_pylist())) == 8 + 1


def test_a_huge_line_is_hashed_in_batches_and_spread_over_the_receivers(monkeypatch):
    monkeypatch.setattr(repeated_passages, "_BATCH_BITS", 12)
    marks = np.random.default_rng(0).choice(np.frombuffer(b"!#$%&()*+-/<=>?@", np.uint8), 400_000)
    tables, loads = sent([marks.tobytes().decode()]), Counter()
    next(tables)
    tracemalloc.start()
    for table in tables:
        loads.update(dict(zip(table["receiver"].to_pylist(), map(len, table["hashes"].chunk(0)), strict=True)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * len(marks) / 4  # a quarter of the size of its hashes
    assert len(loads) == 32 and max(loads.values()) < 1.1 * min(loads.values())
