"""We remove or replace a file only if we have a record that we wrote it, and never one that the run reads."""

import json
import logging
import os
import random
import shutil
import tempfile
from pathlib import Path

import pytest

import beam_tok
from beam_tok import BeamTokError, ConfigError, RunError
from beam_tok.pipeline import writing
from tests.support import ROOT, Output, make_texts, tokenizer_folder, write_jsonl

RELEASE = ROOT / "tests/released/ead7a89"
SEEDS = int(os.environ.get("BEAM_TOK_SEEDS", 6))
TINY = RELEASE / "tokenizer"
USERS_PATHS = [
    *(
        f"{folder}/{name}"
        for folder in ("train", "validation", "documents", "dropped", "bad_records")
        for name in ("crawl-20240101-0001.jsonl", "data-00000-000.parquet", "data-00001-001.parquet", "a/b.txt")
    ),
    *("train/shuffled-00000-000.parquet", "bad_records/data-00000-000.jsonl", "README.md", "manifest.json"),
    *(f"tokenizer/{name}" for name in ("tokenizer.json", "tokenizer.model", "config.json", "tokenizer_config.json")),
    *("notes.txt", ".beam_tok/notes.txt", ".beam_tok/mine/notes.txt", ".beam_tok/tmp/notes.tmp"),
]
SETTINGS = [
    {},
    {"validation": {"fraction": 0.4}, "save_documents": True},
    {"shuffle": True, "dedup": "exact", "save_dropped": True},
    {"save_documents": "only"},
    {"tokenizer": {"train": {"vocab_size": 330}}},
    {"filter": {"min_chars": 10**6}},
]


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "data/a.jsonl", make_texts(30, words=(5, 30)) * 2).parent


def go(data, output, *, overwrite=False, append=False, **settings):
    config = {"sources": [{"path": data}], "tokenizer": TINY, "block_size": "5kB", **settings}
    beam_tok.run(config, output=output, workers=1, overwrite=overwrite, append=append)
    return Output(output)


def put(path, content="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


def stopping_after(writes, monkeypatch):
    """Fails every rename after the first few, wherever the run is by then."""
    replace, left = os.replace, iter(range(writes))

    def until_stopped(source, target):
        if next(left, None) is None:
            raise PermissionError("stopped")
        replace(source, target)

    monkeypatch.setattr(os, "replace", until_stopped)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_sequence_of_commands_harms_a_users_file(data, tmp_path, monkeypatch, caplog, seed):
    rng, out, theirs, ever_ours = random.Random(seed), tmp_path / "out", {}, set()
    if seed % 3 == 0:
        shutil.copytree(RELEASE / rng.choice(["plain", "mixed", "stopped", "trained"]), out)
    settings = {}
    for step in range(7):
        ever_ours |= {path for path in out.rglob("*") if path.is_file() and path not in theirs}
        for path in (out / name for name in rng.sample(USERS_PATHS, rng.choice([0, 1, 2]))):
            if path.name == "README.md" or not (path.exists() or (path.name == "manifest.json" and path in ever_ours)):
                theirs[path] = put(path, json.dumps({"mine": f"{seed} {step} {path.name}"})).read_bytes()
        command = rng.choice(["same", "same", "other", "overwrite", "overwrite", "append"])
        settings = rng.choice(SETTINGS) if command in ("other", "overwrite") else settings
        if command == "append":
            write_jsonl(data / f"more{step}.jsonl", make_texts(3, seed=step + 1))
        caplog.clear()
        with monkeypatch.context() as patch:
            if rng.random() < 0.25:
                stopping_after(rng.randrange(12), patch)
            try:
                go(data, out, overwrite=command == "overwrite", append=command == "append", **settings)
                refusal = None
            except BeamTokError as error:
                refusal = str(error)
        assert {path: path.exists() and path.read_bytes() for path in theirs} == theirs
        if refusal is None:
            in_our_folders = [p for p in theirs if p.parent != out and ".beam_tok" not in p.parts]
            assert all(str(path.relative_to(out)) in caplog.text for path in in_our_folders) or " more" in caplog.text
            faulted = {out / problem.path for problem in beam_tok.verify_output(out).problems}
            assert faulted <= theirs.keys()
        for path in [path for path in theirs if refusal and str(path.relative_to(out)) in refusal]:
            path.unlink()
            del theirs[path]
    for path in theirs:
        path.unlink()
    go(data, out, overwrite=True)
    assert Output(out).digests() == go(data, tmp_path / "clean").digests()


def test_a_first_run_keeps_input_that_is_named_like_a_shard(tmp_path, caplog):
    names = [
        "train/crawl-20240101-0001.jsonl",
        "train/crawl-20240102-0001.jsonl",
        "validation/chat-20240101-120000.jsonl",
    ]
    files = [write_jsonl(tmp_path / "data" / name, ["my only copy"]) for name in names]
    assert go(tmp_path / "data/train", tmp_path / "data").totals["documents_written"] == 2
    assert all(file.exists() for file in files)
    assert all(name in caplog.text for name in names)


def test_a_shard_that_the_user_copied_to_another_split_is_theirs(data, tmp_path, caplog):
    output = go(data, tmp_path / "out")
    copy = put(output.path / "validation" / output.shards()[0].name)
    (output.path / "manifest.json").unlink()
    go(data, output.path)
    assert copy.read_text() == "mine"
    assert "validation/data-00000-000.parquet" in caplog.text


def test_a_file_that_appears_in_a_shards_place_during_the_run_stays(data, tmp_path, monkeypatch):
    path, shard_bytes = tmp_path / "out/train/data-00001-000.parquet", writing.shard_bytes
    monkeypatch.setattr(writing, "shard_bytes", lambda rows: put(path) and shard_bytes(rows))
    with pytest.raises(RunError, match=r"data-00001-000\.parquet is in the way"):
        go(data, tmp_path / "out")
    assert path.read_text() == "mine"


@pytest.mark.parametrize("naming", ["glob", "list", "linked file", "linked folder", "linked output", "beside another"])
def test_overwrite_never_removes_what_the_run_reads(data, tmp_path, naming):
    output = go(data, tmp_path / "out", save_documents="only")
    before, files, target = output.digests(), sorted(output.path.glob("documents/*")), output.path
    (tmp_path / "one.parquet").symlink_to(files[0])
    (tmp_path / "folder").symlink_to(output.path / "documents")
    (tmp_path / "other").symlink_to(output.path)
    path = {
        "list": files,
        "linked file": tmp_path / "one.parquet",
        "linked folder": tmp_path / "folder",
        "beside another": [f"{target}/documents/*.parquet", data],
    }.get(naming, f"{target}/documents/*.parquet")
    with pytest.raises(ConfigError, match=r"Give another output"):
        go(path, tmp_path / "other" if naming == "linked output" else target, overwrite=True)
    assert output.digests() == before
    assert beam_tok.verify_output(target).ok


def test_overwrite_never_removes_what_a_filter_reads(data, tmp_path):
    output = go(data, tmp_path / "out", save_documents="only")
    custom = {"path": "collections.OrderedDict", "args": {"seen": str(output.path / "documents")}}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ConfigError, match="which it would also remove"):
        patch.setattr("collections.OrderedDict", lambda document, seen: True)
        go(data, output.path, overwrite=True, filter={"custom": custom})


@pytest.mark.parametrize("record", ["kept", "lost", "of the first release"])
def test_a_users_tokenizer_in_the_output_stays_theirs(data, tmp_path, record):
    own = shutil.copytree(TINY, tmp_path / "out/tokenizer")
    before = {path: path.read_bytes() for path in own.iterdir()}
    output = go(data, own.parent, tokenizer=own)
    if record != "kept":
        (output.path / ".beam_tok/written.json").unlink()
    if record == "of the first release":
        manifest = output.manifest
        del manifest["tokenizer_files"]
        (output.path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ConfigError, match=r"didn't write: tokenizer/tokenizer\.json"):
        go(data, output.path, overwrite=True, tokenizer=tokenizer_folder("bert"))
    go(data, output.path, overwrite=True, tokenizer=own)
    go(data, output.path, overwrite=True, save_documents="only")
    assert {path: path.read_bytes() for path in own.iterdir()} == before


def test_our_copy_of_the_tokenizer_can_serve_the_run_that_replaces_its_output(data, tmp_path):
    output = go(data, tmp_path / "out")
    go(data, output.path, overwrite=True, tokenizer=output.path / "tokenizer", pack={"seq_len": 8})
    assert beam_tok.verify_output(output.path).ok
    go(data, output.path, overwrite=True, save_documents="only")
    assert not list(output.path.glob("tokenizer/*"))


@pytest.mark.parametrize("released", [False, True])
def test_an_edited_card_is_kept_by_every_command(data, tmp_path, caplog, released):
    out = shutil.copytree(RELEASE / "plain", tmp_path / "out") if released else go(data, tmp_path / "out").path
    card = put(out / "README.md", edited := (out / "README.md").read_text() + "Licence: my notes\n")
    go(data, out, overwrite=True, pack={"seq_len": 8})
    assert "README.md has text that beam-tok didn't write" in caplog.text
    go(data, out, pack={"seq_len": 8})
    write_jsonl(data / "b.jsonl", ["more"])
    go(data, out, append=True, pack={"seq_len": 8})
    assert card.read_text() == edited
    card.unlink()
    go(data, out, pack={"seq_len": 8})
    assert "8 tokens per row" in card.read_text()


def test_edited_tokenizer_settings_stay_and_a_damaged_model_is_set_aside(data, tmp_path, caplog):
    output = go(data, tmp_path / "out")
    settings = put(output.path / "tokenizer/tokenizer_config.json", '{"chat_template": "mine"}')
    model = put(output.path / "tokenizer/tokenizer.json", '{"another": "model"}')
    with caplog.at_level(logging.WARNING):
        go(data, output.path)
    assert settings.read_text() == '{"chat_template": "mine"}'
    assert model.read_bytes() == (TINY / "tokenizer.json").read_bytes()
    (kept,) = output.path.glob(".beam_tok/set_aside/*/tokenizer/tokenizer.json")
    assert kept.read_text() == '{"another": "model"}'
    assert str(kept.relative_to(output.path)) in caplog.text


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a second file system")
def test_a_split_may_be_a_link_to_another_disk(data, tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        (tmp_path / "out").mkdir()
        (tmp_path / "out/train").symlink_to(elsewhere)
        for settings in ({}, {"overwrite": True, "block_size": "1MB"}):
            output = go(data, tmp_path / "out", **settings)
            assert beam_tok.verify_output(output.path, against_source="all").ok
            assert sorted(path.name for path in Path(elsewhere).iterdir()) == [path.name for path in output.shards()]


def test_training_replaces_only_a_model_that_we_trained(data, tmp_path):
    model = shutil.copy(tokenizer_folder("t5") / "spiece.model", tmp_path)
    with pytest.raises(ConfigError, match="is no model that beam-tok trained"):
        beam_tok.train_tokenizer(input=data, to=model, vocab_size=330, overwrite=True)
    assert Path(model).read_bytes() == (tokenizer_folder("t5") / "spiece.model").read_bytes()
    shutil.copy(RELEASE / "trained/tokenizer/tokenizer.model", model)
    assert beam_tok.train_tokenizer(input=data, to=model, vocab_size=330, overwrite=True).vocab_size == 330


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_damaged_receipt_vouches_for_no_file_that_merely_shares_its_name(data, tmp_path, is_finished):
    output = go(data, tmp_path / "out")
    names = ["train/data-00000-000.bin", "train/backup/data-00000-000.parquet", "documents/data-00000-000.txt"]
    theirs = [put(output.path / name) for name in names]
    next(output.path.glob(".beam_tok/*/receipts/read/data-00000-000.json")).write_bytes(b"")
    if not is_finished:
        (output.path / "manifest.json").unlink()
    go(data, output.path, overwrite=True, pack={"seq_len": 8})
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert {len(row["input_ids"]) for row in output.rows()} == {8}


def test_a_tokenizer_that_the_first_release_may_have_adopted_is_set_aside(data, tmp_path):
    out = shutil.copytree(RELEASE / "plain", tmp_path / "renamed")
    go(data, out, overwrite=True, tokenizer=tokenizer_folder("bert"))
    (kept,) = out.glob(".beam_tok/set_aside/*/tokenizer/tokenizer.json")
    assert kept.read_bytes() == (TINY / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("edit", ["", "Licence: my notes\n"])
def test_what_the_first_release_wrote_and_never_recorded_is_not_removed(data, tmp_path, edit):
    out = shutil.copytree(RELEASE / "mixed", tmp_path / "out")
    card = put(out / "README.md", text := (out / "README.md").read_text() + edit)
    for path in (out / "manifest.json", *out.glob(".beam_tok/*/receipts/regrouped/*1-000.json")):
        path.unlink()
    with pytest.raises(ConfigError, match=r"didn't write: train/shuffled-00001-000\.parquet\..*Move them"):
        go(data, out, overwrite=True, shuffle=True)
    (out / "train/shuffled-00001-000.parquet").rename(tmp_path / "moved.parquet")
    go(data, out, overwrite=True, shuffle=True)
    assert card.read_text() == text
    assert beam_tok.verify_output(out).ok


@pytest.mark.parametrize("name", ["ead7a89/mixed", "ead7a89/stopped", "5b952bf/stopped", "5b952bf-features/masked"])
def test_overwriting_an_older_output_removes_only_what_it_recorded(data, tmp_path, name):
    out = shutil.copytree(RELEASE.parent / name, tmp_path / "out")
    recorded = set(out.glob("[!.]*/*.parquet"))
    names = [f"bad_records/{max(recorded).stem}.jsonl", "train/web-00009-000.parquet", "tokenizer/notes.txt"]
    theirs = [put(out / name) for name in names]
    go(data, out, overwrite=True)
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert not any(path.exists() for path in recorded)


def test_an_older_card_that_nothing_records_stays(data, tmp_path, caplog):
    out = shutil.copytree(RELEASE.parent / "5b952bf-features/masked", tmp_path / "out")
    card = (out / "README.md").read_text()
    shutil.rmtree(out / ".beam_tok")
    go(data, out, overwrite=True)
    assert (out / "README.md").read_text() == card
    assert "README.md" in caplog.text


def test_an_edited_manifest_is_set_aside(data, tmp_path):
    output = go(data, tmp_path / "out")
    put(output.path / "manifest.json", json.dumps({**output.manifest, "note": "mine"}))
    go(data, output.path)
    assert "mine" in next(output.path.glob(".beam_tok/set_aside/*/manifest.json")).read_text()


@pytest.mark.parametrize(("target", "message"), [("train", "are one place"), ("gone", "which isn't there")])
def test_a_link_that_cannot_serve_is_named(data, tmp_path, target, message):
    (tmp_path / "out/train").mkdir(parents=True)
    (tmp_path / "out/validation").symlink_to(target)
    with pytest.raises(ConfigError, match=message):
        go(data, tmp_path / "out")


def test_a_lost_plan_is_stored_again_once_the_trained_model_is_at_its_path(data, tmp_path):
    tokenizer = {"path": tmp_path / "ours.model", "train": {"vocab_size": 330}}
    output = go(data, tmp_path / "out", tokenizer=tokenizer)
    digests = output.digests()
    for name in (".beam_tok/plan.json", ".beam_tok/written.json", "manifest.json", "README.md"):
        (output.path / name).write_bytes(b"")
    assert go(data, output.path, tokenizer=tokenizer).digests() == digests
    assert "Tokenized corpus" in (output.path / "README.md").read_text()
