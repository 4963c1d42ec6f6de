import base64
import gzip
import hashlib
import io
import itertools
import random
import struct
import zlib

import brotli
import pyarrow as pa
import pytest
from warcio import ArchiveIterator

from beam_tok.block import Span, Unit
from beam_tok.errors import ConfigError, InputError
from beam_tok.sources.streams import zstd
from tests.sources.crawls import conversion, crawl, page, record, response
from tests.sources.reading import jsonl, plan, put, read, tar

RUSSIAN = "Гавань отстроили заново после шторма, и весной лодки вернулись домой."


def drops(found):
    return {name.removeprefix("dropped_"): n for name, n in found.counts.items() if name.startswith("dropped_")}


def extractor(path, **settings):
    return plan(path, **settings).plan.config.sources[0].extract


@pytest.mark.parametrize("name", ["a.warc", "A.WARC.GZ", "a.warc.zst"])
def test_a_page_is_a_document_with_its_url_and_date(tmp_path, name):
    pack = {"warc": bytes, "GZ": gzip.compress, "zst": lambda data: pa.compress(data, "zstd", asbytes=True)}
    content = pack[name.rpartition(".")[2]](crawl(["one", "two"]))
    found = read(put(tmp_path / name, content), keep_columns=["url", "date"])
    assert [(row["id"], row["url"], row["date"], row["text"]) for row in found.rows] == [
        (f"<urn:uuid:{n}>", f"https://site.example/{n}", "2024-05-06T07:08:09Z", page(text))
        for n, text in enumerate(["one", "two"])
    ]


def test_what_is_no_page_is_counted_and_is_no_bad_record(tmp_path):
    others = [record(type, "x") for type in ("metadata", "revisit", "continuation", "novel")] + [
        conversion("text"),
        response(status=301),
        response(status=404),
        response(status=206),
        response(b"%PDF", content_type="application/pdf"),
        response(b"%PDF", extra="WARC-Identified-Payload-Type: application/pdf\r\n"),
        response(bytes(range(256))),
        record("response", "site.example. 1 IN A 192.0.2.1", content_type="text/dns"),
        record("response", "no status line"),
        response(b"\x1f\x8b is not gzip", headers="Content-Encoding: gzip\r\n"),
    ]
    pages = [record("resource", page(), content_type="text/html"), response(extra="WARC-Truncated: length\r\n")]
    found = read(put(tmp_path / "a.warc", b"".join(others + pages)), keep_columns="truncated")
    assert (found.column("truncated"), found.bad_records, found.counts["documents_read"]) == ([False, True], [], 16)
    once = ["warc_metadata", "warc_revisit", "warc_continuation", "warc_other", "warc_conversion", "http_redirect"]
    assert drops(found) == dict.fromkeys(once, 1) | {"http_failed": 2, "not_html": 4, "http_unreadable": 2}


def test_transfer_and_content_encodings_are_undone(tmp_path):
    body, packed = page().encode(), gzip.compress(page().encode())
    bodies = {
        "Content-Encoding: gzip": packed,
        "Content-Encoding: X-Gzip": packed,
        "Content-Encoding: deflate": zlib.compress(body),
        "Content-Encoding: br": brotli.compress(body),
        "Content-Encoding: zstd": pa.compress(body, "zstd", asbytes=True),
        "Content-Encoding: gzip\r\nTransfer-Encoding: chunked": b"%x\r\n%s\r\n0\r\n\r\n" % (len(packed), packed),
        "Transfer-Encoding: chunked\r\nContent-Encoding: gzip": body,  # the crawler has undone them
        "Content-Encoding: UTF-8": body,
    }
    content = b"".join(response(stored, headers=f"{header}\r\n") for header, stored in bodies.items())
    assert read(put(tmp_path / "a.warc", content)).texts == [page()] * len(bodies)


LONG = page(" ".join(f"Sentence {n * 7919 % 10007}." for n in range(20_000))).encode()
GZIP, CHUNKED = "Content-Encoding: gzip\r\n", "Transfer-Encoding: chunked\r\n"


def chunks(body, line=b"%x\r\n"):
    pieces = (body[at : at + 4000] for at in range(0, len(body), 4000))
    return b"".join(line % len(piece) + piece + b"\r\n" for piece in pieces) + b"0\r\n\r\n"


@pytest.mark.parametrize(
    ("body", "headers", "truncated"),
    [
        (chunks(LONG, b"%X ;name=value\r\n"), CHUNKED, False),
        (chunks(LONG)[:60_000], CHUNKED, True),
        (chunks(LONG)[:4007], CHUNKED, True),
        (chunks(LONG)[:4007] + LONG[4000:], CHUNKED, False),
        (chunks(gzip.compress(LONG))[:30_000], CHUNKED + GZIP, True),
        (chunks(LONG), CHUNKED + GZIP, False),
        (gzip.compress(LONG), CHUNKED + GZIP, False),
        (gzip.compress(LONG)[:30_000], GZIP, True),
        (gzip.compress(LONG) + b"\r\n", GZIP, False),
        (gzip.compress(LONG) + b"<!-- cached -->", GZIP, False),
        (zlib.compress(LONG, wbits=-15), "Content-Encoding: deflate\r\n", False),
        (zlib.compress(LONG, 0, wbits=-15), "Content-Encoding: deflate\r\n", False),
        (zlib.compress(LONG) + b"\n", "Content-Encoding: deflate\r\n", False),
        (b"Notice: undefined index\n" + LONG, CHUNKED + GZIP, False),
        (b"\x01Notice\n" + LONG, GZIP, False),
        (b"Short text", GZIP, False),
        (b"Notice\n" + LONG, CHUNKED, False),
    ],
    ids=range(17),
)
def test_a_body_is_read_as_warcio_reads_it(tmp_path, body, headers, truncated):
    content = response(body, headers=headers)
    expected = next(ArchiveIterator(io.BytesIO(content))).content_stream().read()
    (row,) = read(put(tmp_path / "a.warc", content), keep_columns="truncated").rows
    assert expected and (row["text"].encode(), row["truncated"]) == (expected, truncated)


@pytest.mark.parametrize("body", [b"<p>A short page", LONG], ids=["short", "long"])
@pytest.mark.parametrize(("name", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_body_with_a_wrong_checksum_is_kept_and_marked(tmp_path, name, pack, body):
    content = response(pack(body)[:-4] + bytes(4), headers=f"Content-Encoding: {name}\r\n")
    (row,) = read(put(tmp_path / "a.warc", content), keep_columns="truncated").rows
    assert (row["text"].encode(), row["truncated"]) == (body, True)


@pytest.mark.parametrize(
    ("name", "pack"), [("br", lambda body: brotli.compress(body, quality=4)), ("zstd", zstd().compress)]
)
def test_brotli_and_zstd_bodies_may_be_cut_or_followed_by_a_line_end(tmp_path, name, pack):
    bodies = [pack(LONG) + b"\r\n", pack(LONG)[:-100], b"Notice\n" + LONG]
    content = b"".join(response(body, headers=f"Content-Encoding: {name}\r\n") for body in bodies)
    whole, cut, plain = (text.encode() for text in read(put(tmp_path / "a.warc", content)).texts)
    assert (whole, plain) == (LONG, bodies[2]) and LONG.startswith(cut) and len(cut) > len(LONG) / 3


@pytest.mark.parametrize(
    "start",
    [
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\nHTTP/1.1 200 OK",
        "HTTP/2 200",
        "http/1.0  200  OK",
        "\r\nHTTP/1.1 200OK",
    ],
)
def test_the_final_status_line_counts_however_it_is_written(tmp_path, start):
    content = record("response", f"{start}\r\nContent-Type: text/html\r\n\r\n{page()}")
    assert read(put(tmp_path / "a.warc", content)).texts == [page()]


def test_an_empty_chunked_body_has_no_text(tmp_path):
    assert "".join(read(put(tmp_path / "a.warc", response(chunks(b""), headers=CHUNKED))).texts) == ""


def test_no_header_of_a_page_stops_the_run(tmp_path):
    rng = random.Random(0)
    words = [b"text/html", b"; charset=", b"*", b'"', b",", b"\xff", b"\0", "İ".encode(), b"\r\n ", b"\n", b"gzip"]
    words += [b"br", b"zstd", b"deflate", b"chunked", b"utf-16", b"idna", b"9" * 5000]
    bodies = [page(RUSSIAN).encode("cp1251"), gzip.compress(page().encode()), b"f" * 30 + b"\r\n<p>", b"x", b""]

    def odd(names):
        return b"".join(b"%s%s\r\n" % (name, b"".join(rng.choices(words, k=rng.randrange(4)))) for name in names)

    names = [b"Content-Type: text/html", b"Content-Encoding: ", b"Transfer-Encoding: ", b"Content-Length: ", b""]
    records = [
        record("response", b"HTTP/1.1 200 OK\r\n%s\r\n%s" % (odd(names), rng.choice(bodies))) for _ in range(900)
    ]
    hosts = [b"[", b"a.RU.", "a.рф".encode(), b"a.\xff", b"a:b@c:d", b""]
    records += [response(bodies[0]).replace(b"site.example", host) for host in hosts]
    found = read(put(tmp_path / "a.warc", b"".join(records)))
    assert (found.counts["documents_read"], found.bad_records) == (len(records), [])


def with_dictionary(records, pack):
    dictionary = zstd().train_dict(records, 4000)
    stored = pack(dictionary.dict_content)
    frames = (zstd().compress(each, zstd_dict=dictionary) for each in records)
    return struct.pack("<II", 0x184D2A5D, len(stored)) + stored + b"".join(frames)


@pytest.mark.parametrize("pack", [bytes, zstd().compress])
def test_a_zstd_file_may_start_with_its_dictionary(tmp_path, pack):
    pages = [page(f"Page {n * 7919}") for n in range(200)]
    content = with_dictionary([response(each) for each in pages], pack)
    assert read(put(tmp_path / "a.warc.zst", content)).texts == pages
    assert read(put(tmp_path / "a.tar", tar({"a.warc.zst": content}))).texts == pages
    for size in (6, 13, 200, len(content) - 5):
        with pytest.raises(InputError, match=r"a\.warc\.zst is cut short"):
            read(put(tmp_path / "a.warc.zst", content[:size]))


def test_a_page_past_the_limit_is_counted_however_it_is_stored(tmp_path):
    bomb = gzip.compress(gzip.compress(b" " * 10**6) * 5000)
    large = [response(bomb, headers="Content-Encoding: gzip, gzip\r\n"), response(page("a" * 2_000_000))]
    found = read(put(tmp_path / "a.warc", b"".join(large) + response()), max_record_size=100_000)
    assert (found.texts, drops(found)) == ([page()], {"page_too_large": 2})


@pytest.mark.parametrize(
    ("text", "encoding", "header", "head"),
    [
        (RUSSIAN, "koi8-r", '; charset="KOI8-R"', ""),
        (RUSSIAN, "cp1251", "", '<meta charset="windows-1251">'),
        (RUSSIAN, "utf-16", "", ""),
        (RUSSIAN, "utf-8-sig", "; charset=nonsense", ""),
        ("café", "utf-8", "", ""),
        (RUSSIAN, "utf-8-sig", "; charset=iso-8859-1", '<meta charset="koi8-r">'),
        (RUSSIAN, "cp1251", "; charset=windows-1251", '<meta charset="utf-8">'),
        (RUSSIAN, "cp1251", "", ""),
        (RUSSIAN, "utf-8", "; charset*=a; charset*0=b", ""),
        ("港は嵐のあとで再建されたのです。", "cp932", "", ""),
        ("㈱港①", "cp932", "; charset=Shift_JIS", ""),
        ("항구 똠", "cp949", "", '<meta charset="euc-kr">'),
        ("港口𨋢", "big5hkscs", "", '<meta charset="big5">'),
        ("港口𠀀", "gb18030", "; charset=gb2312", ""),
        ("港は再建された", "iso-2022-jp", "", '<meta charset="iso-2022-jp">'),
        ("“café”", "cp1252", "; charset=iso-8859-1", ""),
        ("港は再建された", "iso-2022-jp", "; charset=iso-2022-jp", ""),
    ],
)
def test_each_page_has_its_own_charset(tmp_path, text, encoding, header, head):
    markup = page(text, head)
    content = response(markup.encode(encoding), content_type=f"text/html{header}")
    assert read(put(tmp_path / "a.warc", content)).texts == [markup]


@pytest.mark.parametrize("text", ["Гавань снова открыта", "港は再建された", "Die Häfen öffnen früh für große Schiffe"])
def test_a_stray_byte_leaves_an_undeclared_page_readable(tmp_path, text):
    body = f"<p>{text}".encode() + b" \xa9 2009"
    assert read(put(tmp_path / "a.warc", response(body, content_type="text/html"))).texts == [f"<p>{text} \ufffd 2009"]


@pytest.mark.parametrize(("encoding", "header"), [("utf-8", ""), ("utf-8", "utf-8"), ("shift_jis", "shift_jis")])
def test_a_page_that_was_cut_inside_a_character_keeps_the_others(tmp_path, encoding, header):
    body = '<meta charset="utf-8"><p>港は再建された'.encode(encoding)[:-1]
    (text,) = read(put(tmp_path / "a.warc", response(body, content_type=f"text/html; charset={header}"))).texts
    assert text.endswith("港は再建され\ufffd")


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz", "a.wet"])
def test_a_file_that_is_cut_inside_a_record_is_refused(tmp_path, name):
    records = [conversion("a\r\n\r\nb") if name == "a.wet" else response("<p>a"), record("metadata")]
    records.insert(1, record("request", "GET / HTTP/1.1\r\n\r\n"))
    members = [gzip.compress(each) if name.endswith("gz") else each for each in records]
    content, path = b"".join(members), tmp_path / name
    draft = plan(put(path, content))
    reader, file = draft.plan.reader("data", draft.access), draft.found["data"].files[0]
    for size in set(range(1, len(content))) - set(itertools.accumulate(map(len, members))):
        put(path, content[:size])
        cut = file._replace(size=size, version=draft.access.storage.stat(file.path).version)
        with pytest.raises(InputError, match=rf"{name} is cut short"):
            list(reader.records(Unit("data", 0, (Span(cut),), size)))


@pytest.mark.parametrize(
    "damaged",
    [
        response().replace(b"Content-Length", b"Content-Lenxth"),
        response().replace(b"Length: ", b"Length: 9"),
        response().replace(b"Length: ", b"Length: " + b"9" * 30),
        response().replace(b"<footer>", b""),
        response().replace(b"\r\n", b"\n"),
        bytes(100),
    ],
    ids=range(6),
)
def test_damage_is_refused_even_when_bad_records_are_skipped(tmp_path, damaged):
    with pytest.raises(InputError, match=r"a\.warc is cut short or damaged at record [23]"):
        read(put(tmp_path / "a.warc", response() + damaged + response()), on_bad_record="skip")


@pytest.mark.parametrize("algorithm", ["sha1", "SHA-256", "md5", "sha512"])
@pytest.mark.parametrize(
    "spell",
    [
        base64.b32encode,
        lambda digest: base64.b32encode(digest).lower().rstrip(b"="),
        base64.b16encode,
        lambda digest: digest.hex().encode(),
        base64.b64encode,
        lambda digest: base64.urlsafe_b64encode(digest).replace(b"=", b"%3D"),
    ],
)
def test_a_changed_byte_in_a_plain_file_shows_by_its_digest(tmp_path, algorithm, spell):
    digest = spell(hashlib.new(algorithm.replace("-", "").lower(), b"some text").digest()).decode()
    sound = record("conversion", "some text", 0, "text/plain", f"WARC-Block-Digest: {algorithm}:{digest}\r\n")
    path = put(tmp_path / "a.wet", sound + sound.replace(b"some", b"same"))
    with pytest.raises(InputError, match="record 2 doesn't match its WARC-Block-Digest"):
        read(path)
    assert read(path, on_bad_record="skip").texts == ["some text"]


@pytest.mark.parametrize("name", ["a.wet", "a.warc.wet.gz"])
def test_a_wet_file_gives_its_texts_as_they_are(tmp_path, name):
    content = record("warcinfo") + conversion("a <b>\nc") + conversion(RUSSIAN, 1)
    path = put(tmp_path / name, gzip.compress(content) if name.endswith("gz") else content)
    assert (read(path).texts, extractor(path)) == (["a <b>\nc", RUSSIAN], None)


def test_a_wet_file_gives_its_languages_and_claims_no_page_to_be_whole(tmp_path):
    headers = ["WARC-Identified-Content-Language: deu,eng\r\n", "WARC-Truncated: length\r\n"]
    content = b"".join(record("conversion", "text", 0, "text/plain", header) for header in headers)
    fields = ["language", "languages", "truncated"]
    found = read(put(tmp_path / "a.wet", content), keep_columns=fields)
    assert list(map(found.column, fields)) == [["deu", None], ["deu,eng", None], [None, True]]


@pytest.mark.parametrize(
    ("name", "content", "settings", "advice"),
    [
        ("a.warc", conversion("text"), {}, "Set format: wet"),
        ("a.wet", crawl(["a"]), {}, "Set format: warc"),
        ("a.wet", conversion("text"), {"format": "text"}, "Set format to warc, or to wet"),
        ("a.txt", crawl(["a"]), {"document": "line"}, "Set format to warc"),
        ("a.html", crawl(["a"]), {}, "Set format to warc"),
        ("a.warc", gzip.compress(crawl(["a"])), {}, "set compression"),
    ],
    ids=range(6),
)
def test_a_crawl_that_is_taken_for_something_else_is_refused(tmp_path, name, content, settings, advice):
    with pytest.raises(InputError, match=advice):
        read(put(tmp_path / name, content), **settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_an_html_file_is_read_as_an_editor_saves_it(tmp_path, encoding):
    markup = page("Le café du port a été rebâti après la tempête, et les bateaux sont déjà là.").replace("><", ">\r\n<")
    assert read(put(tmp_path / "a.html", markup.encode(encoding))).texts == [markup]


@pytest.mark.parametrize("encoding", ["koi8-r", "utf-16-be", "utf-8"])
def test_the_encoding_setting_outranks_what_an_html_file_declares(tmp_path, encoding):
    markup = page(RUSSIAN, '<meta charset="windows-1251">')
    assert read(put(tmp_path / "a.html", markup.encode(encoding)), encoding=encoding).texts == [markup]


def test_blank_lines_after_the_last_record_change_nothing(tmp_path):
    assert read(put(tmp_path / "a.warc", crawl("a") + b"\r\n" * 3)).texts == [page("a")]


def test_a_cut_compressed_page_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.html\.gz is cut short"):
        read(put(tmp_path / "a.html.gz", gzip.compress(page().encode())[:-20]))


def test_limit_counts_pages(tmp_path):
    found = read(put(tmp_path / "a.warc", crawl("abcd")), limit=2)
    assert found.texts == [page("a"), page("b")]


def test_html_files_are_pages_unless_they_are_among_other_text(tmp_path):
    put(tmp_path / "a.html", page(RUSSIAN, '<meta charset="koi8-r">').encode("koi8-r"))
    put(tmp_path / "b.HTM", page())
    put(tmp_path / "c.py", "x = 1")
    found = read(tmp_path)
    assert (found.column("id"), RUSSIAN in found.texts[0]) == (["a.html", "b.HTM"], True)
    assert extractor(tmp_path) == extractor(tmp_path, extensions=[".html", ".htm"]) == "resiliparse"
    assert extractor(tmp_path, extensions=[".py", ".htm"]) is None
    assert extractor(tmp_path / "b.HTM", format="text") is extractor(tmp_path / "b.HTM", document="line") is None


def test_pages_beside_data_files_are_passed_over(tmp_path):
    put(tmp_path / "a.jsonl", jsonl(["word " * 100]))
    put(tmp_path / "about.html", page())
    assert read(tmp_path).texts == ["word " * 100]


def test_a_source_of_pages_and_other_text_is_refused(tmp_path):
    paths = [put(tmp_path / "a.warc", crawl("a")), put(tmp_path / "b.wet", conversion("b"))]
    for extract in (None, "trafilatura"):
        with pytest.raises(ConfigError, match="Give each kind a source of its own"):
            plan(paths, extract=extract)
    assert read(paths, extract="none").texts == [page("a"), "b"]
