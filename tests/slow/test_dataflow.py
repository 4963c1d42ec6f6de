"""Launches for Dataflow in processes of their own. The API and Cloud Storage are stand-ins on loopback."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from importlib.metadata import version

import fsspec
import pytest
import yaml

from tests.services.dataflow import IMAGE, fake_dataflow, run_graph
from tests.services.stores import gcs_server
from tests.support import COMMAND, ROOT, Output, make_texts, run_job, write_jsonl


@pytest.fixture
def dataflow(tmp_path):
    with fake_dataflow(tmp_path / "staging") as server:
        yield server


@pytest.fixture
def bucket(tmp_path):
    with gcs_server() as store:
        fsspec.filesystem("gs").pipe(
            f"{store.url}/web/a.jsonl", write_jsonl(tmp_path / "a.jsonl", make_texts(200)).read_bytes()
        )
        yield store.url


def test_the_entry_point_called_as_the_launcher_does_yields_a_job_with_the_right_bytes(
    dataflow, bucket, tmp_path, gpt2
):
    storage = fsspec.filesystem("gs")
    settings = {"block_size": "30kB", "dedup": "exact", "validation": {"fraction": 0.1}}
    storage.pipe(f"{bucket}/corpus.yaml", yaml.safe_dump({"sources": f"{bucket}/web", **settings}).encode())
    parameters = [f"--config={bucket}/corpus.yaml", f"--output={bucket}/out", f"--tokenizer={gpt2}", "--append=false"]
    launchers = ["--job_name=tokenize", f"--template_location={tmp_path / 'job_object'}", *dataflow.options]
    done = subprocess.run(
        [sys.executable, ROOT / "pipelines/dataflow_template.py", *parameters, *launchers],
        env={**os.environ, "BEAM_TOK_IMAGE": IMAGE},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    job = json.loads((tmp_path / "job_object").read_text())
    assert (job["name"], job["type"], dataflow.requests) == ("tokenize", "JOB_TYPE_BATCH", [])
    assert job["environment"]["workerPools"][0]["workerHarnessContainerImage"] == IMAGE

    run_graph(dataflow.graph)
    storage.get(f"{bucket}/out", str(tmp_path / "fetched"), recursive=True)
    local = run_job(tmp_path / "a.jsonl", tmp_path / "local", **settings)
    assert Output(tmp_path / "fetched").digests() == local.digests() != {}
    assert Output(tmp_path / "fetched").totals == local.totals


def test_setup_py_ships_the_package_with_the_launchers_library_versions(dataflow, bucket, tmp_path, gpt2):
    checkout = tmp_path / "checkout"  # a copy, since the build leaves files behind
    shutil.copytree(ROOT / "beam_tok", checkout / "beam_tok", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    (checkout / "mine.txt").write_text("regex\n")
    flags = [f"--input={bucket}/web", f"--output={bucket}/out", f"--tokenizer={gpt2}", "--requirements_file=mine.txt"]
    done = subprocess.run(
        [*COMMAND, "run", *flags, *dataflow.options], cwd=checkout, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr

    with tarfile.open(dataflow.staging / "workflow.tar.gz") as package:
        shipped = {name.partition("/")[2] for name in package.getnames()}
    assert {path.relative_to(checkout).as_posix() for path in checkout.glob("beam_tok/**/*.py")} <= shipped
    pins = {f"{name}=={version(name)}" for name in ("gcsfs", "pyarrow", "tokenizers")}
    assert {*pins, "regex"} <= set((dataflow.staging / "requirements.txt").read_text().split())
