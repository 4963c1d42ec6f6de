"""Engines that are faster than the reference library. Each is compared with it, at launch and in every block."""

import functools
import importlib.util
import os
import re
import string
import threading
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import orjson

from beam_tok.arrays import Ints, Mask, starts_of
from beam_tok.block import Tokens
from beam_tok.tokens.engines import Engine, Reference, encode_in_pieces, has_compiled_tokenizers, without_dropout
from beam_tok.tokens.files import parse_spec

_PARTS = (
    *("", " ", "  ", "\t", "\n", "\r\n", " \n ", "\n\n\n", "\x00", "\x0b", "\x1f", "\x7f", "\x85", "\xa0", "\u2028"),
    *("'s", "'LL", "it's", "word", "Word", "WORD", "1", "1234567", "3.14", "a1", "_", "...", "!?", "##", "\\", "▁"),
    *(
        "é",
        "e\u0301",
        "İ",
        "ß",
        "ǅ",
        "ﬁ",
        "ΟΔΟΣ",
        "привет",
        "中文",
        "한글",
        "ไทย",
        "مرحبا",
        "हिन्दी",
        "①",
        "\u200b",
        "\ufeff",
    ),
    *("\ufffd", "🙂", "👩\u200d👩\u200d👧", "x" * 120),
)


class NanoToken:
    """An engine for WordPiece models."""

    name = "nanotoken"

    def __init__(self, content: bytes, *, parse_special: bool) -> None:
        import nanotoken

        nanotoken.set_cache_entries(1 << 16)  # its default is no faster, and takes 130 MB for each thread
        spec = parse_spec(content) | {"truncation": None, "padding": None}
        if not parse_special:
            spec["added_tokens"] = [token for token in spec["added_tokens"] if not token["special"]]
        self._tokenizer = nanotoken.WordPieceTokenizer.from_json(orjson.dumps(spec))

    def encode(self, texts: list[str]) -> Sequence[Ints]:
        ids, offsets = self._tokenizer.encode_batch(texts, add_special_tokens=False, parallel=False)
        return Tokens(ids.view(np.int32), offsets).split()


class FasTokens:
    """An engine for BPE models.

    The library is ten times slower for a tokenizer that first splits off each digit, as SmolLM2's and StarCoder's do.
    So it gets such a tokenizer without that step. The ten digits become added tokens, which split the text at the same
    places, and the rare text with another numeral is cut here.
    """

    name = "fastokens"

    def __init__(self, content: bytes, *, parse_special: bool) -> None:
        # Each core has a worker already, and the library's idle threads would spin, which doubles its CPU time.
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        import fastokens

        # The library refuses some kinds of these two parts, such as RoBERTa's, and encoding uses neither.
        spec = orjson.loads(without_dropout(content)) | {"post_processor": None, "decoder": None}
        replacement = _with_digits_as_tokens(spec, parse_special=parse_special)
        self._cuts_numerals = replacement is not None
        self._tokenizer = fastokens.Tokenizer.from_json_str(orjson.dumps(replacement or spec).decode())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._as_text = not parse_special

    def encode(self, texts: list[str]) -> Sequence[Ints]:
        return encode_in_pieces(self._encode_whole, texts)

    def _encode_whole(self, texts: list[str]) -> Sequence[Ints]:
        firsts: Ints | slice = slice(None)  # the number of each text's first piece
        if self._cuts_numerals and (numerals := _numerals_in(texts)):
            split = re.compile(f"([{numerals}])").split
            pieces = [[text] if text.isascii() else split(text) for text in texts]
            texts, firsts = [piece for own in pieces for piece in own], starts_of(list(map(len, pieces)))
        ids, offsets = self._tokenizer.encode_batch_flat(texts, split_special_tokens=self._as_text)
        return Tokens(np.frombuffer(ids, np.int32), np.frombuffer(offsets, np.int64)[firsts]).split()


def _with_digits_as_tokens(spec: dict[str, Any], *, parse_special: bool) -> dict[str, Any] | None:
    """Return a tokenizer.json with added tokens in the place of its step for digits, or None if that would differ."""
    match spec.get("normalizer"), spec.get("pre_tokenizer"):
        case None, {
            "pretokenizers": [
                {"type": "Digits", "individual_digits": True},
                {"type": "ByteLevel", "add_prefix_space": False} as byte_level,
            ]
        }:
            vocab = spec["model"]["vocab"]
        case _:
            return None
    # A special token that stays text must not hide the digits in it.
    added = [token for token in spec.get("added_tokens") or () if parse_special or not token["special"]]
    if not vocab.keys() >= set(string.digits) or _numerals_in([token["content"] for token in added]):
        return None
    if any(token.get("single_word") for token in added):  # cutting at a numeral would make a word end there
        return None
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False) | {"normalized": True}
    digits = [plain | {"id": vocab[digit], "content": digit} for digit in string.digits]
    return spec | {"pre_tokenizer": byte_level, "added_tokens": added + digits}


def _code_points(texts: list[str]) -> Ints:
    """Return the texts' characters that are not ASCII."""
    points = np.frombuffer("".join(text for text in texts if not text.isascii()).encode("utf-32-le"), np.uint32)
    return points[points > 127]


@functools.cache
def _is_numeral() -> Mask:
    """Mark the numerals among the code points. All lie in Unicode's first two planes."""
    return np.array([unicodedata.category(chr(point))[0] == "N" for point in range(0x20000)])


def _numerals_in(texts: list[str]) -> str:
    """Return each distinct numeral of the texts that is not ASCII."""
    points = _code_points(texts)
    return "".join(map(chr, np.unique(points[_is_numeral().take(points, mode="clip")]))) if len(points) else ""


ENGINES: dict[str, Callable[..., Engine]] = {"nanotoken": NanoToken, "fastokens": FasTokens}


def faster_engine_for(content: bytes) -> str | None:
    """Return the engine that measured faster than the installed reference for this kind of model, if any."""
    if b'"max_input_chars_per_word"' in content:
        return "nanotoken"
    return "fastokens" if re.search(rb'"merges"\s*:\s*\[', content) and not has_compiled_tokenizers() else None


def is_installed(engine: str) -> bool:
    return importlib.util.find_spec(engine) is not None


def load_fast(engine: str, content: bytes, special_tokens: str) -> Engine:
    return _load(ENGINES[engine], content, special_tokens == "parse")


@functools.lru_cache(maxsize=1)  # workers that are threads of the launcher reuse the loaded engine
def _load(engine: Callable[..., Engine], content: bytes, parse_special: bool) -> Engine:
    return engine(content, parse_special=parse_special)


def disagreements(engine: Engine, reference: Engine, texts: list[str]) -> list[int]:
    """Return the indices of the texts for which two engines give different ids."""
    pairs = zip(engine.encode(texts), reference.encode(texts), strict=True)
    return [index for index, (ours, right) in enumerate(pairs) if not np.array_equal(ours, right)]


def passes_probe(engine: str, content: bytes, special_tokens: str, reference: Reference, marks: list[str]) -> bool:
    """Return whether the engine loads the tokenizer and matches the reference on a set of hard strings.

    The strings are all pairs of `_PARTS` and the special tokens in `marks`.
    """
    parts = (*_PARTS, *marks)
    try:
        loaded = load_fast(engine, content, special_tokens)
        return not disagreements(loaded, reference, [first + second for first in parts for second in parts])
    except Exception:  # each library raises its own kind of error for an unsupported tokenizer
        return False


class Guarded:
    """Wraps a fast engine, and uses the reference for any text with a character that the two treat differently.

    Libraries follow different versions of Unicode, so they differ on rare characters that no fixed probe can cover.
    Each character is tested when it first appears. The reference also takes a text that the engine fails on, as
    fastokens does on a byte that the vocabulary lacks.
    """

    def __init__(self, engine: Engine, reference: Engine) -> None:
        self.name = engine.name
        self._engine, self._reference = engine, reference
        self._tried, self._disputed = np.zeros(0x110000, bool), np.zeros(0x110000, bool)
        self._lock = threading.Lock()

    def encode(self, texts: list[str]) -> Sequence[Ints]:
        ids = list(self._encode_unchecked(texts))
        if self._is_disputed(texts):
            for index, text in enumerate(texts):
                if not text.isascii() and self._is_disputed([text]):
                    ids[index] = self._reference.encode([text])[0]
        return ids

    def _encode_unchecked(self, texts: list[str]) -> Sequence[Ints]:
        try:
            return self._engine.encode(texts)
        except MemoryError:
            raise
        except Exception:  # each library raises its own kind of error, and none says which text failed
            if len(texts) == 1:
                return self._reference.encode(texts)
            return [self._encode_unchecked([text])[0] for text in texts]

    def _is_disputed(self, texts: list[str]) -> bool:
        points = _code_points(texts)
        with self._lock:
            new = np.unique(points[~self._tried[points]])
            if len(new):
                trials = [f"a{c}b {c}{c} 1{c}2 .{c}! {c}'s  {c}" for c in map(chr, new)]
                pairs = zip(self._encode_unchecked(trials), self._reference.encode(trials), strict=True)
                self._disputed[new] = [not np.array_equal(ours, right) for ours, right in pairs]
                self._tried[new] = True
        return bool(self._disputed[points].any())
