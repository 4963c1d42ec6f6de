import re
from collections import Counter

import fsspec
import pytest

import beam_tok
from tests.support import cli, make_texts, run_job, write_jsonl
from tests.tools.report.pages import HOSTILE_RECORDS, HOSTILE_TEXTS, Page


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("in"), make_texts(80, words=(5, 400))
    return [
        {"name": "web", "path": write_jsonl(folder / "web.jsonl", [*texts, *texts[:7], "a", "b"]), "weight": 3},
        {"name": "books", "path": write_jsonl(folder / "b.jsonl", make_texts(20, 1)), "weight": 1, "max_epochs": 9},
    ]


@pytest.fixture(scope="module")
def output(sources, tmp_path_factory):
    settings = {"dedup": "exact", "filter": {"min_chars": 5}, "mix": {"tokens": 12_000}, "pack": {"seq_len": 512}}
    return run_job(sources, tmp_path_factory.mktemp("reported") / "corpus", **settings)


def report_of(output, *arguments):
    file = output.path / "report.html"
    result = cli("report", output.path, "--to", file, *arguments)
    assert (result.status, result.err) == (0, "")
    return file.read_text(encoding="utf-8")


def test_the_figures_are_those_of_the_shards(output):
    page, documents = Page(report_of(output)), output.documents()
    total = sum(len(document.ids) for document in documents)
    for name in ("web", "books"):
        tokens = sum(len(document.ids) for document in documents if document.source == name)
        assert f"{name} {tokens / total:.1%} {tokens:,} " in page.words("sources")
    assert re.search(r"Read 109 .* too_short [a-z_ ()]+ 2 .* duplicate [a-z ()]+ 7 ", page.words("drops"))
    assert f"Written {len(documents)} " in page.words("drops")
    assert f"{sum(len(text.encode()) for text in output.texts()) / total:.2f} bytes per token" in page.words("header")
    assert f"{1 - total / (512 * len(output.rows())):.1%} padding" in page.words("header")
    assert f"cut {output.totals['documents_cut']} documents" in page.words("packing")
    assert "web 9,000 " in page.words("mix")
    bars = [attributes["title"] for _, attributes in page.elements if attributes.get("class") == "bin"]
    for low, number in Counter(2 ** (len(document.ids).bit_length() - 1) for document in documents).items():
        assert any(bar.startswith(f"{low:,} to {2 * low - 1:,} tokens: {number} document") for bar in bars)


def test_sample_rows_come_from_every_source_and_are_the_same_each_time(output):
    html = report_of(output)
    page, rows = Page(html), output.rows()
    numbers = [int(number) for number in re.findall(r"Row (\d+) of train", page.words("samples"))]
    assert len(set(numbers)) == 4
    assert page.ids == [id for number in numbers for id in rows[number]["doc_ids"]]
    assert {source for number in numbers for source in rows[number]["sources"]} == {"web", "books"}
    assert "<|endoftext|>" in page.words("samples")
    assert html == report_of(output)


def test_no_path_is_shown_and_no_text_on_request(output, sources, gpt2):
    html = report_of(output, "--rows", 0)
    assert not [path for path in (output.path, sources[0]["path"], gpt2) if str(path.parent) in html]
    assert "samples" not in Page(html).text


def test_text_and_ids_stay_text(run, tmp_path):
    records = [*HOSTILE_RECORDS, {"id": "a\x00\u202eb", "text": "bell\x07\r\nnext"}]
    output = run(write_jsonl(tmp_path / "in.jsonl", records), output=tmp_path / "a&amp;b")
    page = Page(report_of(output))
    page.assert_is_inert()
    assert page.pieces == [*HOSTILE_TEXTS, "bell\\x07\\r↵next"]
    assert page.ids == [*(record["id"] for record in HOSTILE_RECORDS), "a\\x00\\u202eb"]
    assert page.words("title") == "a&amp;b: corpus report"


def test_the_page_stays_small_whatever_the_rows_hold(run, tmp_path):
    texts = ["word " * 50_000, *(f"note {n}" for n in range(3000))]
    html = report_of(run(write_jsonl(tmp_path / "in.jsonl", texts), pack={"seq_len": 100_000}))
    assert len(html) < 50_000
    assert "49,782 more tokens" in html
    assert "And 2,977 more document pieces" in html


def test_a_trained_tokenizers_fit_is_shown(run, tmp_path):
    output = run(write_jsonl(tmp_path / "in.jsonl", make_texts(300)), tokenizer={"train": {"vocab_size": 330}})
    fit = output.manifest["tokenizer"]["training"]["data"]
    assert f" {fit['bytes_per_token']:.2f} " in Page(report_of(output)).words("fit")


def test_an_output_of_documents_only(run, sources):
    page = Page(report_of(run(sources[0]["path"], save_documents="only", dedup="exact")))
    assert "Written 82 " in page.words("drops")
    assert not {"samples", "lengths", "packing"} & page.text.keys()


def test_a_report_goes_to_a_url(output):
    beam_tok.write_report(output.path, "memory:///reports/r.html")
    assert fsspec.filesystem("memory").cat("/reports/r.html").decode() == report_of(output)


@pytest.mark.parametrize(
    ("to", "rows", "status", "message"),
    [
        ("manifest.json", 1, 2, "ends in .html"),
        ("train/r.html", 1, 2, "among the data files"),
        ("r.html", 101, 2, "from 0 to 100"),
        ("README.md/r.html", 1, 1, "Can't write"),
    ],
)
def test_a_wrong_request_is_explained(output, to, rows, status, message):
    result = cli("report", output.path, "--to", output.path / to, "--rows", rows)
    assert (result.status, message in result.err) == (status, True)


def test_an_earlier_report_is_replaced(output, tmp_path):
    to = tmp_path / "r.html"
    to.touch()
    assert cli("report", output.path, "--to", to, "--rows", 0).status == 0
    first = to.read_bytes()
    for earlier in (first, first.replace(b"\n", b"\r\n")):
        to.write_bytes(earlier)
        assert (cli("report", output.path, "--to", to).status, to.read_bytes().decode()) == (0, report_of(output))


@pytest.mark.parametrize("where", ["file", "link", "memory"])
def test_a_strangers_page_and_an_edited_report_are_refused_by_name(output, tmp_path, where):
    to = f"memory://{tmp_path}/r.html" if where == "memory" else tmp_path / "r.html"
    if where == "link":
        to.symlink_to(tmp_path / "real.html")
    ours = report_of(output)
    without_record = "".join(line for line in ours.splitlines(keepends=True) if not line.startswith("<!-- beam-tok"))
    for page in ("<!doctype html>\n<p>Made by beam-tok", ours.replace("<h1>", "<h1>Our "), without_record):
        with fsspec.open(str(to), "wb") as file:
            file.write(page.encode())
        result = cli("report", output.path, "--to", to)
        assert (result.status, f"{to} is not a report" in result.err) == (2, True)
        with fsspec.open(str(to)) as file:
            assert file.read().decode() == page


def test_a_link_stays_and_leads_to_no_data_folder(output, tmp_path):
    (tmp_path / "r.html").symlink_to(tmp_path / "real.html")
    (tmp_path / "data").symlink_to(output.path / "train")
    assert cli("report", output.path, "--to", tmp_path / "r.html").status == 0
    assert (tmp_path / "r.html").is_symlink() and (tmp_path / "real.html").stat().st_size
    assert "among the data files" in cli("report", output.path, "--to", tmp_path / "data/r.html").err
