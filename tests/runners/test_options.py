import pytest
from apache_beam.options.pipeline_options import PipelineOptions

from beam_tok import ConfigError, pipeline_options
from beam_tok.runners import dataflow
from beam_tok.runners.options import parse_options, runner_kind
from tests.support import ROOT

DATAFLOW = ["--runner=DataflowRunner", "--project=my-project", "--region=us-east1", "--temp_location=gs://bucket/tmp"]


def given(*arguments, **choices):
    return pipeline_options(arguments, **choices).get_all_options(drop_default=True)


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ([], "local"),
        (["--runner", "direct"], "local"),
        (["--runner=FnApiRunner"], "local"),
        (["--runner=flinkrunner"], "flink"),
        (["--runner=Dataflow"], "dataflow"),
        (["--runner=PortableRunner"], "other"),
    ],
)
def test_runners_are_named_as_beam_allows(arguments, kind):
    assert runner_kind(PipelineOptions(arguments)) == kind


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--runner=FlnkRunner"], 'Did you mean "FlinkRunner"'),
        (["--temp-location=x"], 'Did you mean "--temp_location"'),
        (["--temp_loc=x"], "Unknown option --temp_loc"),
        (["--seq_len", "8"], 'Did you mean "--seq-len"'),
        (["--object_reuse"], "Unknown option --object_reuse"),
        (["--runner=FlinkRunner", "--paralelism=2"], 'Did you mean "--parallelism"'),
        (["--num_workers=many"], "--num_workers"),
        (["--region"], "--region"),
        (["--no_auth", "data.jsonl"], 'Unexpected argument "data.jsonl"'),
    ],
)
def test_a_wrong_option_is_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        parse_options(arguments, ["--seq-len"])


@pytest.mark.parametrize("flags", [["--execution_retry_delay=3"], ["--execution_retry_delay", "3"]])
def test_options_of_beams_java_side_are_kept(flags):
    options = parse_options(["--runner=FlinkRunner", *flags])
    assert options.get_all_options(retain_unknown_options=True)["execution_retry_delay"] == "3"


def test_a_local_pipeline_gets_threads_and_a_runner_that_downloads_nothing():
    expected = {"runner": "FnApiRunner", "direct_num_workers": 3}  # the default mode, in_memory, opens no port
    assert given("--runner=DirectRunner", workers=3) == expected
    assert given("--direct_running_mode=multi_threading", workers=3) == expected
    assert given("--direct_running_mode=multi_processing")["direct_running_mode"] == "multi_processing"


@pytest.mark.parametrize(
    ("flags", "pool"),
    [([], (9, 9)), (["--num_workers=20"], (20, 20)), (["--num_workers=2"], (2, 9)), (["--max_num_workers=4"], (4, 4))],
)
def test_workers_are_dataflows_machines_unless_beams_flags_say_more(flags, pool):
    options = given(*DATAFLOW, *flags, workers=9)
    assert (options["num_workers"], options["max_num_workers"]) == pool


def test_workers_is_refused_where_it_would_do_nothing():
    with pytest.raises(ConfigError, match="--workers"):
        given("--runner=PortableRunner", workers=2)


def test_dataflow_gets_the_package_from_the_checkout_unless_an_image_holds_it(monkeypatch):
    assert given(*DATAFLOW)["setup_file"] == str(ROOT / "setup.py")
    assert "setup_file" not in given(*DATAFLOW, "--sdk_container_image=registry.example/a")
    monkeypatch.chdir(ROOT)
    assert given(*DATAFLOW, "--setup_file=setup.py")["setup_file"] == str(ROOT / "setup.py")


def test_without_a_checkout_the_user_is_asked_how_to_ship_the_package(monkeypatch, tmp_path):
    monkeypatch.setattr(dataflow, "_OUR_SETUP_FILE", tmp_path / "setup.py")
    with pytest.raises(ConfigError, match=r"--setup_file.*--sdk_container_image"):
        given(*DATAFLOW)
