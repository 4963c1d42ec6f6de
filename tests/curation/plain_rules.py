"""The rules of the `fineweb` preset in plain Python, slow and easy to check, to compare the kernels with."""

import itertools
import re
from collections import Counter

from icu4py.breakers import WordBreaker

from beam_tok.curation.kernels import lexicon, tables


def _class(ranges):
    return "".join("-".join(f"\\U{int(end, 16):08x}" for end in span.split("-")) for span in ranges.split())


ALPHA, LOWER, UPPER, QUOTE, ICON = map(_class, (tables.ALPHA, tables.LOWER, tables.UPPER, tables.QUOTE, tables.ICON))
SPECIALS = {
    case.replace("·", ""): case.split("·")
    for case in (tables.SPECIAL_CASES + tables.SPECIAL_CASES.replace("'", "’")).split()
    if len(case.replace("·", "").encode()) <= 16
}
PREFIX = re.compile(rf"[{_class(tables.PREFIX)}]|\+(?![0-9])|\.\.+|(US|C|A)\$|")
SUFFIX = re.compile(
    rf"(……|[{_class(tables.SUFFIX)}]|\.\.+|['’][sS]|(?<=[0-9])({'|'.join(map(re.escape, tables.UNITS.split()))})"
    rf"|((?<=[{_class(tables.SHEDS_DOT)}])|(?<=[{UPPER}]{{2}})|(?<=°[CFK]))\.|)$"
)
INFIX = re.compile(
    rf"\.\.+|[…{ICON}]|(?<=[0-9])[-+*^](?=[0-9-])|(?<=[{LOWER}{QUOTE}])\.(?=[{UPPER}{QUOTE}])"
    rf"|(?<=[{ALPHA}]),(?=[{ALPHA}])|(?<=[{ALPHA}0-9])(-{{1,3}}|——?|[–~:<>=/])(?=[{ALPHA}])"
)
HOST, LETTER, DECIMAL = "A-Za-z0-9\xa1-\uffff", _class(tables.LETTER), _class(tables.DECIMAL)
NUMBER = rf"(?:(?=[{HOST}])[{DECIMAL}])"
URL = re.compile(
    rf"([{LETTER}{DECIMAL}_+.-]{{2,}}://)?(.+@)?"
    rf"(({NUMBER}{{1,3}}\.){{3}}{NUMBER}{{1,3}}|(([{HOST}][{HOST}_-]{{0,62}})?[{HOST}]\.)+((?=[{HOST}])[{LOWER}]){{2,64}})"
    rf"(:{NUMBER}{{2,5}})?([/?#].*)?"
)
has_letter = re.compile(f"[{LETTER}]").search
is_real = re.compile(f"[^{_class(tables.SYMBOL)}]").search
is_punctuation = re.compile(f"[{_class(tables.PUNCTUATION)}]+").fullmatch
is_terminal = re.compile(f"[{_class(tables.TERMINAL)}]").fullmatch
ends_sentence = re.compile(f"[{_class(tables.SENTENCE_END)}]").fullmatch
POLICIES = "terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies"


def _characters(kind):
    return _class(lexicon._RANGES[kind])


UNSPACED, DIVIDER, NOT_LATIN, UNMARKED_END = map(
    _characters, (lexicon.UNSPACED, lexicon.DIVIDER, lexicon.NOT_LATIN, lexicon.UNMARKED_END)
)


def is_written_in(text, characters):
    return len("".join(re.findall(f"[{characters}]", text)).encode()) > 0.1 * len(text.encode())


def with_spaces(text):
    def replace(found):
        run, divider, _ = found.groups()
        words = list(WordBreaker(f"漢字\n{run}", "und"))[2:] if run else []
        own = "".join(f" {word}" for word in words) or divider.replace("\u200b", " ")
        return own + " " * bool(found[3])

    return re.sub(f"(?:([{UNSPACED}]+)|([{DIVIDER}]))(?=([{LETTER}{DECIMAL}]?))", replace, text)


def words_of(text):
    return _words_between_spaces(with_spaces(text) if is_written_in(text, UNSPACED + DIVIDER) else text)


def _words_between_spaces(text):
    return [word for chunk in text.split() for word in _rejoined(list(filter(None, _peeled(chunk))))]


def _peeled(chunk):
    if chunk in SPECIALS:
        return SPECIALS[chunk]
    prefix = PREFIX.match(chunk)[0]
    suffix = SUFFIX.search(chunk[len(prefix) :])[0]
    if prefix and chunk.removeprefix(prefix) in SPECIALS:
        suffix = ""
    elif suffix and chunk.removesuffix(suffix) in SPECIALS:
        prefix = ""
    if prefix or suffix:
        return [prefix, *_peeled(chunk[len(prefix) : len(chunk) - len(suffix)]), suffix]
    cuts = [0, *(at for infix in INFIX.finditer(chunk) for at in infix.span()), len(chunk)]
    return [chunk] if URL.fullmatch(chunk) else [chunk[start:end] for start, end in itertools.pairwise(cuts)]


def _rejoined(words):
    while words:
        size = next((size for size in range(min(len(words), 16), 1, -1) if "".join(words[:size]) in SPECIALS), 1)
        yield from SPECIALS["".join(words[:size])] if size > 1 else words[:1]
        words = words[size:]


def _share(part, whole):
    return part / whole if whole else float("nan")


def _repeats(items):
    return [item for item, count in Counter(items).items() for _ in range(count - 1)]


def _size(items):
    return sum(map(len, items))


def _top_gram(words, n):
    grams = Counter(" ".join(words[at : at + n]) for at in range(len(words) - n + 1))
    return sum(len(gram) * count for gram, count in grams.most_common(1))


def _repeated_grams(words, n):
    seen, size, at = set(), 0, 0
    while len(gram := tuple(words[at : at + n])) == n:
        size, at = (size + _size(gram), at + n) if gram in seen else (size, at + 1)
        seen.add(gram)
    return size


# Each of the next three gives, for each of a step's rules: the setting that is its limit, and the text's measure.


def gopher_repetition(text, step):
    words, text = words_of(text), text.replace("\r\n", "\n")
    paragraphs, lines = re.split("\n\n+", text.strip()), re.split("\n+", text)
    return {
        "dup_para_frac": ("max_dup_paragraphs", _share(len(_repeats(paragraphs)), len(paragraphs))),
        "dup_para_char_frac": ("max_dup_paragraph_chars", _share(_size(_repeats(paragraphs)), len(text))),
        "dup_line_frac": ("max_dup_lines", _share(len(_repeats(lines)), len(lines))),
        "dup_line_char_frac": ("max_dup_line_chars", _share(_size(_repeats(lines)), len(text))),
        **{f"top_{n}_gram": (f"max_top_{n}_gram", _share(_top_gram(words, n), len(text))) for n in (2, 3, 4)},
        **{
            f"duplicated_{n}_n_grams": (f"max_dup_{n}_grams", _share(_repeated_grams(words, n), len(text)))
            for n in range(5, 11)
        },
    }


def gopher_quality(text, step):
    words, lines = words_of(text), [line.strip() for line in text.splitlines()]
    real = list(filter(is_real, words))
    bullets = sum(line.startswith(("•", "-")) for line in lines)
    trailing_off = sum(line.endswith(("...", "…")) for line in lines)
    return {
        "short_doc": ("min_words", len(real)),
        "long_doc": ("max_words", len(real)),
        "below_avg_threshold": ("min_mean_word_length", _share(_size(real), len(real))),
        "above_avg_threshold": ("max_mean_word_length", _share(_size(real), len(real))),
        "too_many_hashes": ("max_hashes_per_word", _share(text.count("#"), len(words))),
        "too_many_ellipsis": ("max_ellipses_per_word", _share(text.count("...") + text.count("…"), len(words))),
        "too_many_bullets": ("max_bullet_lines", _share(bullets, len(lines))),
        "too_many_end_ellipsis": ("max_ellipsis_lines", _share(trailing_off, len(lines))),
        "below_alpha_threshold": ("min_alpha_words", _share(len(list(filter(has_letter, words))), len(words))),
        "enough_stop_words": ("min_stop_words", len(set(words) & set(step.stop_words))),
    }


def fineweb_quality(text, step):
    other_ends = UNMARKED_END if is_written_in(text, UNMARKED_END + DIVIDER) else "."
    words, text = words_of(text), text.replace("\r\n", "\n")
    lines = [line for line in text.split("\n") if line.strip()]
    short = sum(len(line) <= step.short_line_length for line in lines)
    terminal = sum(bool(is_terminal(line[-1]) or re.match(f"[{other_ends}]", line[-1])) for line in lines)
    return {
        "line_punct_ratio": ("min_terminal_lines", _share(terminal, len(lines))),
        "short_line_ratio": ("max_short_lines", _share(short, len(lines))),
        "char_dup_ratio": ("max_dup_line_chars", _share(_size(_repeats(lines)), len(text.replace("\n", "")))),
        "list_ratio": ("max_lines_per_word", _share(text.count("\n"), len(words))),
    }


def sentences_in(line, is_foreign):
    if is_foreign:
        line = re.sub(f"(?![.?!])[{_class(tables.TERMINAL)}\u0f0d-\u0f11]", " . ", line)
        line = re.sub("([\u0e01-\u0edf]) +([\u0e01-\u0edf])", r"\1 . \2", line)
    count, has_ended = 1, False
    for word in words_of(line):
        if ends_sentence(word):
            has_ended = True
        elif has_ended and not is_punctuation(word):
            count, has_ended = count + 1, False
    return count


def _c4_rule(line, words, step, is_foreign):
    marks = f"{_class(tables.TERMINAL)}{UNMARKED_END}”’“»」』" if is_foreign else ""
    folded = line.encode().lower().decode()
    ends_well = re.match(f"[.?!\"'{marks}]", line[-1:]) and not line.endswith("...")
    broken = {
        "too_long_word": any(len(word) > step.max_word_length for word in words),
        "no_terminal_punc": step.terminal_mark and not ends_well,
        "too_few_words": len(words) < step.min_line_words,
        "lorem_ipsum": step.lorem_ipsum and "lorem ipsum" in folded,
        "javascript": step.javascript and "javascript" in folded,
        "curly_bracket": step.curly_bracket and "{" in line,
        "policy": step.policy and any(phrase in folded for phrase in POLICIES),
    }
    return next((rule for rule, is_broken in broken.items() if is_broken), None)


def c4(text, step):
    """The rule that drops the text, the lines that are kept, and the rule of each removed line."""
    kept, removed = [], []
    is_foreign = is_written_in(text, NOT_LATIN)
    spaced = with_spaces(text) if is_foreign and is_written_in(text, UNSPACED + DIVIDER) else text
    for line, words in zip(map(str.strip, text.splitlines()), map(str.split, spaced.splitlines()), strict=True):
        cleaned = re.sub(rf"\[([{DECIMAL}]*|edit|citation needed)]", "", line) if step.remove_citations else line
        rule = _c4_rule(cleaned, words, step, is_foreign)
        if rule in ("lorem_ipsum", "curly_bracket"):
            return rule, kept, removed
        removed.append(rule) if rule else kept.append(cleaned)
    sentences = sum(sentences_in(line, is_foreign) for line in kept)
    return "too_few_sentences" if sentences < step.min_sentences else None, kept, removed
