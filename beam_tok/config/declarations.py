"""What each setting declares about itself, in its field's annotation: what it affects, and whether it is a path.

    limit: Annotated[Count | None, Affects.READING] = None

Resuming, cache keys and the Dagster assets get their lists of settings from these declarations. Every field of `Config`
and of a source has one. A field of an inner section that has none shares its section's.
"""

import enum
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.fields import FieldInfo


class Affects(enum.Flag):
    """The parts of a run whose results a setting can change. Several are joined with `|`."""

    NOTHING = 0  # the output is the same whatever its value
    READING = enum.auto()  # which records are read, and what text and columns they give
    CURATION = enum.auto()  # which documents are kept, and how they are rewritten
    TOKENS = enum.auto()  # the ids of a whole document
    LAYOUT = enum.auto()  # how documents are cut, chosen and arranged into splits, rows and files


class Compared(enum.Enum):
    """How two runs are compared on a setting that only leads to a result: a list of files, steps or a tokenizer."""

    BY_VALUE = enum.auto()  # the default, which is always safe
    BY_RESULT = enum.auto()  # the result is compared in place of the value, so a file may move
    BY_RESULT_IN_CACHE = enum.auto()  # a resume compares the value, and a cache key holds only the result


# Marks a field whose texts are paths, in which `${NAME}` is expanded.
IS_PATH = "is a path"


class Declaration(NamedTuple):
    affects: Affects
    compared: Compared = Compared.BY_VALUE


def declaration_of(field: FieldInfo, inherited: Declaration | None = None) -> Declaration:
    """Return what a field declares, or else its section's declaration. Raise an error if there is neither."""
    marks = {type(mark): mark for mark in field.metadata}
    if Affects in marks:
        return Declaration(marks[Affects], marks.get(Compared, Compared.BY_VALUE))
    if inherited is None:
        raise TypeError(f"A setting doesn't declare what it affects. Add Affects to the annotation of {field!r}.")
    return inherited


def keys_affecting(section: type[BaseModel], parts: Affects) -> set[str]:
    """Return the names of the section's own fields that affect any of these parts of a run."""
    return {name for name, field in section.model_fields.items() if declaration_of(field).affects & parts}


def values_where(
    section: BaseModel, is_wanted: Callable[[Declaration], bool], inherited: Declaration | None = None
) -> dict[str, Any]:
    """Return the section as JSON values, with only those settings, at any depth, whose declarations are wanted."""

    def chosen(value: Any, dumped: Any, declaration: Declaration) -> Any:
        if isinstance(value, BaseModel):
            return values_where(value, is_wanted, declaration)
        if isinstance(value, tuple):
            return [chosen(*pair, declaration) for pair in zip(value, dumped, strict=True)]
        return dumped

    values = {}
    for name, dumped in section.model_dump(mode="json").items():
        declaration = declaration_of(type(section).model_fields[name], inherited)
        if is_wanted(declaration):
            values[name] = chosen(getattr(section, name), dumped, declaration)
    return values


def section_in(annotation: Any) -> type[BaseModel] | None:
    """Return the class of the section that a field holds, alone, optionally or in a list."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, typing.get_args(annotation))), None)


def fields_along(section: type[BaseModel], keys: Sequence[str]) -> Iterator[FieldInfo]:
    """Yield the fields that a dotted key leads through, up to the first that holds no section."""
    if keys and (field := section.model_fields.get(keys[0])):
        yield field
        if inner := section_in(field.annotation):
            yield from fields_along(inner, keys[1:])


def is_declared_path(section: type[BaseModel], keys: Sequence[str]) -> bool:
    """Whether a text under these keys is a path. A text in place of a whole section stands for that one's `path`."""
    return any(IS_PATH in field.metadata for field in fields_along(section, [*keys, "path"]))
