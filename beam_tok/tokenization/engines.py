"""The reference libraries, behind one interface. They define the right ids."""

import contextlib
import functools
import itertools
import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, Protocol

import numpy as np
import orjson

from beam_tok.blocks import Ints
from beam_tok.tokenization.files import parse_spec
from beam_tok.tokenization.seams import encode_in_pieces


class Engine(Protocol):
    name: str  # of its library

    def encode(self, texts: list[str]) -> Sequence[Ints]:
        """The ids of each whole text, with no token added at either end."""


class Reference(Engine, Protocol):
    @property
    def vocab_size(self) -> int:
        """One more than the highest id."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def token_id(self, token: str) -> int | None: ...

    def token(self, token_id: int) -> str: ...

    def template(self) -> tuple[list[int], list[int]]:
        """The ids that the library itself puts before and after a text."""


def has_compiled_tokenizers() -> bool:
    return not version("tokenizers").startswith("0.")


def without_dropout(content: bytes) -> str:
    """BPE dropout would make the ids random."""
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
        bare, dressed = (self._tokenizer.encode(text, add_special_tokens=adds).ids for adds in (False, True))
        start = next(n for n in range(len(dressed) + 1) if dressed[n : n + len(bare)] == bare)
        return dressed[:start], dressed[start + len(bare) :]

    def _gives_ids(self, text: str) -> bool:
        """Around a text of no ids, the template's start can't be told from its end."""
        with contextlib.suppress(Exception):  # a word that it lacks, with no unknown token
            return bool(self._tokenizer.encode(text, add_special_tokens=False).ids)
        return False


class CompiledTokenizers(_Tokenizers):
    """`tokenizers` 1.x."""

    def _ready(self, tokenizer: Any) -> Any:
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()

    @functools.cached_property
    def _added_ids(self) -> dict[str, int]:
        return {token.content: number for number, token in self._tokenizer.added_tokens.items()}

    def token_id(self, token: str) -> int | None:
        """The library's own look-up misses an added token that the normalizer changes, as Llama's does."""
        return self._added_ids.get(token, super().token_id(token))

    def encode(self, texts: list[str]) -> Sequence[Ints]:
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False, encode_special_tokens=self._as_text)
        ids: list[Any] = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        return ids


class OldTokenizers(_Tokenizers):
    """`tokenizers` 0.23. It takes over a hundred bytes for each byte of a text, so huge ones go in pieces."""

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
        self.processor.LoadFromSerializedProto(content)  # the constructor would take an empty file for no file
        self.vocab_size = int(self.processor.get_piece_size())
        try:
            self.processor.nbest_encode("a", nbest_size=2)
            self.is_unigram = True
        except (RuntimeError, ValueError):  # only a Unigram model can rank its choices
            self.is_unigram = False

    def encode(self, texts: list[str]) -> Sequence[Ints]:
        # Unigram adds up scores from the text's start in 32-bit floats, so any cut changes how ties fall after it.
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
    """A tokenizer with the tokens that only its settings list. They follow its own, and no text gives them."""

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


@functools.lru_cache(maxsize=2)  # workers that are threads of the launcher find it loaded
def load_reference(file_name: str, content: bytes, special_tokens: str) -> Reference:
    return SentencePiece(content) if is_sentencepiece(file_name) else open_json(content, special_tokens)


def open_json(content: bytes, special_tokens: str) -> Reference:
    library = CompiledTokenizers if has_compiled_tokenizers() else OldTokenizers
    return library(content, parse_special=special_tokens == "parse")


def set_threads(threads: int) -> None:
    """How many threads one call to `encode` may use, in this process."""
    SentencePiece.threads = threads
    if has_compiled_tokenizers():
        import tokenizers

        tokenizers.set_max_threads(threads)
