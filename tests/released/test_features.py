"""Finished outputs with curation, near dedup and loss masks, as a release stored them, open whole.

The tests use public names and the command only. Expected values are read from the stored files with pyarrow.
"""

import json
import shutil
from pathlib import Path

import datasets
import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest

import beam_tok
from tests.released.freeze_features import CONFIGS, ROOT, STREAM, into_memory
from tests.support import Output, cli, documents_in

RELEASES = sorted(Path(__file__).parent.glob("*-features"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    folder = shutil.copytree(request.param, tmp_path / "release")
    into_memory(folder)
    yield folder
    fsspec.filesystem("memory").rm(ROOT, recursive=True)


@pytest.fixture(params=CONFIGS)
def output(request, release):
    return Output(release / request.param)


def labels_of(row):
    mask = row.get("loss_mask", [True] * len(row["input_ids"]))
    return [id if learned else -100 for id, learned in zip(row["input_ids"], mask, strict=True)]


def documents_of(output, split="train"):
    """Return each stored document's id, source, ids and labels, sorted."""
    found = []
    for shard in output.shards(split):
        rows = pq.read_table(shard).to_pylist()
        labelled = documents_in([{**row, "input_ids": labels_of(row)} for row in rows])
        found += [(d.id, d.source, d.ids, own.ids) for d, own in zip(documents_in(rows), labelled, strict=True)]
    return sorted(found)


def inspect(output, *arguments):
    assert cli("inspect", output.path, *arguments).status == 0
    return json.loads(cli("inspect", output.path, *arguments, "--json").out)


def test_open_dataset_gives_every_stored_value(output):
    for split, counts in output.manifest["splits"].items():
        rows = output.rows(split)
        dataset = beam_tok.open_dataset(output.path, split=split, fields=list(rows[0]))
        assert len(dataset) == counts["sequences"]
        assert [{field: list(row[field]) for field in rows[0]} for row in dataset] == rows
        documents = [(each["id"], each["source"], each["input_ids"].tolist()) for each in dataset.documents()]
        assert sorted(documents) == [each[:3] for each in documents_of(output, split)]


@pytest.mark.parametrize("name", ["masked", "mixed"])
def test_a_masked_output_gives_labels_unasked(release, name):
    output = Output(release / name)
    assert output.manifest["format_version"] == 2
    for row, stored in zip(beam_tok.open_dataset(output.path), output.rows(), strict=True):
        expected = np.array(labels_of(stored))
        expected[np.cumsum([0, *stored["seq_lengths"][:-1]])] = -100
        assert row["labels"].tolist() == expected.tolist()


def test_a_stream_gives_each_row_once(output):
    streamed = [row["input_ids"].tolist() for row in beam_tok.open_dataset(output.path).stream(seed=1)]
    assert sorted(streamed) == sorted(row["input_ids"] for row in output.rows())


def test_a_saved_stream_gives_the_rows_that_were_left(release):
    saved = json.loads((release / "stream.json").read_text())
    stream = beam_tok.open_dataset(release / "masked", fields=["labels"]).stream(**STREAM)
    stream.load_state_dict(saved["state"])
    assert [{field: values.tolist() for field, values in row.items()} for row in stream] == saved["rest"]


def test_datasets_loads_every_split(output, tmp_path):
    loaded = datasets.load_dataset(str(output.path), cache_dir=str(tmp_path / "cache"))
    assert {split: rows.to_list() for split, rows in loaded.items()} == {
        split: output.rows(split) for split in output.manifest["splits"]
    }


def test_it_verifies_against_its_source(output):
    result = beam_tok.verify_output(output.path, against_source="all")
    assert (result.problems, result.documents_compared) == ([], output.totals["documents_written"])


def test_verify_finds_a_damaged_shard(output):
    shard = output.shards()[-1]
    shard.write_bytes(shard.read_bytes()[::-1])
    result = cli("verify", output.path)
    assert result.status == 1 and shard.name in result.out + result.err


def test_inspect_shows_the_counts_a_row_and_a_document(output):
    assert output.totals.items() <= inspect(output)["totals"].items()
    row, stored = inspect(output, "--row", -1), output.rows()[-1]
    assert (row["input_ids"], row["loss_mask"]) == (stored["input_ids"], stored.get("loss_mask"))
    document = output.documents()[0]
    assert inspect(output, "--document", document.id)[0]["input_ids"] == document.ids


def test_inspect_finds_dropped_and_rewritten_documents(release):
    output = Output(release / "curated")
    reasons = {"web-5": "blocklist_domain", "web-24": "duplicate", "web-26": "near_duplicate"}
    for id, reason in reasons.items():
        assert inspect(output, "--document", id)[0]["dropped"] == reason
    assert [match["id"] for match in inspect(output, "--grep", "email@example.com")["shown"]] == ["web-3"]


def test_the_report_has_its_tokens_sources_and_reasons(output, tmp_path):
    assert cli("report", output.path, "--to", tmp_path / "report.html").status == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for text in (f"{output.totals['tokens']:,}", *output.manifest["sources"], *output.totals["dropped"]):
        assert text in page


def test_an_export_has_every_token_and_the_mask(output, tmp_path):
    assert cli("export", output.path, "--format", "npy", "--to", tmp_path / "npy").status == 0
    stored = [id for each in documents_of(output) for id in each[3] if id != -100]
    exported = []
    for path in tmp_path.glob("npy/train/**/*.npy"):
        ids, mask = np.load(path), tmp_path / "npy/loss_mask" / path.relative_to(tmp_path / "npy")
        exported += (ids[np.load(mask)] if output.manifest["format_version"] == 2 else ids.ravel()).tolist()
    # Without a mask, padding can't be told from EOS.
    pad = output.manifest["tokenizer"]["pad_id"]
    assert sorted(id for id in exported if id != pad) == sorted(id for id in stored if id != pad)


def test_a_masked_output_is_exported_as_it_was(release):
    def arrays(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.npy")}

    stored = arrays(release / "masked-npy")
    assert {path.parts[0] for path in stored} == {"train", "loss_mask"}
    for folder in (release / "masked-npy", release / "new"):
        beam_tok.export(release / "masked", format="npy", to=folder)
        assert arrays(folder) == stored


def test_its_tokens_are_a_source(output, tmp_path):
    beam_tok.run(input=output.path, output=tmp_path / "again", seq_len=300, workers=1)
    again = Output(tmp_path / "again")
    assert {len(row["input_ids"]) for row in again.rows()} == {300}
    for split in ("train", "validation"):
        assert documents_of(again, split) == documents_of(output, split)
    assert set(output.rows()[0]) <= set(again.rows()[0])


def test_its_saved_conversations_and_pairs_are_a_source(release):
    beam_tok.run(
        input=release / "masked/documents", output=release / "again", tokenizer=release / "tokenizer", workers=1
    )
    old, new = (documents_of(Output(release / name)) for name in ("masked", "again"))
    assert [(id, ids, labels) for id, _, ids, labels in new] == [(id, ids, labels) for id, _, ids, labels in old]


def test_a_command_without_its_chat_setting_is_another_one(release):
    chat, pairs = CONFIGS["masked"]["sources"]
    with pytest.raises(beam_tok.ConfigError, match=r"older release.*sources\.chat\.chat"):
        beam_tok.run({**CONFIGS["masked"], "sources": [{**chat, "chat": None}, pairs]}, output=release / "masked")


def test_the_same_command_changes_nothing(output):
    before = {path: path.stat().st_mtime_ns for path in output.path.rglob("*")}
    beam_tok.run(CONFIGS[output.path.name], output=output.path)
    assert {path: path.stat().st_mtime_ns for path in output.path.rglob("*")} == before
