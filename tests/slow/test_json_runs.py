"""`--json` in a process of its own: whatever else is printed, and however the process is stopped."""

import json
import os
import signal
import subprocess
import time

import pytest

from tests.support import COMMAND, make_texts, write_jsonl

SECRET = "hunter2hunter2"
STEP = """
import atexit, ctypes, os, pathlib, sys, time

print("on import")
atexit.register(print, "at exit")

def noisy(document):
    print("from Python", file=sys.__stdout__)
    ctypes.CDLL(None).puts(b"from C")
    os.system("echo from a child")
    return True

def failing(document, api_key):
    raise ValueError(f"{api_key} is refused")

def waiting(document):
    pathlib.Path("waits").touch()
    time.sleep(60)
"""


@pytest.fixture
def start(tmp_path, gpt2):
    (tmp_path / "own.py").write_text(STEP)
    for name in "ab":
        write_jsonl(tmp_path / f"in/{name}.jsonl", make_texts(3))

    def started(step, *flags):
        job = ["--input=in", "--output=out", f"--tokenizer={gpt2}", f"--set=curate=[{step}]", "--set=block_size=500"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
        return subprocess.Popen([*COMMAND, "run", "--json", *job, *flags], env=os.environ | {"KEY": SECRET}, **options)

    return started


IN_PROCESSES = ["--workers=2", "--direct_running_mode=multi_processing"]


def test_what_a_step_prints_in_a_worker_goes_to_standard_error(start):
    out, err = start("own.noisy", *IN_PROCESSES).communicate()
    assert json.loads(out)["manifest"]["totals"]["documents_written"] == 6
    assert all(words in err for words in ("on import", "at exit", "from Python", "from a child"))


@pytest.mark.parametrize("key", [SECRET, "'env:KEY'"])
def test_a_secret_in_a_steps_error_is_hidden(start, key):
    process = start(f"{{own.failing: {{api_key: {key}}}}}", *IN_PROCESSES)
    out, err = process.communicate()
    assert process.returncode == 1 and "*** is refused" in json.loads(out)["error"]["message"]
    assert "*** is refused" in err and SECRET not in out + err


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_a_signal_still_gives_an_object(start, tmp_path, number, status):
    process = start("own.waiting", *IN_PROCESSES)
    while not (tmp_path / "waits").exists() and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(number)
    found = json.loads(process.communicate()[0])
    assert (process.returncode, found["exit_status"], found["ok"]) == (status, 128 + number, False)
