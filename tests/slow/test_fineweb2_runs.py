"""Whole runs of `fineweb2` and its recipe."""

import gzip
import subprocess
import sys
from collections import Counter

import pytest

import beam_tok
from beam_tok.errors import ConfigError
from tests.curation.generated_prose import LANGUAGES, prose_in
from tests.curation.language_texts import LIKE_GLOTLID, train
from tests.curation.rule_texts import prose
from tests.sources.crawls import crawl
from tests.support import ROOT, Output, cli, run_job, write_jsonl

RECIPE = ROOT / "configs/fineweb2.yaml"


def html(text):
    return text.replace("\n", "</p><p>")


def test_the_recipe_takes_a_crawl_in_many_languages_to_shards(tmp_path, gpt2, monkeypatch):
    monkeypatch.chdir(tmp_path)
    good = [prose_in(language, seed=seed) for language in LANGUAGES for seed in range(2)] + [prose()]
    good[0] += "\nSchreiben Sie bitte an anna@firma.de und warten Sie."
    short = [prose_in(language, 1, seed=5) for language in ("de", "zh", "th")]
    copies = [prose_in("ja")] * 2 + [prose_in("th")] * 5
    (tmp_path / "data/crawl").mkdir(parents=True)
    for name, texts in {"a": good, "b": short + copies + ["1234 5678"]}.items():
        (tmp_path / f"data/crawl/{name}.warc.gz").write_bytes(gzip.compress(crawl(map(html, texts))))
    for workers in (1, 2):
        beam_tok.run(RECIPE, output=f"out{workers}", tokenizer=gpt2, workers=workers)
    output = Output(tmp_path / "out1")
    written = Counter(text.replace("\n\n", "\n") for text in output.texts())
    masked = next(text for text in written if "Schreiben Sie" in text)
    assert "anna@firma.de" not in masked
    assert written == Counter([masked, *good[1:]]) + Counter({prose_in("ja"): 2, prose_in("th"): 4})
    by_language = output.manifest["languages"]
    assert {*LANGUAGES, "en"} <= by_language.keys()
    assert all(by_language[language]["documents_read"] == 3 for language in ("de", "zh"))
    assert all(sum(by_language[language]["dropped"].values()) == 1 for language in ("de", "zh"))
    assert Output(tmp_path / "out2").digests() == output.digests()
    assert cli("verify", output.path, "--against-source", "all").status == 0
    assert cli("report", output.path, "--to", tmp_path / "report.html").status == 0


def test_the_records_languages_serve_and_the_preview_explains_drops(tmp_path, gpt2):
    texts = {"deu_Latn": prose_in("de"), "Thai": prose_in("th"), "fi": prose_in("de"), "aa": prose(), None: prose()}
    source = write_jsonl(tmp_path / "a.jsonl", [{"id": f"{k}", "language": k, "text": v} for k, v in texts.items()])
    shown = cli("preview", "--input", source, "--set=curate=[fineweb2]").out
    assert "Finnish: measured 0, under min_stop_words 2" in shown
    assert "Afar: there are no limits for it" in shown
    output = run_job(source, tmp_path / "out", curate=["fineweb2"])
    assert [document.id for document in output.documents()] == ["deu_Latn", "Thai"]
    assert output.totals["dropped"] == {"fineweb2_no_limits": 2, "gopher_quality_enough_stop_words": 1}


def test_glotlids_score_reaches_the_step_through_dedup(tmp_path):
    model = train(tmp_path / "glotlid.bin", LIKE_GLOTLID)
    source = write_jsonl(tmp_path / "a.jsonl", [prose(), prose_in("de")])
    limits = {"min_glotlid_score": "off", "languages": {"de": {"min_glotlid_score": 1}}}
    curate = [{"language": {"model": str(model)}}, {"dedup": "near"}, {"fineweb2": limits}]
    assert run_job(source, tmp_path / "out", curate=curate).totals["dropped"] == {"fineweb2_glotlid_score": 1}


def test_the_launch_stops_without_a_language_or_with_english_rules_for_another(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [prose()])
    with pytest.raises(ConfigError, match=r'no field "language".* start curate with the step language'):
        run_job(source, tmp_path / "out", curate=["fineweb2"])
    with pytest.raises(ConfigError, match=r"filter\.languages lists de.* fineweb2"):
        run_job(source, tmp_path / "out", curate=["fineweb"], filter={"languages": ["en", "de"]})
    assert not (tmp_path / "out").exists()


def test_another_version_of_the_segmenter_is_noticed(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "a.jsonl", [{"language": "ja", "text": prose_in("ja")}])
    run_job(source, tmp_path / "out", curate=["fineweb2"])
    monkeypatch.setattr("icu4py.icu_version", "1.0")
    with pytest.raises(ConfigError, match="the version of ICU"):
        run_job(source, tmp_path / "out", curate=["fineweb2"])


def test_words_do_not_depend_on_what_a_process_has_segmented_before():
    code = "from beam_tok.curation.kernels.segmenter import _icu_words as f; assert f('ーー東京') == f('ーー東京')"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
