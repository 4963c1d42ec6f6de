"""What near dedup and the shuffle would move for a plan too large to run.

Blocks, bands and receivers are the product's own. The rest is arithmetic on the assumptions below, and on these: each
near copy shares all its bands with one kept document, and keys and kept documents are spread evenly.
"""

import math
import time
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_tok.block import smallest_id_type
from beam_tok.corpus.dedup.links import EXACT, OWN_ID, OWN_SIGNATURE
from beam_tok.corpus.dedup.minhash import SIGNATURE_BYTES, Bands
from beam_tok.corpus.dedup.rounds import KEY_BYTES, KEYS_AT_ONCE
from beam_tok.corpus.dedup.step import Dedup
from beam_tok.corpus.dedup.verdicts import Settler
from beam_tok.corpus.exchange import MOST_DIRECT_SENDERS, Exchange
from beam_tok.corpus.operations import Shuffle
from beam_tok.corpus.step import Corpus, Volume
from beam_tok.pipeline.plan.model import Plan
from benchmarks.bench import Result

DOCUMENT_BYTES, NEAR_COPIES, BYTES_IN_TOKEN = 4400, 0.3, 4.4
_LEADER_BYTES, _LABEL_BYTES = 32, 100  # a row that names a leader; a shuffled document beside its ids
_TIMED_BLOCKS = 10


class _Traffic(NamedTuple):
    receivers: int
    tables: int
    rows: float
    row_bytes: float


def _reached(rows: float, receivers: float) -> float:
    """How many receivers get something, if rows go to them at random."""
    return receivers * -math.expm1(-rows / receivers)


def _parts(blocks: int, traffic: _Traffic) -> float:
    receivers, tables, rows, row_bytes = traffic
    if blocks <= MOST_DIRECT_SENDERS:
        return tables * _reached(rows / tables, receivers)
    side = math.isqrt(blocks)
    columns = min(side, receivers)
    batch_bytes = Exchange(blocks, int(receivers), None).relay_bytes
    batches = side * columns * math.ceil(rows * row_bytes / (side * columns) / batch_bytes)
    return tables * _reached(rows / tables, columns) + batches * _reached(rows / batches, receivers / columns)


def _synthetic_links(documents: int, leader_blocks: int) -> pa.Table:
    """Return one block's links, to kept documents in so many earlier blocks."""
    rng, count = np.random.default_rng(0), round(documents * NEAR_COPIES)
    return pa.table(
        {
            "row": np.sort(rng.choice(documents, count, replace=False)).astype(np.uint32),
            "leader_block": rng.integers(leader_blocks, size=count),
            "leader_row": rng.integers(documents, size=count, dtype=np.uint32),
            OWN_SIGNATURE: pa.repeat(pa.scalar(bytes(SIGNATURE_BYTES), pa.large_binary()), count),
            OWN_ID: pa.nulls(count),
            EXACT: np.zeros(count, bool),
        }
    )


def _links_a_second(bands: Bands, blocks: int, links: pa.Table) -> float:
    """Time the real Settle, without storage and without sending its verdicts."""
    settler, started = Settler(bands), time.perf_counter()
    for block in range(blocks, blocks + _TIMED_BLOCKS):
        assert len(settler.settle(block, links)) == len(links)
    return _TIMED_BLOCKS * len(links) / (time.perf_counter() - started)


def _traffic(plan: Plan, to: dict[str, Any], bands: int, mix_tokens: int) -> dict[str, _Traffic]:
    assert plan.tokenizer
    blocks, documents = plan.blocks, plan.size / DOCUMENT_BYTES
    keys, copies, text = documents * (1 + bands), documents * NEAR_COPIES, mix_tokens * BYTES_IN_TOKEN
    ids = DOCUMENT_BYTES / BYTES_IN_TOKEN * np.dtype(smallest_id_type(plan.tokenizer.vocab_size)).itemsize
    buckets = math.ceil(text / max(source.block_size for source in plan.sources.values()))
    return {
        "FindLeaders": _Traffic(to["FindLeaders"], blocks * math.ceil(keys / blocks / KEYS_AT_ONCE), keys, KEY_BYTES),
        "DescribeLeaders": _Traffic(to["DescribeLeaders"], to["FindLeaders"], copies * bands, _LEADER_BYTES),
        "Link": _Traffic(to["Link"], blocks, copies, _LEADER_BYTES + SIGNATURE_BYTES),
        "Settle": _Traffic(1, blocks, blocks, 9),
        "StoreVerdicts": _Traffic(to["StoreVerdicts"], blocks, copies, _LEADER_BYTES),
        "CountCopies": _Traffic(to["CountCopies"], blocks, copies, _LEADER_BYTES),
        "shuffle": _Traffic(buckets, blocks, text / DOCUMENT_BYTES, ids + _LABEL_BYTES),
    }


def figures(plan: Plan, corpus: Corpus, mix_tokens: int) -> Result:
    step, blocks, documents = plan.deciding["dedup"], plan.blocks, round(plan.size / DOCUMENT_BYTES)
    assert isinstance(step, Dedup) and step.bands
    far, near = (_synthetic_links(documents // blocks, leaders) for leaders in (blocks, 100))
    receivers = {each.name: each.receivers for each in step.decide(corpus) if isinstance(each, Shuffle)}
    bands = step.bands.number
    result: Result = {
        "assumed": f"{DOCUMENT_BYTES:,} B a document, {NEAR_COPIES:.0%} near copies, {BYTES_IN_TOKEN} B a token",
        "blocks": blocks,
        "documents": documents,
        "sketches, TB": round(step.scratch(Volume(documents, plan.size, 0)).sketches / 1e12, 1),
    }
    for name, traffic in _traffic(plan, receivers, bands, mix_tokens).items():
        each = traffic.rows * traffic.row_bytes / traffic.receivers / 1e6
        result[name] = f"{_parts(blocks, traffic) / 1e6:,.1f} M parts; {traffic.receivers:,} receivers of {each:.1f} MB"
    links = documents * NEAR_COPIES
    result |= {
        "a key in every block, MB": round(blocks * KEY_BYTES / 1e6, 1),
        "its leader, MB for each such page": round(blocks * (1 + bands) * _LEADER_BYTES / 1e6, 1),
        "Settle reads, GB": round(links * far.nbytes / len(far) / 1e9),
        "Settle holds, GB": round(documents / 8 / 1e9, 1),
    }
    for name, sample in (("any block", far), ("100 blocks", near)):
        rate = _links_a_second(step.bands, blocks, sample)
        result[f"Settle, leaders in {name}"] = f"{rate:,.0f} links a second, {links / rate / 3600:.1f} hours"
    return result
