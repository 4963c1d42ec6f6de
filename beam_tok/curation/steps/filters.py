"""Two simple filters: a seeded sample of a source, and limits on the length of a text."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.block import NOT_SAMPLED, PLACE, TOO_LONG, TOO_SHORT
from beam_tok.curation.step import Finding, Judge, Outcome, Step
from beam_tok.errors import beside_limit
from beam_tok.seeded import below, cutoff_for, draw


class Sample(Step):
    """Keeps a seeded random share of a source's documents."""

    name = "sample"
    needs_text = False

    share: float
    seed: int

    @property
    def random_share(self) -> float:
        return self.share

    def load(self, files: Mapping[str, str]) -> Judge:
        cutoff = cutoff_for(self.share)
        return lambda documents: Outcome(
            {NOT_SAMPLED: ~below(draw(documents[PLACE].to_numpy(), self.seed, "sample"), cutoff)}
        )


class Length(Step):
    """Drops the documents whose length in characters is outside the limits."""

    name = "filter.length"
    may_repeat = True

    min_chars: int = 0
    max_chars: int | None = None

    @property
    def title(self) -> str:
        """The names of the limits that are set, so that a message names what the user wrote."""
        return "filter." + "+".join(key for key in ("min_chars", "max_chars") if getattr(self, key))

    def load(self, files: Mapping[str, str]) -> Judge:
        def judge(documents: pa.Table) -> Outcome:
            lengths = pc.utf8_length(documents["text"]).to_numpy()

            def explain(reason: str, row: int) -> Finding:
                setting = "min_chars" if reason == TOO_SHORT else "max_chars"
                return Finding(beside_limit(lengths[row], setting, getattr(self, setting)))

            drops = {TOO_SHORT: lengths < self.min_chars, TOO_LONG: lengths > (self.max_chars or np.inf)}
            return Outcome(drops, explain=explain)

        return judge
