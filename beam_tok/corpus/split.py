"""Choosing the documents of the validation split: a share of the texts, or a number of tokens."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from beam_tok.arrays import Ints, Mask
from beam_tok.block import COPIES, VALIDATION, Block, Counts
from beam_tok.config import Config
from beam_tok.corpus import survey
from beam_tok.corpus.operations import Reduce
from beam_tok.corpus.step import Corpus, EachSketch, Operations
from beam_tok.corpus.survey import Survey, SurveyStep, Traits
from beam_tok.curation.step import Outcome
from beam_tok.errors import RunError
from beam_tok.output.manifest import Manifest, Stored
from beam_tok.seeded import Ranks, below, cutoff_for, draw

PACKED = ("train_tokens_packed", "validation_tokens_packed")  # counts of the tokens that reach a user's Pack
AS_A_STEP = (
    "Name your step under curate in the config, where every pass sees it; there it returns False to drop a document, "
    'and {"text": ...} to change one.'
)
_TOLERANCE = 0.005  # of the tokens that were planned


class _Narrowed(Stored):
    bin: survey.Bin
    fixed: int  # tokens that are in validation whatever the cutoff


class _Decision(Stored):
    cutoff: int
    tokens: int


class Split(SurveyStep):
    """Every list has this step, since it also gives each document the columns that packing needs."""

    name = "validation"
    activity = "Choosing the validation split"

    tokens: int | None = None

    @property
    def title(self) -> str:
        return "validation.tokens" if self.tokens else self.name

    @property
    def needs_pass(self) -> bool:
        return self.tokens is not None

    @property
    def counts_tokens(self) -> bool:
        return self.tokens is not None

    def decide(self, corpus: Corpus) -> Operations:
        def count(block: int, sketch: pa.Table) -> Iterator[dict[str, Any]]:
            ranks, tokens, fixed = _candidates(corpus, block, Survey.of(sketch))
            yield {"open": survey.histogram(ranks, tokens), "fixed": fixed}

        def add_counts(parts: Iterable[dict[str, Any]]) -> dict[str, Any]:
            return survey.merged(parts, np.add)

        def narrow(parts: Iterable[dict[str, Any]]) -> None:
            total, wanted = add_counts(parts), self.tokens or 0
            if wanted >= (available := int(total["open"].sum())):
                raise RunError(
                    f"validation.tokens is {wanted:,}, but the corpus has only {available:,} to draw on. Lower it."
                )
            found = survey.find_bin(total["open"], survey.Bin.of_all(wanted))
            corpus.save("bin", _Narrowed(bin=found, fixed=int(total["fixed"])))

        def in_bin(block: int, sketch: pa.Table) -> Iterator[Any]:
            ranks, tokens, _ = _candidates(corpus, block, Survey.of(sketch))
            yield survey.in_bin(ranks, tokens, corpus.load("bin", _Narrowed).bin)

        def settle(parts: Iterable[Any]) -> None:
            narrowed = corpus.load("bin", _Narrowed)
            cutoff = survey.find_cutoff(survey.add_pairs(*parts), narrowed.bin, may_be_empty=False)
            corpus.save("cutoff", _Decision(cutoff=cutoff.rank, tokens=cutoff.tokens + narrowed.fixed))

        return [
            EachSketch("CountTokens", count),
            Reduce("FindBin", narrow, add_counts),
            EachSketch("LookIntoBin", in_bin),
            Reduce("FindCutoff", settle),  # combining would sort the earlier pairs again for each block
        ]

    def apply(self, block: Block, corpus: Corpus) -> Outcome:
        cutoff = validation_cutoff(corpus)
        hashes = survey.split_hashes(block, corpus) if cutoff else np.zeros(len(block), np.uint64)
        chosen = in_validation(corpus.config, block.key.source, hashes, block.in_validation, cutoff)
        traits = Traits.of(block.table)
        chosen = chosen & ~traits.was_trained_on
        return Outcome(columns={VALIDATION: pa.array(chosen), COPIES: pa.array(np.where(chosen, 1, traits.repeats))})

    def report(self, manifest: Manifest, counts: Counts, corpus: Corpus) -> Manifest:
        if self.tokens and corpus.plan.is_users_pipeline:
            planned = corpus.load("cutoff", _Decision).tokens
            reached = sum(counts[source, PACKED[1]] for source in corpus.plan.sources)
            check_as_planned(f"The validation split was to have {planned:,} tokens", planned, reached)
        return manifest


def check_as_planned(plan: str, planned: int, reached: int) -> None:
    """Raise an error if the steps of a user's own pipeline have changed the tokens that a decision counted on."""
    if abs(reached - planned) > _TOLERANCE * planned:
        raise RunError(f"{plan}, but after your steps there are {reached:,}, so there is no manifest. {AS_A_STEP}")


def _candidates(corpus: Corpus, block: int, found: Survey) -> tuple[Ranks, Ints, int]:
    """Return the ranks and tokens of the documents that the cutoff decides on, and the tokens that are in anyway."""
    source, is_unseen = corpus.plan.key_of(block).source, ~found.traits.was_trained_on
    is_fixed = is_unseen & in_validation(corpus.config, source, found.hashes, found.was_validation, 0)
    is_open = is_unseen & ~is_fixed & (corpus.config.source(source).to_split is None)
    ranks = draw(found.hashes[is_open], corpus.config.seed, "validation")
    return ranks, found.tokens[is_open], int(found.tokens[is_fixed].sum())


def validation_cutoff(corpus: Corpus) -> int:
    """Return the rank below which a document is in validation. `corpus` may be that of any later step."""
    if corpus.config.validation.tokens and corpus.config.tokenizes:
        return corpus.of(Split.name).load("cutoff", _Decision).cutoff
    return cutoff_for(corpus.config.validation.fraction or 0)


def in_validation(config: Config, source: str, hashes: Ranks, was_there: Mask, cutoff: int) -> Mask:
    """Mark the validation documents. `was_there` marks stored ones that come from a validation split."""
    if side := config.source(source).to_split:
        return np.full(len(was_there), side == "validation")
    return was_there | below(draw(hashes, config.seed, "validation"), cutoff) if cutoff else was_there


def surveyed_validation(corpus: Corpus, source: str, found: Survey) -> Mask:
    chosen = in_validation(corpus.config, source, found.hashes, found.was_validation, validation_cutoff(corpus))
    return chosen & ~found.traits.was_trained_on
