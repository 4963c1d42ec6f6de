"""Measuring the text that a tokenizer loses, either to its unknown token or by skipping what its vocabulary lacks."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from beam_tok.arrays import Ints, runs_of
from beam_tok.block import Tokens
from beam_tok.output.manifest import Manifest, TokenizerInfo
from beam_tok.tokens.engines import Reference, SentencePiece, open_json

HIGH_UNKNOWN_RATE = 0.01
_UTF8_BYTES = (*range(0xC0), *range(0xC2, 0xF5))
_SCANNED_BYTES = 1 << 16  # small enough to stay in the CPU's cache while it is searched for each missing byte
_MARK = "<skipped character>"

Spec = dict[str, Any]  # a parsed tokenizer.json


def unknown_id(spec: Spec, reference: Reference) -> int | None:
    """Return the id of the unknown token, or None if the tokenizer can never produce one."""
    if isinstance(reference, SentencePiece):
        return int(reference.processor.unk_id())
    if _lacking_bytes(spec) == b"":
        return None
    token = spec["model"].get("unk_token")
    found: int | None = spec["model"].get("unk_id") if token is None else reference.token_id(token)
    return found


def skips_characters(spec: Spec) -> bool:
    """Return whether this is a BPE without an unknown token, which silently skips what it can't encode."""
    model = spec.get("model", {})
    return "merges" in model and model.get("unk_token") is None and _lacking_bytes(spec) != b""


def _lacking_bytes(spec: Spec) -> bytes | None:
    """Return the UTF-8 bytes that have no piece in the vocabulary, or None if the model doesn't work on bytes."""
    if is_byte_level(spec):
        visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
        hidden = [byte for byte in range(0x100) if byte not in visible]
        pieces = {byte: chr(byte if byte in visible else 0x100 + hidden.index(byte)) for byte in _UTF8_BYTES}
    elif spec["model"].get("byte_fallback"):
        pieces = {byte: f"<0x{byte:02X}>" for byte in _UTF8_BYTES}
    else:
        return None
    vocab = dict(spec["model"]["vocab"])
    return bytes(byte for byte, piece in pieces.items() if piece not in vocab)


def is_byte_level(spec: Spec) -> bool:
    return _has_byte_level([spec.get("normalizer"), spec.get("pre_tokenizer")])


def _has_byte_level(parts: list[Spec | None]) -> bool:
    return any(
        part.get("type") == "ByteLevel" or _has_byte_level(part.get("pretokenizers") or part.get("normalizers") or [])
        for part in parts
        if part
    )


class SkipCounter:
    """Counts skipped characters, using a "twin": a copy of the tokenizer with an unknown token and no merges."""

    def __init__(self, spec: Spec, special_tokens: str) -> None:
        self._lacking = _lacking_bytes(spec)
        self._twin_file, self._special_tokens = _twin_of(spec), special_tokens

    @functools.cached_property
    def _twin(self) -> Reference:
        return open_json(self._twin_file, self._special_tokens)

    def count(self, texts: pa.Array) -> int:
        encoded = (ids for batch in self._suspects(texts) for ids in self._twin.encode(batch.to_pylist()))
        return sum(int(np.count_nonzero(ids == 0)) for ids in encoded)

    def _suspects(self, texts: pa.Array) -> Iterator[pa.Array]:
        """Yield the batches of texts that may have a skipped character."""
        texts = texts.cast(pa.large_string())
        _, offsets, data = texts.buffers()
        starts = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
        for rows in runs_of(np.diff(starts), _SCANNED_BYTES):
            content = data[starts[rows.start] : starts[rows.stop]].to_pybytes()
            if self._lacking is None or any(map(content.__contains__, self._lacking)):
                yield texts[rows]


def _twin_of(spec: Spec) -> bytes:
    """Return the tokenizer.json of the twin. Its unknown token has the id 0."""
    model, added = spec["model"], spec.get("added_tokens", [])
    affixes = sum(len(model.get(key) or "") for key in ("continuing_subword_prefix", "end_of_word_suffix"))
    single = (piece for piece in model["vocab"] if len(piece) <= 1 + affixes or piece.startswith("<0x"))
    pieces = dict.fromkeys([_MARK, *single, *(token["content"] for token in added)])
    vocab = {piece: number for number, piece in enumerate(pieces)}
    changes = {
        "model": model | {"vocab": vocab, "merges": [], "unk_token": _MARK, "fuse_unk": False},
        "added_tokens": [token | {"id": vocab[token["content"]]} for token in added],
        "post_processor": None,
        "padding": None,
    }
    return orjson.dumps(spec | changes)


def count_unknown(tokens: Tokens, written: Ints, info: TokenizerInfo) -> Ints:
    """Count the unknown tokens in each document's first `written` ids.

    BOS and EOS are not counted, although they may have the unknown token's id.
    """
    places = np.flatnonzero(tokens.ids == info.unk_id) if info.unk_id is not None else np.zeros(0, np.int64)
    documents = np.searchsorted(tokens.offsets, places, side="right") - 1
    places -= tokens.offsets[documents]
    ends = np.minimum(written, tokens.lengths - (info.eos_id is not None))
    in_text = (places >= (info.bos_id is not None)) & (places < ends[documents])
    return np.bincount(documents[in_text], minlength=len(written))


def loss_warnings(manifest: Manifest) -> Iterator[str]:
    for name, source in manifest.sources.items():
        if manifest.tokenizer and (rate := source.unknown_rate or 0) >= HIGH_UNKNOWN_RATE:
            yield (
                f'The tokenizer {manifest.tokenizer.name} loses text of source "{name}": its unknown rate is '
                f"{rate:.1%} ({source.losses}). Use a tokenizer that covers this text, or filter the text out."
            )
