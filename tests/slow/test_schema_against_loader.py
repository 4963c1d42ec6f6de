"""The schema accepts whatever the loader does, and both reject an unknown key in any section."""

import ast
import contextlib
import functools
import json

import pytest
from jsonschema import Draft7Validator
from pydantic import ValidationError

from beam_tok.config import Config, load_config
from beam_tok.config.declarations import section_in
from beam_tok.errors import ConfigError
from beam_tok.pipeline.steps import STEPS, named_steps, step_class
from beam_tok.tools.schema import config_schema, settings_of
from tests.support import ROOT

SCHEMA = config_schema()
VALIDATOR = Draft7Validator(SCHEMA)

WORDS = "a|a, b|a > 1|my.step|pii|5|1e3|1,000|1_000|2.0|+.5|10%|10 %|1k|1B|32MB|1.5GiB|yes|OFF|none|Exact|Best-Fit|only"
VALUES = [None, True, False, 0, 1, 50, 0.5, 2.0, *WORDS.split("|"), [], ["a"], [["a"]], [5], ["a > 1"], {}, {"a": 1}]


def sections_under(section, found):
    if section not in found:
        found.append(section)
        for inner in filter(None, (section_in(setting.annotation) for setting in settings_of(section))):
            sections_under(inner, found)
    return found


SECTIONS = functools.reduce(lambda found, root: sections_under(root, found), [Config, *map(step_class, STEPS)], [])


def test_the_schema_is_valid():
    Draft7Validator.check_schema(SCHEMA)


def rejects(section, key, value):
    """Whether the loader finds fault with this value itself, whatever other settings it may need."""
    try:
        section.model_validate({key: value})
    except ValidationError as error:
        return any(problem["loc"][:1] == (key,) for problem in error.errors())
    return False


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.__name__)
def test_each_setting_takes_the_values_that_the_loader_takes(section):
    keys = SCHEMA if section is Config else SCHEMA["definitions"][section.__name__]
    assert rejects(section, "wrong", 1)
    assert keys["additionalProperties"] is False
    for key, schema in keys["properties"].items():
        validator = VALIDATOR.evolve(schema=schema)
        if "default" in schema:
            assert validator.is_valid(schema["default"]), key
            assert not rejects(section, key, schema["default"]), key
        # The steps in `curate` are checked later, and no one means a number as a date.
        for value in VALUES if key not in ("curate", "chat_date") else ():
            assert validator.is_valid(value) or rejects(section, key, value), (key, value)


def literal(node):
    """Return the value of an expression, with a path in place of each part that is not a literal."""
    if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
        return {key.value: literal(value) for key, value in zip(node.keys, node.values, strict=True)}
    if isinstance(node, ast.List | ast.Tuple):
        return list(map(literal, node.elts))
    return node.value if isinstance(node, ast.Constant) and not isinstance(node.value, bytes) else "some/path"


def configs_in_tests():
    """Yield each top-level setting, source and step that the tests spell out, as a config."""
    for path in ROOT.glob("tests/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.keyword) and node.arg in Config.model_fields:
                yield {node.arg: literal(node.value)}
            elif isinstance(node, ast.Dict) and isinstance(given := literal(node), dict):
                yield from (given, {"sources": [given]}, {"curate": [given]})


def test_the_configs_that_the_tests_use_pass_if_they_load():
    loaded = []
    for given in {json.dumps(given, default=str): given for given in configs_in_tests()}.values():
        with contextlib.suppress(ConfigError):
            config = load_config(given)
            for holder in (config, *config.sources):
                named_steps(holder.curate or ())
            loaded.append(given)
    assert len(loaded) > 500
    assert [given for given in loaded if not VALIDATOR.is_valid(given)] == []
