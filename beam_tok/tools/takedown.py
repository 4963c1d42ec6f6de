"""Takedowns: the run that copies a finished output without some documents, and the entries that name none of them.

It is an ordinary run, with the old output as its source and a `blocklist` step for each list. `dropped/`, `removed/`
and `bad_records/` are not copied, since they may hold the same text. The new manifest names the lists' files, but none
of their entries. With `tail: drop`, each new shard loses its last partial row again.
"""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.config import Config
from beam_tok.config.credentials import separate_access
from beam_tok.curation.dependencies import Watch
from beam_tok.curation.steps.blocklist import Blocklist, Hashes
from beam_tok.errors import ConfigError, listed, suggest
from beam_tok.output.folder import DOCUMENTS
from beam_tok.output.manifest import Shard, StoredFile
from beam_tok.output.reader import Output
from beam_tok.pipeline.plan.columns import saved_columns
from beam_tok.pipeline.plan.step_files import StepLaunch
from beam_tok.sources.fields import match_key
from beam_tok.sources.stored_tokens import stored_columns
from beam_tok.storage import absolute
from beam_tok.tools.inspect.output import place_of

_INHERITED = ("pack", "shuffle", "seed", "block_size", "save_documents")


class Unmatched(NamedTuple):
    """A line of a list that names no document."""

    path: str
    line: int
    entry: str


def blocklists(
    old: Output, *, ids: Sequence[str], urls: Sequence[str], domains: Sequence[str], url_column: str
) -> list[Blocklist]:
    """Return a step for each of these files. Raise an error if URLs are needed and the output has none."""
    if not (ids or urls or domains):
        raise ConfigError("Nothing is given to take down. Add --ids FILE, --urls FILE or --domains FILE.")
    column = _url_column(old, url_column) if urls or domains else url_column
    return [
        *(Blocklist(values=path) for path in ids),
        *(Blocklist(urls=path, column=column) for path in urls),
        *(Blocklist(domains=path, column=column) for path in domains),
    ]


def _url_column(old: Output, name: str) -> str:
    columns = ("id", *(stored_columns([old]) if old.manifest.tokenizer else saved_columns(old)))
    if column := match_key(name, columns):
        return column
    raise ConfigError(
        f'{old.url} has no column "{name}" (found: {listed(columns, 40)}), so URLs and domains can\'t be matched.'
        f"{suggest(name, columns)} If another column holds the URLs, name it with --url-column. Otherwise look up the "
        "documents' ids in the original input and give --ids, or run the first job again with keep_columns: [url]."
    )


def takedown_config(old: Output, to: str, steps: Sequence[Blocklist]) -> Config:
    """Return the config of a run that reads the output, drops what the steps list, and changes nothing else."""
    if place_of(absolute(to)).startswith(place_of(old.url)):
        raise ConfigError(f"--to {to} is in the old output, which must stay as it is. Give a folder outside it.")
    settings: dict[str, Any] = {key: value for key, value in old.manifest.config.items() if key in _INHERITED}
    if tokenizer := old.manifest.tokenizer:
        settings["tokenizer"] = {"special_tokens": tokenizer.special_tokens}
    curate = [{step.name: step.model_dump(exclude_unset=True)} for step in steps]
    return Config.model_validate(settings | {"sources": [{"path": old.url}], "output": to, "curate": curate})


def find_unmatched(old: Output, config: Config, steps: Sequence[Blocklist], workers: int) -> list[Unmatched]:
    """Return the lines of the steps' files that match no document, in a shard or among the saved ones.

    Only the columns of ids and URLs are read. Memory follows the size of the lists and of one file, not of the output.
    """
    access = separate_access(config)[1]
    launch = StepLaunch(config, access, Watch(access.storage, lambda path: False), Blocklist.name)
    contents = [launch.read(step.path) for step in steps]
    hashes = [step.listed_hashes(content) for step, content in zip(steps, contents, strict=True)]
    is_found = [np.zeros(len(own), bool) for own in hashes]
    files = [*old.manifest.shards, *old.files_in(DOCUMENTS)]
    with ThreadPoolExecutor(workers) as pool:
        for places in pool.map(lambda stored: list(_matches(old, stored, steps, hashes)), files):
            for found, own in zip(is_found, places, strict=True):
                found[own] = True
    return [
        Unmatched(step.path, *line)
        for step, content, own, found in zip(steps, contents, hashes, is_found, strict=True)
        for line in step.lines_without(content, own[found])
    ]


def _matches(old: Output, stored: StoredFile, steps: Sequence[Blocklist], hashes: list[Hashes]) -> Iterator[np.ndarray]:
    """Yield, for each step, the places of those of its hashes that a document of the file matches."""

    @functools.cache
    def distinct(column: str) -> pa.Array:
        if isinstance(stored, Shard):
            values = pc.list_flatten(old.read_column(stored, "doc_ids" if column == "id" else column))
        else:
            values = old.read_column(stored, column)
        return pc.unique(values.cast(pa.large_string())).drop_null()

    for step, own in zip(steps, hashes, strict=True):
        yield np.searchsorted(own, step.matching(distinct(step.column), own))
