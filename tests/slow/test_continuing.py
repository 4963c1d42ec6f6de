import gzip
import json
import shutil

import pytest

from beam_tok import ConfigError, InputError
from tests.support import make_texts, tokenizer_folder, write_jsonl

SMALL = {"block_size": "10kB"}


@pytest.fixture
def data(tmp_path):
    for n in range(3):
        write_jsonl(tmp_path / "data" / f"{n}.jsonl", make_texts(60, seed=n))
    return tmp_path / "data"


def written_at(output):
    return {path.name: path.stat().st_mtime_ns for path in output.path.glob("train/*")}


def test_the_same_command_again_writes_nothing(run, data):
    output = run(data, **SMALL)
    before = {path: path.stat().st_mtime_ns for path in output.path.rglob("*") if path.is_file()}
    run(data, output=output.path, workers=2, **SMALL)
    assert {path: path.stat().st_mtime_ns for path in output.path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("packed", [False, True])
def test_only_lost_and_damaged_shards_are_made_again(run, data, packed):
    if packed:  # one unit of many blocks
        whole = b"".join(path.read_bytes() for path in sorted(data.iterdir()))
        data = data.with_name("all.jsonl.gz")
        data.write_bytes(gzip.compress(whole))
    output = run(data, **SMALL)
    digests, times, manifest = output.digests(), written_at(output), output.manifest
    lost, flipped = output.shards()[1], output.shards()[3]
    lost.unlink()
    flipped.write_bytes(flipped.read_bytes().replace(b"PAR1", b"PAR2", 1))
    run(data, output=output.path, **SMALL)
    assert (output.digests(), output.manifest) == (digests, manifest)
    assert {name for name, time in written_at(output).items() if time != times[name]} == {lost.name, flipped.name}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"pack": {"seq_len": 64}}, "pack.seq_len was 2048 and is now 64"),
        ({"block_size": "20kB"}, "block_size was 10000 and is now 20000"),
        ({"filter": {"min_chars": 50}}, "filter.min_chars was not set and is now 50"),
        ({"tokenizer": {"eos": "!"}}, "tokenizer.eos was"),
        ({"tokenizer": "bert"}, "tokenizer.sha256 was"),
        ({"seed": 3}, "seed was 0 and is now 3"),
    ],
)
def test_other_settings_are_refused_by_name(run, data, change, named):
    output = run(data, **SMALL)
    before = output.digests()
    if change.get("tokenizer") == "bert":
        change = {"tokenizer": tokenizer_folder("bert")}
    with pytest.raises(ConfigError, match=f"{named}.*--overwrite"):
        run(data, output=output.path, **{**SMALL, **change})
    assert (output.digests(), output.totals["documents_written"]) == (before, 180)


def test_settings_that_cannot_change_the_bytes_are_free(run, data, gpt2, tmp_path):
    output = run(data, **SMALL)
    moved = shutil.copytree(gpt2, tmp_path / "moved")
    source = {"path": f"{data}/*.jsonl", "memory": "8GB"}
    settings = {"tokenizer": moved, "storage_options": {"s3": {"anon": True}}, "on_bad_record": "skip", **SMALL}
    times = written_at(output)
    assert written_at(run(source, output=output.path, **settings)) == times


def test_changed_removed_and_new_input_is_refused_by_name(run, data):
    output = run(data, **SMALL)
    write_jsonl(data / "3.jsonl", ["new"])
    with pytest.raises(ConfigError, match=r"new files: .*3\.jsonl.*--append"):
        run(data, output=output.path, **SMALL)
    (data / "0.jsonl").unlink()
    with pytest.raises(ConfigError, match=r"0\.jsonl is no longer read"):
        run(data, output=output.path, append=True, **SMALL)
    (data / "1.jsonl").write_bytes((data / "1.jsonl").read_bytes().replace(b"Note", b"Nope"))
    with pytest.raises(ConfigError, match=r"1\.jsonl changed"):
        run(data, output=output.path, **SMALL)


def test_overwrite_leaves_nothing_stale_and_removes_only_our_files(run, data):
    output = run(data, save_documents=True, validation={"fraction": 0.3}, **SMALL)
    theirs = [output.path / name for name in ("notes.txt", "train/notes.txt", "tokenizer/notes.txt")]
    for path in theirs:
        path.write_text("mine")
    model = tokenizer_folder("t5") / "spiece.model"
    run(data, output=output.path, overwrite=True, tokenizer=model)
    assert output.digests() == run(data, tokenizer=model).digests()
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert not (output.path / "tokenizer" / "tokenizer.json").exists()
    assert len(list(output.path.glob(".beam_tok/*/receipts"))) == 1


@pytest.mark.parametrize("name", ["README.md", "manifest.json", "train/theirs.parquet", "tokenizer/tokenizer.json"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_with_foreign_files_in_our_places_is_refused(run, data, tmp_path, name, overwrite):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text("theirs")
    with pytest.raises(ConfigError, match=f"didn't write: {name}"):
        run(data, output=tmp_path / "out", overwrite=overwrite)
    assert path.read_text() == "theirs"


def test_an_output_that_cannot_be_written_stops_the_launch(run, data):
    with pytest.raises(ConfigError, match="is a file"):
        run(data, output=data / "0.jsonl")
    with pytest.raises(ConfigError, match=r"Can't write .*0\.jsonl/out"):
        run(data, output=data / "0.jsonl" / "out")


def test_an_output_inside_the_input_is_not_read(run, data):
    output = run(data, output=data / "out")
    assert run(data, output=data / "out").totals == output.totals


def test_append_does_only_the_new_work(run, data, tmp_path):
    output = run({"name": "web", "path": data}, **SMALL)
    times, old = written_at(output), output.texts()
    write_jsonl(data / "0a.jsonl", make_texts(50, seed=8))
    sources = [{"name": "web", "path": data}, {"name": "more", "path": write_jsonl(tmp_path / "more.jsonl", ["last"])}]
    run(sources, output=output.path, append=True, **SMALL)
    assert output.texts() == [*old, *make_texts(50, seed=8), "last"]
    assert times.items() < written_at(output).items()
    assert output.totals["documents_read"] == 231
    times = written_at(output)
    assert written_at(run(sources, output=output.path, **SMALL)) == times


@pytest.mark.parametrize(
    ("source", "settings", "reason"),
    [
        ({"limit": 70}, {}, "has a limit"),
        ({}, {"dedup": "exact", "shuffle": True}, "shuffle decides over the whole corpus"),
        ({}, {"mix": {}}, "mix decides"),
        ({}, {"validation": {"tokens": 500}}, "validation.tokens decides"),
    ],
)
def test_append_is_refused_where_old_shards_would_change(run, data, source, settings, reason):
    output = run({"path": data, **source}, **settings)
    write_jsonl(data / "3.jsonl", ["new"])
    with pytest.raises(ConfigError, match=f"--append is refused: .*{reason}"):
        run({"path": data, **source}, output=output.path, append=True, **settings)


def test_the_file_that_stopped_a_run_can_be_mended_without_losing_the_rest(run, data, tmp_path):
    last = write_jsonl(data / "9.jsonl", ["fine"])
    last.write_text(last.read_text() + "{broken\n")
    with pytest.raises(InputError, match=r"9\.jsonl line 2"):
        run(data, output=tmp_path / "out", **SMALL)
    times = {path.name: path.stat().st_mtime_ns for path in tmp_path.glob("out/train/*")}
    assert times
    write_jsonl(last, ["fine", "mended"])
    output = run(data, output=tmp_path / "out", **SMALL)
    assert output.digests() == run(data, **SMALL).digests()
    assert times.items() <= written_at(output).items()


def test_a_plan_from_a_newer_release_is_refused(run, data):
    output = run(data)
    plan = output.path / ".beam_tok" / "plan.json"
    plan.write_text(json.dumps({**json.loads(plan.read_text()), "format_version": 99}))
    with pytest.raises(ConfigError, match="from a newer beam-tok"):
        run(data, output=output.path)
    assert run(data, output=output.path, overwrite=True).totals["documents_written"] == 180
