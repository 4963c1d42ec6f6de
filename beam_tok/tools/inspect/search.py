"""Searching an output for a text. Documents are decoded whole, so a match may span tokens and rows."""

import bisect
import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from beam_tok.arrays import Ids
from beam_tok.errors import ConfigError
from beam_tok.output.folder import DROPPED_DOCUMENTS
from beam_tok.output.manifest import Shard, StoredFile
from beam_tok.tools.inspect.decoding import Decoder
from beam_tok.tools.inspect.output import InspectedOutput, in_processes, processes_for
from beam_tok.tools.inspect.rows import OpenShard, files_to_search

CONTEXT = 80  # characters on either side
_GUARD = "a"
_SAVED_AT_ONCE = 256
_LONGEST_CHARACTER = 4  # tokens, at a byte each


@dataclass(frozen=True)
class Match:
    id: str
    source: str
    file: str
    start: int  # in the document's text, in characters
    before: str
    text: str
    after: str
    split: str | None = None  # None for saved text, which has no rows either
    rows: list[int] = field(default_factory=list)
    dropped: str | None = None  # the reason


@dataclass
class Found:
    """The matches in one file. All are counted, and the first few are kept."""

    matches: int = 0
    documents: int = 0
    shown: list[Match] = field(default_factory=list)

    def count(self, pattern: re.Pattern[str], text: str, limit: int) -> list[re.Match[str]]:
        """Count a document's matches, and return those that there is still room to show."""
        earlier, kept = self.matches, list[re.Match[str]]()
        for match in pattern.finditer(text):
            self.matches += 1
            if self.matches <= limit:
                kept.append(match)
        self.documents += self.matches > earlier
        return kept


class Excerpt(NamedTuple):
    start: int
    before: str
    text: str
    after: str


def as_decoded(decoder: Decoder, text: str) -> str:
    """Return a text as it reads after encoding and decoding, such as in lower case for an uncased tokenizer."""
    # A tokenizer may add or strip spaces at a whole text's ends, as it would not between two words.
    start, end = (_GUARD * edge.isspace() for edge in (text[0], text[-1]))
    with contextlib.suppress(Exception):  # if the tokenizer can't encode the text, no document holds it
        (ids,) = decoder.reference.encode([start + text + end])
        return decoder.reference.decode(ids.tolist()).strip().removeprefix(start).removesuffix(end)
    return text


def search_file(output: InspectedOutput, stored: StoredFile, forms: list[str], limit: int) -> Found:
    pattern = re.compile("|".join(map(re.escape, forms)))
    if isinstance(stored, Shard):
        return _in_shard(output, stored, pattern, limit)
    return _in_saved(output, stored, pattern, limit)


def _in_shard(output: InspectedOutput, shard: Shard, pattern: re.Pattern[str], limit: int) -> Found:
    opened, found = OpenShard(output, shard), Found()
    for index in range(len(opened.labels)):
        ids = opened.document(index)
        if kept := found.count(pattern, output.decoder.text(ids), limit):
            id, source = (opened.labels[name][index].as_py() for name in ("id", "source"))
            rows_of = _row_finder(output.decoder, ids, opened.rows_of(index))
            found.shown += [Match(id, source, shard.path, *_excerpt(own), shard.split, rows_of(own)) for own in kept]
    return found


def _row_finder(decoder: Decoder, ids: Ids, pieces: dict[int, int]) -> Callable[[re.Match[str]], list[int]]:
    """Return a function that gives a match's rows. A character whose bytes lie in two rows is in the later one."""
    offsets, rows, body = list(pieces), list(pieces.values()), decoder.body(ids)

    @functools.cache
    def characters_before(offset: int) -> int:
        # Some decoders garble a whole run of byte tokens if its last character is cut, so that one is left out.
        most, last = 0, min(offset, body.stop)
        for end in range(last, max(body.start, last - _LONGEST_CHARACTER), -1):
            text = decoder.reference.decode(ids[body.start : end].tolist())
            most = max(most, len(text.rstrip("\ufffd")))
            if not text.endswith("\ufffd"):
                break
        return most

    def piece_at(character: int) -> int:
        return bisect.bisect_right(offsets, character, lo=1, key=characters_before) - 1

    return lambda match: rows[piece_at(match.start()) : piece_at(match.end() - 1) + 1]


def _in_saved(output: InspectedOutput, stored: StoredFile, pattern: re.Pattern[str], limit: int) -> Found:
    found = Found()
    for saved in _saved_documents(output, stored):
        for own in found.count(pattern, saved["text"] or "", limit):
            match = Match(saved["id"], saved["source"], stored.path, *_excerpt(own), dropped=saved.get("reason"))
            found.shown.append(match)
    return found


def _saved_documents(output: InspectedOutput, stored: StoredFile) -> Iterator[dict[str, str]]:
    columns = ["id", "source", "text", *(["reason"] if stored.path.startswith(f"{DROPPED_DOCUMENTS}/") else [])]
    with output.open_whole(stored) as file:
        for batch in file.iter_batches(_SAVED_AT_ONCE, columns=columns, use_threads=False):
            yield from batch.to_pylist()


def _excerpt(match: re.Match[str]) -> Excerpt:
    text, (start, end) = match.string, match.span()
    return Excerpt(start, text[max(0, start - CONTEXT) : start], match[0], text[end : end + CONTEXT])


MOST_SHOWN = 100_000


@dataclass
class Search:
    text: str
    decoded: str  # as the tokenizer gives it back; shards are searched for both
    counts: dict[str, dict[str, int]] = field(default_factory=dict)  # by folder: a split, documents or dropped
    shown: list[Match] = field(default_factory=list)

    def total(self, name: str) -> int:
        return sum(own[name] for own in self.counts.values())

    def forms_for(self, stored: StoredFile) -> list[str]:
        return (
            list(filter(None, dict.fromkeys([self.text, self.decoded]))) if isinstance(stored, Shard) else [self.text]
        )


def search(
    output: InspectedOutput,
    text: str,
    *,
    split: str | None = None,
    limit: int,
    workers: int | None = None,
    on_progress: Callable[[float], None] = lambda share: None,
) -> Search:
    """Count every match, and keep the first `limit` in the manifest's order."""
    _check(text, limit)
    files = files_to_search(output, split)
    result = Search(text, as_decoded(output.decoder, text) if output.manifest.shards else text)
    for done, (stored, found) in enumerate(
        zip(files, _search_files(output, files, result, limit, workers), strict=True)
    ):
        counts = result.counts.setdefault(stored.path.partition("/")[0], {"matches": 0, "documents": 0})
        counts["matches"] += found.matches
        counts["documents"] += found.documents
        result.shown += found.shown[: limit - len(result.shown)]
        on_progress((done + 1) / len(files))
    return result


def _check(text: str, limit: int) -> None:
    if not text:
        raise ConfigError("--grep is empty. Give it the text to find.")
    if text.encode(errors="replace").decode() != text:
        raise ConfigError("The text after --grep holds bytes that are not UTF-8. Give it in UTF-8.")
    if not 0 <= limit <= MOST_SHOWN:
        raise ConfigError(f"--limit is {limit}; give a number from 0 to {MOST_SHOWN}. All matches are counted anyway.")


def _search_files(
    output: InspectedOutput, files: list[StoredFile], result: Search, limit: int, workers: int | None
) -> Iterator[Found]:
    """Yield each file's matches, in order."""
    tasks = ((stored, result.forms_for(stored), limit - len(result.shown)) for stored in files)
    if (processes := processes_for(files, workers)) < 2:
        return (search_file(output, *task) for task in tasks)
    return in_processes(functools.partial(_search_in_process, output.folder.url), tasks, processes)


_opened = functools.cache(InspectedOutput.at)


def _search_in_process(url: str, stored: StoredFile, forms: list[str], limit: int) -> Found:
    return search_file(_opened(url), stored, forms, limit)
