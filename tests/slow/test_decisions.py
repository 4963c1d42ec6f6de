from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_tok import RunError
from beam_tok.corpus import survey
from beam_tok.seeded import below, draw
from tests.support import make_texts, write_jsonl


def assert_accounted_for(output):
    for part in (output.totals, *output.manifest["sources"].values()):
        assert part["documents_read"] + part["documents_repeated"] == part["documents_written"] + sum(
            part["dropped"].values()
        )
    documents = output.documents() + output.documents("validation")
    assert output.totals["documents_written"] == len(documents)
    assert output.totals["tokens"] == sum(len(document.ids) for document in documents)
    assert not list(output.path.glob(".beam_tok/*/scratch"))


def tokens_by_source(output, split="train"):
    tokens = Counter()
    for document in output.documents(split):
        tokens[document.source] += len(document.ids)
    return tokens


@pytest.fixture
def source(tmp_path):
    def write(name, texts, **settings):
        texts = make_texts(texts, seed=name) if isinstance(texts, int) else texts
        return {"name": name, "path": write_jsonl(tmp_path / f"{name}.jsonl", texts), **settings}

    return write


def test_the_first_source_and_the_earliest_copy_survive(run, source):
    texts = make_texts(120)
    sources = [source("z", texts[40:100] + texts[40:50]), source("a", [f" {text}" for text in texts * 2])]
    output = run(sources, dedup="exact", normalize={"strip": True}, block_size="6kB", workers=2)
    expected = [f"z-{n}" for n in range(60)] + [f"a-{n}" for n in (*range(40), *range(100, 120))]
    assert [document.id for document in output.documents()] == expected
    assert {name: s["dropped"] for name, s in output.manifest["sources"].items()} == {
        "z": {"duplicate": 10},
        "a": {"duplicate": 180},
    }
    assert_accounted_for(output)


@given(st.lists(st.integers(1, 500), min_size=1, max_size=300), st.floats(0, 1), st.sampled_from([0, 50]))
def test_a_cutoff_comes_within_half_a_document(lengths, share, crowding):
    tokens = np.array(lengths)
    ranks = draw(np.arange(len(tokens)), 0, "test") >> np.uint64(crowding)
    wanted = max(1, int(tokens.sum() * share))
    found = survey.find_bin(survey.histogram(ranks, tokens), survey.Bin.of_all(wanted))
    cutoff = survey.find_cutoff(survey.in_bin(ranks, tokens, found), found, may_be_empty=True)
    assert cutoff.tokens == tokens[below(ranks, cutoff.rank)].sum()
    assert abs(cutoff.tokens - wanted) <= tokens.max() / 2


def test_each_source_gets_its_share_of_the_budget(run, source):
    sources = [source("a", 900, weight=0.7), source("b", 900, weight=0.3)]
    output = run(sources, mix={"tokens": 40_000}, block_size="30kB")
    reached, longest = tokens_by_source(output), max(len(d.ids) for d in output.documents())
    for name, wanted in {"a": 28_000, "b": 12_000}.items():
        report = output.manifest["sources"][name]
        assert (report["tokens_wanted"], report["tokens_reached"]) == (wanted, reached[name])
        assert abs(reached[name] - wanted) <= longest
        numbers = [int(d.id.split("-")[1]) for d in output.documents() if d.source == name]
        assert numbers == sorted(set(numbers))
        assert 350 < np.mean(numbers) < 550
        sizes = [shard["tokens"] for shard in output.manifest["shards"] if shard["sources"] == [name]]
        assert max(sizes) < 1.15 * min(sizes)
    assert run(sources, mix={"tokens": 40_000}, seed=1).documents() != output.documents()
    assert {d.id for d in run(sources, mix={"tokens": 40_000}).documents()} == {d.id for d in output.documents()}
    assert_accounted_for(output)


def test_without_a_budget_the_scarcest_source_is_used_once(run, source):
    output = run([source("big", 600, weight=2), source("small", 50, weight=1)])
    small = output.manifest["sources"]["small"]
    assert (small["documents_written"], small["documents_repeated"], small["epochs"]) == (50, 0, 1)
    assert abs(tokens_by_source(output)["big"] - 2 * small["tokens"]) < 150


def test_a_source_that_is_too_small_is_an_error_unless_it_may_repeat(run, source, tmp_path):
    sources = [source("big", 400, weight=1), source("small", 40, weight=1)]
    has = run(sources[1]).totals["tokens"]
    settings = {"mix": {"tokens": 5 * has}, "output": tmp_path / "mixed", "block_size": "10kB"}
    with pytest.raises(
        RunError, match=f'"small" is too small: .* and it has {has:,}. Allow repeats with max_epochs: 3'
    ):
        run(sources, **settings)
    sources[1]["max_epochs"] = 3
    output = run(sources, **settings)
    copies = Counter(document.id for document in output.documents() if document.source == "small")
    assert (len(copies), set(copies.values())) == (40, {2, 3})
    assert output.manifest["sources"]["small"]["epochs"] == pytest.approx(2.5, abs=0.03)
    assert_accounted_for(output)


def test_sample_takes_a_seeded_share_whatever_the_blocks(run, source):
    web = source("web", 2000, sample=0.1)
    output = run(web)
    assert 150 < output.totals["documents_written"] < 250
    assert list(output.totals["dropped"]) == ["not_sampled"]
    assert run(web, block_size="100kB").documents() == output.documents() != run(web, seed=1).documents()
    assert_accounted_for(output)


def test_a_text_keeps_its_side_across_copies_and_as_the_corpus_grows(run, source):
    texts = make_texts(1000)
    small = run(source("a", texts[:400]), validation={"fraction": 0.1})
    large = run([source("b", texts[::-1]), source("c", texts[:300])], validation={"fraction": 0.1}, block_size="90kB")
    held_out = set(large.texts("validation"))
    assert 70 < len(held_out) < 130
    assert not held_out & set(large.texts())
    assert set(small.texts("validation")) == held_out & set(texts[:400])
    assert_accounted_for(large)


def test_a_validation_split_that_stays_empty_is_warned_of(run, source, caplog):
    assert list(run(source("a", 5), validation={"fraction": 1e-6}).manifest["splits"]) == ["train"]
    assert "No document fell into the validation split" in caplog.text


def test_validation_by_tokens_comes_before_mixing_and_repeats(run, source):
    sources = [source("a", 300, weight=1), source("b", 60, weight=1)]
    output = run(sources, validation={"tokens": 3000}, mix={"tokens": 30_000, "max_epochs": 5}, block_size="20kB")
    held_out = output.texts("validation")
    assert abs(output.manifest["splits"]["validation"]["tokens"] - 3000) < 100
    assert abs(output.manifest["splits"]["train"]["tokens"] - 30_000) < 200
    assert len(held_out) == len(set(held_out))
    assert not set(held_out) & set(output.texts())
    assert_accounted_for(output)
    with pytest.raises(RunError, match=r"validation\.tokens is 1,000,000, but the corpus has only"):
        run(sources, validation={"tokens": "1M"})


@pytest.mark.parametrize("shuffle", [False, True])
def test_to_split_gives_a_whole_source_to_one_side(run, source, shuffle):
    sources = [source("t", 50, to_split="train"), source("v", 20, to_split="validation"), source("both", 50)]
    output = run(sources, validation={"fraction": 0.5}, shuffle=shuffle)
    assert set(tokens_by_source(output)) == {"t", "both"}
    assert set(tokens_by_source(output, "validation")) == {"v", "both"}
    assert_accounted_for(output)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_shuffle_mixes_sources_and_positions_into_even_shards(run, source, seed):
    output = run(
        [source("a", 1500), source("b", 500)], shuffle=True, seed=seed, block_size="60kB", pack={"strategy": "none"}
    )
    ids = [row["doc_ids"][0] for row in output.rows()]
    assert sorted(ids) == sorted([f"a-{n}" for n in range(1500)] + [f"b-{n}" for n in range(500)])
    # Each bound is about four standard deviations of a perfect shuffle.
    numbers = np.array([int(id[2:]) for id in ids if id[0] == "a"])
    assert abs(np.corrcoef(numbers, np.arange(1500))[0, 1]) < 0.11
    assert abs(np.corrcoef(numbers[1:], numbers[:-1])[0, 1]) < 0.11
    is_b = np.array([id[0] == "b" for id in ids])
    assert abs(np.mean(is_b[1:] != is_b[:-1]) - 0.375) < 0.05
    assert np.abs(is_b.reshape(10, 200).mean(axis=1) - 0.25).max() < 0.12
    sizes = [shard["tokens"] for shard in output.manifest["shards"]]
    assert len(sizes) > 8
    assert max(sizes) < 1.15 * min(sizes)


def test_a_shuffle_also_reorders_the_rows_of_a_shard(run, source):
    rows = run(source("a", 300), shuffle=True, pack={"seq_len": 64}).rows()
    firsts = [row["doc_indices"][0] for row in rows]
    assert abs(np.corrcoef(firsts, np.arange(len(rows)))[0, 1]) < 0.25


def test_everything_at_once_gives_the_same_bytes_on_any_workers_and_mends_a_lost_shard(run, source):
    sources = [source("a", make_texts(300) * 2, weight=1), source("b", 60, weight=1, max_epochs=9)]
    settings = {
        **{"dedup": "exact", "shuffle": True, "mix": {"tokens": 30_000}, "validation": {"tokens": 2000}},
        **{"block_size": "20kB", "pack": {"strategy": "tight", "seq_len": 128}},
    }
    one = run(sources, **settings)
    two = run(sources, workers=2, beam_args=["--direct_runner_bundle_repeat=1"], **settings)
    assert one.digests() == two.digests()
    assert_accounted_for(two)

    manifest, lost, *kept = two.manifest, *two.shards()
    written_at = [shard.stat().st_mtime_ns for shard in kept]
    lost.unlink()
    assert run(sources, output=two.path, **settings).digests() == one.digests()
    assert (two.manifest, [shard.stat().st_mtime_ns for shard in kept]) == (manifest, written_at)


@pytest.mark.parametrize("settings", [{"shuffle": True}, {"mix": {}}, {"dedup": "exact"}])
def test_a_corpus_that_is_filtered_away_fails_plainly(run, source, settings):
    with pytest.raises(RunError, match="No document is left"):
        run(source("a", 5), filter={"min_chars": 9999}, **settings)


@pytest.mark.parametrize("settings", [{"shuffle": True}, {"mix": {}}])
def test_empty_blocks_and_more_buckets_than_documents(run, source, settings):
    sources = [source("empty", [" "]), source("a", make_texts(3, words=(900, 900)))]
    output = run(sources, block_size=500, **settings)
    assert sorted(document.id for document in output.documents()) == ["a-0", "a-1", "a-2"]
    assert all(shard["rows"] for shard in output.manifest["shards"])
