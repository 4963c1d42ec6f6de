"""Preparing an output for a run (claiming it, cleaning it up and storing the plan), and removing an output."""

import logging
import os
import posixpath
from collections.abc import Iterable
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import beam_tok
from beam_tok.config import ConfigSource, load_config
from beam_tok.config.source import StorageOptions
from beam_tok.errors import ConfigError, RunError, listed
from beam_tok.output.card import with_files_listed
from beam_tok.output.folder import (
    CARD,
    DATA_FOLDERS,
    MANIFEST,
    PLAN,
    RUN_RECORD,
    SLURM,
    TEMPORARY,
    TOKENIZER,
    Folder,
    digest_of,
)
from beam_tok.output.manifest import Manifest
from beam_tok.output.ownership import RunRecord, block_name, listed_in, manifest_if_sound
from beam_tok.pipeline.job import Job, spill_folder
from beam_tok.pipeline.plan.cache_keys import cache_folder, report_reuse
from beam_tok.pipeline.plan.changes import remove_readings, renew_readings
from beam_tok.pipeline.plan.cleanup import SET_ASIDE, Cleanup, plan_cleanup
from beam_tok.pipeline.plan.draft import draft_plan
from beam_tok.pipeline.plan.model import Draft, Plan
from beam_tok.pipeline.plan.owner import OWNER, Owner, read_owner, taken_over, while_owned
from beam_tok.pipeline.plan.resume import LaunchAction, choose_action
from beam_tok.pipeline.plan.step_files import reading_libraries
from beam_tok.pipeline.plan.workspace import FOR_THE_RUN, Workspace, stored_runs
from beam_tok.pipeline.worker import Worker
from beam_tok.storage import is_local
from beam_tok.storage.permissions import restrict, share_with_writers
from beam_tok.storage.store import to_checked_json
from beam_tok.tokens.training import save_model

logger = logging.getLogger(__name__)

_CACHE_NOTE = "README.txt", b"beam-tok's cache. This folder may be removed while no run uses it.\n"


def prepare(config: ConfigSource = None, *, overwrite: bool = False, record_groups: int = 16, **flags: Any) -> Job:
    """Plan a run for a pipeline of your own, and return the `Job` that the transforms take.

    `flags` are those of `load_config`. A source with no path or dataset is fed by `ToBlocks`, which splits its records
    into `record_groups` groups; a worker holds one group in memory. Such a run starts over each time.
    """
    if record_groups < 1:
        raise ConfigError(f"record_groups is {record_groups}; set it to 1 or more.")
    checked = load_config(config, **flags)
    checked.check_output()
    return claim_output(draft_plan(checked, record_groups=record_groups), overwrite=overwrite, append=False)


def claim_output(draft: Draft, *, overwrite: bool, append: bool) -> Job:
    """Make this launch the output's owner, store the plan there, and return the job that workers need."""
    folder = Folder(str(draft.plan.config.output), draft.access.storage)
    try:
        before = read_owner(folder)
        action = choose_action(draft, folder, overwrite=overwrite, append=append)
        cleanup = plan_cleanup(draft, action, folder)
        report_reuse(action.plan, draft.units, folder.storage)
        cache = cache_folder(action.plan, folder.storage)
        is_new_cache = _check_cache(cache)
        if not overwrite and read_owner(folder) != before:
            raise taken_over(folder)
        launch = _claim(action, folder, before)
        workspace = Workspace(while_owned(folder, launch), action.plan.run)
        _protect_scratch(workspace, cache, is_new_cache=is_new_cache)
        _store(draft, action, cleanup, workspace)
        appends = folder.exists(MANIFEST) and workspace.unfinished_append() is not None
    except RunError as error:  # no work has begun, so an output that can't be written is a mistake in the command
        raise ConfigError(str(error)) from error
    plan, config = action.plan, action.plan.config
    tokenizer = plan.tokenizer or workspace.trained_tokenizer()
    if tokenizer and config.tokenizer.train:
        save_model(folder.read(f"{TOKENIZER}/{tokenizer.file}"), config.tokenizer.path, folder.storage)
    trains = config.tokenizes and tokenizer is None
    versions = tokenizer.versions if tokenizer else {"sentencepiece": version("sentencepiece")} if trains else {}
    libraries = {library for step in plan.all_steps for library in step.libraries}
    for name, found in draft.found.items():
        libraries.update(reading_libraries(found.files, draft.plan.config.source(name)))
    job = Job(
        output=folder.url,
        run=plan.run,
        launch=launch,
        access=draft.access,
        versions=versions | {library: version(library).partition("+")[0] for library in libraries},
        beam_tok_version=beam_tok.__version__,
        resumes=action.kind != "start",
        appends=appends,
    )
    chain = Worker(job).chain
    job = replace(job, undecided=tuple(each.name for each in plan.step_list if chain.needs_pass(each.name)))
    for name in plan.device_steps:
        if name in job.undecided or not plan.has_pass(name):  # otherwise no worker needs the model
            source, label = plan.place_of(name)
            workspace.store_step_files({own: draft.step_files[own] for own in source.step_files[label].values()})
    draft.step_files.clear()  # a model may be gigabytes, and the launcher lives as long as the run
    return job


def _check_cache(cache: Folder | None) -> bool:
    """Check that the cache can be written to. Return whether its local folder had to be made; it starts private."""
    is_new = cache is not None and is_local(cache.url) and not os.path.isdir(cache.url)
    if cache and is_new:
        with cache.explaining("write", ""):
            os.makedirs(cache.url, 0o700, exist_ok=True)
    elif cache:
        cache.write(*_CACHE_NOTE)
    return is_new


def _protect_scratch(workspace: Workspace, cache: Folder | None, *, is_new_cache: bool) -> None:
    """Make the cache and the output's scratch folders no more readable than the output and its data folders."""
    folder = workspace.folder
    places = [url for url in map(folder.url_of, ("", *DATA_FOLDERS)) if is_local(url) and os.path.isdir(url)]
    for path in (TEMPORARY, workspace.path("scratch")) if places[1:] else ():  # a data folder may be stricter
        with folder.explaining("set the permissions of", path):
            os.makedirs(folder.url_of(path), exist_ok=True)
            restrict(folder.url_of(path), places)
    if cache is None or not is_local(cache.url):
        return
    try:
        if is_new_cache and places:
            share_with_writers(cache.url, folder.url)
        restrict(cache.url, places)
    except OSError as error:
        raise RunError(
            f"The cache {cache.url} can be read by users who can't read {folder.url}, and that can't be changed: "
            f"{error.strerror}. Set cache to a folder of your own."
        ) from error
    if is_new_cache:  # the note is written last, so that it gets the folder's group
        cache.write(*_CACHE_NOTE)


def _claim(action: LaunchAction, folder: Folder, before: Owner | None) -> str:
    """Claim the output, and return the launch's name.

    A launch that only checks a finished output takes the previous launch's name, so that it has nothing to write.
    """
    is_finished = folder.exists(MANIFEST) and not Workspace(folder, action.plan.run).unfinished_append()
    if before and before.run == action.plan.run and action.kind == "resume" and is_finished:
        return before.launch
    owner = Owner.this_launch(action.plan.run)
    folder.write(OWNER, owner.model_dump_json().encode())
    # On a local disk, this also makes the previous launch's unfinished writes fail.
    while_owned(folder, owner.launch).remove_temporaries(folder.data_sizes())
    return owner.launch


def _store(draft: Draft, action: LaunchAction, cleanup: Cleanup, workspace: Workspace) -> None:
    """Carry out the cleanup, and write the tokenizer, the steps' files and the plan.

    The order matters: wherever this launch is killed, the next one must understand the folder and know our files.
    """
    folder = workspace.folder
    manifest = manifest_if_sound(folder)
    record = replace(cleanup.record, folder=folder).with_data_of(manifest).with_files(cleanup.write)
    record.write()
    for path in cleanup.set_aside:
        _set_aside(folder, path)
    if action.kind == "start":
        folder.remove(MANIFEST)
        _remove_earlier_runs(record, cleanup, folder, manifest)
        record.after_cleanup(cleanup.write).write()
    renew_readings(workspace, action.renewed)
    if action.retracted:
        _retract(action, record, workspace)
    if action.continues and action.abandons:
        folder.remove_all(cleanup.remove)
        folder.update(
            PLAN, to_checked_json(action.continues)
        )  # before the pages of the abandoned plan are written over
        if action.kind == "resume":
            logger.warning(f"The unfinished append to {folder.url} is abandoned, and what it wrote is removed.")
    if action.continues and action.kind == "append":
        _begin_append(action.continues, manifest, record, workspace)
    list(folder.each(lambda path: folder.write(path, cleanup.write[path]), cleanup.write))
    workspace.store_step_files(
        {name: own for name, own in draft.step_files.items() if not name.startswith(FOR_THE_RUN)}
    )
    folder.update(PLAN, to_checked_json(workspace.with_units(action.plan, action.new_units)))


def _retract(action: LaunchAction, record: RunRecord, workspace: Workspace) -> None:
    """Remove all that was stored for the units that the plan no longer has.

    The data files go before their receipts, so that a kill leaves no file unrecorded.
    """
    folder, names = workspace.folder, {unit.name for unit in action.retracted}

    def theirs(paths: Iterable[str]) -> list[str]:
        return [path for path in paths if block_name(path).rpartition("-")[0] in names]

    folder.remove_all(record.data_files_among(theirs(folder.data_sizes()), None))
    workspace.remove_other_decisions(action.continues or action.plan)
    for path in map(workspace.path, ("receipts", "sketches", "outcomes")):
        folder.remove_all(theirs(folder.sizes(path)))
    remove_readings(workspace, action.retracted)


def _begin_append(before: Plan, manifest: Manifest | None, record: RunRecord, workspace: Workspace) -> None:
    """Keep the earlier plan, and make the card list the present files, so that its readers see no new ones yet."""
    folder = workspace.folder
    workspace.begin_append(before)
    if manifest and CARD in record.digests and (card := folder.read_if_present(CARD)):
        folder.update(CARD, with_files_listed(card, listed_in(manifest)))


def _set_aside(folder: Folder, path: str) -> None:
    """Move a file into the hidden folder, where the user can still get it back."""
    if content := folder.read(path):
        kept = f"{SET_ASIDE}/{digest_of(content)[:8]}/{path}"
        folder.write(kept, content)
        logger.warning(f"{folder.url_of(path)} is not on record as beam-tok wrote it, so it was moved to {kept}.")
    folder.remove(path)


def _remove_earlier_runs(record: RunRecord, cleanup: Cleanup, folder: Folder, manifest: Manifest | None) -> None:
    """Remove the plan, the data files and the folders of all earlier runs."""
    # The files are listed again, since a live run may have written more before we claimed the output.
    ours = record.data_files_among(folder.data_sizes(), manifest)
    folder.remove(PLAN)
    folder.remove_all([*cleanup.remove, *ours])
    for run in stored_runs(folder):
        spill_folder(folder, run).remove_folder("")
        Workspace(folder, run).remove()


def remove_output(output: str | os.PathLike[str], *, storage_options: StorageOptions | None = None) -> None:
    """Remove the files that a run wrote to an output. A file that anyone else added, or an edited card, stays."""
    folder = Folder.at(os.fspath(output), storage_options)
    if (owner := read_owner(folder)) and owner.is_another_live_process:
        raise ConfigError(f"Process {owner.process} is writing to {folder.url}. Wait for it, or stop it.")
    record = RunRecord.read(folder)
    written = record.paths()
    # The records go last, so that a call that was stopped can be repeated.
    for path in sorted(written, key=lambda path: path == MANIFEST):
        if not record.digests.get(path) or record.is_ours(path, folder.read_if_present(path) or b""):
            folder.remove(path)
    for run in stored_runs(folder):
        Workspace(folder, run).remove()
    folder.remove_folder(SLURM)
    folder.remove_temporaries([])
    for path in (PLAN, RUN_RECORD, OWNER):
        folder.remove(path)
    for emptied in sorted({TEMPORARY, *map(posixpath.dirname, [PLAN, *written]), ""}, reverse=True):
        folder.remove_if_empty(emptied)
    if left := folder.sizes(""):
        logger.warning(f"{folder.url} holds files that beam-tok didn't write, so they stay: {listed(sorted(left), 3)}.")
