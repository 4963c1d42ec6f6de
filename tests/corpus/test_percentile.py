import math
import random
from collections import defaultdict
from fractions import Fraction

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_tok.corpus.percentile import Percentile
from beam_tok.curation.step import field_column
from tests.corpus.rounds import blocks_of, decided


def ranked(values, groups=None, texts=None, block_size=50, seed=0, **settings):
    """Each document's reason to be dropped or None, and its rank."""
    columns = {field_column("score", "float"): pa.array(values, pa.float64())}
    columns[field_column("kind")] = pa.array(groups or [None] * len(values), pa.large_string())
    blocks = blocks_of(texts or ["text"] * len(values), block_size, **columns)
    step = Percentile(column="score", per=groups and "kind", **settings)
    corpus, reasons, ranks = decided(step, blocks, seed=seed), [], []
    for block in blocks:
        outcome = step.apply(block, corpus)
        reasons += [next((r for r, marks in outcome.drops.items() if marks[n]), None) for n in range(len(block))]
        ranks += outcome.columns["rank"].to_pylist() if outcome.columns else [None] * len(block)
    return reasons, ranks


@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**32),
    block_size=st.sampled_from([3, 20, 1000]),
    share=st.sampled_from(["0.1", "0.25", "0.7", "1"]),
    weigh_by=st.sampled_from(["documents", "bytes"]),
)
def test_each_group_keeps_exactly_its_top_share_whatever_the_blocks(seed, block_size, share, weigh_by):
    rng, count = random.Random(seed), 150
    values = [rng.choice([rng.gauss(0, 1), rng.randint(-1, 1), -0.0, -math.inf, None, math.nan]) for _ in range(count)]
    groups = rng.choices(["a", "b", "", None, *map(str, range(9))], [30, 10, 3, 3, *[1] * 9], k=count)
    texts = ["é" * rng.randint(1, 30) for _ in range(count)]
    given = {"keep_top": float(share), "weigh_by": weigh_by}
    reasons, ranks = ranked(values, groups, texts, block_size, into="rank", **given)
    assert (reasons, ranks) == ranked(values, groups, texts, 7, into="rank", **given)
    assert reasons == ranked(values, groups, texts, block_size, **given)[0]
    members = defaultdict(list)
    for n, value in enumerate(values):
        if value is None or math.isnan(value):
            assert reasons[n] == "percentile_without_score"
        else:
            members[groups[n]].append(n)
    for own in members.values():
        weights = {n: len(texts[n].encode()) if weigh_by == "bytes" else 1 for n in own}
        below, total = 0, sum(weights.values())
        for n in sorted(own, key=lambda n: (values[n], ranks[n])):
            assert ranks[n] == below / total
            below += weights[n]
            assert reasons[n] == (None if total - below < Fraction(share) * total else "percentile_score")


@pytest.mark.parametrize(("count", "share", "kept"), [(30, 0.1, 3), (100, 0.07, 7), (1000, 0.1, 100), (3, 0.1, 1)])
def test_a_share_is_rounded_up_to_whole_documents_and_no_further(count, share, kept):
    assert ranked(list(range(count)), keep_top=share)[0] == ["percentile_score"] * (count - kept) + [None] * kept


def test_ties_are_decided_by_the_seed_and_not_by_the_order():
    first, again, other = (ranked([1.0] * 400, keep_top=0.5, seed=seed)[0] for seed in (0, 0, 1))
    assert first == again != other and first.count(None) == other.count(None) == 200
    assert 70 < first[:200].count(None) < 130


def test_a_corpus_without_any_value_is_dropped_and_counted():
    assert ranked([None] * 5, block_size=2, keep_top=0.5)[0] == ["percentile_without_score"] * 5
