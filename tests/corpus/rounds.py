"""A corpus step's rounds, run in memory through the real exchange."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from beam_tok.blocks import PARTS, ROW, Block, BlockKey
from beam_tok.chat.parts import joined
from beam_tok.config.settings import DedupConfig
from beam_tok.corpus.dedup import Dedup, copies_report
from beam_tok.corpus.exchange import Exchange


def by_key(parts):
    groups = defaultdict(list)
    for key, part in parts:
        groups[key].append(part)
    return groups


def delivered(exchange, parts):
    """Each receiver's parts."""
    if exchange.needs_relays(exchange.senders):
        parts = [part for group in by_key(parts).items() for part in exchange.relay(*group)]
    return by_key(parts)


@dataclass
class Notes:
    sources: list
    tables: dict = field(default_factory=dict)

    def write(self, kind, block, table):
        self.tables[kind, block] = table

    def read(self, kind, block):
        return self.tables[kind, block]

    def source_of(self, block):
        return self.sources[block]


@dataclass
class Deduped:
    dropped: dict  # a text's number -> its reason, and the number of the text that was kept
    copies: object
    most_rows: dict  # that one receiver got, by round


def dedup(texts, *, block_size=10**9, sources=None, **settings):
    """`texts` may be conversations or pairs. `sources` names each block's source."""
    starts = range(0, len(texts), block_size)
    notes = Notes(sources or ["data"] * len(starts))
    step, blocks = Dedup(DedupConfig(**settings), len(starts), True, notes), []
    for number, start in enumerate(starts):
        given = texts[start : start + block_size]
        own = pa.array([each if isinstance(each, str) else joined(each) for each in given], pa.large_string())
        ids = pa.array(np.arange(start, start + len(own))).cast(pa.large_string())
        table = pa.table({"id": ids, "text": own, ROW: 3 * np.arange(len(own))})  # filters leave gaps between rows
        if not isinstance(given[0], str):
            table = table.append_column(PARTS, pa.array([each.to_json() for each in given], pa.large_string()))
        blocks.append(Block(BlockKey(notes.sources[number], number, 0), table))
        notes.write("sketch", number, step.sketch(blocks[-1]))
    mails = [mail for number in range(len(blocks)) for mail in step.announce(number, notes.read("sketch", number))]

    def received(receivers):
        exchange = Exchange(len(blocks), receivers, None)
        groups = delivered(exchange, [part for mail in mails for part in exchange.send(mail)])
        return [list(exchange.receive(parts[::-1])) for parts in groups.values()]

    most_rows = {}
    for each in step.rounds:
        groups = received(each.receivers)
        most_rows[each.name] = max(sum(map(len, tables)) for tables in groups)
        mails = [mail for tables in groups for mail in each.run(iter(tables))]
    totals = sum(map(step.summarize, received(step.summary_receivers)), Counter())
    assert totals["blocks",] == len(blocks)
    dropped = {}
    for number, block in enumerate(blocks):
        outcome = step.apply(block, notes.read("verdict", number))
        keepers = outcome.details.to_pylist()
        for reason, mask in outcome.drops.items():
            for row in np.flatnonzero(mask).tolist():
                dropped.setdefault(starts[number] + row, (reason, int(keepers[row])))
    return Deduped(dropped, copies_report(totals), most_rows)
