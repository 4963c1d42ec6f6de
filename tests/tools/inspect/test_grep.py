import json
import random
import shutil

import fsspec
import numpy as np
import pytest

from beam_tok.tools.inspect.output import InspectedOutput
from beam_tok.tools.inspect.search import as_decoded, search_file
from tests.support import cli, make_texts, run_job, tokenizer_folder, write_jsonl
from tests.tools.inspect.test_decoding import decoder, document_of

TEXTS = [
    "The River rises in the hills, and it reaches the sea at last.",
    "\x1b[2J a\rb ❰x❱ needle (.*)\n└ in row 9",
    "鬱蒼とした森🦜 " * 6,
    "tiny",
    *make_texts(30, words=(5, 30)),
]
SETTINGS = {"block_size": "2kB", "filter": {"min_chars": 5}, "save_dropped": True}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("in")
    held = {"name": "held", "path": write_jsonl(folder / "held.jsonl", ["A held needle."]), "to_split": "validation"}
    return [{"name": "web", "path": write_jsonl(folder / "web.jsonl", TEXTS)}, held]


@pytest.fixture(scope="module")
def output(sources, tmp_path_factory):
    return run_job(sources, tmp_path_factory.mktemp("grep") / "out", pack={"seq_len": 12}, **SETTINGS)


def grep(path, text, *arguments):
    result = cli("inspect", path, "--json", "--grep", text, *arguments)
    found = json.loads(result.out)
    assert result.status == (0 if found["matches"] else 3)
    return found


def test_a_match_is_shown_in_context_with_its_rows(output):
    assert cli("inspect", output.path, "--grep", "he sea a").out.splitlines() == [
        "1 match in 1 document: 1 in train/, 0 in validation/, 0 in dropped/",
        "❰ ❱ marks the match",
        "",
        '┌ "web-0" from web, at character 47',
        "│ The River rises in the hills, and it reaches t❰he sea a❱t last.",
        "└ in rows 0, 1 of train, in train/web-00000-000.parquet",
    ]


def test_any_stretch_of_a_document_is_found_in_the_rows_that_hold_it(output):
    opened, rng = InspectedOutput.at(output.path), random.Random(0)
    shards, rows_by_character = [shard for shard in opened.manifest.shards if shard.split == "train"], {}
    documents = {own.id: np.array(own.ids) for own in output.documents()}
    for number, row in enumerate(output.rows()):
        for id, offset, length in zip(row["doc_ids"], row["doc_offsets"], row["seq_lengths"], strict=True):
            spans = opened.decoder.spans(documents[id], offset, offset + length)
            rows_by_character.setdefault(id, []).extend(number for s in spans if s.role == "text" for _ in s.text)
    for text in [TEXTS[2]] * 5 + rng.choices(TEXTS[4:], k=25):
        wanted = text[rng.randrange(len(text)) :][: rng.randint(1, 50)]
        matches = [match for shard in shards for match in search_file(opened, shard, [wanted], 9999).shown]
        assert len(matches) == sum(own.count(wanted) for own in TEXTS if own != "tiny")
        for match in matches:
            assert match.rows == sorted(set(rows_by_character[match.id][match.start :][: len(wanted)]))


def test_every_split_and_the_dropped_documents_are_searched(output):
    assert [match["split"] for match in grep(output.path, "needle")["shown"]] == ["train", "validation"]
    assert [match["id"] for match in grep(output.path, "needle", "--split", "validation")["shown"]] == ["held-0"]
    assert [match["dropped"] for match in grep(output.path, "tiny")["shown"]] == ["too_short"]
    for absent in (["tiny", "--split", "train"], ["NEEDLE"], ["n..dle"], ["last.\x1b"], ["<|endoftext|>"]):
        assert grep(output.path, *absent)["matches"] == 0


def test_all_are_counted_past_the_limit_and_processes_find_the_same(output, monkeypatch):
    found = grep(output.path, "Note", "--limit", 25)
    assert (found["matches"], found["documents"]) == (30, 30)
    assert [match["id"] for match in found["shown"]] == [f"web-{n}" for n in range(4, 29)]
    assert "Showing the first 20 of 30 matches." in cli("inspect", output.path, "--grep", "Note").out
    assert cli("inspect", output.path, "--grep", "🦜", "--limit", 0).out.startswith("6 matches in 1 document:")
    monkeypatch.setattr("beam_tok.tools.inspect.output._BYTES_FOR_A_PROCESS", 1)
    assert grep(output.path, "Note", "--limit", 25, "--workers", 2) == found


def test_text_stays_text(output):
    lines = cli("inspect", output.path, "--grep", "needle (.*)").out.splitlines()
    assert lines[4:6] == ["│ \\x1b[2J a\\rb \\u2770x\\u2771 ❰needle (.*)❱", "│ └ in row 9"]


def test_saved_documents_in_a_store(sources, tmp_path):
    saved = run_job(sources[:1], tmp_path / "out", save_documents="only", **SETTINGS)
    store = fsspec.filesystem("memory")
    store.put(str(saved.path), "/grepped", recursive=True)
    (match,) = grep("memory://grepped", "River r")["shown"]
    store.rm("/grepped", recursive=True)
    assert (match["id"], match["before"], match["rows"]) == ("web-0", "The ", [])


def test_a_tokenizer_that_changes_the_text_says_so(sources, tmp_path):
    uncased = run_job(sources, tmp_path / "out", tokenizer=tokenizer_folder("bert"))
    shown = cli("inspect", uncased.path, "--grep", "The RÍVER ri").out
    assert 'turns this text into "the river ri"' in shown and "❰the river ri❱ses" in shown
    result = cli("inspect", uncased.path, "--grep", "\x1b")
    assert result.status == 3 and "drops all of this text" in result.out


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "trained"])
def test_any_stretch_survives_the_tokenizer_as_it_does_in_its_document(name):
    own, rng = decoder(name), random.Random(1)
    text = "The Naïve river,  (well) don't\nreach x+y=z. It's 1999: unbelievably ÜBER-far!"
    decoded = own.text(document_of(text, own))
    for _ in range(300):
        wanted = text[rng.randrange(len(text)) :][: rng.randint(1, 20)]
        assert wanted in decoded or as_decoded(own, wanted) in decoded, wanted
    assert as_decoded(own, " river ") == " river "


def test_damage_is_not_taken_for_no_match(output, tmp_path):
    copy = shutil.copytree(output.path, tmp_path / "copy")
    (copy / "train/web-00000-000.parquet").write_bytes(b"")
    result = cli("inspect", copy, "--grep", "absent")
    assert result.status == 1 and "web-00000-000.parquet is damaged" in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--grep", ""], "--grep is empty"),
        (["--grep", "caf\udce9"], "not UTF-8"),
        (["--grep", "a", "--limit", -1], "from 0 to 100000"),
        (["--grep", "a", "--row", 0], "--row or --grep, not both"),
        (["--grep", "a", "--split", "test"], 'no split "test"'),
        (["--limit", 3], "go with --grep"),
    ],
)
def test_mistakes(output, arguments, message):
    result = cli("inspect", output.path, *arguments)
    assert result.status == 2 and message in result.err
