"""Cache keys. A key is a digest of everything that went into its entry, so any runs may share a cache."""

import logging
from collections.abc import Iterable
from typing import Any

import orjson
import xxhash

import beam_tok
from beam_tok.block import PARTS, PLACE, UNMEASURED, Block, Unit
from beam_tok.config import NormalizeConfig, SourceConfig
from beam_tok.config.declarations import Affects, Compared, Declaration, values_where
from beam_tok.corpus.step import CorpusStep
from beam_tok.curation.columns import digest_of_texts
from beam_tok.curation.steps.normalize import Normalize
from beam_tok.errors import counted
from beam_tok.output.folder import CACHE, Folder
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.pipeline.plan.model import SMALL_INPUT, WORK_VERSION, Plan, fingerprint
from beam_tok.storage import Storage, is_local, join, protocol_of

logger = logging.getLogger(__name__)

_NO_NORMALIZING = Normalize(settings=NormalizeConfig())


def _digest(facts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(
        orjson.dumps([WORK_VERSION, beam_tok.__version__, facts], option=orjson.OPT_SORT_KEYS)
    )


def cache_folder(plan: Plan, storage: Storage) -> Folder | None:
    return Folder(join(plan.config.cache, CACHE), storage) if plan.config.cache else None


def checkpoints(plan: Plan, source: str, *, has_last_pass: bool = True) -> list[int]:
    """Return the positions in a source's list at which its blocks are stored, so that no step runs twice.

    Blocks are stored after the last expensive step before each pass over the corpus. With a cache, they are also
    stored after the last expensive step of all. Cheap steps are run again, since storing would cost as much.
    """
    found, due = list[int](), 0
    for position, each in enumerate(plan.listed(source).values()):
        if plan.has_pass(each.name) and due:
            found, due = [*found, due], 0
        is_cheap = not each.step.rewrites if isinstance(each.step, CorpusStep) else each.step == _NO_NORMALIZING
        due = due if is_cheap or each.name in plan.device_steps else position + 1  # its outcomes are stored apart
    if plan.config.cache:
        return [*found, *([due] if due else [])]
    return found if has_last_pass and source in plan.written_sources else []


def compresses_text(plan: Plan) -> bool:
    """Whether stored blocks are compressed. That takes time, and saves little on a small input's scratch space."""
    return bool(plan.config.cache) or plan.size >= SMALL_INPUT or not is_local(plan.config.output or "")


def stores_ids(plan: Plan, source: str) -> bool:
    """Whether a source's ids are stored, for a later pass or for another run."""
    is_text = plan.config.tokenizes and source in plan.written_sources and not plan.sources[source].bytes_per_token
    return is_text and bool(plan.config.cache or plan.counts_tokens or plan.regroups)


def text_folder(plan: Plan, source: str, position: int) -> str:
    """Return where a source's blocks are stored after so many steps. Later steps make no difference to it."""
    labels = list(plan.steps(source))[:position]
    return f"text/{_digest(_facts(plan, source, labels, Affects.READING | Affects.CURATION))}"


def _facts(plan: Plan, name: str, labels: Iterable[str], parts: Affects) -> dict[str, Any]:
    """Return the settings that affect these parts of a source's run, and the keys of these steps.

    A setting that only leads to files, steps or a tokenizer is left out, since the keys hold those.
    """

    def is_in_key(declaration: Declaration) -> bool:
        return bool(declaration.affects & parts) and declaration.compared == Compared.BY_VALUE

    config, source = plan.config, plan.sources[name]
    read_with = {"block_size", "columns", "bytes_per_token", "holds_mask", "holds_windows", "reading_versions"}
    return {
        "settings": [values_where(config, is_in_key), values_where(config.source(name), is_in_key)],
        "has_segments": config.source(name).has_segments,  # such a source has another reader
        "plan": source.model_dump(mode="json", include=read_with),
        "steps": [source.step_keys[label] for label in labels],
    }


def unit_mark(plan: Plan, unit: Unit) -> str:
    """Return the part of a cache key that stands for a unit's input.

    If a later run couldn't tell that a file has changed, the key is for this run alone. That holds for a web server
    that gives no version, and for the files of a long path list, which are not looked up at launch.
    """
    files = (span.file for span in unit.spans)
    is_unsure = any(f.version == UNMEASURED or (protocol_of(f.path) == "https" and not f.version) for f in files)
    if is_unsure:
        return _digest([fingerprint(unit), plan.run])
    source = plan.sources[unit.source]
    own_size = source.block_size_of(unit)  # the rest of the key has only the size since the last append
    return fingerprint(unit) if own_size == source.block_size else _digest([fingerprint(unit), own_size])


def block_name(unit: str, part: int, piece_size: int | None) -> str:
    """Return the name of a block as it is read. `piece_size` is given if the rows' length decides where it ends."""
    return f"{unit}-{part}{'' if piece_size is None else f'-{piece_size}'}"


def ids_folder(plan: Plan, source: str, tokenizer: TokenizerInfo) -> str:
    """Return where the ids of a source's blocks are stored."""
    facts = tokenizer.model_dump(mode="json", include={"sha256", "bos_id", "eos_id", "versions"})
    settings = plan.config.source(source)
    if settings.chat and plan.chat:
        facts["chat"] = plan.chat.model_dump(mode="json")
    if settings.fim:
        facts["seed"] = plan.config.seed
    labels = [label for label, step in plan.steps(source).items() if not isinstance(step, CorpusStep)]
    return f"ids/{_digest([facts, _facts(plan, source, labels, Affects.READING | Affects.TOKENS)])}"


def ids_name(folder: str, block: Block, source: SourceConfig) -> str:
    """Return the key of a block's ids. It is a digest of the texts, so it is right whatever any step did to them."""
    texts = block.array(PARTS if source.has_parts else "text").cast("large_string")
    digest = digest_of_texts(texts, block.values(PLACE).tobytes() if source.fim else b"")
    return f"{folder}/{block.made_from}-{digest}.entry"


def outcomes_folder(plan: Plan, name: str) -> str:
    """Return where a device step's outcomes are stored. No other step or setting makes a difference to it."""
    source, label = plan.place_of(name)
    return f"outcomes/{source.step_keys[label]}"


def report_reuse(plan: Plan, units: Iterable[Unit], storage: Storage) -> None:
    """Log how much of each source the cache already holds."""
    if (cache := cache_folder(plan, storage)) is None:
        return
    own: dict[str, set[str]] = {name: set() for name in plan.sources}
    for unit in units:
        own[unit.source].add(unit_mark(plan, unit))
    judged: set[str] = set()
    for step, sources, name in plan.step_list:
        if name in plan.device_steps and (blocks := len(cache.sizes(outcomes_folder(plan, name)))):
            judged.update(sources)
            logger.info(
                f"The cache {plan.config.cache} has the results of {step.title} for {counted(blocks, 'block')}. "
                "They are reused where a block has the same texts."
            )
    for name, fingerprints in own.items():
        positions = checkpoints(plan, name)
        folders = {"curated text": text_folder(plan, name, positions[0])} if positions else {}
        if plan.tokenizer and stores_ids(plan, name):
            folders["token ids"] = ids_folder(plan, name, plan.tokenizer)
        found = {
            what: len(fingerprints & {path.rpartition("/")[2].partition("-")[0] for path in cache.sizes(folder)})
            for what, folder in folders.items()
        }
        held = " and ".join(f"{what} for {count:,}" for what, count in found.items() if count)
        if held:
            logger.info(
                f"The cache {plan.config.cache} has {held} of the {counted(len(fingerprints), 'work unit')} of source "
                f'"{name}". They are reused where the input is unchanged.'
            )
        elif folders and name not in judged:
            logger.info(f'Source "{name}" has nothing yet in the cache {plan.config.cache}.')
