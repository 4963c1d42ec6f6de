"""What a plan holds, and how a source's files are cut into units of about one block each."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import orjson
import xxhash
from pydantic import Field

from beam_tok.block import UNMEASURED, BlockKey, File, Members, Span, Unit
from beam_tok.config import Config, SourceConfig
from beam_tok.config.credentials import Access
from beam_tok.corpus.shuffle import Regroup
from beam_tok.corpus.step import CorpusStep
from beam_tok.corpus.training import TrainTokenizer
from beam_tok.curation.device_step import DeviceStep
from beam_tok.curation.step import Step
from beam_tok.output.manifest import Stored, TokenizerInfo
from beam_tok.pipeline.steps import Listed, deciding_steps, list_steps, of_source
from beam_tok.sources.conversations import reader_class
from beam_tok.sources.fields import Column
from beam_tok.sources.formats.registry import FORMATS, has_lines
from beam_tok.sources.reader import Reader
from beam_tok.sources.selection import COMPRESSION_RATIO, PassedOver
from beam_tok.storage.streaming import StreamedFile
from beam_tok.tokens.chat.files import Chat
from beam_tok.tokens.files import TokenizerFiles

# Raise it when the same input and config would give other blocks or shards, or a scratch file changes its form. A run
# of another version is never resumed, repaired or appended to, and its cache entries are not used.
WORK_VERSION = 4

_BYTES_IN_TOKEN = 4
_PART_BITS = 22


class SourcePlan(Stored):
    units: int
    size: int  # estimated bytes of text
    largest_unit: int = 0  # the same
    text_share: float = 1  # of that size, once the text is taken out of HTML
    block_size: int
    # An append may raise the default block size. Each pair has the number of units before such an append, and theirs.
    earlier_block_sizes: tuple[tuple[int, int], ...] = ()
    columns: tuple[Column, ...]
    bytes_per_token: float | None = None  # set where the source is a finished output's tokens
    holds_mask: bool = False  # those tokens have a loss mask
    holds_windows: bool = False  # some of those documents are windows of a longer one
    depends_on: dict[str, str] = Field(default_factory=dict)  # the files and libraries of its steps
    step_files: dict[str, dict[str, str]] = Field(default_factory=dict)  # by step and name: the stored name
    step_keys: dict[str, str] = Field(default_factory=dict)  # by step: a digest of all that decides its results
    reading_versions: dict[str, str] = Field(default_factory=dict)  # of the libraries that read its files

    def block_size_of(self, unit: Unit) -> int:
        return next((size for units, size in self.earlier_block_sizes if unit.number < units), self.block_size)

    def with_units(self, units: Sequence[Unit], block_size: int) -> Self:
        """Return the source with more units, which were cut for blocks of this size."""
        earlier = [(self.units, self.block_size)] if self.units and block_size != self.block_size else []
        changes = {
            "units": self.units + len(units),
            "size": self.size + sum(unit.size for unit in units),
            "largest_unit": max([self.largest_unit, *(unit.size for unit in units)]),
            "block_size": block_size,
            "earlier_block_sizes": (*self.earlier_block_sizes, *earlier),
        }
        return self.model_copy(update=changes)


class Plan(Stored):
    """Everything that workers need, apart from the units, which are stored in pages beside it."""

    format_version: int = WORK_VERSION  # under this name, so that older releases refuse a newer plan too
    run: str = ""
    first_page: int = 0  # the pages before it list the units as they were before their files were moved
    pages: int = 0  # the number of the next page
    page_digests: dict[int, str] = Field(default_factory=dict)  # by the pages' numbers
    settings: dict[str, Any]  # the config, without secrets or storage options
    sources: dict[str, SourcePlan]  # with the references, which dedup only compares with
    tokenizer: TokenizerInfo | None  # None if the run trains it, or needs none
    appends: tuple[dict[str, int], ...] = ()  # each source's number of units before each append
    filter_code: dict[str, str]  # a digest for each of the user's own filters
    earlier: dict[str, str] = Field(default_factory=dict)  # a digest of the shards of each output in `mix.after`
    is_users_pipeline: bool
    inherits_cut_documents: bool
    chat: Chat | None = None  # None if the run renders no conversations
    has_short_records: bool  # whether handling records in Python costs more than tokenizing them

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copy only the fields, since the cached properties may be wrong for the copy."""
        return self.model_construct(
            **{name: getattr(self, name) for name in type(self).model_fields} | dict(update or {})
        )

    @cached_property
    def config(self) -> Config:
        return Config.model_validate(self.settings)

    @cached_property
    def written_sources(self) -> dict[str, SourcePlan]:
        return {name: source for name, source in self.sources.items() if not self.config.is_reference(name)}

    def masks_loss(self, name: str) -> bool:
        """Whether a source's ids come with a loss mask. Every decision about masks starts from this."""
        return name in self.written_sources and (self.sources[name].holds_mask or self.config.source(name).has_parts)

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

    @cached_property
    def step_list(self) -> list[Listed]:
        """The config's steps. A tokenizer that exists already is not trained."""
        steps = list_steps(self.config)
        return [each for each in steps if not (self.tokenizer and isinstance(each.step, TrainTokenizer))]

    @cached_property
    def _by_source(self) -> dict[str, dict[str, Listed]]:
        by_source = {}
        for name, source in self.sources.items():
            own = of_source(self.step_list, name).items()
            lacks_text = source.bytes_per_token and name in self.written_sources  # a reference's tokens are decoded
            by_source[name] = {label: each for label, each in own if not (lacks_text and each.step.needs_text)}
        return by_source

    def listed(self, source: str) -> dict[str, Listed]:
        """Return the list's entries for one source, by their labels."""
        return self._by_source[source]

    def steps(self, source: str) -> dict[str, Step]:
        return {label: each.step for label, each in self.listed(source).items()}

    def position_of(self, name: str, source: str) -> int:
        """Return how many steps a source's documents pass before the step that has this name in the list."""
        return [each.name for each in self.listed(source).values()].index(name)

    @property
    def all_steps(self) -> list[Step]:
        return [each.step for each in self.step_list]

    @cached_property
    def deciding(self) -> dict[str, CorpusStep]:
        """The corpus steps that need a pass, by their names in the list."""
        return deciding_steps(self.step_list)

    @cached_property
    def device_steps(self) -> dict[str, DeviceStep]:
        """The device steps that some source's documents pass, by their names in the list."""
        own = (each for source in self.sources for each in self.listed(source).values())
        return {each.name: each.step for each in own if isinstance(each.step, DeviceStep)}

    def has_pass(self, name: str) -> bool:
        """Whether the step with this name in the list gets a pass of its own.

        A device step doesn't in a user's pipeline, whose own steps may change the texts before they reach it.
        """
        return name in self.deciding or (name in self.device_steps and not self.is_users_pipeline)

    def place_of(self, name: str) -> tuple[SourcePlan, str]:
        """Return a source whose documents pass the step with this name in the list, and the step's label there."""
        places = ((source, label, each) for source in self.sources for label, each in self.listed(source).items())
        return next((self.sources[source], label) for source, label, each in places if each.name == name)

    @property
    def append_obstacles(self) -> list[str]:
        """The titles of the steps that prevent an append, since new files would change their earlier decisions."""
        return [step.title for step in self.deciding.values() if not step.allows_append]

    @property
    def judges_together(self) -> bool:
        """Whether a block's shard depends on the documents of other blocks."""
        return any(step.curates or not step.allows_append for step in self.deciding.values())

    @property
    def regroups(self) -> bool:
        """Whether the tokenized documents are moved into buckets, each of which becomes a shard."""
        return Regroup.name in self.deciding

    @property
    def counts_tokens(self) -> bool:
        """Whether the documents are tokenized for a decision, before the last pass."""
        return any(step.counts_tokens for step in self.deciding.values())

    @property
    def drops_copies(self) -> bool:
        return any(step.drops_copies for step in self.deciding.values())

    def reader(self, name: str, access: Access) -> Reader:
        config, source = self.config, self.sources[name]
        return reader_class(config.source(name))(
            config.source(name),
            access.source(name),
            source.columns,
            source.block_size,
            config.max_record_size,
            skips_bad_records=config.on_bad_record == "skip",
            piece_size=_piece_size(config),
            removes_nuls=config.normalize_for(config.source(name)).control_characters,
        )

    def origin_of(self, key: BlockKey) -> int:
        """Return a number for a block that rises in the order of the sources, their units and their blocks."""
        return (list(self.sources).index(key.source) << 50) + (key.unit << _PART_BITS) + key.part

    @property
    def blocks(self) -> int:
        """The estimated number of blocks. A unit that can't be split may give many."""
        return sum(max(source.units, source.size // source.block_size) for source in self.sources.values())

    def full_block_size(self, name: str) -> int:
        """Return a source's block size as it would be if it had not been halved for a small input."""
        size = self.sources[name].block_size
        return size if self.config.source(name).block_size or self.config.block_size else max(size, DEFAULT_BLOCK_SIZE)

    @property
    def full_blocks(self) -> int:
        """The estimated number of blocks of the full size. A corpus step's shuffles have so many receivers."""
        return sum(
            math.ceil(max(source.units * source.block_size, source.size) / self.full_block_size(name))
            for name, source in self.sources.items()
        )

    @cached_property
    def _unit_groups(self) -> list[tuple[int, str, int]]:
        """The groups of units that each launch added for each source, in order.

        A group is given by its first unit: that unit's position among all units, its source, and its own number.
        References come first, so that dedup keeps none of their copies.
        """
        groups, position, before = [], 0, dict[str, int]()
        for units in (*self.appends, {name: source.units for name, source in self.sources.items()}):
            grown = (name for name in units if units[name] > before.get(name, 0))
            for name in sorted(grown, key=self.written_sources.__contains__):
                groups.append((position, name, before.get(name, 0)))
                position += units[name] - before.get(name, 0)
            before = units
        return groups

    def number_of(self, key: BlockKey) -> int:
        """Return a block's number for corpus steps. Unlike in `origin_of`, appended blocks come after all others."""
        position, _, first = max(each for each in self._unit_groups if each[1] == key.source and each[2] <= key.unit)
        return (position + key.unit - first << _PART_BITS) + key.part

    def key_of(self, number: int) -> BlockKey:
        unit = number >> _PART_BITS
        position, source, first = self._unit_groups[
            bisect.bisect_right(self._unit_groups, unit, key=lambda each: each[0]) - 1
        ]
        return BlockKey(source, first + unit - position, number % (1 << _PART_BITS))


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
    step_files: dict[str, bytes | StreamedFile] = field(default_factory=dict)  # by their stored names


DEFAULT_BLOCK_SIZE = 32 * 10**6
LARGEST_DEFAULT_BLOCK_SIZE = 256 * 10**6
_GROWS_PAST = 100 * 10**9
SMALL_INPUT = 2 * 10**9
_MOST_HALVINGS, _ENOUGH_BLOCKS = 3, 32
_FEWEST_ROWS = 120  # in a block, since the last row of each shard is padded or dropped
_FILES_IN_UNIT = 5_000  # opening them takes about as long as tokenizing a block
_SMALLEST_RANGE = 4096


def default_block_size(input_size: int) -> int:
    """Return a size that grows with the input, so that a large corpus doesn't become millions of shards.

    It doubles only when the input quadruples, since a worker's memory follows it.
    """
    doublings = math.ceil(math.log2(max(input_size / _GROWS_PAST, 1)) / 2)
    return int(min(DEFAULT_BLOCK_SIZE * 2**doublings, LARGEST_DEFAULT_BLOCK_SIZE))


def fitted_block_size(usual: int, source_size: int, input_size: int, config: Config) -> int:
    """Halve a default block size until a source of a small input has enough blocks for many workers.

    Each source goes by its own size, so that runs with different small sources can still share a cache.
    """
    smallest = max(usual >> _MOST_HALVINGS, _FEWEST_ROWS * (_piece_size(config) or 0))
    size = usual
    while input_size < SMALL_INPUT and source_size < _ENOUGH_BLOCKS * size and size // 2 >= smallest:
        size //= 2
    return size


def _piece_size(config: Config) -> int | None:
    """Return about how many bytes of text a packed row holds, or None if the run doesn't pack."""
    return _BYTES_IN_TOKEN * config.pack.seq_len if config.tokenizes and config.pack.strategy != "none" else None


def text_size(file: File, expansion: float) -> int:
    """Estimate the bytes of text in a file. `expansion` is the sample's ratio of text to stored bytes."""
    if file.members:  # the start of an archive may hold none of its text
        is_plain = (file.format, file.compression) == ("tar", "none")
        return int(file.size * max(expansion, 0.05 if is_plain else COMPRESSION_RATIO))
    if has_lines(file):
        return int(file.size * (min(max(expansion, 0.05), 1) if file.compression == "none" else COMPRESSION_RATIO))
    if file.compression != "none":  # the decompressor reads ahead, so a small sample understates the ratio
        return int(file.size * max(expansion, COMPRESSION_RATIO))
    return int(file.size * expansion)


def _can_be_split(file: File, source: SourceConfig) -> bool:
    format = FORMATS.get(file.format)
    if format is None or file.download or file.compression != "none" or file.version == UNMEASURED:
        return False
    return format.splits(source) and (source.encoding == "utf-8" or not format.is_text)


def _groups(
    files: list[File], source: SourceConfig, expansion: float, block_size: int
) -> Iterator[tuple[list[Span], int]]:
    group: list[Span] = []
    group_size = 0
    for file in files:
        size = text_size(file, expansion)
        if group and (group_size + size > block_size or len(group) == _FILES_IN_UNIT):
            yield group, group_size
            group, group_size = [], 0
        if size <= block_size or not _can_be_split(file, source):
            group.append(Span(file))
            group_size += size
            continue
        count = max(1, min(-(-size // block_size), file.size // _SMALLEST_RANGE))
        for n in range(count):
            yield [Span(file, n * file.size // count, (n + 1) * file.size // count)], size // count
    if group:
        yield group, group_size


def cut_units(files: list[File], source: SourceConfig, expansion: float, block_size: int, first: int = 0) -> list[Unit]:
    if source.limit:  # only reading in order can tell which records are the first
        size = min(sum(text_size(file, expansion) for file in files), source.limit * 10_000)
        return [Unit(source.name, first, tuple(map(Span, files)), size)]
    groups = _groups(files, source, expansion, block_size)
    return [Unit(source.name, number, tuple(spans), size) for number, (spans, size) in enumerate(groups, first)]


def _encode_span(span: Span) -> tuple[Any, ...]:
    """Return a span as JSON values. Only the span of an archive has a last item, for the choice of its members."""
    *file, members, _ = span.file
    return (*file, span.start, span.end, *([tuple(members)] if isinstance(members, Members) else []))


def _decode_span(items: list[Any]) -> Span:
    if not isinstance(items[-1], list):
        return Span(File(*items[:-2]), *items[-2:])
    span, (extensions, exclude, *others) = _decode_span(items[:-1]), items[-1]
    return span._replace(file=span.file._replace(members=Members(tuple(extensions), tuple(exclude), *others)))


def encode_unit(unit: Unit) -> bytes:
    moved = [unit.first_fingerprint] if unit.first_fingerprint else []
    return orjson.dumps([unit.source, unit.number, unit.size, list(map(_encode_span, unit.spans)), *moved])


def decode_unit(line: bytes) -> Unit:
    source, number, size, spans, *moved = orjson.loads(line)
    return Unit(source, number, tuple(map(_decode_span, spans)), size, *moved)


def fingerprint(unit: Unit) -> str:
    return unit.first_fingerprint or xxhash.xxh3_128_hexdigest(encode_unit(unit))
