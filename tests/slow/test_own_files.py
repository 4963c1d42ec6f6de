"""Our own outputs and exports inside an input folder."""

import json
import shutil

import pytest

import beam_tok
from beam_tok.errors import ConfigError
from tests.sources.reading import jsonl, parquet, plan, put, read, tar
from tests.support import Output, cli, make_texts, run_job, write_jsonl

TEXTS = make_texts(5)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    data = tmp_path_factory.mktemp("made")
    put(data / "a.parquet", parquet({"text": TEXTS}))
    run_job(data, data / "runs/first", save_documents=True)
    beam_tok.export(data / "runs/first", format="megatron", to=data / "export")
    return data


@pytest.fixture
def data(made, tmp_path):
    return shutil.copytree(made, tmp_path / "data")


@pytest.mark.parametrize("pattern", ["", "**/*.parquet", "*", "**"])
@pytest.mark.parametrize("gone", [None, "manifest.json", ".beam_tok"])
def test_an_earlier_output_is_not_read_and_the_run_says_so(data, caplog, pattern, gone):
    if gone:
        (data / "runs/first" / gone).rename(data.parent / gone)
    put(data / "runs/first/documents/mine.parquet", parquet({"text": ["mine"]}))
    found = read(data / pattern)
    assert found.texts == [*TEXTS, "mine"]
    assert ("runs/first/documents/data-00000-000.parquet", "an earlier output") in found.draft.found["data"].skipped
    assert "of an earlier output or export are not read" in caplog.text


def test_an_export_is_not_read_and_a_users_manifest_hides_nothing(data):
    put(data / "texts/a.txt", "mine")
    put(data / "texts/manifest.json", '{"files": ["a.txt"]}')
    put(data / "texts/export.json", '{"files": ["a.txt"]}')
    assert read(data, extensions=".txt").texts == read(data / "**/*.txt").texts == ["mine"]


def test_saved_documents_are_read_when_the_path_asks_for_them(data):
    for path in ("runs/*/documents", "runs/*/documents/*.parquet", "runs/first/documents/*.parquet"):
        assert read(data / path).texts == TEXTS
    with pytest.raises(ConfigError, match=r"holds no data but what beam-tok wrote to .*runs/first"):
        plan(data / "runs")


def test_a_users_file_in_an_output_below_the_input_is_named(data, caplog):
    put(data / "runs/first/mine.parquet", parquet({"text": ["mine"]}))
    assert read(data, output=data / "runs/first").texts == TEXTS
    assert "mine.parquet lie in the output folder" in caplog.text


@pytest.mark.parametrize("inside", ["", "documents", "train"])
def test_an_output_may_hold_its_own_input(tmp_path, inside):
    write_jsonl(tmp_path / inside / "a.jsonl", TEXTS)
    for _ in range(2):
        assert run_job(tmp_path / inside, tmp_path, save_documents=True).texts() == TEXTS
    source = {"path": tmp_path / inside}
    source["exclude"] = [] if inside == "train" else advised_exclude(source, tmp_path)
    assert run_job(source, tmp_path, save_documents=True, overwrite=True).texts() == TEXTS
    write_jsonl(tmp_path / inside / "b.jsonl", ["more"])
    assert run_job(tmp_path / inside, tmp_path, save_documents=True, append=True).texts() == [*TEXTS, "more"]


@pytest.mark.parametrize("inside", ["", "documents", "train", "documents/*", "documents/data-00000-000.parquet"])
def test_an_output_is_never_read_into_itself(data, inside):
    output = data / "runs/first"
    put(output / "notes.txt", "not the corpus")
    with pytest.raises(ConfigError, match="both a source and the output"):
        plan(output / inside, output=output)


@pytest.mark.parametrize("pattern", ["runs/*/documents", "**/documents/*.parquet", "runs/second/documents/*.parquet"])
def test_saved_documents_that_a_pattern_names_are_not_removed_unread(data, pattern):
    output = shutil.copytree(data / "runs/first", data / "runs/second")
    put(output / "documents/mine.parquet", parquet({"text": ["mine"]}))
    with pytest.raises(ConfigError, match=r"matches .*second/documents/data-00000-000.parquet.*remove unread"):
        run_job(data / pattern, output, overwrite=True)
    assert (output / "documents/data-00000-000.parquet").exists()


def test_a_run_that_gathers_saved_documents_beside_itself_resumes(data):
    source, output = {"path": data / "runs/*/documents"}, data / "runs/all"
    for _ in range(2):
        assert run_job(source, output, save_documents=True).texts() == TEXTS
    assert run_job(source | {"exclude": "all"}, output, overwrite=True).texts() == TEXTS


def advised_exclude(*arguments, **settings):
    with pytest.raises(ConfigError, match="would remove unread") as refusal:
        run_job(*arguments, overwrite=True, **settings)
    return json.loads(str(refusal.value).rpartition("exclude: ")[2])


@pytest.mark.parametrize("pattern", ["", "**/*.parquet", "**", "*"])
@pytest.mark.parametrize("through", ["data", "link"])
def test_overwrite_removes_no_saved_documents_that_the_input_matches(data, pattern, through):
    (data.parent / "link").symlink_to(data)
    output = Output(data.parent / through / "runs/first")
    before, source = output.digests(), {"path": data / pattern, "exclude": "drafts"}
    exclude = advised_exclude(source, output.path)
    assert (output.digests(), exclude) == (before, ["drafts", "/runs/first/"])
    assert run_job(source | {"exclude": exclude}, output.path, overwrite=True).texts() == TEXTS


def test_a_glob_matches_shards_too_and_a_folder_does_not(tmp_path):
    put(tmp_path / "a.parquet", parquet({"text": TEXTS}))
    output = run_job(tmp_path, tmp_path / "out [1]")
    assert run_job(tmp_path, output.path, overwrite=True).texts() == TEXTS
    source = {"path": tmp_path / "**/*.parquet"}
    assert run_job(source | {"exclude": advised_exclude(source, output.path)}, output.path, overwrite=True).rows()


def test_a_users_file_among_saved_documents_is_named(data, caplog):
    assert read(data / "runs/first/documents").texts == TEXTS
    assert "not its saved documents" not in caplog.text
    put(data / "runs/first/documents/mine.parquet", parquet({"text": ["mine"]}))
    assert read(data / "runs/first/documents").texts == TEXTS
    assert "are not read: documents/mine.parquet" in caplog.text


def test_a_report_is_no_data(data, tmp_path):
    pages = tmp_path / "pages"
    pages.mkdir()
    assert cli("report", data / "runs/first", "--to", pages / "report.html").status == 0
    with pytest.raises(ConfigError, match="no data but beam-tok's report"):
        plan(pages)
    put(pages / "a.txt", "mine")
    assert read(pages).texts == ["mine"]
    put(pages / "a.html", "<p>mine</p>")
    found = read(pages, extensions=".html")
    assert found.texts == ["<p>mine</p>"]
    assert ("report.html", "a report of beam-tok's") in found.draft.found["data"].skipped


@pytest.mark.parametrize("files", ["null", "5", '"a.txt"', '[["a.txt"], {}]'])
@pytest.mark.parametrize("name", ["export.json", ".beam_tok/export-claim.json"])
def test_a_malformed_record_of_an_export_hides_nothing(tmp_path, name, files):
    put(tmp_path / "a.txt", "mine")
    put(tmp_path / name, f'{{"beam_tok_version": "1", "files": {files}}}')
    assert read(tmp_path).texts == ["mine"]


@pytest.mark.parametrize("in_archive", [False, True])
def test_the_advised_exclude_leaves_out_no_file_of_the_user(tmp_path, in_archive):
    write_jsonl(tmp_path / "p/a.jsonl", TEXTS)
    write_jsonl(tmp_path / "q/c.jsonl", ["other"])
    if in_archive:
        put(tmp_path / "r/b.tar", tar({"out/b.jsonl": jsonl(["mine"])}))
    else:
        write_jsonl(tmp_path / "q/out/b.jsonl", ["mine"])
    source, output = {"path": sorted(tmp_path.iterdir())}, tmp_path / "p/out"
    assert run_job(source, output, save_documents=True).texts() == [*TEXTS, "other", "mine"]
    source["exclude"] = advised_exclude(source, output)
    assert run_job(source, output, overwrite=True).texts() == [*TEXTS, "other", "mine"]


def test_no_exclude_is_advised_if_each_would_leave_out_a_file_of_the_user(tmp_path):
    write_jsonl(tmp_path / "p/a.jsonl", TEXTS)
    put(tmp_path / "q/out/documents/data-1-1.parquet", parquet({"text": ["mine"]}))
    source, output = {"path": [tmp_path / "p", tmp_path / "q"]}, tmp_path / "p/out"
    run_job(source, output, save_documents=True)
    with pytest.raises(ConfigError, match=r"If they are not wanted, remove them\.$"):
        run_job(source, output, overwrite=True)
    shutil.rmtree(output / "documents")
    assert run_job(source, output, overwrite=True).texts() == [*TEXTS, "mine"]


def test_brackets_in_a_folder_that_exists_are_no_wildcards(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "d[1]/a.jsonl", ["meant"])
    write_jsonl(tmp_path / "d1/a.jsonl", ["other"])
    monkeypatch.setenv("DATA", str(tmp_path / "d[1]"))
    for path in ("${DATA}", "${DATA}/*.jsonl", "${DATA}/**/[ab].jsonl"):
        assert read(path).texts == ["meant"]
    assert read(tmp_path / "d[12]/*.jsonl").texts == ["other"]
