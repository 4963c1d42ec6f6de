"""Memory follows the block and the record limit, not the file."""

import gzip
import os
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_tok.errors import ConfigError, InputError
from tests.sources.reading import jsonl, parquet, plan, put, read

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


HEAVY = [{"id": str(n), "text": f"caption {n}", "html": f"{n}" + "é" * 5000} for n in range(100)]


@pytest.mark.parametrize(
    "settings", [{"keep_columns": "html"}, {"id_field": "html"}, {"filter": {"where": "html != 'x'"}}], ids=str
)
def test_heavy_columns_end_a_block(tmp_path, settings):
    found = read(put(tmp_path / "a.jsonl", jsonl(HEAVY)), limit=100, block_size="100kB", **settings)
    assert found.texts == [record["text"] for record in HEAVY]
    assert max(block.table.nbytes for block in found.blocks) < 120_000


def test_a_column_counts_for_each_row_that_repeats_it(tmp_path, gpt2):
    file = put(tmp_path / "a.jsonl", jsonl([{"text": "word " * 200, "html": "x" * 2000}] * 100))
    settings = {"keep_columns": "html", "limit": 100, "block_size": "100kB", "save_documents": False, "tokenizer": gpt2}
    assert [len(read(file, pack={"seq_len": length}, **settings).blocks[0]) for length in (2048, 32)] == [57, 8]


def test_light_columns_move_no_blocks_end(tmp_path):
    records = [{"text": "a few words", "url": f"https://example.org/{'page/' * 30}{n}", "n": n} for n in range(300)]
    file = put(tmp_path / "a.jsonl", jsonl(records))
    assert list(map(len, read(file, keep_columns=["url", "n"], limit=300, block_size=1100).blocks)) == [100] * 3


def test_the_launch_does_not_gather_heavy_columns(tmp_path, request):
    html = pa.DictionaryArray.from_arrays([0] * 1000, ["x" * MB])
    file = put(tmp_path / "a.parquet", parquet({"text": ["a"] * 1000, "html": html}))
    peak = request.getfixturevalue("peak")
    plan(file, keep_columns="html")
    assert peak() < 60 * MB


@pytest.mark.parametrize("rows", [1000, 5000])
@pytest.mark.parametrize("form", ["parquet", "nested", "typed", "arrow", "views"])
def test_a_repeated_value_is_not_unpacked_for_a_whole_batch(tmp_path, request, form, rows):
    values, picks = ["short", "x" * MB], [0] * 3 + [1] * (rows - 3)
    text = pa.DictionaryArray.from_arrays(picks, values)
    if form == "views":
        views, *data = pa.array(values, pa.string_view()).buffers()[1:]
        picked = b"".join(views.to_pybytes()[16 * pick :][:16] for pick in picks)
        text = pa.Array.from_buffers(pa.string_view(), rows, [None, pa.py_buffer(picked), *data])
    table = pa.table({"text": pa.StructArray.from_arrays([text], ["body"]) if form == "nested" else text})
    if form in ("arrow", "views"):
        with pa.ipc.new_file(file := tmp_path / "a.arrow", table.schema) as writer:
            writer.write_table(table)
    else:
        pq.write_table(table, file := tmp_path / "a.parquet", store_schema=form == "typed")
    peak = request.getfixturevalue("peak")
    draft = plan(file, text_field="text.body" if form == "nested" else "text")
    before = pa.total_allocated_bytes()
    records = draft.plan.reader("data", draft.access).records(draft.units[0])
    next(records)
    assert pa.total_allocated_bytes() - before < 300 * MB
    assert peak() < 60 * MB


@pytest.mark.parametrize(
    ("name", "start", "value", "end"),
    [
        ("a.jsonl", b'{"text": "\\\\", "junk": [', b"[],", b"0]}"),
        ("a.csv", b'text\n"a\nb",', b"ab,", b"c"),
    ],
)
def test_a_record_of_too_many_values_is_refused_unparsed(tmp_path, request, name, start, value, end):
    file = put(tmp_path / name, start + value * 4_100_000 + end)
    peak = request.getfixturevalue("peak")
    with pytest.raises(InputError, match=r"more than 4,000,000 values.*max_record_size"):
        read(file)
    assert peak() < 80 * MB


def test_marks_inside_text_are_no_values(tmp_path):
    text = '\\"' + ",{" * 2_100_000 + "\n" + "," * 4_100_000
    assert read(put(tmp_path / "a.jsonl", jsonl([text]))).texts == [text]
    assert read(put(tmp_path / "a.csv", 'text\n"' + text.replace('"', '""') + '"')).texts == [text]
