"""A run resumes only if everything that its filters read is unchanged."""

import os
import shutil
import sys
from importlib import metadata

import fsspec
import pytest

from beam_tok import ConfigError
from tests.support import write_jsonl

FILTER = """
import pathlib

def allowed(document, lists=(), log=None, **others):
    import yaml
    from house.rules import BANNED

    if log:
        with open(log, "a") as stream:
            stream.write(document["id"])
    return document["id"] not in BANNED and not any(document["id"] in pathlib.Path(p).read_text() for p in lists)
"""


@pytest.fixture
def go(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for folder in ("house", "lists"):
        (tmp_path / folder).mkdir()
    (tmp_path / "takedowns.py").write_text(FILTER)
    (tmp_path / "house/rules.py").write_text("from .names import BANNED")
    (tmp_path / "house/names.py").write_text("BANNED = []")
    (tmp_path / "lists/a.txt").write_text("a-0")
    write_jsonl(tmp_path / "data/a.jsonl", ["one", "two", "three"])

    def run_with(args, *, unwatched=(), **settings):
        custom = {"path": "takedowns.allowed", "args": args, "unwatched": unwatched}
        return run("data", **{"output": tmp_path / "out", "filter": {"custom": custom}, **settings})

    yield run_with
    for name in ("takedowns", "house", "house.rules", "house.names"):
        sys.modules.pop(name, None)


def test_a_changed_takedown_list_is_refused_and_then_honoured(go, tmp_path):
    args = {"lists": ["lists/a.txt"]}
    assert go(args).texts() == ["two", "three"]
    (tmp_path / "lists/a.txt").write_text("a-0")
    assert go(args).texts() == ["two", "three"]
    (tmp_path / "lists/a.txt").write_text("a-1")
    with pytest.raises(ConfigError, match=r"args\.lists\.0 \(lists/a\.txt\) has changed.*--overwrite"):
        go(args)
    assert go(args, overwrite=True).texts() == ["one", "three"]


@pytest.mark.parametrize(
    "value", ["lists", "lists/*", "lists/?.txt", "lists/b.txt", {"deep": ["env:MORE"]}, {"lists/b.txt": 1}]
)
def test_folders_globs_references_and_files_that_appear_are_seen(go, tmp_path, monkeypatch, value):
    monkeypatch.setenv("MORE", "lists/b.txt")
    go({"other": value})
    (tmp_path / "lists/b.txt").write_text("a-2")
    with pytest.raises(ConfigError, match=r"args\.other.* has changed"):
        go({"other": value})


@pytest.mark.parametrize("is_large", [False, True])
def test_a_file_in_a_folder_that_is_replaced_by_one_of_its_size_and_time_is_seen(go, tmp_path, monkeypatch, is_large):
    monkeypatch.setattr("beam_tok.curation.dependencies._MOST_READ", 0 if is_large else 100)
    path = tmp_path / "lists/a.txt"
    os.utime(path, (1, 1))
    go({"other": "lists"})
    if not is_large:
        shutil.copy2(path, tmp_path / "copy").replace(path)
    go({"other": "lists"})
    path.write_text("a-1")
    os.utime(path, (1, 1))
    with pytest.raises(ConfigError, match="has changed"):
        go({"other": "lists"})


def test_a_folder_of_the_users_inside_the_output_is_seen(go, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "lists").rename(tmp_path / "out/lists")
    go({"other": "out/lists"})
    (tmp_path / "out/lists/a.txt").write_text("a-0 a-1")
    with pytest.raises(ConfigError, match="has changed"):
        go({"other": "out/lists"})


def test_a_file_in_an_object_store_is_seen(go):
    store, args = fsspec.filesystem("memory"), {"other": "memory://watched/list.txt"}
    store.pipe_file(args["other"], b"a")
    go(args)
    store.pipe_file(args["other"], b"a b")
    with pytest.raises(ConfigError, match="has changed"):
        go(args)


def test_words_that_name_a_folder_by_chance_stop_nothing(go, tmp_path):
    args = {"separator": "/", "here": ".", "field": "data", "kind": "out", "pattern": ".*", "site": "https://a.example"}
    go(args)
    write_jsonl(tmp_path / "data/b.jsonl", ["four"])
    assert go(args, append=True).texts() == ["one", "two", "three", "four"]


def test_the_advice_for_a_file_that_the_filter_writes_works(go):
    go({"log": "calls.log"})
    with pytest.raises(ConfigError, match=r"set filter\.custom\.0\.unwatched: \[log\]"):
        go({"log": "calls.log"})
    assert go({"log": "calls.log"}, unwatched=["log"]).texts() == ["one", "two", "three"]


def test_a_module_that_the_filter_imports_is_seen(go, tmp_path):
    go({})
    (tmp_path / "house/names.py").write_text("BANNED = ['a-1']")
    with pytest.raises(ConfigError, match=r"the code of the module house\.names was"):
        go({})


@pytest.mark.parametrize(("library", "settings"), [("PyYAML", {}), ("pycld2", {"filter": {"languages": "en"}})])
def test_a_librarys_version_is_seen(go, tmp_path, monkeypatch, library, settings):
    write_jsonl(tmp_path / "data/b.jsonl", ["The mill stands by the river, and the miller has lived there for years."])
    go({}, **settings)
    installed = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "99" if name == library else installed(name))
    with pytest.raises(ConfigError, match=f'the version of {library} was ".*" and is now "99"'):
        go({}, **settings)
