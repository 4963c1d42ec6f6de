"""What a launch checks of conversations and prompts, and how they are saved and read again."""

from collections.abc import Mapping
from typing import Any

import orjson
import pyarrow as pa

from beam_tok.blocks import PARTS
from beam_tok.chat.messages import Conversation
from beam_tok.chat.parts import Pair, parts_in
from beam_tok.config import Config, SourceConfig
from beam_tok.config.chat import ChatConfig
from beam_tok.config.template import parse_template
from beam_tok.errors import ConfigError, listed
from beam_tok.plan.model import Plan
from beam_tok.sources.fields import text_fields
from beam_tok.sources.parts import TOOLS, VARIABLES

_MESSAGES, _FIELDS = "messages", "fields"


def check_parts(plan: Plan) -> None:
    config = plan.config
    for source in (source for source in config.sources if source.has_parts):
        for step in plan.steps(source.name).values():
            if step.rewrites and not step.fits_parts:
                raise ConfigError(
                    f'The step {step.title} rewrites whole pages, but source "{source.name}" is tokenized from its '
                    f"{'messages' if source.chat else 'prompts and completions'}. Give that source a curate of its "
                    "own, without this step or a preset that holds it, such as curate: []."
                )
    names = (column.name for source in plan.sources.values() for column in source.columns)
    saved = saved_types(config) if config.save_documents or config.save_dropped else {}
    if clash := next((name for name in names if name.lower() in saved), None):
        raise ConfigError(
            f'Saved documents hold their conversation or prompt in a column named "{clash.lower()}", so no other can '
            "have that name. Take it out of keep_columns, or have its step add another."
        )


def saved_types(config: Config) -> dict[str, pa.DataType]:
    """The saved documents of all sources share one schema."""
    has_chat = any(source.chat for source in config.sources)
    types = dict.fromkeys((_MESSAGES, TOOLS, VARIABLES), pa.large_string()) if has_chat else {}
    if fields := sorted({field for s in config.sources if s.prompt is not None for field in text_fields(s)}):
        types[_FIELDS] = pa.struct(dict.fromkeys(fields, pa.large_string()))
    return types


def _saved_values(parts: Conversation | Pair) -> dict[str, Any]:
    if isinstance(parts, Pair):
        return {_FIELDS: parts.values}
    values = {_MESSAGES: parts.messages, TOOLS: parts.tools, VARIABLES: parts.variables}
    return {name: orjson.dumps(value) for name, value in values.items() if value is not None}


def with_saved_parts(documents: pa.Table, config: Config) -> pa.Table:
    values = list(map(_saved_values, parts_in(documents[PARTS]))) if PARTS in documents.column_names else []
    for name, type in saved_types(config).items():
        column = pa.array([each.get(name) for each in values], type) if values else pa.nulls(len(documents), type)
        documents = documents.append_column(name, column)
    return documents


def reading_saved_parts(source: SourceConfig, origins: list[dict[str, Any]]) -> SourceConfig:
    """Unless the source says what its text is, saved conversations and prompts are read as what they were."""
    if source.has_segments or source.template is not None or "text_field" in source.model_fields_set or not origins:
        return source
    first, *others = map(settings_to_read, origins)
    if any(other != first for other in others):
        raise ConfigError(
            f'Source "{source.name}" reads the saved documents of {listed(each["name"] for each in origins)}, which '
            "are not tokenized alike. Give each a source with its name as subset; or, for plain text, set "
            "text_field: text."
        )
    return source.model_copy(update=first)


def settings_to_read(origin: Mapping[str, Any]) -> dict[str, Any]:
    if chat := origin.get("chat"):
        # The saved messages already hold the system prompt. A kept column of that name has not been curated.
        return {"chat": ChatConfig.model_validate({**chat, "field": _MESSAGES, "system_field": ""})}
    return {key: _with_saved_fields(origin[key]) for key in ("prompt", "completion") if origin.get(key) is not None}


def _with_saved_fields(text: str) -> str:
    template = parse_template(text)
    literals = tuple(literal.replace("{", "{{").replace("}", "}}") for literal in template.literals)
    return template._replace(literals=literals).fill({field: f"{{{_FIELDS}.{field}}}" for field in template.fields})
