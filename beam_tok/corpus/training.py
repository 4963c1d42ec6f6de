"""Training the tokenizer on a seeded sample of the corpus, before any document is tokenized.

Each text has a seeded rank, and the sample is the lowest-ranked texts that fill a quota. So partial samples merge
into the same result in any order, and copies of a text count once.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from beam_tok.block import Block
from beam_tok.corpus.operations import Reduce
from beam_tok.corpus.split import in_validation
from beam_tok.corpus.step import Corpus, CorpusStep, EachSketch, Operations, PlanFacts
from beam_tok.seeded import below, content_hashes, cutoff_for, draw
from beam_tok.tokens.training import measure_fit, train_model

MAX_CHARACTERS = 50_000  # of one document, so that a huge one can't fill the quota alone
HELD_OUT_SIZE = 1_000_000
_HELD_OUT_SHARE = 0.05

Sample = dict[int, bytes]  # text by rank
Pool = tuple[str, bool]  # a source, and whether the text is held out


class Quota(NamedTuple):
    size: int
    documents: int | None = None


class TrainTokenizer(CorpusStep):
    name = "tokenizer.train"
    activity = "Training the tokenizer"
    pass_name = "training"
    stores_sketches = False  # a block's sample may be all of its text
    allows_append = True  # new files are tokenized with the model that was trained first
    curates = False

    def sketch(self, block: Block, corpus: Corpus) -> pa.Table:
        config, source, quotas = corpus.config, block.key.source, quotas_for(corpus.plan)
        hashes = content_hashes(block)[:, 0]
        held_out = in_validation(
            config, source, hashes, block.in_validation, cutoff_for(config.validation.fraction or 0)
        )
        held_out = held_out | below(draw(hashes, config.seed, "held out"), cutoff_for(_HELD_OUT_SHARE))
        ranks, rows = draw(hashes, config.seed, "training"), []
        for side in np.unique(held_out).tolist():
            own = held_out == side
            sample = draw_sample(block.array("text").filter(own), ranks[own], quotas[source, side])
            rows += [{"held_out": side, "rank": rank, "text": text} for rank, text in sample.items()]
        return pa.Table.from_pylist(rows, pa.schema({"held_out": "bool", "rank": "uint64", "text": "large_binary"}))

    def decide(self, corpus: Corpus) -> Operations:
        quotas = quotas_for(corpus.plan)

        def by_pool(block: int, sketch: pa.Table) -> Iterator[dict[Pool, Sample]]:
            source, samples = corpus.plan.key_of(block).source, dict[Pool, Sample]()
            for row in sketch.to_pylist():
                samples.setdefault((source, row["held_out"]), {})[row["rank"]] = row["text"]
            yield samples

        def merge(parts: Iterable[dict[Pool, Sample]]) -> dict[Pool, Sample]:
            merged: dict[Pool, Sample] = {}
            for part in parts:
                for pool, sample in part.items():
                    merged[pool] = merge_samples([merged.get(pool, {}), sample], quotas[pool])
            return merged

        return [EachSketch("Sample", by_pool), Reduce("Train", lambda parts: _train(merge(parts), corpus), merge)]

    def is_decided(self, corpus: Corpus) -> bool:
        return corpus.tokenizing is not None and corpus.tokenizing.has_trained_tokenizer()


def _train(samples: dict[Pool, Sample], corpus: Corpus) -> None:
    settings = corpus.config.tokenizer.train
    assert settings is not None and corpus.tokenizing is not None
    texts = {pool: [text.decode() for text in sample.values()] for pool, sample in samples.items()}
    if not any(own for (_, is_held_out), own in texts.items() if not is_held_out):  # a corpus of a few documents
        texts = {(name, False): own for (name, _), own in texts.items()}
    trained_on = {name: own for (name, is_held_out), own in texts.items() if not is_held_out}
    model, warnings = train_model((text for own in trained_on.values() for text in own), settings)
    fits = {
        name: measure_fit(model, texts.get((name, True), []), sum(len(t.encode()) for t in trained_on.get(name, [])))
        for name in (source.name for source in corpus.config.sources)
    }
    corpus.tokenizing.store_trained_tokenizer(model, fits, warnings)


def quotas_for(plan: PlanFacts) -> dict[Pool, Quota]:
    """Divide the sample among the sources by weight, or else by size."""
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


def _within(sizes: NDArray[np.int64], quota: Quota) -> int:
    """Return how many of the first texts it takes to fill the quota."""
    filling = int(np.searchsorted(np.cumsum(sizes), quota.size)) + 1
    return min(filling, len(sizes), quota.documents or filling)


def draw_sample(texts: pa.Array, ranks: NDArray[np.uint64], quota: Quota) -> Sample:
    ranks, rows = np.unique(ranks, return_index=True)
    # A text gives at least this much, so no text that is needed is left out here.
    count = _within(np.minimum(pc.binary_length(texts).to_numpy()[rows], MAX_CHARACTERS), quota)
    chosen = zip(ranks[:count].tolist(), texts.take(rows[:count]).to_pylist(), strict=True)
    return merge_samples([{rank: _excerpt(text, rank).encode() for rank, text in chosen}], quota)


def _excerpt(text: str, rank: int) -> str:
    start = rank % max(len(text) - MAX_CHARACTERS + 1, 1)
    return text[start : start + MAX_CHARACTERS]


def merge_samples(samples: Iterable[Sample], quota: Quota) -> Sample:
    merged = sorted({rank: text for sample in samples for rank, text in sample.items()}.items())
    return dict(merged[: _within(np.array([len(text) for _, text in merged], np.int64), quota)])
