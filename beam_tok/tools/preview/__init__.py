"""Previewing what a config's steps do to a sample of each source. The output is neither written nor needed."""

import contextlib
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

import beam_tok
from beam_tok.block import DROPPED, EMPTY_TEXT, PARTS, ROW, Block, BlockKey, Unit, means_no_document
from beam_tok.config import ConfigSource, SourceConfig, load_config
from beam_tok.curation.run_step import Link, changed_rows, step_with_outcome
from beam_tok.curation.step import Finding, Outcome
from beam_tok.curation.steps.filters import Sample
from beam_tok.errors import ConfigError, counted, listed, share
from beam_tok.output.folder import Folder
from beam_tok.pipeline.chain import Chain
from beam_tok.pipeline.plan.draft import draft_plan
from beam_tok.pipeline.plan.model import Draft, Plan, cut_units
from beam_tok.pipeline.reading import unit_blocks
from beam_tok.sources.formats.registry import has_lines
from beam_tok.storage import join
from beam_tok.storage.urls import real_places
from beam_tok.tools.pages.examples import Example, Stage, difference, excerpt
from beam_tok.tools.pages.rendering import Target, render_page

DOCUMENTS = 2000  # unless more or fewer are asked for; the limits below grow with more
_SAMPLE_SIZE = 8 * 10**6
_READ_SIZE = 32 * 10**6
_RECORD_COST = 200  # bytes that take as long to read as one more record
_PLACES = 16
_FEWEST_BLOCKS = 4  # where each is huge, as a shard of tokens is
_BLOCK_SIZE = 1 << 17
_SMALLEST_UNIT = 1 << 20


@dataclass(frozen=True)
class SourceSample:
    block: Block
    records: int  # that were read, to draw from
    places: int  # at which reading began
    has_read_all: bool
    has_packed_files: bool  # in which reading can't begin just anywhere
    skipped: Counter[str]  # records, by reason
    bad_records: int  # among those; a format may also skip sound records that are no documents


@dataclass
class _Stretch:
    """Neighbouring units, which are read from the first on."""

    blocks: Generator[Block]
    size: int
    effort: int = 0
    records: int = 0


def draw_sample(draft: Draft, name: str, documents: int) -> SourceSample:
    """Each stretch of the source is read in proportion to its size. The draw from that is seeded."""
    scale = max(documents / DOCUMENTS, 1)
    stretches, blocks = _stretches(draft, name), list[Block]()
    unfinished, left = list(stretches), _READ_SIZE * scale
    with contextlib.ExitStack() as stack:
        for stretch in stretches:
            stack.callback(stretch.blocks.close)
        while unfinished and (left > 0 or len(blocks) < _FEWEST_BLOCKS):
            stretch = min(unfinished, key=lambda each: each.effort / each.size)
            if (block := next(stretch.blocks, None)) is None:
                unfinished.remove(stretch)
                continue
            records = block.counts[name, "documents_read"]
            effort = max(int(block.text_sizes.sum()), block.table.nbytes) + _RECORD_COST * records
            stretch.effort, stretch.records, left = stretch.effort + effort, stretch.records + records, left - effort
            blocks.append(block)
    blocks.sort(key=lambda block: block.key)
    counts = sum((block.counts for block in blocks), Counter[tuple[str, str]]())
    return SourceSample(
        _drawn(blocks, documents, _SAMPLE_SIZE * scale, draft.plan.config.seed),
        counts[name, "documents_read"],
        sum(bool(stretch.records) for stretch in stretches),
        not unfinished,
        any(file.compression != "none" or not has_lines(file) for file in draft.found[name].files),
        Counter({what.removeprefix(DROPPED): n for (_, what), n in counts.items() if what.startswith(DROPPED)}),
        counts[name, "bad_records"],
    )


def _stretches(draft: Draft, name: str) -> list[_Stretch]:
    plan, found = draft.plan, draft.found[name]
    units = [unit for unit in draft.units if unit.source == name]
    if len(units) < _PLACES and not plan.sources[name].bytes_per_token:
        size = max(plan.sources[name].size // _PLACES, _SMALLEST_UNIT)
        units = cut_units(found.files, plan.config.source(name), found.expansion, size)
    sizes = [unit.size + 1 for unit in units]
    total, groups = sum(sizes), defaultdict(list)
    for unit, end in zip(units, itertools.accumulate(sizes), strict=True):
        groups[(end - unit.size // 2 - 1) * _PLACES // total].append(unit)
    reader = replace(plan.reader(name, draft.access), block_size=_BLOCK_SIZE)

    def read(own: list[Unit]) -> Generator[Block]:
        for unit in own:
            yield from unit_blocks(plan, reader, unit)

    order = sorted(groups, key=lambda place: f"{place:08b}"[::-1])  # so that the first few lie far apart too
    return [_Stretch(read(groups[place]), sum(unit.size + 1 for unit in groups[place])) for place in order]


def _drawn(blocks: list[Block], documents: int, size: float, seed: int) -> Block:
    table = pa.concat_tables([block.table for block in blocks], promote_options="permissive")
    sizes = np.concatenate([block.text_sizes for block in blocks])
    rows = np.random.default_rng(seed).permutation(len(table))[:documents]
    rows = np.sort(rows[np.cumsum(sizes[rows]) - sizes[rows] < size])
    return Block(BlockKey(blocks[0].key.source, 0, 0), table.take(rows).combine_chunks()).with_column(
        ROW, np.arange(len(rows))
    )


_MOST_REASONS = 100  # of one step, that get examples


def watched(block: Block, link: Link, examples: int) -> tuple[Block, Stage]:
    """Return the block after the step, and the step's account."""
    after, outcome = step_with_outcome(block, link)
    stays = np.isin(block.values(ROW), after.values(ROW))
    by_reason = defaultdict(list)
    for row in np.flatnonzero(~stays).tolist():
        by_reason[next((reason for reason, marks in outcome.drops.items() if marks[row]), EMPTY_TEXT)].append(row)
    stage = Stage(link.label, len(block), Counter({block.key.source: len(after)}), counts=Counter(outcome.counts))
    stage.dropped = Counter({reason: len(rows) for reason, rows in by_reason.items()})
    for reason, _ in stage.dropped.most_common(_MOST_REASONS if examples else 0):
        stage.examples[reason] = [_dropped(block, outcome, reason, row) for row in _spread(by_reason[reason], examples)]
    if outcome.text is not None:
        changed = np.flatnonzero(stays & changed_rows(block, outcome)).tolist()
        stage.changed = len(changed)
        stage.rewrites = [_rewritten(block, outcome.text, outcome.parts, row) for row in _spread(changed, examples)]
    return after, stage


def _spread(rows: list[int], most: int) -> list[int]:
    count = min(most, len(rows))
    return [rows[n * len(rows) // count] for n in range(count)]


def _dropped(block: Block, outcome: Outcome, reason: str, row: int) -> Example:
    if reason not in outcome.drops:
        finding = Finding("nothing but whitespace is left")
    elif outcome.explain:
        finding = outcome.explain(reason, row)
    else:
        finding = Finding("" if outcome.details is None else outcome.details[row].as_py() or "")
    parts = excerpt(block.array("text")[row].as_py(), finding.spans) if block.has_text else []
    return Example.of(block.array("id")[row].as_py(), block.key.source, finding.note, parts)


def _rewritten(block: Block, texts: pa.Array, parts: pa.Array | None, row: int) -> Example:
    old, new = block.array("text")[row].as_py(), texts[row].as_py()
    if old == new and parts is not None:  # the change lies outside the joined text
        old, new = block.array(PARTS)[row].as_py(), parts[row].as_py()
    note = f"from {len(old):,} to {len(new):,} characters"
    return Example.of(block.array("id")[row].as_py(), block.key.source, note, difference(old, new))


@dataclass(frozen=True)
class SourcePreview:
    name: str
    coverage: str  # how the sample was drawn, for people
    stages: list[Stage]  # the sample as it was drawn, then each step
    notes: list[str]

    @property
    def documents(self) -> int:
        return self.stages[0].came

    @property
    def kept(self) -> int:
        return self.stages[-1].left.total()


@dataclass(frozen=True)
class Preview:
    sources: list[SourcePreview]
    warnings: list[str]
    limits: list[str]  # what a sample can't show of this config


def coverage(sample: SourceSample) -> str:
    drawn, records = len(sample.block), counted(sample.records, "record")
    if sample.has_read_all:
        is_all = drawn + sample.skipped.total() >= sample.records
        return f"{counted(drawn, 'document')}, " + ("which is all of it" if is_all else f"drawn from all its {records}")
    where = "its start only" if sample.places == 1 else f"{sample.places} places across it"
    return f"{counted(drawn, 'document')}, drawn from {records} read at {where}"


def source_notes(source: SourceConfig, sample: SourceSample, kept: Block) -> Iterator[str]:
    if sample.skipped:
        reasons = listed(f"{number:,} {reason}" for reason, number in sample.skipped.most_common())
        yield f"Reading skipped {sample.skipped.total():,} of {counted(sample.records, 'record')}: {reasons}."
    if source.sample:
        yield f"A run first keeps {source.sample * 100:g}% of this source at random, which is not done here."
    if not kept.has_text:
        yield "This source holds tokens, so the steps that need text pass over it."


def warnings_for(source: SourcePreview, sample: SourceSample) -> Iterator[str]:
    records = sample.records - sum(n for reason, n in sample.skipped.items() if means_no_document(reason))
    if 2 * (skipped := sample.bad_records) > records:
        yield f'Reading skips most of source "{source.name}": {skipped:,} of {counted(records, "record")}.'
    if not sample.records:
        yield f'Source "{source.name}" has no documents.'
    # Most of the little that earlier steps have left is not most of the source.
    harsh = [stage for stage in source.stages if 2 * stage.dropped.total() > max(stage.came, source.documents / 2)]
    for stage in harsh:
        gone, ((reason, number),) = stage.dropped.total(), stage.dropped.most_common(1)
        what = "source" if 2 * gone > source.documents else "what is left of source"
        yield (
            f'{stage.name} drops most of {what} "{source.name}": {gone:,} of {counted(stage.came, "sampled document")} '
            f"({share(gone, stage.came)}), {number:,} as {reason}. Check that its settings suit this source."
        )
    if not harsh and 2 * source.kept < source.documents:
        yield (
            f'Together, the steps drop most of source "{source.name}": they leave {source.kept:,} of '
            f"{counted(source.documents, 'sampled document')}."
        )


def limits_of(plan: Plan, sample: SourceSample) -> Iterator[str]:
    config = plan.config
    for title in dict.fromkeys(step.title for step in plan.deciding.values() if step.curates):
        yield f"{title} sees only each source's sample here. A run compares all documents, and may find much more."
    if config.mixes:
        yield "The mix is not applied: it rests on each source's whole token count. beam-tok plan estimates its epochs."
    if config.tokenizes:
        yield "Nothing is tokenized, so max_tokens, the validation split and packing are not applied."
    if not sample.has_read_all or len(sample.block) + sample.skipped.total() < sample.records:
        yield "What is rare, such as a benchmark's question, may be missing from a sample. --documents draws more."
    if sample.has_packed_files and not sample.has_read_all:
        yield "A compressed file or a row group is read from its start, so the later part of a large one is not seen."


MOST_DOCUMENTS = 100_000
MOST_EXAMPLES = 100


def preview_run(
    config: ConfigSource = None,
    *,
    to: str | os.PathLike[str] | None = None,
    documents: int = DOCUMENTS,
    examples: int = 2,
    **flags: Any,
) -> Preview:
    """Try the steps on up to `documents` of each source. With `to`, also write the findings there as a page."""
    if type(documents) is not int or not 1 <= documents <= MOST_DOCUMENTS:
        raise ConfigError(f"A preview can't draw {documents!r} documents. Give a number from 1 to {MOST_DOCUMENTS:,}.")
    if type(examples) is not int or not 0 <= examples <= MOST_EXAMPLES:
        raise ConfigError(f"A preview can't show {examples!r} examples. Give a number from 0 to {MOST_EXAMPLES}.")
    target = None if to is None else Target.at(to, "preview")
    draft = draft_plan(load_config(config, **flags), needs_tokenizer=False)
    if target is None:
        return _preview(draft, documents, examples)
    storage = draft.access.storage
    if draft.plan.config.output:
        target.check_outside(Folder(draft.plan.config.output, storage))
    target.check_free(storage, lambda: _input_places(draft))
    preview = _preview(draft, documents, examples)
    page = render_page(__package__, draft.plan.sources, preview=preview, version=beam_tok.__version__)
    target.write(page, storage, lambda: _input_places(draft))
    return preview


def _input_places(draft: Draft) -> set[str]:
    paths = [*draft.also_reads, *(file.path for found in draft.found.values() for file in found.files)]
    return {join(place, "") for place in real_places(paths)}


def _preview(draft: Draft, documents: int, examples: int) -> Preview:
    plan, config = draft.plan, draft.plan.config
    sources, warnings, limits = [], list[str](), list[str]()
    with Chain.of_draft(draft) as chain:
        for name in plan.sources:
            sample = draw_sample(draft, name, documents)
            block = sample.block
            stages = [Stage("sample", len(block), Counter({name: len(block)}))]
            for label, step in plan.steps(name).items():
                if isinstance(step, Sample) or not step.curates:  # a small share of a sample might be no document
                    continue
                chain.decide_on_sample([block], label)
                block, stage = watched(block, chain.link(block, label), examples)
                stages.append(stage)
            notes = list(source_notes(config.source(name), sample, block))
            sources.append(SourcePreview(name, coverage(sample), stages, notes))
            warnings += warnings_for(sources[-1], sample)
            limits += limits_of(plan, sample)
    return Preview(sources, warnings, list(dict.fromkeys(limits)))
