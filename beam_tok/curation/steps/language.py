"""The `language` step, which labels each document, and `filter.languages`, which is the same step as a filter."""

import functools
from collections.abc import Collection, Mapping
from typing import Annotated, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok import languages
from beam_tok.block import LABEL, LANGUAGE
from beam_tok.config.declarations import IS_PATH
from beam_tok.config.values import Share, Text, Words
from beam_tok.curation import fasttext_model
from beam_tok.curation.columns import texts_of
from beam_tok.curation.detectors import Cld2, Model, Shares, labels_of_model
from beam_tok.curation.step import Finding, Judge, Launch, Outcome, Packed, Step, field_column
from beam_tok.errors import ConfigError, listed, suggest


class Language(Step):
    """Labels each document with its language, and can keep only some languages.

    It adds the columns `language` and `language_score`. CLD2's score is the share of the text that is in the main
    language. A fastText model's score is its probability for that language. Either sees at most 10,000 bytes.
    """

    name = "language"
    keep_setting: ClassVar[str] = "language.keep"
    trial_settings: ClassVar[Mapping[str, object]] = {"model": "trial.bin"}

    keep: Words = ()
    """The languages to keep, as codes or names. Unset, all are kept."""
    threshold: Share = 0
    """Drops documents with a lower `language_score`."""
    model: Annotated[Text | None, IS_PATH] = None
    """A fastText model to use instead of CLD2, such as `cis-lmu/glotlid`."""

    @property
    def libraries(self) -> tuple[str, ...]:  # type: ignore[override]
        return fasttext_model.LIBRARIES if self.model else ("pycld2",)

    @property
    def extra(self) -> str:  # type: ignore[override]
        return "curate" if self.model else "language"

    @property
    def variant(self) -> str:
        return f"{self.title} with a model" if self.model else self.title

    @property
    def reads(self) -> dict[str, str]:
        return {languages.COLUMN: "string"} if self.when else {}  # for the documents that it skips

    @property
    def adds(self) -> dict[str, str]:
        return {languages.COLUMN: "string", languages.SCORE: "float"}

    @property
    def intended_drops(self) -> tuple[str, ...]:
        return (LANGUAGE,) if self.keep else ()

    def pack_files(self, launch: Launch) -> Packed:
        if not self.model:
            self._check_keep(Cld2(f"The step {self.title}").labels)
            return {}
        content, names = fasttext_model.read_model(launch, self.model)
        labels = labels_of_model(names)
        if 2 * sum(map(languages.is_language, labels)) <= len(labels):
            raise ConfigError(
                f"The labels of the fastText model {self.model} are no languages (found: {listed(sorted(labels))}). "
                "Set language.model to a model such as GlotLID or lid.176, or use this one in the step fasttext."
            )
        self._check_keep(labels)
        return {"model": content}

    def _check_keep(self, labels: Collection[str]) -> None:
        """Raise an error if `keep` names a language that is none of the detector's labels."""
        for name in self.keep:
            if any(languages.covers(name, label) for label in (*labels, languages.UNKNOWN)):
                continue
            detector = f"the model {self.model}" if self.model else "the detector"
            problem = f'{self.keep_setting} has "{name}", which is no language that {detector} knows.'
            if languages.is_language(name):
                raise ConfigError(
                    f"{problem} That name means {languages.english_name(name)}. Remove it, or use the step language "
                    "with a model that has it, such as GlotLID: language: {model: cis-lmu/glotlid}."
                )
            known = [*labels, *(languages.english_name(label).lower() for label in labels)]
            raise ConfigError(f"{problem} Use a code such as en or de.{suggest(name, known)}")

    def load(self, files: Mapping[str, str]) -> Judge:
        detector = Model(files["model"], self.model) if self.model else Cld2(f"The step {self.title}")
        is_kept = functools.cache(self._is_kept)

        def measure(shares: Shares) -> float:
            """Return the share that must reach the threshold, or -1 if the document has no language to keep."""
            counted = [share for label, share in self._counted(shares).items() if is_kept(label)]
            return round(sum(counted), 12) if counted else -1

        def clearance(shares: Shares) -> float:
            return abs(max(measure(shares), 0) - self.threshold) if self.threshold else 1

        def judge(documents: pa.Table) -> Outcome:
            found = detector.detect(texts_of(documents), clearance)
            labels, scores = zip(*map(_main, found), strict=True)
            columns = {languages.COLUMN: pa.array(labels, pa.large_string()), languages.SCORE: pa.array(scores)}
            if isinstance(detector, Model) and detector.is_like_glotlid:
                columns[languages.GLOTLID_SCORE] = columns[languages.SCORE]
            drops = {LANGUAGE: np.array(list(map(measure, found))) < self.threshold}

            def explain(reason: str, row: int) -> Finding:
                detected = ", ".join(f"{share:.0%} {label}" for label, share in found[row].items()) or "no language"
                wanted = f"{self.threshold:.0%} " * bool(self.threshold) + (" or ".join(self.keep) or "in one language")
                return Finding(f"detected {detected}; wanted: {wanted}")

            return Outcome(drops, columns=self._columns(columns, documents), explain=explain)

        return judge

    def _is_kept(self, label: str) -> bool:
        return not self.keep or any(languages.covers(name, label) for name in self.keep)

    def _counted(self, shares: Shares) -> Shares:
        """Return those of a document's languages that count towards the threshold."""
        return dict([_main(shares)])

    def _columns(self, found: dict[str, pa.Array], documents: pa.Table) -> dict[str, pa.Array]:
        return found


class FilterLanguages(Language):
    """The step that `filter.languages` asks for. The shares of all listed languages count together.

    It adds no column, so the records' own field `language` stays in force. Later steps and the figures by language get
    its labels where a record has none.
    """

    name = "filter.languages"
    keep_setting = name
    version = 2
    may_repeat = True

    @property
    def adds(self) -> dict[str, str]:
        return {}

    def _counted(self, shares: Shares) -> Shares:
        return shares or super()._counted(shares)

    def _columns(self, found: dict[str, pa.Array], documents: pa.Table) -> dict[str, pa.Array]:
        def filled(name: str) -> pa.Array:
            own = [documents[name].chunk(0)] if name in documents.column_names else []
            return pc.coalesce(*own, found[languages.COLUMN])

        field = field_column(languages.COLUMN)
        return {name: filled(name) for name in (LABEL, *[field] * (field in documents.column_names))}


def _main(shares: Shares) -> tuple[str, float]:
    label = max(shares, key=shares.__getitem__, default=languages.UNKNOWN)
    return label, shares.get(label, 0.0)
