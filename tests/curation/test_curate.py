"""The built-in steps, through whole runs."""

import importlib.metadata
import json
import re
import sys
import uuid
from collections import Counter
from pathlib import Path

import fasttext
import fsspec
import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok import BeamTokError, ConfigError
from beam_tok.runners.launch import launch
from tests.curation.rule_texts import prose
from tests.services.hub import hub_server
from tests.support import Output, cli, write_jsonl

QUESTION = "A baker sells twelve rolls each morning and nine each evening, so how many does she sell in a week?"
SPAM = "click buy cheap winner casino free bonus offer".split()
TEXTS = {
    "clean": prose(seed=1),
    "blocked": prose(seed=2),
    "short": "Far too few words.",
    "lorem": f"{prose(seed=3)}\nThen comes lorem ipsum again.",
    "spam": "\n".join(
        f"{line[:-1]} {' '.join(SPAM[n % 5 :][:4])}." for n, line in enumerate(prose(seed=4).split("\n"))
    ),
    "quoting": f"{prose(seed=5)}\n{QUESTION.upper()}",
    "private": f"{prose(seed=6)}\nMenu\nWrite to ann@firm.com or visit the server 93.184.216.34 today.",
    "unwanted": prose(seed=7),
    "copy": f"Home\n{prose(seed=1)}",
}
OWN_STEP = """
class Sign:
    def __init__(self, mark, api_key=None):
        self.mark = mark

    def __call__(self, document):
        return {"drop": "unwanted"} if document["id"] == "unwanted" else {"text": document["text"] + self.mark}
"""
BLOCKLIST = {"blocklist": {"column": "url", "domains": "blocked.txt"}}
DECONTAMINATE = {"decontaminate": {"against": [{"name": "sums", "path": "sums.jsonl", "text_field": "question"}]}}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages = [
        {"id": id, "text": text, "url": f"https://www.{id}.example/", "rank": n}
        for n, (id, text) in enumerate(TEXTS.items())
    ]
    write_jsonl("pages.jsonl", pages)
    write_jsonl("sums.jsonl", [{"id": "sum-7", "question": QUESTION}])
    Path("blocked.txt").write_text("blocked.example\n")
    Path("signing.py").write_text(OWN_STEP)
    yield
    sys.modules.pop("signing", None)


def train_classifier():
    lines = [f"__label__hq {prose(1, n)}\n__label__lq {TEXTS['spam'].splitlines()[n % 12]}\n" for n in range(200)]
    Path("train.txt").write_text("".join(lines))
    fasttext.train_supervised("train.txt", dim=8, epoch=30, lr=0.5, thread=1, verbose=0).save_model("quality.bin")


def saved(output, folder):
    return {row["id"]: row for row in pq.read_table(output.path / folder).to_pylist()}


def test_the_whole_chain_is_counted_saved_and_verified(gpt2, tmp_path):
    train_classifier()
    curate = [
        BLOCKLIST,
        "fineweb",
        {"gopher_quality": {"min_words": 50}},
        {"fasttext": {"model": "quality.bin", "label": "hq", "min": 0.5, "column": "quality"}},
        DECONTAMINATE,
        "pii",
        {"signing.Sign": {"mark": " Signed."}},
    ]
    settings = {"curate": curate, "dedup": "exact", "save_documents": True, "save_dropped": True}
    launched = launch(beam_tok.load_config(settings, input="pages.jsonl", output="out", tokenizer=gpt2), workers=1)
    output = Output(tmp_path / "out")

    steps = output.manifest["sources"]["data"]["steps"]
    assert [(step["name"], step["documents_out"], step["dropped"], step["documents_changed"]) for step in steps] == [
        ("normalize", 9, {}, 0),
        ("blocklist", 8, {"blocklist_domain": 1}, 0),
        ("gopher_repetition", 7, {"gopher_repetition_top_2_gram": 1}, 0),
        ("gopher_quality", 7, {}, 0),
        ("c4", 6, {"c4_lorem_ipsum": 1}, 2),
        ("fineweb_quality", 6, {}, 0),
        ("gopher_quality 2", 6, {}, 0),
        ("fasttext", 5, {"fasttext_below_min": 1}, 0),
        ("decontaminate", 4, {"contaminated_sums": 1}, 0),
        ("pii", 4, {}, 1),
        ("signing.Sign", 3, {"Sign_unwanted": 1}, 3),
        ("dedup", 2, {"duplicate": 1}, 0),
    ]
    assert [step["documents_in"] for step in steps] == [9, *(step["documents_out"] for step in steps[:-1])]
    assert steps[9]["counts"] == {"email": 1, "ipv4": 1}

    masked = f"{prose(seed=6)}\nWrite to email@example.com or visit the server 192.0.2.1 today."
    documents, dropped = saved(output, "documents"), saved(output, "dropped")
    assert [row["text"] for row in documents.values()] == [f"{TEXTS['clean']} Signed.", f"{masked} Signed."]
    assert output.texts() == [row["text"] for row in documents.values()]
    (row,) = output.rows()
    assert row["quality"] == [document["quality"] for document in documents.values()]
    assert min(row["quality"]) > 0.5 > dropped["spam"]["quality"]
    assert Counter(row["reason"] for row in dropped.values()) == output.totals["dropped"]
    assert (dropped["quoting"]["reason_detail"], dropped["lorem"]["text"]) == ("sum-7", TEXTS["lorem"])

    counters = Counter()
    for counter in launched.result.metrics().query()["counters"]:
        counters[counter.key.metric.name] += counter.result
    assert (counters["sketch.pii.email"], counters["sketch.c4.documents_in"]) == (1, 7)
    assert (counters["curate.c4.documents_in"], counters["stages.curated_blocks_reused"]) == (0, 1)
    assert (counters["curate.dedup.dropped_duplicate"], counters["dedup.Link.rows_sent"]) == (1, 1)
    assert counters["tokenize.tokens"] == output.totals["tokens"]

    verified = cli("verify", "out", "--against-source", "all")
    assert (verified.status, verified.err) == (0, "")
    assert "sum-7" in cli("inspect", "out", "--document", "quoting").out


def test_a_sources_own_settings_replace_the_shared_ones(run):
    write_jsonl("a.jsonl", [" ann@firm.com\r\n", "x" * 2000])
    sources = [
        {"name": "shared", "path": "a.jsonl", "limit": 1},
        {"name": "bare", "path": "a.jsonl", "limit": 1, "curate": [], "normalize": {}},
        {"name": "own", "path": "a.jsonl", "curate": ["code"], "normalize": {"line_ends": True}},
    ]
    output = run(sources, curate=["pii"], normalize={"strip": True})
    assert output.texts() == ["email@example.com", " ann@firm.com\r\n", " ann@firm.com\n"]
    assert output.manifest["sources"]["own"]["dropped"] == {"code_long_line": 1}
    assert beam_tok.verify_output(output.path, against_source="all").ok


def test_stored_tokens_take_only_the_steps_that_need_no_text(run, gpt2):
    first = run({"path": "pages.jsonl", "keep_columns": ["url", "rank"]})
    Path("takedowns.txt").write_text("short\n")
    curate = [BLOCKLIST, {"blocklist": {"values": "takedowns.txt"}}]
    second = run(first.path, curate=curate, filter={"where": "rank < 4"}, save_dropped=True)
    assert second.documents() == [document for document in first.documents() if document.id in ("clean", "lorem")]
    assert second.totals["dropped"] == {"where_rank": 5, "blocklist_domain": 1, "blocklist_value": 1}
    assert beam_tok.verify_output(second.path, against_source="all").ok
    for step, message in [
        ("pii", "pii needs text"),
        ({"blocklist": {"values": "takedowns.txt", "column": "x"}}, '"x"'),
    ]:
        with pytest.raises(ConfigError, match=message):
            beam_tok.plan_run({"curate": [step]}, input=first.path)


def test_a_resume_restores_the_steps_files_and_refuses_changed_ones(run):
    curate = [BLOCKLIST, DECONTAMINATE]
    output = run("pages.jsonl", curate=curate)
    digests = output.digests()
    files = {path: path.read_bytes() for path in output.path.glob(".beam_tok/*/files/*/*")}
    assert len(files) > 1
    for path in [*files, *output.shards()]:
        path.write_bytes(path.read_bytes()[::-1] + b"x")
    Path("blocked.txt").write_text("# the same entries\nblocked.example\n")
    assert run("pages.jsonl", curate=curate, output=output.path).digests() == digests
    assert {path: path.read_bytes() for path in files} == files

    for path, old, named in [("blocked.txt", "blocked", "blocked.txt"), ("sums.jsonl", "twelve", "sums")]:
        before = Path(path).read_text()
        Path(path).write_text(before.replace(old, "other"))
        with pytest.raises(ConfigError, match=re.escape(named)):
            run("pages.jsonl", curate=curate, output=output.path)
        Path(path).write_text(before)


def test_a_remote_output_gets_a_hub_benchmark_and_no_secret(gpt2, tmp_path):
    root, store = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
    store.pipe(f"{root}/other.jsonl", json.dumps({"text": TEXTS["unwanted"]}).encode())
    against = [
        {"name": "sums", "dataset": "school/sums", "split": "test", "text_field": "question"},
        {"name": "other", "path": f"{root}/other.jsonl", "storage_options": {"memory": {"token": "hunter2-store"}}},
    ]
    curate = [BLOCKLIST, {"decontaminate": {"against": against}}, {"signing.Sign": {"mark": "!", "api_key": "hunter2"}}]
    with hub_server(tmp_path / "hub") as hub:
        hub.push("school/sums", {"test.jsonl": Path("sums.jsonl").read_bytes()})
        manifest = beam_tok.run(
            {"curate": curate}, input="pages.jsonl", output=f"{root}/out", tokenizer=gpt2, workers=1
        )
        assert beam_tok.verify_output(f"{root}/out", against_source="all").ok
    assert manifest.totals.dropped == {"blocklist_domain": 1, "contaminated_sums": 1, "contaminated_other": 1}
    written = store.cat(f"{root}/out", recursive=True, on_error="omit")
    assert any(path.endswith("/plan.json") for path in written)
    assert [path for path, content in written.items() if b"hunter2" in content] == []
    store.rm(root, recursive=True)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("finweb", 'no step.*"fineweb"'),
        ({"pii": None, "email": False}, "indent settings under the name"),
        ({"pii": ["email"]}, "must be keys and values"),
        ({"c4": {"min_sentence": 3}}, "The step c4: .*min_sentences"),
        ({"fineweb": {"gopher_quality": {"min_words": "many"}}}, r"fineweb: gopher_quality\.min_words is 'many'"),
        ("blocklist", "set one of domains, urls and values"),
        ({"blocklist": {"domains": "absent.txt"}}, "absent.txt, but there is no such file"),
        ({"blocklist": {"domains": "blocked.txt", "column": "link"}}, '"link".*blocklist'),
        ("decontaminate", "against is not set"),
        ({"decontaminate": {"against": [{"name": "sums", "path": "sums.jsonl"}]}}, "sums.jsonl.*text_field"),
        ({"decontaminate": {"against": [{"name": "sums", "path": "absent.jsonl"}]}}, "absent.jsonl"),
        ({"decontaminate": {"against": [{"name": "sums"}]}}, "no path or dataset"),
        ({"fasttext": {"model": "blocked.txt", "label": "hq", "min": 0.5}}, "blocked.txt"),
    ],
)
def test_a_wrong_step_is_named_before_any_work(gpt2, step, message):
    with pytest.raises(BeamTokError, match=message):
        beam_tok.plan_run({"curate": [step]}, input="pages.jsonl", tokenizer=gpt2)


@pytest.mark.parametrize(
    "step", ["fineweb", "code", "pii", DECONTAMINATE, {"fasttext": {"model": "m.bin", "label": "hq", "min": 0.5}}]
)
def test_a_missing_extra_is_named_before_the_first_write(run, monkeypatch, step):
    find = importlib.metadata.Distribution.from_name
    absent = {"numba": "not-installed"}
    monkeypatch.setattr(importlib.metadata.Distribution, "from_name", lambda name: find(absent.get(name, name)))
    with pytest.raises(ConfigError, match=r"\[curate\]"):
        run("pages.jsonl", curate=[step], output="out")
    assert not Path("out").exists()
