"""The `score` step. Its checks, in scoring/, run in an environment that has the `score` extra."""

import json
import multiprocessing
import os
import subprocess
import sys

import beam_tok
from beam_tok.corpus.operations import Map
from beam_tok.runners.graph import _OncePerMachine
from tests.services.environments import scoring_environment
from tests.support import ROOT, TOKENIZERS, tokenizer_folder, write_jsonl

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


def naming_its_process(worker):
    return [Map("Name", lambda element: [os.getpid()])]


def serve(do, pipe):
    """Stands for one of a machine's worker processes on a cluster."""
    do.setup()
    while True:
        pipe.send(list(do.process(pipe.recv())))


def test_a_machines_workers_share_one_model_until_its_process_ends(tmp_path, gpt2):
    job = beam_tok.prepare(input=write_jsonl(tmp_path / "a.jsonl", ["a"]), output=tmp_path / "out", tokenizer=gpt2)
    do, context, workers = _OncePerMachine(job, naming_its_process, 0), multiprocessing.get_context("spawn"), []
    pipes = [context.Pipe(), context.Pipe()]

    def ask(pipe):
        pipe.send("an element")
        return pipe.recv()

    try:
        for pipe, theirs in pipes:
            workers.append(context.Process(target=serve, args=(do, theirs)))
            workers[-1].start()
            theirs.close()
            assert ask(pipe) == [workers[0].pid]
        workers[0].kill()
        workers[0].join()
        assert ask(pipe) == [workers[1].pid]
    finally:
        for worker in workers:
            worker.kill()
