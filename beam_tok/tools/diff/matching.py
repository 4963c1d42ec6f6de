"""Pairing the documents of two outputs by their hashes, and counting what became of each.

Documents are paired in three rounds, and each round takes what the one before it left:

1. by id and content: the document is unchanged;
2. by id alone: it has changed, unless `tail: drop` has cut it short and the part that both outputs hold is the same;
3. by content alone: it is unchanged if the two sources have no id in common, as after a change of `id_field`.

What is still left was added or removed. Each round merges two sorted lists. A temporary database sorts them on disk, so
memory is bounded even if all documents have the same id.
"""

import contextlib
import functools
import itertools
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from beam_tok.errors import RunError
from beam_tok.tools.diff.contents import Hashes

A, B = 0, 1
_CACHE_KIB = 32_000
_ROW_BITS = 32  # a place holds a file's number above these bits, and the document's number in the file within them


@dataclass
class Source:
    """A source of one of the two outputs."""

    side: int  # A or B
    name: str
    input: tuple[object, ...] | None  # what it reads; None for a pipeline's own records
    originals: int  # the documents that the manifest counts as written, less those that it counts as repeated
    repeats: bool  # whether a mix or `repeat` made copies of its documents
    has_windows: bool
    is_comparable: bool  # whether a different hash shows that a document has changed
    group: int = 0  # documents are paired only among the sources of one group
    lacks_ids: bool = False
    has_repeated_ids: bool = False  # on documents with different contents
    has_duplicates: bool = False  # whether it is repeated, and its input has copies with the same id too
    documents: int = 0  # found so far, without repeats


class Entry(NamedTuple):
    """All copies of a document in one output."""

    group: int
    id: int
    content: int
    source: int
    place: int  # of one copy
    copies: int
    in_validation: int  # this and `cut` count copies too
    cut: int

    @property
    def file_and_row(self) -> tuple[int, int]:
        return divmod(self.place, 1 << _ROW_BITS)


Pair = tuple[Entry | None, Entry | None]
# Takes a side, and some of its entries with a number of bytes for each. Returns a hash of that much of each entry.
Beginnings = Callable[[int, Mapping[Entry, int]], dict[Entry, int]]


class Matcher:
    """Takes the hashes of both outputs' files. `match` then fills `counts` and `examples`, by kind and source."""

    def __init__(self, database: sqlite3.Connection, sources: Sequence[Source], examples: int) -> None:
        self._database, self.sources, self._most_examples = database, sources, examples
        self.counts = Counter[tuple[str, int]]()
        self.examples: dict[tuple[str, int], list[Pair]] = defaultdict(list)
        self.groups_with_common_ids: set[int] = set()
        self._groups_with_windows: set[int] = set()
        self._cut_sizes: dict[tuple[int, int], int] = {}  # by side and place; a shard has at most one

    @classmethod
    @contextlib.contextmanager
    def open(cls, sources: Sequence[Source], examples: int) -> Iterator[Self]:
        try:
            with contextlib.closing(
                sqlite3.connect("")
            ) as database:  # no other process sees its file, even after a kill
                database.executescript(
                    f"""
                    PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE; PRAGMA cache_size = -{_CACHE_KIB};
                    CREATE TABLE sources (source INTEGER PRIMARY KEY, side, group_);
                    CREATE TABLE found (source, id, content, place, in_validation, cut);
                    CREATE TABLE changed (group_, id, content, source, place, copies, in_validation, cut);
                    CREATE TABLE unpaired AS SELECT * FROM changed;
                    """
                )
                yield cls(database, sources, examples)
        except sqlite3.OperationalError as error:
            raise RunError(
                f"Can't sort the documents in the temporary folder: {error}. Set TMPDIR to a folder with free space."
            ) from error

    def add(self, side: int, file: int, hashes: Hashes, *, in_validation: bool) -> None:
        first = sum(source.side < side for source in self.sources)
        for number in hashes.without_ids:
            self.sources[first + number].lacks_ids = True
        columns = [values.tolist() for values in (hashes.sources + first, hashes.ids, hashes.contents)]
        places, split = itertools.count(file << _ROW_BITS), itertools.repeat(int(in_validation))
        cut = [0] * len(hashes.ids)
        if hashes.cut_size is not None:
            cut[-1], self._cut_sizes[side, (file << _ROW_BITS) + len(cut) - 1] = 1, hashes.cut_size
        rows = zip(*columns, places, split, cut, strict=False)
        self._database.executemany("INSERT INTO found VALUES (?, ?, ?, ?, ?, ?)", rows)

    def match(self, beginnings: Beginnings) -> None:
        self._group_sources()
        self._find_duplicates()
        # From here on, `cut` marks only the copies of which the output also holds a whole one.
        self._database.execute(
            """UPDATE found SET cut = 0 WHERE cut AND id NOT IN
            (SELECT id FROM found WHERE NOT cut AND id IN (SELECT id FROM found WHERE cut))"""
        )
        self._store("changed", self._pair_by_id_and_content())
        self._store("unpaired", self._pair_by_id(beginnings))
        self._pair_by_content()

    def _group_sources(self) -> None:
        """Put sources of the same name in one group, and join the others if they seem to have been renamed."""
        names = [source.name for source in self.sources]
        for source in self.sources:
            source.group = names.index(source.name)
        for numbers in self._related([n for n, name in enumerate(names) if names.count(name) == 1]):
            if len({self.sources[n].side for n in numbers}) == 2:
                groups = {self.sources[n].group for n in numbers}
                for source in self.sources:
                    source.group = min(groups) if source.group in groups else source.group
        self._groups_with_windows = {source.group for source in self.sources if source.has_windows}
        rows = [(number, source.side, source.group) for number, source in enumerate(self.sources)]
        self._database.executemany("INSERT INTO sources VALUES (?, ?, ?)", rows)

    def _related(self, numbers: list[int]) -> Iterator[Sequence[int]]:
        """Yield sets of these sources that read the same input, or that hold the same document.

        Ids such as 1, 2, 3 recur in unrelated data, so an id alone counts only if it is the hash of a text.
        """
        if len({self.sources[n].side for n in numbers}) < 2:
            return
        pairs = itertools.combinations(numbers, 2)
        yield from (
            (m, n) for m, n in pairs if self.sources[m].input and self.sources[m].input == self.sources[n].input
        )
        wanted, hashed = (
            ",".join(map(str, own)) for own in (numbers, (n for n in numbers if self.sources[n].lacks_ids))
        )
        for (together,) in self._database.execute(
            f"""SELECT DISTINCT group_concat(DISTINCT source) FROM found WHERE source IN ({wanted})
            GROUP BY id, CASE WHEN source IN ({hashed}) THEN 0 ELSE content END"""
        ):
            yield list(map(int, together.split(",")))

    def _find_duplicates(self) -> None:
        if repeated := ",".join(str(number) for number, source in enumerate(self.sources) if source.repeats):
            for number, distinct in self._database.execute(
                f"""SELECT source, count(*) FROM (SELECT source FROM found WHERE source IN ({repeated})
                GROUP BY source, id, content) GROUP BY source"""
            ):
                self.sources[number].has_duplicates = distinct < self.sources[number].originals

    def _entries(self, side: int) -> Iterator[Entry]:
        """Yield an output's distinct documents, in the order of their group, id and content."""
        rows = self._database.execute(
            """SELECT group_, id, content, source, min(place), count(*), sum(in_validation), sum(cut)
            FROM found JOIN sources USING (source) WHERE side = ?
            GROUP BY group_, id, content ORDER BY group_, id, content""",
            [side],
        )
        for (group, _), entries in itertools.groupby(map(Entry._make, rows), lambda entry: entry[:2]):
            if group in self._groups_with_windows:
                yield functools.reduce(_with_window, entries)
                continue
            whole = 0
            for entry in entries:
                if (whole := whole + (not entry.cut)) > 1:
                    self.sources[entry.source].has_repeated_ids = True
                yield entry

    def _pair_by_id_and_content(self) -> Iterator[Entry]:
        """Count the unchanged documents, and yield each of the others."""
        for old, new in _merged(self._entries(A), self._entries(B), slice(3)):
            documents = self._count_documents(old, new), self._count_documents(new, old)
            same = min(documents)
            if old and new:
                self.groups_with_common_ids.add(new.group)
                self._count("unchanged", old, new, same)
                if old.copies != new.copies:
                    self.counts["repeated_differently", new.source] += same * (documents[A] == documents[B])
                    self.counts["identical_copies", new.source] += max(documents) - same
            for entry, number in zip((old, new), documents, strict=True):
                if entry and number > same:
                    alone = entry._replace(copies=1, in_validation=min(entry.in_validation, 1))
                    yield from itertools.repeat(alone, number - same)

    def _count_documents(self, entry: Entry | None, other: Entry | None) -> int:
        """Return how many of an entry's copies are documents of the input. The rest are repeats.

        In a source that is repeated, only the other output can show which documents the input itself has several times.
        """
        if entry is None:
            return 0
        source, documents = self.sources[entry.source], entry.copies
        if source.repeats and other is None:
            documents = int(entry.cut < entry.copies)
        elif source.repeats and other:
            follows_other = not self.sources[other.source].repeats and (
                source.has_duplicates or documents == other.copies
            )
            documents = min(documents, other.copies) if follows_other else 1
        source.documents += documents
        return documents

    def _pair_by_id(self, beginnings: Beginnings) -> Iterator[Entry]:
        """Count the documents that have the same id and another hash, and yield each of the others."""
        cut: dict[tuple[Entry, Entry], int] = {}
        for old, new in self._pairs_in("changed", "id", slice(2)):
            if not (old and new):
                yield from filter(None, (old, new))
                continue
            self.groups_with_common_ids.add(new.group)
            sizes = [self._cut_sizes[key] for key in ((A, old.place), (B, new.place)) if key in self._cut_sizes]
            if not (self.sources[old.source].is_comparable and self.sources[new.source].is_comparable):
                self._count("unknown", old, new)
            elif sizes and new.group not in self._groups_with_windows and (old, new) not in cut:
                cut[old, new] = min(sizes)
            else:
                self._count("changed", old, new)
        olds, news = (beginnings(side, {pair[side]: size for pair, size in cut.items()}) for side in (A, B))
        for old, new in cut:
            self._count("unchanged" if olds[old] == news[new] else "changed", old, new)
            self.counts["cut", new.source] += olds[old] == news[new]

    def _pair_by_content(self) -> None:
        for old, new in self._pairs_in("unpaired", "content", slice(0, 3, 2)):
            if old and new and new.group not in self.groups_with_common_ids:
                self._count("unchanged", old, new)
                continue
            if old and new:
                self.counts["other_id", new.source] += 1
            if old:
                self._count("removed", old, None)
            if new:
                self._count("added", None, new)

    def _count(self, kind: str, old: Entry | None, new: Entry | None, documents: int = 1) -> None:
        entry = new or old
        assert entry is not None
        self.counts[kind, entry.source] += documents
        if old and new and (old.in_validation or new.in_validation):
            in_train = min(old.copies - old.in_validation, new.copies - new.in_validation)
            stayed = in_train + min(old.in_validation, new.in_validation)
            self.counts["moved", entry.source] += max(documents - stayed, 0)
        if kind != "unchanged":
            examples = self.examples[kind, entry.source]
            if len(examples) < self._most_examples and (old, new) not in examples:
                examples.append((old, new))

    def _store(self, table: str, entries: Iterable[Entry]) -> None:
        self._database.executemany(f"INSERT INTO {table} VALUES (?, ?, ?, ?, ?, ?, ?, ?)", entries)

    def _pairs_in(self, table: str, column: str, key: slice) -> Iterator[Pair]:
        query = f"""SELECT * FROM {table} WHERE source IN (SELECT source FROM sources WHERE side = ?)
            ORDER BY group_, {column}, place"""
        old, new = (map(Entry._make, self._database.execute(query, [side])) for side in (A, B))
        return _merged(old, new, key)

    def at_difference(self, entry: Entry, other: Entry | None) -> Entry:
        """If a document has several windows, return its entry with the place of one that `other` doesn't have."""
        if other is None or entry.group not in self._groups_with_windows:
            return entry
        (place,) = self._database.execute(
            """SELECT min(place) FROM found WHERE source = :own AND id = :id
            AND content NOT IN (SELECT content FROM found WHERE source = :other AND id = :id)""",
            {"own": entry.source, "other": other.source, "id": entry.id},
        ).fetchone()
        return entry if place is None else entry._replace(place=place)


def _with_window(document: Entry, window: Entry) -> Entry:
    """Add a window to its document. A shuffle loses their order, so the joint hash doesn't depend on it."""
    copies = min(document.copies, window.copies)
    return document._replace(
        content=document.content ^ window.content,
        place=min(document.place, window.place),
        copies=copies,
        in_validation=min(document.in_validation, copies),
        cut=0,
    )


def _merged(olds: Iterator[Entry], news: Iterator[Entry], key: slice) -> Iterator[Pair]:
    """Pair the entries of two sorted lists whose fields under `key` are equal. Any other entry is paired with None."""
    old, new = next(olds, None), next(news, None)
    while old and new:
        if old[key] == new[key]:
            yield old, new
            old, new = next(olds, None), next(news, None)
        elif old[key] < new[key]:
            yield old, None
            old = next(olds, None)
        else:
            yield None, new
            new = next(news, None)
    yield from ((entry, None) for entry in itertools.chain([old], olds) if entry)
    yield from ((None, entry) for entry in itertools.chain([new], news) if entry)
