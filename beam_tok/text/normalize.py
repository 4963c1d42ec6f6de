"""Opt-in changes to text. Each finds the documents that need it by a fast scan, and rewrites only those."""

import unicodedata
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.blocks import Mask
from beam_tok.config import NormalizeConfig

# What Python's str.isspace calls whitespace; RE2's \s is ASCII only.
_SPACES_BUT_BLANK = r"\t-\r\x1c-\x1f\x{85}\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}"
_SPACE = f"[ {_SPACES_BUT_BLANK}]"
_CONTROL = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x{9f}]"

_Rewrite = tuple[
    Callable[[pa.Array], pa.Array], Callable[[pa.Array], pa.Array]
]  # which texts, and what becomes of them


def as_mask(flags: pa.Array) -> Mask:
    """A null counts as false."""
    return np.asarray(pc.fill_null(flags, False).to_numpy(zero_copy_only=False))


def is_blank(texts: pa.Array) -> Mask:
    return ~as_mask(pc.and_(pc.greater(pc.binary_length(texts), 0), pc.invert(pc.utf8_is_space(texts))))


def _replacing(pattern: str, replacement: str, *, found_by: str | None = None) -> _Rewrite:
    return (
        lambda texts: pc.match_substring_regex(texts, found_by or pattern),
        lambda texts: pc.replace_substring_regex(texts, pattern, replacement),
    )


def _composing(form: Literal["NFC", "NFKC"]) -> _Rewrite:
    # Python's version skips text that is already normal, which makes it many times faster than Arrow's.
    return (
        lambda texts: pc.invert(pc.string_is_ascii(texts)),
        lambda texts: pa.array([unicodedata.normalize(form, text) for text in texts.to_pylist()], texts.type),
    )


def _rewrites(config: NormalizeConfig) -> Iterator[_Rewrite]:
    if config.line_ends:
        yield _replacing(r"\r\n?", "\n")
    if config.control_characters:
        yield _replacing(_CONTROL, "")
    if config.unicode != "none":
        yield _composing("NFC" if config.unicode == "nfc" else "NFKC")
    if config.collapse_whitespace:
        yield _replacing(f"{_SPACE}{{2,}}|[{_SPACES_BUT_BLANK}]", " ")
    elif most := config.max_whitespace:
        yield _replacing(f"({_SPACE}{{{most}}}){_SPACE}+", r"\1", found_by=f"{_SPACE}{{{most + 1}}}")


def normalize_texts(texts: pa.Array, config: NormalizeConfig) -> tuple[pa.Array, int]:
    """Return the normalized texts, and how many of them changed."""
    result = texts
    for find, rewrite in _rewrites(config):
        found = find(result)
        if found.true_count:
            before = result.filter(found)
            if not (after := rewrite(before)).equals(before):
                result = pc.replace_with_mask(result, found, after)
    if config.strip:
        result = pc.utf8_trim_whitespace(result)
    return result, 0 if result is texts else int(pc.not_equal(texts, result).true_count)
