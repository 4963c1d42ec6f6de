import pyarrow as pa
import pytest

from beam_tok import languages
from beam_tok.block import ROW
from beam_tok.curation.step import field_column, field_values
from beam_tok.curation.steps.where import Where

SPELLINGS = {
    "de": ["deu", "ger", "deu_Latn", "German", "GERMAN", "DE", "de-DE", "de_AT", "__label__de", "deu,eng", '["deu"]'],
    "zh": ["zho", "chi", "cmn_Hani", "zho_Hans", "zh-CN", "zh-Hans-TW", "Chinese", "Mandarin", "Chinese, Simplified"],
    "zh-Hant": ["zh-tw", "zh_HK", "zho_Hant", "cmn_Hant", "ChineseT", "Traditional Chinese", "Chinese (Traditional)"],
    "ar": ["ara", "arb_Arab", "__label__arb_Arab", "Standard Arabic"],
    "nb": ["no", "nor", "nob_Latn", "Bokmål", "Norwegian Bokmal"],
    "sw": ["swa", "swh_Latn"],
    "he": ["iw", "heb_Hebr"],
    "fil": ["tl", "tgl_Latn", "fil_Latn", "Tagalog"],
    "ps": ["pus", "pbt_Arab"],
    "ko": ["kor_Hang", "ko-Kore"],
    "sq": ["sqi", "als", "als_Latn"],
    "gsw": ["__label__als", "gsw_Latn"],  # lid.176 has Wikipedia's code for Alemannic
    "sr": ["srp_Cyrl", "Serbian"],
    "sr-Latn": ["srp_Latn", "sr-latn-RS"],
    "hi-Latn": ["hin_Latn"],
    "acm": ["acm_Arab"],
    "und": ["un", "und_Latn", "zxx_Zzzz", "xx-Runr", "Unknown"],
}
PROGRAMMING = "Python,Go,go,C,C++,R,Lua,lua,Java,Scala,Ada,SQL,cpp,sh,ts,Hy,Io,Pan,ASM,Logo,c-sharp,Emacs Lisp".split(
    ","
)


@pytest.mark.parametrize("label", SPELLINGS)
def test_every_spelling_of_a_language_has_one_label(label):
    assert {languages.label_of(spelling) for spelling in [label, *SPELLINGS[label]]} == {label}


def test_languages_that_fineweb_2_keeps_apart_have_different_labels():
    keys = """arb_Arab arb_Latn arz_Arab cmn_Hani yue_Hani nob_Latn nno_Latn ind_Latn zsm_Latn zsm_Arab swh_Latn
        twi_Latn fat_Latn kzj_Latn dtp_Latn azj_Latn azb_Arab kmr_Latn ckb_Arab hak_Latn hak_Hani rmn_Latn rmn_Grek
        swc_Latn bos_Latn hrv_Latn srp_Latn uzn_Latn uzn_Cyrl""".split()
    assert len(set(map(languages.label_of, keys))) == len(keys)


@pytest.mark.parametrize(
    ("name", "covered"),
    [
        ("zh", "zh zh-Hant"),
        ("cmn_Hani", "zh zh-Hant"),
        ("zh-cn", "zh"),
        ("Simplified Chinese", "zh"),
        ("zh-tw", "zh-Hant"),
        ("no", "nb nn"),
        ("Norwegian", "nb nn"),
        ("nob_Latn", "nb"),
        ("sr", "sr sr-Latn"),
        ("srp_Cyrl", "sr"),
        ("ms", "ms"),
        ("Arabic", "ar"),
        ("pt-BR", "pt pt-BR"),
        ("pt", "pt pt-BR pt-PT"),
    ],
)
def test_what_a_name_covers(name, covered):
    values = "zh zh-Hant yue nb nn sr sr-Latn ms id ar arz pt pt-BR pt-PT".split()
    assert [value for value in values if languages.covers(name, value)] == covered.split()


def test_the_narrowest_name_is_the_closest():
    names = ["zh", "zh-tw", "no", "Nynorsk"]
    found = [languages.closest_name(names, label) for label in ("zh", "zh-Hant", "nb", "nn", "de")]
    assert found == ["zh", "zh-tw", "no", "Nynorsk", None]


def test_english_names():
    names = list(map(languages.english_name, ["deu", "zh-Hant", "Go"]))
    assert names == ["German", "Chinese (Traditional)", "Go"]


def documents_in(values):
    return pa.table({ROW: range(len(values)), field_column("language"): pa.array(values, pa.large_string())})


def passing(condition, values):
    dropped = Where(conditions=[condition]).load({})(documents_in(values)).dropped(len(values))
    return [value for value, fails in zip(values, dropped, strict=True) if not fails]


def test_conditions_and_groups_see_through_spellings():
    values = ["de", "deu_Latn", None, "German", "eng", "zh-TW", ""]
    assert passing("language == ger", values) == ["de", "deu_Latn", "German"]
    assert passing("language != German", values) == ["eng", "zh-TW", ""]
    assert passing("language in [English, cmn_Hani]", values) == ["eng", "zh-TW"]
    assert passing("language not in [de, zh-Hans]", values) == ["eng", "zh-TW", ""]
    assert field_values(documents_in(values), "language").to_pylist() == ["de", "de", None, "de", "en", "zh-Hant", ""]
    assert passing("language == de", [None]) == []


def test_programming_languages_are_compared_as_they_are_written():
    assert field_values(documents_in(PROGRAMMING), "language").to_pylist() == PROGRAMMING
    for name in PROGRAMMING:
        assert passing(f"language == {name}", [*PROGRAMMING, "Panjabi", "Armenian"]) == [name]
