"""What the commands print about an output, a tokenizer, a plan, a preview or a diff."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import click

from beam_tok.block import NO_LOSS
from beam_tok.cli.terminal import print_heading, print_line, print_table
from beam_tok.config.values import format_size
from beam_tok.errors import counted, listed, one_line, share
from beam_tok.output.manifest import Copies, LanguageTotals, Manifest, MixByColumn, Packing, SourceTotals, TokenizerInfo
from beam_tok.tools.pages.examples import Example
from beam_tok.tools.pages.funnel import Stage, step_stages, steps_of_run

if TYPE_CHECKING:
    from beam_tok.tools.diff.findings import Counts, Diff
    from beam_tok.tools.estimate import Estimate
    from beam_tok.tools.preview.findings import Preview

_MOST_LANGUAGES = 30
_MOST_VALUES = 30
_LONGEST_SETTING = 200  # characters
_ACTIONS = {
    "start": "start from the beginning in",
    "resume": "resume, and write only what is missing in",
    "append": "add the new files to",
    "keep": "change nothing in",
    "refuse": "stop with the error above, and not write to",
}


def print_summary(manifest: Manifest) -> None:
    totals = manifest.totals
    lines: dict[str, SourceTotals] = {**manifest.sources, **({"(all)": totals} if len(manifest.sources) > 1 else {})}
    masked = manifest.has_loss_mask
    print_table(
        ["Source", "Documents read", "Repeated", "Dropped", "Written", "Tokens", *["With loss"] * masked],
        [
            [name, s.documents_read, s.documents_repeated, sum(s.dropped.values()), s.documents_written, s.tokens]
            + [s.tokens_with_loss or 0] * masked
            for name, s in lines.items()
        ],
    )
    if totals.dropped:
        print_line(f"Dropped: {', '.join(f'{number:,} {reason}' for reason, number in totals.dropped.items())}")
    if totals.omitted:
        print_line(
            f"Omitted by chat.omit: {', '.join(f'{number:,} {kind}' for kind, number in totals.omitted.items())}"
        )
    if totals.reasoning_trimmed:
        print_line(
            f"The chat template removed the reasoning from {counted(totals.reasoning_trimmed, 'earlier answer')}."
        )
    if manifest.config.get("curate") or any(source.get("curate") for source in manifest.config.get("sources", ())):
        steps = steps_of_run(manifest)
        for name in manifest.sources:
            print_line()
            _print_stages(f"Steps of {name}", step_stages(manifest, steps, name))
    if manifest.languages:
        print_line()
        _print_languages(manifest.languages, "Written")
    if manifest.copies and manifest.copies.by_source:
        _print_copies(manifest.copies)
    if manifest.against:
        print_line(manifest.references_note)
    if totals.tokens_dropped:
        causes = "max_tokens, tail or no_loss" if NO_LOSS in totals.dropped else "max_tokens or tail"
        print_line(f"Tokens dropped by {causes}: {totals.tokens_dropped:,}")
    if totals.documents_split:
        print_line(
            f"Split into windows: {counted(totals.documents_split, 'document')}. Each extra window counts as repeated."
        )
    for name, source in manifest.sources.items():
        if source.losses:
            print_line(
                f"Text that the tokenizer lost in {name}: {source.losses} (unknown rate {source.unknown_rate or 0:.2%})"
            )
    if mixed := [(name, s) for name, s in manifest.sources.items() if s.epochs is not None]:
        print_line()
        rows = [[name, s.tokens_wanted, s.tokens_reached, f"{s.epochs:.3f}"] for name, s in mixed]
        print_table(["Mix", "Target tokens", "Actual tokens", "Epochs"], rows)
    if manifest.mix:
        _print_values(manifest.mix, "")
    if manifest.splits:
        print_line()
        print_table(
            ["Split", "Shards", "Rows", "Tokens", "Padding"],
            [
                [
                    name,
                    sum(shard.split == name for shard in manifest.shards),
                    split.sequences,
                    split.tokens,
                    f"{split.padding / (split.tokens + split.padding):.2%}",
                ]
                for name, split in manifest.splits.items()
            ],
        )
    if manifest.tokenizer:
        print_line()
        print_tokenizer(manifest.tokenizer)


def _print_languages(languages: Mapping[str, LanguageTotals], kept: str) -> None:
    """Print the largest languages. `kept` is the heading for the documents that are not dropped."""
    has_tokens = any(own.tokens for own in languages.values())
    rows = [
        [label, own.documents_read, own.documents_dropped, share(own.documents_dropped, own.documents_read)]
        + [own.documents_written]
        + [own.tokens, f"{own.bytes_per_token:.2f}" if own.bytes_per_token else "-"] * has_tokens
        + [own.faults[0] if own.faults else ""]
        for label, own in list(languages.items())[:_MOST_LANGUAGES]
    ]
    tokens = ["Tokens", "Bytes per token"] * has_tokens
    print_table(["Language", "Read", "Dropped", "Drop rate", kept, *tokens, "Main drop reason"], rows)
    if more := len(languages) - len(rows):
        print_line(f"The HTML page of `preview --to` or `report` lists {counted(more, 'more language')}.")


def _print_values(mix: MixByColumn, mark: str) -> None:
    """Print the first values of a mix by a column. `mark` goes before the headings, to show an estimate."""
    values, total = list(mix.values.items()), sum(value.tokens_reached for value in mix.values.values())
    rows = [
        [name[:60], own.tokens_available, own.tokens_reached, share(own.tokens_reached, total), f"{own.epochs:.3f}"]
        for name, own in values[:_MOST_VALUES]
    ]
    print_line()
    headings = ("Available tokens", "Actual tokens", "Share", "Epochs")
    print_table([f"Mix by {mix.by}", *(mark + name for name in headings)], rows)
    if more := values[_MOST_VALUES:]:
        print_line(f"{counted(len(more), 'more value')}: {share(sum(own.tokens_reached for _, own in more), total)}")


def _print_copies(copies: Copies) -> None:
    print_line()
    rows = [[name, kept_in, number] for name, own in copies.by_source.items() for kept_in, number in own.items()]
    print_table(["Duplicates in", "Original kept in", "Dropped"], rows)
    sizes = ", ".join(
        f"{number:,} with {size:,} to {2 * size - 1:,} documents" for size, number in copies.groups.items()
    )
    print_line(f"Clusters of duplicates: {sizes}. The largest has {copies.largest_group:,}.")


def _print_stages(title: str, stages: Sequence[Stage]) -> None:
    rows: list[list[object]] = []
    for stage in stages:
        gone = stage.dropped.total()
        rows.append([stage.name, stage.came, gone, share(gone, stage.came), stage.changed])
        for reason, number in stage.dropped.most_common():
            rows.append([f"  {stage.explained(reason)}", "", number, share(number, stage.came), ""])
    print_table([title, "Documents", "Dropped", "Drop rate", "Changed"], rows)
    for stage in stages:
        if stage.own_counts:
            print_line(f"{stage.name}: {stage.own_counts}")


def print_tokenizer(info: TokenizerInfo) -> None:
    engine = f"{info.engine} {info.versions[info.engine]}"
    print_line(f"Tokenizer: {info.name} (vocabulary size {info.vocab_size:,}; {info.roles}; {engine})")
    if info.training:
        print_table(
            ["Source", "Trained on", "Held out", "Bytes per token", "Unknown tokens", "Byte fallback"],
            [
                [name, format_size(fit.trained_bytes), format_size(fit.held_out_bytes)]
                + (
                    [f"{fit.bytes_per_token:.2f}", f"{fit.unknown_rate:.2%}", f"{fit.byte_fallback_rate:.2%}"]
                    if fit.held_out_bytes
                    else ["-"] * 3
                )
                for name, fit in info.training.items()
            ],
        )


def print_skipped(source: str, skipped: list[tuple[str, str]], most: int) -> None:
    by_reason = defaultdict(list)
    for name, reason in skipped:
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        print_line(f"{source}: skipped {len(names):,} ({reason}): {listed(names, most)}")


def print_estimate(estimate: "Estimate", *, is_local: bool) -> None:
    config = estimate.config
    print_table(
        ["Source", "Files", "Size", "Work units", "~Documents", "~Tokens", "~Epochs"],
        [
            [s.name, len(s.files), format_size(s.stored_size), s.units, s.documents, s.tokens, f"{s.times:.2f}"]
            for s in estimate.sources
        ],
    )
    if estimate.mix:
        _print_values(estimate.mix, "~")
    print_line()
    for source in estimate.sources:
        print_line(f"{source.name}: reads {listed(source.files, 5)}")
        print_skipped(source.name, source.skipped, 20)
    for source in estimate.against:
        size = f"{format_size(source.stored_size)}, about {counted(source.documents, 'document')}"
        print_line(f"{source.name}: used only to find duplicates: {listed(source.files, 5)} ({size})")
        print_skipped(source.name, source.skipped, 20)
    print_line()
    if estimate.tokenizer:
        print_tokenizer(estimate.tokenizer)
    elif config.tokenizes and (train := config.tokenizer.train):
        kind = f"{train.model_type}, vocabulary size {train.vocab_size:,}"
        print_line(f"Tokenizer: to be trained ({kind}). The estimates assume 4 bytes per token.")
    if config.tokenizes:
        print_line(f"Packing: {Packing(**config.pack.model_dump())}")
    before = f", without running {listed(estimate.skipped_steps)}" if estimate.skipped_steps else ""
    print_line(
        f"Estimated from a sample{before}: {estimate.tokens:,} tokens, {counted(estimate.shards, 'shard')}, "
        f"{format_size(estimate.scratch_size)} of scratch space."
    )
    if estimate.sampled_steps:
        print_line(
            f"This estimate ran {listed(estimate.sampled_steps)} on the sample only. A run's results may differ."
        )
    if is_local:
        print_line(f"Workers: {estimate.workers.number:,}, because {estimate.workers.reason}.")
    if config.output:
        print_line(f"A run would {_ACTIONS[estimate.action]} {config.output}. Nothing was written.")


def print_preview(preview: "Preview", *, with_examples: bool) -> None:
    for source in preview.sources if with_examples else ():
        for title, examples in source.examples:
            print_heading(f"{source.name}: {title}")
            for example in examples:
                _print_example(example)
            print_line()
    for source in preview.sources:
        print_heading(f"{source.name}: {source.coverage}")
        _print_stages("Step", source.stages[1:])
        print_line(f"Kept: {source.kept:,} of {source.documents:,} ({share(source.kept, source.documents)})")
        for note in source.notes:
            print_line(note)
        print_line()
    if preview.languages:
        _print_languages(preview.languages, "Kept")
        print_line()
    for limit in preview.limits:
        print_line(limit)


def print_diff(diff: "Diff") -> None:
    print_heading("Settings that differ:" if diff.settings else "The settings are the same.")
    for setting in diff.settings:
        print_line(f"  {setting.key}: {_setting_as_text(setting.a)} → {_setting_as_text(setting.b)}")
    for kind, examples in diff.examples.items():
        for source in dict.fromkeys(example.source for example in examples):
            print_line()
            print_heading(f"{source}: examples of {kind} documents")
            for example in (example for example in examples if example.source == source):
                _print_example(example)
    _print_diff_tables(diff.sources, diff.totals)
    totals = diff.totals
    unknown = f", {totals.unknown:,} unknown" * bool(totals.unknown)
    print_heading(
        f"From A to B: {totals.added:,} added, {totals.removed:,} removed, {totals.changed:,} changed, "
        f"{totals.unchanged:,} unchanged{unknown}."
    )
    if totals.moved:
        print_line(f"Moved between train and validation: {counted(totals.moved, 'document')}.")
    if totals.repeated_differently:
        print_line(f"Repeated a different number of times: {counted(totals.repeated_differently, 'document')}.")
    for note in diff.notes:
        print_line(f"Note: {note}")


def _setting_as_text(value: object) -> str:
    text = "not set" if value is None else "its defaults" if value == {} else json.dumps(value, ensure_ascii=False)
    return text[:_LONGEST_SETTING] + "…" * (len(text) > _LONGEST_SETTING)


def _print_diff_tables(sources: Mapping[str, "Counts"], totals: "Counts") -> None:
    drops = [
        [f"{name}: {reason}", both.a, both.b, f"{both.b - both.a:+,}" if both.a != both.b else ""]
        for name, own in sources.items()
        for reason, both in own.dropped.items()
    ]
    if drops:
        print_line()
        print_table(["Dropped", "In A", "In B", "Change"], drops)
    kinds = ["added", "removed", "changed", "unchanged", *["unknown"] * bool(totals.unknown)]
    lines = {**sources, **({"(all)": totals} if len(sources) > 1 else {})}
    print_line()
    print_table(
        ["Source", *map(str.capitalize, kinds), "Tokens in A", "Tokens in B"],
        [[name, *(getattr(own, kind) for kind in kinds), own.tokens.a, own.tokens.b] for name, own in lines.items()],
    )
    print_line()


# The format and colour of each kind of part. The brackets tell the parts apart where there is no colour.
_LOOKS = {
    "plain": ("{}", None),
    "marked": ("«{}»", "yellow"),
    "removed": ("[-{}-]", "red"),
    "added": ("{{+{}+}}", "green"),
    "gap": (" (… {}) ", "bright_black"),
}


def _print_example(example: Example) -> None:
    print_line(f'  "{example.id}"' + (f": {example.note}" if example.note else ""))
    shown = ((*_LOOKS[kind], one_line(text.replace("\n", "↵"))) for kind, text in example.parts)
    if line := "".join(click.style(form.format(text), fg=colour) for form, colour, text in shown):
        click.echo(f"  │ {line}")
