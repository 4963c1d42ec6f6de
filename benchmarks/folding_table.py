"""Store how steps fold each code point and where they break words, so that results don't follow Python's Unicode.

    python -m benchmarks.folding_table

The folding tables of `decontaminate` and near dedup are from Unicode 14.0 (Python 3.11). The word breaks of
`repeated_passages` are from Unicode 16.0 (uniseg 0.10). With another one, raise the step's `version`.
"""

import sys
import unicodedata
from collections.abc import Callable
from pathlib import Path

import numpy as np
from uniseg.emoji import extended_pictographic
from uniseg.wordbreak import word_break

from beam_tok.corpus.dedup import minhash_kernel
from beam_tok.curation.kernels import ngrams, passages
from beam_tok.curation.kernels.ngrams import HALF_WORD, IS_LETTER, JOINER, PUNCTUATION, QUARTER_WORD, SPACE

JOINERS = "'`‘’ʼ-‐._/&"
# Scripts without spaces, by how their characters' names start.
SYLLABLES = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "BOPOMOFO", "YI ")
ALPHABETS = ("THAI", "LAO", "KHMER", "MYANMAR", "TAI ", "NEW TAI")
IDEOGRAPHIC_PLANES = range(0x20000, 0x40000)
INVISIBLE_LETTERS = ("FILLER", "TATWEEL")
QUOTES = "'\"`´‘’‚“”„«»‹›ʼ"
SYMBOLS = "#%&*@/\\^()[]{}·′‰⌈⌉⌊⌋⟨⟩"  # beside those that Unicode calls symbols
MARKS = {
    **dict.fromkeys(".,;:?", minhash_kernel.STOP),
    **dict.fromkeys("-_", minhash_kernel.HYPHEN),
    "!": minhash_kernel.EXCLAMATION,
    "'": minhash_kernel.QUOTE,
}


def is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M")


def fold(character: str) -> str:
    """Plain forms in one case, with no accents or vowel signs, and ASCII digits."""
    if character == "´":  # typed for an apostrophe, but it decomposes to a space
        return "'"
    for _ in range(2):  # a change of case can leave more to decompose, and the reverse
        bare = (part for part in unicodedata.normalize("NFKD", character) if not is_mark(part))
        character = "".join(bare).upper().casefold()
    return "".join(str(unicodedata.decimal(part, part)) for part in character)


def flags_of(character: str) -> int:
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    if character.isspace():
        return SPACE
    if character in JOINERS or category == "Cf" or any(word in name for word in INVISIBLE_LETTERS):
        return JOINER
    if ord(character) in IDEOGRAPHIC_PLANES:  # also those that are yet to be assigned
        return IS_LETTER | SPACE | HALF_WORD
    if category[0] not in "LN":
        return PUNCTUATION
    if name.startswith(SYLLABLES):
        return IS_LETTER | SPACE | HALF_WORD
    if name.startswith(ALPHABETS):
        return IS_LETTER | SPACE | QUARTER_WORD
    return IS_LETTER


def fold_finely(character: str) -> str:
    """Fold for near dedup, which must tell short texts apart: accents and signs stay, and 10³ becomes 10^3."""
    if character in QUOTES:
        return "'"
    if character == "−" or unicodedata.category(character) == "Pd":
        return "-"
    script = unicodedata.decomposition(character).partition(" ")[0]
    for _ in range(2):
        character = unicodedata.normalize("NFKD", character).upper().casefold()
    return {"<super>": "^", "<sub>": "_"}.get(script, "") + character.replace("−", "-")


def fine_kind_of(character: str) -> int:
    category, flags = unicodedata.category(character), flags_of(character)
    if character in MARKS:
        return MARKS[character]
    if is_mark(character):
        return minhash_kernel.IGNORED if "VARIATION SELECTOR" in unicodedata.name(character) else minhash_kernel.LETTER
    if category in ("Sm", "Sc", "So") or character in SYMBOLS:
        return minhash_kernel.SYMBOL
    if not flags & IS_LETTER:
        return minhash_kernel.IGNORED if flags == JOINER else minhash_kernel.SPACE
    if flags & SPACE:
        return minhash_kernel.SYLLABLE
    return minhash_kernel.DIGIT if category[0] == "N" else minhash_kernel.LETTER


def store(path: Path, fold: Callable[[str], str], flags_of: Callable[[str], int]) -> None:
    folded = [fold(chr(code)) for code in range(sys.maxunicode + 1)]
    np.savez_compressed(
        path,
        lengths=np.array([len(parts) for parts in folded], np.uint8),
        flags=np.array([flags_of(part) for parts in folded for part in parts], np.uint8),
        # Mostly zeros, which take no room.
        shifts=np.array([ord(part) - code for code, parts in enumerate(folded) for part in parts], np.int32),
    )


def break_kind_of(character: str) -> int:
    is_whitespace = character.isspace() and character not in "\x1c\x1d\x1e\x1f"  # Python adds these to Unicode's
    flags = passages.PICTOGRAPH * extended_pictographic(character) | passages.WHITESPACE * is_whitespace
    return passages.Break[word_break(character).name] | flags


def main() -> None:
    kinds = np.array([break_kind_of(chr(code)) for code in range(sys.maxunicode + 1)], np.uint8)
    np.savez_compressed(Path(passages.__file__).with_name("word_breaks.npz"), kinds=kinds)
    store(Path(ngrams.__file__).with_name("folding.npz"), fold, flags_of)
    store(Path(minhash_kernel.__file__).with_name("folding.npz"), fold_finely, fine_kind_of)


if __name__ == "__main__":
    main()
