"""Which addresses are masked: public ones, unless what surrounds them shows that they are something else."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from ipaddress import ip_network

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.blocks import Mask
from beam_tok.curation import address_kernels as kernels
from beam_tok.curation.address_kernels import Spans, Table
from beam_tok.curation.columns import Bytes, Offsets, as_mask, from_utf8, utf8_of

_BATCH = 1 << 14

# A table of our own, since `is_global` varies with Python's version. For IPv6, only the first 32 bits count.
_RESERVED_IPV4 = """
    0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24
    192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3
"""
_RESERVED_IPV6 = "::/3 2000::/16 2001:2::/32 2001:10::/28 2001:20::/28 2001:db8::/32 3fff::/20 4000::/2 8000::/1"

# The patterns are RE2's, and ignore case. « and » stand for the two ends of the address.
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
    r"(^|[\s\"'(])[a-z][\w-]*/«\d\.\d\.",  # and so may one whose version starts small
    r"\.so\.«|»\.(so|dylib|dll)\b",  # libfoo.so.1.2.33.4
    r"»-\d+[a-z]|\.0\.0\.0»",  # x.0.0.0 is a version, or a network too large to point to anyone
)
_NAMED_IPV4 = (  # these outweigh all the rest
    r"(\b|_)(ip|ipv4|addr|address|host|src|dst)[=!/]=?«|\b(tcp|udp|dns)/«",
    r"(sp(e|\xc3\xa9)[cz]iaa?le?|specjalna)(:|%3a)[^\s/]+/«|\b(contributions|contribs)/«",  # a wiki's visitor
    r"\b(user|user[ _]talk):«",
)
# One public address in 4,000 has only numbers under 32, as most versions and numbered headings do.
# Those are masked only with a sign that they are addresses.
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
    pattern = "|".join(patterns).replace("«", rf"\x{kernels.OPEN:x}").replace("»", rf"\x{kernels.CLOSE:x}")
    return as_mask(pc.match_substring_regex(contexts, pattern, ignore_case=True))


def _look_alikes(kind: int, contexts: pa.Array) -> Mask:
    if kind != kernels.IPV4:
        return _matches(contexts, *(_NO_EMAIL if kind == kernels.EMAIL else _NO_IPV6))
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
            return cls(kernels.EMAIL, _top_level_domains(), stand_in.encode())
        if kind == "ipv4":
            return cls(kernels.IPV4, _ranges(_RESERVED_IPV4), stand_in.encode())
        return cls(kernels.IPV6, _ranges(_RESERVED_IPV6), stand_in.encode())

    def mask(self, texts: pa.Array) -> tuple[pa.Array, int]:
        """The new texts, and how many addresses were replaced."""
        data, offsets = utf8_of(texts)
        spans = np.concatenate([np.empty((0, 3), np.int64), *self._addresses(data, offsets)])
        if not len(spans):
            return texts, 0
        size = offsets[-1] - offsets[0] + len(spans) * len(self.stand_in) - _size(spans)
        out, out_offsets = np.empty(size, np.uint8), np.zeros(len(offsets), np.int64)
        kernels.replace(data, offsets, spans, np.frombuffer(self.stand_in, np.uint8), out, out_offsets)
        return from_utf8(out, out_offsets), len(spans)

    def _addresses(self, data: Bytes, offsets: Offsets) -> Iterator[Spans]:
        """In batches, since an address's context is many times its size."""
        spans, number, resume = np.empty((_BATCH, 3), np.int64), 0, 0
        masked = bytes([kernels.OPEN, *self.stand_in, kernels.CLOSE])
        while found := kernels.find(data, offsets, number, resume, self.kind, self.table, spans):
            contexts = _contexts(data, offsets, spans[:found])
            yield spans[:found][~_look_alikes(self.kind, contexts) & ~as_mask(pc.match_substring(contexts, masked))]
            if found < _BATCH:
                return
            number, _, resume = spans[-1].tolist()


def _size(spans: Spans) -> int:
    return int(spans[:, 2].sum() - spans[:, 1].sum())


def _contexts(data: Bytes, offsets: Offsets, spans: Spans) -> pa.Array:
    out = np.empty(_size(spans) + len(spans) * (kernels.BEFORE + 2 + kernels.AFTER), np.uint8)
    out_offsets = np.zeros(len(spans) + 1, np.int64)
    kernels.surround(data, offsets, spans, out, out_offsets)
    return pa.Array.from_buffers(pa.large_binary(), len(spans), [None, pa.py_buffer(out_offsets), pa.py_buffer(out)])
