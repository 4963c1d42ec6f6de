"""Dividing a mix's tokens among its parts, and explaining why that can't be done. `mix.py` then picks the documents.

A *part* is a source or, with `mix.by`, one value of that column within a source. Its key is the source's name, followed
by a space and the value's name if it has one.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from beam_tok.arrays import Ints, Mask, grouped
from beam_tok.config import Config
from beam_tok.config.settings import MixConfig
from beam_tok.config.values import OTHERS, key_for
from beam_tok.corpus import survey
from beam_tok.corpus.survey import Bin
from beam_tok.errors import RunError, listed, suggest
from beam_tok.output.manifest import Manifest, MixByColumn, MixedValue, Stored

MOST_PARTS = 10_000
NO_VALUE, NO_WEIGHT = "(no value)", "(no weight)"  # stand in for a value's name
_TOLERANCE = 1.001  # a part that falls this little short still gives its share
_MOST_EPOCHS = 10_000  # that the config takes
_SMALL_MIX = 0.25  # of the tokens that it could take


class Share(Stored):
    """What a part gives to the mix: whole epochs, and then the copies whose rank is below the cutoff."""

    wanted: int
    available: int
    bin: Bin | None = None  # None if whole epochs give all that is wanted
    cutoff: survey.Cutoff = survey.Cutoff(0, 0)

    @property
    def whole_epochs(self) -> int:
        return self.wanted // self.available

    @property
    def chosen(self) -> int:
        return self.whole_epochs * self.available + self.cutoff.tokens


class Names(NamedTuple):
    source: str
    value: str  # empty without `mix.by`


def names_in(part: str) -> Names:
    source, _, value = part.partition(" ")
    return Names(source, value)


def parts_of(config: Config, source: str, values: pa.Array | None, chosen: Mask) -> dict[str, Ints]:
    """Return the rows of the chosen documents, by the keys of their parts."""
    rows = np.flatnonzero(chosen)
    if values is None or config.mix is None:
        return {source: rows}
    names = [*(name_of(value, config.mix) for value in values.dictionary.to_pylist()), name_of(None, config.mix)]
    distinct = pa.array(names).dictionary_encode()
    check_number(config, len(distinct.dictionary) - 1)
    numbers = distinct.indices.to_numpy()[values.indices.fill_null(-1).to_numpy()[rows]]
    return {f"{source} {distinct.dictionary[number]}": rows[own] for number, own in grouped(numbers)}


def name_of(value: str | None, mix: MixConfig) -> str:
    """Return the name under which a value is mixed: the key of its weight if there are weights, or else the value."""
    if not mix.weights:
        return value or NO_VALUE
    if key := key_for(value, mix.weights, mix.by or ""):
        return key
    return OTHERS if OTHERS in mix.weights else NO_WEIGHT if value else NO_VALUE


def check_number(config: Config, parts: int) -> None:
    if parts > MOST_PARTS and config.mixes_by:
        raise RunError(
            f'The column "{config.mixes_by}" has over {MOST_PARTS:,} values, counting each once for each source, and a '
            f'mix takes no more. Mix by another column, or name some in mix.weights, with "{OTHERS}" for all others.'
        )


def plan_shares(
    config: Config, available: Mapping[str, int], taken: Mapping[str, int], unweighted: Iterable[str] = ()
) -> tuple[dict[str, Share], list[str]]:
    """Divide the budget among the parts that have tokens. Without a budget, the scarcest part sets it.

    Also return the problems, any of which stops a run. `taken` has the tokens that `mix.after` rules out, and
    `unweighted` some values without a weight; both serve only to explain those.
    """
    mix = config.mix or MixConfig()
    order = {source.name: n for n, source in enumerate(config.sources) if source.to_split != "validation"}
    parts = [part for part, tokens in available.items() if tokens and names_in(part).source in order]
    sizes = {part: available[part] for part in sorted(parts, key=lambda part: (order[names_in(part).source], part))}
    fractions = _fractions(config, sizes)
    largest = min((sizes[part] / fraction for part, fraction in fractions.items() if fraction), default=0)
    shares, too_small = {}, []
    for part, fraction in fractions.items():
        wanted = max(round((mix.tokens or largest) * fraction), 1) if fraction else 0
        max_epochs = config.source(names_in(part).source).max_epochs or mix.max_epochs
        if wanted > sizes[part] * max_epochs * _TOLERANCE:
            too_small.append(part)
        else:
            wanted = min(wanted, int(sizes[part] * max_epochs))
        shares[part] = Share(wanted=wanted, available=sizes[part])
    problems = list(_empty_shares(config, shares, taken, list(unweighted)))
    if too_small:
        scarcest = max(too_small, key=lambda part: shares[part].wanted / sizes[part])
        problems.append(_too_small(config, scarcest, shares, taken, int(largest)))
    return shares, problems


def estimate_shares(config: Config, tokens: Mapping[str, int]) -> tuple[dict[str, Share], list[str]]:
    """Plan the shares from an estimate of each part's tokens, validation included. Also return warnings."""
    total = max(sum(tokens.values()), 1)
    train_share = 1 - (config.validation.fraction or min((config.validation.tokens or 0) / total, 0.5))
    available = {part: max(round(number * train_share), 1) for part, number in tokens.items()}
    shares, problems = plan_shares(config, available, {})
    for part, share in shares.items():  # as if documents met each share exactly
        shares[part] = share.model_copy(update={"cutoff": survey.Cutoff(0, share.wanted % share.available)})
    return shares, [f"By this estimate, the run would stop. {problem}" for problem in problems]


def _fractions(config: Config, sizes: Mapping[str, int]) -> dict[str, float]:
    """Return each part's fraction of the mix. Sources with weights get theirs first, and divide it by value.

    Where sources have no weights, a value's share is divided among them by their sizes.
    """
    mix, has_weights = config.mix or MixConfig(), any(source.weight for source in config.sources)
    pools: dict[str, dict[str, int]] = defaultdict(dict)
    for part, size in sizes.items():
        pools[names_in(part).source if has_weights else ""][part] = size
    weights = {name: (config.source(name).weight or 0) if name else 1 for name in pools}
    fractions = {}
    for name, pool in pools.items():
        by_name = Counter[str]()
        for part, size in pool.items():
            by_name[names_in(part).value] += size
        if mix.weights and not (name and set(by_name) == {NO_VALUE}):
            own = {value: mix.weights.get(value, 0) for value in by_name}
        else:
            own = {value: size ** (1 if mix.alpha is None else mix.alpha) for value, size in by_name.items()}
        share, total = weights[name] / sum(weights.values()), sum(own.values()) or 1
        for part, size in pool.items():
            value = names_in(part).value
            fractions[part] = share * (own[value] / total) * (size / by_name[value])
    return fractions


def _empty_shares(
    config: Config, shares: Mapping[str, Share], taken: Mapping[str, int], unweighted: list[str]
) -> Iterator[str]:
    """Yield an error for each source and value that has a weight but gives nothing, and for a mix that is empty."""
    mix = config.mix or MixConfig()
    by_source, values = totals_by("source", shares), totals_by("value", shares)
    for value in (value for value, weight in mix.weights.items() if weight and value not in values):
        if lost := sum(tokens for part, tokens in taken.items() if names_in(part).value == value):
            yield f'No tokens are left of {mix.by} "{value}": mix.after rules out all {lost:,}. Remove its weight.'
        elif value != OTHERS:
            others = f" The values without a weight include {listed(unweighted)}." if unweighted else ""
            yield (
                f'mix.weights has "{value}", but no document for training has that in its column "{mix.by}".'
                f"{suggest(value, unweighted)}{others} Correct that weight or remove it, or loosen the filters."
            )
    for name in (source.name for source in config.sources if source.weight):
        lost = sum(tokens for part, tokens in taken.items() if names_in(part).source == name)
        if name not in by_source:
            advice = f"mix.after rules out all {lost:,}. Remove it" if lost else "Loosen its filters, or remove it"
            yield f'Source "{name}" has no tokens left for the mix{":" if lost else "."} {advice}.'
        elif mix.weights and not by_source[name].wanted:
            yield (
                f'Source "{name}" has a weight, but no {mix.by} that has one in mix.weights. Add a weight for one of '
                f'its values, or "{OTHERS}" for all others; or remove the source.'
            )
    if (lost := sum(taken.values())) and not shares:
        yield f"No tokens are left for the mix: mix.after rules out all {lost:,}. Add input, or name fewer outputs."
    if mix.weights and shares and not any(share.wanted for share in shares.values()):
        yield f"No document for training has a {mix.by} with a weight above 0. Raise one in mix.weights."


def _too_small(config: Config, part: str, shares: Mapping[str, Share], taken: Mapping[str, int], largest: int) -> str:
    mix, (source, value), share = config.mix or MixConfig(), names_in(part), shares[part]
    what = f'The {mix.by} "{value}" of source "{source}"' if value else f'Source "{source}"'
    left = f" left, since mix.after rules out {taken[part]:,}" if taken.get(part) else ""
    epochs = -(-share.wanted // share.available)
    fixes = [f"allow repeats with max_epochs: {epochs}"] if epochs <= _MOST_EPOCHS else []
    fixes += ["filter out the rare values", "raise mix.alpha"] if value and not mix.weights else ["lower its weight"]
    return (
        f"{what} is too small: its share is {share.wanted:,} tokens, and it has {share.available:,}{left}. "
        f"{', '.join(fixes).capitalize()}, or set mix.tokens to {largest:,} or less."
    )


class Total(NamedTuple):
    available: int = 0
    wanted: int = 0
    chosen: int = 0


def totals_by(kind: Literal["source", "value"], shares: Mapping[str, Share]) -> dict[str, Total]:
    """Add up the parts' tokens for each source, or for each value."""
    totals: dict[str, Total] = {}
    for part, share in shares.items():
        name = getattr(names_in(part), kind)
        available, wanted, chosen = totals.get(name, Total())
        totals[name] = Total(available + share.available, wanted + share.wanted, chosen + share.chosen)
    return totals


def by_value(config: Config, shares: Mapping[str, Share]) -> MixByColumn | None:
    """Return the figures of each value of `mix.by` over all sources, with the most wanted first."""
    totals = sorted(totals_by("value", shares).items(), key=lambda item: (-item[1].wanted, item[0]))
    values = {
        name: MixedValue(
            tokens_available=available, tokens_wanted=wanted, tokens_reached=chosen, epochs=round(chosen / available, 4)
        )
        for name, (available, wanted, chosen) in totals
    }
    return MixByColumn(by=config.mixes_by, values=values) if config.mixes_by else None


def mix_warnings(manifest: Manifest) -> Iterator[str]:
    """Yield a warning if a rare value has made a mix small, since nothing in the config shows that it would."""
    if manifest.mix is None or manifest.config["mix"].get("tokens"):
        return
    values = {name: value for name, value in manifest.mix.values.items() if value.tokens_wanted}
    taken = sum(value.tokens_reached for value in values.values())
    available = sum(value.tokens_available for value in values.values())
    if taken < _SMALL_MIX * available:
        scarcest = max(values, key=lambda name: values[name].tokens_wanted / values[name].tokens_available)
        yield (
            f"The mix takes only {taken:,} of {available:,} tokens, so as not to repeat the {manifest.mix.by} "
            f'"{scarcest}". For more, filter out the rare values, or set mix.tokens and mix.max_epochs.'
        )
