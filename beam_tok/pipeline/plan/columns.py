"""What a launch decides and checks about each source's columns, long documents, loss masks and conversations."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import orjson
import pyarrow as pa

from beam_tok import languages
from beam_tok.block import COLUMN_TYPES, DETAIL, KEEPER, PARTS
from beam_tok.config import Config, SourceConfig
from beam_tok.config.source import TEMPLATE_ROLES, ChatConfig, parse_template
from beam_tok.corpus.mix import Mix
from beam_tok.curation.step import Step, field_column
from beam_tok.curation.steps.language import Language
from beam_tok.errors import ConfigError, listed
from beam_tok.output.folder import DOCUMENTS
from beam_tok.output.parquet import MASK_COLUMNS, OUR_COLUMNS, USAGE_TYPES, usage_columns, usage_name
from beam_tok.output.reader import Output
from beam_tok.pipeline.plan.model import Plan
from beam_tok.pipeline.steps import curation_steps, deciding_steps, list_steps
from beam_tok.sources.conversations import TOOLS, VARIABLES
from beam_tok.sources.fields import Column, column_value, common_type, lookup, text_fields
from beam_tok.sources.formats.base import BadRecord
from beam_tok.tokens.chat.messages import Conversation
from beam_tok.tokens.chat.texts import Pair, parts_in
from beam_tok.tokens.packing import foreseen_cuts

logger = logging.getLogger(__name__)


def kept_name(field: str) -> str:
    """Return the name of a kept field in the output, which is changed if it clashes with one of our columns."""
    return f"original_{field}" if field.lower() in OUR_COLUMNS or field.startswith("_") else field


def _reading_steps(config: Config, source: SourceConfig) -> list[Step]:
    """Return a source's steps that may read fields. The mix is one if its column is not written anyway.

    Reading no more than that lets a new mix reuse the cached blocks.
    """
    steps, by = list(curation_steps(config, source).values()), config.mixes_by
    written = {*(f for f in source.keep_columns if kept_name(f) == f), *(name for step in steps for name in step.adds)}
    is_mixed = source.to_split != "validation" and not config.is_reference(source.name)
    return [*steps, Mix(by=by)] if by and by not in written and is_mixed else steps


def optional_fields(config: Config, source: SourceConfig) -> list[str]:
    """Return the fields that are read if the records have them."""
    return [*_optional_mix_field(config, source), *[languages.SCRIPT] * _reads_language(config, source)]


def _reads_language(config: Config, source: SourceConfig) -> bool:
    return languages.COLUMN in (*step_fields(config, source), *source.keep_columns)


def _optional_mix_field(config: Config, source: SourceConfig) -> list[str]:
    """Return `mix.by` if the source may lack it, because its share is fixed anyway."""
    steps, by = curation_steps(config, source).values(), config.mixes_by
    others = {name for step in steps for name, _ in step.fields}
    others.update([languages.COLUMN] * _labels_before_reading(steps))
    return [by] if by and source.weight and by in step_fields(config, source).keys() - others - {"source"} else []


def _check_mix_column(config: Config, seen: Mapping[str, Mapping[str, set[str]]]) -> None:
    """Raise an error if no source has the column that the mix goes by, and warn of those that lack it."""
    mixed = [source for source in config.sources if source.to_split != "validation"]
    lacking = [each.name for each in mixed if set(_optional_mix_field(config, each)) - seen[each.name].keys()]
    if lacking and len(lacking) == len(mixed):
        raise ConfigError(
            f'mix.by is "{config.mixes_by}", but no source has that field. Correct it, or have a step add that column.'
        )
    for name in lacking:
        logger.warning(f'Source "{name}" has no field "{config.mixes_by}", so mix.by does not divide its share.')


def step_fields(config: Config, source: SourceConfig) -> dict[str, str]:
    """Return each field that the source's steps read from its records, and the setting that names it."""
    fields: dict[str, str] = {}
    added: set[str] = set()
    for step in _reading_steps(config, source):
        fields |= {field: _setting_of(step, field) for field in dict(step.fields).keys() - added}
        added.update(step.adds)
    return dict(sorted(fields.items()))


def _setting_of(step: Step, field: str) -> str:
    """Say which of a step's settings names a field, for an error."""
    if any(condition.column == field for condition in step.tested):
        return f"the column in the condition of {step.title}"
    keys = (key for key, value in step.model_dump().items() if value in (field, {"highest": field}))
    return f"{next(keys, 'reads')} of {step.title}"


def with_order_advice(error: ConfigError, config: Config, source: SourceConfig) -> ConfigError:
    """Add the likely fix to an error about a missing field, if a step adds that column after another has read it."""
    for step in curation_steps(config, source).values():
        if any(f'has no field "{name}"' in str(error) for name in step.adds):
            return ConfigError(f"{error} Or move {step.title} up in curate, since it adds that column only later.")
    if f'has no field "{languages.COLUMN}"' in str(error):
        return ConfigError(f"{error} Or start curate with the step language, which labels each document.")
    return error


def _with_added_columns(config: Config, kept: dict[str, str]) -> dict[str, str]:
    """Return the types of the kept columns, then of those that steps add. One source may keep what another adds."""
    types = dict(kept)
    for source in config.sources:
        taken = {*(kept_name(field).lower() for field in source.keep_columns), *OUR_COLUMNS, DETAIL, KEEPER, "drop"}
        for step in curation_steps(config, source).values():
            for name, type in step.adds.items():
                alike = (other for other in types if other.lower() == name.lower())
                if name in source.keep_columns:
                    raise ConfigError(
                        f'The step {step.title} adds the column "{name}", but that name is taken by a field that '
                        f'source "{source.name}" keeps. Take it out of keep_columns, or change the step.'
                    )
                if name.lower() in taken or name.startswith("_") or any((o, types[o]) != (name, type) for o in alike):
                    raise ConfigError(
                        f'The step {step.title} adds the column "{name}", but that name is taken. Give another.'
                    )
                taken.add(name.lower())
                types[name] = type
    return types


def named_fields(config: Config, source: SourceConfig) -> dict[str, str]:
    """Return each field that the source's records must have, and the setting that names it."""
    steps = curation_steps(config, source).values()
    optional = _optional_mix_field(config, source)
    others = {field: setting for field, setting in step_fields(config, source).items() if field not in optional}
    if not any("source" in step.reads for step in steps):
        others.pop("source", None)  # see `field_values`
    if _labels_before_reading(steps):
        others.pop(languages.COLUMN, None)
    # A column whose type is given may be too rare to be in the sample.
    others |= {field: "keep_columns" for field in source.keep_columns if field not in source.column_types}
    if source.id_field and source.id_field != "id":  # records without the usual id get a hash
        others[source.id_field] = "id_field"
    text = text_fields(source)
    return text | others | text


def _labels_before_reading(steps: Iterable[Step]) -> bool:
    """Whether a step tells the documents' language before any needs it, so that the records need not have one."""
    for step in steps:
        if isinstance(step, Language) and not any(each.column == languages.COLUMN for each in step.tested):
            return True
        if languages.COLUMN in dict(step.fields):
            break
    return False


def check_conditions(config: Config, source: SourceConfig, records: list[Mapping[str, Any]]) -> None:
    """Raise an error if a condition needs numbers or booleans, and most of the sampled values are other text.

    A few such values are a fault of the data instead, and their records are reported as bad when they are read.
    """
    fields = step_fields(config, source)
    for condition in (each for step in curation_steps(config, source).values() for each in step.tested):
        if condition.column_type == "string" or condition.column not in fields:
            continue
        column = Column(condition.column, condition.column, condition.column_type)
        fitting, texts = 0, []
        for value in (lookup(record, condition.column) for record in records):
            try:
                fitting += column_value(value, column) is not None
            except BadRecord:
                texts += [value] if isinstance(value, str) else []
        if len(texts) > fitting:
            kind = "a number" if condition.column_type == "float" else "a boolean"
            raise ConfigError(
                f'A condition compares "{condition.column}" with {condition.words[0]}, which is read as {kind}, but in '
                f'source "{source.name}" that column holds text, such as {texts[0]!r:.60}. '
                f"To compare as text, write: {condition.quoted}"
            )


def plan_columns(config: Config, seen: Mapping[str, Mapping[str, set[str]]]) -> dict[str, tuple[Column, ...]]:
    """Return the columns to read for each source. `seen` holds the sampled types, by source and field."""
    _check_mix_column(config, seen)
    types: dict[str, set[str]] = {}
    for source in config.sources:
        for condition in (each for step in curation_steps(config, source).values() for each in step.tested):
            condition.check_column(seen[source.name].get(condition.column, set()))
        for field in source.keep_columns:
            found = (
                {source.column_types[field]} if field in source.column_types else seen[source.name].get(field, set())
            )
            types.setdefault(kept_name(field), set()).update(found)
    names = [name.lower() for name in types]
    groups = [names, *([kept_name(field) for field in set(source.keep_columns)] for source in config.sources)]
    if clash := next((name for group in groups for name in group if group.count(name) > 1), None):
        raise ConfigError(f'keep_columns would give two columns named "{clash}". Keep one, or spell them alike.')
    if config.curates and DETAIL in names:
        raise ConfigError(f'keep_columns has "{DETAIL}", a name that curate needs for dropped documents. Leave it out.')
    drops_copies = any(step.drops_copies for step in deciding_steps(list_steps(config)).values())
    if drops_copies and config.save_dropped and KEEPER in names:
        raise ConfigError(f'keep_columns has "{KEEPER}", a name that dedup needs for dropped copies. Leave it out.')
    written = _with_added_columns(config, {name: common_type(found) for name, found in types.items()})
    for name in USAGE_TYPES if config.save_documents else ():
        if (renamed := usage_name(name, written)) != name:
            logger.warning(f'A column of yours is named "{name}", so {DOCUMENTS}/ has beam-tok\'s own as "{renamed}".')
    columns = {}
    for source in config.all_sources:
        own = {kept_name(field): field for field in source.keep_columns}
        # All sources have the same columns. A source that neither keeps nor adds one has nulls in it.
        kept = [Column(name, own.get(name), type) for name, type in written.items()]
        if config.is_reference(source.name):  # it keeps columns only for the steps that it passes
            given, sampled = source.column_types, seen[source.name]
            kept = [Column(name, f, given.get(f) or common_type(sampled.get(f, set()))) for name, f in own.items()]
        steps = _reading_steps(config, source)
        fields = step_fields(config, source)
        wanted = (pair for step in steps for pair in step.fields)
        read = [Column(field_column(name, type), name if name in fields else None, type) for name, type in wanted]
        if languages.SCRIPT in seen[source.name] and _reads_language(config, source):
            read.append(Column(field_column(languages.SCRIPT), languages.SCRIPT, "string"))
        columns[source.name] = tuple(dict.fromkeys(kept + read))
    return columns


def with_max_tokens(config: Config) -> Config:
    """Set `max_tokens` to the length of a row, if `overflow` is drop or split and no limit is given."""
    tokenizer = config.tokenizer
    if tokenizer.overflow == "truncate" or tokenizer.max_tokens or not config.tokenizes:
        return config
    if config.pack.strategy == "none":
        raise ConfigError(
            f"tokenizer.overflow: {tokenizer.overflow} needs a limit, and with pack.strategy: none rows have none. "
            "Set tokenizer.max_tokens."
        )
    return config.model_copy(update={"tokenizer": tokenizer.model_copy(update={"max_tokens": config.pack.seq_len})})


def with_strategy(config: Config, *, reads_masks: bool) -> Config:
    """Make best_fit the default for a masked output, since an answer in another row can't see its prompt.

    `tail: drop` works only with concat, so setting it chooses that.
    """
    is_masked = reads_masks or any(source.has_parts for source in config.sources)
    if not (is_masked and config.tokenizes) or "strategy" in config.pack.model_fields_set or config.pack.tail == "drop":
        return config
    return config.model_copy(update={"pack": config.pack.model_copy(update={"strategy": "best_fit"})})


def check_masks(plan: Plan) -> None:
    if not plan.has_loss_mask:
        return
    names = (column.name for source in plan.sources.values() for column in source.columns)
    if clash := next((name for name in names if name.lower() in MASK_COLUMNS), None):
        raise ConfigError(
            f'Masked rows have a column "{clash.lower()}" of their own, so no other can be named "{clash}". '
            "Set keep_columns to a list without it, or have its step add another."
        )
    for warning in foreseen_cuts(plan.config.pack, list(filter(plan.masks_loss, plan.sources))):
        logger.warning(warning)


def obstacles_to_appending(old: Plan, new: Plan) -> list[str]:
    """Return why masks or windows prevent an append. Plain text may join a masked output, but not the reverse."""
    obstacles = []
    for name, source in new.sources.items():
        before = old.sources.get(name)
        if new.masks_loss(name) and not (old.masks_loss(name) if before else old.has_loss_mask):
            obstacles.append(f'source "{name}" brings a loss mask')
        if before and source.holds_windows > before.holds_windows and new.config.validation.fraction:
            obstacles.append(f'source "{name}" brings windows, whose split is drawn in another way')
    return obstacles


_MESSAGES, _FIELDS = "messages", "fields"


def check_parts(plan: Plan) -> None:
    """Raise an error if a step or a column's name doesn't suit a source of conversations or prompts."""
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
    """Return the columns in which saved documents hold conversations and prompts. All sources share them."""
    has_chat = any(source.chat for source in config.sources)
    types = dict.fromkeys((_MESSAGES, TOOLS, VARIABLES), pa.large_string()) if has_chat else {}
    if fields := sorted({field for s in config.sources if s.prompt is not None for field in text_fields(s)}):
        types[_FIELDS] = pa.struct(dict.fromkeys(fields, pa.large_string()))
    return types


def saved_columns(output: Output) -> dict[str, str]:
    """Return the types of the kept and added columns of an output's saved documents. Only one footer is read."""
    origins = output.manifest.saved_by
    own = {"id", "text", "source"}
    own.update((_MESSAGES, TOOLS, VARIABLES) if any(each.get("chat") for each in origins) else ())
    own.update((_FIELDS,) if any(each.get("prompt") is not None for each in origins) else ())
    names = {arrow_type: name for name, arrow_type in COLUMN_TYPES.items()}
    schema = output.schema_of(files[0]) if (files := output.files_in(DOCUMENTS)) else pa.schema([])
    own.update(usage_columns(schema))
    return {field.name: names.get(field.type, "string") for field in schema if field.name not in own}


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
    """Set a source to read saved conversations or prompts as such, unless it says itself what its text is."""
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
    """Return the settings that read the saved conversations or prompts of a source that had these settings."""
    if chat := origin.get("chat"):
        # The saved messages already hold the system prompt. A kept column of that name has not been curated.
        as_saved = {"field": _MESSAGES, "system_field": "", **dict.fromkeys(TEMPLATE_ROLES)}
        return {"chat": ChatConfig.model_validate(chat | as_saved)}
    return {key: _with_saved_fields(origin[key]) for key in ("prompt", "completion") if origin.get(key) is not None}


def _with_saved_fields(text: str) -> str:
    template = parse_template(text)
    literals = tuple(literal.replace("{", "{{").replace("}", "}}") for literal in template.literals)
    return template._replace(literals=literals).fill({field: f"{{{_FIELDS}.{field}}}" for field in template.fields})
