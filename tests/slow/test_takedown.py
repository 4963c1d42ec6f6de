"""`beam-tok takedown`, and the column `url` that crawls keep for it."""

import gzip
import json

import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok.output.parquet import unpack_documents
from tests.sources.crawls import conversion, crawl
from tests.sources.reading import put
from tests.support import Output, cli, make_texts, run_job, tokenizer_folder, write_jsonl
from tests.tokens.chat.support import assistant, user


def held(output):
    """Every document of the shards, with its split, ids, mask and columns, in a fixed order."""
    found = []
    for shard in output.manifest["shards"]:
        tokens, labels = unpack_documents(pq.read_table(output.path / shard["path"]))
        for row, (ids, own) in enumerate(zip(tokens.split(), labels.to_pylist(), strict=True)):
            mask = None if tokens.loss is None else tokens.mask_of(row).tolist()
            found.append(own | {"split": shard["split"], "ids": ids.tolist(), "mask": mask})
    return sorted(found, key=json.dumps)


def saved(output):
    files = sorted(output.path.glob("documents/*.parquet"))
    return sorted((row for file in files for row in pq.read_table(file).to_pylist()), key=json.dumps)


def files_of(output):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in output.path.rglob("*") if path.is_file()}


def pages(folder, count=60):
    texts = enumerate(make_texts(count))
    records = [{"id": f"p{n}", "text": text, "url": f"https://www.s{n % 6}.example/{n}", "n": n} for n, text in texts]
    return {"name": "web", "path": write_jsonl(folder / "web.jsonl", records), "keep_columns": ["url", "n"]}


def test_every_copy_and_piece_goes_and_all_else_stays(tmp_path):
    talks = [{"id": f"t{n}", "messages": [user(f"heard {n}"), assistant(f"said {n}")]} for n in range(20)]
    chat = {"name": "web-2", "path": write_jsonl(tmp_path / "chat.jsonl", talks), "chat": True}
    old = run_job(
        [pages(tmp_path) | {"weight": 3}, chat | {"weight": 1}],
        tmp_path / "old",
        tokenizer={"path": tokenizer_folder("smollm2"), "max_tokens": 100, "overflow": "split"},
        mix={"tokens": 12_000, "max_epochs": 10},
        pack={"strategy": "tight", "seq_len": 64, "tail": "keep"},
        validation={"fraction": 0.2},
        shuffle=True,
        seed=5,
        block_size=9000,
        save_documents=True,
        save_dropped=True,
    )
    before, new = files_of(old), Output(tmp_path / "new")
    lists = {
        "--ids": put(tmp_path / "ids.csv", '\ufeff"id"\r\n"p1"\r\n t3 \r\n\r\n# notice 7\r\np999\r\n'),
        "--urls": put(tmp_path / "urls.gz", gzip.compress(b"http://S2.example/8/#top\ns1.example/1\ns2.example/9\n")),
        "--domains": put(tmp_path / "domains.txt", "s4.example\nwww.s4.example\nother.example # later\n"),
    }
    command = ["takedown", old.path, "--to", new.path, *(word for pair in lists.items() for word in pair)]
    result = cli(*command, "--workers", 1)
    assert result.status == 0, result.err

    gone = {"p1", "t3", "p8", *(f"p{n}" for n in range(4, 60, 6))}
    assert sum(each["id"] in gone for each in held(old)) > len(gone)
    assert held(new) == [each for each in held(old) if each["id"] not in gone]
    assert saved(new) == [each for each in saved(old) if each["id"] not in gone] != saved(old)
    assert result.out.replace(f"No match: {tmp_path}/", "").splitlines()[:4] == [
        'ids.csv line 1: "id"',
        "ids.csv line 6: p999",
        "urls.gz line 3: s2.example/9",
        "domains.txt line 3: other.example # later",
    ]
    assert "Entries that matched nothing: 4." in result.out and 'Source "web-2" has' in result.err
    assert files_of(old) == before
    for key in ("pack", "shuffle", "seed"):
        assert new.manifest["config"][key] == old.manifest["config"][key]
    assert new.manifest["tokenizer"] == old.manifest["tokenizer"] | {"warnings": []}
    for key in ("tokenizer_files", "format_version"):
        assert new.manifest[key] == old.manifest[key]
    assert pq.read_schema(new.shards()[0]) == pq.read_schema(old.shards()[0])
    assert beam_tok.verify_output(new.path, against_source="all").problems == []
    assert cli("report", new.path, "--to", tmp_path / "report.html").status == 0

    digests = new.digests()
    next(new.path.glob("documents/*.parquet")).unlink()
    assert cli(*command, "--workers", 2).status == 0 and new.digests() == digests

    # A second takedown keeps the documents readable as the conversations that they are.
    assert cli("takedown", new.path, "--to", tmp_path / "newer", "--ids", put(tmp_path / "b", "t4")).status == 0
    source = {"path": tmp_path / "newer/documents", "subset": "web-2"}
    again = run_job(source, tmp_path / "again", tokenizer=tokenizer_folder("smollm2"))
    wanted = {
        each["id"]: (each["ids"], each["mask"]) for each in held(new) if each["id"][0] == "t" and each["id"] != "t4"
    }
    assert {each["id"]: (each["ids"], each["mask"]) for each in held(again)} == wanted


def test_an_output_of_documents_alone_gives_another(tmp_path):
    old, new = run_job(pages(tmp_path), tmp_path / "old", save_documents="only"), Output(tmp_path / "new")
    result = cli("takedown", old.path, "--to", new.path, "--domains", put(tmp_path / "list", "s0.example"))
    assert (result.status, "matched nothing: 0." in result.out) == (0, True), result.err
    assert saved(new) == [each for each in saved(old) if each["n"] % 6]


def test_mistakes_are_refused_before_anything_is_written(tmp_path):
    old = run_job(pages(tmp_path) | {"keep_columns": ["n"]}, tmp_path / "old")
    before, ids, new = files_of(old), put(tmp_path / "ids", "p1"), tmp_path / "new"
    for arguments, problem in [
        (["--to", new], "Nothing is given"),
        (["--to", new, "--urls", ids], 'has no column "url" (found: id, n)'),
        (["--to", new, "--domains", ids], 'has no column "url"'),
        (["--to", new, "--ids", tmp_path / "absent"], "no such file"),
        (["--to", new, "--ids", put(tmp_path / "empty", "\n")], "lists no"),
        (["--to", new, "--ids", ids, ids], "Unexpected argument"),
        (["--to", new, "--id", ids], 'Did you mean "--ids"'),
        (["--to", old.path, "--ids", ids, "--overwrite"], "in the old output"),
        (["--to", old.path / "train/new", "--ids", ids], "in the old output"),
    ]:
        result = cli("takedown", old.path, *arguments)
        assert (result.status, problem in result.err) == (2, True), result.err
    assert files_of(old) == before and not new.exists()


@pytest.fixture
def crawls(tmp_path):
    put(tmp_path / "wet/a.warc.wet", b"".join(conversion(text, n) for n, text in enumerate(make_texts(5), 10)))
    return [
        {"name": "warc", "path": put(tmp_path / "a.warc", crawl(make_texts(5, 1, words=(30, 40))))},
        {"name": "wet", "path": tmp_path / "wet"},
        {"name": "books", "path": write_jsonl(tmp_path / "books.jsonl", make_texts(3, 2))},
    ]


def test_crawls_keep_their_urls_for_a_takedown(crawls, tmp_path):
    old, new = run_job(crawls, tmp_path / "old"), Output(tmp_path / "new")
    assert {each["url"] for each in held(old)} == {
        None,
        *(f"https://site.example/{n}" for n in (*range(5), *range(10, 15))),
    }
    assert beam_tok.verify_output(old.path, against_source="all").problems == []
    lists = ["--urls", put(tmp_path / "urls", "site.example/1"), "--ids", put(tmp_path / "ids", "urn:uuid:12")]
    assert cli("takedown", old.path, "--to", new.path, *lists).status == 0
    assert held(new) == [each for each in held(old) if each["id"] not in ("<urn:uuid:1>", "<urn:uuid:12>")]
    with pytest.raises(beam_tok.BeamTokError, match='source "warc" keeps url'):
        run_job([crawls[0] | {"keep_columns": []}, *crawls[1:]], old.path)
    bare = run_job(crawls[1] | {"keep_columns": []}, tmp_path / "bare")
    with pytest.raises(beam_tok.BeamTokError, match='source "wet" keeps no url'):
        run_job(crawls[1], bare.path)
