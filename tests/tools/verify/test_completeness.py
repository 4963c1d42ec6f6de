"""What the settings promise is there: saved and dropped documents, bad records, kept columns and companion files."""

import math
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok.block import BAD_RECORD_REASONS, TEMPLATE_OMITS, means_no_document
from tests.support import ROOT, cli, make_texts, run_job, write_jsonl
from tests.tools.verify.forging import copy_of, edit_manifest, forge, problems, reseal

SETTINGS = {
    "dedup": "exact",
    "on_bad_record": "skip",
    "save_documents": True,
    "save_dropped": True,
    "filter": {"min_chars": 10},
    "pack": {"seq_len": 32},
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    texts = [*make_texts(30, words=(40, 60)), *make_texts(3, words=(40, 60)), "tiny"]
    records = [{"id": f"d{n}", "text": text, "meta": {"url": f"u{n}"}, "source": n} for n, text in enumerate(texts)]
    web = write_jsonl(folder / "web.jsonl", records)
    web.write_text(web.read_text(encoding="utf-8") + "{broken\n", encoding="utf-8")
    books = write_jsonl(folder / "books.jsonl", make_texts(5, seed=1))
    return [{"name": "web", "path": web, "keep_columns": ["meta.url", "source"]}, {"name": "books", "path": books}]


@pytest.fixture(scope="module")
def sound(sources, tmp_path_factory):
    return run_job(sources, tmp_path_factory.mktemp("sound") / "out", **SETTINGS)


@pytest.fixture
def output(sound, tmp_path):
    return copy_of(sound, tmp_path)


def lose(output, folder):
    shutil.rmtree(output.path / folder)
    kept = [entry for entry in output.manifest["files"] if not entry["path"].startswith(folder)]
    edit_manifest(output, lambda manifest: manifest.update(files=kept))


def test_a_sound_output_passes_with_and_without_its_plan(output):
    assert problems(output, against_source="all") == []
    shutil.rmtree(output.path / ".beam_tok")
    assert problems(output) == []


@pytest.mark.parametrize("has_plan", [True, False])
@pytest.mark.parametrize(
    ("folder", "messages"),
    [
        ("documents", ["saved documents is 0, but the manifest says 5", "documents is 0, but the manifest says 30"]),
        ("dropped", ["dropped.duplicate is 0, but the manifest says 3", "dropped.too_short is 0"]),
        ("bad_records", ["dropped.invalid_json is 0, but the manifest says 1"]),
    ],
)
def test_a_folder_that_is_gone_with_its_entries_is_caught(output, sources, folder, messages, has_plan):
    lose(output, folder)
    if not has_plan:
        shutil.rmtree(output.path / ".beam_tok")
    found = beam_tok.verify_output(output.path).problems
    assert all(message in problem.text for message, problem in zip(messages, found, strict=True))
    assert ("--overwrite" in found[0].fix) != has_plan
    run_job(sources, output.path, overwrite=not has_plan, **SETTINGS)
    assert problems(output) == []


def test_every_reason_for_a_bad_record_is_known():
    code = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "beam_tok").rglob("*.py"))
    first = re.findall(r'\b(?:BadRecord\)?|BadLayout|Failure|kind)\(\s*"(\w+)"', code)
    last = re.findall(r'(?:BadConversation\((?:\s*f?"[^"]*")+,\s*|message: str, reason: str = )"(\w+)"', code)
    assert {*first, *last, TEMPLATE_OMITS} == BAD_RECORD_REASONS
    assert all(means_no_document(reason) for reason in re.findall(r'NoDocument\(f?"(\w+)', code))


def test_copies_among_stored_tokens_have_no_text_to_save(run, tmp_path):
    first = run(write_jsonl(tmp_path / "a.jsonl", make_texts(4) * 2))
    second = run(first.path, dedup="exact", save_dropped=True)
    assert (second.totals["dropped"], problems(second)) == ({"duplicate": 4}, [])
    shutil.rmtree(second.path / ".beam_tok")
    assert problems(second) == []


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([], "its row 0 doesn't have one value of meta.url for each piece"),
        (None, "has nulls in meta.url"),
        (["other"], 'document "d0" has pieces that differ in a kept column'),
    ],
)
def test_a_kept_column_has_its_documents_value_for_each_piece(output, values, message):
    path = forge(output, lambda rows: rows[0].update({"meta.url": values}))
    assert problems(output) == [f"{path}: {message}"]


@pytest.mark.parametrize("folder", ["train", "documents", "dropped"])
def test_a_kept_column_that_is_gone_is_caught(output, folder):
    path = f"{folder}/web-00000-000.parquet"
    pq.write_table(pq.read_table(output.path / path).drop_columns("original_source"), output.path / path)
    reseal(output, path)
    (problem,) = problems(output)
    assert problem.startswith(f"{path}: has no column original_source")


def renumber_pieces(rows):
    for row in rows:
        row["original_source"] = [number or 99 for number in row["original_source"]]


@pytest.mark.parametrize(
    ("folder", "change"),
    [
        ("train", renumber_pieces),
        ("documents", lambda rows: rows[0].update({"meta.url": None})),
        ("documents", lambda rows: rows[0].update(text="other")),
    ],
)
def test_kept_values_and_saved_texts_are_compared_with_the_source(output, folder, change):
    path = forge(output, change, f"{folder}/web-00000-000.parquet")
    assert problems(output) == []
    assert problems(output, against_source="all") == [f'{path}: document "d0" differs from the source']


def test_kept_values_survive_a_shuffle_and_a_repack_though_they_are_nan(run, tmp_path):
    table = pa.table({"text": make_texts(4), "score": [math.nan, -0.0, None, 1.5], "ok": [True, None, False, True]})
    pq.write_table(table, tmp_path / "a.parquet")
    kept = {"keep_columns": ["score", "ok"]}
    first = run({"path": tmp_path / "a.parquet", **kept}, shuffle=True, save_documents=True, pack={"seq_len": 8})
    second = run({"path": first.path, **kept}, pack={"seq_len": 5})
    assert problems(first, against_source="all") == problems(second, against_source="all") == []


def test_a_missing_card_is_a_fault_and_an_edited_one_is_not(output, sources):
    card = output.path / "README.md"
    card.unlink()
    assert problems(output) == ["README.md: is missing"]
    run_job(sources, output.path, **SETTINGS)
    assert problems(output) == []
    card.write_text("Our corpus")
    assert problems(output) == []


def test_the_tokenizers_settings_are_checked_and_mended_as_advised(output, sources):
    path = "tokenizer/tokenizer_config.json"
    content = (output.path / path).read_bytes()
    (output.path / path).write_text("{}")
    assert problems(output) == [f"{path}: doesn't match its checksum in the manifest"]
    (output.path / path).unlink()
    assert problems(output) == [f"{path}: is missing"]
    run_job(sources, output.path, **SETTINGS)
    assert (problems(output), (output.path / path).read_bytes()) == ([], content)


def test_a_run_is_said_to_mend_only_a_file_that_it_wrote(output):
    stranger = output.path / "train/crawl-20240101-0001.parquet"
    stranger.write_text("mine")
    assert "Move the files" in cli("verify", output.path).err
    stranger.unlink()
    edit_manifest(output, lambda manifest: manifest["shards"].pop())
    result = cli("verify", output.path)
    assert "is not in the manifest" in result.err and "Move the files" not in result.err
