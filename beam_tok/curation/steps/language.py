"""The `filter.languages` step, which uses Compact Language Detector 2."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.arrays import Mask
from beam_tok.block import LANGUAGE
from beam_tok.curation.columns import texts_of
from beam_tok.curation.step import Finding, Judge, Launch, Outcome, Step
from beam_tok.errors import ConfigError, import_extra, suggest

CHARACTERS_LOOKED_AT = 10_000

_ISO_CODES = {"iw": "he", "jw": "jv", "zh-Hant": "zh"}  # for the detector's codes that differ from ISO's
_ALIASES = {"zh-cn": "zh", "zh-tw": "zh", "fil": "tl", "nynorsk": "nn"}
# The detector's "no" is Bokmål alone, while ISO's also covers Nynorsk.
_NORWEGIAN = {"no": {"no", "nn"}, "norwegian": {"no", "nn"}, "nb": {"no"}}
# The detector raises an error on text with control characters or noncharacters.
_PLANE_ENDS = "".join(chr(plane << 16 | end) for plane in range(17) for end in (0xFFFE, 0xFFFF))
_UNSUPPORTED = re.compile(rf"[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ufdd0-\ufdef{_PLANE_ENDS}]")


class Language(Step):
    name = "filter.languages"
    may_repeat = True
    libraries = ("pycld2",)
    extra = "language"

    languages: tuple[str, ...]
    threshold: float

    def pack_files(self, launch: Launch) -> dict[str, bytes]:
        _Detector(self.languages, self.threshold)  # raises an error for an unknown language
        return {}

    def load(self, files: Mapping[str, str]) -> Judge:
        detector = _Detector(self.languages, self.threshold)

        def judge(documents: pa.Table) -> Outcome:
            texts = texts_of(documents)

            def explain(reason: str, row: int) -> Finding:
                wanted = f"{self.threshold:.0%} {' or '.join(self.languages)}"
                return Finding(f"detected {detector.describe(texts.slice(row, 1))}; wanted: {wanted}")

            return Outcome({LANGUAGE: detector.rejects(texts)}, explain=explain)

        return judge


def _heads(texts: pa.Array) -> list[str]:
    return list(pc.utf8_slice_codeunits(texts, 0, CHARACTERS_LOOKED_AT).to_pylist())


class _Detector:
    def __init__(self, languages: Sequence[str], threshold: float) -> None:
        self._detector = import_extra("pycld2", feature="filter.languages", extra=Language.extra)
        # The library names more languages than it can detect.
        detected = [pair for pair in self._detector.LANGUAGES if pair[0] in self._detector.DETECTED_LANGUAGES]
        by_name = {name.lower(): _ISO_CODES.get(code, code) for name, code in detected}
        codes = by_name | {code.lower(): code for code in by_name.values()} | _ALIASES
        known = {name: {code} for name, code in codes.items()} | _NORWEGIAN
        for language in languages:
            if language.lower() not in known:
                raise ConfigError(
                    f'filter.languages has "{language}", which is no language that the detector knows. '
                    f"Use a code such as en or de.{suggest(language, known)}"
                )
        self._wanted = {code for language in languages for code in known[language.lower()]}
        self._percent = max(threshold * 100, 1)

    def rejects(self, texts: pa.Array) -> Mask:
        """Mark the texts in which the wanted languages make up less than the threshold."""
        return np.array([self._wanted_percent(head) < self._percent for head in _heads(texts)], bool)

    def describe(self, text: pa.Array) -> str:
        found = self._detect(*_heads(text))
        shares = [f"{percent}% {_ISO_CODES.get(code, code)}" for _, code, percent, _ in found if code != "un"]
        return ", ".join(shares) or "no language"

    def _detect(self, text: str) -> Any:
        try:
            return self._detector.detect(text, isPlainText=True)[2]
        # Such characters are rare, and searching every text for them would add a seventh to the time.
        except self._detector.error:
            return self._detector.detect(_UNSUPPORTED.sub(" ", text), isPlainText=True)[2]

    def _wanted_percent(self, text: str) -> int:
        found = self._detect(text)
        percent = sum(percent for _, code, percent, _ in found if _ISO_CODES.get(code, code) in self._wanted)
        return percent + 1 if percent >= 95 else percent  # the detector rounds down, so a text in one language gives 99
