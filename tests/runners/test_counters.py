from collections import Counter

import pytest
from apache_beam.metrics import MetricsFilter

import beam_tok
from beam_tok.runners.launch import launch
from beam_tok.tokens.encoder import Encoder
from tests.support import Output, make_texts, write_jsonl

MIX = {"shuffle": True, "mix": {"tokens": 30_000, "max_epochs": 4}}


@pytest.mark.parametrize(("settings", "mode"), [({}, "threading"), (MIX, "threading"), (MIX, "processing")])
def test_counters_equal_the_manifest_and_the_tokenizer_is_loaded_once(gpt2, tmp_path, monkeypatch, settings, mode):
    loads, load = [], Encoder.__init__
    monkeypatch.setattr(Encoder, "__init__", lambda *arguments: loads.append(load(*arguments)))
    for n in range(2):
        write_jsonl(tmp_path / "data" / f"{n}.jsonl", [*make_texts(100, seed=n), "", "tiny"])
    settings = {"block_size": "8kB", "filter": {"min_chars": 9}, "validation": {"fraction": 0.1}, **settings}
    config = beam_tok.load_config(settings, input=tmp_path / "data", output=tmp_path / "out", tokenizer=gpt2)
    launched = launch(config, [f"--direct_running_mode=multi_{mode}"], workers=2)

    metrics = launched.result.metrics().query(MetricsFilter().with_namespace("beam_tok"))
    counted = Counter()
    for counter in metrics["counters"]:
        counted[counter.key.metric.name] += counter.result
    totals, output = launched.manifest.totals, Output(tmp_path / "out")
    names = ("files", "bytes_read", "documents_read", "documents_repeated", "documents_written", "tokens", "padding")
    assert {name: counted[name] for name in names} == {name: getattr(totals, name) for name in names}
    assert (counted["sequences"], counted["shards"]) == (totals.sequences, len(launched.manifest.shards))
    assert {name[8:]: n for name, n in counted.items() if name.startswith("dropped_")} == totals.dropped
    assert (totals.files, totals.dropped["empty_text"], totals.dropped["too_short"]) == (2, 2, 2)

    lengths = [len(document.ids) for split in ("train", "validation") for document in output.documents(split)]
    (distribution,) = (each.result for each in metrics["distributions"])
    assert (distribution.count, distribution.sum, distribution.max) == (len(lengths), sum(lengths), max(lengths))
    assert totals.lengths == Counter(1 << (length.bit_length() - 1) for length in lengths)
    assert len(loads) == (1 if mode == "threading" else 0)  # in this process


def test_beam_never_copies_a_block_to_learn_its_size(run, tmp_path, monkeypatch):
    copies = []
    monkeypatch.setattr(beam_tok.Block, "__reduce__", lambda block: (copies.append(block), (int, ()))[1], raising=False)
    output = run(write_jsonl(tmp_path / "a.jsonl", make_texts(100)), block_size="9kB", shuffle=True)
    assert (output.totals["documents_written"], copies) == (100, [])
