"""Turning links into verdicts: a document is dropped if it is linked to a kept one. Chains are never followed."""

from array import array
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_tok.arrays import Ints, Mask
from beam_tok.corpus.dedup.links import EXACT, OWN_ID, OWN_SIGNATURE
from beam_tok.corpus.dedup.minhash import Bands, are_close
from beam_tok.corpus.dedup.sorting import column, starts_of_runs

_OWN = (OWN_SIGNATURE, OWN_ID)


class _Heir(NamedTuple):
    leader_block: int
    leader_row: int
    signature: bytes
    id: str | None


class Settler:
    """Decides on the blocks that have links, which it must be given in order.

    A dropped leader would hide its followers from each other. So the first of them that stays becomes its heir, and the
    later ones are compared with that.
    """

    def __init__(self, bands: Bands) -> None:
        self._bands = bands
        # A bit for each row, block after block, so that leaders in any number of blocks are looked up at once.
        self._bits, self._blocks, self._starts = bytearray(1), array("q", [-1]), array("q", [0, 1])
        self._heirs: dict[tuple[int, int], _Heir] = {}

    def settle(self, block: int, links: pa.Table) -> pa.Table:
        """Return, for each document that is dropped, its first link to a kept leader, or else one to an heir."""
        rows, blocks, leaders = (column(links, name) for name in ("row", "leader_block", "leader_row"))
        is_own, has_links = blocks == block, np.zeros(int(rows.max()) + 1, bool)
        has_links[rows] = True
        stays = ~self._were_dropped(blocks, leaders)
        stays[is_own] = ~has_links[leaders[is_own]]
        dropped = np.zeros(len(has_links), bool)
        dropped[rows[stays]] = True  # that settles most documents, and only the rest are taken one by one
        to_heirs = self._settle_rest(block, links.filter(~dropped[rows]), dropped)
        stays[is_own] = ~dropped[leaders[is_own]]
        self._bits += np.packbits(dropped, bitorder="little").tobytes()
        self._blocks.append(block)
        self._starts.append(len(self._bits))
        chosen = links.take(np.flatnonzero(stays)[starts_of_runs(rows[stays])]).drop_columns([EXACT, *_OWN])
        verdict = pa.concat_tables([chosen, pa.Table.from_pylist(to_heirs, chosen.schema)]).sort_by("row")
        return verdict.append_column(EXACT, pa.array(np.isin(column(verdict, "row"), rows[column(links, EXACT)])))

    def _settle_rest(self, block: int, links: pa.Table, dropped: Mask) -> list[dict[str, Any]]:
        """Decide on the documents whose earlier leaders were all dropped, and return the links that lead to heirs."""
        to_heirs = []
        names = ("row", "leader_block", "leader_row", *_OWN)
        for row, group in groupby(zip(*(links[name].to_pylist() for name in names), strict=True), itemgetter(0)):
            own = list(group)
            leaders, me = [link[1:3] for link in own], _Heir(block, row, *own[0][3:])
            if any(other == block and not dropped[leader] for other, leader in leaders):
                dropped[row] = True
            elif close := [heir for heir in map(self._heirs.get, leaders) if heir and self._agree(heir, me)]:
                dropped[row] = True
                to_heirs.append({"row": row, **min(close)._asdict()})
            else:
                self._heirs |= {leader: me for leader in leaders if leader not in self._heirs}
        return to_heirs

    def _agree(self, one: _Heir, other: _Heir) -> bool:
        return are_close(one.signature, other.signature, self._bands)

    def _were_dropped(self, blocks: Ints, rows: Ints) -> Mask:
        known, starts = np.frombuffer(self._blocks, np.int64), np.frombuffer(self._starts, np.int64)
        which = np.searchsorted(known, blocks, side="right") - 1
        at = starts[which] + (rows >> 3)
        bits = np.frombuffer(self._bits, np.uint8).take(at, mode="clip") >> (rows & 7) & 1
        return np.asarray((known[which] == blocks) & (at < starts[which + 1]) & (bits == 1))
