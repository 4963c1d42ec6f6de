"""Listing the files that a source's paths or its Hub dataset stand for."""

import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor

import orjson

from beam_tok.blocks import File
from beam_tok.config import SourceConfig
from beam_tok.errors import ConfigError, InputError, listed, suggest
from beam_tok.sources import hub
from beam_tok.sources.selection import Listed, Selection, select_files, selection_warnings
from beam_tok.storage import Entry, Storage, absolute, is_local, join, protocol_of
from beam_tok.storage.secrets import reveal
from beam_tok.storage.urls import base_name

logger = logging.getLogger(__name__)

_REQUESTS_AT_ONCE = 16
_WILDCARD = re.compile(r"[*?\[]")


def list_files(source: SourceConfig, storage: Storage, output: str | None) -> Selection:
    """The source's data files in sorted order, each once, and the files that were passed over."""
    selections = [_from_hub(source, storage)] if source.dataset else _from_paths(source, storage, output)
    files = sorted({file.path: file for selection in selections for file in selection.files}.values())
    skipped = sorted(pair for selection in selections for pair in selection.skipped)
    for warning in selection_warnings(files, skipped, source):
        logger.warning(warning)
    return Selection(_marking_downloads(files, storage), skipped)


def _hub_token(storage: Storage) -> str | None:
    token: str | None = reveal(storage.options.get("hf", {}).get("token"))
    return token


def _from_hub(source: SourceConfig, storage: Storage) -> Selection:
    found = hub.resolve_dataset(
        str(source.dataset),
        subset=source.subset,
        split=source.split,
        revision=source.revision,
        data_files=source.data_files,
        token=_hub_token(storage),
    )
    for warning in found.warnings:
        logger.warning(warning)
    names = [url.removeprefix(f"{found.root}/") for url, _ in found.files]
    candidates = [Listed(Entry(*file, ""), name, name, True) for file, name in zip(found.files, names, strict=True)]
    return select_files(candidates, source, str(source.dataset))


def _from_paths(source: SourceConfig, storage: Storage, output: str | None) -> list[Selection]:
    """A list of thousands of URLs takes a request for each."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        each = pool.map if len(source.path) > _REQUESTS_AT_ONCE and not is_local(source.path[0]) else map
        return list(each(lambda path: _from_path(path, source, storage, output), source.path))


def _from_path(given: str, source: SourceConfig, storage: Storage, output: str | None) -> Selection:
    url = hub.pin_hub_path(given, _hub_token(storage)) if protocol_of(given) == "hf" else absolute(given)
    try:
        candidates = _candidates(given, url, source, storage)
    except OSError as error:
        raise InputError(f"Can't list {given}: {error}. Check your access to it, and storage_options.") from error
    if output and not join(url, "").startswith(join(output, "")):  # the output may lie inside the input
        candidates = [found for found in candidates if not found.entry.path.startswith(join(output, ""))]
    if not candidates:
        raise ConfigError(f'No file was found at {given}, the path of source "{source.name}".{_hint(given, url)}')
    return select_files(candidates, source, given)


def _candidates(given: str, url: str, source: SourceConfig, storage: Storage) -> list[Listed]:
    is_web = protocol_of(url) == "https"
    wildcard = None if is_web or (is_local(url) and os.path.exists(url)) else _first_wildcard(given, url)
    if (wildcard is None or "*" not in given) and (entry := storage.stat(url)):
        return [Listed(entry, base_name(url), given, True)]
    if is_web:
        return []
    if wildcard is None:
        root = _split_folder(url, source, storage)
        entries = storage.find(root)
    else:
        root = url[:wildcard].rpartition("/")[0]
        entries = storage.glob(url, literal_part=len(root))
    given_root = os.path.relpath(root).replace(os.sep, "/") if is_local(url) and not os.path.isabs(given) else root
    names = [entry.path[len(join(root, "")) :] for entry in entries]
    return [Listed(entry, name, join(given_root, name), False) for entry, name in zip(entries, names, strict=True)]


def _first_wildcard(given: str, url: str) -> int | None:
    """Where the pattern starts in the URL. Brackets in the working folder's own name are no pattern."""
    match = _WILDCARD.search(given)
    if match is None:
        return None
    folder = given[: match.start()].replace(os.sep, "/").rpartition("/")
    known = len(absolute(folder[0] + folder[1] or ".")) if is_local(url) else 0
    return (_WILDCARD.search(url, known) or match).start()


def _split_folder(folder: str, source: SourceConfig, storage: Storage) -> str:
    """A `DatasetDict` that was saved to disk has a folder for each split."""
    index = join(folder, "dataset_dict.json")
    if not storage.stat(index):
        if source.split:
            raise ConfigError(f"{folder} is no saved DatasetDict, so split has no meaning there. Use path or exclude.")
        return folder
    try:
        splits = [str(split) for split in orjson.loads(storage.read(index))["splits"]]
        chosen = source.split or ("train" if "train" in splits else splits[0])
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{index} is damaged. Save the dataset again, or give one split's folder.") from None
    if chosen not in splits:
        raise ConfigError(f'{folder} has no split "{chosen}". Set split to one of: {listed(splits)}.')
    if not source.split and splits != ["train"]:
        logger.warning(f'{folder} has the splits {listed(splits)}; reading "{chosen}". Set split to choose.')
    return join(folder, chosen)


def _hint(given: str, url: str) -> str:
    if protocol_of(url) == "https":
        return " A web address must name a file; list several in path."
    if not is_local(url):
        return " Check the path."
    if os.path.exists(url) and not os.path.isdir(url):
        return " A pipe or a device can't be read; save its data to a file."
    parent, _, name = url.rpartition("/")
    if os.path.isdir(parent) and not os.path.exists(url) and (nearest := suggest(name, os.listdir(parent))):
        return nearest
    hub_name = " For a Hub dataset, set dataset instead." if re.fullmatch(r"[\w.-]+/[\w.-]+", given) else ""
    return f" Paths are relative to the working folder.{hub_name}"


def _marking_downloads(files: list[File], storage: Storage) -> list[File]:
    """Files of a web server that ignores ranges are fetched whole. One file of each server tells."""
    on_web = {_host(file): file for file in files if file.size > 1 and protocol_of(file.path) == "https"}
    try:
        whole_only = {host for host, file in on_web.items() if not storage.serves_ranges(file.path)}
    except OSError as error:
        raise InputError(f"Can't read from {listed(on_web)}: {error}. Check your access to it.") from error
    if not whole_only:
        return files
    return [file._replace(download=True) if _host(file) in whole_only else file for file in files]


def _host(file: File) -> str:
    return file.path.partition("://")[2].partition("/")[0]
