"""The column `url`, which WARC and WET sources keep by default, so that pages can be taken down later.

The default depends on the formats of a source's files, so it is in a plan's columns and not in its settings.
"""

from collections.abc import Mapping

from beam_tok.config import Config
from beam_tok.errors import OutputMismatchError
from beam_tok.pipeline.plan.model import Found, Plan
from beam_tok.pipeline.steps import list_steps
from beam_tok.sources.selection import formats_in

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


def check_same_fields_kept(new: Plan, old: Plan, url: str) -> None:
    """Raise an error if the default now applies to a source and didn't before, or the reverse. Shards must agree."""
    for name in (name for name in old.sources if name in new.sources):
        before, now = (URL in map(str.lower, kept_fields(plan, name)) for plan in (old, new))
        if before != now:
            raise OutputMismatchError(
                f'{url} was made with other settings: source "{name}" keeps {"" if before else "no "}{URL}. '
                "Restore its keep_columns, give another output, or start over with --overwrite."
            )
