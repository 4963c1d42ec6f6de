"""The `blocklist` step, which drops documents by their URL's domain or by a column's exact value."""

import codecs
import contextlib
import ipaddress
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Self
from urllib.parse import unquote

import idna
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field, model_validator

from beam_tok.arrays import Ints, Mask
from beam_tok.config.declarations import IS_PATH
from beam_tok.config.values import Text
from beam_tok.curation.columns import as_mask
from beam_tok.curation.step import Judge, Launch, Outcome, Step, field_column
from beam_tok.errors import ConfigError, counted
from beam_tok.seeded import string_hashes

logger = logging.getLogger(__name__)


LONGEST_HOST = 253

_SCHEME = r"^(?:[a-z*][a-z0-9+-]*:[/\\]+|[/\\]{2})"
_FROM_PATH = r"(?s)[/\\?#].*"
_USER = r"(?s)^.*@"
_WITH_PORT = r"^(?:\[.*\]|[^:]*):[^:]*$"  # a bare IPv6 address has more colons
_AROUND_URL = " \t\r\n<>\"'"  # some WARC files put URLs in angle brackets
_DOTS = re.compile("[.\u3002\uff0e\uff61]")


def changed_where(strings: pa.Array, pattern: str, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Apply `change` only to the strings that match the pattern, since matching is cheaper than changing."""
    found = pc.match_substring_regex(strings, pattern)
    return pc.replace_with_mask(strings, found, change(strings.filter(found))) if found.true_count else strings


def hosts_of(urls: pa.Array) -> pa.Array:
    """Return the host of each URL in one spelling: lower case, in punycode, and without outer dots.

    The URLs are large strings without nulls. One may lack its scheme. One without a host gives an empty string.
    """
    hosts = pc.ascii_lower(pc.ascii_trim(urls, _AROUND_URL))
    hosts = changed_where(hosts, r"[/\\?#:@]", _bare_hosts)
    # An overlong host is cut to its end. That is still too long to match, but its parent domains can match.
    hosts = pc.utf8_slice_codeunits(pc.ascii_trim(hosts, "."), -LONGEST_HOST - 1)
    return changed_where(hosts, r"[%:[:^ascii:]]", _respelled)


def parents_of(hosts: pa.Array) -> pa.Array:
    """Return each host without its first label. Each must have at least two labels."""
    return pc.list_element(pc.split_pattern(hosts, ".", max_splits=1), 1)


def _bare_hosts(urls: pa.Array) -> pa.Array:
    authorities = _without(_without(urls, _SCHEME), _FROM_PATH)
    with_port = changed_where(authorities, "@", lambda own: _without(own, _USER))
    return changed_where(with_port, _WITH_PORT, lambda own: _without(own, ":[^:]*$"))


def _without(strings: pa.Array, pattern: str) -> pa.Array:
    return pc.replace_substring_regex(strings, pattern, "")


def _respelled(hosts: pa.Array) -> pa.Array:
    distinct = hosts.dictionary_encode()
    return pa.array(map(_respell, distinct.dictionary.to_pylist()), hosts.type).take(distinct.indices)


def _respell(host: str) -> str:
    if ":" in host:
        with contextlib.suppress(ValueError):
            return ipaddress.IPv6Address(host.strip("[]")).packed.hex(":", 2)
    return ".".join(map(_ascii_label, _DOTS.split(unquote(host)))).strip(".")


def _ascii_label(label: str) -> str:
    """Map a label to ASCII as browsers do. Python's codec follows an older standard, which turns faß into fass."""
    try:
        mapped = idna.uts46_remap(label, std3_rules=False)
    except idna.IDNAError:
        return label
    return mapped if mapped.isascii() else "xn--" + mapped.encode("punycode").decode()


Hashes = NDArray[np.uint64]
HASH_TYPE = "<u8"

_PIECE = 2**21
_LINE_END = re.compile(rb"\r\n?|\n")
_BLANKS = " \t\v\f\xa0\u200b\ufeff"  # concatenated lists may have a BOM in the middle
_HOSTS_LINE = r"^(?:0|\d+(?:\.\d+){3}|[0-9a-fA-F]*:[0-9a-fA-F:.]+(?:%\w+)?)[ \t]+"
_HOST = r"^(?:(?:[a-z\d_-]+\.)*[\d_-]*[a-z][a-z\d_-]*|\d{1,3}(?:\.\d{1,3}){3}|[0-9a-f]{4}(?::[0-9a-f]{4}){7})$"
_MOST_STRAY = 0.01  # public lists have a few invalid lines; a larger share means that the file is something else


@dataclass
class _LineCount:
    """Counts the lines that have some problem, and remembers the first, for a message."""

    count: int = 0
    first: int = 0

    def add(self, numbers: Ints) -> None:
        if len(numbers):
            self.first = self.first or int(numbers[0])
            self.count += 1 + int(np.count_nonzero(np.diff(numbers)))

    def __str__(self) -> str:
        return f"{counted(self.count, 'line')} (first: line {self.first})"


def compile_values(content: bytes, path: str) -> bytes:
    """Return the sorted hashes of a list of values.

    There are no comments, since an id may start with #. A line with blanks around it is listed with and without them.
    """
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
    """Return the sorted hashes of the domains in a list of domains, a list of URLs or a hosts file."""
    hashes, stray, with_path = [], _LineCount(), _LineCount()
    for first, lines in _pieces(content, path):
        is_plain = _is_host(lines)  # the fast path, for nearly all lines of most lists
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
    """Return the domains or URLs in the lines, and the index of each one's line. A hosts file has several in a line."""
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
    """Yield the file's lines in batches, each with the number of its first line."""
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


class Blocklist(Step):
    name = "blocklist"
    needs_text = False

    domains: Annotated[Text | None, IS_PATH] = None
    values: Annotated[Text | None, IS_PATH] = None
    column: Text = Field(default_factory=lambda given: "id" if given.get("values") else "url")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.domains) == bool(self.values):
            raise ValueError("set either domains or values to a file; for both, give the step twice")
        return self

    @property
    def reads(self) -> dict[str, str]:
        return {} if self.column == "id" else {self.column: "string"}

    def pack_files(self, launch: Launch) -> dict[str, bytes]:
        path = str(self.domains or self.values)
        return {"hashes": (compile_domains if self.domains else compile_values)(launch.read(path), path)}

    def load(self, files: Mapping[str, str]) -> Judge:
        hashes = np.memmap(files["hashes"], HASH_TYPE, "r")
        column = field_column(self.column) if self.reads else self.column
        decide = _by_domain if self.domains else _by_value
        return lambda documents: decide(documents[column].chunk(0).cast(pa.large_string()).fill_null(""), hashes)


def _by_value(values: pa.Array, hashes: Hashes) -> Outcome:
    return Outcome({"blocklist_value": _is_listed(values, hashes)}, counts=_unchecked(values), details=values)


def _by_domain(urls: pa.Array, hashes: Hashes) -> Outcome:
    hosts = hosts_of(urls)
    blocked = np.zeros(len(hosts), bool)
    domains, places = hosts, np.arange(len(hosts))
    while len(places):
        blocked[places] = _is_listed(domains, hashes)
        has_parent = ~blocked[places] & as_mask(pc.match_substring(domains, "."))
        domains, places = parents_of(domains.filter(has_parent)), places[has_parent]
    return Outcome({"blocklist_domain": blocked}, counts=_unchecked(hosts), details=hosts)


def _is_listed(strings: pa.Array, hashes: Hashes) -> Mask:
    own = string_hashes(strings)
    return np.asarray(hashes.take(np.searchsorted(hashes, own), mode="clip") == own)


def _unchecked(strings: pa.Array) -> dict[str, int]:
    """Count the documents without a value. They are kept, so the count is the only sign of a mostly empty column."""
    return {"without_value": pc.equal(strings, "").true_count}
