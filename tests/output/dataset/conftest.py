import pytest

from beam_tok.output import parquet, rows
from tests.support import make_texts, run_job, write_jsonl

PACKINGS = {
    "padded": {"pack": {"seq_len": 64}, "validation": {"fraction": 0.1}},
    "shuffled": {"pack": {"strategy": "tight", "seq_len": 64}, "shuffle": True},
    "ragged": {"pack": {"strategy": "best_fit", "seq_len": 64, "tail": "keep"}, "shuffle": True},
    "whole": {"pack": {"strategy": "none"}},
}


@pytest.fixture(autouse=True)
def small_row_groups(monkeypatch):
    """So that a small output has many spans."""
    for module in (parquet, rows):
        monkeypatch.setattr(module, "ROW_GROUP_TOKENS", 400)


@pytest.fixture(scope="session")
def texts():
    return {"web": make_texts(150, 1, words=(2, 60)), "books": make_texts(60, 2, words=(2, 60))}


@pytest.fixture(scope="session")
def made(tmp_path_factory, texts):
    """`made(name)` is an output of two sources with that packing. GPT-2 pads with its EOS."""
    root, outputs = tmp_path_factory.mktemp("outputs"), {}
    sources = []
    for name, own in texts.items():
        records = [{"id": f"{name}{n}", "text": text, "stars": n} for n, text in enumerate(own)]
        sources.append({"name": name, "path": write_jsonl(root / f"{name}.jsonl", records), "keep_columns": ["stars"]})

    def make(packing):
        if packing not in outputs:
            outputs[packing] = run_job(sources, root / packing, block_size="10KB", **PACKINGS[packing])
        return outputs[packing]

    return make


@pytest.fixture(params=PACKINGS)
def output(request, made):
    return made(request.param)
