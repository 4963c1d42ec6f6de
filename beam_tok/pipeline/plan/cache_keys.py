"""The names of cache entries. A name is a digest of all that went into the entry, so any runs may share a cache."""

import logging
from collections.abc import Iterable
from typing import Any

import orjson
import xxhash

import beam_tok
from beam_tok.block import PARTS, PLACE, UNMEASURED, Block, Unit
from beam_tok.config import NormalizeConfig, SourceConfig
from beam_tok.corpus.step import CorpusStep
from beam_tok.curation.columns import utf8_of
from beam_tok.curation.steps.normalize import Normalize
from beam_tok.output.folder import CACHE, Folder
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.pipeline.plan.model import WORK_VERSION, Plan, fingerprint
from beam_tok.storage import Storage, join, protocol_of

logger = logging.getLogger(__name__)

_NO_NORMALIZING = Normalize(settings=NormalizeConfig())
# The unit's fingerprint covers the first line, the steps cover the second, and the third comes after curation.
_NOT_FOR_READING = {
    *("path", "dataset", "split", "revision", "data_files", "extensions", "exclude", "block_size", "storage_options"),
    *("sample", "normalize", "filter", "curate"),
    *("weight", "max_epochs", "to_split", "sample_limit", "memory"),
}


def _digest(facts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(
        orjson.dumps([WORK_VERSION, beam_tok.__version__, facts], option=orjson.OPT_SORT_KEYS)
    )


def cache_folder(plan: Plan, storage: Storage) -> Folder | None:
    return Folder(join(plan.config.cache, CACHE), storage) if plan.config.cache else None


def checkpoints(plan: Plan, source: str, *, has_main_pass: bool = True) -> list[int]:
    """Return the positions in a source's list at which its blocks are stored, so that no step runs twice.

    That is after the last step with real work before each pass that reads the corpus and, with a cache, at the end.
    Where there is no such step, reading the source again costs about as much as storing it would.
    """
    found, due = list[int](), 0
    for position, each in enumerate(plan.listed(source).values()):
        if each.name in plan.deciding and due:
            found, due = [*found, due], 0
        is_cheap = not each.step.rewrites if isinstance(each.step, CorpusStep) else each.step == _NO_NORMALIZING
        due = due if is_cheap else position + 1
    return [*found, *([due] if due else [])] if plan.config.cache else found if has_main_pass else []


def stores_ids(plan: Plan, source: str) -> bool:
    is_text = plan.config.tokenizes and not plan.sources[source].bytes_per_token
    return is_text and bool(plan.config.cache or plan.counts_tokens or plan.regroups)


def text_folder(plan: Plan, source: str, position: int) -> str:
    """Return where a source's blocks are stored after so many steps. Later steps make no difference to it."""
    labels = list(plan.steps(source))[:position]
    return f"text/{_digest([_facts(plan, source, labels), plan.config.save_dropped])}"


def _facts(plan: Plan, name: str, labels: Iterable[str]) -> dict[str, Any]:
    """Return all that decides how a source is read, and what these steps make of it."""
    config, source = plan.config, plan.sources[name]
    read_with = {"block_size", "columns", "bytes_per_token", "holds_mask", "holds_windows", "reading_versions"}
    return {
        "reading": config.source(name).model_dump(mode="json", exclude=_NOT_FOR_READING),
        "plan": source.model_dump(mode="json", include=read_with),
        "shared": [config.on_bad_record, config.max_record_size],
        "steps": [source.step_keys[label] for label in labels],
    }


def unit_mark(plan: Plan, unit: Unit) -> str:
    """A web server that gives no version can't tell a later run that its file has changed. Nor can a long list."""
    files = (span.file for span in unit.spans)
    is_unsure = any(f.version == UNMEASURED or (protocol_of(f.path) == "https" and not f.version) for f in files)
    return _digest([fingerprint(unit), plan.run]) if is_unsure else fingerprint(unit)


def block_name(unit: str, part: int, piece_size: int | None) -> str:
    """Name a block as it is read. Once its columns may fill a block, where it ends depends on the rows' length."""
    return f"{unit}-{part}{'' if piece_size is None else f'-{piece_size}'}"


def ids_folder(plan: Plan, source: str, tokenizer: TokenizerInfo) -> str:
    facts = tokenizer.model_dump(mode="json", include={"sha256", "bos_id", "eos_id", "special_tokens", "versions"})
    settings = plan.config.source(source)
    if settings.chat and plan.chat:
        facts["chat"] = plan.chat.model_dump(mode="json")
    if settings.fim:
        facts["seed"] = plan.config.seed
    labels = [label for label, step in plan.steps(source).items() if not isinstance(step, CorpusStep)]
    return f"ids/{_digest([facts, _facts(plan, source, labels)])}"


def ids_name(folder: str, block: Block, source: SourceConfig) -> str:
    """Named after the very texts, so it holds whatever dedup or a user's pipeline made of the block."""
    utf8, offsets = utf8_of(block.array(PARTS if source.has_parts else "text").cast("large_string"))
    digest = xxhash.xxh3_128((offsets - offsets[0]).data)
    digest.update(utf8[offsets[0] : offsets[-1]].data)
    if source.fim:
        digest.update(block.values(PLACE).tobytes())
    return f"{folder}/{block.made_from}-{digest.hexdigest()}.stage"


def report_reuse(plan: Plan, units: Iterable[Unit], storage: Storage) -> None:
    if (cache := cache_folder(plan, storage)) is None:
        return
    own: dict[str, set[str]] = {name: set() for name in plan.sources}
    for unit in units:
        own[unit.source].add(unit_mark(plan, unit))
    for name, fingerprints in own.items():
        positions = checkpoints(plan, name)
        folders = {"curated text": text_folder(plan, name, positions[0])} if positions else {}
        if plan.tokenizer and stores_ids(plan, name):
            folders["ids"] = ids_folder(plan, name, plan.tokenizer)
        found = {
            what: len(fingerprints & {path.rpartition("/")[2].partition("-")[0] for path in cache.sizes(folder)})
            for what, folder in folders.items()
        }
        held = " and ".join(f"the {what} of {count:,}" for what, count in found.items() if count)
        if folders:
            outcome = f"reuses {held} of its {len(fingerprints):,} unit(s) from" if held else "has nothing yet in"
            logger.info(f'Source "{name}" {outcome} the cache {plan.config.cache}.')
