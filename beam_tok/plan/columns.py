"""The columns that each source's blocks carry. All shards of an output share one schema."""

from collections.abc import Mapping

from beam_tok.blocks import DETAIL, KEEPER
from beam_tok.config import Config, SourceConfig
from beam_tok.curation.step import field_column
from beam_tok.curation.user_step import UserStep
from beam_tok.errors import ConfigError
from beam_tok.pipeline.steps import curation_steps, deciding_steps, list_steps
from beam_tok.shards.parquet import OUR_COLUMNS
from beam_tok.sources.fields import Column, common_type, text_fields


def kept_name(field: str) -> str:
    return f"original_{field}" if field.lower() in OUR_COLUMNS or field.startswith("_") else field


def step_fields(config: Config, source: SourceConfig) -> dict[str, str]:
    """Each field that the source's steps read from its records, and the setting that names it."""
    fields: dict[str, str] = {}
    added: set[str] = set()
    for step in curation_steps(config, source).values():
        setting = (
            f"reads of {step.title}" if isinstance(step, UserStep) and step.reads else f"the column of {step.title}"
        )
        fields |= dict.fromkeys(dict(step.fields).keys() - added, setting)
        added.update(step.adds)
    return dict(sorted(fields.items()))


def _with_added_columns(config: Config, kept: dict[str, str]) -> dict[str, str]:
    """The types of the kept columns, followed by those that steps add. One source may keep what another's step adds."""
    types = dict(kept)
    for source in config.sources:
        taken = {*(kept_name(field).lower() for field in source.keep_columns), *OUR_COLUMNS, DETAIL, KEEPER, "drop"}
        for step in curation_steps(config, source).values():
            for name, type in step.adds.items():
                alike = (other for other in types if other.lower() == name.lower())
                if name.lower() in taken or name.startswith("_") or any((o, types[o]) != (name, type) for o in alike):
                    raise ConfigError(
                        f'The step {step.title} adds the column "{name}", but that name is taken. Give another.'
                    )
                taken.add(name.lower())
                types[name] = type
    return types


def named_fields(config: Config, source: SourceConfig) -> dict[str, str]:
    """Each field that the source's records must have, and the setting that names it."""
    others = step_fields(config, source)
    # A column whose type is given may be too rare for the launch to see.
    others |= {field: "keep_columns" for field in source.keep_columns if field not in source.column_types}
    if source.id_field and source.id_field != "id":  # records without the usual id get a hash
        others[source.id_field] = "id_field"
    text = text_fields(source)
    return text | others | text


def plan_columns(config: Config, seen: Mapping[str, Mapping[str, set[str]]]) -> dict[str, tuple[Column, ...]]:
    """`seen` holds, for each source and field, the types of the values that the launch saw."""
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
    columns = {}
    for source in config.sources:
        own = {kept_name(field): field for field in source.keep_columns}
        # Every source has them all; one that neither keeps nor adds a column has nulls in it.
        kept = [Column(name, own.get(name), type) for name, type in written.items()]
        steps = curation_steps(config, source).values()
        fields = step_fields(config, source)
        wanted = (pair for step in steps for pair in step.fields)
        read = [Column(field_column(name, type), name if name in fields else None, type) for name, type in wanted]
        columns[source.name] = tuple(dict.fromkeys(kept + read))
    return columns
