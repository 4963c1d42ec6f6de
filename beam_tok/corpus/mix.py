"""Mixing the train split by weight.

The mix divides the documents into *parts*: the sources or, with `mix.by`, each value of a column within each source.
Each part gives whole epochs, and then a seeded sample that completes its share. An epoch includes the copies that
`repeat` asks for. A part's key is its source's name, followed by a space and its value's name if it has one.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_tok.arrays import Ints, Mask, grouped
from beam_tok.block import COPIES, PLACE, Block, Counts
from beam_tok.config import Config
from beam_tok.config.settings import MixConfig
from beam_tok.config.values import OTHERS, key_for
from beam_tok.corpus import survey
from beam_tok.corpus.operations import Reduce
from beam_tok.corpus.split import PACKED, check_as_planned, surveyed_validation
from beam_tok.corpus.step import Corpus, EachSketch, Operations
from beam_tok.corpus.survey import COPIES_AT_ONCE, Bin, Survey, SurveyStep, Traits
from beam_tok.curation.step import Outcome
from beam_tok.errors import RunError, listed, suggest
from beam_tok.output.manifest import Manifest, MixByColumn, MixedValue, Stored
from beam_tok.seeded import RANKS, Ranks, draw

MOST_PARTS = 10_000
NO_VALUE, NO_WEIGHT = "(no value)", "(no weight)"  # stand in for a value's name
_TOLERANCE = 1.001  # a part that falls this little short still gives its share
_BITS_BY_COLUMN = (8, 8)  # of its two histograms
_SMALL_MIX = 0.25  # of the tokens that it could take
_EXAMPLES = 200  # of the values without a weight, for an error

ByPart = dict[str, Any]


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


class _Shares(Stored):
    by_source: dict[str, Share]  # by the parts' keys


class _Counted(NamedTuple):
    """What the first pass finds in some blocks."""

    histograms: ByPart
    taken: ByPart  # the tokens that `mix.after` rules out
    unweighted: list[str]  # some of the values that have no weight


class Mix(SurveyStep):
    """Sets how many copies of each document are wanted. Those with none are dropped after tokenizing.

    The stored ids are then those of all documents, and so serve another mix too.
    """

    name = "mix"
    activity = "Surveying for the mix"
    sample_caveat = "is not applied, since it needs each source's token count. beam-tok plan estimates its epochs."

    by: str | None = None

    @property
    def counts_tokens(self) -> bool:
        return True

    @property
    def repeats(self) -> bool:
        return True

    @property
    def fields(self) -> list[tuple[str, str]]:
        return [(self.by, "string")] if self.by else []

    def decide(self, corpus: Corpus) -> Operations:
        config, (first_bits, *more_bits) = corpus.config, _BITS_BY_COLUMN if self.by else (survey.BITS,)

        def count(block: int, sketch: pa.Table) -> Iterator[_Counted]:
            found, histograms, taken = Survey.of(sketch), {}, {}
            for part, rows in _train_parts(corpus, block, found).items():
                is_free = found.traits.earlier[rows] == 0
                copies = _copies(found, rows[is_free], config.seed)
                histograms[part] = sum(survey.histogram(*each, first_bits) for each in copies)
                taken[part] = int(found.tokens[rows[~is_free]].sum())
            yield add_counts([_Counted(histograms, taken, _unweighted(config, found.traits.values))])

        def add_counts(counts: Iterable[_Counted]) -> _Counted:
            histograms, taken, unweighted = {}, Counter[str](), list[str]()
            for each in counts:
                histograms = survey.merged([histograms, each.histograms], np.add)
                _check_number(config, len(histograms))
                taken.update(each.taken)
                unweighted = sorted({*unweighted, *each.unweighted})[:_EXAMPLES]
            return _Counted(histograms, taken, unweighted)

        def divide(counts: Iterable[_Counted]) -> None:
            histograms, taken, unweighted = add_counts(counts)
            available = {part: int(np.sum(tokens)) for part, tokens in histograms.items()}
            shares, problems = plan_shares(config, available, taken, unweighted)
            if problems:
                raise RunError(problems[0])
            rests = {part: share.wanted % share.available for part, share in shares.items()}
            bins = {part: survey.find_bin(histograms[part], Bin.of_all(rest)) for part, rest in rests.items() if rest}
            corpus.save("bins", _updated(shares, "bin", bins))

        def in_bins(stored: str, bits: int | None, block: int, sketch: pa.Table) -> Iterator[ByPart]:
            """Yield a finer histogram of each part's bin or, without `bits`, the ranks that are in it."""
            found, shares, inside = Survey.of(sketch), corpus.load(stored, _Shares).by_source, {}
            for part, rows in _train_parts(corpus, block, found).items():
                if part in shares and (within := shares[part].bin):
                    copies = _copies(found, rows[found.traits.earlier[rows] == 0], config.seed)
                    if bits:
                        inside[part] = sum(survey.histogram(*each, bits, within) for each in copies)
                    elif pairs := [survey.in_bin(*each, within) for each in copies]:
                        inside[part] = survey.add_pairs(*pairs)
            yield inside

        def narrow(histograms: Iterable[ByPart]) -> None:
            total, shares = survey.merged(histograms, np.add), corpus.load("bins", _Shares).by_source
            bins = {part: survey.find_bin(total[part], share.bin) for part, share in shares.items() if share.bin}
            corpus.save(last_bins, _updated(shares, "bin", bins))

        def settle(pairs: Iterable[ByPart]) -> None:
            total, shares = survey.merged(pairs, survey.add_pairs), corpus.load(last_bins, _Shares).by_source
            corpus.save("shares", _updated(shares, "cutoff", _cutoffs(config, shares, total)))

        last_bins = "finer_bins" if more_bits else "bins"
        operations: list[EachSketch | Reduce] = [
            EachSketch("CountTokens", count),
            Reduce("FindBins", divide, add_counts),
        ]
        for bits in more_bits:
            operations += [
                EachSketch("CountWithinBins", partial(in_bins, "bins", bits)),
                Reduce("FindFinerBins", narrow, partial(survey.merged, add=np.add)),
            ]
        return [
            *operations,
            EachSketch("LookIntoBins", partial(in_bins, last_bins, None)),
            Reduce("FindCutoffs", settle, partial(survey.merged, add=survey.add_pairs)),
        ]

    def apply(self, block: Block, corpus: Corpus) -> Outcome:
        traits = Traits.of_block(block, corpus.config)
        copies = copies_wanted(corpus, block.key.source, block.values(PLACE), block.in_validation, traits)
        return Outcome(columns={COPIES: pa.array(copies)})

    def report(self, manifest: Manifest, counts: Counts, corpus: Corpus) -> Manifest:
        sources, shares = dict(manifest.sources), corpus.load("shares", _Shares).by_source
        for name, (available, wanted, chosen) in _totals(shares, 0).items():
            if corpus.plan.is_users_pipeline:
                check_as_planned(
                    f'The mix planned {chosen:,} tokens of source "{name}"', chosen, counts[name, PACKED[0]]
                )
            reached = counts[name, "train_tokens"]
            figures = {"tokens_wanted": wanted, "tokens_reached": reached, "epochs": round(reached / available, 4)}
            sources[name] = sources[name].model_copy(update=figures)
        return manifest.model_copy(update={"sources": sources, "mix": by_value(corpus.config, shares)})


def _updated(shares: Mapping[str, Share], field: str, values: ByPart) -> _Shares:
    changed = {part: shares[part].model_copy(update={field: value}) for part, value in values.items()}
    return _Shares(by_source={**shares, **changed})


def _cutoffs(config: Config, shares: Mapping[str, Share], pairs: ByPart) -> dict[str, survey.Cutoff]:
    """Find each part's cutoff within its bin. A source, and a value that has a weight, gives at least one document.

    A part makes up for what the source's earlier parts were rounded by, so that many small ones still add up.
    """
    cutoffs, short = {}, Counter[str]()
    is_by_size = bool(config.mix and config.mix.by and not config.mix.weights)
    for part, share in shares.items():
        if share.bin:
            source, _ = _names(part)
            aim = share.bin._replace(wanted=share.bin.wanted + short[source])
            cutoffs[part] = survey.find_cutoff(pairs[part], aim, may_be_empty=is_by_size or share.whole_epochs > 0)
            short[source] = aim.below + aim.wanted - cutoffs[part].tokens
    return cutoffs


def _totals(shares: Mapping[str, Share], place: int) -> dict[str, tuple[int, int, int]]:
    """Add up the tokens that are available, wanted and chosen, by source (`place` 0) or by value (`place` 1)."""
    totals: dict[str, Ints] = defaultdict(lambda: np.zeros(3, np.int64))
    for part, share in shares.items():
        totals[_names(part)[place]] += [share.available, share.wanted, share.chosen]
    return {name: tuple(own.tolist()) for name, own in totals.items()}


def by_value(config: Config, shares: Mapping[str, Share]) -> MixByColumn | None:
    """Return the figures of each value of `mix.by` over all sources, with the most wanted first."""
    values = {
        name: MixedValue(
            tokens_available=available, tokens_wanted=wanted, tokens_reached=chosen, epochs=round(chosen / available, 4)
        )
        for name, (available, wanted, chosen) in sorted(_totals(shares, 1).items(), key=lambda x: (-x[1][1], x[0]))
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


def _names(part: str) -> tuple[str, str]:
    """Return the names of a part's source and of its value, which is empty without `mix.by`."""
    source, _, value = part.partition(" ")
    return source, value


def parts_of(config: Config, source: str, values: pa.Array | None, chosen: Mask) -> dict[str, Ints]:
    """Return the rows of the chosen documents, by the keys of their parts."""
    rows = np.flatnonzero(chosen)
    if values is None or config.mix is None:
        return {source: rows}
    names = [*(_name_of(value, config.mix) for value in values.dictionary.to_pylist()), _name_of(None, config.mix)]
    distinct = pa.array(names).dictionary_encode()
    _check_number(config, len(distinct.dictionary) - 1)
    numbers = distinct.indices.to_numpy()[values.indices.fill_null(-1).to_numpy()[rows]]
    return {f"{source} {distinct.dictionary[number]}": rows[own] for number, own in grouped(numbers)}


def _name_of(value: str | None, mix: MixConfig) -> str:
    """Return the name under which a value is mixed: the key of its weight if there are weights, or else the value."""
    if not mix.weights:
        return value or NO_VALUE
    return key_for(value, mix.weights, mix.by or "") or (
        OTHERS if OTHERS in mix.weights else NO_WEIGHT if value else NO_VALUE
    )


def _unweighted(config: Config, values: pa.Array | None) -> list[str]:
    if values is None or not (config.mix and config.mix.weights):
        return []
    examples = values.dictionary[:_EXAMPLES].to_pylist()
    return [value[:100] for value in examples if value and _name_of(value, config.mix) in (OTHERS, NO_WEIGHT)]


def _check_number(config: Config, parts: int) -> None:
    if parts > MOST_PARTS and config.mixes_by:
        raise RunError(
            f'The column "{config.mixes_by}" has over {MOST_PARTS:,} values, counting each once for each source, and a '
            f'mix takes no more. Mix by another column, or name some in mix.weights, with "{OTHERS}" for all others.'
        )


def _train_parts(corpus: Corpus, block: int, found: Survey) -> dict[str, Ints]:
    source = corpus.plan.key_of(block).source
    return parts_of(corpus.config, source, found.traits.values, ~surveyed_validation(corpus, source, found))


def _first_ranks(places: Ints, repeats: Ints, seed: int) -> tuple[Ranks, Ranks]:
    """Return the rank of each document's first copy, and the distance from one copy's rank to the next.

    The copies are spread evenly over all ranks, so a sample of a tenth takes a tenth of each document's copies, and not
    all copies of every tenth document.
    """
    divisors = repeats.astype(np.uint64)
    return draw(places, seed, "mix") // divisors, np.uint64(RANKS - 1) // divisors


def _copies(found: Survey, rows: Ints, seed: int) -> Iterator[tuple[Ranks, Ints]]:
    """Yield the ranks and the tokens of these documents' copies in one epoch, a limited number at a time."""
    repeats, tokens = found.traits.repeats[rows], found.tokens[rows]
    firsts, distances = _first_ranks(found.places[rows], repeats, seed)
    for own, numbers in survey.each_copy(repeats, COPIES_AT_ONCE):
        yield firsts[own] + numbers.astype(np.uint64) * distances[own], tokens[own]


def copies_wanted(corpus: Corpus, source: str, places: Ints, validation: Mask, traits: Traits) -> Ints:
    """Return how often each document is to be written. `corpus` may be that of any later step."""
    config, copies = corpus.config, traits.repeats.copy()
    shares = corpus.of(Mix.name).load("shares", _Shares).by_source if config.mixes else {}
    for part, rows in parts_of(config, source, traits.values, ~validation).items():
        if share := shares.get(part):
            repeats = traits.repeats[rows]
            copies[rows] = share.whole_epochs * repeats
            if share.cutoff.rank:
                firsts, distances = _first_ranks(places[rows], repeats, config.seed)
                last = np.uint64(share.cutoff.rank - 1)
                further = np.minimum((last - firsts) // distances, repeats.astype(np.uint64) - np.uint64(1))
                copies[rows] += np.where(firsts <= last, further.astype(np.int64) + 1, 0)
    return np.where(validation, 1, np.where(traits.earlier, 0, copies))


def plan_shares(
    config: Config, available: Mapping[str, int], taken: Mapping[str, int], unweighted: Iterable[str] = ()
) -> tuple[dict[str, Share], list[str]]:
    """Divide the budget among the parts that have tokens. Without a budget, the scarcest part sets it.

    Also return the problems, any of which stops a run. `taken` has the tokens that `mix.after` rules out, and
    `unweighted` some values without a weight; both serve only to explain those.
    """
    mix, order = (
        config.mix or MixConfig(),
        [source.name for source in config.sources if source.to_split != "validation"],
    )
    parts = sorted(
        (p for p in available if available[p] and _names(p)[0] in order), key=lambda p: (order.index(_names(p)[0]), p)
    )
    sizes = {part: available[part] for part in parts}
    fractions = _fractions(config, sizes)
    largest = min((sizes[part] / fraction for part, fraction in fractions.items() if fraction), default=0)
    shares, too_small = {}, []
    for part, fraction in fractions.items():
        wanted = max(round((mix.tokens or largest) * fraction), 1) if fraction else 0
        max_epochs = config.source(_names(part)[0]).max_epochs or mix.max_epochs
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
        pools[_names(part)[0] if has_weights else ""][part] = size
    weights = {name: (config.source(name).weight or 0) if name else 1 for name in pools}
    fractions = {}
    for name, pool in pools.items():
        by_name = Counter[str]()
        for part, size in pool.items():
            by_name[_names(part)[1]] += size
        if mix.weights and not (name and set(by_name) == {NO_VALUE}):
            own = {value: mix.weights.get(value, 0) for value in by_name}
        else:
            own = {value: size ** (1 if mix.alpha is None else mix.alpha) for value, size in by_name.items()}
        share, total = weights[name] / sum(weights.values()), sum(own.values()) or 1
        for part, size in pool.items():
            value = _names(part)[1]
            fractions[part] = share * (own[value] / total) * (size / by_name[value])
    return fractions


def _empty_shares(
    config: Config, shares: Mapping[str, Share], taken: Mapping[str, int], unweighted: list[str]
) -> Iterator[str]:
    """Yield an error for each source and value that has a weight but gives nothing, and for a mix that is empty."""
    mix = config.mix or MixConfig()
    by_source, values = _totals(shares, 0), _totals(shares, 1)
    for value in (value for value, weight in mix.weights.items() if weight and value not in values):
        if lost := sum(tokens for part, tokens in taken.items() if _names(part)[1] == value):
            yield f'No tokens are left of {mix.by} "{value}": mix.after rules out all {lost:,}. Remove its weight.'
        elif value != OTHERS:
            others = f" The values without a weight include {listed(unweighted)}." if unweighted else ""
            yield (
                f'mix.weights has "{value}", but no document for training has that in its column "{mix.by}".'
                f"{suggest(value, unweighted)}{others} Correct that weight or remove it, or loosen the filters."
            )
    for name in (source.name for source in config.sources if source.weight):
        lost = sum(tokens for part, tokens in taken.items() if _names(part)[0] == name)
        if name not in by_source:
            advice = f"mix.after rules out all {lost:,}. Remove it" if lost else "Loosen its filters, or remove it"
            yield f'Source "{name}" has no tokens left for the mix{":" if lost else "."} {advice}.'
        elif mix.weights and not by_source[name][1]:
            yield (
                f'Source "{name}" has a weight, but no {mix.by} that has one in mix.weights. Add a weight for one of '
                f'its values, or "{OTHERS}" for all others; or remove the source.'
            )
    if (lost := sum(taken.values())) and not shares:
        yield f"No tokens are left for the mix: mix.after rules out all {lost:,}. Add input, or name fewer outputs."
    if mix.weights and shares and not any(share.wanted for share in shares.values()):
        yield f"No document for training has a {mix.by} with a weight above 0. Raise one in mix.weights."


def _too_small(config: Config, part: str, shares: Mapping[str, Share], taken: Mapping[str, int], largest: int) -> str:
    mix, (source, value), share = config.mix or MixConfig(), _names(part), shares[part]
    what = f'The {mix.by} "{value}" of source "{source}"' if value else f'Source "{source}"'
    left = f" left, since mix.after rules out {taken[part]:,}" if taken.get(part) else ""
    other = "lower its weight"
    if value and not mix.weights:
        other = f"raise mix.alpha, filter out the rare values of {mix.by}"
    return (
        f"{what} is too small: its share is {share.wanted:,} tokens, and it has {share.available:,}{left}. "
        f"Allow repeats with max_epochs: {-(-share.wanted // share.available)}, {other}, "
        f"or set mix.tokens to {largest:,} or less."
    )
