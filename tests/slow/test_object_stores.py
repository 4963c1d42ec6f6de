"""The whole job, from and to an S3 server and a GCS emulator, through the installed command."""

import gzip
import hashlib
import json
import os
import subprocess
import uuid
from dataclasses import dataclass

import fsspec
import pytest

from beam_tok.storage import Storage
from tests.services.stores import gcs_server, s3_server
from tests.sources.reading import jsonl, parquet, put
from tests.storage.servers import FlakyProxy, serving
from tests.support import COMMAND, make_texts, run_job, tokenizer_folder

SECRET = "secret-of-the-config"
SETTINGS = {"block_size": "40kB", "pack": {"seq_len": 128}}
WHOLE_CORPUS = {"shuffle": True, "dedup": "exact", "validation": {"fraction": 0.1}}
CORPUS = {
    "a.jsonl": jsonl(make_texts(300, seed=1)),
    "deep/b c.jsonl.gz": gzip.compress(jsonl(make_texts(100, seed=1) + make_texts(100, seed=2))),
    "c.parquet": parquet({"text": make_texts(300, seed=3)}, row_group_size=50),
    "README.md": b"No data",
}


def sources(root):
    return [
        {"name": "lines", "path": root, "extensions": ["jsonl", "gz"]},
        {"name": "table", "path": f"{root}/*.parquet"},
    ]


@dataclass
class Bucket:
    url: str
    options: dict
    filesystem: object

    def run(self, output, *flags, options=None, **settings):
        config = {
            "sources": sources(f"{self.url}/corpus"),
            "output": output,
            "tokenizer": f"{self.url}/tokenizer",
            "storage_options": {self.url[:2]: {**self.options, **(options or {})}},
            **SETTINGS,
            **settings,
        }
        overrides = [word for key, value in config.items() for word in ("--set", f"{key}={json.dumps(value)}")]
        # Only the storage options can then sign a request to S3. The endpoint stays, to keep strays on loopback.
        env = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
        command = [*COMMAND, "run", "--workers", "2", *overrides, *flags]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
        assert SECRET not in result.stdout + result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def finish(self, output, *flags, **settings):
        """Run to the end, and return the digest of each shard."""
        result = self.run(output, *flags, **settings)
        assert result.returncode == 0, result.stderr
        files = {name: self.filesystem.cat_file(f"{output}/{name}") for name in self.versions(output)}
        assert "manifest.json" in files
        assert not [name for name, content in files.items() if SECRET.encode() in content]
        return {
            name: hashlib.sha256(content).hexdigest() for name, content in files.items() if name.endswith(".parquet")
        }

    def versions(self, output):
        found = self.filesystem.find(output, detail=True)
        prefix = f"{output.partition('://')[2]}/"
        return {path.removeprefix(prefix): info.get("LastModified") or info["updated"] for path, info in found.items()}


@pytest.fixture(scope="module", params=[s3_server, gcs_server], ids=["s3", "gcs"])
def bucket(request):
    with request.param() as store:
        filesystem = fsspec.filesystem(store.url[:2], use_listings_cache=False, **store.storage_options)
        for name, content in CORPUS.items():
            filesystem.pipe_file(f"{store.url}/corpus/{name}", content)
        for file in tokenizer_folder("gpt2").glob("*.json"):
            filesystem.pipe_file(f"{store.url}/tokenizer/{file.name}", file.read_bytes())
        secret = {"secret": SECRET} if store.url.startswith("s3") else {}
        yield Bucket(store.url, {**store.storage_options, **secret}, filesystem)


@pytest.fixture
def output(bucket):
    return f"{bucket.url}/{uuid.uuid4().hex}"


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    """The shards of a clean local run: plain, and with the settings that look at the whole corpus."""
    root = tmp_path_factory.mktemp("disk")
    for name, content in CORPUS.items():
        put(root / "corpus" / name, content)
    runs = {"plain": {}, "shuffled": WHOLE_CORPUS}
    return {n: run_job(sources(root / "corpus"), root / n, **SETTINGS, **more).digests() for n, more in runs.items()}


def test_a_job_writes_the_local_bytes_resumes_and_is_overwritten(bucket, output, on_disk):
    assert bucket.finish(output) == on_disk["plain"]
    lost, *kept = on_disk["plain"]
    bucket.filesystem.rm_file(f"{output}/{lost}")
    before = bucket.versions(output)
    assert bucket.finish(output) == on_disk["plain"]
    after = bucket.versions(output)
    assert [after[name] for name in kept] == [before[name] for name in kept]

    refused = bucket.run(output, **WHOLE_CORPUS)
    assert (refused.returncode, "shuffle" in refused.stderr) == (2, True)
    in_processes = "--direct_running_mode=multi_processing"
    assert bucket.finish(output, "--overwrite", in_processes, **WHOLE_CORPUS) == on_disk["shuffled"]
    assert not [name for name in bucket.versions(output) if "/scratch/" in name]


def test_a_store_that_fails_some_requests_still_gets_the_bytes_of_a_clean_run(bucket, output, on_disk):
    proxy = FlakyProxy(bucket.options["endpoint_url"], every=10)
    with serving(proxy.answer) as endpoint:
        assert bucket.finish(output, options={"endpoint_url": endpoint}) == on_disk["plain"]
    methods = {method for method, _ in proxy.faults}
    assert "GET" in methods
    assert methods & {"PUT", "POST"}


def test_a_refused_upload_leaves_no_manifest_and_the_next_run_ends_the_job(bucket, output, on_disk):
    proxy = FlakyProxy(bucket.options["endpoint_url"], every=10**9)
    proxy.refuses = lambda request, body: request.command in ("PUT", "POST") and b"PAR1" in body
    with serving(proxy.answer) as endpoint:
        failed = bucket.run(output, options={"endpoint_url": endpoint})
    assert (failed.returncode, f"Can't write {output}/train/" in failed.stderr) == (1, True), failed.stderr
    assert "manifest.json" not in bucket.versions(output)
    assert bucket.finish(output) == on_disk["plain"]


def test_a_missing_bucket_or_prefix_is_a_mistake_in_the_command(bucket, output):
    absent = bucket.run(output, sources=[f"{bucket.url}/corp"])
    assert (absent.returncode, "No file was found" in absent.stderr) == (2, True), absent.stderr
    nowhere = bucket.run(f"{bucket.url}-absent/out")
    assert (nowhere.returncode, "-absent/out" in nowhere.stderr) == (2, True), nowhere.stderr


def test_many_files_go_in_few_requests_and_a_name_is_no_pattern(bucket, output):
    doomed = [*(f"{output}/train/{number}.parquet" for number in range(100)), f"{output}/train/[ab].parquet"]
    bucket.filesystem.pipe(dict.fromkeys([*doomed[:-1], f"{output}/train/a.parquet"], b"x"))
    bucket.filesystem.pipe_file(doomed[-1], b"x")
    proxy, requests = FlakyProxy(bucket.options["endpoint_url"], every=10**9), []
    proxy.refuses = lambda request, _: requests.append(request.command)
    with serving(proxy.answer) as endpoint:
        options = {**bucket.options, "endpoint_url": endpoint}
        Storage({bucket.url[:2]: options}).remove_all(doomed)
    assert list(bucket.versions(output)) == ["train/a.parquet"]
    if bucket.url.startswith("s3"):  # gcsfs sends batches to Google alone, and single requests to an emulator
        assert len(requests) < 10


def test_a_store_that_refuses_bulk_removal_has_its_files_removed_one_by_one(bucket, output):
    doomed = [f"{output}/train/{number}.parquet" for number in range(40)]
    bucket.filesystem.pipe(dict.fromkeys([*doomed, f"{output}/train/theirs.parquet"], b"x"))
    proxy = FlakyProxy(bucket.options["endpoint_url"], every=10**9)
    proxy.refuses = lambda request, _: request.command == "POST"
    with serving(proxy.answer) as endpoint:
        Storage({bucket.url[:2]: {**bucket.options, "endpoint_url": endpoint}}).remove_all(doomed)
    assert list(bucket.versions(output)) == ["train/theirs.parquet"]


@pytest.mark.parametrize("content", [b"", b"\r", b"checksum\r", b"line\r\n", b"\nline\n"])
def test_a_file_keeps_its_first_and_last_byte(bucket, output, content):
    storage = Storage({bucket.url[:2]: bucket.options})
    storage.write(f"{output}/file", memoryview(content), temporary_folder=output)
    assert storage.read(f"{output}/file") == content
