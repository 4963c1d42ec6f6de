"""Resolving a Hugging Face dataset or an `hf://` path to files at one commit."""

import contextlib
import glob
import io
import posixpath
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from glob import has_magic
from typing import Any
from urllib.parse import quote, unquote

import yaml

from beam_tok.errors import ConfigError, RunError, listed
from beam_tok.sources.hub import datasets_rules
from beam_tok.storage.hub import HubRepo, HubTree, copy_range, fixed_folder, hub_repo
from beam_tok.storage.remote import retrying


class Commit:
    """A Hub repository, fixed at the commit that a revision pointed to when it was looked up."""

    def __init__(self, asked: HubRepo) -> None:
        route = f"revision/{quote(asked.revision, safe='')}?expand=sha&expand=gated"
        info, _ = retrying(lambda: asked.get_json(asked.api_url(route)))
        self.name, self.sha, self.revision = str(info["id"]), str(info["sha"]), asked.revision
        self._repo = replace(asked, name=self.name, revision=self.sha)
        self.tree = HubTree(self._repo)
        self._texts: dict[str, str] = {}
        if info.get("gated"):  # anyone may list a gated repository, so a worker would be the first to be denied
            retrying(self._check_access)

    def _check_access(self) -> None:
        with self._repo.request("GET", self._repo.api_url("auth-check")) as response:
            response.read()

    def read_text(self, path: str) -> str:
        """Return a file's text, or "" if there is no such file."""
        if path not in self._texts:
            self._texts[path] = retrying(lambda: self._fetch_text(path)) if self.tree.node(path) else ""
        return self._texts[path]

    def _fetch_text(self, path: str) -> str:
        content = io.BytesIO()
        copy_range(self._repo, self._repo.file_url(path), 0, None, content)
        return content.getvalue().decode("utf-8-sig", "replace")


_launches: list[dict[HubRepo, Commit]] = []
_lock = threading.Lock()


@contextlib.contextmanager
def one_commit_each() -> Iterator[None]:
    """Within this context, resolve each revision once, so that all sources get the same commit and share API calls."""
    _launches.append({})
    try:
        yield
    finally:
        with _lock:
            _launches.pop()


@contextlib.contextmanager
def _open_commit(kind: str, name: str, revision: str | None, token: str | None) -> Iterator[Commit]:
    """Yield the commit of a revision. A network failure, also inside the `with` block, becomes an error with a fix."""
    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name):
        raise ConfigError(f'"{name}" is not a name on the Hub. Write OWNER/NAME, or set path for files and URLs.')
    asked = hub_repo(kind, name, revision and unquote(revision), token)
    try:
        with _lock:
            known = _launches[-1] if _launches else {}
            commit = known[asked] = known.get(asked) or Commit(asked)
        yield commit
    except OSError as error:
        raise RunError(f"The Hub failed to answer about {name} ({error}). Check the network and run again.") from None


# The Hub's own Parquet conversion of a dataset. It has no card, and its folders are SUBSET/SPLIT.

BRANCH = "refs/convert/parquet"
_SPLIT_AFFIX = re.compile(r"^partial-|-part\d+$")  # a split of over 10,000 files has several folders
_PARTIAL_FILE = re.compile(r"(?:^|/)[^/]+/partial-[^/]+/\d+\.parquet$")
_WHY_PARTIAL = "the Hub's conversion to Parquet stops at 5 GB"


def converted_subsets(commit: Commit) -> list[str]:
    return _folders_in(commit, "")


def converted_splits(commit: Commit, subset: str) -> dict[str, list[str]]:
    """Return the globs of each split of a subset in the Hub's Parquet conversion."""
    splits = defaultdict(list)
    for folder in _folders_in(commit, subset):
        splits[_SPLIT_AFFIX.sub("", posixpath.basename(folder))].append(f"{glob.escape(folder)}/*.parquet")
    return splits


def _folders_in(commit: Commit, folder: str) -> list[str]:
    return sorted(node.path for node in commit.tree.below(folder) if node.type == "directory")


def _check_not_partial(name: str, paths: Iterable[str]) -> None:
    """Raise an error if the files belong to a conversion that holds only the start of its split."""
    if folder := _partial_folder(paths):
        raise ConfigError(
            f"{folder} of {name} holds only the start of its split: {_WHY_PARTIAL}. For all of it, read the original "
            f'files: leave revision out, or download them and set path. For this part, set data_files: "{folder}/*".'
        )


def partial_warning(urls: Iterable[str]) -> str | None:
    """Return a warning if files that the user picked belong to a partial conversion."""
    folder = _partial_folder(url for url in urls if url.startswith("hf://"))
    return folder and f"{folder} holds only the start of its split: {_WHY_PARTIAL}."


def _partial_folder(paths: Iterable[str]) -> str | None:
    return next((posixpath.dirname(path) for path in paths if "/partial-" in path and _PARTIAL_FILE.search(path)), None)


# Resolving a dataset as `datasets` does.

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # A card can hold thousands of subsets.
_FOLDERS_LISTED_SINGLY = 50
_SUBSETS_SHOWN = 200

Subset = dict[str, Any]  # a subset's entry in the dataset card
DataFiles = Sequence[str] | Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class HubFiles:
    """The files of a split, as sorted pairs of URL and size. Every URL starts with `root`, which names the commit."""

    root: str
    files: list[tuple[str, int]]
    warnings: list[str]
    parameters: Subset


def resolve_dataset(
    dataset: str,
    *,
    subset: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    data_files: DataFiles | None = None,
    token: str | None = None,
) -> HubFiles:
    """List the files that `datasets.load_dataset` would read, without fetching them.

    If `token` is None, the user's saved token is used.
    """
    with _open_commit("dataset", dataset, revision, token) as repo:
        entry = _subset_for_data_files(repo, subset) if data_files else _subset_with_files(repo, subset)
        splits = _patterns_by_split(repo, data_files) if data_files else _splits_of(repo, entry)
        chosen, warnings = _choose_split(repo, list(splits), split)
        sizes = _find_files(repo, splits[chosen])
    paths = sorted(sizes) if data_files else datasets_rules.of_main_format(sorted(sizes))
    if not paths:
        patterns = ", ".join(splits[chosen])
        raise ConfigError(f"{repo.name} has no data files that match {patterns}. Set data_files to those it has.")
    if not (data_files or entry.get("data_files")):
        _check_not_partial(repo.name, paths)
    if skipped := sorted(sizes.keys() - paths):
        warnings.append(f"{repo.name}: {len(skipped)} file(s) of another format are skipped, such as {skipped[0]}.")
    root = f"hf://datasets/{repo.name}@{repo.sha}"
    return HubFiles(root, [(f"{root}/{path}", sizes[path]) for path in paths], warnings, entry)


def pin_hub_path(path: str, token: str | None) -> str:
    """Replace the revision in an `hf://` file, folder or glob by its commit.

    A bucket has no commits, and is unchanged.
    """
    from huggingface_hub import parse_hf_uri

    try:
        uri = parse_hf_uri(path)
    except ValueError:
        raise ConfigError(f"{path} is not a Hub path. Write it as hf://datasets/OWNER/NAME[@REVISION]/PATH.") from None
    if uri.is_bucket:
        return path
    with _open_commit(uri.type, uri.id, uri.revision, token) as repo:
        return replace(uri, id=repo.name, revision=repo.sha).to_uri()


def _subset_with_files(repo: Commit, wanted: str | None) -> Subset:
    """Return the subset whose files are read, when the user gives no `data_files`."""
    subsets, script = _read_subsets(repo), posixpath.basename(repo.name) + ".py"
    if repo.tree.node(script) and not any(entry.get("data_files") for entry in subsets.values()):
        raise ConfigError(
            f"{repo.name} is defined by a loading script ({script}), and scripts are never run. Set data_files to its "
            f"data files, or revision: {BRANCH} if the Hub converted it, or download it and set path."
        )
    return _choose_subset(repo, subsets, wanted)


def _subset_for_data_files(repo: Commit, wanted: str | None) -> Subset:
    """Return the subset whose parameters apply to the user's own `data_files`: the named one, or the default."""
    if wanted is not None:
        return _choose_subset(repo, _read_subsets(repo), wanted)
    try:
        return _choose_subset(repo, _read_subsets(repo), None)
    except ConfigError:  # data_files is the way round a malformed card, or one with no default
        return {}


def _splits_of(repo: Commit, entry: Subset) -> dict[str, list[str]]:
    if repo.revision == BRANCH and (splits := converted_splits(repo, entry["config_name"])):
        return splits
    folder = _normalized(str(entry.get("data_dir") or ""))
    splits = _patterns_by_split(repo, entry["data_files"]) if entry.get("data_files") else _guess_splits(repo, folder)
    return {name: [posixpath.join(folder, pattern) for pattern in patterns] for name, patterns in splits.items()}


def _read_subsets(repo: Commit) -> dict[str, Subset]:
    if repo.revision == BRANCH and (names := converted_subsets(repo)):
        return {name: {"config_name": name} for name in names}
    front_matter = _FRONT_MATTER.match(repo.read_text("README.md"))
    card: dict[str, Any] = {}
    try:
        for text in (front_matter[1] if front_matter else "", repo.read_text(".huggingface.yaml")):
            card.update(yaml.load(text, _YAML_LOADER) or {})
        return {str(entry["config_name"]): entry for entry in card.get("configs") or [{"config_name": "default"}]}
    except (yaml.YAMLError, KeyError, TypeError, ValueError):
        raise ConfigError(f"The card of {repo.name} is malformed. Set data_files, and leave subset out.") from None


def _choose_subset(repo: Commit, subsets: dict[str, Subset], wanted: str | None) -> Subset:
    for name, entry in subsets.items():
        is_default = len(subsets) == 1 or name == "default" or entry.get("default")
        if name == wanted or (wanted is None and is_default):
            return entry
    absent = "default subset" if wanted is None else f'subset "{wanted}"'
    raise ConfigError(f"{repo.name} has no {absent}. Set subset to one of: {listed(subsets, _SUBSETS_SHOWN)}.")


def _choose_split(repo: Commit, splits: list[str], wanted: str | None) -> tuple[str, list[str]]:
    """Return the split to read, and warnings about that choice."""
    choices = f"Set split to one of: {', '.join(splits)}."
    if wanted is None and "train" not in splits:
        return splits[0], [f'{repo.name} has no train split, so "{splits[0]}" is read. {choices}']
    if wanted is not None and wanted not in splits:
        raise ConfigError(f'{repo.name} has no split "{wanted}". {choices}')
    return wanted or "train", []


def _patterns_by_split(repo: Commit, data_files: Any) -> dict[str, list[str]]:
    if isinstance(data_files, Mapping):
        data_files = {split: globs if isinstance(globs, str) else list(globs) for split, globs in data_files.items()}
    try:
        given = datasets_rules.patterns_by_split(data_files)
        return {split: [_normalized(glob) for glob in globs] for split, globs in given.items()}
    except (TypeError, ValueError):
        raise ConfigError(f"The data_files of {repo.name} are malformed. Set data_files to a list of globs.") from None


def _normalized(pattern: str) -> str:
    if re.search(r"://|[^/]\*\*|\*\*[^/]", pattern):
        raise ConfigError("data_files takes globs inside the repository, such as data/**/*.json; for a URL, set path.")
    return posixpath.normpath(f"/{pattern}").lstrip("/")


def _guess_splits(repo: Commit, folder: str) -> dict[str, list[str]]:
    """Infer the splits from file and folder names, for a card that doesn't declare them."""
    nodes = repo.tree.below(folder, recursive=True)
    paths = [node.path.removeprefix(folder).lstrip("/") for node in nodes if node.type == "file"]
    if splits := datasets_rules.guess_patterns(lambda pattern: _matching(pattern, paths)):
        return splits
    raise ConfigError(f"{repo.name} has no data files in a known layout. Set data_files to those it has.")


def _find_files(repo: Commit, patterns: list[str]) -> dict[str, int]:
    """Map each file that the patterns match to its size."""
    if len(folders := set(map(fixed_folder, patterns))) > _FOLDERS_LISTED_SINGLY:
        repo.tree.below(posixpath.commonpath(list(folders)), recursive=True)
    found: dict[str, int] = {}
    for pattern in patterns:
        if has_magic(pattern):
            sizes = {node.path: node.size for node in repo.tree.within_reach(pattern) if node.type == "file"}
            found.update((path, sizes[path]) for path in _matching(pattern, sizes))
        elif (node := repo.tree.node(pattern)) and node.type == "file":
            found[pattern] = node.size
        else:
            raise ConfigError(f"{repo.name} has no file {pattern}. Correct data_files; for a folder, add /** to it.")
    return found


def _matching(pattern: str, paths: Iterable[str]) -> list[str]:
    """Return the paths that match a pattern. As in `datasets`, hidden files match only if the pattern names them."""
    from fsspec.utils import glob_translate

    ignored, hidden = datasets_rules.ignored_names() - {posixpath.basename(pattern)}, _count_hidden_names(pattern)
    matches = filter(re.compile(glob_translate(pattern)).match, paths)
    return [path for path in matches if posixpath.basename(path) not in ignored and _count_hidden_names(path) == hidden]


def _count_hidden_names(path: str) -> int:
    *folders, name = path.split("/")
    return sum(folder.startswith((".", "__")) for folder in folders) + name.startswith(".")
