"""Megatron's indexed dataset: a .bin of ids and an .idx for each part, and blend files that list the parts."""

import logging
import struct
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import orjson

from beam_tok.blocks import Ints, Tokens, starts_of
from beam_tok.errors import RunError
from beam_tok.exports.destination import Destination
from beam_tok.exports.origin import Origin, Part, lengths_of
from beam_tok.exports.record import SPLITS_BLEND, TRAIN_BLEND, FolderCounts

logger = logging.getLogger(__name__)

_TYPE_CODES = {"uint8": 1, "uint16": 8, "int32": 4}  # narrowest first


def narrowest_type(vocab_size: int) -> str:
    return next(name for name in _TYPE_CODES if vocab_size - 1 <= np.iinfo(name).max)


def index_bytes(lengths: Ints, id_type: str) -> bytes:
    """The .idx of documents of these lengths, one sequence each."""
    count = len(lengths)
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, _TYPE_CODES[id_type], count, count + 1)
    byte_offsets = starts_of(lengths)[:-1] * np.dtype(id_type).itemsize
    arrays = (lengths.astype("<i4"), byte_offsets.astype("<i8"), np.arange(count + 1, dtype="<i8"))
    return header + b"".join(array.tobytes() for array in arrays)


class Megatron:
    def __init__(self, origin: Origin, destination: Destination) -> None:
        self._origin, self._destination = origin, destination
        self._type = narrowest_type(origin.tokenizer.vocab_size)
        self.settings: dict[str, Any] = {"dtype": self._type}

    def paths(self) -> list[str]:
        prefixes = [part.path for batch in self._origin.batches() for part in batch.parts]
        return [TRAIN_BLEND, SPLITS_BLEND, *(prefix + suffix for prefix in prefixes for suffix in (".bin", ".idx"))]

    def write(self) -> FolderCounts:
        parts = self._origin.map_parts(self._write_part)
        self._write_blends({part.path: counts["tokens"] for part, counts in sorted(parts.items())})
        by_folder: FolderCounts = defaultdict(Counter)
        for part, counts in parts.items():
            by_folder[part.folder].update(counts)
        return by_folder

    def _write_part(self, part: Part, documents: list[Tokens]) -> Counter[str]:
        highest = max(int(tokens.ids.max(initial=0)) for tokens in documents)
        if highest > np.iinfo(self._type).max:
            raise RunError(
                f"{self._origin.folder.url} holds the id {highest}, though its manifest gives a vocabulary of "
                f"{self._origin.tokenizer.vocab_size}. Check it with `beam-tok verify`."
            )
        stored = np.dtype(self._type).newbyteorder("<")
        ids = np.concatenate([tokens.ids for tokens in documents], dtype=stored, casting="unsafe")
        lengths = lengths_of(documents)
        self._destination.write(f"{part.path}.bin", ids.view(np.uint8).data)
        self._destination.write(f"{part.path}.idx", index_bytes(lengths, self._type))
        return Counter(sequences=len(lengths), tokens=len(ids))

    def _write_blends(self, tokens: dict[str, int]) -> None:
        """A prefix weighs as much as its tokens, which keeps the output's own mix."""
        folder = self._destination.folder
        train, validation = (
            [(str(count), folder.url_of(prefix)) for prefix, count in tokens.items() if prefix.startswith(split)]
            for split in ("train/", "validation/")
        )
        by_split = {"train": train, "valid": validation, "test": []}
        flat = {split: [word for pair in pairs for word in pair] or None for split, pairs in by_split.items()}
        self._destination.write(SPLITS_BLEND, orjson.dumps(flat, option=orjson.OPT_INDENT_2))
        if any(map(str.isspace, folder.url)):
            logger.warning(
                f"Megatron splits {TRAIN_BLEND} at spaces and {folder.url} has one, so that file is left out. "
                f"Give {SPLITS_BLEND} to --per-split-data-args-path."
            )
        elif train:
            self._destination.write(TRAIN_BLEND, "".join(f"{weight} {prefix}\n" for weight, prefix in train).encode())
