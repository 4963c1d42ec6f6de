"""The `fasttext` step, which scores documents with a user's fastText model."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Self

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from beam_tok.config.declarations import IS_PATH
from beam_tok.config.values import Length, Share, Text, Texts
from beam_tok.curation.columns import texts_of
from beam_tok.curation.fasttext_model import LIBRARIES, PREFIX, Classifier, read_model
from beam_tok.curation.step import Finding, Judge, Launch, Outcome, Packed, Step
from beam_tok.errors import ConfigError, beside_limit, listed, suggest


class FastText(Step):
    """Scores documents with a fastText classifier, and drops by the score or keeps it as a column."""

    name = "fasttext"
    libraries = LIBRARIES
    trial_settings: ClassVar[Mapping[str, object]] = {"model": "trial.bin", "label": "en", "min": 0}

    model: Annotated[Text, IS_PATH]
    """A supervised `.bin` or `.ftz` model: a path, a URL or a Hub name.

    A Hub name stands for that repository's `model.bin`. A model may have n-grams of up to 64 characters or words.
    """
    label: Annotated[Texts, Field(min_length=1)]
    """The label to score. The scores of several labels are added.

    The prefix `__label__` is optional.
    """
    min: Share | None = None
    """Drops documents with a lower score."""
    max: Share | None = None
    """Drops documents with a higher score."""
    column: Text | None = None
    """A new column for the score."""
    max_chars: Length = 1_000_000  # fastText keeps a list of all of a text's vectors, and sums them in 32-bit floats
    """How many leading characters are scored."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is None and self.max is None and not self.column:
            raise ValueError("the score would go unused; set min or max to drop by it, or column to keep it")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}); swap them")
        return self

    @property
    def adds(self) -> dict[str, str]:
        return {self.column: "float"} if self.column else {}

    def pack_files(self, launch: Launch) -> Packed:
        content, labels = read_model(launch, self.model)
        self._wanted(labels)
        return {"model": content}

    def load(self, files: Mapping[str, str]) -> Judge:
        model = Classifier(files["model"], self.model)
        wanted = self._wanted(model.labels)

        def judge(documents: pa.Table) -> Outcome:
            heads = pc.utf8_slice_codeunits(texts_of(documents), 0, self.max_chars)
            scores = model.predict(heads, wanted).summed_score

            def explain(reason: str, row: int) -> Finding:
                setting = reason.rpartition("_")[2]
                return Finding(f"{'+'.join(self.label)}: {beside_limit(scores[row], setting, getattr(self, setting))}")

            return Outcome(
                drops={
                    "fasttext_below_min": scores < (self.min or 0),
                    "fasttext_above_max": scores > (1 if self.max is None else self.max),
                },
                columns=dict.fromkeys(self.adds, pa.array(scores)),
                details=pa.array([f"{'+'.join(self.label)} {score:.6f}" for score in scores], pa.large_string()),
                explain=explain,
            )

        return judge

    def _wanted(self, labels: Sequence[str]) -> list[int]:
        """Return the model's indices of the labels in the settings."""
        short = {label.removeprefix(PREFIX): index for index, label in enumerate(labels)}
        known = short | {label: index for index, label in enumerate(labels)}
        for label in self.label:
            if label not in known:
                raise ConfigError(
                    f'The fastText model {self.model} has no label "{label}" (found: {listed(short)}). '
                    f"Set fasttext.label to one of those.{suggest(label.removeprefix(PREFIX), short)}"
                )
        return sorted({known[label] for label in self.label})
