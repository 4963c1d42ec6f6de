"""Whole runs that mix by a column, or repeat by one."""

import json
import subprocess
import sys
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok.errors import ConfigError, OutputMismatchError
from tests.slow.test_decisions import assert_accounted_for
from tests.support import ROOT, cli, make_texts, write_jsonl

TOKENIZER = str(ROOT / "tests/released/5b952bf-features/tokenizer")  # it is byte-level, and loads at once
LANGUAGES = ["eng_Latn"] * 12 + ["de", "deu", "cmn_Hani", "zh-TW"]


@pytest.fixture
def web(tmp_path):
    records = [
        {"id": str(n), "text": text, "language": LANGUAGES[n % 16], "size": n % 5}
        for n, text in enumerate(make_texts(480, words=(5, 30)))
    ]
    return {"name": "web", "path": write_jsonl(tmp_path / "web.jsonl", records)}


def tokens_by_language(output):
    tokens = Counter()
    for document in output.documents():
        tokens[LANGUAGES[int(document.id) % 16] if document.source == "web" else document.source] += len(document.ids)
    return tokens


def test_a_mix_by_language_is_planned_written_reported_and_verified(run, web, tmp_path):
    mix = {"by": "language", "alpha": 0.3, "tokens": 30_000, "max_epochs": 4}
    settings = {"tokenizer": TOKENIZER, "mix": mix, "validation": {"tokens": 2000}, "block_size": "20kB"}
    output = run(web, **settings)
    values, tokens = output.manifest["mix"]["values"], tokens_by_language(output)
    held = {"en": tokens["eng_Latn"], "de": tokens["de"] + tokens["deu"], "zh": tokens["cmn_Hani"]}
    assert {name: value["tokens_reached"] for name, value in values.items()} == held | {"zh-Hant": tokens["zh-TW"]}
    powers = {name: value["tokens_available"] ** 0.3 for name, value in values.items()}
    for name, value in values.items():
        assert value["tokens_reached"] == pytest.approx(30_000 * powers[name] / sum(powers.values()), abs=200)
    assert sum(language["tokens"] for language in output.manifest["languages"].values()) == output.totals["tokens"]
    assert_accounted_for(output)
    assert cli("verify", output.path, "--against-source", 1000).status == 0
    assert cli("report", output.path, "--to", tmp_path / "report.html").status == 0
    assert f"{values['de']['tokens_available']:,}" in (tmp_path / "report.html").read_text()

    (tmp_path / "job.json").write_text(json.dumps({"sources": [web], **settings}, default=str))
    assert "Mix by language" in cli("plan", tmp_path / "job.json").out
    foretold = beam_tok.plan_run(tmp_path / "job.json").mix.values
    assert foretold["de"].epochs == pytest.approx(values["de"]["epochs"], rel=0.1)
    with pytest.raises(OutputMismatchError, match=r"mix\.alpha was 0\.3"):
        run(web, **settings | {"output": output.path, "mix": mix | {"alpha": 0.5}})


def test_a_weighted_source_may_lack_the_column_but_not_all_of_them(run, web, tmp_path, caplog):
    pq.write_table(pa.table({"text": make_texts(100, seed=1, words=(5, 30))}), tmp_path / "code.parquet")
    code = {"name": "code", "path": tmp_path / "code.parquet"}
    sources, mix = [web | {"weight": 3}, code | {"weight": 1}], {"by": "language", "weights": {"German": 2, "zh": 1}}
    tokens = tokens_by_language(run(sources, tokenizer=TOKENIZER, mix=mix | {"tokens": 4000}))
    found = [tokens["de"] + tokens["deu"], tokens["cmn_Hani"] + tokens["zh-TW"], tokens["code"], tokens["eng_Latn"]]
    assert found == pytest.approx([2000, 1000, 1000, 0], abs=150)
    assert 'Source "code" has no field "language"' in caplog.text
    with pytest.raises(ConfigError, match="no source has that field"):
        run(sources, tokenizer=TOKENIZER, mix={"by": "langauge"})
    with pytest.raises(ConfigError, match='has no field "language"'):
        run([web, code], tokenizer=TOKENIZER, mix=mix)


def test_a_new_mix_by_an_added_column_reuses_the_cache_and_works_on_stored_tokens(run, web, tmp_path, caplog):
    settings = {"tokenizer": TOKENIZER, "curate": [{"dedup": {"method": "exact", "count_into": "copies"}}]}
    first = run(web | {"keep_columns": "language"}, cache=tmp_path / "cache", normalize={"strip": True}, **settings)
    entries = sorted((tmp_path / "cache").rglob("*.entry"))
    again = {"cache": tmp_path / "cache", "normalize": {"strip": True}, "mix": {"by": "copies", "weights": {1: 1}}}
    assert run(web | {"keep_columns": "language"}, **settings, **again).totals["documents_written"] == 480
    assert sorted((tmp_path / "cache").rglob("*.entry")) == entries
    stored = run(first.path, tokenizer=TOKENIZER, mix={"by": "language", "alpha": 0})
    assert [value["epochs"] > 0.7 for value in stored.manifest["mix"]["values"].values()].count(True) == 2


TIMES = {"repeat": {"column": "size", "times": {0: 0, 1: 1, 2: 1.5, 3: 4}}}


def test_repeat_writes_its_copies_to_train_only_with_the_same_bytes_on_any_workers(run, web, tmp_path):
    settings = {"tokenizer": TOKENIZER, "curate": [TIMES], "dedup": "exact", "validation": {"fraction": 0.1}}
    settings |= {"shuffle": True, "save_documents": True, "save_dropped": True, "block_size": "20kB"}
    output = run(web, **settings)
    train, held_out = (Counter(int(d.id) for d in output.documents(split)) for split in ("train", "validation"))
    assert {(n % 5, copies) for n, copies in train.items()} == {(1, 1), (2, 1), (2, 2), (3, 4), (4, 4)}
    assert (set(held_out.values()), train.keys() & held_out.keys()) == ({1}, set())
    assert output.totals["dropped"] == {"repeat_size": 96}
    assert output.totals["documents_repeated"] == train.total() - len(train)
    assert len(pq.read_table(output.path / "documents")) == 384
    shards = [{id for row in pq.read_table(shard)["doc_ids"].to_pylist() for id in row} for shard in output.shards()]
    assert sum(sum(str(n) in shard for shard in shards) == 1 for n in train if n % 5 > 2) < 5
    assert_accounted_for(output)
    assert cli("verify", output.path, "--against-source", 1000).status == 0
    assert cli("report", output.path, "--to", tmp_path / "report.html").status == 0

    digests = output.digests()
    output.shards()[0].unlink()
    assert run(web, output=output.path, workers=2, **settings).digests() == digests
    config = {"sources": [web], **settings}
    assert beam_tok.plan_run(config).tokens == pytest.approx(output.totals["tokens"], rel=0.1)
    assert beam_tok.preview_run(config).sources[0].kept == 384


def test_repeat_takes_conversations_and_windows_and_refuses_an_append(run, tmp_path, caplog):
    pairs = [{"id": str(n), "q": text, "a": text, "size": n} for n, text in enumerate(make_texts(4, words=(30, 30)))]
    source = {"path": write_jsonl(tmp_path / "in/a.jsonl", pairs).parent, "prompt": "{q}", "completion": "{a}"}
    curate = [{"repeat": {"column": "size", "times": {0: 3}, "when": ["size > 1"]}}]
    output = run(source, tokenizer=TOKENIZER, curate=curate)
    assert [document.id for document in output.documents()] == list("01232323")
    write_jsonl(tmp_path / "in/b.jsonl", pairs)
    with pytest.raises(OutputMismatchError, match="--append is refused: repeat"):
        run(source, tokenizer=TOKENIZER, curate=curate, output=output.path, append=True)

    texts, windows = (
        {"path": source["path"], "text_field": "q"},
        {"path": TOKENIZER, "max_tokens": 32, "overflow": "split"},
    )
    once, twice = (
        run(texts, tokenizer=windows, curate=[{"repeat": {"column": "size", "times": {0: n}}}]) for n in (1, 2)
    )
    assert twice.totals["tokens"] == 2 * once.totals["tokens"]
    assert_accounted_for(twice)
    assert run(texts, curate=curate, save_documents="only").totals["documents_written"] == 8
    assert "repeat makes no copies" in caplog.text


def test_memory_does_not_follow_the_number_of_copies(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "n": 1} for text in make_texts(2, words=(9000, 9000))])
    code = (
        "import beam_tok, json, resource, sys; beam_tok.run(json.loads(sys.argv[1]), workers=1); "
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    )

    def peak(times):
        config = {"sources": [str(path)], "tokenizer": TOKENIZER, "output": str(tmp_path / str(times)), "shuffle": True}
        config |= {"curate": [{"repeat": {"column": "n", "times": {1: times}}}], "block_size": "4MB"}
        return int(subprocess.check_output([sys.executable, "-c", code, json.dumps(config)])) * 1024

    assert peak(2400) - peak(600) < 80e6  # the further copies' ids take over 200 MB
