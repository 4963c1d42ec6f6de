"""Fields from key=value folders."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_tok.errors import ConfigError
from beam_tok.sources.fields import partition_of
from tests.sources.reading import arrow, jsonl, parquet, plan, put, read

FILES = {
    "a.parquet": parquet({"text": ["a"]}),
    "a.arrow": arrow({"text": ["a"]}),
    "a.jsonl": jsonl(["a"]),
    "a.csv": "text\na\n",
    "a.txt": "a",
}


def test_what_pyarrow_partitions_comes_back(tmp_path):
    rows = [
        {"text": "a", "site": "a/b=c d%é+", "year": 2020, "ok": True},
        {"text": "b", "site": None, "year": -1, "ok": False},
        {"text": "c", "site": "007", "year": None, "ok": True},
    ]
    pq.write_to_dataset(pa.Table.from_pylist(rows), tmp_path, ["site", "year", "ok"])
    found = read(tmp_path, keep_columns=["site", "year", "ok"]).rows
    assert sorted(({key: row[key] for key in rows[0]} for row in found), key=lambda row: row["text"]) == rows


@pytest.mark.parametrize("name", FILES)
def test_every_format_gets_them(tmp_path, name):
    for lang in ("de", "en"):
        file = put(tmp_path / f"id=1/Lang={lang}" / name, FILES[name])
    found = read(tmp_path, keep_columns="lang", template="{lang}: {text}")
    assert (found.texts, found.column("lang")) == (["de: a", "en: a"], ["de", "en"])
    assert "1" not in found.column("id")
    assert read(file, keep_columns="lang").column("lang") == ["en"]
    with pytest.raises(ConfigError, match=r'no field "year".*Lang'):
        plan(tmp_path, keep_columns="year")


def test_a_type_fits_all_folders_and_not_just_those_looked_into(tmp_path):
    values = [*map(str, range(100, 550)), "x"]
    for value in values:
        put(tmp_path / f"part={value}/a.txt", "a")
    assert read(tmp_path, keep_columns="part").column("part") == values


def test_a_files_own_value_wins(tmp_path, caplog):
    put(tmp_path / "n=1/a.csv", "text,n\na,1\n")
    plan(tmp_path, keep_columns="n")
    assert not caplog.text
    file = put(tmp_path / "lang=en/a.parquet", parquet({"text": ["a", "b"], "lang": ["de", None]}))
    assert read(file, keep_columns="lang").column("lang") == ["de", "en"]
    assert caplog.text.count('its own "lang" differs') == 1


def test_a_web_address_is_escaped_twice_and_its_query_is_no_folder():
    assert partition_of("https://host/a%3Db%252Fc/x.csv?key=1/2") == {"a": "b/c"}
