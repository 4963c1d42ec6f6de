"""One launch owns an output."""

import os
import subprocess
import sys

import fsspec
import pytest

import beam_tok
from beam_tok import ConfigError, RunError
from beam_tok.pipeline.plan.draft import draft_plan
from beam_tok.pipeline.prepare import claim_output
from beam_tok.runners import launch, local_graph
from beam_tok.storage import Storage, files
from tests.support import ROOT, Output, make_texts, write_jsonl


@pytest.fixture
def config(tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / f"data/{name}.jsonl", make_texts(30, words=(5, 30)))
    tokenizer = ROOT / "tests/released/ead7a89/tokenizer"
    return {"sources": [tmp_path / "data"], "output": tmp_path / "out", "tokenizer": tokenizer, "block_size": "2kB"}


def claim(config, *, overwrite=False):
    return claim_output(draft_plan(beam_tok.load_config(config)), overwrite=overwrite, append=False)


def once(action):
    pending = [action]
    return lambda: pending and pending.pop()()


@pytest.mark.parametrize(
    ("moment", "second"),
    [
        ("/verdicts/", {"dedup": "exact"}),
        ("/train/", {"dedup": "exact"}),
        ("/train/", {"pack": {"seq_len": 8}}),
        ("manifest.json", {"pack": {"seq_len": 8}}),
    ],
)
def test_a_write_that_is_under_way_when_another_launch_overwrites_never_lands(
    config, tmp_path, monkeypatch, second, moment
):
    """The second launch runs from start to end between the first one's last check and its rename."""
    replace, overwrite = os.replace, once(lambda: beam_tok.run(config | second, overwrite=True, workers=1))

    def late(source, target):
        if moment in target:
            overwrite()
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="Another run has taken over"):
        patch.setattr(files.os, "replace", late)
        beam_tok.run(config | {"dedup": "exact"}, workers=1)
    beam_tok.run(config | second, output=tmp_path / "clean")
    output, clean = Output(tmp_path / "out"), Output(tmp_path / "clean")
    assert (output.digests(), output.totals) == (clean.digests(), clean.totals)
    assert beam_tok.verify_output(output.path).ok


@pytest.mark.parametrize("second", [{}, {"pack": {"seq_len": 8}}], ids=["same", "other"])
def test_a_late_upload_never_leaves_a_wrong_output_finished(config, tmp_path, monkeypatch, second):
    config |= {"output": f"memory://{tmp_path.name}"}
    write, overwrite = Storage.write, once(lambda: beam_tok.run(config | second, overwrite=True, workers=1))

    def late(storage, url, content, *, guard=files.unguarded, **options):
        guard()
        if "/train/" in url:
            overwrite()
        write(storage, url, content, **options)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="Another run has taken over"):
        patch.setattr(Storage, "write", late)
        beam_tok.run(config, workers=1)
    assert fsspec.filesystem("memory").exists(f"{config['output']}/manifest.json") == (not second)
    beam_tok.run(config | second)
    assert beam_tok.verify_output(config["output"], against_source="all").ok


@pytest.mark.parametrize("overwrite", [False, True])
def test_the_same_command_takes_over_from_a_live_launch(config, overwrite):
    first = claim(config)
    beam_tok.run(config, overwrite=overwrite)
    with pytest.raises(RunError, match="Another run has taken over"):
        first.read_plan()


@pytest.mark.parametrize("first", [{}, {"dedup": "exact"}, {"tokenizer": {"train": {"vocab_size": 330}}}])
def test_a_different_run_is_refused_before_the_first_has_any_shard(config, first):
    job = claim(config | first)
    with pytest.raises(ConfigError, match=r"may still be going.*--overwrite"):
        beam_tok.run(config, seq_len=8)
    assert job.read_plan().run == job.run


def test_a_run_that_failed_without_a_shard_makes_way_for_the_mended_config(config):
    with pytest.raises(RunError, match="is too small"):
        beam_tok.run(config | {"mix": {"tokens": 20_000}})
    assert beam_tok.run(config | {"mix": {"tokens": 20_000, "max_epochs": 9}}).totals.tokens > 19_000


def test_an_interrupted_survey_is_kept_from_a_different_run(config, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(local_graph, "_run", interrupt)
        launch.run(config | {"dedup": "exact"})
    with pytest.raises(ConfigError, match="may still be going"):
        beam_tok.run(config)


def test_a_users_pipeline_is_kept_while_its_process_lives(config):
    flags = {"input": config["sources"][0], "output": config["output"], "tokenizer": config["tokenizer"]}
    code = f"import beam_tok; beam_tok.prepare(**{ {k: str(v) for k, v in flags.items()} }); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(ConfigError, match="holds a live run"):
            beam_tok.prepare(config)
        process.communicate(b"\n")
    assert beam_tok.prepare(config).run != beam_tok.prepare(config).run
