import hashlib
import json
import subprocess
import sys

import fsspec
import pyarrow.parquet as pq
import pytest

import beam_tok
from tests.support import GPT2_EOS, cli, make_texts, run_job, write_jsonl
from tests.tools.verify.forging import copy_of, edit_manifest, flip_a_byte, forge, problems, reseal

BOS, PAD = 50255, 50254


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    web = write_jsonl(folder / "web.jsonl", [*make_texts(90), "short", "tiny"])
    web.write_text(web.read_text(encoding="utf-8") + "{broken\n{too\n", encoding="utf-8")
    return [{"name": "web", "path": web}, {"name": "books", "path": write_jsonl(folder / "b.jsonl", make_texts(30, 1))}]


SETTINGS = {
    "block_size": "16kB",
    "on_bad_record": "skip",
    "filter": {"min_chars": 10},
    "save_documents": True,
    "save_dropped": True,
    "validation": {"fraction": 0.1},
    "tokenizer": {"bos": BOS, "pad": PAD},
    "pack": {"seq_len": 64},
}


@pytest.fixture(scope="module")
def sound(sources, tmp_path_factory):
    return run_job(sources, tmp_path_factory.mktemp("sound") / "out", **SETTINGS)


@pytest.fixture
def output(sound, tmp_path):
    return copy_of(sound, tmp_path)


def test_a_sound_output_passes(sound):
    result = cli("verify", sound.path)
    assert (result.status, result.err) == (0, "")
    assert f"{len(sound.manifest['shards'])} shards" in result.out
    assert f"120 documents, {sound.totals['tokens']:,} tokens" in result.out


def test_a_remote_output_is_checked_too(sound):
    store = fsspec.filesystem("memory")
    store.put(str(sound.path), "/checked", recursive=True)
    assert beam_tok.verify_output("memory:///checked", against_source=5).ok
    lost = sound.manifest["shards"][1]["path"]
    store.rm(f"/checked/{lost}")
    assert [problem.path for problem in beam_tok.verify_output("memory:///checked").problems] == [lost]


def put(row, column, at, value):
    def change(rows):
        rows[row][column][at] = value

    return change


def lose_an_eos(rows):
    ids = next(row["input_ids"] for row in rows if GPT2_EOS in row["input_ids"])
    ids[ids.index(GPT2_EOS)] = 11


def renumber(rows):
    for row in rows:
        row["doc_indices"] = [index + 1 for index in row["doc_indices"]]


def continued(rows):
    return next(row for row in rows if row["doc_offsets"][0])


def empty_a_row(rows):
    rows[0].update({name: [] for name in rows[0] if name != "input_ids"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (put(9, "input_ids", 5, 50257), "its row 9 has the id 50257"),
        (put(8, "input_ids", 0, -1), "its row 8 has the id -1"),
        (put(0, "input_ids", 0, 11), "doesn't start with BOS"),
        (lose_an_eos, "doesn't end with EOS"),
        (put(-1, "input_ids", -1, 11), "other ids than the pad id"),
        (lambda rows: rows[3]["input_ids"].append(PAD), "its row 3 doesn't have 64 ids"),
        (put(0, "seq_lengths", 0, 65), "add up to more than its ids"),
        (put(0, "seq_lengths", 0, 0), "a piece without ids"),
        (empty_a_row, "has no piece"),
        (lambda rows: rows[2]["doc_ids"].append("x"), "one value of doc_ids for each piece"),
        (put(0, "doc_offsets", 0, 1), "leave a gap or overlap"),
        (lambda rows: rows.append(rows[0]), "leave a gap or overlap"),
        (lambda rows: continued(rows)["doc_ids"].__setitem__(0, "other"), "differ in id or source"),
        (lambda rows: continued(rows)["sources"].__setitem__(0, "books"), "differ in id or source"),
        (renumber, "don't number the documents from 0"),
        (lambda rows: rows.pop(), "but the manifest says"),
        (lambda rows: rows.clear(), "has no rows"),
    ],
)
def test_a_fault_is_caught_though_the_digest_fits(output, change, message):
    path = forge(output, change)
    found = problems(output)
    assert any(message in problem for problem in found), found
    assert all(problem.startswith(f"{path}: ") for problem in found)


def test_a_row_in_the_middle_must_be_full_with_concat(output):
    def split_first_row(rows):
        first, half = rows[0], rows[0]["seq_lengths"][0] // 2
        start = {name: values[:1] for name, values in first.items()} | {"seq_lengths": [half]}
        rows.append(start | {"input_ids": first["input_ids"][:half] + [PAD] * (64 - half)})
        first["input_ids"] = first["input_ids"][half:] + [PAD] * half
        first["seq_lengths"][0] -= half
        first["doc_offsets"][0] = half

    forge(output, split_first_row)
    assert any("3 rows are not full" in problem for problem in problems(output))


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("pack", {"tail": "keep"}, "belong to no piece"),
        ("pack", {"tail": "keep", "seq_len": 63}, "has more than 63 ids"),
        ("pack", {"strategy": "none"}, "has several pieces"),
        ("pack", {"strategy": "best_fit"}, "is cut, though it fits a row"),
        ("tokenizer", {"max_tokens": 20}, "is longer than max_tokens"),
    ],
)
def test_rows_must_be_as_the_settings_say(output, section, change, message):
    edit_manifest(output, lambda manifest: manifest["config"][section].update(change))
    assert message in problems(output)[0]


def test_a_file_that_is_no_shard_is_named(output):
    first, second = (shard["path"] for shard in output.manifest["shards"][:2])
    (output.path / first).write_bytes(b"not parquet at all")
    pq.write_table(pq.read_table(output.path / second).drop_columns("doc_offsets"), output.path / second)
    for path in (first, second):
        reseal(output, path)
    undecodable, incomplete = problems(output)
    assert undecodable.startswith(f"{first}: can't be decoded")
    assert incomplete.startswith(f"{second}: has no column doc_offsets")


def add(amount, *paths):
    def change(manifest):
        for path in paths:
            *steps, last = path.split("/")
            place = manifest
            for step in steps:
                place = place[int(step) if isinstance(place, list) else step]
            place[last] += amount

    return change


def move(key):
    """From one source to the other, so that the totals stay right."""
    return lambda manifest: [add(n, f"sources/{name}/{key}")(manifest) for name, n in (("web", 1), ("books", -1))]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (add(1, "totals/tokens"), "totals, summed over the sources: tokens"),
        (add(1, "totals/padding"), "totals, summed over the shards: padding"),
        (add(1, "splits/validation/sequences"), "splits.validation, summed over its shards: sequences"),
        (lambda manifest: manifest["splits"].pop("validation"), "splits.validation"),
        (add(1, "totals/documents_read", "sources/web/documents_read"), "sources.web: 95 documents were read"),
        (move("tokens"), "sources.web, counted in the files: tokens"),
        (move("documents_cut"), "sources.books, counted in the files: documents_cut"),
        (move("lengths/64"), "counted in the files: lengths"),
        (add(1, "shards/0/tokens"), ".parquet: tokens is"),
        (add(1, "shards/0/bytes"), ".parquet: bytes is"),
        (add(1, "tokenizer/vocab_size"), "tokenizer/tokenizer.json: vocab_size is 50,257"),
        (lambda manifest: manifest["shards"][0].update(split="validation"), "split is train"),
        (lambda manifest: manifest["shards"].append(manifest["shards"][0]), "2 times"),
        (lambda manifest: manifest["shards"].pop(0), "is not in the manifest"),
    ],
)
def test_numbers_must_add_up(output, change, message):
    edit_manifest(output, change)
    assert any(message in problem for problem in problems(output)), problems(output)


def side_file(output, folder):
    return next(entry["path"] for entry in output.manifest["files"] if entry["path"].startswith(folder))


@pytest.mark.parametrize(("folder", "message"), [("documents", "saved documents"), ("dropped", "dropped.too_short")])
def test_a_lost_saved_document_is_caught(output, folder, message):
    forge(output, list.pop, side_file(output, folder))
    (problem,) = problems(output)
    assert message in problem


def test_a_lost_bad_record_is_caught(output):
    path = side_file(output, "bad_records")
    (output.path / path).write_bytes((output.path / path).read_bytes().splitlines(keepends=True)[0])
    reseal(output, path)
    (problem,) = problems(output)
    assert "is 1, but the manifest says 2" in problem


def test_a_replaced_tokenizer_is_caught_though_its_digest_fits(output):
    (output.path / "tokenizer/tokenizer.json").write_bytes(b"{}")
    assert problems(output, against_source=3) == [
        "tokenizer/tokenizer.json: doesn't match its checksum in the manifest"
    ]
    edit_manifest(output, lambda manifest: manifest["tokenizer"].update(sha256=hashlib.sha256(b"{}").hexdigest()))
    assert "can't be loaded" in problems(output)[0]


def test_a_foreign_file_is_named_but_a_hidden_one_is_not(output):
    for name in ("train/mine.parquet", "train/.DS_Store", "report.html"):
        (output.path / name).write_text("x")
    result = cli("verify", output.path)
    assert result.status == 1
    assert result.err.startswith("train/mine.parquet: is not in the manifest\nError:")
    assert "Move the files" in result.err


def test_keys_and_columns_of_a_later_version_are_passed_over(output):
    path = output.manifest["shards"][0]["path"]
    table = pq.read_table(output.path / path)
    pq.write_table(table.append_column("later", table["sources"]), output.path / path)
    reseal(output, path)
    edit_manifest(output, lambda manifest: (manifest.update(later=1), manifest["config"]["pack"].update(later=1)))
    assert problems(output, against_source="all") == []


def test_running_again_mends_just_what_verify_named(sources, tmp_path):
    output = run_job(sources, tmp_path / "out", **SETTINGS)
    digests, manifest = output.digests(), output.manifest
    by_block = {}
    for entry in manifest["shards"] + manifest["files"]:
        by_block.setdefault(entry["path"].split("/")[1].split(".")[0], []).append(entry["path"])
    (flipped, *_), (lost, *_), (*_, saved), *untouched = by_block.values()
    flip_a_byte(output.path / flipped)
    flip_a_byte(output.path / saved)
    flip_a_byte(output.path / "tokenizer/tokenizer.json")
    (output.path / lost).unlink()
    times = {path: (output.path / path).stat().st_mtime_ns for paths in untouched for path in paths}

    result = cli("verify", output.path)
    named = {line.partition(": ")[0] for line in result.err.splitlines()[:-1]}
    assert result.status == 1
    assert named == {flipped, lost, saved, "tokenizer/tokenizer.json"}

    run_job(sources, output.path, **SETTINGS)
    assert cli("verify", output.path, "--against-source", "all").status == 0
    assert (output.digests(), output.manifest) == (digests, manifest)
    assert times
    assert times == {path: (output.path / path).stat().st_mtime_ns for path in times}


@pytest.mark.parametrize("command", [["verify"], ["inspect"], ["inspect", "--row", "0"], ["report"]])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda output: (output.path / "manifest.json").unlink(), "has no manifest.json"),
        (lambda output: edit_manifest(output, lambda m: m.update(format_version=99)), "format_version 99"),
        (lambda output: edit_manifest(output, lambda m: m["config"].pop("pack")), "is damaged (config.pack"),
        (lambda output: flip_a_byte(output.shards()[0]), "-000.parquet"),
        (lambda output: output.shards()[0].write_bytes(b"PAR1"), "-000.parquet"),
        (lambda output: output.shards()[0].unlink(), "is missing"),
    ],
)
def test_every_command_explains_a_broken_output(output, tmp_path, monkeypatch, command, damage, message):
    monkeypatch.chdir(tmp_path)
    damage(output)
    result = cli(*command, output.path)
    assert result.status == 1
    assert message in result.err
    assert not (tmp_path / "report.html").exists()


def test_none_of_the_commands_loads_beam(sound, tmp_path):
    commands = [["verify", "--against-source=2"], ["inspect", "--row=0"], ["report", f"--to={tmp_path / 'r.html'}"]]
    code = (
        "import json, sys; from beam_tok.cli import execute\n"
        "assert not any(execute([*command, sys.argv[1]]) for command in json.loads(sys.argv[2]))\n"
        "assert 'apache_beam' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code, sound.path, json.dumps(commands)], capture_output=True)
    assert done.returncode == 0, done.stderr
