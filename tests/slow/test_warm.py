import os
import subprocess
import sys

from tests.curation.rule_texts import prose
from tests.support import COMMAND, write_jsonl


def printed(command, folder):
    cache = {"NUMBA_CACHE_DIR": str(folder / "cache")}
    return subprocess.run(command, env=os.environ | cache, capture_output=True, text=True, check=True).stderr


def run_with(curate, folder, gpt2, *flags):
    for n in range(2):
        write_jsonl(folder / f"data/{n}.jsonl", [f"{prose()} Ask ann@firm.com or 93.184.216.34.", "Too short."])
    places = ["--input", folder / "data", "--output", folder / "out", "--tokenizer", gpt2]
    return printed([*COMMAND, "run", *places, "--overwrite", f"--set=curate={curate}", *flags], folder)


def test_compiling_is_announced_once_and_no_run_compiles_after_warming(tmp_path, gpt2):
    in_processes = "--workers=2", "--direct_running_mode=multi_processing"
    assert run_with("[code]", tmp_path, gpt2, *in_processes).count("Compiling") == 1
    assert run_with("[pii]", tmp_path, gpt2, "--workers=2").count("Compiling") == 1
    printed([sys.executable, "-m", "beam_tok.warm"], tmp_path)
    against = f"[{{name: b, path: {write_jsonl(tmp_path / 'b.jsonl', [prose(2, seed=1)])}}}]"
    every_step = f"[pii, fineweb, c4, code, {{decontaminate: {{against: {against}}}}}]"
    assert "Compiling" not in run_with(every_step, tmp_path, gpt2)
