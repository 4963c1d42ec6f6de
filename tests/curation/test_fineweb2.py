import pickle

import pyarrow as pa
import pytest

from beam_tok.config import load_config
from beam_tok.curation.kernels.segmenter import LONGEST_RUN, with_spaces
from beam_tok.curation.step import field_column
from beam_tok.curation.steps.fineweb import C4, FineWebQuality, GopherQuality
from beam_tok.curation.steps.fineweb2 import FineWeb2, published_limits
from beam_tok.errors import ConfigError
from beam_tok.languages import GLOTLID_SCORE
from beam_tok.pipeline.steps import check_order, steps_named
from tests.curation.generated_prose import LANGUAGES, prose_in
from tests.curation.rule_texts import column, judge, prose, reason, reasons, split

GERMAN, SHORT = prose_in("de"), "gopher_quality_short_doc"


def outcome(documents, scores=None, **settings):
    """`documents` are pairs of a language and a text."""
    labels, texts = zip(*documents, strict=True)
    columns = {"text": column(texts), field_column(settings.get("column", "language")): column(labels)}
    (step,) = steps_named("fineweb2", settings)
    return step.load({})(pa.table(columns | ({GLOTLID_SCORE: pa.array(scores)} if scores else {})))


def verdicts(documents, **settings):
    return reasons(outcome(documents, **settings))


# What datatrove 0.10.1 gives with each language's own tokenizer.
WORDS = {
    "de": "Am 3. Mai war z.B. die E-Mail-Adresse im „ Haus “ .",
    "fr": "L' eau qu' il boit est d' ici , dit M. Roy .",
    "it": "Nell' acqua c' è un po' di sale .",
    "es": "¿ Es franco-alemán el Sr. Gil ?",
    "ru": "Т.е . он кто - то , а не « гость » .",
    "ar": "ذهب الولد إلى المدرسة ، ثم عاد .",
    "hi": "राम - श्याम 3.5 किलो आम लाए ।",
    "ko": "학교 에서 는 책 을 읽 었 다 .",
    "zh": "我们 用 Debian 3.1 管理 服务器 ， 很 方便 。",
    "ja": "私 は 東京 で 本 を 読む 。",
    "th": "ฉัน มี แมว ที่ บ้าน (home)",
}
TEXTS = {
    "de": "Am 3. Mai war z.B. die E-Mail-Adresse im „Haus“.",
    "fr": "L'eau qu'il boit est d'ici, dit M. Roy.",
    "it": "Nell'acqua c'è un po' di sale.",
    "es": "¿Es franco-alemán el Sr. Gil?",
    "ru": "Т.е. он кто-то, а не «гость».",
    "ar": "ذهب الولد إلى المدرسة، ثم عاد.",
    "hi": "राम-श्याम 3.5 किलो आम लाए।",
    "ko": "학교에서는 책을 읽었다.",
    "zh": "我们用Debian 3.1管理服务器，很方便。",
    "ja": "私は東京で本を読む。",
    "th": "ฉันมีแมวที่บ้าน(home)",
}


@pytest.mark.parametrize("language", WORDS)
def test_words_are_those_of_the_languages_own_tokenizer(language):
    assert split([TEXTS[language]], published_limits()[language]["splitter"]) == [WORDS[language].split()]


@pytest.mark.parametrize(
    ("language", "words", "gap"),
    [
        ("lo", "ຂ້ອຍ ມີ ປຶ້ມ", ""),
        ("km", "ខ្ញុំ ទៅ ផ្សារ", ""),
        ("km", "ខ្ញុំ ទៅ ផ្សារ", "\u200b"),
        ("my", "ကျောင်း ကို သွား", ""),
        ("bo", "ང་ ལ་ དཔེ་ ཡོད །", ""),
    ],
)
def test_other_scripts_without_spaces_have_words(language, words, gap):
    assert split([words.replace(" ", gap)], published_limits()[language]["splitter"]) == [words.split()]


@pytest.mark.parametrize("splitter", ["chinese", "japanese"])
def test_segmenting_only_adds_spaces_however_long_a_run_is(splitter):
    texts = ["", "字", "天气" * (LONGEST_RUN // 5), "a\r\n𠮷b", prose_in("zh")]
    spaced = with_spaces(column(texts), splitter)
    spaced.validate(full=True)
    assert [text.replace(" ", "") for text in spaced.to_pylist()] == texts


def test_every_language_has_limits_that_can_be_met_and_a_splitter():
    limits, step = published_limits(), FineWeb2()
    assert len(limits) > 1929
    assert all(len(own["gopher_quality"]["stop_words"]) >= 2 for label, own in limits.items() if label != "en")
    splitters = {own["splitter"] for own in limits.values()}
    assert all(split(["Wort)"], splitter) == [["Wort", ")"]] for splitter in splitters)
    german = step.recipe("de").steps
    assert (german.gopher_quality.min_alpha_words, german.gopher_repetition.max_top_2_gram) == (0.774, 0.169)
    assert (german.fineweb_quality.max_dup_line_chars, german.fineweb_quality.max_short_lines) == (0.1, "off")


def test_prose_is_kept_in_its_own_language_and_unchanged():
    documents = [(language, prose_in(language, seed=seed)) for seed in range(2) for language in LANGUAGES]
    found = outcome(documents)
    assert (reasons(found), found.text) == ([None] * len(documents), None)


def test_each_language_has_its_own_stop_words_under_any_name():
    documents = [(name, GERMAN) for name in ("de", "fi", "deu_Latn", "German", "deu")]
    assert verdicts(documents) == [None, "gopher_quality_enough_stop_words", None, None, None]
    assert verdicts([("zh-Hant", prose_in("zh")), ("cmn_Hani", prose_in("zh"))], column="lang") == [None, None]


def test_rules_are_tried_in_the_published_order_and_explained():
    documents = [("de", GERMAN), ("ru", prose_in("ru", 2)), ("fr", "Un.\nDeux.\nTrois."), ("zh", "你好。\n" * 9)]
    found = outcome([*documents, ("en", prose() + "\nCall it with {braces}.")])
    expected = [None, SHORT, "gopher_repetition_top_2_gram", "gopher_repetition_dup_line_frac", "c4_curly_bracket"]
    assert reasons(found) == expected
    assert found.explain(expected[3], 3).note == "Chinese: measured 0.8, over max_dup_lines 0.287"
    assert found.explain(expected[4], 4) == ('English: a line holds "{"', [(len(prose()) + 14, len(prose()) + 15)])
    listing = prose_in("fr").replace("\n", "\n" * 19) + " ".join(map(str, range(30)))  # it has too few letters, too
    assert verdicts([("fr", listing)]) == ["fineweb_quality_list_ratio"]


def test_english_gets_what_fineweb_gives():
    texts = [prose() + "\nHome", prose(2), prose().replace(".", ""), prose(seed=1), prose() + "\nLorem ipsum and more."]
    found = outcome([pair for text in texts for pair in (("en", text), ("de", GERMAN + "\nStart"))])
    assert reasons(found)[::2] == [None, SHORT, "fineweb_quality_line_punct_ratio", None, "c4_lorem_ipsum"]
    assert found.text.to_pylist()[:2] == [prose(), GERMAN + "\nStart"]
    assert found.counts["lines_too_few_words"] == 1
    assert [step for _, step in FineWeb2().recipe("en").steps] == steps_named("fineweb", {})


def test_a_limit_is_set_for_all_languages_or_for_one_and_the_narrowest_name_wins():
    documents = [("de", GERMAN), ("zh", prose_in("zh")), ("zh-Hant", prose_in("zh")), ("en", prose())]
    many, few = ({"gopher_quality": {"min_words": number}} for number in (999, 5))
    assert verdicts(documents, **many) == [SHORT] * 4
    assert verdicts(documents, languages={"German": many}) == [SHORT, None, None, None]
    assert verdicts(documents, **many, languages={"zh": few}) == [SHORT, None, None, SHORT]
    assert verdicts(documents, languages={"zh-tw": few, "zh": many}) == [None, SHORT, None, None]
    assert verdicts(documents, languages={"zh-tw": {}, "zh": many}) == [None, SHORT, SHORT, None]


def test_setting_a_limit_to_finewebs_default_is_a_change():
    step = FineWeb2(gopher_quality={"min_alpha_words": 0.8}, languages={"de": {"gopher_quality": {"min_words": "off"}}})
    assert step.recipe("de").steps.gopher_quality.min_alpha_words == 0.8
    assert FineWeb2(gopher_quality={"min_alpha_words": 0.8}).identity != FineWeb2().identity
    assert FineWeb2.model_validate_json(step.model_dump_json()) == pickle.loads(pickle.dumps(step)) == step


def test_a_language_without_limits_is_dropped_unless_a_setting_keeps_it():
    documents = [("aa", GERMAN), ("aa", "Short."), ("und", GERMAN), (None, GERMAN), ("Python", GERMAN)]
    found = outcome(documents)
    assert reasons(found) == ["fineweb2_no_limits"] * 5
    assert found.explain("fineweb2_no_limits", 0).note.startswith("Afar: there are no limits for it")
    kept = outcome(documents, without_limits="keep")
    assert (kept.dropped(5).any(), kept.counts) == (False, {"documents_without_limits": 5})
    given = {"aa": {"gopher_repetition": {"max_top_2_gram": "off"}}}
    assert verdicts(documents, languages=given)[:3] == [None, SHORT, "fineweb2_no_limits"]
    given = {"aa": {"gopher_quality": {"stop_words": ["kee", "le"]}}}
    assert verdicts(documents, languages=given)[0] == "gopher_quality_enough_stop_words"


def test_only_a_glotlid_score_is_held_to_the_published_threshold():
    documents = [("de", GERMAN)] * 3 + [("en", prose())]
    scores, low = [0.82, 0.821, None, 0.7], "fineweb2_glotlid_score"
    assert verdicts(documents, scores=scores) == [low, None, None, None]
    assert verdicts(documents, scores=scores, min_glotlid_score=0.8) == [None, None, None, low]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_words": 9}, 'Did you mean "gopher_quality.min_words"'),
        (
            {"languages": {"de": {"gopher_quality": {"min_words": -1}}}},
            r"languages\.de\.gopher_quality\.min_words is -1",
        ),
        ({"languages": {"Germann": {}}}, '"Germann", which is no language'),
        ({"languages": {"de": {}, "German": {}}}, "are one language"),
        ({"languages": {"de": {"c4": {"policy": False}}}}, "only English gets"),
        ({"languages": {"zh": {"gopher_quality": {"min_mean_word_length": 6}}}}, r"for Chinese, .* is above max_mean"),
        ({"gopher_quality": {"min_stop_words": 9}}, "for English, no document can have 9"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        steps_named("fineweb2", settings)


def check(curate, languages=()):
    check_order(load_config({"sources": [{"path": "a"}], "filter": {"languages": languages}, "curate": curate}))


@pytest.mark.parametrize(
    ("curate", "languages", "message"),
    [
        (["fineweb"], ["en", "de"], "filter.languages lists de, .* fineweb2"),
        ([{"language": {"keep": ["English", "zh"]}}, "gopher_quality"], [], "language.keep lists zh, .* fineweb2"),
        ([{"fineweb": {"gopher_quality": {"min_words": 9}}}], ["de"], "fineweb2"),
        ([{"fineweb": {"when": "language != de"}}], ["en", "de", "fr"], "lists fr, "),
        ([{"pii": {"when": "language == en"}}, "fineweb"], ["en", "de"], "fineweb2"),
        ([{"language": ["en", "th"]}, "fineweb"], [], "language.keep lists th, "),
        ([{"where": "language in [en, German, Python]"}, "fineweb"], [], "A condition on language lists German, but"),
        ([{"fineweb": {"when": "language == fra_Latn"}}], [], "A condition on language lists fra_Latn, "),
        (["language", {"fineweb2": {"min_glotlid_score": 0.5}}], [], "no earlier step gives that score"),
    ],
)
def test_the_launch_stops_where_a_language_would_be_wiped_out(curate, languages, message):
    with pytest.raises(ConfigError, match=message):
        check(curate, languages)


@pytest.mark.parametrize(
    "curate",
    [
        ["fineweb2"],
        ["c4", "gopher_repetition", "fineweb_quality"],
        [{"fineweb": {"when": "language == English"}}],
        [{"where": "language in [en]"}, "fineweb"],
        [{"language": {"keep": "eng"}}, "fineweb"],
        [{"fineweb": {"gopher_quality": {"stop_words": "the, of, der, und"}}}],
        [{"gopher_quality": {"min_stop_words": "off"}}],
    ],
)
def test_the_launch_goes_on_where_other_languages_are_provided_for(curate):
    assert check(curate, ["en", "de"]) is None


@pytest.mark.parametrize("language", LANGUAGES)
def test_c4_keeps_prose_in_any_script_and_removes_menus(language):
    menu = {"zh": "关于我们\n首页新闻体育财经", "ja": "ホーム", "th": "หน้าแรก"}.get(language, "Menu")
    text, one_line = prose_in(language, 3), prose_in(language, 60).replace("\n", "" if language == "zh" else " ")
    found = judge(C4(), f"{menu}\n{text}", one_line, prose_in(language, 2))
    assert reasons(found) == [None, None, "c4_too_few_sentences"]
    assert found.text.to_pylist()[:2] == [text, one_line]


def test_a_few_quoted_words_change_nothing_in_english():
    assert judge(C4(), f"{prose()}\n今天的天气很好。\nHe wrote “so it goes”").text.to_pylist() == [prose()]


def test_finewebs_parts_find_words_and_sentence_ends_without_spaces():
    assert reason(GopherQuality(stop_words="在, 的", min_mean_word_length=1), prose_in("zh")) is None
    assert reason(FineWebQuality(), prose_in("th")) is None
