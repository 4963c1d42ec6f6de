import gzip

import pytest

from beam_tok.errors import BeamTokError, ConfigError, InputError
from beam_tok.sources import listing as path_lists
from tests.sources.reading import jsonl, plan, put, read
from tests.storage.servers import Site, serving

LIST = "crawl-data/CC/wet.paths.gz"
NAMES = [f"crawl-data/CC/segments/{n:02}.jsonl.gz" for n in range(12)]
TEXTS = [f"page {n}" for n in range(12)]


def crawl(lines=NAMES):
    files = {name: gzip.compress(jsonl([text])) for name, text in zip(NAMES, TEXTS, strict=True)}
    return {**files, LIST: gzip.compress("\n".join(lines).encode())}


def site_of(files):
    return Site(files={f"/{name}": content for name, content in files.items()})


def test_a_list_in_a_copy_of_the_crawl(tmp_path):
    for name, content in crawl().items():
        put(tmp_path / name, content)
    assert read(tmp_path / LIST).texts == TEXTS
    assert read(tmp_path / LIST, exclude="0*.gz").texts == TEXTS[10:]
    assert read(tmp_path / "crawl-data").texts == TEXTS


def test_a_local_list_of_remote_files(tmp_path):
    listing = put(tmp_path / "mine.txt", "\ufeff# two\r\n" + "\r\n\r\n".join([*NAMES[:2], NAMES[0]]))
    with serving(site_of(crawl()).answer) as url:
        assert read(url, path_list=str(listing)).texts == TEXTS[:2]


def test_a_list_alone_asks_where_its_files_lie(tmp_path):
    with pytest.raises(ConfigError, match="path_list"):
        plan(put(tmp_path / "warc.paths.gz", crawl()[LIST]))


def test_of_a_long_list_only_a_few_files_are_asked_about(monkeypatch):
    monkeypatch.setattr(path_lists, "MOST_MEASURED", 4)
    site, asked = site_of(crawl()), set()
    with serving(lambda request, body: asked.add(request.path) or site.answer(request, body)) as url:
        plan(f"{url}/{LIST}", limit=1)
        assert f"/{NAMES[10]}" not in asked
        assert read(f"{url}/{LIST}").texts == TEXTS
        del site.files[f"/{NAMES[10]}"]
        with pytest.raises(InputError, match=r"10\.jsonl\.gz is in the list of paths, but is not there"):
            read(f"{url}/{LIST}")


@pytest.mark.parametrize("line", ["crawl-data/../../a.txt", "file:///a.txt"])
def test_a_remote_list_stays_below_its_base(line):
    with serving(site_of(crawl([NAMES[0], line])).answer) as url, pytest.raises(ConfigError, match="line 2 leads"):
        plan(f"{url}/{LIST}")


@pytest.mark.parametrize(
    ("content", "problem"),
    [(crawl()[LIST][:-9], "cut short"), (gzip.compress(b"\n"), "no paths"), (gzip.compress(b"a.txt"), "not there")],
    ids=["cut", "empty", "missing"],
)
def test_a_bad_list_stops_the_launch(tmp_path, content, problem):
    with pytest.raises(BeamTokError, match=problem):
        plan(tmp_path, path_list=str(put(tmp_path / "a.paths.gz", content)))
