import io
import itertools
import json
import shutil
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import beam_tok
from beam_tok.tools.export.megatron import index_pieces, narrowest_type
from beam_tok.tools.export.origin import in_threads
from tests.support import GPT2_EOS, cli, make_texts, reference_ids, tokenizer_folder, write_jsonl
from tests.tools.export.readers import (
    DOCUMENT_READERS,
    documents_by_folder,
    files_in,
    levanter_documents,
    megatron_documents,
    npy_rows,
    record_of,
)

pytestmark = pytest.mark.usefixtures("small_parts")


def joined(lists):
    return list(itertools.chain.from_iterable(lists))


@pytest.mark.parametrize("format", DOCUMENT_READERS)
@pytest.mark.parametrize("name", ["padded", "dropped", "short", "mixed", "unpacked"])
def test_documents_come_out_whole_by_split_and_source(made, tmp_path, name, format):
    output = made(name)
    done = beam_tok.export(output.path, format=format, to=tmp_path)
    expected = documents_by_folder(output)
    assert len(expected) == 4
    assert {folder: DOCUMENT_READERS[format](tmp_path / folder) for folder in done.folders} == expected
    for folder, documents in expected.items():
        counts = {"sequences": len(documents), "tokens": len(joined(documents)), "padding": 0, "tokens_dropped": 0}
        assert record_of(tmp_path)["folders"][folder] == counts
    assert sorted([*done.files, "export.json"]) == sorted(files_in(tmp_path))


@pytest.mark.parametrize("at_once", [1, 2, 3, 100])
def test_the_index_has_megatrons_bytes(monkeypatch, at_once):
    monkeypatch.setattr("beam_tok.tools.export.megatron.AT_ONCE", at_once)
    header = b"MMIDIDX\x00\x00" + struct.pack("<QBQQ", 1, 8, 2, 3)
    content = b"".join(index_pieces(io.BytesIO(struct.pack("<2i", 3, 2)), 2, "uint16"))
    assert (content, len(content)) == (header + struct.pack("<2i2q3q", 3, 2, 0, 6, 0, 1, 2), 82)


def test_the_type_is_the_narrowest_that_holds_every_id():
    assert list(map(narrowest_type, [256, 257, 65_536, 65_537])) == ["uint8", "uint16", "uint16", "int32"]


def test_a_large_vocabulary_keeps_its_ids(run, tmp_path):
    texts = make_texts(5)
    output = run(write_jsonl(tmp_path / "a.jsonl", texts), tokenizer=tokenizer_folder("xlmr"))
    beam_tok.export(output.path, format="megatron", to=tmp_path / "to")
    documents = megatron_documents(tmp_path / "to/train/data")
    assert documents == [[0, *reference_ids(text, "xlmr"), 2] for text in texts]
    assert max(joined(documents)) > 65_535


def test_an_id_beyond_the_type_is_never_wrapped(made, tmp_path):
    copy = shutil.copytree(made("padded").path, tmp_path / "copy")
    manifest = made("padded").manifest
    manifest["tokenizer"]["vocab_size"] = 256
    (copy / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(beam_tok.RunError, match="holds the id 50256"):
        beam_tok.export(copy, format="megatron", to=tmp_path / "to")


def test_blends_weigh_each_prefix_by_its_tokens(made, tmp_path):
    beam_tok.export(made("padded").path, format="megatron", to=tmp_path)
    words = {
        split: joined((str(f.stat().st_size // 2), str(f)[:-4]) for f in sorted(tmp_path.glob(f"{split}/*/*.bin")))
        for split in ("train", "validation")
    }
    assert len(words["train"]) > 4
    assert (tmp_path / "blend.txt").read_text().split() == words["train"]
    by_split = json.loads((tmp_path / "blend.json").read_text())
    assert by_split == {"train": words["train"], "valid": words["validation"], "test": None}
    assert json.loads((tmp_path / "blend_full_validation.json").read_text()) == by_split | {
        "valid": words["validation"][1::2]
    }


def test_a_path_with_a_space_gets_only_the_blend_that_can_hold_it(made, tmp_path):
    result = cli("export", made("padded").path, "--format", "megatron", "--to", tmp_path / "my data")
    assert (result.status, "--per-split-data-args-path" in result.err) == (0, True)
    assert [file.name for file in (tmp_path / "my data").glob("blend.*")] == ["blend.json"]


def test_a_small_shard_never_makes_a_small_part(made, tmp_path):
    beam_tok.export(made("padded").path, format="megatron", to=tmp_path)
    assert min(file.stat().st_size // 2 for file in tmp_path.glob("train/*/*.bin")) >= 1500
    assert len(list(tmp_path.glob("validation/web/*.bin"))) == 1


def test_a_levanter_split_is_a_cache_of_all_its_sources(made, tmp_path):
    beam_tok.export(made("padded").path, format="levanter", to=tmp_path)
    expected = documents_by_folder(made("padded"))
    documents = levanter_documents(tmp_path / "train")
    assert sorted(documents) == sorted(expected["train/web"] + expected["train/code"])
    statistics = json.loads((tmp_path / "train/.stats.json").read_text())
    assert statistics == {"total_tokens": len(joined(documents)), "total_elements": len(documents)}


@pytest.mark.parametrize("name", ["padded", "dropped", "short", "mixed"])
def test_npy_keeps_the_packed_rows_and_pads_short_ones(made, tmp_path, name):
    output = made(name)
    done = beam_tok.export(output.path, format="npy", to=tmp_path, sequences_per_shard=7)
    expected = {}
    for split in ("train", "validation"):
        for row in output.rows(split):
            expected.setdefault(split if name == "mixed" else f"{split}/{row['sources'][0]}", []).append(row)
    assert done.folders.keys() == expected.keys()
    for folder, rows in expected.items():
        assert npy_rows(tmp_path / folder) == [(row["input_ids"] + [GPT2_EOS] * 48)[:48] for row in rows]
        tokens = sum(sum(row["seq_lengths"]) for row in rows)
        counts = {"sequences": len(rows), "tokens": tokens, "padding": 48 * len(rows) - tokens, "tokens_dropped": 0}
        assert record_of(tmp_path)["folders"][folder] == counts


@pytest.mark.parametrize("name", ["unpacked", "no pad id"])
@pytest.mark.parametrize("rows_in_a_file", [1, 3, 20, 10**9])
def test_npy_joins_documents_where_there_are_no_rows_to_keep(made, tmp_path, name, rows_in_a_file):
    done = beam_tok.export(made(name).path, format="npy", to=tmp_path, sequences_per_shard=rows_in_a_file)
    for folder, documents in documents_by_folder(made(name)).items():
        ids = joined(documents)
        padding, dropped = (-len(ids) % 48, 0) if name == "unpacked" else (0, len(ids) % 48)
        assert joined(npy_rows(tmp_path / folder)) == ids[: len(ids) - dropped] + [GPT2_EOS] * padding
        own = done.folders[folder]
        assert (own.tokens, own.padding, own.tokens_dropped) == (len(ids) - dropped, padding, dropped)
        *full, last = [
            np.load(tmp_path / folder / f"shard_{n:05}.npy") for n in range(-(-own.sequences // rows_in_a_file))
        ]
        assert all(array.shape == (rows_in_a_file, 48) for array in full)
        assert (last.dtype, len(last)) == (np.int32, own.sequences - len(full) * rows_in_a_file)


@pytest.mark.parametrize(
    ("limit", "value", "rows", "fix"), [("MAX_FILE_SIZE", 960, 6, "to 5 or less"), ("MAX_FILES", 10, 1, "or more")]
)
def test_npy_refuses_past_its_limits(made, tmp_path, monkeypatch, limit, value, rows, fix):
    monkeypatch.setattr(f"beam_tok.tools.export.npy.{limit}", value)
    with pytest.raises(beam_tok.ConfigError, match=fix):
        beam_tok.export(made("padded").path, format="npy", to=tmp_path, sequences_per_shard=rows)
    assert not files_in(tmp_path)


@pytest.mark.parametrize(
    ("format", "one", "other"),
    [
        ("megatron", {}, {}),
        ("npy", {"sequences_per_shard": 5}, {"sequences_per_shard": 5}),
        ("levanter", {"write_batch_size": 1}, {"write_batch_size": 7}),
    ],
)
def test_the_bytes_depend_on_neither_workers_nor_batches(made, tmp_path, format, one, other):
    beam_tok.export(made("mixed").path, format=format, to=tmp_path / "to", workers=1, **one)
    first = files_in(tmp_path / "to")
    shutil.rmtree(tmp_path / "to")
    beam_tok.export(made("mixed").path, format=format, to=tmp_path / "to", workers=5, **other)
    assert files_in(tmp_path / "to") == first


@given(count=st.integers(0, 12), workers=st.integers(1, 4))
def test_threads_keep_the_order_and_never_run_far_ahead(count, workers):
    started, results = [], []
    for result in in_threads(lambda item: started.append(item) or item, range(count), workers):
        assert len(started) <= len(results) + workers
        results.append(result)
    assert results == list(range(count))
