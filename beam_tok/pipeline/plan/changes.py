"""Finding what changed since an output was made: its settings, its list of files, or the content of a local file."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import orjson
import xxhash

from beam_tok.block import UNMEASURED, File, Unit
from beam_tok.config import Config
from beam_tok.config.declarations import Affects, Compared, Declaration, values_where
from beam_tok.corpus.step import CorpusStep
from beam_tok.curation.dependencies import FILE_OF
from beam_tok.curation.step import Step
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.pipeline.plan.model import Plan, fingerprint
from beam_tok.pipeline.plan.workspace import Workspace, with_files
from beam_tok.pipeline.steps import list_steps
from beam_tok.sources.fields import partition_of
from beam_tok.sources.fingerprints import Reading, confirmed, decode_readings, encode_readings, stamp_of
from beam_tok.storage import is_local
from beam_tok.storage.remote import at_once

_ARGUMENT = re.compile(rf"{FILE_OF}filter\.custom\.(\d+)\.args\.([^. ]+)")
_COMMIT = re.compile(r"(?<=@)[0-9a-f]{40}(?=/)")


class Difference(NamedTuple):
    key: str  # dotted, as the user writes it
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key} was {_shown(self.before)} and is now {_shown(self.after)}"


def _shown(value: Any) -> str:
    return "not set" if value is None else orjson.dumps(value).decode()[:100]


def differences(before: Any, after: Any, keys: tuple[str, ...] = ()) -> Iterator[Difference]:
    """Yield the innermost places where two nested JSON values differ."""
    if isinstance(before, dict) and isinstance(after, dict) and (not keys or before.keys() == after.keys()):
        for key in before | after:
            yield from differences(before.get(key), after.get(key), (*keys, key))
    elif _is_list_of_sections(before) and _is_list_of_sections(after) and len(before) == len(after):
        for index, (old, new) in enumerate(zip(before, after, strict=True)):
            yield from differences(old, new, (*keys, str(index)))
    elif before != after:
        yield Difference(".".join(keys), before, after)


def _is_list_of_sections(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _is_compared_by_value(declaration: Declaration) -> bool:
    return bool(declaration.affects) and declaration.compared != Compared.BY_RESULT


def _is_compared_as_steps(declaration: Declaration) -> bool:
    return Affects.CURATION in declaration.affects and declaration.compared == Compared.BY_RESULT


def _settings(config: Config, sources: Iterable[str], is_wanted: Callable[[Declaration], bool]) -> dict[str, Any]:
    """Return the wanted settings of the config and of these sources."""
    by_source = {name: values_where(config.source(name), is_wanted) for name in sources}
    return values_where(config, is_wanted) | {"sources": by_source}


def step_settings(step: Step) -> list[Any]:
    """Return a step's kind, and those of its settings that can change its results."""
    return [type(step).__name__, values_where(step, lambda each: bool(each.affects), Declaration(Affects.CURATION))]


def _steps(config: Config, sources: Collection[str]) -> dict[str, list[Any]]:
    """Return the curation steps that each of these sources passes. Other steps are compared by their settings."""
    by_source: dict[str, list[Any]] = {name: [] for name in sources}
    for each in (each for each in list_steps(config) if each.step.curates):
        spanned = [name for name in each.sources if name in by_source]
        # A corpus step's results depend on all sources that it spans, and they are stored under its name.
        scope = [each.name, sorted(spanned)] if isinstance(each.step, CorpusStep) else []
        for name in spanned:
            by_source[name].append([*step_settings(each.step), *scope])
    return by_source


def changed_config(old: Config, new: Config) -> list[Difference]:
    """Return the changed settings that can change a shard, for the sources that both configs have.

    Settings that only lead to steps count if the steps differ, however they are written. Those that only lead to
    files are left out, and the caller compares the files.
    """
    new_names = {source.name for source in new.all_sources}
    sources = [source.name for source in old.all_sources if source.name in new_names]

    def changed(is_wanted: Callable[[Declaration], bool]) -> list[Difference]:
        return list(differences(_settings(old, sources, is_wanted), _settings(new, sources, is_wanted)))

    found = changed(_is_compared_by_value)
    # Dropped documents are saved with a column of details as soon as the config has a `curate`.
    has_details = [
        config.save_dropped and any(config.curate_for(config.source(n)) for n in sources) for config in (old, new)
    ]
    if _steps(old, sources) != _steps(new, sources) or has_details[0] != has_details[1]:
        found += changed(_is_compared_as_steps)
        if not found:  # a new source has a corpus step of its own, which takes the name of an earlier one
            names = [[each.name for each in list_steps(config) if each.step.curates] for config in (old, new)]
            found.append(Difference("the list of steps", *names))
    return found


def settings_that_matter(plan: Plan) -> list[Any]:
    """Return the settings and steps of a plan that `changed_settings` compares, as JSON values."""
    config, sources = plan.config, list(plan.sources)
    return [_settings(config, sources, _is_compared_by_value), _steps(config, sources), _other_facts(plan, sources)]


def _other_facts(plan: Plan, sources: list[str]) -> dict[str, Any]:
    """Return what can change the shards of these sources, beside settings and files."""
    titles = {step.title for name in sources for step in plan.steps(name).values()}
    facts: dict[str, Any] = {
        f"the code of the filter {title}": digest for title, digest in plan.filter_code.items() if title in titles
    }
    facts |= {f"the digest of {url}, in mix.after,": digest for url, digest in plan.earlier.items()}
    if plan.judges_together and len(sources) > 1:
        facts["the order of the sources"] = sources
    return facts | {"a pipeline of your own": plan.is_users_pipeline}


def tokenizer_facts(info: TokenizerInfo) -> dict[str, Any]:
    """Return what the tokenizer's settings led to, by dotted keys."""
    facts = info.model_dump(include={"sha256", "bos_id", "eos_id", "pad_id", "engine"})
    facts |= {f"versions.{library}": version for library, version in info.versions.items()}
    return {f"tokenizer.{key}": value for key, value in facts.items()}


def changed_settings(old: Plan, new: Plan, old_tokenizer: TokenizerInfo | None, *, appending: bool) -> list[str]:
    """Return one phrase for each change that would make new shards differ from the old ones."""
    phrases = [f'source "{name}" is gone' for name in old.sources if name not in new.sources]
    references = [[source.name for source in plan.config.references] for plan in (old, new)]
    if references[0] != references[1]:
        return [str(Difference("dedup's against", *references))]
    if old.chat and new.chat:
        facts = {
            "templates": "the chat template",
            "variables": "a token of the chat template",
            "date": "tokenizer.chat_date",
        }
        phrases += [
            f"{shown} has changed" for key, shown in facts.items() if getattr(old.chat, key) != getattr(new.chat, key)
        ]
    before = _other_facts(old, [each.name for each in old.config.all_sources if each.name in new.sources])
    after = _other_facts(new, [each.name for each in new.config.all_sources if each.name in old.sources])
    if old_tokenizer and new.tokenizer:
        before |= tokenizer_facts(old_tokenizer)
        after |= tokenizer_facts(new.tokenizer)
    elif bool(old.tokenizer) != bool(new.tokenizer):
        before["tokenizer.path"], after["tokenizer.path"] = (
            plan.tokenizer and plan.tokenizer.name for plan in (old, new)
        )
    found = [*changed_config(old.config, new.config), *differences(before, after)]
    phrases += [str(each) for each in found if not _is_allowed(each, old, new, appending=appending)]
    if phrases or not (phrases := list(dict.fromkeys(_changed_dependencies(old, new)))):
        return phrases
    # A step's setting that only leads to files, such as a model's revision, tells how to get the old ones.
    before, after = (_settings(plan.config, old.sources, _is_compared_as_steps) for plan in (old, new))
    return phrases + [str(each) for each in differences(before, after) if each.key.endswith(".revision")]


def _is_allowed(change: Difference, old: Plan, new: Plan, *, appending: bool) -> bool:
    """Whether this change leaves the finished shards valid, although its setting could change them."""
    if change.key == "on_bad_record":
        return old.config.on_bad_record == "fail"  # then no finished block has met a bad record
    if change.key == "max_record_size":
        return old.config.on_bad_record == "fail" and change.after > change.before
    if change.key == "pack.strategy":  # a new mask changes its default, and the error should name the mask
        return appending and new.has_loss_mask > old.has_loss_mask
    if change.key.endswith(".extract"):
        return {change.before, change.after} == {None, "none"}
    return appending and change.key.endswith(".revision")


def _changed_dependencies(old: Plan, new: Plan) -> Iterator[str]:
    """Yield a phrase for each file, module or library that a step or a reader uses, and that has changed."""
    for name, source in old.sources.items():
        before, after = source.depends_on, new.sources[name].depends_on
        filters = new.config.filter_for(new.config.source(name)).custom
        unwatched = {(str(index), key) for index, custom in enumerate(filters) for key in custom.unwatched}
        for fact in before | after:
            is_newly_used = fact.startswith("the version of") and fact not in before  # by the reader of a new format
            if before.get(fact) == after.get(fact) or is_newly_used:
                continue
            if not fact.startswith(FILE_OF):
                yield str(Difference(fact, before.get(fact), after.get(fact)))
            elif not (argument := _ARGUMENT.match(fact)):
                yield f"{fact} has changed"
            elif argument.groups() not in unwatched:
                yield (
                    f"{fact} has changed (if the filter only writes there, "
                    f"set filter.custom.{argument[1]}.unwatched: [{argument[2]}])"
                )


class InputChanges(NamedTuple):
    changed: list[File]  # as they were
    removed: list[File]
    added: list[File]


def _differs(old: File, new: File) -> bool:
    if old.members and new.members and old.members != new.members:
        return True
    return UNMEASURED not in (old.version, new.version) and (old.size, old.version) != (new.size, new.version)


def changed_input(old: Iterable[File], new: Iterable[File]) -> InputChanges:
    """Compare two lists of files. A Hub file's commit is ignored, since a resumed run keeps reading the old commit."""
    before, after = ({_COMMIT.sub("", file.path): file for file in files} for files in (old, new))
    return InputChanges(
        changed=[file for path, file in before.items() if path in after and _differs(file, after[path])],
        removed=[file for path, file in before.items() if path not in after],
        added=[file for path, file in after.items() if path not in before],
    )


_FOLDER = "readings"


class StoredReadings(NamedTuple):
    """The checksums of what a worker read for a unit, and the files' stamps at that time."""

    path: str  # in the output
    unit: Unit
    readings: list[Reading]

    def input_of(self, reading: Reading) -> str:
        return self.unit.spans[reading.span].file.path


def store_readings(workspace: Workspace, made_from: str, readings: list[Reading]) -> None:
    """Store the checksums of what was read for a unit.

    The entry's name is a digest of its content, so reading a replaced input never overwrites the earlier record.
    """
    if readings:
        content = encode_readings(readings)
        name = f"{_FOLDER}/{made_from}-{xxhash.xxh3_64_hexdigest(content)}"
        if workspace.store.read(name) is None:
            workspace.store.write(name, [content])


def _paths_of(workspace: Workspace, units: Iterable[Unit]) -> list[tuple[str, Unit]]:
    by_unit = defaultdict(list)
    for path in workspace.folder.sizes(workspace.path(_FOLDER)):
        by_unit[path.rpartition("/")[2].partition("-")[0]].append(path)
    return [(path, unit) for unit in units for path in by_unit[fingerprint(unit)]] if by_unit else []


def _stored(workspace: Workspace, units: Iterable[Unit]) -> Iterator[StoredReadings]:
    def read(item: tuple[str, Unit]) -> StoredReadings:
        entry = workspace.store.read(item[0].removeprefix(workspace.store.prefix))
        return StoredReadings(*item, decode_readings(entry.pieces[0]) if entry else [])

    return workspace.folder.each(read, _paths_of(workspace, units))


def find_replaced(
    workspace: Workspace, units: Iterable[Unit], known: Collection[str] = ()
) -> tuple[set[str], list[StoredReadings]]:
    """Return the files that no longer hold what was read from them, and the readings of touched files that still do.

    A file is touched if its stamp has changed. Only those are read, and none that is already `known` to differ.
    """

    def is_touched(stored: StoredReadings) -> bool:
        return any(stamp_of(stored.input_of(reading)) != reading.stamp for reading in stored.readings)

    def compare(stored: StoredReadings) -> tuple[StoredReadings, list[Reading | None]]:
        paths = map(stored.input_of, stored.readings)
        return stored, [None if p in known else confirmed(r, p) for r, p in zip(stored.readings, paths, strict=True)]

    replaced, renewed = set(), []
    for stored, now in at_once(compare, filter(is_touched, _stored(workspace, units))):
        replaced |= {stored.input_of(old) for old, new in zip(stored.readings, now, strict=True) if new is None}
        if None not in now:
            renewed.append(stored._replace(readings=list(filter(None, now))))
    return replaced.difference(known), renewed


def renew_readings(workspace: Workspace, renewed: Collection[StoredReadings]) -> None:
    """Store the files' new stamps, so that the next launch doesn't read them again."""
    list(workspace.folder.each(lambda each: store_readings(workspace, fingerprint(each.unit), each.readings), renewed))
    workspace.folder.remove_all(each.path for each in renewed)


def remove_readings(workspace: Workspace, units: Iterable[Unit]) -> None:
    workspace.folder.remove_all(path for path, _ in _paths_of(workspace, units))


def replaced_between_readings(workspace: Workspace, units: Iterable[Unit]) -> list[str]:
    """Return the files of which a run has read two different versions."""
    stamps: dict[str, str] = {}
    suspects: dict[str, Unit] = {}
    touched = set()
    for stored in _stored(workspace, units):
        suspects[stored.unit.name] = stored.unit
        paths = map(stored.input_of, stored.readings)
        touched |= {p for r, p in zip(stored.readings, paths, strict=True) if stamps.setdefault(p, r.stamp) != r.stamp}
    if not touched:
        return []
    return sorted(find_replaced(workspace, suspects.values(), stamps.keys() - touched)[0])


def find_moved(changes: InputChanges, has_failed_on: Callable[[str], bool]) -> dict[str, File]:
    """Map the old path of each local file that was moved to that file as it was, but with its new path.

    A moved file differs only in where it lies. One on which the run stopped may have been repaired too, so its name is
    enough.
    """

    def by_name(file: File) -> Hashable:
        return file.name, orjson.dumps(partition_of(file.path))  # key=value folders give fields

    def by_content(file: File) -> Hashable:
        return file._replace(path=""), by_name(file)

    def pair(gone: Iterable[File], new: Iterable[File], identity: Callable[[File], Hashable]) -> dict[str, File]:
        paths = defaultdict(list)
        for file in sorted(new, reverse=True):
            paths[identity(file)].append(file.path)
        return {file.path: file._replace(path=alike.pop()) for file in gone if (alike := paths.get(identity(file)))}

    gone = [file for file in changes.removed if is_local(file.path)]
    new = [file for file in changes.added if is_local(file.path)] if gone else []
    moved = pair(gone, new, by_content)
    taken = {file.path for file in moved.values()}
    failed = [file for file in gone if file.path not in moved and has_failed_on(file.path)] if new else []
    return moved | pair(failed, (file for file in new if file.path not in taken), by_name)


def with_moved_files(unit: Unit, moved: Mapping[str, File]) -> Unit:
    """Return the unit with the new paths. It keeps its fingerprint, which names its receipts and cache entries."""
    if not any(span.file.path in moved for span in unit.spans):
        return unit
    return replace(with_files(unit, moved), first_fingerprint=fingerprint(unit))
