"""Saying what a run would do, from a small sample. Nothing is written."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.arrays import Ints
from beam_tok.block import ROW, Block, BlockKey, Unit, smallest_id_type
from beam_tok.config import Config, ConfigSource, load_config
from beam_tok.corpus.after import After
from beam_tok.corpus.exchange import MOST_DIRECT_SENDERS
from beam_tok.corpus.shares import by_value, estimate_shares, parts_of
from beam_tok.corpus.step import CorpusStep, Volume
from beam_tok.corpus.survey import Traits
from beam_tok.curation.device_step import TRIAL_DOCUMENTS, DeviceStep
from beam_tok.curation.run_step import Link, run_step
from beam_tok.curation.step import Outcome, Step
from beam_tok.errors import BeamTokError
from beam_tok.output.folder import Folder
from beam_tok.output.manifest import MixByColumn, TokenizerInfo
from beam_tok.pipeline.chain import Chain
from beam_tok.pipeline.plan.cache_keys import checkpoints, compresses_text, report_reuse, stores_ids
from beam_tok.pipeline.plan.cleanup import plan_cleanup
from beam_tok.pipeline.plan.draft import draft_plan
from beam_tok.pipeline.plan.model import Draft, Plan, text_size
from beam_tok.pipeline.plan.older_releases import finished_by_older_release
from beam_tok.pipeline.plan.resume import choose_action
from beam_tok.pipeline.reading import unit_blocks
from beam_tok.pipeline.sizing import Workers, choose_workers
from beam_tok.sources.sampling import sample_files
from beam_tok.tokens.documents import Encoders
from beam_tok.tokens.max_tokens import with_ids

_SAMPLE_SIZE = 12_000_000  # bytes of text from each source
_HTML_SAMPLE_SIZE = 36_000_000  # pages are large and unlike each other, and little of them is text
_UNTRAINED_BYTES_PER_TOKEN = 4
_COMPRESSED_SHARE = 0.7  # the size of a cache entry, as a share of its text
_LABEL_BYTES = 100  # for each document in the cache, beside its text


@dataclass(frozen=True)
class SourceEstimate:
    name: str
    files: list[str]
    stored_size: int
    skipped: list[tuple[str, str]]  # name and reason
    units: int
    documents: int  # that pass the filters
    text_size: int  # this and `tokens` include the copies that `repeat` makes
    tokens: int
    epochs: float | None = None  # in the mix
    whole_tokens: int = 0  # before max_tokens
    volumes: tuple[Volume, ...] = ()  # what is left after none, one, two and so on of its steps
    parts: dict[str, int] = field(default_factory=dict)  # its tokens, by the keys of the mix's parts

    @property
    def times(self) -> float:
        """How often the source is written. A mix may take nothing of it."""
        return 1 if self.epochs is None else self.epochs


@dataclass(frozen=True)
class Estimate:
    """What a run would do. Files and units are exact, and the other figures are scaled up from a sample."""

    config: Config
    action: str  # start, resume, append, keep or refuse
    tokenizer: TokenizerInfo | None
    sources: list[SourceEstimate]
    tokens: int
    shards: int
    scratch_size: int
    warnings: list[str]
    skipped_steps: list[str]  # titles of the steps whose drops the figures leave out
    sampled_steps: list[str]  # titles of the corpus steps that judged only each source's sample
    workers: Workers  # of a run on this machine
    mix: MixByColumn | None
    against: list[SourceEstimate]  # the sources that dedup only compares with; they have no tokens


def plan_run(
    config: ConfigSource = None,
    *,
    workers: int | None = None,
    overwrite: bool = False,
    append: bool = False,
    **flags: Any,
) -> Estimate:
    """Return what `run` would do with the same arguments, with estimates from a sample."""
    given = load_config(config, **flags)
    draft = draft_plan(given)
    plan, checked = draft.plan, draft.plan.config
    action, refusals = _action(given, draft, overwrite=overwrite, append=append)
    report_reuse(plan, draft.units, draft.access.storage)
    files = draft.tokenizer_files
    encoder = Encoders(checked, plan.tokenizer, files.content, plan.chat) if plan.tokenizer and files else None
    with Chain.of_draft(draft) as chain:
        found = [_estimate_source(draft, name, encoder, chain) for name in plan.written_sources]
        against = [_estimate_source(draft, source.name, None, chain) for source in checked.references]
    sources, mix, warnings = _with_epochs(plan, found)
    tokens = round(sum(source.tokens * source.times for source in sources))
    scratch = _scratch_size(plan, sources + against)
    shards = _shards(draft, sources)
    curating = {step.title: _is_skipped(step) for step in plan.deciding.values() if step.curates}
    skipped, sampled = ([title for title, is_skipped in curating.items() if is_skipped == b] for b in (True, False))
    skipped += [After().title] if checked.mixes_after else []
    roughly = [
        f"{label} was run on only {TRIAL_DOCUMENTS} documents of each source, so the estimates are rough."
        for source in sources
        for (label, step), volume in zip(plan.steps(source.name).items(), source.volumes, strict=False)
        if isinstance(step, DeviceStep) and volume.documents > TRIAL_DOCUMENTS
        if _is_read_later(plan, source.name, label)
    ]
    warnings += dict.fromkeys(roughly)
    warnings, chosen = refusals + warnings, choose_workers(plan, workers)
    return Estimate(
        checked,
        action,
        plan.tokenizer,
        sources,
        tokens,
        shards,
        scratch,
        warnings,
        skipped,
        sampled,
        chosen,
        mix,
        against,
    )


def _action(given: Config, draft: Draft, *, overwrite: bool, append: bool) -> tuple[str, list[str]]:
    """Return what a run would do with the output and, if it would refuse, why. The estimate holds either way."""
    if not draft.plan.config.output:
        return "start", []
    folder = Folder(draft.plan.config.output, draft.access.storage)
    try:
        if not overwrite and finished_by_older_release(given):
            return "keep", []
        action = choose_action(draft, folder, overwrite=overwrite, append=append)
        plan_cleanup(draft, action, folder)
    except BeamTokError as error:
        return "refuse", f"A run would stop with this error: {error}".split("\n")
    return action.kind, []


def _sample(draft: Draft, name: str) -> tuple[list[Block], float]:
    """Return some of a source's blocks as read, and how many times larger the whole source is."""
    plan, found = draft.plan, draft.found[name]
    reader = plan.reader(name, draft.access)
    if plan.sources[name].bytes_per_token:
        block = next(unit_blocks(plan, reader, next(unit for unit in draft.units if unit.source == name)))
        whole = sum(text_size(file, found.expansion) for file in found.files)
        return [block], whole / max(block.text_sizes.sum(), 1)
    size = _HTML_SAMPLE_SIZE if plan.sources[name].text_share < 1 else _SAMPLE_SIZE
    seen = sample_files(found.files, reader, {}, size, measures_ratio=True)
    blocks = list(reader.blocks_of(seen.records, Unit(name, 0, (), 0)))
    return blocks, sum(file.size for file in found.files) / seen.stored_size if seen.stored_size else 1


def _estimate_source(draft: Draft, name: str, encoder: Encoders | None, chain: Chain) -> SourceEstimate:
    config, found = draft.plan.config, draft.found[name]
    source = config.source(name)
    blocks, scale = _sample(draft, name)
    if source.limit:
        scale = min(scale, source.limit / max(sum(len(b) + b.counts[name, "bad_records"] for b in blocks), 1))
    blocks = [replace(block, key=BlockKey(name, 0, part)) for part, block in enumerate(blocks)]
    left = []
    for label, step in draft.plan.steps(name).items():
        items = sum(map(step.count_items, blocks)) if isinstance(step, CorpusStep) else 0
        left.append(Volume(sum(map(len, blocks)), _text_size(blocks), 0, items))
        if step.random_share:  # drawing a small share of the sample might leave no document at all
            scale *= step.random_share
        elif isinstance(step, DeviceStep):
            is_needed = _is_read_later(draft.plan, name, label) and any(map(len, blocks))
            blocks = _judged_by_a_few(blocks, chain.link(blocks[0], label)) if is_needed else blocks
        elif step.curates and not _is_skipped(step):
            chain.decide_on_sample(blocks, label)
            blocks = [chain.run(block, [label]) for block in blocks]
    left.append(Volume(sum(map(len, blocks)), _text_size(blocks), 0))
    size, whole_tokens, parts = 0, 0, Counter[str]()
    for block in () if config.is_reference(name) else blocks:
        (tokens, whole), traits = _tokens_in(block, encoder, config), Traits.of_block(block, config)
        repeats = traits.repeats if config.tokenizes else 1
        size, whole_tokens = size + int(np.sum(block.text_sizes * repeats)), whole_tokens + whole
        tokens = tokens * repeats
        for part, rows in parts_of(config, name, traits.values, np.ones(len(block), bool)).items():
            parts[part] += int(tokens[rows].sum())
    return SourceEstimate(
        name=name,
        files=[file.path for file in found.files],
        stored_size=sum(file.size for file in found.files),
        skipped=found.skipped,
        units=draft.plan.sources[name].units,
        documents=round(sum(map(len, blocks)) * scale),
        text_size=round(size * scale),
        tokens=round(parts.total() * scale),
        parts={part: round(number * scale) for part, number in parts.items()},
        whole_tokens=round(whole_tokens * scale),
        volumes=tuple(Volume(*(round(figure * scale) for figure in volume)) for volume in left),
    )


def _is_read_later(plan: Plan, source: str, label: str) -> bool:
    """Tell whether any of a source's steps reads a column that this one adds."""
    steps = plan.steps(source)
    return any(step.runs_user_code or dict(step.fields).keys() & steps[label].adds for step in steps.values())


def _judged_by_a_few(blocks: list[Block], link: Link) -> list[Block]:
    """Run an expensive step on a few documents of all lengths. Each of the others gets the values of the nearest."""
    ranks = np.argsort(np.argsort(np.concatenate([block.text_sizes for block in blocks]), kind="stable"))
    count = min(TRIAL_DOCUMENTS, len(ranks))
    chosen = np.argsort(ranks)[(2 * np.arange(count) + 1) * len(ranks) // (2 * count)]
    documents = pa.concat_tables([block.table for block in blocks], promote_options="permissive")
    columns = link.outcome(documents.take(chosen).combine_chunks()).columns
    nearest = np.split(ranks * count // len(ranks), np.cumsum(list(map(len, blocks)))[:-1])

    def judged(block: Block, rows: Ints) -> Block:
        outcome = Outcome(columns={name: values.take(rows) for name, values in columns.items()})
        return run_step(block, link._replace(judge=lambda documents: outcome))

    return list(map(judged, blocks, nearest))


def _is_skipped(step: Step) -> bool:
    """Tell whether a sample says nothing of a step's drops, since the copies of its documents lie outside it.

    A step that adds a column is run all the same, because later steps may read that.
    """
    return isinstance(step, CorpusStep) and step.drops_copies and not step.adds


def _text_size(blocks: list[Block]) -> int:
    return sum(int(block.text_sizes.sum()) for block in blocks)


def _tokens_in(block: Block, encoder: Encoders | None, config: Config) -> tuple[Ints, int]:
    """Return each document's number of tokens after max_tokens is applied, and the block's number before."""
    if encoder is None:
        guessed = block.text_sizes // _UNTRAINED_BYTES_PER_TOKEN * config.tokenizes
        return guessed, int(guessed.sum())
    whole = encoder.encode(block).tokens if block.has_text else block.tokens()
    fitted = with_ids(block, whole, encoder.info, config.tokenizer)
    documents = pc.index_in(fitted.array(ROW), block.array(ROW)).to_numpy()
    return np.bincount(documents, fitted.tokens().lengths, len(block)).astype(np.int64), len(whole.ids)


def _scratch_size(plan: Plan, sources: list[SourceEstimate]) -> int:
    """Estimate the most that a run holds beside its output, or puts into the cache."""
    id_size = np.dtype(smallest_id_type(plan.tokenizer.vocab_size if plan.tokenizer else 0)).itemsize
    ids = sum(source.whole_tokens * id_size for source in sources if stores_ids(plan, source.name))
    share = _COMPRESSED_SHARE if compresses_text(plan) else 1
    text = sum(
        _text_stored(plan, source, position) * share + source.volumes[position].documents * _LABEL_BYTES
        for source in sources
        for position in checkpoints(plan, source.name)
    )
    sketches, largest_shuffle, hops = {}, ids, 1 + (plan.blocks > MOST_DIRECT_SENDERS)
    for step, names, name in plan.step_list:
        if isinstance(step, DeviceStep):  # on a cluster, all its inputs may wait for a device at once
            own = [
                source for source in sources if source.name in names and not plan.sources[source.name].bytes_per_token
            ]
            volumes = [source.volumes[plan.position_of(name, source.name)] for source in own]
            largest_shuffle = max(largest_shuffle, sum(step.inputs_size(v.documents, v.text_size) for v in volumes))
        elif isinstance(step, CorpusStep) and step.needs_pass:
            own = [source for source in sources if source.name in names]
            volumes = [source.volumes[plan.position_of(name, source.name)] for source in own]
            mixed = round(sum(source.tokens * id_size * source.times for source in own))
            needed = step.scratch(Volume(*map(sum, zip(*volumes, strict=True)))._replace(ids_size=mixed))
            sketches[step.shared_sketch or name] = needed.sketches
            # A pass's shuffles are removed when it ends, and ids are stored only once curation is done.
            largest_shuffle = max(largest_shuffle, needed.shuffled * hops + (0 if step.curates else ids))
    return round(text + sum(sketches.values()) + largest_shuffle)


def _text_stored(plan: Plan, source: SourceEstimate, position: int) -> float:
    """Return the bytes of text in a source's blocks after so many steps. Dropped documents stay, if they are saved."""
    if plan.config.save_dropped:
        return source.volumes[0].text_size * plan.sources[source.name].text_share
    return source.volumes[position].text_size


def _with_epochs(
    plan: Plan, sources: list[SourceEstimate]
) -> tuple[list[SourceEstimate], MixByColumn | None, list[str]]:
    """Return the sources with the epochs that the mix would give them, its figures by value, and its warnings."""
    if not plan.config.mixes:
        return sources, None, []
    shares, warnings = estimate_shares(plan.config, {part: n for each in sources for part, n in each.parts.items()})

    def with_epochs(source: SourceEstimate) -> SourceEstimate:
        own = [shares[part] for part in source.parts if part in shares]
        epochs = sum(share.wanted for share in own) / sum(share.available for share in own) if own else None
        return replace(source, epochs=epochs)

    return list(map(with_epochs, sources)), by_value(plan.config, shares), warnings


def _shards(draft: Draft, sources: list[SourceEstimate]) -> int:
    config = draft.plan.config
    # Without regrouping, a shard is what is left of a block as it was read.
    sizes = (s.text_size if draft.plan.regroups else s.volumes[0].text_size for s in sources)
    blocks = [n * s.times / draft.plan.sources[s.name].block_size for s, n in zip(sources, sizes, strict=True)]
    if draft.plan.regroups:
        return math.ceil(sum(blocks)) if config.shuffle else sum(map(math.ceil, blocks))
    per_block = 2 if config.validation.fraction or config.validation.tokens else 1
    return per_block * sum(max(source.units, math.ceil(count)) for source, count in zip(sources, blocks, strict=True))
