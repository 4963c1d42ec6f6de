import datetime
import uuid

import pyarrow as pa
import pytest
import xxhash

from beam_tok.errors import ConfigError, InputError
from tests.sources.reading import arrow, jsonl, parquet, plan, put, read

NESTED = [{"title": "T", "meta": {"body": "B", "key": 7}}, {"title": None, "meta": {"body": "C", "key": 8}}]


@pytest.fixture(params=["jsonl", "parquet", "arrow"])
def save(request, tmp_path):
    def save_records(records, stem="a"):
        columnar = {"parquet": parquet, "arrow": arrow}.get(request.param)
        content = columnar(pa.Table.from_pylist(records)) if columnar else jsonl(records)
        return put(tmp_path / f"{stem}.{request.param}", content)

    return save_records


def test_nested_and_joined_fields(save):
    found = read(save(NESTED), text_field=["title", "meta.body"], text_separator=": ", id_field="meta.key")
    assert (found.texts, found.column("id")) == (["T: B", "C"], ["7", "8"])


def test_a_field_in_a_list(save):
    assert read(save([{"turns": [{"say": "a"}, {"say": "b"}]}]), text_field="turns.1.say").texts == ["b"]


@pytest.mark.parametrize("setting", ["text_field", "id_field", "keep_columns"])
def test_a_missing_field_stops_the_plan_and_lists_the_others(save, setting):
    with pytest.raises(ConfigError, match=f'no field "titel" .found: title, meta.*Set {setting} .*mean "title"'):
        plan(save(NESTED), **{"text_field": "title", setting: "titel"})


def test_a_missing_nested_field_lists_those_below(save):
    with pytest.raises(ConfigError, match=r"found: .*meta\.body"):
        plan(save(NESTED), text_field="meta.text")


def test_a_file_that_the_plan_did_not_look_into_must_have_a_text_field(save, tmp_path):
    for number in range(2):
        save([{"title": "a", "body": "b"}], stem=number)
    save([{"other": "c"}], stem="last")
    with pytest.raises(InputError, match=r'last\.\w+ .*has no field "title" \(found: '):
        read(tmp_path, text_field=["title", "body"], limit=10)


def test_ids_of_any_type(tmp_path):
    ids = {"a": "a", 0: "0", 2**80 + 1: str(2**80 + 1), 1.5: "1.5", (1, "b"): '[1,"b"]'}
    assert read(put(tmp_path / "a.jsonl", jsonl({"id": id, "text": "t"} for id in ids))).column("id") == [*ids.values()]
    nested = put(tmp_path / "b.jsonl", jsonl([{"meta": {"n": 2**80 + 1}, "text": "t"}]))
    assert read(nested, id_field="meta.n").column("id") == [str(2**80 + 1)]
    for id, shown in [(b"\x00\xff", "00ff"), (datetime.date(2020, 1, 2), "2020-01-02"), (uuid.UUID(int=1), None)]:
        file = put(tmp_path / "a.parquet", parquet({"id": [id], "text": ["t"]}))
        assert read(file).column("id") == [shown or str(id)]


def test_a_record_without_an_id_gets_the_hash_of_its_text(tmp_path):
    records = [{"text": "t"}, *({"text": "t", "id": id} for id in (None, "", float("nan")))]
    assert read(put(tmp_path / "a.jsonl", jsonl(records))).column("id") == [xxhash.xxh3_128_hexdigest(b"t")] * 4


def test_kept_columns_have_their_types_and_never_replace_ours(save):
    record = {"text": "t", "source": "theirs", "n": 1, "score": 0.5, "ok": True, "tags": ["a"]}
    row = read(save([record]), keep_columns=["source", "n", "score", "ok", "tags"]).rows[0]
    expected = {"source": "data", "original_source": "theirs", "n": 1, "score": 0.5, "ok": True, "tags": '["a"]'}
    assert {key: row[key] for key in expected} == expected


def test_sources_share_one_schema(tmp_path):
    one = put(tmp_path / "a.jsonl", jsonl([{"text": "a", "n": 1, "url": "u"}]))
    two = put(tmp_path / "b.jsonl", jsonl([{"text": "b", "n": 2.5, "url": "unkept"}]))
    found = read(sources=[{"path": one, "keep_columns": ["n", "url"]}, {"path": two, "keep_columns": "n"}])
    assert (found.column("n"), found.column("url")) == ([1.0, 2.5], ["u", None])


def test_a_value_that_does_not_fit_its_column_is_never_rounded(tmp_path):
    put(tmp_path / "a.jsonl", jsonl([{"text": "a", "n": 1}]))
    put(tmp_path / "b.jsonl", jsonl([{"text": "b", "n": 2.5}]))
    with pytest.raises(InputError, match=r"b\.jsonl line 1 holds 2.5 .*column_types: \{n: float\}"):
        read(tmp_path, keep_columns="n", limit=2)
    assert read(tmp_path, keep_columns="n", column_types={"n": "float"}, limit=2).column("n") == [1.0, 2.5]


def test_a_column_with_a_given_type_may_be_rare(tmp_path):
    put(tmp_path / "a.parquet", parquet({"text": ["a"]}))
    put(tmp_path / "b.parquet", parquet({"text": ["b"], "n": [1]}))
    assert read(tmp_path, keep_columns="n", column_types={"n": "int"}).column("n") == [None, 1]


def test_csv_columns_are_text_unless_typed(tmp_path):
    file = put(tmp_path / "a.csv", 'text,n,ok\na,007,TRUE\nb,,false\nc,"1,5",true\n')
    assert read(file, keep_columns="n").column("n") == ["007", "", "1,5"]
    typed = read(file, keep_columns=["n", "ok"], column_types={"n": "int", "ok": "bool"}, on_bad_record="skip")
    assert (typed.column("n"), typed.column("ok"), typed.counts["dropped_wrong_type"]) == ([7, None], [True, False], 1)
