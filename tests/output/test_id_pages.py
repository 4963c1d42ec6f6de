"""The pages of ids that we write ourselves, read back by three readers that share no code."""

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_tok.block import Tokens
from beam_tok.output.parquet import IGNORED_LABEL, LABELS_FIELD, MASK_FIELD, ROW_GROUP_TOKENS, open_parquet, shard_bytes


def rows_of(ids, lengths):
    tokens = Tokens.from_lengths(np.asarray(ids, np.int32), lengths)
    labels = tokens._replace(ids=np.where(tokens.ids % 3, tokens.ids, np.int32(IGNORED_LABEL)))
    urls = pa.array([[None, f"é{row}"] for row in range(len(lengths))], pa.large_list(pa.large_string()))
    rows = pa.table({"input_ids": tokens.to_arrow(), "url": urls}).add_column(1, LABELS_FIELD, labels.to_arrow())
    return rows.add_column(1, MASK_FIELD, tokens._replace(loss=tokens.ids % 3 > 0).masks_to_arrow())


def assert_same(read, rows):
    assert read.column_names == rows.column_names
    assert all(read[name].cast(rows[name].type).equals(rows[name]) for name in rows.column_names)


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 300_000), min_size=1, max_size=20), min_size=1, max_size=20))
def test_any_rows_come_back(documents):
    rows = rows_of(np.concatenate(documents), list(map(len, documents)))
    assert_same(open_parquet(pa.BufferReader(shard_bytes(rows))).read(), rows)


@pytest.mark.parametrize(
    ("vocabulary", "lengths"),
    [
        pytest.param(1, [1], id="one id"),
        pytest.param(1 << 16, [1, 70_000], id="as many ids as two bytes hold"),
        pytest.param((1 << 16) + 1, [70_000, 1], id="one more"),
        pytest.param(50_257, [3, 2 * ROW_GROUP_TOKENS + 5, 7], id="a row of three pages"),
    ],
)
def test_pyarrow_duckdb_and_polars_read_the_same_rows(tmp_path, vocabulary, lengths):
    rows, path = rows_of(np.arange(sum(lengths)) % vocabulary, lengths), tmp_path / "shard.parquet"
    path.write_bytes(shard_bytes(rows))
    assert_same(pq.read_table(path, page_checksum_verification=True), rows)
    assert_same(pa.table(duckdb.read_parquet(str(path))), rows)
    assert_same(polars.read_parquet(path).to_arrow(), rows)


@pytest.mark.parametrize(
    ("name", "values", "type"),
    [
        ("input_ids", [[1, 2], [3]], None),
        ("input_ids", [[1, 2], [3]], pa.list_(pa.int32())),
        ("input_ids", [[1, 2], [3]], pa.large_list(pa.int64())),
        ("input_ids", [[1, 2], [3]], pa.large_list(pa.uint16())),
        ("input_ids", [[], [3]], pa.large_list(pa.int32())),
        ("input_ids", [[1, 2], []], pa.large_list(pa.int32())),
        ("labels", [[1, None], None], pa.large_list(pa.int32())),
        ("url", [1, -2], pa.int8()),
        ("url", [1, 2], pa.timestamp("ms", "UTC")),
        ("url", [{"input_ids": [1]}, None], None),
    ],
)
def test_columns_that_a_users_pipeline_has_replaced_come_back(name, values, type):
    rows = rows_of([4, 5, 6], [2, 1])
    rows = rows.set_column(rows.column_names.index(name), name, pa.array(values, type))
    assert open_parquet(pa.BufferReader(shard_bytes(rows))).read().to_pydict() == rows.to_pydict()


def test_the_footer_gives_the_place_and_size_of_every_column(monkeypatch):
    monkeypatch.setattr("beam_tok.output.parquet.ROW_GROUP_TOKENS", 100)
    content = shard_bytes(rows_of(np.arange(2000), [50] * 40))
    metadata, end = pq.read_metadata(pa.BufferReader(content)), len(b"PAR1")
    assert metadata.num_row_groups == 20
    for group in map(metadata.row_group, range(20)):
        chunks = list(map(group.column, range(4)))
        assert group.total_byte_size == sum(chunk.total_uncompressed_size for chunk in chunks)
        for chunk in chunks:
            assert (chunk.dictionary_page_offset or chunk.data_page_offset) == end
            end += chunk.total_compressed_size
    assert end + metadata.serialized_size + 8 == len(content)


def test_a_changed_byte_in_a_page_fails_its_checksum():
    content = bytearray(shard_bytes(rows_of(np.arange(2000), [2000])))
    chunk = pq.read_metadata(pa.BufferReader(content)).row_group(0).column(0)
    content[chunk.dictionary_page_offset + chunk.total_compressed_size - 9] ^= 1
    with pytest.raises(OSError, match="checksum"):
        open_parquet(pa.BufferReader(content)).read()
