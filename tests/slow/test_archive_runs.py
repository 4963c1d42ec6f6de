import functools
import gzip
import os

import pytest

import beam_tok
from beam_tok.errors import InputError, OutputMismatchError
from beam_tok.sources import listing
from tests.sources.crawls import response
from tests.sources.reading import jsonl, put, tar
from tests.storage.servers import Site, serving
from tests.support import run_job


def test_a_run_goes_on_once_a_cut_archive_is_replaced_and_then_verifies(tmp_path):
    whole = tar({**{f"{n}.txt": f"page {n}" for n in range(2100)}, "logo.png": "p", "z.txt": b"\xff\1\0" * 9})
    file = put(tmp_path / "in/a.tar", whole[: 2090 * 1024])
    settings = {"sources": [{"path": str(file)}], "output": tmp_path / "out", "save_dropped": True}
    with pytest.raises(InputError, match=r"a\.tar is cut short"):
        run_job(**settings)
    put(file, whole)
    output = run_job(**settings)
    assert output.totals["documents_written"] == 2100
    assert output.totals["dropped"] == {"binary_file": 1, "member_other_kind": 1}
    assert beam_tok.verify_output(output.path, against_source="all").problems == []


def test_a_changed_file_of_a_long_list_is_noticed_and_a_cut_one_can_be_replaced(tmp_path, monkeypatch):
    def packed(texts):
        return gzip.compress(jsonl(texts), mtime=0)

    monkeypatch.setattr(listing, "MOST_MEASURED", 4)
    names = [f"crawl/{n:03}.jsonl.gz" for n in range(12)]
    site = Site(files={f"/{name}": packed([name]) for name in names} | {"/crawl/all.paths": "\n".join(names).encode()})
    last, new = f"/{names[-2]}", [f"new {n}" for n in range(3)]
    site.files[last] = packed(os.urandom(50).hex() for _ in range(5000))[:-99]
    with serving(site.answer) as url:
        run = functools.partial(run_job, f"{url}/crawl/all.paths", tmp_path, block_size=100_000, save_documents="only")
        with pytest.raises(InputError, match="is cut short"):
            run()
        site.files[last] = packed(new)
        assert run().totals["documents_written"] == run().totals["documents_written"] == len(names) + 2
        assert beam_tok.verify_output(tmp_path, against_source="all").problems == []
        for name in (last, f"/{names[1]}"):
            before, site.files[name] = site.files[name], packed([os.urandom(99).hex()])
            with pytest.raises(OutputMismatchError, match=f"{name} changed"):
                run()
            site.files[name] = before


def test_pages_that_the_reader_and_the_step_find_too_large_verify(tmp_path):
    pages = [response(), response("a" * 3_000_000, 1), response("<br>" * 400_001, 2), response(status=404)]
    file = put(tmp_path / "a.tar", tar({"a.warc": b"".join(pages), ".hidden": "a"}))
    output = run_job(str(file), tmp_path / "out", save_dropped=True, max_record_size="2MB")
    reasons = ("extract_too_large", "http_failed", "member_hidden", "page_too_large")
    assert output.totals["dropped"] == dict.fromkeys(reasons, 1)
    assert beam_tok.verify_output(output.path, against_source="all").problems == []
