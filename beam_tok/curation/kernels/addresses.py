"""Finding e-mail addresses and public IP addresses in UTF-8 text, for the `pii` step.

The kernels find everything that has the form of an address. Regular expressions then check the text around each match,
and rule out look-alikes such as version numbers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from ipaddress import ip_network

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from beam_tok.arrays import Mask
from beam_tok.curation.columns import Bytes, Offsets, as_mask, from_utf8, utf8_of
from beam_tok.curation.kernels.compiled import helper, kernel

Table = NDArray[np.uint32]  # a trie of top-level domains for e-mail, or the non-public ranges for IP addresses
Spans = NDArray[np.int64]  # each row holds a text's index, a start and an end

# Each kind of address is identified by the character that the search for it looks for.
EMAIL, IPV4, IPV6 = AT, DOT, COLON = b"@.:"
OPEN, CLOSE = 0xF7, 0xFF  # these mark an address in its context; they never occur in UTF-8
# How many bytes of context are checked on each side of an address.
BEFORE, AFTER = 60, 24

_DIGIT, _HEX, _LOWER, _UPPER, _WORD, _LABEL, _MAILBOX = (1 << bit for bit in range(7))
_BACKSLASH, _APOSTROPHE, _HYPHEN, _ZERO, _OPEN_BRACE, _CLOSE_BRACE = b"\\'-0{}"
_ESCAPED, _NAME_PREFIXES, _SEPARATORS, _BLANKS = map(tuple, (b"nrt", b"od", b",;|", b" \r\n"))
_LONGEST_EMAIL = 254
_STRIDE = 32


def _classes() -> Bytes:
    digits, lower = b"0123456789", b"abcdefghijklmnopqrstuvwxyz"
    word = digits + lower + lower.upper()
    members = digits, digits + b"abcdefABCDEF", lower, lower.upper(), word, word + b"-", word + b"._%+-"
    return np.array([sum(1 << bit for bit, own in enumerate(members) if byte in own) for byte in range(256)], np.uint8)


_CLASSES = _classes()


@helper
def _byte(text: Bytes, at: int) -> int:
    return int(np.int64(text[at])) if 0 <= at < len(text) else 0


@helper
def _class(text: Bytes, at: int) -> int:
    """Return the class bits of the character at `at`.

    Accented Latin, Greek and Cyrillic letters count as letters. Scripts without spaces don't, since an address may
    directly follow their text.
    """
    byte = _byte(text, at)
    lead = _byte(text, at - 1) if 0x80 <= byte < 0xC0 else byte
    return _WORD | _LABEL | _MAILBOX if 0xC3 <= lead <= 0xD3 else int(np.int64(_CLASSES[byte]))


@helper
def _follows_escape(text: Bytes, at: int) -> bool:
    """Return whether an escape such as \\n ends here. In source code, its letter is not part of the next word."""
    return _byte(text, at - 2) == _BACKSLASH and _byte(text, at - 1) in _ESCAPED


@helper
def _starts_word(text: Bytes, at: int) -> bool:
    return not _class(text, at - 1) & _WORD or _follows_escape(text, at)


@helper
def _is_public(first_bits: int, reserved: Table) -> bool:
    is_public = True
    for row in range(len(reserved)):
        is_public &= not reserved[row, 0] <= first_bits <= reserved[row, 1]
    return is_public


@helper
def _mailbox_start(text: Bytes, at: int, floor: int) -> int:
    start = at
    while start > floor and not _follows_escape(text, start):
        byte = _byte(text, start - 1)
        in_name = byte == _APOSTROPHE and _byte(text, start - 2) | 0x20 in _NAME_PREFIXES  # allows O'Brien
        if not (_class(text, start - 1) & _MAILBOX or (in_name and _starts_word(text, start - 2))):
            break
        if byte == DOT and _byte(text, start - 2) == DOT:
            break
        start -= 1
    while start < at and not _class(text, start) & _WORD:
        start += 1
    return start


@helper
def _list_start(text: Bytes, at: int, floor: int) -> int:
    """Return the start of a list of names such as {ann, bo}@firm.edu, or `at` if there is none.

    Papers write such lists, in LaTeX with backslashes. A single name in braces is a template's field, not a list.
    """
    start, names, floor = at - 1 - (_byte(text, at - 2) == _BACKSLASH), 0, max(floor, at - _LONGEST_EMAIL)
    is_separated = True
    while start > floor:
        start -= 1
        byte = _byte(text, start)
        if byte == _OPEN_BRACE and names > 1:
            return start - (start > floor and _byte(text, start - 1) == _BACKSLASH)
        if _class(text, start) & _MAILBOX:
            names, is_separated = names + is_separated, False
        elif byte in _SEPARATORS:
            is_separated = True
        elif byte not in _BLANKS:
            break
    return at


@helper
def _top_level_end(text: Bytes, at: int, trie: Table) -> int:
    """Return the end of the top-level domain that starts here, or 0. Scraped text may run on, as in .comPhone."""
    node = 1
    while node and _byte(text, at):
        node = trie[node, text[at]]
        at += 1
        runs_on = _class(text, at - 1) & _LOWER and _class(text, at) & _UPPER
        if trie[node, 0] and (runs_on or not _class(text, at) & _WORD):
            return at
    return 0


@helper
def _domain_end(text: Bytes, at: int, trie: Table) -> int:
    """Return the end of the longest domain that starts here, or 0."""
    end = 0
    while _class(text, at) & _WORD:
        while _class(text, at) & _LABEL:
            if end == at and not (_byte(text, at) == _HYPHEN and _class(text, at + 1) & _WORD):
                return end
            at += 1
        starts_sentence = end == at and _class(text, at + 1) & _UPPER and _class(text, at + 2) & _LOWER
        if _byte(text, at) != DOT or starts_sentence:
            break
        at += 1
        end = max(end, _top_level_end(text, at, trie))
    return end


@helper
def _email(text: Bytes, at: int, floor: int, trie: Table) -> tuple[int, int]:
    end = _domain_end(text, at + 1, trie)
    if not end:
        return 0, 0
    start = _list_start(text, at, floor) if _byte(text, at - 1) == _CLOSE_BRACE else _mailbox_start(text, at, floor)
    return (start, end) if start < at and end - start <= _LONGEST_EMAIL else (0, 0)


@helper
def _dotted_quad(text: Bytes, at: int) -> tuple[int, int]:
    """Parse four dotted numbers up to 255 without leading zeros. Return the end and the value, or (0, 0)."""
    address = 0
    for part in range(4):
        start, number = at, 0
        while _class(text, at) & _DIGIT and number <= 255:
            number, at = number * 10 + _byte(text, at) - _ZERO, at + 1
        is_padded = at > start + 1 and _byte(text, start) == _ZERO
        if at == start or number > 255 or is_padded or (part < 3 and _byte(text, at) != DOT):
            return 0, 0
        address, at = address << 8 | number, at + 1
    return at - 1, address


@helper
def _ipv4(text: Bytes, dot: int, reserved: Table) -> tuple[int, int]:
    start = dot
    while _class(text, start - 1) & _DIGIT:
        start -= 1
    if start == dot or not _starts_word(text, start):
        return 0, 0
    end, address = _dotted_quad(text, start)
    follows_number = _byte(text, start - 1) == DOT and _class(text, start - 2) & _DIGIT
    continues = _class(text, end) & _WORD or (_byte(text, end) == DOT and _class(text, end + 1) & _DIGIT)
    return (start, end) if end and not follows_number and not continues and _is_public(address, reserved) else (0, 0)


@helper
def _group(text: Bytes, start: int) -> tuple[int, int]:
    """Parse a word of one to four hex digits. Return its end and its value, or (0, 0)."""
    at, value = start, 0
    while _class(text, at) & _HEX and at < start + 4:
        value, at = value << 4 | (_byte(text, at) & 15) + (0 if _class(text, at) & _DIGIT else 9), at + 1
    return (at, value) if at > start and not _class(text, at) & _WORD else (0, 0)


@helper
def _ipv6_end(text: Bytes, end: int) -> int:
    """Return the end of the IPv6 address whose first group ends at `end`, or 0."""
    groups, is_shortened = 1, False
    while groups + is_shortened < 8 and _byte(text, end) == COLON:
        start = end + 1
        if _byte(text, start) == COLON and not is_shortened:
            is_shortened = True
            start = end = end + 2
        quad_end, group_end = _dotted_quad(text, start)[0], _group(text, start)[0]
        if quad_end:
            groups, end = groups + 2, quad_end
            break
        if not group_end:
            break
        groups, end = groups + 1, group_end
    return end if (groups < 8 if is_shortened else groups == 8) and not _class(text, end) & _WORD else 0


@helper
def _ipv6(text: Bytes, colon: int, floor: int, reserved: Table) -> tuple[int, int]:
    """Return the span of the public IPv6 address with its first colon here, or (0, 0).

    Every public address starts with a group of four digits.
    """
    start = colon - 4
    first_end, first = _group(text, start)
    if start < floor or first_end != colon or not _starts_word(text, start):
        return 0, 0
    end = _ipv6_end(text, colon)
    return (start, end) if end and _is_public(first << 16 | _group(text, colon + 1)[1], reserved) else (0, 0)


@helper
def _next(text: Bytes, at: int, byte: int) -> int:
    """Return the offset of the next `byte`, or the end. Unsigned indexes let the compiler vectorize the inner loop."""
    while at + _STRIDE <= len(text):
        is_here = False
        for n in range(_STRIDE):
            is_here |= text[np.uint64(at + n)] == np.uint8(byte)
        if is_here:
            break
        at += _STRIDE
    while at < len(text) and text[np.uint64(at)] != byte:
        at += 1
    return at


@kernel
def find(data: Bytes, offsets: Offsets, number: int, resume: int, kind: int, table: Table, spans: Spans) -> int:
    """Fill `spans` with addresses, starting at offset `resume` of text `number`. Return how many rows were filled."""
    found = 0
    for n in range(number, len(offsets) - 1):
        text, floor = data[offsets[n] : offsets[n + 1]], max(resume - offsets[n], 0)
        at = _next(text, floor, kind)
        while at < len(text):
            if kind == EMAIL:
                start, end = _email(text, at, floor, table)
            else:
                start, end = _ipv4(text, at, table) if kind == IPV4 else _ipv6(text, at, floor, table)
            if end:
                spans[found, 0], spans[found, 1], spans[found, 2] = n, offsets[n] + start, offsets[n] + end
                found, floor = found + 1, end
                if found == len(spans):
                    return found
            at = _next(text, max(at + 1, end), kind)
    return found


@helper
def _copy(source: Bytes, target: Bytes, at: int) -> int:
    """Copy `source` into `target` at `at`, and return the end. A slice assignment would take seconds to compile."""
    part = target[at : at + len(source)]
    for n in range(len(source)):
        part[n] = source[n]
    return at + len(source)


@kernel
def surround(data: Bytes, offsets: Offsets, spans: Spans, out: Bytes, out_offsets: Offsets) -> None:
    """Write each span between OPEN and CLOSE, with the text before and after it."""
    for row in range(len(spans)):
        n, start, end = spans[row, 0], spans[row, 1], spans[row, 2]
        opening = _copy(data[max(start - BEFORE, offsets[n]) : start], out, out_offsets[row])
        closing = _copy(data[start:end], out, opening + 1)
        out[opening], out[closing] = OPEN, CLOSE
        out_offsets[row + 1] = _copy(data[end : min(end + AFTER, offsets[n + 1])], out, closing + 1)


@kernel
def replace(data: Bytes, offsets: Offsets, spans: Spans, stand_in: Bytes, out: Bytes, out_offsets: Offsets) -> None:
    row = 0
    for n in range(len(offsets) - 1):
        at, written = offsets[n], out_offsets[n]
        while row < len(spans) and spans[row, 0] == n:
            written = _copy(stand_in, out, _copy(data[at : spans[row, 1]], out, written))
            at, row = spans[row, 2], row + 1
        out_offsets[n + 1] = _copy(data[at : offsets[n + 1]], out, written)


_BATCH = 1 << 14

# We keep our own table, because `is_global` varies with Python's version. For IPv6, only the first 32 bits count.
_RESERVED_IPV4 = """
    0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24
    192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3
"""
_RESERVED_IPV6 = "::/3 2000::/16 2001:2::/32 2001:10::/28 2001:20::/28 2001:db8::/32 3fff::/20 4000::/2 8000::/1"

# These patterns use RE2's syntax and ignore case. « and » stand for the two ends of the address.
_NO_EMAIL = (
    r"://[^\s/]*:«|(ssh|ftp|https?|smtp|git|svn|sql|db)://«",  # a login in a URL
    r"«git@|»:([~/]|[\w.-]+/[^/])",  # git@github.com:org/repo, root@host.com:/srv
    r"[$@]«|%«[sd]@",  # $user@host.com, @user@mastodon.social, %s@host.com
    r"«[\w.]*-[\w.-]*@(openssh\.com|libssh\.org)»",  # the names of SSH's algorithms
    r"@(self|this)\.|@(np|torch|tf)\.[\w.]*»[\w.(\[]|\.(data|dot|prod)»",  # x@self.fc.to, x@w.data
    r"«\w\w?@\w\w?(\.\w+)*(»[\w(\[]|\.mt»)|\.to»\(|»(\(\)|_[a-z])",  # q@k.mT, x@weights.to(device)
    r"@\d(\.\d+)?x\.|@v?\d+\.\d+\.|\.(zip|mov|java|target)»|@[\w-]+\.py»",  # files, such as icon@2x.ai
)
_VERSION_WORD = (
    r"version|\bver|(^|[\s(,])v|\brev|revision|release|\bbuild|kernel|firmware|\boid|section|\bsec\.|clause|chapter"
)
_NO_IPV4 = (
    rf"({_VERSION_WORD})[sd]?_*(name|number|string)?(\.|\W{{0,2}} (is|was|to|of|number|no\.))?[ \t\"'`*:=>(\[]*«",
    r"(?-i:\b[A-Z][A-Za-z]+)/«|\w(==|[<>~!]=)«|[~^]«|\xc2\xa7 ?«",  # Chrome/120.1.2.3, pkg==4.8.0.76, § 44.1.2.3
    r"»[-+~_.](rc|alpha|beta|dev|pre|post|final|release|snapshot|generic|tar|tgz|zip|jar|exe|whl|gem)(\b|\d)",
    r"(user.agent|mozilla/)[^\n]*[\s:\"'(][a-z][\w.-]*/«",  # in a user agent, a product may be in lower case
    r"(^|[\s\"'(])[a-z][\w-]*/«\d\.\d\.",  # so may a product whose version starts with single digits
    r"\.so\.«|»\.(so|dylib|dll)\b",  # libfoo.so.1.2.33.4
    r"»-\d+[a-z]|\.0\.0\.0»",  # x.0.0.0 is a version, or a network too large to point to anyone
)
_NAMED_IPV4 = (  # these override all other patterns
    r"(\b|_)(ip|ipv4|addr|address|host|src|dst)[=!/]=?«|\b(tcp|udp|dns)/«",
    r"(sp(e|\xc3\xa9)[cz]iaa?le?|specjalna)(:|%3a)[^\s/]+/«|\b(contributions|contribs)/«",  # a wiki's visitor
    r"\b(user|user[ _]talk):«",
)
# Most versions and numbered headings have only numbers under 32, but just one public address in 4,000 does. So these
# are masked only if the context shows that they are addresses.
_SMALL = r"«([12]?\d|3[01])(\.([12]?\d|3[01])){3}»"
# The same goes for the common object identifiers that have four numbers: X.500's, and those of Edwards curves.
_OID = r"«(2\.5\.(4|6|13|18|21|29)\.\d+|1\.3\.101\.11\d)»"
_NETWORK_WORD = (
    r"ips?|ipv4|inet|addr|address(es)?|hosts?|hostname|(name)?servers?|dns|resolver|gateway|proxy|client|peer"
    r"|ping|ssh|curl|telnet|traceroute|connect(ed|ion)?|login|request|traffic|blocked|banned"
)
_SIGNS_OF_IPV4 = (
    rf"(\b|_)({_NETWORK_WORD})([^\sa-z]\S*)?( +\S+){{0,4}} *«|\bat «|://«|(root|user|admin)@«",
    r"»(:\d{2,5}\b|/(8|16|24|32)\b| port\b| - - )",
    r"«(8\.8\.8\.8|8\.8\.4\.4|9\.9\.9\.9|4\.2\.2\.2|4\.4\.4\.4|5\.6\.7\.8)»",  # well-known resolvers and placeholders
    r"[a-z:] «(1\.1\.1\.1|1\.2\.3\.4)»|«(1\.1\.1\.1|1\.2\.3\.4)»($|[^ .]|[ .]$| (?-i:[a-z]))",  # unless in a heading
)
_NO_IPV6 = (
    r"«\d{4}::\d*»",  # a[2048::2]
    r"(\b[0-9a-f]{1,4}|:):«|»:[0-9a-f]{1,4}:|»::",  # part of something longer, such as a key's fingerprint
)


def _matches(contexts: pa.Array, *patterns: str) -> Mask:
    pattern = "|".join(patterns).replace("«", rf"\x{OPEN:x}").replace("»", rf"\x{CLOSE:x}")
    return as_mask(pc.match_substring_regex(contexts, pattern, ignore_case=True))


def _look_alikes(kind: int, contexts: pa.Array) -> Mask:
    if kind != IPV4:
        return _matches(contexts, *(_NO_EMAIL if kind == EMAIL else _NO_IPV6))
    is_doubtful = _matches(contexts, _SMALL, _OID) & ~_matches(contexts, *_SIGNS_OF_IPV4)
    return (is_doubtful | _matches(contexts, *_NO_IPV4)) & ~_matches(contexts, *_NAMED_IPV4)


def _ranges(networks: str) -> Table:
    ends = [(network[0].packed, network[-1].packed) for network in map(ip_network, networks.split())]
    return np.array([[int.from_bytes(end[:4]) for end in pair] for pair in ends], np.uint32)


@cache
def _top_level_domains() -> Table:
    """trie[node, byte] is the next node. Node 0 is a dead end and 1 the root. Column 0 says that a name is whole."""
    lines = (files(__package__) / "top_level_domains.txt").read_text("utf-8").splitlines()
    names = [name.encode() for line in lines if not line.startswith("#") for name in line.split()]
    prefixes = sorted({name[:length] for name in names for length in range(len(name) + 1)})
    nodes = {prefix: node for node, prefix in enumerate(prefixes, start=1)}
    trie = np.zeros((len(nodes) + 1, 256), np.uint32)
    for prefix in prefixes[1:]:
        trie[nodes[prefix[:-1]], prefix[-1]] = trie[nodes[prefix[:-1]], prefix.upper()[-1]] = nodes[prefix]
    trie[[nodes[name] for name in names], 0] = 1
    return trie


@dataclass(frozen=True)
class Masker:
    """Replaces the addresses of one kind."""

    kind: int
    table: Table
    stand_in: bytes

    @classmethod
    def of(cls, kind: str, stand_in: str) -> "Masker":
        if kind == "email":
            return cls(EMAIL, _top_level_domains(), stand_in.encode())
        if kind == "ipv4":
            return cls(IPV4, _ranges(_RESERVED_IPV4), stand_in.encode())
        return cls(IPV6, _ranges(_RESERVED_IPV6), stand_in.encode())

    def mask(self, texts: pa.Array) -> tuple[pa.Array, int]:
        """Return the masked texts, and how many addresses were replaced."""
        data, offsets = utf8_of(texts)
        spans = np.concatenate([np.empty((0, 3), np.int64), *self._addresses(data, offsets)])
        if not len(spans):
            return texts, 0
        size = offsets[-1] - offsets[0] + len(spans) * len(self.stand_in) - _size(spans)
        out, out_offsets = np.empty(size, np.uint8), np.zeros(len(offsets), np.int64)
        replace(data, offsets, spans, np.frombuffer(self.stand_in, np.uint8), out, out_offsets)
        return from_utf8(out, out_offsets), len(spans)

    def _addresses(self, data: Bytes, offsets: Offsets) -> Iterator[Spans]:
        """Yield the spans to mask. They come in batches, because an address's context is many times its size."""
        spans, number, resume = np.empty((_BATCH, 3), np.int64), 0, 0
        masked = bytes([OPEN, *self.stand_in, CLOSE])
        while found := find(data, offsets, number, resume, self.kind, self.table, spans):
            contexts = _contexts(data, offsets, spans[:found])
            yield spans[:found][~_look_alikes(self.kind, contexts) & ~as_mask(pc.match_substring(contexts, masked))]
            if found < _BATCH:
                return
            number, _, resume = spans[-1].tolist()


def _size(spans: Spans) -> int:
    return int(spans[:, 2].sum() - spans[:, 1].sum())


def _contexts(data: Bytes, offsets: Offsets, spans: Spans) -> pa.Array:
    out = np.empty(_size(spans) + len(spans) * (BEFORE + 2 + AFTER), np.uint8)
    out_offsets = np.zeros(len(spans) + 1, np.int64)
    surround(data, offsets, spans, out, out_offsets)
    return pa.Array.from_buffers(pa.large_binary(), len(spans), [None, pa.py_buffer(out_offsets), pa.py_buffer(out)])
