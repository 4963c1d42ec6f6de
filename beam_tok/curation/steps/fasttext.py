"""The `fasttext` step, which checks a user's fastText model and scores documents with it."""

import re
import struct
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from beam_tok.config.declarations import IS_PATH
from beam_tok.config.values import Length, Share, Text, Texts
from beam_tok.curation.columns import texts_of
from beam_tok.curation.step import Finding, Judge, Launch, Outcome, Step
from beam_tok.errors import ConfigError, beside_limit, import_extra, listed, suggest

_MAGIC = struct.pack("<i", 793712314)
_NEWEST_VERSION = 12
_SUPERVISED = 3
_FLOAT = 4
_CENTROIDS = 256


class _Cursor:
    """Reads a model's file from start to end. It raises ValueError if the file ends early."""

    def __init__(self, content: bytes) -> None:
        self._content, self._place = content, 0

    def skip(self, size: int) -> None:
        if not 0 <= size <= len(self._content) - self._place:
            raise ValueError
        self._place += size

    def take(self, layout: str) -> tuple[Any, ...]:
        start = self._place
        self.skip(struct.calcsize(layout))
        return struct.unpack_from(layout, self._content, start)

    def entry(self) -> bytes:
        """Read a word or label from the dictionary, and skip the NUL, the count and the type that follow it."""
        start, end = self._place, self._content.index(0, self._place)
        self._place = end + 10
        return self._content[start:end]


def model_labels(content: bytes, path: str) -> list[str]:
    """Check that a file is a complete supervised model, and return its labels.

    The library doesn't check: on a truncated file it hangs, crashes or gives meaningless scores.
    """
    if content.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{path} is a Git LFS pointer, not the model. Run git lfs pull, or download the model.")
    if not content.startswith(_MAGIC):
        raise ConfigError(f"{path} is no fastText model. Set fasttext.model to a .bin or .ftz that fastText saved.")
    try:
        return _walk(_Cursor(content), path)
    except ValueError:
        raise ConfigError(f"The fastText model {path} is cut short or damaged. Download or save it again.") from None


def _walk(cursor: _Cursor, path: str) -> list[str]:
    version, width, kind, buckets = cursor.take("<4x i i 24x i i 20x")
    entries, words, label_count, kept_buckets = cursor.take("<i i i 8x q")
    if version > _NEWEST_VERSION:
        raise ConfigError(f"{path} has version {version} of fastText's format. Save it with fastText 0.9.")
    if kind != _SUPERVISED:
        raise ConfigError(f"{path} holds word vectors and no labels. Give a model that train_supervised made.")
    if label_count < 1:
        raise ConfigError(f"{path} has no labels. Train it on lines that start with one, such as __label__good.")
    if entries != words + label_count:
        raise ValueError
    for _ in range(words):
        cursor.entry()
    labels = [cursor.entry().decode(errors="replace") for _ in range(label_count)]
    cursor.skip(8 * max(kept_buckets, 0))  # -1 in a model that was never pruned
    (is_quantized,) = cursor.take("<?")
    _skip_matrix(cursor, is_quantized, words + (buckets if kept_buckets < 0 else kept_buckets), width)
    (output_too,) = cursor.take("<?")
    _skip_matrix(cursor, is_quantized and output_too, label_count, width)
    return labels


def _skip_matrix(cursor: _Cursor, is_quantized: bool, rows: int, width: int) -> None:
    has_norms = is_quantized and cursor.take("<?")[0]
    if cursor.take("<q q") != (rows, width):
        raise ValueError
    if is_quantized:
        _skip_codes(cursor, cursor.take("<i")[0])
    else:
        cursor.skip(rows * width * _FLOAT)
    if has_norms:
        _skip_codes(cursor, rows)


def _skip_codes(cursor: _Cursor, codes: int) -> None:
    cursor.skip(codes)
    (width,) = cursor.take("<i 12x")
    cursor.skip(width * _CENTROIDS * _FLOAT)


_PREFIX = "__label__"
# fastText stops reading at this word, as it does at a newline.
_END_WORD = re.compile(r"</s>(?<![^ \t-\r\0]</s>)(?![^ \t-\r\0])")


class FastText(Step):
    name = "fasttext"
    holds_gil = True
    libraries = ("fasttext-community",)

    model: Annotated[Text, IS_PATH]
    label: Annotated[Texts, Field(min_length=1)]
    min: Share | None = None
    max: Share | None = None
    column: Text | None = None
    max_chars: Length = 1_000_000  # fastText keeps a list of all of a text's vectors, and sums them in 32-bit floats

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is None and self.max is None and not self.column:
            raise ValueError("the score would go unused; set min or max to drop by it, or column to keep it")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}); swap them")
        return self

    @property
    def adds(self) -> dict[str, str]:
        return {self.column: "float"} if self.column else {}

    def pack_files(self, launch: Launch) -> dict[str, bytes]:
        _library()
        content = launch.read(self.model)
        self._wanted(model_labels(content, self.model))
        return {"model": content}

    def load(self, files: Mapping[str, str]) -> Judge:
        model = _library().load_model(files["model"])
        wanted = self._wanted(model.get_labels(on_unicode_error="replace"))

        def judge(documents: pa.Table) -> Outcome:
            heads = pc.utf8_slice_codeunits(texts_of(documents), 0, self.max_chars)
            scores = np.array([_score(model, head.as_py(), wanted) for head in heads], np.float64)

            def explain(reason: str, row: int) -> Finding:
                setting = reason.rpartition("_")[2]
                return Finding(f"{'+'.join(self.label)}: {beside_limit(scores[row], setting, getattr(self, setting))}")

            return Outcome(
                drops={
                    "fasttext_below_min": scores < (self.min or 0),
                    "fasttext_above_max": scores > (1 if self.max is None else self.max),
                },
                columns=dict.fromkeys(self.adds, pa.array(scores)),
                details=pa.array([f"{'+'.join(self.label)} {score:.6f}" for score in scores], pa.large_string()),
                explain=explain,
            )

        return judge

    def _wanted(self, labels: Sequence[str]) -> set[str]:
        """Return the model's own names for the labels in the settings."""
        short = {label.removeprefix(_PREFIX): label for label in labels}
        known = short | {label: label for label in labels}
        for label in self.label:
            if label not in known:
                raise ConfigError(
                    f'The fastText model {self.model} has no label "{label}" (found: {listed(short)}). '
                    f"Set fasttext.label to one of those.{suggest(label.removeprefix(_PREFIX), short)}"
                )
        return {known[label] for label in self.label}


def _library() -> ModuleType:
    return import_extra("fasttext", feature="The fasttext step", extra="curate")


def _score(model: Any, text: str, wanted: set[str]) -> float:
    """Sum the probabilities of the wanted labels. Hierarchical softmax omits unlikely labels, which count as 0."""
    labels, scores = model.predict(_END_WORD.sub(" ", text).replace("\n", " "), k=-1, on_unicode_error="replace")
    total = scores[[label in wanted for label in labels]].sum() if labels else 0
    return min(float(total), 1.0)  # fastText adds 0.00001 to each probability
