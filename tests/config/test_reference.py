"""docs/config.md, held against the code."""

import re
import typing

import pytest
from pydantic import TypeAdapter

from beam_tok.config import Config, load_config
from beam_tok.config.loading import _locate, setting_keys
from beam_tok.config.yaml_text import parse_yaml
from beam_tok.pipeline.steps import steps_named
from tests.support import ROOT

PAGE = (ROOT / "docs/config.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| `([a-z][\w.]*)` \| (.*?) \| (.*) \|$", PAGE, re.M)


def test_every_setting_has_one_row():
    # A source's filter and normalize have the keys of the top-level ones, and against has those of a source.
    repeated = ("sources.0.filter.", "sources.0.normalize.", "dedup.against.")
    keys = {key for key in setting_keys() if not key.startswith(repeated)}
    headings = {"normalize", "filter", "tokenizer", "mix", "validation", "pack"}
    assert sorted(key for key, _, _ in ROWS) == sorted(keys - headings)


def choices_in(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return [str(choice).lower() for choice in typing.get_args(annotation)]
    return [choice for inner in typing.get_args(annotation) for choice in choices_in(inner)]


def test_the_defaults_and_choices_are_those_of_the_code():
    for key, default, meaning in ROWS:
        *above, name = key.split(".")
        field = _locate(above)[1].model_fields[name]
        actual = None if field.is_required() else field.get_default(call_default_factory=True)
        if default in ("none", "required"):
            assert actual in (None, (), {}), key
        else:
            assert TypeAdapter(field.rebuild_annotation()).validate_python(parse_yaml(default[1:-1], key)) == actual, (
                key
            )
        assert all(f"`{choice}`" in default + meaning for choice in choices_in(field.annotation)), key


@pytest.mark.parametrize("page", ["config.md", "sources.md", "cleaning.md", "steps.md"])
def test_the_examples_load(page):
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.S)
    configs = [load_config(parse_yaml(example, page)) for example in examples]
    assert configs
    assert Config() not in configs
    assert all(steps_named(*step) for config in configs for entry in config.curate for step in entry.items())
