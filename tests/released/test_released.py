"""What each release stored still opens, and what it exposed is still there."""

import contextlib
import itertools
import json
import re
import shutil
from pathlib import Path

import fsspec
import pytest

import beam_tok
from beam_tok.tools.estimate import plan_run
from tests.released.freeze import CONFIGS, ROOT, interface, into_memory
from tests.support import Output, cli

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/facts.json"))
FINISHED = ["plain", "mixed", "trained"]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    folder = shutil.copytree(request.param, tmp_path / "release")
    into_memory(folder)
    yield folder
    fsspec.filesystem("memory").rm(ROOT, recursive=True)


def facts_of(release):
    return json.loads((release / "facts.json").read_text())


def run_again(release, name, **choices):
    beam_tok.run(CONFIGS[name], output=release / name, workers=1, **choices)
    return Output(release / name)


def contents(output):
    return {split: output.rows(split) for split in ("train", "validation")}


def written_at(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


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
@pytest.mark.parametrize("append", [False, True])
def test_the_same_command_changes_nothing(release, name, append, caplog):
    before = written_at(release / name)
    manifest = beam_tok.run(CONFIGS[name], output=release / name, append=append)
    assert manifest.totals.documents_written == Output(release / name).totals["documents_written"]
    assert plan_run(CONFIGS[name], output=release / name).action == "keep"
    assert written_at(release / name) == before
    assert "stays as it is" in caplog.text


def test_a_default_that_has_changed_is_no_other_setting_unless_the_command_names_it(release):
    path = release / "plain/manifest.json"
    path.write_text(path.read_text().replace('"strategy": "concat"', '"strategy": "tight"'))
    run_again(release, "plain")
    beam_tok.run(CONFIGS["plain"], output=release / "plain", overrides={"pack.strategy": "tight"})
    with refused(release / "plain", 'pack.strategy was "tight" and is now "concat"'):
        beam_tok.run(CONFIGS["plain"], output=release / "plain", overrides={"pack.strategy": "concat"})


@contextlib.contextmanager
def refused(output, reason):
    before = written_at(output)
    with pytest.raises(beam_tok.ConfigError, match=f"older release.*{reason}.*Start over with --overwrite"):
        yield
    assert written_at(output) == before


def test_other_settings_and_another_tokenizer_are_refused(release, gpt2):
    with refused(release / "plain", "pack.seq_len was 128 and is now 2048"):
        beam_tok.run({**CONFIGS["plain"], "pack": {}}, output=release / "plain")
    with refused(release / "plain", "another tokenizer"):
        beam_tok.run(CONFIGS["plain"], output=release / "plain", tokenizer=gpt2)


@pytest.mark.parametrize("name", FINISHED)
def test_it_is_not_repaired(release, name):
    Output(release / name).shards()[-1].write_bytes(b"damaged")
    assert all("--overwrite" in problem.fix for problem in beam_tok.verify_output(release / name).problems)
    with refused(release / name, "parquet is damaged or missing"):
        run_again(release, name)


def test_a_stopped_run_is_not_resumed(release):
    with refused(release / "stopped", "unfinished"):
        run_again(release, "stopped")
    with refused(release / "stopped", ""):
        beam_tok.prepare(CONFIGS["stopped"], output=release / "stopped")


def test_it_is_not_appended_to(release):
    fsspec.filesystem("memory").pipe_file(f"{ROOT}/input/web/c.jsonl", b'{"text": "more"}\n')
    with refused(release / "plain", "c.jsonl is new"):
        run_again(release, "plain", append=True)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_same_config_gives_the_same_rows_today(release, name):
    rows = contents(Output(release / ("mixed" if name == "stopped" else name)))
    assert contents(run_again(release, name, overwrite=True)) == rows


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
def test_it_is_exported_as_it_was_and_its_export_is_repaired_or_replaced(release, format):
    def files(folder):
        data = (path for path in folder.rglob("*") if path.suffix in (".bin", ".idx", ".npy"))
        return {path.relative_to(folder): path.read_bytes() for path in data}

    old = release / f"export-{format}"
    stored = files(old)
    (old / min(stored)).write_bytes(b"damaged")
    has_checksums = "checksums" in json.loads((old / "export.json").read_text())
    if not has_checksums:
        before = written_at(old)
        with pytest.raises(beam_tok.ConfigError, match=r"older release.*--overwrite"):
            beam_tok.export(release / "plain", format=format, to=old)
        assert written_at(old) == before
    for folder in (old, release / "new"):
        beam_tok.export(release / "plain", format=format, to=folder, overwrite=not has_checksums)
        assert files(folder) == stored


@pytest.mark.parametrize("format", ["megatron", "npy"])
def test_the_same_export_changes_no_file(release, format):
    def files():
        # A blend names its folder, so the copy that the test makes gets new blends, and new checksums for them.
        renewed = ("blend.txt", "blend.json", "export.json") if format == "megatron" else ()
        return {path: time for path, time in written_at(old).items() if path.is_file() and path.name not in renewed}

    old = release / f"export-{format}"
    before = files()
    result = cli("export", release / "plain", "--format", format, "--to", old)
    assert result.status == (2 if "--overwrite" in result.err else 0)
    assert files() == before


def test_a_saved_stream_resumes(release):
    facts, stream = facts_of(release), beam_tok.open_dataset(release / "mixed").stream(seed=7, epochs=2)
    stream.load_state_dict(facts["stream_state"])
    assert [row["input_ids"].tolist()[:12] for row in itertools.islice(stream, 5)] == facts["next_rows"]


def test_its_names_flags_and_keys_are_still_there(release):
    old, new = facts_of(release)["interface"], interface()
    # None still means 2,000 documents for every config that a release accepted.
    new["parameters"]["preview_run"] = [
        p.replace("documents=None", "documents=2000") for p in new["parameters"]["preview_run"]
    ]
    for kind in ("names", "keys"):
        assert set(old[kind]) <= set(new[kind])
    manual = "".join(page.read_text(encoding="utf-8") for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    for name, members in old["members"].items():  # those that the manual doesn't show are internal
        shown = {member for member in members if re.search(rf"(?:`|\b{name.lower()}\.){member}\b", manual)}
        assert shown and shown <= set(new["members"][name]), name
    for kind in ("flags", "parameters"):
        for name, items in old[kind].items():
            assert set(items) <= set(new[kind][name]), name
    for name, parameters in old["parameters"].items():
        assert [each for each in new["parameters"][name] if each in parameters] == parameters, name
