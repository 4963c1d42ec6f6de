"""Preparing the document steps at launch: their files, what a resume compares, and which sources hold web pages."""

import fnmatch
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import PackageNotFoundError
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from beam_tok.block import Block, File, Span, Unit
from beam_tok.config import Config, SourceConfig
from beam_tok.config.credentials import Access
from beam_tok.config.declarations import Affects, keys_affecting
from beam_tok.curation.dependencies import FILE_OF, Watch, library_versions
from beam_tok.curation.device_step import DeviceStep
from beam_tok.curation.run_step import Link, run_chain
from beam_tok.curation.step import Listing, Step
from beam_tok.curation.steps.extract import Extract, extraction_for
from beam_tok.curation.user_code import Custom, code_digest
from beam_tok.errors import ConfigError, InputError, listed, missing_extra
from beam_tok.output.folder import digest_of
from beam_tok.pipeline.plan.model import DEFAULT_BLOCK_SIZE, LARGEST_DEFAULT_BLOCK_SIZE
from beam_tok.pipeline.plan.workspace import FOR_THE_RUN
from beam_tok.pipeline.steps import curation_steps, steps_named
from beam_tok.sources.conversations import reader_class
from beam_tok.sources.fields import text_fields
from beam_tok.sources.formats.base import BadRecord
from beam_tok.sources.formats.registry import PAGE_FORMATS, describe_name
from beam_tok.sources.hub.source import as_card_says
from beam_tok.sources.listing import list_files
from beam_tok.sources.reader import Reader
from beam_tok.sources.sampling import FileSample, sample_files
from beam_tok.sources.selection import formats_in
from beam_tok.sources.streams import as_utf8, open_stored
from beam_tok.storage import absolute, is_local, join
from beam_tok.storage.secrets import redact_urls
from beam_tok.storage.streaming import StreamedFile
from beam_tok.storage.urls import base_name
from beam_tok.tokens.files import HUB_NAME, download_model_files

logger = logging.getLogger(__name__)

C = TypeVar("C", Config, SourceConfig)

_HTML_LIBRARIES = ("w3lib", "frostwork", "resiliparse")  # w3lib decodes with frostwork
_LIBRARIES = {"warc": ("fastwarc", "zlib-ng", *_HTML_LIBRARIES), "wet": ("fastwarc",), "html": _HTML_LIBRARIES}
_USUAL_TEXT_SHARE = 0.03
_BLOCKS_IN_ONE = 4  # 30 would give shards of the usual size, but take a gigabyte for each block


def with_extractor(source: SourceConfig, files: list[File], seen: FileSample) -> SourceConfig:
    """Return the source with the default extractor set if it holds web pages.

    The extractor treats all of a source's documents as HTML, so a source that mixes pages and text is an error.
    """
    formats = {file.format: file for file, _, record in seen.records if not isinstance(record, BadRecord)}
    formats = formats_in(files, source) | formats
    page = next((file for format, file in formats.items() if format in PAGE_FORMATS), None)
    others = [format for format in formats if format not in PAGE_FORMATS]
    if extraction_for(source):  # the user says that the documents are HTML, but those of a WET file never are
        others = [format for format in others if format == "wet"]
    if page and others and source.extract != "none":
        raise ConfigError(
            f'Source "{source.name}" has both web pages ({page.path}) and {others[0]} ({formats[others[0]].path}). '
            "Give each kind a source of its own; or, to keep the pages' markup, set extract: none."
        )
    if page and source.template and source.extract != "none":
        logger.warning(f'The template of source "{source.name}" is filled before extraction, which may drop its words.')
    return source.model_copy(update={"extract": "resiliparse"}) if page and not source.extract else source


def extracted(blocks: Iterable[Block], source: SourceConfig) -> Iterable[Block]:
    links = [Link(step.name, step.load({})) for step in extraction_for(source)]
    return (run_chain(block, links) for block in blocks) if links else blocks


def text_share(source: SourceConfig, reader: Reader, seen: FileSample) -> float:
    """Estimate the share of the read text that extraction leaves. The faster extractor stands in for either one."""
    if not extraction_for(source):
        return 1
    lenient = replace(reader, block_size=DEFAULT_BLOCK_SIZE, skips_bad_records=True)
    blocks = lenient.blocks_of(seen.records, Unit(source.name, 0, (), 0))
    quick = source.model_copy(update={"extract": "resiliparse"})
    size = sum(int(block.text_sizes.sum()) for block in extracted(blocks, quick))
    return min(size / seen.text_size, 1) if size else _USUAL_TEXT_SHARE


def block_size_for(source: SourceConfig, usual: int) -> int:
    """Return a source's default block size. It is larger for web pages, since their markup counts towards it."""
    return min(_BLOCKS_IN_ONE * usual, LARGEST_DEFAULT_BLOCK_SIZE) if extraction_for(source) else usual


def reading_libraries(files: Iterable[File], source: SourceConfig) -> list[str]:
    return sorted({library for format in formats_in(files, source) for library in _LIBRARIES.get(format, ())})


def reading_versions(files: Iterable[File], source: SourceConfig) -> dict[str, str]:
    try:
        return library_versions(*reading_libraries(files, source))
    except PackageNotFoundError:
        raise missing_extra("Reading web pages", Extract.extra) from None


_SAMPLE_SIZE = 100_000


def _settings_without_effect(source: SourceConfig) -> list[str]:
    """Return the settings that make no sense for a source inside a step, which is read but never written."""
    usable = keys_affecting(SourceConfig, Affects.READING) - keys_affecting(SourceConfig, Affects.LAYOUT)
    return sorted(source.model_fields_set - usable)


@dataclass
class StepLaunch:
    """Reads files and sources for one step at launch, and records which ones."""

    config: Config
    access: Access
    watch: Watch
    step: str
    has_gpus: bool | None = None
    listed: dict[str, StreamedFile] = field(default_factory=dict)  # by URL; steps share it, so a file is hashed once
    named: list[str] = field(default_factory=list)

    def folder(self, path: str, revision: str | None, patterns: Sequence[str]) -> Listing:
        url, storage, commit = absolute(path), self.access.storage, None
        self.named += [] if path in self.named else [path]
        is_folder = os.path.isdir(url) if is_local(url) else not url.startswith("hf://")
        if not is_folder:
            if os.path.exists(url) or not (match := HUB_NAME.fullmatch(path.removeprefix("hf://"))):
                raise ConfigError(
                    f"The step {self.step} names {path}, but there is no such folder. "
                    "Give a folder, relative to the working folder, or a model's name on the Hub."
                )
            url = download_model_files(match["name"], revision or match["revision"], storage, [*patterns], what="model")
            commit = base_name(url)
        try:
            entries = {entry.path.removeprefix(join(url, "")): entry for entry in storage.find(url)}
        except OSError as error:
            raise InputError(f"The step {self.step} can't list {path}: {error}. Check your access to it.") from None
        names = {name for pattern in patterns for name in fnmatch.filter(entries, pattern) if "/" not in name}
        files = {name: StreamedFile(storage, entries[name].path, entries[name].size or 0) for name in sorted(names)}
        self.watch.seen.update(file.url for file in files.values())
        return Listing({name: self.listed.setdefault(file.url, file) for name, file in files.items()}, commit)

    def read(self, path: str, *, unpack: bool = True) -> bytes:
        url, storage = absolute(path), self.access.storage
        path = redact_urls(path)  # it is stored and shown
        self.named.append(path)
        self.watch.seen.add(url)
        try:
            if (entry := storage.stat(url)) is None:
                raise ConfigError(
                    f"The step {self.step} names {path}, but there is no such file. "
                    "Paths are relative to the working folder."
                )
            compression = describe_name(base_name(url))[2] if unpack else "none"
            file = File(url, path, entry.size or 0, entry.version, "", compression, download=entry.size is None)
            with open_stored(file, storage, is_text=True) as stored, as_utf8(stored, compression, "utf-8") as stream:
                return stream.read()
        except ConfigError:
            raise
        except Exception as error:  # each decompressor's library has an error class of its own
            raise InputError(
                f"The step {self.step} can't read {path}: {error}. Check your access to it, or fetch it again."
            ) from None

    def documents(self, source: SourceConfig) -> Iterator[pa.Table]:
        if not (source.path or source.dataset):
            raise ConfigError(f'"{source.name}" of the step {self.step} has no path or dataset. Give it one.')
        if unused := _settings_without_effect(source):
            raise ConfigError(
                f'"{source.name}" of the step {self.step} is read as it is, so {unused[0]} has no effect there. '
                "Remove it; to read only a part, set split, data_files, exclude or limit."
            )
        storage = self.access.step_source(source.name)
        source = as_card_says(source, storage)
        files, _, passed_over = list_files(source, storage, self.config.output)
        self.named += [source.name]
        self.watch.seen.update((file.path for file in files), (file.path for file in passed_over))
        most = self.config.max_record_size
        reader = reader_class(source)(source, storage, (), DEFAULT_BLOCK_SIZE, most, skips_bad_records=False)
        own_id = {source.id_field: "id_field"} if source.id_field else {}
        seen = sample_files(files, reader, text_fields(source) | own_id, _SAMPLE_SIZE)
        blocks = reader.blocks(Unit(source.name, 0, tuple(map(Span, files)), DEFAULT_BLOCK_SIZE))
        for block in extracted(blocks, with_extractor(source, files, seen)):
            yield block.table.select(["id", "text"])


class _Packed(NamedTuple):
    files: dict[str, str]
    named: list[str]  # the user's names for the files and sources that were read


class StepFiles:
    """Settles the steps' settings, and collects the files that they need on the workers.

    Each distinct step is asked once, for all sources. `config` is the given one with those settings added.
    """

    def __init__(self, config: Config, access: Access, watch: Watch, *, has_gpus: bool | None = None) -> None:
        self._access, self._watch, self._has_gpus = access, watch, has_gpus
        self._listed: dict[str, StreamedFile] = {}
        self._settled: dict[str, dict[str, Any]] = {}
        self._packed: dict[str, _Packed] = {}
        self.contents: dict[str, bytes | StreamedFile] = {}  # by their stored names, each of which has its digest
        self.config = config
        if any(source.curate is None for source in config.sources):
            self.config = self._with_settled_steps(config)
        self.config = self.config.model_copy(update={"sources": tuple(map(self._with_settled_steps, config.sources))})
        references = {source.name: self._with_settled_steps(source) for source in self.config.references}
        self.config = self.config.with_references(references)

    def _with_settled_steps(self, holder: C) -> C:
        """Return the config or a source with the values that its steps choose for the settings that were left open."""

        def settled(name: str, settings: dict[str, Any]) -> dict[str, Any]:
            for step in steps_named(name, settings):
                if step.identity not in self._settled:
                    self._settled[step.identity] = step.settled(self._launch(step))
                settings = settings | self._settled[step.identity]
            return settings

        curate = tuple({name: settled(name, own) for name, own in entry.items()} for entry in holder.curate or ())
        return holder.model_copy(update={"curate": curate}) if curate else holder

    def _launch(self, step: Step) -> StepLaunch:
        return StepLaunch(self.config, self._access, self._watch, step.title, self._has_gpus, self._listed)

    def files_of(self, source: SourceConfig) -> dict[str, dict[str, str]]:
        """Return, for each step that has files, the stored name of each file."""
        steps = curation_steps(self.config, source)
        return {label: files for label, step in steps.items() if (files := self._pack(step).files)}

    def dependencies_of(self, source: SourceConfig) -> dict[str, dict[str, str]]:
        """Return, for each step, all that decides its results beside its settings."""
        by_step = {}
        for label, step in curation_steps(self.config, source).items():
            files, named = self._pack(step)
            facts = {f"the version of the step {label}": str(step.version)}
            if files:
                digest = digest_of(repr(sorted(files.items())).encode())
                facts[f"{FILE_OF}{listed(named, 5)}, for {label},"] = digest[:16]
            by_step[label] = facts | _library_versions(step) | step.depends_on(self._watch)
        return by_step

    def _pack(self, step: Step) -> _Packed:
        if step.identity not in self._packed:
            _library_versions(step)  # a missing extra is reported before a large model is read
            launch, files = self._launch(step), {}
            place = FOR_THE_RUN if isinstance(step, DeviceStep) else ""  # a finished output has its outcomes
            for name, content in step.pack_files(launch).items():
                digest = content.digest if isinstance(content, StreamedFile) else digest_of(content)
                files[name] = f"{place}{digest}/{_safe_file_name(base_name(name))}"
                self.contents[files[name]] = content
            self._packed[step.identity] = _Packed(files, launch.named)
        return self._packed[step.identity]


def _library_versions(step: Step) -> dict[str, str]:
    try:
        return library_versions(*step.libraries)
    except PackageNotFoundError:
        raise missing_extra(f"The step {step.variant}", step.extra) from None


def _safe_file_name(name: str) -> str:
    return re.sub(r"[^\w.+-]|^\.", "_", name[-100:])


def filter_code(config: Config) -> dict[str, str]:
    """Return a digest of the code of each of the user's own filters, by its dotted path."""
    steps = (step for source in config.sources for step in curation_steps(config, source).values())
    return {step.title: code_digest(step.target) for step in steps if isinstance(step, Custom)}
