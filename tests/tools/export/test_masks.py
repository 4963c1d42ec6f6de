"""An export carries the loss mask, or refuses."""

import numpy as np
import pytest

import beam_tok
from beam_tok.output.ownership import checksum_of
from tests.masks import masked_documents, run_masked
from tests.support import GPT2_EOS, cli, make_texts, run_job, write_jsonl
from tests.tools.export.readers import files_in, levanter_documents, npy_rows, record_of


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    folder, pack = tmp_path_factory.mktemp("talk"), {"strategy": "best_fit", "seq_len": 128, "tail": "keep"}
    texts = write_jsonl(folder / "talk.jsonl", make_texts(40, words=(3, 40)))
    return run_masked(texts, folder / "out", pack=pack, block_size="3kB")


@pytest.fixture(scope="module")
def blend(talk, tmp_path_factory):
    """Unpacked, with masked and plain documents in each shard."""
    folder = tmp_path_factory.mktemp("blend")
    web = write_jsonl(folder / "web.jsonl", make_texts(20, seed=1))
    sources = [{"name": "talk", "path": talk.path}, {"name": "web", "path": web}]
    return run_job(sources, folder / "out", shuffle=True, block_size="8kB", pack={"strategy": "none", "seq_len": 48})


def of_source(output, source):
    return zip(*((own.ids, mask) for own, mask in masked_documents(output) if own.source == source), strict=True)


def test_megatron_refuses_before_it_touches_anything(talk, tmp_path):
    result = cli("export", talk.path, "--format", "megatron", "--to", tmp_path / "to")
    assert (result.status, (tmp_path / "to").exists()) == (2, False)
    assert "has a loss mask" in result.err and "--format npy or levanter" in result.err
    beam_tok.export(talk.path, format="npy", to=tmp_path / "to")
    before = files_in(tmp_path / "to")
    assert cli("export", talk.path, "--format", "megatron", "--to", tmp_path / "to", "--overwrite").status == 2
    assert files_in(tmp_path / "to") == before


@pytest.mark.parametrize("folder", ["train/talk", ""])
def test_npy_keeps_each_rows_mask_and_has_no_loss_on_padding(talk, tmp_path, folder):
    beam_tok.export(talk.path, format="npy", to=tmp_path, sequences_per_shard=3, flat=not folder)
    for column, path, filler in (("input_ids", folder, GPT2_EOS), ("loss_mask", f"loss_mask/{folder}", False)):
        assert npy_rows(tmp_path / path) == [(row[column] + [filler] * 128)[:128] for row in talk.rows()]
    assert np.load(tmp_path / "loss_mask" / folder / "shard_00000.npy").dtype == bool


def test_npy_lays_masks_end_to_end_with_their_documents(blend, tmp_path):
    result = cli("export", blend.path, "--format", "npy", "--to", tmp_path, "--sequences-per-shard", 5)
    assert "loss_mask/" in result.out
    for source in ("talk", "web"):
        ids, masks = (np.concatenate(each).tolist() for each in of_source(blend, source))
        padding = -len(ids) % 48
        assert np.ravel(npy_rows(tmp_path / "train" / source)).tolist() == ids + [GPT2_EOS] * padding
        assert np.ravel(npy_rows(tmp_path / "loss_mask/train" / source)).tolist() == masks + [False] * padding


def test_levanter_gets_each_documents_mask(blend, tmp_path, small_parts):
    result = cli("export", blend.path, "--format", "levanter", "--to", tmp_path, "--write-batch-size", 3)
    assert "type: chat" in result.err
    for source in ("talk", "web"):
        found = [levanter_documents(tmp_path / "train" / source, field) for field in ("input_ids", "assistant_masks")]
        assert found == list(map(list, of_source(blend, source)))


@pytest.mark.parametrize("format", ["npy", "levanter"])
def test_mask_files_are_recorded_mended_and_replaced(talk, made, tmp_path, format):
    to = tmp_path / "to"
    beam_tok.export(talk.path, format=format, to=to, **({"sequences_per_shard": 3} if format == "npy" else {}))
    whole, record = files_in(to), record_of(to)
    assert record["checksums"] == {path: checksum_of(whole[path]) for path in whole.keys() - {"export.json"}}
    lost, damaged, *_ = (path for path in whole if "mask" in path)
    (to / lost).unlink()
    (to / damaged).write_bytes(b"damaged")
    beam_tok.export(talk.path, format=format, to=to, **({"sequences_per_shard": 3} if format == "npy" else {}))
    (to / f"{damaged}.changed-{checksum_of(b'damaged')[:8]}").unlink()
    assert files_in(to) == whole
    beam_tok.export(made("padded").path, format=format, to=to, overwrite=True)
    assert not list(to.rglob("*mask*")) and "loss_mask" not in record_of(to)["settings"]
