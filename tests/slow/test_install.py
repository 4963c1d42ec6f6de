"""The package, installed as a user would and run far from the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.services.environments import UV, interpreter, python_in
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
    ):
        subprocess.run([python_in(env).with_name("beam-tok"), *arguments], check=True, cwd=tmp_path)
    assert Output(tmp_path / "out").rows() == run_job(source, tmp_path / "here", block_size="20kB").rows()
    shutil.rmtree(env)
