"""An S3 server and a Google Cloud Storage emulator on loopback, each with one empty bucket."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import fsspec

from beam_tok.storage.filesystems import filesystem_for

_HOST = "127.0.0.1"
_BUCKET = "corpus"
_START_SECONDS = 60


@dataclass(frozen=True)
class Store:
    """`env` keeps clients on loopback. While the server runs it is set in this process, so children inherit it."""

    url: str
    storage_options: dict[str, Any]
    env: dict[str, str]


@contextmanager
def s3_server() -> Iterator[Store]:
    port = _free_port()
    endpoint, key, secret = f"http://{_HOST}:{port}", "loopback-key", "loopback-secret"
    env = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    store = Store(f"s3://{_BUCKET}", {"endpoint_url": endpoint, "key": key, "secret": secret}, env)
    with _serving(store, port, ["moto.server", "--host", _HOST, "--port", str(port)]):
        fsspec.filesystem("s3", **store.storage_options).mkdir(_BUCKET)
        yield store


@contextmanager
def gcs_server() -> Iterator[Store]:
    port = _free_port()
    endpoint = f"http://{_HOST}:{port}"
    env = {
        "STORAGE_EMULATOR_HOST": endpoint,
        "FSSPEC_GCS_TOKEN": "anon",
        "FSSPEC_GS_TOKEN": "anon",
        "NO_GCE_CHECK": "true",
        # gcsfs probes the metadata address for its telemetry, even with an anonymous token.
        "GCSFS_NO_TELEMETRY": "true",
        # For the tests' own clients, which would ask the gRPC control API for each bucket's layout.
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }
    store = Store(f"gs://{_BUCKET}", {"endpoint_url": endpoint, "token": "anon"}, env)
    command = ["gcp_storage_emulator", "start", "--host", _HOST, "--port", str(port), "--in-memory", "--quiet"]
    # fsspec read its own variables when it was imported.
    anonymous = mock.patch.dict(fsspec.config.conf, gs={"token": "anon"}, gcs={"token": "anon"})
    with anonymous, _serving(store, port, [*command, "--default-bucket", _BUCKET]):
        yield store


@contextmanager
def _serving(store: Store, port: int, module_and_arguments: list[str]) -> Iterator[None]:
    with mock.patch.dict(os.environ, store.env), tempfile.TemporaryFile() as log:
        server = subprocess.Popen([sys.executable, "-m", *module_and_arguments], stdout=log, stderr=log)
        try:
            if not _comes_up(server, port):
                log.seek(0)
                raise RuntimeError(f"{module_and_arguments[0]} did not start:\n{log.read().decode(errors='replace')}")
            yield
        finally:
            server.kill()
            server.wait()
            # A cached client would keep this server's address and listings.
            fsspec.get_filesystem_class(store.url.partition(":")[0]).clear_instance_cache()
            filesystem_for(store.url, store.storage_options).clear_instance_cache()


def _comes_up(server: subprocess.Popen[bytes], port: int) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((_HOST, port)) == 0:
                return True
        time.sleep(0.05)
    return False


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind((_HOST, 0))
        return int(listener.getsockname()[1])
