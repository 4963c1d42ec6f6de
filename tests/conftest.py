import gc
import ipaddress
import itertools
import os
import socket

import pytest
from hypothesis import HealthCheck, settings

# Google's libraries would otherwise probe the metadata address for credentials.
os.environ["NO_GCE_CHECK"] = "true"
os.environ["GCSFS_NO_TELEMETRY"] = "true"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"

from tests.support import run_job, tokenizer_folder

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_finish():
    """Each of the many small runs would otherwise have the collector walk all that the tests have imported."""
    gc.freeze()


@pytest.fixture(scope="session")
def gpt2():
    return tokenizer_folder("gpt2")


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Fails a test that looks up any host but this one. `tokenizer_folder` downloads in a process of its own."""
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        name = host.decode() if isinstance(host, bytes) else host
        if name not in (None, "", "localhost") and not (name[0] in "1:" and ipaddress.ip_address(name).is_loopback):
            pytest.fail(f"A test tried to reach {name}")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def run(tmp_path):
    """`run(path or sources, **settings)` runs a job into a new folder, with GPT-2 unless told otherwise."""
    numbers = itertools.count()

    def run_into_new_folder(sources, **settings):
        return run_job(sources, settings.pop("output", None) or tmp_path / f"out{next(numbers)}", **settings)

    return run_into_new_folder
