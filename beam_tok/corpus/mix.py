"""Mixing the sources by weight: each gives whole epochs, and then a seeded sample that completes its share."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from beam_tok.arrays import Ints, Mask
from beam_tok.block import COPIES, PLACE, Block, Counts
from beam_tok.config import Config
from beam_tok.corpus import survey
from beam_tok.corpus.operations import Reduce
from beam_tok.corpus.split import PACKED, check_as_planned, surveyed_validation
from beam_tok.corpus.step import Corpus, EachSketch, Operations
from beam_tok.corpus.survey import Survey, SurveyStep
from beam_tok.curation.step import Outcome
from beam_tok.errors import RunError
from beam_tok.output.manifest import Manifest, Stored
from beam_tok.seeded import Ranks, below, draw

_TOLERANCE = 1.001  # a source that falls this little short still gives its share

BySource = dict[str, Any]


class Share(Stored):
    """A source's part in the mix: whole epochs, and then the documents whose rank is below the cutoff."""

    wanted: int
    available: int
    bin: survey.Bin | None = None  # None if whole epochs give all that is wanted
    cutoff: survey.Cutoff = survey.Cutoff(0, 0)

    @property
    def whole_epochs(self) -> int:
        return self.wanted // self.available


class _Shares(Stored):
    by_source: dict[str, Share]


class Mix(SurveyStep):
    """Sets how many copies of each document are wanted. Those with none are dropped after tokenizing.

    The stored ids are then those of all documents, and so serve another mix too.
    """

    name = "mix"
    activity = "Surveying for the mix"
    repeats = True
    sample_caveat = "is not applied, since it needs each source's token count. beam-tok plan estimates its epochs."

    @property
    def counts_tokens(self) -> bool:
        return True

    def decide(self, corpus: Corpus) -> Operations:
        def count(block: int, sketch: pa.Table) -> Iterator[BySource]:
            source, ranks, tokens = _candidates(corpus, block, Survey.of(sketch))
            yield {source: survey.histogram(ranks, tokens)}

        def add_counts(parts: Iterable[BySource]) -> BySource:
            return survey.merged(parts, np.add)

        def narrow(parts: Iterable[BySource]) -> None:
            total = add_counts(parts)
            shares = plan_shares(corpus.config, {name: int(tokens.sum()) for name, tokens in total.items()})
            for name, share in shares.items():
                if rest := share.wanted % share.available:
                    shares[name] = share.model_copy(update={"bin": survey.find_bin(total[name], rest)})
            corpus.save("bins", _Shares(by_source=shares))

        def in_bin(block: int, sketch: pa.Table) -> Iterator[BySource]:
            source, ranks, tokens = _candidates(corpus, block, Survey.of(sketch))
            if (share := corpus.load("bins", _Shares).by_source.get(source)) and share.bin:
                yield {source: survey.in_bin(ranks, tokens, share.bin)}

        def add_pairs(parts: Iterable[BySource]) -> BySource:
            return survey.merged(parts, survey.add_pairs)

        def settle(parts: Iterable[BySource]) -> None:
            total, shares = add_pairs(parts), dict(corpus.load("bins", _Shares).by_source)
            for name, share in shares.items():
                if share.bin:
                    cutoff = survey.find_cutoff(total[name], share.bin, may_be_empty=share.whole_epochs > 0)
                    shares[name] = share.model_copy(update={"cutoff": cutoff})
            corpus.save("shares", _Shares(by_source=shares))

        return [
            EachSketch("CountTokens", count),
            Reduce("FindBins", narrow, add_counts),
            EachSketch("LookIntoBins", in_bin),
            Reduce("FindCutoffs", settle, add_pairs),
        ]

    def apply(self, block: Block, corpus: Corpus) -> Outcome:
        copies = copies_wanted(corpus, block.key.source, block.values(PLACE), block.in_validation)
        return Outcome(columns={COPIES: pa.array(copies)})

    def estimate_epochs(self, config: Config, tokens: Mapping[str, int]) -> tuple[dict[str, float], list[str]]:
        total = max(sum(tokens.values()), 1)
        train_share = 1 - (config.validation.fraction or min((config.validation.tokens or 0) / total, 0.5))
        available = {name: max(round(number * train_share), 1) for name, number in tokens.items()}
        warnings = []
        try:
            shares = plan_shares(config, available)
        except RunError as error:
            warnings.append(f"By this estimate, the run would stop. {error}")
            lenient = tuple(source.model_copy(update={"max_epochs": 1e15}) for source in config.sources)
            shares = plan_shares(config.model_copy(update={"sources": lenient}), available)
        return {name: share.wanted / share.available for name, share in shares.items()}, warnings

    def report(self, manifest: Manifest, counts: Counts, corpus: Corpus) -> Manifest:
        sources = dict(manifest.sources)
        for name, share in corpus.load("shares", _Shares).by_source.items():
            if corpus.plan.is_users_pipeline:
                planned = share.whole_epochs * share.available + share.cutoff.tokens
                plan = f'The mix planned {planned:,} tokens of source "{name}"'
                check_as_planned(plan, planned, counts[name, PACKED[0]])
            reached = counts[name, "train_tokens"]
            epochs = round(reached / share.available, 4)
            figures = {"tokens_wanted": share.wanted, "tokens_reached": reached, "epochs": epochs}
            sources[name] = sources[name].model_copy(update=figures)
        return manifest.model_copy(update={"sources": sources})


def _candidates(corpus: Corpus, block: int, found: Survey) -> tuple[str, Ranks, Ints]:
    """Return a block's source, and the ranks and tokens of its train documents."""
    source = corpus.plan.key_of(block).source
    is_train = ~surveyed_validation(corpus, source, found)
    return source, draw(found.places[is_train], corpus.config.seed, "mix"), found.tokens[is_train]


def copies_wanted(corpus: Corpus, source: str, places: Ints, validation: Mask) -> Ints:
    """Return how often each document is to be written. `corpus` may be that of any later step."""
    share = corpus.of(Mix.name).load("shares", _Shares).by_source.get(source) if corpus.config.mixes else None
    if share is None:
        return np.ones(len(places), np.int64)
    is_sampled = below(draw(places, corpus.config.seed, "mix"), share.cutoff.rank)
    return np.where(validation, 1, share.whole_epochs + is_sampled)


def plan_shares(config: Config, available: Mapping[str, int]) -> dict[str, Share]:
    """Divide the budget by weight; without weights, by size. Without a budget, the scarcest source sets it."""
    sources = [source for source in config.sources if source.to_split != "validation"]
    for source in sources:
        if source.weight and not available[source.name]:
            raise RunError(f'Source "{source.name}" has no tokens left for the mix. Loosen its filters, or remove it.')
    weights = {source.name: source.weight or available[source.name] for source in sources if available[source.name]}
    fractions = {name: weight / sum(weights.values()) for name, weight in weights.items()}
    largest = min((available[name] / fraction for name, fraction in fractions.items()), default=0)
    budget = (config.mix.tokens if config.mix else None) or largest
    shares = {}
    for name, fraction in fractions.items():
        wanted = max(round(budget * fraction), 1)
        max_epochs = config.source(name).max_epochs or (config.mix.max_epochs if config.mix else 1)
        if wanted > available[name] * max_epochs * _TOLERANCE:
            raise RunError(
                f'Source "{name}" is too small: its share is {wanted:,} tokens, and it has {available[name]:,}. '
                f"Allow repeats with max_epochs: {-(-wanted // available[name])}, lower its weight, "
                f"or set mix.tokens to {int(largest):,} or less."
            )
        shares[name] = Share(wanted=min(wanted, int(available[name] * max_epochs)), available=available[name])
    return shares
