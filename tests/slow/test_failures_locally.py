"""Each failure ends, after the same command again, with the bytes of a clean run."""

import errno
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

import beam_tok
from beam_tok import InputError, RunError
from beam_tok.pipeline import curating, reading, tokenizing
from beam_tok.pipeline.plan.draft import draft_plan
from beam_tok.pipeline.prepare import claim_output
from beam_tok.pipeline.worker import Worker
from beam_tok.pipeline.writing import write_block
from beam_tok.storage import files as atomic
from tests.sources.reading import put
from tests.support import COMMAND, GPT2_EOS, Output, make_texts, tokenizer_folder, write_jsonl

# While the file `hold` exists, the run stands still at the document that the file names.
GATE = """
import pathlib, time

def wait(document):
    hold = pathlib.Path("hold")
    while hold.exists() and hold.read_text() == document["id"]:
        pathlib.Path("held").touch()
        time.sleep(0.02)
"""
PROCESSES = "--direct_running_mode=multi_processing"
THREADS = "--direct_running_mode=multi_threading"
# A script without an `if __name__ == "__main__"` guard. Its workers start afresh.
SCRIPT = """
import os, sys, beam_tok
os.fork = None
print("The script began.", file=sys.stderr)
try:
    beam_tok.run("job.yaml", workers=2, beam_args=sys.argv[1:])
except KeyboardInterrupt:
    sys.exit(130)
"""
OWN_PIPELINE = """
import apache_beam as beam, beam_tok
job = beam_tok.prepare("job.yaml")
with beam.Pipeline(options=beam_tok.pipeline_options(workers=2)) as blocks:
    for step in (beam_tok.ReadDocuments, beam_tok.Normalize, beam_tok.Pack, beam_tok.WriteShards):
        blocks = blocks | step(job)
"""
PROGRAMS = {
    "command": (*COMMAND, "run", "job.yaml", "--workers", "2"),
    "script": (sys.executable, "script.py"),
    "own pipeline": (sys.executable, "-c", OWN_PIPELINE),
    "training": (*COMMAND, "train-tokenizer", "job.yaml", "--workers=2", "--to=new.model", "--vocab-size=400"),
}


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "gate.py").write_text(GATE)
    (tmp_path / "script.py").write_text(SCRIPT)
    write_jsonl(tmp_path / "a.jsonl", [f"{text} <|endoftext|> end" for text in make_texts(400)])

    def configure(**settings):
        config = {
            "sources": "a.jsonl",
            "output": "out",
            "tokenizer": str(tokenizer_folder("gpt2")),
            "block_size": "10kB",
        }
        (tmp_path / "job.yaml").write_text(yaml.safe_dump({**config, "filter": {"custom": "gate.wait"}, **settings}))
        beam_tok.run("job.yaml", output="clean", workers=1)
        return Output(tmp_path / "clean").digests()

    return configure


@pytest.fixture
def start(tmp_path):
    """Starts the real command in a process group of its own, and waits until a path appears."""
    started = []
    # A shell's background job ignores Ctrl-C, Dagster extends that to SIGTERM, and children inherit it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def start_and_wait(*arguments, until, hold="a-200", program="command"):
        (tmp_path / "hold").write_text(hold)
        command = [*PROGRAMS[program], *arguments]
        started.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True))
        deadline = time.monotonic() + 120
        while not list(tmp_path.glob(until)):
            assert started[-1].poll() is None and time.monotonic() < deadline
            time.sleep(0.002)
        return started[-1]

    yield start_and_wait
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def assert_resumes_to(clean, tmp_path):
    output = Output(tmp_path / "out")
    assert not (output.path / "manifest.json").exists()
    assert output.digests().items() <= clean.items()
    assert all(path.suffix == ".parquet" for path in output.path.glob("train/*"))
    (tmp_path / "hold").unlink(missing_ok=True)
    beam_tok.run("job.yaml", workers=2)
    assert output.digests() == clean
    assert not list(output.path.rglob("*.tmp"))


@pytest.mark.parametrize("moment", ["out/.beam_tok/owner", "out/.beam_tok/plan.json", "out/train/*", "held"])
def test_sigkill_of_the_whole_run(job, start, tmp_path, moment):
    clean = job()
    process = start(until=moment)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    receipts = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/.beam_tok/*/receipts/*/*")}
    assert_resumes_to(clean, tmp_path)
    assert {path: path.stat().st_mtime_ns for path in receipts} == receipts


def test_sigkill_in_the_survey_of_a_shuffle(job, start, tmp_path):
    clean = job(shuffle=True, dedup="exact", mix={"tokens": 20_000})
    process = start(until="held")
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert_resumes_to(clean, tmp_path)


def test_ctrl_c_prints_the_command_to_resume(job, start, tmp_path):
    clean = job()
    process = start("--overwrite", "--set", "seed= 0", until="held")
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=30)[1]  # the held worker never returns
    assert process.returncode == 130
    assert "Traceback" not in errors
    assert shlex.split(errors.splitlines()[-1]) == ["beam-tok", "run", "job.yaml", "--workers", "2", "--set", "seed= 0"]
    assert_resumes_to(clean, tmp_path)


def assert_all_end(processes):
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(processes, timeout=3)[1])


@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGKILL, "for lack of memory"), (signal.SIGTERM, "ended with signal 15")]
)
def test_a_killed_worker_is_an_error_and_no_other_stays(job, start, tmp_path, number, message):
    clean = job()
    process = start(PROCESSES, until="held")
    workers = psutil.Process(process.pid).children(recursive=True)
    assert len(workers) == 2
    workers[1].send_signal(number)
    errors = process.communicate(timeout=30)[1]
    assert (process.returncode, message in errors, "Traceback" in errors) == (1, True, False)
    assert_all_end(workers)
    assert_resumes_to(clean, tmp_path)


@pytest.mark.parametrize("program", ["command", "script"])
@pytest.mark.parametrize(
    ("kill", "number"), [(os.kill, signal.SIGKILL), (os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)]
)
def test_no_process_outlives_the_launcher(job, start, tmp_path, program, kill, number):
    clean = job()
    process = start(PROCESSES, until="held", program=program)
    everyone = psutil.Process(process.pid).children(recursive=True)
    kill(process.pid, number)
    assert "Traceback" not in process.communicate(timeout=30)[1]
    assert_all_end(everyone)
    assert_resumes_to(clean, tmp_path)


def test_ctrl_c_ends_a_script_whose_thread_is_stuck(job, start):
    job()
    process = start(THREADS, until="held", program="script")
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=30) == 130


@pytest.mark.parametrize(
    ("program", "arguments", "children"),
    [
        ("command", [], 0),  # the job is small
        ("command", [THREADS], 0),
        ("command", [PROCESSES], 2),
        ("script", [PROCESSES], 3),  # one is multiprocessing's resource tracker
        ("own pipeline", [], 0),
        ("training", [], 0),
    ],
)
def test_a_local_run_opens_no_socket(job, start, program, arguments, children):
    job()
    launcher = psutil.Process(start(*arguments, until="held", program=program).pid)
    workers = launcher.children(recursive=True)
    assert len(workers) == children
    assert [connection for each in (launcher, *workers) for connection in each.net_connections("all")] == []
    assert not [part.path for each in workers for part in each.memory_maps() if "apache_beam" in part.path]


def test_a_failure_does_not_wait_for_a_worker_that_is_busy(job, start, tmp_path):
    job()
    failing = """
    while document["id"] == "a-399":
        assert not pathlib.Path("held").exists(), "This is the failure."
        time.sleep(0.02)
    """
    (tmp_path / "gate.py").write_text(GATE + failing)
    process = start(PROCESSES, until="held")
    errors = process.communicate(timeout=30)[1]
    assert (process.returncode, "This is the failure." in errors) == (1, True)


FORKING_STEPS = {
    "at import": "import multiprocessing\nPOOL = multiprocessing.Pool(1)\ndef wait(document): pass",
    "in an executor": """
from concurrent.futures import ProcessPoolExecutor
class wait:
    def __init__(self):
        self.pool = ProcessPoolExecutor(1)
    def __call__(self, document):
        assert self.pool.submit(len, "ab").result() == 2
""",
}


@pytest.mark.parametrize("mode", [PROCESSES, THREADS])
@pytest.mark.parametrize("step", FORKING_STEPS)
def test_a_step_may_keep_processes_of_its_own(job, tmp_path, step, mode):
    clean = job()
    (tmp_path / "gate.py").write_text(FORKING_STEPS[step])
    command = [*COMMAND, "run", "job.yaml", "--workers", "2", mode]
    subprocess.run(command, check=True, capture_output=True, timeout=60)  # a leftover would keep the pipes open
    assert Output(tmp_path / "out").digests() == clean


@pytest.mark.parametrize(
    ("setting", "falls_back"), [("ulimit -n 36", True), ("ulimit -Sn 36", False), ("exec >&-", False)]
)
def test_few_descriptors_and_a_closed_output_stop_no_run(job, tmp_path, setting, falls_back):
    clean = job()
    command = f"{setting}; {shlex.join([*map(str, COMMAND), 'run', 'job.yaml', '--workers=4', PROCESSES])}"
    result = subprocess.run(["sh", "-c", command], check=True, capture_output=True, text=True, timeout=60)
    assert ("raise `ulimit -n`" in result.stderr) == falls_back
    assert Output(tmp_path / "out").digests() == clean


@pytest.mark.parametrize(("files", "warnings"), [(2, 2), (9, 5)])
def test_the_warnings_of_worker_processes_reach_the_launcher_once(tmp_path, caplog, files, warnings):
    rows = [f"{n}\tsome words here and there" for n in range(9000)]
    rows[8000], rows[8005] = '8000\t"an open quote', '8005\tand its end"'
    for number in range(files):
        put(tmp_path / "data" / f"{number}.tsv", "\n".join(["id\ttext", *rows]))
    job = {"sources": str(tmp_path / "data"), "output": str(tmp_path / "out"), "block_size": "400kB", "dedup": "exact"}
    beam_tok.run(job, tokenizer=tokenizer_folder("gpt2"), workers=2, beam_args=[PROCESSES])
    given = [message for message in caplog.messages if "a quote in the row" in message]
    assert len(given) == len(set(given)) == warnings


def test_a_script_without_a_guard_runs_once_and_forks_nothing(job, tmp_path):
    clean = job()
    result = subprocess.run([*PROGRAMS["script"], PROCESSES], check=True, capture_output=True, text=True, timeout=120)
    assert result.stderr == "The script began.\n"
    assert Output(tmp_path / "out").digests() == clean


def test_a_step_may_be_defined_in_the_script(job, tmp_path):
    clean = job()
    script = SCRIPT.replace("os.fork = None", "def wait(document): pass").replace(
        "workers=2", 'workers=2, overrides={"filter.custom": "__main__.wait"}'
    )
    (tmp_path / "script.py").write_text(script)
    subprocess.run([*PROGRAMS["script"], PROCESSES], check=True, capture_output=True, timeout=120)
    assert Output(tmp_path / "out").digests() == clean


def test_forked_processes_that_the_plan_has_no_units_for_stay_idle(job, tmp_path):
    clean = job(block_size="10MB")
    subprocess.run([*COMMAND, "run", "job.yaml", "--workers=3", PROCESSES], check=True, capture_output=True, timeout=60)
    assert Output(tmp_path / "out").digests() == clean


def test_worker_processes_write_the_same_bytes_quietly(job, tmp_path):
    clean = job(shuffle=True)
    result = subprocess.run([*COMMAND, "run", "job.yaml", "--workers", "2", PROCESSES], capture_output=True, text=True)
    output = Output(tmp_path / "out")
    assert output.digests() == clean
    assert sum(document.ids.count(GPT2_EOS) for document in output.documents()) == 400
    stages = ("Finding", "Choosing", "Counting", "Planning", "Tokenizing", "Writing")
    assert all(line.startswith(stages) for line in result.stderr.splitlines())


def test_a_bad_record_in_a_worker_process_is_one_message(job, tmp_path):
    job()
    with open("a.jsonl", "a") as file:
        file.write("{broken\n")
    result = subprocess.run([*COMMAND, "run", "job.yaml", "--workers", "2", PROCESSES], capture_output=True, text=True)
    (message,) = (line for line in result.stderr.splitlines() if not line.startswith("Tokenizing"))
    assert (result.returncode, "a.jsonl line 401 is not valid JSON" in message) == (1, True)


@pytest.mark.parametrize(
    ("settings", "fails_at"),
    [
        ({}, "train/"),
        ({}, "receipts/"),
        ({}, "manifest"),
        ({"shuffle": True}, "exchange/"),
        ({"shuffle": True}, "train/"),
    ],
)
def test_a_full_disk(job, tmp_path, monkeypatch, settings, fails_at):
    clean = job(**settings)
    replace, allowed = os.replace, [None] * (0 if fails_at == "manifest" else 3)

    def until_full(source, target):
        if fails_at in target and not (allowed and allowed.pop() is None):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(RunError, match=f"Can't write .*{fails_at}.*No space left"):
        patch.setattr(atomic.os, "replace", until_full)
        beam_tok.run("job.yaml", workers=2)
    if settings and fails_at == "train/":  # the tokens are in the scratch files
        monkeypatch.setattr("beam_tok.tokens.encoder.Encoder.encode", None)
    assert_resumes_to(clean, tmp_path)


def worker_for(**flags):
    return Worker(claim_output(draft_plan(beam_tok.load_config("job.yaml", **flags)), overwrite=True, append=False))


def packed_blocks(worker):
    for unit in worker.workspace.units(worker.plan):
        for block in reading.blocks_from(worker, unit, 0, 0, "read"):
            for step in (curating.curate, tokenizing.tokenize, tokenizing.pack):
                (block,) = step(worker, block)
            yield block


def test_a_bundle_that_runs_twice_in_turn_or_at_once(job, tmp_path):
    clean = job()
    beam_tok.run("job.yaml", output="twice", beam_args=["--direct_runner_bundle_repeat=1"])
    assert Output(tmp_path / "twice").digests() == clean
    assert Output(tmp_path / "twice").totals == Output(tmp_path / "clean").totals

    worker, together = worker_for(), threading.Barrier(2)

    def attempt(_):
        return [write_block(worker, block) for block in packed_blocks(worker) if together.wait(60) >= 0]

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(attempt, range(2))
    assert first == second
    assert_resumes_to(clean, tmp_path)


def test_a_run_that_was_taken_over_cannot_add_its_shards(job, tmp_path):
    clean = job()
    other = worker_for(seq_len=64)
    blocks = list(packed_blocks(other))
    write_block(other, blocks[0])
    with pytest.raises(beam_tok.ConfigError, match=r"pack\.seq_len was 64"):
        beam_tok.run("job.yaml")
    beam_tok.run("job.yaml", overwrite=True)
    with pytest.raises(RunError, match="Another run has taken over"):
        write_block(other, blocks[1])
    assert Output(tmp_path / "out").digests() == clean


def test_a_file_that_changed_since_the_plan_is_noticed_by_the_worker(job, tmp_path):
    job()
    worker = worker_for()
    write_jsonl(tmp_path / "a.jsonl", make_texts(400, seed=1))
    with pytest.raises(InputError, match=r"a\.jsonl changed after the run was planned"):
        list(packed_blocks(worker))
