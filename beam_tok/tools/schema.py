"""The config's JSON Schema, built from the settings' annotations and docstrings.

The schema describes what a user may write, which is more than the annotations say: `32MB` for a number, one item for a
list, `true` for a section. Pydantic's own schema would reject those. Rules that relate several settings are left to the
loader, so the schema accepts a few configs that the loader rejects.
"""

import ast
import datetime
import functools
import inspect
import itertools
import json
import string
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, JsonValue
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined, to_jsonable_python

from beam_tok.config import Config, CustomFilter, SourceConfig, TokenizerConfig, TrainConfig
from beam_tok.config.source import ChatConfig
from beam_tok.config.tokenizer import FimConfig
from beam_tok.config.values import MAIN_SETTINGS, Size, Steps, Text, Whole, format_size
from beam_tok.corpus.step import CorpusStep
from beam_tok.curation.step import Step
from beam_tok.curation.steps import fineweb, fineweb2
from beam_tok.pipeline.steps import STEPS, step_class

Schema = dict[str, Any]

# These sections are made from a step's fields when the module is imported, so they have no source to read.
_COPIED_FROM: dict[type, type] = {
    fineweb2.RepetitionLimits: fineweb.GopherRepetition,
    fineweb2.QualityLimits: fineweb.GopherQuality,
    fineweb2.LayoutLimits: fineweb.FineWebQuality,
    fineweb2.C4Limits: fineweb.C4,
}


class Setting(NamedTuple):
    name: str
    annotation: Any
    description: str  # its first paragraph stands alone, and the others give details
    default: JsonValue  # as a user would write it, or None if the setting is unset by default
    is_required: bool


def settings_of(section: type[BaseModel]) -> list[Setting]:
    """Return the settings that a user may write in a section, a step or a preset."""
    fields = dict(section.model_fields)
    if issubclass(section, CorpusStep):
        del fields["when"]
    elif section is fineweb.FineWeb:
        fields["when"] = Step.model_fields["when"]
    owners = [*_COPIED_FROM.get(section, section).__mro__, Step]
    return [
        Setting(
            name,
            field.rebuild_annotation(),
            next((_docstrings(owner)[name] for owner in owners if name in _docstrings(owner)), ""),
            _written_default(field),
            field.is_required() and (section, name) != (SourceConfig, "name"),  # the loader names unnamed sources
        )
        for name, field in fields.items()
    ]


def step_description(name: str) -> str:
    return _unwrapped(step_class(name).__doc__ or "")


@functools.cache
def _docstrings(section: type) -> dict[str, str]:
    """Return the docstring under each field that a class defines itself."""
    if not section.__module__.startswith("beam_tok."):
        return {}
    classes = [node for node in _module_body(section.__module__) if isinstance(node, ast.ClassDef)]
    body = next((node.body for node in classes if node.name == section.__name__), [])
    return {
        ast.unparse(field.target): _unwrapped(ast.literal_eval(below.value))
        for field, below in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


@functools.cache
def _module_body(name: str) -> list[ast.stmt]:
    return ast.parse(inspect.getsource(sys.modules[name])).body


def _unwrapped(docstring: str) -> str:
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in docstring.strip().split("\n\n"))


def _written_default(field: FieldInfo) -> Any:
    if field.default in (PydanticUndefined, None, ()):  # a factory makes an empty section, or depends on other settings
        return None
    if _is_kind(Size, field.metadata):
        return format_size(field.default).replace(" ", "")
    return to_jsonable_python(field.default)


def _is_kind(kind: Any, marks: Sequence[Any]) -> bool:
    """Whether an annotation with these marks is parsed as this kind of value is."""
    return all(mark in marks for mark in kind.__metadata__ if isinstance(mark, BeforeValidator))


# A form is one way to write a value: a schema with a single type. `_any_of` joins the forms of a setting.
_NULL = {"type": "null"}
_STRING = {"type": "string"}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_OWN_STEP = "[^,.:]*[.:][^,]*"  # a dotted path

# What may stand in place of a whole section: its path, or a switch that takes its defaults.
_SHORT_FORMS: dict[type, str] = {
    **dict.fromkeys((SourceConfig, TokenizerConfig, CustomFilter), "string"),
    **dict.fromkeys((TrainConfig, ChatConfig, FimConfig), "boolean"),
}
# YAML reads a token such as [SEP] as a list, and the tokenizer's settings take that.
_TOKENS = ("bos", "eos", "pad", "add_tokens")


def _any_of(forms: Iterable[Schema]) -> Schema:
    """Join forms into one schema.

    A keyword such as `properties` applies only to values of its own type, so the forms can share one schema. A
    validator then reports the misspelled key itself. With `anyOf`, it would report only that no form matched.
    """
    forms = list(forms)
    schema: Schema = {"type": list(dict.fromkeys(form["type"] for form in forms))}
    strings = []
    for form in forms:
        keywords = {key: value for key, value in form.items() if key != "type"}
        if form["type"] == "string":
            strings.append(keywords)
        else:
            schema |= keywords
    if not all(strings):  # any string will do
        return schema
    # An enum rejects values of other types too, but each comes with a pattern, which passes those.
    return schema | ({"anyOf": strings} if len(strings) > 1 else dict(*strings))


def _any_case(words: Iterable[str]) -> str:
    """Return a pattern for these words in any case, with hyphens or underscores. JSON Schema has no flag for that."""
    either = {"_": "[_-]"} | {letter: f"[{letter}{letter.upper()}]" for letter in string.ascii_lowercase}
    return rf"\s*({'|'.join(word.translate(str.maketrans(either)) for word in words)})\s*"


def _matching(pattern: str, expected: str) -> Schema:
    """Return the form of a string that matches a pattern. Editors show `patternErrorMessage` if it doesn't."""
    return {"type": "string", "pattern": f"^({pattern})$", "patternErrorMessage": f"Expected {expected}."}


def _choice(words: Sequence[str]) -> list[Schema]:
    return [{"type": "string", "enum": list(words)}, _matching(_any_case(words), f"one of: {', '.join(words)}")]


def _switch() -> list[Schema]:
    words = _any_case("true false yes no on off t f y n 0 1".split())
    return [{"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 1}, _matching(words, "true or false")]


def _number(kind: type, marks: Sequence[Any]) -> list[Schema]:
    if kind is float:
        unit, example = "%", "0.1 or 10%"
    elif _is_kind(Size, marks):
        unit, example = "([kmgtKMGT][iI]?)?[bB]?", "64MB or 1GiB"
    elif _is_kind(Whole, marks):
        unit, example = "", "2048"
    else:
        unit, example = "[kmbgtKMBGT]", "1000, 1e9 or 10B"
    bounds = {word: getattr(mark, key) for mark in marks for key, word in _BOUNDS.items() if hasattr(mark, key)}
    pattern = rf"\s*[+-]?[0-9.][0-9.,_ ]*([eE][+-]?[0-9]+)?\s*({unit})?\s*"
    return [
        {"type": "number" if kind is float else "integer", **bounds},
        _matching(pattern, f"a number, as in {example}"),
    ]


def _reference(name: str) -> Schema:
    return {"allOf": [{"$ref": f"#/definitions/{name}"}]}  # draft 7 ignores the keywords beside a bare $ref


class _Builder:
    """Turns annotations into forms, and collects the definitions that those refer to."""

    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}

    def forms(self, annotation: Any, marks: Sequence[Any] = ()) -> list[Schema]:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if annotation is JsonValue:
            return [{"type": kind} for kind in ("string", "number", "boolean", "array", "object", "null")]
        if origin is Annotated:
            own = [each for mark in arguments[1:] for each in getattr(mark, "metadata", [mark])]
            return self.forms(arguments[0], [*own, *marks])
        if origin in (Union, types.UnionType):
            return [form for member in arguments for form in self.forms(member, marks)]
        if annotation is types.NoneType:
            return [_NULL]
        if annotation == fineweb.Off:
            return [{"type": "boolean", "not": {"const": True}}, *_choice(["off", "false", "no", "none"])]
        if origin is Literal:
            return _choice([word for word in arguments if isinstance(word, str)]) + _switch() * (True in arguments)
        if origin is tuple:
            return self._step_list() if _is_kind(Steps, marks) else _one_or_many(self.forms(arguments[0]))
        if origin is dict:
            return [{"type": "object", "additionalProperties": _any_of(self.forms(arguments[1]))}]
        if annotation is bool:
            return _switch()
        if annotation in (int, float):
            return _number(annotation, marks)
        if annotation is str:
            return [_STRING, {"type": "integer"}] if _is_kind(Text, marks) else [_STRING]
        if annotation is datetime.date:
            return [_matching(r"[0-9]{4}-[0-9]{2}-[0-9]{2}.*", "a date, as in 2024-07-26")]
        short = [{"type": _SHORT_FORMS[annotation]}] if annotation in _SHORT_FORMS else []
        return [self._section(annotation), *short]

    def keys(self, section: type[BaseModel]) -> Schema:
        """Return the keywords that check a section's keys and their values."""
        settings, properties = settings_of(section), {}
        for setting in settings:
            forms = self.forms(setting.annotation)
            if section is TokenizerConfig and setting.name in _TOKENS:
                forms = [*(form for form in forms if form["type"] != "array"), {"type": "array"}]
            default = {} if setting.default is None else {"default": setting.default}
            blank = [] if setting.is_required else [_NULL]
            properties[setting.name] = {"description": setting.description, **default, **_any_of(forms + blank)}
        required = [setting.name for setting in settings if setting.is_required]
        return {"properties": properties, "additionalProperties": False} | ({"required": required} if required else {})

    def _section(self, section: type[BaseModel]) -> Schema:
        if section.__name__ not in self.definitions:
            self.definitions[section.__name__] = {}  # a source may hold steps, which may hold sources
            self.definitions[section.__name__] = self.keys(section)
        return {"type": "object", **_reference(section.__name__)}

    def _step_list(self) -> list[Schema]:
        """Return the forms of `curate`. One mapping may hold all steps, and one string may name several."""
        if "steps" not in self.definitions:
            self.definitions["steps"] = {}
            self.definitions["steps"] = self._steps()
        steps = _reference("steps")
        item = {"type": ["object", "string"], "minProperties": 1, "maxProperties": 1, **steps}
        return [{"type": "array", "items": item}, {"type": "object", **steps}, _STRING]

    def _steps(self) -> Schema:
        """Return the keywords that check steps, which are names in a string or the keys of a mapping."""
        by_name = {}
        for name in STEPS:
            forms = [self._section(step_class(name)), _NULL]
            for setting in settings_of(step_class(name)):
                if setting.name == MAIN_SETTINGS.get(name):
                    forms += [form for form in self.forms(setting.annotation) if form["type"] in ("string", "array")]
            by_name[name] = {"description": step_description(name), **_any_of(forms)}
        respelled = {
            f"^(?!{name}$){_any_case([name])}$": {"$ref": f"#/definitions/steps/properties/{name}"} for name in STEPS
        }
        own = {
            "description": "A step of your own, by the dotted path of its function or class. It takes any settings.",
            "type": ["object", "null"],
            "properties": self.keys(Step)["properties"],
        }
        one = f"({_any_case(STEPS)}|{_OWN_STEP})"
        names = _matching(f"{one}(,{one})*", "the name of a built-in step, or the dotted path of your own")
        return {
            "properties": by_name,
            "patternProperties": {**respelled, "[.:]": own},
            "additionalProperties": False,
            "anyOf": _any_of([{"type": "string", "enum": list(STEPS)}, names])["anyOf"],
        }


def _one_or_many(item: list[Schema]) -> list[Schema]:
    return [{"type": "array", "items": _any_of(item)}, *item]


def config_schema() -> Schema:
    """Return the schema. It follows draft 7, which editors support best."""
    builder = _Builder()
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "beam-tok config",
        "type": ["object", "null"],
        **builder.keys(Config),
        "definitions": builder.definitions,
    }


def schema_text() -> str:
    """Return the schema as JSON, with one line for each setting so that a change to it is easy to review."""

    def dump(value: Any, indent: str) -> str:
        if not isinstance(value, dict) or "description" in value or "$ref" in value:
            return json.dumps(value)
        lines = [f"{indent}  {json.dumps(key)}: {dump(item, indent + '  ')}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

    return dump(config_schema(), "") + "\n"
