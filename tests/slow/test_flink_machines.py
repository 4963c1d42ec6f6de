"""A job on two TaskManagers that share only the input and the output, one of which is lost on the way."""

import subprocess
import time

import yaml

from tests.services.clusters import hold_at_a_shard
from tests.services.flink import flink_cluster
from tests.support import COMMAND, Output, make_texts, run_job, write_jsonl

TIMEOUT_SECONDS = 1800
# A lost machine is noticed when two heartbeats in a row can't reach it, and by default one is sent every 10 s.
# The timeout stays as it is, so that a busy machine doesn't pass for a lost one.
SOON_NOTICED = {"heartbeat.interval": "1 s"}
# Or each of the job's many short stages would wait for a new Python process. These workers die only with their machine.
LASTING_WORKERS = ["--environment_expiration_millis=3600000", "--environment_cache_millis=3600000"]


def corpus(folder):
    for number in range(3):
        write_jsonl(folder / f"web/part{number}.jsonl", make_texts(300, seed=number))
    near_copies = [f"{text} By ann@firm.com" for text in make_texts(300, seed=1) if len(text.split()) > 100][:20]
    books = [*make_texts(200, seed=20), *make_texts(50, seed=0), *near_copies, "Write to bob@firm.com today."]
    return [
        {"name": "web", "path": str(folder / "web"), "weight": 0.6},
        {"name": "books", "path": str(write_jsonl(folder / "books.jsonl", books)), "weight": 0.4, "max_epochs": 3},
    ]


def files_in(output):
    names = (path.relative_to(output) for path in output.rglob("*") if path.is_file())
    return sorted(name for name in names if name.parts[0] != ".beam_tok")


def test_a_lost_task_manager_changes_no_byte(tmp_path, gpt2):
    output, marker = tmp_path / "flink", tmp_path / "held"
    config = {
        "sources": corpus(tmp_path),
        "tokenizer": {"path": str(gpt2)},
        "block_size": "40kB",
        "curate": ["pii"],
        "dedup": "near",
        "save_dropped": True,
        "mix": {"tokens": 120_000},
        "shuffle": True,
        "pack": {"seq_len": 128},
    }
    local = run_job(**config, output=tmp_path / "local")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({**config, "output": str(output)}))

    two_machines = flink_cluster(tmp_path / "cluster", machines=2, slots=1, settings=SOON_NOTICED)
    with two_machines as cluster, (tmp_path / "log").open("w") as log:
        hold_at_a_shard([machine.folder for machine in cluster.machines], output, marker)
        command = [*COMMAND, "run", tmp_path / "config.yaml", *cluster.options, *LASTING_WORKERS]
        launch = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not marker.is_symlink():
                assert launch.poll() is None and time.monotonic() < deadline, (tmp_path / "log").read_text()
                time.sleep(0.1)
            (lost,) = (each for each in cluster.machines if int(marker.readlink().name) in each.worker_pids())
            lost.kill()
            assert 0 < len(list(output.glob("train/*.parquet"))) < len(local.shards("train"))
            assert launch.wait(TIMEOUT_SECONDS) == 0, (tmp_path / "log").read_text()
        finally:
            launch.terminate()
            launch.wait()
        (job,) = cluster.get("jobs")["jobs"]
        failures = cluster.get(f"jobs/{job['id']}/exceptions")["exceptionHistory"]["entries"]
        assert (job["status"], cluster.get("overview")["taskmanagers"]) == ("FINISHED", 1)
        assert failures
        assert all("Starting worker" in (each.folder / "worker-pool.log").read_text() for each in cluster.machines)

    assert "Warning" not in (tmp_path / "log").read_text()
    on_flink = Output(output)
    assert on_flink.digests() == local.digests()
    assert files_in(output) == files_in(tmp_path / "local")
    for part in ("totals", "sources", "splits", "shards", "files", "copies"):
        assert on_flink.manifest[part] == local.manifest[part]
    dropped = on_flink.manifest["sources"]["books"]["dropped"]
    assert (dropped["duplicate"], dropped["near_duplicate"]) == (50, 20)
    assert on_flink.totals["documents_repeated"] > 0
    assert "email@example.com" in "".join(on_flink.texts())
