"""A loopback stand-in for the Hugging Face Hub, following its documented HTTP API: with its quotas, pages and CDN."""

import functools
import hashlib
import json
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

# These read the environment when imported, so they must load before it points at the stand-in.
import datasets.config
from huggingface_hub import HfFileSystem, constants, hf_api

from beam_tok.storage import remote
from beam_tok.storage.filesystems import hub_filesystem
from tests.services.hub_limits import Clock, Links, Quotas

TOKEN = "hf_withAccessToGatedRepos"
TOKEN_WITHOUT_ACCESS = "hf_withoutAccessToGatedRepos"

_NAME = r"(?P<name>[^/]+/[^/]+)"
_API = re.compile(rf"/api/(?P<kind>dataset|model)s/{_NAME}(/(?P<action>[^/]+)(/(?P<rev>[^/]+)(/(?P<path>.*))?)?)?")
_RESOLVE = re.compile(rf"(/(?P<kind>dataset)s)?/{_NAME}/(?P<action>resolve)/(?P<rev>[^/]+)/(?P<path>.+)")
_CACHED = re.compile(rf"/api/(?P<action>resolve-cache)/(?P<kind>dataset|model)s/{_NAME}/(?P<rev>[^/]+)/(?P<path>.+)")
_ON_CDN = (".parquet", ".arrow", ".gz", ".zst", ".bz2", ".xz", ".zip", ".bin", ".model")
_LARGEST_IN_GIT = 10 << 20


@dataclass(frozen=True)
class Padded:
    """A file of any size that takes no memory: zeros lie between its head and its tail."""

    size: int
    head: bytes = b""
    tail: bytes = b""

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> bytes:
        start, end, _ = part.indices(self.size)
        tail_start = self.size - len(self.tail)
        head, tail = self.head[start:end], self.tail[max(start - tail_start, 0) : max(end - tail_start, 0)]
        return head + bytes(end - start - len(head) - len(tail)) + tail


Content = bytes | Padded


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    method: str
    url: str
    status: int
    bytes_served: int
    bucket: str  # api, resolvers or cdn
    has_token: bool


@dataclass
class _Fault:
    url_part: str
    reply: Reply
    times: int


@dataclass
class _Repo:
    gated: bool
    commits: dict[str, dict[str, Content]] = field(default_factory=dict)
    branches: dict[str, str] = field(default_factory=dict)

    def find_commit(self, revision: str) -> str | None:
        by_prefix = (commit for commit in self.commits if len(revision) >= 7 and commit.startswith(revision))
        return self.branches.get(revision) or next(by_prefix, None)


class FakeHub:
    """Holds repositories and answers requests. `env` points a subprocess at it; `requests` is the log."""

    def __init__(self, url: str, cdn_url: str, home: Path) -> None:
        self.url, self.cdn_url = url, cdn_url
        self.latency = 0.0  # seconds before each answer
        self.clock = Clock()
        self.quotas, self.links = Quotas(self.clock), Links(self.clock)
        self.page_size = 1000
        self.requests: list[Request] = []
        self.env = {
            "HF_ENDPOINT": url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN": "",
            "HUGGING_FACE_HUB_TOKEN": "",
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        self._repos: dict[tuple[str, str], _Repo] = {}
        self._on_cdn: dict[str, Content] = {}
        self._entries: dict[str, list[dict[str, Any]]] = {}  # by commit
        self._faults: list[_Fault] = []
        self._lock = threading.Lock()

    def push(
        self,
        name: str,
        files: Mapping[str, Content | str],
        *,
        branch: str = "main",
        gated: bool = False,
        kind: str = "dataset",
    ) -> str:
        """Make `files` the whole content of a branch, and return the new commit."""
        repo = self._repos.setdefault((kind, name), _Repo(gated))
        commit = _sha1(f"{name} {len(repo.commits)}".encode())
        repo.commits[commit] = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        repo.branches[branch] = commit
        self._entries[commit] = _entries(repo.commits[commit])
        return commit

    def fail(self, url_part: str, status: int, *, times: int = 1, headers: Mapping[str, str] | None = None) -> None:
        """Answer the next requests whose URL holds `url_part` with this status. Later pages hold `cursor=`."""
        self._faults.append(_Fault(url_part, Reply(status, b"injected fault", dict(headers or {})), times))

    @property
    def bytes_served(self) -> int:
        return sum(request.bytes_served for request in self.requests)

    def calls(self, bucket: str) -> int:
        return sum(request.bucket == bucket for request in self.requests)

    def answer(self, method: str, url: str, headers: Mapping[str, str], body: bytes) -> Reply:
        is_cdn = f"http://{headers['host']}" == self.cdn_url
        bucket = "cdn" if is_cdn else "resolvers" if re.search("/resolve(-cache)?/", url) else "api"
        token = headers.get("authorization", "")
        if self.latency:
            time.sleep(self.latency)
        with self._lock:
            is_allowed, quota = (True, {}) if is_cdn else self.quotas.spend(bucket, token)
            reply = self._take_fault(unquote(url)) if is_allowed else Reply(429)
            reply = reply or (self._from_cdn(url, headers) if is_cdn else self._route(url, headers, body))
            served = len(reply.body) * (method != "HEAD")
            self.requests.append(Request(method, unquote(url), reply.status, served, bucket, bool(token)))
        return Reply(reply.status, reply.body, {**quota, **reply.headers})

    def _from_cdn(self, url: str, headers: Mapping[str, str]) -> Reply:
        address = urlsplit(url)
        if not self.links.is_valid(address.query, headers.get("range")):
            return Reply(403)
        return _download(self._on_cdn[address.path], {}, headers.get("range"))

    def _resolve(self, route: re.Match[str], commit: str, data: Content | None, byte_range: str | None) -> Reply:
        if data is None:
            return Reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers, place = (
            {"X-Repo-Commit": commit},
            f"/{route['kind'] or 'model'}s/{route['name']}/{commit}/{route['path']}",
        )
        if route["action"] == "resolve-cache":
            return _download(data, {**headers, "ETag": f'"{_blob_id(data)}"'}, byte_range)
        if len(data) <= _LARGEST_IN_GIT and not route["path"].endswith(_ON_CDN):
            return Reply(307, headers={**headers, "Location": f"/api/resolve-cache{place}"})
        self._on_cdn[place] = data
        linked = {"X-Linked-Size": str(len(data)), "X-Linked-Etag": f'"{_sha1(place.encode())}"'}
        return Reply(
            302, headers={**headers, **linked, "Location": f"{self.cdn_url}{place}?{self.links.sign(byte_range)}"}
        )

    def _take_fault(self, url: str) -> Reply | None:
        for fault in self._faults:
            if fault.times > 0 and fault.url_part in url:
                fault.times -= 1
                return fault.reply
        return None

    def _route(self, url: str, headers: Mapping[str, str], body: bytes) -> Reply:
        address = urlsplit(url)
        route = _CACHED.fullmatch(address.path) or _API.fullmatch(address.path) or _RESOLVE.fullmatch(address.path)
        if route is None:
            return Reply(404)
        repo = self._repos.get((route["kind"] or "model", route["name"]))
        if refusal := _refusal(repo, route["action"], headers.get("authorization", "").removeprefix("Bearer ")):
            return refusal
        assert repo is not None
        commit = repo.find_commit(unquote(route["rev"] or "main"))
        if commit is None:
            return _error(404, "RevisionNotFound")
        files, path = repo.commits[commit], unquote(route["path"] or "")
        match route["action"]:
            case None | "revision":
                return _info(route["name"], repo, commit, with_files="expand" not in parse_qs(address.query))
            case "auth-check":
                return Reply(200)
            case "tree":
                return self._tree_page(self._entries[commit], path, url)
            case "paths-info":
                wanted = parse_qs(body.decode())["paths"]
                return _json([entry for entry in self._entries[commit] if entry["path"] in wanted])
            case "resolve" | "resolve-cache":
                return self._resolve(route, commit, files.get(path), headers.get("range"))
        return Reply(404)

    def _tree_page(self, tree: list[dict[str, Any]], folder: str, url: str) -> Reply:
        address = urlsplit(url)
        query = {key: values[0] for key, values in parse_qs(address.query).items()}
        prefix, recursive = f"{folder}/".lstrip("/"), query.get("recursive", "").lower() == "true"
        below = [entry for entry in tree if entry["path"].startswith(prefix)]
        if folder and not below:
            return _error(404, "EntryNotFound")
        entries = [entry for entry in below if recursive or "/" not in entry["path"].removeprefix(prefix)]
        start = int(query.get("cursor", 0))
        end = start + self.page_size
        reply = _json(entries[start:end])
        if end < len(entries):
            reply.headers["Link"] = f'<{self.url}{address.path}?{urlencode({**query, "cursor": end})}>; rel="next"'
        return reply


def _refusal(repo: _Repo | None, action: str | None, token: str) -> Reply | None:
    if token not in ("", TOKEN, TOKEN_WITHOUT_ACCESS):
        return Reply(401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
    if repo is None:
        return _error(404, "RepoNotFound") if token else Reply(401)
    if repo.gated and action in ("resolve", "resolve-cache", "auth-check") and token != TOKEN:
        return _error(403 if token else 401, "GatedRepo")
    return None


def _info(name: str, repo: _Repo, commit: str, with_files: bool) -> Reply:
    siblings = {"siblings": [{"rfilename": path} for path in repo.commits[commit]]} if with_files else {}
    return _json({"id": name, "sha": commit, "gated": "auto" if repo.gated else False, **siblings})


def _entries(files: dict[str, Content]) -> list[dict[str, Any]]:
    folders = {path[: slash.start()] for path in files for slash in re.finditer("/", path)}
    return [
        *({"type": "directory", "path": path, "size": 0, "oid": _sha1(path.encode())} for path in sorted(folders)),
        *({"type": "file", "path": path, "size": len(data), "oid": _blob_id(data)} for path, data in files.items()),
    ]


def _download(data: Content, headers: dict[str, str], byte_range: str | None) -> Reply:
    headers = {**headers, "Accept-Ranges": "bytes"}
    if byte_range is None:
        return Reply(200, data[:], headers)
    first, last = byte_range.removeprefix("bytes=").split("-")
    start = int(first) if first else max(0, len(data) - int(last))
    end = min(int(last) + 1, len(data)) if first and last else len(data)
    if start >= len(data):
        return Reply(416, headers={"Content-Range": f"bytes */{len(data)}"})
    return Reply(206, data[start:end], {**headers, "Content-Range": f"bytes {start}-{end - 1}/{len(data)}"})


def _json(value: object) -> Reply:
    return Reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"})


def _error(status: int, code: str) -> Reply:
    return Reply(status, headers={"X-Error-Code": code})


@functools.lru_cache(16)
def _blob_id(data: Content) -> str:
    return _sha1(data if isinstance(data, bytes) else data.head + data.tail)


def _sha1(data: bytes) -> str:
    return hashlib.sha1(data).hexdigest()


class _Server(ThreadingHTTPServer):
    hub: FakeHub
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = self.server.hub.answer(self.command, self.path, headers, body)
        self.send_response(reply.status)
        for name, value in {**reply.headers, "Content-Length": str(len(reply.body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_HEAD = do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Keep quiet: `FakeHub.requests` is the log."""


@contextmanager
def hub_server(home: Path) -> Iterator[FakeHub]:
    """Serve an empty Hub, with this process and its children pointed at it and caching in `home` until the exit.

    A child that calls `datasets.load_dataset` must itself set `datasets.config.USE_PARQUET_EXPORT = False`: no
    variable turns off that call to the dataset viewer, which is another host.
    """
    with (
        _Server(("127.0.0.1", 0), _Handler) as server,
        _Server(("127.0.0.1", 0), _Handler) as cdn,
        ExitStack() as stack,
    ):
        server.hub = cdn.hub = FakeHub(*(f"http://127.0.0.1:{each.server_port}" for each in (server, cdn)), home)
        for each in (server, cdn):
            threading.Thread(target=each.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
            stack.callback(each.shutdown)
        stack.callback(hub_filesystem.cache_clear)
        stack.callback(HfFileSystem.clear_instance_cache)
        for patch in _client_patches(server.hub, home):
            stack.enter_context(patch)
        yield server.hub


@contextmanager
def hub_without_waits(home: Path) -> Iterator[FakeHub]:
    """Our waits in this process move the Hub's clock on at once. `hub.clock.sleeps` lists them."""
    with hub_server(home) as hub, mock.patch.object(remote, "time", hub.clock):
        yield hub
        # A request that a failed read left behind would wait by the real clock, and hold up the next test.
        for thread in threading.enumerate():
            if thread.name == remote._THREAD_NAME:
                thread.join(10)


def _client_patches(hub: FakeHub, home: Path) -> Iterator[Any]:
    yield mock.patch.dict(os.environ, hub.env)
    yield mock.patch.object(hf_api.api, "endpoint", hub.url)
    yield mock.patch.multiple(
        constants,
        ENDPOINT=hub.url,
        HUGGINGFACE_CO_URL_TEMPLATE=hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        HF_HUB_CACHE=hub.env["HF_HUB_CACHE"],
        HF_TOKEN_PATH=hub.env["HF_TOKEN_PATH"],
        HF_HUB_OFFLINE=False,
        HF_HUB_DISABLE_TELEMETRY=True,
        HF_HUB_DISABLE_XET=True,
    )
    yield mock.patch.multiple(
        datasets.config,
        HF_ENDPOINT=hub.url,
        HUB_DATASETS_URL=hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
        HF_DATASETS_CACHE=home / "datasets",
        DOWNLOADED_DATASETS_PATH=home / "datasets" / "downloads",
        HF_HUB_OFFLINE=False,
        HF_UPDATE_DOWNLOAD_COUNTS=False,
        USE_PARQUET_EXPORT=False,
    )
