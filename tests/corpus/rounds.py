"""Running a corpus step on texts in this process, through the real operations, exchange and store."""

from collections import Counter
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa

from beam_tok.block import PARTS, PLACE, ROW, Block, BlockKey
from beam_tok.config import Config
from beam_tok.corpus.dedup.step import Dedup
from beam_tok.corpus.operations import Shuffle
from beam_tok.corpus.step import Corpus, decide_in_memory
from beam_tok.curation.step import field_column
from beam_tok.output.manifest import Copies
from beam_tok.storage.store import Store
from beam_tok.tokens.chat.texts import joined


class InMemory(dict):
    """Files for a store."""

    write, read_if_present = dict.__setitem__, dict.get

    def sizes(self, path):
        return {name: len(content) for name, content in self.items() if name.startswith(f"{path}/")}


def blocks_of(texts, block_size=10**9, sources=None, **columns):
    """`texts` may be conversations or pairs. `sources` names each block's source. Ids are the texts' numbers."""
    blocks = []
    for number, start in enumerate(range(0, len(texts), block_size)):
        given = texts[start : start + block_size]
        numbers = np.arange(start, start + len(given))
        table = {
            "id": pa.array(numbers).cast(pa.large_string()),
            "text": pa.array([each if isinstance(each, str) else joined(each) for each in given], pa.large_string()),
            ROW: 3 * np.arange(len(given)),  # filters leave gaps between rows
            PLACE: numbers.astype(np.uint64),
            **{name: pa.array(values).slice(start, len(given)) for name, values in columns.items()},
        }
        if not isinstance(given[0], str):
            table[PARTS] = pa.array([each.to_json() for each in given], pa.large_string())
        blocks.append(Block(BlockKey(sources[number] if sources else "data", number, 0), pa.table(table)))
    return blocks


def decided(step, blocks, **config):
    """Have a step decide on these blocks, and return its view of the run, for `step.apply`."""
    plan = SimpleNamespace(config=Config(**config), number_of=lambda key: key.unit, key_of=lambda n: blocks[n].key)
    plan.sources = {block.key.source: SimpleNamespace(block_size=32 * 10**6) for block in blocks}
    plan.full_block_size, plan.has_short_records = lambda name: 32 * 10**6, True
    store = Store(InMemory())
    corpus = Corpus(plan, len(blocks), *map(store.below, ("sketches", "scratch", "results")), of=None)
    decide_in_memory(step, corpus, blocks)
    return corpus


@dataclass
class Deduped:
    dropped: dict  # a text's number -> its reason, and the number of the text that was kept
    copies: Copies
    most_rows: dict  # that one receiver got, by shuffle
    sizes: dict  # a kept text's number -> its value in the column of count_into


def dedup(texts, *, block_size=10**9, sources=None, fields=None, on_bad_record="fail", **settings):
    """`fields` holds the records' other values, as a list of strings for each name."""
    most_rows = Counter()

    def watched(shuffle):
        def function(receiver, tables):
            tables = list(tables)
            most_rows[shuffle.name] = max(most_rows[shuffle.name], sum(map(len, tables)))
            return shuffle.function(receiver, tables)

        return replace(shuffle, function=function)

    columns = {field_column(name): pa.array(values, pa.large_string()) for name, values in (fields or {}).items()}
    step, blocks, dropped, sizes = Dedup(**settings), blocks_of(texts, block_size, sources, **columns), {}, {}
    watching = SimpleNamespace(
        sketch=step.sketch,
        decide=lambda corpus: [watched(each) if isinstance(each, Shuffle) else each for each in step.decide(corpus)],
    )
    corpus = decided(watching, blocks, save_dropped=True, on_bad_record=on_bad_record)
    for block in blocks:
        outcome = step.apply(block, corpus)
        for reason, mask in outcome.drops.items():
            for row in np.flatnonzero(mask).tolist():
                dropped.setdefault(int(block.array("id")[row].as_py()), (reason, int(outcome.details[row].as_py())))
        for values in outcome.columns.values():
            sizes |= {int(id): n for id, n in zip(block.values("id"), values.to_pylist(), strict=True) if n is not None}
    return Deduped(dropped, corpus.load("copies", Copies), most_rows, sizes)
