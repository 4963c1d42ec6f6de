import errno
import os
import pickle
import uuid

import gcsfs.core
import pytest

from beam_tok.block import File
from beam_tok.config import load_config
from beam_tok.config.credentials import separate_access
from beam_tok.errors import ConfigError
from beam_tok.pipeline.plan.older_releases import _is_same
from beam_tok.storage import Storage, remote
from beam_tok.storage.filesystems import filesystem_for
from beam_tok.storage.secrets import redact_urls, reveal


@pytest.fixture(params=["local", "memory"])
def folder(request, tmp_path):
    return tmp_path.as_posix() if request.param == "local" else f"memory://{uuid.uuid4().hex}"


def test_writing_listing_reading_and_removing(folder):
    storage = Storage()
    for name in ("out/a.txt", "out/deep/b.txt", "out/c.bin", "outer/d.txt"):
        storage.write(f"{folder}/{name}", b"0123456789", temporary_folder=f"{folder}/tmp")

    def names(entries):
        return sorted(entry.path.removeprefix(f"{folder}/") for entry in entries)

    assert names(storage.find(f"{folder}/out")) == ["out/a.txt", "out/c.bin", "out/deep/b.txt"]
    assert names(storage.glob(f"{folder}/*/*.txt", literal_part=len(folder))) == ["out/a.txt", "outer/d.txt"]
    assert names(storage.glob(f"{folder}/**/deep", literal_part=len(folder))) == ["out/deep/b.txt"]
    assert (storage.stat(f"{folder}/out/a.txt").size, storage.stat(f"{folder}/out")) == (10, None)
    assert (storage.read(f"{folder}/out/a.txt", 2, 5), storage.read_if_present(f"{folder}/none")) == (b"234", None)
    with storage.open(f"{folder}/out/a.txt", 10) as stream:
        assert (stream.seek(-3, os.SEEK_END), stream.read()) == (7, b"789")
    storage.remove_folder(f"{folder}/out")
    storage.remove(f"{folder}/none")
    assert names(storage.find(folder)) == ["outer/d.txt"]


@pytest.mark.parametrize(
    ("error", "attempts"), [(ConnectionError(), remote.ATTEMPTS), (PermissionError(), 1), (ValueError("no bucket"), 1)]
)
def test_only_passing_faults_are_retried_and_each_wait_is_longer(monkeypatch, error, attempts):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)

    def request():
        raise error

    with pytest.raises(remote.StoreError, match=type(error).__name__):
        remote.retrying(request)
    assert (len(waits) + 1, waits) == (attempts, sorted(waits))


def test_cloud_storage_gets_the_class_of_gcsfs_that_writes_whole_objects(monkeypatch):
    monkeypatch.delenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", raising=False)
    options = {"token": "anon", "endpoint_url": "http://127.0.0.1:9"}
    assert type(filesystem_for("gs://bucket", options)) is gcsfs.core.GCSFileSystem


def test_the_telemetry_of_gcsfs_is_off_before_it_starts(monkeypatch):
    monkeypatch.setattr(gcsfs.core, "GCSFileSystem", lambda **_: os.environ.get("GCSFS_NO_TELEMETRY"))
    monkeypatch.delenv("GCSFS_NO_TELEMETRY")
    assert filesystem_for("gs://bucket", {}) == "true"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at https://host/a.gz?X-Amz-Date=1&X-Amz-Signature=ab: 403", "at https://host/a.gz 403"),
        ("sftp://me:p@ss@host/a", "sftp://host/a"),
        ("https://token@host/a", "https://host/a"),
        ("https://host:8080/a@b?download=true", None),
        ("hf://datasets/me/data@main/a", None),
    ],
)
def test_urls_lose_their_secrets_and_nothing_else(text, shown):
    assert redact_urls(text) == (shown or text)


def test_workers_get_references_that_lead_to_the_secrets(monkeypatch):
    monkeypatch.setenv("MY_KEY", "HUSH from outside")
    shared = {"key": "env:MY_KEY", "secret": "HUSH1", "client_kwargs": {"aws_session_token": "HUSH2"}, "anon": False}
    own = {"gcs": {"token": {"private_key": "HUSH3"}}}
    given = load_config({"sources": [{"path": "gs://a", "storage_options": own}], "storage_options": {"s3": shared}})
    config, access = separate_access(given)
    assert b"HUSH" not in pickle.dumps((config, access)) + repr(given).encode()
    assert reveal(access.source("data").options) == {"s3": {**shared, "key": "HUSH from outside"}, "gs": own["gcs"]}
    monkeypatch.delenv("MY_KEY")
    with pytest.raises(ConfigError, match="env:MY_KEY, which is not set"):
        reveal(access.storage.options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"storage_options": {"secret": "HUSH"}}, "group storage options by protocol"),
        ({"storage_options": {"client_kwargs": {"secret": "HUSH"}}}, '"client_kwargs", which is no protocol'),
        ({"output": "sftp://me:HUSH@host/out"}, "Move it to storage_options"),
    ],
)
def test_misplaced_secrets_are_refused_and_not_shown(settings, message):
    with pytest.raises(ConfigError, match=message) as caught:
        separate_access(load_config(settings))
    assert "HUSH" not in str(caught.value)


def test_an_unknown_protocol_is_a_mistake_in_the_config():
    with pytest.raises(ConfigError, match="Check its protocol"):
        Storage().stat("nosuch://bucket/a")


def test_a_write_to_another_disk_is_copied_there_and_then_moved(tmp_path, monkeypatch):
    replace = os.replace

    def within_one_folder(source, target):
        if os.path.dirname(source) != os.path.dirname(target):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        replace(source, target)

    monkeypatch.setattr(os, "replace", within_one_folder)
    Storage().write(f"{tmp_path}/far/a.txt", b"content", temporary_folder=f"{tmp_path}/tmp")
    assert [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()] == [b"content"]
    assert (tmp_path / "far/a.txt").exists()


def test_the_input_of_an_older_output_is_still_known_by_its_etag(monkeypatch):
    info = {"type": "file", "size": 1, "generation": "17", "etag": "CAE="}
    monkeypatch.setattr(Storage, "metadata", lambda storage, url: info)
    file = File("gs://b/a", "a", 1, "CAE=", "text", "none")
    assert _is_same(file, Storage())
    assert not _is_same(file._replace(version="DAE="), Storage())
