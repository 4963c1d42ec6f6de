"""Work is done once: within a run, across a stop, across runs that share a cache, and across an append."""

import logging
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok import ConfigError, InputError, RunError
from beam_tok.pipeline import writing
from beam_tok.tokens.encoder import Encoder
from tests.support import ROOT, Output, cli, make_texts, write_jsonl

TINY = ROOT / "tests/released/ead7a89/tokenizer"
STEP = """
seen = []

def shout(document):
    seen.append(document["id"])
    return {"drop": "seven"} if document["id"].endswith("7") else {"text": document["text"].upper()}
"""


def near_copies(texts):
    return [f"{text} Also this." for text in texts]


class Work:
    """Runs jobs, and tells which documents were curated and tokenized."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.tokenized, encode = folder, [], Encoder.encode
        texts = make_texts(40, words=(80, 120))
        write_jsonl(folder / "web/a.jsonl", texts)
        write_jsonl(folder / "books/b.jsonl", [*near_copies(texts[:5]), *texts[5:7], *make_texts(30, 1, (80, 120))])
        monkeypatch.setattr(
            Encoder, "encode", lambda own, texts, ids: self.tokenized.extend(ids.to_pylist()) or encode(own, texts, ids)
        )

    def run(self, name, *, weights=(None, None), append=False, **settings):
        names = ("web", "books")
        sources = [{"name": n, "path": n, "weight": weight} for n, weight in zip(names, weights, strict=True)]
        config = {"sources": sources, "tokenizer": TINY, "block_size": "8kB", "curate": "counting.shout", **settings}
        beam_tok.run(config, output=name, workers=1, append=append)
        return Output(self.folder / name)

    def since_last_asked(self):
        done = Counter(sys.modules["counting"].seen), Counter(self.tokenized)
        sys.modules["counting"].seen.clear()
        self.tokenized.clear()
        return done


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "counting.py").write_text(STEP)
    yield Work(tmp_path, monkeypatch)
    sys.modules.pop("counting", None)


def same(one, other):
    parts = ("totals", "sources", "shards", "files", "copies")
    return one.digests() == other.digests() and all(one.manifest[part] == other.manifest[part] for part in parts)


def test_no_document_is_curated_or_tokenized_twice_even_across_a_stop(work, monkeypatch):
    settings = {"dedup": "near", "weights": (1, 2), "shuffle": True, "validation": {"tokens": 900}}
    settings |= {"tokenizer": {"train": {"vocab_size": 330}}, "save_dropped": True}
    with monkeypatch.context() as patch, pytest.raises(RunError, match="stopped"):
        patch.setattr(writing, "shard_bytes", lambda rows: (_ for _ in ()).throw(RunError("stopped")))
        work.run("out", **settings)
    output = work.run("out", **settings)
    curated, tokenized = work.since_last_asked()
    assert (len(curated), max(curated.values()), len(tokenized), max(tokenized.values())) == (77, 1, 63, 1)
    assert output.manifest["copies"] == {"by_source": {"books": {"web": 7}}, "groups": {"2": 7}, "largest_group": 2}
    dropped = pq.read_table(output.path / "dropped").to_pylist()
    assert {row["id"]: (row["reason"], row["duplicate_of"]) for row in dropped if row["reason"] != "shout_seven"} == {
        f"b-{n}": ("near_duplicate" if n < 5 else "duplicate", f"a-{n}") for n in range(7)
    }
    assert {row["duplicate_of"] for row in dropped if row["reason"] == "shout_seven"} == {None}
    assert beam_tok.verify_output(output.path, against_source="all").ok
    assert not list(output.path.glob(".beam_tok/*/scratch"))
    assert "Clusters of duplicates: 7 with 2 to 3 documents" in cli("inspect", output.path).out


def test_a_cache_spares_the_work_and_changes_no_byte(work, caplog):
    work.run("first", cache="cache", dedup="near", save_documents=True)
    work.since_last_asked()
    other = {"dedup": "near", "weights": (3, 1), "shuffle": True, "pack": {"seq_len": 64, "strategy": "tight"}}
    with caplog.at_level(logging.INFO, "beam_tok"):
        cached = work.run("second", cache="cache", **other)
    assert work.since_last_asked() == ({}, {})
    assert 'has curated text for 3 and token ids for 3 of the 3 work units of source "web"' in caplog.text
    assert same(cached, work.run("uncached", **other))

    work.since_last_asked()
    stricter = work.run("third", cache="cache", dedup={"threshold": 1})
    curated, tokenized = work.since_last_asked()
    assert not curated and {id[0] for id in tokenized} == {"b"}
    assert stricter.totals["documents_written"] > 63


def test_a_cache_serves_no_run_whose_input_or_steps_differ_and_mends_itself(work, tmp_path):
    first = work.run("first", cache="cache")
    for number, path in enumerate(sorted(tmp_path.glob("cache/**/*.entry"))):
        path.write_bytes(path.read_bytes()[: number * 50])
    assert same(first, work.run("damaged", cache="cache"))
    write_jsonl(tmp_path / "books/b.jsonl", ["another text"])
    assert work.run("new input", cache="cache").totals["documents_read"] == 41
    assert work.run("new step", cache="cache", filter={"max_chars": 20}).totals["documents_written"] == 1
    (tmp_path / "counting.py").write_text(STEP.replace('"7"', '"17"'))
    del sys.modules["counting"]
    assert work.run("new code", cache="cache").totals["dropped"] == {"shout_seven": 1}


def test_two_runs_share_a_cache_at_once(work):
    with ThreadPoolExecutor(2) as threads:
        one, other = threads.map(lambda name: work.run(name, cache="cache"), ["one", "other"])
    assert same(one, other) and same(one, work.run("uncached"))


def test_blocks_that_end_by_heavy_columns_are_not_shared_between_row_lengths(work, tmp_path):
    rng = random.Random(0)
    records = [{"id": str(n), "text": text, "html": rng.randbytes(200).hex()} for n, text in enumerate(make_texts(30))]
    sources = [{"path": write_jsonl(tmp_path / "heavy.jsonl", records), "keep_columns": "html"}]
    long_rows = work.run("first", sources=sources, cache="cache")
    cached, uncached = (work.run(str(c), sources=sources, cache=c, pack={"seq_len": 8}) for c in ("cache", None))
    assert same(cached, uncached) and len(cached.shards()) > len(long_rows.shards())


@pytest.mark.parametrize("method", ["exact", "near"])
def test_appended_files_are_checked_against_the_output_and_old_shards_stay(work, tmp_path, method):
    output = work.run("out", dedup=method, save_dropped=True)
    before = {path: path.stat().st_mtime_ns for path in output.path.glob("[dt][r]*/*")}
    old_books, work_before = make_texts(30, 1, (80, 120)), output.totals["documents_written"]
    write_jsonl(tmp_path / "web/next.jsonl", [old_books[1], *near_copies(old_books[2:3]), "new", "new"])
    work.since_last_asked()
    work.run("out", dedup=method, save_dropped=True, append=True)
    assert set(work.since_last_asked()[0]) == {f"next-{n}" for n in range(4)}
    assert before.items() <= {path: path.stat().st_mtime_ns for path in output.path.glob("*/*")}.items()
    dropped = pq.read_table(output.path / "dropped").to_pylist()
    copies = {row["id"]: row["duplicate_of"] for row in dropped if row["id"].startswith("next")}
    assert copies == {"next-0": "b-8", "next-3": "next-2"} | ({"next-1": "b-9"} if method == "near" else {})
    assert output.totals["documents_written"] == work_before + 4 - len(copies)

    digests = output.digests()
    for path in (
        *output.path.glob(".beam_tok/*/sketches/dedup/b*"),
        *output.path.glob(".beam_tok/*/decisions/*/dedup/verdicts/*"),
        *before,
    ):
        path.unlink()
    assert work.run("out", dedup=method, save_dropped=True).digests() == digests
    assert beam_tok.verify_output(output.path, against_source="all").ok


def test_a_bad_new_file_can_be_mended_or_taken_out_again_and_a_new_source_may_come_first(work, tmp_path):
    output = work.run("out", dedup="exact")
    digests, bad = output.digests(), write_jsonl(tmp_path / "web/z.jsonl", make_texts(40, 5, (60, 70)))
    bad.write_text(bad.read_text() + "{cut")
    settings = {"dedup": "exact", "append": True}
    for mend in (bad.unlink, lambda: write_jsonl(bad, ["mended", "mended"])):
        with pytest.raises(InputError, match=r"z\.jsonl"):
            work.run("out", **settings)
        content = bad.read_text()
        mend()
        assert digests.items() <= work.run("out", **settings).digests().items()
        if not bad.exists():
            bad.write_text(content)
    assert output.texts().count("MENDED") == 1
    write_jsonl(tmp_path / "first/c.jsonl", ["mended", "first"])
    sources = [{"name": name, "path": name} for name in ("first", "web", "books")]
    for _ in range(2):
        assert work.run("out", sources=sources, **settings).texts().count("MENDED") == 1
    assert beam_tok.verify_output(output.path, against_source="all").ok


def test_near_dedup_needs_text(work):
    output = work.run("out")
    with pytest.raises(ConfigError, match="dedup: near needs text"):
        beam_tok.plan_run({"dedup": "near"}, input=output.path)


def test_many_blocks_go_through_relays_to_the_same_documents(work):
    few, many = (work.run(size, block_size=size, dedup="near", shuffle=True) for size in ("1MB", "600B"))
    assert len(many.shards()) > 32
    assert sorted(map(repr, few.documents())) == sorted(map(repr, many.documents()))
