"""Our rows and tokenizers in the hands of torch, transformers and TRL. The checks in trainers/ run where those are."""

import os
import subprocess

import pytest

from tests.services.environments import environment
from tests.support import ROOT, make_texts, run_job, tokenizer_folder, write_jsonl
from tests.tokens.chat.support import assistant, user

# Beam is left out on purpose: a trainer's machine doesn't need it.
PACKAGES = ("torch", "torchdata", "transformers", "trl", "sentencepiece", "orjson", "pydantic")


@pytest.fixture(scope="module")
def python():
    interpreter = environment(*PACKAGES)
    offline = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}

    def run(script, *arguments):
        command = [interpreter, ROOT / script, *map(str, arguments)]
        done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    return run


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    code = [f"def step_{n}(x):\n    if x > {n}:\n\t\treturn  x\n\n    return {n * n}\n" for n in range(100)]
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "a.jsonl", make_texts(200, words=(3, 50)) + code)


@pytest.fixture(scope="module")
def outputs(corpus):
    """A folder of outputs, named after their packing."""
    packings = {
        "padded": {"strategy": "best_fit", "seq_len": 64},
        "ragged": {"strategy": "best_fit", "seq_len": 64, "tail": "keep"},
        "whole": {"strategy": "none"},
    }
    for name, pack in packings.items():
        run_job(corpus, corpus.parent / name, pack=pack, block_size="10KB")
    return corpus.parent


def test_data_loaders_split_and_resume(python, outputs):
    assert python("tests/slow/trainers/loaders.py", outputs / "padded").endswith("checked\n")


def test_collators_and_trainers_take_our_rows(python, outputs):
    assert python("tests/slow/trainers/collators.py", outputs).endswith("checked\n")


def test_trainers_learn_only_where_the_mask_says(python, tmp_path):
    chats = [{"messages": [user(f"heard {n}?"), assistant(f"said {n}.")] * (1 + n % 2)} for n in range(24)]
    source = {"path": write_jsonl(tmp_path / "chat.jsonl", chats), "chat": True}
    for name, tail in (("padded", "pad"), ("ragged", "keep")):
        pack = {"strategy": "best_fit", "seq_len": 128, "tail": tail}
        run_job(source, tmp_path / name, tokenizer=tokenizer_folder("smollm2"), pack=pack)
    assert python("tests/slow/trainers/masked.py", tmp_path).endswith("checked\n")


def test_the_example_learns_and_goes_on_from_its_checkpoint(python, outputs, tmp_path):
    def losses(*options):
        printed = python("pipelines/train_tiny_model.py", outputs / "padded", *options)
        return [float(line.removeprefix("loss ")) for line in printed.splitlines()]

    whole = losses("--steps", 20)
    assert len(whole) == 20 and whole[-1] < whole[0] - 2
    checkpoint = ("--checkpoint", tmp_path / "tiny.pt")
    assert losses("--steps", 9, *checkpoint) + losses("--steps", 11, "--workers", 0, *checkpoint) == whole


def test_transformers_loads_a_trained_tokenizer(python, corpus, tmp_path):
    for kind in ("unigram", "bpe"):
        run_job(corpus, tmp_path / kind, tokenizer={"train": {"vocab_size": 500, "model_type": kind}})
    printed = python("tests/slow/trainers/trained_tokenizer.py", corpus, tmp_path / "unigram", tmp_path / "bpe")
    assert printed.endswith("checked\n")
