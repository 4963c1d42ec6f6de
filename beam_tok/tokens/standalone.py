"""Tokenizing plain strings without a job or an output, for the `TokenizeText` transform."""

import logging
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.block import Tokens
from beam_tok.config import PackConfig, TokenizerConfig, load_config
from beam_tok.config.credentials import separate_access
from beam_tok.config.source import StorageOptions
from beam_tok.errors import ConfigError, InputError
from beam_tok.output.folder import TOKENIZER, Folder
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.output.reader import read_tokenizer
from beam_tok.storage import Storage
from beam_tok.tokens.added_tokens import with_tokens
from beam_tok.tokens.encoder import Encoder, check_versions
from beam_tok.tokens.engines import set_threads
from beam_tok.tokens.files import fetch_tokenizer
from beam_tok.tokens.lost_text import count_unknown
from beam_tok.tokens.max_tokens import truncate
from beam_tok.tokens.resolve import resolve_tokenizer

logger = logging.getLogger(__name__)

TokenizerSource = str | os.PathLike[str] | Mapping[str, Any] | TokenizerConfig

_NAMING_CHARACTERS = 60  # an error identifies a text by this many of its first characters
_ENCODERS: dict[str, Encoder] = {}  # not Beam's `Shared`, which keeps only the most recently requested object
_LOADING = threading.Lock()


@dataclass(frozen=True)
class PortableTokenizer:
    """A tokenizer that can be sent to workers, which then need neither the launcher's disk nor the Hub.

    It holds no secret.
    """

    info: TokenizerInfo
    max_tokens: int | None
    size: int
    compressed: bytes = field(repr=False)
    folder: Folder | None = None  # if set, the file is stored there and `compressed` is empty

    def stored_under(self, url: str, storage: Storage) -> "PortableTokenizer":
        folder = Folder(f"{url.rstrip('/')}/beam_tok-{self.info.sha256[:32]}", storage)
        folder.write(f"{TOKENIZER}/{self.info.file}", self._content())
        return replace(self, compressed=b"", folder=folder)

    def _content(self) -> bytes:
        if self.folder:
            return read_tokenizer(self.folder, self.info)
        return bytes(pa.Codec("zstd").decompress(self.compressed, self.size, asbytes=True))

    def encoder(self) -> Encoder:
        """Return the encoder, which is loaded once in each process."""
        key = self.info.model_dump_json()
        with _LOADING:
            if key not in _ENCODERS:
                check_versions(self.info.versions)
                set_threads(1)  # the runner has a worker for each core
                _ENCODERS[key] = Encoder(self.info, self._content())
            return _ENCODERS[key]


def fetch_portable(given: TokenizerSource, storage_options: StorageOptions | None) -> tuple[PortableTokenizer, Storage]:
    """Fetch and resolve a tokenizer in the same way as a run does."""
    config, access = separate_access(load_config({"tokenizer": given, "storage_options": storage_options}))
    files = fetch_tokenizer(config.tokenizer, access.storage)
    if files is None:
        raise ConfigError(
            "TokenizeText needs a tokenizer that exists: a Hub name such as openai-community/gpt2, or a path. "
            "To train one first, use beam_tok.train_tokenizer."
        )
    if config.tokenizer.overflow != "truncate":
        raise ConfigError("TokenizeText gives one array for each text, so it can only truncate. Remove overflow.")
    files = with_tokens(files, config.tokenizer.add_tokens)
    info = resolve_tokenizer(files, config.tokenizer, PackConfig(strategy="none"))
    for warning in info.warnings:
        logger.warning(warning)
    compressed = pa.Codec("zstd", 6).compress(files.content, asbytes=True)
    return PortableTokenizer(info, config.tokenizer.max_tokens, len(files.content), compressed), access.storage


def not_text(element: object) -> InputError:
    if element is None:
        fix = "Remove those first, with beam.Filter(lambda text: text is not None)."
    elif isinstance(element, bytes | bytearray):
        fix = "Decode it first, with beam.Map(lambda content: content.decode())."
    else:
        fix = 'Pick out the text first, as with beam.Map(lambda record: record["text"]) or beam.Values().'
    return InputError(f"TokenizeText takes strings, but got an element of type {type(element).__name__}. {fix}")


def encode_texts(encoder: Encoder, texts: list[str], max_tokens: int | None) -> tuple[Tokens, dict[str, int]]:
    """Return the ids of each text, and the numbers to add to the runner's counters."""
    try:
        column = pa.array(texts, pa.large_string())
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text that starts with {error.object[:_NAMING_CHARACTERS]!a} has half a surrogate pair at character "
            f'{error.start}. Replace it first, with beam.Map(lambda text: text.encode(errors="replace").decode()).'
        ) from None
    whole = encoder.encode(column, pc.utf8_slice_codeunits(column, 0, _NAMING_CHARACTERS))
    tokens = whole if max_tokens is None else truncate(whole, max_tokens, encoder.info.eos_id)
    return tokens, {
        "documents": len(texts),
        "bytes": pc.sum(pc.binary_length(column)).as_py(),
        "tokens": len(tokens.ids),
        "tokens_unknown": int(count_unknown(tokens, tokens.lengths, encoder.info).sum()),
        "characters_skipped": encoder.count_skipped(column),
        "documents_truncated": int((tokens.lengths < whole.lengths).sum()),
        "tokens_dropped": len(whole.ids) - len(tokens.ids),
    }
