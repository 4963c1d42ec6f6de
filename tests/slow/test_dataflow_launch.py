"""`beam-tok run --runner=DataflowRunner`, against a stand-in for the API."""

import functools
import json
import time
import types

import pytest
from apache_beam.runners.dataflow import dataflow_runner
from apache_beam.runners.portability.fn_api_runner import translations

from beam_tok import load_config
from beam_tok.runners import cluster
from beam_tok.runners.launch import launch
from tests.services.dataflow import IMAGE, JOB_ID, PROJECT, REGION, fake_dataflow, memory_by_step, run_graph
from tests.support import Output, cli, make_texts, run_job, write_jsonl

GB = 10**9
WITH_IMAGE = f"--sdk_container_image={IMAGE}"
CLOUD = {"project": PROJECT, "region": REGION, "temp_location": "gs://my-bucket/tmp", "sdk_container_image": IMAGE}


@pytest.fixture
def dataflow(tmp_path, monkeypatch):
    quick = types.SimpleNamespace(time=time.time, sleep=lambda seconds: time.sleep(seconds / 1000))
    monkeypatch.setattr(dataflow_runner, "time", quick)
    with fake_dataflow(tmp_path / "staging") as server:
        yield server


@pytest.fixture
def config(tmp_path, gpt2):
    sources = [
        {"name": name, "path": str(write_jsonl(tmp_path / f"{name}.jsonl", make_texts(100, seed)))}
        for seed, name in enumerate(("web", "books"))
    ]
    return {"sources": sources, "output": str(tmp_path / "out"), "tokenizer": str(gpt2), "block_size": "20kB"}


@pytest.fixture
def run_command(dataflow, tmp_path, config, gpt2):
    flags = ["--input", tmp_path / "web.jsonl", "--output", tmp_path / "out", "--tokenizer", gpt2]
    return functools.partial(cli, "run", *flags, *dataflow.options, WITH_IMAGE)


@pytest.fixture
def submit(dataflow, config):
    def without_waiting(*beam_args, **choices):
        launch(load_config(config), [*dataflow.options, WITH_IMAGE, *beam_args], wait=False, **choices)
        return dataflow.graph

    return without_waiting


def memory_of(graph, step):
    return sorted(memory for name, memory in memory_by_step(graph).items() if name.endswith(f"/{step}"))


def test_the_command_waits_for_the_job_and_gives_the_local_bytes(run_command, dataflow, tmp_path):
    done = run_command("--workers", 7)
    assert done.status == 0, done.err
    assert "Finished in" in done.out
    assert dataflow.requests[0] == ("POST", f"/v1b3/projects/{PROJECT}/locations/{REGION}/jobs")
    (pool,) = dataflow.jobs[0]["environment"]["workerPools"]
    assert (pool["numWorkers"], pool["autoscalingSettings"]["maxNumWorkers"]) == (7, 7)
    assert {image["containerImage"] for image in pool["sdkHarnessContainerImages"]} == {IMAGE}
    assert Output(tmp_path / "out").digests() == run_job(tmp_path / "web.jsonl", tmp_path / "local").digests() != {}


def test_the_jobs_page_is_announced_and_nothing_is_waited_for(submit, dataflow, tmp_path):
    submit(announce=(pages := []).append)
    assert pages == [f"https://console.cloud.google.com/dataflow/jobs/{REGION}/{JOB_ID}?project={PROJECT}"]
    assert [method for method, _ in dataflow.requests] == ["POST"]
    assert not (tmp_path / "out/manifest.json").exists()


def test_our_own_message_is_dug_out_of_a_failed_job(run_command, tmp_path):
    bad = write_jsonl(tmp_path / "web.jsonl", make_texts(6000))
    bad.write_bytes(bad.read_bytes() + b'{"text": "cut off\n')
    done = run_command()
    assert done.status == 1
    assert done.err.splitlines()[-1].startswith(f"Error: {bad} line 6")
    assert "Traceback" not in done.err


@pytest.mark.parametrize(
    ("state", "errors", "message"),
    [("FAILED", ["Quota 'CPUS' exceeded."], "Quota 'CPUS' exceeded."), ("CANCELLED", [], "The job was cancelled.")],
)
def test_a_job_that_the_service_ends_is_a_failed_run(run_command, dataflow, state, errors, message):
    dataflow.state, dataflow.errors = state, errors
    done = run_command()
    assert done.status == 1
    assert message in done.err


def test_a_refused_job_shows_the_reason(run_command, dataflow):
    dataflow.refusal = "The Dataflow API is not enabled."
    done = run_command()
    assert done.status == 1
    assert "could not be submitted" in done.err
    assert dataflow.refusal in done.err


def test_a_dry_run_submits_nothing_and_discards_nothing(run_command, dataflow):
    done = run_command("--dry_run=true")
    assert (done.status, dataflow.requests) == (0, [])
    assert "no job is submitted" in done.err
    assert run_command("--dry_run=true", "--overwrite").status == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"region": None}, "Add --region="),
        ({"project": None, "temp_location": None}, "Add --project=my-project --temp_location=gs://"),
        ({"temp_location": "/tmp/x"}, "--temp_location is /tmp/x; write gs://"),
        ({"temp_location": "gs://b/tmp"}, "--temp_location is gs://b/tmp"),
        ({"staging_location": "staging"}, "--staging_location is staging"),
        ({"project": "12345"}, "not project number"),
        ({"job_name": "My Job"}, "Invalid job_name"),
        ({"regoin": "x"}, 'Did you mean "--region"'),
        ({"runner": "DataflowRuner"}, 'Did you mean "DataflowRunner"'),
        ({"setup_file": "nowhere/setup.py"}, "no such file"),
        ({"input": "data/web"}, "data/web: Dataflow's workers can't see local paths"),
        ({"output": "out"}, "out: Dataflow's workers can't see local paths"),
        ({"tokenizer": "new.model", "set": "tokenizer.train=true"}, "new.model: Dataflow's workers can't see"),
        ({"set": "storage_options.hf.token=hf_abc"}, "spells out a secret"),
        ({"input": "https://files.example/a.jsonl?signature=abc"}, "spells out a secret"),
        ({"set": "storage_options.hf.token=env:TOKEN", "sdk_container_image": None}, "refers to env:TOKEN"),
    ],
)
def test_a_mistake_stops_the_launch_before_any_file_or_call(changes, message, tmp_path, monkeypatch):
    # Both Beam and our planning come after this call, so no mistake that slips through can reach a cloud.
    monkeypatch.setattr(cluster, "new_pipeline", lambda options: pytest.fail("The mistake was not caught"))
    monkeypatch.chdir(tmp_path)
    flags = {"input": "gs://my-bucket/web", "output": "gs://my-bucket/out", "tokenizer": "gs://my-bucket/tokenizer"}
    flags |= {"runner": "DataflowRunner", **CLOUD, **changes}
    done = cli("run", *(f"--{name}={value}" for name, value in flags.items() if value))
    assert done.status == 2
    assert message in done.err
    assert "hf_abc" not in done.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flag", ["--resource_hints=min_ram=lots", "--resource_hints=minram=1GB"])
def test_options_that_beam_refuses_leave_no_output(flag, run_command, dataflow, tmp_path):
    assert (run_command(flag).status, dataflow.requests) == (2, [])
    assert not (tmp_path / "out").exists()


def test_an_output_that_cannot_be_written_is_no_job(run_command, dataflow, tmp_path):
    done = run_command("--output", tmp_path / "web.jsonl" / "out")
    assert (done.status, dataflow.requests) == (2, [])


@pytest.mark.parametrize(
    ("block_size", "flags", "memory"),
    [
        ("32MB", [], 1 * GB + 2 * 1112 * 10**6),
        ("200MB", [], 1 * GB + 2 * 3800 * 10**6),
        ("200MB", ["--resource_hints=cpu_count=4"], 1 * GB + 4 * 3800 * 10**6),
        ("200MB", ["--resource_hints=min_ram=5GB"], 5 * GB),
    ],
)
def test_the_default_hint_follows_the_block_size_and_the_cores(submit, config, block_size, flags, memory):
    config["block_size"] = block_size
    assert set(memory_by_step(submit(*flags)).values()) == {memory}


@pytest.mark.parametrize("settings", [{}, {"shuffle": True, "dedup": "exact"}])
def test_a_sources_steps_share_its_hint_and_stay_fused(submit, config, tmp_path, settings):
    config["sources"][1]["memory"] = "8GB"
    config |= settings
    graph = submit()
    steps = ["ReadUnit", "Curate", "Tokenize", *(["Send"] if settings else ["Pack", "WriteAndCount"])]
    passes = 3 if settings else 1  # dedup and the shuffle each read the text before the last pass does
    for step in steps:
        times = passes if step == "ReadUnit" else 1
        assert memory_of(graph, step) == [2_200_640_000] * times + [8 * GB] * times

    phases = [translations.annotate_downstream_side_inputs, translations.expand_gbk, translations.greedily_fuse]
    _, stages = translations.create_and_optimize_stages(graph, phases, frozenset(), use_state_iterables=False)
    fused = [{each.unique_name.rpartition("/")[2] for each in stage.transforms} for stage in stages]
    assert sum(names >= set(steps) for names in fused) == 2

    run_graph(graph)
    assert Output(tmp_path / "out").digests() == run_job(**{**config, "output": tmp_path / "local"}).digests() != {}


def test_the_graph_does_not_grow_with_the_plan(submit, config, tmp_path):
    config |= {"dedup": "exact", "shuffle": True, "block_size": 1}
    small = submit().ByteSize()
    (tmp_path / "many").mkdir()
    for number in range(12_000):
        (tmp_path / "many" / f"{'long-name-' * 10}{number}.txt").write_text("Some text.")
    config["sources"][0]["path"] = str(tmp_path / "many")
    large = submit(overwrite=True).ByteSize()
    assert len(list(tmp_path.glob("out/.beam_tok/*/units/*"))) == 2
    assert large < 1.05 * small < 500_000


def test_json_says_whether_a_job_was_submitted(run_command):
    results = [json.loads(run_command("--json", flag).out) for flag in ("--dry_run=true", "--no-wait")]
    assert [(each["state"], each["job_ids"], each["manifest"]) for each in results] == [
        ("not_submitted", [], None),
        ("submitted", [JOB_ID], None),
    ]
