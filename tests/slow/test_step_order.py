"""Corpus steps among document steps, in whole runs."""

import json
import random
from collections import Counter

import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok import ConfigError, RunError
from beam_tok.corpus.percentile import Percentile
from beam_tok.curation.steps.normalize import Normalize
from beam_tok.runners.launch import launch
from tests.support import cli, make_texts, tokenizer_folder, write_jsonl

FOOTER = "All rights reserved."
RECIPE = [
    {"repeated_lines": {"max_documents": 6}},
    {"dedup": {"method": "exact"}},
    {"where": ["score >= 10"]},
    {"percentile": {"column": "score", "keep_top": "50%", "per": "meta.kind", "into": "rank"}},
    {"pii": {"when": ["rank >= 0.75", "meta.kind == a"]}},
]


def records(count=240):
    """Every eighth is a copy of the one before it once the menu is gone, and one holds nothing but the footer."""
    rng, texts, found = random.Random(0), make_texts(count), []
    for n in range(count):
        body = f"{texts[n - (n % 8 == 7)]} Write to ann@firm.com."
        text = FOOTER if n == 20 else f"Menu {n % 3}\n{body}\n\n {FOOTER}"
        found.append({"id": str(n), "text": text, "score": rng.random() * 100, "meta": {"kind": "ab"[n % 3 == 0]}})
    return found


def by_the_recipe(given):
    """The recipe, said plainly. Returns each document's text and rank, by id."""
    holders = Counter(line for each in given for line in {line.strip() for line in each["text"].split("\n")} if line)
    left, seen, result = [], {""}, {}
    for each in given:
        text = "\n".join(line for line in each["text"].split("\n") if holders[line.strip()] <= 6)
        if text not in seen and not seen.add(text) and each["score"] >= 10:
            left.append(each | {"text": text})
    for kind in "ab":
        group = sorted((each for each in left if each["meta"]["kind"] == kind), key=lambda each: each["score"])
        for below, each in list(enumerate(group))[len(group) // 2 :]:
            is_masked = kind == "a" and below / len(group) >= 0.75
            text = each["text"].replace("ann@firm.com", "email@example.com") if is_masked else each["text"]
            result[each["id"]] = text, below / len(group)
    return result


def saved(output, folder="documents"):
    return [row for path in sorted(output.path.glob(f"{folder}/*.parquet")) for row in pq.read_table(path).to_pylist()]


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "in" / "a.jsonl", records())


@pytest.mark.parametrize("block_size", ["2kB", "1MB"])
def test_any_step_may_follow_any_other(run, data, block_size):
    output = run(data, curate=RECIPE, block_size=block_size, save_documents=True, save_dropped=True)
    wanted = by_the_recipe(records())
    assert {row["id"]: (row["text"], row["rank"]) for row in saved(output)} == wanted
    assert output.texts() == [wanted[id][0] for id in sorted(wanted, key=int)]
    steps = output.manifest["sources"]["data"]["steps"]
    assert [step["name"] for step in steps] == ["normalize", "repeated_lines", "dedup", "where", "percentile", "pii"]
    assert steps[1]["dropped"] == {"empty_text": 1} and steps[1]["counts"] == {"lines_removed": 479}
    assert output.totals["dropped"]["duplicate"] == 30 == output.manifest["copies"]["by_source"]["data"]["data"]
    assert {row["duplicate_of"] for row in saved(output, "dropped") if row["id"] == "7"} == {"6"}
    assert cli("verify", output.path, "--against-source", "all").status == 0
    assert "repeated_lines" in cli("report", output.path, "--to", output.path.parent / "r.html").out + (
        output.path.parent / "r.html"
    ).read_text(encoding="utf-8")


def test_a_shared_step_spans_its_sources_and_an_own_step_only_its_source(run, tmp_path):
    sources = [
        {"name": name, "path": write_jsonl(tmp_path / f"{name}.jsonl", [f"{name} {n}\nfooter" for n in range(2)])}
        for name in "abcd"
    ]
    lines = [{"repeated_lines": {"max_documents": 3}}]
    sources[2]["curate"], sources[3]["curate"] = lines, []
    assert ["footer" in text for text in run(sources, curate=lines).texts()] == [False] * 4 + [True] * 4


def test_a_mix_and_a_shuffle_count_the_text_that_the_steps_leave(run, data):
    output = run(data, curate=RECIPE, block_size="4kB", shuffle=True, mix={"tokens": 5000}, validation={"tokens": 800})
    texts = {text for text, _ in by_the_recipe(records()).values()}
    assert set(output.texts()) | set(output.texts("validation")) < texts
    assert output.manifest["sources"]["data"]["tokens_reached"] == pytest.approx(5000, abs=150)


def counters(data, output, **settings):
    config = beam_tok.load_config({"block_size": "8kB", **settings}, input=data, output=output)
    result = launch(beam_tok.load_config(config, tokenizer=tokenizer_folder("gpt2")), workers=1).result
    found = Counter()
    for each in result.metrics().query()["counters"]:
        found[each.key.metric.name] += each.result
    return found


def steps_run(found):
    return {name.split(".")[1]: number for name, number in found.items() if name.endswith(".documents_in")}


def test_no_document_step_runs_twice_and_the_cache_spares_all_before_a_changed_one(data, tmp_path):
    def recipe(share):
        return ["pii", "repeated_lines", {"percentile": {"column": "score", "keep_top": share}}, "code"]

    first = counters(data, tmp_path / "one", curate=recipe(0.5), cache=tmp_path / "cache")
    assert first["sketch.documents_read"] == 240 and not first["read.documents_read"]
    assert steps_run(first) == {"normalize": 240, "pii": 240, "repeated_lines": 240, "percentile": 239, "code": 120}
    assert steps_run(counters(data, tmp_path / "two", curate=recipe(0.5), cache=tmp_path / "cache")) == {}
    third = counters(data, tmp_path / "three", curate=recipe(0.25), cache=tmp_path / "cache")
    assert steps_run(third) == {"percentile": 239, "code": 60} and not third["sketch.documents_read"]


def test_a_cached_block_is_not_used_once_other_files_change_its_verdict(run, tmp_path):
    write_jsonl(tmp_path / "in" / "a.jsonl", ["one\nfooter\n" + "x" * 3000])
    settings = {"curate": [{"repeated_lines": {"max_documents": 1}}], "cache": tmp_path / "cache", "block_size": "2kB"}
    assert "footer" in run(tmp_path / "in", **settings).texts()[0]
    write_jsonl(tmp_path / "in" / "b.jsonl", ["two\nfooter"])
    assert "footer" not in "".join(run(tmp_path / "in", **settings).texts())


def test_a_run_that_stops_in_a_later_corpus_step_resumes_there(run, data, tmp_path, monkeypatch):
    settings, sketch = {"curate": RECIPE, "block_size": "8kB"}, Percentile.sketch

    def failing(self, block, corpus):
        if block.key.unit == 5:
            raise RunError("Stopped.")
        return sketch(self, block, corpus)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="Stopped"):
        patch.setattr(Percentile, "sketch", failing)
        run(data, output=tmp_path / "out", **settings)
    with monkeypatch.context() as patch:
        patch.setattr(Normalize, "load", None)  # no block is read again
        resumed = run(data, output=tmp_path / "out", **settings)
    assert resumed.digests() == run(data, **settings).digests()


def test_a_lost_shard_or_verdict_is_made_again(run, data):
    output = run(data, curate=RECIPE, block_size="8kB")
    digests = output.digests()
    output.shards()[1].unlink()
    next(output.path.glob(".beam_tok/*/decisions/*/repeated_lines/verdicts/*")).write_bytes(b"damaged")
    assert run(data, output=output.path, curate=RECIPE, block_size="8kB").digests() == digests


def test_only_dedup_allows_an_append(run, data):
    recipe = [{"dedup": {"method": "exact"}}, "pii", "dedup"]
    kept, ranked = run(data.parent, curate=recipe), run(data.parent, curate=RECIPE)
    before = len(kept.texts())
    write_jsonl(data.parent / "b.jsonl", [records()[3]["text"].replace("ann@", "bob@"), "A new text."])
    assert run(data.parent, output=kept.path, curate=recipe, append=True).texts()[before:] == ["A new text."]
    with pytest.raises(ConfigError, match="--append is refused: repeated_lines decides over the whole corpus"):
        run(data.parent, output=ranked.path, curate=RECIPE, append=True)


def test_preview_and_plan_follow_the_list(data):
    preview = beam_tok.preview_run({"curate": RECIPE}, input=data)
    assert preview.sources[0].kept == len(by_the_recipe(records()))
    limits = beam_tok.preview_run({"curate": RECIPE}, input=data, documents=50).limits
    assert any(limit.startswith("percentile ranks only the sample") for limit in limits)
    settings = {"curate": [{"percentile": {"column": "score", "keep_top": "10%"}}]}
    estimate = beam_tok.plan_run(settings, input=data, tokenizer=tokenizer_folder("gpt2"))
    assert estimate.sources[0].documents == 24 and estimate.scratch_size > 0


def test_stored_tokens_can_be_ranked_by_a_stored_column(run, data):
    first = run({"path": data, "keep_columns": ["score"]})
    best = sorted(records(), key=lambda each: -each["score"])[:24]
    ranked = run(first.path, curate=[{"percentile": {"column": "score", "keep_top": 0.1}}])
    assert {document.id for document in ranked.documents()} == {each["id"] for each in best}


def test_when_applies_to_each_step_of_a_preset(run, data):
    output = run(data, curate=[{"fineweb": {"when": "meta.kind == b"}}])
    assert {each["id"] for each in records() if each["meta"]["kind"] == "a"} <= {d.id for d in output.documents()}
    assert sum(output.totals["dropped"].values()) > 60


@pytest.mark.parametrize(
    ("source", "curate", "message"),
    [
        ({}, [{"dedup": {"when": ["score > 1"]}}], "dedup compares all documents, so it takes no when"),
        ({}, [{"percentile": {"column": "score"}}], "give keep_top"),
        ({}, [{"percentile": {"column": "scroe", "keep_top": 0.1}}], "scroe"),
        ({}, [{"where": []}], "The step where"),
        ({}, [{"pii": {"when": "score"}}], "write a column, a comparison and a value"),
        ({"prompt": "{id}", "completion": "{text}"}, ["repeated_lines"], "repeated_lines rewrites whole pages"),
    ],
)
def test_a_wrong_step_stops_the_launch(data, tmp_path, source, curate, message):
    config = {"sources": [{"path": str(data), **source}], "curate": curate, "save_documents": "only"}
    (tmp_path / "job.yaml").write_text(json.dumps(config))
    result = cli("run", tmp_path / "job.yaml", "--output", tmp_path / "out")
    assert result.status and message in result.err and not (tmp_path / "out").exists()
