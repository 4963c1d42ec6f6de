"""Compiling and caching kernels, which uses private parts of numba. Run these before allowing a newer one."""

import contextlib
import os
import subprocess
import sys
import tomllib

import numba
import psutil
import pytest
from packaging.requirements import Requirement

from beam_tok.cores import usable_cores
from tests.curation.generated_prose import prose_in
from tests.curation.rule_texts import prose
from tests.support import COMMAND, ROOT, write_jsonl


def printed(command, folder):
    cache = {"NUMBA_CACHE_DIR": str(folder / "cache")}
    return subprocess.run(command, env=os.environ | cache, capture_output=True, text=True, check=True).stderr


def run_with(curate, folder, gpt2, *flags):
    for n in range(2):
        write_jsonl(folder / f"data/{n}.jsonl", [f"{prose()} Ask ann@firm.com or 93.184.216.34.", prose_in("zh")])
    places = ["--input", folder / "data", "--output", folder / "out", "--tokenizer", gpt2]
    return printed([*COMMAND, "run", *places, "--overwrite", f"--set=curate={curate}", *flags], folder)


def test_compiling_is_announced_once_and_no_run_compiles_after_warming(tmp_path, gpt2):
    in_processes = "--workers=2", "--direct_running_mode=multi_processing"
    assert run_with("[code]", tmp_path, gpt2, *in_processes).count("Compiling") == 1
    assert run_with("[pii]", tmp_path, gpt2, "--workers=2").count("Compiling") == 1
    printed([sys.executable, "-m", "beam_tok.warm"], tmp_path)
    against = f"[{{name: b, path: {write_jsonl(tmp_path / 'b.jsonl', [prose(2, seed=1)])}}}]"
    every_step = f"[language, fineweb2, pii, fineweb, c4, code, {{decontaminate: {{against: {against}}}}}]"
    assert "Compiling" not in run_with(every_step, tmp_path, gpt2)


def test_no_later_release_of_numba_than_the_tested_one_is_allowed():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["curate"]
    (allowed,) = (each.specifier for each in map(Requirement, extra) if each.name == "numba")
    major, minor = numba.version_info.short
    assert numba.__version__ in allowed and f"{major}.{minor + 1}.0" not in allowed


PRIVATE_PARTS = """
import sys
import numpy as np
from beam_tok.curation.kernels import compiled

@compiled.helper
def twice(number): return 2 * number

@compiled.helper
def quotient(values): return twice(values[0]) // values[1]

@compiled.kernel
def both(values): return np.full(1, quotient(values))

assert [both(np.array(values))[0] for values in ([21, 2], [1, 0])] == [21, 0]
replaced = {name for name in vars(compiled._HelperLibrary) if not name.startswith(("__", "_abc"))}
assert len(replaced) == 3 and replaced <= set(dir(compiled._codegen.JITCodeLibrary))
assert both._cache.load_overload.func is compiled._load_cached
print(len(both.stats.cache_hits), "numba.np.linalg" in sys.modules, file=sys.stderr)
"""


def test_a_kernel_compiles_with_its_helpers_and_loads_again_without_the_compiler(tmp_path):
    (program := tmp_path / "program.py").write_text(PRIVATE_PARTS)
    assert [printed([sys.executable, program], tmp_path) for _ in range(2)] == ["0 True\n", "1 False\n"]


SIDE_BY_SIDE = """
import gc
from beam_tok.curation.kernels import code, quality
from beam_tok.curation.steps.code import Code
from beam_tok.curation.steps.fineweb import FineWebQuality
from beam_tok.pipeline.warm import warm
warm([FineWebQuality(), Code()])
assert code._measure.stats.cache_misses
assert quality._measure.stats.cache_hits and not quality._measure.stats.cache_misses
assert gc.isenabled()
"""
KILLED = """
import os, psutil, sys
from beam_tok.config import load_config
from beam_tok.pipeline.warm import load_kernels
load_kernels(load_config({"sources": [{"name": "a", "path": "a.jsonl"}], "tokenizer": "gpt2", "curate": ["fineweb"]}))
print(*[child.pid for child in psutil.Process().children()], file=sys.stderr, flush=True)
os._exit(0)
"""


@pytest.mark.skipif(usable_cores() < 2, reason="needs a second core")
def test_a_second_process_compiles_the_steps_that_split_words_and_ends_with_the_launcher(tmp_path):
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(int(printed([sys.executable, "-c", KILLED], tmp_path))).wait(120)
    assert not list(tmp_path.rglob("words._fill*"))
    assert printed([sys.executable, "-c", SIDE_BY_SIDE], tmp_path).count("Compiling") == 1
    assert list(tmp_path.rglob("words._fill*"))


@pytest.mark.parametrize("is_taken", [False, True])
def test_kernels_run_where_neither_the_package_nor_the_home_can_be_written(tmp_path, is_taken):
    """Files stand in the way of numba's folders, since permissions don't stop root."""
    source = "from beam_tok.curation.kernels.compiled import kernel\n@kernel\ndef f(n): return n + 1\nprint(f(1))\n"
    (tmp_path / "program.py").write_text(source)
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()
    folder = tmp_path / f"beam-tok-numba-{os.getuid()}"
    if is_taken:
        folder.mkdir()
        folder.chmod(0o777)
    home = str(tmp_path / "home")
    env = os.environ | {"NUMBA_CACHE_DIR": "", "HOME": home, "XDG_CACHE_HOME": home, "TMPDIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, tmp_path / "program.py"], env=env, text=True) == "2\n"
    found = (folder.stat().st_mode & 0o777, any(folder.rglob("*.nbc")))
    assert found == ((0o777, False) if is_taken else (0o700, True))
