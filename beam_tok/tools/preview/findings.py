"""Previewing what a config's steps do to a sample of each source. The output is neither written nor needed."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

import beam_tok
from beam_tok.block import EMPTY_TEXT, PARTS, ROW, Block, means_no_document
from beam_tok.config import Config, ConfigSource, load_config
from beam_tok.corpus.step import CorpusStep
from beam_tok.curation.device_step import TRIAL_DOCUMENTS, DeviceStep
from beam_tok.curation.run_step import Link, changed_rows, step_with_outcome
from beam_tok.curation.step import Finding, Outcome, Step
from beam_tok.curation.steps.where import SKIPPED
from beam_tok.errors import ConfigError, counted, listed, share
from beam_tok.output.by_language import language_totals, language_warnings
from beam_tok.output.folder import Folder
from beam_tok.output.manifest import LanguageTotals
from beam_tok.output.receipts import step_reports
from beam_tok.pipeline.chain import Chain
from beam_tok.pipeline.curating import as_curated
from beam_tok.pipeline.plan.draft import draft_plan
from beam_tok.pipeline.plan.model import Draft, Plan
from beam_tok.tokens.documents import Encoders
from beam_tok.tokens.lost_text import count_unknown
from beam_tok.tools.inspect.output import places_of
from beam_tok.tools.pages.examples import Example, difference, excerpt
from beam_tok.tools.pages.funnel import ExampleGroup, Stage, example_groups
from beam_tok.tools.pages.rendering import Target, render_page
from beam_tok.tools.preview.sampling import DOCUMENTS, SourceSample, draw_sample

_MOST_REASONS = 100  # of one step, that get examples


def watch_step(block: Block, step: Step, link: Link, examples: int) -> tuple[Block, Stage]:
    """Run one step as a run would. Return the block after it, and what it did, with so many examples of each kind."""
    after, outcome = step_with_outcome(block, link)
    stays = np.isin(block.values(ROW), after.values(ROW))
    by_reason = defaultdict(list)
    for row in np.flatnonzero(~stays).tolist():
        by_reason[next((reason for reason, marks in outcome.drops.items() if marks[row]), EMPTY_TEXT)].append(row)
    stage = Stage.of_step(block.key.source, step_reports(after.counts, block.key.source)[-1], step)
    for reason, _ in stage.dropped.most_common(_MOST_REASONS if examples else 0):
        rows = _spread(by_reason[reason], examples)
        stage.examples[reason] = [_dropped(block, _finding(step, outcome, reason, row), row) for row in rows]
    if outcome.text is not None:
        changed = np.flatnonzero(stays & changed_rows(block, outcome)).tolist()
        stage.rewrites = [_rewritten(block, outcome.text, outcome.parts, row) for row in _spread(changed, examples)]
    return after, stage


def _spread(rows: list[int], most: int) -> list[int]:
    """Return up to `most` of the rows, evenly spaced."""
    count = min(most, len(rows))
    return [rows[n * len(rows) // count] for n in range(count)]


def _finding(step: Step, outcome: Outcome, reason: str, row: int) -> Finding:
    if reason not in outcome.drops:
        return Finding("nothing but whitespace is left")
    if outcome.explain:
        return outcome.explain(reason, row)
    detail = "" if outcome.details is None else outcome.details[row].as_py() or ""
    return Finding(f"a duplicate of {detail}" if isinstance(step, CorpusStep) and step.drops_copies else detail)


def _dropped(block: Block, finding: Finding, row: int) -> Example:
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
    coverage: str  # says how the sample was drawn
    stages: list[Stage]  # the sample as it was drawn, then each step
    notes: list[str]

    @property
    def documents(self) -> int:
        return self.stages[0].came

    @property
    def kept(self) -> int:
        return self.stages[-1].left.total()

    @property
    def examples(self) -> list[ExampleGroup]:
        return list(example_groups(self.stages))


@dataclass(frozen=True)
class Preview:
    sources: list[SourcePreview]
    warnings: list[str]
    limits: list[str]  # what a sample can't show of this config
    languages: dict[str, LanguageTotals]  # of all samples together; "written" means left after the steps


def coverage(sample: SourceSample) -> str:
    drawn, records = len(sample.block), counted(sample.records, "record")
    if sample.has_read_all:
        origin = "which is the whole source" if sample.is_whole_source else f"sampled from all its {records}"
        return f"{counted(drawn, 'document')}, {origin}"
    where = "the start of the source" if sample.places == 1 else f"{sample.places} places across the source"
    return f"{counted(drawn, 'document')}, sampled from {records} read at {where}"


def source_notes(steps: Iterable[Step], sample: SourceSample) -> Iterator[str]:
    if sample.skipped:
        reasons = listed(f"{number:,} {reason}" for reason, number in sample.skipped.most_common())
        yield f"Reading skipped {sample.skipped.total():,} of {counted(sample.records, 'record')}: {reasons}."
    for kept in filter(None, (step.random_share for step in steps)):
        yield f"A run first keeps {kept * 100:g}% of this source at random. The preview skips that step."
    if not sample.block.has_text:
        yield "This source holds tokens, so the steps that need text skip it."


def warnings_for(source: SourcePreview, sample: SourceSample, steps: Mapping[str, Step]) -> Iterator[str]:
    """Yield a warning if reading, one step, or all steps together drop most of a source."""
    records = sample.records - sum(n for reason, n in sample.skipped.items() if means_no_document(reason))
    if 2 * (skipped := sample.bad_records) > records:
        yield f'Reading skips most of source "{source.name}": {skipped:,} of {counted(records, "record")}.'
    if not sample.records:
        yield f'Source "{source.name}" has no documents.'
    is_warned, share_kept = False, Fraction(1)
    for stage in source.stages[1:]:
        if stage.came and stage.counts[SKIPPED] == stage.came:
            yield (
                f'{stage.name} skips every sampled document of source "{source.name}", since none meets the condition '
                "in its when. Check the spelling and letter case of the values."
            )
        intended = steps[stage.name].intended_drops if stage.left.total() else ()
        drops = Counter({reason: number for reason, number in stage.dropped.items() if reason not in intended})
        gone = drops.total()
        share_kept *= 1 - Fraction(gone, stage.came or 1)
        # A step that drops most of the little that earlier steps have left doesn't drop most of the source.
        if 2 * gone <= max(stage.came, source.documents / 2):
            continue
        is_warned, ((reason, number),) = True, drops.most_common(1)
        what = "source" if 2 * gone > source.documents else "what is left of source"
        yield (
            f'{stage.name} drops most of {what} "{source.name}": {gone:,} of {counted(stage.came, "sampled document")} '
            f"({share(gone, stage.came)}), {number:,} as {reason}. Check that its settings suit this source."
        )
    if not is_warned and 2 * share_kept < 1:
        yield (
            f'Together, the steps drop most of source "{source.name}": they leave {source.kept:,} of '
            f"{counted(source.documents, 'sampled document')}."
        )


def limits_of(plan: Plan, samples: Mapping[str, SourceSample]) -> Iterator[str]:
    """Yield a sentence for each thing that these samples can't show of the run."""
    is_partial = {
        name: not sample.is_whole_source or any(step.random_share for step in plan.steps(name).values())
        for name, sample in samples.items()
    }
    for step, sources, name in plan.step_list:
        # A corpus step that sees all its documents here gives just the result of a run.
        if name in plan.deciding and (
            any(map(is_partial.get, sources)) if step.curates else plan.deciding[name].repeats
        ):
            yield f"{step.title} {plan.deciding[name].sample_caveat}"
    if plan.config.tokenizes:
        yield "The preview does not apply max_tokens, the validation split or packing."
    if not all(sample.is_whole_source for sample in samples.values()):
        yield "A sample may miss rare cases, such as a benchmark question. For a larger sample, raise --documents."
    if any(sample.has_packed_files and not sample.has_read_all for sample in samples.values()):
        yield "The sample comes only from the start of each large compressed file or Parquet row group."


MOST_DOCUMENTS = 100_000
MOST_EXAMPLES = 100


def preview_run(
    config: ConfigSource = None,
    *,
    to: str | os.PathLike[str] | None = None,
    documents: int | None = None,
    examples: int = 2,
    **flags: Any,
) -> Preview:
    """Try the steps on up to `documents` of each source. With `to`, also write the findings there as a page.

    The default is 2,000 documents, or 100 of a source whose steps run a neural model.
    """
    if documents is not None and (type(documents) is not int or not 1 <= documents <= MOST_DOCUMENTS):
        raise ConfigError(f"A preview can't draw {documents!r} documents. Give a number from 1 to {MOST_DOCUMENTS:,}.")
    if type(examples) is not int or not 0 <= examples <= MOST_EXAMPLES:
        raise ConfigError(f"A preview can't show {examples!r} examples. Give a number from 0 to {MOST_EXAMPLES}.")
    target = None if to is None else Target.at(to, "preview")
    draft = draft_plan(_naming_copies(load_config(config, **flags)), needs_tokenizer=False)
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


def _naming_copies(config: Config) -> Config:
    """Turn on save_dropped, since only then does a step record which document a dropped one is a copy of."""
    return config.model_copy(update={"save_dropped": True})


def _input_places(draft: Draft) -> set[str]:
    return places_of([*draft.also_reads, *(file.path for found in draft.found.values() for file in found.files)])


def _usual_documents(plan: Plan, source: str) -> int:
    return TRIAL_DOCUMENTS if any(isinstance(step, DeviceStep) for step in plan.steps(source).values()) else DOCUMENTS


def _preview(draft: Draft, documents: int | None, examples: int) -> Preview:
    plan = draft.plan
    samples = {name: draw_sample(draft, name, documents or _usual_documents(plan, name)) for name in plan.sources}
    stages, left = _run_steps(draft, {name: sample.block for name, sample in samples.items()}, examples)
    languages = _by_language(draft, left)
    sources = [
        SourcePreview(name, coverage(sample), stages[name], list(source_notes(plan.steps(name).values(), sample)))
        for name, sample in samples.items()
        if name in plan.written_sources
    ]
    warnings = [
        warning for source in sources for warning in warnings_for(source, samples[source.name], plan.steps(source.name))
    ]
    warnings += language_warnings(languages)
    return Preview(sources, warnings, list(dict.fromkeys(limits_of(plan, samples))), languages)


def _by_language(draft: Draft, blocks: list[Block]) -> dict[str, LanguageTotals]:
    """Return the figures for each language. What the steps have left is tokenized, if there is a tokenizer."""
    plan, files, counts = draft.plan, draft.tokenizer_files, Counter[tuple[str, str]]()
    labelled = [as_curated(block) for block in blocks if block.languages is not None]
    info = plan.tokenizer
    encoders = Encoders(plan.config, info, files.content, plan.chat) if labelled and info and files else None
    for block in labelled:
        left = {"documents_written": np.ones(len(block)), "bytes_written": block.text_sizes}
        if encoders and len(block):
            tokens = encoders.encode(block).tokens if block.has_text else block.tokens()
            left |= {"tokens": tokens.lengths, "tokens_unknown": count_unknown(tokens, tokens.lengths, encoders.info)}
        counts += block.counts + block.counts_by_language(left)
    return language_totals(counts)


def _run_steps(draft: Draft, blocks: dict[str, Block], examples: int) -> tuple[dict[str, list[Stage]], list[Block]]:
    """Run the list on each source's sample. Return the stages, and what is left.

    A corpus step judges its sources' samples together, as in a run.
    """
    stages = {name: [Stage("sample", len(block), Counter({name: len(block)}))] for name, block in blocks.items()}
    labels = {source: {each.name: label for label, each in draft.plan.listed(source).items()} for source in blocks}
    with Chain.of_draft(draft) as chain:
        for step, spanned, name in draft.plan.step_list:
            sources = [source for source in spanned if name in labels[source]]  # stored tokens skip some steps
            if not (step.curates and sources) or step.random_share:  # a small share of a sample might be no document
                continue
            chain.decide_on_sample([blocks[source] for source in sources], labels[sources[0]][name])
            for source in sources:
                link = chain.link(blocks[source], labels[source][name])
                blocks[source], stage = watch_step(blocks[source], step, link, examples)
                stages[source].append(stage)
    return stages, [blocks[name] for name in draft.plan.written_sources]
