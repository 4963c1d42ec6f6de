"""Memory follows the block and the record limit, not the file."""

import gzip
import os
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_tok.errors import ConfigError, InputError
from tests.sources.reading import jsonl, plan, put, read

MB = 10**6


@pytest.fixture
def peak():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


def test_parquet_files_of_10_and_100_row_groups_take_the_same_memory(tmp_path):
    group = pa.table({"text": [os.urandom(10_000).hex() for _ in range(10)]})
    peaks = []
    for groups in (10, 100):
        pq.write_table(pa.concat_tables([group] * groups), tmp_path / "a.parquet", row_group_size=len(group))
        draft = plan(tmp_path / "a.parquet", limit=10**6, block_size=MB // 2)  # a limit makes it one unit
        before = pa.total_allocated_bytes()
        tracemalloc.start()
        blocks = draft.plan.reader("data", draft.access).blocks(draft.units[0])
        peaks.append(max(pa.total_allocated_bytes() - before for _ in blocks) + tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0] < 10 * MB


@pytest.mark.parametrize(
    ("name", "start", "settings"),
    [
        ("a.jsonl", b'{"text": "', {}),
        ("a.json", b'[{"text": "', {}),
        ("a.csv", b'text\n"', {}),
        ("a.txt", b"", {}),
        ("a.txt", b"", {"document": "line"}),
        ("a.txt", b"", {"document": "paragraph"}),
    ],
)
def test_a_10_gb_record_in_a_compressed_file_is_refused_from_its_start(tmp_path, name, start, settings, request):
    # To read on would end at the cut, with another message.
    file = put(tmp_path / f"{name}.gz", gzip.compress(start) + (gzip.compress(b"x" * 10 * MB) * 1000)[:-9])
    peak = request.getfixturevalue("peak")
    with pytest.raises(InputError, match=r"more than 5 MB.*max_record_size"):
        read(file, max_record_size="5MB", **settings)
    assert peak() < 25 * MB


def test_a_json_array_is_streamed(tmp_path, request):
    file = put(tmp_path / "a.json.gz", gzip.compress(b"[" + b",".join([jsonl(["x" * 100_000])] * 400) + b"]", 1))
    peak = request.getfixturevalue("peak")
    draft = plan(file, block_size=MB)
    assert sum(map(len, draft.plan.reader("data", draft.access).blocks(draft.units[0]))) == 400
    assert peak() < 15 * MB


def test_looking_for_a_missing_field_does_not_gather_the_file(tmp_path, request):
    file = put(tmp_path / "a.jsonl.gz", gzip.compress(jsonl([{"body": "x" * MB}]), 1) * 1000)
    peak = request.getfixturevalue("peak")
    with pytest.raises(ConfigError, match='no field "text"'):
        plan(file)
    assert peak() < 50 * MB
