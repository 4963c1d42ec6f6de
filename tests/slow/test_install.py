"""The package, installed as a user would and run far from the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.manual import run_page
from tests.services.environments import UV, interpreter, python_in
from tests.sources.crawls import crawl
from tests.support import ROOT, Output, make_texts, run_job, tokenizer_folder, write_jsonl

NEWEST_PYTHON = "3.14"  # that Beam supports


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """A wheel and a git URL of the working tree, whether or not it is committed."""
    folder = tmp_path_factory.mktemp("packages")
    project = folder / "project"
    shutil.copytree(ROOT / "beam_tok", project / "beam_tok", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, project)
    git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "The working tree"]):
        subprocess.run([*git, *arguments], check=True)
    subprocess.run([*UV, "build", "--wheel", "--out-dir", folder, project], check=True)
    return {"wheel": str(next(folder.glob("*.whl"))), "git": f"git+{project.as_uri()}"}


@pytest.mark.parametrize(
    ("installer", "form", "python", "options"),
    [
        ("pip", "wheel", sys.executable, ["--no-compile"]),
        ("pip", "git", sys.executable, ["--no-compile"]),
        ("uv", "wheel", sys.executable, []),
        ("uv", "git", NEWEST_PYTHON, []),
        ("uv", "lowest", sys.executable, ["--resolution=lowest-direct"]),
    ],
    ids=["pip-wheel", "pip-git", "uv-wheel", "uv-git-newest-python", "uv-lowest-versions"],
)
def test_the_main_job_runs_after_an_install(packages, tmp_path, installer, form, python, options):
    env = tmp_path / "env"
    # Only when the project file itself is the requirement do our dependencies count as direct ones.
    wanted = ["-r", ROOT / "pyproject.toml", packages["wheel"]] if form == "lowest" else [packages[form]]
    if installer == "pip":
        subprocess.run([python, "-m", "venv", env], check=True)
        subprocess.run([python_in(env), "-m", "pip", "install", "-q", *options, *wanted], check=True, cwd=tmp_path)
    else:
        subprocess.run([*UV, "venv", "--python", interpreter(python), env], check=True)
        subprocess.run([*UV, "pip", "install", "--python", python_in(env), *options, *wanted], check=True, cwd=tmp_path)

    source = write_jsonl(tmp_path / "a.jsonl", make_texts(200))
    for arguments in (
        ["run", "--input", source, "--output", "out", "--tokenizer", tokenizer_folder("gpt2"), "--set=block_size=20kB"],
        ["verify", "out", "--against-source", "all"],
        ["report", "out", "--to", "report.html"],
        ["schema"],  # which loads every step
    ):
        subprocess.run([python_in(env).with_name("beam-tok"), *arguments], check=True, cwd=tmp_path)
    assert Output(tmp_path / "out").rows() == run_job(source, tmp_path / "here", block_size="20kB").rows()
    if installer == "uv" and form != "lowest":
        check_that_features_name_their_extras(python_in(env), source, tmp_path)
    shutil.rmtree(env)


def check_that_features_name_their_extras(python, source, folder):
    (folder / "a.warc").write_bytes(crawl("ab"))
    (folder / "a.html").write_text("<p>A page.</p>")
    job = ["--output", "other", "--tokenizer", tokenizer_folder("gpt2"), "--input"]
    for extra, arguments in (
        ("curate", ["run", *job, source, "--set=curate=[fineweb]"]),
        ("curate", ["preview", *job, source, "--set=curate=[pii]"]),
        ("curate", ["run", *job, source, "--set=dedup=near"]),
        ("html", ["run", *job, "a.warc"]),
        ("html", ["run", *job, "a.html"]),
        ("html", ["run", *job, source, "--set=sources.0.extract=trafilatura"]),
        ("language", ["run", *job, source, "--set=filter.languages=[en]"]),
        ("s3", ["run", *job, "s3://bucket/a.jsonl"]),
        ("gcs", ["run", *job, "gs://bucket/a.jsonl"]),
        ("levanter", ["export", "out", "--format=levanter", "--to=cache"]),
    ):
        result = subprocess.run([python.with_name("beam-tok"), *arguments], cwd=folder, capture_output=True, text=True)
        assert (result.returncode, f'needs the "{extra}" extra' in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_the_readme_runs_after_an_install(packages, tmp_path, form):
    env = tmp_path / "env"
    subprocess.run([*UV, "venv", "--python", sys.executable, env], check=True)
    wanted = f"beam-tok[curate,html] @ {packages[form]}"
    subprocess.run([*UV, "pip", "install", "--python", python_in(env), wanted], check=True, cwd=tmp_path)
    run_page("README.md", tmp_path, python=python_in(env))
    crawl = Output(tmp_path / "out/corpus").manifest["sources"]["crawl"]
    assert crawl["documents_written"] and crawl["dropped"]["http_failed"] and crawl["dropped"]["near_duplicate"]
    shutil.rmtree(env)
