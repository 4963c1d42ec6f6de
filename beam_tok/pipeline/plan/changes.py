"""Finding what changed since an output was made: its settings, its list of files, or the content of a local file."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import orjson
import xxhash

from beam_tok.block import UNMEASURED, File, Unit
from beam_tok.curation.dependencies import FILE_OF
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.pipeline.plan.model import Plan, fingerprint
from beam_tok.pipeline.plan.workspace import Workspace, with_files
from beam_tok.pipeline.steps import named_steps
from beam_tok.sources.fields import partition_of
from beam_tok.sources.fingerprints import Reading, confirmed, decode_readings, encode_readings, stamp_of
from beam_tok.storage import is_local
from beam_tok.storage.remote import at_once

# These can't change a shard. What says where files lie is left out too: the files themselves are compared.
_FREE = ("output", "cache", "dedup", "sources", "normalize", "filter", "curate", "storage_options", "max_bad_share")
_FREE_IN_SOURCE = (
    *("name", "path", "path_list", "extensions", "exclude", "gitignore", "data_files"),
    *("memory", "storage_options"),
)
_FREE_IN_TOKENIZER = ("path", "revision", "engine", "chat_template", "chat_date")
_FREE_IN_FILTER: Any = {"custom": {"__all__": {"unwatched"}}}
_ARGUMENT = re.compile(rf"{FILE_OF}filter\.custom\.(\d+)\.args\.([^. ]+)")
_COMMIT = re.compile(r"(?<=@)[0-9a-f]{40}(?=/)")


def flat(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value in nested dictionaries, with its dotted key."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from flat(item, f"{prefix}.{key}" if prefix else key)
    else:
        yield prefix, value


def settings_that_matter(plan: Plan, sources: Iterable[str]) -> dict[str, Any]:
    config = plan.config
    settings = config.model_dump(mode="json", exclude=set(_FREE))
    settings["tokenizer"] = config.tokenizer.model_dump(mode="json", exclude=set(_FREE_IN_TOKENIZER))
    dedup = config.deduplication
    settings["dedup"] = dedup.method if dedup else "none"
    settings["dedup.within"] = dedup and dedup.within
    settings["dedup.threshold"] = dedup.similarity if dedup and dedup.method == "near" else None
    for name in sources:
        source = config.source(name)
        settings[f"sources.{name}"] = source.model_dump(mode="json", exclude=set(_FREE_IN_SOURCE))
        settings[f"sources.{name}"]["extract"] = source.extract or "none"
        filters = config.filter_for(source)
        settings[f"sources.{name}"]["filter"] = filters.model_dump(mode="json", exclude=_FREE_IN_FILTER)
        settings[f"sources.{name}"]["normalize"] = config.normalize_for(source).model_dump(mode="json")
        steps = named_steps(config.curate_for(source))
        settings[f"sources.{name}"]["curate"] = [step.title for step in steps]
        for number, step in enumerate(steps):
            settings[f"sources.{name}.curate.{number}.{step.title}"] = step.model_dump(mode="json")
        for custom in filters.custom:
            settings[f"the code of the filter {custom.path}"] = plan.filter_code[custom.path]
    if plan.judges_together:
        settings["the order of the sources"] = list(sources)
    settings["a pipeline of your own"] = plan.is_users_pipeline
    return dict(flat(settings))


def tokenizer_facts(info: TokenizerInfo) -> dict[str, Any]:
    facts = info.model_dump(include={"sha256", "bos_id", "eos_id", "pad_id", "engine", "versions"})
    return dict(flat(facts, "tokenizer"))


def changed_settings(old: Plan, new: Plan, old_tokenizer: TokenizerInfo | None, *, appending: bool) -> list[str]:
    """One phrase for each setting that would make new shards differ from the old ones."""
    gone = [f'source "{name}" is gone' for name in old.sources if name not in new.sources]
    if old.chat and new.chat:
        facts = {
            "templates": "the chat template",
            "variables": "a token of the chat template",
            "date": "tokenizer.chat_date",
        }
        gone += [
            f"{shown} has changed" for key, shown in facts.items() if getattr(old.chat, key) != getattr(new.chat, key)
        ]
    before = settings_that_matter(old, [each.name for each in old.config.sources if each.name in new.sources])
    after = settings_that_matter(new, [each.name for each in new.config.sources if each.name in old.sources])
    if old_tokenizer and new.tokenizer:
        before |= tokenizer_facts(old_tokenizer)
        after |= tokenizer_facts(new.tokenizer)
    elif bool(old.tokenizer) != bool(new.tokenizer):
        before["tokenizer.path"], after["tokenizer.path"] = (
            plan.tokenizer and plan.tokenizer.name for plan in (old, new)
        )
    if before["on_bad_record"] == "fail":  # then no finished block met a bad record, and leniency changes none
        before["on_bad_record"] = after["on_bad_record"]
        before["max_record_size"] = max(before["max_record_size"], after["max_record_size"])
    if appending and new.has_loss_mask > old.has_loss_mask:  # the mask is the obstacle; it also changes this default
        before["pack.strategy"] = after["pack.strategy"]
    settings = [
        changed(key, before, after)
        for key in before | after
        if before.get(key) != after.get(key) and not (appending and key.endswith(".revision"))
    ]
    return gone + settings or list(dict.fromkeys(_changed_dependencies(old, new)))


def _changed_dependencies(old: Plan, new: Plan) -> Iterator[str]:
    for name, source in old.sources.items():
        before, after = source.depends_on, new.sources[name].depends_on
        filters = new.config.filter_for(new.config.source(name)).custom
        unwatched = {(str(index), key) for index, custom in enumerate(filters) for key in custom.unwatched}
        for fact in before | after:
            is_newly_used = fact.startswith("the version of") and fact not in before  # by the reader of a new format
            if before.get(fact) == after.get(fact) or is_newly_used:
                continue
            if not fact.startswith(FILE_OF):
                yield changed(fact, before, after)
            elif not (argument := _ARGUMENT.match(fact)):
                yield f"{fact} has changed"
            elif argument.groups() not in unwatched:
                yield (
                    f"{fact} has changed (if the filter only writes there, "
                    f"set filter.custom.{argument[1]}.unwatched: [{argument[2]}])"
                )


def changed(key: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    return f"{key} was {_shown(before.get(key))} and is now {_shown(after.get(key))}"


def _shown(value: Any) -> str:
    return "not set" if value is None else orjson.dumps(value).decode()[:100]


class InputChanges(NamedTuple):
    changed: list[File]  # as they were
    removed: list[File]
    added: list[File]


def _differs(old: File, new: File) -> bool:
    if old.members and new.members and old.members != new.members:
        return True
    return UNMEASURED not in (old.version, new.version) and (old.size, old.version) != (new.size, new.version)


def changed_input(old: Iterable[File], new: Iterable[File]) -> InputChanges:
    """A Hub file that is still there at a later commit counts as the same: the plan goes on with the old commit."""
    before, after = ({_COMMIT.sub("", file.path): file for file in files} for files in (old, new))
    return InputChanges(
        changed=[file for path, file in before.items() if path in after and _differs(file, after[path])],
        removed=[file for path, file in before.items() if path not in after],
        added=[file for path, file in after.items() if path not in before],
    )


_FOLDER = "readings"


class StoredReadings(NamedTuple):
    path: str  # in the output
    unit: Unit
    readings: list[Reading]

    def input_of(self, reading: Reading) -> str:
        return self.unit.spans[reading.span].file.path


def store_readings(workspace: Workspace, made_from: str, readings: list[Reading]) -> None:
    """The file is named after its content, so a later reading of a replaced input never hides an earlier one."""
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

    Only touched files are read, and none of those that are `known` to differ.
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


def find_moved(changes: InputChanges) -> dict[str, File]:
    """Pair the local files that are gone with new ones that differ only in where they lie, by their old paths."""

    def identity(file: File) -> tuple[File, bytes]:
        return file._replace(path=""), orjson.dumps(partition_of(file.path))  # key=value folders give fields

    candidates = defaultdict(list)
    for file in sorted(changes.added, reverse=True) if changes.removed else ():
        if is_local(file.path):
            candidates[identity(file)].append(file)
    gone = (file for file in changes.removed if is_local(file.path))
    return {file.path: alike.pop() for file in gone if (alike := candidates.get(identity(file)))}


def with_moved_files(unit: Unit, moved: Mapping[str, File]) -> Unit:
    """The unit keeps its fingerprint, by which its receipts and cache entries are found."""
    if not any(span.file.path in moved for span in unit.spans):
        return unit
    return replace(with_files(unit, moved), first_fingerprint=fingerprint(unit))
