"""What the launcher and the last task do must not grow much with the corpus. Small limits stand in for a large one."""

import shutil
import threading

import pytest

from beam_tok import RunError
from beam_tok.output import ownership
from beam_tok.output.folder import Folder
from beam_tok.pipeline import finishing, passes
from beam_tok.storage import store
from tests.support import make_texts, write_jsonl
from tests.tools.verify.forging import flip_a_byte


@pytest.fixture
def source(tmp_path):
    texts = make_texts(150)
    return write_jsonl(tmp_path / "a.jsonl", [*texts, *texts[::3]])


@pytest.mark.parametrize("settings", [{}, {"shuffle": True}])
def test_receipts_that_several_tasks_add_up_give_the_same_manifest(run, source, monkeypatch, settings):
    whole, finish, counts = run(source, block_size=4000, **settings), finishing.finish, []

    def watched(worker, sums):
        counts.append(len(sums := list(sums)))
        assert not any(receipt.counts for each in sums for receipt in each.receipts)
        return finish(worker, sums)

    monkeypatch.setattr(passes, "RECEIPTS_FOR_A_TASK", 5)
    monkeypatch.setattr(finishing, "finish", watched)
    spread = run(source, block_size=4000, workers=2, **settings)
    assert spread.manifest | {"config": None} == whole.manifest | {"config": None}
    assert 1 < counts[0] < len(whole.digests()) / 3


@pytest.mark.parametrize("is_finished", [True, False])
def test_the_launcher_of_a_resume_reads_no_shard_and_workers_repair_a_damaged_one(
    run, source, monkeypatch, is_finished
):
    settings = {"block_size": 4000, "dedup": "exact"}
    output, read, in_launcher = run(source, **settings), Folder.read_if_present, []
    clean, (damaged, *sound) = output.digests(), sorted(output.path.glob("train/*"))
    times = [path.stat().st_mtime_ns for path in sound]
    flip_a_byte(damaged)
    if not is_finished:
        (output.path / "manifest.json").unlink()

    def watched(folder, path):
        if threading.current_thread().name not in ("worker", "progress"):
            in_launcher.append(path)
        return read(folder, path)

    monkeypatch.setattr(ownership, "MOST_RECEIPTS_READ", 3)
    monkeypatch.setattr(Folder, "read_if_present", watched)
    assert run(source, output=output.path, **settings).digests() == clean
    assert [path.stat().st_mtime_ns for path in sound] == times
    assert "manifest.json" in in_launcher and not [path for path in in_launcher if path.startswith("train/")]
    assert sum("/receipts/" in path for path in in_launcher) <= 3


def test_a_damaged_verdict_that_the_launcher_does_not_read_is_repaired_by_the_next_launch(run, source, monkeypatch):
    settings = {"block_size": 4000, "dedup": "exact"}
    output = run(source, **settings)
    clean = output.digests()
    monkeypatch.setattr(store, "CHECKED_BYTES", 200_000)  # about three entries
    flip_a_byte(max(output.path.glob(".beam_tok/*/decisions/*/dedup/verdicts/*"), key=lambda path: path.stat().st_size))
    shutil.rmtree(next(output.path.glob(".beam_tok/*/receipts")))
    shutil.rmtree(output.path / "train")
    with pytest.raises(RunError, match="was damaged or removed"):
        run(source, output=output.path, **settings)
    assert run(source, output=output.path, **settings).digests() == clean
