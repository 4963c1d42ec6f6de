"""Whatever state a stopped run's own files are in, the same command ends with the bytes of a clean run."""

import os
import shutil

import pytest

import beam_tok
from beam_tok import ConfigError, RunError
from beam_tok.corpus.step import Corpus
from tests.support import Output, make_texts, write_jsonl

# No damage in a line hides another: each file is still read when the others are lost. A sketch or a survey is read
# only when the decision is lost.
KINDS = [
    ["*/decisions/*/dedup/verdicts/*", "*/receipts/read/*", "*/units/*", "owner", "../train/*"],
    [
        "*/scratch/sketches/survey/*",
        "*/scratch/sketches/dedup/*",
        "*/decisions/*/*/complete",
        "*/trained",
        "plan.json",
        "*/receipts/regrouped/*",
    ],
    ["*/scratch/stages/text/*/*", "*/scratch/stages/ids/*/*", "*/scratch/exchange/[!.]*", "written.json"],
    ["../tokenizer/*", "../documents/*"],
]


def flip_a_digit(path):
    """It leaves JSON valid."""
    content = bytearray(path.read_bytes())
    at = next((n for n in range(len(content) // 3, len(content)) if content[n] in b"234567"), len(content) // 2)
    content[at] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "flipped": flip_a_digit,
    "missing": lambda path: path.unlink(),
}


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The config, a run of it that stopped among its shards, and a clean one."""
    folder = tmp_path_factory.mktemp("stopped")
    for name in "ab":
        write_jsonl(folder / f"data/{name}.jsonl", make_texts(40, words=(5, 30)) + make_texts(9, ord(name), (5, 30)))
    config = {"sources": [folder / "data"], "tokenizer": {"train": {"vocab_size": 330}}, "block_size": "2kB"}
    config |= {
        "filter": {"min_chars": 2},
        "dedup": "exact",
        "shuffle": True,
        "save_documents": True,
        "validation": {"fraction": 0.1},
    }
    beam_tok.run(config, output=folder / "clean", workers=1)
    replace, shards = os.replace, iter(range(2))

    def until_the_third_shard(source, target):
        if "/train/" in target and next(shards, None) is None:
            raise PermissionError("stopped")
        replace(source, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError, match="stopped"):
        patch.setattr(os, "replace", until_the_third_shard)
        beam_tok.run(config, output=folder / "stopped", workers=1)
    return config, folder / "stopped", Output(folder / "clean")


def assert_goes_on(config, out, clean):
    beam_tok.run(config, output=out, workers=1)
    assert (Output(out).digests(), Output(out).totals) == (clean.digests(), clean.totals)
    assert clean.totals["dropped"] == {"duplicate": 40}


def damage_files(out, kinds, damage):
    for kind in kinds:
        paths = sorted((out / ".beam_tok").glob(kind))
        assert paths
        for path in paths[::-2]:
            DAMAGES[damage](path)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("kinds", KINDS, ids=lambda kinds: kinds[0])
def test_each_kind_of_file_is_made_again(stopped, tmp_path, kinds, damage):
    config, folder, clean = stopped
    out = shutil.copytree(folder, tmp_path / "out")
    damage_files(out, kinds, damage)
    assert_goes_on(config, out, clean)


def test_a_power_cut_that_empties_every_file(stopped, tmp_path):
    config, folder, clean = stopped
    out = shutil.copytree(folder, tmp_path / "out")
    for path in filter(os.path.isfile, out.rglob("*")):
        path.write_bytes(b"")
    assert_goes_on(config, out, clean)
    assert beam_tok.verify_output(out, against_source="all").ok


def test_one_blocks_verdict_cannot_stand_in_for_anothers(stopped, tmp_path):
    config, folder, clean = stopped
    out = shutil.copytree(folder, tmp_path / "out")
    first, *others = sorted(out.glob(".beam_tok/*/decisions/*/dedup/verdicts/*"))
    for path in others:
        shutil.copy(first, path)
    shutil.rmtree(next(out.glob(".beam_tok/*/receipts")))
    assert_goes_on(config, out, clean)


def test_a_verdict_that_is_lost_during_the_run_stops_it(stopped, tmp_path, monkeypatch):
    config, _, clean = stopped
    mark_complete, lost = Corpus.mark_complete, []

    def after_losing_one(corpus):
        mark_complete(corpus)
        if list(tmp_path.glob("out/.beam_tok/*/decisions/*/dedup/complete")) and not lost:
            lost.append(max(tmp_path.glob("out/.beam_tok/*/decisions/*/dedup/verdicts/*"), key=os.path.getsize))
            lost[0].unlink()

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"verdicts/.* was damaged or removed"):
        patch.setattr(Corpus, "mark_complete", after_losing_one)
        beam_tok.run(config, output=tmp_path / "out", workers=1)
    assert_goes_on(config, tmp_path / "out", clean)


def test_another_command_cannot_take_the_work_of_a_run_whose_plan_is_lost(stopped, tmp_path):
    config, folder, _ = stopped
    out = shutil.copytree(folder, tmp_path / "out")
    (out / ".beam_tok/plan.json").unlink()
    with pytest.raises(ConfigError, match="an unfinished run without its plan"):
        beam_tok.run(config, output=out, seq_len=8)
    assert Output(out).digests() == Output(folder).digests()
