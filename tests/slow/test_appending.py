"""An output reads as it did until an append is finished, and an unfinished append can be abandoned."""

import datasets
import pytest

import beam_tok
from beam_tok import BeamTokError, ConfigError, InputError
from beam_tok.pipeline.plan.owner import Owner
from tests.slow.test_harmless import go, stopping_after
from tests.sources.reading import read
from tests.support import cli, make_texts, run_job, tokenizer_folder, write_jsonl


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "data/a.jsonl", make_texts(30, words=(5, 30))).parent


def files(output):
    visible = (path for path in output.path.rglob("*") if path.is_file() and ".beam_tok" not in path.parts)
    return {path.relative_to(output.path): path.read_bytes() for path in visible}


def loaded(output, *name):
    rows = datasets.load_dataset(str(output.path), *name, split="train", cache_dir=output.path.parent / "arrow")
    return list(rows["text" if name else "input_ids"])


def opened(output):
    return [row["input_ids"].tolist() for row in beam_tok.open_dataset(output.path)]


def failed_append(data, output, **settings):
    """The first new file is written, in several shards, before the second one stops the append."""
    write_jsonl(data / "b.jsonl", make_texts(200, seed=1, words=(5, 30)))
    write_jsonl(data / "c.jsonl", ["fine", {"text": 5}])
    with pytest.raises(InputError, match="are bad"):
        go(data, output.path, append=True, on_bad_record="skip", max_bad_share=0.001, **settings)
    assert len(list(output.path.glob("train/*"))) > len(output.shards()) + 1


@pytest.mark.parametrize("edit", ["", "Licence: my notes\n"])
@pytest.mark.parametrize("settings", [{}, {"dedup": "exact", "validation": {"fraction": 0.2}}])
def test_a_failed_append_leaves_the_old_rows_and_can_be_abandoned(data, tmp_path, caplog, settings, edit):
    settings = {**settings, "save_documents": True}
    output = go(data, tmp_path / "out", on_bad_record="skip", **settings)
    with open(output.path / "README.md", "a") as card:
        card.write(edit)
    before, rows, texts = files(output), opened(output), loaded(output, "documents")
    failed_append(data, output, **settings)
    assert "To abandon it, take the new files or sources away" in caplog.text
    assert (opened(output), loaded(output), loaded(output, "documents")) == (rows, rows, texts)
    assert beam_tok.verify_output(output.path, against_source="all").problems == []
    assert go(output.path / "documents", tmp_path / "again").totals["documents_read"] == len(texts)
    for pattern in ("out", "out/documents", "ou*/documents", "out/documents/*.parquet", "**/documents/*.parquet"):
        assert read(tmp_path / pattern).texts == texts
    (data / "c.jsonl").unlink()
    with pytest.raises(ConfigError, match=r"new files: .*b\.jsonl.*--append.*To abandon it"):
        go(data, output.path, on_bad_record="skip", **settings)
    (data / "b.jsonl").unlink()
    assert files(go(data, output.path, on_bad_record="skip", **settings)) == before
    assert "is abandoned" in caplog.text


@pytest.mark.parametrize("dedup", ["none", "exact"])
def test_a_failed_append_continues_once_its_bad_file_is_repaired(data, tmp_path, dedup):
    settings = {"dedup": dedup, "on_bad_record": "skip"}
    output, clean = (go(data, tmp_path / name, **settings) for name in ("out", "clean"))
    failed_append(data, output, dedup=dedup)
    kept = output.path / f"train/data-{len(output.shards()):05}-000.parquet"
    written = kept.stat().st_mtime_ns
    write_jsonl(data / "c.jsonl", ["repaired"])
    for each in (output, clean):
        go(data, each.path, append=True, **settings)
    assert output.digests() == clean.digests()
    assert (kept.stat().st_mtime_ns == written) == (dedup == "none")
    assert (output.path / "README.md").read_text() == (clean.path / "README.md").read_text()
    assert loaded(output) == opened(clean)
    (data / "c.jsonl").unlink()
    with pytest.raises(ConfigError, match="is no longer read"):
        go(data, output.path, **settings)


def test_an_append_can_be_abandoned_after_any_of_its_writes(data, tmp_path, monkeypatch):
    output = go(data, tmp_path / "out", dedup="exact")
    before, rows = files(output), opened(output)
    for writes in range(0, 100, 2):
        new = write_jsonl(data / "b.jsonl", make_texts(5, seed=writes + 1, words=(5, 30)))
        with monkeypatch.context() as patch:
            stopping_after(writes, patch)
            try:
                go(data, output.path, append=True, dedup="exact")
                break
            except BeamTokError:
                pass
        assert opened(output) == rows
        assert beam_tok.verify_output(output.path).problems == []
        new.unlink()
        assert files(go(data, output.path, dedup="exact")) == before
    assert writes > 6
    assert output.totals["documents_written"] == 35
    assert beam_tok.verify_output(output.path, against_source="all").ok


def test_a_live_append_is_not_abandoned_and_overwrite_removes_a_dead_one(data, tmp_path, monkeypatch):
    output = go(data, tmp_path / "out", on_bad_record="skip")
    before = files(output)
    failed_append(data, output)
    for name in ("b.jsonl", "c.jsonl"):
        (data / name).unlink()
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="is appending to"):
        patch.setattr(Owner, "is_another_live_process", True)
        go(data, output.path, on_bad_record="skip")
    assert files(go(data, output.path, overwrite=True, on_bad_record="skip")) == before


def test_the_tools_read_an_output_while_a_chat_source_is_being_appended(tmp_path):
    pairs = {"name": "pairs", "prompt": "{q}", "completion": "{a}"}
    pairs["path"] = write_jsonl(tmp_path / "pairs.jsonl", [{"q": "Where?", "a": "By the mill."}])
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "For flour."}]
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"messages": turns}, {"messages": 5}])
    settings = {"tokenizer": tokenizer_folder("smollm2"), "on_bad_record": "skip", "max_bad_share": 0.1}
    output = run_job(pairs, tmp_path / "out", **settings)
    before = files(output)
    with pytest.raises(InputError, match="are bad"):
        run_job([pairs, {"name": "chats", "path": chats, "chat": True}], output.path, append=True, **settings)
    assert beam_tok.verify_output(output.path, against_source="all").problems == []
    assert cli("inspect", output.path).status == cli("report", output.path, "--to", tmp_path / "r.html").status == 0
    assert cli("export", output.path, "--format", "npy", "--to", tmp_path / "npy").status == 0
    assert files(run_job(pairs, output.path, **settings)) == before
