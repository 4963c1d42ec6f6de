"""The host of a URL, in one spelling: lower case, in punycode, and without outer dots."""

import contextlib
import ipaddress
import re
from collections.abc import Callable
from urllib.parse import unquote

import idna
import pyarrow as pa
import pyarrow.compute as pc

LONGEST_HOST = 253

_SCHEME = r"^(?:[a-z*][a-z0-9+-]*:[/\\]+|[/\\]{2})"
_FROM_PATH = r"(?s)[/\\?#].*"
_USER = r"(?s)^.*@"
_WITH_PORT = r"^(?:\[.*\]|[^:]*):[^:]*$"  # a bare IPv6 address has more colons
_AROUND_URL = " \t\r\n<>\"'"  # some WARC files put URLs in angle brackets
_DOTS = re.compile("[.\u3002\uff0e\uff61]")


def changed_where(strings: pa.Array, pattern: str, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Change only the strings that hold the pattern, since finding it is cheaper than any change."""
    found = pc.match_substring_regex(strings, pattern)
    return pc.replace_with_mask(strings, found, change(strings.filter(found))) if found.true_count else strings


def hosts_of(urls: pa.Array) -> pa.Array:
    """Takes large strings without nulls. A URL may lack its scheme, and one without a host gives an empty string."""
    hosts = pc.ascii_lower(pc.ascii_trim(urls, _AROUND_URL))
    hosts = changed_where(hosts, r"[/\\?#:@]", _bare_hosts)
    # What is left of an overlong host is still too long to match, but its parents can.
    hosts = pc.utf8_slice_codeunits(pc.ascii_trim(hosts, "."), -LONGEST_HOST - 1)
    return changed_where(hosts, r"[%:[:^ascii:]]", _respelled)


def parents_of(hosts: pa.Array) -> pa.Array:
    """Each host without its first label. It must have a second."""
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
    """As browsers map it. Python's own codec follows an older standard, which takes faß.de for fass.de."""
    try:
        mapped = idna.uts46_remap(label, std3_rules=False)
    except idna.IDNAError:
        return label
    return mapped if mapped.isascii() else "xn--" + mapped.encode("punycode").decode()
