"""The `score` step. Its checks, in scoring/, run in an environment that has the `score` extra."""

import json
import os
import subprocess
import sys

from tests.services.environments import scoring_environment
from tests.support import ROOT, TOKENIZERS, tokenizer_folder

MODELS = ("cross-encoder/ms-marco-MiniLM-L6-v2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")


def downloaded(name):
    code = f"import huggingface_hub as h; print(h.snapshot_download({name!r}, allow_patterns=['*.json', '*.txt', "
    done = subprocess.run([sys.executable, "-c", code + "'model.safetensors']))"], check=True, capture_output=True)
    return done.stdout.decode().strip()


def test_scoring(tmp_path):
    for name in TOKENIZERS:
        tokenizer_folder(name)
    own = {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "", "MODELS": json.dumps(list(map(downloaded, MODELS)))}
    command = [scoring_environment(), "-m", "pytest", "-q", f"--basetemp={tmp_path}", "tests/slow/scoring/checks.py"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | own, capture_output=True, text=True, timeout=3000)
    assert done.returncode == 0, (done.stdout + done.stderr)[-20_000:]
