"""fastText's prediction, on a model's file where it lies in memory.

The library copies a model into each process that loads it. These kernels read the mapped file instead, so a machine
holds it once. They keep to the library's 32-bit arithmetic and its order of sums, and so give the same scores.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from beam_tok.curation.columns import Bytes, Offsets
from beam_tok.curation.kernels.compiled import helper, kernel

Floats = NDArray[np.float32]
Numbers = NDArray[np.int32]

HIERARCHICAL, SOFTMAX = 1, 3  # of fastText's four losses. The other two give each label a sigmoid of its own
_AFTER_ENTRY = 10  # bytes: a NUL, the count and the type
_HASH_START, _HASH_PRIME, _NGRAM_PRIME = 2166136261, 16777619, 116049371
_OPEN, _CLOSE = b"<>"
_END = np.frombuffer(b"</s>", np.uint8)
_LABEL = np.frombuffer(b"__label__", np.uint8)


class Dictionary(NamedTuple):
    """What turns a text into rows of the input matrix."""

    entries: Bytes  # the words and then the labels, as the file has them
    starts: Offsets  # of each entry, and of their end
    slots: Numbers  # a hash table of the entries' numbers, with -1 for an empty slot
    words: int
    buckets: int
    is_pruned: bool
    kept_buckets: Numbers  # in a pruned model, one more than each bucket's row, or 0 if it has none
    shortest: int  # the lengths of character n-grams
    longest: int
    word_ngrams: int


class Input(NamedTuple):
    """The input matrix. A quantized model has no `dense` rows, and any other has no `codes`."""

    dense: Floats
    codes: Bytes  # for each row, a code for each run of columns
    run: int
    centroids: Floats  # by code and column
    norms: Floats  # by row


class Output(NamedTuple):
    weights: Floats  # by column and label, so that the sums of all labels advance together
    norms: Floats
    loss: int
    children: Numbers  # of each inner node of hierarchical softmax


@helper
def _hash_more(value: int, byte: int) -> int:
    """Take FNV-1a one byte further. fastText extends the byte's sign, and its models depend on that."""
    return ((value ^ int(np.int64(np.int8(byte)))) * _HASH_PRIME) & 0xFFFFFFFF


@helper
def _hash(data: Bytes, start: int, end: int) -> int:
    value = _HASH_START
    for at in range(start, end):
        value = _hash_more(value, data[at])
    return value


@helper
def _begins_with(data: Bytes, start: int, other: Bytes, other_start: int, length: int) -> bool:
    at = 0
    while at < length and data[start + at] == other[other_start + at]:
        at += 1
    return at == length


@helper
def _slot(entries: Bytes, starts: Offsets, slots: Numbers, data: Bytes, start: int, end: int, value: int) -> int:
    """Return the slot that holds a word whose hash is `value`, or the empty one where it would be."""
    slot = value % len(slots)
    while slots[slot] >= 0:
        number = slots[slot]
        is_as_long = starts[number + 1] - starts[number] - _AFTER_ENTRY == end - start
        if is_as_long and _begins_with(data, start, entries, starts[number], end - start):
            break
        slot = (slot + 1) % len(slots)
    return slot


@kernel
def index_entries(entries: Bytes, starts: Offsets, slots: Numbers) -> None:
    """Fill in the start of each entry after the first, and the hash table."""
    for number in range(len(starts) - 1):
        start = end = starts[number]
        while entries[end]:
            end += 1
        starts[number + 1] = end + _AFTER_ENTRY
        slots[_slot(entries, starts, slots, entries, start, end, _hash(entries, start, end))] = number


@kernel
def _add_character_ngrams(rows: list[int], data: Bytes, start: int, end: int, dictionary: Dictionary) -> None:
    """Add the buckets of a word's n-grams. The word counts as if it stood between < and >."""
    for first in range(start - 1, end + 1):
        if start <= first < end and data[first] & 0xC0 == 0x80:
            continue
        value, at, length = _HASH_START, first, 0
        while at <= end and length < dictionary.longest:
            value = _hash_more(value, _OPEN if at < start else _CLOSE if at == end else data[at])
            at, length = at + 1, length + 1
            while at < end and data[at] & 0xC0 == 0x80:
                value, at = _hash_more(value, data[at]), at + 1
            if length >= dictionary.shortest and not (length == 1 and (first < start or first == end)):
                rows.append(dictionary.words + value % dictionary.buckets)


@kernel
def _rows(data: Bytes, start: int, stop: int, dictionary: Dictionary) -> list[int]:
    """Return a text's rows, as they are before pruning. Newlines and the word </s> count as spaces."""
    entries, starts, slots = dictionary.entries, dictionary.starts, dictionary.slots
    rows, hashes = [0][:0], [0][:0]  # numba needs to see the lists' type
    while start < stop:
        end = start
        while end < stop and not (data[end] == 32 or 9 <= data[end] <= 13 or data[end] == 0):
            end += 1
        if end > start and not (end - start == len(_END) and _begins_with(data, start, _END, 0, len(_END))):
            value = _hash(data, start, end)
            number = slots[_slot(entries, starts, slots, data, start, end, value)]
            is_like_label = end - start >= len(_LABEL) and _begins_with(data, start, _LABEL, 0, len(_LABEL))
            if number < dictionary.words and not (number < 0 and is_like_label):
                if number >= 0:
                    rows.append(int(np.int64(number)))
                if dictionary.longest:
                    _add_character_ngrams(rows, data, start, end, dictionary)
                hashes.append(value)
        start = end + 1
    value = _hash(_END, 0, len(_END))
    number = slots[_slot(entries, starts, slots, _END, 0, len(_END), value)]
    if 0 <= number < dictionary.words:
        rows.append(int(np.int64(number)))
    hashes.append(value)
    for first in range(len(hashes)):
        joined = np.int64(np.int32(hashes[first]))
        for following in range(first + 1, min(first + dictionary.word_ngrams, len(hashes))):
            joined = joined * _NGRAM_PRIME + np.int32(hashes[following])
            rows.append(dictionary.words + int(np.int64(np.uint64(joined) % np.uint64(dictionary.buckets))))
    return rows


@kernel
def _average(rows: list[int], dictionary: Dictionary, matrix: Input, mean: Floats) -> int:
    """Set `mean` to the mean of these rows, and return how many of them the model has."""
    dense, codes, centroids, kept = matrix.dense, matrix.codes, matrix.centroids, dictionary.kept_buckets
    width, count = len(mean), 0
    mean.fill(0)
    for row in rows:
        if dictionary.is_pruned and row >= dictionary.words:
            if not kept[row - dictionary.words]:
                continue
            row = dictionary.words + kept[row - dictionary.words] - 1
        count += 1
        if len(dense):
            for column in range(width):
                mean[column] += dense[row, column]
        else:
            for place in range(codes.shape[1]):
                for column in range(place * matrix.run, min((place + 1) * matrix.run, width)):
                    mean[column] += matrix.norms[row] * centroids[codes[row, place], column]
    for column in range(width):
        mean[column] *= np.float32(1 / max(count, 1))
    return count


@helper
def _log(probability: np.float32) -> np.float32:
    return np.float32(math.log(np.float64(probability) + 1e-5))


@helper
def _sigmoid(value: np.float32) -> np.float32:
    """fastText's sigmoid, which has 512 steps from -8 to 8."""
    if abs(value) > 8:
        return np.float32(value > 0)
    step = np.float32(int((value + np.float32(8)) * np.float32(32)) / 32 - 8)
    return np.float32(1 / (1 + np.float64(math.exp(-step))))


@helper
def _log_probabilities(values: Floats, output: Output, logs: Floats) -> None:
    """Turn the output matrix's sums into each label's logarithm. `logs` has room for the tree's inner nodes too."""
    labels = len(values)
    if output.loss == HIERARCHICAL:
        logs[2 * labels - 2], floor = 0, _log(np.float32(0))
        for inner in range(labels - 2, -1, -1):
            right = np.float32(1 / np.float64(np.float32(1) + math.exp(-values[inner])))
            for side, share in enumerate((np.float32(1 - np.float64(right)), right)):
                total = logs[labels + inner] + _log(share)
                logs[output.children[inner, side]] = -np.inf if total < floor else total
    elif output.loss == SOFTMAX:
        highest, total = values[0], np.float32(0)
        for label in range(labels):
            highest = max(highest, values[label])
        for label in range(labels):
            values[label] = math.exp(values[label] - highest)
            total += values[label]
        for label in range(labels):
            logs[label] = _log(values[label] / total)
    else:
        for label in range(labels):
            logs[label] = _log(_sigmoid(values[label]))


@kernel
def predict(
    data: Bytes,
    offsets: Offsets,
    dictionary: Dictionary,
    matrix: Input,
    output: Output,
    summed: Numbers,
    best: Numbers,
    scores: NDArray[np.float64],
) -> None:
    """Set each text's likeliest label in `best`, and in `scores` its probability and that of the `summed` labels.

    A text in which the model finds nothing is left as it is. Its scores are NaN if the model's numbers are not finite.
    """
    weights, (width, labels) = output.weights, output.weights.shape
    mean, values, logs = np.empty(width, np.float32), np.empty(labels, np.float32), np.empty(2 * labels, np.float32)
    for text in range(len(offsets) - 1):
        if not _average(_rows(data, offsets[text], offsets[text + 1], dictionary), dictionary, matrix, mean):
            continue
        values.fill(0)
        for column in range(width):
            factor = mean[column]
            for label in range(labels):
                values[label] += weights[column, label] * factor
        is_finite = True
        for label in range(labels):
            values[label] *= output.norms[label]
            is_finite &= math.isfinite(values[label])
        if not is_finite:
            scores[text, 0] = np.nan
            continue
        _log_probabilities(values, output, logs)
        best[text] = 0
        for label in range(labels):
            if logs[label] > logs[best[text]]:
                best[text] = label
        scores[text, 0] = math.exp(logs[best[text]])
        for label in summed:
            scores[text, 1] += math.exp(logs[label])
