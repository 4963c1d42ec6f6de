import io
import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_tok.block import Tokens
from beam_tok.config import PackConfig
from beam_tok.output.parquet import shard_bytes, unpack_documents
from beam_tok.tokens.packing import MIN_PIECE, build_rows, lay_out, reorder_rows
from tests.support import documents_in

PAD = 0
KEEPING_ALL = [(s, t) for s in ("concat", "best_fit", "tight", "none") for t in ("pad", "keep")]
LENGTHS = st.lists(st.integers(1, 40) | st.integers(1, 900), min_size=1, max_size=30)
SEQ_LENS = st.sampled_from([1, 2, 8, 64, 200, 256])


def numbered(lengths):
    """Each id stands once, and the first is the pad id, so padding can't be told by its value."""
    return Tokens.from_lengths(np.arange(sum(lengths), dtype=np.int32), lengths)


def pack(tokens, ranks=None, **settings):
    config = PackConfig(**settings)
    count = len(tokens.lengths)
    labels = pa.table({"id": [f"d{n}" for n in range(count)], "source": ["s"] * count})
    pieces = lay_out(tokens.lengths, config)
    if ranks:
        pieces = reorder_rows(pieces, np.random.default_rng(ranks).permutation(pieces.row.max() + 1))
    return build_rows(tokens, labels, pieces, config, PAD)


def pieces_by_document(rows):
    return Counter(index for row in rows.to_pylist() for index in row["doc_indices"])


def test_ids_of_64_bits_are_packed_like_any_others():
    tokens = numbered([5, 6])
    wide = tokens._replace(ids=tokens.ids.astype(np.int64))
    assert pack(wide, seq_len=4).equals(pack(tokens, seq_len=4))


@pytest.mark.parametrize(("strategy", "tail"), KEEPING_ALL)
@settings(max_examples=40)
@given(lengths=LENGTHS, seq_len=SEQ_LENS, ranks=st.integers(0, 2))
def test_documents_come_back_token_for_token(strategy, tail, lengths, seq_len, ranks):
    tokens = numbered(lengths)
    table = pq.read_table(io.BytesIO(shard_bytes(pack(tokens, ranks, strategy=strategy, seq_len=seq_len, tail=tail))))
    rows = table.to_pylist()
    assert [document.ids for document in documents_in(rows)] == [ids.tolist() for ids in tokens.split()]
    ours = unpack_documents(table)
    assert (ours.tokens.ids.tolist(), ours.tokens.lengths.tolist()) == (tokens.ids.tolist(), lengths)
    assert ours.labels["id"].to_pylist() == [f"d{n}" for n in range(len(lengths))]
    for row in rows:
        used = sum(row["seq_lengths"])
        assert min(row["seq_lengths"]) > 0
        if strategy == "none":
            assert row["seq_lengths"] == [len(row["input_ids"])]
        else:
            assert used <= seq_len
            assert row["input_ids"][used:] == [PAD] * (seq_len - used if tail == "pad" else 0)


@given(lengths=LENGTHS, seq_len=SEQ_LENS)
def test_best_fit_cuts_as_seldom_as_can_be(lengths, seq_len):
    pieces = pieces_by_document(pack(numbered(lengths), strategy="best_fit", seq_len=seq_len))
    assert [pieces[n] for n in range(len(lengths))] == [math.ceil(length / seq_len) for length in lengths]


@given(lengths=LENGTHS, seq_len=st.sampled_from([200, 256, 512]))
def test_tight_cuts_no_document_that_fits_and_needs_no_more_rows(lengths, seq_len):
    tight = pack(numbered(lengths), strategy="tight", seq_len=seq_len)
    pieces = pieces_by_document(tight)
    assert all(pieces[n] == 1 for n, length in enumerate(lengths) if length <= seq_len)
    assert len(tight) <= len(pack(numbered(lengths), strategy="best_fit", seq_len=seq_len))


@given(lengths=st.lists(st.integers(1, 256), min_size=1, max_size=40))
def test_tight_is_best_fit_where_no_document_is_long(lengths):
    assert pack(numbered(lengths), strategy="tight", seq_len=256) == pack(
        numbered(lengths), strategy="best_fit", seq_len=256
    )


def test_tight_fills_the_gaps_that_best_fit_leaves():
    lengths = np.random.default_rng(0).integers(1100, 3900, 3000)

    def padding(strategy):
        rows = lay_out(lengths, PackConfig(strategy=strategy)).row.max() + 1
        return 1 - lengths.sum() / (rows * 2048)

    assert padding("best_fit") > 0.05
    assert padding("tight") < 0.005
    assert np.mean(lay_out(lengths, PackConfig(strategy="tight")).length < MIN_PIECE) < 0.05


def test_best_fit_takes_the_narrowest_gap_that_fits():
    rows = pack(numbered([5, 6, 2, 3]), strategy="best_fit", seq_len=8)
    assert rows["seq_lengths"].to_pylist() == [[5, 3], [6, 2]]


@pytest.mark.parametrize(
    ("total", "tail", "row_lengths"),
    [(5, "pad", [8]), (21, "pad", [8, 8, 8]), (21, "keep", [8, 8, 5]), (21, "drop", [8, 8]), (5, "drop", [])],
)
def test_tails(total, tail, row_lengths):
    rows = pack(numbered([total]), seq_len=8, tail=tail)["input_ids"].to_pylist()
    assert [len(row) for row in rows] == row_lengths
    written = min(total, sum(row_lengths))
    assert [token for row in rows for token in row][:written] == list(range(written))


def test_a_sliced_column_gives_its_own_ids():
    column = numbered([3] * 10).to_arrow().slice(4, 3)
    assert pack(Tokens.from_arrow(column), seq_len=3)["input_ids"].to_pylist() == [
        [12, 13, 14],
        [15, 16, 17],
        [18, 19, 20],
    ]


def test_row_groups_are_capped_by_size_however_long_the_rows():
    file = pq.ParquetFile(io.BytesIO(shard_bytes(pack(numbered([3_000_000]), seq_len=131072))))
    assert file.metadata.num_rows == 23
    assert [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)] == [4] * 5 + [3]
    assert unpack_documents(file.read()).tokens.ids.tolist() == list(range(3_000_000))
