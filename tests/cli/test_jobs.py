import os
import pty
import re
import subprocess
import sys

import pytest

from beam_tok.cli.progress import _Meter
from beam_tok.runners.progress import Progress
from tests.support import COMMAND, Output, cli, make_texts, write_jsonl


@pytest.fixture
def flags(gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl("data/a.jsonl", [*make_texts(50), ""])
    (tmp_path / "data" / "README.md").write_text("about")
    return ["--input", "data", "--output", "out", "--tokenizer", gpt2]


def test_flags_alone_run_a_job_and_print_a_summary_without_noise(flags, tmp_path):
    result = subprocess.run([*COMMAND, "run", *flags, "--runner=DirectRunner"], capture_output=True, text=True)
    assert result.returncode == 0
    assert re.search(rf"data +51 +0 +1 +50 +{Output(tmp_path / 'out').totals['tokens']:,}", result.stdout)
    assert "Dropped: 1 empty_text" in result.stdout and "skipped 1 (describes the data): README.md" in result.stdout
    assert all(line.startswith("Tokenizing") for line in result.stderr.splitlines())


def test_the_direct_runner_never_reaches_for_prism(flags, monkeypatch):
    monkeypatch.setattr("apache_beam.runners.direct.direct_runner.SwitchingDirectRunner.run_pipeline", None)
    assert cli("run", *flags, "--runner", "DirectRunner").status == 0


def test_flags_override_the_file(flags, tmp_path):
    (tmp_path / "job.yaml").write_text("output: elsewhere\nsources: [{name: web, path: absent}]\npack: {seq_len: 9}\n")
    assert (
        cli("run", "--workers", 1, "job.yaml", *flags, "--seq-len", 32, "--set", "pack.strategy=best_fit").status == 0
    )
    manifest = Output(tmp_path / "out").manifest
    assert manifest["config"]["pack"] == {"strategy": "best_fit", "seq_len": 32, "tail": "pad"}
    assert list(manifest["sources"]) == ["web"]


def test_plan_says_what_would_be_done_and_writes_nothing(flags, tmp_path):
    result = cli("plan", *flags)
    assert (result.status, (tmp_path / "out").exists()) == (0, False)
    assert "README.md" in result.out and "start from the beginning" in result.out
    cli("run", *flags)
    again = cli("plan", *flags).out
    assert "write only what is missing" in again
    assert f"{Output(tmp_path / 'out').totals['tokens']:,} tokens, 1 shard" in again


@pytest.mark.parametrize("command", ["run", "plan"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seqlen", 8], 'Did you mean "--seq-len"'),
        (["--seq_len=8"], 'Did you mean "--seq-len"'),
        (["--set", "pack.seq_length=8"], 'Did you mean "seq_len"'),
        (["--seq-len", 0], "set it to 1 or more"),
        (["--set", "block_size=-1MB"], "set it to 1 or more"),
        (["--workers", 0], "--workers"),
        (["--overwrite", "--append"], "contradict"),
        (["absent.yaml"], "no config file at absent.yaml"),
        (["one.jsonl", "two.jsonl"], "Put --input before each path"),
        (["--input", "dta"], 'Did you mean "data"'),
    ],
)
def test_a_mistake_is_status_2_with_the_fix(flags, tmp_path, command, arguments, message):
    result = cli(command, *flags, *arguments)
    assert (result.status, (tmp_path / "out").exists()) == (2, False)
    assert message in result.err


@pytest.mark.parametrize(("missing", "fix"), [(0, "--input"), (2, "--output"), (4, "--tokenizer")])
def test_a_missing_flag_is_named(flags, missing, fix):
    result = cli("run", *flags[:missing], *flags[missing + 2 :])
    assert (result.status, f"Add {fix}" in result.err) == (2, True)


def test_a_bad_record_is_status_1_with_its_file_and_line_and_no_control_characters(flags, tmp_path):
    with open("data/a.jsonl", "a") as file:
        file.write('{"\\u001b[2J": 1}\n')
    result = cli("run", *flags)
    assert result.status == 1
    assert 'a.jsonl line 52 has no field "text" (found: \\x1b[2J)' in result.err
    assert not (tmp_path / "out" / "manifest.json").exists()


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--set", "sede=1"]])
def test_help_and_a_wrong_config_load_nothing_heavy(arguments):
    code = (
        "import sys; from beam_tok.cli import execute; execute(sys.argv[1:]); "
        "assert not {'apache_beam', 'pyarrow', 'numpy', 'fsspec', 'tokenizers', 'rich'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True)


def test_a_terminal_gets_a_live_bar(flags):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*COMMAND, "run", *flags], stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"}
    )
    shown = b""
    while b"Finished in" not in shown and b"Error" not in shown:
        shown += os.read(ours, 4096)
    assert process.wait() == 0
    assert "━".encode() in shown


def test_rate_and_time_left_leave_out_what_an_earlier_run_did(monkeypatch):
    meter, clock = _Meter(), iter([0, 0, 10])
    monkeypatch.setattr("beam_tok.cli.progress.time.monotonic", lambda: next(clock, 10))
    meter.describe(Progress("Tokenizing", 0.5, 500_000_000, 1))
    assert meter.describe(Progress("Tokenizing", 0.6, 600_000_000, 2000)) == "2,000 tokens, 10 MB/s, 0:00:40 left"
