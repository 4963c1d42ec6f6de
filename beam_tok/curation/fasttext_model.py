"""Reading and checking a fastText model, and classifying texts with it, for the steps `fasttext` and `language`."""

import math
import mmap
import os
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tok.curation.columns import utf8_of
from beam_tok.curation.step import Launch
from beam_tok.errors import ConfigError, RunError
from beam_tok.storage.streaming import StreamedFile

PREFIX = "__label__"
LIBRARIES = ("numba",)
MAX_NGRAM = 64  # characters or words

_MAGIC = 793712314
_NEWEST_VERSION = 12
_SUPERVISED = 3
_LOSSES = (1, 2, 3, 4)
_CENTROIDS = 256
_HEADER = "<i i i 16x i i i i i i 12x"
_COUNTS = "<i i i 8x q"
_ENTRY = re.compile(rb"([^\0]*)\0(.{8}).", re.DOTALL)  # a word or a label, its count and its type
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w-]+(?:\.\d[\w-]*)*(?:@[\w.-]+)?")  # a file's name would have an extension

# A model with one word and one label, with which `warm` compiles the kernels.
SMALLEST_MODEL = b"".join(
    [
        struct.pack(_HEADER, _MAGIC, _NEWEST_VERSION, 2, 1, 3, _SUPERVISED, 1, 0, 0),
        struct.pack(_COUNTS, 2, 1, 1, -1),
        *(entry + bytes(10) for entry in (b"word", b"__label__en")),
        *(struct.pack("<? q q", False, rows, 2) + bytes(8 * rows) for rows in (2, 1)),
    ]
)

Array = NDArray[Any]


def read_model(launch: Launch, model: str) -> tuple[bytes | StreamedFile, list[str]]:
    """Read and check the model at a path or a URL, or a Hub repository's model.bin. Return its content and labels."""
    if not _HUB_NAME.fullmatch(model) or os.path.isfile(model):
        content = launch.read(model)
        return content, model_labels(content, model)
    file = launch.folder(model, None, ["model.bin"]).files.get("model.bin")
    if not (file and file.size):
        raise ConfigError(f"{model} has no model.bin. Name the model's file, as in hf://{model}/NAME.bin.")
    return file, model_labels(_mapped(file.url), model)


def _mapped(file: str) -> mmap.mmap:
    with open(file, "rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def model_labels(content: bytes | mmap.mmap, path: str) -> list[str]:
    """Check that a file is a complete supervised model, and return its labels."""
    return _parse(content, path).labels


class Predictions(NamedTuple):
    best: NDArray[np.int32]  # the index of each text's likeliest label, or -1 if the model finds nothing in it
    best_score: NDArray[np.float64]
    summed_score: NDArray[np.float64]


class Classifier:
    """A model whose file is mapped into memory, so that all processes that open that file share one copy."""

    def __init__(self, file: str, name: str) -> None:
        from beam_tok.curation.kernels import fasttext as kernels

        model = _parse(_mapped(file), name)
        self.labels, self._name, self._predict = model.labels, name, kernels.predict
        entries = model.words + len(model.labels)
        starts, slots = np.zeros(entries + 1, np.int64), np.full(2 * entries + 1, -1, np.int32)
        kernels.index_entries(model.entries, starts, slots)
        is_pruned = model.kept_buckets is not None
        kept = np.zeros(model.buckets * is_pruned, np.int32)
        if model.kept_buckets is not None:
            kept[model.kept_buckets[:, 0]] = model.kept_buckets[:, 1] + 1
        lookup, tree = (model.entries, starts, slots), _huffman_tree(model.label_counts)
        self._parts = (
            kernels.Dictionary(*lookup, model.words, model.buckets, is_pruned, kept, *model.ngrams),
            kernels.Input(*model.input),
            kernels.Output(model.output.transposed(), model.output.norms, model.loss, tree),
        )

    def predict(self, texts: pa.Array, summed: Sequence[int] = ()) -> Predictions:
        """Classify large strings. `summed` holds the indices of the labels whose probabilities are added up."""
        best, scores = np.full(len(texts), -1, np.int32), np.zeros((len(texts), 2))
        data, offsets = utf8_of(texts)
        self._predict(data, offsets, *self._parts, np.array(summed, np.int32), best, scores)
        if np.isnan(scores).any():
            raise RunError(f"The fastText model {self._name} gives scores that are NaN. Download or train it again.")
        return Predictions(best, *np.minimum(scores, 1).T)  # fastText adds 0.00001 to each probability


def _huffman_tree(counts: list[int]) -> Array:
    """Return the two children of each inner node of hierarchical softmax. The labels come by falling count."""
    labels, weights = len(counts), list(counts)
    leaf, inner, children = labels - 1, labels, []
    for _ in range(labels - 1):
        for _ in range(2):
            takes_leaf = leaf >= 0 and (inner == len(weights) or weights[leaf] < weights[inner])
            children.append(leaf if takes_leaf else inner)
            leaf, inner = leaf - takes_leaf, inner + (not takes_leaf)
        weights.append(weights[children[-2]] + weights[children[-1]])
    return np.array(children, np.int32).reshape(-1, 2)


class _Matrix(NamedTuple):
    """A matrix in either form, with the fields of the kernels' `Input`."""

    dense: Array
    codes: Array
    run: int
    centroids: Array
    norms: Array

    def transposed(self) -> Array:
        columns = np.arange(self.dense.shape[1])
        rows = self.dense if len(self.dense) else self.centroids[self.codes[:, columns // self.run], columns]
        return np.array(rows.T, order="C")


class _Model(NamedTuple):
    entries: Array
    words: int
    labels: list[str]
    label_counts: list[int]
    buckets: int
    kept_buckets: Array | None  # in a pruned model, pairs of a bucket and its row
    ngrams: tuple[int, int, int]  # the least and the most characters, and the most words
    loss: int
    input: _Matrix
    output: _Matrix


class _Cursor:
    """Reads a model's file from start to end, without copying it. It raises ValueError if the file ends early."""

    def __init__(self, content: bytes | mmap.mmap) -> None:
        self.content, self.place = content, 0

    def array(self, type: str, *shape: int) -> Array:
        size = np.dtype(type).itemsize * math.prod(shape)
        _require(min(shape) >= 0 and size <= len(self.content) - self.place)
        self.place += size
        return np.frombuffer(self.content, type, math.prod(shape), self.place - size).reshape(shape)

    def take(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.array("u1", struct.calcsize(layout)).tobytes())

    def match(self, pattern: re.Pattern[bytes]) -> re.Match[bytes]:
        if (found := pattern.match(self.content, self.place)) is None:
            raise ValueError
        self.place = found.end()
        return found


def _require(holds: object) -> None:
    if not holds:
        raise ValueError


def _parse(content: bytes | mmap.mmap, path: str) -> _Model:
    """Find a model's parts. Every size and index is checked here, since the kernels check none."""
    if content[:23] == b"version https://git-lfs":
        raise ConfigError(f"{path} is a Git LFS pointer, not the model. Run git lfs pull, or download the model.")
    if content[:4] != struct.pack("<i", _MAGIC):
        raise ConfigError(f"{path} is no fastText model. Set model to a .bin or .ftz that fastText saved.")
    try:
        return _walk(_Cursor(content), path)
    except ValueError:
        raise ConfigError(f"The fastText model {path} is cut short or damaged. Download or save it again.") from None


def _walk(cursor: _Cursor, path: str) -> _Model:
    _, version, width, word_ngrams, loss, kind, buckets, shortest, longest = cursor.take(_HEADER)
    entries, words, label_count, kept_count = cursor.take(_COUNTS)
    if version > _NEWEST_VERSION:
        raise ConfigError(f"{path} has version {version} of fastText's format. Save it with fastText 0.9.")
    if kind != _SUPERVISED:
        raise ConfigError(f"{path} holds word vectors and no labels. Give a model that train_supervised made.")
    if label_count < 1:
        raise ConfigError(f"{path} has no labels. Train it on lines that start with one, such as __label__good.")
    longest = 0 if version == 11 else max(longest, 0)  # fastText ignores the character n-grams of that version
    if max(longest, word_ngrams) > MAX_NGRAM:
        raise ConfigError(f"{path} has n-grams of over {MAX_NGRAM} parts. Train it with a lower maxn and wordNgrams.")
    _require(words >= 0 and entries == words + label_count and width > 0 and loss in _LOSSES)
    _require(buckets >= (longest > 0 or word_ngrams > 1))
    start = cursor.place
    cursor.match(re.compile(rb"(?:[^\0]*+\0.{9}){%d}+" % words, re.DOTALL))
    labels = [cursor.match(_ENTRY).groups() for _ in range(label_count)]
    dictionary = np.frombuffer(cursor.content, np.uint8, cursor.place - start, start)
    kept = cursor.array("<i4", kept_count, 2) if kept_count >= 0 else None  # it is -1 in a model that was never pruned
    _require(kept is None or ((kept >= 0) & (kept < (buckets, kept_count))).all())
    (is_quantized,) = cursor.take("<?")
    input = _matrix(cursor, is_quantized, words + (buckets if kept is None else kept_count), width)
    output = _matrix(cursor, cursor.take("<?")[0] and is_quantized, label_count, width)
    names = [name.decode(errors="replace") for name, _ in labels]
    counts = [int.from_bytes(count, "little") for _, count in labels]
    ngrams = (shortest, longest, word_ngrams)
    return _Model(dictionary, words, names, counts, buckets, kept, ngrams, loss, input, output)


def _matrix(cursor: _Cursor, is_quantized: bool, rows: int, width: int) -> _Matrix:
    has_norms = is_quantized and cursor.take("<?")[0]
    _require(cursor.take("<q q") == (rows, width))
    if not is_quantized:
        dense = cursor.array("<f4", rows, width)
        return _Matrix(dense, cursor.array("u1", 0, 0), 0, np.empty((0, 0), np.float32), np.ones(rows, np.float32))
    codes = cursor.array("u1", cursor.take("<i")[0])
    run, centroids = _centroids(cursor, width)
    codes = codes.reshape(rows, -(-width // run))
    norms = np.ones(rows, np.float32)
    if has_norms:
        norm_codes = cursor.array("u1", rows)
        norms = _centroids(cursor, 1)[1][norm_codes, 0]
    return _Matrix(cursor.array("<f4", 0, width), codes, run, centroids, norms)


def _centroids(cursor: _Cursor, width: int) -> tuple[int, Array]:
    """Read a product quantizer. Return how many columns one code stands for, and the values by code and column."""
    own_width, run = cursor.take("<i 4x i 4x")
    _require(own_width == width and run > 0)
    values = cursor.array("<f4", width * _CENTROIDS)
    runs = [values[start * _CENTROIDS : (start + run) * _CENTROIDS] for start in range(0, width, run)]
    return run, np.hstack([each.reshape(_CENTROIDS, -1) for each in runs])
