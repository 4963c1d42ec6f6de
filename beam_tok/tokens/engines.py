"""Loading the reference tokenizer libraries behind one interface, and encoding very long texts in pieces."""

import contextlib
import functools
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import orjson

from beam_tok.arrays import Ints
from beam_tok.config import TokenizerConfig
from beam_tok.errors import ConfigError
from beam_tok.tokens.files import HUB_NAME, JSON_FILE, TokenizerFiles, parse_spec

PIECE = 1_000_000  # characters
OVERLAP = 4_000
_AGREEING = 32  # how many ids the two pieces and their overlap must share at a seam

Encode = Callable[[list[str]], Sequence[Ints]]


def encode_in_pieces(encode: Encode, texts: list[str], piece: int = PIECE) -> Sequence[Ints]:
    """Encode texts, and cut very long ones into pieces to save memory.

    Neighbouring pieces overlap, and are joined only where both give the same ids. Where they don't, the text is not
    cut.
    """
    if all(len(text) <= 2 * piece for text in texts):
        return encode(texts)
    return [_encode_one(encode, text, piece) for text in texts]


def _encode_one(encode: Encode, text: str, piece: int) -> Ints:
    def ids_of(start: int, end: int) -> Ints:
        return encode([text[start:end]])[0]

    parts = []
    start = skip = 0  # the current piece begins at `start`; its first `skip` ids belong to the previous one
    for seam in range(piece, len(text) - piece, piece):
        overlap = ids_of(seam, seam + OVERLAP)
        # Try short samples of the two pieces first, which rules out a bad seam cheaply.
        if _join_index(
            ids_of(max(seam - OVERLAP - 1, 0), seam + OVERLAP), overlap, ids_of(seam, seam + 2 * OVERLAP + 1)
        ):
            left = ids_of(start, seam + OVERLAP)
            if index := _join_index(left, overlap, ids_of(seam, seam + 4 * OVERLAP)):
                parts.append(left[skip : len(left) - len(overlap) + index])
                start, skip = seam, index
    return np.concatenate([*parts, ids_of(start, len(text))[skip:]])


def _join_index(left: Ints, overlap: Ints, right: Ints) -> int | None:
    """Return the index in the overlap at which to switch from the left piece to the right, or None if they disagree."""
    first = len(overlap) - _common_prefix(left[::-1], overlap[::-1])
    end = _common_prefix(right, overlap)
    shared = overlap[first:end]
    # In a run such as "aaaa", ids can agree although they come from different positions.
    if len(shared) < _AGREEING or len(np.unique(shared)) < 3:
        return None
    return (first + end) // 2


def _common_prefix(one: Ints, other: Ints) -> int:
    length = min(len(one), len(other))
    differing = np.flatnonzero(one[:length] != other[:length])
    return int(differing[0]) if len(differing) else length


class Engine(Protocol):
    """A library that turns text into ids."""

    name: str  # the library's name

    def encode(self, texts: list[str]) -> Sequence[Ints]:
        """Return the ids of each whole text, with no token added at either end."""


class Reference(Engine, Protocol):
    """The engine whose ids are right by definition: `tokenizers` or SentencePiece."""

    @property
    def vocab_size(self) -> int:
        """One more than the highest id."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def token_id(self, token: str) -> int | None: ...

    def token(self, token_id: int) -> str: ...

    def template(self) -> tuple[list[int], list[int]]:
        """Return the ids that the library itself puts before and after a text."""


def has_compiled_tokenizers() -> bool:
    return not version("tokenizers").startswith("0.")


def without_dropout(content: bytes) -> str:
    """Return a tokenizer.json with BPE dropout turned off, because dropout would make the ids random."""
    if not re.search(rb'"dropout"\s*:\s*[01]\b', content):
        return content.decode("utf-8-sig")
    spec = parse_spec(content)
    spec["model"]["dropout"] = None
    return orjson.dumps(spec).decode()


class _Tokenizers:
    name = "tokenizers"

    def __init__(self, content: bytes, *, parse_special: bool) -> None:
        from tokenizers import Tokenizer

        self._as_text = not parse_special
        self._tokenizer = self._ready(Tokenizer.from_str(without_dropout(content)))

    def _ready(self, tokenizer: Any) -> Any:
        raise NotImplementedError

    @functools.cached_property
    def vocab_size(self) -> int:
        return int(max(self._tokenizer.get_vocab().values())) + 1

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(map(int, ids)), skip_special_tokens=False))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def token(self, token_id: int) -> str:
        return self._tokenizer.id_to_token(token_id) or ""

    def template(self) -> tuple[list[int], list[int]]:
        text = next(filter(self._gives_ids, itertools.chain("a", map(self.token, range(self.vocab_size)))), "a")
        bare, wrapped = (self._tokenizer.encode(text, add_special_tokens=adds).ids for adds in (False, True))
        start = next(n for n in range(len(wrapped) + 1) if wrapped[n : n + len(bare)] == bare)
        return wrapped[:start], wrapped[start + len(bare) :]

    def _gives_ids(self, text: str) -> bool:
        """Return whether a text has any ids. Without some, the template's start can't be told from its end."""
        with contextlib.suppress(Exception):  # raised for an unknown word if there is no unknown token
            return bool(self._tokenizer.encode(text, add_special_tokens=False).ids)
        return False


class CompiledTokenizers(_Tokenizers):
    """The reference engine on `tokenizers` 1.x."""

    def _ready(self, tokenizer: Any) -> Any:
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()

    @functools.cached_property
    def _added_ids(self) -> dict[str, int]:
        return {token.content: number for number, token in self._tokenizer.added_tokens.items()}

    def token_id(self, token: str) -> int | None:
        """Look in the added tokens first: the library misses one that the normalizer changes, as Llama's does."""
        return self._added_ids.get(token, super().token_id(token))

    def encode(self, texts: list[str]) -> Sequence[Ints]:
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False, encode_special_tokens=self._as_text)
        ids: list[Any] = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        return ids


class OldTokenizers(_Tokenizers):
    """The reference engine on `tokenizers` 0.23.

    It needs over a hundred bytes of memory for each byte of a text, so very long texts are encoded in pieces.
    """

    def _ready(self, tokenizer: Any) -> Any:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = self._as_text
        return tokenizer

    def encode(self, texts: list[str]) -> Sequence[Ints]:
        return encode_in_pieces(self._encode_whole, texts)

    def _encode_whole(self, texts: list[str]) -> Sequence[Ints]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]


class SentencePiece:
    name = "sentencepiece"
    threads = 1

    def __init__(self, content: bytes) -> None:
        import sentencepiece

        self.processor = sentencepiece.SentencePieceProcessor()
        self.processor.LoadFromSerializedProto(content)  # the constructor would treat empty content as "no model"
        self.vocab_size = int(self.processor.get_piece_size())
        try:
            self.processor.nbest_encode("a", nbest_size=2)
            self.is_unigram = True
        except (RuntimeError, ValueError):  # only a Unigram model can rank its choices
            self.is_unigram = False

    def encode(self, texts: list[str]) -> Sequence[Ints]:
        # Unigram sums scores from the start of the text in 32-bit floats, so a cut would change how later ties are
        # broken.
        return self._encode_whole(texts) if self.is_unigram else encode_in_pieces(self._encode_whole, texts)

    def _encode_whole(self, texts: list[str]) -> Sequence[Ints]:
        return list(self.processor.encode(texts, return_type="numpy", num_threads=SentencePiece.threads))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.processor.decode(list(map(int, ids))))

    def token_id(self, token: str) -> int | None:
        found = int(self.processor.piece_to_id(token))
        return found if self.token(found) == token else None

    def token(self, token_id: int) -> str:
        return str(self.processor.id_to_piece(token_id))

    def template(self) -> tuple[list[int], list[int]]:
        return [], []


class WithAddedTokens:
    """A tokenizer plus the tokens that only its settings list. Their ids follow its own, and no text produces them."""

    def __init__(self, reference: Reference, added: dict[int, str]) -> None:
        self._reference, self._added = reference, added
        self.name, self.vocab_size = reference.name, reference.vocab_size + len(added)

    def encode(self, texts: list[str]) -> Sequence[Ints]:
        return self._reference.encode(texts)

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(
            "".join(map(self.token, run)) if are_added else self._reference.decode(list(run))
            for are_added, run in itertools.groupby(ids, self._added.__contains__)
        )

    def token_id(self, token: str) -> int | None:
        own = self._reference.token_id(token)
        return next((found for found, text in self._added.items() if text == token), None) if own is None else own

    def token(self, token_id: int) -> str:
        return self._added[token_id] if token_id in self._added else self._reference.token(token_id)

    def template(self) -> tuple[list[int], list[int]]:
        return self._reference.template()


def is_sentencepiece(file_name: str) -> bool:
    return file_name.endswith(".model")


@functools.lru_cache(maxsize=2)  # workers that are threads of the launcher reuse the loaded tokenizer
def load_reference(file_name: str, content: bytes, special_tokens: str) -> Reference:
    return SentencePiece(content) if is_sentencepiece(file_name) else open_json(content, special_tokens)


def open_json(content: bytes, special_tokens: str) -> Reference:
    library = CompiledTokenizers if has_compiled_tokenizers() else OldTokenizers
    return library(content, parse_special=special_tokens == "parse")


def set_threads(threads: int) -> None:
    """Set how many threads one call to `encode` may use in this process."""
    SentencePiece.threads = threads
    if has_compiled_tokenizers():
        import tokenizers

        tokenizers.set_max_threads(threads)


CONTROL = 3  # the type of a SentencePiece piece that no text produces
USER_DEFINED = 4  # the type of a piece that its text always produces

_SCHEMA = """
name: "model.proto"
message_type {
  name: "Piece"
  field { name: "piece" number: 1 label: LABEL_OPTIONAL type: TYPE_STRING }
  field { name: "type" number: 3 label: LABEL_OPTIONAL type: TYPE_INT32 }
}
message_type {
  name: "Normalizer"
  field { name: "add_dummy_prefix" number: 3 label: LABEL_OPTIONAL type: TYPE_BOOL default_value: "true" }
  field { name: "remove_extra_whitespaces" number: 4 label: LABEL_OPTIONAL type: TYPE_BOOL default_value: "true" }
}
message_type {
  name: "Model"
  field { name: "pieces" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Piece" }
  field { name: "normalizer_spec" number: 3 label: LABEL_OPTIONAL type: TYPE_MESSAGE type_name: ".Normalizer" }
}
"""


@functools.cache
def _model_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


def parse_model(content: bytes) -> Any:
    """Parse a SentencePiece model. Only the fields in `_SCHEMA` can be changed; the others are preserved."""
    return _model_class().FromString(content)


_TIKTOKEN = re.compile(rb"(?:[A-Za-z0-9+/]+=* \d+\r?\n){2}")
_CONVERTED = (
    f"Give the model's {JSON_FILE} in its place. Its repository on the Hub usually has one, "
    "and save_pretrained of transformers writes one."
)
_OLD_TOKENIZERS = 'pip install "tokenizers==0.23.*"'


def load_error(files: TokenizerFiles, error: Exception) -> ConfigError:
    """Return an error that explains why a tokenizer's file can't be loaded, and what to do."""
    return ConfigError(f"Can't load the tokenizer {files.name}: {_cause(files, one_line(error))}")


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")


def _cause(files: TokenizerFiles, reason: str) -> str:
    start = files.content[:1000].removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start:
        return "the file is empty. Download it again."
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
    if start.lower().startswith((b"<!doctype html", b"<html")):
        return "it is a web page. Download the raw file, or give the model's name on the Hub."
    if _TIKTOKEN.match(start):
        return f"it is a tiktoken file, as Llama 3 ships, which holds no split pattern or special tokens. {_CONVERTED}"
    try:
        spec = parse_spec(files.content)
    except ValueError:
        found = reason if files.main == JSON_FILE else "it is no SentencePiece model, or only part of one"
        return f"{found}. Give a whole {JSON_FILE}, or a SentencePiece .model file."
    if not (isinstance(spec, dict) and isinstance(spec.get("model"), dict)):
        kind = "Mistral's tekken file" if b'"token_bytes"' in start else "JSON, such as a vocabulary or settings"
        return f'it is {kind}, with no "model" in it. {_CONVERTED} A vocab.json needs its merges.txt beside it.'
    if files.main != JSON_FILE:
        return f"it is a {JSON_FILE} under another name. Give it a name that ends in .json."
    library = f"tokenizers {version('tokenizers')}"
    if not has_compiled_tokenizers():
        return f"{library} refuses it ({reason}). If a later version saved it, run: pip install --upgrade tokenizers"
    if "v1" in reason:  # the library says this about a layout that it no longer supports
        return (
            f"{library} refuses it ({reason}). tokenizers 0.23 reads such files; to install it, run: {_OLD_TOKENIZERS}"
        )
    return f"{library} refuses it ({reason}). If the file is sound, tokenizers 0.23 may read it: {_OLD_TOKENIZERS}"


def _local_json(given: str) -> Path | None:
    """Return where a tokenizer's JSON file would be on this machine. It sends no request."""
    path = Path(given)
    if os.path.exists(given) or not (on_hub := HUB_NAME.fullmatch(given)):
        return path if path.suffix == ".json" else path / JSON_FILE
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(OSError, ValueError):
        if isinstance(found := try_to_load_from_cache(on_hub["name"], JSON_FILE, revision=on_hub["revision"]), str):
            return Path(found)
    return None


@contextlib.contextmanager
def loading_meanwhile(config: TokenizerConfig) -> Iterator[None]:
    """Load a tokenizer.json in a background thread, to fill the cache of `load_reference`.

    It must be on this machine, if only in the Hub's cache. Errors are ignored here, and reported when the plan is made.
    """

    def load(file: Path | None) -> None:
        if file:
            with contextlib.suppress(BaseException):  # a Rust panic in the library is not an Exception
                load_reference(JSON_FILE, file.read_bytes(), config.special_tokens)

    loading = threading.Thread(target=load, args=(config.path and _local_json(config.path),), daemon=True)
    loading.start()
    yield
    loading.join()
