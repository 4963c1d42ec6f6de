"""Our job on a real Flink cluster, compared with the same job on this machine."""

import os
import signal
import subprocess
import time
import zipfile

import pytest
import yaml

from beam_tok import load_config, plan_run
from beam_tok.corpus.exchange import MOST_DIRECT_SENDERS
from beam_tok.runners.launch import launch
from tests.curation.rule_texts import prose
from tests.services.flink import flink_cluster
from tests.slow.test_step_order import RECIPE, by_the_recipe, records
from tests.support import COMMAND, Output, make_texts, run_job, write_jsonl

TIMEOUT_SECONDS = 900
STAGES = (
    "Training the tokenizer",
    "Finding",
    "Choosing",
    "Counting tokens",
    "Planning",
    "Computing percentiles",
    "Tokenizing",
    "Writing shards",
)

# Holds the first worker that meets the marked document, so that the test can kill it in the middle of its unit.
HOLD = """
import os, pathlib, threading

def keep(document, marker):
    if document["text"] == "Hold here." and not os.path.exists(marker):
        pathlib.Path(marker).write_text(str(os.getpid()))
        threading.Event().wait()
"""

COUNT_LINES = """
def count(document):
    return {"drop": document["id"].endswith("8"), "lines": len(document["text"].splitlines())}

count.adds = {"lines": "int"}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    soon_given_up = {"restart-strategy.exponential-delay.attempts-before-reset-backoff": 2}
    with flink_cluster(tmp_path_factory.mktemp("flink"), settings=soon_given_up) as running:
        yield running


@pytest.fixture
def config(tmp_path, gpt2):
    for number in range(4):
        write_jsonl(tmp_path / f"web/part{number}.jsonl", [*make_texts(300, seed=number), ""])
    return {
        "sources": [{"name": "web", "path": str(tmp_path / "web")}],
        "output": str(tmp_path / "flink"),
        "tokenizer": {"path": str(gpt2)},
        "block_size": "40kB",
        "pack": {"seq_len": 128},
    }


@pytest.fixture
def command(cluster, config, tmp_path):
    def with_config_as_it_is_now():
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        return [*COMMAND, "run", tmp_path / "config.yaml", *cluster.options]

    return with_config_as_it_is_now


def finish(command):
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)


def noise(stderr):
    return [line for line in stderr.splitlines() if not line.startswith(STAGES) and "Compiling" not in line]


def assert_equals_a_local_run(config, tmp_path):
    on_flink, local = Output(tmp_path / "flink"), run_job(**{**config, "output": tmp_path / "local"})
    assert len(local.digests()) > 4
    assert on_flink.digests() == local.digests()
    for part in ("totals", "sources", "splits", "shards", "files", "copies"):
        assert on_flink.manifest[part] == local.manifest[part]
    return on_flink


def test_shards_equal_the_local_runs_and_nothing_else_is_printed(cluster, command, config, tmp_path):
    done = finish(command())
    assert (done.returncode, noise(done.stderr)) == (0, [])
    assert done.stdout.startswith("Source")
    assert cluster.job_server_pids() == []
    assert_equals_a_local_run(config, tmp_path)


def test_counters_come_back_equal_to_the_manifest(cluster, config):
    launched = launch(load_config(config), cluster.options)
    counters = {}
    for counter in launched.result.metrics().query()["counters"]:
        if counter.key.metric.namespace == "beam_tok":
            counters[counter.key.metric.name] = counters.get(counter.key.metric.name, 0) + counter.result
    totals = launched.manifest.totals
    names = ("documents_read", "documents_written", "tokens", "sequences", "padding")
    assert {name: counters[name] for name in names} == {name: getattr(totals, name) for name in names}
    assert counters["shards"] == len(launched.manifest.shards)
    assert counters["documents_read"] == 1204
    assert cluster.job_server_pids() == []


def test_a_killed_worker_changes_no_byte(cluster, command, config, tmp_path, monkeypatch):
    marker = tmp_path / "held"
    (cluster.machines[0].folder / "hold.py").write_text(HOLD)
    monkeypatch.chdir(cluster.machines[0].folder)
    config["filter"] = {"custom": {"path": "hold.keep", "args": {"marker": str(marker)}}}
    # The limit makes this one unit of several blocks.
    write_jsonl(tmp_path / "long.jsonl", [*make_texts(400, seed=9), "Hold here.", *make_texts(200, seed=10)])
    config["sources"].append({"name": "long", "path": str(tmp_path / "long.jsonl"), "limit": 1000})
    with subprocess.Popen(command(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (marker.exists() and marker.read_text()):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.1)
            assert list((tmp_path / "flink/train").glob("long-*.parquet"))
            worker = int(marker.read_text())
            assert worker in cluster.machines[0].worker_pids()
            os.kill(worker, signal.SIGKILL)
            _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()
    assert (process.returncode, noise(stderr)) == (0, [])
    assert_equals_a_local_run(config, tmp_path)


def test_training_near_dedup_mix_validation_and_shuffle_equal_the_local_run(command, config, tmp_path):
    near_copies = [f"{text} By ann@firm.com" for text in make_texts(300, seed=1) if len(text.split()) > 100][:20]
    write_jsonl(tmp_path / "books.jsonl", [*make_texts(200, seed=20), *make_texts(50, seed=0), *near_copies])
    config["sources"][0]["weight"] = 0.6
    config["sources"].append({"name": "books", "path": str(tmp_path / "books.jsonl"), "weight": 0.4, "max_epochs": 3})
    config |= {
        "tokenizer": {"train": {"vocab_size": 400, "model_type": "bpe"}},
        "block_size": "12kB",
        "curate": ["pii"],
        "dedup": "near",
        "save_dropped": True,
        "mix": {"tokens": 80_000},
        "validation": {"fraction": 0.05},
        "shuffle": True,
    }
    assert sum(source.units for source in plan_run(config).sources) > MOST_DIRECT_SENDERS
    done = finish(command())
    assert (done.returncode, noise(done.stderr)) == (0, [])
    output = assert_equals_a_local_run(config, tmp_path)
    dropped = output.manifest["sources"]["books"]["dropped"]
    assert (dropped["duplicate"], dropped["near_duplicate"]) == (50, 20)
    assert output.manifest["copies"]["by_source"] == {"books": {"web": 70}}
    assert output.totals["documents_repeated"] > 0
    assert output.shards("validation")


def test_corpus_steps_in_curate_equal_the_local_run(command, config, tmp_path):
    config |= {"sources": [{"name": "web", "path": str(write_jsonl(tmp_path / "scored.jsonl", records()))}]}
    config |= {"curate": RECIPE, "block_size": "16kB", "save_dropped": True}
    done = finish(command())
    assert (done.returncode, noise(done.stderr)) == (0, [])
    output = assert_equals_a_local_run(config, tmp_path)
    assert {document.id for document in output.documents()} == by_the_recipe(records()).keys()


def test_the_chain_of_steps_equals_the_local_run(cluster, command, config, tmp_path, monkeypatch):
    (cluster.machines[0].folder / "lines.py").write_text(COUNT_LINES)
    monkeypatch.chdir(cluster.machines[0].folder)
    question = "A baker sells twelve rolls each morning and nine each evening, so how many does she sell in a week?"
    endings = ["Menu", question, "Write to ann@firm.com today.", "Then comes lorem ipsum again."]
    pages = [
        {"id": f"page-{n}", "text": f"{prose(seed=n)}\n{endings[n % 4]}", "url": f"https://site{n % 7}.example/"}
        for n in range(400)
    ]
    for number in range(4):
        write_jsonl(tmp_path / f"web/part{number}.jsonl", pages[100 * number : 100 * (number + 1)])
    (tmp_path / "blocked.txt").write_text("site3.example\n")
    config["save_dropped"] = True
    config["curate"] = [
        {"blocklist": {"domains": str(tmp_path / "blocked.txt")}},
        "fineweb",
        {
            "decontaminate": {
                "against": [{"name": "sums", "path": str(write_jsonl(tmp_path / "sums.jsonl", [question]))}]
            }
        },
        "pii",
        "lines.count",
    ]
    done = finish(command())
    assert (done.returncode, noise(done.stderr)) == (0, [])
    output = assert_equals_a_local_run(config, tmp_path)
    assert {"blocklist_domain", "c4_lorem_ipsum", "contaminated_sums", "count"} <= output.totals["dropped"].keys()
    texts = "".join(output.texts())
    assert "email@example.com" in texts
    assert "ann@firm.com" not in texts
    assert {lines for row in output.rows() for lines in row["lines"]} == {12, 13}


def test_a_workers_error_arrives_as_our_own_line(command, tmp_path):
    # Far enough into the last file for the launch's own look at the input to miss it.
    bad = write_jsonl(tmp_path / "web/part9.jsonl", make_texts(8000, seed=9))
    bad.write_bytes(bad.read_bytes() + b'{"text": "cut off\n')
    done = finish([*command(), "--set", "block_size=4MB"])
    (line,) = noise(done.stderr)
    assert done.returncode == 1
    assert line.startswith(f"Error: {bad} line 8")
    assert "on_bad_record" in line
    assert "while running" not in line
    assert not (tmp_path / "flink/manifest.json").exists()


def test_a_job_server_that_does_not_start_says_why(command, tmp_path):
    with zipfile.ZipFile(tmp_path / "other.jar", "w") as jar:
        jar.writestr("META-INF/MANIFEST.MF", "Main-Class: org.example.Absent\n")
    done = finish([*command(), f"--flink_job_server_jar={tmp_path / 'other.jar'}"])
    assert done.returncode == 1
    assert done.stderr.startswith("Error: Beam's Flink job server did not start")
    assert "org.example.Absent" in done.stderr
    assert "Traceback" not in done.stderr
