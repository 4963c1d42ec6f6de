"""What became of the documents at each step. The preview, the report and a run's summary all show these stages."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from pydantic import ValidationError

from beam_tok.block import (
    BY_MIX,
    BY_TOKENIZING,
    DUPLICATE,
    EMPTY_TEXT,
    HELD_OUT_EARLIER,
    LANGUAGE,
    LEFT_OUT,
    NEAR_DUPLICATE,
    NO_LOSS,
    NO_TOKENS,
    NOT_IN_MIX,
    NOT_SAMPLED,
    TAIL,
    TOO_LONG,
    TOO_MANY_TOKENS,
    TOO_SHORT,
    TRAINED_EARLIER,
    USER_STEP,
)
from beam_tok.config import Config
from beam_tok.corpus.step import CorpusStep
from beam_tok.curation.step import Step
from beam_tok.curation.steps.repeat import Repeat
from beam_tok.errors import BeamTokError
from beam_tok.output.manifest import Manifest, SourceReport, StepReport
from beam_tok.pipeline.steps import Listed, list_steps, of_source
from beam_tok.tools.pages.examples import Example

# These reasons are shared, or given outside the steps. A step explains its own ones in `Step.meanings`.
_MEANINGS = {
    DUPLICATE: "same text as another document",
    EMPTY_TEXT: "no text is left",
    HELD_OUT_EARLIER: "in the validation split of an output in mix.after",
    LANGUAGE: "in another language",
    NEAR_DUPLICATE: "nearly the same text as another document",
    NO_LOSS: "has no token with loss",
    NO_TOKENS: "has no tokens besides BOS and EOS",
    NOT_IN_MIX: "not needed for the mix",
    NOT_SAMPLED: "left out by random sampling",
    TAIL: "in the last row of a shard, with tail: drop",
    TOO_LONG: "over max_chars",
    TOO_MANY_TOKENS: "over max_tokens",
    TOO_SHORT: "under min_chars",
    TRAINED_EARLIER: "in the train split of an output in mix.after",
    USER_STEP: "dropped by a step of your own",
}

_NO_DOCUMENT = "non-document records"  # the stage that sets aside a crawler's requests and the like
# The stages that follow the counted steps, with their drop reasons. Any other uncounted reason is the reader's.
_AFTER_STEPS = {"your pipeline": (USER_STEP,), "copies": (), "mix": BY_MIX, "tokenize": BY_TOKENIZING, "pack": (TAIL,)}


@dataclass
class Stage:
    """One row of a funnel: a step, or the work before or after the steps. It covers one source or many."""

    name: str
    came: int = 0
    left: Counter[str] = field(default_factory=Counter)  # the documents after it, by source
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    changed: int = 0
    repeated: int = 0
    counts: Counter[str] = field(default_factory=Counter)  # the step's own, such as the lines that it removed
    meanings: dict[str, str] = field(default_factory=dict)  # see Step.meanings
    only: list[str] = field(default_factory=list)  # the sources that pass it, unless all do
    examples: dict[str, list[Example]] = field(default_factory=dict)  # of dropped documents, by reason
    rewrites: list[Example] = field(default_factory=list)

    @classmethod
    def of_step(cls, source: str, report: StepReport, step: Step | None) -> Self:
        """Return the stage for a step's counts on one source. The step itself, if known, explains its reasons."""
        return cls(
            report.name,
            report.documents_in,
            Counter({source: report.documents_out}),
            Counter(report.dropped),
            report.documents_changed,
            counts=Counter(report.counts),
            meanings=step.meanings if step else {},
        )

    @property
    def finds_no_fault(self) -> bool:
        """Whether nothing is wrong with what it drops, which is only not needed."""
        return self.name == _NO_DOCUMENT or all(reason in LEFT_OUT for reason in self.dropped)

    @property
    def own_counts(self) -> str:
        return ", ".join(f"{number:,} {what}" for what, number in self.counts.items() if number)

    def explained(self, reason: str) -> str:
        """Return a drop reason, followed by its meaning if one is known."""
        meaning = self.meanings.get(reason) or _MEANINGS.get(reason)
        return f"{reason} ({meaning})" if meaning else reason


class ExampleGroup(NamedTuple):
    title: str
    examples: list[Example]


def example_groups(stages: Sequence[Stage]) -> Iterator[ExampleGroup]:
    """Yield the examples of each drop reason and of each step that rewrites, in the order of the stages."""
    for stage in stages:
        for reason in (reason for reason, _ in stage.dropped.most_common() if reason in stage.examples):
            # A saved document names its reason but not its step, so such examples stand for all steps with the reason.
            sharing = [stage, *(each for each in stages if reason in each.dropped and reason not in each.examples)]
            names = list(dict.fromkeys(each.name for each in sharing))
            who = f"{' and '.join(names)} {'drop' if len(names) > 1 else 'drops'}"
            what = stage.explained(reason) if len({each.explained(reason) for each in sharing}) == 1 else reason
            number = sum(each.dropped[reason] for each in sharing)
            yield ExampleGroup(f"{who} {number:,} as {what}", stage.examples[reason])
        if stage.rewrites:
            yield ExampleGroup(f"{stage.name} changes {stage.changed:,}", stage.rewrites)


def steps_of_run(manifest: Manifest) -> list[Listed]:
    """Return the list of steps that made an output. It is empty if this version can't read the run's config."""
    with contextlib.suppress(ValidationError, BeamTokError):
        return list_steps(Config.model_validate(manifest.config))
    return []


def step_stages(manifest: Manifest, steps: Sequence[Listed], source: str) -> list[Stage]:
    """Return a stage for each step that the manifest counts for one source."""
    own = {label: each.step for label, each in of_source(steps, source).items()}
    return [Stage.of_step(source, report, own.get(report.name)) for report in manifest.sources[source].all_steps]


def funnel(manifest: Manifest, examples: Mapping[str, list[Example]]) -> list[Stage]:
    """Return the stages of a whole run: the documents as read, then the steps of all sources in their order.

    Sources share a row for a document step of the same name, and for a corpus step if it judged them together.
    """
    steps = steps_of_run(manifest)
    by_source = {name: _all_stages(own, step_stages(manifest, steps, name)) for name, own in manifest.sources.items()}
    keys = {name: _row_keys(stages, of_source(steps, name)) for name, stages in by_source.items()}
    left = Counter({name: source.documents_read for name, source in manifest.sources.items()})
    rows = [Stage("read", left.total(), left.copy())]
    for places in _merged(keys, last=[*(_corpus_key(each) for each in steps), *_AFTER_STEPS]):
        parts = {source: by_source[source][place] for source, place in places.items()}
        row = Stage(max(part.name for part in parts.values()), left.total())
        for source, part in parts.items():
            row.dropped.update(part.dropped)
            row.counts.update(part.counts)
            row.changed += part.changed
            row.repeated += part.repeated
            left[source] += part.repeated - part.dropped.total()
        meanings = {(reason, meaning) for part in parts.values() for reason, meaning in part.meanings.items()}
        row.meanings = {reason: "; ".join(sorted(m for r, m in meanings if r == reason)) for reason, _ in meanings}
        row.left, row.only = left.copy(), list(parts) if len(parts) < len(left) else []
        row.examples = {reason: examples[reason] for reason in row.dropped if reason in examples}
        examples = {reason: own for reason, own in examples.items() if reason not in row.examples}
        rows.append(row)
    return rows


def _all_stages(source: SourceReport, steps: list[Stage]) -> list[Stage]:
    """Add the stages before and after a source's steps, so that all its drops and repeats are accounted for."""
    rest = Counter(source.dropped) - source.without_document - sum((step.dropped for step in steps), Counter[str]())
    repeats_in = "tokenize" if source.epochs is None and source.tokens else "mix"
    if repeats_in == "tokenize" and any(step.name == Repeat.name for step in steps):
        repeats_in = "copies"
    after = [
        Stage(
            name,
            dropped=Counter({reason: rest.pop(reason) for reason in reasons if reason in rest}),
            repeated=source.documents_repeated if name == repeats_in else 0,
        )
        for name, reasons in _AFTER_STEPS.items()
    ]
    reading = "reading" if source.steps else "reading and filters"  # the first release counted no steps
    before = [Stage(_NO_DOCUMENT, dropped=source.without_document), Stage(reading, dropped=rest)]
    return [*(s for s in before if s.dropped), *steps, *(s for s in after if s.dropped or s.repeated)]


def _row_keys(stages: list[Stage], listed: Mapping[str, Listed]) -> list[str]:
    keys = {label: _corpus_key(e) for label, e in listed.items() if isinstance(e.step, CorpusStep) and e.step.curates}
    return [keys.get(stage.name, stage.name) for stage in stages]


def _corpus_key(listed: Listed) -> str:
    """Return a row's key for an entry of the list. Unlike a label, it means the same step for all sources."""
    return f"#{listed.name}"


def _merged(keys: Mapping[str, list[str]], last: Sequence[str]) -> Iterator[dict[str, int]]:
    """Merge the sources' lists of keys into rows. Yield each row as its position in the lists that have it.

    Where the lists leave the order open, the keys in `last` come after the others, in the order given. Keys that two
    lists have in opposite orders get two rows.
    """
    places, ranks = dict.fromkeys(keys, 0), {key: rank for rank, key in enumerate(last)}
    while heads := {source: own[places[source]] for source, own in keys.items() if places[source] < len(own)}:
        awaited = {key for source in heads for key in keys[source][places[source] + 1 :]}
        key = min(heads.values(), key=lambda key: (key in awaited, ranks.get(key, -1)))
        row = {source: places[source] for source, head in heads.items() if head == key}
        places.update({source: place + 1 for source, place in row.items()})
        yield row
