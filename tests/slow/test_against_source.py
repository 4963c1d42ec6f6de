import shutil

import pyarrow.compute as pc
import pytest

import beam_tok
from beam_tok.sources.reader import Reader
from beam_tok.tokens import encoder
from beam_tok.tools.verify import source
from tests.support import GPT2_EOS, Output, cli, make_texts, run_job, tokenizer_folder, write_jsonl
from tests.tools.verify.forging import copy_of, forge, problems


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Ids repeat, within a source and across both, and so do some texts."""
    folder = tmp_path_factory.mktemp("sources")
    texts = [f" {text}\r\n" for text in make_texts(120)] + ["<|endoftext|>marked<|endoftext|>", "<|endoftext|>"]
    records = [{"id": n % 3, "text": text} for n, text in enumerate(texts + texts[:9])]
    return [
        {"name": "a", "path": write_jsonl(folder / "a.jsonl", records)},
        {"name": "b-1", "path": write_jsonl(folder / "b.jsonl", records[40:70])},
    ]


@pytest.fixture(scope="module")
def plain(sources, tmp_path_factory):
    return run_job(sources, tmp_path_factory.mktemp("plain") / "out", block_size="4kB", pack={"seq_len": 64})


def change_an_id(rows):
    ids = next(row["input_ids"] for row in rows if row["seq_lengths"][0] > 2)
    ids[1] = 7 if ids[1] != 7 else 8


def assert_sound_until_an_id_is_changed(output):
    result = beam_tok.verify_output(output.path, against_source="all")
    assert result.problems == []
    assert result.documents_compared == output.totals["documents_written"]
    assert beam_tok.verify_output(output.path, against_source=11).documents_compared == 11
    path = forge(output, change_an_id)
    assert problems(output) == []
    (problem,) = problems(output, against_source="all")
    assert problem.startswith(f"{path}: document ")
    assert problem.endswith("differs from the source")


@pytest.mark.parametrize(
    "settings",
    [
        {"pack": {"seq_len": 100, "tail": "drop"}, "validation": {"fraction": 0.2}, "dedup": "exact"},
        {"pack": {"strategy": "none"}, "normalize": {"strip": True}, "tokenizer": {"max_tokens": 30, "bos": 5}},
        {"pack": {"seq_len": 100, "tail": "drop"}, "tokenizer": {"max_tokens": 70, "eos": "none"}, "shuffle": True},
        {"pack": {"strategy": "tight", "tail": "keep"}, "tokenizer": {"special_tokens": "parse", "bos": GPT2_EOS}},
        {"tokenizer": {"train": {"vocab_size": 330}}, "pack": {"strategy": "best_fit", "seq_len": 256}},
    ],
)
def test_every_kind_of_output_is_compared(run, sources, settings):
    assert_sound_until_an_id_is_changed(run(sources, block_size="20kB", **settings))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mix_that_repeats_and_leaves_out(run, sources, shuffle):
    weighted = [sources[0] | {"weight": 1, "sample": 0.8}, sources[1] | {"weight": 1, "max_epochs": 3}]
    output = run(
        weighted, block_size="8kB", mix={"tokens": 9000}, shuffle=shuffle, pack={"seq_len": 99, "tail": "drop"}
    )
    assert output.totals["documents_repeated"]
    assert output.totals["dropped"]["not_in_mix"]
    assert_sound_until_an_id_is_changed(output)


def test_stored_tokens_whose_tails_were_dropped(run, sources):
    first = run(sources, block_size="20kB", pack={"seq_len": 100, "tail": "drop"})
    second = run(first.path, tokenizer={"max_tokens": 150}, shuffle=True, pack={"strategy": "best_fit", "seq_len": 64})
    assert any(document.ids[-1] != GPT2_EOS for document in second.documents())
    assert_sound_until_an_id_is_changed(second)


def test_a_dropped_tail_excuses_only_the_last_document(run, sources):
    def lose_the_first_eos(rows):
        ids = next(row["input_ids"] for row in rows if GPT2_EOS in row["input_ids"])
        ids[ids.index(GPT2_EOS)] = 11

    output = run(sources[1:], pack={"seq_len": 100, "tail": "drop"})
    assert output.documents()[-1].ids[-1] != GPT2_EOS
    forge(output, lose_the_first_eos)
    (problem,) = problems(output)
    assert problem.endswith(f"doesn't end with EOS ({GPT2_EOS})")


def test_saved_documents_are_compared_by_their_text(run, sources):
    output = run(sources, save_documents="only", block_size="20kB", normalize={"line_ends": True})
    result = beam_tok.verify_output(output.path, against_source="all")
    assert (result.problems, result.documents_compared) == ([], 161)
    path = forge(output, lambda rows: rows[2].update(text="other"), output.manifest["files"][0]["path"])
    assert problems(output, against_source="all") == [f'{path}: document "2" differs from the source']
    forge(output, list.pop, path)
    assert "counted in the files: documents_written" in problems(output)[0]


def test_a_copy_in_the_place_of_a_document_with_the_same_id_is_caught(run, tmp_path):
    records = [{"id": "same", "text": text} for text in ("one two", "three four")]
    output = run(write_jsonl(tmp_path / "in.jsonl", records), pack={"strategy": "none"})
    forge(output, lambda rows: rows[1].update(input_ids=rows[0]["input_ids"]))
    assert "differs from the source" in problems(output, against_source="all")[0]


def test_a_fault_of_our_own_encoder_is_caught(run, sources, monkeypatch):
    encode = encoder.Encoder.encode
    monkeypatch.setattr(encoder.Encoder, "encode", lambda self, texts, ids: encode(self, pc.utf8_lower(texts), ids))
    output = run(sources[1:], tokenizer=tokenizer_folder("gpt2"))
    assert problems(output) == []
    assert problems(output, against_source="all")[0].endswith("differs from the source, like 29 more")


def test_a_few_documents_need_only_a_few_units(plain, monkeypatch):
    read, blocks = [], Reader.blocks
    monkeypatch.setattr(Reader, "blocks", lambda self, unit: read.append(unit.source) or blocks(self, unit))
    result = cli("verify", plain.path, "--against-source", 2)
    assert "Compared with the source: 2 documents, with no differences." in result.out
    assert sorted(read) == ["a", "b-1"]
    assert len(plain.shards()) > 10


@pytest.mark.parametrize("count", [1, 9, 100, 160, 161, 10**9])
def test_as_many_are_compared_as_were_asked_for(plain, count):
    assert beam_tok.verify_output(plain.path, against_source=count).documents_compared == min(count, 161)


def test_a_changed_or_missing_source_is_named_and_no_shard_is_blamed(run, tmp_path):
    file = write_jsonl(tmp_path / "in.jsonl", make_texts(40))
    output = run(file, block_size="4kB")
    for damage, word in ((lambda: write_jsonl(file, make_texts(40, 1)), "changed"), (file.unlink, "was removed")):
        damage()
        (problem,) = problems(output, against_source="all")
        assert problem.startswith('source "data": can\'t be read as it was')
        assert f"in.jsonl {word}" in problem
    assert cli("verify", output.path, "--against-source", 1).status == 1
    assert cli("verify", output.path).status == 0


def test_an_output_without_its_plan_is_checked_but_not_compared(plain, tmp_path):
    output = copy_of(plain, tmp_path)
    shutil.rmtree(output.path / ".beam_tok")
    result = cli("verify", output.path, "--against-source", "all")
    assert (result.status, "has no .beam_tok/plan.json" in result.err) == (2, True)
    assert problems(output) == []


def test_a_users_own_pipeline_is_checked_but_not_compared(sources, tmp_path, gpt2):
    import apache_beam as beam

    job = beam_tok.prepare(input=[str(sources[1]["path"])], output=str(tmp_path / "out"), tokenizer=str(gpt2))
    with beam.Pipeline(runner=beam.runners.portability.fn_api_runner.FnApiRunner()) as pipeline:
        documents = pipeline | beam_tok.ReadDocuments(job) | beam_tok.Normalize(job)
        documents | beam_tok.Tokenize(job) | beam_tok.Pack(job) | beam_tok.WriteShards(job)
    result = cli("verify", tmp_path / "out", "--against-source", 5)
    assert (result.status, "a pipeline of your own" in result.err) == (2, True)
    assert problems(Output(tmp_path / "out")) == []


def test_too_many_regrouped_documents_are_refused(run, sources, monkeypatch):
    monkeypatch.setattr(source, "MOST_REGROUPED_DOCUMENTS", 10)
    output = run(sources[1:], shuffle=True)
    with pytest.raises(beam_tok.ConfigError, match="at most 10 documents"):
        beam_tok.verify_output(output.path, against_source="all")
    assert beam_tok.verify_output(output.path, against_source=10).ok


@pytest.mark.parametrize("count", ["0", "-1", "some", "1.5"])
def test_a_wrong_count_is_refused(plain, count):
    result = cli("verify", plain.path, f"--against-source={count}")
    assert (result.status, "such as 1000, or all" in result.err) == (2, True)
    with pytest.raises(beam_tok.ConfigError, match="against_source"):
        beam_tok.verify_output(plain.path, against_source=count)
