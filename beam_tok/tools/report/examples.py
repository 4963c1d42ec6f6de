"""Choosing the report's examples: rows of the output, and dropped documents with what their rule measured."""

import contextlib
import itertools
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.block import CONTAMINATED, DETAIL, KEEPER, LEFT_OUT, NEAR_DUPLICATE, NO_TOKENS, Block, BlockKey
from beam_tok.corpus.step import CorpusStep
from beam_tok.curation.step import Finding, Judge, Step
from beam_tok.errors import BeamTokError, counted
from beam_tok.output.folder import DOCUMENTS, DROPPED_DOCUMENTS, REMOVED_LINES, Folder
from beam_tok.output.manifest import Shard, StoredFile
from beam_tok.output.parquet import rows_holding
from beam_tok.pipeline.chain import Chain
from beam_tok.pipeline.plan.model import Plan
from beam_tok.pipeline.plan.workspace import Workspace
from beam_tok.tools.inspect.decoding import Decoder, TokenSpan
from beam_tok.tools.inspect.output import InspectedOutput, sources_in_turn
from beam_tok.tools.inspect.rows import Document, OpenShard, Piece, Row, documents_in, holds_any
from beam_tok.tools.pages.examples import Example, Part, difference, excerpt

_LARGEST_FILES = 100 * 10**6  # of one step
_LONGEST_TEXT = 10**6


class Explainer:
    """Finds out why a saved document was dropped. The steps' remote files are fetched into the folder `copies`."""

    def __init__(self, output: InspectedOutput, copies: str) -> None:
        self._output, self._copies = output, copies
        self._judges: dict[str, Judge | None] = {}

    def finding(self, saved: Mapping[str, Any]) -> Finding | None:
        """Return what the step that gave the document's reason says of it now, or else the columns that it used."""
        name, reason = saved["source"], saved["reason"]
        source, plan = self._output.manifest.sources.get(name), self._output.plan
        if not (source and plan and name in plan.sources):
            return None
        with contextlib.suppress(BeamTokError, OSError):  # the page can do without a missing extra or file
            steps = plan.steps(name)
            for label in (step.name for step in source.steps if reason in step.dropped and step.name in steps):
                step = steps[label]
                if step.runs_user_code:  # looking at an output must not run code that the output names
                    continue
                finding = self._judged_again(plan, label, saved) if _needs_only_text(step) else _columns(step, saved)
                if finding:
                    return finding
        return None

    def _judged_again(self, plan: Plan, label: str, saved: Mapping[str, Any]) -> Finding | None:
        if not 0 < len(saved["text"] or "") <= _LONGEST_TEXT or not (
            judge := self._judge(plan, saved["source"], label)
        ):
            return None
        outcome = judge(pa.table({key: pa.array([saved[key]], pa.large_string()) for key in ("id", "text", "source")}))
        is_dropped = saved["reason"] in outcome.drops and outcome.drops[saved["reason"]][0]
        return outcome.explain(saved["reason"], 0) if is_dropped and outcome.explain else None

    def _judge(self, plan: Plan, name: str, label: str) -> Judge | None:
        """Load a step of the source `name`, unless its files are too large to fetch for a few examples."""
        step = plan.steps(name)[label]
        if step.identity not in self._judges:
            self._judges[step.identity] = None
            folder = self._output.folder
            workspace = Workspace(folder, plan.run)
            paths = (workspace.path(f"files/{own}") for own in plan.sources[name].step_files.get(label, {}).values())
            entries = (folder.storage.stat(folder.url_of(path)) for path in paths)
            if sum(entry.size or 0 for entry in entries if entry) <= _LARGEST_FILES:
                chain = Chain.of_run(plan, workspace, Folder.at(self._copies))
                self._judges[step.identity] = chain.link(Block(BlockKey(name, 0, 0), pa.table({})), label).judge
        return self._judges[step.identity]


def _needs_only_text(step: Step) -> bool:
    """Tell whether a step can judge a saved document, which lacks the record's fields and the rest of the corpus."""
    return step.needs_text and not step.reads and not isinstance(step, CorpusStep)


def _columns(step: Step, saved: Mapping[str, Any]) -> Finding | None:
    """Describe the saved columns that the step read or added, if there are any."""
    used = dict.fromkeys([*(name for name, _ in step.fields), *step.adds])
    values = {name: saved[name] for name in used if name != "text" and saved.get(name) is not None}
    notes = [
        f"{name} is {value:g}" if isinstance(value, float) else f"{name} is {value!r}" for name, value in values.items()
    ]
    return Finding(", ".join(notes)) if notes and not saved.get(DETAIL) else None


_EXAMPLES = 2  # for each reason
_PAIRS = 4
_MOST_REASONS = 100
_MOST_FILES = 200  # whose reasons, or whose ids, are looked through
_CANDIDATES = 1000  # near duplicates to consider; after a shuffle, few of the kept documents lie in those files
_COMPARED = 20_000  # characters

Saved = dict[str, Any]


def dropped_examples(output: InspectedOutput) -> dict[str, list[Example]]:
    """Return examples by reason. A list is empty if such documents may have been saved, but none was found."""
    if not output.settings.save_dropped:
        return {}
    sources = output.manifest.sources.values()
    of_steps = {reason for source in sources for step in source.steps for reason in step.dropped}
    examples: dict[str, list[Example]] = {reason: [] for reason in sorted(of_steps - {*LEFT_OUT, NO_TOKENS})}
    with tempfile.TemporaryDirectory(prefix="beam-tok-", ignore_cleanup_errors=True) as copies:
        explainer = Explainer(output, copies)
        for reason, saved in _saved_by_reason(output).items():
            pairs = _with_survivors(output, saved) if reason == NEAR_DUPLICATE else []
            examples[reason] = pairs or [_example(each, explainer.finding(each)) for each in saved[:_EXAMPLES]]
    return examples


def removed_examples(output: InspectedOutput) -> dict[str, list[Example]]:
    """Return examples of the lines that steps cut out of documents, by the step's label."""
    examples: dict[str, list[Example]] = defaultdict(list)
    files = sources_in_turn(output.files_in(REMOVED_LINES), lambda stored: stored.unit[0])
    for stored in itertools.islice(files, _MOST_FILES):
        steps = pc.unique(output.read_column(stored, "step")).to_pylist()
        for step in (step for step in steps if len(examples[step]) < _EXAMPLES):
            table = output.read(stored)
            for saved in table.filter(pc.equal(table["step"], step))[: _EXAMPLES - len(examples[step])].to_pylist():
                parts = [Part("removed" if kind == "plain" else kind, text) for kind, text in excerpt(saved["text"])]
                note = "lost " + counted(len(saved["text"].split("\n")), "line")
                examples[step].append(Example.of(saved["id"], saved["source"], note, parts))
    return examples


def _saved_by_reason(output: InspectedOutput) -> dict[str, list[Saved]]:
    found: dict[str, list[Saved]] = defaultdict(list)
    totals = output.manifest.totals.dropped
    files = sources_in_turn(output.files_in(DROPPED_DOCUMENTS), lambda stored: stored.unit[0])
    for stored in itertools.islice(files, _MOST_FILES):
        source, _ = stored.unit
        own = output.manifest.sources[source].dropped if source in output.manifest.sources else totals
        wanted = {reason for reason in own if len(found.get(reason, ())) < min(_EXAMPLES, own[reason])} - {*LEFT_OUT}
        present = wanted & set(pc.unique(output.read_column(stored, "reason")).to_pylist()) if wanted else ()
        if not present or len(found) >= _MOST_REASONS:
            continue
        table = output.read(stored)
        for reason in sorted(present)[:_MOST_REASONS]:
            rows = pc.indices_nonzero(pc.equal(table["reason"], reason))
            found[reason] += table.take(rows[: _CANDIDATES if reason == NEAR_DUPLICATE else _EXAMPLES]).to_pylist()
    return found


def _example(saved: Saved, finding: Finding | None) -> Example:
    if finding:
        return Example.of(saved["id"], saved["source"], finding.note, excerpt(saved["text"], finding.spans))
    note = f"a duplicate of {saved[KEEPER]}" if saved.get(KEEPER) else saved.get(DETAIL) or ""
    if note and saved["reason"].startswith(CONTAMINATED):
        note = f"overlaps with benchmark item {note}"
    return Example.of(saved["id"], saved["source"], note, excerpt(saved["text"] or ""))


def _with_survivors(output: InspectedOutput, copies: list[Saved]) -> list[Example]:
    by_survivor = {saved[KEEPER]: saved for saved in reversed(copies) if saved.get(KEEPER)}
    files: list[StoredFile] = output.files_in(DOCUMENTS) or [*output.manifest.shards]
    pairs: list[Example] = []
    for stored in files[:_MOST_FILES]:
        if not by_survivor:
            break
        wanted = pa.array(list(by_survivor))
        for document in documents_in(output, stored, wanted) if holds_any(output, stored, wanted) else ():
            if document.id in by_survivor and _are_alike(document.text, by_survivor[document.id]["text"]):
                pairs.append(_pair(by_survivor.pop(document.id), document))
            if len(pairs) == _PAIRS:
                return pairs
    return pairs


def _are_alike(one: str, other: str) -> bool:
    """Tell whether two texts start alike. An unrelated document may share an id, and a kept one may be truncated."""
    heads = ("".join(text[:_COMPARED].casefold().split()) for text in (one, other))
    a, b = ({head[n : n + 12] for n in range(max(len(head) - 11, 1))} for head in heads)
    return 3 * len(a & b) >= min(len(a), len(b))


def _pair(copy: Saved, survivor: Document) -> Example:
    parts = difference(survivor.text, copy["text"])
    note = "kept; decoded from its tokens" if survivor.split else "kept"
    kept = Example.of(survivor.id, survivor.source, note, _side(parts, "removed"))
    return Example.of(copy["id"], copy["source"], "dropped", _side(parts, "added"), kept)


def _side(parts: list[Part], own: str) -> list[Part]:
    """Return one of the two texts of a difference, and mark what only it has. Gaps in the other text are left out."""
    other = "added" if own == "removed" else "removed"
    kinds = ["", *(part.kind for part in parts), ""]
    return [
        Part("marked", text) if kind == own else Part(kind, text)
        for n, (kind, text) in enumerate(parts)
        if kind != other and not (kind == "gap" and kinds[n] == kinds[n + 2] == other)
    ]


_TOKENS_AT_EACH_END = 110
_MOST_PIECES = 24


class Excerpt(NamedTuple):
    piece: Piece
    head: list[TokenSpan]
    left_out: int  # tokens
    tail: list[TokenSpan]


class Sample(NamedTuple):
    row: Row
    excerpts: list[Excerpt]


def sample_rows(output: InspectedOutput, count: int) -> list[Sample]:
    """Return rows of each source in turn, the largest first. The choice is the same each time."""
    rng = random.Random(0)
    wanted: dict[int, list[str]] = defaultdict(list)
    for source, shard in itertools.islice(_turns(output, rng), count):
        wanted[shard].append(source)
    return [
        sample
        for shard, sources in wanted.items()
        for sample in _samples_of(output, output.manifest.shards[shard], sources, rng)
    ]


def _turns(output: InspectedOutput, rng: random.Random) -> Iterator[tuple[str, int]]:
    """Yield each source with the number of a shard that holds it, round after round. Train comes before validation."""
    sources, shards = output.manifest.sources, output.manifest.shards
    numbers = sorted(rng.sample(range(len(shards)), len(shards)), key=lambda n: shards[n].split != "train")
    holders = {
        name: itertools.cycle(own)
        for name in sorted(sources, key=lambda name: -sources[name].tokens)
        if (own := [n for n in numbers if name in shards[n].sources])
    }
    return ((name, next(own)) for name, own in itertools.cycle(holders.items()))


def _samples_of(output: InspectedOutput, shard: Shard, sources: list[str], rng: random.Random) -> Iterator[Sample]:
    opened = OpenShard(output, shard)
    shown: set[int] = set()
    for source in sources:
        if candidates := _best_rows(opened.table, source, shown):
            number = rng.choice(candidates)
            shown.add(number)
            row = opened.row(opened.first_row + number)
            yield Sample(row, [_excerpt(piece, output.decoder) for piece in row.pieces[:_MOST_PIECES]])


def _best_rows(table: pa.Table, source: str, shown: set[int]) -> list[int]:
    """Return the rows that hold the source and are not shown yet. Rows with a document boundary are preferred."""
    pieces = pc.list_value_length(table["sources"]).to_numpy()
    rows = [row for row in rows_holding(table["sources"], source).tolist() if row not in shown]
    return [row for row in rows if pieces[row] > 1] or rows


def _excerpt(piece: Piece, decoder: Decoder) -> Excerpt:
    def spans(start: int, end: int) -> list[TokenSpan]:
        return decoder.spans(piece.document, start, end, piece.loss)

    left_out = piece.length - 2 * _TOKENS_AT_EACH_END
    if left_out < _TOKENS_AT_EACH_END:
        return Excerpt(piece, spans(piece.offset, piece.end), 0, [])
    head = spans(piece.offset, piece.offset + _TOKENS_AT_EACH_END)
    return Excerpt(piece, head, left_out, spans(piece.end - _TOKENS_AT_EACH_END, piece.end))
