import functools
import http.server
import json
import threading
import unicodedata

import fsspec
import pytest

from tests.support import GPT2_EOS, cli, make_texts, reference_ids, run_job, write_jsonl

HOSTILE = "\x1b[2J\x1b]0;title\x07 a\rb \x9b31m \x7f \u202egnp.exe [bold]x[/bold]\n└ <|endoftext|>\nend"
HOSTILE_ID = "evil\n\x1b[31m\x9b"
LONG = "鬱蒼とした森🦜 " * 20
RECORDS = [
    {"id": "first", "text": "Hello there.", "url": "u1"},
    {"id": HOSTILE_ID, "text": HOSTILE, "url": "\x1b"},
    {"id": "long", "text": LONG, "url": "u3"},
    {"id": "gone", "text": "tiny", "url": "u4"},
    *({"id": "twin" if n % 20 == 0 else f"n{n}", "text": text, "url": ""} for n, text in enumerate(make_texts(50))),
]
SETTINGS = {"block_size": "6kB", "filter": {"min_chars": 5}, "save_dropped": True, "pack": {"seq_len": 96}}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("in")
    held = [{"id": "twin", "text": "Held out.", "url": ""}]
    return [
        {"name": "web", "path": write_jsonl(folder / "web.jsonl", RECORDS), "keep_columns": ["url"]},
        {"name": "held", "path": write_jsonl(folder / "held.jsonl", held), "to_split": "validation"},
    ]


@pytest.fixture(scope="module")
def output(sources, tmp_path_factory):
    return run_job(sources, tmp_path_factory.mktemp("inspected") / "out", **SETTINGS)


def as_json(path, *arguments):
    result = cli("inspect", path, "--json", *arguments)
    assert result.status == 0, result.err
    return json.loads(result.out)


def test_the_summary(output):
    shown = cli("inspect", output.path).out
    assert f"{output.totals['tokens']:,}" in shown
    assert "1 too_short" in shown
    assert "Packing: concat, 96 tokens per row, short rows padded" in shown
    assert as_json(output.path) == output.manifest


def test_a_row_shows_its_boundaries(output):
    lines = cli("inspect", output.path, "--row", 0).out.splitlines()
    assert lines[:5] == [
        "Row 0 of train: 96 tokens from 3 documents, in train/web-00000-000.parquet",
        "",
        '┌ "first" from web, 4 tokens',
        "│ Hello there.",
        "└ <|endoftext|>",
    ]
    assert [line[0] for line in lines if line[:1] in ("┌", "└")] == list("┌└┌└┌└")
    assert lines[-1] == "└ continues in row 1"
    assert cli("inspect", output.path, "--row", 0, "--split", "validation").out.endswith("91 × <|endoftext|>\n")


def test_rows_are_numbered_through_the_shards_and_join_up_to_the_texts(output):
    stored, texts = output.rows(), []
    assert len(output.shards()) > 2
    for number, row in enumerate(stored):
        shown = as_json(output.path, "--row", number)
        assert (shown["input_ids"], shown["padding"]) == (row["input_ids"], 96 - sum(row["seq_lengths"]))
        for piece in shown["pieces"]:
            texts.append((texts.pop() if piece["offset"] else "") + piece["text"])
            is_last = piece["offset"] + piece["length"] == piece["document_length"]
            assert piece["next_row"] == (None if is_last else number + 1)
    assert texts == [record["text"] for record in RECORDS if record["id"] != "gone"]
    assert as_json(output.path, "--row", -1)["row"] == len(stored) - 1


def test_a_document_comes_back_whole(output):
    (found,) = as_json(output.path, "--document", "long")
    assert (found["text"], found["input_ids"]) == (LONG, [*reference_ids(LONG), GPT2_EOS])
    assert found["rows"] == [n for n, row in enumerate(output.rows()) if "long" in row["doc_ids"]]
    assert (found["source"], found["split"], found["columns"]) == ("web", "train", {"url": "u3"})


def test_every_document_with_the_id_is_found(output):
    twins = [record["text"] for record in RECORDS if record["id"] == "twin"]
    assert [found["text"] for found in as_json(output.path, "--document", "twin")] == [*twins, "Held out."]
    assert len(as_json(output.path, "--document", "twin", "--split", "validation")) == 1
    assert cli("inspect", output.path, "--document", "twin").out.startswith("4 documents with this id\n")


def test_a_dropped_document_says_why(output):
    assert "│ tiny\n└ dropped as too_short, saved in dropped/" in cli("inspect", output.path, "--document", "gone").out


def test_a_remote_output(output):
    fsspec.filesystem("memory").put(str(output.path), "/inspected", recursive=True)
    for arguments in ([], ["--row", 3], ["--document", "twin"]):
        assert as_json("memory:///inspected", *arguments) == as_json(output.path, *arguments)


def test_an_output_on_a_web_server_that_lists_no_sizes_and_serves_no_ranges(output):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=output.path.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/out"
        for arguments in ([], ["--document", "twin"]):
            assert as_json(url, *arguments) == as_json(output.path, *arguments)
        server.shutdown()


def test_an_output_of_documents_only(run, sources):
    path = run(sources, save_documents="only").path
    assert [(found["text"], found["split"]) for found in as_json(path, "--document", "long")] == [(LONG, None)]
    assert cli("inspect", path).status == 0
    result = cli("inspect", path, "--row", 0)
    assert (result.status, "save_documents: only" in result.err) == (2, True)


@pytest.mark.parametrize("form", [[], ["--json"]])
@pytest.mark.parametrize("arguments", [["--row", 0], ["--document", HOSTILE_ID]])
def test_no_control_character_reaches_the_terminal(output, arguments, form):
    shown = cli("inspect", output.path, *arguments, *form).out
    assert {character for character in shown if unicodedata.category(character) in ("Cc", "Cf")} == {"\n"}
    assert ("\\u001b[2J" if form else "\\x1b[2J") in shown
    assert "[bold]x[/bold]" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--row", 10**30], "Give a row from 0 to"),
        (["--row", 0, "--split", "test"], "It has train, validation"),
        (["--document", "nobody"], 'has no document "nobody"'),
        (["--document", "\udcff"], "has no document"),
        (["--row", 0, "--document", "first"], "not both"),
        (["--split", "train"], "--split goes with"),
    ],
)
def test_a_wrong_request_is_explained(output, arguments, message):
    result = cli("inspect", output.path, *arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.err
