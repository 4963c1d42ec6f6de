"""What a preview found, and what it can't tell."""

from collections.abc import Iterator
from dataclasses import dataclass

from beam_tok.blocks import Block
from beam_tok.blocks.reasons import means_no_document
from beam_tok.config import SourceConfig
from beam_tok.errors import listed
from beam_tok.pages.funnel import Stage
from beam_tok.plan.model import Plan
from beam_tok.previewing.sampling import Sample
from beam_tok.wording import counted, share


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


def coverage(sample: Sample) -> str:
    drawn, records = len(sample.block), counted(sample.records, "record")
    if sample.has_read_all:
        is_all = drawn + sample.skipped.total() >= sample.records
        return f"{counted(drawn, 'document')}, " + ("which is all of it" if is_all else f"drawn from all its {records}")
    where = "its start only" if sample.places == 1 else f"{sample.places} places across it"
    return f"{counted(drawn, 'document')}, drawn from {records} read at {where}"


def source_notes(source: SourceConfig, sample: Sample, kept: Block) -> Iterator[str]:
    if sample.skipped:
        reasons = listed(f"{number:,} {reason}" for reason, number in sample.skipped.most_common())
        yield f"Reading skipped {sample.skipped.total():,} of {counted(sample.records, 'record')}: {reasons}."
    if source.sample:
        yield f"A run first keeps {source.sample * 100:g}% of this source at random, which is not done here."
    if not kept.has_text:
        yield "This source holds tokens, so the steps that need text pass over it."


def warnings_for(source: SourcePreview, sample: Sample) -> Iterator[str]:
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


def limits_of(plan: Plan, sample: Sample) -> Iterator[str]:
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
