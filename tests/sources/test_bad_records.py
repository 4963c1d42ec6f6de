import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_tok.errors import InputError
from tests.sources.reading import arrow, jsonl, parquet, put, read, tar
from tests.support import Output, cli, make_texts

BAD_LINES = [
    (b'{"text": "cut', "invalid_json"),
    (b'{"text": "\\ud800"}', "invalid_json"),
    (b'{"text": "\xff"}', "invalid_utf8"),
    (b'"bare"', "not_an_object"),
    (b'{"body": "b"}', "missing_field"),
    (b'{"text": ["b", 1]}', "wrong_type"),
    (b'{"text": "b", "x": ' + b"[" * 1500 + b"]" * 1500 + b"}", "too_deep"),
    (b'{"text": "' + b"b" * 5000 + b'"}', "too_large"),
]


@pytest.mark.parametrize(("line", "reason"), BAD_LINES, ids=[reason for _, reason in BAD_LINES])
def test_a_bad_line_fails_with_its_number_or_is_listed(tmp_path, line, reason):
    file = put(tmp_path / "a.jsonl", jsonl(["a"]) + b"\n" + line + b"\n" + jsonl(["c"]))
    with pytest.raises(InputError, match=r"a\.jsonl line 3 .*on_bad_record: skip"):
        read(file, max_record_size=4000)
    found = read(file, max_record_size=4000, on_bad_record="skip")
    assert (found.texts, found.counts["documents_read"], found.counts[f"dropped_{reason}"]) == (["a", "c"], 3, 1)
    assert [(bad["file"], bad["byte"], bad["reason"]) for bad in found.bad_records] == [(file.as_posix(), 15, reason)]


def test_items_of_an_array_that_are_no_records_can_be_skipped(tmp_path):
    items = [{"text": "a"}, None, "]", [{"text": "inner"}], -1.5e30, {"text": "b" * 200}, {"text": "c"}]
    found = read(put(tmp_path / "a.json", json.dumps(items)), on_bad_record="skip", max_record_size=100)
    assert (found.texts, found.counts["dropped_not_an_object"], found.counts["dropped_too_large"]) == (["a", "c"], 4, 1)


def test_a_stray_quote_says_how_many_lines_it_took(tmp_path):
    found = read(put(tmp_path / "a.csv", 'id,text\n1,"a\n2,b\n3,"c"\n4,d\n'), on_bad_record="skip")
    assert found.texts == ["d"]
    assert "takes in 3 lines" in found.bad_records[0]["problem"]


@pytest.mark.parametrize("write", [parquet, arrow])
@pytest.mark.parametrize(
    ("text", "reason"), [(b"\xff", "invalid_utf8"), (b"b" * 200, "too_large")], ids=["utf8", "size"]
)
def test_a_bad_row_is_named_by_its_number(tmp_path, write, text, reason):
    file = put(tmp_path / f"a.{write.__name__}", write({"text": pa.array([b"a", text, b"c"]).view(pa.string())}))
    with pytest.raises(InputError, match="row 2 holds"):
        read(file, max_record_size=100)
    found = read(file, max_record_size=100, on_bad_record="skip")
    assert (found.texts, [(bad["row"], bad["reason"]) for bad in found.bad_records]) == (["a", "c"], [(2, reason)])


def run_command(file, output, *settings):
    flags = [word for setting in ("save_documents=only", *settings) for word in ("--set", setting)]
    return cli("run", "--input", file, "--output", output, "--workers", 1, *flags)


def test_records_without_a_document_do_not_dilute_the_share_of_bad_ones(tmp_path):
    members = {"a.jsonl": jsonl(["good"]) + b"{\n" * 3} | {f".hidden/{n}.jsonl": b"{}" for n in range(20)}
    file = put(tmp_path / "a.tar", tar(members))
    too_many = run_command(file, tmp_path / "out", "on_bad_record=skip", "max_bad_share=50%")
    assert (too_many.status, "3 of the 4 records" in too_many.err) == (1, True)
    assert run_command(file, tmp_path / "out", "on_bad_record=skip", "max_bad_share=75%").status == 0
    assert Output(tmp_path / "out").totals["dropped"] == {"invalid_json": 3, "member_hidden": 20}
    preview = cli("preview", "--input", file, "--set", "save_documents=only", "--set", "on_bad_record=skip")
    assert 'skips most of source "data": 3 of 4 records' in preview.err


def test_the_command_stops_at_a_bad_record_and_resumes_when_told_to_skip(tmp_path):
    records = [{"id": "e", "text": ""}, {"id": "b", "text": " \n"}, {"id": "n", "text": None}, {"id": "k", "text": "t"}]
    file = put(tmp_path / "a.jsonl", jsonl(make_texts(200)) + b"{\x1b[31m\n" + jsonl(records))
    output = Output(tmp_path / "out")
    failed = run_command(file, output.path, "block_size=20kB")
    assert (failed.status, "Traceback" in failed.err, (output.path / "manifest.json").exists()) == (1, False, False)
    assert "a.jsonl line 201 is not valid JSON" in failed.err

    too_many = run_command(file, output.path, "block_size=20kB", "on_bad_record=skip", "max_bad_share=0.1%")
    assert (too_many.status, "1 of the 205 records" in too_many.err) == (1, True)

    assert run_command(file, output.path, "block_size=20kB", "on_bad_record=skip").status == 0
    assert output.totals["dropped"] == {"empty_text": 3, "invalid_json": 1}
    assert pq.read_table(output.path / "documents")["id"][-1].as_py() == "k"
    (listing,) = (output.path / "bad_records").iterdir()
    assert json.loads(listing.read_text())["byte"] == file.read_bytes().index(b"{\x1b")


@pytest.mark.parametrize(
    ("name", "content", "status", "message"),
    [
        ("a.jsonl", jsonl([{"body": "b"}]), 2, 'Did you mean "body"?'),
        ("a.jsonl.gz", b"\x1f\x8b\x08", 1, "a.jsonl.gz is cut short"),
        ("a.jsonl", b"junk\n" * 20, 1, "20 of the 20 records"),
    ],
    ids=["field", "file", "share"],
)
def test_exit_statuses(tmp_path, name, content, status, message):
    result = run_command(put(tmp_path / name, content), tmp_path / "out", "on_bad_record=skip")
    assert (result.status, message in result.err, "Traceback" in result.err) == (status, True, False)
