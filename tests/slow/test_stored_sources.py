"""Stored stages: saved documents, and a finished output as a source."""

import shlex
from typing import ClassVar

import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok import ConfigError, RunError
from tests.support import make_texts, run_job, tokenizer_folder, write_jsonl
from tests.tools.verify.forging import reseal


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    records = [{"id": n, "text": text, "url": f"u{n}", "source": "crawl"} for n, text in enumerate(make_texts(200))]
    sources = [
        {"name": "web", "path": write_jsonl(folder / "web.jsonl", records), "keep_columns": ["url", "source"]},
        {"name": "wiki", "path": write_jsonl(folder / "wiki.jsonl", make_texts(100, seed=1))},
    ]
    settings = {"shuffle": True, "validation": {"fraction": 0.1}, "pack": {"strategy": "tight", "seq_len": 100}}
    return run_job(sources, folder / "out", save_documents=True, block_size="30kB", **settings)


def contents(output, split="train"):
    return sorted((d.source, d.id, d.ids) for d in output.documents(split))


def test_saved_documents_have_the_common_schema(first):
    rows = pq.read_table(first.path / "documents").to_pylist()
    assert len(rows) == 300
    assert list(rows[0])[-3:] == ["split", "tokens", "times_written"]
    own = {"id": "0", "text": make_texts(1)[0], "source": "web", "url": "u0", "original_source": "crawl"}
    assert dict(list(rows[0].items())[:-3]) == own
    assert (rows[-1]["source"], rows[-1]["url"]) == ("wiki", None)


def test_kept_columns_reach_the_shards_piece_by_piece(first):
    for row in first.rows():
        pieces = zip(row["doc_ids"], row["sources"], strict=True)
        assert row["url"] == [f"u{id}" if source == "web" else None for id, source in pieces]


def test_repacking_keeps_tokens_sources_and_splits_without_a_tokenizer_call(first, tmp_path, monkeypatch):
    monkeypatch.setattr("beam_tok.tokens.encoder.Encoder.encode", None)
    beam_tok.run(input=first.path, output=tmp_path / "again", seq_len=37, overrides=["block_size=10kB"])
    again = type(first)(tmp_path / "again")
    assert {len(row["input_ids"]) for row in again.rows()} == {37}
    assert [contents(again, split) for split in ("train", "validation")] == [
        contents(first),
        contents(first, "validation"),
    ]
    assert again.manifest["tokenizer"] == first.manifest["tokenizer"]


def test_remixing_by_stored_source(first, run):
    sources = [
        {"name": "web", "path": first.path, "subset": "web", "weight": 1, "keep_columns": ["url"]},
        {"name": "wiki", "path": first.path, "subset": "wiki", "weight": 3},
    ]
    output = run(sources, shuffle=True, dedup="exact")
    reports = output.manifest["sources"]
    assert reports["wiki"]["epochs"] == 1
    assert abs(reports["web"]["tokens_reached"] * 3 - reports["wiki"]["tokens_reached"]) < 300
    assert all(document in contents(first) for document in contents(output))
    assert any(url for row in output.rows() for url in row["url"])


def test_stored_tokens_and_text_go_into_one_shuffle(first, run, tmp_path):
    sources = [
        {"name": "old", "path": first.path, "limit": 50},
        write_jsonl(tmp_path / "new.jsonl", make_texts(20, seed=7)),
    ]
    output = run(sources, shuffle=True)
    assert [report["documents_written"] for report in output.manifest["sources"].values()] == [50, 20]


def test_another_tokenizer_is_refused_and_the_saved_text_serves_instead(first, run):
    with pytest.raises(ConfigError, match="was made with a different tokenizer"):
        run(first.path, tokenizer=tokenizer_folder("bert"))
    bert = run(first.path / "documents", tokenizer=tokenizer_folder("bert"))
    assert bert.totals["documents_written"] == 300
    with pytest.raises(ConfigError, match="was made with a different tokenizer"):
        beam_tok.run(
            {"sources": [{"name": "a", "path": first.path}, {"name": "b", "path": bert.path}]},
            output=bert.path.with_name("x"),
        )


def test_documents_only_needs_no_tokenizer_and_is_a_source(run, tmp_path):
    texts = make_texts(40)
    sources = [{"name": name, "path": write_jsonl(tmp_path / f"{name}.jsonl", texts)} for name in ("a", "a-1")]
    sources[1]["path"] = write_jsonl(tmp_path / "b.jsonl", [*texts, "one more", " "])
    manifest = beam_tok.run({"sources": sources, "save_documents": "only", "dedup": "exact"}, output=tmp_path / "docs")
    assert (manifest.tokenizer, manifest.shards, manifest.totals.documents_written) == (None, [], 41)
    assert manifest.totals.dropped == {"duplicate": 40, "empty_text": 1}
    assert not (tmp_path / "docs" / "train").exists()
    output = run(tmp_path / "docs")
    assert output.texts() == [*texts, "one more"]
    assert {name: report["documents_written"] for name, report in output.manifest["sources"].items()} == {
        "a": 40,
        "a-1": 1,
    }


def test_what_needs_text_is_refused(first, run):
    with pytest.raises(ConfigError, match=r"holds tokens, but filter\.min_chars needs text"):
        run(first.path, filter={"min_chars": 5})
    with pytest.raises(ConfigError, match="both a source and the output"):
        run(first.path, output=first.path)
    with pytest.raises(ConfigError, match=r'no source "books".*web, wiki'):
        run({"path": first.path, "subset": "books"})


def test_an_unfinished_or_damaged_output_is_no_source(run, tmp_path):
    output = run(write_jsonl(tmp_path / "a.jsonl", make_texts(5)))
    output.shards()[0].write_bytes(b"damaged")
    with pytest.raises(RunError, match=r"data-00000-000\.parquet is damaged"):
        run(output.path)
    (output.path / "manifest.json").unlink()
    with pytest.raises(RunError, match="its run is not finished"):
        run(output.path)


def test_repacking_names_the_settings_that_it_drops_and_how_to_keep_them(first, tmp_path, caplog):
    beam_tok.run(input=first.path, output=tmp_path / "bare", seq_len=50, workers=1)
    (warning,) = [message for message in caplog.messages if "drops settings" in message]
    assert all(word in warning for word in ("shuffle", "strategy tight"))
    assert "seq_len" not in warning

    caplog.clear()
    flags = shlex.split(warning.partition("add: ")[2])
    beam_tok.run(input=first.path, output=tmp_path / "kept", seq_len=50, workers=1, overrides=flags[1::2])
    kept = type(first)(tmp_path / "kept")
    assert "drops settings" not in caplog.text
    assert (kept.manifest["config"]["shuffle"], kept.manifest["config"]["pack"]["strategy"]) == (True, "tight")
    assert kept.rows()[0].keys() == first.rows()[0].keys()


class Score:
    adds: ClassVar = {"score": "float"}

    def __call__(self, document):
        return {"score": len(document["text"]) / 2}


def columns_of(output):
    documents = beam_tok.open_dataset(output.path).documents()
    return {each.pop("id"): {k: v for k, v in each.items() if k not in ("input_ids", "source")} for each in documents}


def test_kept_and_added_columns_are_carried_over_unless_keep_columns_chooses(run, tmp_path, caplog):
    def source(name, **fields):
        path = write_jsonl(tmp_path / f"{name}.jsonl", [{"id": name, "text": "Some text.", **fields}])
        return {"name": name, "path": path, "keep_columns": list(fields)}

    scoring = {"curate": [f"{__name__}.Score"]}
    scored, other = run(source("a", source="crawl", n=1) | scoring), run(source("b", n=0.5, seen=True))
    assert columns_of(run(scored.path)) == {"a": {"original_source": "crawl", "n": 1, "score": 5.0}}

    joined = run([{"name": "old", "path": [scored.path, other.path]}, source("c", source="wiki") | scoring])
    assert columns_of(joined) == {
        "a": {"original_source": "crawl", "n": 1.0, "score": 5.0, "seen": None},
        "b": {"original_source": None, "n": 0.5, "score": None, "seen": True},
        "c": {"original_source": "wiki", "n": None, "score": 5.0, "seen": None},
    }
    assert beam_tok.verify_output(joined.path, against_source="all").ok

    assert "leaves out" not in caplog.text
    assert columns_of(run({"path": scored.path, "keep_columns": ["n"]})) == {"a": {"n": 1}}
    assert "leaves out the stored columns original_source, score" in caplog.text


@pytest.mark.parametrize("inside", ["", "documents"])
def test_saved_documents_carry_over_their_columns(run, tmp_path, inside):
    def saved(name, **fields):
        path = write_jsonl(tmp_path / f"{name}.jsonl", [{"id": name, "text": "Some text.", **fields}])
        sources = [{"path": path, "keep_columns": list(fields)}]
        beam_tok.run({"sources": sources, "save_documents": "only", **scoring}, output=tmp_path / name)
        return tmp_path / name / inside

    scoring = {"curate": [f"{__name__}.Score"]}
    a, b = saved("a", source="crawl", n=1), saved("b", n=0.5, meta={"seen": True})
    assert columns_of(run({"path": [a, b]})) == {
        "a": {"original_source": "crawl", "n": 1.0, "score": 5.0, "meta": None},
        "b": {"original_source": None, "n": 0.5, "score": 5.0, "meta": '{"seen":true}'},
    }
    assert columns_of(run(a, **scoring)) == {"a": {"original_source": "crawl", "n": 1, "score": 5.0}}
    assert columns_of(run({"path": a, "keep_columns": ["n"]})) == {"a": {"n": 1}}


def test_a_column_that_cannot_be_carried_over_must_be_left_out_on_purpose(run, tmp_path):
    output = run(write_jsonl(tmp_path / "a.jsonl", ["Some text."]))
    (shard,) = output.shards()
    pq.write_table(pq.read_table(shard).append_column("spans", [[[[1, 2]]]]), shard)
    reseal(output, f"train/{shard.name}")
    with pytest.raises(ConfigError, match=r'"spans" .* holds lists or structs.*keep_columns: \[\]'):
        run(output.path)
    assert run({"path": output.path, "keep_columns": []}).documents() == output.documents()


def test_heavy_columns_end_a_block_of_stored_tokens(run, tmp_path):
    records = [{"id": n, "text": f"caption {n}", "html": f"{n}" + "x" * 10_000} for n in range(50)]
    stored = run({"path": write_jsonl(tmp_path / "a.jsonl", records), "keep_columns": ["html"]})
    again = run({"path": stored.path, "keep_columns": ["html"]}, block_size="100kB")
    assert [shard["documents"] for shard in again.manifest["shards"]] == [10] * 5
    assert again.documents() == stored.documents()


def test_heavy_columns_are_spread_over_the_shards_of_a_shuffle(run, tmp_path):
    records = [{"id": n, "text": f"caption {n}", "html": f"{n}" + "x" * 10_000} for n in range(50)]
    source = {"path": write_jsonl(tmp_path / "a.jsonl", records), "keep_columns": ["html"]}
    documents = [shard["documents"] for shard in run(source, block_size="100kB", shuffle=True).manifest["shards"]]
    assert (len(documents), sum(documents)) == (5, 50)
    assert max(documents) <= 12
