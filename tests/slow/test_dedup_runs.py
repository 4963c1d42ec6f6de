"""Whole runs in which dedup chooses the copy that stays, counts copies, and compares with other sources."""

import random
import shutil
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok import ConfigError, InputError
from beam_tok.errors import OutputMismatchError
from tests.support import cli, make_texts, run_job, tokenizer_folder, write_jsonl

TEXTS = make_texts(90, words=(150, 200))
OLD, NEW = TEXTS[:30], TEXTS[30:]


def saved(output, folder="documents"):
    return [row for path in sorted(output.path.glob(f"{folder}/*.parquet")) for row in pq.read_table(path).to_pylist()]


def matches(output):
    return {row["id"]: row["duplicate_of"] for row in saved(output, "dropped")}


def verified(output):
    result = cli("verify", output.path, "--against-source", 1000)
    return result.status == 0 or pytest.fail(result.out + result.err)


def test_the_newest_of_each_url_and_then_the_longest_copy_stay_with_their_counts(tmp_path):
    rng = random.Random(0)
    seconds = rng.sample(range(10**9), 120)
    table = pa.table(
        {
            "id": [f"p{n}" for n in range(120)],
            "text": [TEXTS[n % 40] + " more" * (n // 40) for n in range(120)],
            "url": [None if n % 30 == 0 else f"https://a.org/{n % 100}" for n in range(120)],
            "date": pa.array([10**9 * each + 1 for each in seconds], pa.timestamp("ns", "Asia/Tokyo")),
        }
    )
    pq.write_table(table.slice(0, 110), tmp_path / "a.parquet", row_group_size=10)
    rest = table.slice(110).drop_columns(["date"]).to_pylist()
    dates = (datetime.fromtimestamp(each, UTC).isoformat() for each in seconds[110:])
    write_jsonl(tmp_path / "b.jsonl", [row | {"date": date} for row, date in zip(rest, dates, strict=True)])
    older = {min(n, n + 100, key=seconds.__getitem__) for n in range(1, 20)}
    groups = [[n for n in range(first, 120, 40) if n not in older] for first in range(40)]
    settings = {
        "curate": [{"dedup": {"by": "url", "keep": {"highest": "date"}}}],
        "dedup": {"keep": "longest", "count_into": "copies"},
        "save_documents": True,
        "save_dropped": True,
        "block_size": "20kB",
    }
    sources = [tmp_path / "a.parquet", tmp_path / "b.jsonl"]
    output = run_job(sources, tmp_path / "one", **settings)
    assert {row["id"]: row["copies"] for row in saved(output)} == {f"p{group[-1]}": len(group) for group in groups}
    assert matches(output) == {f"p{n}": f"p{(n + 100) % 200}" for n in older} | {
        f"p{n}": f"p{group[-1]}" for group in groups for n in group[:-1]
    }
    assert verified(output)
    assert run_job(sources, tmp_path / "two", workers=2, **settings).digests() == output.digests()
    with pytest.raises(OutputMismatchError, match="--append is refused: dedup decides"):
        more = {"name": "more", "path": write_jsonl(tmp_path / "c.jsonl", [rest[0] | {"date": "2020-01-01"}])}
        run_job([*sources, more], tmp_path / "one", append=True, **settings)


@pytest.fixture
def new(tmp_path):
    """It starts with an exact copy of old-0, a near one of old-1, and ends with a copy of its own new-2."""
    return write_jsonl(tmp_path / "new" / "new.jsonl", [OLD[0], f"{OLD[1]} More.", *NEW, NEW[0]])


FOUND = {"new-0": "old-0", "new-1": "old-1", "new-62": "new-2"}


def test_a_reference_is_compared_with_and_appears_in_no_count_of_the_output(tmp_path, new):
    old = write_jsonl(tmp_path / "old.jsonl", [*OLD, OLD[0]])
    settings = {"block_size": "10kB", "save_dropped": True, "shuffle": True, "validation": {"tokens": 500}}
    settings |= {"mix": {"tokens": 5000}, "dedup": {"against": [{"name": "old", "path": old}], "count_into": "n"}}
    output = run_job({"name": "new", "path": new, "weight": 1}, tmp_path / "out", **settings)
    manifest = output.manifest
    assert matches(output) == FOUND
    assert list(manifest["sources"]) == ["new"] and output.totals["documents_read"] == 63
    assert manifest["copies"]["by_source"] == {"new": {"new": 1, "old": 2}}
    assert manifest["against"] == {"old": {"documents_read": 31, "documents_compared": 31, "bad_records": 0}}
    assert set(output.texts() + output.texts("validation")) <= set(NEW)
    assert "not in this output.\n\n| Source | Documents" in (output.path / "README.md").read_text()

    config = {"sources": [new], "tokenizer": tokenizer_folder("gpt2"), **settings}
    estimate = beam_tok.plan_run(config)
    assert [(each.name, each.documents, each.tokens) for each in estimate.against] == [("old", 31, 0)]
    (preview,) = beam_tok.preview_run(config).sources
    assert (preview.documents, preview.kept) == (63, 60)
    old.unlink()
    assert verified(output) and cli("report", output.path, "--to", tmp_path / "report.html").status == 0


def test_a_preview_counts_no_reference_among_its_languages(tmp_path):
    old, new = (
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": text, "language": "de"} for text in texts])
        for name, texts in (("old", OLD), ("new", [OLD[0], *NEW]))
    )
    preview = beam_tok.preview_run({"sources": [new], "dedup": {"method": "exact", "per": "language", "against": old}})
    assert (preview.languages["de"].documents_read, preview.languages["de"].documents_written) == (61, 60)


def test_a_change_to_a_reference_is_noticed_and_other_files_can_be_appended(tmp_path, new):
    old = write_jsonl(tmp_path / "old" / "old.jsonl", OLD)
    settings = {"save_dropped": True, "cache": tmp_path / "cache", "normalize": {"strip": True}}
    exact = {"dedup": {"method": "exact", "against": old.parent}}

    def run(output="out", **own):
        return run_job(new.parent, tmp_path / output, **{**settings, "curate": [exact, "pii"], **own})

    assert matches(run()) == {"new-0": "old-0", "new-62": "new-2"}
    write_jsonl(new.parent / "later.jsonl", [OLD[5], "Unseen."])
    assert matches(run(append=True))["later-0"] == "old-5"
    with pytest.raises(OutputMismatchError, match=r"""against was \["against"\] and is now \[\]"""):
        run(curate=[{"dedup": "exact"}, "pii"])
    extra = write_jsonl(old.parent / "extra.jsonl", [NEW[7]])
    with pytest.raises(OutputMismatchError, match=r"extra\.jsonl is new in against"):
        run(append=True)
    extra.unlink()
    write_jsonl(old, [NEW[9], *OLD[1:]])
    with pytest.raises(OutputMismatchError, match=r"old\.jsonl changed"):
        run()
    assert matches(run(overwrite=True)) == {"new-11": "old-0", "new-62": "new-2", "later-0": "old-5"}


def test_overwrite_never_removes_a_reference(tmp_path, new):
    output = run_job(new, tmp_path / "out", save_documents="only")
    before = output.digests()
    for path in (output.path, output.path / "documents", *output.path.glob("documents/*")):
        with pytest.raises(ConfigError, match="Give another output"):
            run_job(new, output.path, overwrite=True, dedup={"against": path})
    assert output.digests() == before


def signed(document):
    return {"text": f"{document['text']}\nSigned."}


@pytest.mark.parametrize("kind", ["input", "documents", "shards"])
def test_both_sides_are_compared_after_the_same_changes(tmp_path, kind):
    """The old text is masked and signed once, whether it comes raw or from an output. Filters drop none of it."""
    text = f"{OLD[0]} Write to ann@firm.com.  "
    old = write_jsonl(tmp_path / "old.jsonl", [{"id": "old", "text": text, "score": 0}])
    settings = {"normalize": {"strip": True}, "curate": ["pii", f"{__name__}.signed"]}
    if kind != "input":
        old = run_job(old, tmp_path / "earlier", save_documents=kind == "documents", **settings).path
    new = write_jsonl(
        tmp_path / "new.jsonl", [{"id": str(n), "text": t, "score": 1} for n, t in enumerate([text, "b"])]
    )
    settings |= {"filter": {"where": "score > 0"}, "dedup": {"method": "exact", "against": old}, "save_dropped": True}
    assert matches(run_job(new, tmp_path / "out", save_documents="only", **settings)) == {"0": "old"}


def test_shards_that_have_lost_text_serve_only_by_a_column(tmp_path):
    records = [{"id": str(n), "text": text, "url": f"u{n}"} for n, text in enumerate(OLD)]
    source = {"path": write_jsonl(tmp_path / "a.jsonl", records[:10]), "keep_columns": ["url"]}
    earlier = run_job(source, tmp_path / "earlier", tokenizer={"max_tokens": 20}).path
    new = write_jsonl(tmp_path / "b.jsonl", records)
    with pytest.raises(ConfigError, match=r"max_tokens has cut some.*save_documents"):
        run_job(new, tmp_path / "out", dedup={"against": earlier})
    output = run_job(new, tmp_path / "out", dedup={"against": earlier, "by": "url"}, save_documents=True)
    assert output.texts() == [row["text"] for row in saved(output)] == OLD[10:]


def test_conversations_are_compared_with_an_outputs_saved_ones(tmp_path):
    def source(name, texts):
        turns = ([{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}] for text in texts)
        records = [{"id": f"{name}-{n}", "messages": messages} for n, messages in enumerate(turns)]
        return {"path": write_jsonl(tmp_path / f"{name}.jsonl", records), "chat": True}

    settings = {"save_documents": "only", "save_dropped": True, "curate": ["pii"]}
    earlier = run_job(source("old", OLD), tmp_path / "earlier", **settings).path
    new = source("new", [OLD[0], f"{OLD[1]} More.", *NEW, NEW[0]])
    assert matches(run_job(new, tmp_path / "out", dedup={"against": earlier}, **settings)) == FOUND


def test_a_references_bad_records_are_counted_and_limited(tmp_path, new):
    old = write_jsonl(tmp_path / "old.jsonl", OLD)
    old.write_text(old.read_text() + "{broken\n")
    settings = {"dedup": {"method": "exact", "against": old}, "save_documents": "only"}
    with pytest.raises(InputError, match=r"old\.jsonl line 31"):
        run_job(new, tmp_path / "out", **settings)
    shutil.rmtree(tmp_path / "out", ignore_errors=True)
    with pytest.raises(InputError, match='1 of the 31 records of source "against" are bad'):
        run_job(new, tmp_path / "out", on_bad_record="skip", max_bad_share=0.01, **settings)
    output = run_job(new, tmp_path / "out", on_bad_record="skip", **settings)
    assert output.manifest["against"]["against"] == {"documents_read": 31, "documents_compared": 30, "bad_records": 1}


def test_a_references_secrets_are_not_stored(tmp_path, new, monkeypatch):
    monkeypatch.setenv("OLD", str(write_jsonl(tmp_path / "old.jsonl", OLD)))
    against = {"path": "${OLD}", "storage_options": {"s3": {"secret": "hunter2hunter2"}}}
    dedup = {"method": "exact", "against": against}
    output = run_job(new, tmp_path / "out", curate=[{"dedup": dedup}], dedup=dedup, save_documents="only")
    assert output.totals["dropped"] == {"duplicate": 2}
    assert not any(b"hunter2" in path.read_bytes() for path in output.path.rglob("*") if path.is_file())
