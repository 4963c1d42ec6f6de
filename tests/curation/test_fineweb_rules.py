import math
import pickle
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_tok.curation.steps.fineweb import C4, FineWebQuality, GopherQuality, GopherRepetition
from beam_tok.errors import ConfigError
from beam_tok.pipeline.steps import steps_named
from tests.curation import plain_rules
from tests.curation.rule_texts import judge, jumbles, prose, reason, reasons, texts

STEPS = [GopherRepetition(), GopherQuality(), C4(), FineWebQuality()]
MEASURING = [GopherRepetition(), GopherQuality(stop_words="the, of, a, ж, n't, !"), FineWebQuality(short_line_length=5)]
PROSE = prose()
LINES = PROSE.split("\n")
by_name = {"ids": lambda step: step.name}

# A text, the rule that drops it, and the setting that turns the rule off.
CASES = [
    (GopherRepetition, PROSE + "\n\nMenu" * 4, "dup_para_frac", "max_dup_paragraphs"),
    (GopherRepetition, "\n\n".join([*LINES[:4], PROSE, PROSE]), "dup_para_char_frac", "max_dup_paragraph_chars"),
    (GopherRepetition, PROSE + "\nMenu" * 9, "dup_line_frac", "max_dup_lines"),
    (GopherRepetition, PROSE + f"\n{' '.join(LINES)}" * 2, "dup_line_char_frac", "max_dup_line_chars"),
    (GopherRepetition, PROSE + " buy now" * 40, "top_2_gram", "max_top_2_gram"),
    (GopherRepetition, PROSE + " ".join(LINES[:4]), "duplicated_5_n_grams", "max_dup_5_grams"),
    (GopherQuality, prose(3), "short_doc", "min_words"),
    (GopherQuality, "the cat and " * 33_334, "long_doc", "max_words"),
    (GopherQuality, "to be " * 40, "below_avg_threshold", "min_mean_word_length"),
    (GopherQuality, PROSE + " incomprehensibility" * 200, "above_avg_threshold", "max_mean_word_length"),
    (GopherQuality, PROSE + " #tag" * 30, "too_many_hashes", "max_hashes_per_word"),
    (GopherQuality, PROSE + " well… so..." * 15, "too_many_ellipsis", "max_ellipses_per_word"),
    (GopherQuality, "\n".join(" • " + line for line in LINES), "too_many_bullets", "max_bullet_lines"),
    (GopherQuality, PROSE.replace(".", "… "), "too_many_end_ellipsis", "max_ellipsis_lines"),
    (GopherQuality, PROSE + " 2024" * 40, "below_alpha_threshold", "min_alpha_words"),
    (GopherQuality, PROSE.upper(), "enough_stop_words", "min_stop_words"),
    (C4, PROSE + "\nLorem Ipsum dolor sit.", "lorem_ipsum", "lorem_ipsum"),
    (C4, PROSE + "\nCall it with {braces}.", "curly_bracket", "curly_bracket"),
    (C4, "Dr. Lee came. She sat down! (Why?) Nobody knew.", "too_few_sentences", "min_sentences"),
    (FineWebQuality, PROSE.replace(".", ""), "line_punct_ratio", "min_terminal_lines"),
    (FineWebQuality, PROSE + "".join(f"\nPage {n}." for n in range(30)), "short_line_ratio", "max_short_lines"),
    (FineWebQuality, PROSE + "\n" + LINES[0], "char_dup_ratio", "max_dup_line_chars"),
    (FineWebQuality, PROSE.replace("\n", "\n" * 5), "list_ratio", "max_lines_per_word"),
]
each_case = pytest.mark.parametrize(("kind", "text", "rule", "setting"), CASES, ids=[case[2] for case in CASES])


@pytest.mark.parametrize("step", STEPS, **by_name)
def test_prose_is_kept(step):
    assert reason(step, PROSE) is None


@each_case
def test_a_rule_names_its_drop_and_can_be_turned_off(kind, text, rule, setting):
    assert reason(kind(), text) == reason(kind(**{setting: None}), text) == f"{kind.name}_{rule}"
    assert not judge(kind(**{setting: False}), text).drops[f"{kind.name}_{rule}"][0]


@each_case
def test_crlf_gives_the_verdict_of_lf(kind, text, rule, setting):
    crlf = [document.replace("\n", "\r\n") for document in (text, PROSE)]
    assert reasons(judge(kind(), *crlf)) == [f"{kind.name}_{rule}", None]


def test_each_step_drops_an_empty_text():
    found = [reason(step, "") for step in STEPS]
    assert found == [
        "gopher_repetition_empty",
        "gopher_quality_short_doc",
        "c4_too_few_sentences",
        "fineweb_quality_empty",
    ]


def check_measures(step, text):
    """A limit at the plain rules' measure is kept, and the next one is broken, so the kernels measured the same."""
    measures = getattr(plain_rules, step.name)(text, step)
    on_the_limit, past_it = {}, {}
    for setting, value in measures.values():
        tighter = 1 if setting.startswith("min") else -1
        on_the_limit[setting] = 0.5 if math.isnan(value) else value
        past_it[setting] = on_the_limit[setting] + tighter * (1 if isinstance(value, int) else 1e-9)
    kept, broken = (judge(step.model_copy(update=limits), text).drops for limits in (on_the_limit, past_it))
    for rule, (_, value) in measures.items():
        assert not kept[f"{step.name}_{rule}"][0], (rule, text)
        assert broken[f"{step.name}_{rule}"][0] or math.isnan(value) or value == 0, (rule, text)


@pytest.mark.parametrize("step", MEASURING, **by_name)
@given(text=texts)
def test_any_text_is_measured_by_the_plain_rules(step, text):
    check_measures(step, text)


@pytest.mark.parametrize("step", MEASURING, **by_name)
def test_jumbles_are_measured_by_the_plain_rules(step):
    for text in jumbles(200):
        check_measures(step, text)


def check_c4(step, documents):
    outcome, expected = judge(step, *documents), [plain_rules.c4(text, step) for text in documents]
    outcome.text.validate(full=True)
    assert reasons(outcome) == [rule and f"c4_{rule}" for rule, _, _ in expected]
    assert outcome.text.to_pylist() == ["\n".join(kept).strip() for _, kept, _ in expected]
    assert +Counter(outcome.counts) == Counter(f"lines_{rule}" for _, _, removed in expected for rule in removed)


C4_SETTINGS = {
    key: st.booleans() if isinstance(value, bool) else st.integers(0, 6) for key, value in C4() if key != "when"
}


@given(st.builds(C4, **C4_SETTINGS | {"max_word_length": st.integers(1, 30)}), st.lists(texts, min_size=1, max_size=3))
def test_any_text_is_cleaned_by_the_plain_rules(step, documents):
    check_c4(step, documents)


@pytest.mark.parametrize("terminal_mark", [True, False])
def test_jumbles_are_cleaned_by_the_plain_rules(terminal_mark):
    check_c4(C4(terminal_mark=terminal_mark, min_line_words=1, max_word_length=25), list(jumbles(500)))


def test_c4_rewrites_the_text_and_counts_removed_lines():
    lines = [
        "  The tower[12] is old.[citation needed]\r",
        "Home | About | Contact",
        "Read more.",
        "Please enable JavaScript {now}.",
        "See our Privacy Policy.",
        f"The key is {'x' * 1001}.",
        "It leans. It stands. People come. They [sic] climb!",
    ]
    outcome = judge(C4(), "\n".join(lines))
    assert reasons(outcome) == [None]
    assert outcome.text.to_pylist() == ["The tower is old.\n" + lines[-1]]
    rules = "too_long_word", "no_terminal_punc", "too_few_words", "javascript", "policy"
    assert outcome.counts == {f"lines_{rule}": 1 for rule in rules}


def test_c4_with_every_rule_off_only_trims_lines():
    text = f"  {{lorem ipsum}} [1] \n\njavascript\n{'x' * 2000}\nterms of use"
    outcome = judge(C4(**{key: "off" for key, _ in C4() if key != "when"}), text)
    assert reasons(outcome) == [None]
    assert outcome.text.to_pylist() == [text.strip().replace(" \n", "\n")]


def test_c4_finds_each_phrase_at_each_place_in_a_line():
    phrases = "lorem ipsum", "javascript", *plain_rules.POLICIES
    spellings = [spelling for phrase in phrases for spelling in (phrase, phrase.upper(), phrase[1:], phrase[:-1])]
    documents = ["x" * before + words + "y" * after for words in spellings for before in range(9) for after in (0, 5)]
    check_c4(C4(terminal_mark=False, min_line_words=0, min_sentences=1), documents)


def test_stop_words_are_a_setting():
    german = PROSE.replace(" the ", " für ").replace(" and ", " und ")
    assert reason(GopherQuality(), german) == "gopher_quality_enough_stop_words"
    assert reason(GopherQuality(stop_words=["für", "und", "der"]), german) is None


@pytest.mark.parametrize("step", STEPS, **by_name)
def test_a_verdict_depends_on_neither_neighbours_nor_threads(step):
    documents = [*(case[1] for case in CASES), *jumbles(50), *(prose(200, seed) for seed in range(40))]
    alone = [reason(step, text) for text in documents]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda _: reasons(judge(step, *documents)), range(3))) == [alone] * 3


LARGE = {
    "one letter": ("a" * 3_000_000, [None, "short_doc", "too_few_sentences", "line_punct_ratio"]),
    "one word": ("word " * 1_200_000, ["top_2_gram", "long_doc", "too_few_sentences", "line_punct_ratio"]),
    "new lines": (
        "".join(f"{n}.\n" for n in range(1_100_000)),
        [None, "long_doc", "too_few_sentences", "short_line_ratio"],
    ),
}


@pytest.mark.parametrize("name", LARGE)
def test_texts_larger_than_the_kernels_tables(name):
    text, rules = LARGE[name]
    assert [reason(step, text) for step in STEPS] == [
        rule and f"{step.name}_{rule}" for step, rule in zip(STEPS, rules, strict=True)
    ]


def test_the_preset_has_finewebs_order_and_no_terminal_mark_rule():
    assert steps_named("fineweb", {}) == [
        GopherRepetition(),
        GopherQuality(),
        C4(terminal_mark=False),
        FineWebQuality(),
    ]


def test_the_preset_takes_settings_for_each_part():
    steps = steps_named(
        "fineweb", {"gopher_quality": {"min_words": 20}, "c4": {"policy": False}, "fineweb_quality": None}
    )
    assert steps[1:] == [GopherQuality(min_words=20), C4(terminal_mark=False, policy=False), FineWebQuality()]
    assert steps_named("fineweb", {"c4": {"terminal_mark": True}})[2] == C4()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_words": 20}, "min_words"),
        ({"c4": {"min_words": 20}}, r"c4\.min_words"),
        ({"gopher_quality": {"min_words": True}}, "whole number"),
        ({"gopher_quality": {"min_words": -1}}, "min_words is -1; set it to 1 or more"),
        ({"gopher_quality": {"min_words": 9, "max_words": 8}}, r"min_words \(9\) is above max_words"),
        ({"gopher_quality": {"stop_words": ["der"]}}, "lower min_stop_words"),
        ({"gopher_quality": {"stop_words": "der die das"}}, "put commas"),
        ({"gopher_quality": {"max_hashes_per_word": math.nan}}, "max_hashes_per_word"),
        ({"gopher_repetition": {"max_dup_lines": 30}}, "max_dup_lines is 30; set it to 1.* or less"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        steps_named("fineweb", settings)


@pytest.mark.filterwarnings("error")
def test_settings_are_read_as_people_type_them_and_survive_storing():
    step = GopherQuality(
        min_words=0, max_words="1M", max_mean_word_length=12, min_alpha_words="70%", min_stop_words=False
    )
    assert (step.min_words, step.max_words, step.min_alpha_words, step.min_stop_words) == (0, 10**6, 0.7, "off")
    assert GopherQuality.model_validate_json(step.model_dump_json()) == pickle.loads(pickle.dumps(step)) == step


def test_settings_need_no_numba():
    code = "import sys, beam_tok.pipeline.steps as r; r.steps_named('fineweb', {}); sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
