"""The column `url`, which WARC and WET sources keep by default, so that pages can be taken down later.

The default is in a plan's columns and not in its settings. So the same config still continues an output that was made
without the column.
"""

import logging
from collections.abc import Mapping

from beam_tok.config import Config
from beam_tok.errors import OutputMismatchError
from beam_tok.pipeline.plan.model import Found, Plan, SourcePlan
from beam_tok.pipeline.steps import list_steps
from beam_tok.sources.fields import Column
from beam_tok.sources.selection import formats_in

logger = logging.getLogger(__name__)

URL = "url"


def keeping_urls(config: Config, found: Mapping[str, Found]) -> Config:
    """Return the config with `keep_columns` set for each crawl that has none, unless a step adds that column."""
    if any(name.lower() == URL for each in list_steps(config) for name in each.step.adds):
        return config
    # Two columns can't differ only in case, so another source's spelling is used.
    name = next((name for source in config.sources for name in source.keep_columns if name.lower() == URL), URL)
    sources = tuple(
        source.model_copy(update={"keep_columns": (name,)})
        if "keep_columns" not in source.model_fields_set
        and formats_in(found[source.name].files, source).keys() & {"warc", "wet"}
        else source
        for source in config.sources
    )
    return config.model_copy(update={"sources": sources})


def kept_fields(plan: Plan, name: str) -> list[str]:
    """Return the fields that a source keeps, by its settings or by default."""
    return [column.field for column in plan.sources[name].columns if column.field and not column.name.startswith("_")]


def with_urls_as_before(new: Plan, old: Plan, url: str) -> Plan:
    """Return the new plan without the default wherever the run at `url` lacks it, since all shards must agree."""
    for name in (name for name in _by_default(old) if name in new.sources and not kept_fields(new, name)):
        raise OutputMismatchError(
            f'{url} was made with other settings: source "{name}" keeps {URL}. '
            "Remove its keep_columns, give another output, or start anew with --overwrite."
        )
    before = {name: column for name, source in old.sources.items() for column in source.columns if _is_url(column)}
    lacking = [name for name in _by_default(new) if not before or (name in before and not before[name].field)]
    if not lacking:
        return new
    logger.warning(
        f'{url} was begun without the {URL} of source "{lacking[0]}", and goes on so. '
        "To keep it, as a takedown by URL needs, start anew with --overwrite."
    )
    stays = bool(before) or any(field.lower() == URL for source in new.config.sources for field in source.keep_columns)

    def as_before(name: str, source: SourcePlan) -> SourcePlan:
        columns = (c._replace(field=None) if _is_url(c) and name in lacking else c for c in source.columns)
        return source.model_copy(update={"columns": tuple(c for c in columns if stays or not _is_url(c))})

    return new.model_copy(update={"sources": {name: as_before(name, each) for name, each in new.sources.items()}})


def _by_default(plan: Plan) -> list[str]:
    """Return the sources that keep the column without naming it."""
    return [name for name in plan.sources if kept_fields(plan, name) and not plan.config.source(name).keep_columns]


def _is_url(column: Column) -> bool:
    return column.name.lower() == URL
