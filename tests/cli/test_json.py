"""`--json` within this process. tests/slow/test_json_runs.py has what needs a process of its own."""

import json

import pytest

from tests.support import Output, cli, make_texts, write_jsonl

SECRET = "hunter2hunter2"


def as_json(*arguments):
    result = cli(*arguments, "--json")
    found = json.loads(result.out)
    assert (found["ok"], found["exit_status"], "error" in found) == (
        not result.status,
        result.status,
        bool(result.status),
    )
    assert result.out.isascii() and SECRET not in result.out
    return found


def test_plan_run_and_verify_each_print_one_object(tmp_path, gpt2):
    output = Output(tmp_path / "out")
    flags = ["--input", write_jsonl(tmp_path / "in.jsonl", make_texts(9)), "--output", output.path, "--tokenizer", gpt2]
    flags += ["--set", "validation.fraction=0.0001"]
    planned, ran = as_json("plan", *flags), as_json("run", *flags)
    assert (ran["state"], ran["output"], ran["manifest"]) == ("finished", str(output.path), output.manifest)
    assert ["No document fell" in warning for warning in ran["warnings"]] == [True]
    assert (planned["action"], planned["tokens"]) == ("start", output.totals["tokens"])
    assert [source["documents"] for source in planned["sources"]] == [9]
    assert as_json("run", *flags)["manifest"] == output.manifest
    assert as_json("run", *flags, "--seq-len=8")["error"]["type"] == "ConfigError"

    verified = as_json("verify", output.path)
    assert (verified["problems"], verified["documents"]) == ([], 9)
    output.shards()[0].unlink()
    failed = as_json("verify", output.path)
    assert failed["exit_status"] == 1 and failed["problems"][0]["path"] == output.manifest["shards"][0]["path"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["run", "--workers", "many"], 2, "--workers"),
        (["run", "--output"], 2, "requires an argument"),
        (["run", "--json=yes"], 2, "does not take a value"),
        (["rnu"], 2, "No such command"),
        (["report", "out"], 2, "No such option"),
        (["plan", "--input", "a", "--set", "pack.seq_lne=5"], 2, "seq_len"),
        (["plan", "--input", "a", f"--s3_secret_access_key={SECRET}", "b", "c"], 2, "Unexpected argument"),
        (["verify"], 2, "Missing argument"),
        (["verify", "no\udcff such\nfolder"], 1, "has no manifest.json"),
        (["diff", "a"], 2, "Missing argument"),
        (["diff", "a", "b", f"https://me:{SECRET}@localhost/c"], 2, "extra argument"),
    ],
)
def test_an_error_is_in_the_object_and_keeps_its_status(arguments, status, message):
    found = as_json(*arguments)
    assert found["exit_status"] == status and message in found["error"]["message"]


def test_a_command_without_the_flag_does_not_suggest_it():
    assert as_json("preview", "--input", "a")["error"]["message"].count("--json") == 1


def test_a_bad_record_is_an_input_error(tmp_path, gpt2):
    (tmp_path / "in.jsonl").write_text('{"text": "whole"}\n{"text": "cut\n')
    found = as_json("run", "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out", "--tokenizer", gpt2)
    assert (found["exit_status"], found["error"]["type"]) == (1, "InputError") and "line 2" in found["error"]["message"]


def test_help_and_an_unexpected_exception_still_give_an_object(monkeypatch, capsys):
    from beam_tok.cli import execute

    assert as_json("run", "--help")["ok"]
    monkeypatch.setattr("beam_tok.tools.verify.output.verify_output", lambda *_, **__: print("noise") or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        execute(["verify", "out", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (found["exit_status"], found["error"]["type"]) == (1, "ZeroDivisionError")
