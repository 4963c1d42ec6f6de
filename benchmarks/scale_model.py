"""What near dedup and the shuffle would move for a plan too large to run.

Blocks, bands and receivers are the product's own. The rest is arithmetic on the assumptions below, and on these: each
near copy shares all its bands with one kept document, keys and kept documents are spread evenly, and an open document
(see `settling`) has three leaders.
"""

import math
import time
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_tok.block import smallest_id_type
from beam_tok.corpus.dedup.components import BUCKETS
from beam_tok.corpus.dedup.links import EXACT, OWN_ID, OWN_SIGNATURE
from beam_tok.corpus.dedup.minhash import SIGNATURE_BYTES, Bands, warm_minhash
from beam_tok.corpus.dedup.rounds import KEY_BYTES, KEYS_AT_ONCE
from beam_tok.corpus.dedup.settling import Settling, divide, settle_in_order
from beam_tok.corpus.dedup.step import Dedup
from beam_tok.corpus.exchange import MOST_DIRECT_SENDERS, Exchange
from beam_tok.corpus.operations import Shuffle
from beam_tok.corpus.step import Corpus, Volume
from beam_tok.pipeline.plan.model import Plan
from benchmarks.bench import Result

DOCUMENT_BYTES, NEAR_COPIES, BYTES_IN_TOKEN = 4400, 0.3, 4.4
_LEADER_BYTES, _LABEL_BYTES = 32, 100  # a row that names a leader; a shuffled document beside its ids
OPEN = 0.05  # of the near copies. Among licences and the starts of C headers, it was 1.7%
_LEADERS_OF_OPEN, _ASK_BYTES, _EDGE_BYTES, _OPEN_BYTES = 3, 20, 20, 350
_TIMED_DOCUMENTS = 50_000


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
    if min(blocks, receivers) <= MOST_DIRECT_SENDERS:
        return tables * _reached(rows / tables, receivers)
    side = math.isqrt(blocks)
    columns = min(side, receivers)
    batch_bytes = Exchange(blocks, int(receivers), None).relay_bytes
    batches = side * columns * math.ceil(rows * row_bytes / (side * columns) / batch_bytes)
    return tables * _reached(rows / tables, columns) + batches * _reached(rows / batches, receivers / columns)


def _open_a_second(bands: Bands) -> float:
    """Time the real SettleOpen on a chain, in which each document is linked to the one before it."""
    rows, signatures = np.arange(_TIMED_DOCUMENTS + 1, dtype=np.uint32), np.random.default_rng(0)
    links = {
        **dict.fromkeys(("block", "leader_block"), np.zeros(_TIMED_DOCUMENTS, np.int64)),
        "row": rows[1:],
        "leader_row": rows[:-1],
        OWN_SIGNATURE: pa.array([signatures.bytes(SIGNATURE_BYTES) for _ in rows[1:]], pa.large_binary()),
        OWN_ID: pa.nulls(_TIMED_DOCUMENTS),
        EXACT: np.zeros(_TIMED_DOCUMENTS, bool),
    }
    _, undecided = divide(pa.table(links), np.ones(_TIMED_DOCUMENTS, bool))
    warm_minhash()
    started = time.process_time()
    drops = settle_in_order([undecided.append_column("group", pa.array(rows[1:] * 0))], bands, with_ids=False)
    assert sum(map(len, drops)) == _TIMED_DOCUMENTS // 2
    return _TIMED_DOCUMENTS / (time.process_time() - started)


def _traffic(plan: Plan, to: dict[str, Any], bands: int, mix_tokens: int) -> dict[str, _Traffic]:
    assert plan.tokenizer
    blocks, documents = plan.blocks, plan.size / DOCUMENT_BYTES
    keys, copies, text = documents * (1 + bands), documents * NEAR_COPIES, mix_tokens * BYTES_IN_TOKEN
    ids = DOCUMENT_BYTES / BYTES_IN_TOKEN * np.dtype(smallest_id_type(plan.tokenizer.vocab_size)).itemsize
    buckets = math.ceil(text / max(source.block_size for source in plan.sources.values()))
    tasks, edges = to["SettleOpen"], 2 * copies * OPEN * _LEADERS_OF_OPEN
    return {
        "FindLeaders": _Traffic(to["FindLeaders"], blocks * math.ceil(keys / blocks / KEYS_AT_ONCE), keys, KEY_BYTES),
        "DescribeLeaders": _Traffic(to["DescribeLeaders"], to["FindLeaders"], copies * bands, _LEADER_BYTES),
        "Link": _Traffic(to["Link"], blocks, copies, _LEADER_BYTES + SIGNATURE_BYTES),
        "CheckLeaders": _Traffic(to["CheckLeaders"], blocks, copies, _ASK_BYTES),
        "SettleMost": _Traffic(to["SettleMost"], tasks, copies * OPEN * _LEADERS_OF_OPEN, _ASK_BYTES),
        "each round of grouping": _Traffic(tasks, tasks, edges, _EDGE_BYTES),
        "SettleOpen": _Traffic(tasks, tasks, copies * OPEN, _OPEN_BYTES),
        "StoreVerdicts": _Traffic(to["StoreVerdicts"], blocks, copies, _LEADER_BYTES),
        "CountCopies": _Traffic(to["CountCopies"], blocks, copies, _LEADER_BYTES),
        "shuffle": _Traffic(buckets, blocks, text / DOCUMENT_BYTES, ids + _LABEL_BYTES),
    }


def figures(plan: Plan, corpus: Corpus, mix_tokens: int) -> Result:
    step, blocks, documents = plan.deciding["dedup"], plan.blocks, round(plan.size / DOCUMENT_BYTES)
    assert isinstance(step, Dedup) and step.bands
    receivers = {each.name: each.receivers for each in step.decide(corpus) if isinstance(each, Shuffle)}
    bands = step.bands.number
    result: Result = {
        "assumed": f"{DOCUMENT_BYTES:,} B a document, {NEAR_COPIES:.0%} near copies, {BYTES_IN_TOKEN} B a token",
        "assumed of the near copies": f"{OPEN:.0%} are open",
        "blocks": blocks,
        "documents": documents,
        "sketches, TB": round(step.scratch(Volume(documents, plan.size, 0)).sketches / 1e12, 1),
    }
    for name, traffic in _traffic(plan, receivers, bands, mix_tokens).items():
        each = traffic.rows * traffic.row_bytes / traffic.receivers / 1e6
        result[name] = f"{_parts(blocks, traffic) / 1e6:,.1f} M parts; {traffic.receivers:,} receivers of {each:.1f} MB"
    rate, groups = _open_a_second(step.bands), Settling(corpus, step.bands).components
    return result | {
        "a key in every block, MB": round(blocks * KEY_BYTES / 1e6, 1),
        "its leader, MB for each such page": round(blocks * (1 + bands) * _LEADER_BYTES / 1e6, 1),
        "stored links, TB": round(documents * NEAR_COPIES * (_LEADER_BYTES + SIGNATURE_BYTES) / 1e12, 1),
        "rounds of grouping": 2 * groups.pairs_of_rounds + 1,
        "JoinLabels holds, MB": round(4 * BUCKETS / 1e6),
        "SettleOpen, documents a second": round(rate, -3),
        "SettleOpen, seconds for a task": round(documents * NEAR_COPIES * OPEN / groups.tasks / rate, 1),
        "SettleOpen, minutes for a chain or cluster of 10 million": round(1e7 / rate / 60, 1),
    }
