"""The `fineweb` preset and its four steps: `gopher_repetition`, `gopher_quality`, `c4` and `fineweb_quality`."""

import itertools
import re
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field, PlainValidator, TypeAdapter, field_validator, model_validator

from beam_tok.arrays import Mask
from beam_tok.config.values import Count, Length, Positive, Section, Share, Words
from beam_tok.curation.columns import texts_of
from beam_tok.curation.step import Finding, Judge, Outcome, Step
from beam_tok.errors import beside_limit

# A limit that is turned off. Null can't serve, as it means the default, nor False, as it equals a limit of 0.
Off = Literal["off"]


def _or_off(kind: Any) -> PlainValidator:
    """Return a validator that accepts a value of this kind, 0, or "off"."""

    def parse(value: Any) -> Any:
        if value is False or (isinstance(value, str) and value.strip().lower() in ("off", "false", "no", "none")):
            return "off"
        return 0 if value in (0, "0") else TypeAdapter(kind).validate_python(value)

    return PlainValidator(parse)


ShareLimit = Annotated[float | Off, _or_off(Share)]
RatioLimit = Annotated[float | Off, _or_off(Positive)]
CountLimit = Annotated[int | Off, _or_off(Count)]


def ratio(parts: NDArray[Any], wholes: NDArray[Any]) -> NDArray[np.float64]:
    """Divide elementwise. Division by zero gives NaN, which breaks no limit."""
    return np.divide(parts, wholes, out=np.full(len(parts), np.nan), where=wholes > 0)


def above(measures: NDArray[Any], limit: float | Off) -> Mask:
    return np.zeros(len(measures), bool) if limit == "off" else measures > limit


def below(measures: NDArray[Any], limit: float | Off) -> Mask:
    return np.zeros(len(measures), bool) if limit == "off" else measures < limit


class Rule(NamedTuple):
    """A measure for each document, and the name of the setting that limits it, which starts with min_ or max_."""

    measures: NDArray[Any]
    setting: str


def by_rules(step: Step, rules: Mapping[str, Rule | Mask]) -> Outcome:
    """Drop the documents that break a rule. The reason is the step's name joined to the rule's."""
    named = {f"{step.name}_{name}": rule for name, rule in rules.items()}

    def breaks(rule: Rule) -> Mask:
        return (below if rule.setting.startswith("min_") else above)(rule.measures, getattr(step, rule.setting))

    def explain(reason: str, row: int) -> Finding:
        if not isinstance(rule := named[reason], Rule):
            return Finding("")
        return Finding(beside_limit(rule.measures[row], rule.setting, getattr(step, rule.setting)))

    drops = {reason: breaks(rule) if isinstance(rule, Rule) else rule for reason, rule in named.items()}
    return Outcome(drops, explain=explain)


def check_order(step: Any, least: str, most: str) -> None:
    low, high = getattr(step, least), getattr(step, most)
    if "off" not in (low, high) and low > high:
        raise ValueError(f"{least} ({low}) is above {most} ({high}); lower the one or raise the other")


class GopherRepetition(Step):
    """Gopher's rules against repeated paragraphs, lines and phrases."""

    name = "gopher_repetition"
    libraries = ("numba",)

    max_dup_paragraphs: ShareLimit = 0.3
    max_dup_paragraph_chars: ShareLimit = 0.2
    max_dup_lines: ShareLimit = 0.3
    max_dup_line_chars: ShareLimit = 0.2
    max_top_2_gram: ShareLimit = 0.2
    max_top_3_gram: ShareLimit = 0.18
    max_top_4_gram: ShareLimit = 0.16
    max_dup_5_grams: ShareLimit = 0.15
    max_dup_6_grams: ShareLimit = 0.14
    max_dup_7_grams: ShareLimit = 0.13
    max_dup_8_grams: ShareLimit = 0.12
    max_dup_9_grams: ShareLimit = 0.11
    max_dup_10_grams: ShareLimit = 0.1

    def load(self, files: Mapping[str, str]) -> Judge:
        from beam_tok.curation.kernels.quality import measure_repeats

        def judge(documents: pa.Table) -> Outcome:
            found = measure_repeats(texts_of(documents))
            size = found["characters"]
            rules = {
                "empty": size == 0,
                "dup_para_frac": Rule(ratio(found["dup_paragraphs"], found["paragraphs"]), "max_dup_paragraphs"),
                "dup_para_char_frac": Rule(ratio(found["dup_paragraph_chars"], size), "max_dup_paragraph_chars"),
                "dup_line_frac": Rule(ratio(found["dup_lines"], found["lines"]), "max_dup_lines"),
                "dup_line_char_frac": Rule(ratio(found["dup_line_chars"], size), "max_dup_line_chars"),
            }
            for n in range(2, 5):
                rules[f"top_{n}_gram"] = Rule(ratio(found["gram_chars"][:, n], size), f"max_top_{n}_gram")
            for n in range(5, 11):
                rules[f"duplicated_{n}_n_grams"] = Rule(ratio(found["gram_chars"][:, n], size), f"max_dup_{n}_grams")
            return by_rules(self, rules)

        return judge


class GopherQuality(Step):
    """Gopher's rules for text that reads like prose: its length, its words, and few symbols or bullets."""

    name = "gopher_quality"
    libraries = ("numba",)

    min_words: CountLimit = 50
    max_words: CountLimit = 100_000
    min_mean_word_length: RatioLimit = 3.0
    max_mean_word_length: RatioLimit = 10.0
    max_hashes_per_word: RatioLimit = 0.1
    max_ellipses_per_word: RatioLimit = 0.1
    max_bullet_lines: ShareLimit = 0.9
    max_ellipsis_lines: ShareLimit = 0.3
    min_alpha_words: ShareLimit = 0.8
    min_stop_words: CountLimit = 2
    stop_words: Words = ("the", "be", "to", "of", "and", "that", "have", "with")

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_order(self, "min_words", "max_words")
        check_order(self, "min_mean_word_length", "max_mean_word_length")
        if spaced := [word for word in self.stop_words if len(word.split()) != 1]:
            raise ValueError(f'the stop word "{spaced[0]}" is not one word; put commas between the words')
        if self.min_stop_words != "off" and self.min_stop_words > len(set(self.stop_words)):
            raise ValueError(
                f"no document can have {self.min_stop_words} different stop words, since stop_words has "
                f"{len(set(self.stop_words))}; add some, or lower min_stop_words, or set it to off"
            )
        return self

    def load(self, files: Mapping[str, str]) -> Judge:
        from beam_tok.curation.kernels.quality import measure_quality, stop_word_keys

        keys = stop_word_keys(self.stop_words)
        enough = 0 if self.min_stop_words == "off" else self.min_stop_words

        def judge(documents: pa.Table) -> Outcome:
            return self._outcome(measure_quality(texts_of(documents), keys, enough))

        return judge

    def _outcome(self, found: np.ndarray) -> Outcome:
        words, lines = found["words"], found["lines"]
        mean_length = ratio(found["real_chars"], found["real_words"])
        rules = {
            "short_doc": Rule(found["real_words"], "min_words"),
            "long_doc": Rule(found["real_words"], "max_words"),
            "below_avg_threshold": Rule(mean_length, "min_mean_word_length"),
            "above_avg_threshold": Rule(mean_length, "max_mean_word_length"),
            "too_many_hashes": Rule(ratio(found["hashes"], words), "max_hashes_per_word"),
            "too_many_ellipsis": Rule(ratio(found["ellipses"], words), "max_ellipses_per_word"),
            "too_many_bullets": Rule(ratio(found["bullet_lines"], lines), "max_bullet_lines"),
            "too_many_end_ellipsis": Rule(ratio(found["ellipsis_lines"], lines), "max_ellipsis_lines"),
            "below_alpha_threshold": Rule(ratio(found["alpha_words"], words), "min_alpha_words"),
            "enough_stop_words": Rule(found["stop_words"], "min_stop_words"),
        }
        return by_rules(self, rules)


_SIGNS = {"c4_lorem_ipsum": re.compile("lorem ipsum", re.IGNORECASE), "c4_curly_bracket": re.compile("{")}


class C4(Step):
    """C4's rules. They remove lines that are not prose, and drop documents with code, filler or too little left."""

    name = "c4"
    rewrites = True
    libraries = ("numba",)

    max_word_length: CountLimit = 1000
    remove_citations: bool = True
    terminal_mark: bool = True
    min_line_words: CountLimit = 3
    lorem_ipsum: bool = True
    javascript: bool = True
    curly_bracket: bool = True
    policy: bool = True
    min_sentences: CountLimit = 5

    def load(self, files: Mapping[str, str]) -> Judge:
        from beam_tok.curation.kernels.c4 import DROPS, REMOVALS, LineRules, clean
        from beam_tok.curation.kernels.words import count_inner_sentences

        rules = LineRules(
            max_word_length=sys.maxsize if self.max_word_length == "off" else self.max_word_length,
            min_line_words=0 if self.min_line_words == "off" else self.min_line_words,
            **self.model_dump(exclude={"when", "max_word_length", "min_line_words", "min_sentences"}),
        )

        def judge(documents: pa.Table) -> Outcome:
            texts, lines, sentences = clean(texts_of(documents), rules)
            # Each kept line counts as a sentence, so only texts with few lines need their sentences counted.
            few = below(sentences, self.min_sentences)
            sentences[few] += count_inner_sentences(texts.filter(few))
            drops = {f"{self.name}_{rule}": lines[rule] > 0 for rule in DROPS}
            drops[f"{self.name}_too_few_sentences"] = below(sentences, self.min_sentences)

            def explain(reason: str, row: int) -> Finding:
                if sign := _SIGNS.get(reason):
                    found = itertools.islice(sign.finditer(texts_of(documents)[row].as_py()), 20)
                    return Finding(f'a line holds "{sign.pattern}"', [match.span() for match in found])
                note = beside_limit(sentences[row], "min_sentences", int(self.min_sentences))
                return Finding(f"{note}, in the lines that c4 keeps")

            counts = {f"lines_{rule}": int(lines[rule].sum()) for rule in REMOVALS}
            return Outcome(drops, text=texts, counts=counts, explain=explain)

        return judge


class FineWebQuality(Step):
    """FineWeb's own rules against pages that are lists, menus or repeated lines."""

    name = "fineweb_quality"
    libraries = ("numba",)

    min_terminal_lines: ShareLimit = 0.12
    max_short_lines: ShareLimit = 0.67
    short_line_length: Length = 30
    max_dup_line_chars: ShareLimit = 0.01
    max_lines_per_word: RatioLimit = 0.3

    def load(self, files: Mapping[str, str]) -> Judge:
        from beam_tok.curation.kernels.quality import measure_layout

        # A document with more words than this for each line end is not a list. At a limit of 0, one word is enough to
        # decide.
        limit = self.max_lines_per_word
        enough_words = 0.0 if limit == "off" or limit == 0 else min(1 / limit, 2.0**31)

        def judge(documents: pa.Table) -> Outcome:
            found = measure_layout(texts_of(documents), self.short_line_length, enough_words)
            lines = found["lines"]
            rules = {
                "empty": lines == 0,
                "line_punct_ratio": Rule(ratio(found["terminal_lines"], lines), "min_terminal_lines"),
                "short_line_ratio": Rule(ratio(found["short_lines"], lines), "max_short_lines"),
                "char_dup_ratio": Rule(ratio(found["dup_line_chars"], found["characters"]), "max_dup_line_chars"),
                "list_ratio": Rule(ratio(found["line_ends"], found["words"]), "max_lines_per_word"),
            }
            return by_rules(self, rules)

        return judge


class FineWeb(Section):
    """The preset `fineweb`: the four steps that made FineWeb, in its order."""

    gopher_repetition: GopherRepetition = Field(default_factory=GopherRepetition)
    gopher_quality: GopherQuality = Field(default_factory=GopherQuality)
    c4: C4 = Field(default_factory=lambda: C4(terminal_mark=False))
    fineweb_quality: FineWebQuality = Field(default_factory=FineWebQuality)

    @field_validator("c4", mode="before")
    @classmethod
    def _without_terminal_mark(cls, given: Any) -> Any:
        is_unset = isinstance(given, Mapping) and given.get("terminal_mark") is None
        return {**given, "terminal_mark": False} if is_unset else given
