"""One standard label for each human language, however a detector, a record or a user spells it.

A label is a BCP 47 tag: the language's shortest code, and a script only if it isn't the language's usual one. So German
is `de`, Simplified Chinese `zh`, Traditional Chinese `zh-Hant` and romanized Hindi `hi-Latn`. Languages that GlotLID
and FineWeb-2 keep apart have different labels. The codes and names are those of `langcodes`, which is imported late.
"""

import functools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import pyarrow as pa

COLUMN, SCORE = "language", "language_score"
# A column of ours that is not written. The `language` step repeats its score there if the model has GlotLID's labels,
# since FineWeb-2's thresholds are meant for no other score.
GLOTLID_SCORE = "_glotlid_score"
SCRIPT = "language_script"  # FineWeb-2's records have the script in this field, and only the code in `language`
UNKNOWN = "und"

# Where we differ from CLDR's rule, which gives a macrolanguage's two-letter code to its main member (arb is ar).
_CODES = {
    **{"iw": "he", "jw": "jv", "in": "id", "ji": "yi", "mo": "ro", "mol": "ro", "tl": "fil", "bh": "bho"},
    **{"pbt": "ps", "pbu": "pbu", "fat": "fat", "tw": "tw", "eml": "eml", "tok": "tok"},
    # Detectors use these codes of macrolanguages for one member, which is the one that GlotLID names.
    **{"no": "nb", "hmn": "mww", "syr": "syc", "kok": "gom", "chm": "mhr", "bua": "bxr", "bik": "bcl", "zza": "diq"},
    **{"un": UNKNOWN, "xx": UNKNOWN, "zxx": UNKNOWN, "zzp": UNKNOWN},
}
# Whole spellings of CLD2, lid.176 and Wikipedia, and names that the library lacks or reads otherwise.
_SPELLINGS = {
    **{"__label__als": "gsw", "xx-bugi": "bug-Bugi", "xx-goth": "got", "chineset": "zh-Hant", "unknown": UNKNOWN},
    **{"zh-yue": "yue", "zh-min-nan": "nan-Latn", "zh-classical": "lzh", "be-x-old": "be", "bat-smg": "sgs"},
    **{"fiu-vro": "vro", "roa-rup": "rup", "norwegian bokmal": "nb", "bokmal": "nb", "norwegian_n": "nn"},
    **{"laothian": "lo", "ndebele": "nr", "rhaeto_romance": "rm", "seselwa": "crs", "siswant": "ss", "tonga": "to"},
    **{"volapuk": "vo", "x_buginese": "bug-Bugi", "x_gothic": "got", "x_klingon": "tlh", "ku-arab": "ckb"},
}
# The usual script of languages that have several and for which CLDR names none, or one that the web rarely uses.
_USUAL_SCRIPTS = {
    code: script
    for script, codes in {
        "Latn": "blt bsq ccp cmo crh crk csw ctd fub gmv gof hak hnj hoc kby lad lfn mww nan nnp non nst rhg rmn rmy "
        "shi swb ttq wal zdj",
        **{"Cans": "ojb", "Cyrl": "tkr", "Grek": "grc", "Kali": "kyu", "Telu": "wsg", "Tfng": "tzm", "Thai": "nod"},
    }.items()
    for code in codes.split()
}
_SCRIPTS = {"Hang": "Kore", "Hans": "Hani", "Hant": "Hani"}  # only the Chinese of `zh` has two labels
_TRADITIONAL_REGIONS = ("TW", "HK", "MO")
# Programming languages whose names would be taken for a human language's code or name. `hy` and `io` in lower case are
# the usual codes of Armenian and Ido, and `asm` and `pan` are how Common Crawl spells Assamese and Punjabi.
_PROGRAMMING = frozenset("asm boo e hy io kal kaya logo mako mina moo nasal neko pan savi tal".split())
_TAG = re.compile(r"([a-z]{2,3})(?:[-_]([a-z]{4}))?(?:[-_]([a-z]{2}|\d{3}))?", re.ASCII | re.IGNORECASE)
_FIRST_ITEM = re.compile(r"""\[?\s*["']?([^,"'\]]*)["']?[,\]]""")
_LONGEST = 100  # characters; no longer value is a language


class _Language(NamedTuple):
    code: str
    script: str | None  # None if the spelling leaves it open
    region: str | None
    is_norwegian: bool  # spelled as Norwegian in general, which is Bokmål in a record and both forms in a setting

    @property
    def label(self) -> str:
        usual = _usual_script(self.code)
        return self.code if usual is None or self.script in (None, usual) else f"{self.code}-{self.script}"


def label_of(value: str) -> str:
    """Return the label for a detector's or a record's language. Anything else, such as `Python`, stays as it is."""
    return language.label if (language := _parse(value)) else value


def labels_of(values: "pa.Array") -> "pa.Array":
    """Apply `label_of` to an array of strings. Nulls stay null."""
    import pyarrow as pa  # loading a config imports this module, and must stay quick

    encoded = values.dictionary_encode()
    return pa.array(map(label_of, encoded.dictionary.to_pylist()), values.type).take(encoded.indices)


def is_language(name: str) -> bool:
    """Whether this is a code or an English name of a human language."""
    return _parse(name) is not None


def leaves_script_open(value: str) -> bool:
    """Whether this spells a language without saying its script. `cmn_Hani` does, as it is both kinds of Chinese."""
    return (language := _parse(value)) is not None and language.script is None


def covers(name: str, value: str) -> bool:
    """Whether a name that a user wrote includes a label, or a record's own spelling of a language.

    A name without a script includes every script, and `no` includes Bokmål and Nynorsk. A region counts only if both
    have one. Text that is no human language includes only itself.
    """
    wanted, found = _parse(name), _parse(value)
    if wanted is None or found is None:
        return name == value
    if wanted.region and found.region and wanted.region != found.region:
        return False
    if wanted.script:
        return wanted.label == found.label
    return found.code == wanted.code or (wanted.is_norwegian and found.code == "nn")


def closest_name(names: Iterable[str], label: str) -> str | None:
    """Return the narrowest of a setting's names that covers a label: `zh-Hant` before `zh`, and `nb` before `no`."""

    def breadth(name: str) -> tuple[bool, bool]:
        language = _parse(name)
        return (language.is_norwegian, language.script is None) if language else (False, False)

    return min((name for name in names if covers(name, label)), key=breadth, default=None)


def with_script(label: str, script: str) -> str:
    """Return the label of the same language in a script, which is given by its ISO 15924 code."""
    return label_of(f"{label.partition('-')[0]}-{script}")


def english_name(label: str) -> str:
    """Return a label's name, such as `Chinese (Traditional)`. Text that is no human language stays as it is."""
    import langcodes

    if (language := _parse(label)) is None:
        return label
    code, _, script = language.label.partition("-")
    return langcodes.Language.make(code, script=script or None).display_name()


@functools.lru_cache(maxsize=16384)
def _parse(value: str) -> _Language | None:
    """Read a code or a name. Of a list, such as Common Crawl's `deu,eng`, the first item is the main language."""
    if len(value) > _LONGEST:
        return None
    first = match[1] if (match := _FIRST_ITEM.match(value)) else value
    return _parse_one(value.strip()) or _parse_one(first.strip())


def _parse_one(text: str) -> _Language | None:
    if text.lower() in _PROGRAMMING:
        return _from_tag(text) if text.islower() else None
    text = _SPELLINGS.get(text.lower(), text).removeprefix("__label__")
    return _from_tag(text) or _from_name(text)


def _from_tag(text: str) -> _Language | None:
    from langcodes import data_dicts

    if not (match := _TAG.fullmatch(text)):
        return None
    written, script, region = match[1], match[2] and match[2].title(), match[3] and match[3].upper()
    short = _two_letter_codes().get(written.lower(), written.lower())
    main_member_of = data_dicts.NORMALIZED_MACROLANGUAGES.get(short, "")
    code = _CODES.get(short, main_member_of if len(main_member_of) == 2 else short)
    if not (short in _CODES or data_dicts.VALIDITY.match(code) or (script and len(code) == 3)):
        return None
    # Nearly any three letters are some language's code, so `Lua` or `SQL` counts only in lower case.
    if len(code) == 3 and len(written) == 3 and not (written.islower() or script):
        return None
    if script and script not in data_dicts.ALL_SCRIPTS:
        return None
    if code == "zh":
        by_region = region and ("Hant" if region in _TRADITIONAL_REGIONS else "Hans")
        return _Language(code, by_region if script in (None, "Hani") else script, None, False)
    return _Language(code, _SCRIPTS.get(script, script), region, short == "no")


def _from_name(text: str) -> _Language | None:
    from language_data import names

    name = re.sub("^chinese (simplified|traditional)$", r"\1 chinese", names.normalize_name(text.replace("_", " ")))
    tag = names.name_to_code("language", name, "en")
    # The library also accepts any text that starts with a name, and would take `Javanese cuisine` for a language.
    return _from_tag(tag) if tag and name in names.TRIES["en/name_to_language"] else None


@functools.cache
def _two_letter_codes() -> dict[str, str]:
    from langcodes import data_dicts

    pairs = (*data_dicts.LANGUAGE_ALPHA3.items(), *data_dicts.LANGUAGE_ALPHA3_BIBLIOGRAPHIC.items())
    return {long: short for short, long in pairs if len(short) == 2}


def _usual_script(code: str) -> str | None:
    """Return the script that a label leaves out, or None for a language that is known in only one."""
    from langcodes import data_dicts

    if code == UNKNOWN or (likely := data_dicts.LIKELY_SUBTAGS.get(code)) is None or code in _USUAL_SCRIPTS:
        return _USUAL_SCRIPTS.get(code)
    script = likely.split("-")[1]
    return script if code == "zh" else _SCRIPTS.get(script, script)
