"""An export loses no file of a user's, whatever its name."""

import json
import random

import pytest

from beam_tok.output.folder import Folder
from tests.support import make_texts, write_jsonl
from tests.tools.export.readers import files_in
from tests.tools.export.test_destination import export

SHARD = "train/web/shard_00000.npy"


@pytest.fixture
def output(made):
    return made("padded").path


def put(path, content=b"mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    return path


def as_first_release(to):
    record = json.loads((to / "export.json").read_text())
    del record["checksums"]
    (to / "export.json").write_text(json.dumps(record))


def test_files_in_the_hidden_folder_empty_folders_and_links_stay(output, tmp_path):
    to = tmp_path / "to"
    export(output, to, "levanter")
    mine = [put(to / ".beam_tok/notes.txt"), put(to / ".beam_tok/tmp/notes.tmp")]
    (to / "train/web/empty").mkdir()
    (tmp_path / "nothing").mkdir()
    (to / "validation/web/link").symlink_to(tmp_path / "nothing")
    assert export(output, to, "npy", "--overwrite").status == 0
    assert all(path.exists() for path in (*mine, to / "train/web/empty", to / "validation/web/link"))


def test_a_replaced_file_stops_an_export_that_needs_its_name_and_outlives_one_that_doesnt(output, tmp_path):
    export(output, tmp_path)
    put(tmp_path / SHARD)
    before = files_in(tmp_path)
    refused = export(output, tmp_path, "npy", "--sequences-per-shard", 7, "--overwrite")
    assert (refused.status, SHARD in refused.err, files_in(tmp_path)) == (2, True, before)
    result = export(output, tmp_path, "megatron", "--overwrite")
    assert (result.status, SHARD in result.err) == (0, True)
    assert {path: held for path, held in files_in(tmp_path).items() if path.endswith(".npy")} == {SHARD: b"mine"}


def test_mending_keeps_what_a_changed_file_held(output, tmp_path):
    export(output, tmp_path)
    whole = files_in(tmp_path)
    put(tmp_path / SHARD)
    put(tmp_path / "train/code/shard_00000.npy", b"")
    result = export(output, tmp_path)
    (copy,) = tmp_path.glob(f"{SHARD}.changed-*")
    assert (result.status, copy.name in result.err) == (0, True)
    assert files_in(tmp_path) == whole | {f"train/web/{copy.name}": b"mine"}


def edit_weights(to, blend):
    tokens = json.loads((to / "blend.json").read_text())["train"][0].encode()
    return put(to / blend, (to / blend).read_bytes().replace(tokens, tokens + b"0", 1)).read_bytes()


@pytest.mark.parametrize("blend", ["blend.txt", "blend.json"])
def test_edited_weights_stay(output, tmp_path, blend):
    export(output, tmp_path, "megatron")
    edited = edit_weights(tmp_path, blend)
    for arguments in (["megatron"], ["megatron"], ["npy", "--overwrite"]):
        result = export(output, tmp_path, *arguments)
        assert (result.status, blend in result.err, (tmp_path / blend).read_bytes()) == (0, True, edited)
    assert [path.name for path in tmp_path.glob("blend.*")] == [blend]


@pytest.mark.parametrize("format", ["megatron", "npy"])
@pytest.mark.parametrize("blend", ["blend.txt", "blend.json"])
def test_edited_weights_outlast_an_export_of_the_first_release(output, tmp_path, blend, format):
    export(output, tmp_path, "megatron")
    edited = edit_weights(tmp_path, blend)
    as_first_release(tmp_path)
    before, refused = files_in(tmp_path), export(output, tmp_path, format)
    assert (refused.status, "--overwrite" in refused.err, files_in(tmp_path)) == (2, True, before)
    result = export(output, tmp_path, format, "--overwrite")
    (kept,) = tmp_path.glob(f"{blend}.changed-*" if format == "megatron" else blend)
    assert (result.status, kept.name in result.err, kept.read_bytes()) == (0, True, edited)
    assert bool(list(tmp_path.rglob("*.bin"))) == (format == "megatron")


def test_a_moved_export_gets_new_blends_and_is_replaced_whole(output, tmp_path):
    export(output, tmp_path / "old", "megatron")
    to = (tmp_path / "old").rename(tmp_path / "new")
    assert export(output, to, "megatron").err == ""
    assert f"{to}/train" in (to / "blend.txt").read_text()
    export(output, tmp_path / "fresh")
    assert (export(output, to, "npy", "--overwrite").err, files_in(to)) == ("", files_in(tmp_path / "fresh"))


def test_a_stopped_export_owns_only_what_it_wrote(output, tmp_path, monkeypatch):
    write = Folder.write

    def stopping(folder, path, content):
        if path == SHARD:
            raise KeyboardInterrupt
        write(folder, path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "write", stopping)
        assert export(output, tmp_path).status == 130
    put(tmp_path / SHARD)
    result = export(output, tmp_path, "npy", "--overwrite")
    assert (result.status, f"since: {SHARD}. " in result.err, (tmp_path / SHARD).read_bytes()) == (2, True, b"mine")


def test_a_file_that_was_moved_and_linked_stays_so(output, tmp_path):
    to = tmp_path / "to"
    export(output, to)
    (to / SHARD).symlink_to((to / SHARD).rename(tmp_path / "moved.npy"))
    assert export(output, to).status == 0
    assert export(output, to, "npy", "--sequences-per-shard", 7, "--overwrite").status == 2
    assert export(output, to, "megatron", "--overwrite").status == 0
    assert (to / SHARD).is_symlink() and (to / SHARD).exists()


@pytest.mark.parametrize("name", ["blend.txt", "export.json"])
def test_a_broken_link_is_not_replaced(output, tmp_path, name):
    (tmp_path / name).symlink_to("unmounted")
    assert (export(output, tmp_path, "megatron").status, (tmp_path / name).is_symlink()) == (2, True)


def test_a_linked_folder_is_written_through_unless_it_leads_astray(output, tmp_path):
    to, disk = tmp_path / "to", tmp_path / "disk"
    for folder in (to, disk):
        folder.mkdir()
    (to / "train").symlink_to(disk)
    for target, message in ((output / "train", "among the files"), (disk, "are one folder")):
        (to / "validation").symlink_to(target)
        assert message in export(output, to).err
        (to / "validation").unlink()
    assert [export(output, to, format, "--overwrite").status for format in ("megatron", "npy")] == [0, 0]
    assert (to / "train").is_symlink()
    assert sorted(files_in(disk)) == ["code/shard_00000.npy", "web/shard_00000.npy"]


def test_a_file_that_the_run_reads_stays(output, run, tmp_path):
    to = tmp_path / "to"
    export(output, to, "megatron")
    reader = run([{"path": to / "blend.txt"}, {"path": write_jsonl(tmp_path / "data/a.jsonl", make_texts(3)).parent}])
    result = export(reader.path, to, "npy", "--overwrite")
    assert (result.status, "blend.txt" in result.err, (to / "blend.txt").exists()) == (0, True, True)
    assert 'lies in the input of source "data_1"' in export(reader.path, tmp_path / "data/npy").err


@pytest.mark.parametrize("seed", range(4))
def test_no_sequence_of_exports_loses_what_a_user_wrote(made, tmp_path, seed):
    rng, mine = random.Random(seed), {}
    names = [SHARD, "blend.txt", "train/web/part-00000-of-00001.idx", "train/shard_00000.npy", ".beam_tok/x"]
    for step in range(12):
        if rng.random() < 0.4:
            name = rng.choice(names)
            mine[name] = put(tmp_path / name, f"mine {step}".encode()).read_bytes()
        format, flags = rng.choice(["npy", "megatron"]), rng.choice([[], ["--overwrite"]])
        assert export(made(rng.choice(["padded", "mixed"])).path, tmp_path, format, *flags).status in (0, 2)
        assert set(mine.values()) <= set(files_in(tmp_path).values())
