"""No message shows a secret, and no name in one starts a line of its own."""

import logging
import pickle
import traceback

import pytest

import beam_tok
from beam_tok.cli.terminal import WarningHandler, print_table
from beam_tok.config import load_config
from beam_tok.runners.failures import error_from
from beam_tok.runners.options import parse_options
from beam_tok.storage.secrets import redact_urls
from tests.support import cli, write_jsonl

FORGED = "Finished in 1 s"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl("in.jsonl", ["text"])


def refusal(function, *arguments, **options):
    """All that a program's log would show."""
    with pytest.raises(beam_tok.ConfigError) as caught:
        function(*arguments, **options)
    return "".join(traceback.format_exception(caught.value.with_traceback(None)))


@pytest.mark.parametrize(
    ("value", "fix"),
    [
        ("!SEKRET", "starts with ! in quotes"),
        ("!SEKRET'x", "starts with ! in quotes"),
        ("!SEKRET!x y", "starts with ! in quotes"),
        ("!!SEKRET", "starts with ! in quotes"),
        ("!!int SEKRET", "starts with ! in quotes"),
        ("!!bool SEKRET", "starts with ! in quotes"),
        ("*SEKRET", "starts with * in quotes"),
        ("@SEKRET", "in quotes"),
        ("|SEKRET", "in quotes"),
        ('"\\qSEKRET"', "single quotes"),
        ("SEKRET\x07", "control character"),
    ],
)
def test_a_value_that_yaml_refuses_is_not_shown(tmp_path, value, fix):
    (tmp_path / "c.yaml").write_text(f"storage_options:\n  s3:\n    secret: {value}\n")
    for message in refusal(load_config, "c.yaml"), refusal(load_config, overrides=[f"storage_options.s3.key={value}"]):
        assert "SEKRET" not in message.upper() and fix in message


@pytest.mark.parametrize(
    "text",
    [
        "storage_options: {s3: {secret:SEKRET}}",
        "storage_options: {s3: {secret=SEKRET}}",
        "storage_options: {s3: {secret:SEKRET, secret:SEKRET}}",
        "storage_options: {s3: SEKRET}",
        "filter: {custom: {path: a.b, args: {api_key:SEKRET}}}",
        "sources: [{path: a, token:SEKRET}]",
        "sources: [{path: a, https://me:SEKRET@localhost/b}]",
        "seed: 1\n  password:SEKRET",
        "tokenizer: {train: hf_token=SEKRET}",
        "pack: s3://AKIA:a/SEKRET@bucket/x",
    ],
)
def test_a_secret_in_the_wrong_place_is_not_shown(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    assert "SEKRET" not in refusal(load_config, "c.yaml")


@pytest.mark.parametrize(
    "words",
    [
        ["--set", "storage_options.s3.secret:SEKRET"],
        ["--set", "storage_options.s3.secret:SEKRET=="],
        ["--set", "storage_options.s3.secret: SEKRET"],
        ["--set", "storage_options.s3.secret", "SEKRET"],
        ["--set", "storage_options.s3.secret=", "SEKRET"],
        ["--set", "storage_options.s3.secret", "=", "SEKRET"],
        ["--set=storage_options.s3.secret=", "SEKRET"],
        ["--set", "filter.custom.0.args.pin:SEKRET"],
        ["--set", "SEKRET"],
        ["storage_options.s3.secret=SEKRET"],
        ["c.yaml", "storage_options.s3.secret=SEKRET"],
        ["--s3_secret_access_key=", "SEKRET"],
        ["--s3_secret_access_key:SEKRET"],
        ["--workers", "--s3_secret_access_key=SEKRET"],
        ["--input", "--s3_secret_access_key=SEKRET"],
        ["--runner=Direct --s3_secret_access_key=SEKRET"],
    ],
)
@pytest.mark.parametrize("command", ["plan", "verify"])
def test_a_slip_on_the_command_line_shows_no_secret(command, words):
    result = cli(command, *["--set", "save_documents=only"] * (command == "plan"), *words)
    assert result.status and "SEKRET" not in result.out + result.err


@pytest.mark.parametrize(
    "words",
    [
        ["--s3_secret_access_key SEKRET"],
        ["s3_secret_access_key=SEKRET"],
        ["--s3_secret_access_key=", "SEKRET"],
        ["--num_workers=1 --s3_session_token=SEKRET"],
    ],
)
def test_beams_options_show_no_secret_in_python_either(words):
    assert "SEKRET" not in refusal(parse_options, words)


def test_the_command_to_go_on_with_hides_secrets_and_nothing_else(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("beam_tok.config.load_config", interrupt)
    plain = "--input data/key=1 --output token --tokenizer gpt2 --set mix.tokens=1B --set tokenizer.max_tokens=9"
    secret = [
        *("--s3_secret_access_key", "SEKRET", "--s3_access_key_id=SEKRET", "--s3_session_token", "SEKRET"),
        *("--azure_connection_string=SEKRET", '--environment_config={"env": {"HF_TOKEN": "SEKRET"}}'),
        *("--set", "filter.custom.0.args.token=SEKRET", "--set", "filter.custom=[{args: {apiKey: SEKRET}}]"),
        *("--set=sources.0.storage_options.s3.x=SEKRET", "--input", "az://box/a.txt?sv=1&sig=SEKRET"),
    ]
    result = cli("run", *plain.split(), *secret)
    assert (result.status, "SEKRET" in result.err) == (130, False)
    assert f"\n  beam-tok run {plain} --s3_secret_access_key '***' " in result.err


@pytest.mark.parametrize("command", ["verify", "inspect", "report"])
def test_a_password_in_an_outputs_url_is_not_shown(command):
    result = cli(command, "memory://me:SEKRET@store/out")
    assert "memory://store/out has no manifest.json" in result.err


@pytest.mark.parametrize(
    "url", ["http://localhost:80/a@b", "s3://b/part-?.tokens", "hf://datasets/a/b@c", "file://C:/a@b"]
)
def test_a_url_without_a_secret_stays_whole(url):
    assert redact_urls(url) == url


def lines_that_start_with(start, result):
    return [line for line in (result.out + result.err).splitlines() if line.lstrip().startswith(start)]


@pytest.mark.parametrize("gap", ["\n", "\n\n", "\r", "\x0b", "\x85", "\u2028"])
@pytest.mark.parametrize("command", ["plan", "run"])
def test_a_files_name_forges_no_line_in_an_error(tmp_path, command, gap):
    write_jsonl("data/a.jsonl", ["text"])
    (tmp_path / f"data/b{gap}{FORGED}.jsonl").write_text('{"text": "a"}\n' * 5000 + "{bad\n")
    (tmp_path / f"data/c{gap}{FORGED}.png").write_text("skipped")
    result = cli(command, "--input", "data", "--output", "out", "--set", "save_documents=only")
    assert f"{ascii(gap)[1:-1]}{FORGED}.jsonl" in result.out + result.err
    assert not lines_that_start_with(FORGED, result)


def test_a_field_an_argument_and_an_id_forge_no_line(run):
    write_jsonl("odd.jsonl", [{f"x\n{FORGED}": "a"}])
    output = run(write_jsonl("ids.jsonl", [{"id": f"x\n{FORGED}", "text": f"x\n{FORGED}"}]))
    for result in (
        cli("plan", "--input", "odd.jsonl", "--set", "save_documents=only"),
        cli("verify", "a", f"x\n{FORGED}"),
        cli("inspect", output.path, "--row", 0),
    ):
        assert f"x\\n{FORGED}" in result.out + result.err
        assert not lines_that_start_with(FORGED, result)


def test_a_warning_and_a_cell_stay_on_their_line(capsys):
    WarningHandler().emit(logging.makeLogRecord({"msg": "a\nb"}))
    print_table(["Name", "N"], [["a\n\tb", 1]])
    assert capsys.readouterr() == ("Name    N\na\\n\\tb  1\n", "Warning: a\\nb\n")


def test_an_error_keeps_its_own_lines_on_the_way_from_a_worker():
    error = pickle.loads(pickle.dumps(beam_tok.InputError("a\n\nbeam_tok.errors.ConfigError: b", "second")))
    arrived = error_from("".join(traceback.format_exception(error)))
    assert (type(arrived), str(arrived)) == (beam_tok.InputError, "a\\n\\nbeam_tok.errors.ConfigError: b\nsecond")


def test_each_wrong_setting_has_a_line():
    assert len(cli("plan", "--set", "seed=x", "--set", "shuffle=x").err.splitlines()) == 2
