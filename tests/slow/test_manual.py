"""The commands and code of the README and the guide run as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

BLOCK = re.compile(r"^```(bash|python|yaml)\n(.*?)^```", re.M | re.S)
# CI runs the make targets itself, and this environment is the installed one.
NOT_RUN_HERE = ("make ", "source ", "pip ")


@pytest.mark.parametrize("page", ["README.md", "docs/getting-started.md"])
def test_a_page_runs_from_top_to_bottom(page, tmp_path):
    for name in ("pipelines", "configs"):
        (tmp_path / name).symlink_to(ROOT / name)
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([sys.executable, "pipelines/sample_corpus.py", "out/stdlib"], cwd=tmp_path, check=True)
    for language, code in BLOCK.findall((ROOT / page).read_text()):
        if language == "yaml":
            (tmp_path / code.split()[1]).write_text(code)  # its first line is a comment that names it
        elif language == "python":
            subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, check=True)
        else:
            script = "\n".join(line for line in code.splitlines() if not line.startswith(NOT_RUN_HERE))
            subprocess.run(["bash", "-euc", script], cwd=tmp_path, env=env, check=True)
    assert list(tmp_path.glob("out/*/train/*.parquet"))
