"""A card's parameters, against `datasets` itself."""

import dataclasses
import gzip
import importlib

import datasets
import pytest
import yaml

from beam_tok.config import SourceConfig, load_config
from beam_tok.config.credentials import separate_access
from beam_tok.curation.dependencies import Watch
from beam_tok.errors import ConfigError
from beam_tok.pipeline.plan.step_files import StepLaunch
from beam_tok.sources.hub import datasets_rules
from beam_tok.sources.hub.source import UNMATCHED
from tests.services.hub import hub_server
from tests.sources.reading import parquet, plan, read
from tests.support import Output, cli

NAME = "acme/corpus"
LINES = "one\r\n two é \n\nthree\rfour\u2028still four\n \nfive"


@pytest.fixture
def hub(tmp_path):
    with hub_server(tmp_path / "home") as server:
        yield server


def push(hub, name, content, **parameters):
    card = yaml.safe_dump({"configs": [{"config_name": "default", "data_files": name, **parameters}]})
    hub.push(NAME, {name: content, **({"README.md": f"---\n{card}---\n"} if parameters else {})})


@pytest.mark.parametrize(
    ("name", "content", "parameters", "source"),
    [
        ("a.txt", LINES, {}, {}),
        ("a.txt.gz", gzip.compress(LINES.encode()), {}, {"data_files": "*.gz"}),
        ("a.txt", LINES, {"sample_by": "document"}, {}),
        ("a.txt", LINES, {"sample_by": "document"}, {"data_files": "a.txt"}),
        ("a.txt", "é\nè".encode("latin-1"), {"encoding": "latin-1", "unknown": 1}, {}),
        ("a.csv", "id,x|text\n1,2|a,b\n", {"sep": "|"}, {}),
        ("a.tsv", 'id\ttext\n1\t"a" b\n2\t"c\n', {"quoting": 3, "header": 0}, {}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_documents_are_the_rows_of_datasets_that_are_not_blank(hub, name, content, parameters, source):
    push(hub, name, content, **parameters)
    rows = datasets.load_dataset(NAME, split="train", **source)
    assert read(dataset=NAME, **source).texts == [row["text"] for row in rows if row["text"].strip()]


@pytest.mark.parametrize(
    ("name", "content", "parameters", "fix", "texts"),
    [
        ("a.txt", "a\nb\n\nc\n", {"sample_by": "paragraph"}, {"document": "paragraph"}, ["a\nb", "c"]),
        ("a.txt", "a\nb\n", {"keep_linebreaks": True}, {"document": "line"}, ["a", "b"]),
        ("a.csv", "text\na\n", {"header": None}, {"format": "csv"}, ["a"]),
        ("a.csv", "text\na\n", {"column_names": ["text"]}, {"format": "csv"}, ["a"]),
        ("a.csv", "text\na\n", {"sep": "::"}, {"delimiter": ","}, ["a"]),
        ("a.json", '{"text": "a", "rows": []}', {"field": "rows"}, {"format": "json"}, ["a"]),
        ("a.parquet", parquet({"text": ["a"]}), {"filters": [["text", "==", "b"]]}, {"format": "parquet"}, ["a"]),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_what_we_cannot_match_is_refused_with_a_fix_that_works(hub, name, content, parameters, fix, texts):
    push(hub, name, content, **parameters)
    with pytest.raises(ConfigError, match=rf"card of {NAME}.*[Ss]et {next(iter(fix))}"):
        plan(dataset=NAME)
    assert read(dataset=NAME, **fix).texts == texts


@pytest.mark.parametrize("source", [{"path": f"hf://datasets/{NAME}/a.txt"}, {"dataset": NAME, "data_files": "a.md"}])
def test_files_that_datasets_does_not_read_stay_whole(hub, source):
    hub.push(NAME, {"a.txt": "a\nb", "a.md": "a\nb"})
    assert read(**source).texts == ["a\nb"]


def test_a_benchmark_is_read_by_line_too(hub):
    push(hub, "a.txt", "a\nb\nc")
    config, access = separate_access(load_config({}))
    launch = StepLaunch(config, access, Watch(access.storage, lambda path: False), "decontaminate")
    tables = launch.documents(SourceConfig(name="quiz", dataset=NAME))
    assert [text for table in tables for text in table["text"].to_pylist()] == ["a", "b", "c"]


def test_an_output_of_whole_files_is_never_continued_by_line(hub, tmp_path):
    push(hub, "a.txt", "a\nb\nc")
    command = [
        "run",
        "--output",
        tmp_path / "out",
        "--set",
        "save_documents=only",
        "--set",
        f"sources.0.dataset={NAME}",
    ]
    assert cli(*command, "--set", "sources.0.document=file").status == 0
    refused = cli(*command)
    assert (refused.status, 'document was "file" and is now "line"' in refused.err) == (2, True)
    assert cli(*command, "--overwrite").status == 0
    assert Output(tmp_path / "out").totals["documents_written"] == 3


APPLIED = {"encoding", "sep", "delimiter", "quoting"}
# They tune speed, pick or cast columns, say what counts as null, or excuse bad data, which we report.
PASSED_OVER = {
    *("chunksize", "batch_size", "block_size", "use_threads", "engine", "memory_map", "verbose", "float_precision"),
    *("fragment_scan_options", "newlines_in_values", "features", "columns", "usecols", "mangle_dupe_cols"),
    *("date_format", "on_mixed_types", "parse_agent_traces", "keep_default_na", "na_filter", "skip_blank_lines"),
    *("encoding_errors", "error_bad_lines", "warn_bad_lines", "on_bad_lines", "on_bad_files"),
}


@pytest.mark.parametrize("builder", [*UNMATCHED, "arrow"])
def test_every_parameter_of_datasets_has_been_considered(builder):
    module = importlib.import_module(f"datasets.packaged_modules.{builder}.{builder}")
    own, common = (
        {field.name for field in dataclasses.fields(config)}
        for config in (getattr(module, f"{builder.title()}Config"), datasets.BuilderConfig)
    )
    assert own - common - APPLIED - PASSED_OVER - set(UNMATCHED.get(builder, ())) == set()


def test_datasets_still_reads_the_forms_of_data_files():
    assert datasets_rules.patterns_by_split("a") == datasets_rules.patterns_by_split(["a"]) == {"train": ["a"]}
    assert datasets_rules.patterns_by_split([{"split": "test", "path": "a"}]) == {"test": ["a"]}
    with pytest.raises(ValueError, match="split"):
        datasets_rules.patterns_by_split([{"path": "a"}])


def test_datasets_still_guesses_splits_through_a_function_of_ours():
    assert datasets_rules.guess_patterns(lambda pattern: ["a.csv"] * (pattern == "**")) == {"train": ["**"]}
    assert datasets_rules.guess_patterns(lambda pattern: []) == {}


def test_datasets_still_names_the_files_that_it_ignores():
    assert {"README.md", "dataset_infos.json"} <= datasets_rules.ignored_names()


def test_datasets_still_names_its_builders_and_their_files():
    names = ["a.txt.gz", "a.tsv", "a.jsonl", "a.parquet", "a.arrow", "a.zip"]
    assert [datasets_rules.builder_of([name]) for name in names] == ["text", "csv", "json", "parquet", "arrow", None]
    assert datasets_rules.of_main_format(["a.json", "b.jsonl.gz", "c.json", "d.txt"]) == [
        "a.json",
        "b.jsonl.gz",
        "c.json",
    ]
