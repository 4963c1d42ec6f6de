"""`beam-tok schema`. tests/slow/test_schema_against_loader.py compares it with the loader on many more configs."""

import json
import re

import pytest
from jsonschema import Draft7Validator

from beam_tok.cli import execute
from beam_tok.config import load_config
from beam_tok.config.yaml_text import parse_yaml
from beam_tok.pipeline.steps import list_steps
from tests.support import ROOT

SAVED = (ROOT / "configs/schema.json").read_text(encoding="utf-8")
SCHEMA = json.loads(SAVED)
VALIDATOR = Draft7Validator(SCHEMA)


def errors_in(text):
    return list(VALIDATOR.iter_errors(parse_yaml(text, "The config")))


def test_the_command_prints_the_saved_schema(capsys):
    assert execute(["schema"]) == 0
    assert capsys.readouterr().out == SAVED, "Run python -m tests.config.reference"


def test_every_setting_and_step_has_a_description():
    sections = {"Config": SCHEMA, **SCHEMA["definitions"]}
    described = {f"{name}.{key}": each for name in sections for key, each in sections[name]["properties"].items()}
    assert described["PackConfig.seq_len"]["default"] == 2048
    assert described["QualityLimits.min_words"]["description"] == described["GopherQuality.min_words"]["description"]
    assert [key for key, each in described.items() if not each["description"].endswith(".")] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_a_shipped_config_points_to_the_schema_and_passes_it(path):
    text = path.read_text(encoding="utf-8")
    assert text.startswith("# yaml-language-server: $schema=schema.json\n")
    assert errors_in(text) == []


def test_the_manuals_configs_pass():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    blocks = [block for page in pages for block in re.findall(r"```yaml\n(.*?)```", page.read_text("utf-8"), re.S)]
    # The others are the configs of trainers and clusters.
    ours = [block for block in blocks if parse_yaml(block, "A page").keys() & SCHEMA["properties"].keys()]
    assert len(ours) > 20
    assert [block for block in ours if errors_in(block)] == []


@pytest.mark.parametrize(
    "text",
    [
        "sources: data/",
        "sources: [a.jsonl, {path: [b, c], chat: true, limit: 10k}]",
        "sources: {path: a, fim: true, sample: 10%, extensions: 'py, md', curate: [], filter: null}",
        "{block_size: 32MB, max_record_size: 1.5 GiB, mix: {tokens: 1B}, validation: {tokens: '1,000'}}",
        "{shuffle: yes, save_documents: only, pack: {strategy: Best-Fit, seq_len: '512'}, dedup: near}",
        "{sources: a, dedup: {keep: {highest: date}, against: out/old}}",
        "tokenizer: gpt2",
        "tokenizer: {train: true, bos: [CLS], eos: 2, add_tokens: [[SEP], <a>], chat_date: 2024-01-02}",
        "filter: {where: score > 1, custom: [my.keep, {path: my.Keep, args: {any: [1]}}]}",
        "curate: pii",
        "curate: fineweb, pii, my.step",
        "curate: {pii: , Gopher-Quality: {min_words: off, max_words: 1M, min_stop_words: false}}",
        "curate: [dedup: exact, language: [de, zh], where: a > 1, my.Step: {any: 1, when: a > 1}, 'my:step']",
        "curate: [fineweb: {when: [a > 1], c4: {when: b > 1}}, repeat: {column: a, times: {1: 2, '*': 50%}}]",
    ],
)
def test_the_short_forms_pass(text):
    list_steps(load_config(parse_yaml(text, "The config")))
    assert errors_in(text) == []


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("wrong: 1", ""),
        ("wrong:", ""),
        ("tokenizer: {train: {wrong: 1}}", "tokenizer.train"),
        ("sources: {path: a, wrong: 1}", "sources"),
        ("sources: [a, {chat: {wrong: 1}}]", "sources.1.chat"),
        ("sources: [{filter: {custom: {path: a.b, wrong: 1}}}]", "sources.0.filter.custom"),
        ("dedup: {against: [{curate: [pii: {wrong: 1}]}]}", "dedup.against.0.curate.0.pii"),
        ("dedup: {keep: {highest: date, wrong: 1}}", "dedup.keep"),
        ("dedup: wrong", "dedup"),
        ("pack: {strategy: wrong}", "pack.strategy"),
        ("block_size: 3 wrong", "block_size"),
        ("curate: [pii, wrong]", "curate.1"),
        ("curate: pii, wrong", "curate"),
        ("curate: [wrong: {}]", "curate.0"),
        ("curate: {pii: {}, wrong: {}}", "curate"),
        ("curate: [Gopher-Quality: {wrong: 1}]", "curate.0.Gopher-Quality"),
        ("curate: [dedup: wrong]", "curate.0.dedup"),
        ("curate: [fineweb2: {languages: {de: {c4: {wrong: 1}}}}]", "curate.0.fineweb2.languages.de.c4"),
        ("curate: [code: {by_extension: {md: {wrong: 1}}}]", "curate.0.code.by_extension.md"),
        ("curate: [decontaminate: {against: {name: a, wrong: 1}}]", "curate.0.decontaminate.against"),
    ],
)
def test_a_misspelling_is_reported_once_at_its_place(text, place):
    [error] = errors_in(text)
    assert ".".join(map(str, error.absolute_path)) == place
    assert "wrong" in error.message
