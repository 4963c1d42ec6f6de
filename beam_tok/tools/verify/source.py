"""Checking stored documents against their source, which is read again and encoded with the reference library."""

import functools
import itertools
import random
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from beam_tok.arrays import Ints, Mask, runs_of
from beam_tok.block import Block, Tokens, Unit
from beam_tok.config import TokenizerConfig
from beam_tok.config.credentials import Access
from beam_tok.corpus.step import CorpusStep
from beam_tok.curation.device_step import DeviceStep
from beam_tok.curation.user_code import UserStep
from beam_tok.errors import BeamTokError, ConfigError
from beam_tok.output.folder import PLAN, Folder
from beam_tok.output.manifest import Shard, StoredFile, TokenizerInfo
from beam_tok.output.parquet import unpack_documents
from beam_tok.pipeline.chain import Chain
from beam_tok.pipeline.plan.workspace import Workspace, read_plan
from beam_tok.pipeline.reading import unit_blocks
from beam_tok.storage.store import Store
from beam_tok.tokens.documents import Encoders
from beam_tok.tools.inspect.output import InspectedOutput, sources_in_turn
from beam_tok.tools.verify.shard import IF_IT_STAYS, Problem, kept_names, value_hashes

_STORING = CorpusStep | DeviceStep  # their results for each whole block are stored, and not made again
_FEWEST_FILES = 8  # that a sample is spread over; each may cost the reading of a unit


class Pick(NamedTuple):
    """Some of a file's documents, evenly spaced."""

    file: StoredFile
    documents: int
    taken: int

    @property
    def indices(self) -> Ints:
        return np.arange(self.taken) * self.documents // self.taken


def pick_documents(files: list[Pick], count: int) -> list[Pick]:
    """Take the sources in turn, and share the count evenly among a few of their files. It is the same each time."""
    sources = {whole.file.unit[0] for whole in files}
    chosen: list[Pick] = []
    held = 0
    for whole in sources_in_turn(random.Random(0).sample(files, len(files)), lambda whole: whole.file.unit[0]):
        if held >= count and len(chosen) >= min(count, max(_FEWEST_FILES, len(sources))):
            break
        chosen.append(whole)
        held += whole.documents
    picks = []
    for done, whole in enumerate(sorted(chosen, key=lambda whole: whole.documents)):
        picks.append(whole._replace(taken=min(whole.documents, count // (len(chosen) - done))))
        count -= picks[-1].taken
    return picks


def labels_of(ids: pa.Array, sources: Iterable[str]) -> Ints:
    pairs = zip(sources, ids.to_pylist(), strict=False)
    return np.array([xxhash.xxh3_64_intdigest(f"{source} {id}".encode()) for source, id in pairs], np.uint64)


def kept_hashes(output: InspectedOutput, documents: pa.Table) -> list[int]:
    return list(value_hashes([documents[name] for name in kept_names(output)], len(documents)).tolist())


def _fingerprint(label: int, kept: int, content: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(content.data, seed=label ^ kept)


def text_content(text: str) -> np.ndarray:
    """Return a text's bytes. Saved documents are compared by those, as shards are by their ids."""
    return np.frombuffer(text.encode(), np.uint8)


def ids_content(ids: Ints, loss: Mask | None) -> Ints:
    """Return the ids, with those that have no loss made negative."""
    return ids if loss is None else np.where(loss, ids, ~ids)


def _stored(output: InspectedOutput, pick: Pick) -> tuple[pa.Table, list[np.ndarray]]:
    """Return the picked documents' `id`, `source` and kept columns, and their contents."""
    table = output.read(pick.file)
    if not isinstance(pick.file, Shard):
        table = table.take(pick.indices)
        return table, [text_content(text) for text in table["text"].to_pylist()]
    (ids, starts, loss), labels = unpack_documents(table)
    content = ids_content(ids, loss)
    return labels.take(pick.indices), [content[starts[n] : starts[n + 1]] for n in pick.indices.tolist()]


class Hashed(NamedTuple):
    """A pick's documents, as hashes."""

    labels: Ints
    fingerprints: Ints
    cut_lengths: list[
        tuple[int, int]
    ]  # the label and length of a shard's last document, if `tail: drop` may have cut it


def hashes_of(output: InspectedOutput, pick: Pick) -> Hashed:
    table, contents = _stored(output, pick)
    labels, kept = labels_of(table["id"], table["source"].to_pylist()), kept_hashes(output, table)
    may_be_cut = output.manifest.pack.tail == "drop" and isinstance(pick.file, Shard)
    has_last = may_be_cut and pick.indices[-1] == pick.documents - 1
    fingerprints = np.array(list(map(_fingerprint, labels.tolist(), kept, contents)), np.uint64)
    return Hashed(labels, fingerprints, [(int(labels[-1]), len(contents[-1]))] if has_last else [])


class Checklist:
    """The documents that a search of the source looks for. Ids may repeat, so any with the same id may match one."""

    def __init__(self, labels: Ints, fingerprints: Ints, cut_lengths: list[tuple[int, int]]) -> None:
        self._labels, self._fingerprints = labels, fingerprints  # both sorted
        self._cut_lengths: dict[int, set[int]] = defaultdict(set)  # by label
        for label, length in cut_lengths:
            self._cut_lengths[label].add(length)

    @classmethod
    def of(cls, hashed: Sequence[Hashed]) -> Self:
        labels, fingerprints, cut_lengths = zip(*hashed, strict=True)
        distinct = (np.unique(np.concatenate(each)) for each in (labels, fingerprints))
        return cls(next(distinct), next(distinct), list(itertools.chain(*cut_lengths)))

    def write(self, store: Store, name: str) -> None:
        cut_lengths = [(label, length) for label, lengths in self._cut_lengths.items() for length in lengths]
        store.write(name, [self._labels.tobytes(), self._fingerprints.tobytes()], cut_lengths)

    @classmethod
    def read(cls, store: Store, name: str) -> Self:
        cut_lengths, (labels, fingerprints) = store.require(name)
        return cls(np.frombuffer(labels, np.uint64), np.frombuffer(fingerprints, np.uint64), cut_lengths)

    def awaits(self, labels: Ints) -> Mask:
        return _is_among(labels, self._labels)

    def matches(self, documents: Iterable[tuple[int, int, np.ndarray]]) -> Ints:
        """Return the listed fingerprints that these documents have. Each comes as its label, kept hash and content."""
        candidates = (
            _fingerprint(label, kept, content[:length])
            for label, kept, content in documents
            for length in {len(content), *(n for n in self._cut_lengths.get(label, ()) if n < len(content))}
        )
        found = np.fromiter(candidates, np.uint64)
        return found[_is_among(found, self._fingerprints)]


def _is_among(hashes: Ints, ordered: Ints) -> Mask:
    return np.asarray(ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes)


class Matches(NamedTuple):
    """What the search of one unit found."""

    fingerprints: Ints
    obstacle: Problem | None = None  # if the unit could not be read


class Compared(NamedTuple):
    documents: int
    problems: list[Problem]


MOST_REGROUPED_DOCUMENTS = 50_000_000  # their hashes are all held at once
_BATCH_BYTES = 1 << 20
_NONE: Ints = np.zeros(0, np.uint64)
_WITHOUT = "Verify without --against-source."


class Comparison:
    """Compares stored documents with their source. If that is impossible, making it raises a `ConfigError`."""

    def __init__(self, output: InspectedOutput, count: int, is_stopped: Callable[[], bool] = bool) -> None:
        url, plan = output.folder.url, read_plan(output.folder)
        if plan is None:
            raise ConfigError(f"{url} has no {PLAN}, which says where its source is. Copy that folder too. {_WITHOUT}")
        if plan.is_users_pipeline:
            raise ConfigError(f"{url} was made by a pipeline of your own, whose steps can't be repeated. {_WITHOUT}")
        if plan.regroups and min(count, output.manifest.totals.documents_written) > MOST_REGROUPED_DOCUMENTS:
            raise ConfigError(
                f"Of a mixed or shuffled output, at most {MOST_REGROUPED_DOCUMENTS:,} documents can be compared. "
                "Give --against-source a smaller number."
            )
        self._output, self._plan, self._config, self._is_stopped = output, plan, plan.config, is_stopped
        self._access = Access(output.folder.storage, {})
        self._copies = tempfile.TemporaryDirectory(prefix="beam-tok-", ignore_cleanup_errors=True)
        self._chain = Chain.of_run(plan, Workspace(output.folder, plan.run), Folder.at(self._copies.name))
        self._labels = {name: self._steps_to_repeat(name) for name in plan.written_sources}

    def _steps_to_repeat(self, source: str) -> list[str]:
        """Return the labels of the steps that change a document. The others only take documents away.

        A user's step may rely on the filters before it, and what a step has stored on the documents that it saw. So all
        steps up to such a one are repeated.
        """
        steps = {label: step for label, step in self._plan.steps(source).items() if step.curates}
        depends_on, labels = self._plan.sources[source].depends_on, list[str]()
        for position, (label, step) in enumerate(steps.items()):
            if isinstance(step, UserStep) and not step.code.items() <= depends_on.items():
                raise ConfigError(
                    f"The step {step.title}, or something that it imports, has changed since the run. "
                    f"Restore it, to compare with the source. Or: {_WITHOUT}"
                )
            if step.rewrites or step.adds:
                needs_earlier_steps = step.runs_user_code or isinstance(step, _STORING)
                labels = list(steps)[: position + 1] if needs_earlier_steps else [*labels, label]
        return labels

    def close(self) -> None:
        self._copies.cleanup()

    def units(self) -> Iterator[Unit]:
        units = Workspace(self._output.folder, self._plan.run).units(self._plan)
        return (unit for unit in units if unit.source in self._plan.written_sources)

    def by_unit(self, picks: Iterable[Pick]) -> list[tuple[Unit | None, list[Pick]]]:
        """Group the picks of files that were not regrouped by the unit that they were made from."""
        groups = defaultdict(list)
        for pick in picks:
            source, number = pick.file.unit
            groups[source, int(number)].append(pick)
        planned = {(unit.source, unit.number): unit for unit in self.units() if (unit.source, unit.number) in groups}
        return [(planned.get(key), groups[key]) for key in sorted(groups)]

    def compare_unit(self, unit: Unit | None, picks: list[Pick]) -> Compared:
        """Compare picks with their unit. They are all of shards, or all of saved documents."""
        hashed = [hashes_of(self._output, pick) for pick in picks]
        as_ids, count = isinstance(picks[0].file, Shard), sum(pick.taken for pick in picks)
        stored = [each.fingerprints for each in hashed]

        def is_done(found: list[Ints]) -> bool:
            return sum(map(len, found)) >= count and not any(map(len, _unmatched(stored, found, repeats=False)))

        matches = [self.search(unit, Checklist.of(hashed), as_ids=as_ids, is_done=is_done)] if unit else []
        return self.conclude(picks, stored, matches)

    def search(
        self, unit: Unit, checklist: Checklist, *, as_ids: bool, is_done: Callable[[list[Ints]], bool] | None = None
    ) -> Matches:
        """Read a unit and find the listed documents in it, by their ids or else by their texts."""
        blocks, found = unit_blocks(self._plan, self._plan.reader(unit.source, self._access), unit), [_NONE]
        try:
            for block in blocks:
                found.append(checklist.matches(self._awaited(block, checklist, as_ids=as_ids)))
                if self._is_stopped() or (is_done and is_done(found)):
                    break
        except BeamTokError as error:
            fix = "The source must be where and as it was for the run, and readable from here."
            return Matches(_NONE, Problem(f'source "{unit.source}"', f"can't be read as it was: {error}", fix))
        return Matches(np.concatenate(found))

    def conclude(self, picks: Sequence[Pick], stored: Sequence[Ints], matches: Sequence[Matches]) -> Compared:
        """Name the files with unmatched documents. If the source can't be read, a missing match proves nothing."""
        if unread := [each.obstacle for each in matches if each.obstacle]:
            return Compared(0, unread)
        repeats = isinstance(picks[0].file, Shard) and any(step.repeats for step in self._plan.deciding.values())
        unmatched, problems = _unmatched(stored, [each.fingerprints for each in matches], repeats=repeats), []
        for pick, rows in zip(picks, unmatched, strict=True):
            if len(rows):
                id = _stored(self._output, pick)[0]["id"][int(rows[0])].as_py()
                others = f", like {len(rows) - 1:,} more" if len(rows) > 1 else ""
                text = f'document "{id:.200}" differs from the source{others}'
                problems.append(Problem(pick.file.path, text, IF_IT_STAYS))
        return Compared(sum(pick.taken for pick in picks), problems)

    def _awaited(self, block: Block, checklist: Checklist, *, as_ids: bool) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yield the label, kept hash and content of each document, or window of one, that has a listed id."""
        source, steps = itertools.repeat(block.key.source), self._labels[block.key.source]

        def awaited(block: Block) -> Block:
            return block.with_table(block.table.filter(checklist.awaits(labels_of(block.array("id"), source))))

        needs_all = any(isinstance(self._plan.steps(block.key.source)[label], _STORING) for label in steps)
        if len(some := awaited(block)):
            block = awaited(self._chain.run(block if needs_all else some, steps))
            labels, kept = labels_of(block.array("id"), source).tolist(), kept_hashes(self._output, block.table)
            for label, own, windows in zip(labels, kept, self._contents(block, as_ids=as_ids), strict=True):
                yield from ((label, own, window) for window in windows)

    def _contents(self, block: Block, *, as_ids: bool) -> Iterator[list[np.ndarray]]:
        """Yield what may be stored of each document: its text, or the ids of each of its windows."""
        info = self._output.manifest.tokenizer
        if info is None or not as_ids:
            return ([text_content(text)] for text in block.array("text").to_pylist())
        if not block.has_text:
            whole = _with_masks(block.tokens())
        elif self._config.source(block.key.source).has_segments:
            whole = _with_masks(self._encoders.encode(block).tokens)
        else:
            whole = self._encoded(block, info)
        return (_fitted(ids, self._config.tokenizer, info) for ids in whole)

    @functools.cached_property
    def _encoders(self) -> Encoders:
        """The run's own encoders, for conversations and prompts, since no reference library makes a loss mask."""
        return Encoders(self._config, self._output.tokenizer, self._output.read_tokenizer(), self._plan.chat)

    def _encoded(self, block: Block, info: TokenizerInfo) -> Iterator[Ints]:
        texts, reference = block.array("text"), self._output.decoder.reference
        for rows in runs_of(pc.binary_length(texts).to_numpy(), _BATCH_BYTES):
            yield from (_with_marks(ids, info) for ids in reference.encode(texts[rows].to_pylist()))


def _with_masks(tokens: Tokens) -> Iterator[Ints]:
    return (ids_content(ids, tokens.mask_of(row)) for row, ids in enumerate(tokens.split()))


def _unmatched(stored: Sequence[Ints], found: Sequence[Ints], *, repeats: bool) -> list[Ints]:
    """Return, for each pick's fingerprints, the rows of those that were not found often enough.

    A document that is in the source once matches only once, unless the run may have repeated it.
    """
    distinct, counts = np.unique(np.concatenate(stored), return_counts=True)
    matched = np.bincount(np.searchsorted(distinct, np.concatenate([_NONE, *found])), minlength=len(distinct))
    is_missing = matched < (1 if repeats else counts)
    return [np.flatnonzero(is_missing[np.searchsorted(distinct, own)]) for own in stored]


# The functions below repeat what tokenizing does, on purpose: a check that shared its code couldn't find its faults.
def _with_marks(ids: Ints, info: TokenizerInfo) -> Ints:
    start, end = ([] if mark is None else [mark] for mark in (info.bos_id, info.eos_id))
    if info.special_tokens == "parse":
        ids = ids[len(start) :] if ids[:1].tolist() == start else ids
        ids = ids[: len(ids) - len(end)] if ids[-1:].tolist() == end else ids
    return np.concatenate([start, ids, end], dtype=np.int32, casting="unsafe")


def _fitted(ids: Ints, config: TokenizerConfig, info: TokenizerInfo) -> list[Ints]:
    """Apply max_tokens and overflow to one document, and return its windows. `ids` come from `ids_content`."""
    most = config.max_tokens
    if most is None or len(ids) <= most:
        return [ids]
    if config.overflow == "drop":
        return []
    head, tail = int(info.bos_id is not None), int(info.eos_id is not None)
    markers = next((each for each in info.fim_markers if ids[head] == each[0]), None)
    if not markers or (ids < 0).any() or not (parts := _fim_parts(ids[head:].tolist(), markers, info.eos_id)):
        return _cut(ids, most, config, info)
    prefix, suffix, middle, end = parts
    in_order = np.array([*ids[:head], *prefix, *middle, *suffix, *end], np.int32)
    if most <= head + len(markers) + tail:
        return _cut(in_order, most, config, info) if len(in_order) > most else [in_order]
    windows: list[Ints] = []
    for window in _cut(in_order, most - len(markers), config, info):
        length, whole = len(window) - head - tail, len(prefix) + len(middle) + len(suffix)
        cuts = [
            head,
            head + len(prefix) * length // whole,
            head + length - len(suffix) * length // whole,
            head + length,
        ]
        bos, before, inside, after, eos = np.split(window, cuts)
        pieces: list[Any] = [bos, markers[:1], before, markers[1:2], after, markers[2:], inside, eos]
        windows.append(np.concatenate(pieces, dtype=np.int32))
    return windows


def _fim_parts(ids: list[int], markers: tuple[int, int, int], eos: int | None) -> list[list[int]] | None:
    """Return what follows each marker, and the EOS. Return None if the markers are not in their order."""
    try:
        suffix = ids.index(markers[1])
        middle = ids.index(markers[2], suffix)
    except ValueError:
        return None
    end = len(ids) - (ids[-1] == eos)
    return [ids[1:suffix], ids[suffix + 1 : middle], ids[middle + 1 : end], ids[end:]]


def _cut(ids: Ints, most: int, config: TokenizerConfig, info: TokenizerInfo) -> list[Ints]:
    is_masked = bool((ids < 0).any())
    start, end = (
        np.array([] if mark is None else [~mark if is_masked else mark], np.int32)
        for mark in (info.bos_id, info.eos_id)
    )
    if config.overflow == "truncate":
        return [ids[:most] if _is(ids[most - 1], info.eos_id) else np.append(ids[: most - len(end)], end)]
    first, last = int(_is(ids[0], info.bos_id)), len(ids) - _is(ids[-1], info.eos_id)
    room = most - len(start) - len(end)
    windows = [np.concatenate([start, ids[at : min(at + room, last)], end]) for at in range(first, last, room)]
    windows[0][:first] = ids[:first]
    if last < len(ids):
        windows[-1][-1] = ids[-1]
    return windows


def _is(content: int, mark: int | None) -> bool:
    return mark is not None and int(content) in (mark, ~mark)
