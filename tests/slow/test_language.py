"""Whole runs that label languages, and the memory that processes need for a fastText model."""

import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_tok import ConfigError
from beam_tok.curation.fasttext_model import Classifier
from beam_tok.output.folder import Folder, digest_of
from beam_tok.pipeline.plan.workspace import Workspace
from tests.curation.language_texts import LIKE_GLOTLID, TEXTS, train
from tests.services.hub import hub_server
from tests.services.stores import s3_server
from tests.support import cli, make_texts, write_jsonl

RECORDS = [{"id": f"{label} {n}", "text": f"{text * 3}{n}"} for n in range(3) for label, text in TEXTS.items()]


def saved(output, folder="documents"):
    return pq.read_table(output.path / folder).to_pylist()


def test_labels_from_a_model_on_the_hub_reach_later_steps_and_the_output(run, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    curate = [
        {"language": {"model": "someone/lid", "keep": ["German", "zho", "sr"]}},
        {"where": "language != srp_Latn"},
        {"percentile": {"column": "language_score", "per": "language", "into": "rank"}},
    ]
    with hub_server(tmp_path / "hub") as hub:
        hub.push("someone/lid", {"model.bin": train(tmp_path / "m.bin", LIKE_GLOTLID).read_bytes()}, kind="model")
        output = run(path, curate=curate, save_documents=True, save_dropped=True, shuffle=True)
        verified = cli("verify", output.path, "--against-source", len(RECORDS))
    assert verified.status == 0, verified
    assert output.totals["dropped"] == {"language": 3, "where_language": 3}
    assert all(row["id"].split()[0] == row["language"] for row in saved(output) + saved(output, "dropped"))
    assert list(saved(output)[0])[:-3] == ["id", "text", "source", "language", "language_score", "rank"]


def test_the_filter_adds_no_column_and_labels_only_records_that_have_no_language(run, tmp_path):
    records = [{"text": TEXTS["en"], "language": "Python"}, {"text": TEXTS["de"]}, {"text": TEXTS["en"] * 2}]
    settings = {"filter": {"languages": "en, de"}, "curate": [{"where": "language in [Python, deu]"}]}
    for part in (records, records[1:]):
        output = run(write_jsonl(tmp_path / "a.jsonl", part), **settings, save_documents=True)
        assert [row["text"] for row in saved(output)] == [record["text"] for record in part[:-1]]
        assert list(saved(output)[0]) == ["id", "text", "source", "split", "tokens", "times_written"]


def test_records_keep_their_own_spelling(run, tmp_path):
    spellings = ["deu_Latn", "German", "eng", "de-AT"]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": each, "language": each} for each in spellings])
    sources = [{"path": path, "keep_columns": ["language"]}]
    output = run(sources, filter={"where": "language == de"}, save_documents=True)
    assert [row["language"] for row in saved(output)] == ["deu_Latn", "German", "de-AT"]
    with pytest.raises(ConfigError, match="Take it out of keep_columns"):
        run(sources, curate=["language"])


def test_a_step_that_needs_the_language_names_the_step_that_adds_it(run, tmp_path):
    with pytest.raises(ConfigError, match="start curate with the step language"):
        run(write_jsonl(tmp_path / "a.jsonl", RECORDS), curate=[{"where": "language == de"}])


def test_workers_that_fetch_a_model_from_a_remote_output_open_the_same_file(tmp_path):
    content = bytes(20_000_000)
    name = f"{digest_of(content)}/model"
    with s3_server() as store:
        workspace = Workspace(Folder.at(f"{store.url}/out", store.storage_options), "run")
        workspace.store_step_files({name: content})
        with ThreadPoolExecutor(4) as pool:
            files = list(pool.map(lambda _: Path(workspace.step_file(name, Folder.at(tmp_path))).open("rb"), range(4)))  # noqa: SIM115
    assert len({os.fstat(file.fileno()).st_ino for file in files}) == 1
    for file in files:
        file.close()


def _classify_and_wait(model, barrier):
    classifier = Classifier(model, model)
    classifier.predict(pa.array(make_texts(300), pa.large_string()))
    barrier.wait(120)
    barrier.wait(120)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports shared pages")
def test_processes_share_one_copy_of_a_model(tmp_path):
    model = train(tmp_path / "large.bin", LIKE_GLOTLID, dim=256, bucket=200_000, maxn=5, epoch=1)
    size, context = model.stat().st_size, multiprocessing.get_context("fork")
    Classifier(str(train(tmp_path / "small.bin", LIKE_GLOTLID)), "small").predict(pa.array(["x"], pa.large_string()))
    barrier = context.Barrier(4)
    workers = [context.Process(target=_classify_and_wait, args=(str(model), barrier)) for _ in range(3)]
    for worker in workers:
        worker.start()
    barrier.wait(120)
    processes = [psutil.Process(worker.pid) for worker in workers]
    mapped = [each for process in processes for each in process.memory_maps() if each.path == str(model)]
    private = [process.memory_full_info().uss for process in processes]
    barrier.wait(120)
    for worker in workers:
        worker.join()
    assert len(mapped) == 3 and sum(each.pss for each in mapped) <= size + 4096 < sum(each.rss for each in mapped)
    assert max(private) < size / 4
