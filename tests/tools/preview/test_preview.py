import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok.tools.preview import sampling
from tests.curation.language_texts import TEXTS
from tests.support import cli, make_texts, run_job, write_jsonl
from tests.tools.report.pages import HOSTILE_RECORDS, HOSTILE_TEXTS, Page

QUESTION = "A baker has twelve trays with nine rolls on each and sells all but five of them before noon on Monday"
CHINESE = "面包师傅有十二个托盘每个托盘上放着九个小面包他在星期一中午之前卖掉了除五个以外的全部面包请问一共卖出多少"
SETTINGS = {"normalize": {"collapse_whitespace": True}, "filter": {"min_chars": 60, "max_chars": 500}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("in") / "web.jsonl", [*make_texts(60), " ", "two  spaces " * 9])


@pytest.fixture(scope="module")
def output(data, tmp_path_factory):
    return run_job(data, tmp_path_factory.mktemp("run") / "out", **SETTINGS)


def last_stage(folder, records, **settings):
    return beam_tok.preview_run(settings, input=write_jsonl(folder / "a.jsonl", records)).sources[0].stages[-1]


def test_a_small_source_gives_the_counts_of_a_run(data, output):
    (source,) = beam_tok.preview_run(SETTINGS, input=data).sources
    steps = output.manifest["sources"]["data"]["steps"]
    assert [(s.name, s.came, s.dropped, s.changed) for s in source.stages[1:]] == [
        (s["name"], s["documents_in"], s["dropped"], s["documents_changed"]) for s in steps
    ]
    assert (source.kept, source.coverage) == (
        output.totals["documents_written"],
        "62 documents, which is the whole source",
    )


@pytest.mark.parametrize("form", ["jsonl", "parquet", "files", "gz"])
def test_the_sample_comes_from_across_a_source(form, tmp_path, monkeypatch):
    """Only the last quarter is too long, and little of the source is read."""
    for name, value in {
        "_READ_SIZE": 2 * 10**6 if form == "gz" else 200_000,
        "_BLOCK_SIZE": 4000,
        "_SMALLEST_UNIT": 1,
    }.items():
        monkeypatch.setattr(sampling, name, value)
    texts = ["x" * (400 + (n >= 1500)) for n in range(2000)]
    path = tmp_path / "in"
    for n in range(40 if form == "files" else 0):
        write_jsonl(path / f"{n:02}.jsonl", texts[50 * n : 50 * n + 50])
    if form == "parquet":
        pq.write_table(
            pa.table({"text": texts}), path := tmp_path / "a.parquet", 50, use_dictionary=False, compression=None
        )
    elif form != "files":
        path = write_jsonl(tmp_path / "a.jsonl", texts)
    if form == "gz":
        (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    found = beam_tok.preview_run({"filter": {"max_chars": 400}}, input=path, documents=200)
    assert found.sources[0].stages[-1].dropped["too_long"] == pytest.approx(50, abs=20)
    assert ("places across the source" in found.sources[0].coverage) == (form != "gz")
    assert found == beam_tok.preview_run({"filter": {"max_chars": 400}}, input=path, documents=200)


@pytest.mark.parametrize(
    ("settings", "record", "note"),
    [
        ({"filter": {"min_chars": 9}}, "four", "measured 4, under min_chars 9"),
        ({"filter": {"where": "score >= 3"}}, {"text": "a", "score": 2}, "score is 2.0; wanted: >= 3.0"),
        (
            {"filter": {"languages": "en"}},
            "Der Hund läuft jeden Morgen mit uns durch den Wald.",
            "% de; wanted: 80% en",
        ),
        ({"curate": ["gopher_quality"]}, "only three words", "measured 3, under min_words 50"),
        ({"curate": ["gopher_repetition"]}, "a\na\nb", "measured 0.333, over max_dup_lines 0.3"),
        ({"curate": ["fineweb_quality"]}, "no mark", "measured 0, under min_terminal_lines 0.12"),
        ({"curate": ["c4"]}, "This is one sentence.", "measured 1, under min_sentences 5"),
        ({"curate": ["code"]}, "x = 1 " * 200, "measured 1,200, over max_line_length 1,000"),
    ],
)
def test_a_drop_comes_with_its_rule_and_measure(settings, record, note, tmp_path):
    ((example,),) = last_stage(tmp_path, [record], **settings).examples.values()
    assert note in example.note


@pytest.mark.parametrize("quote", [QUESTION.upper().replace(" ", ",  "), CHINESE])
def test_just_the_overlap_with_a_benchmark_is_marked(quote, tmp_path):
    against = {"name": "sums", "path": str(write_jsonl(tmp_path / "sum.jsonl", [QUESTION, CHINESE]))}
    text = " ".join([*make_texts(20), quote, *make_texts(20, 1)])
    stage = last_stage(tmp_path, [text], curate=[{"decontaminate": {"against": [against]}}])
    (example,) = stage.examples["contaminated_sums"]
    assert [part.text for part in example.parts if part.kind == "marked"] == [quote]
    assert example.note == f"overlaps with benchmark item sum-{int(quote == CHINESE)}"


def test_the_terminal_shows_a_difference_and_warns_and_says_what_it_cannot_show(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", ["a", "b", "c", "one  two three", "one two three"])
    settings = ["normalize.collapse_whitespace=true", "filter.min_chars=5", "dedup=exact", "mix.tokens=9"]
    result = cli("preview", "--input", data, "--output", tmp_path / "out", *(f"--set={each}" for each in settings))
    assert (result.status, list(tmp_path.iterdir())) == (0, [data])
    assert 'Warning: filter.min_chars drops most of source "data": 3 of 5' in result.err
    for words in ("[-·-]two", "dedup drops 1 as duplicate (same text", "a duplicate of a-3", "mix is not applied"):
        assert words in result.out


def test_dropping_other_languages_is_warned_of_only_if_nothing_is_left(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [TEXTS["de"], *[TEXTS["en"]] * 4])
    assert not beam_tok.preview_run({"curate": [{"language": {"keep": ["de"]}}]}, input=data).warnings
    assert not beam_tok.preview_run({"filter": {"languages": ["de"]}}, input=data).warnings
    (warning,) = beam_tok.preview_run({"curate": [{"language": {"keep": ["fr"]}}]}, input=data).warnings
    assert warning.startswith('language drops most of source "data": 5 of 5')


def test_no_warning_for_half_but_one_for_steps_that_add_up_and_for_bad_records(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [" ", "a", "long", "longer"])
    assert not beam_tok.preview_run({"filter": {"min_chars": 2}}, input=data).warnings
    data = write_jsonl(data, [" ", " ", "a", "long", "longer"])
    assert "Together" in beam_tok.preview_run({"filter": {"min_chars": 2}}, input=data).warnings[0]
    data.write_text('{"text": "a"}\n{\n{\n')
    assert "skips most" in beam_tok.preview_run({"on_bad_record": "skip"}, input=data).warnings[0]


def test_a_source_of_tokens(output):
    (source,) = beam_tok.preview_run({"filter": {"where": "id != web-3"}}, input=output.path).sources
    assert source.documents == output.totals["documents_written"]
    assert "holds tokens" in source.notes[0]


@pytest.mark.parametrize("command", ["plan", "preview"])
def test_it_works_whatever_the_output_holds(command, data, output, gpt2, tmp_path):
    for name in ("theirs/train/a.parquet", "damaged/.beam_tok/plan.json", "damaged/manifest.json", "file"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{")
    for folder in (output.path, tmp_path / "theirs", tmp_path / "damaged", tmp_path / "file"):
        before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
        result = cli(command, "--input", data, "--output", folder, "--tokenizer", gpt2)
        is_refused = command == "plan" and folder.name != "damaged"
        assert (result.status, "A run would stop with this error" in result.err) == (0, is_refused)
        assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_text_stays_text(tmp_path):
    records = [*HOSTILE_RECORDS, {"id": "\x1b[2J\n", "text": "\x1b]0;title\x07\x9b[bold red]x[/]\u202e{0}"}]
    flags = ["--input", write_jsonl(tmp_path / "a.jsonl", records), "--set", "filter.min_chars=999", "--examples", 9]
    printed = cli("preview", *flags).out
    assert "\\x1b]0;title\\x07\\x9b[bold red]x[/]\\u202e{0}" in printed and '"\\x1b[2J\\n"' in printed
    assert cli("preview", *flags, "--to", tmp_path / "p.html").status == 0
    page = Page((tmp_path / "p.html").read_text(encoding="utf-8"))
    page.assert_is_inert()
    assert all(text in page.text["examples-1"] for text in HOSTILE_TEXTS)
    assert "script" not in cli("preview", *flags, "--examples", 0).out


def test_only_our_own_page_is_replaced_and_it_is_not_read_as_input(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["some text"])
    to = tmp_path / "p.html"
    for _ in range(2):
        result = cli("preview", "--input", tmp_path, "--to", to)
        assert (result.status, "data: 1 document," in result.out) == (0, True)
    for theirs in (to.read_bytes().replace(b"<h1>", b"<h1>Our "), b"<!doctype html>\n<p>Mine", b""):
        to.write_bytes(theirs)
        result = cli("preview", "--input", tmp_path / "a.jsonl", "--to", to)
        assert (result.status, "is not replaced" in result.err, to.read_bytes()) == (2, True, theirs)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--to", "a.jsonl"], "ends in .html"),
        (["--output", "out", "--to", "out/train/p.html"], "among the data files"),
        (["--documents", 0], "from 1 to 100,000"),
        (["--examples", -1], "from 0 to 100"),
    ],
)
def test_a_wrong_request_is_explained(flags, message, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("preview", "--input", data, *flags)
    assert (result.status, message in result.err) == (2, True)
