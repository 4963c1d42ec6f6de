import math
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import beam_tok
from beam_tok.tools.report import columns
from tests.support import make_texts, run_job, write_jsonl
from tests.tools.report.pages import HOSTILE_TEXTS, Page

ODD_NAME = "<img src=x>"
URLS = ["https://WWW.A.example/x", "http://a.example:80", "b.example/y?z", None, HOSTILE_TEXTS[1]]
RECORDS = [
    {"id": str(n), "text": text, "meta": {"url": URLS[n % 5]}, "score": n / 40 if n < 36 else None, ODD_NAME: n % 2}
    for n, text in enumerate(make_texts(40))
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = write_jsonl(tmp_path_factory.mktemp("in") / "a.jsonl", RECORDS)
    return {"path": path, "keep_columns": [ODD_NAME, "meta.url", "score"]}


@pytest.fixture(scope="module")
def output(source, tmp_path_factory):
    return run_job(source, tmp_path_factory.mktemp("run") / "out", pack={"seq_len": 32}, block_size="4kB")


def page_of(output):
    beam_tok.write_report(output.path, output.path / "report.html", rows=0)
    return Page((output.path / "report.html").read_text(encoding="utf-8"))


def bins_of(*values):
    found = columns.distribution("x", np.array(values, float), np.zeros(len(values), int), ["web"])
    return {each.span: each.documents for each in found.bins}


def test_each_document_counts_once_however_many_rows_it_spans(output):
    page = page_of(output)
    page.assert_is_inert()
    assert "cover all 40 written documents" in page.words("scores")
    assert re.search(r"score no value in 4 documents .* Mean 0 0.075 0.425 0.8 0.875 0.4375 <img", page.words("scores"))
    titles = [attributes["title"] for _, attributes in page.elements if attributes.get("class") == "bin"]
    assert {"0.1 to under 0.15: 2 documents", "0: 20 documents", "1: 20 documents"} <= set(titles)
    tokens = Counter()
    for document in output.documents():
        tokens["aab--"[int(document.id) % 5]] += len(document.ids)
    assert re.search(f"a.example 16 40.0% {tokens['a']:,} .* b.example 8 20.0% {tokens['b']:,} ", page.words("domains"))
    assert re.search("has 2 domains.* no valid URL in 16 documents", page.words("domains"))


def test_saved_documents_give_the_same_figures_without_tokens(run, source, output):
    page = page_of(run(source, save_documents="only"))
    assert page.words("scores") == page_of(output).words("scores")
    assert "a.example 16 40.0% b.example 8 20.0%" in page.words("domains")


@pytest.mark.parametrize(("limit", "value"), [("SAMPLED_DOCUMENTS", 20), ("SAMPLED_FILES", 2)])
def test_a_large_output_is_sampled_and_the_page_says_so(output, monkeypatch, limit, value):
    monkeypatch.setattr(columns, limit, value)
    page = page_of(output)
    for section in ("scores", "domains"):
        said = re.search(r"a sample: (\d+) of the 40 written documents, .* in 2 of the 4 files", page.words(section))
        assert 0 < int(said[1]) < 40


def test_bins_suit_the_values():
    assert bins_of(0.25, 0.25) == {"0.25": 2}
    assert bins_of(1, 3, 3, math.nan, math.inf) == {"1": 1, "2": 0, "3": 2}
    assert list(bins_of(0, 0.3, 1).items())[-1] == ("0.95 to 1", 1)
    assert bins_of(*[1, 2, 3] * 100, 10**6) == {"1": 100, "2": 100, "3 to 1,000,000": 101}
    assert bins_of(math.nan) == {}


@settings(max_examples=60)
@given(st.lists(st.floats() | st.integers(-(2**63), 2**63), min_size=1))
def test_every_finite_value_is_in_one_of_a_few_bins(values):
    found = columns.distribution("x", np.array(values, float), np.zeros(len(values), int), ["web"])
    assert sum(each.documents for each in found.bins) == sum(map(math.isfinite, values)) == len(values) - found.missing
    assert len(found.bins) <= 26
