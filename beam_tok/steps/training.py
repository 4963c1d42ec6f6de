"""Training the tokenizer, as a pass of its own before any shard is written."""

from collections.abc import Iterable, Iterator

import numpy as np

from beam_tok.blocks import Block
from beam_tok.config import Config
from beam_tok.corpus.decision import Decision, in_validation, validation_cutoff
from beam_tok.draws import below, content_hashes, cutoff_for, draw
from beam_tok.errors import RunError
from beam_tok.job.worker import Worker
from beam_tok.plan.model import Plan
from beam_tok.shards.checksums import sealed_json
from beam_tok.shards.folder import TOKENIZER, Folder
from beam_tok.shards.ownership import read_ledger
from beam_tok.steps.curating import curated
from beam_tok.steps.reading import Task, blocks_from
from beam_tok.tokenization.additions import with_tokens
from beam_tok.tokenization.conversion import transformers_files
from beam_tok.tokenization.documents import Encoders
from beam_tok.tokenization.files import MODEL_FILE, TokenizerFiles
from beam_tok.tokenization.resolve import resolve_tokenizer
from beam_tok.tokenization.sample import HELD_OUT_SIZE, Quota, Sample, draw_sample, merge_samples
from beam_tok.tokenization.saving import save_model
from beam_tok.tokenization.training import measure_fit, train_model

_HELD_OUT_SHARE = 0.05

Pool = tuple[str, bool]  # a source, and whether the text is held out
Samples = dict[Pool, Sample]


def quotas_for(plan: Plan) -> dict[Pool, Quota]:
    """Sources share the sample by weight, or else by size."""
    config = plan.config
    assert config.tokenizer.train is not None
    train = config.tokenizer.train
    sizes = {name: max(source.size, 1) * source.text_share for name, source in plan.sources.items()}
    weights = {
        source.name: source.weight or sizes[source.name] * (source.sample or 1)
        for source in config.sources
        if source.to_split != "validation"
    }
    quotas = {(source.name, True): Quota(HELD_OUT_SIZE) for source in config.sources}
    for name, weight in weights.items():
        size = max(round(train.sample_size * weight / sum(weights.values())), 1)
        quotas[name, False] = Quota(size, config.source(name).sample_limit or train.sample_limit)
    return quotas


def blocks_to_sample(worker: Worker, task: Task) -> Iterator[Block]:
    return blocks_from(worker, task.unit, 0, "training")


def sample_block(worker: Worker, _: Task, block: Block, quotas: dict[Pool, Quota]) -> Iterator[Samples]:
    config, name = worker.config, block.key.source
    block = curated(worker, block, "training")
    hashes = content_hashes(block)
    cutoff = validation_cutoff(config, Decision())
    held_out = in_validation(hashes, block.in_validation, config.source(name), config.seed, cutoff)
    held_out = held_out | below(draw(hashes[:, 0], config.seed, "held out"), cutoff_for(_HELD_OUT_SHARE))
    ranks = draw(hashes[:, 0], config.seed, "training")
    sides = {side: held_out == side for side in np.unique(held_out).tolist()}
    yield {
        (name, side): draw_sample(block.array("text").filter(rows), ranks[rows], quotas[name, side])
        for side, rows in sides.items()
    }


def merge_pools(parts: Iterable[Samples], quotas: dict[Pool, Quota]) -> Samples:
    merged: Samples = {}
    for part in parts:
        for pool, sample in part.items():
            merged[pool] = merge_samples([merged.get(pool, {}), sample], quotas[pool])
    return merged


def train(worker: Worker, samples: Samples) -> Iterator[None]:
    config = worker.config
    assert config.tokenizer.train is not None
    texts = {pool: [text.decode() for text in sample.values()] for pool, sample in samples.items()}
    if not any(own for (_, is_held_out), own in texts.items() if not is_held_out):  # a corpus of a few documents
        texts = {(name, False): own for (name, _), own in texts.items()}
    trained_on = {name: own for (name, is_held_out), own in texts.items() if not is_held_out}
    model, warnings = train_model((text for own in trained_on.values() for text in own), config.tokenizer.train)
    fits = {
        name: measure_fit(model, texts.get((name, True), []), sum(len(t.encode()) for t in trained_on.get(name, [])))
        for name in worker.plan.sources
    }
    model = with_tokens(
        TokenizerFiles(_name(config), MODEL_FILE, {MODEL_FILE: model}), config.tokenizer.add_tokens
    ).content
    templates = worker.plan.chat.files if worker.plan.chat else {}
    files = TokenizerFiles(_name(config), MODEL_FILE, {MODEL_FILE: model, **transformers_files(model), **templates})
    info = resolve_tokenizer(files, config.tokenizer, config.pack, config.sources)
    warnings = [*warnings, *Encoders(config, info, model, worker.plan.chat).check()]
    _write_files(worker.folder, {f"{TOKENIZER}/{name}": content for name, content in files.contents.items()})
    trained = info.model_copy(update={"training": fits, "warnings": warnings})
    worker.folder.write(worker.workspace.trained_path, sealed_json(trained))
    save_model(model, config.tokenizer.path, worker.folder.storage)
    yield None


def _write_files(folder: Folder, contents: dict[str, bytes]) -> None:
    ledger = read_ledger(folder)
    for path, content in contents.items():
        if (there := folder.read_if_present(path)) and there != content and not ledger.has(path, there):
            raise RunError(f"{folder.url_of(path)} is not beam-tok's. Move it, then run the same command again.")
    ledger.with_files(contents).store(folder)
    for path, content in contents.items():
        folder.write(path, content)


def _name(config: Config) -> str:
    return config.tokenizer.path or "trained on this corpus"
