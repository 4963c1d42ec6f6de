"""Writing one HTML page about an output. The page needs no network and runs no script."""

import os
from collections import defaultdict
from typing import NamedTuple

from beam_tok.block import CONTAMINATED, LEFT_OUT
from beam_tok.config.source import StorageOptions
from beam_tok.errors import ConfigError
from beam_tok.output.manifest import Manifest, SourceReport
from beam_tok.storage.urls import base_name
from beam_tok.tools.inspect.output import InspectedOutput, input_places
from beam_tok.tools.pages.examples import Example
from beam_tok.tools.pages.funnel import example_groups, funnel, step_stages, steps_of_run
from beam_tok.tools.pages.rendering import Target, render_page
from beam_tok.tools.report.columns import summarize_columns
from beam_tok.tools.report.examples import Sample, dropped_examples, removed_examples, sample_rows

MOST_ROWS = 100


class Contamination(NamedTuple):
    benchmark: str
    source: str
    checked: int
    dropped: int


class Unwritten(NamedTuple):
    """The three kinds of record that a manifest counts as dropped."""

    dropped: int
    left_out: int  # by sampling or the mix
    without_document: int


def unwritten(*sources: SourceReport) -> Unwritten:
    left_out = sum(source.dropped.get(reason, 0) for source in sources for reason in LEFT_OUT)
    without_document = sum(source.without_document.total() for source in sources)
    everything = sum(sum(source.dropped.values()) for source in sources)
    return Unwritten(everything - left_out - without_document, left_out, without_document)


def contamination(manifest: Manifest) -> list[Contamination]:
    """Return a row for each benchmark and each source that was checked against it, even if nothing was dropped."""
    rows: dict[str, list[Contamination]] = defaultdict(list)
    steps = steps_of_run(manifest)
    for source in manifest.sources:
        for stage in step_stages(manifest, steps, source):
            for reason in dict.fromkeys([*stage.meanings, *stage.dropped]):
                if reason.startswith(CONTAMINATED):
                    benchmark = reason.removeprefix(CONTAMINATED)
                    rows[benchmark].append(Contamination(benchmark, source, stage.came, stage.dropped[reason]))
    return [row for own in rows.values() for row in own]


def render(output: InspectedOutput, samples: list[Sample], examples: dict[str, list[Example]] | None) -> str:
    manifest = output.manifest
    measure = "tokens" if manifest.tokenizer else "bytes_written"
    sources = dict(sorted(manifest.sources.items(), key=lambda item: -getattr(item[1], measure)))
    stages = funnel(manifest, examples or {})
    removed = {} if examples is None else removed_examples(output)
    for stage in stages:
        stage.rewrites = removed.pop(stage.name, []) if stage.changed else []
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
        stages=stages,
        example_groups=list(example_groups(stages)),
        shows_examples=examples is not None,
        saves_dropped=output.settings.save_dropped,
        benchmarks=contamination(manifest),
        length_bins=_length_bins(manifest),
        columns=summarize_columns(output),
        samples=samples,
    )


def _without_folders(name: str) -> str:
    """Return a path's last part, since a report is shared and must not show local paths. A Hub name stays whole."""
    return base_name(name.replace("\\", "/")) if os.path.isabs(name) or ":" in name or name[:1] in "~." else name


def _length_bins(manifest: Manifest) -> list[int]:
    """Return every power of two from the shortest documents to the longest, including bins that are empty."""
    powers = [length.bit_length() - 1 for length in manifest.totals.lengths]
    return [2**power for power in range(min(powers), max(powers) + 1)] if powers else []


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
