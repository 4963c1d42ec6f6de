"""Outputs of older releases. They are never written to: the same command leaves a finished one as it is."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from beam_tok.block import File
from beam_tok.config import Config
from beam_tok.config.credentials import Access, separate_access
from beam_tok.curation.dependencies import OF_FOLDER
from beam_tok.errors import ConfigError, OutputMismatchError
from beam_tok.output.folder import CARD, MANIFEST, TOKENIZER, Folder, digest_of
from beam_tok.output.manifest import Manifest
from beam_tok.output.ownership import manifest_if_sound
from beam_tok.pipeline.plan import stored_tokens
from beam_tok.pipeline.plan.changes import changed_config, changed_input
from beam_tok.pipeline.plan.draft import settle_config, watch_beside
from beam_tok.pipeline.plan.model import Plan
from beam_tok.pipeline.plan.step_files import StepFiles, filter_code
from beam_tok.pipeline.plan.workspace import DamagedPlanError, Workspace, as_first_read, read_plan
from beam_tok.sources.hub.resolve import one_commit_each
from beam_tok.sources.listing import list_files
from beam_tok.storage import Storage, absolute, protocol_of
from beam_tok.storage.store import CHECKED_BYTES
from beam_tok.tokens.added_tokens import with_tokens
from beam_tok.tokens.files import fetch_tokenizer

logger = logging.getLogger(__name__)


class OlderOutput(NamedTuple):
    url: str
    run: str
    access: Access
    manifest: Manifest


def made_by_older_release(folder: Folder, reason: str = "") -> OutputMismatchError:
    return OutputMismatchError(
        f"{folder.url} holds a run of an older release of beam-tok{reason and f', and {reason}'}. This release reads "
        "and packs some input differently, so it can't resume, repair or append to that run. Start over with "
        "--overwrite, give another output, or run the command with the older release."
    )


@one_commit_each()
def finished_by_older_release(given: Config) -> OlderOutput | None:
    """Return the output if an older release finished it with this command, or None if no older release wrote it.

    Raise an error if there is work to do. No plan is drafted, since this release may refuse what that one accepted.
    """
    folder = Folder(absolute(str(given.output)), separate_access(given)[1].storage)
    try:
        old = read_plan(folder)
    except DamagedPlanError:
        return None
    if old is None or not old.is_from_older_release:
        return None
    if (manifest := manifest_if_sound(folder)) is None:
        raise made_by_older_release(folder, f"it is unfinished, or its {MANIFEST} is damaged")
    config, access, stored = settle_config(given)
    if setting := next(_changed_settings(old, manifest, given, config), None):
        raise made_by_older_release(folder, setting)
    files = {
        source.name: stored_tokens.stored_files(source, stored[source.name]).files
        if source.name in stored
        else list_files(source, access.source(source.name), config.output).files
        for source in config.sources
    }
    for problems in (
        _changed_input(old, folder, files, access),
        _changed_dependencies(old, manifest, config, files, access),
        _damage(folder, manifest),
    ):
        if problem := next(problems, None):
            raise made_by_older_release(folder, problem)
    logger.warning(
        f"{folder.url} was finished by an older release of beam-tok, and stays as it is. "
        "To rebuild it with this release's fixes, add --overwrite."
    )
    return OlderOutput(folder.url, old.run, access, manifest)


def _keys_in(value: Any, above: str = "") -> Iterator[str]:
    """Yield the dotted key of every section and setting, with each source under its name."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        dotted = f"{above}{item['name'] if above == 'sources.' else key}"
        yield dotted
        yield from _keys_in(item, f"{dotted}.")


def _changed_settings(old: Plan, manifest: Manifest, given: Config, config: Config) -> Iterator[str]:
    """Compare the settings as a resume does, but only those that either command gives, since defaults may change."""
    if old.is_users_pipeline or list(old.sources) != [source.name for source in config.sources]:
        yield "it has other sources or steps"
        return
    named = {*_keys_in(old.settings), *_keys_in(given.model_dump(mode="json", exclude_unset=True))}
    # Unlike the plan, the manifest holds every setting, with that release's defaults.
    for change in changed_config(Config.model_validate(manifest.config), config):
        is_default_extractor = change.key.endswith(".extract") and change[1:] == ("resiliparse", None)
        if change.key in named and not is_default_extractor:
            yield str(change)


def _changed_input(old: Plan, folder: Folder, files: Mapping[str, list[File]], access: Access) -> Iterator[str]:
    workspace = Workspace(folder, old.run)
    old_files: dict[str, set[File]] = defaultdict(set)
    try:
        for unit in as_first_read(list(workspace.units(old)), workspace):
            old_files[unit.source].update(span.file for span in unit.spans)
    except DamagedPlanError:
        yield "its list of input files is damaged"
    for name, own in files.items():
        changes = changed_input(sorted(old_files[name]), own)
        yield from (f"{file.path} is new" for file in changes.added)
        yield from (f"{file.path} is no longer read" for file in changes.removed)
        yield from (f"{file.path} changed" for file in changes.changed if not _is_same(file, access.source(name)))


def _is_same(file: File, storage: Storage) -> bool:
    """Whether a file is unchanged. The first release recorded a Cloud Storage object's ETag as its version."""
    try:
        entry = storage.stat(file.path)
        etag = storage.metadata(file.path).get("etag") if entry and protocol_of(file.path) == "gs" else None
    except OSError as error:
        raise ConfigError(f"Can't look at {file.path}: {error}. Check your access to it.") from error
    if entry is None or entry.size != file.size:
        return False
    return entry.version in (file.version, "") or str(etag).strip('"') == file.version


def _changed_dependencies(
    old: Plan, manifest: Manifest, config: Config, files: Mapping[str, list[File]], access: Access
) -> Iterator[str]:
    """Compare the user's own files and code, where both releases record them. Libraries' versions don't count."""
    if (info := manifest.tokenizer) and (tokenizer := fetch_tokenizer(config.tokenizer, access.storage)):
        is_as_given = digest_of(tokenizer.content) == info.sha256
        if not is_as_given and digest_of(with_tokens(tokenizer, config.tokenizer.add_tokens).content) != info.sha256:
            yield "it was made with another tokenizer"
    then, now = old.config.tokenizer, config.tokenizer
    if (then.chat_template, then.chat_date) != (now.chat_template, now.chat_date):
        yield "it was made with another tokenizer.chat_template or chat_date"
    if filter_code(config) != old.filter_code:
        yield "the code of a filter has changed"
    step_files = StepFiles(config, access, watch_beside(config, access, files.values()))
    for source in config.sources:
        before = old.sources[source.name].depends_on
        after = {fact: value for own in step_files.dependencies_of(source).values() for fact, value in own.items()}
        for fact in before.keys() & after.keys():
            is_comparable = not (fact.startswith("the version of") or after[fact].startswith(OF_FOLDER))
            if is_comparable and before[fact] != after[fact]:
                yield f"{fact} has changed"


def _damage(folder: Folder, manifest: Manifest) -> Iterator[str]:
    """Yield a phrase for each damaged or missing file. Of a large output, only the first files' digests are checked."""
    files, sizes = [*manifest.shards, *manifest.files], folder.data_sizes()
    yield from (f"its {each.path} is damaged or missing" for each in files if sizes.get(each.path) != each.bytes)
    ends = itertools.accumulate(stored.bytes for stored in files)
    digests = {stored.path: stored.digest for stored, end in zip(files, ends, strict=True) if end <= CHECKED_BYTES}
    if info := manifest.tokenizer:
        digests[f"{TOKENIZER}/{info.file}"] = info.sha256
    found = folder.each(lambda path: digest_of(folder.read_if_present(path) or b""), digests)
    for (path, digest), own in zip(digests.items(), found, strict=True):
        if own != digest:
            yield f"its {path} is damaged or missing"
    editable = (CARD, *(stored.path for stored in manifest.tokenizer_files))
    yield from (f"its {path} is missing" for path in editable if not folder.exists(path))
