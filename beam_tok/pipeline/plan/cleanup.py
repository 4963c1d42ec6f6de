"""Deciding which of an output's files a launch removes, replaces or leaves. Nothing is written here."""

import contextlib
import itertools
import json
import logging
import os
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from beam_tok.corpus.shuffle import SHUFFLED
from beam_tok.errors import ConfigError, listed
from beam_tok.output.folder import CARD, DATA_FOLDERS, MANIFEST, TOKENIZER, WORK, Folder
from beam_tok.output.ownership import RunRecord, Status, manifest_if_sound
from beam_tok.pipeline.plan.model import Draft
from beam_tok.pipeline.plan.owner import OWNER
from beam_tok.pipeline.plan.resume import LaunchAction
from beam_tok.pipeline.plan.workspace import Workspace
from beam_tok.sources.listing import list_files
from beam_tok.sources.selection import PassedOver
from beam_tok.storage import absolute, join
from beam_tok.storage.files import is_temporary
from beam_tok.storage.urls import real_places
from beam_tok.tokens.files import ALL_FILES, MODEL_FILE, SETTINGS_FILE
from beam_tok.tokens.training import transformers_files

logger = logging.getLogger(__name__)

SET_ASIDE = f"{WORK}/set_aside"
_BLOCK_NAME = re.compile(r"[^/]+/(.+)-(\d{5,})-\d{3,}\.(parquet|jsonl)")


@dataclass
class Cleanup:
    """What a launch will do with the files that are in the output. Paths are relative to the output.

    Our own data files aren't listed here, because a live run may add more until the output is claimed.
    """

    record: RunRecord
    write: dict[str, bytes] = field(default_factory=dict)  # the tokenizer's files that are missing or differ
    remove: list[str] = field(default_factory=list)  # ours, and no longer needed
    set_aside: list[str] = field(default_factory=list)  # in the way, and ours but for damage or an edit
    in_the_way: list[str] = field(default_factory=list)  # not ours, so they stop the launch
    left: list[str] = field(default_factory=list)  # not ours and not in the way, so they stay with a warning


def plan_cleanup(draft: Draft, action: LaunchAction, folder: Folder) -> Cleanup:
    """Decide what to do with each file, and warn of those that aren't ours.

    Raise an error if the launch would replace a user's file, or remove one that the run reads.
    """
    _check_folders(folder, draft.plan.config.cache)
    cleanup = Cleanup(RunRecord.read(folder))
    is_first_run = not (cleanup.record.digests or folder.exists(OWNER))
    present = [path for path in folder.data_sizes() if not is_temporary(path)]
    ours = cleanup.record.data_files_among(present, manifest_if_sound(folder), removes=action.kind == "start")
    for path in sorted(set(present) - ours):
        # Readers take every Parquet file in these folders for a shard, so a new output must hold no others.
        is_clash = (is_first_run and path.endswith(".parquet")) or (action.kind == "start" and _may_write(draft, path))
        (cleanup.in_the_way if is_clash else cleanup.left).append(path)
    _decide_on_manifest(cleanup, folder)
    _decide_on_card(cleanup, action, folder, is_first_run=is_first_run)
    _decide_on_tokenizer(cleanup, draft, action, folder)
    if cleanup.in_the_way:
        raise ConfigError(
            f"{folder.url} holds files that beam-tok didn't write: {listed(cleanup.in_the_way, 3)}. "
            "They are never replaced. Move them, or give another output."
        )
    written = [*cleanup.write, MANIFEST]
    replaced = itertools.compress(written, folder.each(folder.exists, written))
    changing = [*ours, *cleanup.remove, *cleanup.set_aside, *replaced]
    _check_unread(_files_read(draft, action), folder, changing)
    if action.kind == "start":
        _check_unmatched(draft, folder, changing)
    if cleanup.left:
        has_parquet = any(path.endswith(".parquet") for path in cleanup.left)
        logger.warning(
            f"{folder.url} holds files that beam-tok has no record of writing: {listed(cleanup.left, 10)}. They stay"
            + (", and a reader of *.parquet will take them for ours. Move them." if has_parquet else ".")
        )
    return cleanup


def _check_folders(folder: Folder, cache: str | None) -> None:
    """Raise an error if one of the output's folders is a broken link, is linked to another, or holds the cache."""
    urls = [folder.url_of(name) for name in (*DATA_FOLDERS, TOKENIZER)]
    places = real_places(urls)
    for url, place in zip(urls, places, strict=True):
        if os.path.islink(url) and not os.path.exists(url):
            raise ConfigError(f"{url} is a link to {place}, which isn't there. Make that folder, or remove the link.")
        if cache and f"{real_places([cache])[0]}/".startswith(f"{place}/"):
            raise ConfigError(f"The cache lies in {url}, among the output's files. Give it a folder of its own.")
        if places.count(place) > 1:
            raise ConfigError(f"{url} and another folder of the output are one place, {place}. Give each its own.")


def _may_write(draft: Draft, path: str) -> bool:
    """Return whether one of the planned blocks could have a file with this path."""
    if not (match := _BLOCK_NAME.fullmatch(path)):
        return False
    source = draft.plan.written_sources.get(match[1])
    if draft.plan.regroups:
        return bool(source) or match[1] == SHUFFLED
    return source is not None and int(match[2]) < source.units


def _decide_on_manifest(cleanup: Cleanup, folder: Folder) -> None:
    content = folder.read_if_present(MANIFEST)
    if content is None:
        return
    status = cleanup.record.status_of(MANIFEST, content)
    if status is Status.FOREIGN:
        cleanup.in_the_way.append(MANIFEST)
    elif status is Status.CHANGED or not content:
        cleanup.set_aside.append(MANIFEST)


def _decide_on_card(cleanup: Cleanup, action: LaunchAction, folder: Folder, *, is_first_run: bool) -> None:
    content = folder.read_if_present(CARD)
    if content is None:
        if os.path.islink(folder.url_of(CARD)):  # a broken link is the user's too
            cleanup.in_the_way.append(CARD)
        return
    if cleanup.record.is_ours(CARD, content):
        if action.kind == "start":
            cleanup.remove.append(CARD)
    elif is_first_run:
        cleanup.in_the_way.append(CARD)
    elif action.kind != "resume" or not folder.exists(MANIFEST) or CARD not in cleanup.record.digests:
        logger.warning(
            f"{folder.url_of(CARD)} has text that beam-tok didn't write or has no record of, so it stays as it is, "
            "and may not describe this run. For a new card, move it away and run the same command again."
        )


def _wanted_tokenizer(draft: Draft, action: LaunchAction, folder: Folder) -> dict[str, bytes]:
    """Return the files that belong in `tokenizer/`, the main one first. A run that has yet to train has none."""
    if action.plan.tokenizer and (files := draft.tokenizer_files):
        converts = files.main == MODEL_FILE and (SETTINGS_FILE not in files.contents or files.is_ours)
        return {files.main: files.content} | files.contents | (transformers_files(files.content) if converts else {})
    if action.plan.config.tokenizes and Workspace(folder, action.plan.run).trained_tokenizer():
        model = folder.read(f"{TOKENIZER}/{MODEL_FILE}")
        return {MODEL_FILE: model} | transformers_files(model) | (action.plan.chat.files if action.plan.chat else {})
    return {}


def _decide_on_tokenizer(cleanup: Cleanup, draft: Draft, action: LaunchAction, folder: Folder) -> None:
    wanted = {f"{TOKENIZER}/{name}": own for name, own in _wanted_tokenizer(draft, action, folder).items()}
    usual = [f"{TOKENIZER}/{name}" for name in ALL_FILES]
    needs_folder = action.plan.config.tokenizes and (action.kind == "start" or not wanted)
    paths, record = list(dict.fromkeys([*wanted, *usual])), cleanup.record
    for path, content in zip(paths, folder.each(folder.read_if_present, paths), strict=True):
        if content == wanted.get(path):
            continue
        status = record.status_of(path, content or b"")
        may_be_ours = status is not Status.FOREIGN
        if not content or status is Status.OURS:  # a power cut may have emptied both the file and the record
            is_obsolete = action.kind == "start" or (action.abandons and path not in wanted)
            if content is not None and is_obsolete:
                cleanup.remove.append(path)
        elif (needs_folder or action.kind == "start") and status is Status.UNPROVEN:
            cleanup.set_aside.append(path)
        elif not needs_folder and path != next(iter(wanted), None) and (_is_json_object(content) or not may_be_ours):
            cleanup.left.append(path)  # a settings file that the user added or edited
            continue
        else:
            (cleanup.set_aside if may_be_ours and action.kind != "start" else cleanup.in_the_way).append(path)
        if path in wanted:
            cleanup.write[path] = wanted[path]
    cleanup.left += sorted(folder.sizes(TOKENIZER).keys() - {*wanted, *usual})


def _is_json_object(content: bytes) -> bool:
    """Return whether the content is a JSON object. A changed settings file that is one was edited, not damaged."""
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(json.loads(content), dict)
    return False


def _files_read(draft: Draft, action: LaunchAction) -> list[str]:
    """Return the paths of the input files, the steps' files and the tokenizer's files."""
    paths = [file.path for found in draft.found.values() for file in found.files]
    paths += draft.also_reads if action.kind == "start" else ()
    if (files := draft.tokenizer_files) and (given := draft.plan.config.tokenizer.path):
        url = absolute(given)
        folder = posixpath.dirname(url) if url.lower().endswith((".json", ".model")) else url
        paths += [url, *(join(folder, name) for name in files.contents)]
    return paths


def _check_unmatched(draft: Draft, folder: Folder, changing: Iterable[str]) -> None:
    """Raise an error if a source's path matches a file that is about to be removed.

    A source skips the output's own files, but such a file may be the only copy of text that the user meant to read.
    """
    at_risk = set(real_places(map(folder.url_of, changing)))
    for name, found in draft.found.items():
        places = real_places(each.path for each in found.passed_over)
        doomed = [each for each, place in zip(found.passed_over, places, strict=True) if place in at_risk]
        if doomed:
            exclude = _harmless_exclude(draft, name, doomed)
            fix = f"set the source's exclude: {json.dumps(exclude, ensure_ascii=False)}" if exclude else "remove them."
            raise ConfigError(
                f'The path of source "{name}" matches {listed((each.path for each in doomed), 3)}, which starting over '
                f"in {folder.url} would remove unread. To keep those files, give another output. If they are not "
                f"wanted, {fix}"
            )


def _harmless_exclude(draft: Draft, name: str, doomed: list[PassedOver]) -> list[str] | None:
    """Return an `exclude` that leaves out the doomed files and none that the source reads, or None if none is found.

    A pattern applies below each of the source's paths, so it is tried by listing the source again.
    """
    source, files = draft.plan.config.source(name), draft.found[name].files
    choices = [[each.folder_pattern for each in doomed], [each.name_pattern for each in doomed]]
    if any(file.members for file in files):  # a folder's name may also occur in an archive, which no listing shows
        del choices[0]
    for patterns in choices:
        exclude = tuple(dict.fromkeys([*source.exclude, *patterns]))
        trial = source.model_copy(update={"exclude": exclude})
        with contextlib.suppress(ConfigError):  # raised if nothing is left of a path
            left = list_files(trial, draft.access.source(name), draft.plan.config.output).files
            if [file.path for file in left] == [file.path for file in files]:
                return list(exclude)
    return None


def _check_unread(read: list[str], folder: Folder, changing: Iterable[str]) -> None:
    """Raise an error if the run reads a file that it would remove or replace. Paths are compared without links."""
    hidden, set_aside, *places = real_places(map(folder.url_of, [WORK, SET_ASIDE, *changing]))
    if not (places or folder.exists(OWNER)):
        return
    at_risk = set(places)
    for path, place in zip(read, real_places(read), strict=True):
        if place in at_risk or (place.startswith(f"{hidden}/") and not place.startswith(f"{set_aside}/")):
            raise ConfigError(
                f"This run reads {path}, which it would also remove or replace in {folder.url}. Give another output."
            )
