import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_tok import ConfigError, RunError
from beam_tok.block import COLUMN_TYPES, REPEATS
from beam_tok.config import load_config
from beam_tok.config.values import Condition
from beam_tok.curation.run_step import Link, run_step
from beam_tok.curation.step import field_column
from beam_tok.curation.steps.where import only_when
from beam_tok.pipeline.steps import curation_steps
from tests.corpus.rounds import blocks_of

FINEWEB_2 = {1: 1, 2: 2, 3: 3, 5: 5, 100: 8, 1000: 1}


def copies(values, *steps, column="size", seed=0, block_size=10**9):
    """Return each document's copies after these `repeat` steps, each of which is its `times` or all its settings."""
    curate = [{"repeat": {"column": column, **(each if "times" in each else {"times": each})}} for each in steps]
    config = load_config({"sources": ["unread"], "curate": curate, "seed": seed})
    steps = [step for step in curation_steps(config, config.sources[0]).values() if step.name == "repeat"]
    (kind,), found = steps[0].reads.values(), np.zeros(len(values), int)
    columns = {field_column(column, kind): pa.array(values, COLUMN_TYPES[kind])}
    for block in blocks_of(["text"] * len(values), block_size, **columns):
        for step in steps:
            block = run_step(block, Link("repeat", only_when(list(map(Condition.parse, step.when)), step.load({}))))
        if len(block):
            found[block.values("id").astype(int)] = block.array(REPEATS).fill_null(1)
    return found.tolist()


def test_a_key_applies_from_its_value_up():
    assert copies([1, 2, 3, 4, 5, 99, 100, 999, 1000, 1e9], FINEWEB_2) == [1, 2, 3, 3, 5, 5, 8, 8, 1, 1]


def test_a_value_that_no_key_reaches_is_written_once_unless_the_others_have_a_count():
    values = [None, float("nan"), -5, -1, 0.5]
    assert copies(values, {0.5: 3, -1: 0}) == [1, 1, 1, 0, 3]
    assert copies(values, {0.5: 3, -1: 2, "*": 0}) == [0, 0, 0, 2, 3]


def test_text_keys_match_whole_values_and_any_spelling_of_a_language():
    assert copies(["high", "low", "higher", None], {"high": 3, "low": 0}) == [3, 0, 1, 1]
    times = {"German": 2, "zh": 3, "zh-Hant": 4, "*": 0}
    assert copies(["deu_Latn", "cmn_Hani", "zh-TW", "en", None], times, column="language") == [2, 3, 4, 0, 0]


@settings(max_examples=20)
@given(st.floats(0, 4), st.integers(0, 2**63 - 1))
def test_a_fraction_takes_that_share_of_the_documents_whatever_the_blocks(times, seed):
    found = copies([1] * 1000, {0: times}, seed=seed)
    assert set(found) <= {np.floor(times), np.ceil(times)}
    assert abs(np.mean(found) - times) < 0.07
    assert found == copies([1] * 1000, {0: times}, seed=seed, block_size=600)


def test_the_seed_decides_and_a_second_step_multiplies_independently():
    assert copies([1] * 99, {0: 0.5}) != copies([1] * 99, {0: 0.5}, seed=1)
    assert copies([1, 2], {1: 2, 2: 3}, {1: 5}) == [10, 15]
    assert np.mean(copies([1] * 4000, {0: 0.5}, {0: 0.5})) == pytest.approx(0.25, abs=0.03)
    with pytest.raises(RunError, match='ask for 4,000,000 copies of document "0"'):
        copies([1], {0: 2000}, {0: 2000})


def test_when_leaves_the_count_of_other_documents_as_it_is():
    some = {"times": {0: 3}, "when": ["size > 1"]}
    assert copies([1, 2], some) == [1, 3]
    assert copies([1, 2], some, {0: 2}, some) == [2, 18]


@pytest.mark.parametrize(
    ("times", "error"),
    [
        ({1: 1, "high": 2}, "all be numbers"),
        ({"1": 1, "1.0": 2}, "the same number"),
        ({1: -1}, "times"),
        ({1: 10**7}, "times"),
        ({}, "times"),
    ],
)
def test_bad_times_are_refused(times, error):
    with pytest.raises(ConfigError, match=error):
        copies([1], times)
