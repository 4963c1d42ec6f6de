"""Runs whose input is small, or one long file, and that still have to use many workers."""

import gzip
import json

import pytest

import beam_tok
from beam_tok.pipeline.plan import draft, model
from tests.support import make_texts


def compressed(path, texts):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode()))
    return path


@pytest.fixture
def tiny_defaults(monkeypatch):
    """Make the default block size 4 to 32 kB."""
    monkeypatch.setattr(model, "DEFAULT_BLOCK_SIZE", 32_000)
    monkeypatch.setattr(model, "_ENOUGH_BLOCKS", 2)
    monkeypatch.setattr(model, "_FEWEST_ROWS", 0)


def test_an_append_to_a_small_output_gets_large_blocks_and_the_old_ones_stay(gpt2, tmp_path, tiny_defaults):
    settings = {"input": tmp_path / "in", "output": tmp_path / "out", "tokenizer": gpt2, "workers": 1}
    compressed(tmp_path / "in/a.jsonl.gz", [f"{n} " + "word " * 400 for n in range(8)])
    before = beam_tok.run(**settings).shards
    compressed(tmp_path / "in/b.jsonl.gz", make_texts(400))
    after = beam_tok.run(**settings, append=True).shards
    assert [shard.documents for shard in before] == [2] * 4
    assert after[:4] == before and after[4].documents > 30
    (tmp_path / "out" / before[1].path).unlink()
    assert beam_tok.run(**settings).shards == after


def test_a_repair_that_changes_the_default_block_size_gives_the_shards_of_a_new_run(
    gpt2, tmp_path, tiny_defaults, monkeypatch
):
    monkeypatch.setattr(draft, "_SAMPLE_SIZE", 100)  # so that a worker finds the bad line, and not the launch
    settings = {"input": tmp_path / "in", "tokenizer": gpt2, "workers": 1}
    compressed(tmp_path / "in/a.jsonl.gz", [f"{n} " + "word " * 400 for n in range(8)])
    broken = compressed(tmp_path / "in/b.jsonl.gz", ["word " * 400] * 50 + [None, 7])
    with pytest.raises(beam_tok.InputError):
        beam_tok.run(**settings, output=tmp_path / "out")
    assert list((tmp_path / "out/train").iterdir())
    compressed(broken, make_texts(400))
    repaired, new = (beam_tok.run(**settings, output=tmp_path / name).shards for name in ("out", "new"))
    assert repaired == new and repaired[0].documents == 8
