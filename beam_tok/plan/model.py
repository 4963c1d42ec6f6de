"""What a plan holds."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import Field

from beam_tok.blocks import BlockKey, File, Unit
from beam_tok.config import Config
from beam_tok.config.access import Access
from beam_tok.curation.chain import Link
from beam_tok.curation.registry import steps_for
from beam_tok.curation.step import Step
from beam_tok.shards.manifest import Stored, TokenizerInfo
from beam_tok.sources.fields import Column
from beam_tok.sources.parts import reader_class
from beam_tok.sources.reader import Reader
from beam_tok.sources.selection import PassedOver
from beam_tok.tokenization.chat_files import Chat
from beam_tok.tokenization.files import TokenizerFiles

# Raise it when the same input and config would give other blocks or shards, or a scratch file changes its form. A run
# of another version is never resumed, repaired or appended to, and its cache entries are not used.
WORK_VERSION = 3

_BYTES_IN_TOKEN = 4
_PART_BITS = 22


class SourcePlan(Stored):
    units: int
    size: int  # estimated bytes of text
    text_share: float = 1  # of that size, once the text is taken out of HTML
    block_size: int
    columns: tuple[Column, ...]
    bytes_per_token: float | None = None  # set where the source is a finished output's tokens
    holds_mask: bool = False  # those tokens have a loss mask
    holds_windows: bool = False  # some of those documents are windows of a longer one
    depends_on: dict[str, str] = Field(default_factory=dict)  # the files and libraries of its steps
    step_files: dict[str, dict[str, str]] = Field(default_factory=dict)  # by step and name: the stored name


class Plan(Stored):
    """All that workers need but the units, which are stored in pages beside it."""

    format_version: int = WORK_VERSION  # under this name, so that older releases refuse a newer plan too
    run: str = ""
    first_page: int = 0  # the pages before it list the units as they were before their files were moved
    pages: int = 0  # the number of the next one
    page_digests: dict[int, str] = Field(default_factory=dict)  # the first release kept none
    settings: dict[str, Any]  # the config, without secrets or storage options
    sources: dict[str, SourcePlan]
    tokenizer: TokenizerInfo | None  # None if the run trains it, or needs none
    appends: tuple[dict[str, int], ...] = ()  # each source's number of units before each append
    filter_code: dict[str, str]  # a digest for each of the user's own filters
    is_users_pipeline: bool
    inherits_cut_documents: bool
    chat: Chat | None = None  # None if the run renders no conversations
    has_short_records: bool  # then Python's cost for each record outweighs the tokenizer's

    @cached_property
    def config(self) -> Config:
        return Config.model_validate(self.settings)

    def masks_loss(self, name: str) -> bool:
        """Whether a source's ids come with a loss mask. All that follows from a mask is decided by this."""
        return self.sources[name].holds_mask or self.config.source(name).has_parts

    @property
    def has_loss_mask(self) -> bool:
        return self.config.tokenizes and any(map(self.masks_loss, self.sources))

    @property
    def is_from_older_release(self) -> bool:
        return self.format_version < WORK_VERSION

    @property
    def units(self) -> int:
        return sum(source.units for source in self.sources.values())

    @property
    def size(self) -> int:
        return sum(source.size for source in self.sources.values())

    def steps(self, name: str) -> dict[str, Step]:
        """A source's document steps, by their labels."""
        steps, has_text = steps_for(self.config, self.config.source(name)), not self.sources[name].bytes_per_token
        return {label: step for label, step in steps.items() if has_text or not step.needs_text}

    def link(self, name: str, label: str, step: Step, local_path: Callable[[str], str]) -> Link:
        """Load one of a source's steps. `local_path` finds a file by its stored name."""
        files = self.sources[name].step_files.get(label, {})
        judge = step.load({key: local_path(stored) for key, stored in files.items()})
        return Link(label, judge, step.only_rewrites, step.masks)

    @property
    def all_steps(self) -> list[Step]:
        return [step for name in self.sources for step in self.steps(name).values()]

    def reader(self, name: str, access: Access) -> Reader:
        config, source = self.config, self.sources[name]
        cuts_documents = config.tokenizes and config.pack.strategy != "none"
        return reader_class(config.source(name))(
            config.source(name),
            access.source(name),
            source.columns,
            source.block_size,
            config.max_record_size,
            skips_bad_records=config.on_bad_record == "skip",
            piece_size=_BYTES_IN_TOKEN * config.pack.seq_len if cuts_documents else None,
            removes_nuls=config.normalize_for(config.source(name)).control_characters,
        )

    def origin_of(self, key: BlockKey) -> int:
        """A number for a block that follows the order of the corpus."""
        return (list(self.sources).index(key.source) << 50) + (key.unit << _PART_BITS) + key.part

    @property
    def blocks(self) -> int:
        """An estimate: a unit that can't be split may give many."""
        return sum(max(source.units, source.size // source.block_size) for source in self.sources.values())

    @cached_property
    def _stretches(self) -> list[tuple[int, str, int]]:
        """Runs of one source's units, in the order in which they came: the first one's turn, source and number."""
        stretches, turn, before = [], 0, dict[str, int]()
        for units in (*self.appends, {name: source.units for name, source in self.sources.items()}):
            for name in (name for name in units if units[name] > before.get(name, 0)):
                stretches.append((turn, name, before.get(name, 0)))
                turn += units[name] - before.get(name, 0)
            before = units
        return stretches

    def turn_of(self, key: BlockKey) -> int:
        """Like `origin_of`, but appended blocks come after all that were there."""
        turn, _, first = max(each for each in self._stretches if each[1] == key.source and each[2] <= key.unit)
        return (turn + key.unit - first << _PART_BITS) + key.part

    def key_in_turn(self, block: int) -> BlockKey:
        unit = block >> _PART_BITS
        turn, source, first = self._stretches[bisect.bisect_right(self._stretches, unit, key=lambda each: each[0]) - 1]
        return BlockKey(source, first + unit - turn, block % (1 << _PART_BITS))


@dataclass(frozen=True)
class Found:
    """What the launch found of one source."""

    files: list[File]
    skipped: list[tuple[str, str]]  # name and reason
    expansion: float  # bytes of text for each stored byte
    record_size: float = math.inf  # mean bytes of text
    passed_over: tuple[PassedOver, ...] = ()
    text_share: float = 1  # see SourcePlan


@dataclass(frozen=True)
class Draft:
    """A plan that is not stored yet, with what it was made from."""

    plan: Plan
    units: list[Unit]
    found: dict[str, Found]
    tokenizer_files: TokenizerFiles | None
    access: Access
    also_reads: tuple[str, ...] = ()  # the files that steps name
    step_files: dict[str, bytes] = field(default_factory=dict)  # by their stored names
