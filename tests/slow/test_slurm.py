"""Runs on a real Slurm cluster of two nodes. The working folder's name has a space, a quote and a percent sign."""

import json
import os
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

import beam_tok
from tests.manual import run_page
from tests.services.slurm import LARGEST_ARRAY, NODES, cancel_all, slurm_cluster, wait_until
from tests.slow.every_step import assert_every_step_had_work, job_with_every_step
from tests.slow.on_a_runner import assert_tools_agree
from tests.support import Output, cli, make_texts, run_job, tokenizer_folder, write_jsonl

SECRET = "hunter2-hunter2"
# The step notes each document that it sees. At a marked one it waits or fails, for as long as a file tells it to.
STEP = """
import os, time

def look(document, api_key):
    with open("seen", "a") as seen:
        seen.write(f"{os.getenv('SLURMD_NODENAME')} {document['id']}\\n")
    if document["text"].startswith("Marked"):
        if os.path.exists("fail"):
            raise ValueError(f"the service refuses {api_key}")
        if os.path.exists("wait"):
            with open("waiting.tmp", "w") as note:
                note.write(f"{os.getpid()} {os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}")
            os.rename("waiting.tmp", "waiting")
        while os.path.exists("wait"):
            time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def started():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(started, tmp_path, monkeypatch):
    folder = tmp_path / "Ann's 100%j corpus"
    folder.mkdir()
    (folder / "own_step.py").write_text(STEP)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("SLURM_CONF", started.environment["SLURM_CONF"])
    yield started
    cancel_all(started)
    sys.modules.pop("own_step", None)


def write_job(**settings):
    """Six files that are a unit each. The smallest is read last, and has the marked document."""
    for number in range(6):
        texts = make_texts(60 - 5 * number, seed=number, words=(60, 80))
        write_jsonl(f"web/{number}.jsonl", [*texts, *["Marked."] * (number == 5)])
    job = {
        "sources": [{"name": "web", "path": "web"}],
        "tokenizer": str(tokenizer_folder("gpt2")),
        "block_size": "28kB",
        "curate": [{"own_step.look": {"api_key": SECRET}}],
    }
    Path("job.yaml").write_text(json.dumps(job | settings))


def on_slurm(*arguments):
    return cli("run", "job.yaml", "--output", "out", "--runner=SlurmRunner", "--sbatch=--array=0-1", *arguments)


def seen():
    return [line.split() for line in Path("seen").read_text().splitlines()]


def waiting_task():
    """Wait until a task reaches the marked document, and return its process and its name in Slurm."""
    wait_until(Path("waiting").exists)
    pid, name = Path("waiting").read_text().split()
    Path("waiting").unlink()
    return int(pid), name


def named_log(error):
    return Path(re.search("Its log: (.*?\\.log)", error)[1])


def assert_equals_a_local_run():
    assert cli("run", "job.yaml", "--output", "local", "--workers=1").status == 0
    ours, local = Output(Path("out")), Output(Path("local"))
    assert ours.digests() == local.digests() and ours.digests()
    assert {**ours.manifest, "config": None} == {**local.manifest, "config": None}


def assert_no_secret_is_stored():
    assert not [path for path in Path("out").rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_every_kind_of_corpus_step_gives_the_bytes_of_a_local_run(cluster):
    write_job(**job_with_every_step("web", "books.jsonl"))
    result = on_slurm()
    assert result.status == 0, result.err
    assert {node for node, _ in seen()} == set(NODES)
    assert_no_secret_is_stored()
    assert_equals_a_local_run()
    assert_every_step_had_work(Output(Path("out")))
    assert [path.name for path in Path("out/.beam_tok/slurm").glob("*/work")] == []
    assert not list(Path("out/.beam_tok").glob("*/scratch"))


def test_the_guide_runs(cluster):
    run_page("docs/guides/cluster.md", Path.cwd(), also="tests/slow/test_slurm.py")
    assert Output(Path("out/cluster")).rows() and list(Path("out/cluster/.beam_tok/slurm").glob("*/logs/*.log"))


def test_verify_and_export_give_what_they_give_locally(cluster):
    sources = [
        {"name": name, "path": write_jsonl(f"{name}.jsonl", make_texts(70, seed))} for seed, name in enumerate("ab")
    ]
    output = run_job(sources, Path.cwd() / "out", shuffle=True, block_size="8kB")
    assert_tools_agree(output, lambda: ["--runner=SlurmRunner", "--sbatch=--array=0-1"], Path.cwd(), None)


def test_a_killed_task_fails_its_array_and_the_same_command_resumes(cluster):
    write_job()
    Path("wait").touch()
    submitted = on_slurm("--no-wait")
    assert submitted.status == 0 and re.search(r"--dependency=afterok:\d+", submitted.out)
    pid, name = waiting_task()
    jobs = set(cluster.queue("%F"))
    again = on_slurm("--no-wait")
    assert "nothing is submitted" in again.err and again.out == submitted.out and set(cluster.queue("%F")) <= jobs

    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not cluster.queue())  # with nobody following, Slurm itself removes the later jobs
    assert not Path("out/manifest.json").exists()
    Path("wait").unlink()
    Path("seen").unlink()
    resumed = on_slurm()
    assert resumed.status == 0 and f"job {name} (TokenizeAndWrite.ReadUnit) was killed" in resumed.err
    assert "Task" in named_log(resumed.err).read_text()
    assert {id.split("-")[0] for _, id in seen()} == {"5"}
    assert_equals_a_local_run()


def test_a_task_goes_on_after_its_time_limit_and_after_preemption(cluster):
    write_job()
    Path("wait").touch()
    assert on_slurm("--no-wait", "--sbatch=--nodelist=node1").status == 0

    def start_again(name):  # Slurm would let two minutes pass first
        wait_until(lambda: f"{name} PENDING" in cluster.queue("%i %T"))
        cluster.call("scontrol", "update", f"JobId={name}", "StartTime=now+2")

    _, name = waiting_task()
    cluster.call("scancel", "--batch", "--signal=USR1", name)  # as Slurm does, at one of its checks every 30 s
    start_again(name)
    waiting_task()
    cluster.call("sbatch", "--partition=urgent", "--nodelist=node1", "--exclusive", "--output=/dev/null", "--wrap=true")
    start_again(name)
    Path("wait").unlink()
    followed = on_slurm("--sbatch=--nodelist=node1")
    assert followed.status == 0 and "nothing is submitted" in followed.err
    (log,) = Path("out/.beam_tok/slurm").glob(f"*/logs/01-*-{name.split('_')[1]}.log")
    assert all(words in log.read_text() for words in ("time limit is near", "PREEMPTION", "in an earlier attempt"))
    ids = [id for _, id in seen() if not id.startswith("5-")]
    assert len(ids) == len(set(ids))
    assert_equals_a_local_run()


def test_a_users_error_is_given_in_plain_words_with_its_log_and_ends_all_jobs(cluster):
    write_job()
    Path("fail").touch()
    result = on_slurm("--sbatch=--cpus-per-task=2", "--direct_running_mode=multi_processing")
    error = 'The step "own_step.look", on document "5-35" of source "web", raised ValueError: the service refuses ***.'
    assert result.status == 1 and f"Error: {error}" in result.err and "Traceback" not in result.err
    assert error in named_log(result.err).read_text()
    assert not cluster.queue()
    assert_no_secret_is_stored()


def test_a_queued_run_can_be_replaced_and_cancelled_and_notices_an_edited_step(cluster):
    write_job()
    assert on_slurm("--no-wait", "--sbatch=--hold").status == 0
    first = cluster.queue()
    assert on_slurm("--seq-len=64").status == 2 and cluster.queue() == first  # another run leaves these jobs alone
    replaced = on_slurm("--no-wait", "--sbatch=--hold --time=5")
    assert "these take their place" in replaced.err and not set(first) & set(cluster.queue())
    cluster.call(*shlex.split(re.search("To cancel: (.*)", replaced.err)[1]))
    assert not cluster.queue()

    resumed = on_slurm("--no-wait", "--sbatch=--hold --array=0")
    assert "was cancelled" in resumed.err
    Path("own_step.py").write_text(f"{STEP}    return {{'text': 'other'}}\n")
    cluster.call("scontrol", "release", *cluster.queue())
    wait_until(lambda: not cluster.queue())
    (log,) = Path("out/.beam_tok/slurm").glob("*/logs/*.log")
    assert "own_step.look: the code, or a file" in log.read_text() and not Path("seen").exists()


def test_a_dry_run_and_options_that_slurm_refuses_write_nothing(cluster):
    write_job(dedup="exact")
    result = on_slurm("--dry-run", "--sbatch=--array=0-99%3 --export=ALL,HF_TOKEN=hf_abc", "--sbatch=dedup: --mem 3G")
    commands = [shlex.split(line) for line in result.out.splitlines() if line.startswith("sbatch ")]
    assert f"--array=0-{LARGEST_ARRAY - 1}%3" in commands[1] and "MaxArraySize" in result.err
    assert "3G" in commands[1] and "3G" not in commands[-1] and "hf_abc" not in result.out
    assert "would start at" in result.out and SECRET not in result.out
    for options, message in [
        ("--partition=none", "partition"),
        ("--time=2:00:00", "time limit"),  # which Slurm would accept, and keep pending for ever
        ("dedup: --gres=gpu:2", "jobs of dedup.ListUnits"),
        ("--tiem=5", "unrecognized option"),
        ("dedupe: --time=5", 'Did you mean "dedup"'),
        ("--export=NONE", "--export withholds"),
        ("--output=logs/%j.out", "Make it"),
    ]:
        refused = on_slurm("--no-wait", "--sbatch", options)
        assert refused.status == 2 and message in refused.err, refused.err
    assert not Path("out").exists() and not cluster.queue()


def test_a_job_that_slurm_accepts_and_would_never_start_is_cancelled(cluster):
    write_job()
    result = on_slurm("--sbatch=--time=2:00:00 --qos=normal")
    assert result.status == 2 and "(PartitionTimeLimit)" in result.err and not cluster.queue()


def test_arrays_shrink_to_the_limit_on_queued_jobs(cluster, tmp_path, monkeypatch):
    """MaxSubmitJobs needs Slurm's database, so a wrapper refuses in the words that sbatch then uses."""
    wrapper = tmp_path / "bin/sbatch"
    wrapper.parent.mkdir()
    wrapper.write_text(f"""#!/bin/sh
last=$(echo "$*" | sed -n 's/.*--array=0-\\([0-9]*\\).*/\\1/p')
if [ $(($(squeue -h -r | wc -l) + ${{last:-0}})) -ge "$ROOM" ]; then
    echo 'sbatch: error: AssocMaxSubmitJobLimit' >&2; exit 1
fi
exec {shutil.which("sbatch")} "$@"
""")
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")
    write_job()
    monkeypatch.setenv("ROOM", "0")
    assert "too many jobs" in on_slurm().err
    monkeypatch.setenv("ROOM", "5")
    options = ["--runner=slurm", "--sbatch", "--array=0-3 --hold"]
    assert beam_tok.run("job.yaml", output="out", beam_args=options, wait=False) is None
    assert len(cluster.queue()) == 5 and len(list(Path("out/.beam_tok/slurm").iterdir())) == 1


def test_json_gives_a_dry_runs_commands_and_a_submissions_jobs(cluster):
    write_job()
    dry = on_slurm("--json", "--dry-run", "--sbatch=--export=ALL,HF_TOKEN=hf_abc").out
    assert (json.loads(dry)["state"], json.loads(dry)["job_ids"]) == ("not_submitted", []) and "hf_abc" not in dry
    assert any(line.startswith("sbatch ") for line in json.loads(dry)["notes"])
    held = json.loads(on_slurm("--json", "--no-wait", "--sbatch=--hold").out)
    assert (held["state"], set(held["job_ids"])) == ("submitted", set(cluster.queue("%F")))
