"""A local file is known by its content: one of the same size and time may differ, and a moved one is the same."""

import gzip
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok import ConfigError, InputError
from beam_tok.pipeline import writing
from beam_tok.sources import fingerprints
from tests.slow.test_harmless import go
from tests.sources.reading import jsonl
from tests.support import make_texts

CURATED = {"normalize": {"strip": True}, "save_documents": True}


def put(path, last="4711"):
    """Write a file of several blocks, whose size and time don't depend on its last word."""
    texts = [*make_texts(110, words=(5, 20)), f"The code is {last}"]
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=1, compression="none")
    else:
        path.write_bytes(gzip.compress(jsonl(texts), 0, mtime=0) if path.suffix == ".gz" else jsonl(texts))
    os.utime(path, (1, 1))
    return path


def last_text(output):
    return pq.read_table(max(output.path.glob("documents/*")))["text"][-1].as_py()


def written_at(output):
    return {path: path.stat().st_mtime_ns for path in output.shards()}


@pytest.fixture
def reread(monkeypatch):
    """The files that are read again to compare them."""
    paths = []

    def noting(path, *arguments, **options):
        paths.append(path)
        return open(path, *arguments, **options)

    monkeypatch.setattr(fingerprints, "open", noting, raising=False)
    return paths


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_a_replaced_file_is_seen_by_a_rerun_and_by_the_cache(tmp_path, name):
    path, settings = put(tmp_path / "in" / name), {**CURATED, "cache": tmp_path / "cache"}
    output, size = go(path.parent, tmp_path / "out", **settings), path.stat().st_size
    assert put(path, "XXXX").stat().st_size == size
    for choices in ({}, {"append": True}):
        with pytest.raises(ConfigError, match=f"{name} changed"):
            go(path.parent, output.path, **settings, **choices)
        put(path.with_name(f"b{name}"))
    path.with_name(f"b{name}").unlink()
    assert last_text(go(path.parent, output.path, overwrite=True, **settings)) == "The code is XXXX"
    cached = go(path.parent, tmp_path / "cached", **settings)
    assert cached.digests() == output.digests()
    put(path)
    with pytest.raises(ConfigError, match=f"{name} changed"):  # though that run read only the cache
        go(path.parent, cached.path, **settings)


@pytest.mark.parametrize("lost", ["manifest.json", ".beam_tok/plan.json"])
def test_a_replaced_file_is_seen_by_a_resume(tmp_path, lost):
    path = put(tmp_path / "a.jsonl")
    (go(path, tmp_path / "out").path / lost).unlink()
    with pytest.raises(ConfigError, match=r"a\.jsonl changed"):
        go(put(path, "XXXX"), tmp_path / "out")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
@pytest.mark.parametrize("to", ["in", "elsewhere"])
def test_a_copied_or_moved_corpus_resumes_and_is_read_again_only_once(tmp_path, reread, name, to):
    folder = put(tmp_path / "in" / name).parent
    output = go(folder, tmp_path / "out", dedup="exact")
    digests, times = output.digests(), written_at(output)
    go(folder, output.path, dedup="exact")
    assert not reread
    shutil.copytree(folder, tmp_path / "copy")
    shutil.rmtree(folder)
    folder = (tmp_path / "copy").rename(tmp_path / to)
    times.popitem()[0].unlink()
    (output.path / "manifest.json").unlink()
    assert go(folder, output.path, dedup="exact").digests() == digests
    assert times.items() <= written_at(output).items()
    assert set(reread) == {str(folder / name)}
    reread.clear()
    put(folder / f"b{name}", "more")
    assert go(folder, output.path, dedup="exact", append=True).totals["documents_written"] == 112
    assert not reread
    assert beam_tok.verify_output(output.path, against_source="all").ok


def test_another_corpus_or_partition_is_not_taken_for_a_moved_one(tmp_path):
    output = go(put(tmp_path / "lang=en/a.jsonl"), tmp_path / "out")
    with pytest.raises(ConfigError, match=r"other/lang=en/a\.jsonl changed"):
        go(put(tmp_path / "other/lang=en/a.jsonl", "XXXX"), output.path)
    with pytest.raises(ConfigError, match="is no longer read"):
        go(put(tmp_path / "lang=de/a.jsonl"), output.path)


def test_the_cache_serves_a_copy_and_reads_no_untouched_file(tmp_path, reread, monkeypatch):
    path, settings = put(tmp_path / "a.jsonl.gz"), {**CURATED, "cache": tmp_path / "cache"}
    digests = go(path, tmp_path / "first", **settings).digests()
    monkeypatch.setattr(fingerprints.ReadLog, "open", lambda *_: pytest.fail("the source was read"))
    assert (go(path, tmp_path / "second", **settings).digests(), reread) == (digests, [])
    shutil.copy2(path, tmp_path / "copy").replace(path)
    assert go(path, tmp_path / "third", **settings).digests() == digests


def test_a_bad_file_that_is_repaired_at_its_size_and_time_is_read_anew(tmp_path):
    path = put(tmp_path / "a.jsonl")
    path.write_bytes(path.read_bytes().replace(b"Note 0.0", b"Nope 0.0").replace(b"4711", b'"711'))
    os.utime(path, (1, 1))
    with pytest.raises(InputError, match=r"a\.jsonl line 111"):
        go(path, tmp_path / "out", block_size="6kB")
    assert list(tmp_path.glob("out/train/*"))
    repaired, clean = (go(put(path), tmp_path / name, block_size="6kB") for name in ("out", "clean"))
    assert repaired.digests() == clean.digests()


@pytest.mark.parametrize("reruns_between", [False, True])
@pytest.mark.parametrize("last", ["4711", "another length"])
def test_a_corpus_that_is_moved_and_repaired_keeps_its_shards(tmp_path, reruns_between, last):
    def run(folder, output="out"):
        return go(tmp_path / folder, tmp_path / output, block_size="6kB")

    def times():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/train/data-00000-*")}

    put(tmp_path / "in/a.jsonl", "the longest of all the last words")
    bad = put(tmp_path / "in/b.jsonl")
    bad.write_bytes(bad.read_bytes().replace(b"4711", b'"711'))
    os.utime(bad, (1, 1))
    with pytest.raises(InputError, match=r"b\.jsonl line 111"):
        run("in")
    before = times()
    (tmp_path / "in").rename(tmp_path / "moved")
    if reruns_between:
        with pytest.raises(InputError, match=r"moved/b\.jsonl line 111"):
            run("moved")
    put(tmp_path / "moved/b.jsonl", last)
    repaired = run("moved")
    assert before and before == times()
    assert repaired.digests() == run("moved", "clean").digests()
    assert beam_tok.verify_output(repaired.path, against_source="all").ok


def test_a_file_that_is_replaced_during_the_run_gives_no_manifest(tmp_path, monkeypatch):
    path, shard_bytes = put(tmp_path / "a.jsonl"), writing.shard_bytes
    monkeypatch.setattr(writing, "shard_bytes", lambda rows: put(path, "XXXX") and shard_bytes(rows))
    with pytest.raises(InputError, match=r"a\.jsonl changed while the run read it"):
        go(path, tmp_path / "out")
