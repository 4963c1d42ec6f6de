"""The `fineweb2` step, which judges each document by FineWeb-2's limits and stop words for its language.

The rules are those of `fineweb.py`. `fineweb2_limits.json.gz` holds the limits, under the names of their settings.
Those are the work of Hugging Face (github.com/huggingface/fineweb-2, Apache 2.0).
"""

import functools
import gzip
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, create_model, model_validator

from beam_tok.arrays import Ints, Mask
from beam_tok.config.values import AnyCase, Section, Text
from beam_tok.curation.columns import texts_of
from beam_tok.curation.detectors import with_scripts
from beam_tok.curation.step import Finding, Judge, Outcome, Step, written_values
from beam_tok.curation.steps.fineweb import (
    C4,
    ENGLISH,
    FineWeb,
    FineWebQuality,
    GopherQuality,
    GopherRepetition,
    Off,
    ShareLimit,
    WordStep,
    below,
    by_rules,
)
from beam_tok.curation.steps.language import Language
from beam_tok.errors import ConfigError, beside_limit
from beam_tok.languages import (
    COLUMN,
    GLOTLID_SCORE,
    UNKNOWN,
    closest_name,
    covers,
    english_name,
    is_language,
    label_of,
    labels_of,
)

NO_LIMITS, LOW_SCORE = "fineweb2_no_limits", "fineweb2_glotlid_score"

# Where FineWeb-2 differs from FineWeb in all languages.
_SHARED = {
    "gopher_repetition": dict.fromkeys(("max_dup_paragraphs", "max_dup_paragraph_chars", "max_dup_line_chars"), "off"),
    "fineweb_quality": {"max_short_lines": "off", "max_dup_line_chars": 0.1},
}
_ENGLISH_LIMITS = {"splitter": ENGLISH, "min_glotlid_score": 0.65}
# Labels that FineWeb-2 knows under another: it has one Chinese for both scripts, and calls Akan by its main dialect.
_SAME_LIMITS = {"zh-Hant": "zh", "ak": "tw"}


@functools.cache
def published_limits() -> dict[str, dict[str, Any]]:
    """Return the limits of each language by its label."""
    stored = json.loads(gzip.decompress((files(str(__package__)) / "fineweb2_limits.json.gz").read_bytes()))
    limits = {label_of(name): own for name, own in stored["languages"].items()}
    return limits | {label: limits[other] for label, other in _SAME_LIMITS.items()} | {ENGLISH: _ENGLISH_LIMITS}


def _without_own_limits() -> dict[str, Any]:
    """Return the limits of a language that FineWeb-2 lacks: every rule that differs by language is off."""
    parts = {part: own for part, own in published_limits()["de"].items() if part in FineWeb.model_fields}
    off = {part: {key: () if key == "stop_words" else "off" for key in own} for part, own in parts.items()}
    return {"splitter": "xx", "min_glotlid_score": "off", **off}


def _optional(step: type[Step]) -> Any:
    """Return a class that has the settings of a step, each of which may be left unset."""
    fields: dict[str, Any] = {
        name: (field.rebuild_annotation() | None, None) for name, field in step.model_fields.items() if name != "when"
    }
    return create_model(f"Optional{step.__name__}", __base__=Section, **fields)


class RepetitionLimits(_optional(GopherRepetition)):  # type: ignore[misc]
    pass


class QualityLimits(_optional(GopherQuality)):  # type: ignore[misc]
    pass


class LayoutLimits(_optional(FineWebQuality)):  # type: ignore[misc]
    pass


class C4Limits(_optional(C4)):  # type: ignore[misc]
    pass


class Overrides(Section):
    """The limits that a user sets in the place of the published ones."""

    min_glotlid_score: ShareLimit | None = None
    """The minimum language score, if a GlotLID model labelled the documents. Unset, each language has its own."""
    gopher_repetition: RepetitionLimits = Field(default_factory=RepetitionLimits)
    """Settings of that step, which override the published limits."""
    fineweb_quality: LayoutLimits = Field(default_factory=LayoutLimits)
    """Settings of that step, which override the published limits."""
    gopher_quality: QualityLimits = Field(default_factory=QualityLimits)
    """Settings of that step, which override the published limits."""
    c4: C4Limits = Field(default_factory=C4Limits)
    """Settings of the step `c4`, which only English gets."""


class Recipe(NamedTuple):
    """The settings for one language."""

    splitter: str
    min_glotlid_score: float | Off
    steps: FineWeb


class FineWeb2(Overrides, WordStep):
    """Applies FineWeb-2's rules, with each language's own limits.

    English documents get the rules of `fineweb`. The others get `gopher_repetition`, `fineweb_quality` and
    `gopher_quality`, in that order, and their text is never changed.

    Words are split by jieba in Chinese, by ICU in other scripts without spaces, into syllables in Vietnamese and
    Tibetan, and by rules elsewhere. datatrove, with which the limits were measured, uses a dozen libraries instead.
    """

    name = "fineweb2"
    version = 1
    rewrites = True
    libraries = (*WordStep.libraries, "rjieba")

    column: Text = COLUMN
    """The column that names each document's language."""
    languages: dict[Text, Overrides] = Field(default_factory=dict)
    """Overrides the limits for single languages.

    The narrowest name wins, limit by limit: `zh-Hant`, then `zh`, then the setting for all languages. A language that
    FineWeb-2 lacks gets the rules that all languages share once it is named here, even as `aa: {}`.
    """
    without_limits: Annotated[Literal["drop", "keep"], AnyCase] = "drop"
    """What happens to documents in a language without limits: `drop` or `keep`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, own in self.languages.items():
            if not is_language(name):
                raise ValueError(f'languages has "{name}", which is no language; use a code such as de, or a name')
            if twins := [
                other for other in self.languages if other != name and covers(name, other) & covers(other, name)
            ]:
                raise ValueError(
                    f'languages has "{name}" and "{twins[0]}", which are one language; join their settings'
                )
            if own.c4 != C4Limits() and not covers(name, ENGLISH):
                raise ValueError(f'languages has c4 under "{name}", but only English gets those rules; remove it')
        if self.languages or self.gopher_quality != QualityLimits():
            for name in (*self.languages, ENGLISH):
                try:
                    self.recipe(label_of(name)).steps.gopher_quality.check_limits()
                except ValueError as error:
                    raise ValueError(f"for {english_name(name)}, {error}") from None
        return self

    @property
    def reads(self) -> dict[str, str]:
        return {self.column: "string"}

    @property
    def meanings(self) -> dict[str, str]:
        return {NO_LIMITS: "its language is unknown, or has no thresholds", LOW_SCORE: "its language score is too low"}

    def check_after(self, earlier: Sequence[Step]) -> None:
        is_set = any(own.min_glotlid_score not in (None, "off") for own in (self, *self.languages.values()))
        if is_set and not any(isinstance(step, Language) and step.model for step in earlier):
            raise ConfigError(
                "The step fineweb2 has min_glotlid_score, but no earlier step gives that score. Put language: {model: "
                "cis-lmu/glotlid} before it. For another detector's score, set language.threshold instead."
            )

    def has_limits(self, label: str) -> bool:
        return label in published_limits() or closest_name(self.languages, label) is not None

    def recipe(self, label: str) -> Recipe:
        """Return a language's settings: the published ones, then the user's for all, then the user's for it."""
        published = published_limits().get(label) or _without_own_limits()
        layers = [{} if label == ENGLISH else _SHARED, published, self.model_dump(exclude_none=True)]
        names, own = list(self.languages), []
        while name := closest_name(names, label):  # `zh` also applies to `zh-Hant`, unless that sets the same limit
            own.append(self.languages[name].model_dump(exclude_none=True))
            names.remove(name)
        layers += reversed(own)
        steps = {
            part: step.model_copy(update={key: value for layer in layers for key, value in layer.get(part, {}).items()})
            for part, step in FineWeb()
        }
        if not (quality := steps["gopher_quality"]).stop_words:
            steps["gopher_quality"] = quality.model_copy(update={"min_stop_words": "off"})
        score = [layer["min_glotlid_score"] for layer in layers if "min_glotlid_score" in layer][-1]
        return Recipe(published["splitter"], score, FineWeb.model_construct(**steps))

    def load(self, files: Mapping[str, str]) -> Judge:
        judges_of = functools.lru_cache(4096)(self._judges)

        def judge(documents: pa.Table) -> Outcome:
            verdicts, values = _Verdicts(documents), written_values(documents, self.column)
            if self.column != COLUMN:  # that one has its scripts already
                values = with_scripts(values, texts_of(documents))
            for label, rows in _by_language(values):
                verdicts.add(label, rows, judges_of(label))
            return verdicts.outcome()

        return judge

    def _judges(self, label: str) -> list[Judge]:
        """Return what judges a language's documents, in the published order."""
        if not self.has_limits(label):
            return [_drop_all if self.without_limits == "drop" else _keep_all]
        splitter, score, steps = self.recipe(label)
        if label != ENGLISH:
            rules = [steps.gopher_repetition, steps.fineweb_quality, steps.gopher_quality]
            return [functools.partial(_by_score, score), functools.partial(by_rules, rules, splitter)]
        gopher = functools.partial(by_rules, [steps.gopher_repetition, steps.gopher_quality], splitter)
        return [functools.partial(_by_score, score), gopher, steps.c4.load({}), steps.fineweb_quality.load({})]


def _drop_all(documents: pa.Table) -> Outcome:
    note = "there are no limits for it; give some under languages, or set without_limits to keep"
    return Outcome({NO_LIMITS: np.ones(len(documents), bool)}, explain=lambda reason, row: Finding(note))


def _keep_all(documents: pa.Table) -> Outcome:
    return Outcome(counts={"documents_without_limits": len(documents)})


def _by_score(least: float | Off, documents: pa.Table) -> Outcome:
    if GLOTLID_SCORE not in documents.column_names or least == "off":
        return Outcome()
    scores = documents[GLOTLID_SCORE].to_numpy()  # a null becomes NaN, which breaks no limit
    return Outcome(
        {LOW_SCORE: below(scores, least)},
        explain=lambda reason, row: Finding(beside_limit(scores[row], "min_glotlid_score", least)),
    )


def _by_language(values: pa.Array) -> Iterator[tuple[str, Ints]]:
    """Yield each language's label, with the rows of its documents in order."""
    labels = labels_of(values).fill_null(UNKNOWN).dictionary_encode()
    numbers = labels.indices.to_numpy()
    groups = np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1])
    return zip(labels.dictionary.to_pylist(), groups, strict=True)


class _Verdicts:
    """Collects the outcomes of the languages into one for the whole table."""

    def __init__(self, documents: pa.Table) -> None:
        self._documents = documents.select([n for n in ("text", GLOTLID_SCORE) if n in documents.column_names])
        self._drops: dict[str, Mask] = defaultdict(lambda: np.zeros(len(documents), bool))
        self._counts: Counter[str] = Counter()
        self._text: pa.Array | None = None
        self._dropped_by: dict[int, tuple[str, Any, int]] = {}  # a row's label, its `explain`, and its row for that

    def add(self, label: str, rows: Ints, judges: Sequence[Judge]) -> None:
        """Judge these rows. Each judge gets the documents that those before it have kept."""
        own = self._documents.take(rows).combine_chunks()
        for judge in judges:
            outcome, stays = judge(own), np.ones(len(own), bool)
            for reason, marks in outcome.drops.items():
                self._drops[reason][rows[marks & stays]] = True
                stays &= ~marks
            self._dropped_by |= {int(rows[n]): (label, outcome.explain, n) for n in np.flatnonzero(~stays).tolist()}
            self._counts.update(outcome.counts)
            if outcome.text is not None:
                own = own.set_column(0, "text", outcome.text)
                texts = texts_of(self._documents) if self._text is None else self._text
                self._text = pc.replace_with_mask(texts, np.isin(np.arange(len(texts)), rows), outcome.text)
            if not stays.any():
                return
            if judge is not judges[-1] and not stays.all():
                own, rows = own.filter(stays).combine_chunks(), rows[stays]

    def outcome(self) -> Outcome:
        def explain(reason: str, row: int) -> Finding:
            label, explain_own, own_row = self._dropped_by[row]
            note, spans = explain_own(reason, own_row)
            return Finding(f"{english_name(label)}: {note}" if note else english_name(label), spans)

        return Outcome(dict(self._drops), text=self._text, counts=self._counts, explain=explain)
