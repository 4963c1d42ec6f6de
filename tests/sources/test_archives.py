import gzip
import lzma
import random
import subprocess
import tarfile
import zipfile

import pyarrow as pa
import pytest

from beam_tok.block import DROPPED
from beam_tok.errors import BeamTokError, ConfigError, InputError
from beam_tok.pipeline.plan.changes import changed_input
from beam_tok.pipeline.plan.model import decode_unit, encode_unit
from beam_tok.sources.archives import entries, members
from tests.sources.reading import jsonl, parquet, plan, put, read, tar, zipped
from tests.storage.servers import Site, serving

TEXTS = {"d/a.txt": "one", f"d/{'é' * 80}.txt": "two é", "z.txt": "three"}
PACKERS = {
    "a.tar": tar,
    "gnu.tar": lambda files: tar(files, format=tarfile.GNU_FORMAT),
    "a.tar.gz": lambda files: tar(files, "gz"),
    "A.TGZ": lambda files: tar(files, "gz"),
    "a.tar.bz2": lambda files: tar(files, "bz2"),
    "a.tar.xz": lambda files: lzma.compress(tar(files), preset=0),
    "a.tar.zst": lambda files: pa.compress(tar(files), "zstd", asbytes=True),
    "a.zip": zipped,
    "stored.zip": lambda files: zipped(files, zipfile.ZIP_STORED),
    "bzip2.zip": lambda files: zipped(files, zipfile.ZIP_BZIP2),
    "lzma.zip": lambda files: zipped(files, zipfile.ZIP_LZMA),
}
BOTH = pytest.mark.parametrize("name", ["a.tar.gz", "a.zip"])


def packed(folder, name, files):
    return put(folder / name, PACKERS[name](files))


def drops(found):
    return {name.removeprefix(DROPPED): n for name, n in found.counts.items() if name.startswith(DROPPED)}


@pytest.mark.parametrize("name", PACKERS)
def test_a_member_is_a_document_with_its_path_as_id(tmp_path, name):
    file = packed(tmp_path, name, TEXTS)
    for path in (file, tmp_path):
        found = read(path)
        assert found.texts == list(TEXTS.values())
        assert found.column("id") == [f"{name}/{member}" for member in TEXTS]


@BOTH
@pytest.mark.parametrize(
    "settings",
    [{}, {"extensions": ".md"}, {"exclude": ["old/"]}, {"extensions": "py, Makefile"}, {"limit": 1}],
    ids=str,
)
def test_members_are_chosen_as_a_folders_files_are(tmp_path, name, settings):
    files = {
        "a.jsonl": jsonl(["one" * 99, "two"]),
        "b.jsonl.gz": gzip.compress(jsonl(["three"])),
        "old/c.jsonl": jsonl(["four"]),
        "src/Makefile": "all:",
        "src/m.py": "pass",
        "src/README.md": "about",
        "x/.hidden.jsonl": jsonl(["no"]),
        "x/__MACOSX/a.jsonl": "\0\5",
    }
    files = dict(sorted(files.items()))
    for member, content in files.items():
        put(tmp_path / "loose" / member, content)
    expected = read(tmp_path / "loose", **settings).texts
    assert expected and read(packed(tmp_path / "in", name, files).parent, **settings).texts == expected


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.zip", "stored.zip"])
def test_parquet_members(tmp_path, name, monkeypatch):
    monkeypatch.setattr(members, "HEAD_SIZE", 100)
    files = {f"{n}.parquet": parquet({"text": [f"a{n}", f"b{n}"]}) for n in range(2)}
    assert read(packed(tmp_path, name, files)).texts == ["a0", "b0", "a1", "b1"]


@BOTH
def test_skipped_members_are_counted(tmp_path, name):
    files = {"a.txt": "one" * 99, "b.txt": b"\x89PNG\0\0\0\1" * 3, "c.png": "p", "d.txt": "no"}
    found = read(packed(tmp_path, name, files), exclude="d.txt")
    assert len(found.texts) == 1 and not found.bad_records
    assert drops(found) == {"binary_file": 1, "member_other_kind": 1, "member_excluded": 1}


def test_what_the_tar_command_writes(tmp_path):
    for member, text in TEXTS.items():
        put(tmp_path / "tree" / member, text)
    (tmp_path / "tree/link.txt").symlink_to("/etc/hostname")
    subprocess.run(["tar", "-czf", tmp_path / "a.tgz", "-C", tmp_path / "tree", "."], check=True)
    found = read(tmp_path / "a.tgz")
    assert sorted(found.texts) == sorted(TEXTS.values()) and drops(found) == {"member_link": 1}


def test_joined_tars_and_repeated_names_are_all_read(tmp_path, caplog):
    found = read(put(tmp_path / "a.tar", tar({"a.txt": "one"}) + tar({"a.txt": "two"})))
    assert found.texts == ["one", "two"] and "more than once" in caplog.text


def test_zip64(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 2)
    assert read(packed(tmp_path, "a.zip", TEXTS)).texts == list(TEXTS.values())


def test_webdataset(tmp_path):
    files = [
        *[("0.jpg", b"\xff\xd8\0" * 999), ("0.json", '{"url": "u0"}'), ("0.txt", "zero")],
        *[("1.txt", "one"), ("2.txt", "two"), ("2.json", '{"url": "u2"}'), ("1.json", '{"url": "u1"}')],
        ("3.json", '{"url": "u3"}'),
    ]
    found = read(put(tmp_path / "0.tar", tar(files)).parent, keep_columns="url")
    assert [(row["id"], row["text"], row["url"]) for row in found.rows] == [
        ("0.tar/0.txt", "zero", "u0"),
        ("0.tar/1.txt", "one", "u1"),
        ("0.tar/2.txt", "two", "u2"),
    ]
    assert drops(found) == {"member_other_kind": 1, "member_without_text": 1}


def test_openwebtext_packed_and_unpacked(tmp_path):
    pages = [{f"{n}{page}-abc.txt": f"page {n}{page}" for page in range(2)} for n in range(2)]
    inner = {f"openwebtext/urlsf_subset00-{n}_data.xz": lzma.compress(tar(pages[n]), preset=0) for n in range(2)}
    for name, content in inner.items():
        put(tmp_path / name, content)
    for path in (tmp_path / "openwebtext", put(tmp_path / "owt.tar", tar(inner))):
        for settings in ({}, {"format": "text"}, {"extensions": ".txt"}):
            found = read(path, **settings)
            assert found.texts == ["page 00", "page 01", "page 10", "page 11"]
            assert found.column("id")[0].endswith("urlsf_subset00-0_data.xz/00-abc.txt")


def test_an_archive_beside_its_unpacked_files_is_not_read_twice(tmp_path, caplog):
    put(tmp_path / "a.jsonl", jsonl(["one" * 999]))
    packed(tmp_path, "a.zip", {"a.jsonl": jsonl(["one" * 999])})
    assert len(read(tmp_path).texts) == 1 and "a.zip are skipped" in caplog.text


def test_a_bad_record_is_placed_in_its_member(tmp_path):
    file = packed(tmp_path, "a.tar.gz", {"a.jsonl": jsonl(["one"]), "d/b.jsonl": jsonl(["two"]) + b"{\n"})
    with pytest.raises(InputError, match=r"a\.tar\.gz/d/b\.jsonl line 2 ") as error:
        read(file)
    assert error.value.path == str(file)
    assert [bad["file"] for bad in read(file, on_bad_record="skip").bad_records] == [f"{file}/d/b.jsonl"]


@pytest.mark.parametrize("name", PACKERS)
def test_a_cut_archive_never_ends_silently(tmp_path, name):
    whole = PACKERS[name](TEXTS)
    end = len(whole.rstrip(b"\0")) + 512 if name.endswith(".tar") else len(whole)
    for size in {0, end - 1, *range(512, end, 512), *random.Random(0).sample(range(end), 6)}:
        with pytest.raises(BeamTokError, match=name):
            read(put(tmp_path / name, whole[:size]), on_bad_record="skip")


@pytest.mark.parametrize("name", ["a.tar.gz", "a.zip", "stored.zip"])
def test_a_changed_byte_gives_no_wrong_text_and_loses_none_uncounted(tmp_path, name):
    whole = PACKERS[name](TEXTS)
    for at in random.Random(0).sample(range(len(whole)), 40):
        put(tmp_path / name, whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            found = read(tmp_path / name)
        except BeamTokError:
            continue
        assert set(found.texts) <= set(TEXTS.values()) and found.counts["documents_read"] == len(TEXTS), at


@pytest.mark.parametrize("filling", [b"\0" * 512, b"x" * 512, b"\0" * 30_000])
def test_a_lost_tar_header_is_no_end(tmp_path, filling):
    whole = tar({f"{n}.txt": "text" for n in range(40)})
    with pytest.raises(InputError, match="damaged"):
        read(put(tmp_path / "a.tar", whole[:1024] + filling + whole[1024 + len(filling) :]))


def test_the_limit_on_nesting(tmp_path):
    content = zipped({"b.tar": tar({"c.zip": zipped({"a.txt": "deep"})})})
    assert read(put(tmp_path / "a.zip", content)).column("id") == ["a.zip/b.tar/c.zip/a.txt"]
    with pytest.raises(InputError, match="limit of 3 archives"):
        read(put(tmp_path / "a.tar", tar({"a.zip": content})))


@pytest.mark.parametrize("name", ["a.tar.bz2", "bzip2.zip", "a.zip"])
def test_the_limit_on_expansion(tmp_path, name, monkeypatch):
    monkeypatch.setattr(entries, "ALWAYS_ALLOWED", 100_000)
    large = b"a" * 1_000_000
    files = {"a.txt.gz": gzip.compress(large)} if name == "a.zip" else {"a.txt": large}
    with pytest.raises(InputError, match="500 times its size"):
        read(packed(tmp_path, name, files))


def test_an_archive_with_no_data_says_so(tmp_path):
    with pytest.raises(ConfigError, match="No data file is left"):
        read(packed(tmp_path, "a.zip", TEXTS), extensions=".jsonl")


def test_the_choice_of_members_is_part_of_the_plan(tmp_path):
    file = packed(tmp_path, "a.tar", TEXTS)
    before, after = plan(file), plan(file, exclude="z.txt")
    assert [decode_unit(encode_unit(unit)) for unit in after.units] == after.units
    assert changed_input(before.found["data"].files, after.found["data"].files).changed


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.zip", "hidden.gz"])
def test_a_remote_archive_takes_few_requests(name, ranges):
    rng = random.Random(0)
    files = {f"{n}.txt": rng.randbytes(500).hex() for n in range(300)}
    site = Site(files={f"/{name}": PACKERS.get(name, PACKERS["a.tar.gz"])(files)}, ranges=ranges)
    methods = []
    with serving(lambda request, body: methods.append(request.command) or site.answer(request, body)) as url:
        assert read(f"{url}/{name}").texts == list(files.values())
    assert methods.count("GET") <= 16


def test_a_member_over_the_record_size_is_a_bad_record(tmp_path):
    file = put(tmp_path / "a.tar", tar({"a.txt": "x" * 999, "b.txt": "fits"}))
    found = read(file, max_record_size=100, on_bad_record="skip")
    assert found.texts == ["fits"] and drops(found) == {"too_large": 1}


def test_an_encrypted_member_is_named(tmp_path):
    content = bytearray(zipped({"a.txt": "one"}))
    content[content.index(b"PK\1\2") + 8] |= 1
    with pytest.raises(InputError, match=r"a\.txt encrypted"):
        read(put(tmp_path / "a.zip", bytes(content)))


def by_gnu_tar(folder, *flags):
    for name, text in TEXTS.items():
        put(folder / "tree" / name, text)
    command = ["tar", *flags, "--sort=name", "-cf", "-", "-C", "tree", "d", "z.txt"]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout


@pytest.mark.parametrize("flags", ["-b 1", "-b 21", "-b 126", "-b 200", "-b 5000", "-g list", "-g list --format=pax"])
def test_gnu_tar_may_use_any_blocking_factor_and_be_incremental(tmp_path, flags):
    content = by_gnu_tar(tmp_path, *flags.split())
    for name, stored in {"a.tar": content, "a.tar.gz": gzip.compress(content)}.items():
        found = read(put(tmp_path / name, stored))
        assert dict(zip(found.column("id"), found.texts, strict=True)) == {f"{name}/{n}": t for n, t in TEXTS.items()}
    assert len(read(put(tmp_path / "joined.tar", content * 2)).texts) == 2 * len(TEXTS)


@pytest.mark.parametrize(("start", "end"), [(2048, 30_720), (2048 + 600, None)])
def test_lost_members_are_not_taken_for_the_padding_of_a_large_record(tmp_path, start, end):
    content = bytearray(tar({f"{n}.txt": "text " * 100 for n in range(41)}))
    content[start:end] = bytes(len(content[start:end]))
    with pytest.raises(InputError, match=r"zeros in place of members after the start of [12]\.txt"):
        read(put(tmp_path / "a.tar", bytes(content)), on_bad_record="skip")
