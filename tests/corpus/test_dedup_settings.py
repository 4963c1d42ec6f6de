"""Dedup's `per`, `by`, `keep`, `count_into` and `against`, alone and together."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_tok.config import load_config
from beam_tok.corpus.dedup.minhash import Bands, are_close, signatures
from beam_tok.errors import ConfigError, InputError
from beam_tok.pipeline.steps import curation_steps, list_steps
from tests.corpus.rounds import dedup
from tests.corpus.test_dedup import LATIN, edited, joined

OLD = [{"name": "old", "path": "old"}]


def plain_model(values, groups, order, references, method):
    """Go through the documents in this order. The first `references` of them stay, whatever they are close to."""
    bands, zeros = Bands.for_threshold(0.8), np.zeros(len(values), np.uint64)
    marks, bands_of = signatures(pa.array([value or "" for value in values], pa.large_string()), zeros, zeros, bands)
    marks, leaders, dropped, heirs = marks.to_pylist(), {}, {}, {}

    def agrees(m, n):
        return are_close(marks[m], marks[n], bands)

    for n in (n for n in order if values[n] and values[n].strip()):
        keys = [values[n], *(enumerate(bands_of[:, n].tolist()) if method == "near" else ())]
        same, *others = (leaders.setdefault((groups[n] or "", key), n) for key in keys)
        close = [m for m in dict.fromkeys([same, *sorted(others, key=order.index)]) if m != n and agrees(m, n)]
        heirs_close = sorted((heirs[m] for m in close if m in heirs and agrees(heirs[m], n)), key=order.index)
        if n < references:
            continue
        if kept := [m for m in close if m not in dropped] or heirs_close:
            dropped[n] = ("duplicate" if same != n else "near_duplicate", kept[0])
        else:
            heirs = dict.fromkeys(close, n) | heirs
    return dropped


@settings(max_examples=12)
@given(
    seed=st.integers(0, 2**32),
    block_size=st.sampled_from([6, 12]),
    method=st.sampled_from(["exact", "near"]),
    keep=st.sampled_from(["first", "longest", {"highest": "score"}]),
    keys=st.sets(st.sampled_from(["per", "by", "count_into", "against"])),
)
def test_any_combination_gives_what_a_plain_model_gives(seed, block_size, method, keep, keys):
    rng, count = random.Random(seed), 48

    def family():
        members = [rng.choices(LATIN, k=120) for _ in range(3)]
        while len(members) < count:
            members.append(edited(rng.choice(members[-6:]), rng.choice([0, 0, 1, 2, 3]), rng))
        return rng.sample(joined(members), count)

    texts, titles = family(), [rng.choice([title] * 6 + [None, "", " "]) for title in family()]
    scores, topics = rng.choices([None, *range(-3, 12)], k=count), rng.choices(["a", "a", "a", "b", "", None], k=count)
    references = 12 * ("against" in keys)
    chosen = {"per": "topic", "by": "title", "count_into": "copies", "against": OLD}
    result = dedup(
        texts,
        block_size=block_size,
        sources=["old" if n < references else "ab"[n >= 24] for n in range(0, count, block_size)],
        fields={"title": titles, "topic": topics, "score": [None if s is None else str(s) for s in scores]},
        **{"method": method, "keep": keep, **{key: chosen[key] for key in keys}},
    )

    def worth(n):
        return 0 if keep == "first" else len(texts[n]) if keep == "longest" else -99 if scores[n] is None else scores[n]

    order = [*range(references), *sorted(range(references, count), key=lambda n: -worth(n))]
    groups = topics if "per" in keys else [None] * count
    assert result.dropped == plain_model(titles if "by" in keys else texts, groups, order, references, method)
    copies = Counter(kept for _, kept in result.dropped.values())
    assert copies.keys().isdisjoint(result.dropped)
    kept = [n for n in range(references, count) if n not in result.dropped]
    assert result.sizes == ({n: 1 + copies[n] for n in kept} if "count_into" in keys else {})
    assert result.copies.groups == Counter(1 << ((n + 1).bit_length() - 1) for n in copies.values())
    source = ["old" if n < references else "ab"[n >= 24] for n in range(count)]
    by_source = {(one, other): n for one, own in result.copies.by_source.items() for other, n in own.items()}
    assert by_source == Counter((source[n], source[kept]) for n, (_, kept) in result.dropped.items())


def highest_of(*values, **settings):
    """Return the place of the copy that stays."""
    dropped = dedup(
        ["x"] * len(values), fields={"v": values}, method="exact", keep={"highest": "v"}, **settings
    ).dropped
    (kept,) = set(range(len(values))) - dropped.keys()
    return kept


@pytest.mark.parametrize(
    "rising",
    [
        "|-inf|-10|-9.5|0|1e-3|2|10|9007199254740992|9007199254740993|18446744073709551614|18446744073709551615|1e30",
        "nan|0.1|0.10000000000000000001",
        " |false|True",
        "NaT|0001-01-01|1969-12-31|2024-02|2024/2/9|2024-02-10|2024-10-01 00:00:01|20241001T000002Z|9999-12-31",
        "2024-01-01T12:00+09:00|2024-01-01 04:00:00 UTC|Mon, 01 Jan 2024 05:00:00 GMT|2023-12-31 23:00:00 -0700",
        "2024-01-01T00:00:00Z|2024-01-01 00:00:00.000000001|2024-01-01t00:00:00.000000002z|2024-01-01T00:00:00.5Z",
    ],
)
def test_numbers_and_dates_are_ranked_by_their_values(rising):
    values = rising.split("|")
    assert [highest_of(*values[:end]) for end in range(2, len(values) + 1)] == list(range(1, len(values)))


def test_equal_values_go_to_the_first_however_they_are_written():
    assert highest_of("1", "1.0", "1e0") == highest_of(None, "", "nan") == highest_of("-0.0", "0") == 0
    assert highest_of("2024-01-01", "2024-01-01T02:00+02:00") == 0


def test_values_that_have_no_order_are_an_error():
    with pytest.raises(InputError, match=r"""Document "1" of source "data" holds '05/01/2024' in "v".*on_bad_record"""):
        highest_of("2023-01-01", "05/01/2024")
    assert highest_of("unknown", "2023-01-01", "2024-13-01", on_bad_record="skip") == 1
    with pytest.raises(InputError, match="no value in that column"):
        highest_of("05/01/2024", None, on_bad_record="skip")
    with pytest.raises(InputError, match=r"both numbers .* and dates"):
        highest_of("2024", "2023-01-01", block_size=1)


def test_longest_counts_characters():
    assert dedup(["ééé", "abcd"], fields={"url": ["u", "u"]}, by="url", keep="longest").dropped == {0: ("duplicate", 1)}


def test_by_a_column_is_exact_unless_near_is_asked_for():
    fields = {"url": ["https://a.org/Page", "https://a.org/page"]}
    assert dedup(["a", "b"], fields=fields, by="url").dropped == {}
    assert dedup(["a", "b"], fields=fields, by="url", method="near").dropped == {1: ("near_duplicate", 0)}


def test_per_language_takes_every_spelling_for_one_language():
    fields = {"language": ["de", "deu_Latn", "en", "German"]}
    assert dedup(["x"] * 4, fields=fields, method="exact", per="language", count_into="n").sizes == {0: 3, 2: 1}


def test_blocks_that_are_alike_and_mostly_one_page_make_no_receiver_large():
    block, count = 128, 128 * 64
    texts, scores = ["page" if n % 4 else str(n) for n in range(count)], [str(n % block) for n in range(count)]
    result = dedup(texts, block_size=block, fields={"v": scores}, method="exact", keep={"highest": "v"}, count_into="n")
    assert result.sizes[block - 1] == count * 3 // 4
    assert result.most_rows["SortRange"] < 2.5 * block and max(result.most_rows.values()) < 6 * block


def steps_of_old(**settings):
    config = load_config({"sources": ["a.jsonl"], **settings})
    return list(curation_steps(config, config.source("old")))


def test_a_reference_passes_only_the_steps_that_shape_what_is_compared():
    exact, by_url = ({"dedup": {"method": "exact", "against": OLD, **own}} for own in ({}, {"by": "url"}))
    others = ["gopher_quality", "repeated_lines", "pii"]
    assert steps_of_old(curate=[*others, exact, "c4"], filter={"min_chars": 5}) == ["normalize", "pii", "dedup"]
    assert steps_of_old(curate=[*others, by_url]) == ["dedup"]
    assert steps_of_old(curate=[by_url, "pii"], **exact) == ["normalize", "dedup", "pii", "dedup 2"]
    assert steps_of_old(curate=others, dedup={"against": {**OLD[0], "curate": []}}) == ["normalize", "dedup"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"keep": "newest"}, r"keep is 'newest'; it must be first, longest, or \{highest"),
        ({"keep": {"lowest": "x"}}, "keep.lowest.*highest"),
        ({"count_into": "url", "by": "url"}, "names a new column"),
        ({"against": [{"name": "old"}]}, "has no path or dataset"),
        ({"against": {"path": "old", "weight": 1}}, "weight has no effect"),
        ({"against": {"path": "old", "curate": ["dedup"]}}, "only steps that judge each document alone"),
        ({"against": "old", "within": "source"}, "curate of its own"),
        ({"against": {"name": "data", "path": "old"}}, 'The name "data" in against is taken'),
        ({"against": [*OLD, {"name": "old", "path": "older"}]}, 'The name "old" in against is taken'),
    ],
)
def test_mistaken_settings_are_explained(given, message):
    for place in ({"dedup": given}, {"curate": [{"dedup": given}]}):
        with pytest.raises(ConfigError, match=message):
            list_steps(load_config({"sources": ["a.jsonl"], **place}))


def test_a_config_with_a_reference_needs_no_sources_to_list_its_steps():
    assert "dedup" in [each.name for each in list_steps(load_config({"dedup": {"against": OLD}}))]


@pytest.mark.parametrize("method", ["exact", "near"])
def test_no_document_needs_to_have_a_value(method):
    given = {"by": "url", "per": "url", "keep": {"highest": "url"}, "count_into": "n", "method": method}
    assert dedup(["a", "a"], block_size=1, fields={"url": [None, ""]}, **given).sizes == {0: 1, 1: 1}
