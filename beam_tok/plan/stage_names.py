"""Where a run's stages lie, and their names, which hold all that goes into them."""

import logging
from collections.abc import Iterable
from typing import Any

import orjson
import xxhash

import beam_tok
from beam_tok.blocks import PARTS, PLACE, UNMEASURED, Block, Unit
from beam_tok.config import NormalizeConfig, SourceConfig
from beam_tok.curation.columns import utf8_of
from beam_tok.curation.normalize import Normalize
from beam_tok.plan.model import WORK_VERSION, Plan
from beam_tok.plan.units import fingerprint
from beam_tok.shards.folder import CACHE, Folder
from beam_tok.shards.manifest import TokenizerInfo
from beam_tok.storage import Storage, join, protocol_of

logger = logging.getLogger(__name__)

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


def stores_curated(plan: Plan, source: str) -> bool:
    """Where there is no step to spare, reading the source again costs about as much as storing it would."""
    config = plan.config
    has_steps = any(step != Normalize(settings=NormalizeConfig()) for step in plan.steps(source).values())
    has_passes = bool(config.corpus_decisions) or (config.tokenizes and plan.tokenizer is None)
    return has_steps and (has_passes or bool(config.cache))


def stores_ids(plan: Plan, source: str) -> bool:
    config = plan.config
    is_text = config.tokenizes and not plan.sources[source].bytes_per_token
    return is_text and bool(config.cache or config.counts_tokens_first or config.regroups)


def curated_folder(plan: Plan, name: str) -> str:
    return f"text/{_digest([_curation_facts(plan, name), plan.config.save_dropped])}"


def _curation_facts(plan: Plan, name: str) -> dict[str, Any]:
    config, source = plan.config, plan.sources[name]
    return {
        "reading": config.source(name).model_dump(mode="json", exclude=_NOT_FOR_READING),
        "plan": source.model_dump(mode="json", exclude={"units", "size", "text_share"}),
        "shared": [config.on_bad_record, config.max_record_size],
        "steps": [(step.identity, plan.filter_code.get(step.title)) for step in plan.steps(name).values()],
    }


def unit_mark(plan: Plan, unit: Unit) -> str:
    """A web server that gives no version can't tell a later run that its file has changed. Nor can a long list."""
    files = (span.file for span in unit.spans)
    is_unsure = any(f.version == UNMEASURED or (protocol_of(f.path) == "https" and not f.version) for f in files)
    return _digest([fingerprint(unit), plan.run]) if is_unsure else fingerprint(unit)


def curated_name(folder: str, unit: str, part: int, piece_size: int | None) -> str:
    """Once its columns may fill a block, a unit's blocks end at places that depend on the rows' length."""
    return f"{folder}/{unit}-{part}{'' if piece_size is None else f'-{piece_size}'}.stage"


def ids_folder(plan: Plan, source: str, tokenizer: TokenizerInfo) -> str:
    facts = tokenizer.model_dump(mode="json", include={"sha256", "bos_id", "eos_id", "special_tokens", "versions"})
    settings = plan.config.source(source)
    if settings.chat and plan.chat:
        facts["chat"] = plan.chat.model_dump(mode="json")
    if settings.fim:
        facts["seed"] = plan.config.seed
    return f"ids/{_digest([facts, _curation_facts(plan, source)])}"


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
        folders = {"curated text": curated_folder(plan, name)} if stores_curated(plan, name) else {}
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
