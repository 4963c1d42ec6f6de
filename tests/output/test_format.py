import hashlib
import json
import subprocess
import sys

import duckdb
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_tok import RunError
from beam_tok.output.card import dataset_card
from beam_tok.output.folder import Folder
from beam_tok.output.manifest import read_manifest
from tests.support import GPT2_EOS, make_texts, reference_ids, run_job, write_jsonl


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format")
    records = [{"text": text, "score": n / 2} for n, text in enumerate(make_texts(120))]
    sources = [
        {"name": "scored", "path": write_jsonl(folder / "a.jsonl", records), "keep_columns": "score"},
        {"name": "plain", "path": write_jsonl(folder / "b.jsonl", make_texts(50, seed=1))},
    ]
    settings = {"block_size": "15kB", "validation": {"fraction": 0.1}, "pack": {"seq_len": 128}, "save_documents": True}
    return run_job(sources, folder / "out", **settings)


def test_columns_have_the_promised_types(output):
    schema = pq.read_schema(output.shards()[0])
    assert {field.name: field.type.value_type for field in schema} == {
        **{"input_ids": pa.int32(), "seq_lengths": pa.int32(), "doc_ids": pa.string(), "sources": pa.string()},
        **{"doc_indices": pa.int32(), "doc_offsets": pa.int64(), "score": pa.float64()},
    }
    assert all(pa.types.is_list(field.type) for field in schema)


def test_the_manifest_describes_the_files(output):
    for shard in output.manifest["shards"]:
        rows = pq.read_table(output.path / shard["path"]).to_pylist()
        assert shard["digest"] == hashlib.sha256((output.path / shard["path"]).read_bytes()).hexdigest()
        assert (shard["rows"], shard["tokens"]) == (len(rows), sum(sum(row["seq_lengths"]) for row in rows))
    for split, totals in output.manifest["splits"].items():
        assert totals["tokens"] + totals["padding"] == 128 * totals["sequences"] == 128 * len(output.rows(split))
        assert totals["documents_written"] == len(output.documents(split))


def test_pyarrow_duckdb_and_polars_read_the_same_rows(output):
    expected = sorted(row["input_ids"] for row in output.rows())
    pattern = str(output.path / "train" / "*.parquet")
    assert sorted(pq.read_table(output.path / "train")["input_ids"].to_pylist()) == expected
    assert (
        sorted(ids for (ids,) in duckdb.execute("select input_ids from read_parquet(?)", [pattern]).fetchall())
        == expected
    )
    assert sorted(polars.read_parquet(pattern)["input_ids"].to_list()) == expected


def test_datasets_loads_the_folder(output, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    code = (
        "import datasets, json, sys; splits = datasets.load_dataset(sys.argv[1]); "
        "documents = datasets.load_dataset(sys.argv[1], 'documents', split='train'); "
        "print(json.dumps([{name: sorted(split['input_ids']) for name, split in splits.items()}, len(documents)]))"
    )
    printed = subprocess.run([sys.executable, "-c", code, output.path], check=True, capture_output=True).stdout
    expected = {split: sorted(row["input_ids"] for row in output.rows(split)) for split in ("train", "validation")}
    assert json.loads(printed) == [expected, 170]


def test_a_users_text_stays_text_in_the_card(output):
    manifest = read_manifest(Folder.at(output.path))
    named = manifest.tokenizer.model_copy(update={"name": "<img src=x>|[a](b)\n# title"})
    card = dataset_card(manifest.model_copy(update={"tokenizer": named}))
    assert not any(markup in card for markup in ("<img", "[a](b)", "\n# title"))


def test_readers_pass_over_unknown_keys_but_not_a_newer_format_or_a_path_that_leads_out(output, tmp_path):
    def read(**changes):
        (tmp_path / "manifest.json").write_text(json.dumps({**output.manifest, **changes}))
        return read_manifest(Folder.at(tmp_path))

    assert read(later_key=1).totals.documents_written == 170
    with pytest.raises(RunError, match=r"format_version 3.*Upgrade"):
        read(format_version=3)
    with pytest.raises(RunError, match="leads out of the folder"):
        read(shards=[{**output.manifest["shards"][0], "path": "../x.parquet"}])


def test_a_dropped_tail_is_counted(run, tmp_path):
    texts = [" ".join(["word"] * 17), "a b", "c"]  # 18, 3 and 2 tokens
    output = run(write_jsonl(tmp_path / "a.jsonl", texts), pack={"seq_len": 8, "tail": "drop"})
    assert [document.ids for document in output.documents()] == [reference_ids(texts[0])[:16]]
    totals = output.totals
    assert (totals["tokens"], totals["tokens_dropped"], totals["padding"], totals["dropped"]) == (16, 7, 0, {"tail": 2})
    with pytest.raises(RunError, match=r"lower pack\.seq_len or set pack\.tail: pad"):
        run(tmp_path / "a.jsonl", pack={"tail": "drop"})


def test_a_document_larger_than_a_block_is_one_shard(run, tmp_path):
    texts = ["small", " ".join(make_texts(300)), "small again"]
    output = run(write_jsonl(tmp_path / "a.jsonl", texts), block_size="5kB", pack={"seq_len": 131072})
    assert [document.ids for document in output.documents()] == [[*reference_ids(text), GPT2_EOS] for text in texts]
    assert [shard["rows"] for shard in output.manifest["shards"]] == [1, 1, 1]
