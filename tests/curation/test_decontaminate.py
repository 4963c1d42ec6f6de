import hashlib
import random
import re
import string
import unicodedata

import hypothesis
import pyarrow as pa
import pytest
from hypothesis import strategies as st
from pydantic import ValidationError

from beam_tok.curation.kernels import ngram_index
from beam_tok.curation.steps import decontaminate
from beam_tok.curation.steps.decontaminate import Decontaminate
from beam_tok.errors import ConfigError, InputError

QUESTION = (
    "Zoë’s well-known café sells 1,000 rolls a day, but she doesn't bake on Sundays. How many is that in 3.5 weeks?"
)
CHINESE = "小明有十二个苹果，他把其中三分之一送给了妹妹，又吃掉了两个，请问他现在还剩下多少个苹果？"
THAI = "แม่ค้าซื้อมะม่วงมาสิบสองกิโลกรัมแล้วขายไปครึ่งหนึ่งในตอนเช้าอยากทราบว่าตอนเย็นเหลือมะม่วงกี่กิโลกรัม"
KOREAN = "철수는 사과 열두 개를 가지고 있었는데 동생에게 네 개를 주었다면 남은 사과는 모두 몇 개입니까"
GREEK = "Ο Νίκος έχει δώδεκα μήλα και δίνει τέσσερα στους φίλους του πόσα μήλα του μένουν στο τέλος"


class FakeLaunch:
    def __init__(self, benchmarks, block=100):
        self.benchmarks, self.block = benchmarks, block

    def documents(self, source):
        texts = self.benchmarks[source.name]
        ids = [f"{source.name}-{n}" for n in range(len(texts))]
        for start in range(0, len(texts), self.block):
            yield table(texts).append_column("id", pa.array(ids)).slice(start, self.block)


def table(texts):
    return pa.table({"text": pa.array(texts, pa.large_string())})


def step_for(benchmarks, **settings):
    return Decontaminate(against=[{"name": name, "path": f"{name}.jsonl"} for name in benchmarks], **settings)


def pack(benchmarks, block=100):
    return step_for(benchmarks).pack_files(FakeLaunch(benchmarks, block))


def load(folder, benchmarks, **settings):
    step = step_for(benchmarks, **settings)
    files = step.pack_files(FakeLaunch(benchmarks))
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return step.load({name: str(folder / name) for name in files})


@pytest.fixture(scope="module")
def matches(tmp_path_factory):
    def matches(items, texts, **settings):
        """The number of the item that each text quotes, or None."""
        outcome = load(tmp_path_factory.mktemp("index"), {"quiz": items}, **settings)(table(texts))
        found = [item and int(item.removeprefix("quiz-")) for item in outcome.details.to_pylist()]
        assert outcome.drops["contaminated_quiz"].tolist() == [item is not None for item in found]
        return found

    return matches


def prose(seed, words):
    rng = random.Random(seed)
    letters = string.ascii_lowercase
    return " ".join("".join(letters[int(rng.random() * 26)] for _ in range(2 + n * seed % 8)) for n in range(words))


REFORMATS = {
    "unchanged": str,
    "upper case": str.upper,
    "straight quotes": lambda text: text.replace("’", "'"),
    "no punctuation": lambda text: re.sub(r"[^\w\s]", "", text),
    "spaces for punctuation": lambda text: re.sub(r"[^\w\s]", " ", text),
    "punctuation for spaces": lambda text: text.replace(" ", "_"),
    "other spaces": lambda text: text.replace(" ", "\xa0\r\n\t"),
    "no spaces": lambda text: text.replace(" ", ""),
    "spaced letters": " ".join,
    "zero-width": lambda text: "\u200b\xad\ufeff".join(text),
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
    "full-width": lambda text: "".join(chr(ord(c) + 0xFEE0) if "!" <= c <= "~" else c for c in text),
    "Markdown": lambda text: "> " + " ".join(f"**{word}**" for word in text.split()),
}


@pytest.mark.parametrize("name", REFORMATS)
def test_an_item_is_found_however_it_is_written(matches, name):
    items = [QUESTION, CHINESE, THAI, KOREAN, GREEK]
    texts = [f"{prose(1, 30)} {REFORMATS[name](item)} {prose(2, 30)}" for item in items]
    assert matches(items, [*texts, prose(1, 30)]) == [0, 1, 2, 3, 4, None]
    assert matches([REFORMATS[name](QUESTION)], [QUESTION]) == [0]


@pytest.mark.parametrize("words", [3, 13, 50])
def test_the_set_number_of_words_is_needed_and_is_enough(matches, words):
    item = prose(3, 80).split()
    for size, expected in ((words, 0), (words - 1, None)):
        texts = [f"before {' '.join(item[n : n + size])} after" for n in range(81 - size)]
        assert set(matches([" ".join(item)], texts, words=words)) == {expected}


def test_part_of_a_word_is_not_the_word(matches):
    item = prose(4, 13)
    assert matches([item], [item + "s", "s" + item, item + "-s"]) == [None, None, 0]


def test_other_numbers_make_another_question(matches):
    item = "Tom has 12 red pens and 30 blue pens, and he gives 7 of them to his 2 sisters."
    assert matches([item], [item.replace("30", "31").replace("7", "8")]) == [None]


def test_a_chinese_character_is_half_a_word(matches):
    letters = re.sub(r"\W", "", CHINESE)
    assert matches([CHINESE], [f"题目{letters[3:29]}答案", f"题目{letters[3:28]}答案"]) == [0, None]


def test_a_short_item_is_matched_whole_and_a_shorter_one_is_reported(matches, caplog):
    items = ["Which planet in our system has the most known moons?", "Which of these is true?", "?!"]
    texts = ["Q: WHICH planet in our system has the most known moons", items[0].replace("moons", "rings"), items[1]]
    assert matches(items, texts) == [0, None, None]
    assert "can't match 2 of its 3 items (quiz-1, quiz-2). They have under 8 words" in caplog.text
    assert matches(items, texts, min_words=5) == [0, None, 1]


def test_a_benchmark_of_only_short_items_drops_nothing(matches, caplog):
    assert matches(["Yes", "No"], ["Yes", "", prose(1, 50)]) == [None] * 3
    assert "2 of its 2 items" in caplog.text


@pytest.mark.parametrize(
    "run",
    [range(1, 21), range(20, 0, -1), range(1990, 2010), string.ascii_lowercase, [0] * 20, [0, 1] * 10, ["ha"] * 20],
    ids=str,
)
def test_counting_and_repeating_prove_nothing(matches, run):
    series = ", ".join(map(str, run))
    item = f"Ann writes down {series} and wants to know how many of them are left."
    assert matches([item, series], [f"Pages: {series}. Next", item]) == [None, 0]


def test_numbers_in_no_order_are_matched(matches):
    numbers = "17 4 95 23 61 8 42 77 30 56 12 89 3"
    assert matches([f"Find the median of {numbers}"], [numbers]) == [0]


def test_drops_are_by_benchmark(tmp_path):
    benchmarks = {"a": ["short", prose(1, 20), prose(2, 20)], "none": ["short"], "b": [prose(2, 20), prose(3, 20)]}
    texts = ["left out", prose(3, 20), prose(2, 20), prose(4, 20), f"{prose(3, 20)} {prose(1, 20)}"]
    outcome = load(tmp_path, benchmarks)(table(texts).slice(1))
    assert {reason: mask.tolist() for reason, mask in outcome.drops.items()} == {
        "contaminated_a": [False, True, False, True],
        "contaminated_none": [False] * 4,
        "contaminated_b": [True, False, False, False],
    }
    assert outcome.details.to_pylist() == ["b-1", "a-2", None, "a-1"]


def test_among_items_with_one_preamble_the_quoted_one_is_named(matches):
    preamble = prose(1, 20)
    items = [f"{preamble} {prose(seed, 10)}" for seed in range(2, 500)]
    assert matches(items, [*items, preamble]) == [*range(len(items)), 0]


def test_a_match_does_not_span_documents_or_items(matches):
    words = prose(5, 14).split()
    halves = [" ".join(words[:7]), " ".join(words[7:])]
    assert matches([" ".join(words)], halves) == [None, None]
    assert matches([f"{prose(1, 9)} {halves[0]}", f"{halves[1]} {prose(2, 9)}"], [" ".join(words)]) == [None]


@pytest.mark.parametrize("space", [" ", ""])
def test_an_item_is_found_at_any_place_in_a_long_document(matches, space):
    item = prose(7, 13)
    starts = [*range(15_200, 15_400), *range(16_250, 16_400), 200_000]
    texts = [f"{'x' * start}{space}{item.replace(' ', space)}{space}yy {'z ' * 2000}" for start in starts]
    assert set(matches([item], texts)) == {0}


def test_any_amount_of_punctuation_may_stand_between_words(matches):
    assert matches([QUESTION], [QUESTION.replace(" ", "-" * 50_000)]) == [0]


@pytest.mark.parametrize("unit", ["a", "1.", "a\n", "中", "\ufdfa"])
def test_a_long_run_is_clean_even_if_an_item_has_it(matches, unit):
    assert matches([unit * 5000, QUESTION], [unit * 1_000_000]) == [None]


def test_the_index_is_the_same_however_it_is_built(monkeypatch):
    benchmarks = {"a": [prose(seed % 150, 30) for seed in range(200)], "b": [QUESTION, CHINESE, THAI, KOREAN, GREEK]}
    files = pack(benchmarks)
    monkeypatch.setattr(ngram_index, "_BATCH", 50)
    assert pack(benchmarks, block=7) == files
    # A resume compares these bytes. If they must change, raise the step's version.
    assert hashlib.sha256(b"".join(files[name] for name in sorted(files))).hexdigest()[:16] == "1713b18f81c93900"


@pytest.mark.parametrize("items", [[], ["", " \n"]])
def test_an_empty_benchmark_is_an_error(items):
    with pytest.raises(InputError, match=r'Benchmark "b" has no text in b\.jsonl'):
        pack({"a": [QUESTION], "b": items})


def test_limits_are_stated(monkeypatch):
    monkeypatch.setattr(decontaminate, "MAX_NGRAMS", 20)
    with pytest.raises(ConfigError, match='benchmark "b", decontaminate has over 20 runs'):
        pack({"a": [prose(1, 32)], "b": [prose(2, 13)]})
    with pytest.raises(InputError, match='Item a-0 of benchmark "a" is over the limit of 16 MB'):
        pack({"a": ["x" * 16_000_001]})


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [([], {}, "against is empty"), (["a", "A"], {}, "two benchmarks are named"), (["a"], {"words": 51}, "50")],
)
def test_settings_that_cannot_work_are_refused(names, settings, message):
    with pytest.raises(ValidationError, match=message):
        step_for(names, **settings)


TEXTS = st.text(st.sampled_from("ab1 .-é中ก\ufdfa\u0301\U0010ffff") | st.characters(codec="utf-8"), max_size=80)


@hypothesis.settings(max_examples=50)
@hypothesis.given(TEXTS, TEXTS, TEXTS)
def test_any_text_is_found_where_it_is_quoted(matches, before, item, after):
    item = f"{item} {prose(1, 13)} {item}"
    assert matches([item], [f"{before} {item} {after}", "", prose(2, 20)]) == [0, None, None]
