"""What the passes over the corpus decided, and what that means for each document."""

from collections.abc import Mapping

import numpy as np
from pydantic import Field

from beam_tok.blocks import Ints, Mask
from beam_tok.config import Config, SourceConfig
from beam_tok.corpus.cutoffs import Narrowed
from beam_tok.draws import Ranks, below, cutoff_for, draw
from beam_tok.errors import RunError
from beam_tok.shards.manifest import Copies, Stored

_TOLERANCE = 1.001  # a source that falls this little short still gives its share


class Share(Stored):
    """A source's part in the mix: whole epochs, and then the documents whose rank is below the cutoff."""

    wanted: int
    available: int
    cutoff: int = 0

    @property
    def whole_epochs(self) -> int:
        return self.wanted // self.available


class Group(Stored):
    """Consecutive buckets that share a split and, unless shuffled, a source. A bucket becomes a shard."""

    name: str
    validation: bool
    first: int
    buckets: int
    size: int  # bytes of text
    starts: dict[str, int] = Field(default_factory=dict)  # where each block's text starts, when order is kept


class Decision(Stored):
    units: int = 0  # of the plan that it was made for
    blocks: int = 0  # that have a verdict
    copies: Copies | None = None
    validation_cutoff: int = 0
    shares: dict[str, Share] = Field(default_factory=dict)
    groups: list[Group] = Field(default_factory=list)
    planned_tokens: dict[str, int] = Field(default_factory=dict)  # by source in a mix; under "", for validation
    narrowed: dict[str, Narrowed] = Field(default_factory=dict)  # between the two passes that find a cutoff

    @property
    def buckets(self) -> int:
        return sum(group.buckets for group in self.groups)


def validation_ranks(hashes: Ranks, seed: int) -> Ranks:
    return draw(hashes[:, 0], seed, "validation")


def mix_ranks(places: Ints, seed: int) -> Ranks:
    return draw(places, seed, "mix")


def validation_cutoff(config: Config, decision: Decision) -> int:
    return cutoff_for(config.validation.fraction) if config.validation.fraction else decision.validation_cutoff


def in_validation(hashes: Ranks, was_there: Mask, source: SourceConfig, seed: int, cutoff: int) -> Mask:
    """`was_there` marks stored documents that come from a validation split."""
    if source.to_split:
        return np.full(len(was_there), source.to_split == "validation")
    return was_there | below(validation_ranks(hashes, seed), cutoff) if cutoff else was_there


def copies_wanted(places: Ints, validation: Mask, share: Share | None, seed: int) -> Ints:
    if share is None:
        return np.ones(len(places), np.int64)
    return np.where(validation, 1, share.whole_epochs + below(mix_ranks(places, seed), share.cutoff))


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
