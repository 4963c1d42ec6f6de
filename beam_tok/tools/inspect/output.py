"""A finished output as the tools see it, and the places where they must not write."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TypeVar

from beam_tok.errors import BeamTokError, ConfigError
from beam_tok.output.folder import DATA_FOLDERS, TOKENIZER, WORK, Folder
from beam_tok.output.reader import Output
from beam_tok.pipeline.plan.model import Plan
from beam_tok.pipeline.plan.workspace import Workspace, read_plan
from beam_tok.pipeline.steps import Listed
from beam_tok.storage import join
from beam_tok.storage.urls import real_places
from beam_tok.tokens.encoder import stored_reference
from beam_tok.tools.inspect.decoding import Decoder, control_ids
from beam_tok.tools.pages.funnel import steps_of_run

T = TypeVar("T")


class InspectedOutput(Output):
    """An output with what takes more than its files to know: how to decode its ids, and how it was made."""

    @cached_property
    def decoder(self) -> Decoder:
        info = self.tokenizer
        return Decoder(stored_reference(self.folder, info), info, control_ids(info, self.read_tokenizer()))

    @cached_property
    def steps(self) -> list[Listed]:
        return steps_of_run(self.manifest)

    @cached_property
    def plan(self) -> Plan | None:
        """The run's plan, or None if it is missing or can't be read. An output is complete without it."""
        with contextlib.suppress(ConfigError):
            return read_plan(self.folder)
        return None


def sources_in_turn(items: Iterable[T], source_of: Callable[[T], str]) -> Iterator[T]:
    """Yield one item of each source, round after round, so that the first few cover all sources."""
    by_source = defaultdict(list)
    for item in items:
        by_source[source_of(item)].append(item)
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_source.values())))


def place_of(url: str) -> str:
    """Return a canonical spelling of a path, for comparing: links are resolved, and a slash ends it."""
    return join(real_places([url])[0], "")


def places_of(urls: Iterable[str]) -> set[str]:
    """Return `place_of` for many files at once."""
    return {join(place, "") for place in real_places(urls)}


def own_places(output: Folder) -> tuple[str, ...]:
    """Return the folders of an output that only its run writes to."""
    return tuple(place_of(output.url_of(name)) for name in (*DATA_FOLDERS, TOKENIZER, WORK))


def input_places(output: Folder) -> set[str]:
    """Return the files that an output's run reads. The set is empty if the output has no readable plan."""
    paths: set[str] = set()
    with contextlib.suppress(BeamTokError):
        if plan := read_plan(output):
            paths = {span.file.path for unit in Workspace(output, plan.run).units(plan) for span in unit.spans}
    return places_of(paths)
