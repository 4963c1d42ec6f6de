"""Writes the data of the `fineweb2` step: each language's limits, and how its words differ from English ones.

Run it with an interpreter that has datatrove, spaCy and PyYAML, on a checkout of github.com/huggingface/fineweb-2:

    python benchmarks/fineweb2_tables.py FINEWEB2/configs beam_tok/curation

Other data gives other results, so raise the `version` of the step with it.
"""

import csv
import gzip
import json
import re
import sys
import unicodedata
from importlib.metadata import version
from pathlib import Path
from typing import Any

import spacy
import yaml
from datatrove.utils._import_utils import ASSETS_PATH
from spacy.attrs import ORTH
from spacy.lang import char_classes

LONGEST_ENTRY = 16
MOST_SPECIAL_CASES = 3000  # the lexicon has 4,096 slots

# Our splitter for each of datatrove's tokenizers that isn't one of spaCy's rule-based ones. Stanza's tokenizers are
# neural models, so spaCy's multilingual rules stand in for them.
BY_CODE = {"zh": "chinese", "ja": "japanese", "lzh": "chinese", "vi": "vietnamese"}
BY_TOKENIZER = {
    **dict.fromkeys([f"{name}Tokenizer" for name in ("Thai", "Lao", "Khmer", "Burmese", "Tibetan")], "unspaced"),
    **{"KiwiTokenizer": "korean", "IndicNLPTokenizer": "indic"},
}

# The tokenizers differ only in these characters.
CHARACTERS = [chr(code) for code in (*range(0x21, 0x3100), *range(0xFB00, 0xFFF0)) if not chr(code).isspace()]
MARKS = [c for c in CHARACTERS if unicodedata.category(c)[0] in "PS" and not re.match(f"[{char_classes.ICONS}]", c)]
UPPER = [c for c in CHARACTERS if re.match(f"[{char_classes.ALPHA_UPPER}]", c)]


def splitter_name(assigned: dict[str, str]) -> str:
    usual = assigned["tok_code"] if assigned["type"] == "SpaCyTokenizer" else "xx"
    return BY_TOKENIZER.get(assigned["type"]) or BY_CODE.get(assigned["tok_code"], usual)


def limits(published: dict[str, Any]) -> dict[str, Any]:
    """Return FineWeb-2's config for one language under the names of our settings. To Gopher's filters, 0 means off."""
    return {
        "min_glotlid_score": published["language_score"],
        "gopher_repetition": {
            "max_dup_lines": published["dup_line_frac"] or "off",
            **{f"max_top_{n}_gram": limit for n, limit in published["top_n_grams"]},
            **{f"max_dup_{n}_grams": limit for n, limit in published["dup_n_grams"]},
        },
        "fineweb_quality": {
            "min_terminal_lines": published["line_punct_thr"] if published["line_punct_thr"] > 0 else "off",
            "max_lines_per_word": published["new_line_ratio"],
        },
        "gopher_quality": {
            "min_mean_word_length": published["min_avg_word_length"] or "off",
            "max_mean_word_length": published["max_avg_word_length"] or "off",
            "min_alpha_words": published["max_non_alpha_words_ratio"] or "off",
            "stop_words": [word for word in published["stopwords"] if len(word.split()) == 1],
        },
    }


def classes(tokenizer: Any) -> dict[str, set[str]]:
    """Find out by trial which characters a tokenizer treats in each of the ways that our kernel knows."""

    def words(text: str) -> list[str]:
        return [token.text for token in tokenizer(text)]

    return {
        "prefix": {c for c in MARKS if tokenizer.find_prefix(c + "0") == 1},
        "suffix": {c for c in MARKS if tokenizer.find_suffix("qzx" + c) == 1} - {"."},
        "sheds_dot": {c for c in CHARACTERS if tokenizer.find_suffix(c + ".") == 1},
        "upper": {c for c in UPPER if tokenizer.find_suffix(c + c + ".") == 1},
        "operator": {c for c in MARKS if words(f"17{c}23") == ["17", c, "23"]},
        "separator": {c for c in MARKS if words(f"qzx{c}qzx") == ["qzx", c, "qzx"]},
        "elision": {c for c in MARKS if words(f"qzx{c}qzx") == [f"qzx{c}", "qzx"]},
    }


def splitter(code: str, english: dict[str, set[str]]) -> dict[str, Any]:
    tokenizer = spacy.blank(code).tokenizer
    cases = [
        " ".join(word[ORTH] for word in words)
        for text, words in tokenizer.rules.items()
        if len(text.encode()) <= LONGEST_ENTRY and len(text.split()) == 1 and not (text.isalpha() and len(words) == 1)
    ]
    return {
        "flipped": {name: "".join(sorted(found ^ english[name])) for name, found in classes(tokenizer).items()},
        "special_cases": sorted(sorted(cases, key=lambda case: (len(case), case))[:MOST_SPECIAL_CASES]),
    }


def store(path: Path, content: dict[str, Any]) -> None:
    path.write_bytes(gzip.compress(json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode(), mtime=0))


def main(configs: Path, package: Path) -> None:
    with open(Path(ASSETS_PATH, "tokenizer_assignment.csv"), encoding="utf-8") as file:
        names = {f"{row['code_3']}_{row['script']}": splitter_name(row) for row in reversed(list(csv.DictReader(file)))}
    languages = {
        path.stem: {"splitter": names.get(path.stem, "xx"), **limits(yaml.safe_load(path.read_bytes()))}
        for path in sorted(configs.glob("*.yml"))
    }
    credit = (
        "The limits and stop words are FineWeb-2's (Hugging Face, github.com/huggingface/fineweb-2, Apache 2.0). "
        f"The choice of splitter follows datatrove {version('datatrove')} (Apache 2.0)."
    )
    store(package / "steps/fineweb2_limits.json.gz", {"credit": credit, "languages": languages})
    codes = {each["splitter"] for each in languages.values()} - {"en", *BY_CODE.values(), *BY_TOKENIZER.values()}
    english = classes(spacy.blank("en").tokenizer)
    splitters = {code: splitter(code, english) for code in sorted(codes)}
    credit = f"Facts about the tokenizers of spaCy {version('spacy')} (MIT)."
    store(package / "kernels/splitters.json.gz", {"credit": credit, "splitters": splitters})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
