import sys

import pyarrow.parquet as pq
import pytest

import beam_tok
from beam_tok import ConfigError, RunError
from tests.storage.servers import Site, serving
from tests.support import write_jsonl

MODULE = """
import pathlib
import pyarrow as pa
import pyarrow.compute as pc

class Clean:
    adds = {"words": int}
    files = ["banned"]
    reads = {"meta.lang": "string"}

    def __init__(self, banned):
        self.path, self.banned = banned, pathlib.Path(banned).read_text().split()
        opened.append(banned)

    def __call__(self, document):
        if document["meta.lang"] != "en":
            return False
        if document["text"] in self.banned:
            return {"drop": "banned"}
        return {"text": document["text"].upper(), "words": len(document["text"].split())}

class Batched(Clean):
    batched = True

    def __call__(self, table):
        drops = {True: pc.not_equal(table["meta.lang"], "en"), "banned": pc.is_in(table["text"], pa.array(self.banned))}
        words = pc.list_value_length(pc.utf8_split_whitespace(table["text"]))
        return {"drop": drops, "text": pc.utf8_upper(table["text"]), "words": words}

def in_place(document):
    document["text"] = document["text"].replace("one", "")

def returns(document, value):
    return value

def fails(document):
    return 1 / 0

def loses_rows(table):
    return table.slice(1)

def wrong_mask(table):
    return {"drop": {"odd": [1] * len(table)}}

loses_rows.batched = wrong_mask.batched = True

def undeclared(document): ...
undeclared.adds = ["score"]

def takes_a_name(document): ...
takes_a_name.adds = {"ID": "int"}

def thins(document):
    return None if document["id"] == "b" else document

def by_name(document, names):
    return document["text"] not in names

def is_long(document):
    return document["words"] > 1

is_long.reads = {"words": "float"}

opened = []
"""
TEXTS = {"a": "one two", "b": "spam", "c": "eins", "d": "one"}


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "own_steps.py").write_text(MODULE)
    (tmp_path / "banned.txt").write_text("spam")
    records = [{"id": id, "text": text, "meta": {"lang": "de" if id == "c" else "en"}} for id, text in TEXTS.items()]
    yield write_jsonl(tmp_path / "a.jsonl", records)
    sys.modules.pop("own_steps", None)


@pytest.mark.parametrize("name", ["Clean", "Batched"])
def test_it_drops_rewrites_and_adds_columns_and_is_counted_saved_and_verified(run, data, tmp_path, name):
    curate = [{f"own_steps.{name}": {"banned": "banned.txt"}}]
    output = run(data, curate=curate, save_documents=True, save_dropped=True)
    assert output.texts() == ["ONE TWO", "ONE"]
    assert output.rows()[0]["words"] == [2, 1]
    assert output.manifest["sources"]["data"]["steps"][-1] == {
        "name": f"own_steps.{name}",
        "documents_in": 4,
        "documents_out": 2,
        "dropped": {name: 1, f"{name}_banned": 1},
        "documents_changed": 2,
        "counts": {},
    }
    assert pq.read_table(output.path / "documents")["text"].to_pylist() == output.texts()
    dropped = pq.read_table(output.path / "dropped").select(["text", "reason"]).to_pylist()
    assert dropped == [{"text": "eins", "reason": name}, {"text": "spam", "reason": f"{name}_banned"}]
    (copy,) = sys.modules["own_steps"].opened
    assert copy.startswith(f"{output.path}/.beam_tok/") and copy.endswith("/banned.txt")

    (tmp_path / "banned.txt").write_text("spam one")
    result = beam_tok.verify_output(output.path, against_source="all")
    assert (result.problems, result.documents_compared) == ([], 2)
    with pytest.raises(ConfigError, match=r"banned\.txt.* has changed"):
        run(data, output=output.path, curate=curate, save_documents=True, save_dropped=True)


def test_it_resumes_until_its_code_changes(run, data, tmp_path):
    output = run(data, curate="own_steps.in_place")
    assert (output.texts(), output.totals["dropped"]) == ([" two", "spam", "eins"], {"empty_text": 1})
    digests = output.digests()
    output.shards()[0].unlink()
    assert run(data, output=output.path, curate="own_steps.in_place").digests() == digests
    (tmp_path / "own_steps.py").write_text(MODULE.replace('"one"', '"three"'))
    with pytest.raises(ConfigError, match=r"the code of the step own_steps\.in_place"):
        run(data, output=output.path, curate="own_steps.in_place")
    with pytest.raises(ConfigError, match="has changed since the run"):
        beam_tok.verify_output(output.path, against_source=1)


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        ("own_steps.absent", ConfigError, "Can't import the step"),
        ({"own_steps.Clean": {"band": 1}}, ConfigError, "doesn't fit its args"),
        ({"subprocess.Popen": {"args": "true"}}, ConfigError, "is no step"),
        ("own_steps.undeclared", ConfigError, "must map names to types"),
        ("own_steps.takes_a_name", ConfigError, "that name is taken"),
        ("own_steps.fails", RunError, 'on document "a" .* raised ZeroDivisionError'),
        ({"own_steps.returns": {"value": "new text"}}, RunError, "returned 'new text'. Return None to keep"),
        ({"own_steps.returns": {"value": {"score": 1}}}, RunError, 'adds = {"score"'),
        ({"own_steps.returns": {"value": {"id": "x"}}}, RunError, 'changed "id"'),
        ({"own_steps.returns": {"value": {"text": 5}}}, RunError, "a value of the wrong type"),
        ({"own_steps.returns": {"value": {"drop": 0.5}}}, RunError, "gave 0.5 as a reason"),
        ("own_steps.thins", RunError, "None keeps a document here"),
        ({"decontaminate": {"against": [{"name": "b", "path": "a.jsonl", "sample": 0.5}]}}, ConfigError, "no effect"),
        ("own_steps.loses_rows", RunError, "gave 3 values of .* for 4 documents"),
        ("own_steps.wrong_mask", RunError, "must hold True or False"),
    ],
)
def test_a_broken_step_is_named(gpt2, data, step, error, message):
    with pytest.raises(error, match=message):
        beam_tok.plan_run({"curate": [step]}, input=data, tokenizer=gpt2)


def test_a_word_that_names_a_file_stays_a_word_and_later_steps_see_earlier_ones_columns(run, data, tmp_path):
    (tmp_path / "spam").write_text("a secret")
    (tmp_path / "banned.txt").write_text("nothing")
    (tmp_path / "counts.txt").write_text("1")
    curate = [{"own_steps.by_name": {"names": ["spam"]}}, {"own_steps.Clean": {"banned": "banned.txt"}}]
    output = run(
        data, curate=[*curate, {"blocklist": {"column": "words", "values": "counts.txt"}}, "own_steps.is_long"]
    )
    assert output.totals["dropped"] == {"Clean": 1, "blocklist_value": 1, "by_name": 1}
    assert not list(output.path.rglob("spam"))


@pytest.mark.parametrize("path", ["${LIST}", "${LISTS}/banned.txt"])
def test_a_variable_may_name_a_steps_file(run, data, tmp_path, monkeypatch, path):
    (tmp_path / "banned.txt").write_text("spam")
    monkeypatch.setenv("LIST", str(tmp_path / "banned.txt"))
    monkeypatch.setenv("LISTS", str(tmp_path))
    assert run(data, curate=[{"own_steps.Clean": {"banned": path}}]).totals["dropped"]["Clean_banned"] == 1


@pytest.mark.parametrize("path", ["${LIST}", "env:LIST"])
def test_the_signature_of_a_steps_file_is_not_stored(run, data, monkeypatch, path):
    with serving(Site(files={"/banned.txt?sig=HUSH": b"spam"}).answer) as url:
        monkeypatch.setenv("LIST", f"{url}/banned.txt?sig=HUSH")
        output = run(data, curate=[{"own_steps.Clean": {"banned": path}}])
    assert output.totals["dropped"]["Clean_banned"] == 1
    assert not [file for file in output.path.rglob("*") if file.is_file() and b"HUSH" in file.read_bytes()]


def test_dropped_documents_are_masked_too_and_a_blocklist_reads_the_records_source(run, tmp_path):
    records = [{"text": "Ask bob.smith@gmail.com.", "source": name} for name in ("web", "books")]
    (tmp_path / "blocked.txt").write_text("books")
    curate = [{"blocklist": {"column": "source", "values": tmp_path / "blocked.txt"}}, "pii"]
    output = run(write_jsonl(tmp_path / "a.jsonl", records), curate=curate, save_dropped=True)
    assert pq.read_table(output.path / "dropped")["text"].to_pylist() == output.texts() != [records[0]["text"]]
    assert run(tmp_path / "a.jsonl", output=output.path, curate=[curate[0], {"PII": {}}], save_dropped=True).totals


@pytest.mark.parametrize("key", ["curate.1.own_steps.Clean.level", "curate.own_steps.Clean.level"])
def test_set_reaches_a_step_by_its_number_or_name(key):
    config = beam_tok.load_config(
        {"curate": ["pii", "own_steps.Clean"]}, overrides=[f"{key}=3", "curate.pii.ipv6=false"]
    )
    assert config.curate == ({"pii": {"ipv6": False}}, {"own_steps.Clean": {"level": 3}})
