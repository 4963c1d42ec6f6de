"""Input from web servers."""

import gzip
import itertools

import pytest

from beam_tok.errors import ConfigError, InputError
from beam_tok.storage import remote
from tests.sources.reading import jsonl, parquet, plan, read
from tests.storage.servers import Site, serving
from tests.support import Output, cli, make_texts

TEXTS = make_texts(100)
FILES = {
    "/a.jsonl": jsonl(TEXTS),
    "/a.jsonl.gz?download=true": gzip.compress(jsonl(TEXTS)),
    "/a.parquet": parquet({"text": TEXTS}, row_group_size=10),
}
SECRET = "c2VjcmV0"


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_WAIT", 0)
    site = Site(files=dict(FILES))
    with serving(site.answer) as site.url:
        yield site


@pytest.mark.parametrize("path", FILES)
@pytest.mark.parametrize("habits", [{}, {"ranges": False}, {"zips": "always"}, {"zips": "if accepted"}], ids=str)
def test_every_kind_of_server_gives_each_record_once(site, path, habits):
    vars(site).update(habits)
    assert read(site.url + path, block_size="10kB").texts == TEXTS


def test_a_file_is_read_in_ranges_where_the_server_allows(site):
    assert len(plan(f"{site.url}/a.jsonl", block_size="10kB").units) > 2


def test_a_limit_fetches_the_start_only(site):
    site.files["/big.jsonl"] = jsonl(TEXTS) * 1000
    assert read(f"{site.url}/big.jsonl", limit=2).texts == TEXTS[:2]
    assert site.bytes_served < len(site.files["/big.jsonl"]) / 3


def test_a_long_list_of_urls(site):
    site.files = {f"/{number:02}.jsonl": jsonl([text]) for number, text in enumerate(TEXTS[:20])}
    assert read([site.url + path for path in site.files]).texts == TEXTS[:20]


@pytest.mark.parametrize("path", FILES)
@pytest.mark.parametrize("ranges", [True, False])
def test_passing_faults_are_retried(site, path, ranges):
    site.ranges, site.statuses = ranges, itertools.cycle([503, 429, None])
    assert read(site.url + path).texts == TEXTS


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [(404, ConfigError, "No file was found"), (403, InputError, "403.*access"), (502, InputError, "502")],
)
def test_a_lasting_fault_is_named_without_the_signature(site, status, error, message):
    site.statuses = itertools.repeat(status)
    with pytest.raises(error, match=message) as caught:
        plan(f"{site.url}/a.jsonl?X-Amz-Signature={SECRET}")
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("ranges", [True, False])
def test_an_object_that_is_served_unzipped_though_listed_zipped(site, ranges):
    site.files["/b.jsonl.gz"], site.listed_size, site.ranges = jsonl(TEXTS), len(gzip.compress(jsonl(TEXTS))), ranges
    with pytest.raises(InputError, match=r"b\.jsonl\.gz .*compression: none"):
        read(f"{site.url}/b.jsonl.gz")
    assert read(f"{site.url}/b.jsonl.gz", compression="none", block_size="5kB").texts == TEXTS


def test_headers_reach_the_server_but_not_the_plan(site):
    site.authorization = f"Bearer {SECRET}"
    found = read(f"{site.url}/a.jsonl", storage_options={"https": {"headers": {"Authorization": site.authorization}}})
    assert found.texts == TEXTS
    assert SECRET not in repr(found.draft)


SIGNED = "/crawl%3A2024/a%2cb~%7E.jsonl?type=application%2Fjson&policy=a%2Bb+c%3D&Signature=abc"


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("redirects", [False, True])
@pytest.mark.parametrize(("given", "sent"), [(SIGNED, SIGNED), ("/é 100%.jsonl", "/%C3%A9%20100%25.jsonl")])
def test_a_url_is_sent_as_it_is_spelled(site, given, sent, redirects, ranges):
    site.files, site.ranges = {sent: jsonl(TEXTS)}, ranges
    location = (site.url + given).encode().decode("latin-1")
    with serving(lambda *_: (302, {"Location": location}, b"")) as other:
        assert read(f"{other}/a.jsonl" if redirects else site.url + given).texts == TEXTS


def test_signed_links_that_differ_only_in_their_query_are_all_read(site):
    site.files = {f"/get?file={name}&token={SECRET}": jsonl([name]) for name in "ab"}
    assert read([site.url + path for path in site.files], format="jsonl").texts == ["a", "b"]


def test_a_signature_reaches_no_file_and_no_message(site, tmp_path):
    site.files[f"/b.jsonl?sig={SECRET}"] = jsonl(TEXTS) + b"bad\n"
    command = [
        "run",
        "--input",
        f"{site.url}/b.jsonl?sig={SECRET}",
        "--output",
        tmp_path,
        "--set",
        "save_documents=only",
    ]
    failed, done = cli(*command), cli(*command, "--set", "on_bad_record=skip")
    assert (failed.status, done.status, Output(tmp_path).totals["documents_written"]) == (1, 0, 100)
    assert "b.jsonl line 101" in failed.err
    assert SECRET not in f"{failed}{done}"
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
