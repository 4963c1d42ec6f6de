import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok.tools import estimate
from tests.support import make_texts, write_jsonl


@pytest.mark.parametrize("form", ["jsonl", "jsonl.gz", "parquet"])
def test_a_small_sample_foretells_tokens_and_shards(form, run, gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(estimate, "_SAMPLE_SIZE", 3_000_000)
    path = write_jsonl(tmp_path / "a.jsonl", texts := make_texts(25_000))
    if form == "parquet":
        pq.write_table(pa.table({"text": texts}), path := tmp_path / "a.parquet", row_group_size=500)
    elif form == "jsonl.gz":
        (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes(), 1))
    settings = {"block_size": "1MB", "filter": {"min_chars": 200}}
    foretold = beam_tok.plan_run(settings, input=path, tokenizer=gpt2)
    output = run(path, **settings)
    assert foretold.tokens == pytest.approx(output.totals["tokens"], rel=0.3 if "gz" in form else 0.05)
    assert foretold.shards == pytest.approx(len(output.shards()), rel=0.3)


def test_epochs_and_scratch_space_are_foretold_and_a_short_source_is_warned_of(gpt2, tmp_path):
    sources = [
        {"name": name, "path": write_jsonl(tmp_path / f"{name}.jsonl", make_texts(count)), "weight": 1}
        for name, count in (("big", 400), ("small", 40))
    ]
    foretold = beam_tok.plan_run({"sources": sources, "mix": {"tokens": 20_000}}, tokenizer=gpt2)
    assert [source.epochs for source in foretold.sources] == [
        pytest.approx(10_000 / s.tokens) for s in foretold.sources
    ]
    assert foretold.tokens == 20_000
    assert foretold.scratch_size > 40_000
    assert '"small" is too small' in foretold.warnings[0]
