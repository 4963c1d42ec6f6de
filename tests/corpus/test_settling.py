"""Near dedup's open documents are settled in many tasks, with the verdicts that one task would give."""

import random
from collections import Counter

import numpy as np
import pytest

from beam_tok.corpus.dedup import components, settling
from beam_tok.corpus.dedup.components import Components, edges, nodes_of
from beam_tok.corpus.operations import Map, run_in_memory
from beam_tok.storage.store import Store
from tests.corpus.rounds import InMemory, dedup
from tests.corpus.test_dedup import LATIN, edited, joined, one_by_one


def groups_of(pairs, tasks, rng):
    """Return the group of each node of a graph, whose nodes are numbered from 0."""
    count = pairs.max() + 1
    owners = rng.integers(tasks, size=count)
    nodes = nodes_of(rng.integers(2**64, size=count, dtype=np.uint64), owners)
    graph, groups = Components(Store(InMemory()), tasks), np.zeros(count, np.int64)
    run_in_memory([Map("Send", lambda own: [edges(*nodes[own.T])]), *graph.operations()], np.array_split(pairs, 3))
    for task in range(tasks):
        groups[owners == task] = graph.groups(task)(nodes[owners == task])
    return groups


@pytest.mark.parametrize("tasks", [2, 5, 33])
def test_chains_stars_and_small_families_each_get_one_group(tasks, monkeypatch):
    monkeypatch.setattr(components, "BATCH_BYTES", 16_000)  # so that edges go to the disk, and come in batches
    rng = np.random.default_rng(tasks)
    chain, star = [(n, n + 1) for n in range(2999)], [(3000, n) for n in range(3001, 6000)]
    families = [(n, n - rng.integers(1, n % 10 + 1)) for n in range(6000, 8000) if n % 10]
    groups = groups_of(np.array([*chain, *star, *families]), tasks, rng)
    assert len(set(groups[:3000])) == len(set(groups[3000:6000])) == 1
    by_family = groups[6000:].reshape(-1, 10)
    assert (by_family == by_family[:, :1]).all() and len(set(by_family[:, 0])) >= 195


@pytest.mark.parametrize(("block_size", "blocks_for_a_task"), [(1000, 16), (50, 3), (40, 1)])
def test_chains_and_families_get_the_rules_verdicts_in_any_number_of_tasks(block_size, blocks_for_a_task, monkeypatch):
    monkeypatch.setattr(settling, "BLOCKS_FOR_A_TASK", blocks_for_a_task)
    monkeypatch.setattr(settling, "_CACHE_KIB", 16)
    rng = random.Random(block_size)
    families = [[rng.choices(LATIN, k=120)] for _ in range(12)]
    texts = [family[0] for family in families]
    for family in rng.choices(families, [8, *[1] * 11], k=380):
        family.append(edited(rng.choice(family[-3:]), rng.choice([0, 1, 1, 2]), rng))
        texts.append(family[-1])
    result = dedup(joined(texts), block_size=block_size)
    assert result.dropped == one_by_one(joined(texts))
    assert min(Counter(reason for reason, _ in result.dropped.values()).values()) > 50
    assert result.most_rows["SettleOpen"] > 50


def test_open_documents_are_spread_over_the_tasks(monkeypatch):
    monkeypatch.setattr(settling, "BLOCKS_FOR_A_TASK", 2)
    rng = random.Random(1)
    versions = [[rng.choices(LATIN, k=100) for _ in range(200)]]
    for _ in range(4):
        versions.append([edited(words, 1, rng) for words in versions[-1]])
    texts = joined(words for version in versions for words in version)
    alone, spread = dedup(texts), dedup(texts, block_size=100)
    assert spread.dropped == alone.dropped
    assert 0 < spread.most_rows["SettleOpen"] < alone.most_rows["SettleOpen"] / 3
