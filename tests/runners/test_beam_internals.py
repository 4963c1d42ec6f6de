"""Each part of Beam that is not public, tried on the installed Beam. Run these before allowing a newer one."""

import ast
import contextlib
import subprocess
import sys
import threading
import time
import zipfile
from unittest import mock

import apache_beam as beam
import grpc
import pytest
from apache_beam.options.pipeline_options import DirectOptions, GoogleCloudOptions, PipelineOptions
from apache_beam.runners.portability import stager
from apache_beam.utils import subprocess_server

from beam_tok import RunError
from beam_tok.runners import beam_internals, job_server
from beam_tok.runners.flink import FLINK
from beam_tok.runners.options import beam_flags
from beam_tok.runners.spark import SPARK
from tests.support import ROOT

# Those that Beam's guides or its reference tell users to import.
PUBLIC_MODULES = {
    "apache_beam",
    "apache_beam.metrics",
    "apache_beam.options.pipeline_options",
    "apache_beam.runners.runner",
    "apache_beam.transforms.resources",
    "apache_beam.transforms.window",
    "apache_beam.utils.multi_process_shared",
    "apache_beam.utils.shared",
    "apache_beam.utils.windowed_value",  # what finish_bundle must yield
}
MEETING = threading.Barrier(2)


def imports_in(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module or "", alias.name) for alias in node.names)


def test_no_other_module_imports_what_is_not_public():
    for path in (ROOT / "beam_tok").rglob("*.py"):
        if "apache_beam" in (text := path.read_text(encoding="utf-8")):
            tree = ast.parse(text)
            is_the_place = path.samefile(beam_internals.__file__)
            for module, name in imports_in(tree.body if is_the_place else ast.walk(tree)):
                if module.startswith("apache_beam"):
                    assert module in PUBLIC_MODULES and not name.startswith("_") and not is_the_place, (path, module)


def test_the_parser_lists_every_spelling_of_a_flag():
    assert {"--machine_type", "--worker_machine_type", "--flink_master"} <= set(beam_flags())


def meet(element):
    MEETING.wait(timeout=60)


def test_in_memory_workers_run_at_once_and_without_a_warning(caplog):
    options = PipelineOptions([])
    beam_internals.in_memory_threads(options.view_as(DirectOptions), 2)
    with beam.Pipeline("FnApiRunner", options) as pipeline:
        pipeline | beam.Create([(0, 0), (1, 1)], reshuffle=False) | beam.GroupByKey() | beam.Map(meet)
    assert "direct_num_workers" not in caplog.text


def test_a_steps_error_ends_in_the_note():
    with pytest.raises(ZeroDivisionError) as caught, beam.Pipeline("FnApiRunner", PipelineOptions([])) as pipeline:
        pipeline | beam.Impulse() | beam.Map(lambda element: 1 / len(element))
    assert f"by zero{beam_internals.STEP_NOTE}" in str(caught.value)


def test_beams_validator_judges_names_and_folders():
    flags = ["--project=12345", "--region=us-east1", "--temp_location=gs://b/tmp", "--staging_location=gs://bucket/a"]
    cloud = GoogleCloudOptions(flags)
    (problem,) = beam_internals.cloud_name_problems(cloud)
    assert "project number" in problem
    assert [beam_internals.is_bucket_folder(cloud, f"{name}_location") for name in ("temp", "staging")] == [False, True]


def test_the_experiment_keeps_pip_from_running(tmp_path):
    def staged(*flags):
        options = PipelineOptions(["--sdk_location=container", *flags])
        with mock.patch.object(subprocess, "check_output", return_value=b"") as pip:
            stager.Stager.create_job_resources(options, str(tmp_path))
        return pip.call_count

    assert (staged(), staged(f"--experiments={beam_internals.NO_PIP_FREEZE}")) == (1, 0)


@pytest.mark.parametrize("engine", [FLINK, SPARK], ids=lambda engine: engine.name)
def test_the_job_server_is_ours_to_start_and_its_words_reach_our_error(engine, tmp_path, monkeypatch):
    java, jar = tmp_path / "java", tmp_path / "server.jar"
    java.write_text("#!/bin/sh\necho No main class.\nexit 1\n")
    java.chmod(0o755)
    zipfile.ZipFile(jar, "w").close()
    monkeypatch.setattr(subprocess_server, "time", mock.Mock(wraps=time, sleep=lambda seconds: None))
    options = PipelineOptions([f"--job_server_java_launcher={java}", f"--{engine.jar_option}={jar}"])
    with contextlib.ExitStack() as cleanup, pytest.raises(RunError, match=r"(?s)did not start.*No main class\."):
        job_server.tidy_runner(engine, options, cleanup).create_job_service(options)


def test_a_closed_channel_is_known_by_its_error():
    with grpc.insecure_channel("localhost:1") as channel:
        closed = channel._channel
    with pytest.raises(ValueError) as caught:
        closed.check_connectivity_state(False)
    assert beam_internals.is_closed_channel(caught.value)


def test_beam_starts_without_the_libraries_that_we_hide():
    script = "import sys; from beam_tok.runners import startup; startup.import_beam_quickly(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "apache_beam" in loaded
    assert not set(beam_internals.OPTIONAL_IMPORTS) & set(loaded)


def test_the_timer_that_ends_each_stage_takes_our_period():
    from apache_beam.runners.worker.statesampler import StateSampler

    beam_internals.end_stages_promptly()
    assert StateSampler("stage", None).sampling_period_ms == 10
