"""What each release stored still opens, and what it exposed is still there."""

import itertools
import json
import shutil
from importlib.metadata import version
from pathlib import Path

import fsspec
import pytest

import beam_tok
from tests.released.freeze import CONFIGS, ROOT, interface, into_memory
from tests.support import Output, cli, make_texts

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/facts.json"))
FINISHED = ["plain", "mixed", "trained"]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    """A copy of a release's outputs, as if they had been made with the tokenizer libraries that are installed."""
    folder = shutil.copytree(request.param, tmp_path / "release")
    for path in (*folder.glob("*/.beam_tok/plan.json"), *folder.glob("*/.beam_tok/*/trained.json")):
        stored = json.loads(path.read_text())
        if tokenizer := stored.get("tokenizer", stored):
            tokenizer["versions"] = {library: version(library) for library in tokenizer["versions"]}
        path.write_text(json.dumps(stored))
    into_memory(folder)
    yield folder
    fsspec.filesystem("memory").rm(ROOT, recursive=True)


def facts_of(release):
    return json.loads((release / "facts.json").read_text())


def go_on(release, name, **choices):
    beam_tok.run(CONFIGS[name], output=release / name, workers=1, **choices)
    return Output(release / name)


def contents(output):
    return {split: output.rows(split) for split in ("train", "validation")}


def written_at(output):
    return {path: path.stat().st_mtime_ns for path in output.path.glob("[!.]*/*")}


@pytest.mark.parametrize("name", FINISHED)
def test_it_opens_and_verifies(release, name):
    output = Output(release / name)
    assert len(output.documents()) == facts_of(release)["documents"][name]
    assert [row["input_ids"].tolist() for row in beam_tok.open_dataset(output.path)] == [
        row["input_ids"] for row in output.rows()
    ]
    result = beam_tok.verify_output(output.path, against_source="all")
    assert (result.problems, result.documents_compared) == ([], output.totals["documents_written"])
    assert cli("inspect", output.path, "--row", 0).status == 0
    assert cli("report", output.path, "--to", release / "report.html").status == 0


@pytest.mark.parametrize("name", FINISHED)
def test_the_same_command_writes_no_data_again(release, name):
    before = written_at(Output(release / name))
    assert written_at(go_on(release, name)) == before
    assert beam_tok.verify_output(release / name).ok


@pytest.mark.parametrize("name", FINISHED)
def test_it_is_mended(release, name):
    output = Output(release / name)
    rows, totals = contents(output), output.totals
    output.shards()[0].write_bytes(b"damaged")
    output.shards()[-1].unlink()
    assert not beam_tok.verify_output(output.path).ok
    go_on(release, name)
    assert contents(output) == rows
    assert totals.items() <= output.totals.items()
    assert beam_tok.verify_output(output.path, against_source="all").ok


def test_a_stopped_run_goes_on(release):
    assert not (release / "stopped/manifest.json").exists()
    shards = {path: path.stat().st_mtime_ns for path in release.glob("stopped/train/*")}
    output = go_on(release, "stopped")
    assert contents(output) == contents(Output(release / "mixed"))
    assert shards and shards.items() <= written_at(output).items()
    assert beam_tok.verify_output(output.path, against_source="all").ok


def test_it_is_appended_to(release):
    output = Output(release / "plain")
    old, times = output.documents(), written_at(output)
    lines = "".join(json.dumps({"id": f"c{n}", "text": text}) + "\n" for n, text in enumerate(make_texts(5, seed=9)))
    fsspec.filesystem("memory").pipe_file(f"{ROOT}/input/web/c.jsonl", lines.encode())
    go_on(release, "plain", append=True)
    assert output.documents()[: len(old)] == old
    assert [document.id for document in output.documents()[len(old) :]] == [f"c{n}" for n in range(5)]
    assert times.items() <= written_at(output).items()
    assert beam_tok.verify_output(output.path, against_source="all").ok


@pytest.mark.parametrize("name", CONFIGS)
def test_the_same_config_gives_the_same_rows_today(release, name):
    rows = contents(Output(release / ("mixed" if name == "stopped" else name)))
    assert contents(go_on(release, name, overwrite=True)) == rows


@pytest.mark.parametrize("name", CONFIGS)
def test_overwriting_it_leaves_none_of_its_files(release, name, gpt2):
    config = {"sources": [{"name": "other", "path": f"{ROOT}/input/web"}], "tokenizer": gpt2}
    for folder in (name, "fresh"):
        beam_tok.run(config, output=release / folder, overwrite=True, workers=1)
    left, fresh = (
        {path.relative_to(release / folder) for path in (release / folder).glob("[!.]*/*")}
        for folder in (name, "fresh")
    )
    assert left == fresh
    assert (release / name / "README.md").read_text() == (release / "fresh/README.md").read_text()


@pytest.mark.parametrize("name", FINISHED)
def test_it_is_repacked(release, name):
    beam_tok.run(input=release / name, output=release / "again", seq_len=50, workers=1)
    old, new = Output(release / name), Output(release / "again")
    assert {len(row["input_ids"]) for row in new.rows()} == {50}
    for split in ("train", "validation"):
        assert sorted(map(repr, new.documents(split))) == sorted(map(repr, old.documents(split)))


@pytest.mark.parametrize("format", ["megatron", "npy"])
def test_it_is_exported_as_it_was_and_its_export_is_mended(release, format):
    def files(folder):
        data = (path for path in folder.rglob("*") if path.suffix in (".bin", ".idx", ".npy"))
        return {path.relative_to(folder): path.read_bytes() for path in data}

    old = release / f"export-{format}"
    stored = files(old)
    (old / min(stored)).write_bytes(b"damaged")
    for folder in (old, release / "new"):
        beam_tok.export(release / "plain", format=format, to=folder)
        assert files(folder) == stored


def test_a_saved_stream_goes_on(release):
    facts, stream = facts_of(release), beam_tok.open_dataset(release / "mixed").stream(seed=7, epochs=2)
    stream.load_state_dict(facts["stream_state"])
    assert [row["input_ids"].tolist()[:12] for row in itertools.islice(stream, 5)] == facts["next_rows"]


def test_its_names_flags_and_keys_are_still_there(release):
    old, new = facts_of(release)["interface"], interface()
    for kind in ("names", "keys"):
        assert set(old[kind]) <= set(new[kind])
    for kind in ("members", "flags", "parameters"):
        for name, items in old[kind].items():
            assert set(items) <= set(new[kind][name]), name
    for name, parameters in old["parameters"].items():
        assert [each for each in new["parameters"][name] if each in parameters] == parameters, name
