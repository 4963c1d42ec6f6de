"""The tools follow the list of steps, on a job with several sources and corpus steps."""

import subprocess
import sys

import pytest

import beam_tok
from beam_tok.output.reader import Output
from beam_tok.tools.pages.funnel import funnel
from tests.slow.test_step_order import FOOTER, RECIPE, records
from tests.support import cli, run_job, tokenizer_folder, write_jsonl
from tests.tools.report.pages import Page


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, given = tmp_path_factory.mktemp("steps"), records()
    parts = {"notes": ["a note", "a note", "another"], "web": given[:160], "books": [*given[160:], given[2]]}
    sources = [{"name": name, "path": str(write_jsonl(folder / f"{name}.jsonl", own))} for name, own in parts.items()]
    sources[0]["curate"] = [{"dedup": {"method": "exact"}}]
    return {"sources": sources, "curate": RECIPE, "dedup": "exact", "save_dropped": True}


@pytest.fixture(scope="module")
def output(job, tmp_path_factory):
    settings = {key: value for key, value in job.items() if key != "sources"}
    return run_job(job["sources"], tmp_path_factory.mktemp("run") / "out", **settings)


def test_a_preview_of_all_documents_gives_the_counts_of_a_run(job, output):
    preview = beam_tok.preview_run(job)
    assert output.manifest["copies"]["by_source"]["books"]["web"] == 1
    for source in preview.sources:
        assert [(s.name, s.came, s.dropped, s.changed, s.counts) for s in source.stages[1:]] == [
            (s["name"], s["documents_in"], s["dropped"], s["documents_changed"], s["counts"])
            for s in output.manifest["sources"][source.name]["steps"]
        ]
    assert not any("sample" in limit for limit in preview.limits)


def test_a_preview_shows_removed_lines_and_what_each_corpus_step_misses_in_a_sample(job):
    preview = beam_tok.preview_run(job, documents=50)
    (lines,) = (group for group in preview.sources[1].examples if group.title.startswith("repeated_lines changes"))
    removed = [part.text.strip() for part in lines.examples[0].parts if part.kind == "removed"]
    assert removed[0].startswith("Menu") and removed[1] == FOOTER
    assert [limit.split()[0] for limit in preview.limits[:3]] == ["repeated_lines", "dedup", "percentile"]


def test_a_preview_warns_of_missing_values_but_not_of_the_share_that_was_asked_for(tmp_path):
    settings = {"curate": [{"percentile": {"column": "score", "keep_top": "10%"}}]}
    assert not beam_tok.preview_run(settings, input=write_jsonl(tmp_path / "a.jsonl", records(40))).warnings
    few = write_jsonl(tmp_path / "b.jsonl", [*records(2), *({"text": "no score"} for _ in range(9))])
    assert "9 as percentile_without_score" in beam_tok.preview_run(settings, input=few).warnings[0]


def test_the_funnel_has_one_row_for_each_corpus_step_in_the_list(output):
    stages = funnel(Output.at(output.path).manifest, {})
    shared = [(name, ["web", "books"]) for name in ("repeated_lines", "dedup", "where", "percentile", "pii")]
    assert [(s.name, s.only) for s in stages[1:]] == [("normalize", []), *shared, ("dedup", ["notes"]), ("dedup 2", [])]
    assert stages[-1].left.total() == output.totals["documents_written"]


def test_the_report_and_the_summary_explain_the_steps_reasons(output, tmp_path):
    beam_tok.write_report(output.path, tmp_path / "r.html")
    examples = Page((tmp_path / "r.html").read_text(encoding="utf-8")).words("examples")
    summary = cli("inspect", output.path).out
    for reason in ("where_score (fails score >= 10)", "percentile_score (not in the top 50% of its meta.kind)"):
        assert reason in examples and reason in summary
    assert f"dedup drops {output.totals['dropped']['duplicate']} as duplicate" in examples
    assert "rank is 0." in examples


def test_a_plan_says_which_steps_it_left_out_and_which_saw_only_the_sample(job):
    estimate = beam_tok.plan_run(job, tokenizer=tokenizer_folder("gpt2"))
    assert (estimate.skipped_steps, estimate.sampled_steps) == (["dedup"], ["repeated_lines", "percentile"])


def test_a_plan_tests_a_field_of_pages_after_their_text_is_extracted(tmp_path):
    pages = [{"text": f"<html><body><p>Page {n} has some words.</p></body></html>", "score": n} for n in range(10)]
    source = {"path": str(write_jsonl(tmp_path / "a.jsonl", pages)), "extract": "resiliparse"}
    config = {"sources": [source], "curate": [{"where": ["score >= 7"]}], "save_documents": "only"}
    assert beam_tok.plan_run(config).sources[0].documents == 3


def test_looking_at_an_output_imports_none_of_its_users_code(tmp_path, monkeypatch):
    code = "def long(document):\n    return len(document['text']) > 3\n"
    (tmp_path / "own_rules.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    for key, own in {"curate": ["own_rules.long"], "filter": {"custom": ["own_rules.long"]}}.items():
        data = write_jsonl(tmp_path / "a.jsonl", ["a", "longer"])
        output = run_job(data, tmp_path / key, save_dropped=True, **{key: own})
        assert output.totals["dropped"]
        del sys.modules["own_rules"]
        for command in (["inspect"], ["verify"], ["report", "--to", tmp_path / f"{key}.html"]):
            assert cli(*command, output.path).status == 0
        assert "own_rules" not in sys.modules


def test_looking_at_an_output_imports_no_beam(output, tmp_path):
    program = (
        "import sys, beam_tok; out, page = sys.argv[1:]\n"
        "beam_tok.open_dataset(out)[0]; beam_tok.write_report(out, page)\n"
        "assert beam_tok.verify_output(out, against_source='all').ok and 'apache_beam' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, output.path, tmp_path / "r.html"], check=True)
