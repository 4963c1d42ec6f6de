"""FineWeb's recipe on a loopback Hub that holds as many files, as large, as the real repository."""

import io
import random
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from beam_tok.config import load_config
from beam_tok.pipeline.plan.draft import draft_plan
from beam_tok.storage.filesystems import hub_filesystem
from tests.services.hub import Padded, hub_server
from tests.services.hub_limits import ANONYMOUS, FREE_ACCOUNT, WINDOW
from tests.sources.reading import parquet
from tests.support import Output, make_texts

RECIPE = Path(__file__).parents[2] / "configs" / "fineweb_bert.yaml"
NAME = "HuggingFaceFW/fineweb"
CARD = """---
configs:
- {config_name: default, data_files: [{split: train, path: data/*/*}]}
- {config_name: sample-100BT, data_files: [{split: train, path: sample/100BT/*}]}
---
"""


@pytest.fixture
def hub(tmp_path):
    with hub_server(tmp_path / "home") as server:
        server.latency = 0.05
        yield server


def pages(count):
    texts = [random.Random(number).randbytes(1500).hex() for number in range(count)]
    return parquet({"text": texts, "id": list(map(str, range(count)))}, row_group_size=1000, compression="none")


def two_gigabytes():
    """The footer lists one row group as often as it would take to fill the file."""
    small, footer = pages(1000), io.BytesIO()
    metadata, group = (pq.read_metadata(io.BytesIO(small)) for _ in range(2))
    for _ in range(2 * 10**9 // len(small) - 1):
        metadata.append_row_groups(group)
    metadata.write_metadata_file(footer)
    return Padded(2 * 10**9, small, footer.getvalue())


def draft_of(*overrides):
    return draft_plan(load_config(str(RECIPE), overrides=["save_documents=only", *overrides]))


@pytest.mark.parametrize(("subset", "files", "api_calls"), [("sample-100BT", 150, 3), ("default", 27_500, 30)])
def test_the_launch_takes_a_small_part_of_the_quota(hub, subset, files, api_calls):
    file = two_gigabytes()
    names = [f"data/CC-MAIN-{dump}/{number:05}.parquet" for dump in range(110) for number in range(250)]
    names += [f"sample/100BT/{number:05}.parquet" for number in range(150)]
    hub.push(NAME, {"README.md": CARD, **dict.fromkeys(names, file)})

    draft = draft_of(f"sources.0.subset={subset}")
    assert len({span.file for unit in draft.units for span in unit.spans}) == files < len(draft.units)
    assert hub.calls("api") == api_calls
    assert hub.calls("resolvers") < 20


def test_units_that_each_have_a_process_stay_within_a_free_quota_at_100_mb_a_second(hub):
    hub.push(NAME, {"README.md": CARD, "sample/100BT/0.parquet": pages(40_000)})
    # A large input gets at least this size. One that gets less has too few units to use up a quota.
    draft, documents = draft_of("block_size=32MB"), 0
    hub.requests.clear()
    hub.latency = 0
    for unit in draft.units:
        hub_filesystem.cache_clear()
        documents += sum(len(block.table) for block in draft.plan.reader("fineweb", draft.access).blocks(unit))
    assert (documents, hub.calls("api")) == (40_000, 0)
    assert 2 < hub.calls("resolvers") <= len(draft.units)
    assert hub.calls("resolvers") / (hub.bytes_served / 1e6) * 100 * WINDOW < FREE_ACCOUNT["resolvers"]


def test_a_run_in_other_processes_waits_for_the_next_window(hub, tmp_path):
    hub.push("acme/corpus", {f"{number}.parquet": parquet({"text": make_texts(30)}) for number in range(4)})
    hub.fail("/resolve/", 429, headers={"Retry-After": "2"})
    hub.clock.speed = 60
    hub.quotas.spend("api", "", ANONYMOUS["api"])
    settings = ["--set", "save_documents=only", "--set", "sources.0.dataset=acme/corpus", "--set", "block_size=5kB"]
    command = [sys.executable, "-m", "beam_tok", "run", "--output", tmp_path / "out", "--workers", "2", *settings]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "as the store limits requests" in done.stderr
    assert Output(tmp_path / "out").totals["documents_written"] == 120
    assert sum(request.bucket == "api" and request.status == 200 for request in hub.requests) == 3
