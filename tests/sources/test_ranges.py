"""However a file is cut into ranges, each record is read once."""

import io
import json
import re
from codecs import BOM_UTF8
from itertools import pairwise
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_tok.block import File, Span
from beam_tok.config import SourceConfig
from beam_tok.sources.formats import base, json_parser
from beam_tok.sources.formats import json as json_format
from beam_tok.sources.formats import text as separated
from beam_tok.sources.formats.base import BadRecord, Request
from beam_tok.sources.formats.registry import FORMATS
from tests.sources.reading import jsonl, parquet, put, read
from tests.support import make_texts

some = settings(max_examples=60)
texts = st.lists(st.text('aé\u2028"\\{}[],\n ', max_size=12), max_size=8)
cuts = st.lists(st.floats(0, 1), max_size=12)
marks = st.sampled_from([b"", BOM_UTF8])
line_ends = st.sampled_from([b"\n", b"\r\n", b"\n\n"])


def read_in_ranges(format, content, shares, limit=1000, **source):
    file = File("a", "a", len(content), "", format, "none")
    bounds = sorted({0, len(content), *(int(share * len(content)) for share in shares)})
    records = []
    # Small buffers put their seams inside the records.
    with (
        mock.patch.object(base, "_PIECE", 16),
        mock.patch.object(json_format, "_CHUNK", 7),
        mock.patch.object(json_parser, "_CHUNK", 7),
        mock.patch.object(separated, "_CHUNK", 3),
    ):
        for start, end in pairwise(bounds):
            request = Request(Span(file, start, end), SourceConfig(name="a", **source), limit, ("text",), {}, print)
            records += FORMATS[format].read(io.BufferedReader(io.BytesIO(content)), request)
    assert len({position for position, _ in records}) == len(records)
    return [record.reason if isinstance(record, BadRecord) else record["text"] for _, record in records]


@some
@given(texts, cuts, marks, line_ends, st.booleans(), st.sampled_from(["jsonl", "json"]))
def test_json_lines(texts, shares, mark, line_end, is_ended, format):
    content = jsonl(texts).replace(b"\n", line_end)
    assert read_in_ranges(format, mark + (content if is_ended else content.rstrip()), shares) == texts


@some
@given(texts, cuts)
def test_a_line_past_the_limit_is_one_bad_record(texts, shares):
    expected = [text if len(jsonl([text])) <= 20 else "too_large" for text in texts]
    assert read_in_ranges("jsonl", jsonl(texts), shares, limit=20) == expected


@some
@given(texts, cuts, marks, st.sampled_from([None, 1]))
def test_json_array(texts, shares, mark, indent):
    content = json.dumps([{"more": [{text: text}], "text": text} for text in texts], indent=indent, ensure_ascii=False)
    assert read_in_ranges("json", mark + content.encode(), shares) == texts


@settings(max_examples=150)
@given(st.text("aé \n\n\r", max_size=60), cuts, marks)
def test_text_lines_and_paragraphs(text, shares, mark):
    kept = [line if line.strip() else "" for line in re.split(r"\r\n|\r|\n", text)]
    paragraphs = [part.strip("\n") for part in re.split(r"\n{2,}", "\n".join(kept)) if part.strip()]
    assert read_in_ranges("text", mark + text.encode(), shares, document="line") == list(filter(None, kept))
    assert read_in_ranges("text", mark + text.encode(), shares, document="paragraph") == paragraphs


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(["-", "--", "é", "ab", "\n", "\r\n", "\r", " "]), max_size=40).map("".join),
    st.sampled_from(["-", "--", "-é-", "\n\n", "\n-\n", "ab", "-\n"]),
    cuts,
    marks,
)
def test_text_is_cut_at_a_separator_as_split_cuts_it(text, separator, shares, mark):
    pieces = re.sub(r"\r\n?", "\n", text).split(separator)
    expected = [piece.strip("\n") for piece in pieces if piece.strip()]
    assert read_in_ranges("text", mark + text.encode(), shares, separator=separator) == expected


@some
@given(st.lists(st.integers(1, 40), max_size=8), cuts)
def test_a_separated_document_past_the_limit_is_one_bad_record(sizes, shares):
    content = "<s>".join("a" * size for size in sizes).encode()
    expected = ["a" * size if size <= 20 else "too_large" for size in sizes]
    assert read_in_ranges("text", content, shares, limit=20, separator="<s>") == expected


@some
@given(texts, marks, st.sampled_from([None, 1]), st.booleans())
def test_wrapped_json(texts, mark, indent, by_column):
    data = {"n": [-1.5e3] * len(texts), "text": texts} if by_column else [{"text": text} for text in texts]
    content = json.dumps({"a": texts, "b": True, "data": data, "z": {"data": 1}}, indent=indent, ensure_ascii=False)
    assert read_in_ranges("json", mark + content.encode(), [], records="data") == texts


@some
@given(texts, cuts, st.integers(1, 4), st.booleans())
def test_parquet(texts, shares, rows, dictionary):
    content = parquet({"text": ["first", *texts]}, row_group_size=rows, use_dictionary=dictionary)
    assert read_in_ranges("parquet", content, shares) == ["first", *texts]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "a.txt"])
def test_the_plan_cuts_a_large_file_into_units(tmp_path, name):
    texts = make_texts(300)
    content = {"a.parquet": parquet({"text": texts}, row_group_size=20), "a.txt": "\n".join(texts)}
    found = read(put(tmp_path / name, content.get(name, jsonl(texts))), block_size="20kB", document="line")
    assert sum(bool(len(block)) for block in found.blocks if block.key.part == 0) >= 4
    assert (found.texts, found.counts["files"]) == (texts, 1)


def test_small_files_are_grouped_and_a_limit_follows_their_order(tmp_path):
    for number in reversed(range(40)):
        put(tmp_path / f"{number:02}.jsonl", jsonl([f"{number} a", f"{number} b"]))
    assert len(read(tmp_path).draft.units) == 1
    put(tmp_path / "99.jsonl", "never read")
    assert read(tmp_path, limit=3).texts == ["0 a", "0 b", "1 a"]
