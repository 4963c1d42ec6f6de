import gzip
import random
import runpy

import apache_beam as beam
import pyarrow.compute as pc
import pytest
import yaml
from apache_beam.testing.util import assert_that, equal_to

import beam_tok
from beam_tok import ConfigError
from tests.sources.reading import jsonl
from tests.storage.servers import Site, serving
from tests.support import ROOT, Output, make_texts, write_jsonl


def finish(blocks, job):
    return blocks | beam_tok.Normalize(job) | beam_tok.Tokenize(job) | beam_tok.Pack(job) | beam_tok.WriteShards(job)


def pipeline(workers=1):
    return beam.Pipeline(options=beam_tok.pipeline_options(["--direct_running_mode=in_memory"], workers=workers))


@pytest.fixture
def config(gpt2, tmp_path):
    def write(texts, **settings):
        sources = [{"path": str(write_jsonl(tmp_path / "a.jsonl", texts))}]
        settings = {"sources": sources, "output": str(tmp_path / "own"), "tokenizer": str(gpt2), **settings}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
        return str(tmp_path / "config.yaml")

    return write


@pytest.mark.parametrize("settings", [{}, {"dedup": "exact", "shuffle": True, "mix": {"tokens": 9000}}])
def test_the_standard_example_writes_what_the_command_does(config, run, tmp_path, settings):
    """With a shuffle, this sets GroupByKey against the local runner's files."""
    settings = {"block_size": "9kB", "validation": {"fraction": 0.1}, **settings}
    runpy.run_path(str(ROOT / "pipelines" / "standard.py"))["main"](config(make_texts(150) * 2, **settings))
    assert Output(tmp_path / "own").digests() == run(tmp_path / "a.jsonl", **settings).digests()


def test_the_example_with_a_step_of_its_own(config, tmp_path):
    main = runpy.run_path(str(ROOT / "pipelines" / "own_step.py"))["main"]
    path = config(["write to list@example.org today", "Lorem ipsum dolor", "plain"])
    main(path)
    output = Output(tmp_path / "own")
    assert (output.texts(), output.totals["dropped"]) == (["write to <address> today", "plain"], {"placeholder": 1})
    with pytest.raises(ConfigError, match="holds a finished run"):
        main(path)
    with pytest.raises(ConfigError, match="a pipeline of your own"):
        beam_tok.run(path)


def test_documents_that_a_plain_step_removes_are_counted(config):
    job = beam_tok.prepare(config(["keep", "drop", "keep too"]))
    with pipeline() as graph:
        blocks = graph | beam_tok.ReadDocuments(job)
        finish(blocks | beam.Map(lambda block: block.with_table(block.table.filter(pc.field("text") != "drop"))), job)
    assert job.read_manifest().totals.dropped == {"user_step": 1}


def test_a_step_of_ones_own_sees_each_remote_block_once(gpt2, tmp_path):
    """Blocks and receipts are then held back, and the last ones come as the bundle ends."""
    texts = make_texts(120)
    site = Site(files={"/a.jsonl": jsonl(texts[:60]), "/b.jsonl.gz": gzip.compress(jsonl(texts[60:]))})
    with serving(site.answer) as url:
        config = {"sources": [{"path": [url + path for path in site.files]}], "block_size": "9kB"}
        job = beam_tok.prepare(config, output=f"memory://{tmp_path.name}", tokenizer=gpt2, overwrite=True)
        with pipeline() as graph:
            blocks = graph | beam_tok.ReadDocuments(job)
            assert_that(blocks | beam.FlatMap(lambda block: block.array("text").to_pylist()), equal_to(texts))
            finish(blocks, job)
    assert job.read_manifest().totals.documents_written == len(texts)


@pytest.mark.parametrize("passes", [lambda block: block.key.unit != 1, lambda block: False])
def test_a_block_that_goes_missing_leaves_no_manifest(config, tmp_path, passes):
    job = beam_tok.prepare(config(make_texts(100), block_size="9kB"))
    with pytest.raises(Exception, match="was never written"), pipeline() as graph:
        finish(graph | beam_tok.ReadDocuments(job) | beam.Filter(passes), job)
    assert not (tmp_path / "own" / "manifest.json").exists()


def test_loose_records_give_the_same_shards_in_any_order_and_form(gpt2, tmp_path):
    texts = [*make_texts(60), "twice", "twice", ""]
    outputs = []
    for number, form in enumerate((str, lambda text: {"text": text}, lambda text: beam.Row(text=text))):
        job = beam_tok.prepare({"block_size": "3kB"}, output=tmp_path / str(number), tokenizer=gpt2, record_groups=3)
        records = [form(text) for text in random.Random(number).sample(texts, len(texts))]
        with pipeline(workers=1 + number % 2) as graph:
            finish(graph | beam.Create(records) | beam_tok.ToBlocks(job), job)
        outputs.append(Output(tmp_path / str(number)))
    assert sorted(outputs[0].texts()) == sorted(texts[:-1])
    assert outputs[0].totals["dropped"] == {"empty_text": 1}
    assert outputs[0].digests() == outputs[1].digests() == outputs[2].digests()


def test_loose_records_beside_files_keep_their_ids_and_fields(gpt2, tmp_path):
    sources = [
        {"name": "files", "path": write_jsonl(tmp_path / "a.jsonl", ["from a file"])},
        {"name": "rows", "text_field": "body", "id_field": "key"},
    ]
    job = beam_tok.prepare({"sources": sources}, output=tmp_path / "out", tokenizer=gpt2)
    with pipeline() as graph:
        loose = graph | beam.Create([{"key": 7, "body": "from a row"}]) | beam_tok.ToBlocks(job)
        finish((graph | beam_tok.ReadDocuments(job), loose) | beam.Flatten(), job)
    output = Output(tmp_path / "out")
    assert [(d.source, d.id) for d in output.documents()] == [("files", "a-0"), ("rows", "7")]
    assert output.texts() == ["from a file", "from a row"]


@pytest.mark.parametrize(("record", "message"), [(5, "got a int"), ({"body": "x"}, 'has no field "text"')])
def test_a_loose_record_that_is_no_document_is_an_error(gpt2, tmp_path, record, message):
    job = beam_tok.prepare(output=tmp_path / "out", tokenizer=gpt2)
    with pytest.raises(Exception, match=message), pipeline() as graph:
        finish(graph | beam.Create([record]) | beam_tok.ToBlocks(job), job)


def test_loose_records_cannot_be_read_ahead(gpt2, tmp_path):
    with pytest.raises(ConfigError, match="dedup needs to read the corpus ahead"):
        beam_tok.prepare({"dedup": "exact"}, output=tmp_path / "out", tokenizer=gpt2)


def test_blocks_survive_a_shuffle_between_steps(config, run, tmp_path):
    job = beam_tok.prepare(config(make_texts(100), block_size="9kB"))
    with pipeline() as graph:
        finish(graph | beam_tok.ReadDocuments(job) | beam.Reshuffle(), job)
    assert Output(tmp_path / "own").digests() == run(tmp_path / "a.jsonl", block_size="9kB").digests()
