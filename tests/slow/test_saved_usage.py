"""The columns of `documents/` that give each document's split, tokens and copies. DuckDB reads them, as users do."""

import shutil
from collections import Counter

import apache_beam as beam
import duckdb
import pytest

import beam_tok
from tests.support import ROOT, Output, cli, make_texts, reference_ids, run_job, tokenizer_folder, write_jsonl

USAGE = ["split", "tokens", "times_written"]
TEXTS = make_texts(60)
HELD_OUT = {"validation": {"fraction": 0.2}}


def query(output, columns, rest=""):
    return duckdb.sql(f"SELECT {columns} FROM '{output.path}/documents/*.parquet' {rest}").fetchall()


def names_in(output):
    return duckdb.sql(f"FROM '{output.path}/documents/*.parquet'").columns


def assert_describes_the_shards(output, split="split", tokens="tokens"):
    in_shards = Counter()
    for name in ("train", "validation"):
        for document in output.documents(name):
            in_shards[name, document.source, document.id] += len(document.ids)
    rows = query(output, f"{split}, source, id, {tokens} * times_written", f"WHERE {split} IS NOT NULL")
    assert sorted(rows) == sorted((*key, number) for key, number in in_shards.items())
    assert query(output, "id", f"WHERE ({split} IS NULL) != (times_written = 0)") == []
    assert beam_tok.verify_output(output.path).ok


@pytest.fixture
def pages(tmp_path):
    records = [{"id": f"p{n}", "text": text, "n": n % 3, "Split": "old", "tokens": n} for n, text in enumerate(TEXTS)]
    return {"name": "web", "path": write_jsonl(tmp_path / "web.jsonl", records), "keep_columns": ["n"]}


@pytest.mark.parametrize(
    "settings",
    [
        {"validation": {"tokens": 500}, "shuffle": True},
        {"mix": {"tokens": 12_000, "max_epochs": 9}, **HELD_OUT},
        {"curate": [{"repeat": {"column": "n", "times": {0: 1, 1: 1.5, 2: 3}}}], **HELD_OUT},
        {"tokenizer": {"max_tokens": 40, "overflow": "split"}, **HELD_OUT},
        {"tokenizer": {"max_tokens": 40}},
    ],
    ids=["shuffle", "epochs", "repeat", "windows", "truncation"],
)
def test_the_columns_add_up_to_the_shards(run, pages, settings):
    assert_describes_the_shards(run(pages, save_documents=True, block_size="5kB", **settings))


@pytest.mark.parametrize("settings", [{"mix": {"tokens": 1000}}, {"tokenizer": {"max_tokens": 60, "overflow": "drop"}}])
def test_a_document_in_no_shard_has_no_split_and_its_whole_length(run, pages, settings):
    output = run(pages, save_documents=True, block_size="1kB", **settings)
    assert_describes_the_shards(output)
    left_out = query(output, "text, tokens", "WHERE split IS NULL")
    assert len(left_out) == sum(output.totals["dropped"].values()) > 0
    assert all(tokens == len(reference_ids(text)) + 1 for text, tokens in left_out)


def test_conversations_count_their_template(run, tmp_path):
    talks = [
        {"id": f"t{n}", "messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}]}
        for n, text in enumerate(TEXTS[:20])
    ]
    source = {"path": write_jsonl(tmp_path / "talks.jsonl", talks), "chat": True}
    assert_describes_the_shards(run(source, tokenizer=tokenizer_folder("smollm2"), save_documents=True, **HELD_OUT))


def test_without_a_tokenizer_the_split_is_that_of_a_later_run(run, pages):
    saved = run(pages, save_documents="only", **HELD_OUT)
    assert query(saved, "DISTINCT tokens, times_written") == [(None, 1)]
    later = run(saved.path, save_documents=True, **HELD_OUT)
    assert names_in(later) == names_in(saved) == ["id", "text", "source", "n", *USAGE]
    assert query(later, "id, split") == query(saved, "id, split")
    assert_describes_the_shards(later)
    assert not set(USAGE) & later.rows()[0].keys()

    train = run(saved.path / "documents", filter={"where": ["split == train"]})
    assert train.documents() == later.documents("train")
    assert query(run(pages, save_documents="only", validation={"tokens": 99}), "DISTINCT split") == [(None,)]


def test_a_kept_column_of_the_same_name_keeps_its_name_and_values(run, pages, caplog):
    first = run(pages | {"keep_columns": ["Split", "tokens"]}, save_documents=True, **HELD_OUT)
    assert 'has beam-tok\'s own as "output_split"' in caplog.text
    for output in (first, run(first.path / "documents", save_documents=True)):
        assert names_in(output)[3:] == ["Split", "tokens", "output_split", "output_tokens", "times_written"]
        assert query(output, "Split, tokens") == [("old", n) for n in range(60)]
        assert_describes_the_shards(output, "output_split", "output_tokens")


def test_tokens_are_unknown_where_a_transform_has_made_two_documents_of_one(pages, tmp_path, gpt2):
    config = {"sources": [pages], "save_documents": True}
    job = beam_tok.prepare(config, output=tmp_path / "out", tokenizer=gpt2)
    with beam.Pipeline(options=beam_tok.pipeline_options(workers=1)) as pipeline:
        blocks = pipeline | beam_tok.ReadDocuments(job) | beam_tok.Normalize(job)
        blocks |= beam.Map(lambda block: block.with_table(block.table.take([0, 0, 1])))
        blocks | beam_tok.Tokenize(job) | beam_tok.Pack(job) | beam_tok.WriteShards(job)
    expected = [("p0", None), ("p0", None), ("p1", len(reference_ids(TEXTS[1])) + 1)]
    assert query(Output(tmp_path / "out"), "id, tokens") == expected


def test_appended_documents_have_the_columns(run, tmp_path):
    write_jsonl(tmp_path / "in/a.jsonl", TEXTS[:30])
    output = run(tmp_path / "in", save_documents=True, **HELD_OUT)
    write_jsonl(tmp_path / "in/b.jsonl", TEXTS[30:])
    assert_describes_the_shards(run_job(tmp_path / "in", output.path, append=True, save_documents=True, **HELD_OUT))


def test_a_takedown_keeps_the_columns_and_a_new_split_of_stored_tokens_leaves_them_out(run, pages, tmp_path):
    old = run(pages, save_documents=True, mix={"tokens": 7000, "max_epochs": 9}, **HELD_OUT)
    (tmp_path / "ids.txt").write_text("p1\np2\n")
    assert cli("takedown", old.path, "--ids", tmp_path / "ids.txt", "--to", tmp_path / "new", "--workers=1").status == 0
    assert len(query(Output(tmp_path / "new"), "id")) == 58
    assert_describes_the_shards(Output(tmp_path / "new"))
    again = run(tmp_path / "new", save_documents=True, validation={"fraction": 0.5})
    assert names_in(again) == ["id", "text", "source", "n"]


def test_the_documents_of_a_released_output_gain_the_columns_in_a_new_run(run, tmp_path):
    old = Output(shutil.copytree(ROOT / "tests/released/5b952bf/mixed", tmp_path / "old"))
    new = run(old.path / "documents", save_documents=True)
    assert names_in(new) == [*names_in(old), *USAGE]
