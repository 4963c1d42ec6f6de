"""A user's own pipeline gives the config's result, or an error."""

from collections import Counter

import apache_beam as beam
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok import RunError
from beam_tok.pipeline import curating
from tests.support import Output, make_texts, write_jsonl

READ, NORMALIZE, TOKENIZE = beam_tok.ReadDocuments, beam_tok.Normalize, beam_tok.Tokenize
MIX = {"mix": {"tokens": 3000}}


@pytest.fixture
def sources(tmp_path):
    texts = {"a": [*make_texts(60, words=(5, 40)) * 2, "tiny"], "b": make_texts(60, seed=1, words=(5, 40))}
    return [{"name": name, "path": write_jsonl(tmp_path / f"{name}.jsonl", own)} for name, own in texts.items()]


@pytest.fixture
def build(sources, gpt2, tmp_path):
    def run_with(*middle, **settings):
        job = beam_tok.prepare({"sources": sources, **settings}, output=tmp_path / "own", tokenizer=gpt2)
        options = beam_tok.pipeline_options(["--direct_running_mode=in_memory"], workers=1)
        with beam.Pipeline(options=options) as blocks:
            for number, make in enumerate((READ, *middle, beam_tok.Pack, beam_tok.WriteShards)):
                blocks = blocks | str(number) >> make(job)
        return Output(tmp_path / "own")

    return run_with


def mapping(function, reason="user_step"):
    return lambda job: beam_tok.MapDocuments(job, function, reason)


def test_settings_apply_though_their_transforms_are_left_out(build, run, sources):
    settings = {"dedup": "exact", "filter": {"min_chars": 9}, "validation": {"fraction": 0.2}, "save_dropped": True}
    output, standard = build(block_size="3kB", **settings), run(sources, block_size="3kB", **settings)
    assert (output.digests(), output.totals["dropped"]) == (standard.digests(), {"duplicate": 60, "too_short": 1})


@pytest.mark.parametrize("after", [(NORMALIZE, TOKENIZE), (TOKENIZE,)])
def test_a_rewrite_that_dedup_has_not_seen_is_an_error(build, after):
    with pytest.raises(Exception, match="before Normalize, but dedup has judged them as they were read"):
        build(mapping(lambda document: document["text"][:6]), *after, dedup="exact")


def test_a_step_that_upsets_the_mix_is_an_error(build, tmp_path):
    thinning = mapping(lambda document: None if document["id"].endswith(("1", "2")) else document)
    with pytest.raises(Exception, match=r'The mix planned .* tokens of source "a", but after your steps'):
        build(NORMALIZE, thinning, TOKENIZE, **MIX)
    assert not (tmp_path / "own/manifest.json").exists()


def test_a_step_that_upsets_the_validation_split_is_an_error(build):
    with pytest.raises(Exception, match="The validation split was to have"):
        build(NORMALIZE, mapping(lambda document: document["text"] * 2), TOKENIZE, validation={"tokens": 500})


def test_what_is_saved_is_what_was_tokenized(build):
    def without_long_ones(block: beam_tok.Block) -> beam_tok.Block:
        return block.drop(pc.greater(pc.utf8_length(block.table["text"]), 200), "long")

    masking = mapping(lambda document: None if document["text"] == "tiny" else document["text"].replace("Note", "***"))
    steps = (NORMALIZE, masking, lambda job: beam.Map(without_long_ones), TOKENIZE)
    output = build(*steps, save_documents=True, save_dropped=True)
    assert pq.read_table(output.path / "documents")["text"].to_pylist() == output.texts()
    assert all(text.startswith("***") for text in output.texts())
    reasons = pq.read_table(output.path / "dropped")["reason"].to_pylist()
    assert {reason: reasons.count(reason) for reason in ("long", "user_step")} == output.totals["dropped"]
    steps = output.manifest["sources"]["a"]["steps"]
    assert [(step["name"], step["documents_changed"]) for step in steps] == [
        ("normalize", 0),
        ("MapDocuments(<lambda>)", 120),
    ]
    assert beam_tok.verify_output(output.path).ok


def test_documents_that_a_mix_leaves_out_are_saved_after_the_steps_too(build):
    output = build(
        NORMALIZE, mapping(lambda d: d["text"].replace("Note", "Page")), TOKENIZE, save_documents=True, **MIX
    )
    assert not any("Note" in text for text in pq.read_table(output.path / "documents")["text"].to_pylist())


def test_in_the_standard_graph_a_step_that_loses_rows_is_an_error(run, sources, monkeypatch):
    monkeypatch.setattr(curating, "without_fields", lambda block: block.with_table(block.table[1:]))
    with pytest.raises(RunError, match="which its counts don't explain"):
        run(sources)


def test_a_drop_after_tokenize_reaches_the_saved_documents(build):
    def without_long_ones(block: beam_tok.Block) -> beam_tok.Block:
        return block.drop(block.tokens().lengths > 40, "long")

    def retyping(block: beam_tok.Block) -> beam_tok.Block:
        return block.with_column("text", block.array("text").to_pylist()).with_column("extra", [1] * len(block))

    steps = (NORMALIZE, lambda job: beam.Map(retyping), NORMALIZE, TOKENIZE, lambda job: beam.Map(without_long_ones))
    filters = {"min_chars": 9, "where": "id != a-0"}
    output = build(*steps, save_documents=True, save_dropped=True, filter=filters)
    assert pq.read_table(output.path / "documents")["text"].to_pylist() == output.texts()
    reasons = [reason for path in output.path.glob("dropped/*") for reason in pq.read_table(path)["reason"].to_pylist()]
    assert Counter(reasons) == output.totals["dropped"] and output.totals["dropped"]["long"] > 10
    assert beam_tok.verify_output(output.path).ok


def test_a_block_that_is_built_anew_goes_on_unless_something_was_to_be_saved(build, run, sources, tmp_path):
    def rebuilding(job):
        return beam.Map(lambda b: beam_tok.Block(b.key, b.table, b.counts, b.last, b.made_from, b.side_files))

    with pytest.raises(Exception, match="builds a new Block"):
        build(NORMALIZE, rebuilding, TOKENIZE, save_dropped=True)
    output = build(NORMALIZE, rebuilding, TOKENIZE, rebuilding, dedup="exact")
    assert output.digests() == run(sources, dedup="exact").digests()
