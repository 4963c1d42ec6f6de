"""Every format, as people and programs really save it."""

import bz2
import gzip
import json
import lzma
from codecs import BOM_UTF8

import pyarrow as pa
import pytest

from beam_tok.errors import ConfigError, InputError
from tests.sources.reading import arrow, jsonl, parquet, put, read
from tests.support import make_texts

TEXTS = ["Café", 'two, "quoted"; words', "{last} [one] \\"]
RECORDS = [{"text": text} for text in TEXTS]
CSV = 'id,text\n1,Café\n2,"two, ""quoted""; words"\n3,{last} [one] \\\n'
TEXT_FORMATS = {
    "a.jsonl": (jsonl(TEXTS).decode(), {}),
    "a.json": (json.dumps(RECORDS, indent=2, ensure_ascii=False) + "\n", {}),
    "lines.json": (jsonl(TEXTS).decode(), {}),
    "indented.json": ("".join(json.dumps(record, indent=1) + "\n" for record in RECORDS), {}),
    "a.csv": (CSV, {}),
    "a.tsv": ("id\ttext\n" + "".join(f"1\t{text}\n" for text in TEXTS), {}),
    "lines.txt": ("\n".join(TEXTS) + "\n", {"document": "line"}),
    "paragraphs.txt": ("\n\n".join(TEXTS) + "\n", {"document": "paragraph"}),
}
COMPRESSORS = {
    ".gz": gzip.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}
WAYS_TO_SAVE = {
    "clean": lambda text: text.encode(),
    "byte-order mark": lambda text: BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n") + "\n\n").encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_each_way_to_save_gives_the_clean_documents(tmp_path, name):
    content, settings = TEXT_FORMATS[name]
    for way, save in WAYS_TO_SAVE.items():
        assert read(put(tmp_path / name.upper(), save(content)), **settings).texts == TEXTS, way


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_other_encodings_are_read_when_named(tmp_path, name):
    content, settings = TEXT_FORMATS[name]
    for encoding in ("utf-16", "cp1252"):
        file = put(tmp_path / f"{name}.gz", gzip.compress(content.encode(encoding)))
        assert read(file, encoding=encoding, **settings).texts == TEXTS
    with pytest.raises(InputError, match=f"{name}.*encoding"):
        read(put(tmp_path / name, content.encode("utf-16")), **settings)


def test_a_wrongly_named_encoding_names_the_file(tmp_path):
    with pytest.raises(InputError, match=r"a\.txt is not valid cp1252.*Set encoding"):
        read(put(tmp_path / "a.txt", b"\x81"), encoding="cp1252")


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_member_or_frame_is_read(tmp_path, suffix):
    for name, (content, settings) in TEXT_FORMATS.items():
        members = [COMPRESSORS[suffix](part) for part in (content.encode()[:19], content.encode()[19:])]
        assert read(put(tmp_path / (name + suffix), b"".join(members)), **settings).texts == TEXTS


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("kept", [0.5, 0.9999])
def test_a_cut_compressed_file_fails_even_when_bad_records_are_skipped(tmp_path, suffix, kept):
    whole = COMPRESSORS[suffix](jsonl(make_texts(50)))
    with pytest.raises(InputError, match=f"a.jsonl{suffix} is cut short"):
        read(put(tmp_path / f"a.jsonl{suffix}", whole[: int(len(whole) * kept)]), on_bad_record="skip")


def test_compression_overrides_the_suffix(tmp_path):
    unpacked, packed = (
        put(tmp_path / "a.jsonl.gz", jsonl(TEXTS)),
        put(tmp_path / "b.jsonl", gzip.compress(jsonl(TEXTS))),
    )
    with pytest.raises(InputError, match=r"a\.jsonl\.gz .*compression: none"):
        read(unpacked)
    with pytest.raises(InputError, match=r"b\.jsonl line 1 .*compression"):
        read(packed)
    assert read(unpacked, compression="none").texts == read(packed, compression="gzip").texts == TEXTS


def test_jsonl_that_trips_other_readers(tmp_path):
    texts = ["a\u2028b\x85c\x0bd", "x" * 5_000_000, "end"]
    records = [{"text": text, "unused": value} for text, value in zip(texts, [None, 1, {"a": []}], strict=True)]
    content = jsonl(records) + BOM_UTF8 + b'{"text": "joined by cat", "score": NaN}\n'
    assert read(put(tmp_path / "a.ndjson", content)).texts == [*texts, "joined by cat"]


def test_records_that_end_in_a_carriage_return_are_read_as_json(tmp_path):
    file = put(tmp_path / "a.jsonl", jsonl(TEXTS).replace(b"\n", b"\r"))
    with pytest.raises(InputError, match=r"carriage return alone\. Set format: json"):
        read(file)
    assert read(file, format="json").texts == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", json.dumps(RECORDS, indent=1), "line 1 .*Set format: json"),
        ("a.jsonl", json.dumps(RECORDS), "line 1 .*set format: json"),
        ("a.json", json.dumps(RECORDS)[:-1], "ends before its array does"),
        ("a.json", json.dumps(RECORDS)[:-9], "ends inside the record"),
        ("a.json", "<html>", "has '<' at byte 0"),
        ("a.json", '["only", "strings"]', "line 1 is not a JSON object"),
        ("a.json", '[{"text": "a", "b":' + "[" * 2000, "nests more than 1024"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "unclosed quote"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3 has 3 cells, but the header has 2"),
        ("a.csv", "id,text\n1,a\nid,text\n", "line 3 repeats the header"),
        ("a.csv", "text,text\na,b\n", 'two columns named "text"'),
        ("a.csv", "\n" * 60 + CSV, "no header in its first 50 lines"),
        ("a.tsv", 'id\ttext\n1\t"Hi," she said\n', "line 2 .*quotes: false"),
        ("a.txt", b"one\r\ntwo\r\nthree\r\n\xff", "line 4 is not valid UTF-8"),
        ("a.parquet", parquet({"text": TEXTS})[:-20], "cut short, damaged or not parquet"),
        ("a.parquet", b"", "cut short, damaged or not parquet"),
        ("a.arrow", arrow({"text": TEXTS})[:-20], "cut short, damaged or not arrow"),
        ("a.arrow", arrow(pa.table([TEXTS, TEXTS], ["text", "text"])), 'two columns named "text"'),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_broken_file_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name} .*{message}"):
        read(put(tmp_path / name, content))


@pytest.mark.parametrize(
    "content",
    [
        CSV.replace("id,", "id;").replace("1,", "1;").replace("2,", "2;").replace("3,", "3;"),
        CSV.replace("id,", "id, ").replace("1,", "1, ").replace("2,", "2, ").replace("3,", "3, "),
        "Notes of March,\n,\n" + CSV + ",\n",
        "Notes, as exported\n" + CSV,
        "sep=,\n" + CSV,
        CSV.replace("id,text", '"ID"," Text "'),
        CSV.replace("\n", ",,\n"),
        CSV.replace("\n", "\r"),
    ],
    ids=["semicolons", "spaces", "title", "title with comma", "sep", "header", "empty columns", "CR"],
)
def test_csv_from_spreadsheets(tmp_path, content):
    found = read(put(tmp_path / "a.csv", content))
    assert (found.texts, found.column("id")) == (TEXTS, ["1", "2", "3"])


def test_csv_cells_stay_as_they_are(tmp_path):
    texts = ["null", "NA", "007", "two\nlines", "x" * 200_000, " spaced "]
    content = "text\n" + "".join(f'"{text}"\n' if "\n" in text else f"{text}\n" for text in texts)
    assert read(put(tmp_path / "a.csv", content)).texts == texts


def test_a_cell_that_spells_the_field_is_not_taken_for_the_header(tmp_path):
    with pytest.raises(ConfigError, match=r'no field "text" \(found: id, body, kind\)'):
        read(put(tmp_path / "a.csv", "id,body,kind\n1,Hello,text\n2,World,image\n"))


def test_quotes_can_be_plain_text(tmp_path):
    file = put(tmp_path / "a.csv", 'id:text\n1:"Hi," she said\n')
    assert read(file, quotes=False, delimiter=":").texts == ['"Hi," she said']


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), "dictionary"], ids=str)
def test_columnar_files_of_every_string_type(tmp_path, kind):
    texts = pa.array(TEXTS).dictionary_encode() if kind == "dictionary" else pa.array(TEXTS, kind)
    columns = {"other": [1, 2, 3], "Text": texts}
    files = {
        "a.parquet": parquet(columns, row_group_size=2),
        "a.feather": arrow(columns),
        "a.arrow": arrow(columns, pa.ipc.new_stream),
    }
    for name, content in files.items():
        assert read(put(tmp_path / name, content)).texts == TEXTS, name


def test_folders_that_datasets_saved(tmp_path):
    import datasets

    splits = {"test": ["held out"], "train": TEXTS}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()})
    saved.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    assert read(tmp_path).texts == read(tmp_path / "train").texts == TEXTS
    assert read(tmp_path, split="test").texts == ["held out"]
    with pytest.raises(ConfigError, match="one of: test, train"):
        read(tmp_path, split="dev")


def test_a_tree_of_source_files_is_a_corpus(tmp_path):
    put(tmp_path / "b.PY", BOM_UTF8 + b"x = 1\r\n\r\n  y\r\n")
    put(tmp_path / "pkg/a.py", "pass")
    put(tmp_path / "pkg/data.json", "{}")
    found = read(tmp_path, extensions="py")
    assert (found.column("id"), found.texts) == (["b.PY", "pkg/a.py"], ["x = 1\n\n  y\n", "pass"])
