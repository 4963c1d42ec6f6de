"""Our job on a real Spark cluster with two executors, compared with the same job on this machine."""

import collections
import re
import signal
import subprocess
import time

import psutil
import pytest
import yaml

from beam_tok import load_config
from beam_tok.runners.launch import launch
from tests.services.clusters import hold_at_a_shard
from tests.services.spark import spark_cluster
from tests.slow.every_step import assert_every_step_had_work, job_with_every_step
from tests.support import COMMAND, Output, cli, make_texts, run_job, write_jsonl

TIMEOUT_SECONDS = 1800
STEPS = """
import os, signal

def die(document):
    if document["text"] == "Marked.":
        os.kill(os.getpid(), signal.SIGKILL)

def die_once(document, marker):
    if document["text"] == "Marked." and os.path.exists(marker):
        os.unlink(marker)
        die(document)

def fail(document):
    if document["text"] == "Marked.":
        raise ValueError("the service is down")
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with spark_cluster(tmp_path_factory.mktemp("spark")) as running:
        for folder in running.folders:
            (folder / "own_steps.py").write_text(STEPS)
        yield running


@pytest.fixture
def config(cluster, tmp_path, gpt2, monkeypatch):
    monkeypatch.chdir(cluster.folders[0])
    for number in range(2):
        write_jsonl(tmp_path / f"web/part{number}.jsonl", make_texts(60, seed=number, words=(60, 80)))
    return {
        "sources": [{"name": "web", "path": str(tmp_path / "web")}],
        "output": str(tmp_path / "spark"),
        "tokenizer": {"path": str(gpt2)},
        "block_size": "40kB",
        "pack": {"seq_len": 128},
    }


def stored(config, folder):
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


def mark_last_file(folder, ending=b'{"text": "Marked."}\n'):
    """Add a file whose last line is too far in for the launch's own look at the input."""
    path = write_jsonl(folder / "web/part9.jsonl", make_texts(8000, seed=9))
    path.write_bytes(path.read_bytes() + ending)
    return path


def assert_equals_a_local_run(config, folder):
    on_spark, local = Output(folder / "spark"), run_job(**{**config, "output": folder / "local"})
    assert len(local.digests()) > 2
    assert on_spark.digests() == local.digests()
    assert {**on_spark.manifest, "config": None} == {**local.manifest, "config": None}
    return on_spark


def the_error(done):
    """Return the one line that a failed command has printed besides its progress and warnings."""
    (line,) = (line for line in done.err.splitlines() if not line.startswith(("Tokenizing", "Warning: Spark has")))
    assert done.status == 1
    return line


def test_every_kind_of_corpus_step_gives_the_local_bytes_though_an_executor_is_killed(cluster, config, tmp_path):
    config |= {**job_with_every_step(tmp_path / "web", tmp_path / "books.jsonl"), "block_size": "64kB"}
    marker, log = tmp_path / "held", tmp_path / "log"
    hold_at_a_shard(cluster.folders, tmp_path / "spark", marker)
    with log.open("w") as stream:
        command = [*COMMAND, "run", stored(config, tmp_path), *cluster.options]
        launcher = subprocess.Popen(command, stdout=stream, stderr=stream)
    try:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not marker.is_symlink():
            assert launcher.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        assert [app["cores"] for app in cluster.state()["activeapps"]] == [2]
        worker = psutil.Process(int(marker.readlink().name))
        assert worker in cluster.processes()
        assert list(tmp_path.glob("spark/train/*.parquet")) and not (tmp_path / "spark/manifest.json").exists()
        worker.parent().kill()
        assert launcher.wait(TIMEOUT_SECONDS) == 0, log.read_text()
    finally:
        launcher.send_signal(signal.SIGINT)  # which also stops its job server
        launcher.wait()
    assert len(re.findall("Warning: Spark lost executor", log.read_text())) == 1
    assert not re.search("java|Exception|Traceback", log.read_text())
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE
    assert cluster.job_server_pids() == []
    assert_every_step_had_work(assert_equals_a_local_run(config, tmp_path))


def test_counters_equal_the_manifest_though_a_python_worker_is_killed(cluster, config, tmp_path):
    mark_last_file(tmp_path)
    config |= {"curate": [{"own_steps.die_once": {"marker": str(tmp_path / "die")}}], "block_size": "2MB"}
    (tmp_path / "die").touch()
    launched = launch(load_config(config), cluster.options)
    assert not (tmp_path / "die").exists()
    counters = collections.Counter()
    for counter in launched.result.metrics().query()["counters"]:
        if counter.key.metric.namespace == "beam_tok":
            counters[counter.key.metric.name] += counter.result
    names = ("documents_read", "documents_written", "tokens", "sequences", "padding")
    assert {name: counters[name] for name in names} == {name: getattr(launched.manifest.totals, name) for name in names}
    assert (counters["documents_read"], counters["shards"]) == (8121, len(launched.manifest.shards))
    assert_equals_a_local_run(config, tmp_path)


def test_a_bad_record_arrives_as_our_own_line(cluster, config, tmp_path):
    bad = mark_last_file(tmp_path, b'{"text": "cut off\n')
    line = the_error(cli("run", stored(config, tmp_path), "--set", "block_size=4MB", *cluster.options))
    assert line.startswith(f"Error: {bad} line 8") and "on_bad_record" in line and "while running" not in line
    assert not (tmp_path / "spark/manifest.json").exists()
    assert cluster.job_server_pids() == []


@pytest.mark.parametrize(
    ("step", "message"),
    [("fail", r'"own_steps.fail", on .* raised ValueError: the service is down'), ("die", "Python worker was killed")],
)
def test_a_failing_step_is_explained_by_spark_without_a_cluster(cluster, config, tmp_path, step, message):
    mark_last_file(tmp_path)
    config |= {"curate": [f"own_steps.{step}"], "block_size": "4MB"}
    options = [flag for flag in cluster.options if not flag.startswith("--spark_master_url")]
    line = the_error(cli("run", stored(config, tmp_path), "--workers=1", *options))
    assert re.search(message, line) and "while running" not in line
