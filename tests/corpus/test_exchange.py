import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from beam_tok import RunError
from beam_tok.corpus.exchange import Exchange
from beam_tok.corpus.operations import Map, Reduce, Shuffle, run_in_memory
from beam_tok.output.folder import Folder


def tables_from(senders, receivers):
    rng = np.random.default_rng(0)
    for sender in range(senders):
        ids = pa.array([[sender] * (n % 4) for n in range(400)], pa.large_list(pa.uint16()))
        yield pa.table({"to": rng.integers(receivers, size=400), "row": 400 * sender + np.arange(400), "ids": ids})


def sent(exchange, tables):
    return [part for table in tables for part in exchange.send(table, table["to"].to_numpy())]


def by_key(parts):
    groups = defaultdict(list)
    for key, part in parts:
        groups[key].append(part)
    return groups


def delivered(exchange, parts):
    """Each receiver's parts."""
    if exchange.has_relays:
        parts = [part for group in by_key(parts).items() for part in exchange.relay(*group)]
    return by_key(parts)


@pytest.mark.parametrize("in_files", [False, True])
@pytest.mark.parametrize(("senders", "receivers"), [(3, 5), (40, 1), (40, 100)])
def test_each_row_and_message_reaches_its_receiver_once(tmp_path, in_files, senders, receivers):
    exchange = Exchange(senders, receivers, Folder.at(tmp_path) if in_files else None)
    given = list(tables_from(senders, receivers))
    groups = delivered(exchange, [*sent(exchange, given), exchange.message(0), exchange.message(receivers, b"hello")])
    assert groups.pop(receivers) == [b"hello"]
    tables = {receiver: pa.concat_tables(exchange.receive(own)) for receiver, own in groups.items()}
    assert all(set(table["to"].to_pylist()) == {receiver} for receiver, table in tables.items())
    assert pa.concat_tables(tables.values()).sort_by("row").equals(pa.concat_tables(given))


def test_parts_and_files_are_not_senders_times_receivers(tmp_path):
    exchange = Exchange(144, 144, Folder.at(tmp_path))
    parts = sent(exchange, tables_from(144, 144))
    relayed = sum(map(len, delivered(exchange, parts).values()))
    assert max(len(parts), relayed) <= 144 * 12
    assert len(by_key(parts)) > 100  # the senders spread over the relays
    assert len(list(tmp_path.glob("[!.]*"))) <= 2 * 144


@pytest.mark.parametrize(
    "damage",
    [Path.unlink, lambda path: path.write_bytes(b""), lambda path: path.write_bytes(path.read_bytes()[::-1])],
)
def test_a_file_that_changes_during_the_run_is_an_error(tmp_path, damage):
    exchange = Exchange(1, 2, Folder.at(tmp_path))
    _, (_, part) = sent(exchange, tables_from(1, 2))
    damage(next(tmp_path.glob("[!.]*")))
    with pytest.raises(RunError, match="was changed or removed during the run"):
        list(exchange.receive([part]))


@pytest.mark.parametrize("senders", [1, 40])
def test_every_receiver_and_reduction_runs_even_if_no_row_reaches_it(senders):
    operations = [
        Map("Send", lambda element: [element]),
        Shuffle("Count", "to", 5, lambda receiver, tables: [(receiver, sum(map(len, tables)))], by_number=True),
        Reduce("Sort", lambda elements: [sorted(elements)]),
    ]
    (found,) = run_in_memory(operations, [pa.table({"to": [3, 3]}), (9, "no table")], senders)
    assert found == [(0, 0), (1, 0), (2, 0), (3, 2), (4, 0), (9, "no table")]


@pytest.mark.parametrize(("receivers", "batches"), [(40, 3), (4000, 1)])
def test_a_relay_holds_a_large_batch_only_if_it_serves_many_receivers(tmp_path, receivers, batches):
    exchange = Exchange(40, receivers, Folder.at(tmp_path))
    parts = sent(exchange, [pa.table({"to": [0], "content": [bytes(1 << 20)]})]) * 30
    assert len(delivered(exchange, parts)[0]) == batches


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's memory maps")
def test_a_receiver_keeps_no_senders_file_in_memory(tmp_path):
    exchange = Exchange(3, 5, Folder.at(tmp_path))
    tables = list(exchange.receive(delivered(exchange, sent(exchange, tables_from(3, 5)))[0]))
    assert len(tables) == 3 and str(tmp_path) not in Path("/proc/self/maps").read_text()
