"""The manifest, the summary, the preview and the report give figures for each language."""

import pytest

import beam_tok
from beam_tok.output.by_language import language_warnings
from beam_tok.output.manifest import LanguageTotals
from beam_tok.tools.preview.findings import preview_run
from tests.curation.language_texts import TEXTS
from tests.support import cli, reference_ids, tokenizer_folder, write_jsonl

ENGLISH, GERMAN, THAI = "The river flows to the sea.", "Der Fluss fließt zum Meer.", "แม่น้ำไหลลงสู่ทะเล"
RECORDS = [
    *({"language": "en", "text": ENGLISH, "stars": 5} for _ in range(8)),
    *({"language": name, "text": GERMAN, "stars": stars} for name, stars in (("de", 5), ("deu_Latn", 5), ("deu", 1))),
    *({"language": "th", "text": THAI, "stars": 1} for _ in range(6)),
    {"language": "fr", "text": "La rivière.", "stars": 5},
    {"language": None, "text": "12345", "stars": 5},
]
STEPS = [{"where": ["language in [en, de, th]", "stars > 2"]}]


def expected(text, read, written, dropped):
    tokens, size = written * (len(reference_ids(text)) + 1), written * len(text.encode())
    totals = LanguageTotals(documents_read=read, documents_written=written, dropped=dropped)
    ratio = round(size / tokens, 3) if written else None
    return totals.model_dump() | {"tokens": tokens, "bytes_written": size, "bytes_per_token": ratio}


EXPECTED = {
    "en": expected(ENGLISH, 8, 8, {}),
    "de": expected(GERMAN, 3, 2, {"where_stars": 1}),
    "th": expected(THAI, 6, 0, {"where_stars": 6}),
    "fr": expected("", 1, 0, {"where_language": 1}),
}
WARNING = "th (0 of 6 kept; 6 dropped as where_stars)."


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_manifest_counts_each_language_whatever_its_spelling(run, tmp_path, caplog, shuffle):
    sources = [
        {"name": "labelled", "path": write_jsonl(tmp_path / "a.jsonl", RECORDS), "curate": STEPS},
        {"name": "other", "path": write_jsonl(tmp_path / "b.jsonl", ["No language is given."])},
    ]
    output = run(sources, shuffle=shuffle)
    assert list(output.manifest["languages"].items()) == list(EXPECTED.items())
    assert "language" not in output.rows()[0]
    assert WARNING in caplog.text

    beam_tok.write_report(output.path, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8").partition('id="languages"')[2]
    assert ">German<" in page
    assert f"<td>{EXPECTED['de']['bytes_per_token']:.2f}" in page and "6 where_stars" in page


def test_the_preview_gives_the_same_figures(tmp_path):
    path, tokenizer = write_jsonl(tmp_path / "a.jsonl", RECORDS), tokenizer_folder("gpt2")
    config = {"sources": [{"path": path}], "curate": STEPS, "tokenizer": {"path": tokenizer}}
    preview = preview_run(config, to=tmp_path / "preview.html")
    assert {label: own.model_dump() for label, own in preview.languages.items()} == EXPECTED
    assert any(WARNING in warning for warning in preview.warnings)
    assert "Tokens by language" in (tmp_path / "preview.html").read_text(encoding="utf-8")

    printed = cli("preview", "--input", path, "--set", "curate=[{where: ['language in [de]', 'stars > 2']}]").out
    assert "de 3 1 33.3% 2 1 where_stars" in " ".join(printed.split())  # without a tokenizer


PUBLISHED = [
    {"language": "cmn", "language_script": "Hani", "text": TEXTS["zh"]},
    {"language": "cmn", "language_script": "Hani", "text": TEXTS["zh-Hant"]},
    {"language": "cmn_Hani", "text": TEXTS["zh-Hant"]},
    {"language": "zho", "text": TEXTS["zh-Hant"]},
    {"language": "zh-CN", "text": TEXTS["zh-Hant"]},  # a record that names its script is believed
    {"language": "srp", "language_script": "Cyrl", "text": TEXTS["sr"]},
    {"language": "srp", "language_script": "Latn", "text": TEXTS["sr-Latn"]},
    {"language": "sr", "text": TEXTS["sr-Latn"]},
    {"language": "hin", "language_script": "Latn", "text": "Nadi samudra ki or behti hai."},
    {"language": "kk", "text": "12345"},
    {"language": "Python", "language_script": "Latn", "text": "pass"},
]


def left_by_language(tmp_path, source=(), **settings):
    sources = [{"path": write_jsonl(tmp_path / "a.jsonl", PUBLISHED), **dict(source)}]
    languages = preview_run({"sources": sources, **settings}).languages
    return {label: own.documents_written for label, own in languages.items() if own.documents_written}


def test_a_record_gets_its_script_from_its_other_field_or_from_its_text(tmp_path):
    found = left_by_language(tmp_path, {"keep_columns": ["language"]})
    assert found == {"zh": 2, "zh-Hant": 3, "sr": 1, "sr-Latn": 2, "hi-Latn": 1, "kk": 1, "Python": 1}
    wanted = {"where": "language in [zh-TW, srp_Latn, hi-Latn]"}
    assert left_by_language(tmp_path, filter=wanted) == {"zh-Hant": 3, "sr-Latn": 2, "hi-Latn": 1}
    relabelled = [{"language": {"when": "language == zh-Hans"}}, {"where": "language == zh-Hant"}]
    assert left_by_language(tmp_path, curate=relabelled) == {"zh-Hant": 4}


def test_the_language_filter_alone_gives_figures(tmp_path):
    assert left_by_language(tmp_path, filter={"languages": ["zh"]}) == {"zh": 1, "zh-Hant": 4}


@pytest.mark.parametrize(
    ("read", "dropped", "is_warned"),
    [
        (100, {"no_stop_words": 98}, True),
        (100, {"no_stop_words": 70}, False),
        (3, {"no_stop_words": 3}, False),  # too few to tell
        (100, {"language": 100}, False),
        (100, {"not_in_mix": 99}, False),
    ],
)
def test_a_language_that_the_steps_single_out_is_named(read, dropped, is_warned):
    english = LanguageTotals(documents_read=1000, dropped={"no_stop_words": 400})
    warnings = list(language_warnings({"en": english, "de": LanguageTotals(documents_read=read, dropped=dropped)}))
    assert ["de (" in warning and "en (" not in warning for warning in warnings] == [True] * is_warned
