"""A loopback stand-in for the Hugging Face Hub, following its documented HTTP API."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from typing import Any
from unittest import mock
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

# These read the environment when imported, so they must load before it points at the stand-in.
import datasets.config
from huggingface_hub import HfFileSystem, constants, hf_api

TOKEN = "hf_withAccessToGatedRepos"
TOKEN_WITHOUT_ACCESS = "hf_withoutAccessToGatedRepos"

_NAME = r"(?P<name>[^/]+/[^/]+)"
_API = re.compile(rf"/api/(?P<kind>dataset|model)s/{_NAME}(/(?P<action>[^/]+)(/(?P<rev>[^/]+)(/(?P<path>.*))?)?)?")
_RESOLVE = re.compile(rf"(/(?P<kind>dataset)s)?/{_NAME}/(?P<action>resolve)/(?P<rev>[^/]+)/(?P<path>.+)")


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


@dataclass
class _Fault:
    url_part: str
    reply: Reply
    times: int


@dataclass
class _Repo:
    gated: bool
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    branches: dict[str, str] = field(default_factory=dict)

    def find_commit(self, revision: str) -> str | None:
        by_prefix = (commit for commit in self.commits if len(revision) >= 7 and commit.startswith(revision))
        return self.branches.get(revision) or next(by_prefix, None)


class FakeHub:
    """Holds repositories and answers requests. `env` points a subprocess at it; `requests` is the log."""

    def __init__(self, url: str, home: Path) -> None:
        self.url = url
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
        self._faults: list[_Fault] = []
        self._lock = threading.Lock()

    def push(
        self,
        name: str,
        files: Mapping[str, bytes | str],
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
        return commit

    def fail(self, url_part: str, status: int, *, times: int = 1, headers: Mapping[str, str] | None = None) -> None:
        """Answer the next requests whose URL holds `url_part` with this status. Later pages hold `cursor=`."""
        self._faults.append(_Fault(url_part, Reply(status, b"injected fault", dict(headers or {})), times))

    @property
    def bytes_served(self) -> int:
        return sum(request.bytes_served for request in self.requests)

    def answer(self, method: str, url: str, headers: Mapping[str, str], body: bytes) -> Reply:
        with self._lock:
            reply = self._take_fault(unquote(url)) or self._route(url, headers, body)
            self.requests.append(Request(method, unquote(url), reply.status, len(reply.body) * (method != "HEAD")))
        return reply

    def _take_fault(self, url: str) -> Reply | None:
        for fault in self._faults:
            if fault.times > 0 and fault.url_part in url:
                fault.times -= 1
                return fault.reply
        return None

    def _route(self, url: str, headers: Mapping[str, str], body: bytes) -> Reply:
        address = urlsplit(url)
        route = _API.fullmatch(address.path) or _RESOLVE.fullmatch(address.path)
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
                return self._tree_page(files, path, url)
            case "paths-info":
                wanted = parse_qs(body.decode())["paths"]
                return _json([entry for entry in _entries(files) if entry["path"] in wanted])
            case "resolve":
                return _download(files.get(path), commit, headers.get("range"))
        return Reply(404)

    def _tree_page(self, files: dict[str, bytes], folder: str, url: str) -> Reply:
        address = urlsplit(url)
        query = {key: values[0] for key, values in parse_qs(address.query).items()}
        prefix, recursive = f"{folder}/".lstrip("/"), query.get("recursive", "").lower() == "true"
        below = [entry for entry in _entries(files) if entry["path"].startswith(prefix)]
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
    if repo.gated and action in ("resolve", "auth-check") and token != TOKEN:
        return _error(403 if token else 401, "GatedRepo")
    return None


def _info(name: str, repo: _Repo, commit: str, with_files: bool) -> Reply:
    siblings = {"siblings": [{"rfilename": path} for path in repo.commits[commit]]} if with_files else {}
    return _json({"id": name, "sha": commit, "gated": "auto" if repo.gated else False, **siblings})


def _entries(files: dict[str, bytes]) -> list[dict[str, Any]]:
    folders = {str(parent) for path in files for parent in PurePosixPath(path).parents} - {"."}
    return [
        *({"type": "directory", "path": path, "size": 0, "oid": _sha1(path.encode())} for path in sorted(folders)),
        *({"type": "file", "path": path, "size": len(data), "oid": _sha1(data)} for path, data in files.items()),
    ]


def _download(data: bytes | None, commit: str, byte_range: str | None) -> Reply:
    if data is None:
        return Reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
    headers = {"X-Repo-Commit": commit, "ETag": f'"{_sha1(data)}"', "Accept-Ranges": "bytes"}
    if byte_range is None:
        return Reply(200, data, headers)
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


def _sha1(data: bytes) -> str:
    return hashlib.sha1(data).hexdigest()


class _Server(ThreadingHTTPServer):
    hub: FakeHub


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
    with _Server(("127.0.0.1", 0), _Handler) as server, ExitStack() as stack:
        server.hub = FakeHub(f"http://127.0.0.1:{server.server_port}", home)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        stack.callback(server.shutdown)
        stack.callback(HfFileSystem.clear_instance_cache)
        for patch in _client_patches(server.hub, home):
            stack.enter_context(patch)
        yield server.hub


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
