"""Turning near dedup's links into verdicts: a document is dropped if it is linked to a kept one.

A dropped leader would hide its followers from each other. So the first of them that stays becomes its *heir*, and the
later ones are compared with that. Chains of links are never followed.

A document without links is kept, and that settles most of the others at once. The *open* ones depend on leaders that
have links themselves, and have to be taken in order. They are divided into groups that share no such leader, so the
verdicts are those that one task would give, going through all documents.

A chain of edits, or the copies of a page that is itself dropped, can make one large group. Its task settles about
40,000 documents a second in about 130 MB of memory, and keeps the rest in SQLite's temporary files, below `TMPDIR`.
"""

import contextlib
import itertools
import math
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tok.arrays import Ints, Mask, from_ipc, starts_of, to_ipc
from beam_tok.corpus.dedup.components import Components, Nodes, edges, nodes_of, using_temporary_space
from beam_tok.corpus.dedup.links import BATCH_BYTES, EXACT, LEADER, OWN_ID, OWN_SIGNATURE
from beam_tok.corpus.dedup.minhash import Bands, are_close
from beam_tok.corpus.dedup.sorting import column, starts_of_runs
from beam_tok.corpus.exchange import in_batches, spread
from beam_tok.corpus.operations import Shuffle
from beam_tok.corpus.step import Corpus, Operations, joined
from beam_tok.seeded import draw

BLOCKS_FOR_A_TASK = 16  # these rounds move little, so they need fewer receivers than the others
_DROPS_AT_ONCE = 50_000
_CACHE_KIB = 32 << 10  # for each of SQLite's cache and its sorter
_KEY = np.dtype([("block", ">i8"), ("row", ">u4")])  # a document's place, in bytes that sort as the corpus does


@dataclass(frozen=True)
class Settling:
    corpus: Corpus
    bands: Bands

    @property
    def components(self) -> Components:
        return Components(self.corpus.scratch, math.ceil(self.corpus.blocks / BLOCKS_FOR_A_TASK))

    def operations(self) -> Operations:
        """Return the operations that take what `hold` yields, and yield the dropped documents."""
        tasks = self.components.tasks
        grouping = [*self.components.operations(), Shuffle("GroupOpen", "task", tasks, self._group)]
        return [
            Shuffle("CheckLeaders", "task", tasks, self._check_leaders, by_number=True),
            Shuffle("SettleMost", "asker", tasks, self._settle_most, by_number=True),
            *(grouping if tasks > 1 else []),
            Shuffle("SettleOpen", "group", tasks, self._settle_open),
        ]

    def hold(self, receiver: int, links: pa.Table) -> Iterator[pa.Table]:
        """Store the links of the blocks that a receiver has, and yield each of their leaders once."""
        self.corpus.scratch.write_table(f"links/{receiver}", links)
        self.corpus.scratch.write_table(f"linked/{receiver}", _distinct(links, ["block", "row"]))
        if len(leaders := _distinct(links, LEADER)):
            asker = np.full(len(leaders), receiver // BLOCKS_FOR_A_TASK, np.uint32)
            tasks = self._tasks_of(column(leaders, "leader_block"))
            yield leaders.append_column("asker", pa.array(asker)).append_column("task", pa.array(tasks))

    def _check_leaders(self, task: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Send back those leaders that have links themselves."""
        if len(linked := joined(self._stored("linked", task))):
            is_linked = _finder(linked)
            yield from (batch.filter(is_linked(batch)) for batch in in_batches(tables, BATCH_BYTES))

    def _settle_most(self, task: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Store the drops that are certain, and pass the open documents on."""
        is_linked, batches = _finder(joined(tables)), 0
        for links in self._stored("links", task):
            drops, undecided = divide(links, is_linked(links))
            pieces = [to_ipc(drops), *([to_ipc(undecided)] if self.components.tasks > 1 else [])]
            self.corpus.scratch.write(f"divided/{task}-{batches}", pieces)
            batches += 1
            if self.components.tasks == 1:
                yield undecided.append_column("group", pa.array(np.zeros(len(undecided), np.uint32)))
                continue
            own, leaders = (undecided[name].to_pylist() for name in ("document", "leaders"))
            counts = np.fromiter(map(len, leaders), np.int64) // _KEY.itemsize
            yield edges(np.repeat(self._nodes(own), counts), self._nodes(leaders))
        self.corpus.scratch.write(f"divided/{task}", facts=batches)

    def _divided(self, task: int, piece: int) -> Iterator[pa.Table]:
        """Yield a task's certain drops (piece 0) or its open documents (piece 1)."""
        for batch in range(self.corpus.scratch.require(f"divided/{task}").facts):
            yield from_ipc(self.corpus.scratch.require(f"divided/{task}-{batch}").pieces[piece])

    def _tasks_of(self, blocks: Ints) -> Ints:
        return spread(blocks, self.corpus.blocks) // BLOCKS_FOR_A_TASK

    def _nodes(self, keys: list[bytes]) -> Nodes:
        """Return documents as nodes of a graph. Each belongs to the task that has its block."""
        blocks, rows = _places(keys)
        hashes = draw(draw(blocks, 0, "node") + rows.astype(np.uint64), 0, "node")
        return nodes_of(hashes, self._tasks_of(blocks))

    def _stored(self, name: str, task: int) -> Iterator[pa.Table]:
        """Yield, in batches, what `hold` has stored for a task's blocks."""
        receivers = range(self.corpus.blocks)[task * BLOCKS_FOR_A_TASK : (task + 1) * BLOCKS_FOR_A_TASK]
        tables = (self.corpus.scratch.require(f"{name}/{receiver}").table for receiver in receivers)
        return in_batches(filter(len, tables), BATCH_BYTES)

    def _group(self, task: int, _: Iterable[pa.Table]) -> Iterator[pa.Table]:
        groups = self.components.groups(task)
        for undecided in self._divided(task, 1):
            yield undecided.append_column("group", pa.array(groups(self._nodes(undecided["document"].to_pylist()))))

    def _settle_open(self, task: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        yield from self._divided(task, 0)
        yield from settle_in_order(tables, self.bands, with_ids=self.corpus.config.save_dropped)


def divide(links: pa.Table, has_links: Mask) -> tuple[pa.Table, pa.Table]:
    """Return the drops that are certain, and a row for each open document. `has_links` is about each link's leader.

    A drop names the first of its leaders that is kept. So only those leaders matter that come before one without links.
    """
    is_first = starts_of_runs(column(links, "block"), column(links, "row"))
    firsts, owners, places = np.flatnonzero(is_first), np.cumsum(is_first) - 1, np.arange(len(links))
    kept = np.minimum.reduceat(np.where(has_links, len(links), places), firsts)  # each one's first link to such a one
    is_dropped, is_exact = kept < len(links), column(links, EXACT)
    # The original of an exact copy has the same leaders, and so is dropped too.
    matters = (places < kept[owners]) & ~(is_exact & is_dropped[owners])
    counts = np.bincount(owners[matters], minlength=len(firsts))
    named = ["block", "row", *LEADER, *(["id"] if "id" in links.column_names else [])]
    drops = links.select(named).take(kept[counts == 0]).append_column(EXACT, pa.array(is_exact[firsts[counts == 0]]))
    is_open = counts > 0
    firsts, kept, is_dropped, counts = firsts[is_open], kept[is_open], is_dropped[is_open], counts[is_open]
    leaders = _keys(links, LEADER)
    undecided = {
        "document": _as_binary(_keys(links, ["block", "row"])[firsts], np.ones(len(firsts), np.int64)),
        "leaders": _as_binary(leaders[matters], counts),
        "fallback": _as_binary(leaders[kept[is_dropped]], is_dropped),
        "fallback_id": links["id"].take(pa.array(kept, mask=~is_dropped)) if "id" in named else pa.nulls(len(kept)),
        "signature": links[OWN_SIGNATURE].take(pa.array(firsts, mask=is_dropped)),
        "id": links[OWN_ID].take(firsts),
        EXACT: is_exact[firsts],
    }
    return drops, pa.table(undecided)


def settle_in_order(tables: Iterable[pa.Table], bands: Bands, *, with_ids: bool) -> Iterator[pa.Table]:
    """Decide on whole groups of open documents, and yield the drops.

    One cluster or chain may be larger than the memory. So a temporary database sorts the documents and holds those that
    stay. It moves to disk what doesn't fit its cache.
    """
    with using_temporary_space(), contextlib.closing(sqlite3.connect("", check_same_thread=False)) as database:
        database.executescript(
            f"""
            PRAGMA journal_mode = OFF; PRAGMA cache_size = -{_CACHE_KIB};
            CREATE TABLE open (document, leaders, fallback, fallback_id, signature, id, is_exact, group_number);
            CREATE TABLE standing (leader PRIMARY KEY, document, signature, id);
            """
        )
        for batch in (batch for table in tables for batch in table.to_batches(_DROPS_AT_ONCE)):
            rows = zip(*(each.to_pylist() for each in batch.columns), strict=True)
            database.executemany("INSERT INTO open VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
        drops = _drops(database, bands)
        while rows_of_drops := list(itertools.islice(drops, _DROPS_AT_ONCE)):
            own, keepers, ids, is_exact = zip(*rows_of_drops, strict=True)
            columns: dict[str, Any] = dict(
                zip(["block", "row", *LEADER], (*_places(own), *_places(keepers)), strict=True)
            )
            columns |= {"id": pa.array(ids, pa.large_string())} if with_ids else {}
            yield pa.table({**columns, EXACT: np.array(is_exact, bool)})


def _drops(database: sqlite3.Connection, bands: Bands) -> Iterator[tuple[bytes, bytes, str | None, int]]:
    """Yield each dropped document, the one that is kept for it, that one's id, and whether it is an exact copy.

    The table `standing` has the document that stands for a leader: the leader itself if it stays, or else its heir.
    """
    size, cursor = _KEY.itemsize, database.cursor()
    in_order = database.execute("SELECT * FROM open ORDER BY document")
    for document, packed, fallback, fallback_id, signature, id, is_exact, _ in in_order:
        leaders, heirs, keeper = [packed[at : at + size] for at in range(0, len(packed), size)], [], None
        for leader in leaders:
            found = cursor.execute("SELECT document, id, signature FROM standing WHERE leader = ?", [leader]).fetchone()
            if found and found[0] == leader:
                keeper = found[:2]
                break
            heirs += [found] if found else []
        if keeper is None and fallback:
            keeper = fallback, fallback_id
        elif keeper is None:
            keeper = min((heir[:2] for heir in heirs if are_close(heir[2], signature, bands)), default=None)
        if keeper:
            yield document, *keeper, is_exact
        else:
            rows = [(document, document, None, id), *((leader, document, signature, id) for leader in leaders)]
            cursor.executemany("INSERT OR IGNORE INTO standing VALUES (?, ?, ?, ?)", rows)


def _keys(table: pa.Table, names: list[str]) -> NDArray[Any]:
    keys = np.empty(len(table), _KEY)
    keys["block"], keys["row"] = (column(table, name) for name in names)
    return keys


def _places(keys: Iterable[bytes]) -> tuple[Ints, Ints]:
    """Return the blocks and the rows in packed keys."""
    places = np.frombuffer(b"".join(keys), _KEY)
    return places["block"].astype(np.int64), places["row"].astype(np.uint32)


def _as_binary(keys: NDArray[Any], counts: Ints | Mask) -> pa.Array:
    """Pack keys into byte strings, so many into each."""
    offsets = starts_of(counts.astype(np.int64)) * _KEY.itemsize
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(keys.tobytes())]
    return pa.Array.from_buffers(pa.large_binary(), len(counts), buffers)


def _distinct(links: pa.Table, names: list[str]) -> pa.Table:
    return links.select(names).group_by(names, use_threads=False).aggregate([]) if len(links) else pa.table({})


def _finder(documents: pa.Table) -> Callable[[pa.Table], Mask]:
    """Return a test of which links have their leader in a table whose first two columns are a block and a row."""
    if not len(documents):
        return lambda links: np.zeros(len(links), bool)
    blocks, rows = (column(documents, name) for name in documents.column_names[:2])
    distinct, which = np.unique(blocks, return_inverse=True)
    known = np.sort(which << 32 | rows)

    def is_among(links: pa.Table) -> Mask:
        at = np.minimum(np.searchsorted(distinct, column(links, "leader_block")), len(distinct) - 1)
        wanted = at << 32 | column(links, "leader_row")
        is_known = known.take(np.searchsorted(known, wanted), mode="clip") == wanted
        return np.asarray(is_known & (distinct[at] == column(links, "leader_block")))

    return is_among
