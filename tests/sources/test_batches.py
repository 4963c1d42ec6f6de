"""Records that are taken a batch at a time give the blocks that they give one by one."""

import io
import json
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_tok.block import File, Span, Unit
from beam_tok.config import SourceConfig
from beam_tok.sources import reader
from beam_tok.sources.fields import Column
from beam_tok.sources.formats import base
from beam_tok.storage import Storage
from tests.sources.reading import jsonl, parquet, put

COLUMNS = (Column("url", "url", "string"), Column("stars", "meta.stars", "int"), Column("other", None, "float"))
USUAL = st.builds(lambda text: {"text": text, "url": "u", "meta": {"stars": 1}}, st.text("ab é\n", max_size=30))
VALUES = st.sampled_from([None, "", "x", "é" * 200, "\0" * 20, 0, 7, 2**70, 1.5, True, ["a", "b"], {"stars": "3"}])
ODD = st.dictionaries(st.sampled_from(["text", "Text", "id", "ID", "url", "URL ", "meta"]), VALUES)
BROKEN = [b"", b" \r", b"[1]", b'"text"', b'{"text": "\\ud800"}', b'{"text": "a", "n": NaN}', b'{"text": "\xff"}', b"{"]
RECORDS = st.one_of(USUAL, USUAL, USUAL, ODD, st.builds(lambda usual, odd: usual | odd, USUAL, ODD))
LINES = st.lists(st.one_of(RECORDS.map(lambda record: json.dumps(record).encode()), st.sampled_from(BROKEN)))


def both_ways(path, format, block_size, columns=COLUMNS):
    entry = Storage().stat(str(path))
    file = File(entry.path, path.name, entry.size, entry.version, format, "none")
    own = reader.Reader(SourceConfig(name="data", path=str(path)), Storage(), columns, block_size, 2000, True)

    def blocks():
        found = own.blocks(Unit("data", 0, (Span(file),), block_size))
        return [(block.key, block.table.to_pylist(), block.counts, block.side_files) for block in found]

    with mock.patch.object(reader, "documents_of", lambda *_: None):
        singly = blocks()
    return blocks(), singly


@settings(max_examples=150)
@given(LINES, st.sampled_from([40, 10_000]), st.sampled_from([70, 200, 1 << 17]))
def test_json_lines(tmp_path_factory, content, block_size, run):
    path = put(tmp_path_factory.getbasetemp() / "batches/a.jsonl", b"\n".join([b'{"text": "first"}', *content, b""]))
    with mock.patch.object(base, "_RUN", run):
        batched, singly = both_ways(path, "jsonl", block_size)
    assert batched == singly


@pytest.mark.parametrize("block_size", [4, 10_000])
@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"text": ["one", None, ""]},
        {"text": pa.array([b"one", b"\xff", b"two"]).view(pa.string())},
        {"ID": [1, None, 3], "url": ["a", None, "é" * 200]},
        {"id": ["a", "", None], "meta": [{"stars": 1}, None, {"stars": None}]},
        {"id": [1.0, float("nan"), 3.5], "meta": [{"stars": "1"}, {"stars": "many"}, {"stars": ""}]},
        {"url": pa.array([b"one", b"\xff", b"two"]).view(pa.string())},
    ],
    ids=range(7),
)
def test_parquet(tmp_path, columns, block_size):
    path = put(tmp_path / "a.parquet", parquet({"text": ["one", "twö", "three"], **columns}))
    batched, singly = both_ways(path, "parquet", block_size)
    assert batched == singly


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_plain_records_are_not_taken_one_by_one(tmp_path, format):
    texts = [f"text {number}" for number in range(100)]
    path = put(tmp_path / f"a.{format}", jsonl(texts) if format == "jsonl" else parquet({"text": texts}))
    with mock.patch.object(reader.Reader, "_document", autospec=True, side_effect=reader.Reader._document) as single:
        batched, _ = both_ways(path, format, 10_000, ())
    assert [row["text"] for row in batched[0][1]] == texts
    assert single.call_count <= len(texts) + 1  # all for the run that takes them singly, and a file's first line


@given(st.text("a\n\r\ufeff").map(str.encode), st.integers(0, 20), st.integers(0, 40), st.integers(1, 12))
def test_runs_hold_the_lines_of_a_range(content, start, length, limit):
    def stream():
        return io.BufferedReader(io.BytesIO(content), 16)

    found = []
    for offset, run in base.read_runs(stream(), start, start + length, limit):
        for line in run if isinstance(run, list) else [run]:
            found.append((offset, line))
            offset += len(line or b"")
    assert found == list(base.read_lines(stream(), start, start + length, limit))
