"""Reading a list of domains or values, a piece at a time, into sorted hashes."""

import codecs
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from beam_tok.blocks import Ints, Mask
from beam_tok.curation.columns import as_mask
from beam_tok.curation.hosts import LONGEST_HOST, changed_where, hosts_of
from beam_tok.draws import string_hashes
from beam_tok.errors import ConfigError
from beam_tok.wording import counted

logger = logging.getLogger(__name__)

Hashes = NDArray[np.uint64]
HASH_TYPE = "<u8"

_PIECE = 2**21
_LINE_END = re.compile(rb"\r\n?|\n")
_BLANKS = " \t\v\f\xa0\u200b\ufeff"  # lists that were joined have a BOM in the middle
_HOSTS_LINE = r"^(?:0|\d+(?:\.\d+){3}|[0-9a-fA-F]*:[0-9a-fA-F:.]+(?:%\w+)?)[ \t]+"
_HOST = r"^(?:(?:[a-z\d_-]+\.)*[\d_-]*[a-z][a-z\d_-]*|\d{1,3}(?:\.\d{1,3}){3}|[0-9a-f]{4}(?::[0-9a-f]{4}){7})$"
_MOST_STRAY = 0.01  # public lists have a few stray lines; more mean another kind of file


@dataclass
class _Noted:
    """Lines of one kind, for a message."""

    count: int = 0
    first: int = 0

    def add(self, numbers: Ints) -> None:
        if len(numbers):
            self.first = self.first or int(numbers[0])
            self.count += 1 + int(np.count_nonzero(np.diff(numbers)))

    def __str__(self) -> str:
        return f"{counted(self.count, 'line')} (first: line {self.first})"


def compile_values(content: bytes, path: str) -> bytes:
    """Every line is a value, since an id may start with #. One with blanks around it is listed both ways."""
    hashes, has_plain_line = [], False
    for _, lines in _pieces(content, path):
        trimmed = pc.utf8_trim(lines, _BLANKS)
        is_filled = pc.not_equal(trimmed, "")
        padded = lines.filter(pc.and_(is_filled, pc.not_equal(lines, trimmed)))
        hashes += [string_hashes(trimmed.filter(is_filled)), string_hashes(padded)]
        has_plain_line = has_plain_line or pc.match_substring_regex(trimmed, r"""^[^#"'\[\]{}]""").true_count > 0
    packed = _packed(hashes, path, "values")
    if not has_plain_line:
        logger.warning(
            f"Every line of {path} starts with #, a quote or a bracket. "
            "Each is matched as it stands, so write one bare value on each line."
        )
    return packed


def compile_domains(content: bytes, path: str) -> bytes:
    hashes, stray, with_path = [], _Noted(), _Noted()
    for first, lines in _pieces(content, path):
        is_plain = _is_host(lines)  # as nearly all lines of most lists are
        hashes.append(string_hashes(lines.filter(is_plain)))
        entries, places = _domain_entries(lines.filter(~is_plain))
        numbers = first + np.flatnonzero(~is_plain)[places]
        hosts = pc.ascii_ltrim(hosts_of(entries), "*.")
        is_host = _is_host(hosts)
        hashes.append(string_hashes(hosts.filter(is_host)))
        stray.add(numbers[~is_host])
        with_path.add(numbers[is_host & as_mask(pc.match_substring_regex(entries, r"[^:/]/[^/*]"))])
    if stray.count > _MOST_STRAY * sum(map(len, hashes)):
        raise ConfigError(f"{path} has no domain in {stray}. Write one on each line, and start a comment with #.")
    if stray.count:
        logger.warning(f"{path} has no domain in {stray}. The rest of the list is used.")
    if with_path.count:
        logger.warning(
            f"{path} has a URL with a path in {with_path}, and its whole domain is blocked. "
            "To block single pages, list them in a file of values."
        )
    return _packed(hashes, path, "domains")


def _is_host(strings: pa.Array) -> Mask:
    fits = pc.less_equal(pc.binary_length(strings), LONGEST_HOST)
    return as_mask(pc.and_(fits, pc.match_substring_regex(strings, _HOST)))


def _domain_entries(lines: pa.Array) -> tuple[pa.Array, Ints]:
    """The domains or URLs that the lines name, and the place of each one's line. A hosts file's line has several."""
    lines = changed_where(lines, "#", lambda own: pc.list_element(pc.split_pattern(own, "#", max_splits=1), 0))
    lines = changed_where(pc.utf8_trim(lines, _BLANKS), _HOSTS_LINE, _names_on_lines)
    names = pc.split_pattern(lines, "\n")
    entries, places = names.flatten(), pc.list_parent_indices(names).to_numpy()
    is_filled = as_mask(pc.not_equal(entries, ""))
    return entries.filter(is_filled), places[is_filled]


def _names_on_lines(hosts_lines: pa.Array) -> pa.Array:
    names = pc.list_slice(pc.ascii_split_whitespace(hosts_lines), 1)
    return pc.binary_join(names, pa.scalar("\n", hosts_lines.type))


def _pieces(content: bytes, path: str) -> Iterator[tuple[int, pa.Array]]:
    """Runs of lines, each with the number of its first."""
    _check_kind(content, path)
    start, number = 0, 1
    while start < len(content):
        line_end = _LINE_END.search(content, start + _PIECE)
        end = line_end.end() if line_end else len(content)
        piece = content[start:end].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        try:
            text = piece.decode("utf-8").removeprefix("\ufeff" if start == 0 else "")
        except UnicodeDecodeError as error:
            number += piece.count(b"\n", 0, error.start)
            raise ConfigError(f"{path} is not UTF-8 in line {number}. Save it as UTF-8 text.") from None
        yield number, pc.split_pattern(pa.array([text], pa.large_string()), "\n").flatten()
        start, number = end, number + piece.count(b"\n")


def _check_kind(content: bytes, path: str) -> None:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in content:
        raise ConfigError(f"{path} is UTF-16, or no text at all. Save it as UTF-8 text, with one entry on each line.")
    if content.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{path} is a Git LFS pointer, not the list. Run git lfs pull, or download the list.")


def _packed(pieces: list[Hashes], path: str, kind: str) -> bytes:
    if not any(map(len, pieces)):
        raise ConfigError(f"{path} lists no {kind}. Write one on each line, or remove this blocklist step.")
    hashes = np.concatenate(pieces, dtype=HASH_TYPE)
    pieces.clear()
    hashes.sort()
    return hashes[np.append(True, hashes[1:] != hashes[:-1])].tobytes()
