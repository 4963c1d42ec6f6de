import random
from ipaddress import IPv4Address, IPv6Address

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from beam_tok.curation.steps.pii import Pii
from beam_tok.errors import ConfigError

MARKS = {"email_stand_in": "<E>", "ipv4_stand_in": "<4>", "ipv6_stand_in": "<6>"}


def table(texts):
    return pa.table({"text": pa.array(texts, pa.large_string())})


def masked(texts, **settings):
    outcome = Pii(**settings).load({})(table(texts))
    if outcome.text is None:
        return texts
    outcome.text.validate(full=True)
    return outcome.text.to_pylist()


MASKED = {
    "ann@mail.org": "<E>",
    "Write to Ann.Lee+news@Mail.Firm.co.uk.": "Write to <E>.",
    "ANN@FIRM.COM, bo@example.com; cy@firm.photography": "<E>, <E>; <E>",
    "<ann@firm.de> (bo@firm.fr) 'cy@firm.it' b'di@firm.es'": "<<E>> (<E>) '<E>' b'<E>'",
    "[mail](mailto:ann@firm.com?subject=hi)": "[mail](mailto:<E>?subject=hi)",
    "https://firm.com/leave?who=ann@firm.com&x=1": "https://firm.com/leave?who=<E>&x=1",
    "sean.o'brien@firm.ie": "<E>",
    "josé@bücher.de иван@почта.рф a@firm.xn--p1ai": "<E> <E> <E>",
    "请联系ann@firm.cn谢谢": "请联系<E>谢谢",
    "«ann@firm.fr» “bo@firm.com”": "«<E>» “<E>”",
    "see...ann@firm.com--she knows": "see...<E>--she knows",
    "ann@firm.com.Next week": "<E>.Next week",
    "ann@firm.comPhone: 5": "<E>Phone: 5",
    "ann@cs.co-op.net ann@Mail.Firm.Com 12345@163.com": "<E> <E> <E>",
    "ann@firm.com:hunter2": "<E>:hunter2",
    r'"To:\nann@firm.com\n52.1.2.3"': r'"To:\n<E>\n<4>"',
    "{a,b}@cs.stanford.edu": "<E>",
    "By {ann.lee, bo_2,\n josé}@firm.edu and {cy|di}@firm.de.": "By <E> and <E>.",
    r"\texttt{\{ann,bo\}@firm.edu} {cy@firm.de}": r"\texttt{<E>} {<E>}",
    "[[Special:Contributions/93.184.216.34|talk]]": "[[Special:Contributions/<4>|talk]]",
    "/wiki/Special:Block/5.15.0.1 Spezial:Beiträge/5.15.0.1": "/wiki/Special:Block/<4> Spezial:Beiträge/<4>",
    "Spécial:Journal/52.1.2.3, User talk:5.15.0.1": "Spécial:Journal/<4>, User talk:<4>",
    "logs/52.1.2.3 tcp/5.9.33.4 firm.com/5.9.33.4": "logs/<4> tcp/<4> firm.com/<4>",
    "the client 2.5.29.37": "the client <4>",
    "2.5.4.35:443 2.5.77.35": "<4>:443 <4>",
    "8.8.8.8": "<4>",
    "It came from 93.184.216.34.": "It came from <4>.",
    "http://52.1.2.3:8080/a, root@52.1.2.3, 52.1.2.0/24": "http://<4>:8080/a, root@<4>, <4>/24",
    "52.1.2.3-52.1.2.99": "<4>-<4>",
    "curl -v 52.1.2.3": "curl -v <4>",
    "ip.addr==52.1.2.3": "ip.addr==<4>",
    "The record was updated to 52.1.2.3": "The record was updated to <4>",
    "the server is 5.15.0.1": "the server is <4>",
    "5.15.0.1:443": "<4>:443",
    "Try 1.1.1.1 or 1.2.3.4.": "Try <4> or <4>.",
    "172.15.255.255 172.32.0.1 100.128.0.1 223.255.255.255": "<4> <4> <4> <4>",
    "地址是52.1.2.3。": "地址是<4>。",
    "::ffff:52.1.2.3": "::ffff:<4>",
    "2606:4700:4700::1111": "<6>",
    "At 2A00:1450:4001:081B:0000:0000:0000:200E.": "At <6>.",
    "http://[2001:4860:4860::8888]:80/": "http://[<6>]:80/",
    "IPv6:2a02:6b8::2:242: refused": "IPv6:<6>: refused",
    "2a02:6b8::/32 2a02:6b8::52.1.2.3": "<6>/32 <6>",
}
KEPT = [
    *("version 5.15.0.1", "Linux 5.15.0.1", "v52.1.2.3", "Version: 52.1.2.3", '__version__ = "52.1.2.3"'),
    *('"version": "1.2.3.4"', 'AssemblyVersion("1.2.3.4")', "<version>52.1.2.3</version>", "server version 5.15.0.1"),
    *("opencv==4.8.0.76", "Chrome/120.0.6.109", "tool-52.1.2.3.tar.gz", "52.1.2.3-1ubuntu2", "Edge 120.0.0.0"),
    *("Upgrade from 2.7.18.1 to 3.1.0.2", "Section 44.1.2.3", "1.1.1.1 Scope", "3.2.1.4. Results", "pkg@1.2.3.5"),
    *("1234.5.6.7890", "1.3.6.1.4.1.311", "52.1.2.256", "52.01.2.3", "52.1.2", "1.052.100.200", "52.1.2.3a"),
    *("10.1.2.3", "127.0.0.1", "192.168.1.1", "172.16.0.1", "172.31.255.255", "169.254.1.1", "100.64.0.1", "0.0.0.0"),
    *("192.0.2.7", "198.51.100.7", "203.0.113.7", "198.18.0.1", "224.0.0.251", "255.255.255.0"),
    *("::1", "::", "fe80::1", "fd00:2001:4860::1", "fe80::2001:4860:0:1", "ff02::1", "2001:db8::7", "2001:0DB8:1::"),
    *("3fff:1::1", "std::vector", "a[1::2]", "a[2048::2]", "dead::beef", "Face::add()", "2a02:6b8::xyz"),
    *("00:1A:2B:3C:4D:5E", "12:30:45", "2024:01:02 10:11:12", "2a02:6b8:1:2:3:4:5", ":".join(["2a02"] * 16)),
    *("@decorator", "@app.post('/')", "+@pytest.mark.dev", "a@b", "a @ b.to", "x@w.T", "q@k.mT", "x@self.net"),
    *("x@weights.to(device)", "a@b.dot(c)", "x@layer.weight", "x@w.data", "A@np.linalg.inv(B)", "a@b.toArray()"),
    *("pkg@1.2.3", "pkg@latest", "@types/node@20.1.0", "icon@2x.png", "icon@2x.ai", "getty@tty1.service"),
    *("git@github.com:org/repo", "ssh -T git@github.com", "scp a root@firm.com:/srv", "user@localhost"),
    *(
        "postgres://app:pw@db.firm.com/x",
        '"%s@firm.com"',
        "$USER@firm.com",
        "aes128-gcm@openssh.com",
        "@ann@firm.social",
    ),
    *("product/1.2.33.4", "User-Agent:Product/52.2.33.4", "Mozilla/5.0 (X11) product/52.2.33.4"),
    *("libfoo.so.1.2.33.4", "/usr/lib/libfoo.so.52.2.33.4", "libfoo.1.2.33.4.dylib"),
    *("2.5.29.37", "userPassword (2.5.4.35)", "Ed25519 is 1.3.101.112"),
    *('f"{user}@firm.com"', "{{ user }}@firm.com", "{first}.{last}@firm.com", "{a or b}@firm.com", "a,b}@firm.com"),
    *("$Id: a.c,v 1.1.1.1 2002", "BCM Peripherals, sec. 44.2.1.1", ""),
]


@pytest.mark.parametrize("text", MASKED)
def test_addresses_are_masked(text):
    assert masked([text], **MARKS) == [MASKED[text]]


@pytest.mark.parametrize("text", KEPT)
def test_look_alikes_and_reserved_addresses_stay(text):
    assert masked([text]) == [text]


def test_random_public_addresses_are_masked_in_every_notation():
    rng = random.Random(0)
    fours = [IPv4Address(rng.randrange(32 << 24, 100 << 24)) for _ in range(500)]
    groups = [[rng.choice([0, rng.getrandbits(16)]) for _ in range(6)] for _ in range(500)]
    sixes = [IPv6Address("2a02:6b8:" + ":".join(f"{group:x}" for group in own)) for own in groups]
    texts = [f"({a}, {b}, {b.exploded.upper()})" for a, b in zip(fours, sixes, strict=True)]
    assert set(masked(texts, **MARKS)) == {"(<4>, <6>, <6>)"}


def test_each_kind_is_counted_and_gets_a_reserved_stand_in():
    outcome = Pii().load({})(table(["a@firm.com b@firm.com 52.1.2.3", "none", "2a02:6b8::1 c@firm.com"]))
    assert outcome.text.to_pylist() == [
        "email@example.com email@example.com 192.0.2.1",
        "none",
        "2001:db8::1 email@example.com",
    ]
    assert outcome.counts == {"email": 3, "ipv4": 1, "ipv6": 1}
    assert not outcome.drops


@pytest.mark.parametrize("settings", [{}, MARKS, {"email_stand_in": "no@firm.org", "ipv4_stand_in": "52.9.9.9"}])
def test_masked_text_has_nothing_left_to_mask(settings):
    outcome = Pii(**settings).load({})(table(masked(list(MASKED), **settings)))
    assert outcome.text is None
    assert outcome.counts == {"email": 0, "ipv4": 0, "ipv6": 0}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("email", "a@firm.com <4> <6>"), ("ipv4", "<E> 52.1.2.3 <6>"), ("ipv6", "<E> <4> 2a02:6b8::1")],
)
def test_a_kind_can_be_turned_off(kind, expected):
    assert masked(["a@firm.com 52.1.2.3 2a02:6b8::1"], **MARKS, **{kind: False}) == [expected]


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ValidationError, match="all off"):
        Pii(email=False, ipv4=False, ipv6=False)
    with pytest.raises(ConfigError, match="would mask its own email_stand_in"):
        Pii(email_stand_in="a@firm.com or b@firm.com").pack_files(None)
    assert Pii(**MARKS).pack_files(None) == {}


def test_a_document_is_judged_alone_also_in_a_slice():
    texts = ["x@firm.com", "ann@", "firm.com", "version", " 52.1.2.3", "52.1.", "2.3", "", "y@firm.com"]
    outcome = Pii(**MARKS).load({})(table(texts).slice(1, 7))
    assert outcome.text.to_pylist() == ["ann@", "firm.com", "version", " <4>", "52.1.", "2.3", ""]


def test_more_addresses_than_a_batch_holds():
    line = "a@firm.com 52.1.2.3 git@firm.com 2a02:6b8::1\n"
    texts = [line * 2**14, "", line * 20_000, *[line] * 20_000]
    assert masked(texts, **MARKS) == [text.replace(line, "<E> <4> git@firm.com <6>\n") for text in texts]


@pytest.mark.parametrize("unit", ["a", "@", "1.", ":", "1", "a@", "a.", "2a02:", "a\n", "a@a.", "a,}@a.de "])
def test_a_long_run_is_left_as_it_is(unit):
    texts = [unit * 1_000_000 + "@", "a@" + unit * 1_000_000]
    assert masked(texts) == texts


PIECES = ["@", ".", ":", "::", "a", "com", "52", "1", "2a02", " ", "\\n", "o'", "-", "é", "中", "52.1.2.3", "a@b.org"]
PIECES += ["{", "a,b", "}@b.org", "\\"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8"), max_size=20).map("".join)


@given(st.lists(TEXTS, min_size=1, max_size=4))
def test_any_text_gives_valid_text_whatever_its_neighbours(texts):
    assert masked(texts) == [masked([text])[0] for text in texts]
