"""Writes the tables by which the rules split words, so that no result depends on the Unicode version of a worker.

Run it with an interpreter that has datatrove and spaCy:

    python benchmarks/rule_tables.py > beam_tok/curation/kernels/tables.py

Other tables give other results, so raise the `version` of the four steps with them.
"""

import itertools
import re
import sys
import textwrap
import unicodedata
from collections.abc import Callable, Iterable
from importlib.metadata import version

import spacy
from datatrove.utils.text import PUNCTUATION_SET, TERMINAL_PUNCTUATION
from spacy.attrs import ORTH
from spacy.lang import char_classes
from spacy.pipeline import Sentencizer

TOKENIZER = spacy.blank("en").tokenizer
LONGEST_ENTRY = 16

HEADER = f'''"""Written by benchmarks/rule_tables.py. Do not edit.

Facts from Unicode {unicodedata.unidata_version}, spaCy {version("spacy")} (MIT) and \
datatrove {version("datatrove")} (Apache 2.0).
Classes are ranges of code points, in hexadecimal. In a special case, a middle dot parts the words.
"""
'''


def one_of(characters: str) -> Callable[[str], object]:
    return re.compile(f"[{characters}]").match


CLASSES: dict[str, Callable[[str], object]] = {
    "SPACE": str.isspace,
    "LINE_BREAK": lambda c: c.splitlines() == [""],
    "LETTER": str.isalpha,
    "DECIMAL": str.isdecimal,
    "PUNCTUATION": lambda c: unicodedata.category(c).startswith("P"),
    "SYMBOL": PUNCTUATION_SET.__contains__,
    "TERMINAL": TERMINAL_PUNCTUATION.__contains__,
    "SENTENCE_END": set(Sentencizer.default_punct_chars).__contains__,
    "ALPHA": one_of(char_classes.ALPHA),
    "LOWER": one_of(char_classes.ALPHA_LOWER),
    "UPPER": one_of(char_classes.ALPHA_UPPER),
    "QUOTE": one_of(char_classes.CONCAT_QUOTES),
    "ICON": one_of(char_classes.ICONS),
    "PREFIX": lambda c: TOKENIZER.find_prefix(c + "0"),
    "SUFFIX": TOKENIZER.find_suffix,
    "SHEDS_DOT": lambda c: TOKENIZER.find_suffix(c + ".") == 1,
}


def ranges(belongs: Callable[[str], object]) -> Iterable[str]:
    codes = [code for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000 and belongs(chr(code))]
    for _, run in itertools.groupby(enumerate(codes), lambda pair: pair[1] - pair[0]):
        first, *rest = (code for _, code in run)
        yield f"{first:x}-{rest[-1]:x}" if rest else f"{first:x}"


def special_cases() -> Iterable[str]:
    """Those with a curly apostrophe are left out, since each has a twin with a straight one."""
    for text, words in sorted(TOKENIZER.rules.items()):
        if not text.isspace() and "’" not in text and len(text.encode()) <= LONGEST_ENTRY:
            yield "·".join(word[ORTH] for word in words)


def units() -> list[str]:
    return sorted({unit.replace("\\", "") for unit in [*char_classes.LIST_UNITS, *char_classes.LIST_CURRENCY, "+"]})


def show(name: str, items: Iterable[str]) -> None:
    lines = textwrap.wrap(" ".join(items), 116, break_on_hyphens=False)
    print(f'{name} = r"""', *lines, '"""', sep="\n")


if __name__ == "__main__":
    print(HEADER)
    for name, belongs in CLASSES.items():
        show(name, ranges(belongs))
    show("UNITS", units())
    show("SPECIAL_CASES", special_cases())
