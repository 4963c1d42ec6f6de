"""Choosing the documents of a mix.

Each part (a source, or a value of `mix.by` within it) gives whole epochs, and then a seeded sample that completes its
share. An epoch includes the copies that `repeat` asks for.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_tok.arrays import Ints, Mask
from beam_tok.block import COPIES, PLACE, Block, Counts
from beam_tok.config import Config
from beam_tok.config.values import OTHERS
from beam_tok.corpus import survey
from beam_tok.corpus.operations import Reduce
from beam_tok.corpus.shares import (
    NO_WEIGHT,
    Share,
    by_value,
    check_number,
    name_of,
    names_in,
    parts_of,
    plan_shares,
    totals_by,
)
from beam_tok.corpus.split import PACKED, check_as_planned, surveyed_validation
from beam_tok.corpus.step import Corpus, EachSketch, Operations
from beam_tok.corpus.survey import COPIES_AT_ONCE, Bin, Survey, SurveyStep, Traits
from beam_tok.curation.step import Outcome
from beam_tok.errors import RunError
from beam_tok.output.manifest import Manifest, Stored
from beam_tok.seeded import RANKS, Ranks, draw

_BITS_BY_COLUMN = 8  # of each of the two histograms of a part
_EXAMPLES = 200  # of the values without a weight, for an error

ByPart = dict[str, Any]
_Copies = tuple[Ranks, Ints]  # their ranks and their tokens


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
    activity = "Counting tokens for the mix"
    sample_caveat = "is not applied here, since it needs each source's token count. For estimates, run beam-tok plan."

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
        config, bits = corpus.config, _BITS_BY_COLUMN if self.by else survey.BITS
        last_bins = "finer_bins" if self.by else "bins"

        def count(block: int, sketch: pa.Table) -> Iterator[_Counted]:
            found, histograms, taken = Survey.of(sketch), {}, {}
            for part, rows in _train_parts(corpus, block, found).items():
                is_free = found.traits.earlier[rows] == 0
                copies = _copies(found, rows[is_free], config.seed)
                histograms[part] = sum(survey.histogram(*each, bits) for each in copies)
                taken[part] = int(found.tokens[rows[~is_free]].sum())
            yield add_counts([_Counted(histograms, taken, _unweighted(config, found.traits.values))])

        def add_counts(counts: Iterable[_Counted]) -> _Counted:
            histograms, taken, unweighted = dict[str, Any](), Counter[str](), list[str]()
            for each in counts:
                histograms = _add_histograms([histograms, each.histograms])
                check_number(config, len(histograms))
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

        def with_bins(stored: str, block: int, found: Survey) -> Iterator[tuple[str, Bin, Iterator[_Copies]]]:
            """Yield each of a block's parts that needs a sample, with its bin and its copies."""
            shares = corpus.load(stored, _Shares).by_source
            for part, rows in _train_parts(corpus, block, found).items():
                if part in shares and (within := shares[part].bin):
                    yield part, within, _copies(found, rows[found.traits.earlier[rows] == 0], config.seed)

        def count_within(block: int, sketch: pa.Table) -> Iterator[ByPart]:
            yield _add_histograms(
                {part: survey.histogram(*each, bits, within)}
                for part, within, copies in with_bins("bins", block, Survey.of(sketch))
                for each in copies
            )

        def look_into(block: int, sketch: pa.Table) -> Iterator[ByPart]:
            yield _add_pairs(
                {part: survey.in_bin(*each, within)}
                for part, within, copies in with_bins(last_bins, block, Survey.of(sketch))
                for each in copies
            )

        def narrow(histograms: Iterable[ByPart]) -> None:
            total, shares = _add_histograms(histograms), corpus.load("bins", _Shares).by_source
            bins = {part: survey.find_bin(total[part], share.bin) for part, share in shares.items() if share.bin}
            corpus.save(last_bins, _updated(shares, "bin", bins))

        def settle(pairs: Iterable[ByPart]) -> None:
            total, shares = _add_pairs(pairs), corpus.load(last_bins, _Shares).by_source
            corpus.save("shares", _updated(shares, "cutoff", _cutoffs(config, shares, total)))

        finer: Operations = [
            EachSketch("CountWithinBins", count_within),
            Reduce("FindFinerBins", narrow, _add_histograms),
        ]
        return [
            EachSketch("CountTokens", count),
            Reduce("FindBins", divide, add_counts),
            *(finer if self.by else ()),
            EachSketch("LookIntoBins", look_into),
            Reduce("FindCutoffs", settle),  # combining would sort the earlier pairs again for each block
        ]

    def apply(self, block: Block, corpus: Corpus) -> Outcome:
        traits = Traits.of_block(block, corpus.config)
        copies = copies_wanted(corpus, block.key.source, block.values(PLACE), block.in_validation, traits)
        return Outcome(columns={COPIES: pa.array(copies)})

    def report(self, manifest: Manifest, counts: Counts, corpus: Corpus) -> Manifest:
        sources, shares = dict(manifest.sources), corpus.load("shares", _Shares).by_source
        for name, (available, wanted, chosen) in totals_by("source", shares).items():
            if corpus.plan.is_users_pipeline:
                plan = f'The mix planned {chosen:,} tokens of source "{name}"'
                check_as_planned(plan, chosen, counts[name, PACKED[0]])
            reached = counts[name, "train_tokens"]
            figures = {"tokens_wanted": wanted, "tokens_reached": reached, "epochs": round(reached / available, 4)}
            sources[name] = sources[name].model_copy(update=figures)
        return manifest.model_copy(update={"sources": sources, "mix": by_value(corpus.config, shares)})


def _add_histograms(by_part: Iterable[ByPart]) -> ByPart:
    return survey.merged(by_part, np.add)


def _add_pairs(by_part: Iterable[ByPart]) -> ByPart:
    """Join each part's pairs, and leave out the parts that have none."""
    arrays = defaultdict(list)
    for part, pairs in itertools.chain.from_iterable(each.items() for each in by_part):
        if len(pairs):
            arrays[part].append(pairs)
    return {part: survey.add_pairs(*own) for part, own in arrays.items()}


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
            source, _ = names_in(part)
            aim = share.bin._replace(wanted=share.bin.wanted + short[source])
            cutoffs[part] = survey.find_cutoff(pairs[part], aim, may_be_empty=is_by_size or share.whole_epochs > 0)
            short[source] = aim.below + aim.wanted - cutoffs[part].tokens
    return cutoffs


def _unweighted(config: Config, values: pa.Array | None) -> list[str]:
    if values is None or not (config.mix and config.mix.weights):
        return []
    examples = values.dictionary[:_EXAMPLES].to_pylist()
    return [value[:100] for value in examples if value and name_of(value, config.mix) in (OTHERS, NO_WEIGHT)]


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


def _copies(found: Survey, rows: Ints, seed: int) -> Iterator[_Copies]:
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
