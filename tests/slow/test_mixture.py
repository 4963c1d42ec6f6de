"""pipelines/mixture.py, against nested_learning's rule: ids and EOS end to end, cut evenly, the rest dropped."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import yaml

from beam_tok.cli import execute
from pipelines import mixture
from tests.services.hub import hub_server
from tests.support import ROOT, make_texts, write_jsonl

LINES, WEB = make_texts(150, seed=1), [f"{text}\nA second line." for text in make_texts(90, seed=2)]
MIXTURE = """\
name: small_mix
tokenizer_output_dir: artifacts/tokenizer/small_mix
datasets:
  - name: filtered text
    dataset: text
    split: train
    text_column: text
    data_files: data/filtered/lines.txt
    seq_len: 64
    sequences_per_shard: 50
    output_dir: data/shards/lines
    max_records: null
  - name: web
    dataset: acme/web
    subset: 20231101.en
    text_column: content
    sample_limit: 40
    seq_len: 32
    max_records: 70
"""


def jsonl(texts):
    return "".join(json.dumps({"content": text}) + "\n" for text in texts)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data/filtered").mkdir(parents=True)
    Path("data/filtered/lines.txt").write_text("\n".join(LINES) + "\n", encoding="utf-8")


@pytest.fixture
def hub(tmp_path):
    files = [{"split": split, "path": f"en/{split}-*"} for split in ("test", "validation")]
    card = yaml.safe_dump({"configs": [{"config_name": "20231101.en", "data_files": files}]})
    data = {"en/validation-0.jsonl": jsonl(WEB[:50]), "en/validation-1.jsonl": jsonl(WEB[50:])}
    with hub_server(tmp_path / "hub") as server:
        server.push("acme/web", {"README.md": f"---\n{card}---\n", "en/test-0.jsonl": jsonl(["unread"]), **data})
        yield server


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("model") / "spm"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_prefix=prefix, vocab_size=90, minloglevel=2
    )
    return f"{prefix}.model"


def check_shards(folder, texts, model, seq_len, sequences_per_shard=1024, eos=None):
    """Return the statistics that these texts must get."""
    processor = sentencepiece.SentencePieceProcessor(model_file=model)
    ids = [id for text in texts for id in (*processor.encode(text), processor.eos_id() if eos is None else eos)]
    rows = np.reshape(ids[: len(ids) // seq_len * seq_len], (-1, seq_len))
    files = sorted(Path(folder).rglob("*.npy"))
    starts = range(0, len(rows), sequences_per_shard)
    assert files == [Path(folder, f"shard_{number:05}.npy") for number in range(len(starts))]
    for file, start in zip(files, starts, strict=True):
        np.testing.assert_array_equal(np.load(file), rows[start:][:sequences_per_shard].astype(np.int32), strict=True)
    return {
        "records": len(texts),
        "sequences": len(rows),
        "tokens": len(ids),
        "shards": len(files),
        "output_dir": folder,
    }


def shard(model, *flags, **entry):
    lines = {"name": "a", "dataset": "text", "data_files": "data/filtered/lines.txt", "seq_len": 16}
    Path("mix.yaml").write_text(yaml.safe_dump({"datasets": [lines | entry]}))
    return execute(["mix.yaml", "--tokenizer-path", model, "--workers", "1", *flags], mixture.command)


def test_a_mixture_file_gives_the_tokenizer_shards_and_statistics(hub):
    Path("mix.yaml").write_text(MIXTURE)
    command = [sys.executable, ROOT / "pipelines/mixture.py", "mix.yaml", "--vocab-size=400", "--no-hard-vocab-limit"]
    done = subprocess.run([*command, "--log-file", "logs/stats.json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 'no split "train", so "validation" is read' in done.stderr

    trained = "artifacts/tokenizer/small_mix/spm_400_unigram.model"
    lines = check_shards("data/shards/lines", LINES, trained, 64, 50)
    web = check_shards("data/shards/web", WEB[:70], trained, 32)
    assert json.loads(Path("logs/stats.json").read_text()) == {
        "manifest": "mix.yaml",
        "stats": [
            {"name": "filtered text", "dataset": "text", "subset": None, **lines},
            {"name": "web", "dataset": "acme/web", "subset": "20231101.en", **web},
        ],
    }
    assert not list(Path("data").rglob("*.parquet"))


def test_a_tokenizer_that_exists_is_kept_and_a_changed_entry_leaves_no_stale_shard(model):
    before = Path(model).read_bytes()
    assert shard(model, sequences_per_shard=20, max_records=0) == 0
    check_shards("data/shards/a", LINES, model, 16, 20)
    assert shard(model, sequences_per_shard=20, max_records=9, eos_id=0) == 0
    expected = check_shards("data/shards/a", LINES[:9], model, 16, 20, eos=0)
    assert json.loads(Path("data/mixtures/mixture_stats.json").read_text())["stats"][0].items() >= expected.items()
    assert Path(model).read_bytes() == before


def test_documents_keep_their_order_across_files_and_blocks(model, monkeypatch, capsys):
    monkeypatch.setattr("beam_tok.sources.builder.MAX_RECORDS_IN_BLOCK", 7)
    write_jsonl("data/json/0.jsonl", [*WEB[:5], {"text": None}])
    write_jsonl("data/json/1.jsonl", WEB[5:])
    assert shard(model, dataset="json", data_files={"test": "absent", "train": "data/json/*.jsonl"}, split="dev") == 0
    check_shards("data/shards/a", WEB, model, 16)
    assert "skipped: 1 empty_text" in capsys.readouterr().out


def test_text_shorter_than_a_sequence_gives_no_shard(model):
    assert shard(model, seq_len=4096, max_records=1) == 0
    assert check_shards("data/shards/a", LINES[:1], model, 4096)["shards"] == 0


def test_shards_of_another_program_are_never_replaced(model, capsys):
    theirs = Path("data/shards/a/shard_00000.npy")
    theirs.parent.mkdir(parents=True)
    theirs.write_bytes(b"theirs")
    assert (shard(model, "--overwrite"), theirs.read_bytes()) == (2, b"theirs")
    assert "shard_00000.npy" in capsys.readouterr().err
    theirs.unlink()
    assert shard(model) == 0
    check_shards("data/shards/a", LINES, model, 16)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no config file at mix.yaml"),
        ("datasets: [", "mix.yaml line 1 is not valid YAML"),
        ("name: x", "mix.yaml: datasets: Field required"),
        ("datasets: [{name: a}]", "datasets.0.dataset: Field required"),
        ("- {name: a, dataset: text}", "name them in data_files"),
        ("- {name: a, dataset: b/c, seq_len: 0}", "datasets.0.seq_len"),
        ("[{name: a, dataset: b/c}, {name: b, dataset: b/c, output_dir: data/shards/a/}]", "share an output_dir"),
        ("- {name: a, dataset: text, data_files: absent.txt}", "No file was found at absent.txt"),
        ("- {name: a, dataset: acme/absent}", "The Hub has no dataset acme/absent"),
    ],
)
def test_a_wrong_mixture_is_explained(hub, capsys, text, message):
    if text:
        Path("mix.yaml").write_text(text)
    assert execute(["mix.yaml"], mixture.command) == 2
    assert message in capsys.readouterr().err


def test_a_misspelled_key_is_pointed_out(caplog):
    Path("mix.yaml").write_text("- {name: a, dataset: b/c, max_record: 5}")
    mixture.read_mixture("mix.yaml")
    assert 'Did you mean "max_records"?' in caplog.text


@pytest.mark.parametrize("arguments", [["mix.yaml", "--tokenizer-pth", "a"], ["--tokenizer-pth", "a", "mix.yaml"]])
def test_a_misspelled_option_stops_the_command_before_any_work(capsys, arguments):
    assert execute(arguments, mixture.command) == 2
    assert "--tokenizer-path" in capsys.readouterr().err


def test_only_the_runs_own_files_are_cleared_away(model, capsys):
    assert shard(model) == 0
    tokens = Path("data/shards/a/.beam_tok_tokens")
    assert not tokens.exists()
    mine = [tokens / name for name in ("notes.txt", "train/crawl-20240101-0001.jsonl", ".beam_tok/notes.txt")]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    assert shard(model) == 0
    assert {path for path in tokens.rglob("*") if path.is_file()} == set(mine)
    assert "so they stay: .beam_tok/notes.txt, notes.txt" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["data/filtered/lines.txt", "mix.yaml", "theirs.json"])
def test_a_log_file_that_is_not_ours_is_refused_before_any_work(model, capsys, name):
    theirs = {"manifest": "mix.yaml", "stats": [{"output_dir": "data/shards/a"}]}
    Path("theirs.json").write_text(json.dumps(theirs, indent=2))
    assert shard(model, "--log-file", name) == 2
    assert f"{name} is not a log that this command wrote" in capsys.readouterr().err
    assert not Path("data/shards").exists()


def test_an_earlier_log_is_replaced_unless_it_was_edited(model):
    log = Path("data/mixtures/mixture_stats.json")
    assert shard(model, max_records=9) == 0
    assert shard(model, max_records=8) == 0
    edited = log.read_text().replace('"records": 8', '"records": 80')
    log.write_text(edited)
    assert (shard(model), log.read_text()) == (2, edited)
