"""What holds for every cluster: the checks of paths and secrets, workers' versions, and errors that come back."""

import dataclasses

import pytest
from apache_beam.options.pipeline_options import PipelineOptions

import beam_tok
from beam_tok import ConfigError, InputError, RunError, load_config
from beam_tok.pipeline.worker import Worker
from beam_tok.runners.cluster import check_reach
from beam_tok.runners.failures import error_from
from tests.support import cli, write_jsonl

REMOTE = ["--runner=FlinkRunner", "--flink_master=flink.example:8081"]
JAVA_STACK = "\n\tat org.apache.flink.Task.run(Task.java:1)\n\tat java.base/java.lang.Thread.run(Thread.java:2)"


def check(flags, **settings):
    check_reach(load_config({"sources": "s3://b/web", "output": "s3://b/out", **settings}), PipelineOptions(flags))


def test_local_paths_are_refused_for_workers_in_containers():
    with pytest.raises(ConfigError, match="out, web: workers in Beam's containers can't see local paths"):
        check(REMOTE, output="out", sources={"path": ["s3://b/web", "web"]})


@pytest.mark.parametrize("flags", [REMOTE, ["--runner=PortableRunner", "--job_endpoint=jobs.example:8099"]])
def test_local_paths_on_other_machines_may_be_a_shared_mount(flags, caplog):
    check([*flags, "--environment_type=EXTERNAL"], output="/mnt/out")
    assert "/mnt/out: a local path must be a mount" in caplog.text


def test_a_local_tokenizer_is_no_obstacle(gpt2, caplog):
    check(REMOTE, tokenizer=str(gpt2))
    assert not caplog.records


def test_a_secret_may_be_spelled_out_only_for_workers_in_this_process():
    spelled_out = {"storage_options": {"s3": {"secret": "abc"}}}
    check(["--runner=FlinkRunner"], **spelled_out)
    check(REMOTE, storage_options={"s3": {"secret": "env:S3_SECRET"}})
    for settings in (spelled_out, {"filter": {"custom": {"path": "a.b", "args": {"api_key": "abc"}}}}):
        with pytest.raises(ConfigError, match="spells out a secret"):
            check(REMOTE, **settings)


@pytest.fixture
def flags(tmp_path, gpt2):
    return {"input": write_jsonl(tmp_path / "a.jsonl", ["Text."]), "output": tmp_path / "out", "tokenizer": gpt2}


def test_a_missing_jar_leaves_no_output(flags):
    words = [f"--{name}={value}" for name, value in flags.items()]
    done = cli("run", *words, "--runner=FlinkRunner", "--flink_job_server_jar=nowhere.jar")
    assert done.status == 2
    assert "nowhere.jar" in done.err
    assert not flags["output"].exists()


def test_a_worker_refuses_other_versions_than_the_launchers(flags):
    job = beam_tok.prepare(**flags)
    assert Worker(job).plan.run == job.run
    with pytest.raises(RunError, match=f"A worker has beam-tok {beam_tok.__version__}, but .* with 0.0.1"):
        Worker(dataclasses.replace(job, beam_tok_version="0.0.1"))
    with pytest.raises(RunError, match=f"A worker has tokenizers {job.versions['tokenizers']}, but .* with 0.1"):
        Worker(dataclasses.replace(job, versions=job.versions | {"tokenizers": "0.1"}))


@pytest.mark.parametrize("ending", ["", "\n", " [while running 'Read']\n", "\n\nmore", JAVA_STACK])
def test_our_error_is_found_in_a_runners_text(ending):
    error = error_from(f"RuntimeError: Traceback:\n  File x\nbeam_tok.sources.records.FileError: a.jsonl: bad.{ending}")
    assert (type(error), str(error)) == (InputError, "a.jsonl: bad.")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Traceback:\nMemoryError", "ran out of memory"),
        ("Out of memory: Killed process 7 (python)", "ran out of memory"),
        ("ModuleNotFoundError: No module named 'beam_tok'", "lacks beam-tok"),
        (f"java.lang.OutOfMemoryError: Metaspace{JAVA_STACK}", "\njava.lang.OutOfMemoryError: Metaspace"),
        (f'java.io.IOException: Cannot run program "/opt/worker": error=2{JAVA_STACK}', "can't start /opt/worker"),
        (f"java.lang.IllegalStateException: Process died with exit code 1{JAVA_STACK}", "status 1 as it started"),
        (f"SparkException: Lost task 0.0: java.lang.OutOfMemoryError: Java heap space{JAVA_STACK}", "executor.memory"),
        ("IllegalStateException: Cannot call methods on a stopped SparkContext.", "--spark_master_url"),
        ("OSError: https://me:hunter2@files.example/a", "https://files.example/a"),
    ],
)
def test_other_failures_are_explained_without_secrets_or_javas_stack(text, message):
    explained = str(error_from(text))
    assert message in explained
    assert "hunter2" not in explained
    assert "Task.java" not in explained
