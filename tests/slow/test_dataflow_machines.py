"""The machines that a job gets from the stand-in for Dataflow, which goes by the service's documented rules."""

import pytest

from beam_tok import ConfigError, load_config
from beam_tok.runners.launch import launch
from pipelines import dataflow_template
from tests.services.dataflow import IMAGE, fake_dataflow
from tests.services.dataflow_rules import MACHINES
from tests.support import make_texts, write_jsonl

GB = 10**9


@pytest.fixture
def dataflow(tmp_path):
    with fake_dataflow(tmp_path / "staging") as server:
        server.options.append(f"--sdk_container_image={IMAGE}")
        yield server


@pytest.fixture
def submit(dataflow, tmp_path, gpt2):
    def submit(*flags, memory=None, block_size="32MB", workers=None):
        web, books = (str(write_jsonl(tmp_path / f"{name}.jsonl", make_texts(3))) for name in ("web", "books"))
        sources = [{"name": "web", "path": web}, {"name": "books", "path": books, "memory": memory}]
        config = {"sources": sources, "output": str(tmp_path / "out"), "tokenizer": str(gpt2), "block_size": block_size}
        launch(load_config(config), [*dataflow.options, *flags], workers=workers, wait=False)

    return submit


@pytest.mark.parametrize(
    ("flags", "settings", "warning"),
    [
        (["--machine_type=n2-standard-8"], {}, None),
        (["--worker_machine_type", "n2-standard-8"], {"memory": "64GB"}, 'memory of source "books" has no effect'),
        (["--machine_type=n2-standard-8", "--resource_hint=minRam=8GB"], {}, "would override --machine_type"),
        (["--machine_type=n2-standard-8"], {"block_size": "400MB"}, "8 cores of n2-standard-8 may need 57 GB"),
        (["--machine_type=n2-custom-8-8192"], {}, "8 cores of n2-custom-8-8192 may need 9.9 GB"),
        (["--machine_type=e2-medium"], {}, None),
    ],
)
def test_every_step_runs_on_the_machine_type_that_was_asked_for(submit, dataflow, caplog, flags, settings, warning):
    submit(*flags, **settings)
    assert dataflow.machines() == {" ".join(flags).replace("=", " ").split()[1]}
    ours = [record.message for record in caplog.records if record.module in ("dataflow", "memory")]
    assert [warning in message for message in ours] == ([True] if warning else [])


@pytest.mark.parametrize("spelling", ["machine_type", "workerMachineType", "worker-machine-type"])
def test_the_template_keeps_the_machine_type_and_the_workers(dataflow, tmp_path, gpt2, spelling):
    source = write_jsonl(tmp_path / "web.jsonl", make_texts(3))
    parameters = {"input": source, "output": tmp_path / "out", "tokenizer": gpt2, "set": "sources.0.memory=9GB"}
    parameters |= {spelling: "n2-standard-8", "workers": 50, "maxNumWorkers": 40}
    assert dataflow_template.main([*(f"--{key}={value}" for key, value in parameters.items()), *dataflow.options]) == 0
    assert (dataflow.machines(), dataflow.workers_after_a_serial_stage()) == ({"n2-standard-8"}, 40)


@pytest.mark.parametrize(("flags", "cores"), [([], 2), (["--resource_hints=cpu_count=16"], 16)])
def test_whichever_machine_meets_our_hints_has_memory_for_all_its_cores(submit, dataflow, flags, cores):
    submit(*flags, block_size="200MB")
    assert {MACHINES[name][0] for name in dataflow.machines()} == {cores}
    assert min(MACHINES[name][1] for name in dataflow.machines()) >= GB + cores * 3.8 * GB


def test_a_source_that_needs_much_memory_gets_a_machine_that_exists(submit, dataflow):
    submit(memory="100GB")
    assert dataflow.machines("Steps 100000000000/") == {"n4-highmem-16"}
    assert {MACHINES[name][0] for name in dataflow.machines("Steps default/")} == {2}


def test_the_users_own_memory_hint_is_not_tied_to_a_number_of_cores(submit, dataflow):
    submit("--resource_hints=min_ram=200GB")
    assert dataflow.machines() == {"n4-highmem-32", "n4-standard-64", "n4-highmem-64"}


@pytest.mark.parametrize(
    "flag",
    [
        "--flexrs_goal=COST_OPTIMIZED",
        "--dataflow_service_options=worker_accelerator=type:nvidia-l4;count:1;install-nvidia-driver",
        "--worker_disk_type=compute.googleapis.com/projects/p/zones/z/diskTypes/hyperdisk-balanced",
        "--disk_provisioned_iops=5000",
        "--disk_provisioned_throughput_mibps=200",
    ],
)
def test_no_hint_is_sent_where_it_would_fail_the_job(submit, dataflow, caplog, flag):
    submit(flag, memory="16GB")
    assert dataflow.machines() == {"the default"}
    assert "has no effect" in caplog.text


def test_a_machine_type_is_refused_where_the_service_takes_none(submit, dataflow, tmp_path):
    with pytest.raises(ConfigError, match="Prime chooses its own machines"):
        submit("--machine_type=n2-standard-8", "--experiments=enable_prime")
    assert (dataflow.requests, (tmp_path / "out").exists()) == ([], False)


@pytest.mark.parametrize(
    ("flags", "workers", "kept"),
    [
        (["--dataflow_service_options=enable_image_streaming"], 50, 50),
        (["--num_workers=20"], None, 20),
        (["--autoscaling_algorithm=NONE"], 50, 50),
        (["--dataflow_service_option=min_num_workers=3"], 50, 3),
        (["--experiments=min_num_workers=3"], 50, 3),
        (["--max_num_workers=50"], None, 1),
    ],
)
def test_the_workers_are_kept_through_serial_stages(submit, dataflow, flags, workers, kept):
    submit(*flags, workers=workers)
    assert dataflow.workers_after_a_serial_stage() == kept
