"""The flex template: its metadata, its entry point, and the commands that build and launch it."""

import base64
import bz2
import json
import os
import re
import runpy
import shlex
import sys

import pathspec
import pytest
from apache_beam.portability import common_urns
from apache_beam.portability.api import beam_runner_api_pb2
from click.testing import CliRunner
from google.cloud.dataflow_v1beta3 import TemplateMetadata

from beam_tok.storage import secrets
from pipelines import dataflow_template as entry
from tests.services.dataflow import IMAGE, fake_dataflow, run_graph
from tests.services.hub import TOKEN, hub_server
from tests.support import ROOT, Output, make_texts, run_job, write_jsonl

TEMPLATE = ROOT / "templates" / "dataflow"
SECRET = "projects/my-project/secrets/hf-token"
LAUNCH = ["launch", "--project=my-project", "--region=us-east1", "--template=gs://bucket/beam-tok.json"]
BUILD = ["build", "--project=my-project", f"--image={IMAGE}", "--template=gs://bucket/beam-tok.json"]


@pytest.fixture
def dataflow(tmp_path, monkeypatch):
    monkeypatch.setenv("BEAM_TOK_IMAGE", IMAGE)
    with fake_dataflow(tmp_path / "staging") as server:
        yield server


@pytest.fixture
def flex(tmp_path, monkeypatch):
    """Runs flex.py where the only gcloud is one that notes its arguments in `calls`."""
    program = tmp_path / "gcloud"
    note = f"print(json.dumps(sys.argv[1:]), file=open({str(tmp_path / 'calls')!r}, 'a'))"
    program.write_text(f"#!{sys.executable}\nimport json, sys\n{note}\nsys.exit('--fail' in sys.argv)\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    commands = runpy.run_path(str(TEMPLATE / "flex.py"))["commands"]
    return lambda *arguments: CliRunner().invoke(commands, arguments, catch_exceptions=False)


def as_the_launcher_gets_them(command):
    """Split --parameters as `gcloud topic escaping` describes."""
    (text,) = (word.removeprefix("--parameters=") for word in command if word.startswith("--parameters="))
    separator, text = text[1:].split("^", 1) if text.startswith("^") else (",", text)
    return [f"--{pair}" for pair in text.split(separator)]


def test_the_metadata_is_googles_type_and_agrees_with_the_entry_point():
    metadata = TemplateMetadata.from_json((TEMPLATE / "metadata.json").read_text())
    assert metadata.name
    assert [parameter.name for parameter in metadata.parameters] == list(entry.PARAMETERS)
    assert all(each.label and each.help_text and each.is_optional and each.regexes for each in metadata.parameters)


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("config", "gs://bucket/a b.yaml", "corpus.yaml"),
        ("input", '["gs://bucket/a", "s3://bucket/*.jsonl"]', "/data/web"),
        ("output", "gs://bucket/out", "out"),
        ("tokenizer", "openai-community/gpt2", " "),
        ("seq_len", "4096", "4k"),
        ("set", "filter.languages=[en, de]", "shuffle"),
        ("overwrite", "false", "no"),
        ("append", "true", "1"),
        ("workers", "20", "0"),
        ("hf_token_secret", f"{SECRET}/versions/2", TOKEN),
        ("sdk_container_image", IMAGE, "an image"),
    ],
)
def test_each_pattern_lets_through_what_the_entry_point_takes(name, right, wrong):
    (parameter,) = (p for p in json.loads((TEMPLATE / "metadata.json").read_text())["parameters"] if p["name"] == name)
    assert re.fullmatch(parameter["regexes"][0], right)
    assert not re.fullmatch(parameter["regexes"][0], wrong)
    assert getattr(entry.parse([f"--{name}={right}"])[0], name) is not None


def test_the_entry_point_submits_and_leaves_the_manifest_to_the_job(dataflow, tmp_path, gpt2, caplog):
    inputs = [str(write_jsonl(tmp_path / f"it's {n}, too.jsonl", make_texts(50, n))) for n in range(2)]
    parameters = {"input": json.dumps(inputs), "output": tmp_path / "out", "tokenizer": gpt2, "seq_len": 64}
    parameters |= {"set": '["shuffle=true", "seed=3"]', "overwrite": "false", "config": "", "of_a_newer_launcher": 1}
    assert entry.main([*(f"--{name}={value}" for name, value in parameters.items()), *dataflow.options]) == 0
    assert "--of_a_newer_launcher" in caplog.text
    assert [method for method, _ in dataflow.requests] == ["POST"]
    assert dataflow.jobs[0]["environment"]["workerPools"][0]["workerHarnessContainerImage"] == IMAGE
    assert not (tmp_path / "out/manifest.json").exists()

    run_graph(dataflow.graph)
    local = run_job({"path": inputs}, tmp_path / "local", shuffle=True, seed=3, pack={"seq_len": 64})
    assert Output(tmp_path / "out").manifest["shards"] == local.manifest["shards"] != []


@pytest.mark.parametrize("where", ["environment", "secret"])
def test_a_hub_token_opens_a_gated_dataset_but_is_in_no_file(where, dataflow, tmp_path, gpt2, monkeypatch):
    monkeypatch.setattr(secrets, "_from_secret_manager", {SECRET: TOKEN}.__getitem__)
    arguments = ["--set=sources.0.dataset=acme/corpus", f"--output={tmp_path / 'out'}", f"--tokenizer={gpt2}"]
    with hub_server(tmp_path / "hub") as hub:
        hub.push("acme/corpus", {"a.jsonl": '{"text": "Behind a gate."}'}, gated=True)
        assert entry.main([*arguments, *dataflow.options]) == 2
        if where == "secret":
            arguments.append(f"--hf_token_secret={SECRET}")
        else:
            os.environ["HF_TOKEN"] = TOKEN  # leaving `hub_server` restores the environment
        assert entry.main([*arguments, *dataflow.options]) == 0
        run_graph(dataflow.graph)
    assert Output(tmp_path / "out").texts() == ["Behind a gate."]
    files = [path for name in ("out", "staging") for path in (tmp_path / name).rglob("*") if path.is_file()]
    contents = [json.dumps(dataflow.jobs).encode(), *(path.read_bytes() for path in files), *unpacked(dataflow.graph)]
    assert not any(TOKEN.encode() in content for content in contents)
    assert any(SECRET.encode() in content for content in unpacked(dataflow.graph)) == (where == "secret")


def unpacked(graph):
    """A graph's pickles are compressed, so a search of its bytes alone would find nothing."""
    specs = [step.spec for step in graph.components.transforms.values()]
    payloads = [spec.payload for spec in specs if spec.urn == common_urns.primitives.PAR_DO.urn]
    pickles = [beam_runner_api_pb2.ParDoPayload.FromString(payload).do_fn.payload for payload in payloads]
    return [bz2.decompress(base64.b64decode(pickled)) for pickled in pickles]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--ouput=gs://bucket/out", 'Did you mean "output"'),
        ("--overwrite=yes", "true or false"),
        ("--input=[gs://a, gs://b]", "JSON list"),
        ("--set=pack.stratgy=tight", 'Did you mean "strategy"'),
        (f"--hf_token_secret={TOKEN}", "the secret's name"),
    ],
)
def test_a_wrong_parameter_stops_the_launcher(argument, message, dataflow, capsys):
    assert (entry.main([argument, *dataflow.options]), dataflow.requests) == (2, [])
    assert message in (printed := capsys.readouterr().err)
    assert TOKEN not in printed


@pytest.mark.parametrize("path", ["gs://b/plain", "gs://b/a,b=c", "gs://b/$(x) `y` 'z' \"w\"", "gs://b/^~0;^,~1"])
@pytest.mark.parametrize("several", [False, True])
def test_a_users_text_reaches_the_entry_point_unchanged(flex, tmp_path, path, several):
    inputs, settings = (
        [path, "gs://b/other"][: 1 + several],
        ["text_separator=;", "filter.languages=[en, de]"][: several * 2],
    )
    flags = [*(f"--input={each}" for each in inputs), *(f"--set={each}" for each in settings), f"--output={path}"]
    flags += ["--append", "--job-name=web", "--", "--disable-public-ips"]
    printed = shlex.split(flex(*LAUNCH, "--print", *flags).stdout)
    assert not (tmp_path / "calls").exists()
    assert flex(*LAUNCH, *flags).exit_code == 0
    assert printed == ["gcloud", *json.loads((tmp_path / "calls").read_text())]
    assert printed[:5] == ["gcloud", "dataflow", "flex-template", "run", "web"]
    assert printed[-1] == "--disable-public-ips"
    given, _ = entry.parse(as_the_launcher_gets_them(printed))
    assert (given.input, given.output, given.set or [], given.append) == (inputs, path, settings, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=corpus.yaml"], "--config has a value that the template refuses"),
        (["--overwrite", "--append"], "contradict"),
        (["--job-name=My Job"], "write it like"),
        (["--tokenizer=a\x1b[2J"], "control character"),
        ([f"--hf-token-secret={TOKEN}"], "Not the token itself"),
        ([f"--set=storage_options.hf.token={TOKEN}"], "holds a secret"),
        ([f"--set=storage_options={{hf: {{token: {TOKEN}}}}}"], "holds a secret"),
        ([f"--input=https://me:{TOKEN}@files.example/a"], "holds a secret"),
    ],
)
def test_a_wrong_launch_never_reaches_gcloud(flex, tmp_path, flags, message):
    done = flex(*LAUNCH, "--config=gs://bucket/a.yaml", *flags)
    assert done.exit_code == 2
    assert message in done.output
    assert TOKEN not in done.output
    assert not (tmp_path / "calls").exists()


def test_a_failure_of_gcloud_is_a_failure(flex):
    assert flex(*LAUNCH, "--config=gs://bucket/a.yaml", "--", "--fail").exit_code == 1


def test_build_makes_the_image_and_then_the_template(flex, tmp_path):
    assert flex(*BUILD).exit_code == 0
    image, template = map(json.loads, (tmp_path / "calls").read_text().splitlines())
    assert image[:3] == ["builds", "submit", str(ROOT)]
    assert f"--substitutions=_IMAGE={IMAGE}" in image
    assert {f"--image={IMAGE}", f"--metadata-file={TEMPLATE / 'metadata.json'}"} <= set(template)
    assert "docker is not on PATH" in flex(*BUILD, "--docker").output
    assert f"docker push {IMAGE}\n" in flex(*BUILD, "--docker", "--print").stdout


def test_only_the_package_and_the_template_are_uploaded():
    ignored = pathspec.GitIgnoreSpec.from_lines((ROOT / ".gcloudignore").read_text().splitlines())
    (entry_point,) = re.findall(r"PY_FILE=/opt/beam-tok/(\S+)", (TEMPLATE / "Dockerfile").read_text())
    assert (ROOT / entry_point).samefile(entry.__file__)
    assert f"!{entry_point}" in (ROOT / ".dockerignore").read_text().splitlines()
    needed = [entry_point, "beam_tok/cli/jobs.py", "templates/dataflow/Dockerfile", "pyproject.toml", "README.md"]
    others = [".env", "data/web.jsonl", ".venv/bin/python", "pipelines/mine.py", "beam_tok/__pycache__/a.pyc"]
    assert list(ignored.match_files(needed + others)) == others
