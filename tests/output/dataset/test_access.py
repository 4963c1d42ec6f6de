import json
import pickle
import random
import shutil
import subprocess
import sys

import fsspec
import numpy as np
import pytest
from click.testing import CliRunner

from beam_tok import ConfigError, RunError, open_dataset
from beam_tok.output.parquet import ROW_COLUMNS
from benchmarks import iterate
from tests.support import GPT2_EOS, Output, reference_ids, write_jsonl

DERIVED = ["labels", "attention_mask", "position_ids", "segment_ids"]
STORED = ["seq_lengths", "doc_ids", "sources", "doc_indices", "doc_offsets", "stars"]


def plain(row):
    return {name: values.tolist() for name, values in row.items()}


def pieces_of(row):
    ids = iter(row["input_ids"])
    return [[next(ids) for _ in range(length)] for length in row["seq_lengths"]]


def derived(row):
    pieces = pieces_of(row)
    padding = len(row["input_ids"]) - sum(row["seq_lengths"])
    return {
        "input_ids": row["input_ids"],
        "labels": [id for piece in pieces for id in [-100, *piece[1:]]] + [-100] * padding,
        "attention_mask": [1 for piece in pieces for _ in piece] + [0] * padding,
        "position_ids": [n for piece in pieces for n in range(len(piece))] + [0] * padding,
        "segment_ids": [n + 1 for n, piece in enumerate(pieces) for _ in piece] + [0] * padding,
    }


def test_rows_are_the_stored_ones_in_any_order(output):
    dataset, rows = open_dataset(output.path, fields=STORED), output.rows()
    assert len(dataset) == len(rows)
    assert [plain(row) for row in dataset] == rows
    for index in random.Random(0).sample(range(-len(rows), len(rows)), 60):
        assert plain(dataset[np.int64(index)]) == rows[index]
    for index in (len(rows), -len(rows) - 1):
        with pytest.raises(IndexError, match=f"there are {len(rows)} rows"):
            dataset[index]


def test_a_row_holds_only_ids_unless_asked_and_is_the_callers_own(made):
    dataset = open_dataset(made("padded").path, "validation")
    row = dataset[0]
    assert list(row) == ["input_ids"] and row["input_ids"].dtype == np.int64
    row["input_ids"][:] = 0
    assert [row["input_ids"].tolist() for row in dataset] == [r["input_ids"] for r in made("padded").rows("validation")]


def test_masks_follow_positions_though_eos_is_also_the_pad(output):
    rows = [plain(row) for row in open_dataset(output.path, fields=DERIVED)]
    assert rows == [derived(row) for row in output.rows()]
    assert any(GPT2_EOS in row["labels"] for row in rows)


def test_shifted_labels_are_the_next_ids(output):
    dataset = open_dataset(output.path, fields=[*DERIVED[1:], "seq_lengths"], shift=True)
    for row, stored in zip(map(plain, dataset), output.rows(), strict=True):
        aligned = derived(stored)
        assert sum(row.pop("seq_lengths")) == sum(row["attention_mask"])
        assert row == {name: values[:-1] for name, values in aligned.items()} | {"labels": aligned["labels"][1:]}


@pytest.mark.parametrize("source", ["web", "books"])
def test_a_source_gives_all_its_tokens_and_no_others(output, source):
    expected = []
    for row in output.rows():
        own = [n for n, name in enumerate(row["sources"]) if name == source]
        ids = [id for n in own for id in pieces_of(row)[n]]
        if output.totals["padding"]:
            ids += [GPT2_EOS] * (64 - len(ids))
        if own:
            kept = {"input_ids": ids} | {name: [row[name][n] for n in own] for name in STORED}
            expected.append(kept | derived(kept))
    assert [plain(row) for row in open_dataset(output.path, source=source, fields=STORED + DERIVED)] == expected


def test_the_shuffled_outputs_do_mix_sources_in_a_row(made):
    for packing in ("shuffled", "ragged"):
        assert any(len(set(row["sources"])) > 1 for row in made(packing).rows())


def test_documents_come_back_whole(output, texts):
    splits = [open_dataset(output.path, split, source="books") for split in output.manifest["splits"]]
    found = [{**each, "input_ids": each["input_ids"].tolist()} for split in splits for each in split.documents()]
    assert sorted(found, key=lambda document: document["stars"]) == [
        {"id": f"books{n}", "source": "books", "stars": n, "input_ids": [*reference_ids(text), GPT2_EOS]}
        for n, text in enumerate(texts["books"])
    ]


def test_a_url_gives_the_same_rows(made):
    output = made("shuffled")
    fsspec.filesystem("memory").put(str(output.path), "/dataset-test", recursive=True)
    assert [plain(row) for row in open_dataset("memory://dataset-test", fields=STORED)] == output.rows()


def test_a_pickle_leaves_decoded_rows_behind(made):
    dataset = open_dataset(made("padded").path)
    size = len(pickle.dumps(dataset))
    rows = [plain(row) for row in dataset]
    assert len(pickle.dumps(dataset)) == size
    assert [plain(row) for row in pickle.loads(pickle.dumps(dataset))] == rows


def test_reading_loads_no_beam(made):
    code = "import sys, beam_tok; next(beam_tok.open_dataset(sys.argv[1]).stream()); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, made("padded").path], text=True).split()
    assert "pyarrow" in modules and not {"apache_beam", "torch", "datasets"} & set(modules)


def test_the_benchmark_counts_the_train_tokens(made):
    printed = CliRunner().invoke(iterate.main, [str(made("padded").path)]).output
    assert json.loads(printed)["tokens"] == made("padded").manifest["splits"]["train"]["tokens"]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"split": "valid"}, 'no split "valid". Did you mean "validation"'),
        ({"source": "book"}, 'no source "book". Did you mean "books"'),
        ({"fields": "label"}, 'no field "label". Did you mean "labels".*stars'),
    ],
)
def test_an_unknown_name_is_refused_with_the_choices(made, choice, message):
    with pytest.raises(ConfigError, match=message):
        open_dataset(made("padded").path, **choice)


def test_outputs_without_train_rows(run, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["Some text."])
    empty = open_dataset(run({"path": path, "to_split": "validation"}).path)
    assert len(empty) == 0 and list(empty.stream(world_size=2)) == [] and list(empty.documents()) == []
    with pytest.raises(ConfigError, match="documents but no tokens"):
        open_dataset(run(path, save_documents="only").path)


@pytest.fixture
def copy(made, tmp_path):
    return Output(shutil.copytree(made("padded").path, tmp_path / "copy"))


def test_a_missing_or_newer_manifest_is_refused(copy):
    (copy.path / "manifest.json").write_text(json.dumps(copy.manifest | {"format_version": 99}))
    with pytest.raises(RunError, match="format_version 99"):
        open_dataset(copy.path)
    (copy.path / "manifest.json").unlink()
    with pytest.raises(RunError, match=r"has no manifest\.json"):
        open_dataset(copy.path)


@pytest.mark.parametrize("problem", ["missing", "damaged"])
def test_a_lost_or_cut_shard_is_named_on_opening_and_on_reading(copy, problem):
    opened_before, shard = open_dataset(copy.path), copy.shards()[-1]
    if problem == "missing":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:-9])
    for read in (lambda: open_dataset(copy.path), lambda: opened_before[-1], lambda: list(opened_before.documents())):
        with pytest.raises(RunError, match=f"{shard.name} is {problem}"):
            read()


def test_a_changed_byte_never_gives_other_rows(copy):
    shard = copy.shards("validation")[0]
    rows = [{name: row[name] for name in ROW_COLUMNS} for row in copy.rows("validation")]
    content, rng, refused = shard.read_bytes(), random.Random(0), 0
    for place in rng.sample(range(len(content)), 150):
        changed = bytearray(content)
        changed[place] ^= 1 << rng.randrange(8)
        shard.write_bytes(changed)
        try:
            assert [plain(row) for row in open_dataset(copy.path, "validation", fields=ROW_COLUMNS)] == rows
        except RunError as error:
            assert f"{shard.name} is damaged" in str(error)
            refused += 1
    assert refused > 50
