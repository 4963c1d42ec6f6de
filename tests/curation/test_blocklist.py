import random

import pyarrow as pa
import pytest
from pydantic import ValidationError

from beam_tok.curation.step import field_column
from beam_tok.curation.steps import blocklist
from beam_tok.curation.steps.blocklist import Blocklist
from beam_tok.errors import ConfigError
from tests.curation.launching import LocalLaunch, loaded, reasons_of, table_of


@pytest.fixture
def step(tmp_path):
    def with_list(kind, content, **settings):
        path = tmp_path / "list.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Blocklist(**{kind: path}, **settings)

    return with_list


@pytest.fixture
def judge(step, tmp_path):
    def outcome(kind, content, values):
        column = field_column("url") if kind != "values" else "id"
        return loaded(step(kind, content), tmp_path)(table_of({column: values}))

    return outcome


@pytest.fixture
def dropped(judge):
    def among(kind, content, values):
        return [value for value, reason in zip(values, reasons_of(judge(kind, content, values)), strict=True) if reason]

    return among


@pytest.fixture
def packed(step):
    return lambda kind, content: step(kind, content).pack_files(LocalLaunch())


def test_a_domain_is_blocked_with_its_subdomains_however_the_url_is_written(dropped):
    blocked = [
        "https://bad.example",
        "http://a.b.bad.example/page?x=1#top",
        "HTTPS://WWW.BAD.Example./",
        "bad.example",
        "bad.example/a?next=http://good.example/",
        "bad.example:8080/a",
        "//bad.example/a",
        "http:/bad.example",
        "ftp://user:p@ss@bad.example:21/",
        "https://good.example@bad.example/",
        "https://bad.example?mail=a@good.example",
        "https://bad.example\\a@good.example",
        " <https://bad.example>\n",
        "https://b%61d.example/",
        "https://ＢＡＤ。example/",
        "https://\ufffd.bad.example/",
        f"https://{'a.' * 5000}bad.example/",
    ]
    spared = [
        "https://notbad.example/",
        "https://example/",
        "https://bad.example.org/",
        "https://good.example/bad.example",
        "https://good.example/?u=https://bad.example",
        "good.example/a@bad.example",
        "https://bad.example@good.example/",
        "https://bad.example:x@good.example/",
        "https://[broken/",
        "." * 1000,
    ]
    assert dropped("domains", "bad.example", spared + blocked) == blocked


def test_a_subdomain_leaves_its_parent_and_a_top_level_domain_takes_all(dropped):
    urls = ["a.example", "www.a.example", "x.test", "test.example"]
    assert dropped("domains", "www.a.example\n.test", urls) == ["www.a.example", "x.test"]


def test_addresses_match_whole(dropped):
    blocked = ["http://192.0.2.1:80/", "http://[2001:DB8:0::1]:80/a", "http://[2001:db8::2]"]
    spared = ["http://192.0.2.10/", "http://[2001:db8::3]/"]
    assert dropped("domains", "192.0.2.1\n2001:db8::1\n[2001:db8::2]", blocked + spared) == blocked


@pytest.mark.parametrize(
    "entry", ["faß.bücher.example", "xn--fa-hia.XN--bcher-kva.example", "Faß.BU\u0308CHER.example"]
)
def test_an_international_name_matches_its_punycode(dropped, entry):
    blocked = ["http://faß.BÜCHER.example/", "http://www.xn--fa-hia.xn--bcher-kva.example/"]
    assert dropped("domains", entry, [*blocked, "http://fass.bücher.example/"]) == blocked


@pytest.mark.parametrize(
    "content",
    [
        "b.example\na.example\nb.example",
        "\ufeffa.example\r\n\r\n \t\r\n\ufeffb.example\r\n",
        "a.example\rb.example\r",
        "# a list\n  A.Example  # why\nb.example#too\n#c.example\n",
        "*.a.example.\n.b.example\n",
        "https://a.example/\nhttp://user@b.example:80\n*://*.a.example/*",
        '"a.example"\n"b.example"\n',
        "0.0.0.0 a.example\n::1\tb.example # local\n",
        "127.0.0.1   a.example \t b.example\n",
    ],
)
def test_a_list_as_users_save_it_packs_like_the_clean_one(packed, content, caplog):
    assert packed("domains", content) == packed("domains", "a.example\nb.example\n")
    assert not caplog.text


def test_a_url_with_a_path_blocks_its_domain_with_a_warning(dropped, caplog):
    assert dropped("domains", "a.example\nhttps://b.example/page", ["b.example/other"]) == ["b.example/other"]
    assert "path in 1 line (first: line 2)" in caplog.text


@pytest.mark.parametrize("stray", ["10 top sites", "a.example,b.example", "ads.*.example", "*", "2.1", "a" * 300])
def test_a_line_without_a_domain_is_an_error_unless_it_is_a_rare_one(packed, stray, caplog):
    with pytest.raises(ConfigError, match=r"list.txt has no domain in 1 line \(first: line 3\)"):
        packed("domains", f"a.example\n\n{stray}\n")
    many = "".join(f"site{n}.example\n" for n in range(200))
    assert packed("domains", many + stray) == packed("domains", many)
    assert "no domain in 1 line (first: line 201)" in caplog.text


def test_values_match_exactly(judge, dropped):
    listed = ["Doc-1", "#2", "# 3", "a b # c", "é", "007", "https://a.example/x"]
    others = ["doc-1", "Doc-10", "Doc-1 ", "2", "a b", "e\u0301", "7", "https://a.example/x/", ""]
    assert dropped("values", "\ufeff" + "\r\n\r\n".join(listed), others + listed) == listed
    assert reasons_of(judge("values", "a", ["a", "b"])) == ["blocklist_value", None]


def test_a_value_matches_without_its_quotes_and_a_warc_id_with_its_brackets(dropped):
    listed = ["a", '"a"', 'b "c"', "d", "e", "<urn:uuid:1>", "urn:uuid:1"]
    assert dropped("values", """"a"\n"b ""c""\"\n'd'\n  "e",\nurn:uuid:1\n""\n""", [*listed, "", "c"]) == listed


@pytest.mark.parametrize(
    ("entry", "same", "others"),
    [
        (
            "https://a.example/Page",
            ["http://WWW.A.example:80/Page/", "a.example/Page#top", "<https://me@a.example:443/P%61ge>"],
            ["a.example/page", "a.example/Page/2", "a.example/Page?x", "b.a.example/Page", "a.example:81/Page", ""],
        ),
        ('"a.example/p/?q=é 1",', ["https://a.example/p?q=%C3%A9%201"], ["a.example/p", "a.example/p?q=e 1"]),
        ("bücher.example # the home page", ["https://xn--bcher-kva.example/"], ["bücher.example/x"]),
        ("http://[2001:db8::1]/%B1", ["https://[2001:DB8:0::1]:443/%b1"], ["http://[2001:db8::1]/%B2"]),
    ],
)
def test_a_url_matches_the_usual_spellings_of_its_page(dropped, entry, same, others):
    assert dropped("urls", f"# a notice\n\n{entry}\n", [*others, *same, None]) == same


@pytest.mark.parametrize(
    ("kind", "content", "unmatched"),
    [
        ("values", "# note\nhttp://b.a.example/x\n#1\n\nb.a.example/x", [(3, "#1"), (5, "b.a.example/x")]),
        ("urls", "#note\nb.a.example/x/\n a.example/x\n<>", [(3, "a.example/x"), (4, "<>")]),
        ("domains", "a.example\n0.0.0.0 b.a.example\n#c\nc.a.example\n*", [(4, "c.a.example"), (5, "*")]),
    ],
)
def test_the_lines_that_match_no_document_are_found(step, kind, content, unmatched):
    own, values = step(kind, content), pa.array(["http://b.a.example/x", ""], pa.large_string())
    found = own.matching(values, own.listed_hashes(content.encode()))
    assert list(own.lines_without(content.encode(), found)) == unmatched


def test_a_value_with_blanks_around_it_matches_with_and_without_them(dropped):
    assert dropped("values", "a \n\tb\n", ["a", "a ", "b", "\tb", " a"]) == ["a", "a ", "b", "\tb"]


@pytest.mark.parametrize("content", ["# none yet\n", '["a", "b"]', '{"id": "a"}\n{"id": "b"}\n'])
def test_a_list_without_a_bare_value_gets_a_warning(packed, content, caplog):
    packed("values", content)
    assert "list.txt starts with #, a quote or a bracket" in caplog.text


@pytest.mark.parametrize("kind", ["domains", "urls", "values"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "lists no"),
        ("\ufeff\r\n \n", "lists no"),
        ("a.example\n".encode("utf-16"), "is UTF-16"),
        ("a.example\n".encode("utf-16-be"), "is UTF-16"),
        ("a.example\r\nbücher.example".encode("cp1252"), "is not UTF-8 in line 2"),
        ("version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_an_unusable_list_is_refused(packed, kind, content, message):
    with pytest.raises(ConfigError, match=f"list.txt {message}"):
        packed(kind, content)


def test_a_list_of_domains_with_only_comments_is_empty(packed):
    with pytest.raises(ConfigError, match="lists no domains"):
        packed("domains", "# none yet\n")


@pytest.mark.parametrize("kind", ["domains", "values"])
def test_a_long_list_is_read_in_pieces(packed, dropped, kind, monkeypatch):
    names = [f"site{n}.example" for n in range(4000)]
    whole = packed(kind, "\n".join(names[::2]))
    monkeypatch.setattr(blocklist, "_PIECE", 1000)
    content = "\r\n".join(random.Random(0).sample(names[::2] * 2, 4000))
    assert packed(kind, content) == whole
    assert len(whole["hashes"]) == 8 * 2000
    assert dropped(kind, content, names) == names[::2]
    with pytest.raises(ConfigError, match="line 4001"):
        packed(kind, content.encode() + b"\n\xff")


def test_documents_without_a_value_stay_and_are_counted(judge):
    outcome = judge("domains", "a.example", [None, "", "/relative", "http://www.a.example/x"])
    assert reasons_of(outcome) == [None, None, None, "blocklist_domain"]
    assert (outcome.counts, outcome.details[3].as_py()) == ({"without_value": 3}, "www.a.example")
    assert judge("values", "a", [None, None]).counts == {"without_value": 2}


def test_every_column_but_the_id_is_read_from_the_records(step, tmp_path):
    assert step("values", "a").reads == {}
    assert step("domains", "a").reads == {"url": "string"}
    assert step("values", "a", column="meta.author").reads == {"meta.author": "string"}
    by_source = step("values", "books", column="source")
    table = pa.table({field_column("source"): pa.array(["web", "books"]).dictionary_encode()})
    assert (by_source.reads, by_source.needs_text) == ({"source": "string"}, False)
    assert reasons_of(loaded(by_source, tmp_path)(table)) == [None, "blocklist_value"]


@pytest.mark.parametrize("settings", [{"column": "url"}, {"domains": "a.txt", "values": "b.txt"}])
def test_it_takes_one_file(settings):
    with pytest.raises(ValidationError, match="one of domains, urls and values"):
        Blocklist(**settings)
