import random
import unicodedata
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_tok.corpus.dedup.minhash import Bands, are_close, signatures
from beam_tok.tokens.chat.messages import Conversation
from beam_tok.tokens.chat.texts import Pair
from tests.corpus.rounds import dedup

LATIN = [f"w{n}" for n in range(20_000)]
SCRIPTS = {
    "latin": (LATIN, " "),
    "chinese": ([chr(0x4E00 + n) for n in range(3000)], ""),
    "thai": ([chr(0xE01 + n) for n in range(46)], ""),
}


def jaccard(one, other):
    first, second = ({tuple(words[n : n + 5]) for n in range(len(words) - 4)} for words in (one, other))
    return len(first & second) / len(first | second)


def edited(words, changes, rng, vocabulary=LATIN):
    copy = list(words)
    for place in rng.sample(range(len(words)), changes):
        copy[place] = rng.choice(vocabulary)
    return copy


def planted(pairs, changes, rng, vocabulary=LATIN):
    originals = [rng.choices(vocabulary, k=200) for _ in range(pairs)]
    return originals + [edited(words, changes, rng, vocabulary) for words in originals]


def joined(documents, space=" "):
    return [space.join(words) for words in documents]


@pytest.mark.parametrize("script", SCRIPTS)
def test_close_pairs_go_and_distant_ones_stay(script):
    (vocabulary, space), rng = SCRIPTS[script], random.Random(0)
    close, distant = planted(1000, 2, rng, vocabulary), planted(1000, 17, rng, vocabulary)
    assert min(map(jaccard, close[:1000], close[1000:])) >= 0.9
    dropped = dedup(joined(close, space), block_size=300).dropped
    assert len(dropped) >= 990 and all(kept == copy - 1000 for copy, (_, kept) in dropped.items())
    assert 0.44 < np.median(list(map(jaccard, distant[:1000], distant[1000:]))) <= 0.5
    assert len(dedup(joined(distant, space), block_size=300).dropped) < 5


@pytest.mark.parametrize(("threshold", "above", "below"), [(0.5, 10, 40), (0.7, 5, 22), (0.9, 1, 8), (1, 0, 2)])
def test_the_bands_follow_the_threshold(threshold, above, below):
    rng = random.Random(1)
    assert len(dedup(joined(planted(300, above, rng)), threshold=threshold).dropped) >= 294
    assert len(dedup(joined(planted(300, below, rng)), threshold=threshold).dropped) <= 3


def test_drifting_versions_are_thinned_and_each_dropped_one_is_close_to_a_kept_one():
    rng = random.Random(2)
    versions = [rng.choices(LATIN, k=400)]
    for _ in range(59):
        versions.append(edited(versions[-1], 3, rng))
    dropped = dedup(joined(versions), block_size=7).dropped
    assert jaccard(versions[0], versions[-1]) < 0.15 and 35 <= len(dropped) <= 54
    for copy, (_, kept) in dropped.items():
        assert kept < copy and kept not in dropped and jaccard(versions[copy], versions[kept]) > 0.6


def test_short_texts_match_by_all_their_words_and_wordless_ones_only_themselves():
    texts = [
        "Hello, World!",
        "hello world",
        "world hello",
        "hello",
        "Ｈello",
        "!!!",
        "???",
        "!!!",
        "🦜",
        "page 1",
        "page 2",
    ]
    assert dedup(texts).dropped == {1: ("near_duplicate", 0), 4: ("near_duplicate", 3), 7: ("duplicate", 5)}


@pytest.mark.parametrize(
    "pair",
    [
        "किताब मिली|कातिब माली",
        "ป่า ข้าว|ป้า ข่าว",
        "かき|がき",
        "má|mà",
        "a + b|a - b",
        "C++|C#",
        "I feel 😀|I feel 😡",
        "3.14|314",
        "3x = 9|3x = -9",
        "if (!ok) exit|if (ok) exit",
        "if (! ok) exit|if (ok) exit",
        "a != b|a = b",
        "a!=b|a=b",
        "1.250 mg|1,250 mg",
        "0 .5|0 5",
        "10³ m|103 m",
        "x^2|x_2",
        "12 / 4|12 - 4",
        "12/4|12-4",
        "12:4|12.4",
        "x/y|x-y",
        "(2 + 3) * 4|2 + 3 * 4",
        "[0, 1)|[0, 1]",
        "5! ways|5 ways",
        "f'(x)|f(x)",
        "f''(x)|f'(x)",
    ],
)
def test_marks_and_symbols_tell_short_texts_apart_but_their_encoding_does_not(pair):
    first, second = pair.split("|")
    assert dedup([first, second, f"{unicodedata.normalize('NFD', second).upper()}."]).dropped == {
        2: ("near_duplicate", 1)
    }


@pytest.mark.parametrize(
    "pair",
    [
        """He said: "It's well-known, isn't it?" Yes!|he said “its well known isn’t it” yes…""",
        "a − b – c|a - b - c",
        "10³ m|10^3 m",
        "今天下雨，我们不出门。|今天下雨 我们不出门",
    ],
)
def test_the_punctuation_of_prose_makes_no_difference(pair):
    assert dedup(pair.split("|"), threshold=1).dropped == {1: ("near_duplicate", 0)}


def sharing(template, length, similarity, rng):
    """Words that follow the template, so many that two such texts of this length have this similarity."""
    shared = round((length - 4) * 2 * similarity / (1 + similarity)) + 4
    return template[:shared] + rng.choices(LATIN, k=length - shared)


@pytest.mark.parametrize("length", [55, 300, 1500])
def test_the_threshold_holds_for_pairs(length):
    rng, count = random.Random(length), 400
    originals = [rng.choices(LATIN, k=length) for _ in range(count)]
    for similarity, least, most in [(0.7, 0, 0.01), (0.9, 0.99, 1)]:
        copies = [sharing(words, length, similarity, rng) for words in originals]
        assert jaccard(originals[0], copies[0]) == pytest.approx(similarity, abs=0.015)
        assert least <= len(dedup(joined(originals + copies), block_size=300).dropped) / count <= most


@pytest.mark.parametrize("seed", range(3))
def test_the_threshold_holds_under_a_shared_template(seed):
    rng, count = random.Random(seed), 600
    template = rng.choices(LATIN, k=600)
    pages = [sharing(template, 600, 0.7, rng) for _ in range(count)]
    copies = [sharing(words, 600, 0.9, rng) for words in pages]
    dropped = dedup(joined(pages + copies), block_size=300).dropped
    assert sum(page < count for page in dropped) <= 0.01 * count
    assert sum(kept == copy - count for copy, (_, kept) in dropped.items()) >= 0.98 * count


@pytest.mark.parametrize(("digits", "separator"), [("01", ","), ("01", " "), ("012", " | "), ("0123456789", ",")])
@pytest.mark.parametrize("rows", [10, 200, 2000])
def test_a_table_of_digits_is_a_copy_only_of_itself(digits, separator, rows):
    rng = random.Random(rows)
    tables = [[separator.join(rng.choices(digits, k=20)) for _ in range(rows)] for _ in range(6)]
    texts = joined([*tables, tables[0][:-1]], "\n")
    assert dedup(texts).dropped == {6: ("near_duplicate", 0)}


def test_how_often_a_passage_occurs_counts():
    passage = " ".join(LATIN[:30]) + " "
    assert dedup([passage * 2, passage * 4, passage * 100, passage * 102]).dropped == {3: ("near_duplicate", 2)}


def test_at_a_threshold_of_one_every_word_of_a_long_text_counts():
    words = random.Random(7).choices(LATIN, k=600_000)  # more than are signed at once
    texts = joined([words, [*words[:400_000], "-", *words[400_000:]], [*words[:-1], words[-1].upper() + "."]])
    assert dedup(texts, threshold=1).dropped == {2: ("near_duplicate", 0)}
    assert dedup(texts).dropped == {1: ("near_duplicate", 0), 2: ("near_duplicate", 0)}


def conversation(question, answer, system=None, tools=None, call=None):
    messages = [{"role": "system", "content": system}] if system else []
    calls = {"tool_calls": [{"type": "function", **call}]} if call else {}
    messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **calls}]
    return Conversation(messages, tools)


def test_a_shared_system_prompt_or_tool_list_makes_no_copies():
    rng = random.Random(8)
    shared, *turns = joined([rng.choices(LATIN, k=size) for size in [2000, *[40] * 100]])
    tools = [{"name": "look_up", "description": shared}]
    for make in (
        lambda text: conversation(text, "Yes.", system=shared),
        lambda text: conversation(text, "Yes.", tools=tools),
        lambda text: Pair({"system_prompt": shared, "question": text, "answer": "Yes."}, ["answer"]),
    ):
        assert dedup([*map(make, turns), make(turns[0].upper())]).dropped == {100: ("near_duplicate", 0)}


@pytest.mark.parametrize("method", ["exact", "near"])
def test_the_same_turns_are_no_copy_under_another_long_system_prompt_or_other_tools(method):
    texts = joined(LATIN[start : start + 200] for start in range(0, 800, 200))
    records = [conversation("Is that true?", "Yes.", system=text) for text in texts[:2]]
    records += [conversation("Is that true?", "Yes.", tools=[{"description": text}]) for text in texts[2:]]
    assert dedup([*records, records[1]], method=method).dropped.keys() == {4}


@pytest.mark.parametrize("method", ["exact", "near"])
def test_calls_differ_by_name_and_by_any_argument(method):
    question = " ".join(LATIN[:500])
    calls = [("pay", {"sum": 5, "to": "a"}), ("pay", {"sum": -5, "to": "a"}), ("refund", {"sum": 5, "to": "a"})]
    calls += [("pay", {"sum": 5, "from": "a"}), ("pay", {"sum": 5, "to": "A"}), ("pay", {"to": "a", "sum": 5})]
    records = [conversation(question, "", call={"function": {"name": n, "arguments": a}}) for n, a in calls]
    assert dedup(records, method=method).dropped == {5: ("duplicate", 0)}


@pytest.mark.parametrize(
    "answer",
    [
        lambda call: {"function_calls": call},
        lambda call: {"content": f"Let me look.\n<tool_call>\n{call}\n</tool_call>"},
        lambda call: {"content": f"<functioncall> {call}"},
    ],
)
def test_calls_that_are_stored_as_text_differ_too(answer):
    question = {"role": "user", "content": " ".join(LATIN[:500])}
    answers = [{"role": "assistant", **answer(f'{{"name": "pay", "arguments": {{"sum": {n}}}}}')} for n in (5, 6, 5)]
    assert dedup([Conversation([question, each]) for each in answers]).dropped == {2: ("duplicate", 0)}


def test_forms_of_a_conversation_that_give_the_same_tokens_are_exact_copies():
    forms = [{"a": 1, "b": "é"}, '{"a": 1, "b": "é"}', '{"b":"\\u00e9","a":1}']
    records = [conversation("q", "", call={"function": {"name": "f", "arguments": form}}) for form in forms]
    records += [conversation("q", "a"), conversation([{"type": "text", "text": "q"}], "a")]
    assert dedup(records, method="exact").dropped == {1: ("duplicate", 0), 2: ("duplicate", 0), 4: ("duplicate", 3)}


def test_conversations_that_differ_in_a_calls_id_or_a_short_system_prompt_are_near_copies():
    question, function = " ".join(LATIN[:500]), {"name": "pay", "arguments": {}}
    records = [
        conversation(question, "", system, call={"id": id, "function": function})
        for system, id in [(None, "a"), (None, "b"), ("Be brief.", "a")]
    ]
    assert dedup(records).dropped == {1: ("near_duplicate", 0), 2: ("near_duplicate", 0)}


def test_exact_dedup_sees_who_says_what():
    records = [conversation("a\n\nb", "c"), conversation("a", "b\n\nc"), conversation("b", "c", system="a")]
    assert dedup(records, method="exact").dropped == {}


def test_copies_of_a_dropped_text_still_find_each_other():
    rng, texts = random.Random(6), []
    for _ in range(20):
        older = rng.choices(LATIN, k=600)
        newer = edited(older, 20, rng)
        texts += [older, newer, *(edited(newer, 1, rng) for _ in range(50))]
    assert len(texts) - len(dedup(joined(texts), block_size=70).dropped) <= 2 * 20 + 2


def test_an_exact_copy_of_a_dropped_text_names_the_one_that_was_kept():
    first, second = joined(planted(1, 1, random.Random(3)))
    result = dedup([first, second, second, first], block_size=1)
    assert result.dropped == {1: ("near_duplicate", 0), 2: ("duplicate", 0), 3: ("duplicate", 0)}
    assert (result.copies.groups, result.copies.largest_group) == ({4: 1}, 4)


@pytest.mark.parametrize("method", ["exact", "near"])
def test_within_keeps_sources_apart(method):
    given = {"texts": ["one text", "one text"] * 2, "block_size": 2, "sources": ["a", "b"], "method": method}
    assert dedup(**given).copies.by_source == {"a": {"a": 1}, "b": {"a": 2}}
    assert dedup(**given, within="source").dropped == {1: ("duplicate", 0), 3: ("duplicate", 2)}


def one_by_one(texts):
    """The rule, said plainly."""
    bands = Bands.for_threshold(0.8)
    zeros = np.zeros(len(texts), np.uint64)
    marks, keys = signatures(pa.array(texts, pa.large_string()), zeros, zeros, bands)
    marks, leaders, dropped, heirs = marks.to_pylist(), {}, {}, {}

    def agrees(m, n):
        return are_close(marks[m], marks[n], bands)

    for n, text in enumerate(texts):
        own = {leaders.setdefault(key, n) for key in (text, *enumerate(keys[:, n].tolist()))} - {n}
        close = [m for m in own if agrees(m, n)]
        kept = [m for m in close if m not in dropped] or [heirs[m] for m in close if m in heirs and agrees(heirs[m], n)]
        if kept:
            dropped[n] = ("duplicate" if leaders[text] != n else "near_duplicate", min(kept))
        else:
            heirs = dict.fromkeys(close, n) | heirs
    return dropped


@settings(max_examples=12)
@given(seed=st.integers(0, 2**32), block_size=st.sampled_from([2, 9, 40, 1000]))
def test_the_result_is_the_rules_whatever_the_blocks_and_later_texts_change_no_verdict(seed, block_size):
    rng = random.Random(seed)
    family = [rng.choices(LATIN, k=120) for _ in range(3)]
    for _ in range(77):
        family.append(edited(rng.choice(family[-6:]), rng.choice([0, 1, 1, 2, 3]), rng))
    texts, result = joined(family), dedup(joined(family), block_size=block_size)
    assert result.dropped == one_by_one(texts)
    assert dedup(texts[:50]).dropped == {copy: why for copy, why in result.dropped.items() if copy < 50}
    sizes = [1 + copies for copies in Counter(kept for _, kept in result.dropped.values()).values()]
    assert result.copies.groups == Counter(1 << (size.bit_length() - 1) for size in sizes)
    exact = {n: ("duplicate", texts.index(text)) for n, text in enumerate(texts) if texts.index(text) < n}
    assert dedup(texts, block_size=block_size, method="exact").dropped == exact


def test_many_near_copies_of_one_page_make_no_hot_key():
    rng, count = random.Random(4), 20_000
    page = rng.choices(LATIN, k=300)
    result = dedup(joined(edited(page, 1, rng) for _ in range(count)), block_size=1000)
    assert len(result.dropped) == count - 1 and result.copies.largest_group == count
    assert max(result.most_rows.values()) < count / 4


def test_a_header_that_all_documents_share_joins_none_of_them():
    rng = random.Random(5)
    header = rng.choices(LATIN, k=100)
    result = dedup(joined(header + rng.choices(LATIN, k=100) for _ in range(5000)), block_size=250)
    assert result.dropped == {} and max(result.most_rows.values()) < 1500
