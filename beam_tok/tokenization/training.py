"""Training a SentencePiece model that loses no text, and is the same on every machine."""

import io
import re
from collections.abc import Iterable, Iterator

import numpy as np

from beam_tok.config import TrainConfig
from beam_tok.errors import RunError
from beam_tok.shards.manifest import Fit
from beam_tok.tokenization.conversion import transformers_files
from beam_tok.tokenization.engines import SentencePiece

_THREADS = 8  # the trainer's result depends on this number
_FIRST_PIECES = ["<unk>", "<s>", "</s>", "<pad>", "\n", "\t", "<0x00>"]
_PASSAGE = re.compile(r"(?s:.{1,1000})(?:\n|\Z)|(?s:.{1,1000})(?= )|(?s:.{1,1000})")  # under its limit of 4,192 bytes
_TOO_SMALL = re.compile(r"smaller than required_chars\. \d+ vs (\d+)")


def _passages(texts: Iterable[str]) -> Iterator[str]:
    return (passage for text in texts for passage in _PASSAGE.findall(text))


def _train(passages: list[str], config: TrainConfig, vocab_size: int) -> bytes:
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(passages),
        model_writer=model,
        model_type=config.model_type,
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=config.character_coverage,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        byte_fallback=True,
        user_defined_symbols=["\n", "\t"],
        pad_id=3,
        num_threads=_THREADS,
        shuffle_input_sentence=False,
        minloglevel=2,
    )
    return model.getvalue()


def is_our_model(content: bytes) -> bool:
    """Whether the model starts with the pieces that `_train` gives each one, and like them changes no text."""
    try:
        engine = SentencePiece(content)
        first = [engine.token(piece) for piece in range(len(_FIRST_PIECES))]
    except (RuntimeError, ValueError, IndexError):
        return False
    return first == _FIRST_PIECES and bool(transformers_files(content))


def train_model(texts: Iterable[str], config: TrainConfig) -> tuple[bytes, list[str]]:
    """Return the model, and a warning if its size is not the one that was asked for."""
    passages = sorted(passage for passage in _passages(texts) if not passage.isspace())
    if not passages:
        raise RunError("No text is left to train the tokenizer on. Check the sources and loosen the filters.")
    try:
        try:
            model = _train(passages, config, config.vocab_size)
        except (RuntimeError, ValueError) as error:
            needed = _TOO_SMALL.search(str(error)) or _smallest_size(passages, config)
            if needed is None:
                raise
            model = _train(passages, config, int(needed[1]))
    except (RuntimeError, ValueError) as error:
        raise RunError(f"SentencePiece could not train on this text: {error}. Give it more text.") from error
    size = SentencePiece(model).vocab_size
    if size == config.vocab_size:
        return model, []
    cause, bound = ("is too little", "largest") if size < config.vocab_size else ("has too many characters", "smallest")
    finding = f"The text {cause} for {config.vocab_size} pieces: the {bound} vocab_size that works is {size}."
    if config.strict:
        raise RunError(f"{finding} Set tokenizer.train.vocab_size to that, or turn strict off.")
    return model, [f"{finding} The tokenizer was trained at that size."]


def _smallest_size(passages: list[str], config: TrainConfig) -> re.Match[str] | None:
    """Below the room for its byte pieces, the trainer fails without saying what it needs. Just above, it says."""
    try:
        _train(passages, config, max(config.vocab_size, 262))
    except (RuntimeError, ValueError) as error:
        return _TOO_SMALL.search(str(error))
    return None


def measure_fit(model: bytes, held_out: list[str], trained_bytes: int) -> Fit:
    engine = SentencePiece(model)
    size = sum(len(text.encode()) for text in held_out)
    if not size:
        empty = {"bytes_per_token": None, "unknown_rate": None, "byte_fallback_rate": None}
        return Fit(trained_bytes=trained_bytes, held_out_bytes=0, **empty)
    uses = np.bincount(np.concatenate(engine.encode(held_out)), minlength=engine.vocab_size)
    is_byte = np.array([engine.processor.is_byte(piece) for piece in range(engine.vocab_size)])
    return Fit(
        trained_bytes=trained_bytes,
        held_out_bytes=size,
        bytes_per_token=round(size / uses.sum(), 4),
        unknown_rate=round(uses[engine.processor.unk_id()] / uses.sum(), 6),
        byte_fallback_rate=round(uses[is_byte].sum() / uses.sum(), 6),
    )
