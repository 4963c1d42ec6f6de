"""Filters, from the cheapest to the dearest. A document is dropped under the first one that it fails."""

import inspect
import unicodedata
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.blocks import CONDITION, Block, Mask, document_columns
from beam_tok.config import Config, FilterConfig, SourceConfig
from beam_tok.config.values import Condition
from beam_tok.text.custom import UserFilter, find_filter
from beam_tok.text.dependencies import FILE_OF, Watch, imported_code, library_versions, named_files
from beam_tok.text.language import LanguageFilter
from beam_tok.text.normalize import as_mask

# Marks the documents to drop, by reason.
Filter = Callable[[Block], Mapping[str, Mask]]

_COMPARISONS = {
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
    "==": "equal",
    "!=": "not_equal",
}


def condition_column(condition: Condition) -> str:
    return f"{CONDITION}{condition.column} {condition.column_type}"


def build_filters(config: FilterConfig, user_filters: list[UserFilter]) -> list[Filter]:
    filters = [_by_condition(condition) for condition in config.conditions]
    if config.min_chars or config.max_chars:
        filters.append(_by_length(config))
    if config.languages:
        language = LanguageFilter(config.languages, config.language_threshold)
        filters.append(lambda block: {"language": language.rejects(block.array("text"))})
    return filters + [_by_user(user_filter) for user_filter in user_filters]


def filter_dependencies(config: Config, source: SourceConfig, watch: Watch) -> dict[str, str]:
    """All beside the settings that decides which of a source's documents stay, and in what form."""
    filters = config.filter_for(source)
    facts = library_versions("pycld2") if filters.languages else {}
    if config.normalize.unicode != "none":
        facts["the version of Python's Unicode tables"] = unicodedata.unidata_version
    for index, custom in enumerate(filters.custom):
        watched = {key: value for key, value in custom.args.items() if key not in custom.unwatched}
        for argument, digest in named_files(watched, watch).items():
            facts[f"{FILE_OF}filter.custom.{index}.args.{argument}"] = digest
        if module := inspect.getmodule(find_filter(custom)):
            facts |= imported_code(module)
    return facts


def _by_length(config: FilterConfig) -> Filter:
    def judge(block: Block) -> dict[str, Mask]:
        lengths = pc.utf8_length(block.array("text")).to_numpy()
        return {"too_short": lengths < (config.min_chars or 0), "too_long": lengths > (config.max_chars or np.inf)}

    return judge


def _by_condition(condition: Condition) -> Filter:
    """A missing value fails every condition."""

    def judge(block: Block) -> dict[str, Mask]:
        values = block.array(condition_column(condition))
        if condition.operator in _COMPARISONS:
            passes = as_mask(pc.call_function(_COMPARISONS[condition.operator], [values, condition.values[0]]))
        else:
            is_in = as_mask(pc.is_in(values, pa.array(condition.values, values.type)))
            passes = is_in if condition.operator == "in" else ~is_in & as_mask(values.is_valid())
        return {f"where_{condition.column}": ~passes}

    return judge


def _by_user(user_filter: UserFilter) -> Filter:
    def judge(block: Block) -> dict[str, Mask]:
        reasons = np.array(user_filter.reasons(document_columns(block.table).to_pylist()), dtype=object)
        return {reason: reasons == reason for reason in sorted(set(reasons) - {""})}

    return judge
