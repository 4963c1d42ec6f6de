"""The `blocklist` step, which drops documents by their URL, by its domain, or by a column's exact value."""

import codecs
import contextlib
import ipaddress
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self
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
_PARTS = rf"(?is)^(?:{_SCHEME})?(?P<host>[^/?]*?)(?P<port>(?::\d*)?)(?P<path>(?:/[^?]*)?)(?P<query>(?:\?.*)?)$"
_NOTHING = pa.scalar("", pa.large_string())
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


def pages_of(urls: pa.Array) -> pa.Array:
    """Return each URL in one spelling, which is the same for the usual ways to write one page's address.

    It has no scheme, user, `www.`, usual port, fragment, closing slash or percent escapes. The path keeps its case.
    """
    urls = pc.ascii_trim(changed_where(urls, "#", lambda own: _without(own, "(?s)#.*")), _AROUND_URL)
    parts = pc.extract_regex(urls, _PARTS)
    host = changed_where(hosts_of(parts.field("host")), r"^www\.", lambda own: pc.utf8_slice_codeunits(own, 4))
    port = changed_where(parts.field("port"), "^:(80|443)?$", lambda own: _without(own, ".+"))
    rest = changed_where(
        pc.binary_join_element_wise(pc.ascii_rtrim(parts.field("path"), "/"), parts.field("query"), _NOTHING),
        "%",
        _unescaped,
    )
    return pc.binary_join_element_wise(host, port, rest, _NOTHING)


def _unescaped(texts: pa.Array) -> pa.Array:
    """Decode percent escapes. Bytes that are not UTF-8 stay distinct, since older sites use other charsets."""
    return pa.array([unquote(text, errors="backslashreplace") for text in texts.to_pylist()], texts.type)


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
_QUOTED = r"""^(?:"(.*)"|'(.*)'),?$"""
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


Keys = tuple[pa.Array, Ints]  # the strings that some lines list, and the index of each one's line


def _value_keys(lines: pa.Array) -> Keys:
    """Return each line as it stands, and also without the blanks and the quotes that an editor or a table adds.

    There are no comments, since an id may start with #.
    """
    trimmed = pc.utf8_trim(lines, _BLANKS)
    bare = _unquoted(trimmed)
    # The id of a WARC record has angle brackets, which people leave out.
    bracketed = changed_where(bare, "^urn:", lambda own: pc.replace_substring_regex(own, "(.+)", r"<\1>"))
    is_filled = as_mask(pc.not_equal(bare, ""))
    others = ((lines, trimmed), (bare, trimmed), (bracketed, bare))
    keys = [(trimmed, is_filled), *((own, is_filled & as_mask(pc.not_equal(own, usual))) for own, usual in others)]
    places = np.concatenate([np.flatnonzero(is_key) for _, is_key in keys])
    return pa.concat_arrays([own.filter(is_key) for own, is_key in keys]), places


def _unquoted(entries: pa.Array) -> pa.Array:
    """Remove the quotes around each entry, as in CSV, and a comma after them, as in JSON."""
    return changed_where(
        entries, _QUOTED, lambda own: pc.replace_substring(pc.replace_substring_regex(own, _QUOTED, r"\1\2"), '""', '"')
    )


def _page_keys(lines: pa.Array) -> Keys:
    pages = pages_of(_unquoted(pc.utf8_trim(lines, _BLANKS)))
    is_filled = as_mask(pc.not_equal(pages, ""))  # a comment is all fragment
    return pages.filter(is_filled), np.flatnonzero(is_filled)


def _domain_keys(lines: pa.Array) -> Keys:
    """Return the hosts that the lines name. One that is not valid is returned too."""
    is_plain = is_valid_host(lines)  # the fast path, for nearly all lines of most lists
    entries, places = _domain_entries(lines.filter(~is_plain))
    hosts = pa.concat_arrays([lines.filter(is_plain), pc.ascii_ltrim(hosts_of(entries), "*.")])
    return hosts, np.concatenate([np.flatnonzero(is_plain), np.flatnonzero(~is_plain)[places]])


def compile_values(content: bytes, path: str) -> bytes:
    """Return the sorted hashes of a list of values."""
    hashes, has_plain_line = [], False
    for _, lines in _pieces(content, path):
        keys, _ = _value_keys(lines)
        hashes.append(string_hashes(keys))
        has_plain_line = has_plain_line or pc.match_substring_regex(keys, r"""^[^#"'\[\]{}\s]""").true_count > 0
    packed = _packed(hashes, path, "values")
    if not has_plain_line:
        logger.warning(
            f"Every line of {path} starts with #, a quote or a bracket. "
            "Each is matched as it stands, so write one bare value on each line."
        )
    return packed


def compile_pages(content: bytes, path: str) -> bytes:
    return _packed([string_hashes(_page_keys(lines)[0]) for _, lines in _pieces(content, path)], path, "URLs")


def compile_domains(content: bytes, path: str) -> bytes:
    """Return the sorted hashes of the domains in a list of domains, a list of URLs or a hosts file."""
    hashes, stray, with_path = [], _LineCount(), _LineCount()
    for first, lines in _pieces(content, path):
        hosts, places = _domain_keys(lines)
        is_host = is_valid_host(hosts)
        hashes.append(string_hashes(hosts.filter(is_host)))
        stray.add(first + places[~is_host])
        has_path = as_mask(pc.match_substring_regex(lines, r"^[^#]*[^:/#]/[^/*#\s\"'>]"))
        with_path.add(first + places[is_host & has_path[places]])
    if stray.count > _MOST_STRAY * sum(map(len, hashes)):
        raise ConfigError(f"{path} has no domain in {stray}. Write one on each line, and start a comment with #.")
    if stray.count:
        logger.warning(f"{path} has no domain in {stray}. The rest of the list is used.")
    if with_path.count:
        logger.warning(
            f"{path} has a URL with a path in {with_path}, and its whole domain is blocked. "
            "To block single pages, give them as urls."
        )
    return _packed(hashes, path, "domains")


def is_valid_host(strings: pa.Array) -> Mask:
    fits = pc.less_equal(pc.binary_length(strings), LONGEST_HOST)
    return as_mask(pc.and_(fits, pc.match_substring_regex(strings, _HOST)))


def _domain_entries(lines: pa.Array) -> tuple[pa.Array, Ints]:
    """Return the domains or URLs in the lines, and the index of each one's line. A hosts file has several in a line."""
    lines = changed_where(lines, "#", lambda own: pc.list_element(pc.split_pattern(own, "#", max_splits=1), 0))
    lines = changed_where(_unquoted(pc.utf8_trim(lines, _BLANKS)), _HOSTS_LINE, _names_on_lines)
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
        raise ConfigError(f"{path} lists no {kind}. Write one on each line, or leave this list out.")
    hashes = np.concatenate(pieces, dtype=HASH_TYPE)
    pieces.clear()
    hashes.sort()
    return hashes[np.append(True, hashes[1:] != hashes[:-1])].tobytes()


def _with_parents(hosts: pa.Array) -> Iterator[Keys]:
    """Yield the hosts, then their parent domains, and so on, each time with the indices of their hosts."""
    places = np.arange(len(hosts))
    while len(places):
        yield hosts, places
        has_parent = as_mask(pc.match_substring(hosts, "."))
        hosts, places = parents_of(hosts.filter(has_parent)), places[has_parent]


class _Kind(NamedTuple):
    """How one kind of list is read, and compared with a column."""

    reason: str
    compile: Callable[[bytes, str], bytes]
    keys: Callable[[pa.Array], Keys]  # of the list's lines
    spelled: Callable[[pa.Array], pa.Array] = lambda values: values  # the column's values, in the keys' spelling
    looked_up: Callable[[pa.Array], Iterable[Keys]] = lambda values: [(values, np.arange(len(values)))]


_KINDS = {
    "domains": _Kind("blocklist_domain", compile_domains, _domain_keys, hosts_of, _with_parents),
    "urls": _Kind("blocklist_url", compile_pages, _page_keys, pages_of),
    "values": _Kind("blocklist_value", compile_values, _value_keys),
}


class Blocklist(Step):
    """Drops documents whose domain, URL or id is listed in a file."""

    name = "blocklist"
    needs_text = False

    domains: Annotated[Text | None, IS_PATH] = None
    """A file of domains, or a hosts file. Subdomains are blocked too.

    Case doesn't matter, `#` starts a comment, and a URL stands for its host. An IP address blocks only itself. A line
    such as `zip` blocks a whole top-level domain, so remove any header line.
    """
    urls: Annotated[Text | None, IS_PATH] = None
    """A file of page URLs.

    The scheme, `www.`, ports 80 and 443, the fragment, a final slash, percent escapes and the host's case are ignored.
    The path's case and the query count. A line that starts with `#` is a comment.
    """
    values: Annotated[Text | None, IS_PATH] = None
    """A file of exact values, such as ids.

    Case counts, and there are no comments. A WARC record's id may be listed without its angle brackets.
    """
    column: Text = Field(default_factory=lambda given: "id" if given.get("values") else "url")
    """The field to look up. Unset, it is `id` with `values`, and otherwise `url`.

    `source` means the record's field of that name, and not the source's name in the config.
    """

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(bool(getattr(self, setting)) for setting in _KINDS) != 1:
            raise ValueError("set one of domains, urls and values to a file; for more, give the step again")
        return self

    @property
    def path(self) -> str:
        return str(self.domains or self.urls or self.values)

    @property
    def _kind(self) -> _Kind:
        return next(kind for setting, kind in _KINDS.items() if getattr(self, setting))

    @property
    def reads(self) -> dict[str, str]:
        return {} if self.column == "id" else {self.column: "string"}

    def pack_files(self, launch: Launch) -> dict[str, bytes]:
        return {"hashes": self._kind.compile(launch.read(self.path), self.path)}

    def load(self, files: Mapping[str, str]) -> Judge:
        hashes, kind = np.memmap(files["hashes"], HASH_TYPE, "r"), self._kind
        column = field_column(self.column) if self.reads else self.column

        def judge(documents: pa.Table) -> Outcome:
            values = kind.spelled(documents[column].chunk(0).cast(pa.large_string()).fill_null(""))
            blocked = np.zeros(len(values), bool)
            for keys, places in kind.looked_up(values):
                blocked[places] |= _is_listed(string_hashes(keys), hashes)
            return Outcome({kind.reason: blocked}, counts=_unchecked(values), details=values)

        return judge

    def listed_hashes(self, content: bytes) -> Hashes:
        """Return the sorted hashes of what a list names, without the checks and warnings of a launch."""
        pieces = [string_hashes(self._kind.keys(lines)[0]) for _, lines in _pieces(content, self.path)]
        return np.frombuffer(_packed(pieces, self.path, "entries"), HASH_TYPE)

    def matching(self, values: pa.Array, hashes: Hashes) -> Hashes:
        """Return those of a list's hashes for which a document with one of these values is dropped."""
        spelled = self._kind.spelled(values)
        found = [string_hashes(keys) for keys, _ in self._kind.looked_up(spelled.filter(pc.not_equal(spelled, "")))]
        return np.unique(np.concatenate([hashes[:0], *(own[_is_listed(own, hashes)] for own in found)]))

    def lines_without(self, content: bytes, hashes: Hashes) -> Iterator[tuple[int, str]]:
        """Yield the number and the text of each line that has none of these hashes, and is not blank or a comment."""
        comment = r"#(\s|$)" if self.values else "#"
        for first, lines in _pieces(content, self.path):
            keys, places = self._kind.keys(lines)
            entries = pc.utf8_trim(lines, _BLANKS)
            is_left = ~as_mask(pc.match_substring_regex(entries, f"^($|{comment})"))
            if len(hashes):
                is_left[places[_is_listed(string_hashes(keys), hashes)]] = False
            yield from zip((first + np.flatnonzero(is_left)).tolist(), entries.filter(is_left).to_pylist(), strict=True)


def _is_listed(own: Hashes, hashes: Hashes) -> Mask:
    return np.asarray(hashes.take(np.searchsorted(hashes, own), mode="clip") == own)


def _unchecked(strings: pa.Array) -> dict[str, int]:
    """Count the documents without a value. They are kept, so the count is the only sign of a mostly empty column."""
    return {"without_value": pc.equal(strings, "").true_count}
