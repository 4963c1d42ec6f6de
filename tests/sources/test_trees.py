import gzip
import os
import random
import subprocess

import pytest

from beam_tok.block import DROPPED
from beam_tok.errors import BeamTokError, ConfigError
from beam_tok.sources.exclusions import IgnoreFiles
from beam_tok.storage import Storage
from tests.sources.reading import jsonl, plan, put, read

PIECES = ["a", "b", "ab", "*", "?", "**", "[ab]", "[!a]", "[a-b]*", "*b", "a*", "\\a", "[[:alpha:]]"]


def git(folder, *arguments):
    alone = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.run(["git", *arguments], cwd=folder, env=alone, check=True, capture_output=True, text=True).stdout


def tree(folder, files):
    for name, content in files.items():
        put(folder / name, content)
    return folder


def random_rules(rng):
    patterns = ("/".join(rng.choices(PIECES, k=rng.choice([1, 1, 2, 3]))) for _ in range(rng.randint(0, 4)))
    return "".join(
        rng.choice(["", "", "!", "/", "!/"]) + each + rng.choice(["\n", "/\n", " \r\n"]) for each in patterns
    )


def test_the_same_files_are_ignored_as_by_git(tmp_path):
    rng = random.Random(0)
    git(tmp_path, "init")
    names = [f"{case}/{name}" for case in range(100) for name in ("ab", "a/b", "a/a/ab", "a/a/b", "b/a", "b/b/a/b")]
    tree(tmp_path, dict.fromkeys(names, ""))
    tree(tmp_path, {f"{case}/{at}.gitignore": random_rules(rng) for case in range(100) for at in ("", "a/")})
    kept = set(git(tmp_path, "ls-files", "--others", "--exclude-standard").split()) & set(names)
    rules = IgnoreFiles(str(tmp_path), Storage(), None)
    assert 0 < len(kept) < len(names)
    assert {name for name in names if not rules.ignores(f"{tmp_path}/{name}")} == kept


def test_ignore_files_above_the_path_count_too(tmp_path):
    files = {"src/a.py": "a", "src/build/b.py": "b", "src/mine.py": "c"}
    tree(tmp_path, {**files, ".gitignore": "\ufeffbuild/\r\n", ".git/info/exclude": "mine.py"})
    found = read(tmp_path / "src", extensions=".py", gitignore=True)
    assert found.texts == ["a"]
    assert found.draft.found["data"].skipped == [("build/b.py", "ignored by git"), ("mine.py", "ignored by git")]
    assert read(tmp_path / "src", extensions=".py").texts == ["a", "b", "c"]


def test_binary_files_are_skipped_and_counted(tmp_path):
    picture = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + random.Random(0).randbytes(999)
    found = read(
        tree(tmp_path, {"a.c": "int a;", "logo.png": picture, "run": b"\x7fELF\2\1" + bytes(99)}), format="text"
    )
    assert found.texts == ["int a;"] and not found.bad_records
    assert found.counts[DROPPED + "binary_file"] == 2


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_text_in_another_encoding_is_not_skipped_as_binary(tmp_path, encoding):
    with pytest.raises(BeamTokError, match="encoding"):
        read(tree(tmp_path, {"a.txt": "fine", "b.txt": "Un café, s'il vous plaît.\n".encode(encoding)}))


@pytest.mark.parametrize("content", [gzip.compress(b"text", mtime=0), bytes(100), b"text" + bytes(100)])
def test_a_packed_or_broken_text_file_is_not_skipped_as_binary(tmp_path, content):
    with pytest.raises(BeamTokError, match=r"b\.txt line 1"):
        read(tree(tmp_path, {"a.txt": "fine", "b.txt": content}))


def test_extensions_can_name_whole_files(tmp_path):
    tree(tmp_path, {"Makefile": "all:", "a.py": "pass", "d/makefile": "d:", "NoMakefile": "no", "py": "no"})
    assert read(tmp_path, extensions="py, Makefile").texts == ["all:", "pass", "d:"]


@pytest.mark.parametrize("extensions", [".js, .json", ".js, package.json"])
def test_json_among_source_files_is_read_as_the_error_says(tmp_path, extensions):
    tree(tmp_path, {"a.js": "let a", "package.json": '{"name": "a"}'})
    with pytest.raises(BeamTokError, match="set format: text"):
        read(tmp_path, extensions=extensions)
    assert read(tmp_path, extensions=extensions, format="text").texts == ["let a", '{"name": "a"}']


def test_files_with_no_suffix_get_the_advice_to_set_format(tmp_path):
    tree(tmp_path, {"AA/wiki_00": jsonl(["one"]), "AB/wiki_00": jsonl(["two"])})
    with pytest.raises(ConfigError, match="set format"):
        plan(tmp_path)
    assert read(tmp_path, format="jsonl").texts == ["one", "two"]


def test_a_binary_file_that_was_asked_for_is_skipped_with_a_warning(tmp_path, caplog):
    noise = b"x" + random.Random(0).randbytes(999)
    tree(tmp_path, {"a.txt": "fine", "b.txt": noise, "c.c": "int a;\n".encode("utf-16-le"), "logo.png": noise})
    assert read(tmp_path, format="text").counts[DROPPED + "binary_file"] == 3
    assert "b.txt is skipped as binary" in caplog.text and "logo.png" not in caplog.text
    assert read(tmp_path, extensions=".txt, .c").texts == ["fine"]
    assert "c.c is skipped as binary" in caplog.text
