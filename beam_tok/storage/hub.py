"""Listing and reading Hugging Face Hub repositories with few requests.

The Hub limits API calls strictly. `HfFileSystem` makes them in every thread, and `HfApi` lists without a timeout. So
this module makes its own requests, over the library's HTTP session, which has the user's proxies and certificates.
Reading a file takes no API call, and about one call to the resolver (the endpoint that redirects to the file's
content).

The Hub counts calls in windows of five minutes. It allows 500 API calls and 3,000 resolver calls without a token, 1,000
and 5,000 with a free account, and 2,500 and 12,000 with a PRO account. The launcher makes one API call for the commit,
and one for each 1,000 entries that it lists. At worst, each unit then costs one resolver call.
"""

import contextlib
import functools
import io
import logging
import posixpath
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from typing import IO, Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from beam_tok.errors import ConfigError, RunError
from beam_tok.storage.remote import retrying

_TIMEOUT_SECONDS = 60
_MOST_REDIRECTS = 10
_LOG_IN = "set HF_TOKEN to a token that may read it, or run `hf auth login`"


class HubError(OSError):
    """An HTTP error response from the Hub or its CDN."""

    def __init__(self, message: str, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


@dataclass(frozen=True)
class HubRepo:
    """A repository at one revision. If `token` is None, the user's saved token is used."""

    kind: str
    name: str
    revision: str
    endpoint: str
    token: str | None = field(repr=False)

    def api_url(self, route: str) -> str:
        return f"{self.endpoint}/api/{self.kind}s/{self.name}/{route}"

    def file_url(self, path: str) -> str:
        return f"{self._page}/resolve/{quote(self.revision, safe='')}/{quote(path)}"

    @property
    def _page(self) -> str:
        return f"{self.endpoint}/{self.name}" if self.kind == "model" else f"{self.endpoint}/{self.kind}s/{self.name}"

    def is_on_hub(self, url: str) -> bool:
        return _origin(url) == _origin(self.endpoint)

    def get_json(self, url: str) -> tuple[Any, str | None]:
        """Make an API call, and return its JSON and the URL of the next page, if there is one."""
        with self.request("GET", url) as response:
            response.read()
        try:
            return response.json(), response.links.get("next", {}).get("url")
        except ValueError:
            raise RunError(f"The Hub's answer about {self.name} is not JSON. Check HF_ENDPOINT and proxies.") from None

    @contextlib.contextmanager
    def request(self, method: str, url: str, headers: Mapping[str, str] | None = None) -> Iterator[Any]:
        """Follow redirects and yield the response, with its body unread. A HEAD stops at a redirect off the Hub."""
        for _ in range(_MOST_REDIRECTS):
            own = {**self._auth_headers(url), **(headers or {})}
            options = {"headers": own, "timeout": _TIMEOUT_SECONDS, "follow_redirects": False}
            with _session(self.name).stream(method, url, **options) as response:
                if response.status_code >= 400:
                    raise self._error_for(url, response.status_code, response.headers)
                target = redirect_of(response)
                if target is None or (method == "HEAD" and not self.is_on_hub(target)):
                    yield response
                    return
                response.read()  # this frees the connection for the next request
            url = target
        raise RunError(f"The Hub redirects in a circle for {self.name}. Check HF_ENDPOINT and proxies.")

    def _auth_headers(self, url: str) -> dict[str, str]:
        """Return the headers that identify the user. The token is sent only to the Hub itself."""
        from huggingface_hub.utils import build_hf_headers

        headers = build_hf_headers(token=self.token if self.is_on_hub(url) else False)
        token = headers.get("authorization", "")
        # The HTTP client's own error would show the token.
        if not (token.isascii() and token.isprintable() and token == token.strip()):
            raise self._wrong_token()
        return headers

    def _wrong_token(self) -> ConfigError:
        return ConfigError(f"Access to {self.name} was refused. If the token is wrong or expired, {_LOG_IN}.")

    def _error_for(self, url: str, status: int, headers: Mapping[str, str]) -> Exception:
        """Turn an error response into an exception, which names the fix where the user can make one."""
        message = f"HTTP {status} from {url.partition('?')[0]}"
        if not self.is_on_hub(url):
            return HubError(f"{message}, which serves {self.name}", status, headers)
        code = headers.get("x-error-code")
        if code == "GatedRepo":
            return ConfigError(f"{self.name} is gated. Accept its terms at {self._page}, then {_LOG_IN}.")
        if code == "RevisionNotFound":
            return ConfigError(f'{self.name} has no revision "{self.revision}". Name a branch, tag or commit of it.')
        # A caller with no token gets 401 for a missing repository, so that private names stay secret.
        if code == "RepoNotFound" or (status == 401 and "credentials" not in headers.get("x-error-message", "")):
            return ConfigError(f"The Hub has no {self.kind} {self.name}. Check the name; if it is private, {_LOG_IN}.")
        if status in (401, 403):
            return self._wrong_token()
        if code == "EntryNotFound":
            return FileNotFoundError(message)
        is_anonymous = status == 429 and "authorization" not in self._auth_headers(url)
        return HubError(message + "; HF_TOKEN raises the Hub's limit" * is_anonymous, status, headers)


def hub_repo(kind: str, name: str, revision: str | None, token: str | None, endpoint: str | None = None) -> HubRepo:
    from huggingface_hub import constants

    return HubRepo(kind, name, revision or "main", (endpoint or constants.ENDPOINT).rstrip("/"), token)


def redirect_of(response: Any) -> str | None:
    return urljoin(str(response.url), response.headers["location"]) if response.has_redirect_location else None


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _session(name: str) -> Any:
    from huggingface_hub import get_session, is_offline_mode

    if is_offline_mode():
        raise ConfigError(f"{name} is on the Hub, but HF_HUB_OFFLINE is set. Unset it, or set a local path.")
    for client in ("httpx", "httpx2"):  # both log every URL, and anyone can read a gated file with a signed one
        logging.getLogger(client).addFilter(_is_unsigned)
    return get_session()


def _is_unsigned(record: logging.LogRecord) -> bool:
    return "signature=" not in record.getMessage().lower()


# Listing.


class Node(NamedTuple):
    """A file or folder in a repository."""

    path: str
    type: str  # file or directory
    size: int
    blob_id: str


class HubTree:
    """A cached listing of a repository, in which each folder is requested once.

    Paths are relative to the repository. A missing folder is listed as empty.
    """

    def __init__(self, repo: HubRepo) -> None:
        self._repo = repo
        self._children: dict[str, dict[str, Node]] = {}
        self._listed_whole: set[str] = set()
        self._lock = threading.Lock()

    def node(self, path: str) -> Node | None:
        return self._list(posixpath.dirname(path), recursive=False).get(path) if path else Node("", "directory", 0, "")

    def below(self, folder: str, *, recursive: bool = False) -> list[Node]:
        children = self._list(folder, recursive=recursive)
        return list(self._walk(folder) if recursive else children.values())

    def within_reach(self, pattern: str) -> list[Node]:
        """List only the folder in which a glob can match, since that may be a thousandth of the repository."""
        folder = fixed_folder(pattern)
        return self.below(folder, recursive="**" in pattern or folder != posixpath.dirname(pattern))

    def _walk(self, folder: str) -> Iterator[Node]:
        for node in self._children.get(folder, {}).values():
            yield node
            if node.type == "directory":
                yield from self._walk(node.path)

    def _list(self, folder: str, *, recursive: bool) -> dict[str, Node]:
        with self._lock:
            is_covered = any(f"{folder}/".startswith(above) for above in self._listed_whole)
            if not is_covered and (recursive or folder not in self._children):
                found: dict[str, dict[str, Node]] = defaultdict(dict, {folder: {}})
                for entry in self._entries(folder, recursive):
                    node = Node(entry["path"], entry["type"], entry.get("size", 0), entry.get("oid", ""))
                    found[posixpath.dirname(node.path)][node.path] = node
                self._children.update(found)
                if recursive:
                    self._listed_whole.add(posixpath.join(folder, ""))
            return self._children.get(folder, {})

    def _entries(self, folder: str, recursive: bool) -> Iterator[dict[str, Any]]:
        route = f"tree/{self._repo.revision}/{quote(folder, safe='')}".rstrip("/")
        first = self._repo.api_url(f"{route}?recursive={str(recursive).lower()}")
        url: str | None = first
        while url:
            try:
                entries, url = retrying(partial(self._repo.get_json, url))
            except FileNotFoundError:
                if url == first:
                    return
                raise RunError(f"The Hub's list of the files of {self._repo.name} broke off. Run again.") from None
            yield from entries


def fixed_folder(pattern: str) -> str:
    """Return the deepest folder that a glob names without a wildcard."""
    return posixpath.dirname(re.split(r"[*?\[]", pattern)[0])


# Reading.

_COMMIT = re.compile(r"[0-9a-f]{40}")
_LARGEST_IN_GIT = 10 << 20  # a larger file is always served by the CDN
_BRANCH_LINK_SECONDS = 60
_STALE_LINK = (400, 401, 403, 404, 410)
_FOLDERS_LISTED_SINGLY = 8


class _Link:
    """The URL that serves a file's bytes. The lock lets threads that need it at the same time share one request."""

    def __init__(self) -> None:
        self.target: str | None = None
        self.lock = threading.Lock()


class HubFileSystem:
    """The part of fsspec's interface that `Storage` needs, for `hf://` URLs.

    It reads files and lists fixed commits itself. Writing, and listing a branch, go to the Hub's own file system, which
    the function `fallback` returns.
    """

    def __init__(self, token: str | None, endpoint: str | None, fallback: Any) -> None:
        self._token, self._endpoint, self._fallback = token, endpoint, fallback
        self._links = functools.lru_cache(1024)(lambda url, period: _Link())
        self._trees = functools.lru_cache(16)(HubTree)
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fallback(), name)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        content = io.BytesIO()
        if end is None or end > (start or 0):
            self._copy(path, start or 0, end, content)
        return content.getvalue()

    def get_file(self, path: str, destination: str) -> None:
        with open(destination, "wb") as stream:
            self._copy(path, 0, None, stream)

    def info(self, path: str) -> dict[str, Any]:
        repo, inner = self._locate(path)
        if not _is_pinned(repo):
            return _resolved_info(repo, inner)
        if (node := self._tree(repo).node(inner)) is None:
            raise FileNotFoundError(path)
        return node._asdict()

    def find(self, path: str, detail: bool = True) -> Any:
        repo, inner = self._locate(path)
        if not _is_pinned(repo):
            return self._fallback().find(path, detail=detail)
        nodes = self._tree(repo).below(inner, recursive=True)
        return _by_url(path, inner, (node for node in nodes if node.type == "file"))

    def glob(self, path: str, detail: bool = True) -> Any:
        from fsspec.utils import glob_translate

        repo, pattern = self._locate(path)
        if not _is_pinned(repo):
            return self._fallback().glob(path, detail=detail)
        tree, matches = self._tree(repo), re.compile(glob_translate(pattern)).match
        nodes = [node for node in tree.within_reach(pattern) if matches(node.path)]
        # The caller will list each, so one request is cheaper.
        if sum(node.type == "directory" for node in nodes) > _FOLDERS_LISTED_SINGLY:
            tree.below(fixed_folder(pattern), recursive=True)
        return _by_url(path, pattern, nodes)

    def _locate(self, path: str) -> tuple[HubRepo, str]:
        from huggingface_hub import parse_hf_uri

        uri = parse_hf_uri(path)
        return hub_repo(uri.type, uri.id, uri.revision, self._token, self._endpoint), uri.path_in_repo

    def _tree(self, repo: HubRepo) -> HubTree:
        with self._lock:
            return self._trees(repo)

    def _link(self, repo: HubRepo, url: str) -> _Link:
        """Return the file's cached link. A link on a branch expires, since the branch may move."""
        with self._lock:
            return self._links(url, 0 if _is_pinned(repo) else time.monotonic() // _BRANCH_LINK_SECONDS)

    def _copy(self, path: str, start: int, end: int | None, sink: IO[bytes]) -> None:
        """Write a byte range of a file to `sink`. If the cached link has expired, go through the resolver."""
        repo, inner = self._locate(path)
        url = repo.file_url(inner)
        link = self._link(repo, url)
        # A read of a whole file is usually its only read, so asking for a link first would double the requests.
        may_be_whole = start == 0 and (end is None or (end <= _LARGEST_IN_GIT and link.target is None))
        if not may_be_whole:
            with link.lock:
                target = link.target = link.target or _target_of(repo, url)
            try:
                return copy_range(repo, target, start, end, sink)
            except HubError as error:
                if error.status not in _STALE_LINK:
                    raise
            with link.lock:
                link.target = None if link.target == target else link.target
        return copy_range(repo, url, start, end, sink)


def is_in_repository(url: str) -> bool:
    """Return whether `HubFileSystem` can read the URL.

    It can't read a bucket, which has no resolver, or one of the few old repositories that have no owner.
    """
    from huggingface_hub import parse_hf_uri

    try:
        return not parse_hf_uri(url).is_bucket
    except ValueError:
        return False


def _is_pinned(repo: HubRepo) -> bool:
    return bool(_COMMIT.fullmatch(repo.revision))


def _by_url(asked: str, inner: str, nodes: Iterable[Node]) -> dict[str, dict[str, Any]]:
    """Return the nodes in the form of fsspec's listings. `inner` is the part of `asked` inside the repository."""
    root = asked.rstrip("/").removesuffix(inner).rstrip("/")
    return {f"{root}/{node.path}": node._asdict() for node in nodes}


def _target_of(repo: HubRepo, url: str) -> str:
    """Ask the resolver for a file's link. The request has no range, or the link would be signed for that range only."""
    with repo.request("HEAD", url) as response:
        return redirect_of(response) or str(response.url)


def _resolved_info(repo: HubRepo, path: str) -> dict[str, Any]:
    """Describe a file by asking the resolver, which reports any folder but the root as a missing file."""
    if not path:
        return {"type": "directory"}
    with repo.request("HEAD", repo.file_url(path), {"Accept-Encoding": "identity"}) as response:
        headers = response.headers
        size = headers.get("x-linked-size") or (None if redirect_of(response) else headers.get("content-length"))
    return {"type": "file", "size": size and int(size), "etag": headers.get("x-linked-etag") or headers.get("etag")}


def copy_range(repo: HubRepo, url: str, start: int, end: int | None, sink: IO[bytes]) -> None:
    """Write the bytes from `start` to `end` of a URL to `sink`. An `end` of None means the end of the file."""
    # The CDN refuses to send a very large file without a range.
    headers = {"Range": f"bytes={start}-{'' if end is None else end - 1}", "Accept-Encoding": "identity"}
    try:
        with repo.request("GET", url, headers) as response:
            # A mirror may ignore the range.
            position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            for chunk in response.iter_bytes():
                sink.write(chunk[max(start - position, 0) : None if end is None else end - position])
                position += len(chunk)
                if end is not None and position > end:
                    return
    except HubError as error:
        if error.status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # the range is past the end of the file
            raise
