import shutil

import pyarrow as pa
import pytest

from beam_tok.config import Config, SourceConfig, load_config
from beam_tok.config.credentials import Access
from beam_tok.corpus.training import quotas_for
from beam_tok.curation.dependencies import Watch
from beam_tok.curation.steps.extract import Extract, ExtractPrecisely
from beam_tok.errors import ConfigError
from beam_tok.pipeline.plan.cache_keys import text_folder
from beam_tok.pipeline.plan.draft import draft_plan
from beam_tok.pipeline.plan.step_files import StepLaunch
from beam_tok.storage import Storage
from beam_tok.tools.estimate import plan_run
from tests.sources.crawls import ARTICLE, crawl, page
from tests.sources.reading import jsonl, plan, put
from tests.support import cli, make_texts, run_job


def judged(step, *pages):
    """Each page's text, or the reason to drop it."""
    outcome = step.load({})(pa.table({"text": pa.array(pages, pa.large_string())}))
    texts = outcome.text.to_pylist()
    return [next((reason for reason, mask in outcome.drops.items() if mask[n]), text) for n, text in enumerate(texts)]


def numbered(pattern, count):
    return "".join(pattern.format(n) for n in range(count))


@pytest.mark.parametrize("step", [Extract(), ExtractPrecisely()], ids=["resiliparse", "trafilatura"])
def test_the_main_text_is_left(step):
    text = " ".join([ARTICLE] * 5)
    pages = [page(text), page(f"{text} A &amp; B."), page(text), "", "<script>x</script>"]
    assert judged(step, *pages) == [text, f"{text} A & B.", text, "extract_no_text", "extract_no_text"]


def test_trafilatura_is_spared_long_spaces_and_spanned_cells():
    table = "<table>" + "<tr><td colspan=1000 rowspan=1000>cell" * 50
    spaced, cells = judged(ExtractPrecisely(), page(f"a{' ' * 200_000}b"), table)
    assert (spaced.split()[-2:], cells.count("cell"), len(cells) < 1000) == (["a", "b"], 50, True)


@pytest.mark.parametrize(("step", "depth"), [(Extract(), 512), (ExtractPrecisely(), 250)], ids=["512", "250"])
def test_text_is_found_down_to_the_stated_depth(step, depth):
    deepest, deeper = judged(step, *("<div>" * (levels - 2) + ARTICLE for levels in (depth, depth + 1)))
    assert (deepest, deeper) == (ARTICLE, "extract_too_deep")


SHAPES = {
    "bytes": (lambda: "é" * 10_000_001, "extract_too_large"),
    "tags": (lambda: "<br>" * 400_001, "extract_too_large"),
    "unclosed": (lambda: "<div>" * 20_000, "extract_too_deep"),
    "ends that close nothing": (lambda: "<div><table></div></table>" * 600, "extract_too_deep"),
    "deep and long": (lambda: "<div>" * 400 + "word " * 600_000, "extract_too_deep"),
    "formatting": (lambda: numbered("<p><b a={}>x</p>", 1000), "extract_too_deep"),
    "reopened": (lambda: "<p>" + numbered("<b a={}>", 400) + "<p>x" * 4000, "extract_too_complex"),
    "attributes": (lambda: f"<p {numbered('a{} ', 501)}>x", "extract_too_complex"),
    "names": (lambda: numbered("<br a{}>", 20_001), "extract_too_complex"),
    "options": (lambda: "<select>" + "<option>x" * 10_001, "extract_too_complex"),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_page_past_a_limit_is_dropped_alone(name):
    make, reason = SHAPES[name]
    assert judged(Extract(), make(), page()) == [reason, ARTICLE]


def test_sloppy_markup_is_no_reason_to_drop():
    rows = "<table>" + '<tr><td><font size="2"><span>cell' * 2000
    script = "<script>" + "document.write('<div>');" * 6000 + "</script>"
    cells, article = judged(Extract(), rows, page(head=script))
    assert (cells.count("cell"), article) == (2000, ARTICLE)


def test_a_crawl_and_a_field_of_html_become_shards_that_match_their_source(tmp_path):
    sources = [
        {"name": "crawl", "path": put(tmp_path / "a.warc", crawl([ARTICLE, "", "Other words."]))},
        {"name": "field", "path": put(tmp_path / "a.jsonl", jsonl([page("In a field.")])), "extract": "resiliparse"},
    ]
    output = run_job(sources, tmp_path / "out")
    assert sorted(output.texts()) == ["In a field.", "Other words.", ARTICLE]
    assert output.totals["dropped"] == {"warc_warcinfo": 1, "warc_request": 3, "extract_no_text": 1}
    assert cli("verify", output.path, "--against-source", 10).status == 0


def test_a_steps_own_source_is_extracted_too(tmp_path):
    launch = StepLaunch(Config(), Access(Storage(), {}), Watch(Storage(), lambda path: False), "decontaminate")
    tables = launch.documents(SourceConfig(name="exam", path=str(put(tmp_path / "a.html", page()))))
    assert [table["text"].to_pylist() for table in tables] == [[ARTICLE]]


def test_an_output_of_markup_resumes_with_extract_none(tmp_path, monkeypatch):
    source = {"path": put(tmp_path / "in/a.html", page()).parent, "extensions": [".html"]}
    with monkeypatch.context() as patch:  # as before there was a format for HTML
        patch.setattr("beam_tok.sources.selection.reads_markup_as_text", lambda source: True)
        output = run_job(source, tmp_path / "out")
    shutil.rmtree(output.path / "train")
    with pytest.raises(ConfigError, match='extract was not set and is now "resiliparse"'):
        run_job(source, output.path)
    assert run_job(source | {"extract": "none"}, output.path).texts() == [page()]


def test_the_cache_and_a_resume_see_the_extractor_and_its_libraries(tmp_path):
    path = put(tmp_path / "a.warc", crawl("a"))
    plans = [plan(path, extract=extract).plan for extract in ("resiliparse", "trafilatura", "none")]
    assert len({text_folder(each, "data", 1) for each in plans}) == 3
    assert {"the version of fastwarc", "the version of trafilatura"} <= plans[1].sources["data"].depends_on.keys()


def test_estimates_and_the_tokenizers_sample_go_by_the_text(tmp_path):
    texts = [" ".join(text.split()) for text in make_texts(100)]
    pages = jsonl(page(text, f"<style>{'p {{}} ' * 1000}</style>") for text in texts)
    sources = [
        {"name": "pages", "path": put(tmp_path / "pages.jsonl", pages), "extract": "resiliparse"},
        {"name": "plain", "path": put(tmp_path / "plain.jsonl", jsonl(texts))},
    ]
    config = {"sources": sources, "tokenizer": {"train": True}}
    of_pages, of_plain = plan_run(config).sources
    assert of_pages.text_size == pytest.approx(of_plain.text_size, rel=0.05)
    quotas = quotas_for(draft_plan(load_config(config)).plan)
    assert quotas["pages", False].size == pytest.approx(quotas["plain", False].size, rel=0.1)
