"""What near dedup and the shuffle would move for a plan too large to run.

Blocks, bands and receivers are the product's own. The rest is arithmetic on the assumptions below, and on these: each
near copy shares all its bands with one kept document, and keys and kept documents are spread evenly.
"""

import math
import time
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from beam_tok.blocks import smallest_id_type
from beam_tok.corpus.dedup import Dedup, bytes_for_a_document
from beam_tok.corpus.dedup.links import EXACT, OWN_ID, OWN_SIGNATURE
from beam_tok.corpus.dedup.minhash import SIGNATURE_BYTES, Bands
from beam_tok.corpus.dedup.rounds import _KEY_BYTES, _KEYS_IN_MAIL
from beam_tok.corpus.exchange import _RELAY_BYTES, Exchange
from beam_tok.corpus.step import Kind
from beam_tok.plan.model import Plan
from benchmarks.bench import Result

DOCUMENT_BYTES, NEAR_COPIES, BYTES_IN_TOKEN = 4400, 0.3, 4.4
_NEWS_BYTES, _LABEL_BYTES = 32, 100  # a row that names a leader; a shuffled document beside its ids
_TIMED_BLOCKS = 10


class _Traffic(NamedTuple):
    receivers: int
    mails: int
    rows: float
    row_bytes: float


def _reached(rows: float, receivers: float) -> float:
    """How many receivers get something, if rows go to them at random."""
    return receivers * -math.expm1(-rows / receivers)


def _parts(blocks: int, traffic: _Traffic) -> float:
    receivers, mails, rows, row_bytes = traffic
    if not Exchange.needs_relays(blocks):
        return mails * _reached(rows / mails, receivers)
    side = math.isqrt(blocks)
    columns = min(side, receivers)
    lots = side * columns * math.ceil(rows * row_bytes / (side * columns) / _RELAY_BYTES)
    return mails * _reached(rows / mails, columns) + lots * _reached(rows / lots, receivers / columns)


class _SyntheticLinks:
    """Notes for Settle, with links to kept documents in so many earlier blocks. Verdicts are thrown away."""

    def __init__(self, documents: int, leader_blocks: int) -> None:
        rng, count = np.random.default_rng(0), round(documents * NEAR_COPIES)
        self.links = pa.table(
            {
                "row": np.sort(rng.choice(documents, count, replace=False)).astype(np.uint32),
                "leader_block": rng.integers(leader_blocks, size=count),
                "leader_row": rng.integers(documents, size=count, dtype=np.uint32),
                OWN_SIGNATURE: pa.repeat(pa.scalar(bytes(SIGNATURE_BYTES), pa.large_binary()), count),
                OWN_ID: pa.nulls(count),
                EXACT: np.zeros(count, bool),
            }
        )

    def read(self, kind: Kind, block: int) -> pa.Table:
        return self.links

    def write(self, kind: Kind, block: int, table: pa.Table) -> None:
        assert len(table) == len(self.links)

    def source_of(self, block: int) -> str:
        return "data"


def _links_a_second(step: Dedup, notes: _SyntheticLinks) -> float:
    """Of the real round, without storage and without sending its mail."""
    settle = Dedup(step.settings, step.blocks, step.names_keepers, notes).rounds[-1]
    blocks = pa.table({"block": step.blocks + np.arange(_TIMED_BLOCKS), "has_links": [True] * _TIMED_BLOCKS})
    started = time.perf_counter()
    list(settle.run([blocks]))
    return _TIMED_BLOCKS * len(notes.links) / (time.perf_counter() - started)


def _traffic(plan: Plan, step: Dedup, bands: int, mix_tokens: int) -> dict[str, _Traffic]:
    assert plan.tokenizer
    blocks, documents = plan.blocks, plan.size / DOCUMENT_BYTES
    to = {each.name: each.receivers for each in step.rounds}
    keys, copies, text = documents * (1 + bands), documents * NEAR_COPIES, mix_tokens * BYTES_IN_TOKEN
    ids = DOCUMENT_BYTES / BYTES_IN_TOKEN * np.dtype(smallest_id_type(plan.tokenizer.vocab_size)).itemsize
    buckets = math.ceil(text / max(source.block_size for source in plan.sources.values()))
    return {
        "FindLeaders": _Traffic(to["FindLeaders"], blocks * math.ceil(keys / blocks / _KEYS_IN_MAIL), keys, _KEY_BYTES),
        "DescribeLeaders": _Traffic(to["DescribeLeaders"], to["FindLeaders"], copies * bands, _NEWS_BYTES),
        "Link": _Traffic(to["Link"], blocks, copies, _NEWS_BYTES + SIGNATURE_BYTES),
        "Settle": _Traffic(to["Settle"], blocks, blocks, 9),
        "summary": _Traffic(step.summary_receivers, blocks, copies, _NEWS_BYTES),
        "shuffle": _Traffic(buckets, blocks, text / DOCUMENT_BYTES, ids + _LABEL_BYTES),
    }


def figures(plan: Plan, mix_tokens: int) -> Result:
    settings, blocks, documents = plan.config.deduplication, plan.blocks, round(plan.size / DOCUMENT_BYTES)
    assert settings
    far, near = (_SyntheticLinks(documents // blocks, leaders) for leaders in (blocks, 100))
    step, bands = Dedup(settings, blocks, False, far), Bands.for_threshold(settings.similarity).number
    result: Result = {
        "assumed": f"{DOCUMENT_BYTES:,} B a document, {NEAR_COPIES:.0%} near copies, {BYTES_IN_TOKEN} B a token",
        "blocks": blocks,
        "documents": documents,
        "sketches, TB": round(documents * bytes_for_a_document(settings)[0] / 1e12, 1),
    }
    for name, traffic in _traffic(plan, step, bands, mix_tokens).items():
        each = traffic.rows * traffic.row_bytes / traffic.receivers / 1e6
        result[name] = f"{_parts(blocks, traffic) / 1e6:,.1f} M parts; {traffic.receivers:,} receivers of {each:.1f} MB"
    links = documents * NEAR_COPIES
    result |= {
        "a key in every block, MB": round(blocks * _KEY_BYTES / 1e6, 1),
        "its leader, MB for each such page": round(blocks * (1 + bands) * _NEWS_BYTES / 1e6, 1),
        "Settle reads, GB": round(links * far.links.nbytes / len(far.links) / 1e9),
        "Settle holds, GB": round(documents / 8 / 1e9, 1),
    }
    for name, notes in (("any block", far), ("100 blocks", near)):
        rate = _links_a_second(step, notes)
        result[f"Settle, leaders in {name}"] = f"{rate:,.0f} links a second, {links / rate / 3600:.1f} hours"
    return result
