import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_tok.config import PackConfig
from beam_tok.output.parquet import unpack_documents
from beam_tok.tokens.packing import build_rows, lay_out, trim_tail_without_loss
from tests.masks import pairs_of, tokens_of

PAIRS = st.tuples(st.integers(1, 99), st.booleans())
DOCUMENTS = st.lists(st.lists(PAIRS, min_size=1, max_size=30), min_size=1, max_size=8)


@settings(max_examples=40)
@given(st.lists(st.lists(PAIRS, max_size=12), max_size=6), st.integers(0, 12))
def test_loss_is_counted_and_taken_with_its_ids(documents, most):
    tokens = tokens_of(documents)
    counts = tokens.with_loss(np.minimum(tokens.lengths, most)).tolist()
    assert counts == [sum(loss for _, loss in document[:most]) for document in documents]
    assert pairs_of(tokens.take(np.arange(len(documents))[::-1])) == documents[::-1]


@pytest.mark.parametrize("strategy", ["concat", "best_fit", "tight", "none"])
@settings(max_examples=20)
@given(documents=DOCUMENTS, seq_len=st.integers(2, 24), tail=st.sampled_from(["pad", "keep"]))
def test_every_id_keeps_its_loss_and_padding_has_none(strategy, documents, seq_len, tail):
    config, tokens = PackConfig(strategy=strategy, seq_len=seq_len, tail=tail), tokens_of(documents)
    labels = pa.table({name: [name] * len(documents) for name in ("id", "source")})
    rows = build_rows(tokens, labels, lay_out(tokens.lengths, config), config, 0)
    assert sorted(pairs_of(unpack_documents(rows).tokens)) == sorted(documents)
    for row in rows.to_pylist():
        used = sum(row["seq_lengths"])
        assert row["loss_mask"][used:] == [False] * (len(row["input_ids"]) - used)


@settings(max_examples=40)
@given(DOCUMENTS, st.integers(2, 24))
def test_a_dropped_tail_leaves_full_rows_and_no_prompt_without_its_answer(prompts, seq_len):
    documents = [[*prompt, (7, True)] for prompt in prompts]
    tokens = tokens_of(documents)
    pieces = trim_tail_without_loss(lay_out(tokens.lengths, PackConfig(seq_len=seq_len, tail="drop")), tokens)
    assert set(np.bincount(pieces.row, pieces.length).tolist()) <= {seq_len}
    for document, written in zip(documents, np.bincount(pieces.document, pieces.length), strict=False):
        mask = [loss for _, loss in document[: int(written)]]
        assert all(mask) or any(mask[1:])
