"""Deciding what a launch does with what the output already holds. Nothing is written here."""

import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import orjson
import xxhash

from beam_tok.block import SPLITS, UNMEASURED, File, Unit
from beam_tok.errors import ConfigError, OutputMismatchError, listed
from beam_tok.output.folder import DOCUMENTS, DROPPED_DOCUMENTS, MANIFEST, PLAN, TOKENIZER, WORK, Folder
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.output.ownership import RunRecord, is_our_manifest
from beam_tok.pipeline.plan.changes import (
    InputChanges,
    StoredReadings,
    changed_input,
    changed_settings,
    find_moved,
    find_replaced,
    settings_that_matter,
    tokenizer_facts,
    with_moved_files,
)
from beam_tok.pipeline.plan.columns import obstacles_to_appending
from beam_tok.pipeline.plan.crawl_urls import check_same_fields_kept
from beam_tok.pipeline.plan.model import Draft, Plan, SourcePlan, cut_units, encode_unit
from beam_tok.pipeline.plan.older_releases import made_by_older_release
from beam_tok.pipeline.plan.owner import read_owner
from beam_tok.pipeline.plan.workspace import (
    DamagedPlanError,
    Workspace,
    as_first_read,
    measured_files,
    read_plan,
    stored_runs,
    with_files,
)

HOW_TO_ABANDON = "To abandon it, take the new files or sources away and run the command without --append."


@dataclass(frozen=True)
class LaunchAction:
    """What a launch does with the output: start over, resume the stored run, or append to it."""

    kind: Literal["start", "resume", "append"]
    plan: Plan  # with the run's name, and the stored pages of units that stay valid
    new_units: list[Unit]
    retracted: tuple[Unit, ...] = ()  # everything that was stored for these units must be removed
    renewed: tuple[StoredReadings, ...] = ()  # the readings of files that were moved or copied, with new stamps
    continues: Plan | None = None  # the plan that an append adds to, or that an abandoned append returns to
    abandons: bool = False  # whether an unfinished append is given up


def choose_action(draft: Draft, folder: Folder, *, overwrite: bool, append: bool) -> LaunchAction:
    """Compare a draft with what the output holds. Raise an error if they don't fit and work would be lost."""
    if overwrite and append:
        raise ConfigError("--overwrite and --append contradict each other. Give one.")
    if any(folder.each(folder.exists, ("", TOKENIZER, WORK, *_needed_folders(draft)))):
        raise ConfigError(f"{folder.url}, or a folder that it needs, is a file. Give another output.")
    if overwrite:
        return _start(draft)
    try:
        old = read_plan(folder)
        return _with_old_plan(draft, old, folder, append=append) if old else _without_plan(draft, folder)
    except DamagedPlanError:
        return _without_plan(draft, folder)


def _needed_folders(draft: Draft) -> list[str]:
    config = draft.plan.config
    used = {DOCUMENTS: config.save_documents, DROPPED_DOCUMENTS: config.save_dropped}
    return [*SPLITS, *(name for name, is_used in used.items() if is_used)]


def _with_old_plan(draft: Draft, old: Plan, folder: Folder, *, append: bool) -> LaunchAction:
    if old.is_from_older_release:
        raise made_by_older_release(folder)
    workspace = Workspace(folder, old.run)
    is_finished = folder.exists(MANIFEST)
    if old.is_users_pipeline and draft.plan.is_users_pipeline:  # its own steps may have changed, and we can't tell
        if is_finished or not _has_ended(old, workspace):
            state = "finished" if is_finished else "live"
            raise ConfigError(f"{folder.url} holds a {state} run. Pass overwrite=True, or give another output.")
        return _start(draft)
    try:
        return _resume_or_append(draft, old, workspace, append=append)
    except OutputMismatchError as error:
        if before := workspace.unfinished_append():
            return _after_abandoning(draft, old, before.plan, workspace, append=append)
        if is_finished or folder.sizes(workspace.path("receipts")) or workspace.outcomes.names():
            raise
        if not _has_ended(old, workspace):
            raise OutputMismatchError(f"Another run has begun there, and may still be going. {error}") from None
        return _start(draft)  # the old run failed before it wrote anything, so nothing is lost


def _after_abandoning(draft: Draft, old: Plan, before: Plan, workspace: Workspace, *, append: bool) -> LaunchAction:
    """Continue from the plan `before` an unfinished append, whose files are no longer the ones that are given."""
    try:
        action = _resume_or_append(draft, before, workspace, append=append)
    except OutputMismatchError as error:
        raise OutputMismatchError(f"{error} An append there is unfinished. {HOW_TO_ABANDON}") from None
    if (owner := read_owner(workspace.folder)) and owner.is_another_live_process:
        raise ConfigError(f"Process {owner.process} is appending to {workspace.folder.url}. Wait for it, or stop it.")
    appended = [
        unit
        for unit in workspace.units(old)
        if unit.source not in before.sources or unit.number >= before.sources[unit.source].units
    ]
    # A corpus step judges each block by the others, so with one, no appended block can be kept.
    kept = set() if old.judges_together else set(appended) & set(action.new_units)
    replaced, renewed = find_replaced(workspace, kept)
    retracted = _not_kept(appended, kept, replaced)
    return replace(action, retracted=retracted, renewed=(*action.renewed, *renewed), continues=before, abandons=True)


def _not_kept(units: Iterable[Unit], kept: Collection[Unit], replaced: Collection[str]) -> tuple[Unit, ...]:
    return tuple(unit for unit in units if unit not in kept or any(span.file.path in replaced for span in unit.spans))


def _has_ended(old: Plan, workspace: Workspace) -> bool:
    owner = read_owner(workspace.folder)
    if owner is None:
        return False
    if old.is_users_pipeline:  # such a pipeline leaves no record of its end
        return not owner.is_another_live_process
    return workspace.has_ended(owner.launch)


def _without_plan(draft: Draft, folder: Folder) -> LaunchAction:
    """Choose the action for an output that has no readable plan.

    A run's name starts with a hash of its plan, so the same command can recognize the run and store the plan again.
    """
    owner, is_finished = read_owner(folder), is_our_manifest(folder.read_if_present(MANIFEST) or b"")
    runs = [run for run, names in stored_runs(folder).items() if names - {"units", "files", "readings", "ended"}]
    if owner and owner.run not in runs and not is_finished:  # that launch was stopped while it was emptying the output
        runs = []
    # A run that trained its tokenizer finds it at tokenizer.path the next time.
    untrained = replace(draft, plan=draft.plan.model_copy(update={"tokenizer": None}))
    for own in (draft, untrained) if draft.plan.config.tokenizer.train else (draft,):
        if len(runs) == 1 and runs[0].startswith(f"{_identity(own)}-") and not own.plan.is_users_pipeline:
            replaced, renewed = find_replaced(Workspace(folder, runs[0]), own.units)
            if replaced:
                raise _other_input(folder.url, sorted(replaced), "changed")
            return LaunchAction(
                "resume", own.plan.model_copy(update={"run": runs[0]}), own.units, renewed=tuple(renewed)
            )
    if is_finished or runs:
        raise OutputMismatchError(
            f"{folder.url} holds {'a finished' if is_finished else 'an unfinished'} run without its plan: {PLAN} or "
            "its list of units is missing or damaged. Use the run's first command with the release that began it, "
            "or start over with --overwrite."
        )
    return _start(draft)


def _identity(draft: Draft) -> str:
    """Return a hash of everything in the draft that decides the shards."""
    plan = draft.plan
    facts = [
        plan.format_version,
        settings_that_matter(plan),
        plan.tokenizer and tokenizer_facts(plan.tokenizer),
        [source.model_dump(mode="json") for source in plan.sources.values()],
    ]
    identity = xxhash.xxh3_64(orjson.dumps(facts))
    for unit in draft.units:
        identity.update(encode_unit(unit))
    return identity.hexdigest()


def _start(draft: Draft) -> LaunchAction:
    """Start a run under a new name, so that files which an earlier run's workers write late are ignored."""
    run = f"{_identity(draft)}-{secrets.token_hex(6)}"
    return LaunchAction("start", draft.plan.model_copy(update={"run": run}), draft.units)


def _old_tokenizer(draft: Draft, old: Plan, workspace: Workspace) -> TokenizerInfo | None:
    """Return the stored run's tokenizer. If that run trained it, this launch may have loaded it from tokenizer.path."""
    if info := old.tokenizer or workspace.trained_tokenizer():
        return info
    files = draft.tokenizer_files
    was_trained = files and RunRecord.read(workspace.folder).is_ours(f"{TOKENIZER}/{files.main}", files.content)
    return draft.plan.tokenizer if was_trained else None


def _resume_or_append(draft: Draft, old: Plan, workspace: Workspace, *, append: bool) -> LaunchAction:
    url = workspace.folder.url
    if changes := changed_settings(old, draft.plan, _old_tokenizer(draft, old, workspace), appending=append):
        raise OutputMismatchError(
            f"{url} was made with other settings: {'; '.join(changes[:5])}. "
            "Use the old settings, give another output, or start over with --overwrite."
        )
    check_same_fields_kept(draft.plan, old, url)
    planned = list(workspace.units(old))
    old_units, inputs, exact, renewed, old_paths = _compare_input(draft, planned, workspace)
    plan = draft.plan.model_copy(update={"run": old.run, "tokenizer": old.tokenizer})
    if _only_repairs_failures(draft, old, workspace, inputs, old_paths):
        # Receipts are found by their units' fingerprints, so those of unchanged units stay valid. Files of a long
        # path list have no size in a draft, so the repaired ones get theirs here, which changes those fingerprints.
        changed = {file.path for each in inputs.values() for file in each.changed}
        repaired = changed | {s.file.path for unit in old_units for s in unit.spans if s.file.version != UNMEASURED}
        shown = {name: {path: own[path] for path in repaired & own.keys()} for name, own in exact.items()}
        units = [with_files(unit, shown[unit.source]) for unit in draft.units]
        # A unit whose files were moved keeps its first fingerprint.
        stored = {replace(unit, first_fingerprint=""): unit for unit in old_units}
        units = [stored.get(unit, unit) for unit in units]
        # A repair that changes the input's size may change the default block size, and with it every block.
        kept = {u for u in units if old.sources[u.source].block_size_of(u) == plan.sources[u.source].block_size}
        return LaunchAction("resume", plan, units, _not_kept(old_units, kept, changed), renewed)
    for each in inputs.values():
        for differing, what in ((each.changed, "changed"), (each.removed, "is no longer read")):
            if differing:
                raise _other_input(url, (file.path for file in differing), what)
    unchanged = ("sources", "first_page", "pages", "page_digests", "appends")
    plan = plan.model_copy(update={name: getattr(old, name) for name in unchanged})
    moved_units = old_units if old_units != planned else []
    if moved_units:  # they go into new pages, so that the stored plan stays valid until it is replaced
        plan = plan.model_copy(update={"first_page": old.pages, "page_digests": {}})
    added = {name: each.added for name, each in inputs.items() if each.added}
    if not added:
        return LaunchAction("resume", plan, moved_units, renewed=renewed)
    if references := [name for name in added if plan.config.is_reference(name)]:
        raise _other_input(url, (file.path for name in references for file in added[name]), "is new in against")
    if not append:
        raise OutputMismatchError(
            f"The input of {url} has new files: {listed((f.path for files in added.values() for f in files), 3)}. "
            "Take them in with --append, or start over with --overwrite."
        )
    plan, new_units = _append(draft, plan, added)
    return LaunchAction("append", plan, moved_units + new_units, renewed=renewed, continues=old)


def _other_input(url: str, paths: Iterable[str], what: str) -> OutputMismatchError:
    return OutputMismatchError(
        f"The input of {url} is not what it was: {listed(paths, 3)} {what}. "
        "Restore it, give another output, or start over with --overwrite."
    )


class _Input(NamedTuple):
    units: list[Unit]  # of the old plan, with their files where they lie now
    changes: dict[str, InputChanges]  # by source
    measured: dict[str, dict[str, File]]  # by source and path: the files of a long list that a worker has read
    renewed: tuple[StoredReadings, ...]
    old_paths: dict[str, str]  # of the moved files, by their new paths


def _compare_input(draft: Draft, units: list[Unit], workspace: Workspace) -> _Input:
    """Compare the files that the draft found with those of the stored units, allowing for moved files."""
    old_files: dict[str, set[File]] = defaultdict(set)
    for unit in as_first_read(units, workspace):
        old_files[unit.source].update(span.file for span in unit.spans)
    inputs, exact, moved, before = {}, {}, {}, {}
    for name, found in draft.found.items():
        known = {file.path for file in old_files[name] if file.version != UNMEASURED}
        exact[name] = measured_files([file for file in found.files if file.path in known], draft.access.source(name))
        files = [exact[name].get(file.path, file) for file in found.files]
        before[name] = sorted(old_files[name])
        inputs[name] = changed_input(before[name], files)
        moved[name] = find_moved(inputs[name], workspace.has_failed_on)
        if moved[name]:
            before[name] = [moved[name].get(file.path, file) for file in before[name]]
            inputs[name] = changed_input(before[name], files)
    units = [with_moved_files(unit, moved[unit.source]) for unit in units]
    differing = {file.path for each in inputs.values() for file in each.changed + each.removed}
    replaced, renewed = find_replaced(workspace, units, differing)
    for name, each in inputs.items():
        each.changed.extend(file for file in before[name] if file.path in replaced)
    old_paths = {file.path: path for own in moved.values() for path, file in own.items()}
    return _Input(units, inputs, exact, tuple(renewed), old_paths)


def _only_repairs_failures(
    draft: Draft, old: Plan, workspace: Workspace, inputs: dict[str, InputChanges], old_paths: dict[str, str]
) -> bool:
    """Whether the only files that differ are ones on which the run stopped."""
    differing = [file for each in inputs.values() for file in each.changed + each.removed]
    if not differing or old.judges_together or any(each.added for each in inputs.values()):
        return False
    if workspace.folder.exists(MANIFEST) or workspace.unfinished_append():
        return False
    if _columns(draft.plan.sources) != _columns(old.sources):
        return False
    return all(workspace.has_failed_on(old_paths.get(file.path, file.path)) for file in differing)


def _columns(sources: dict[str, SourcePlan]) -> dict[str, object]:
    return {name: source.columns for name, source in sources.items()}


def _append(draft: Draft, plan: Plan, added: dict[str, list[File]]) -> tuple[Plan, list[Unit]]:
    config = plan.config
    obstacles = [f"{title} decides over the whole corpus" for title in plan.append_obstacles]
    obstacles += [
        f'source "{name}" has a limit' for name in added if name in plan.sources and config.source(name).limit
    ]
    kept = [
        [(c.name, c.type) for c in source.columns if not c.name.startswith("_")] for source in plan.sources.values()
    ]
    for name in added.keys() - plan.sources.keys():
        if [(c.name, c.type) for c in draft.plan.sources[name].columns if not c.name.startswith("_")] != kept[0]:
            obstacles.append(f'source "{name}" keeps other columns')
    obstacles += obstacles_to_appending(plan, draft.plan)
    if obstacles:
        raise OutputMismatchError(
            f"--append is refused: {obstacles[0]}, so new files would change the old shards. "
            "Start over with --overwrite, or give another output."
        )
    sources, new_units = dict(plan.sources), []
    for name, files in added.items():
        before = sources.get(name) or draft.plan.sources[name].model_copy(update={"units": 0, "size": 0})
        block_size = max(before.block_size, draft.plan.sources[name].block_size)  # the default grows with the input
        units = cut_units(files, config.source(name), draft.found[name].expansion, block_size, before.units)
        sources[name] = before.with_units(units, block_size)
        new_units += units
    appends = (*plan.appends, {name: source.units for name, source in plan.sources.items()})
    return plan.model_copy(update={"sources": sources, "appends": appends}), new_units
