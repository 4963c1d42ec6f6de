"""Deciding what a launch does with what the output already holds. Nothing is written here."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import orjson
import xxhash

from beam_tok.blocks import SPLITS, File, Unit
from beam_tok.errors import ConfigError, OutputMismatchError, listed
from beam_tok.plan.changes import (
    InputChanges,
    changed_input,
    changed_settings,
    settings_that_matter,
    tokenizer_facts,
    unrecorded_files,
)
from beam_tok.plan.model import Draft, Plan, SourcePlan
from beam_tok.plan.units import cut_units, encode_unit
from beam_tok.plan.workspace import OWNER, Workspace, read_plan
from beam_tok.shards.folder import CARD, DATA_FOLDERS, MANIFEST, TOKENIZER, Folder, is_block_file
from beam_tok.tokenization.files import ALL_FILES

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Course:
    action: Literal["start", "resume", "append"]
    plan: Plan  # with its run, and the pages that stay
    new_units: list[Unit]


def choose_course(draft: Draft, folder: Folder, *, overwrite: bool, append: bool) -> Course:
    if overwrite and append:
        raise ConfigError("--overwrite and --append contradict each other. Give one.")
    if folder.exists("") or any(folder.exists(name) for name in (TOKENIZER, *SPLITS)):
        raise ConfigError(f"{folder.url}, or a folder that it needs, is a file. Give another output.")
    old = None if overwrite else read_plan(folder)
    if old is None:
        _check_unclaimed(folder, draft, overwrite=overwrite)
        return _start(draft)
    workspace = Workspace(folder, old.run)
    is_finished = folder.exists(MANIFEST)
    if old.is_users_pipeline and draft.plan.is_users_pipeline:  # its own steps may have changed, and we can't tell
        if is_finished:
            raise ConfigError(f"{folder.url} holds a finished run. Pass overwrite=True, or give another output.")
        return _start(draft)
    try:
        return _go_on(draft, old, workspace, append=append)
    except OutputMismatchError:
        if is_finished or _block_files(folder) or folder.sizes(workspace.path("receipts")):
            raise
        return _start(draft)  # the old run wrote nothing, so nothing is lost


def _start(draft: Draft) -> Course:
    plan = draft.plan
    facts = [
        plan.config.output,
        settings_that_matter(plan, plan.sources),
        plan.tokenizer and tokenizer_facts(plan.tokenizer),
    ]
    run = xxhash.xxh3_64(orjson.dumps(facts))
    for unit in draft.units:
        run.update(encode_unit(unit))
    return Course("start", plan.model_copy(update={"run": run.hexdigest()}), draft.units)


def _block_files(folder: Folder) -> list[str]:
    return [path for name in DATA_FOLDERS for path in folder.sizes(name) if is_block_file(path)]


def _check_unclaimed(folder: Folder, draft: Draft, *, overwrite: bool) -> None:
    """We never replace a file that we didn't write, and never leave a foreign one to be read as a shard."""
    if folder.exists(OWNER) and (overwrite or not folder.exists(MANIFEST)):
        return
    if b'"beam_tok_version"' in (folder.read_if_present(MANIFEST) or b""):
        if overwrite:
            return
        raise OutputMismatchError(f"{folder.url} holds a finished run without its plan. Start anew with --overwrite.")
    ours = draft.tokenizer_files.contents if draft.tokenizer_files else {}
    foreign = [name for name in (MANIFEST, CARD) if folder.exists(name)]
    foreign += [path for name in DATA_FOLDERS for path in folder.sizes(name) if path.endswith(".parquet")]
    foreign += [
        f"{TOKENIZER}/{name}"
        for name in ALL_FILES
        if folder.read_if_present(f"{TOKENIZER}/{name}") not in (None, ours.get(name))
    ]
    if foreign:
        raise ConfigError(
            f"{folder.url} holds files that beam-tok didn't write: {listed(foreign, 3)}. "
            "Move them, or give another output."
        )


def _go_on(draft: Draft, old: Plan, workspace: Workspace, *, append: bool) -> Course:
    url = workspace.folder.url
    if changes := changed_settings(old, draft.plan, old.tokenizer or workspace.trained_tokenizer(), appending=append):
        raise OutputMismatchError(
            f"{url} was made with other settings: {'; '.join(changes[:5])}. "
            "Use the old settings, give another output, or start anew with --overwrite."
        )
    if unrecorded := unrecorded_files(old, draft.plan):
        logger.warning(
            f"{url} is from a release that kept no record of {listed(unrecorded, 3)}. "
            "If that has changed since, start anew with --overwrite."
        )
    old_files: dict[str, set[File]] = defaultdict(set)
    for unit in workspace.units(old.pages):
        old_files[unit.source].update(span.file for span in unit.spans)
    inputs = {name: changed_input(sorted(old_files[name]), found.files) for name, found in draft.found.items()}
    plan = draft.plan.model_copy(update={"run": old.run, "tokenizer": old.tokenizer})
    if _only_mends_failures(draft, old, workspace, inputs):
        return Course("resume", plan, draft.units)  # receipts name their units, so those that still fit are kept
    for each in inputs.values():
        for files, what in ((each.changed, "changed"), (each.removed, "is no longer read")):
            if files:
                raise OutputMismatchError(
                    f"The input of {url} is not what it was: {listed((file.path for file in files), 3)} {what}. "
                    "Restore it, give another output, or start anew with --overwrite."
                )
    plan = plan.model_copy(update={"sources": old.sources, "pages": old.pages})
    added = {name: each.added for name, each in inputs.items() if each.added}
    if added and not append:
        raise OutputMismatchError(
            f"The input of {url} has new files: {listed((f.path for files in added.values() for f in files), 3)}. "
            "Take them in with --append, or start anew with --overwrite."
        )
    return _append(draft, plan, added) if added else Course("resume", plan, [])


def _only_mends_failures(draft: Draft, old: Plan, workspace: Workspace, inputs: dict[str, InputChanges]) -> bool:
    """Whether the only files that differ are ones on which the run stopped."""
    differing = [file for each in inputs.values() for file in each.changed + each.removed]
    if not differing or old.config.corpus_decisions or any(each.added for each in inputs.values()):
        return False
    if workspace.folder.exists(MANIFEST) or _shapes(draft.plan.sources) != _shapes(old.sources):
        return False
    return all(workspace.folder.exists(workspace.failure_path(file.path)) for file in differing)


def _shapes(sources: dict[str, SourcePlan]) -> dict[str, object]:
    return {name: (source.block_size, source.columns) for name, source in sources.items()}


def _append(draft: Draft, plan: Plan, added: dict[str, list[File]]) -> Course:
    config = plan.config
    obstacles = [f"{setting} decides over the whole corpus" for setting in config.corpus_decisions]
    obstacles += [
        f'source "{name}" has a limit' for name in added if name in plan.sources and config.source(name).limit
    ]
    kept = [
        [(c.name, c.type) for c in source.columns if not c.name.startswith("_")] for source in plan.sources.values()
    ]
    for name in added.keys() - plan.sources.keys():
        if [(c.name, c.type) for c in draft.plan.sources[name].columns if not c.name.startswith("_")] != kept[0]:
            obstacles.append(f'source "{name}" keeps other columns')
    if obstacles:
        raise OutputMismatchError(
            f"--append is refused: {obstacles[0]}, so new files would change the old shards. "
            "Start anew with --overwrite, or give another output."
        )
    sources, new_units = dict(plan.sources), []
    for name, files in added.items():
        before = sources.get(name) or draft.plan.sources[name].model_copy(update={"units": 0, "size": 0})
        units = cut_units(files, config.source(name), draft.found[name].expansion, before.block_size, before.units)
        size = before.size + sum(unit.size for unit in units)
        sources[name] = before.model_copy(update={"units": before.units + len(units), "size": size})
        new_units += units
    return Course("append", plan.model_copy(update={"sources": sources}), new_units)


def stale_files(folder: Folder) -> list[str]:
    """All that an earlier run may have written beside its hidden folder, the manifest first."""
    return [MANIFEST, CARD, *_block_files(folder), *(f"{TOKENIZER}/{name}" for name in ALL_FILES)]
