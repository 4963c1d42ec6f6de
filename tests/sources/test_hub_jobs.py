"""Reading Hub datasets and `hf://` paths, through the real client and a loopback Hub."""

import gzip
import os

import pytest
from huggingface_hub import HfFileSystem

from beam_tok.config import TokenizerConfig
from beam_tok.errors import RunError
from beam_tok.storage import Storage
from beam_tok.storage.filesystems import hub_filesystem
from beam_tok.tokens.files import fetch_tokenizer
from tests.services.hub import TOKEN, hub_without_waits
from tests.services.hub_limits import ANONYMOUS, WINDOW
from tests.sources.reading import jsonl, parquet, plan, read
from tests.support import Output, cli, make_texts

NAME = "acme/corpus"
TEXTS = make_texts(60)
FILES = {
    "README.md": "# Corpus",
    "data/train-00000-of-00002.parquet": parquet({"text": TEXTS[:30]}, row_group_size=5),
    "data/train-00001-of-00002.parquet": parquet({"text": TEXTS[30:]}, row_group_size=5),
    "data/test-00000-of-00001.parquet": parquet({"text": ["held out"]}),
    "raw/a b.jsonl.gz": gzip.compress(jsonl(["raw"])),
}


@pytest.fixture
def hub(tmp_path):
    with hub_without_waits(tmp_path / "home") as server:
        yield server


def texts_of(draft):
    reader = draft.plan.reader("data", draft.access)
    return [text for unit in draft.units for block in reader.blocks(unit) for text in block.table["text"].to_pylist()]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({"dataset": NAME}, TEXTS),
        ({"dataset": NAME, "split": "test"}, ["held out"]),
        ({"dataset": NAME, "data_files": "raw/*"}, ["raw"]),
        ({"path": f"hf://datasets/{NAME}/data/train-*"}, TEXTS),
        ({"path": f"hf://datasets/{NAME}/**/*.gz"}, ["raw"]),
        ({"path": f"hf://datasets/{NAME}@main/raw"}, ["raw"]),
        ({"path": f"hf://datasets/{NAME}/raw/a b.jsonl.gz"}, ["raw"]),
        ({"path": f"hf://datasets/{NAME}", "extensions": "parquet", "exclude": "test-*"}, TEXTS),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_workers_read_the_commit_that_was_planned(hub, source, expected):
    hub.page_size = 2
    hub.push(NAME, FILES)
    draft = plan(**source, block_size="5kB")
    hub.push(NAME, {"README.md": "Emptied"})
    assert texts_of(draft) == expected


def test_a_limit_fetches_only_what_it_needs(hub):
    large = parquet({"text": [os.urandom(500).hex() for _ in range(10_000)]}, row_group_size=200, compression="none")
    hub.push(NAME, {f"data/{number}.parquet": large for number in range(5)})
    assert len(read(dataset=NAME, limit=10).texts) == 10
    assert {request.url.rpartition("/")[2] for request in hub.requests if "/resolve/" in request.url} == {"0.parquet"}
    assert hub.bytes_served < len(large) / 5


@pytest.mark.parametrize("source", [{"dataset": NAME}, {"path": f"hf://datasets/{NAME}/data/train-*"}], ids=str)
def test_the_launch_and_workers_wait_for_the_next_window_and_workers_call_no_api(hub, source, caplog):
    hub.push(NAME, FILES)
    hub.quotas.spend("api", "", ANONYMOUS["api"])
    draft = plan(**source, block_size="2kB")  # one file a unit: the clock jumps, so no two requests may be under way
    hub.quotas.spend("resolvers", "", ANONYMOUS["resolvers"])
    hub_filesystem.cache_clear()
    hub.requests.clear()
    assert texts_of(draft) == TEXTS
    assert hub.calls("api") == 0
    assert len(hub.clock.sleeps) == caplog.text.count("as the store limits requests") == 2
    assert 2 * WINDOW < hub.clock.monotonic() < 3 * WINDOW


def test_a_tokenizer_waits_for_the_hub_too(hub):
    hub.push("acme/model", {"tokenizer.json": "{}"}, kind="model")
    hub.fail("/api/models/", 429, headers={"Retry-After": "200"})
    assert fetch_tokenizer(TokenizerConfig(path="acme/model"), Storage({})).content == b"{}"
    assert 200 <= sum(hub.clock.sleeps) < 202


def test_a_lasting_rate_limit_is_not_blamed_on_access(hub):
    hub.push(NAME, FILES)
    draft = plan(dataset=NAME)
    hub_filesystem.cache_clear()
    hub.fail("/resolve/", 429, times=1000, headers={"Retry-After": "400"})
    with pytest.raises(RunError, match=r"rate limit.*429.*train-00000.*run the same command again") as raised:
        texts_of(draft)
    assert "access" not in str(raised.value)


@pytest.mark.parametrize("tails", [["data/*"], ["data/*/*.jsonl"], [f"data/{n // 2}/{n % 2}.jsonl" for n in range(4)]])
def test_api_calls_do_not_grow_with_folders_or_paths(hub, tails):
    hub.push(NAME, {f"data/{folder}/{n}.jsonl": jsonl(["text"]) for folder in range(10) for n in range(2)})
    draft = plan([f"hf://datasets/{NAME}/{tail}" for tail in tails])
    assert len(draft.found["data"].files) == (4 if len(tails) > 1 else 20)
    assert hub.calls("api") <= 4


def test_a_path_keeps_the_version_that_stored_plans_hold(hub):
    hub.push(NAME, FILES)
    [file] = plan(f"hf://datasets/{NAME}/raw").found["data"].files
    assert file.version == HfFileSystem().info(file.path)["blob_id"]


@pytest.mark.parametrize(
    "source",
    [
        {"dataset": NAME, "revision": "refs/convert/parquet", "data_files": "en/partial-train/*"},
        {"path": f"hf://datasets/{NAME}@refs/convert/parquet/en"},
    ],
)
def test_a_partial_conversion_that_is_asked_for_is_read_with_a_warning(hub, source, caplog):
    hub.push(NAME, {"en/partial-train/0000.parquet": parquet({"text": TEXTS})}, branch="refs/convert/parquet")
    assert read(**source).texts == TEXTS
    assert "en/partial-train holds only the start" in caplog.text


@pytest.mark.parametrize("source", [f"dataset={NAME}", f"path=hf://datasets/{NAME}/data/train-*"])
def test_a_gated_dataset_opens_with_a_token_that_is_never_stored(hub, tmp_path, source):
    hub.push(NAME, FILES, gated=True)
    output = tmp_path / "out"
    command = ["run", "--output", output, "--set", "save_documents=only", "--set", f"sources.0.{source}"]
    refused, done = cli(*command), cli(*command, "--set", f"storage_options.hf.token={TOKEN}")
    assert (refused.status, "is gated" in refused.err) == (2, True)
    assert (done.status, Output(output).totals["documents_written"]) == (0, 60)
    assert TOKEN not in str(done)
    assert not [file for file in output.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]
