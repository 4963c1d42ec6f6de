"""Telling a text's languages, with Compact Language Detector 2 (CLD2) or with a fastText model."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from beam_tok import languages
from beam_tok.curation.columns import utf8_of
from beam_tok.curation.fasttext_model import PREFIX, Classifier
from beam_tok.errors import import_extra

Shares = dict[str, float]  # by label: a share of the text, or a probability. It is empty if no language was found
Clearance = Callable[[Shares], float]  # how far the shares are from changing the caller's decision


class Sample(NamedTuple):
    """Stretches that are spread over a text."""

    stretches: int
    length: int  # bytes in each
    error: float = 0  # how far a share in the sample is likely to be from that in the whole text, at most

    def covers(self, text: memoryview) -> bool:
        return len(text) <= self.stretches * self.length

    def of(self, text: memoryview) -> str:
        """Return the stretches joined by spaces, or all of a text that is no longer than they are."""
        if self.covers(text):
            return str(text, "utf-8")
        size, length = len(text), self.length
        starts = [int(size * factor - offset) for factor, offset in _starts(self)]
        return b" ".join([text[start : start + length] for start in starts]).decode(errors="ignore")


@functools.cache
def _starts(sample: Sample) -> list[tuple[float, float]]:
    """Return where each stretch starts, as a factor for the text's size and a number of bytes to subtract.

    Each lies in a part of the text of its own, at a place that varies. At even distances, they could all hit one
    language of a text that alternates between two.
    """
    places = [0.25 + 0.5 * ((0.5 + number * 0.618034) % 1) for number in range(sample.stretches)]
    return [((number + place) / sample.stretches, place * sample.length) for number, place in enumerate(places)]


# CLD2 takes time for every byte, so it gets a larger sample only while the last one leaves doubt.
CLD2_SAMPLES = (Sample(6, 100, 0.2), Sample(12, 200, 0.08), Sample(20, 500))
_MODEL_SAMPLE = Sample(10, 1000)
_SCRIPT_SAMPLE = Sample(12, 200)

# CLD2 raises an error on text with control characters or noncharacters.
_PLANE_ENDS = "".join(chr(plane << 16 | end) for plane in range(17) for end in (0xFFFE, 0xFFFF))
_UNSUPPORTED = re.compile(rf"[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ufdd0-\ufdef{_PLANE_ENDS}]")


def _each_text(texts: pa.Array) -> Iterator[memoryview]:
    data, offsets = utf8_of(texts)
    view = data.data
    return (view[start:end] for start, end in pairwise(offsets.tolist()))


class Cld2:
    """Finds up to three languages in a text, each with its share."""

    def __init__(self, feature: str) -> None:
        self._library = import_extra("pycld2", feature=feature, extra="language")
        # The library names more languages than it can detect.
        detected = {code for name, code in self._library.LANGUAGES if name in self._library.DETECTED_LANGUAGES}
        by_code = {code: languages.label_of(code) for code in detected}
        self._by_code = {code: label for code, label in by_code.items() if label != languages.UNKNOWN}
        self.labels = {form for label in self._by_code.values() for form in _forms(label)}

    def detect(self, texts: pa.Array, clearance: Clearance) -> list[Shares]:
        return [self._shares(text, clearance) for text in _each_text(texts)]

    def _shares(self, text: memoryview, clearance: Clearance) -> Shares:
        for sample in CLD2_SAMPLES:
            is_reliable, shares = self._judge(sample.of(text))
            *_, second, first = sorted((0, 0, *shares.values()))
            is_sure = is_reliable and min((first - second) / 2, clearance(shares)) > sample.error - 0.001
            if is_sure or sample.covers(text):
                break
        return shares

    def _judge(self, text: str) -> tuple[bool, Shares]:
        try:
            is_reliable, _, found = self._library.detect(text, isPlainText=True)
        # Such characters are rare, and searching every text for them would add a seventh to the time.
        except self._library.error:
            is_reliable, _, found = self._library.detect(_UNSUPPORTED.sub(" ", text), isPlainText=True)
        percents: dict[str, int] = {}
        for _, code, percent, _ in found:
            if percent and (label := self._by_code.get(code)):
                label = _in_script_of(text, label)
                percents[label] = percents.get(label, 0) + percent
        if 95 <= sum(percents.values()) < 100:  # CLD2 rounds down, so a text in one language gives 99
            percents[next(iter(percents))] += 1
        return is_reliable, {label: percent / 100 for label, percent in percents.items()}


class Model:
    """Gives a text the likeliest language of a fastText model, with its probability."""

    def __init__(self, file: str, name: str) -> None:
        self._classifier = Classifier(file, name)
        self._labels = list(map(_model_label, self._classifier.labels))
        self.is_like_glotlid = all(map(_has_script, self._classifier.labels))

    def detect(self, texts: pa.Array, clearance: Clearance) -> list[Shares]:
        samples = list(map(_MODEL_SAMPLE.of, _each_text(texts)))
        best, scores, _ = self._classifier.predict(pa.array(samples, pa.large_string()))
        found = zip(samples, best.tolist(), scores.tolist(), strict=True)
        return [{} if index < 0 else {self._label(sample, index): score} for sample, index, score in found]

    def _label(self, text: str, index: int) -> str:
        label, leaves_script_open = self._labels[index]
        return _in_script_of(text, label) if leaves_script_open else label


def labels_of_model(names: Iterable[str]) -> set[str]:
    """Return every label that `Model` can give with a model that has these labels of its own."""
    return {form for label, is_open in map(_model_label, names) for form in (_forms(label) if is_open else [label])}


def _has_script(name: str) -> bool:
    return re.fullmatch("[a-z]{3}_[A-Z][a-z]{3}", name.removeprefix(PREFIX)) is not None


def _model_label(name: str) -> tuple[str, bool]:
    """Return the standard label for a model's own, and whether the text has to tell the script."""
    label = languages.label_of(name).removeprefix(PREFIX)
    return label, label in _CHINESE or not _has_script(name)


_CHINESE = ("zh", "zh-Hant")
# The languages that CLD2 and lid.176 find in several scripts, and give one code in all of them.
_SCRIPTS = {
    **dict.fromkeys(("sr", "ro"), ("Latn", "Cyrl")),
    **dict.fromkeys(("az", "kk", "ku", "tk", "tt", "ug", "uz"), ("Latn", "Cyrl", "Arab")),
}
_OTHER_THAN = {
    "Latn": re.compile("[^A-Za-zÀ-ɏ]+"),
    "Cyrl": re.compile("[^\u0400-\u052f]+"),
    "Arab": re.compile("[^\u0600-\u06ff]+"),
}
_HAN = range(0x4E00, 0xA000)


def with_scripts(values: pa.Array, texts: pa.Array, scripts: pa.Array | None = None) -> pa.Array:
    """Add the script to the records' languages that lack one. Other values stay as they are written.

    It is taken from `scripts`, or else from the text if the language is one that detectors find in several.
    """
    if scripts is not None:
        both = pc.binary_join_element_wise(values, scripts, pa.scalar("_", values.type))
        values = pc.if_else(_is_any(both, languages.is_language), both, values)
    is_open = _is_any(values, _needs_text)
    if not is_open.true_count:
        return values
    pairs = zip(_each_text(texts.filter(is_open)), languages.labels_of(values.filter(is_open)).to_pylist(), strict=True)
    found = [_in_script_of(_SCRIPT_SAMPLE.of(text), label) for text, label in pairs]
    return pc.replace_with_mask(values, is_open, pa.array(found, values.type))


def _is_any(values: pa.Array, test: Callable[[str], bool]) -> pa.Array:
    """Mark the values that pass a test, which is called once for each distinct one."""
    return pc.is_in(values, pa.array(filter(test, values.drop_null().unique().to_pylist()), values.type))


def _needs_text(value: str) -> bool:
    return languages.leaves_script_open(value) and languages.label_of(value) in (*_CHINESE, *_SCRIPTS)


def _forms(label: str) -> Iterable[str]:
    """Return the labels that `_in_script_of` may make of this one."""
    if label in _CHINESE:
        return _CHINESE
    return [label, *(languages.with_script(label, script) for script in _SCRIPTS.get(label, ()))]


def _in_script_of(text: str, label: str) -> str:
    """Return the label with the script that most of the text is in, for a language that is written in several."""
    if label in _CHINESE:
        characters = np.frombuffer(text.encode("utf-32-le"), "<u4")
        balance = _han_kinds().take(characters, mode="clip").sum()
        return _CHINESE[int(balance > 0)] if balance else label
    if label in _SCRIPTS:  # by bytes, as CLD2 counts its shares
        sizes = {script: len(_OTHER_THAN[script].sub("", text).encode()) for script in _SCRIPTS[label]}
        return languages.with_script(label, max(sizes, key=sizes.__getitem__)) if any(sizes.values()) else label
    return label


@functools.cache
def _han_kinds() -> NDArray[Any]:
    """Return, by code point, 1 for a character that only Traditional Chinese has, and -1 for only Simplified.

    Big5 is the character set of the one, and GB 2312 that of the other.
    """
    kinds = np.zeros(_HAN.stop + 1, np.int8)
    for encoding, sign in (("big5", 1), ("gb2312", -1)):
        known = "".join(map(chr, _HAN)).encode(encoding, "ignore").decode(encoding)
        kinds[list(map(ord, known))] += sign
    return kinds
