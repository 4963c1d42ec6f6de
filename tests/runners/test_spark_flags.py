"""Spark's defaults and launch checks, and the error for a job server that can't be downloaded. No Java is started."""

import shlex
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from apache_beam.options.pipeline_options import JobServerOptions, PortableOptions, SparkRunnerOptions
from apache_beam.utils.subprocess_server import JavaJarServer

from beam_tok import ConfigError, load_config, pipeline_options
from beam_tok.cli.jobs import print_how_to_resume
from beam_tok.runners.cluster import check_reach
from beam_tok.runners.job_server import BUILD_FILE
from beam_tok.runners.spark import MOST_TASKS, SPARK, set_tasks
from tests.support import cli, write_jsonl

# Any program will do for Java: it is looked for, never run.
JAVA = f"--job_server_java_launcher={sys.executable}"


@pytest.fixture
def master():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"--spark_master_url=spark://127.0.0.1:{server.getsockname()[1]}"


def options_for(*flags, workers=None, **settings):
    given = [
        f"--job_server_jvm_properties=-Dspark.{name.replace('_', '.')}={value}" for name, value in settings.items()
    ]
    return pipeline_options(["--runner=SparkRunner", JAVA, *flags, *given], workers=workers)


def spark_sees(options):
    return dict(each[2:].split("=", 1) for each in options.view_as(JobServerOptions).job_server_jvm_properties)


def test_each_core_gets_an_executor_that_starts_its_own_worker(master):
    options = options_for(master, workers=6)
    portable, settings = options.view_as(PortableOptions), spark_sees(options)
    assert (settings["spark.executor.cores"], settings["spark.cores.max"]) == ("1", "6")
    assert portable.environment_type == "PROCESS"
    assert portable.lookup_environment_option("process_command").endswith("beam-tok-worker")


def test_the_users_settings_win_and_ours_follow_them(master):
    command = "--environment_options=process_command=/opt/boot"
    options = options_for(master, command, executor_cores=4, task_maxFailures=3, default_parallelism=200)
    set_tasks(options, 7)
    portable, settings = options.view_as(PortableOptions), spark_sees(options)
    assert (portable.sdk_worker_parallelism, portable.environment_options) == ("4", ["process_command=/opt/boot"])
    assert settings["spark.default.parallelism"] == "200"
    assert settings["spark.excludeOnFailure.task.maxTaskAttemptsPerNode"] == "2"


def test_a_variable_for_the_workers_leaves_them_their_command():
    portable = options_for("--environment_options=process_variables=A=1").view_as(PortableOptions)
    assert portable.lookup_environment_option("process_command").endswith("beam-tok-worker")


@pytest.mark.parametrize(("blocks", "tasks"), [(7, 7), (10**7, MOST_TASKS)])
def test_a_stage_has_a_task_for_each_block(blocks, tasks):
    set_tasks(options := options_for(), blocks)
    assert spark_sees(options)["spark.default.parallelism"] == str(tasks)


def test_without_a_master_workers_sets_the_threads_and_local_paths_will_do(caplog):
    options = options_for(workers=3)
    assert options.view_as(SparkRunnerOptions).spark_master_url == "local[3]"
    assert options.view_as(PortableOptions).sdk_worker_parallelism == "3"
    check_reach(load_config({"sources": "web", "output": "out"}), options)
    assert not caplog.records


def test_one_master_of_several_is_enough(master):
    assert spark_sees(options_for(master.replace("//", "//127.0.0.1:1,")))["spark.executor.cores"] == "1"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--spark_master_url=spark://127.0.0.1:1", "No Spark master answers at 127.0.0.1:1"),
        ("--spark_master_url=localhost:7077", "Use spark://HOST:PORT"),
        ("--spark_master_url=spark://localhost", "Use spark://HOST:PORT"),
        ("--spark_master_url=yarn", "spark-submit"),
        ("--spark_master_url=local[3]", "Leave it or --workers out"),
        ("--job_endpoint=localhost:1", "Set spark.cores.max"),
        ("--spark_job_server_jar=nowhere.jar", "there is no such file"),
        ("--job_server_java_launcher=no-java", "Spark job server needs Java"),
        ("--parallelism=4", "Use --workers"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(flag, message):
    with pytest.raises(ConfigError, match=message):
        options_for(flag, workers=2)


def test_a_job_without_executors_gets_a_warning():
    line = "[task-starvation-timer] WARN TaskSchedulerImpl - Initial job has not accepted any resources; check your"
    assert "no executor" in SPARK.warning_for(line)
    assert SPARK.warning_for("[main] INFO JobServerDriver - JobService started on localhost:1") is None


@pytest.mark.parametrize("flags", [[], ["--job_endpoint=localhost:1"]])
def test_after_ctrl_c_only_a_job_on_another_job_server_is_said_to_go_on(flags, capsys):
    print_how_to_resume(["run", "job.yaml", "--runner=SparkRunner", *flags])
    assert ("is still running" in capsys.readouterr().err) is bool(flags)


class Missing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(("engine", "version"), [("Spark", "-Dspark=3.5.10"), ("Flink", "-Dflink=2.2")])
def test_a_job_server_that_was_never_published_can_be_built(engine, version, tmp_path, monkeypatch):
    paths = [
        "--input",
        write_jsonl(tmp_path / "a.jsonl", ["Text."]),
        "--output",
        tmp_path / "out",
        "--tokenizer=absent",
    ]
    with HTTPServer(("127.0.0.1", 0), Missing) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        for name in ("MAVEN_CENTRAL_REPOSITORY", "GOOGLE_MAVEN_MIRROR"):
            monkeypatch.setattr(JavaJarServer, name, f"http://127.0.0.1:{server.server_port}/{name}")
        done = cli("run", *paths, f"--runner={engine}Runner", JAVA, f"--jar_cache_dir={tmp_path / 'jars'}")
        server.shutdown()
    problem, fix, command = done.err.splitlines()
    assert done.status == 2 and not (tmp_path / "out").exists()
    assert f"beam-runners-{engine.lower()}" in problem and problem.endswith("404: Not Found.")
    assert f"--{engine.lower()}_job_server_jar=beam-job-server/job-server.jar" in fix
    assert shlex.split(command, comments=True) == ["mvn", "--quiet", "--file", str(BUILD_FILE), version, "package"]
