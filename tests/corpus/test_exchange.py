import numpy as np
import pyarrow as pa
import pytest

from beam_tok import RunError
from beam_tok.corpus.exchange import Exchange, Mail
from beam_tok.shards.folder import Folder
from tests.corpus.rounds import delivered


def mails(senders, receivers):
    rng = np.random.default_rng(0)
    for sender in range(senders):
        to = rng.integers(receivers, size=400)
        ids = pa.array([[sender] * (n % 4) for n in range(400)], pa.large_list(pa.uint16()))
        yield Mail(pa.table({"to": to, "row": 400 * sender + np.arange(400), "input_ids": ids}), to, sender)


@pytest.mark.parametrize("in_files", [False, True])
@pytest.mark.parametrize(("senders", "receivers"), [(3, 5), (40, 1), (40, 100)])
def test_each_row_and_note_reaches_its_receiver_once(tmp_path, in_files, senders, receivers):
    exchange, sent = (
        Exchange(senders, receivers, Folder.at(tmp_path) if in_files else None),
        list(mails(senders, receivers)),
    )
    parts = [part for mail in sent for part in exchange.send(mail)]
    groups = delivered(exchange, [*parts, exchange.note(0), exchange.note(receivers, b"note")])
    assert groups.pop(receivers) == [b"note"]
    tables = {receiver: pa.concat_tables(exchange.receive(own)) for receiver, own in groups.items()}
    assert all(set(table["to"].to_pylist()) == {receiver} for receiver, table in tables.items())
    assert pa.concat_tables(tables.values()).sort_by("row").equals(pa.concat_tables(mail.table for mail in sent))


def test_parts_and_files_are_not_senders_times_receivers(tmp_path):
    exchange = Exchange(144, 144, Folder.at(tmp_path))
    parts = [part for mail in mails(144, 144) for part in exchange.send(mail)]
    relayed = sum(map(len, delivered(exchange, parts).values()))
    assert max(len(parts), relayed) <= 144 * 12
    assert len(list(tmp_path.glob("[!.]*"))) <= 2 * 144


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"")])
def test_a_file_that_changes_during_the_run_is_an_error(tmp_path, damage):
    exchange = Exchange(1, 1, Folder.at(tmp_path))
    ((_, part),) = exchange.send(next(mails(1, 1)))
    damage(next(tmp_path.glob("[!.]*")))
    with pytest.raises(RunError, match="was changed or removed during the run"):
        list(exchange.receive([part]))
