"""From a column of text to ids with their BOS and EOS."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.blocks import Ints, Tokens, pooled, runs_of
from beam_tok.errors import RunError
from beam_tok.shards.folder import TOKENIZER, Folder, digest_of
from beam_tok.shards.manifest import TokenizerInfo
from beam_tok.tokenization import fast
from beam_tok.tokenization.engines import Engine, Reference, SentencePiece, load_reference

_BATCH_BYTES = 1 << 20  # small enough that a batch's ids are still in the processor's cache when they are copied
_CHECKED_DOCUMENTS = 8  # of each block, against the reference
_CHECKED_BYTES = 1 << 15  # beyond this, a document's start stands in for it


def read_tokenizer(folder: Folder, info: TokenizerInfo) -> bytes:
    content = folder.read(f"{TOKENIZER}/{info.file}")
    if digest_of(content) != info.sha256:
        raise RunError(f"{folder.url_of(TOKENIZER)}/{info.file} has changed. Run the job again to restore it.")
    return content


def stored_reference(folder: Folder, info: TokenizerInfo) -> Reference:
    """The reference library's tokenizer for an output."""
    return load_reference(info.file, read_tokenizer(folder, info), info.special_tokens)


def check_versions(wanted: dict[str, str]) -> None:
    for library, launchers in wanted.items():
        own = version(library) if fast.is_installed(library) else "none"
        if own != launchers:
            raise RunError(
                f"A worker has {library} {own}, but the run was launched with {launchers}. "
                "Install the same version on both, so that all shards are made alike."
            )


class Encoder:
    """Safe to share between threads."""

    def __init__(self, info: TokenizerInfo, content: bytes) -> None:
        self.info = info
        self.reference = load_reference(info.file, content, info.special_tokens)
        self._engine: Engine = self.reference
        if info.engine != self.reference.name:
            self._engine = fast.Guarded(fast.load_fast(info.engine, content, info.special_tokens), self.reference)
        self._start = np.array([] if info.bos_id is None else [info.bos_id], np.int32)
        self._end = np.array([] if info.eos_id is None else [info.eos_id], np.int32)

    def encode(self, texts: pa.Array, names: pa.Array) -> Tokens:
        """`names` serve to name a document on which a fast engine is caught out."""
        sizes = pc.binary_length(texts).to_numpy()
        if isinstance(self._engine, SentencePiece) and self._engine.is_unigram:
            texts = texts.cast(pa.large_binary())  # it takes UTF-8 as it is, and a huge str is up to five times that
        # Untouched pages cost nothing, so the buffer starts at about the most that the text can give.
        ids = pooled(int(sizes.sum()) + 4 * len(texts), np.int32)
        lengths: list[int] = []
        used = 0
        for rows in runs_of(sizes, _BATCH_BYTES):
            parts = list(self._with_ends(self._engine.encode(texts[rows].to_pylist()), lengths))
            end = used + sum(lengths[rows])
            if end > len(ids):
                ids = np.concatenate([ids[:used], np.empty(end, np.int32)])
            np.concatenate(parts, out=ids[used:end], casting="unsafe")
            used = end
        tokens = Tokens.from_lengths(ids[:used], lengths)
        if self._engine is not self.reference:
            self._check_sample(texts, sizes, names, tokens)
        return tokens

    def _with_ends(self, documents: Sequence[Ints], lengths: list[int]) -> Iterator[Ints]:
        added = len(self._start) + len(self._end)
        for ids in documents:
            if self.info.special_tokens == "parse":  # marked-up text may bring its own BOS and EOS
                ids = ids[1:] if len(ids) and ids[0] == self.info.bos_id else ids
                ids = ids[:-1] if len(ids) and ids[-1] == self.info.eos_id else ids
            lengths.append(len(ids) + added)
            yield from (self._start, ids, self._end)

    def _check_sample(self, texts: pa.Array, sizes: Ints, names: pa.Array, tokens: Tokens) -> None:
        for row in sorted({n * len(texts) // _CHECKED_DOCUMENTS for n in range(_CHECKED_DOCUMENTS) if len(texts)}):
            text = texts[row].as_py()
            if sizes[row] > _CHECKED_BYTES:
                agrees = not fast.disagreements(self._engine, self.reference, [text[: _CHECKED_BYTES // 4]])
            else:
                right = np.concatenate(list(self._with_ends(self.reference.encode([text]), [])))
                agrees = np.array_equal(right, tokens.ids[tokens.offsets[row] : tokens.offsets[row + 1]])
            if not agrees:
                raise RunError(
                    f'{self._engine.name} and {self.reference.name} give different ids for document "{names[row]}". '
                    "Set tokenizer.engine: reference, and run again with --overwrite."
                )


def truncate(tokens: Tokens, max_tokens: int | None, eos_id: int | None) -> Tokens:
    """Cut each document to `max_tokens` ids, the last of which is still EOS."""
    if max_tokens is None or not (too_long := tokens.lengths > max_tokens).any():
        return tokens
    cut = Tokens.join([ids[:max_tokens] for ids in tokens.split()])
    if eos_id is not None:
        cut.ids[cut.offsets[1:][too_long] - 1] = eos_id
    return cut
