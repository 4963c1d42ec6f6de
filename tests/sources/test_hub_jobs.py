"""Reading Hub datasets and `hf://` paths, through the real client and a loopback Hub."""

import gzip
import os
import time

import pytest

from beam_tok.errors import InputError
from tests.services.hub import TOKEN, hub_server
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
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with hub_server(tmp_path / "home") as server:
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


def test_workers_wait_out_a_rate_limit(hub):
    hub.push(NAME, FILES)
    draft = plan(dataset=NAME)
    hub.fail("/resolve/", 429, times=8)
    assert texts_of(draft) == TEXTS
    hub.fail("/resolve/", 429, times=1000)
    with pytest.raises(InputError, match=r"(?s)train-00000.*429.*run the same command again"):
        texts_of(draft)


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
