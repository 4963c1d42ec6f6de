"""How many requests a distant store gets, and which of them wait for each other."""

import io
import random
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import beam_tok
from beam_tok.errors import InputError
from beam_tok.output.order import Order
from beam_tok.output.parquet import _start_of, fetching
from beam_tok.pipeline import writing
from beam_tok.pipeline.prefetch import ReadAhead
from beam_tok.storage import remote
from beam_tok.storage.files import _remote_entry
from beam_tok.storage.remote import RangeReader, at_once, joined
from tests.sources.reading import jsonl, parquet, plan, read
from tests.storage.servers import Site, serving
from tests.support import make_texts, run_job, write_jsonl

PAGES = [random.Random(number).randbytes(5000).hex() for number in range(2000)]  # 20 MB
PATIENCE = 30  # seconds, after which a test that waits for another thread has failed


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_WAIT", 0)
    site = Site()
    with serving(site.answer) as site.url:
        yield site


def texts_of(draft, unit):
    return [text for block in draft.plan.reader("data", draft.access).blocks(unit) for text in block.values("text")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_unit_takes_few_requests_and_little_beyond_its_own_bytes(site, name):
    content = jsonl(PAGES) if name == "a.jsonl" else parquet({"id": range(2000), "text": PAGES}, row_group_size=50)
    site.files[f"/{name}"] = content
    draft = plan(f"{site.url}/{name}", block_size="8MB")
    assert len(site.requests) <= 10
    site.bytes_served, texts = 0, []
    for unit in draft.units:
        site.requests.clear()
        texts += texts_of(draft, unit)
        assert len(site.requests) <= 5
    assert texts == PAGES
    assert site.bytes_served < 1.1 * len(content)


@pytest.mark.parametrize(("limit", "share"), [(10, 0.2), (2000, 1.3)])
def test_a_limit_fetches_little_at_first_and_then_more(site, limit, share):
    site.files["/a.parquet"] = parquet({"text": PAGES}, row_group_size=20)
    draft = plan(f"{site.url}/a.parquet", limit=limit)
    site.bytes_served, site.requests = 0, []
    assert texts_of(draft, draft.units[0]) == PAGES[:limit]
    assert site.bytes_served < share * len(site.files["/a.parquet"])
    assert len(site.requests) <= 12


def test_the_other_columns_of_a_wide_table_stay_where_they_are(site):
    texts = make_texts(2000)
    site.files["/a.parquet"] = parquet({"image": PAGES, "text": texts}, row_group_size=200)
    assert read(f"{site.url}/a.parquet").texts == texts
    assert site.bytes_served < len(site.files["/a.parquet"]) / 4


def test_small_files_are_looked_at_and_fetched_side_by_side(site):
    texts = make_texts(40)
    site.files, site.latency = {f"/{n:02}.jsonl": jsonl([text]) for n, text in enumerate(texts)}, 0.05
    draft = plan([site.url + path for path in site.files])
    assert site.most_at_once > 1
    site.most_at_once = 0
    assert texts_of(draft, draft.units[0]) == texts
    assert site.most_at_once > 1


@pytest.mark.parametrize(("content", "problem"), [(None, "is gone"), (jsonl(["another, longer text"]), "changed")])
def test_a_small_file_that_is_fetched_ahead_is_still_checked(site, content, problem):
    site.files = {"/a.jsonl": jsonl(["one"]), "/b.jsonl": jsonl(["two"])}
    draft = plan([site.url + path for path in site.files])
    site.files = {"/a.jsonl": site.files["/a.jsonl"]} | ({"/b.jsonl": content} if content else {})
    with pytest.raises(InputError, match=f"b.jsonl ({problem}|was removed)"):
        texts_of(draft, draft.units[0])


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("near")
    run_job(write_jsonl(folder / "a.jsonl", make_texts(300)), folder / "out", block_size="10kB", pack={"seq_len": 64})
    return folder / "out"


@pytest.fixture
def far_output(site, output):
    files = [path for path in output.rglob("*") if path.is_file()]
    site.files, site.latency = {f"/{path.relative_to(output.parent)}": path.read_bytes() for path in files}, 0.02
    return f"{site.url}/out"


def test_a_remote_output_gives_the_same_rows_in_two_requests_a_span(site, output, far_output):
    near, far = beam_tok.open_dataset(output), beam_tok.open_dataset(far_output)
    for rows_of in (iter, lambda dataset: dataset.stream(seed=1, window=4), lambda dataset: dataset.documents()):
        site.requests.clear()
        site.most_at_once = 0
        for ours, theirs in zip(rows_of(far), rows_of(near), strict=True):
            assert np.array_equal(ours["input_ids"], theirs["input_ids"])
        assert len(site.requests) <= 2 * len(near.manifest.shards)
        assert site.most_at_once > 1


def test_nothing_is_fetched_ahead_of_a_reader_who_jumps_about(site, output, far_output):
    near, far = (beam_tok.open_dataset(place).stream(seed=1, window=2) for place in (output, far_output))
    site.requests.clear()
    for number in (-1, len(near) // 2, 1):
        assert np.array_equal(far[number]["input_ids"], near[number]["input_ids"])
    assert len(site.requests) == 2 * 3


def test_a_resumed_stream_fetches_each_span_once(site, output, far_output):
    near, far = (beam_tok.open_dataset(place).stream(seed=1, epochs=2) for place in (output, far_output))
    for stream in (near, far):
        stream.load_state_dict(stream.state_after(100))
    site.requests.clear()
    for ours, theirs in zip(far, near, strict=True):
        assert np.array_equal(ours["input_ids"], theirs["input_ids"])
    assert len(site.requests) == 2 * len(set(site.requests))


def test_spans_are_expected_in_the_order_of_their_first_rows():
    order = Order(np.full(12, 5), seed=1, epoch=0, window=8)
    runs = [(30, 33), (38, 52)]
    needed = list(dict.fromkeys(order[place][0] for run in runs for place in range(*run)))
    assert order.spans_of(runs, 4) == needed
    assert order.spans_of([(0, 60)], 1) == list(dict.fromkeys(order[place][0] for place in range(60)))[:9]


def test_a_rank_of_another_world_size_fetches_only_the_shards_of_its_rows(site, output, far_output):
    near = beam_tok.open_dataset(output)
    shard_of = {
        tuple(ids): f"/out/{shard.path}"
        for shard in near.manifest.shards
        for ids in pq.read_table(output / shard.path)["input_ids"].to_pylist()
    }
    stream = beam_tok.open_dataset(far_output).stream(seed=1, window=1, world_size=2)
    stream.load_state_dict(near.stream(seed=1, window=1, world_size=4).state_after(len(near) // 5))
    site.requests.clear()
    needed = {shard_of[tuple(row["input_ids"].tolist())] for row in stream}
    assert len(site.requests) == 2 * len(needed) < len(near.manifest.shards) * 2


def test_a_program_that_stops_reading_early_ends_after_its_requests(far_output):
    """Arrow aborts the process if one is cut off. Exit handlers run in reverse, so this one runs last."""
    program = f"""
import atexit, threading
atexit.register(lambda: print(sum(thread.name == "beam-tok request" for thread in threading.enumerate())))
import time, beam_tok
from beam_tok.storage.remote import in_background
next(beam_tok.open_dataset({far_output!r}).stream(seed=1))
in_background(time.sleep, 0.2)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=4 * PATIENCE)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "0\n", "")


@pytest.mark.parametrize("piece", [100, 1 << 22], ids=["groups above a piece", "groups within one"])
def test_nested_and_dotted_columns_come_as_from_a_disk(piece):
    texts = make_texts(60)
    columns = {"a": [{"b": text, "c": [1, 2]} for text in texts], "a.x": texts[::-1], "ab": PAGES[:60]}
    content = parquet(columns, row_group_size=25)
    near = pq.ParquetFile(io.BytesIO(content))
    for wanted in (["a"], ["a.x"], ["ab", "a"]):
        stream = io.BufferedReader(RangeReader(lambda start, end: content[start:end], len(content), piece))
        found = [file.read_row_group(n, wanted) for n, file in fetching(stream, near.metadata, range(3), wanted)]
        assert found == [near.read_row_group(n, wanted) for n in range(3)]


def test_a_dictionary_at_offset_0_is_none():
    assert _start_of(SimpleNamespace(dictionary_page_offset=0, data_page_offset=700)) == 700
    assert _start_of(SimpleNamespace(dictionary_page_offset=500, data_page_offset=700)) == 500


def far_worker():
    folder, config = SimpleNamespace(url="s3://bucket/out"), SimpleNamespace(cache=None)
    return SimpleNamespace(folder=folder, config=config, observe=lambda name, values: None)


def test_the_next_block_is_read_while_one_is_used():
    blocks = [SimpleNamespace(last=last, is_read=threading.Event()) for last in (False, True, True)]
    tasks = [SimpleNamespace(unit=SimpleNamespace(spans=()), blocks=own) for own in (blocks[:2], blocks[2:])]

    def reading(_, task):
        for block in task.blocks:
            block.is_read.set()
            yield block

    def use(block):
        assert block is blocks[-1] or blocks[blocks.index(block) + 1].is_read.wait(PATIENCE)
        return block

    ahead = ReadAhead(far_worker(), reading)
    assert [use(block) for some in (*map(ahead.take, tasks), ahead.flush()) for block in some] == blocks


def test_a_receipt_waits_for_its_upload_and_the_worker_does_not(monkeypatch):
    may_finish, counted = threading.Event(), []

    def publish(_worker, receipt, _contents):
        assert may_finish.wait(PATIENCE)
        if receipt == "second":
            raise OSError("refused")

    monkeypatch.setattr(writing, "files_of", lambda _, block: (block, {}))
    monkeypatch.setattr(writing, "publish", publish)
    monkeypatch.setattr(writing, "_document_lengths", len)
    monkeypatch.setattr(writing, "count_written", lambda _, receipt: counted.append(receipt))
    behind = writing.WriteBehind(far_worker())
    assert list(behind.take("first")) == []
    may_finish.set()
    assert list(behind.take("second")) == ["first"]
    with pytest.raises(OSError, match="refused"):
        list(behind.flush())
    assert counted == ["first"]


def test_requests_under_way_stay_within_their_room():
    started = []

    def items():
        for size in (4, 4, 4, 20, 1):
            started.append(size)
            yield size

    under_way = [len(started) for _ in at_once(str, items(), room=10, cost=int)]
    assert under_way == [3, 4, 4, 5, 5]


ranges = st.lists(st.tuples(st.integers(0, 300_000), st.integers(1, 200_000)).map(lambda r: (r[0], r[0] + r[1])))


@given(ranges, ranges, st.sampled_from([1, 70_000, 1 << 20]))
def test_any_reads_give_the_files_bytes_whatever_is_held(held, reads, piece):
    content = "".join(PAGES[:30]).encode()
    reader = RangeReader(lambda start, end: content[start:end], len(content), piece, (1000, 90_000))
    if held:
        reader.hold(held)
    for start, end in reads:
        reader.seek(start)
        found = b""
        while len(found) < end - start and (more := reader.read(end - start - len(found))):
            found += more
        assert found == content[start:end]


def test_near_ranges_are_joined_and_far_ones_are_not():
    assert joined([(50, 60), (0, 10), (5_000_000, 5_000_010)]) == [(0, 60), (5_000_000, 5_000_010)]


def test_a_cloud_storage_object_is_known_by_its_generation():
    before, edited, replaced = (
        _remote_entry("gs://b/a", {"size": 1, "generation": generation, "etag": etag})
        for generation, etag in (("17", "CAE="), ("17", "CAI="), ("18", "DAE="))
    )
    assert edited.version == before.version != replaced.version
