"""The base class of all settings, and values as people type them: 1e9, 10B, 64MB, 5%, score >= 3."""

import codecs
import functools
import os
import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator
from pydantic_core import to_jsonable_python

from beam_tok import languages
from beam_tok.errors import ConfigError


class Section(BaseModel):
    """A group of settings, which are its fields.

    A docstring under each field describes it to users. `tools/schema.py` reads those docstrings from the source. Their
    first paragraphs fill the manual's tables, and editors show all paragraphs.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return {key: value for key, value in given.items() if value is not None or key not in cls.model_fields}


_NUMBER = re.compile(r"([+-]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e[+-]?\d{1,3})?)\s*([a-z]*|%)", re.ASCII)
_THOUSANDS = re.compile(r"(?<=\d)[, ](?=\d{3}(?!\d))|(?<=\d)_(?=\d)")
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_ALL_UNITS = (
    _SIZE_UNITS | _COUNT_UNITS | {"%": Decimal("0.01")}
)  # the later units win, so B is a billion and not a byte
_LIKE_A_NUMBER = re.compile(r"\W*\d")
_DATE_OR_TIME = re.compile(r"\d{4}[-/]\w|\d{8}T|\d\d?:\d\d")
_OPERATOR = re.compile(r"(<=|>=|==|!=|<|>|=| not in | in )")


def _quantity(text: str, units: Mapping[str, int | Decimal]) -> tuple[Decimal, str] | None:
    """Parse a number that may have one of these units. Return its value and the unit."""
    match = _NUMBER.fullmatch(_THOUSANDS.sub("", text.strip().lower()))
    return (Decimal(match[1]) * units[match[2]], match[2]) if match and match[2] in units else None


def _whole_number(units: dict[str, int], examples: str) -> BeforeValidator:
    def parse(value: Any) -> int:
        is_scalar = isinstance(value, str | int | float) and not isinstance(value, bool)
        if is_scalar and (quantity := _quantity(str(value), units)):
            number, unit = quantity
            if number == number.to_integral_value() or (unit and units is _SIZE_UNITS):
                return int(number)
        raise ValueError(f"write a whole number, such as {examples}")

    return BeforeValidator(parse)


def _share(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("write a number, such as 0.1 or 10%")
    if isinstance(value, str) and re.fullmatch(r"\d{1,9}(\.\d{1,30})?\s*%", value.strip(), re.ASCII):
        return float(Decimal(value.strip()[:-1].strip()) / 100)
    return value


def _text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool | float):
        raise ValueError("it must be text; put it in quotes")
    if isinstance(value, str) and "\0" in value:
        raise ValueError("remove the NUL character")
    return str(value) if isinstance(value, int) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _comma_list(value: Any) -> Any:
    items = _as_list(value)
    return [word for item in items for word in (map(str.strip, item.split(",")) if isinstance(item, str) else [item])]


def _choice(value: Any) -> Any:
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


def _delimiter(given: str) -> str:
    character = "\t" if given.lower() in ("\\t", "tab") else given
    if len(character) != 1 or character in '"\r\n':
        raise ValueError('it must be one character, such as ";", or the word tab')
    return character


def _escape(given: str) -> str:
    character = "\\" if given.lower() in ("\\\\", "backslash") else given
    if len(character) != 1 or character.isspace() or character == '"':
        raise ValueError("it must be one character, or the word backslash; doubled quotes need no setting")
    return character


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError("name an encoding that Python knows, such as utf-8, utf-16 or cp1252") from None
    return codecs.lookup(name).name.removesuffix("-sig")


class Condition(NamedTuple):
    """A test of one column, such as `score >= 3` or `language in [en, de]`."""

    column: str
    operator: str
    values: tuple[Any, ...]
    words: tuple[str, ...]  # the values as they were written

    @classmethod
    def parse(cls, text: str) -> "Condition":
        parts = [part.strip() for part in _OPERATOR.split(text, maxsplit=1)]
        if len(parts) < 3 or not all(parts) or "!" in parts[0]:
            raise ValueError('write a column, a comparison and a value, such as "score >= 3" or "lang in [en, de]"')
        column, operator, value = parts
        words = value.strip("[]()").split(",") if operator.endswith("in") else [value]
        if len(words) > 1 and re.search(r"(?<![\w.'\"])[1-9]\d{0,2},\d{3}\b", value) and re.search(", |,0", value):
            raise ValueError("commas separate a list's items, so write 1,000 as 1000 or 1k there")
        values = tuple(_literal(word.strip(), is_ordered=operator[0] in "<>") for word in words)
        if len({type(value) for value in values}) > 1:
            raise ValueError("give values of one kind; put them in quotes to compare them as text")
        return cls(column, "==" if operator == "=" else operator, values, tuple(map(str.strip, words)))

    @property
    def column_type(self) -> str:
        return {bool: "bool", float: "float", str: "string"}[type(self.values[0])]

    @property
    def quoted(self) -> str:
        """The same condition with its values in quotes, which compares them as text."""
        words = ", ".join(f"'{word}'" for word in self.words)
        return f"{self.column} {self.operator} {f'[{words}]' if self.operator.endswith('in') else words}"

    def check_column(self, types: set[str]) -> None:
        """Raise an error if a column whose values have these types holds numbers, and the value is meant as one."""
        for value in self.values if types and types <= {"int", "float"} and self.column_type == "string" else ():
            # Text that spells a number was put in quotes, which asks for a comparison of texts.
            if not _quantity(value, {"": 1}) and (self.operator[0] in "<>" or _LIKE_A_NUMBER.match(value)):
                raise ConfigError(
                    f'A condition compares "{self.column}", which holds numbers, with the text "{value}". '
                    "Write a number without quotes, such as 1500, 2.5M, 64kB or 10%."
                )


def _literal(word: str, *, is_ordered: bool) -> bool | float | str:
    if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"":
        return word[1:-1]
    if re.search(r"[<>=]| (and|or) ", word):
        raise ValueError("give one comparison in each item of the list; a document must pass them all")
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    if quantity := _quantity(word, _ALL_UNITS):
        return float(quantity[0])
    if is_ordered and _LIKE_A_NUMBER.match(word) and not _DATE_OR_TIME.match(word):
        raise ValueError("write a number, such as 1500, 2.5M, 64kB or 10%; or put it in quotes to compare it as text")
    return word


def _condition(text: str) -> str:
    Condition.parse(text)
    return text


OTHERS = "*"  # among the keys of a setting that gives a number for each value of a column


def key_for(value: str | None, keys: Collection[str], column: str) -> str | None:
    """Return the key that names a value of a column, if one does. A language may be spelled in any way."""
    if value and column == languages.COLUMN:
        return _closest_name(tuple(keys), value)
    return value if value in keys else None


_closest_name = functools.lru_cache(maxsize=8192)(languages.closest_name)  # each block asks for the same labels


def check_keys(keys: Collection[str], column: str) -> None:
    """Raise ValueError if two keys are spellings of one language, since only the first would count."""
    by_label: dict[str, list[str]] = {}
    for key in keys if column == languages.COLUMN else ():
        label = languages.label_of(key)
        for other in by_label.setdefault(label, []):
            # Where one is narrower, as zh-Hans is beside zh, it is chosen in either order.
            if languages.closest_name([other, key], label) != languages.closest_name([key, other], label):
                raise ValueError(f'"{other}" and "{key}" mean the same language; keep one')
        by_label[label].append(key)


# What a value right after the step's name sets.
MAIN_SETTINGS = {"where": "conditions", "dedup": "method", "language": "keep"}


def _steps(given: Any) -> Any:
    """Turn a list of names and {name: settings} into one in which every step has the second form."""
    items = [dict([pair]) for pair in given.items()] if isinstance(given, Mapping) else _comma_list(given)
    steps = []
    for item in items:
        step = {item: {}} if isinstance(item, str) else item
        if not isinstance(step, Mapping) or len(step) != 1 or not isinstance(name := next(iter(step)), str):
            raise ValueError("give each step as a name, or as {name: {setting: value}}; indent settings under the name")
        if (setting := MAIN_SETTINGS.get(name.strip().lower())) and isinstance(step[name], str | list | tuple):
            step = {name: {setting: step[name]}}
        if not isinstance(step[name], Mapping | None):
            raise ValueError(f"the settings of {name} must be keys and values, as in {{{name}: {{setting: value}}}}")
        steps.append({name.strip(): to_jsonable_python(step[name] or {})})
    return steps


def is_dotted(step: str) -> bool:
    """Whether a step's name is the path of one of the user's own."""
    return "." in step or ":" in step


# A length takes no unit, since "2k" could mean 2000 or 2048.
Whole = Annotated[int, _whole_number({"": 1}, "2048")]
Length = Annotated[Whole, Field(ge=1, le=2**31 - 1)]
Count = Annotated[int, _whole_number(_COUNT_UNITS, "1000, 1e9 or 10B"), Field(ge=1, le=10**18)]
Size = Annotated[int, _whole_number(_SIZE_UNITS, "64MB or 1GiB"), Field(ge=1, le=10**18)]
Positive = Annotated[float, BeforeValidator(_share), Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, BeforeValidator(_share), Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, BeforeValidator(_share), Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]
Words = Annotated[tuple[Text, ...], BeforeValidator(_comma_list)]
Delimiter = Annotated[Text, AfterValidator(_delimiter)]
Escape = Annotated[Text, AfterValidator(_escape)]
Encoding = Annotated[Text, AfterValidator(_encoding)]
Conditions = Annotated[tuple[Annotated[Text, AfterValidator(_condition)], ...], BeforeValidator(_as_list)]
Steps = Annotated[tuple[dict[str, dict[str, JsonValue]], ...], BeforeValidator(_steps)]
AnyCase = BeforeValidator(_choice)
OneOrMany = BeforeValidator(_as_list)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.3g} {unit}" if size < 999.5 else f"{size:,.0f} {unit}"
