"""Checking stored documents against their source, which is read again and encoded with the reference library."""

import functools
import itertools
import random
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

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


class Checklist:
    """The picked documents, as hashes. Ids may repeat, so any document of the source with the same id may match one.

    One that is in the source once matches only once, unless a mix may have repeated it. Threads may share this.
    """

    def __init__(self, output: InspectedOutput, picks: Sequence[Pick], *, repeats: bool) -> None:
        self._output, self._picks = output, picks
        self.holds_ids = isinstance(picks[0].file, Shard)  # else texts
        self._cut_lengths: dict[int, set[int]] = defaultdict(set)  # by label
        labels, self._by_pick = zip(*map(self._hashes, picks), strict=True)
        self._labels = np.unique(np.concatenate(labels))
        self._fingerprints, counts = np.unique(np.concatenate(self._by_pick), return_counts=True)
        self._awaited = np.minimum(counts, 1) if repeats else counts
        self._left = int(self._awaited.sum())
        self._lock = threading.Lock()

    def _hashes(self, pick: Pick) -> tuple[Ints, Ints]:
        table, contents = _stored(self._output, pick)
        labels = labels_of(table["id"], table["source"].to_pylist())
        may_be_cut = self._output.manifest.pack.tail == "drop" and isinstance(pick.file, Shard)
        if may_be_cut and pick.indices[-1] == pick.documents - 1:
            self._cut_lengths[int(labels[-1])].add(len(contents[-1]))
        kept = kept_hashes(self._output, table)
        return labels, np.array(list(map(_fingerprint, labels.tolist(), kept, contents)), np.uint64)

    @property
    def is_done(self) -> bool:
        return not self._left

    def awaits(self, labels: Ints) -> Mask:
        return np.asarray(self._labels.take(np.searchsorted(self._labels, labels), mode="clip") == labels)

    def mark_found(self, label: int, kept: int, content: np.ndarray) -> None:
        for length in {len(content), *(n for n in self._cut_lengths.get(label, ()) if n < len(content))}:
            fingerprint = np.uint64(_fingerprint(label, kept, content[:length]))
            at = min(int(self._fingerprints.searchsorted(fingerprint)), len(self._fingerprints) - 1)
            with self._lock:
                if self._fingerprints[at] == fingerprint and self._awaited[at]:
                    self._awaited[at] -= 1
                    self._left -= 1

    def unmatched(self) -> Iterator[tuple[StoredFile, int, str]]:
        """Yield each file that has documents without a match, their number, and the first one's id."""
        for pick, fingerprints in zip(self._picks, self._by_pick, strict=True):
            wrong = np.flatnonzero(self._awaited[np.searchsorted(self._fingerprints, fingerprints)])
            if len(wrong):
                yield pick.file, len(wrong), _stored(self._output, pick)[0]["id"][int(wrong[0])].as_py()


MOST_REGROUPED_DOCUMENTS = 50_000_000  # their hashes are all held at once
_BATCH_BYTES = 1 << 20
_WITHOUT = "Verify without --against-source."


class Comparison:
    """Compares stored documents with their source. If that is impossible, making it raises a `ConfigError`."""

    def __init__(self, output: InspectedOutput, count: int) -> None:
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
        self._output, self._plan, self._config = output, plan, plan.config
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

    def run(self, picks: list[Pick], pool: Executor) -> tuple[int, list[Problem]]:
        """Return how many documents were compared, and the problems. The picks are all shards, or all saved texts."""
        if not picks:
            return 0, []
        all_units = Workspace(self._output.folder, self._plan.run).units(self._plan)
        units = (unit for unit in all_units if unit.source in self._plan.written_sources)
        if self._plan.regroups and isinstance(picks[0].file, Shard):
            return self._search_all(picks, list(units), pool)
        by_unit = defaultdict(list)
        for pick in picks:
            source, number = pick.file.unit
            by_unit[source, int(number)].append(pick)
        planned = {(unit.source, unit.number): unit for unit in units if (unit.source, unit.number) in by_unit}
        results = list(pool.map(lambda key: self._search_unit(by_unit[key], planned.get(key)), sorted(by_unit)))
        return sum(count for count, _ in results), [problem for _, problems in results for problem in problems]

    def _search_unit(self, picks: list[Pick], unit: Unit | None) -> tuple[int, list[Problem]]:
        checklist = Checklist(self._output, picks, repeats=False)
        return _result(picks, checklist, [self._search(unit, checklist)] if unit else [])

    def _search_all(self, picks: list[Pick], units: list[Unit], pool: Executor) -> tuple[int, list[Problem]]:
        """Read units until every picked document is found, since a regrouped document may come from any unit."""
        checklist = Checklist(self._output, picks, repeats=any(step.repeats for step in self._plan.deciding.values()))
        return _result(picks, checklist, list(pool.map(lambda unit: self._search(unit, checklist), units)))

    def _search(self, unit: Unit, checklist: Checklist) -> Problem | None:
        blocks = unit_blocks(self._plan, self._plan.reader(unit.source, self._access), unit)
        try:
            while not checklist.is_done and (block := next(blocks, None)) is not None:
                self._match_block(block, checklist)
        except BeamTokError as error:
            return Problem(
                f'source "{unit.source}"',
                f"can't be read as it was: {error}",
                "The source must be where and as it was for the run, and readable from here.",
            )
        return None

    def _match_block(self, block: Block, checklist: Checklist) -> None:
        source, steps = itertools.repeat(block.key.source), self._labels[block.key.source]

        def awaited(block: Block) -> Block:
            return block.with_table(block.table.filter(checklist.awaits(labels_of(block.array("id"), source))))

        needs_all = any(isinstance(self._plan.steps(block.key.source)[label], _STORING) for label in steps)
        if len(some := awaited(block)):
            block = awaited(self._chain.run(block if needs_all else some, steps))
            labels, kept = labels_of(block.array("id"), source).tolist(), kept_hashes(self._output, block.table)
            for label, own, windows in zip(labels, kept, self._contents(block, checklist), strict=True):
                for window in windows:
                    checklist.mark_found(label, own, window)

    def _contents(self, block: Block, checklist: Checklist) -> Iterator[list[np.ndarray]]:
        """Yield what may be stored of each document: its text, or the ids of each of its windows."""
        info = self._output.manifest.tokenizer
        if info is None or not checklist.holds_ids:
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


def _result(picks: list[Pick], checklist: Checklist, obstacles: list[Problem | None]) -> tuple[int, list[Problem]]:
    """Return the number compared and the problems. If the source can't be read, a missing match proves nothing."""
    if unread := [problem for problem in obstacles if problem]:
        return 0, unread
    problems = []
    for file, count, id in checklist.unmatched():
        others = f", like {count - 1:,} more" if count > 1 else ""
        problems.append(Problem(file.path, f'document "{id:.200}" differs from the source{others}', IF_IT_STAYS))
    return sum(pick.taken for pick in picks), problems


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
