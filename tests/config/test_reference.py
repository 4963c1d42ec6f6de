"""The manual's tables of keys and steps, held against the code."""

import re
import typing

import pytest

from beam_tok.config import Config
from beam_tok.config.loading import setting_keys
from beam_tok.pipeline.steps import STEPS
from tests.config.reference import PAGES, TABLE, settings_under, with_tables

CONFIG_PAGE, STEPS_PAGE = (path.read_text(encoding="utf-8") for path in PAGES)


@pytest.mark.parametrize("page", [CONFIG_PAGE, STEPS_PAGE], ids=["config", "steps"])
def test_the_tables_are_current(page):
    assert with_tables(page) == page, "Run python -m tests.config.reference"


def test_every_key_of_the_config_has_a_row():
    # These sections have the keys of a top-level section or of a step.
    elsewhere = ("sources.0.filter.", "sources.0.normalize.", "dedup.")
    headings = {"sources", "normalize", "filter", "tokenizer", "mix", "validation", "pack"}
    in_rows = re.findall(r"`(.*?)`", "".join(re.findall(r"^\|(.*?)\|", CONFIG_PAGE, re.M)))
    assert {key for key in setting_keys(Config) if not key.startswith(elsewhere)} - set(in_rows) == headings


def test_every_step_has_a_section_with_its_table():
    sections = re.findall(r"^#+ `(\w+)`\n(?:(?!#).*\n)*?<!-- keys: \1 -->", STEPS_PAGE, re.M)
    assert sorted(sections) == sorted(STEPS)


def choices_in(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return [choice for choice in typing.get_args(annotation) if isinstance(choice, str) and choice != "off"]
    return [choice for inner in typing.get_args(annotation) for choice in choices_in(inner)]


def test_a_description_names_every_choice():
    for name in set(" ".join(TABLE.findall(CONFIG_PAGE + STEPS_PAGE)).split()) - {"curate"}:
        for key, setting in settings_under(name, ()).items():
            assert all(f"`{choice}`" in setting.description for choice in choices_in(setting.annotation)), key
