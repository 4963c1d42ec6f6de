"""The `normalize` step's opt-in changes to text.

One scan finds the texts that may change, and only those are rewritten.
"""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.config import NormalizeConfig
from beam_tok.curation.columns import texts_of
from beam_tok.curation.dependencies import Watch
from beam_tok.curation.step import Judge, Outcome, Step

# What Python's str.isspace calls whitespace; RE2's \s is ASCII only.
_SPACE = r"[\t-\r\x1c-\x20\x{85}\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}]"
_CONTROL = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x{9f}]"
# A text may have a long run of combining marks if `_SAMPLES` characters in a row, taken at this stride, are marks.
_STRIDE, _SAMPLES = 64, 6


class _Rewrite(NamedTuple):
    trigger: str  # a pattern that matches in every text that this rewrite changes
    apply: Callable[[pa.Array], pa.Array]


class Normalize(Step):
    """Applies the `normalize` settings. Every source of text has this step, because it also drops blank texts."""

    name = "normalize"
    may_repeat = True
    rewrites = True
    fits_parts = True

    settings: NormalizeConfig

    @property
    def only_rewrites(self) -> bool:
        return self.settings.model_dump() != NormalizeConfig().model_dump()

    def depends_on(self, watch: Watch) -> dict[str, str]:
        tables = {"the version of Python's Unicode tables": unicodedata.unidata_version}
        return {} if self.settings.unicode == "none" else tables

    def load(self, files: Mapping[str, str]) -> Judge:
        return lambda documents: Outcome(text=normalize_texts(texts_of(documents), self.settings))


def _rewritten(texts: pa.Array, found: pa.Array, rewrite: Callable[[pa.Array], pa.Array]) -> pa.Array:
    if not found.true_count:
        return texts
    before = texts.filter(found)
    return texts if (after := rewrite(before)).equals(before) else pc.replace_with_mask(texts, found, after)


def _replacing(pattern: str, by: str, trigger: str) -> _Rewrite:
    def replace(texts: pa.Array) -> pa.Array:
        found = pc.match_substring_regex(texts, trigger)
        return _rewritten(texts, found, lambda own: pc.replace_substring_regex(own, pattern, by))

    return _Rewrite(trigger, replace)


@functools.cache
def _mark_runs(decomposed: Literal["NFD", "NFKD"]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return two patterns: a fast one for a sample of a text's characters, and one for long runs of combining marks."""
    candidates = (c for c in map(chr, range(0x20000)) if unicodedata.combining(c) or unicodedata.decomposition(c))
    marks = "".join(c for c in candidates if all(map(unicodedata.combining, unicodedata.normalize(decomposed, c))))
    # `re` tests characters past U+FFFF one range at a time, so the fast pattern accepts that whole plane.
    basic = "".join(c for c in marks if c <= "\uffff")
    return re.compile(f"[{basic}\U00010000-\U0001ffff]{{{_SAMPLES}}}"), re.compile(f"[{marks}]{{8,}}")


def normalized(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Normalize a text in linear time.

    Python orders combining marks by insertion sort, which is quadratic, so long runs of them are sorted first.
    """
    decomposed: Literal["NFD", "NFKD"] = "NFD" if form == "NFC" else "NFKD"

    def in_order(run: re.Match[str]) -> str:
        marks = "".join(unicodedata.normalize(decomposed, mark) for mark in run[0])
        return "".join(sorted(marks, key=unicodedata.combining))

    trigger, runs = _mark_runs(decomposed)
    return unicodedata.normalize(form, runs.sub(in_order, text) if trigger.search(text[::_STRIDE]) else text)


def _composing(form: Literal["NFC", "NFKC"]) -> _Rewrite:
    def compose(texts: pa.Array) -> pa.Array:
        # Python's version skips text that is already normal, which makes it many times faster than Arrow's.
        changed = [None if (new := normalized(form, text)) is text else new for text in texts.to_pylist()]
        return pc.coalesce(pa.array(changed, texts.type), texts)

    return _Rewrite(r"[^\x00-\x7f]", lambda texts: _rewritten(texts, pc.invert(pc.string_is_ascii(texts)), compose))


def _rewrites(config: NormalizeConfig) -> Iterator[_Rewrite]:
    if config.line_ends:
        yield _replacing(r"\r\n?", "\n", r"\r")
    if config.control_characters:
        yield _replacing(_CONTROL, "", _CONTROL)
    if config.unicode != "none":
        yield _composing("NFC" if config.unicode == "nfc" else "NFKC")
    if config.collapse_whitespace:
        yield _replacing(f"{_SPACE}+", " ", _SPACE)
    elif most := config.max_whitespace:
        yield _replacing(f"({_SPACE}{{{most}}}){_SPACE}+", r"\1", f"{_SPACE}{{{most + 1}}}")


def normalize_texts(texts: pa.Array, config: NormalizeConfig) -> pa.Array:
    rewrites = list(_rewrites(config))

    def apply_all(own: pa.Array) -> pa.Array:
        return functools.reduce(lambda so_far, rewrite: rewrite.apply(so_far), rewrites, own)

    if len(rewrites) > 1:
        result = _rewritten(texts, pc.match_substring_regex(texts, "|".join(r.trigger for r in rewrites)), apply_all)
    else:
        result = apply_all(texts)
    return pc.utf8_trim_whitespace(result) if config.strip else result
