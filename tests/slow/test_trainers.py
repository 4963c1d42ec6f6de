"""Our rows and tokenizers in the hands of torch, transformers and TRL. The checks in trainers/ run where those are."""

import os
import subprocess

import pytest

from tests.services.environments import environment
from tests.support import ROOT, make_texts, run_job, write_jsonl
from tests.tokens.chat.support import assistant, user

# Beam is left out on purpose: a trainer's machine doesn't need it.
PACKAGES = ("torch", "torchdata", "transformers", "trl", "sentencepiece", "orjson", "pydantic")
RELEASED_MASKED = ROOT / "tests/released/5b952bf-features/masked"  # it stores a loss mask, but no labels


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
def outputs(tmp_path_factory):
    """A folder of small outputs of each kind. Their tokenizer has few ids, so that the models are quick."""
    root, texts = tmp_path_factory.mktemp("outputs"), make_texts(60, words=(1, 14))
    chats = [{"messages": [user(f"heard {n}?"), assistant(f"said {n}.")] * (1 + n % 2)} for n in range(24)]
    web = {"name": "web", "path": write_jsonl(root / "web.jsonl", texts)}
    chat = {"name": "chat", "path": write_jsonl(root / "chat.jsonl", chats), "chat": True}
    jobs = {
        "masked": (chat, {"pack": {"seq_len": 128}, "validation": {"fraction": 0.2}}),
        "padded": (web, {"pack": {"seq_len": 64}, "block_size": "1KB"}),
        "ragged": ([web, chat], {"pack": {"seq_len": 128, "tail": "keep"}, "shuffle": True}),
        "whole": (web, {"pack": {"strategy": "none"}}),
        "trained": (web, {"pack": {"seq_len": 64, "tail": "drop"}, "tokenizer": {"train": {"vocab_size": 330}}}),
    }
    for name, (sources, settings) in jobs.items():
        run_job(sources, root / name, **{"tokenizer": RELEASED_MASKED / "tokenizer", **settings})
    return root


def test_data_loaders_split_and_resume(python, outputs):
    assert python("tests/slow/trainers/loaders.py", outputs / "padded").endswith("checked\n")


def test_a_collated_batch_has_the_loss_of_each_document_alone(python, outputs):
    made = [outputs / name for name in ("masked", "padded", "ragged", "whole", "trained")]
    released = [RELEASED_MASKED, ROOT / "tests/released/ead7a89/plain"]
    assert python("tests/slow/trainers/collators.py", *made, *released).endswith("checked\n")


def test_the_programs_of_the_manual_and_the_cards_train_on_each_document_alone(python, outputs, tmp_path):
    made = [outputs / "masked", RELEASED_MASKED, *(outputs / name for name in ("padded", "ragged", "trained"))]
    printed = python("tests/slow/trainers/snippets.py", ROOT / "docs/training.md", tmp_path, *made)
    assert printed.endswith("checked\n")


def test_the_example_learns_and_goes_on_from_its_checkpoint(python, outputs, tmp_path):
    def losses(*options):
        printed = python("pipelines/train_tiny_model.py", outputs / "padded", *options)
        return [float(line.removeprefix("loss ")) for line in printed.splitlines()]

    whole = losses("--steps", 20)
    assert len(whole) == 20 and whole[-1] < whole[0] - 1
    checkpoint = ("--checkpoint", tmp_path / "tiny.pt")
    assert losses("--steps", 9, *checkpoint) + losses("--steps", 11, "--workers", 0, *checkpoint) == whole


def test_transformers_loads_a_trained_tokenizer(python, corpus, tmp_path):
    for kind in ("unigram", "bpe"):
        run_job(corpus, tmp_path / kind, tokenizer={"train": {"vocab_size": 500, "model_type": kind}})
    printed = python("tests/slow/trainers/trained_tokenizer.py", corpus, tmp_path / "unigram", tmp_path / "bpe")
    assert printed.endswith("checked\n")
