"""Text that a template makes from several fields."""

import datetime
import json

import pytest

from beam_tok.errors import ConfigError, InputError
from beam_tok.sources.formats import columnar as parquet_format
from tests.sources.reading import jsonl, parquet, plan, put, read

QA = "Q: {question}\nA: {answer}"


@pytest.mark.parametrize(
    ("template", "record", "text"),
    [
        ("{a} {b} {a}", {"a": "{b}", "b": "{{a}} \\1 %s"}, "{b} {{a}} \\1 %s {b}"),
        ('{{"q": "{a}"}} {{{ a }}} {{a}}', {"a": "x"}, '{"q": "x"} {x} {a}'),
        ("{m.t.1.say}|{m.t.5.say}", {"m": {"t": [{"say": "a"}, {"say": "b"}]}}, "b|"),
        ("{dc:title}{a!r}", {"dc:title": "x", "a!r": "y"}, "xy"),
        ("{a} {b} {c} {d}", {"a": 0, "b": 1.5, "c": False, "d": [1, "x", None]}, "0 1.5 false 1\n\nx"),
        (QA, {"question": "q", "answer": None}, "Q: q\nA: "),
        (QA, {"question": " ", "answer": float("nan")}, ""),
    ],
)
def test_fields_fill_it_as_plain_values(tmp_path, template, record, text):
    assert read(put(tmp_path / "a.jsonl", jsonl([record])), template=template).texts == [text]


@pytest.mark.parametrize("field", ["b", "a.__class__", "a:>9", "a!r", "a[0]", "0"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_the_launch_names_a_field_that_is_not_there(tmp_path, name, field):
    content = {"a.jsonl": jsonl([{"a": "x"}]), "a.csv": "a\nx\n", "a.parquet": parquet({"a": ["x"]})}[name]
    with pytest.raises(ConfigError, match="In template") as refusal:
        plan(put(tmp_path / name, content), template=f"{{a}} {{{field}}}")
    assert f'no field "{field}"' in str(refusal.value)


@pytest.mark.parametrize("template", ["{a", "a}", "{}", "{a{b}}", "{{a}}", ""])
def test_a_faulty_template_is_refused(tmp_path, template):
    with pytest.raises(ConfigError, match="names no field"):
        plan(tmp_path, template=template)


def test_a_record_without_a_field_or_with_an_object_is_bad(tmp_path):
    records = [{"question": "q", "answer": "a"}, {"question": "q"}, {"question": "q", "answer": {"text": "a"}}]
    file = put(tmp_path / "a.jsonl", jsonl(records))
    with pytest.raises(InputError, match='line 2 has no field "answer"'):
        read(file, template=QA)
    found = read(file, template=QA, on_bad_record="skip")
    assert [bad["reason"] for bad in found.bad_records] == ["missing_field", "wrong_type"]


def test_only_its_columns_are_read(tmp_path, monkeypatch):
    columns = {"question": ["q"], "answer": [datetime.date(2020, 1, 2)], "text": ["unused"]}
    names, batches_of = set(), parquet_format.batches_of
    monkeypatch.setattr(
        parquet_format, "batches_of", lambda batch, *rest: names.update(batch.schema.names) or batches_of(batch, *rest)
    )
    assert read(put(tmp_path / "a.parquet", parquet(columns)), template=QA).texts == ["Q: q\nA: 2020-01-02"]
    assert names == {"question", "answer"}


def test_a_table_by_columns_fills_it_row_by_row(tmp_path):
    file = put(tmp_path / "a.json", json.dumps({"question": {"0": "q", "1": "r"}, "answer": {"0": "a", "1": 2}}))
    with pytest.raises(InputError, match=r'set records: "\."'):
        read(file, template=QA)
    assert read(file, template=QA, records=".").texts == ["Q: q\nA: a", "Q: r\nA: 2"]
