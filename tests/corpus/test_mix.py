"""The split, the mix and `repeat` on documents with made-up tokens, through the real operations and without Beam."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_tok import ConfigError, RunError
from beam_tok.block import COPIES, EARLIER, REPEATS, SIZE, VALIDATION, Tokens
from beam_tok.config import load_config
from beam_tok.corpus import mix, shares, shuffle
from beam_tok.corpus.step import Corpus, decide_in_memory
from beam_tok.corpus.survey import HELD_OUT, TRAINED, each_copy
from beam_tok.curation.step import field_column
from beam_tok.pipeline.steps import list_steps
from beam_tok.storage.store import Store
from tests.corpus.rounds import InMemory, blocks_of


def mixed(lengths, values=None, *, block_size=10**9, names=None, sources=({"name": "data"},), columns=None, **config):
    """Run the last steps on documents of these lengths. `names` has each block's source."""
    config = load_config({"sources": [{"path": "unread", **source} for source in sources], **config})
    own = {field_column(config.mix.by): pa.array(values, pa.large_string())} if values else {}
    texts = [str(n) for n in range(len(lengths))]
    blocks = blocks_of(texts, block_size, names, **{SIZE: lengths}, **own, **columns or {})
    facts = SimpleNamespace(holds_windows=False, block_size=10**6)
    plan = SimpleNamespace(
        config=config,
        sources={source.name: facts for source in config.sources},
        number_of=lambda key: key.unit,
        origin_of=lambda key: key.unit,
        key_of=lambda number: blocks[number].key,
    )
    tokenizing = SimpleNamespace(measure=lambda b: (b.values(SIZE), b.values(SIZE), np.zeros(len(b), np.int64)))
    corpora = {}
    for step, _, name in list_steps(config):
        if not step.curates:
            stores = map(Store(InMemory()).below, ("sketches", "scratch", "results"))
            corpus = corpora[name] = Corpus(plan, len(blocks), *stores, corpora.get, tokenizing)
            if step.needs_pass:
                decide_in_memory(step, corpus, blocks)
            for number, block in enumerate(blocks):
                for column, made in step.apply(block, corpus).columns.items():
                    blocks[number] = blocks[number].with_column(column, made)
    copies, held_out = (np.concatenate([block.values(name) for block in blocks]) for name in (COPIES, VALIDATION))
    tokens = Counter()
    for value, number in zip(values or [None] * len(lengths), copies * ~held_out * lengths, strict=True):
        tokens[value] += int(number)
    report = shares.by_value(config, corpora["mix"].load("shares", mix._Shares).by_source)
    assert sum(group.size for group in shuffle.planned_buckets(corpora["shuffle"]).groups) == copies @ lengths
    return SimpleNamespace(copies=copies, held_out=held_out, tokens=+tokens, values=report and report.values)


documents = st.lists(
    st.tuples(st.integers(1, 50), st.sampled_from(["a", "a", "b", "c", None]), st.integers(1, 4)), min_size=1
)


@settings(max_examples=25)
@given(documents, st.floats(0, 1), st.integers(50, 5000), st.integers(10, 60))
def test_shares_follow_alpha_and_copies_follow_repeat(documents, alpha, budget, block_size):
    lengths, values, repeats = map(list, zip(*documents, strict=True))
    config = {
        "mix": {"by": "topic", "alpha": alpha, "tokens": budget, "max_epochs": 10_000},
        "columns": {REPEATS: repeats},
    }
    result = mixed(lengths, values, block_size=block_size, **config)
    has = Counter()
    for length, value, times in documents:
        has[value] += length * times
    for value, tokens in has.items():
        wanted = budget * tokens**alpha / sum(other**alpha for other in has.values())
        assert abs(result.tokens[value] - wanted) <= max(lengths) + 1
        assert result.values[value or "(no value)"].tokens_reached == result.tokens[value]
        # Every document of a value is read equally often, to within one copy.
        epochs = [
            (n / times, 1 / times) for n, (_, own, times) in zip(result.copies, documents, strict=True) if own == value
        ]
        assert max(n - step for n, step in epochs) <= min(n + step for n, step in epochs) + 1e-9
    assert abs(result.tokens.total() - budget) <= max(lengths) / 2 + len(has)
    assert np.array_equal(mixed(lengths, values, **config).copies, result.copies)


def test_many_small_values_still_add_up_to_the_budget():
    result = mixed([100] * 600, [str(n // 2) for n in range(600)], mix={"by": "site", "alpha": 0, "tokens": 9000})
    assert result.tokens.total() == 9000


def test_weights_take_any_spelling_of_a_language_and_the_narrowest_name():
    values = ["deu_Latn", "de", "zh-Hant", "cmn_Hani", "fr", None] * 100
    result = mixed([10] * 600, values, mix={"by": "language", "weights": {"German": 2, "zh": 1}})
    assert {name: (value.tokens_available, value.tokens_reached) for name, value in result.values.items()} == {
        "German": (2000, 2000),
        "zh": (2000, 1000),
        "(no value)": (1000, 0),
        "(no weight)": (1000, 0),
    }
    assert set(result.tokens) == {"deu_Latn", "de", "zh-Hant", "cmn_Hani"}
    result = mixed([10] * 600, values, mix={"by": "language", "weights": {"zh": 1, "zh-Hant": 0, "*": 4}})
    assert result.tokens == dict.fromkeys(["deu_Latn", "de", "cmn_Hani", "fr", None], 1000)


def test_the_sources_weights_come_first_and_a_source_without_values_is_not_divided():
    sources = [{"name": "web", "weight": 3}, {"name": "code", "weight": 1}]
    config = {"sources": sources, "names": ["web", "code"], "block_size": 200}
    values = ["a", "b"] * 100 + [None] * 200
    result = mixed([10] * 400, values, mix={"by": "topic", "weights": {"a": 2, "b": 1}, "tokens": 1200}, **config)
    assert result.tokens == {"a": 600, "b": 300, None: 300}
    with pytest.raises(RunError, match='Source "code" has a weight, but no topic that has one'):
        mixed([10] * 400, values[:200] + ["c"] * 200, mix={"by": "topic", "weights": {"a": 1}}, **config)


def test_without_their_weights_sources_give_to_a_value_by_size():
    config = {"sources": [{"name": "x"}, {"name": "y"}], "names": ["x", "y"], "block_size": 100}
    result = mixed([10] * 200, ["a"] * 120 + ["b"] * 80, mix={"by": "topic", "alpha": 0, "tokens": 1200}, **config)
    assert [int(result.copies[rows].sum()) for rows in (slice(100), slice(100, 120), slice(120, 200))] == [50, 10, 60]


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"weights": {"sience": 1}}, r'"sience", but no document .* Did you mean "science"\? .* include art, science'),
        (
            {"alpha": 0, "tokens": 100},
            'topic "art" .* share is 50 tokens, and it has 10. .* max_epochs: 5, .* to 20 or',
        ),
    ],
)
def test_a_share_that_cant_be_filled_stops_with_the_figures(settings, error):
    with pytest.raises(RunError, match=error):
        mixed([10] * 5, ["science"] * 4 + ["art"], mix={"by": "topic", **settings})


def test_too_many_values_are_refused_unless_weights_group_them(monkeypatch):
    monkeypatch.setattr(shares, "MOST_PARTS", 20)
    urls = [str(n) for n in range(30)]
    for block_size in (10, 30):
        with pytest.raises(RunError, match='"url" has over 20 values'):
            mixed([1] * 30, urls, mix={"by": "url"}, block_size=block_size)
    assert mixed([1] * 30, urls, mix={"by": "url", "weights": {0: 1, "*": 5}}).tokens.total() == 6


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"alpha": 0.3}, "need by"),
        ({"by": "a", "alpha": 0, "weights": {"x": 1}}, "both alpha and weights"),
        ({"by": "a", "weights": {"x": 0}}, "all its weights are 0"),
        (
            {"by": "language", "weights": {"de": 1, "zh": 1, "zh-Hans": 1, "German": 2}},
            '"de" and "German" mean the same',
        ),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, error):
    with pytest.raises(ConfigError, match=error):
        load_config({"mix": settings})


@settings(max_examples=10)
@given(st.integers(0, 99), st.sampled_from([{"fraction": 0.3}, {"tokens": 150}]))
def test_validation_has_no_copies_and_respects_the_earlier_phase(seed, validation):
    rng = np.random.default_rng(seed)
    earlier, repeats = rng.choice([0, 0, TRAINED, HELD_OUT, TRAINED | HELD_OUT], 100), rng.integers(1, 5, 100)
    result = mixed([10] * 100, mix={}, validation=validation, seed=seed, columns={EARLIER: earlier, REPEATS: repeats})
    assert np.array_equal(result.copies, np.where(result.held_out, 1, repeats * (earlier == 0)))
    assert not (earlier[result.held_out] & TRAINED).any()
    assert result.held_out.sum() == 15 or "fraction" in validation


@settings(max_examples=30)
@given(st.lists(st.integers(0, 9), max_size=9), st.integers(1, 20))
def test_copies_are_listed_in_parts_of_a_limited_size(counts, most):
    parts = list(each_copy(np.array(counts, np.int64), most))
    assert all(len(rows) <= most for rows, _ in parts)
    listed = [pair for part in parts for pair in zip(*(each.tolist() for each in part), strict=True)]
    assert listed == [(row, number) for row, count in enumerate(counts) for number in range(count)]


@pytest.mark.parametrize("shuffled", [False, True])
def test_many_copies_are_sent_in_small_tables_and_fill_the_buckets_evenly(monkeypatch, shuffled):
    monkeypatch.setattr(shuffle, "_BATCH_BYTES", 50_000)
    monkeypatch.setattr(shuffle, "COPIES_AT_ONCE", 3000)
    copies = [1, 9999, 0]
    (block,) = blocks_of(["a", "b", "c"], **{COPIES: copies, REPEATS: copies, SIZE: [9] * 3, VALIDATION: [False] * 3})
    block = block.without("text").with_tokens(Tokens.join([np.arange(100)] * 3))
    (group,) = shuffle.plan_groups({(block.key, False): (90_000, 0)}, {"data": 9000}, shuffled)
    tables = list(shuffle.scatter(block, 0, [group], 0, 100))
    assert max(table.nbytes for table in tables) < 60_000
    sent = pa.concat_tables(tables)
    assert Counter(sent["id"].to_pylist()) == {"0": 1, "1": 9999}
    assert np.abs(np.bincount(sent[shuffle.BUCKET]) - 1000).max() <= 4
