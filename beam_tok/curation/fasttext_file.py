"""Checking a fastText model's file. The library doesn't: on a cut one it hangs, crashes or scores with garbage."""

import struct
from typing import Any

from beam_tok.errors import ConfigError

_MAGIC = struct.pack("<i", 793712314)
_NEWEST_VERSION = 12
_SUPERVISED = 3
_FLOAT = 4
_CENTROIDS = 256


class _Cursor:
    """Raises ValueError where the file ends early."""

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
        """A word or label, which a NUL, its count and its kind follow."""
        start, end = self._place, self._content.index(0, self._place)
        self._place = end + 10
        return self._content[start:end]


def model_labels(content: bytes, path: str) -> list[str]:
    """The labels of a whole, supervised model."""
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
