"""Runs whose input is small, or one long file, and that still have to use many workers."""

import gzip
import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.metrics import MetricsFilter
from xopen import xopen

import beam_tok
from beam_tok.pipeline import prefetch
from beam_tok.pipeline.handing_over import take_over
from beam_tok.pipeline.passes import passes
from beam_tok.pipeline.plan import draft, model
from beam_tok.pipeline.prepare import claim_output
from beam_tok.pipeline.steps import list_steps
from beam_tok.pipeline.warm import warm
from beam_tok.pipeline.worker import Worker
from beam_tok.runners.graph import Hints, Machine, run_passes
from beam_tok.runners.launch import launch
from beam_tok.runners.slurm.options import Sbatch
from beam_tok.runners.slurm.phases import cut_into_phases, list_work
from beam_tok.runners.slurm.submission import Orders, Submission
from beam_tok.runners.slurm.task import Task
from tests.sources.crawls import crawl
from tests.support import Output, make_texts, write_jsonl


def compressed(path, texts):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode()))
    return path


@pytest.fixture
def tiny_defaults(monkeypatch):
    """Make the default block size 4 to 32 kB."""
    monkeypatch.setattr(model, "DEFAULT_BLOCK_SIZE", 32_000)
    monkeypatch.setattr(model, "_ENOUGH_BLOCKS", 2)
    monkeypatch.setattr(model, "_FEWEST_ROWS", 0)


def test_an_append_to_a_small_output_gets_large_blocks_and_the_old_ones_stay(gpt2, tmp_path, tiny_defaults):
    settings = {"input": tmp_path / "in", "output": tmp_path / "out", "tokenizer": gpt2, "workers": 1}
    compressed(tmp_path / "in/a.jsonl.gz", [f"{n} " + "word " * 400 for n in range(8)])
    before = beam_tok.run(**settings).shards
    compressed(tmp_path / "in/b.jsonl.gz", make_texts(400))
    after = beam_tok.run(**settings, append=True).shards
    assert [shard.documents for shard in before] == [2] * 4
    assert after[:4] == before and after[4].documents > 30
    (tmp_path / "out" / before[1].path).unlink()
    assert beam_tok.run(**settings).shards == after


def test_a_repair_that_changes_the_default_block_size_gives_the_shards_of_a_new_run(
    gpt2, tmp_path, tiny_defaults, monkeypatch
):
    monkeypatch.setattr(draft, "_SAMPLE_SIZE", 100)  # so that a worker finds the bad line, and not the launch
    settings = {"input": tmp_path / "in", "tokenizer": gpt2, "workers": 1}
    compressed(tmp_path / "in/a.jsonl.gz", [f"{n} " + "word " * 400 for n in range(8)])
    broken = compressed(tmp_path / "in/b.jsonl.gz", ["word " * 400] * 50 + [None, 7])
    with pytest.raises(beam_tok.InputError):
        beam_tok.run(**settings, output=tmp_path / "out")
    assert list((tmp_path / "out/train").iterdir())
    compressed(broken, make_texts(400))
    repaired, new = (beam_tok.run(**settings, output=tmp_path / name).shards for name in ("out", "new"))
    assert repaired == new and repaired[0].documents == 8


TEXTS = make_texts(1500) + make_texts(100)  # the last are copies
MODES = ["--direct_running_mode=multi_threading", "--direct_running_mode=multi_processing"]
CORPUS_STEPS = {"curate": ["pii", "repeated_lines"], "dedup": "near", "shuffle": True, "save_dropped": True}


def slowly(document):
    """Keep a document, and take so long that a long file's reader gets help however busy the machine is."""
    time.sleep(0.0005)
    if document["text"] == "poison":
        raise ValueError("poisoned")
    return True


def launched(gpt2, path, output, workers, *flags, **settings):
    """Run a job, and return the digests of its files and how many blocks were handed over."""
    settings = {"block_size": "24kB", "filter": {"custom": f"{__name__}.slowly"}, **settings}
    result = launch(beam_tok.load_config(settings, input=path, output=output, tokenizer=gpt2), flags, workers=workers)
    counters = result.result.metrics().query(MetricsFilter().with_name("read.blocks_handed_over"))["counters"]
    return Output(output).digests(), sum(counter.result for counter in counters)


def long_file(folder, kind):
    if kind == "gzip":
        return compressed(folder / "a.jsonl.gz", TEXTS)
    if kind == "parquet":  # with a single row group
        pq.write_table(pa.table({"text": TEXTS}), folder / "a.parquet")
        return folder / "a.parquet"
    is_crawl = kind == "warc"
    content = crawl(TEXTS[:600]) if is_crawl else gzip.decompress(long_file(folder, "gzip").read_bytes())
    with xopen(path := folder / ("a.warc.gz" if is_crawl else "a.jsonl.zst"), "wb", threads=0) as file:
        file.write(content)
    return path


@pytest.mark.parametrize(
    ("kind", "mode", "settings"),
    [("gzip", 0, CORPUS_STEPS), ("zstd", 1, {"save_documents": True}), ("warc", 0, {}), ("parquet", 0, {})],
)
def test_workers_share_one_long_file_and_write_the_shards_of_one_worker(gpt2, tmp_path, kind, mode, settings):
    path = long_file(tmp_path, kind)
    alone, none = launched(gpt2, path, tmp_path / "one", 1, **settings)
    together, handed_over = launched(gpt2, path, tmp_path / "three", 3, MODES[mode], **settings)
    assert together == alone and none == 0 and handed_over > 2


def test_a_shared_file_resumes_and_few_of_its_blocks_wait_at_a_time(gpt2, tmp_path, monkeypatch):
    path, output, waiting = long_file(tmp_path, "gzip"), tmp_path / "out", []

    def counting(worker, ticket):
        waiting.append(len(worker.job.exchange_folder.sizes("")))
        return take_over(worker, ticket)

    monkeypatch.setattr(prefetch, "take_over", counting)
    whole, _ = launched(gpt2, path, output, 3, MODES[0])
    assert 0 < max(waiting) <= 2 * 3
    shards = sorted((output / "train").iterdir())
    for shard in shards[3::2]:
        shard.unlink()
    times = [shard.stat().st_mtime_ns for shard in shards[::2]]
    assert launched(gpt2, path, output, 3, MODES[0])[0] == whole
    assert [shard.stat().st_mtime_ns for shard in shards[::2]] == times


@pytest.mark.parametrize(("fault", "message"), [("poison", "poisoned"), (7, "line 1201")])
def test_an_error_in_a_shared_file_ends_the_run_and_its_helpers(gpt2, tmp_path, fault, message, monkeypatch):
    monkeypatch.setattr(draft, "_SAMPLE_SIZE", 100)
    path = compressed(tmp_path / "a.jsonl.gz", [*TEXTS[:1200], fault, *TEXTS[1200:]])
    with pytest.raises(beam_tok.BeamTokError, match=message):
        launched(gpt2, path, tmp_path / "out", 3, MODES[0])
    for thread in threading.enumerate():
        if thread.name == "worker":
            thread.join(60)
            assert not thread.is_alive()


def test_a_clusters_graph_spreads_the_blocks_of_a_long_file(gpt2, tmp_path):
    write_jsonl(tmp_path / "in/b.jsonl", make_texts(20, seed=1))
    long_file(tmp_path / "in", "gzip")
    given = {"input": tmp_path / "in", "tokenizer": gpt2}
    config = beam_tok.load_config({"block_size": "16kB", "dedup": "exact"}, output=tmp_path / "out", **given)
    job = claim_output(draft.draft_plan(config), overwrite=False, append=False)
    pipeline = beam.Pipeline(options=beam_tok.pipeline_options(workers=1))
    run_passes(pipeline, job, passes, Hints({"data": Machine(10**9, 0)}))
    counters = pipeline.run().metrics().query(MetricsFilter().with_name("read.blocks_handed_over"))["counters"]
    assert [counter.result > 16 for counter in counters] == [True, True]  # in each pass
    beam_tok.run(config, output=tmp_path / "local", workers=1)
    assert Output(tmp_path / "out").digests() == Output(tmp_path / "local").digests()


def test_slurm_gets_an_array_for_the_blocks_of_a_long_file(gpt2, tmp_path):
    given = {"input": long_file(tmp_path, "gzip"), "tokenizer": gpt2}
    config = beam_tok.load_config({"block_size": "16kB"}, output=tmp_path / "out", **given)
    job = claim_output(draft.draft_plan(config), overwrite=False, append=False)
    phases = cut_into_phases(list_work(Worker(job), passes(Worker(job))), Sbatch.parse(["--array=0-2"]), 9)
    assert [phase.tasks for phase in phases] == [1, 3, 1]
    submission, orders = Submission.new(job.output), Orders(job, [(p.works, p.tasks) for p in phases], 1, "", [])
    submission.create("", orders)
    for number, phase in enumerate(phases):
        for index in range(phase.tasks):
            assert Task(submission, orders, number, index).attempt(None) == 0
    beam_tok.run(config, output=tmp_path / "local", workers=1)
    assert Output(tmp_path / "out").digests() == Output(tmp_path / "local").digests()


def test_forked_workers_load_no_kernel_of_their_own(gpt2, tmp_path):
    """numba reports each kernel that a process loads from its cache."""
    path = write_jsonl(tmp_path / "a.jsonl", make_texts(400))
    words = [
        sys.executable,
        "-m",
        "beam_tok",
        "run",
        "--input",
        path,
        "--tokenizer",
        gpt2,
        "--output",
        tmp_path / "out",
    ]
    words += ["--set=curate=[fineweb, pii]", "--set=dedup=near", "--set=block_size=8kB", "--workers=3", MODES[1]]
    warm(each.step for each in list_steps(beam_tok.load_config({"curate": ["fineweb", "pii"], "dedup": "near"})))
    environment = os.environ | {"NUMBA_DEBUG_CACHE": "1", "PYTHONUNBUFFERED": "1"}
    printed = subprocess.run(words, env=environment, capture_output=True, text=True).stdout
    loads = Counter(line for line in printed.splitlines() if "data loaded from" in line)
    assert set(loads.values()) == {1}
