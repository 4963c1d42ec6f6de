"""Virtual environments for other projects' readers, whose dependencies clash with ours."""

import hashlib
import os
import subprocess
import sys
import tomllib

from filelock import FileLock

from tests.support import CACHE, ROOT

UV = [sys.executable, "-m", "uv", "--quiet", "--system-certs"]


def python_in(folder):
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def environment(*requirements, python=sys.executable):
    """The interpreter of a cached environment that holds these packages. `python` is a path or a version."""
    folder = CACHE / "environments" / hashlib.sha256(repr((requirements, str(python))).encode()).hexdigest()[:12]
    with FileLock(f"{folder}.lock"):  # tests in two processes may want the same one
        if not (folder / "complete").exists():
            subprocess.run([*UV, "venv", "--clear", "--python", interpreter(python), folder], check=True)
            subprocess.run([*UV, "pip", "install", "--python", python_in(folder), *requirements], check=True)
            (folder / "complete").touch()
    return python_in(folder)


def requirements_with(extra):
    """What installing this package with an extra needs, for an extra that can't share the tests' environment."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]

    def expanded(name):
        for each in project["optional-dependencies"][name]:
            yield from expanded(each[len("beam-tok[") : -1]) if each.startswith("beam-tok[") else [each]

    return [*project["dependencies"], *expanded(extra)]


def scoring_environment():
    """The `score` extra, with what its checks need, and what the guides' calls of `Trainer` need."""
    return environment(*requirements_with("score"), "pytest", "hypothesis", "accelerate")


def interpreter(python):
    """A version such as "3.13" comes from conda-forge, since the machine may not have it."""
    if os.path.exists(python):
        return python
    prefix = CACHE / f"python-{python}"
    with FileLock(f"{prefix}.lock"):
        if not (prefix / "bin/python").exists():
            create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", f"python={python}"]
            subprocess.run(create, check=True)
    return prefix / "bin/python"
