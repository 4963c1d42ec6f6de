import json
import shutil
import subprocess
import sys

import fsspec
import pytest

import beam_tok
from beam_tok.output.folder import Folder
from tests.support import cli, write_jsonl
from tests.tools.export.readers import files_in

FORMATS = ["megatron", "npy", "levanter"]


def export(output, to, format="npy", *flags):
    return cli("export", output, "--format", format, "--to", to, *flags)


@pytest.fixture
def copy(made, tmp_path):
    return shutil.copytree(made("padded").path, tmp_path / "copy")


def test_the_command_prints_each_folder_and_needs_no_beam(made, tmp_path):
    code = (
        "import sys; from beam_tok.cli import execute; sys.exit(execute(sys.argv[1:]) or 'apache_beam' in sys.modules)"
    )
    arguments = ["export", made("padded").path, "--format", "npy", "--to", tmp_path]
    out = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True).stdout
    lines = [line.replace(",", "").split() for line in out.splitlines() if line.startswith(("train/", "validation/"))]
    assert (len(lines), sum(int(line[2]) for line in lines)) == (4, made("padded").totals["tokens"])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["npy", "--sequences-per-shard", 2], ["npy", "--sequences-per-shard", 50]),
        (["levanter"], ["megatron"]),
        (["megatron"], ["npy"]),
    ],
)
def test_a_different_export_needs_overwrite_and_leaves_only_foreign_files(made, tmp_path, first, second):
    output, to = made("padded").path, tmp_path / "to"
    export(output, to, *second)
    fresh = files_in(to)
    shutil.rmtree(to)
    export(output, to, *first)
    foreign = {"notes.txt": b"a", "train/web/shard_77777.npy": b"b", "train/web/part-00009-of-00010.bin": b"c"}
    for path, content in foreign.items():
        (to / path).write_bytes(content)
    before = files_in(to)

    refused = export(output, to, *second)
    assert (refused.status, "--overwrite" in refused.err, files_in(to)) == (2, True, before)
    result = export(output, to, *second, "--overwrite")
    assert (result.status, files_in(to)) == (0, fresh | foreign)
    assert ("shard_77777.npy" in result.err) == (second[0] == "npy")
    assert all(any(path.iterdir()) for path in to.rglob("*") if path.is_dir())


def test_other_shards_need_overwrite_too(made, tmp_path):
    export(made("padded").path, tmp_path)
    assert "of other shards" in export(made("mixed").path, tmp_path).err
    assert export(made("mixed").path, tmp_path, "npy", "--overwrite").status == 0
    assert [path.name for path in (tmp_path / "train").iterdir()] == ["shard_00000.npy"]


@pytest.mark.parametrize("format", FORMATS)
def test_the_same_export_again_mends_it(made, tmp_path, format):
    export(made("padded").path, tmp_path, format)
    whole = files_in(tmp_path)
    (tmp_path / max(whole)).unlink()
    assert (export(made("padded").path, tmp_path, format).status, files_in(tmp_path)) == (0, whole)


@pytest.mark.parametrize("writes", [0, 1, 2, 9])
def test_an_export_that_stops_leaves_whole_files_that_the_next_one_clears(made, tmp_path, monkeypatch, writes):
    output, to = made("padded").path, tmp_path / "to"
    export(output, tmp_path / "whole", "npy", "--sequences-per-shard", 2)
    export(output, to, "megatron")
    fresh = files_in(to)
    write, left = Folder.write, iter(range(writes))

    def stopping(folder, path, content):
        if next(left, None) is None:
            raise KeyboardInterrupt
        write(folder, path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "write", stopping)
        assert export(output, to, "npy", "--sequences-per-shard", 2, "--overwrite").status == 130
    visible = {path: content for path, content in files_in(to).items() if path[0] != "."}
    assert visible.items() <= (files_in(tmp_path / "whole") if writes else fresh).items()
    assert ("export.json" in visible) == (writes == 0)
    assert (export(output, to, "megatron").status, files_in(to)) == (0, fresh)


@pytest.mark.parametrize(
    ("format", "path"),
    [
        ("npy", "train/web/shard_00000.npy"),
        ("npy", "export.json"),
        ("megatron", "blend.txt"),
        ("levanter", "train/shard_ledger.json"),
    ],
)
def test_a_foreign_file_is_never_replaced(made, tmp_path, format, path):
    (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / path).write_bytes(b"{}")
    result = export(made("padded").path, tmp_path, format, "--overwrite")
    assert (result.status, path in result.err, files_in(tmp_path)) == (2, True, {path: b"{}"})


@pytest.mark.parametrize(
    "to", ["copy", "copy/train", "copy/validation/x", "copy/tokenizer", "copy/x/../train/y", "link/x", "copy/README.md"]
)
def test_the_outputs_own_folders_are_refused(copy, tmp_path, to):
    (tmp_path / "link").symlink_to(copy / "train")
    before = files_in(copy)
    result = export(copy, tmp_path / to, "npy", "--overwrite")
    assert (result.status, "--to" in result.err, files_in(copy)) == (2, True, before)


def test_another_output_is_refused_but_a_new_folder_in_our_own_is_not(made, copy):
    assert "is the output of a run" in export(made("mixed").path, copy).err
    assert export(copy, copy / "training").status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["levanter", "--write-batch-size", 0], "--write-batch-size is 0; set it to 1 or more"),
        (["npy", "--sequences-per-shard", -1], "--sequences-per-shard is -1"),
        (["npy", "--workers", 0], "--workers is 0"),
        (["megatron", "--sequences-per-shard", 8], "belongs to the npy format"),
        (["mds"], "megatron"),
        (["npy", "--to", ""], "--to is empty"),
        (["npy", "--to", "http://localhost/x"], "a folder or an object store"),
        (["npy", "--to", "memory://user:secret@x/y"], "holds a password"),
    ],
)
def test_a_wrong_command_writes_nothing(made, tmp_path, arguments, message):
    result = export(made("padded").path, tmp_path, *arguments)
    assert (result.status, message in result.err, files_in(tmp_path)) == (2, True, {})


def test_a_destination_below_a_file_is_a_wrong_command(copy):
    result = export(copy, copy / "README.md/x")
    assert (result.status, "Can't write" in result.err) == (2, True)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_a_faulty_shard_is_named_and_leaves_no_record(copy, tmp_path, format, fault):
    shard = max(copy.glob("train/*.parquet"))
    if fault == "missing":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[::-1])
    result = export(copy, tmp_path / "to", format)
    assert (result.status, f"{shard} is {fault}" in result.err) == (1, True)
    assert not {"export.json", "blend.txt", "train/shard_ledger.json"} & files_in(tmp_path / "to").keys()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=99), "Upgrade beam-tok"),
        (lambda manifest: manifest["shards"].pop(), "its shards hold"),
        (lambda manifest: manifest["shards"][0].update(sources=["../../x"]), "leads out of the folder"),
    ],
)
def test_a_manifest_that_we_cant_trust_is_refused(copy, tmp_path, change, message):
    manifest = json.loads((copy / "manifest.json").read_text())
    change(manifest)
    (copy / "manifest.json").write_text(json.dumps(manifest))
    result = export(copy, tmp_path / "to")
    assert (result.status, message in result.err, (tmp_path / "to/export.json").exists()) == (1, True, False)


def test_a_folder_without_tokens_is_refused(run, tmp_path):
    assert "has no manifest.json" in export(tmp_path, tmp_path / "to").err
    output = run(write_jsonl(tmp_path / "a.jsonl", ["text"]), save_documents="only")
    assert "holds documents but no tokens" in export(output.path, tmp_path / "to").err


def test_flat_needs_one_source_and_split(made, tmp_path):
    with pytest.raises(beam_tok.ConfigError, match="one source and one split"):
        beam_tok.export(made("padded").path, format="npy", to=tmp_path, flat=True)


def test_urls_give_the_same_files(made, tmp_path):
    store, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    store.put(str(made("padded").path), f"{root}/output", recursive=True)
    for format in ("levanter", "npy"):
        for output, to in ((made("padded").path, tmp_path), (f"memory://{root}/output", f"memory://{root}/to")):
            assert export(output, to, format, "--overwrite").status == 0
        stored = {path.removeprefix(f"{root}/to/"): store.cat_file(path) for path in store.find(f"{root}/to")}
        assert stored == files_in(tmp_path)
    store.rm(root, recursive=True)
