"""`verify` and `export` give a cluster's user the findings and the bytes of one machine.

The graph goes to the stand-in for Dataflow, which runs it.
"""

import pickle
import shutil

import pytest

import beam_tok
from beam_tok.corpus.operations import Map, Reduce, run_in_memory
from beam_tok.pipeline import tool_job
from beam_tok.runners import cluster_launch
from tests.masks import run_masked
from tests.services.dataflow import IMAGE, fake_dataflow
from tests.slow.on_a_runner import assert_tools_agree
from tests.support import cli, make_texts, run_job, write_jsonl
from tests.tools.export.readers import files_in
from tests.tools.verify.forging import copy_of, flip_a_byte, forge

CLUSTER = ["--runner=PortableRunner"]
OUTPUTS = {
    "plain": {"pack": {"seq_len": 48, "tail": "drop"}, "save_documents": True},
    "mixed": {"pack": {"seq_len": 48}, "shuffle": True, "save_documents": True},
    "unpacked": {"pack": {"seq_len": 48, "strategy": "none"}, "shuffle": True},
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("tools")
    sources = [
        {"name": name, "path": write_jsonl(root / f"{name}.jsonl", make_texts(count, count))}
        for name, count in {"web": 120, "code": 50, "rare": 3}.items()
    ]
    settings = {"block_size": 6000, "validation": {"fraction": 0.1}}
    made = {name: run_job(sources, root / name, **settings, **own) for name, own in OUTPUTS.items()}
    talk = run_masked(root / "code.jsonl", root / "talk", pack={"strategy": "none"})
    both = [sources[0], {"name": "talk", "path": talk.path}]
    return made | {"masked": run_job(both, root / "masked", block_size=6000, **OUTPUTS["unpacked"])}


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr(tool_job, "TASK_BYTES", 8000)
    monkeypatch.setattr("beam_tok.tools.export.origin.PART_TOKENS", 1500)
    monkeypatch.setattr("beam_tok.tools.export.origin._PIECES_BYTES", 10_000)


@pytest.fixture
def retrying(monkeypatch):
    """Stands in for a runner that does everything twice, in new workers. It returns the number of tasks by pass."""
    tasks = {}

    def launch_tool(job, *_):
        def twice(name, number, given):
            for _ in range(2):
                worker, own = pickle.loads(pickle.dumps((job, given)))
                made = worker.operations()[name][number].function(own)
                assert number == 3 or "manifest" not in vars(worker)  # only listing and summing up may read all of it
            tasks[name] = tasks.get(name, 0) + (number == 2)
            return made

        with job.on_a_cluster():
            for name, (start, *_) in pickle.loads(pickle.dumps(job)).operations().items():
                each = Map("Each", lambda task, name=name: twice(name, 2, task))
                finish = Reduce("Finish", lambda results, name=name: twice(name, 3, list(results)[::-1]))
                run_in_memory([start, each, finish], [])

    monkeypatch.setattr(cluster_launch, "launch_tool", launch_tool)
    return tasks


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain", {"format": "megatron", "part_size": 3000}),
        ("plain", {"format": "npy", "sequences_per_shard": 7}),
        ("mixed", {"format": "megatron", "part_size": 3000}),
        ("mixed", {"format": "npy", "sequences_per_shard": 40}),
        ("mixed", {"format": "levanter"}),
        ("unpacked", {"format": "npy", "sequences_per_shard": 1}),
        ("masked", {"format": "npy", "sequences_per_shard": 9}),
    ],
)
def test_an_export_in_many_tasks_has_the_bytes_of_one(outputs, retrying, tmp_path, name, options):
    to = tmp_path / "to"
    alone = beam_tok.export(outputs[name].path, to=to, workers=1, **options), files_in(to)
    shutil.rmtree(to)
    assert (beam_tok.export(outputs[name].path, to=to, beam_args=CLUSTER, **options), files_in(to)) == alone
    assert retrying["Export"] > 5 and not (to / ".beam_tok").exists()
    is_separated = name in ("unpacked", "masked") or (name, options["format"]) == ("mixed", "megatron")
    assert retrying.get("SeparateSources", 0) > 2 if is_separated else "SeparateSources" not in retrying


def test_an_export_is_repaired_and_replaced_and_the_workers_warnings_reach_the_user(outputs, retrying, tmp_path):
    def export(*flags):
        return cli("export", outputs["mixed"].path, "--format", "megatron", "--to", tmp_path, *flags)

    export("--part-size", 3000)
    whole, (damaged, *sound) = files_in(tmp_path), sorted(tmp_path.glob("train/*/*.bin"))
    inodes = [file.stat().st_ino for file in sound]
    flip_a_byte(damaged)
    left = tmp_path / f".beam_tok/export-{'0' * 32}/pieces/0"  # by a launcher that was killed
    left.parent.mkdir(parents=True)
    left.touch()
    assert "is written again" in export("--part-size", 3000, *CLUSTER).err
    next(tmp_path.glob("train/*/*.changed-*")).unlink()
    assert (files_in(tmp_path), [file.stat().st_ino for file in sound]) == (whole, inodes)
    assert retrying["CheckEarlierExport"] > 5
    assert (export(*CLUSTER).status, files_in(tmp_path)) == (2, whole)
    assert export("--overwrite", *CLUSTER).status == 0
    assert {file.name for file in tmp_path.glob("*/*/*.bin")} == {"part-00000-of-00001.bin"}


@pytest.mark.parametrize("name", ["plain", "mixed"])
@pytest.mark.parametrize("count", [None, 30, "all"])
def test_verify_in_many_tasks_has_the_findings_of_one(outputs, retrying, tmp_path, name, count):
    output = copy_of(outputs[name], tmp_path)
    first, second, *_ = (shard["path"] for shard in output.manifest["shards"])
    forge(output, lambda rows: rows[0]["input_ids"].__setitem__(1, 7), first)
    flip_a_byte(output.path / second)
    (output.path / "README.md").unlink()
    before, alone = files_in(output.path), beam_tok.verify_output(output.path, against_source=count, workers=1)
    assert beam_tok.verify_output(output.path, against_source=count, beam_args=CLUSTER) == alone
    assert {second, "README.md", *[first] * (count == "all")} <= {problem.path for problem in alone.problems}
    assert files_in(output.path) == before and retrying["CheckFiles"] > 5


def test_an_output_that_cannot_be_written_to_needs_scratch(outputs, retrying, tmp_path):
    output = copy_of(outputs["plain"], tmp_path)
    shutil.rmtree(output.path / ".beam_tok")
    (output.path / ".beam_tok").touch()
    refused = cli("verify", output.path, *CLUSTER)
    assert (refused.status, "give --scratch" in refused.err) == (2, True)
    assert cli("verify", output.path, "--scratch", tmp_path / "scratch", *CLUSTER).out.startswith("OK")
    assert files_in(tmp_path / "scratch") == {}


@pytest.fixture
def dataflow(tmp_path):
    with fake_dataflow(tmp_path / "staging") as server:
        server.options.append(f"--sdk_container_image={IMAGE}")
        yield server


def test_on_dataflow(outputs, dataflow, tmp_path):
    def options():
        dataflow.state = None  # or it would not run the next job
        return dataflow.options

    assert_tools_agree(outputs["mixed"], options, tmp_path)
    assert len(dataflow.jobs) == 2


def test_a_workers_error_reaches_the_user_and_leaves_no_record(outputs, dataflow, tmp_path):
    output = copy_of(outputs["plain"], tmp_path)
    (shard := output.path / output.manifest["shards"][0]["path"]).unlink()
    result = cli("export", output.path, "--format", "npy", "--to", tmp_path / "to", *dataflow.options)
    assert (result.status, f"{shard} is missing" in result.err, "Monitor the job" in result.err) == (1, True, True)
    assert not [path for path in files_in(tmp_path / "to") if path == "export.json" or "summary" in path]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--against-sorce=5"], 'Did you mean "--against-source"'),
        (["--runner=FlunkRunner"], 'Did you mean "FlinkRunner"'),
        (["--runner=DataflowRunner", "--dry_run=true"], "verify waits for its job"),
        (["--runner=PortableRunner", "--job_endpoint=localhost:1"], "can't see local paths"),
        (["--sbatch=--time=5"], "Add --runner=SlurmRunner"),
    ],
)
def test_wrong_options_are_refused_before_anything_is_written(outputs, flags, message):
    before, result = files_in(outputs["plain"].path), cli("verify", outputs["plain"].path, *flags)
    assert (result.status, message in result.err, files_in(outputs["plain"].path)) == (2, True, before)


def test_a_secret_never_enters_the_graph(outputs, dataflow):
    with pytest.raises(beam_tok.ConfigError, match="spells out a secret"):
        options = {"s3": {"secret": "hunter2"}}
        beam_tok.verify_output(outputs["plain"].path, storage_options=options, beam_args=dataflow.options)
    assert dataflow.jobs == []
