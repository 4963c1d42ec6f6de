import shutil

import pytest

import beam_tok
from beam_tok.output.card import curation_notes, dataset_card
from beam_tok.output.folder import CARD, Folder
from beam_tok.output.manifest import SourceReport, StepReport, read_manifest
from beam_tok.output.ownership import RunRecord
from beam_tok.tools.pages.funnel import _merged, funnel
from beam_tok.tools.report.page import unwritten
from tests.sources.crawls import crawl
from tests.support import ROOT, make_texts, run_job, write_jsonl
from tests.tools.report.pages import HOSTILE_RECORDS, HOSTILE_TEXTS, Page

QUESTION = "A baker has twelve trays with nine rolls on each and sells all but five of them before noon on Monday"
TEXTS = make_texts(30, words=(150, 160))


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("curated")
    items = {"sums": QUESTION, "unseen": QUESTION[::-1]}
    against = [{"name": name, "path": str(write_jsonl(folder / f"{name}.jsonl", [q]))} for name, q in items.items()]
    web = [*TEXTS, TEXTS[0], f"{TEXTS[1]} {QUESTION}", *HOSTILE_RECORDS[:2]]
    # The first source has an unrelated document with the survivor's id.
    notes = [{"id": "web-2", "text": make_texts(1, 5, (99, 99))[0]}]
    sources = [
        {"name": "notes", "path": write_jsonl(folder / "notes.jsonl", notes), "curate": []},
        {"name": "web", "path": write_jsonl(folder / "web.jsonl", [*web, f"{TEXTS[2]} Reposted"])},
    ]
    settings = {"filter": {"min_chars": 100}, "curate": [{"decontaminate": {"against": against}}], "dedup": "near"}
    return run_job(sources, folder / "out", mix={"tokens": 3000}, save_dropped=True, save_documents=True, **settings)


def page_of(output, folder, **options):
    beam_tok.write_report(output.path, folder / "r.html", **options)
    return Page((folder / "r.html").read_text(encoding="utf-8"))


def test_the_funnel_follows_the_steps_and_the_mix_is_no_fault(output, tmp_path):
    stages = funnel(read_manifest(Folder.at(output.path)), {})
    assert [(stage.name, stage.left.total()) for stage in stages] == [
        *{"read": 36, "normalize": 36, "filter.min_chars": 34, "decontaminate": 33, "dedup": 31}.items(),
        ("mix", output.totals["documents_written"]),
    ]
    left_out = output.totals["dropped"]["not_in_mix"]
    assert f"13.9% dropped 5 documents; {left_out} more left out" in page_of(output, tmp_path).words("header")


def test_records_without_a_document_are_not_shown_as_dropped(tmp_path):
    (tmp_path / "a.warc").write_bytes(crawl([*TEXTS[:3], "Brief"]))
    source = {"name": "crawl", "path": tmp_path / "a.warc", "extract": "none"}
    output = run_job([source], tmp_path / "out", filter={"min_chars": 500}, save_documents="only")
    words = page_of(output, tmp_path).words("header")
    assert "3 documents 4 read, from 9 records 25.0% dropped 1 document" in words
    manifest = read_manifest(Folder.at(output.path))
    stages = [(stage.name, stage.dropped.total(), stage.finds_no_fault) for stage in funnel(manifest, {})]
    assert [stage for stage in stages if stage[1]] == [
        ("non-document records", 5, True),
        ("filter.min_chars", 1, False),
    ]


def test_a_steps_own_reason_may_look_like_a_readers():
    step = StepReport(name="mine", documents_in=9, documents_out=7, dropped={"http_links": 2})
    source = SourceReport(dropped={"http_links": 2, "http_failed": 3, "not_in_mix": 4}, steps=[step])
    assert unwritten(source) == (2, 4, 3)


@pytest.mark.parametrize("name", ["plain", "mixed"])
def test_the_funnel_of_a_released_output_adds_up(name):
    manifest = read_manifest(Folder.at(ROOT / "tests/released/ead7a89" / name))
    assert funnel(manifest, {})[-1].left == {name: own.documents_written for name, own in manifest.sources.items()}


def test_the_chains_of_sources_are_merged_in_order():
    chains = {"a": ["x", "mix"], "b": ["w", "x", "y", "pack"]}
    assert list(_merged(chains, last=["mix", "pack"])) == [{"b": 0}, {"a": 0, "b": 1}, {"b": 2}, {"a": 1}, {"b": 3}]
    assert len(list(_merged({"a": ["x", "y"], "b": ["y", "x"]}, last=[]))) == 3


def test_examples_survivors_and_benchmarks(output, tmp_path):
    page = page_of(output, tmp_path)
    page.assert_is_inert()
    examples = page.words("examples")
    assert all(
        text in examples for text in (*HOSTILE_TEXTS[:2], "a duplicate of web-0", "overlaps with benchmark item sums-0")
    )
    assert "Reposted web-2 web · kept" in examples
    assert "not_in_mix" not in examples
    assert "sums web 33 1 3.0% unseen web 33 0 0%" in page.words("contamination")
    assert "examples" not in page_of(output, tmp_path, rows=0).text


def test_examples_show_the_measure_and_the_overlap(output, tmp_path):
    assert f"measured {len(HOSTILE_TEXTS[0])}, under min_chars 100" in page_of(output, tmp_path).words("examples")
    assert f'<span class="marked">{QUESTION}</span>' in (tmp_path / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("lost", [".beam_tok", ".beam_tok/*/files"])
def test_examples_do_without_the_plan_and_the_index(output, tmp_path, lost):
    copy = shutil.copytree(output.path, tmp_path / "copy")
    shutil.rmtree(next(copy.glob(lost)))
    beam_tok.write_report(copy, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "overlaps with benchmark item sums-0" in page and f'"marked">{QUESTION}' not in page


def test_the_card_tells_of_lost_text(output):
    manifest = read_manifest(Folder.at(output.path))
    totals = manifest.totals.model_copy(update={"tokens_unknown": 1200, "characters_skipped": 1})
    card = dataset_card(manifest.model_copy(update={"totals": totals}))
    assert "1,200 unknown tokens" in card


def test_the_card_shows_copies_and_is_still_known_as_ours(output, tmp_path):
    card = (output.path / CARD).read_text()
    notes = curation_notes(read_manifest(Folder.at(output.path)))
    assert card.endswith("| web | web | 2 |\n")
    shutil.copy(output.path / "manifest.json", tmp_path)
    edited = card.replace("| web | web | 2 |", "| web | web | 3 |")
    for text, is_ours in ((card, True), (card.removesuffix(notes), True), (edited, False)):
        (tmp_path / CARD).write_text(text)
        assert RunRecord.read(Folder.at(tmp_path)).is_ours(CARD, text.encode()) == is_ours
