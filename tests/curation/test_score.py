"""The parts of `score` that need no torch. tests/slow/test_score.py runs it with models."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_tok import ConfigError
from beam_tok.curation.kernels.classifier import Batches
from tests.support import write_jsonl


def test_it_names_its_extra(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ConfigError, match='needs the "score" extra'):
        run(write_jsonl(tmp_path / "a.jsonl", ["a text"]), curate=[{"score": {"model": "a/model"}}])


@given(st.lists(st.integers(0, 100), max_size=50), st.sampled_from(["cpu", "cuda"]), st.integers(1, 400))
def test_each_text_with_tokens_is_in_one_batch_that_fits(lengths, device, tokens):
    config = SimpleNamespace(get_text_config=lambda: SimpleNamespace(pad_token_id=0))
    tokenizer = SimpleNamespace(model_input_names=["attention_mask"], padding_side="right")
    lengths = np.array(lengths, np.int64)
    batches = list(Batches(config, tokenizer, device, 100, tokens).cut(lengths))
    assert sorted(row for rows, _ in batches for row in rows) == np.flatnonzero(lengths).tolist()
    for rows, width in batches:
        assert lengths[rows].max() <= width <= 100 and (len(rows) == 1 or len(rows) * width <= tokens)
        assert device == "cuda" or lengths[rows].min() == width
