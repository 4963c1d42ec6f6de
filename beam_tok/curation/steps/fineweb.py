"""The `fineweb` preset and its four steps: `gopher_repetition`, `gopher_quality`, `c4` and `fineweb_quality`.

A document that is exactly at a limit is kept. The rules are datatrove's, with these differences:

- A text with CRLF is judged like the same text with LF. datatrove's FineWeb filter drops it.
- Words and sentence ends are found in all scripts. datatrove's English settings find none in some.
- A limit of 0 is a limit. datatrove's Gopher filters take it for "off".
- N-grams repeat only if their words do. datatrove also takes `a bc` for a repeat of `ab c`.
- Extra whitespace never begins a sentence, and any four numbers joined by dots count as a URL's host.
- To bound memory, more than 256 KiB without whitespace is one word, n-grams are counted in stretches of 2**20 words,
  and only a document's first 2**20 different lines and paragraphs are checked for repeats.
"""

import functools
import itertools
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field, PlainValidator, TypeAdapter, field_validator, model_validator

from beam_tok import languages
from beam_tok.arrays import Mask
from beam_tok.config.values import Condition, Count, Length, Positive, Section, Share, Words
from beam_tok.curation.columns import texts_of
from beam_tok.curation.dependencies import Watch
from beam_tok.curation.step import Finding, Judge, Outcome, Step
from beam_tok.curation.steps.language import Language
from beam_tok.errors import ConfigError, beside_limit, listed

if TYPE_CHECKING:
    from beam_tok.curation.kernels.quality import Measuring

ENGLISH = "en"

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


Rules = Mapping[str, Rule | Mask]


class WordStep(Step):
    """A step that splits text into words, with ICU's dictionaries for scripts without spaces."""

    version = 2
    libraries: ClassVar[tuple[str, ...]] = ("numba", "icu4py")

    def depends_on(self, watch: Watch) -> dict[str, str]:
        import icu4py

        # A wheel brings its own ICU, but a build from source uses the system's.
        return {"the version of ICU": icu4py.icu_version}


class RuleStep(WordStep):
    """A step that measures each text, and drops those whose measures break a limit."""

    def measure(self, texts: pa.Array) -> "Measuring":
        raise NotImplementedError

    def rules(self, found: np.ndarray) -> Rules:
        """Return the rules by their names, in the order in which they are tried."""
        raise NotImplementedError

    def load(self, files: Mapping[str, str]) -> Judge:
        return functools.partial(by_rules, [self], ENGLISH)

    def judge_with(self, following: Step) -> Judge | None:
        """Split each text into words once for both steps. That is most of their work."""
        if isinstance(following, RuleStep) and following.name != self.name:
            return functools.partial(by_rules, [self, following], ENGLISH)
        return None


def by_rules(steps: Sequence[RuleStep], splitter: str, documents: pa.Table) -> Outcome:
    """Drop the documents that break a rule of one of the steps. The reason is the step's name joined to the rule's."""
    from beam_tok.curation.kernels.quality import add_words

    measurings = [step.measure(texts_of(documents)) for step in steps]
    add_words(texts_of(documents), splitter, measurings)
    named = {
        f"{step.name}_{name}": (step, rule)
        for step, measuring in zip(steps, measurings, strict=True)
        for name, rule in step.rules(measuring.measures).items()
    }

    def breaks(step: Step, rule: Rule | Mask) -> Mask:
        if not isinstance(rule, Rule):
            return rule
        return (below if rule.setting.startswith("min_") else above)(rule.measures, getattr(step, rule.setting))

    def explain(reason: str, row: int) -> Finding:
        step, rule = named[reason]
        if not isinstance(rule, Rule):
            return Finding("")
        return Finding(beside_limit(rule.measures[row], rule.setting, getattr(step, rule.setting)))

    return Outcome({reason: breaks(*pair) for reason, pair in named.items()}, explain=explain)


def check_order(step: Any, least: str, most: str) -> None:
    low, high = getattr(step, least), getattr(step, most)
    if "off" not in (low, high) and low > high:
        raise ValueError(f"{least} ({low}) is above {most} ({high}); lower the one or raise the other")


def _listed_languages(steps: Sequence[Step]) -> tuple[str, list[str]]:
    """Return the setting or condition that lists languages to keep, and those of its names that reach the last step."""
    setting, names = "", list[str]()
    for step in steps:
        if isinstance(step, Language) and step.keep:
            setting, names = step.keep_setting, list(step.keep)
        # Another step's `when` drops nothing.
        conditions = step.tested if step is steps[-1] else step.tested[len(step.when) :]
        for condition in conditions if not setting else ():
            if condition.column == languages.COLUMN and condition.operator in ("==", "in"):
                setting = f"A condition on {languages.COLUMN}"
                names = [name for name in condition.values if isinstance(name, str) and languages.is_language(name)]
        names = [name for name in names if all(_may_pass(name, condition) for condition in conditions)]
    return setting, names


def _may_pass(name: str, condition: Condition) -> bool:
    """Return False if a condition on a column of languages, such as `language` or `lang`, rules this one out."""
    if "lang" not in condition.column.lower() or condition.column_type != "string" or condition.operator[0] in "<>":
        return True
    if condition.operator in ("==", "in"):
        return any(languages.covers(value, name) or languages.covers(name, value) for value in condition.values)
    return not any(languages.covers(value, name) for value in condition.values)


class GopherRepetition(RuleStep):
    """Drops documents with repeated paragraphs, lines or phrases, by Gopher's rules."""

    name = "gopher_repetition"

    max_dup_paragraphs: ShareLimit = 0.3
    """The maximum share of repeated paragraphs."""
    max_dup_paragraph_chars: ShareLimit = 0.2
    """The maximum share of characters in repeated paragraphs."""
    max_dup_lines: ShareLimit = 0.3
    """The maximum share of repeated lines."""
    max_dup_line_chars: ShareLimit = 0.2
    """The maximum share of characters in repeated lines."""
    max_top_2_gram: ShareLimit = 0.2
    """The maximum share of characters in the most common word n-gram."""
    max_top_3_gram: ShareLimit = 0.18
    """The maximum share of characters in the most common word n-gram."""
    max_top_4_gram: ShareLimit = 0.16
    """The maximum share of characters in the most common word n-gram."""
    max_dup_5_grams: ShareLimit = 0.15
    """The maximum share of characters in repeated word n-grams."""
    max_dup_6_grams: ShareLimit = 0.14
    """The maximum share of characters in repeated word n-grams."""
    max_dup_7_grams: ShareLimit = 0.13
    """The maximum share of characters in repeated word n-grams."""
    max_dup_8_grams: ShareLimit = 0.12
    """The maximum share of characters in repeated word n-grams."""
    max_dup_9_grams: ShareLimit = 0.11
    """The maximum share of characters in repeated word n-grams."""
    max_dup_10_grams: ShareLimit = 0.1
    """The maximum share of characters in repeated word n-grams."""

    def measure(self, texts: pa.Array) -> "Measuring":
        from beam_tok.curation.kernels.quality import measure_repeats

        return measure_repeats(texts)

    def rules(self, found: np.ndarray) -> Rules:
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
        return rules


class GopherQuality(RuleStep):
    """Drops documents that don't read like prose, by Gopher's rules."""

    name = "gopher_quality"

    min_words: CountLimit = 50
    """The allowed number of words, not counting punctuation."""
    max_words: CountLimit = 100_000
    """The allowed number of words, not counting punctuation."""
    min_mean_word_length: RatioLimit = 3.0
    """The allowed mean length of a word."""
    max_mean_word_length: RatioLimit = 10.0
    """The allowed mean length of a word."""
    max_hashes_per_word: RatioLimit = 0.1
    """The maximum ratio of `#` to words."""
    max_ellipses_per_word: RatioLimit = 0.1
    """The maximum ratio of ellipses to words."""
    max_bullet_lines: ShareLimit = 0.9
    """The maximum share of lines that start with `•` or `-`."""
    max_ellipsis_lines: ShareLimit = 0.3
    """The maximum share of lines that end in an ellipsis."""
    min_alpha_words: ShareLimit = 0.8
    """The minimum share of words with a letter. Punctuation marks count as words."""
    min_stop_words: CountLimit = 2
    """The minimum number of different stop words."""
    stop_words: Words = ("the", "be", "to", "of", "and", "that", "have", "with")
    """The stop words. Case counts."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.check_limits()
        return self

    def check_limits(self) -> None:
        """Raise a `ValueError` if the settings contradict each other."""
        check_order(self, "min_words", "max_words")
        check_order(self, "min_mean_word_length", "max_mean_word_length")
        if spaced := [word for word in self.stop_words if len(word.split()) != 1]:
            raise ValueError(f'the stop word "{spaced[0]}" is not one word; put commas between the words')
        if self.min_stop_words != "off" and self.min_stop_words > len(set(self.stop_words)):
            raise ValueError(
                f"no document can have {self.min_stop_words} different stop words, since stop_words has "
                f"{len(set(self.stop_words))}; add some, or lower min_stop_words, or set it to off"
            )

    def check_after(self, earlier: Sequence[Step]) -> None:
        """Raise an error if other languages were asked for by name, and English stop words would drop them all."""
        if "stop_words" in self.model_fields_set or self.min_stop_words in ("off", 0):
            return
        setting, names = _listed_languages([*earlier, self])
        if others := [name for name in names if not languages.covers(name, ENGLISH) and name != languages.UNKNOWN]:
            raise ConfigError(
                f"{setting} lists {listed(others)}, but the stop words of {self.name}, which is a part of fineweb, are "
                "English, so nearly all such documents would be dropped. Use the step fineweb2 instead, which has "
                "limits and stop words for each language. Or set stop_words, or add when: [language == en]."
            )

    def measure(self, texts: pa.Array) -> "Measuring":
        from beam_tok.curation.kernels.quality import measure_quality

        return measure_quality(texts, self.stop_words, 0 if self.min_stop_words == "off" else self.min_stop_words)

    def rules(self, found: np.ndarray) -> Rules:
        words, lines = found["words"], found["lines"]
        mean_length = ratio(found["real_chars"], found["real_words"])
        return {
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


_SIGNS = {"c4_lorem_ipsum": re.compile("lorem ipsum", re.IGNORECASE), "c4_curly_bracket": re.compile("{")}


class C4(WordStep):
    """Removes lines that are not prose and drops documents with code or filler, by C4's rules.

    Each line is trimmed, the rules are applied to it in the order of the settings, and the remaining lines are joined
    with LF. Phrases match in any case, and are English only.
    """

    name = "c4"
    rewrites = True

    max_word_length: CountLimit = 1000
    """Removes lines with a longer word."""
    remove_citations: bool = True
    """Deletes marks such as `[12]`, `[edit]` and `[citation needed]`."""
    terminal_mark: bool = True
    """Removes lines that don't end a sentence. It is off in `fineweb`.

    A line must end in one of `.?!"'`, but not in `...`. In a text of another script, that script's sentence marks count
    too.
    """
    min_line_words: CountLimit = 3
    """Removes lines with fewer words."""
    lorem_ipsum: bool = True
    """Drops documents that contain "lorem ipsum"."""
    javascript: bool = True
    """Removes lines that contain "javascript"."""
    curly_bracket: bool = True
    """Drops documents that contain `{`."""
    policy: bool = True
    """Removes lines about cookies, privacy policies or terms of use."""
    min_sentences: CountLimit = 5
    """Drops documents with fewer sentences left."""

    def load(self, files: Mapping[str, str]) -> Judge:
        from beam_tok.curation.kernels.c4 import DROPS, REMOVALS, LineRules, clean

        rules = LineRules(
            max_word_length=sys.maxsize if self.max_word_length == "off" else self.max_word_length,
            min_line_words=0 if self.min_line_words == "off" else self.min_line_words,
            min_sentences=0 if self.min_sentences == "off" else self.min_sentences,
            **self.model_dump(exclude={"when", "max_word_length", "min_line_words", "min_sentences"}),
        )

        def judge(documents: pa.Table) -> Outcome:
            texts, lines, sentences = clean(texts_of(documents), rules)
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


class FineWebQuality(RuleStep):
    """Drops pages that are lists, menus or repeated lines, by FineWeb's own rules."""

    name = "fineweb_quality"

    min_terminal_lines: ShareLimit = 0.12
    """The minimum share of lines that end a sentence.

    As in datatrove, a line with a space or a quote after its full stop doesn't count. In Thai or Lao, any letter does.
    """
    max_short_lines: ShareLimit = 0.67
    """The maximum share of short lines."""
    short_line_length: Length = 30
    """A short line has at most this many characters."""
    max_dup_line_chars: ShareLimit = 0.01
    """The maximum share of characters in repeated lines."""
    max_lines_per_word: RatioLimit = 0.3
    """The maximum ratio of line ends to words."""

    def measure(self, texts: pa.Array) -> "Measuring":
        from beam_tok.curation.kernels.quality import measure_layout

        # A document with more words than this for each line end is not a list. At a limit of 0, one word is enough to
        # decide.
        limit = self.max_lines_per_word
        enough_words = 0.0 if limit == "off" or limit == 0 else min(1 / limit, 2.0**31)
        return measure_layout(texts, self.short_line_length, enough_words)

    def rules(self, found: np.ndarray) -> Rules:
        lines = found["lines"]
        return {
            "empty": lines == 0,
            "line_punct_ratio": Rule(ratio(found["terminal_lines"], lines), "min_terminal_lines"),
            "short_line_ratio": Rule(ratio(found["short_lines"], lines), "max_short_lines"),
            "char_dup_ratio": Rule(ratio(found["dup_line_chars"], found["characters"]), "max_dup_line_chars"),
            "list_ratio": Rule(ratio(found["line_ends"], found["words"]), "max_lines_per_word"),
        }


class FineWeb(Section):
    """Runs the four steps that cleaned FineWeb, on English web text."""

    gopher_repetition: GopherRepetition = Field(default_factory=GopherRepetition)
    """The settings of the step `gopher_repetition`, which runs first."""
    gopher_quality: GopherQuality = Field(default_factory=GopherQuality)
    """The settings of the step `gopher_quality`, which runs second."""
    c4: C4 = Field(default_factory=lambda: C4(terminal_mark=False))
    """The settings of the step `c4`, which runs third, with `terminal_mark` off."""
    fineweb_quality: FineWebQuality = Field(default_factory=FineWebQuality)
    """The settings of the step `fineweb_quality`, which runs last."""

    @field_validator("c4", mode="before")
    @classmethod
    def _without_terminal_mark(cls, given: Any) -> Any:
        is_unset = isinstance(given, Mapping) and given.get("terminal_mark") is None
        return {**given, "terminal_mark": False} if is_unset else given
