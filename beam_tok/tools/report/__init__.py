"""Writing one HTML page about an output. The page needs no network and runs no script."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from beam_tok.block import BY_TOKENIZING, DUPLICATE, LEFT_OUT, NEAR_DUPLICATE, NOT_IN_MIX, TAIL, USER_STEP
from beam_tok.config.source import StorageOptions
from beam_tok.errors import ConfigError
from beam_tok.output.manifest import Manifest, SourceReport, StepReport
from beam_tok.storage.urls import base_name
from beam_tok.tools.inspect.output import InspectedOutput, input_places
from beam_tok.tools.pages.examples import NO_DOCUMENT, Example, Stage
from beam_tok.tools.pages.rendering import Target, render_page
from beam_tok.tools.report.examples import Sample, dropped_examples, sample_rows

# Where documents go that no step's own counts hold. Any other such reason is a bad record's.
_LATER = {
    "dedup": (DUPLICATE, NEAR_DUPLICATE),
    "your pipeline": (USER_STEP,),
    "mix": (NOT_IN_MIX,),
    "tokenize": BY_TOKENIZING,
    "pack": (TAIL,),
}
_CONTAMINATED = "contaminated_"


class Contamination(NamedTuple):
    benchmark: str
    source: str
    checked: int
    dropped: int


class Unwritten(NamedTuple):
    """What a manifest counts as dropped, told apart."""

    dropped: int
    left_out: int  # by sampling or the mix
    without_document: int


def unwritten(*sources: SourceReport) -> Unwritten:
    left_out = sum(source.dropped.get(reason, 0) for source in sources for reason in LEFT_OUT)
    without_document = sum(source.without_document.total() for source in sources)
    everything = sum(sum(source.dropped.values()) for source in sources)
    return Unwritten(everything - left_out - without_document, left_out, without_document)


def funnel(manifest: Manifest, examples: Mapping[str, list[Example]]) -> list[Stage]:
    """The documents as read, then the steps of all sources in their order."""
    chains = {name: _chain(source) for name, source in manifest.sources.items()}
    left = Counter({name: source.documents_read for name, source in manifest.sources.items()})
    stages = [Stage("read", left.total(), left.copy())]
    for places in _merged({name: [step.name for step, _ in chain] for name, chain in chains.items()}):
        stage = Stage("", left.total())
        for source, place in places.items():
            step, repeated = chains[source][place]
            stage.name = step.name
            stage.dropped.update(step.dropped)
            stage.counts.update(step.counts)
            stage.changed += step.documents_changed
            stage.repeated += repeated
            left[source] += repeated - sum(step.dropped.values())
        stage.left = left.copy()
        stage.examples = {reason: examples[reason] for reason in stage.dropped if reason in examples}
        examples = {reason: own for reason, own in examples.items() if reason not in stage.examples}
        stages.append(stage)
    return stages


def _chain(source: SourceReport) -> list[tuple[StepReport, int]]:
    """Each step with the documents that it repeated. Together they account for all of the source's counts."""
    rest = Counter(source.dropped) - source.without_document
    for step in source.steps:
        rest -= Counter(step.dropped)
    later = {name: {reason: rest.pop(reason) for reason in own if reason in rest} for name, own in _LATER.items()}
    repeats_in = "tokenize" if source.epochs is None and source.tokens else "mix"
    first = "reading" if source.steps else "reading and filters"  # the first release counted no steps
    early = {NO_DOCUMENT: source.without_document, first: rest}
    chain = [(_dropping(name, own), 0) for name, own in early.items() if own] + [(step, 0) for step in source.steps]
    for name, dropped in later.items():
        if (repeated := source.documents_repeated * (name == repeats_in)) or dropped:
            chain.append((_dropping(name, dropped), repeated))
    return chain


def _dropping(name: str, dropped: Mapping[str, int]) -> StepReport:
    return StepReport(name=name, documents_in=0, documents_out=0, dropped=dict(dropped), documents_changed=0, counts={})


def _merged(chains: Mapping[str, list[str]]) -> Iterator[dict[str, int]]:
    """For each row, its place in the chains that have it. Steps that chains have in opposite orders show twice."""
    places = dict.fromkeys(chains, 0)
    while heads := {source: own[places[source]] for source, own in chains.items() if places[source] < len(own)}:
        awaited = {name for source in heads for name in chains[source][places[source] + 1 :]}
        name = min(heads.values(), key=lambda name: (name in awaited, [name == late for late in reversed(_LATER)]))
        row = {source: places[source] for source, head in heads.items() if head == name}
        places.update({source: place + 1 for source, place in row.items()})
        yield row


def contamination(manifest: Manifest) -> list[Contamination]:
    """Benchmarks that no document quotes are listed too."""
    rows: dict[str, list[Contamination]] = defaultdict(list)
    own_steps = {source.get("name"): source.get("curate") for source in manifest.config.get("sources", ())}
    for name, source in manifest.sources.items():
        curate = manifest.config.get("curate") if own_steps.get(name) is None else own_steps[name]
        settings = [own for entry in curate or () for key, own in entry.items() if key.lower() == "decontaminate"]
        steps = [step for step in source.steps if step.name.partition(" ")[0] == "decontaminate"]
        for step, own in zip(steps, settings, strict=False):  # a source of stored tokens skips the step
            for benchmark in _benchmarks(own):
                dropped = step.dropped.get(_CONTAMINATED + benchmark, 0)
                rows[benchmark].append(Contamination(benchmark, name, step.documents_in, dropped))
    return [row for own in rows.values() for row in own]


def _benchmarks(settings: Mapping[str, Any]) -> list[str]:
    against = settings["against"]
    return [str(each["name"]) for each in (against if isinstance(against, list) else [against])]


def render(output: InspectedOutput, samples: list[Sample], examples: dict[str, list[Example]] | None) -> str:
    manifest = output.manifest
    measure = "tokens" if manifest.tokenizer else "bytes_written"
    sources = dict(sorted(manifest.sources.items(), key=lambda item: -getattr(item[1], measure)))
    return render_page(
        __package__,
        sources,
        name=base_name(output.folder.url),
        manifest=manifest,
        totals=manifest.totals,
        tokenizer=manifest.tokenizer,
        tokenizer_name=manifest.tokenizer and _without_folders(manifest.tokenizer.name),
        pack=output.manifest.pack,
        sources=sources,
        measure=measure,
        unwritten=unwritten,
        stages=funnel(manifest, examples or {}),
        shows_examples=examples is not None,
        saves_dropped=output.settings.save_dropped,
        benchmarks=contamination(manifest),
        length_bins=_length_bins(manifest),
        samples=samples,
    )


def _without_folders(name: str) -> str:
    """The page is passed around, so it names no place on anyone's machine. A Hub name stays whole."""
    return base_name(name.replace("\\", "/")) if os.path.isabs(name) or ":" in name or name[:1] in "~." else name


def _length_bins(manifest: Manifest) -> list[int]:
    """Every power of two from the shortest documents to the longest, the empty ones too."""
    powers = [length.bit_length() - 1 for length in manifest.totals.lengths]
    return [2**power for power in range(min(powers), max(powers) + 1)] if powers else []


MOST_ROWS = 100


def write_report(
    path: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    rows: int = 4,
    storage_options: StorageOptions | None = None,
) -> None:
    """Write the page to a file or URL. With `rows=0`, it holds no text or id of any document."""
    if type(rows) is not int or not 0 <= rows <= MOST_ROWS:
        raise ConfigError(f"A report can't show {rows!r} sample rows. Give a number from 0 to {MOST_ROWS}.")
    target = Target.at(to, "report", takes_empty_file=True)  # as `mktemp` makes one
    output = InspectedOutput.at(path, storage_options)
    target.check_outside(output.folder)
    output.check_quickly()
    page = render(output, sample_rows(output, rows), dropped_examples(output) if rows else None)
    target.write(page, output.folder.storage, lambda: input_places(output.folder))
