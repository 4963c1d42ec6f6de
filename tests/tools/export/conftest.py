import functools

import pytest

from tests.support import make_texts, run_job, write_jsonl

_SEQ_LEN = {"seq_len": 48}
OUTPUTS = {
    "padded": {"pack": _SEQ_LEN},
    "dropped": {"pack": {**_SEQ_LEN, "tail": "drop"}},
    "short": {"pack": {**_SEQ_LEN, "strategy": "best_fit", "tail": "keep"}},
    "mixed": {"pack": {**_SEQ_LEN, "strategy": "tight"}, "shuffle": True},
    "unpacked": {"pack": {**_SEQ_LEN, "strategy": "none"}, "shuffle": True},
    "no pad id": {"pack": {**_SEQ_LEN, "tail": "keep"}, "tokenizer": {"pad": "none"}},
}


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """`made(name)` is an output of two sources, two splits and several shards. Tests must not change it."""
    root = tmp_path_factory.mktemp("outputs")
    sources = [
        {"name": name, "path": write_jsonl(root / f"{name}.jsonl", make_texts(60, seed))}
        for seed, name in enumerate(["web", "code"])
    ]

    @functools.cache
    def make(name):
        return run_job(sources, root / name, block_size=6000, validation={"fraction": 0.2}, **OUTPUTS[name])

    return make


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("beam_tok.tools.export.origin.PART_TOKENS", 1500)
    monkeypatch.setattr("beam_tok.tools.export.megatron.PART_SIZE", 6000)
