"""The size of Megatron's parts, and streaming them."""

import shutil

import fsspec
import pytest

import beam_tok
from beam_tok.storage.files import is_temporary
from beam_tok.tools.export.destination import StreamedFile
from tests.support import cli
from tests.tools.export.readers import documents_by_folder, files_in, megatron_documents, record_of


def export(output, to, *flags):
    return cli("export", output.path, "--format", "megatron", "--to", to, *flags)


def fresh(output, to, *flags):
    assert export(output, to, *flags).status == 0
    files = files_in(to)
    shutil.rmtree(to)
    return files


@pytest.mark.parametrize("name", ["padded", "mixed"])
@pytest.mark.parametrize("size", [300, 3000])
def test_parts_have_about_the_size_asked_for_whatever_the_threads(made, tmp_path, name, size):
    output, to, shares = made(name), tmp_path / "to", []
    alone = fresh(output, to, "--part-size", size, "--workers", 1)
    beam_tok.export(output.path, format="megatron", to=to, part_size=size, workers=7, on_progress=shares.append)
    assert (files_in(to), max(shares)) == (alone, 1)
    for folder, documents in documents_by_folder(output).items():
        assert megatron_documents(to / folder) == documents
        sizes = [file.stat().st_size for file in (to / folder).glob("*.bin")]
        slack = 2 * max(map(len, documents)) + (size // 2 if name == "mixed" else 0)
        assert max(sizes) <= size + slack
        assert len(sizes) <= 1.3 * sum(sizes) / size + 1


def test_by_default_a_source_has_one_part_of_up_to_10_gb(made, tmp_path):
    assert export(made("mixed"), tmp_path).err == ""
    assert [file.name for file in tmp_path.glob("*/*/*.bin")] == ["part-00000-of-00001.bin"] * 4
    assert record_of(tmp_path)["settings"]["part_size"] == 10**10


def test_another_size_needs_overwrite_and_leaves_no_stale_part(made, tmp_path):
    output, to = made("padded"), tmp_path / "to"
    wanted = fresh(output, to, "--part-size", "5kB")
    export(output, to, "--part-size", "2 KiB")
    assert "other settings (part_size 2048)" in export(output, to, "--part-size", "5kB").err
    assert (export(output, to, "--part-size", "5kB", "--overwrite").status, files_in(to)) == (0, wanted)


@pytest.mark.parametrize("size", ["0", "-1GB", "big", "", "1000001TB", "1e100"])
def test_a_wrong_size_writes_nothing(made, tmp_path, size):
    result = export(made("padded"), tmp_path, f"--part-size={size}")
    assert (result.status, "from 1 byte to 1,000,000 TB" in result.err, files_in(tmp_path)) == (2, True, {})


def test_too_many_prefixes_are_refused_with_a_size_that_works(made, tmp_path, monkeypatch):
    monkeypatch.setattr("beam_tok.tools.export.megatron.MOST_PREFIXES", 10)
    refused = export(made("padded"), tmp_path, "--part-size", 100)
    assert (refused.status, files_in(tmp_path)) == (2, {})
    assert export(made("padded"), tmp_path, "--part-size", refused.err.split()[-3]).status == 0


def test_mending_writes_only_what_is_damaged(made, tmp_path):
    export(made("padded"), tmp_path)
    whole, (damaged, *sound) = files_in(tmp_path), sorted(tmp_path.glob("*/*/*.bin"))
    before = [file.stat().st_ino for file in sound]
    damaged.write_bytes(b"mine")
    assert export(made("padded"), tmp_path).status == 0
    (copy,) = tmp_path.glob("*/*/*.changed-*")
    assert files_in(tmp_path) == whole | {copy.relative_to(tmp_path).as_posix(): b"mine"}
    assert [file.stat().st_ino for file in sound] == before


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("writes", [1, 8, 25])
def test_a_stop_within_a_part_shows_only_whole_files(made, tmp_path, monkeypatch, writes, is_killed):
    output, to, flags = made("mixed"), tmp_path / "to", ("--part-size", 3000, "--workers", 1)
    wanted, other = fresh(output, to, *flags), fresh(output, to)
    write, left = StreamedFile.write, iter(range(writes))

    def stopping(file, piece):
        if next(left, None) is None:
            raise KeyboardInterrupt
        write(file, piece)

    with monkeypatch.context() as patch:
        patch.setattr(StreamedFile, "write", stopping)
        if is_killed:
            patch.setattr(StreamedFile, "close", lambda file: file._file._stream.close())
        assert export(output, to, *flags).status == 130
    files = files_in(to)
    assert any(map(is_temporary, files)) == is_killed
    assert {path: held for path, held in files.items() if ".beam_tok" not in path}.items() < wanted.items()
    assert (export(output, to).status, files_in(to)) == (0, other)


def test_a_store_that_megatron_cant_read_gets_the_same_parts_and_a_warning(made, tmp_path):
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    export(made("mixed"), tmp_path)
    assert f"can't train from {url}" in export(made("mixed"), url).err
    stored = {path.removeprefix(f"/{tmp_path.name}/"): store.cat_file(path) for path in store.find(url)}
    assert stored.keys() == files_in(tmp_path).keys()
    assert all(stored[path] == content for path, content in files_in(tmp_path).items() if "/" in path)
    store.rm(url, recursive=True)
