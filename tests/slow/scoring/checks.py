"""The checks of `score`, which tests/slow/test_score.py runs where torch and transformers are installed."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from apache_beam.portability import common_urns
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import beam_tok
from beam_tok import ConfigError, RunError
from beam_tok.curation.kernels.classifier import HeadTokenizer
from beam_tok.pipeline.chain import Chain
from beam_tok.pipeline.plan.draft import draft_plan
from beam_tok.runners.launch import launch
from tests.corpus.rounds import blocks_of
from tests.services.dataflow import IMAGE, fake_dataflow, run_graph
from tests.services.dataflow_rules import hints_by_step
from tests.services.hub import hub_server
from tests.slow.scoring.gpus.sitecustomize import install
from tests.slow.scoring.models import plain_logits, tiny
from tests.support import COMMAND, ROOT, Output, cli, make_texts, write_jsonl

THREADS = ["--direct_running_mode=multi_threading"]  # so that the model runs in this process, where it is counted
TEXTS = make_texts(60, words=(1, 70))
HARD_TEXTS = [
    *("", " ", "\n", "\x00\x01", "a", "<|endoftext|>", "a </s> b [SEP] [PAD] <pad> c </s>", "the end<|endoftext|>"),
    " " * 30_000 + "words after many spaces " * 30,
    "a few words" + " " * 5000 + "\n" * 2000 + "and more of them " * 30,
    "x" * 450 + " a long word is one unknown token " * 30,
    "one two " + "=" * 3001 + " a rule " * 40,
    "中文没有空格" * 400,
    "short " * 3 + "\u200b" * 3000 + " hidden" * 80,
    *make_texts(3, words=(2000, 3000)),
    *("word " * count for count in range(60, 67)),
    *TEXTS[:30],
]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def expected(bert):
    return {f"a-{n}": logits.item() for n, logits in enumerate(plain_logits(bert, TEXTS))}


@pytest.fixture
def scored():
    """The sizes of the batches that any classifier has been given."""
    sizes = []

    def note(module, arguments, output):
        if type(module).__name__.endswith("ForSequenceClassification"):
            sizes.append(len(output.logits))

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield sizes


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    """Two stand-in GPUs. Call it for what was sent to them."""
    log = tmp_path / "gpus.jsonl"
    monkeypatch.setenv("GPU_LOG", str(log))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    install(torch, monkeypatch.setattr)
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


@pytest.fixture
def job(bert, tmp_path):
    """Makes the config of a job that saves its documents. It has several blocks."""
    source = write_jsonl(tmp_path / "a.jsonl", TEXTS)

    def config(*later, output="out", score=(), before=(), **settings):
        return {
            "sources": [{"name": "a", "path": str(source)}],
            "output": output if "://" in output else str(tmp_path / output),
            "curate": [*before, {"score": {"model": str(bert), **dict(score)}}, *later],
            "save_documents": "only",
            "block_size": "4kB",
            **settings,
        }

    return config


def run(config, **options):
    return beam_tok.run(config, **{"workers": 1, "beam_args": THREADS, **options})


def saved(config, column="score"):
    rows = pq.read_table(Path(config["output"], "documents")).to_pylist()
    return {row["id"]: row[column] for row in rows}


def judged(folder, texts, tmp_path, **settings):
    """The step's outcome for these texts, which no step before it has dropped."""
    source = write_jsonl(tmp_path / "any.jsonl", ["a text"])
    config = {"sources": [{"name": "data", "path": source}], "curate": [{"score": {"model": folder, **settings}}]}
    (block,) = blocks_of(texts)
    with Chain.of_draft(draft_plan(beam_tok.load_config(config), needs_tokenizer=False)) as chain:
        return chain.link(block, "score").judge(block.table)


def close_to(values):
    return pytest.approx(values, abs=0.001)


# Scores.


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bert", {}),
        ("bert", {"tokenizer": {"truncation_side": "left"}}),
        ("gpt2", {}),  # it has no pad token
        ("llama", {"pad_token_id": 0}),  # a text may hold this one
        ("roberta", {}),  # two of its 66 positions can't be used, and its tokenizer doesn't say so
        ("t5", {}),
    ],
)
def test_scores_are_those_of_a_plain_call(kind, settings, gpus, tmp_path):
    folder = tiny(tmp_path / "model", kind, **settings)
    wanted = [None if logits is None else logits.item() for logits in plain_logits(folder, HARD_TEXTS)]
    assert len({round(score or 0, 3) for score in wanted}) > 25
    limit = {"max_tokens": 64} if kind == "t5" else {}
    for device, name in {"cpu": "cpu", "cuda": "Stand-in GPU"}.items():
        outcome = judged(folder, HARD_TEXTS, tmp_path, device=device, precision="float32", batch_tokens=256, **limit)
        assert outcome.columns["score"].to_pylist() == close_to(wanted)
        assert outcome.counts["documents_without_tokens"] == wanted.count(None)
        assert outcome.counts[f"documents_on_{name}"] == len(wanted) - wanted.count(None)
    # One process sees both GPUs here, as on a cluster.
    assert sorted(event["gpu"] for event in gpus() if not event["shape"]) == ["3", "5"]
    assert {event["gpu"] for event in gpus() if event["shape"]} == {"3", "5"}
    is_padded = {event["shape"][1] for event in gpus() if event["shape"]} == {32, 64}
    assert is_padded == (kind not in ("gpt2", "t5"))


def test_real_models_give_the_scores_of_a_plain_call(tmp_path):
    regressor, classifier = json.loads(os.environ["MODELS"])
    texts = ["", "A wonderful film.", "A dull and tiresome film.", " " * 9000 + "I liked it. " * 200]
    wanted = [logits.item() for logits in plain_logits(regressor, texts, 512)]
    assert judged(regressor, texts, tmp_path).columns["score"].to_pylist() == close_to(wanted)
    outcome = judged(classifier, texts[:3], tmp_path, label="NEGATIVE", label_into="mood")
    wanted = [logits.softmax(0)[0].item() for logits in plain_logits(classifier, texts[:3], 512)]
    assert outcome.columns["score"].to_pylist() == close_to(wanted)
    assert outcome.columns["mood"].to_pylist()[1:] == ["POSITIVE", "NEGATIVE"]


@pytest.mark.parametrize(
    ("problem", "label", "score_of"),
    [
        (None, "b", lambda logits: logits.softmax(0)[1]),
        (None, None, lambda logits: logits.softmax(0).max()),
        ("multi_label_classification", "c", lambda logits: logits.sigmoid()[2]),
        ("regression", 0, lambda logits: logits[0]),
    ],
)
def test_a_label_picks_an_output(problem, label, score_of, tmp_path):
    folder = tiny(tmp_path / "model", num_labels=3, id2label=dict(enumerate("abc")), problem_type=problem)
    columns, logits = (
        judged(folder, TEXTS, tmp_path, label=label, label_into="top").columns,
        plain_logits(folder, TEXTS),
    )
    assert columns["score"].to_pylist() == close_to([score_of(each).item() for each in logits])
    assert columns["top"].to_pylist() == ["abc"[each.argmax()] for each in logits]


def test_only_the_start_of_a_long_text_is_tokenized(bert, monkeypatch):
    tokenizer, sizes = AutoTokenizer.from_pretrained(bert), []
    call = type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda s, texts, **o: sizes.extend(map(len, texts)) or call(s, texts, **o)
    )
    inputs = HeadTokenizer(tokenizer, 512)(pa.array(make_texts(5, words=(50_000, 60_000)), pa.large_string()))
    assert list(map(len, inputs["input_ids"].to_pylist())) == [512] * 5
    assert sum(sizes) < 5 * 4000


# Runs.


def test_scores_are_computed_once_for_any_threshold_or_mix(job, scored, expected, tmp_path, gpt2):
    shared = {"cache": str(tmp_path / "cache"), "save_documents": True, "tokenizer": {"path": str(gpt2)}}
    manifest = run(first := job(**shared))
    assert (saved(first), sum(scored)) == (close_to(expected), 60)
    assert manifest.tokenizer.engine == "fastokens"  # what keeps tokenizing fast beside transformers
    named = manifest.config["curate"][0]["score"]
    assert (len(named["revision"]), named["device"], named["precision"]) == (40, "cpu", "float32")
    assert not list(Path(first["output"]).rglob("*.safetensors"))

    median = sorted(expected.values())[30] - 1e-4
    run(second := job({"where": [f"score > {median:f}"]}, output="second", **shared))
    assert saved(second) == {id: score for id, score in saved(first).items() if score > median}
    top = {"percentile": {"column": "score", "keep_top": "10%"}}
    run(third := job(top, output="third", mix={"tokens": 100}, shuffle=True, save_dropped=True, **shared))
    assert set(saved(third)) <= set(sorted(expected, key=expected.get)[-6:])

    os.remove(Output(Path(second["output"])).shards()[0])
    shutil.rmtree(tmp_path / "cache")
    run(second)
    for config in (first, second, third):
        assert cli("verify", config["output"], "--against-source", "all").status == 0
    assert cli("report", third["output"], "--to", tmp_path / "report.html").status == 0
    assert "score is " in (tmp_path / "report.html").read_text()
    assert sum(scored) == 60


@pytest.mark.parametrize("later", [[], [{"percentile": {"column": "score", "into": "rank"}}, {"dedup": "exact"}]])
def test_a_resume_scores_only_what_is_left(job, scored, expected, later):
    def fail(module, arguments):
        if sum(scored) >= 30:
            raise torch.OutOfMemoryError

    config = job(*later, before=[{"dedup": "exact"}])
    with torch.nn.modules.module.register_module_forward_pre_hook(fail), pytest.raises(RunError, match="out of memory"):
        run(config)
    entries = [path.read_bytes().partition(b"\n")[0] for path in Path(config["output"]).glob("**/outcomes/score/*")]
    stored = sum(json.loads(entry)[0]["counts"]["documents_on_cpu"] for entry in entries)
    assert 0 < stored < 60
    with pytest.raises(ConfigError, match="other settings"):  # that would throw the scores away
        run(job(*later))
    scored.clear()
    run(config)
    assert (saved(config), sum(scored)) == (close_to(expected), 60 - stored)


def test_damaged_scores_are_noticed_and_made_again(job, scored):
    run(config := job())
    next(Path(config["output"]).glob("**/outcomes/score/*")).write_bytes(b"damaged")
    result = cli("verify", config["output"], "--against-source", "all")
    assert (result.status, "outcomes/score" in result.out + result.err) == (1, True)
    run(config)
    assert 60 < sum(scored) < 90
    assert cli("verify", config["output"], "--against-source", "all").status == 0


def test_new_and_corrected_files_are_all_that_is_scored(job, scored, tmp_path):
    run(config := job(on_bad_record="fail"))
    more = write_jsonl(tmp_path / "b.jsonl", make_texts(5, seed=1))
    config["sources"][0]["path"] = [config["sources"][0]["path"], str(more)]
    run(config, append=True)
    assert len(saved(config)) == sum(scored) == 65

    good = write_jsonl(more, make_texts(3000, seed=1, words=(1, 1))).read_bytes()
    more.write_bytes(good + b"{broken\n")
    config |= {"output": str(tmp_path / "other"), "block_size": "200kB"}
    config["sources"] = [{"name": "a", "path": str(tmp_path / "a.jsonl")}, {"name": "b", "path": str(more)}]
    with pytest.raises(beam_tok.BeamTokError, match=r"line 3,?001"):
        run(config)
    more.write_bytes(good)
    run(config)
    assert len(saved(config)) == 3060


def test_when_and_conversations(job, bert, scored, tmp_path):
    records = [{"text": text, "kind": "ab"[n % 2 or n > 30]} for n, text in enumerate(TEXTS)]
    config = job(score={"when": ["kind == a"]})
    write_jsonl(tmp_path / "a.jsonl", [{"id": str(n), **record} for n, record in enumerate(records)])
    messages = [{"role": "user", "content": "A question?"}, {"role": "assistant", "content": "An answer."}]
    chat = write_jsonl(tmp_path / "chat.jsonl", [{"id": "chat", "messages": messages, "kind": "a"}])
    config["sources"].append({"name": "chat", "path": str(chat), "chat": True})
    run(config)
    found = {id: score for id, score in saved(config).items() if score is not None}
    assert len(found) == sum(scored) == 17
    assert list(found.values()) == close_to(
        [x.item() for x in plain_logits(bert, map(saved(config, "text").get, found))]
    )


@pytest.mark.parametrize("has_own_steps", [False, True])
def test_a_source_that_is_only_compared_with_is_labelled_too(job, tmp_path, has_own_steps):
    old = {"name": "old", "path": str(write_jsonl(tmp_path / "old.jsonl", TEXTS[:7]))}
    config = job({"dedup": {"method": "exact", "per": "topic", "against": [old]}}, score={"label_into": "topic"})
    old |= {"curate": config["curate"][:1]} if has_own_steps else {}
    assert run(config).totals.documents_written == 53


def test_a_pipeline_of_ones_own_scores_the_texts_that_reach_the_step(job, bert):
    import apache_beam as beam

    prepared = beam_tok.prepare(config := job())
    with beam.Pipeline(options=beam_tok.pipeline_options([])) as pipeline:
        blocks = pipeline | beam_tok.ReadDocuments(prepared) | beam_tok.MapDocuments(prepared, lambda d: d["text"][5:])
        _ = blocks | beam_tok.Normalize(prepared) | beam_tok.Pack(prepared) | beam_tok.WriteShards(prepared)
    wanted = plain_logits(bert, [text[5:] for text in TEXTS])
    assert list(saved(config).values()) == close_to([each.item() for each in wanted])


def test_each_gpu_gets_one_process_and_one_copy_and_the_bytes_stay(job, gpus, expected, tmp_path):
    run(alone := job(score={"precision": "float32"}, output="alone"))
    (tmp_path / "gpus.jsonl").unlink()
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config := job(score={"precision": "float32"})))
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent / "gpus"), str(ROOT)])}
    command = [*COMMAND, "run", tmp_path / "job.yaml", "--workers=2"]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as launcher:
        log = launcher.stderr.read()
    assert launcher.returncode == 0, log
    copies = [(event["gpu"], event["process"]) for event in gpus() if not event["shape"]]
    assert sorted(gpu for gpu, _ in copies) == ["3", "5"]
    assert len({process for _, process in copies} - {launcher.pid}) == 2
    assert Output(tmp_path / "out").digests() == Output(tmp_path / "alone").digests()
    assert saved(config) == saved(alone) == close_to(expected)


def test_workers_never_change_a_score(job):
    run(one := job(output="one"))
    run(three := job(output="three"), workers=3)
    assert saved(one) == saved(three)


def test_a_gpu_is_needed_only_to_compute(job, gpus, scored, expected, monkeypatch, tmp_path):
    manifest = run(config := job(cache=str(tmp_path / "cache")))
    assert manifest.config["curate"][0]["score"]["precision"] == "bfloat16"
    assert saved(config) == pytest.approx(expected, abs=0.5) != close_to(expected)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ConfigError, match=r'score\.device was "cuda" and is now "cpu"'):
        run(config)
    run(again := job(cache=str(tmp_path / "cache"), output="again", score={"device": "cuda"}))
    assert (saved(again), sum(scored)) == (saved(config), 60)
    with pytest.raises(ConfigError, match="PyTorch finds none"):
        run(without := job(output="without", score={"device": "cuda"}))
    assert beam_tok.preview_run(without).sources[0].kept == 60


def test_on_dataflow_only_the_model_asks_for_a_gpu(job, gpus, expected, tmp_path):
    def submitted(*flags):
        config = beam_tok.load_config(job(score={"precision": "float32", "gpu_type": "nvidia-h100-80gb"}))
        launched = launch(
            config, [*server.options, f"--sdk_container_image={IMAGE}", *flags], overwrite=True, wait=False
        )
        urn = common_urns.resource_hints.ACCELERATOR.urn
        hints = {step: own[urn] for step, own in hints_by_step(server.graph).items() if urn in own}
        return launched.job.read_plan().device_steps["score"].device, hints

    with fake_dataflow(tmp_path / "staging") as server:
        assert submitted("--machine_type=n2-standard-8") == ("cpu", {})
        assert submitted("--dataflow_service_options=worker_accelerator=type:nvidia-l4;count:1") == ("cuda", {})
        assert submitted() == ("cuda", {"Score/RunModel": b"type:nvidia-h100-80gb;count:1;install-nvidia-driver"})
        run_graph(server.graph)
    assert saved(job()) == close_to(expected)
    assert Counter(event["gpu"] for event in gpus() if not event["shape"]) == {"3": 1, "5": 1}


def test_plan_and_preview_score_few_documents(job, bert, scored, expected, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", make_texts(2000, words=(1, 70)))
    assert (beam_tok.plan_run(job()).sources[0].documents, scored) == (2000, [])  # no step reads the scores
    config = job({"where": [f"score > {sorted(expected.values())[30]:f}"]})
    estimate = beam_tok.plan_run(config)
    assert sum(scored) == 100 and "only 100 documents" in estimate.warnings[0]
    assert beam_tok.preview_run(config).sources[0].documents == 100 == sum(scored) - 100
    assert estimate.sources[0].documents == pytest.approx(run(config).totals.documents_written, rel=0.25)


# Models' files.


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_recipe_runs_and_keeps_to_one_revision(scored, tmp_path, monkeypatch, gpt2):
    name, model = "HuggingFaceFW/fineweb-edu-classifier", tiny(tmp_path / "edu", bias=2.5)
    pq.write_table(pa.table({"id": list(map(str, range(60))), "text": TEXTS}), tmp_path / "pages.parquet")
    card = {"configs": [{"config_name": "sample-10BT", "data_files": [{"split": "train", "path": "sample/10BT/*"}]}]}
    monkeypatch.chdir(tmp_path)

    def run_recipe(*overrides):
        return run(ROOT / "configs/fineweb_edu.yaml", tokenizer=gpt2, overrides=overrides)

    with hub_server(tmp_path / "hub") as hub:
        pages = {"sample/10BT/0.parquet": (tmp_path / "pages.parquet").read_bytes()}
        hub.push("HuggingFaceFW/fineweb", {"README.md": f"---\n{yaml.safe_dump(card)}---\n", **pages})
        commit = hub.push(name, files_of(model) | {"pytorch_model.bin": b"a pickle", "own.py": b"1"}, kind="model")
        assert run_recipe().config["curate"][0]["score"]["revision"] == commit
        assert not [each for each in hub.requests if each.url.endswith((".bin", ".py"))]

        hub.push(name, files_of(model) | {"README.md": b"The same model."}, kind="model")
        run_recipe("output=lower", "curate.where=[edu > 1.5]")
        hub.push(name, files_of(tiny(tmp_path / "newer", seed=1)), kind="model")
        with pytest.raises(ConfigError, match=f'has changed; curate.0.score.revision was "{commit}"'):
            run_recipe()
        run_recipe(f"curate.score.revision={commit}")
        with pytest.raises(ConfigError, match='The model "no/model" is no local path'):
            run_recipe("curate.score.model=no/model")
    assert sum(scored) == 60
    kept = [str(n) for n, logits in enumerate(plain_logits(model, TEXTS)) if logits > 2.5]
    assert [document.id for document in Output(tmp_path / "out/fineweb_edu").documents()] == kept
    assert 0 < len(kept) < 60


def test_dolma_3_as_the_manual_gives_it(tmp_path, monkeypatch, gpt2):
    page = (ROOT / "docs/guides/quality.md").read_text(encoding="utf-8").partition("## Repeat the best documents")[2]
    config = yaml.safe_load(page.split("```")[1].removeprefix("yaml"))
    monkeypatch.chdir(tmp_path)
    tiny(Path("models/quality"))
    texts = make_texts(200, words=(3, 20))
    middle = torch.stack(plain_logits(tiny(Path("models/topic"), num_labels=2, seed=2), texts[:30])).mean(0)
    tiny(Path("models/topic"), num_labels=2, seed=2, bias=-middle)  # so that both topics occur
    source = write_jsonl(tmp_path / "a.jsonl", texts)
    run(config, input=source, output="out", tokenizer=gpt2)
    copies = Counter(document.id for document in Output(tmp_path / "out").documents())
    qualities, topics = (plain_logits(f"models/{name}", texts) for name in ("quality", "topic"))
    for topic in (0, 1):
        ranked = sorted((n for n in range(200) if topics[n].argmax() == topic), key=lambda n: qualities[n].item())
        times = [copies[f"a-{n}"] for n in ranked]
        assert times == sorted(times) and (times[0], times[-1]) == (0, 7)
        assert times.count(0) == pytest.approx(0.4 * len(times), abs=1)


def test_weights_in_shards_and_in_a_store_are_streamed(job, bert, expected, tmp_path):
    import fsspec

    shutil.copytree(bert, folder := tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForSequenceClassification.from_pretrained(bert).save_pretrained(folder, max_shard_size="1MB")
    store = fsspec.filesystem("memory")
    store.pipe({f"/models/one/{name}": content for name, content in files_of(folder).items()})
    run(job(score={"model": "memory://models/one"}, output="memory://scored"))
    assert pq.read_table("/scored/documents", filesystem=store)["score"].to_pylist() == close_to([*expected.values()])
    assert not store.glob("/scored/**/*.safetensors")

    shutil.copytree(bert, large := tmp_path / "large")
    os.truncate(large / "model.safetensors", 200 * 10**6)
    tracemalloc.start()
    beam_tok.prepare(job(score={"model": str(large)}))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [path.stat().st_size for path in (tmp_path / "out").rglob("*.safetensors")] == [200 * 10**6]
    assert peak < 50 * 10**6


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_of_a_model_runs_unasked(bert, expected, tmp_path, monkeypatch):
    ran, monkey = tmp_path / "ran", shutil.copytree(bert, tmp_path / "own")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (monkey / "own.py").write_text(
        f"import os\nimport transformers as t\nos.makedirs({str(ran)!r}, exist_ok=True)\n"
        "class Config(t.BertConfig):\n    model_type = 'own'\n"
        "class Model(t.BertForSequenceClassification):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    edit_json(monkey / "config.json", auto_map=classes, attn_implementation="someone/kernel")
    assert judged(monkey, TEXTS[:1], tmp_path).columns["score"].to_pylist() == close_to([expected["a-0"]])
    edit_json(monkey / "config.json", model_type="own", attn_implementation=None)
    edit_json(monkey / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    with pytest.raises(ConfigError, match="needs code from its own repository"):
        judged(monkey, TEXTS, tmp_path)

    pickled = shutil.copytree(bert, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    (pickled / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(ran)))
    with pytest.raises(ConfigError, match="is a pickle"):
        judged(pickled, TEXTS, tmp_path)
    (pickled / "model.safetensors.index.json").write_text('{"weight_map": {"a": "pytorch_model.bin"}}')
    with pytest.raises(ConfigError, match=r"must list \.safetensors files"):
        judged(pickled, TEXTS, tmp_path)
    assert not ran.exists()

    (pickled / "model.safetensors.index.json").unlink()
    torch.save(load_file(bert / "model.safetensors"), pickled / "pytorch_model.bin")
    for folder in (pickled, monkey):
        outcome = judged(folder, TEXTS[:1], tmp_path, trust_remote_code=True)
        assert outcome.columns["score"].to_pylist() == close_to([expected["a-0"]])
    assert ran.exists()


def with_weights(change):
    def apply(folder):
        save_file(change(load_file(folder / "model.safetensors")), folder / "new")
        os.replace(folder / "new", folder / "model.safetensors")

    return apply


@pytest.mark.parametrize(
    ("damage", "settings", "message"),
    [
        (lambda f: (f / "config.json").unlink(), {}, "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), {}, "can't load the model"),
        (lambda f: (f / "tokenizer.json").unlink(), {}, "has no tokenizer"),
        (lambda f: os.truncate(f / "model.safetensors", 10_000), {}, "files are whole"),
        (lambda f: edit_json(f / "config.json", architectures=["BertForMaskedLM"]), {}, "gives no score"),
        (with_weights(lambda w: {k: v for k, v in w.items() if "classifier" not in k}), {}, "would be random"),
        (with_weights(lambda w: w | {"classifier.bias": torch.tensor([torch.nan])}), {}, "gives NaN"),
        (lambda f: edit_json(f / "config.json", id2label={0: "low", 1: "high"}), {}, "2 outputs: low, high"),
        (lambda f: edit_json(f / "config.json", id2label={0: "low", 1: "high"}), {"label": "High"}, 'mean "high"'),
        (lambda f: tiny(f, vocab_size=100), {}, "fails on a batch"),
        (None, {"max_tokens": 65}, "reads 3 to 64 tokens"),
        (None, {"revision": "main"}, "have the digest"),
        (shutil.rmtree, {}, "no such folder"),
    ],
)
def test_a_wrong_model_gets_a_clear_error(damage, settings, message, bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "model")
    if damage:
        damage(folder)
    with pytest.raises(beam_tok.BeamTokError, match=message):
        judged(folder, TEXTS[:2], tmp_path, **settings)
