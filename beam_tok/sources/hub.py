"""Turn a Hugging Face dataset or an `hf://` path into files at one commit.

`datasets.load_dataset_builder` would list a dataset's first subset whichever one is wanted (all of FineWeb, for a
trial on one sample) and would call two hosts besides the Hub. So `datasets` supplies only its naming rules here.
"""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from glob import has_magic
from typing import Any
from urllib.parse import quote

import yaml
from fsspec.utils import glob_translate

from beam_tok.errors import ConfigError, RunError

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # A card can hold thousands of subsets.
_LOG_IN = "set HF_TOKEN to a token that may read it, or run `hf auth login`"


@dataclass(frozen=True)
class HubFiles:
    """The sorted (URL, size in bytes) of each file of a split; every URL starts with `root`, which names the commit."""

    root: str
    files: list[tuple[str, int]]
    warnings: list[str]


def resolve_dataset(
    dataset: str,
    *,
    subset: str | None,
    split: str | None,
    revision: str | None,
    data_files: Sequence[str] | Mapping[str, Sequence[str]] | None,
    token: str | None,
) -> HubFiles:
    """List the files that `datasets.load_dataset` would read, fetching none. No `token` means the user's saved one."""
    repo = _Repo("dataset", dataset, revision, token)
    if data_files and subset is not None:
        _choose_subset(repo, _read_subsets(repo), subset)
    splits = _patterns_by_split(repo, data_files) if data_files else _splits_of_subset(repo, subset)
    chosen, warnings = _choose_split(repo, list(splits), split)
    sizes = _find_files(repo, splits[chosen])
    paths = sorted(sizes) if data_files else _of_main_format(sorted(sizes))
    if not paths:
        patterns = ", ".join(splits[chosen])
        raise ConfigError(f"{repo.name} has no data files that match {patterns}. Set data_files to those it has.")
    if skipped := sorted(sizes.keys() - paths):
        warnings.append(f"{repo.name}: {len(skipped)} file(s) of another format are skipped, such as {skipped[0]}.")
    root = f"hf://datasets/{repo.name}@{repo.commit}"
    return HubFiles(root, [(f"{root}/{path}", sizes[path]) for path in paths], warnings)


def pin_hub_path(path: str, token: str | None) -> str:
    """Put the commit in place of the revision of an `hf://` file, folder or glob. A bucket has no commits to pin."""
    from huggingface_hub.utils import parse_hf_uri

    try:
        uri = parse_hf_uri(path)
    except ValueError:
        raise ConfigError(f"{path} is not a Hub path. Write it as hf://datasets/OWNER/NAME[@REVISION]/PATH.") from None
    if uri.is_bucket:
        return path
    repo = _Repo(uri.type, uri.id, uri.revision, token)
    return replace(uri, id=repo.name, revision=repo.commit).to_uri()


class _Repo:
    """A repository at one commit. It sends its own requests, as `HfApi` lists with no timeout and retries only some."""

    def __init__(self, kind: str, name: str, revision: str | None, token: str | None) -> None:
        from huggingface_hub import constants

        if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name):
            raise ConfigError(f'"{name}" is not a name on the Hub. Write OWNER/NAME, or set path for files and URLs.')
        self.kind, self.name, self.revision = kind, name, revision or "main"
        self._token, self._endpoint = token, constants.ENDPOINT
        self._listings: dict[tuple[str, bool], dict[str, int]] = {}
        info = self._json(self._get(self._api(f"revision/{quote(self.revision, safe='')}?expand=sha&expand=gated")))
        self.name, self.commit = str(info["id"]), str(info["sha"])
        if info.get("gated"):  # Anyone may list a gated repository, so a refusal would otherwise come from a worker.
            self._get(self._api("auth-check"))

    def read_text(self, path: str) -> str:
        """The text of a file at the top of the repository; empty if there is none."""
        url = f"{self._endpoint}/{self.kind}s/{self.name}/resolve/{self.commit}/{path}"
        return self._get(url).content.decode("utf-8-sig", "replace") if path in self.list_files("") else ""

    def list_files(self, folder: str, recursive: bool = False) -> dict[str, int]:
        """The size of each file in a folder, by path; nothing if the folder is absent."""
        if (folder, recursive) not in self._listings:
            tree = f"tree/{self.commit}/{quote(folder, safe='')}".rstrip("/")
            entries = self._all_pages(self._api(f"{tree}?recursive={str(recursive).lower()}"))
            self._listings[folder, recursive] = {one["path"]: one["size"] for one in entries if one["type"] == "file"}
        return self._listings[folder, recursive]

    def _all_pages(self, url: str) -> Iterable[dict[str, Any]]:
        page = self._get(url, may_be_absent=True)
        while page is not None:
            yield from self._json(page)
            page = self._get(page.links["next"]["url"]) if "next" in page.links else None

    def _api(self, route: str) -> str:
        return f"{self._endpoint}/api/{self.kind}s/{self.name}/{route}"

    def _json(self, response: Any) -> Any:
        try:
            return response.json()
        except ValueError:
            raise RunError(f"The Hub's answer about {self.name} is not JSON. Check HF_ENDPOINT and proxies.") from None

    def _get(self, url: str, may_be_absent: bool = False) -> Any:
        from huggingface_hub import errors, utils

        try:
            response = utils.http_backoff("GET", url, headers=utils.build_hf_headers(token=self._token), timeout=60)
            utils.hf_raise_for_status(response)
        except (utils.httpx.HTTPError, errors.OfflineModeIsEnabled, UnicodeEncodeError) as error:
            if may_be_absent and isinstance(error, errors.EntryNotFoundError):
                return None
            raise self._explain(error) from None  # The library's own message can quote the token.
        return response

    def _explain(self, error: Exception) -> Exception:
        from huggingface_hub import errors, utils

        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.GatedRepoError):
            page = f"{self._endpoint}/{self.kind}s/{self.name}".replace("/models/", "/", 1)
            return ConfigError(f"{self.name} is gated. Accept its terms at {page}, then {_LOG_IN}.")
        if isinstance(error, errors.RevisionNotFoundError):
            return ConfigError(f'{self.name} has no revision "{self.revision}". Name a branch, tag or commit of it.')
        # A caller with no token gets 401 for a missing repository, so that private names stay secret.
        if isinstance(error, errors.RepositoryNotFoundError) or (status == 401 and "credentials" not in str(error)):
            return ConfigError(f"The Hub has no {self.kind} {self.name}. Check the name; if it is private, {_LOG_IN}.")
        if isinstance(error, errors.OfflineModeIsEnabled):
            return ConfigError(f"{self.name} is on the Hub, but HF_HUB_OFFLINE is set. Unset it, or set a local path.")
        if status in (401, 403) or isinstance(error, (utils.httpx.LocalProtocolError, UnicodeEncodeError)):
            return ConfigError(f"Access to {self.name} was refused. If the token is wrong or expired, {_LOG_IN}.")
        if status == 429:
            return RunError(f"The Hub's rate limit blocks {self.name}. Wait five minutes; HF_TOKEN raises the limit.")
        cause = f"HTTP {status}" if status else type(error).__name__
        return RunError(f"The Hub failed to answer about {self.name} ({cause}). Check the network and run again.")


def _splits_of_subset(repo: _Repo, subset: str | None) -> dict[str, list[str]]:
    subsets, script = _read_subsets(repo), posixpath.basename(repo.name) + ".py"
    if script in repo.list_files("") and not any(entry.get("data_files") for entry in subsets.values()):
        raise ConfigError(
            f"{repo.name} is defined by a loading script ({script}), and scripts are never run. Set data_files to its "
            "data files (with revision: refs/convert/parquet if the Hub converted it), or download it and set path."
        )
    entry = _choose_subset(repo, subsets, subset)
    folder = _normalized(str(entry.get("data_dir") or ""))
    splits = _patterns_by_split(repo, entry["data_files"]) if entry.get("data_files") else _guess_splits(repo, folder)
    return {name: [posixpath.join(folder, pattern) for pattern in patterns] for name, patterns in splits.items()}


def _read_subsets(repo: _Repo) -> dict[str, dict[str, Any]]:
    front_matter = _FRONT_MATTER.match(repo.read_text("README.md"))
    card: dict[str, Any] = {}
    try:
        for text in (front_matter[1] if front_matter else "", repo.read_text(".huggingface.yaml")):
            card.update(yaml.load(text, _YAML_LOADER) or {})
        return {str(entry["config_name"]): entry for entry in card.get("configs") or [{"config_name": "default"}]}
    except (yaml.YAMLError, KeyError, TypeError, ValueError):
        raise ConfigError(f"The card of {repo.name} is malformed. Set data_files, and leave subset out.") from None


def _choose_subset(repo: _Repo, subsets: dict[str, dict[str, Any]], wanted: str | None) -> dict[str, Any]:
    for name, entry in subsets.items():
        is_default = len(subsets) == 1 or name == "default" or entry.get("default")
        if name == wanted or (wanted is None and is_default):
            return entry
    absent = "default subset" if wanted is None else f'subset "{wanted}"'
    raise ConfigError(f"{repo.name} has no {absent}. Set subset to one of: {', '.join(subsets)}.")


def _choose_split(repo: _Repo, splits: list[str], wanted: str | None) -> tuple[str, list[str]]:
    choices = f"Set split to one of: {', '.join(splits)}."
    if wanted is None and "train" not in splits:
        return splits[0], [f'{repo.name} has no train split, so "{splits[0]}" is read. {choices}']
    if wanted is not None and wanted not in splits:
        raise ConfigError(f'{repo.name} has no split "{wanted}". {choices}')
    return wanted or "train", []


def _patterns_by_split(repo: _Repo, data_files: Any) -> dict[str, list[str]]:
    from datasets.data_files import sanitize_patterns

    if isinstance(data_files, Mapping):
        data_files = {split: globs if isinstance(globs, str) else list(globs) for split, globs in data_files.items()}
    try:
        return {split: [_normalized(glob) for glob in globs] for split, globs in sanitize_patterns(data_files).items()}
    except (TypeError, ValueError):
        raise ConfigError(f"The data_files of {repo.name} are malformed. Set data_files to a list of globs.") from None


def _normalized(pattern: str) -> str:
    if re.search(r"://|[^/]\*\*|\*\*[^/]", pattern):
        raise ConfigError("data_files takes globs inside the repository, such as data/**/*.json; for a URL, set path.")
    return posixpath.normpath(f"/{pattern}").lstrip("/")


def _guess_splits(repo: _Repo, folder: str) -> dict[str, list[str]]:
    """Tell the splits from file and folder names, for a card that doesn't declare them."""
    from datasets.data_files import _get_data_files_patterns

    paths = [path.removeprefix(folder).lstrip("/") for path in repo.list_files(folder, recursive=True)]
    try:
        splits = _get_data_files_patterns(lambda pattern: _matching(pattern, paths))
    except (FileNotFoundError, ValueError):
        raise ConfigError(f"{repo.name} has no data files in a known layout. Set data_files to those it has.") from None
    return {str(split): patterns for split, patterns in splits.items()}


def _find_files(repo: _Repo, patterns: list[str]) -> dict[str, int]:
    found: dict[str, int] = {}
    for pattern in patterns:
        # Only the folder that the pattern can reach is listed: a sample may be a thousandth of its repository.
        folder = posixpath.dirname(re.split(r"[*?\[]", pattern)[0])
        listed = repo.list_files(folder, recursive="**" in pattern or folder != posixpath.dirname(pattern))
        if not has_magic(pattern) and pattern not in listed:
            raise ConfigError(f"{repo.name} has no file {pattern}. Correct data_files; for a folder, add /** to it.")
        found.update((path, listed[path]) for path in (_matching(pattern, listed) if has_magic(pattern) else [pattern]))
    return found


def _matching(pattern: str, paths: Iterable[str]) -> list[str]:
    from datasets.data_files import FILES_TO_IGNORE

    ignored, hidden = set(FILES_TO_IGNORE) - {posixpath.basename(pattern)}, _count_hidden_parts(pattern)
    matches = filter(re.compile(glob_translate(pattern)).match, paths)
    return [path for path in matches if posixpath.basename(path) not in ignored and _count_hidden_parts(path) == hidden]


def _count_hidden_parts(path: str) -> int:
    *folders, name = path.split("/")
    return sum(folder.startswith((".", "__")) for folder in folders) + name.startswith(".")


def _of_main_format(paths: list[str]) -> list[str]:
    from datasets.data_files import DataFilesList
    from datasets.load import infer_module_for_data_files_list
    from datasets.packaged_modules import _MODULE_TO_EXTENSIONS

    # Given a zip archive, `datasets` would open it to look inside.
    files = DataFilesList([path for path in paths if ".zip" not in path.lower()], origin_metadata=[])
    module, _ = infer_module_for_data_files_list(files)
    return list(files.filter(extensions=_MODULE_TO_EXTENSIONS[module])) if module else []
