"""Comparing two outputs: the counts by source, the drops by reason, examples, and what the counts can't tell."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import chain, islice
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.block import TAIL
from beam_tok.errors import ConfigError, counted, listed
from beam_tok.output.folder import DROPPED_DOCUMENTS
from beam_tok.output.manifest import Manifest, Shard, SourceReport, SourceTotals
from beam_tok.tools.diff.contents import Contents, Losses, Shown, losses_of
from beam_tok.tools.diff.matching import A, B, Entry, Matcher, Pair, Source
from beam_tok.tools.diff.settings import Setting, changed_settings
from beam_tok.tools.inspect.output import InspectedOutput, in_processes, processes_for, sources_in_turn
from beam_tok.tools.pages.examples import Example, difference, excerpt

T = TypeVar("T")

MOST_EXAMPLES = 100
_NAMES = "AB"
_KINDS_WITH_EXAMPLES = ("removed", "added", "changed", "unknown")
_SPEED_OF_IDS = 16  # hashing ids is about this many times as fast as decoding them


@dataclass(frozen=True)
class Both:
    a: int
    b: int


@dataclass(frozen=True)
class Counts:
    """What became of the documents from A to B. A document counts once, however often it is repeated."""

    added: int
    removed: int
    changed: int
    unchanged: int
    unknown: int  # in both outputs, but it can't be told whether they changed
    moved: int  # of those in both outputs, between the train and validation splits
    repeated_differently: int  # of the unchanged ones
    read: Both  # this and the rest are the manifests' own
    written: Both
    tokens: Both
    dropped: dict[str, Both]  # by reason


@dataclass(frozen=True)
class Diff:
    settings: list[Setting]
    totals: Counts
    sources: dict[str, Counts]  # a renamed source is listed under its name in B
    examples: dict[str, list[Example]]
    notes: list[str]  # where a count may not mean what it seems to

    def as_json(self) -> dict[str, Any]:
        def plain(example: Example) -> dict[str, Any]:
            parts = [part._asdict() for part in example.parts]
            return {"id": example.id, "source": example.source, "note": example.note, "parts": parts}

        examples = {kind: list(map(plain, own)) for kind, own in self.examples.items()}
        details = {"settings": self.settings, "sources": self.sources, "examples": examples, "notes": self.notes}
        return vars(self.totals) | details


def diff_outputs(
    a: str,
    b: str,
    *,
    examples: int = 3,
    workers: int | None = None,
    on_progress: Callable[[float], None] = lambda share: None,
) -> Diff:
    """Compare two finished outputs. Each shard is read once, and again for an example or a document that is cut."""
    if not 0 <= examples <= MOST_EXAMPLES:
        raise ConfigError(f"--examples is {examples}; give a number from 0 to {MOST_EXAMPLES}.")
    sides = _open(a, b)
    for contents in sides:
        contents.output.check_sizes(contents.files)
    losses = losses_of(*sides)
    sources = [source for number, side in enumerate(sides) for source in _sources_of(number, side, losses)]
    files = [(side, number, stored) for side in (A, B) for number, stored in enumerate(sides[side].files)]

    def each_file(method: Callable[..., T], tasks: list[tuple[Any, ...]]) -> Iterator[T]:
        """Call a method of `Contents` for each task, which holds a side, a file and any further arguments."""
        processes = processes_for([task[1] for task in tasks], workers, _SPEED_OF_IDS if sides[A].is_alike else 1)
        if processes < 2:
            return (method(sides[side], *arguments) for side, *arguments in tasks)
        return in_processes(functools.partial(_call_in_process, (a, b), method), tasks, processes)

    def beginnings(side: int, sizes: Mapping[Entry, int]) -> dict[Entry, int]:
        by_file = _by_file(sizes)
        tasks = [
            (side, sides[side].files[file], [(entry.file_and_row[1], sizes[entry]) for entry in own])
            for file, own in by_file.items()
        ]
        hashes = chain.from_iterable(each_file(Contents.beginnings, tasks))
        return dict(zip(chain.from_iterable(by_file.values()), hashes, strict=True))

    with Matcher.open(sources, examples) as matcher:
        hashed = each_file(Contents.hashes, [(side, stored) for side, _, stored in files])
        has_splits = all(side.output.manifest.tokenizer for side in sides)
        for done, ((side, number, stored), hashes) in enumerate(zip(files, hashed, strict=True)):
            in_validation = has_splits and isinstance(stored, Shard) and stored.split == "validation"
            matcher.add(side, number, hashes, in_validation=in_validation)
            on_progress((done + 1) / len(files))
        matcher.match(beginnings)
        shown = _examples(matcher, sides, examples)
    manifests, renamed = [side.output.manifest for side in sides], _renamed(sources)
    numbers: dict[str, list[int]] = defaultdict(list)
    for number, source in enumerate(sources):
        numbers[renamed.get(source.name, source.name)].append(number)

    def counts_of(own: list[int]) -> Counts:
        reports = {sources[n].side: manifests[sources[n].side].sources[sources[n].name] for n in own}
        return _counts(matcher, own, reports.get(A, SourceTotals()), reports.get(B, SourceTotals()))

    return Diff(
        settings=changed_settings(manifests[A], manifests[B], renamed),
        totals=_counts(matcher, range(len(sources)), manifests[A].totals, manifests[B].totals),
        sources={name: counts_of(own) for name, own in numbers.items()},
        examples=shown,
        notes=[*_notes_on_sources(matcher), *_notes_on_outputs(matcher, sides, losses)],
    )


def _open(a: str, b: str) -> tuple[Contents, Contents]:
    one, other = InspectedOutput.at(a), InspectedOutput.at(b)
    return Contents(one, other), Contents(other, one)


_opened = functools.cache(_open)


def _call_in_process(paths: tuple[str, str], method: Callable[..., T], side: int, *arguments: Any) -> T:
    return method(_opened(*paths)[side], *arguments)


def _sources_of(number: int, side: Contents, losses: Losses) -> Iterator[Source]:
    manifest = side.output.manifest
    settings = {each["name"]: each for each in manifest.saved_by}
    for name, report in manifest.sources.items():
        own = settings.get(name, {})
        # How these are rendered depends on the tokenizer, so their decoded text isn't the document's own.
        is_rendered = report.masks_loss or any(own.get(key) for key in ("chat", "completion", "fim"))
        input = tuple(own.get(key) or None for key in ("path", "dataset", "subset"))
        yield Source(
            side=number,
            name=name,
            input=input if any(input) else None,
            originals=report.documents_written - report.documents_repeated,
            repeats=_repeats(report),
            has_windows=report.has_windows,
            is_comparable=side.is_alike or (losses.commute and not is_rendered),
        )


def _repeats(report: SourceReport) -> bool:
    """Say whether a run made copies of a source's documents. The manifest counts further windows as repeats too."""
    may_repeat = report.epochs is not None or any(step.name.split()[0] == "repeat" for step in report.steps)
    return report.documents_repeated > 0 and (may_repeat or not report.has_windows)


def _groups(sources: Sequence[Source]) -> dict[int, list[int]]:
    groups = defaultdict(list)
    for number, source in enumerate(sources):
        groups[source.group].append(number)
    return groups


def _renamed(sources: Sequence[Source]) -> dict[str, str]:
    """Map the names in A to those in B, where just one source of each output is in a group."""
    return {sources[own[0]].name: sources[own[1]].name for own in _groups(sources).values() if len(own) == 2}


def _total(matcher: Matcher, kind: str, sources: Iterable[int]) -> int:
    return sum(matcher.counts[kind, number] for number in sources)


def _counts(matcher: Matcher, sources: Sequence[int], a: SourceTotals, b: SourceTotals) -> Counts:
    return Counts(
        **{each.name: _total(matcher, each.name, sources) for each in fields(Counts) if each.type is int},
        read=Both(a.documents_read, b.documents_read),
        written=Both(a.documents_written, b.documents_written),
        tokens=Both(a.tokens, b.tokens),
        dropped={reason: Both(a.dropped.get(reason, 0), b.dropped.get(reason, 0)) for reason in a.dropped | b.dropped},
    )


def _notes_on_sources(matcher: Matcher) -> Iterator[str]:
    alone: tuple[list[str], list[str]] = [], []
    for group, numbers in _groups(matcher.sources).items():
        sources = [matcher.sources[number] for number in numbers]
        names = [listed(f'"{source.name}"' for source in sources if source.side == side) for side in (A, B)]
        if len(sources) == 1:
            alone[sources[0].side].append(names[sources[0].side])
            continue
        if names[A] != names[B]:
            yield f"Source {names[A]} of A is compared with {names[B]} of B, since they share input or documents."
        counts = Counter({kind: _total(matcher, kind, numbers) for kind, _ in matcher.counts})
        start = f"In source {names[B]}"
        if group not in matcher.groups_with_common_ids:
            if counts["unchanged"] or (counts["added"] and counts["removed"]):
                yield (
                    f"{start}, the outputs have no id in common, so documents were paired by their content. "
                    "One that has changed counts as removed and as added."
                )
        elif counts["added"] and counts["removed"] and any(source.lacks_ids for source in sources):
            yield (
                f"{start}, records without an id are named by a hash of their text. "
                "One that was edited in the input counts as removed and as added."
            )
        if counts["other_id"]:
            yield f"{start}, {counts['other_id']:,} of the added documents equal a removed one, apart from their id."
        if counts["identical_copies"]:
            yield (
                f"{start}, {counts['identical_copies']:,} of the added or removed documents are copies, "
                "with the same id and content, of one that both outputs hold."
            )
        if counts["changed"] + counts["unknown"] and any(source.has_repeated_ids for source in sources):
            yield (
                f"{start}, different documents have the same id. "
                "So what counts as a changed document may be one that was removed and another that was added."
            )
        for source in sources:
            if source.documents < source.originals or (source.has_duplicates and source.documents > source.originals):
                yield (
                    f'In source "{source.name}" of {_NAMES[source.side]}, documents that share an id can\'t be told '
                    f"from repeats or windows, so its {source.originals:,} documents count as {source.documents:,}."
                )
    if all(alone):
        yield (
            f"Only A has the source {listed(alone[A])}, and only B has {listed(alone[B])}. They share no input and no "
            "document, so their ids were not compared."
        )


def _notes_on_outputs(matcher: Matcher, sides: Sequence[Contents], losses: Losses) -> Iterator[str]:
    manifests, everywhere = [side.output.manifest for side in sides], range(len(matcher.sources))
    changed, unknown = (_total(matcher, kind, everywhere) for kind in ("changed", "unknown"))
    if not sides[A].is_alike:
        has_tokens = all(manifest.tokenizer for manifest in manifests)
        why = "The tokenizers differ" if has_tokens else "Only one output has tokens"
        yield f"{why}, so documents were compared by their text, and not by their tokens."
        if not losses.are_lossless:
            yield "A tokenizer here doesn't keep every text exactly. A change to what it loses is not counted."
    if unknown:
        cause = (
            "A conversation, a prompt or fill-in-the-middle is rendered differently for each tokenizer"
            if losses.commute
            else "The two tokenizers lose different parts of a text"
        )
        yield (
            f"{cause}, so it can't be told whether {counted(unknown, 'document')} changed. "
            "To find out, compare outputs that have the same tokenizer."
        )
    if changed and any(m.totals.documents_truncated or m.totals.documents_split for m in manifests):
        yield "A document that max_tokens truncates or splits differently counts as changed."
    yield from _notes_on_tails(matcher, manifests)


def _notes_on_tails(matcher: Matcher, manifests: Sequence[Manifest]) -> Iterator[str]:
    total = functools.partial(_total, matcher, sources=range(len(matcher.sources)))
    if cut := total("cut"):
        yield (
            f"tail: drop has cut the end off {cut:,} of the unchanged documents. "
            "Only the part that both outputs hold was compared."
        )
    for name, manifest, missing in zip(_NAMES, manifests, ("added", "removed"), strict=True):
        if (dropped := manifest.totals.dropped.get(TAIL)) and total(missing):
            yield (
                f"tail: drop has dropped {counted(dropped, 'whole document')} from {name}. "
                f"One that only the other output holds counts as {missing}."
            )
        has_windows = manifest.pack.tail == "drop" and manifest.totals.documents_split
        if total("changed") and (has_windows or manifest.inherits_cut_documents):
            yield f"Some documents may count as changed only because tail: drop has cut them in {name}."


def _examples(matcher: Matcher, sides: Sequence[Contents], most: int) -> dict[str, list[Example]]:
    """Return some documents of each kind, from each source in turn. Which ones depends only on their ids."""
    chosen: dict[str, list[Pair]] = {}
    for kind in _KINDS_WITH_EXAMPLES:
        own = [(n, pair) for n in range(len(matcher.sources)) for pair in matcher.examples[kind, n]]
        chosen[kind] = [
            (old and matcher.at_difference(old, new), new and matcher.at_difference(new, old))
            for _, (old, new) in islice(sources_in_turn(own, lambda item: str(item[0])), most)
        ]
    entries = [[entry for pairs in chosen.values() for pair in pairs if (entry := pair[side])] for side in (A, B)]
    texts = {entry: shown for side in (A, B) for entry, shown in _read(sides[side], entries[side])}
    reasons: dict[Entry, str] = {}
    for side, kind in ((B, "removed"), (A, "added")):
        missing = {entry: texts[entry].id for pair in chosen[kind] for entry in pair if entry}
        reasons |= _reasons(sides[side].output, side, missing, matcher.sources)

    def example(old: Entry | None, new: Entry | None) -> Example:
        entry = new or old
        assert entry is not None
        id, source = texts[entry].id, matcher.sources[entry.source].name
        if not (old and new):
            return Example.of(id, source, reasons.get(entry, ""), excerpt(texts[entry].text))
        before, after = texts[old].compared, texts[new].compared
        if before == after:
            return Example.of(id, source, "the same text in other tokens", excerpt(after))
        return Example.of(id, source, f"from {len(before):,} to {len(after):,} characters", difference(before, after))

    return {kind: [example(*pair) for pair in pairs] for kind, pairs in chosen.items()}


def _by_file(entries: Iterable[Entry]) -> dict[int, list[Entry]]:
    by_file = defaultdict(list)
    for entry in entries:
        by_file[entry.file_and_row[0]].append(entry)
    return by_file


def _read(side: Contents, entries: Iterable[Entry]) -> Iterator[tuple[Entry, Shown]]:
    for file, own in _by_file(entries).items():
        yield from zip(own, side.shown(side.files[file], [entry.file_and_row[1] for entry in own]), strict=True)


def _reasons(
    output: InspectedOutput, side: int, ids: Mapping[Entry, str], sources: Sequence[Source]
) -> dict[Entry, str]:
    """Look up why an output dropped these documents of the other one. That needs `save_dropped`, and unique ids."""
    unclear = {source.group for source in sources if source.has_repeated_ids}
    groups = {source.name: source.group for source in sources if source.side == side}
    wanted = {(entry.group, id): entry for entry, id in ids.items() if entry.group not in unclear}
    reasons = {}
    for stored in output.files_in(DROPPED_DOCUMENTS):
        if not wanted:
            break
        values = pa.array([id for _, id in wanted], pa.string())
        if pc.any(pc.is_in(output.read_column(stored, "id"), values)).as_py():
            dropped = output.read(stored, ["id", "source", "reason"])
            for row in dropped.filter(pc.is_in(dropped["id"], values)).to_pylist():
                if entry := wanted.pop((groups.get(row["source"], -1), row["id"]), None):
                    reasons[entry] = f"{_NAMES[side]} dropped it as {row['reason']}"
    return reasons
