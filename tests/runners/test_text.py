import json
import runpy
import shutil

import apache_beam as beam
import fsspec
import numpy as np
import pytest
from apache_beam.metrics import MetricsFilter
from apache_beam.testing.util import assert_that, equal_to

import beam_tok
from beam_tok.config import TokenizerConfig
from beam_tok.runners import tokenize_text as transform
from beam_tok.tokens import standalone as steps
from tests.support import GPT2_EOS, ROOT, make_texts, reference_ids, tokenizer_folder, write_jsonl

TEXTS = [*make_texts(20), "a <|endoftext|> b [SEP] </s>", " two\r\nlines 🙂 "]


def pipeline(*arguments, workers=1):
    return beam.Pipeline(options=beam_tok.pipeline_options(arguments, workers=workers))


def gpt2_ids(text):
    return [*reference_ids(text), GPT2_EOS]


def encoded(settings, texts):
    tokenizer, _ = steps.fetch_portable(settings, None)
    tokens, counts = steps.encode_texts(tokenizer.encoder(), texts, tokenizer.max_tokens)
    return [ids.tolist() for ids in tokens.split()], counts


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [("bert", "", {"max_tokens": 40}), ("t5", "spiece.model", {}), ("gpt2", "", {"special_tokens": "parse", "bos": 7})],
)
def test_ids_and_counts_are_those_of_a_run(run, tmp_path, name, file, settings):
    settings = {"path": tokenizer_folder(name) / file, **settings}
    output = run(write_jsonl(tmp_path / "a.jsonl", TEXTS), tokenizer=settings, pack={"strategy": "none"})
    ids, counts = encoded(settings, TEXTS)
    assert ids == [document.ids for document in output.documents()]
    shared = ("tokens", "tokens_unknown", "tokens_dropped", "documents_truncated")
    assert {key: counts[key] for key in shared} == {key: output.totals[key] for key in shared}


def test_added_tokens_reach_the_workers_and_overflow_can_only_truncate():
    settings = {"path": tokenizer_folder("gpt2"), "add_tokens": ["<a>", "<z>"], "eos": "<z>", "max_tokens": 3}
    assert encoded(settings | {"special_tokens": "parse"}, ["<a>", "<a>" * 5])[0] == [
        [50257, 50258],
        [50257, 50257, 50258],
    ]
    assert encoded(settings, ["<a>"])[0] == [[*reference_ids("<a>")[:2], 50258]]
    for overflow in ("split", "drop"):
        with pytest.raises(beam_tok.ConfigError, match="can only truncate"):
            beam_tok.TokenizeText(settings | {"overflow": overflow})


def test_a_tokenizer_is_given_as_in_a_config_and_empty_texts_get_their_ends():
    folder = tokenizer_folder("gpt2")
    for given in (
        folder,
        str(folder / "tokenizer.json"),
        {"path": folder, "pad": "none"},
        TokenizerConfig(path=folder),
    ):
        assert encoded(given, ["", "a", ""])[0] == [[GPT2_EOS], gpt2_ids("a"), [GPT2_EOS]]
    assert encoded({"path": folder, "eos": "none"}, ["", ""])[0] == [[], []]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "needs a tokenizer that exists"),
        ({"train": True}, "train_tokenizer"),
        ({"path": "a.json", "eoss": 1}, 'Did you mean "eos"'),
        ("./missing/tokenizer.json", "There is no tokenizer at"),
    ],
)
def test_a_wrong_tokenizer_is_refused_before_the_pipeline_runs(given, message):
    with pytest.raises(beam_tok.ConfigError, match=message):
        beam_tok.TokenizeText(given)


@pytest.mark.parametrize(
    ("element", "message"),
    [(None, "NoneType. Remove"), (b"a", "bytes. Decode"), ({"text": "a"}, "dict. Pick"), ("a\ud800", "character 1")],
)
def test_what_is_no_text_is_named_with_a_fix(element, message):
    step = transform._Encode(steps.fetch_portable(tokenizer_folder("bert"), None)[0])
    step.setup()
    step.start_bundle()
    with pytest.raises(beam_tok.InputError, match=message):
        [*step.process(element, 0, beam.window.GlobalWindow(), None), *step.finish_bundle()]


def test_batches_are_bounded_and_keep_windows_and_timestamps(monkeypatch):
    monkeypatch.setattr(transform, "BATCH_TEXTS", 6)
    monkeypatch.setattr(transform, "BATCH_CHARACTERS", 900)
    batches, texts = [], [*TEXTS, *[""] * 9]
    monkeypatch.setattr(
        transform, "encode_texts", lambda *given: batches.append(given[1]) or steps.encode_texts(*given)
    )

    def described(ids, time=beam.DoFn.TimestampParam, window=beam.DoFn.WindowParam):
        return ids.tolist(), ids.dtype == np.int32, int(time), int(window.start)

    own = pipeline()
    found = (
        own
        | beam.Create(list(enumerate(texts)))
        | beam.MapTuple(lambda time, text: beam.window.TimestampedValue(text, time))
        | beam.WindowInto(beam.window.SlidingWindows(10, 5))
        | beam_tok.TokenizeText(tokenizer_folder("gpt2"))
        | beam.Map(described)
    )
    expected = [(gpt2_ids(text), True, n, n // 5 * 5 - back) for n, text in enumerate(texts) for back in (0, 5)]
    assert_that(found, equal_to(expected))
    counters = own.run().metrics().query(MetricsFilter().with_namespace("beam_tok"))["counters"]
    counts = {counter.key.metric.name: counter.result for counter in counters}
    assert (counts["documents"], counts["tokens"]) == (len(expected), sum(len(ids) for ids, *_ in expected))
    assert max(map(len, batches)) == 6
    assert max(len("".join(batch[:-1])) for batch in batches) < 900


def test_each_tokenizer_is_loaded_once_and_needs_no_disk_and_little_of_the_graph(monkeypatch, tmp_path):
    loaded, load = [], steps.Encoder
    monkeypatch.setattr(steps, "_ENCODERS", {})
    monkeypatch.setattr(steps, "Encoder", lambda info, content: loaded.append(info.eos_id) or load(info, content))
    monkeypatch.setattr(transform, "GRAPH_BYTES", 300_000)  # room for one copy of BERT's
    shared = f"memory://{tmp_path.name}"
    for name in ("bert", "gpt2"):
        shutil.copytree(tokenizer_folder(name), tmp_path / name)
    with pipeline(f"--temp_location={shared}", workers=2) as own:
        texts = own | beam.Create(TEXTS)
        for n, name in enumerate(["bert", "gpt2", "bert"]):
            ids = texts | str(n) >> beam_tok.TokenizeText(tmp_path / name) | f"List {n}" >> beam.Map(np.ndarray.tolist)
            expected = [gpt2_ids(text) if name == "gpt2" else [101, *reference_ids(text, name), 102] for text in TEXTS]
            assert_that(ids, equal_to(expected), label=f"Check {n}")
        shutil.rmtree(tmp_path)
        assert own.to_runner_api().ByteSize() < 600_000
    assert sorted(loaded) == [102, GPT2_EOS]
    assert len(fsspec.filesystem("memory").find(shared)) == 2
    fsspec.filesystem("memory").rm(shared, recursive=True)


def test_the_example_writes_the_ids_of_each_line(tmp_path, capsys):
    lines = [*make_texts(5), ""]
    (tmp_path / "a.txt").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    main = runpy.run_path(str(ROOT / "pipelines" / "tokenize_text.py"))["main"]
    main(str(tokenizer_folder("gpt2")), str(tmp_path / "*.txt"), str(tmp_path / "ids"))
    written = [json.loads(line) for file in tmp_path.glob("ids-*.jsonl") for line in file.read_text().splitlines()]
    assert sorted(written) == sorted(map(gpt2_ids, lines))
    assert "documents: 6\n" in capsys.readouterr().out
