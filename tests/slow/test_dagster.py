import runpy
import shutil

import dagster as dg
import datasets
import pytest
import yaml

from beam_tok import ConfigError
from beam_tok.integrations.dagster import corpus_assets
from tests.support import ROOT, Output, make_texts, reference_ids, run_job, tokenizer_folder, write_jsonl

TEXTS = {"web": make_texts(40, 1), "web-1": make_texts(20, 2)}


@pytest.fixture
def materialize(tmp_path, monkeypatch):
    monkeypatch.setenv("DAGSTER_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    with dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}}) as instance:
        yield lambda assets, **options: dg.materialize(list(assets), instance=instance, **options)


@pytest.fixture
def config(tmp_path, gpt2):
    records = [{"key": f"k{n}", "body": text, "source": "crawl", "stars": n} for n, text in enumerate(TEXTS["web"])]
    web = write_jsonl(tmp_path / "in" / "web.jsonl", [*records, records[0] | {"body": "Short"}])
    fields = {"text_field": "body", "id_field": "key", "keep_columns": ["source", "stars"]}
    return {
        "output": str(tmp_path / "out [1]"),
        "sources": [
            {"name": "web", "path": str(web), **fields},
            {"name": "web-1", "path": str(write_jsonl(tmp_path / "in" / "other.jsonl", TEXTS["web-1"]))},
        ],
        "filter": {"min_chars": 10},
        "tokenizer": {"path": str(gpt2), "eos": "<|endoftext|>"},
        "pack": {"seq_len": 64},
    }


def folder(config, stage):
    return Output(ROOT / config["output"] / f"corpus_{stage}")


def metadata(result, asset):
    (made,) = result.asset_materializations_for_node(asset)
    return {name: entry.value for name, entry in made.metadata.items()}


def receiver(asset, split="train"):
    @dg.asset(name=f"{asset}_{split}", ins={"given": dg.AssetIn(asset, metadata={"split": split})})
    def received(given: datasets.Dataset) -> list:
        return given.to_list()

    return received


def test_curate_runs_once_in_the_first_asset(config, materialize, tmp_path):
    (tmp_path / "takedowns.txt").write_text("k3\n")
    config["curate"] = [{"blocklist": {"values": str(tmp_path / "takedowns.txt")}}]
    config["sources"][1] |= {"curate": [], "normalize": {"strip": True}}
    materialize(corpus_assets(config, workers=1))
    documents, tokens = (folder(config, stage).manifest["sources"] for stage in ("documents", "tokens"))
    assert [own["dropped"].get("blocklist_value") for own in documents.values()] == [1, None]
    assert [step["name"] for step in tokens["web"]["steps"]] == ["normalize"]
    assert "blocklist" not in [step["name"] for step in documents["web-1"]["steps"]]
    assert folder(config, "tokens").totals["documents_written"] == 59


def test_corpus_steps_run_in_the_first_asset_and_their_columns_reach_the_tokens(config, materialize, tmp_path):
    top_half = {"percentile": {"column": "stars", "keep_top": 0.5, "into": "rank"}}
    config["sources"][0]["curate"] = [top_half, {"where": ["rank < 0.9"]}]
    config["curate"] = [{"repeated_lines": {"max_documents": 1}}, {"dedup": {"method": "exact"}}]
    config["sources"][1]["to_split"] = "validation"
    materialize(corpus_assets(config, workers=1))
    direct, tokens = run_job(**config | {"output": tmp_path / "direct"}), folder(config, "tokens")
    assert folder(config, "documents").totals["dropped"] == direct.totals["dropped"]
    assert tokens.manifest["sources"]["web"]["documents_read"] == 16
    for split in ("train", "validation"):
        assert tokens.rows(split) == direct.rows(split) != []
    assert all(0.5 <= rank < 0.9 for row in tokens.rows() for rank in row["rank"] if rank is not None)
    assert tokens.rows()[0]["rank"][0] is not None


def test_two_assets_give_the_rows_of_one_run(config, materialize, tmp_path):
    config["validation"] = {"fraction": 0.2}
    readers = [receiver("corpus_documents"), receiver("corpus_tokens"), receiver("corpus_tokens", "validation")]
    result = materialize([*corpus_assets(config, workers=1), *readers])

    direct = run_job(**config | {"output": tmp_path / "direct"})
    for split in ("train", "validation"):
        assert result.output_for_node(f"corpus_tokens_{split}") == direct.rows(split) != []
    documents = {document["id"]: document for document in result.output_for_node("corpus_documents_train")}
    assert len(documents) == 60
    assert documents["k3"] == {
        "id": "k3",
        "text": TEXTS["web"][3],
        "source": "web",
        "original_source": "crawl",
        "stars": 3,
        "split": "train",
        "tokens": None,
        "times_written": 1,
    }

    of_documents, of_tokens = metadata(result, "corpus_documents"), metadata(result, "corpus_tokens")
    assert (of_documents["rows"], of_documents["dropped"]) == (60, direct.totals["dropped"])
    assert (of_tokens["rows"], of_tokens["tokens"]) == (direct.totals["sequences"], direct.totals["tokens"])
    assert of_tokens["tokenizer"] == config["tokenizer"]["path"]
    assert of_tokens["dropped"] == direct.totals["dropped"]


def test_another_tokenizer_needs_no_source(config, materialize, tmp_path):
    assets = corpus_assets(config, workers=1)
    materialize(assets)
    shutil.rmtree(tmp_path / "in")
    choice = {"tokenizer": str(tokenizer_folder("bert")), "seq_len": 32}
    materialize(assets, selection="corpus_tokens", run_config={"ops": {"corpus_tokens": {"config": choice}}})
    tokens = folder(config, "tokens")
    found = [document.ids[1:-1] for document in tokens.documents() if document.source == "web"]
    assert found == [reference_ids(text, "bert") for text in TEXTS["web"]]
    assert {len(row["input_ids"]) for row in tokens.rows()} == {32}


def test_unchanged_work_is_kept_and_a_changed_source_is_read_again(config, materialize, tmp_path):
    def times():
        return {file: file.stat().st_mtime_ns for file in (tmp_path / "out [1]").glob("*/[dt]*/*.parquet")}

    assets = [*corpus_assets(config, workers=1), receiver("corpus_tokens")]
    materialize(assets)
    before = times()
    materialize(assets)
    assert times() == before != {}
    write_jsonl(tmp_path / "in" / "other.jsonl", ["A new text altogether."])
    rows = materialize(assets).output_for_node("corpus_tokens_train")
    assert folder(config, "tokens").manifest["sources"]["web-1"]["documents_written"] == 1
    assert rows == folder(config, "tokens").rows()


def test_failures_say_what_to_do(config, materialize):
    assets = [*corpus_assets(config, workers=1), receiver("corpus_tokens"), receiver("corpus_tokens", "test")]
    with pytest.raises(dg.Failure, match="Materialize corpus_documents first"):
        materialize(assets, selection="corpus_tokens")
    with pytest.raises(dg.Failure, match='no rows in split "test"'):
        materialize(assets, selection="*corpus_tokens_test")
    shard = folder(config, "tokens").shards()[0]
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(dg.Failure, match=f"{shard.name} is damaged"):
        materialize(assets, selection="corpus_tokens_train")


def test_the_example_mixes_by_weight(config, materialize, tmp_path, monkeypatch):
    for source, weight in zip(config["sources"], (1, 3), strict=True):
        source["weight"] = weight
    (tmp_path / "corpus.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.setenv("BEAM_TOK_CONFIG", str(tmp_path / "corpus.yaml"))
    definitions = runpy.run_path(str(ROOT / "pipelines" / "dagster_assets.py"))["defs"]
    shares = metadata(materialize(definitions.assets), "source_shares")["shares"]
    assert shares == pytest.approx({"web": 0.25, "web-1": 0.75}, abs=0.06)


def test_conversations_pairs_and_fim_reach_the_tokens_as_in_one_run(config, materialize, tmp_path):
    talk = [{"role": "user", "content": "Is it late?"}, {"role": "assistant", "content": "It is not."}]
    records = {
        "chat": [{"messages": talk}, {"messages": talk[:1]}],
        "pairs": [{"q": "What is {1}?", "a": "It is a set."}],
        "code": ["def one(): return 1"],
    }
    settings = {
        "chat": {"chat": True},
        "pairs": {"prompt": "Q: {q}", "completion": " {a}"},
        "code": {"fim": {"rate": 1}},
    }
    config["sources"] += [
        {"name": name, "path": str(write_jsonl(tmp_path / f"{name}.jsonl", own)), **settings[name]}
        for name, own in records.items()
    ]
    markers = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>"]
    config["tokenizer"] = {"path": str(tokenizer_folder("smollm2")), "add_tokens": markers}
    config["on_bad_record"] = "skip"
    materialize(corpus_assets(config, workers=1))
    staged, direct = folder(config, "tokens"), run_job(**config | {"output": tmp_path / "direct"})
    by_source = [{tuple(row["sources"]): row for row in output.rows()} for output in (staged, direct)]
    for name in ("chat", "pairs"):
        assert by_source[0][name,] == by_source[1][name,]
        assert len(set(by_source[0][name,]["loss_mask"])) == 2
    assert staged.totals["dropped"]["nothing_to_learn"] == 1
    assert by_source[0]["code",]["input_ids"][0] == by_source[1]["code",]["input_ids"][0] >= 49152


def test_repeat_is_refused_since_the_documents_would_hold_no_copies(config):
    with pytest.raises(ConfigError, match="repeat would have no effect"):
        corpus_assets(config | {"curate": [{"repeat": {"column": "stars", "times": {0: 2}}}]})
