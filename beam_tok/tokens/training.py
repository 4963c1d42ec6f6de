"""Training a SentencePiece model on a seeded sample, and saving it with the files that `transformers` needs."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import orjson

from beam_tok.config import TrainConfig
from beam_tok.errors import ConfigError, RunError
from beam_tok.output.manifest import Fit
from beam_tok.storage import Storage
from beam_tok.tokens.engines import SentencePiece
from beam_tok.tokens.files import JSON_FILE, MODEL_FILE, PREFERRED_FILE, SETTINGS_FILE

_SPACE = "\u2581"
# The Unigram model of `tokenizers` would match a text such as <0x41> or </s> with the piece of that name. So such a
# text is split before its first letter. No trained piece spans that point, because SentencePiece never joins two
# scripts.
_CUT_NAMES = {
    "type": "Split",
    "pattern": {"Regex": "<0(?=x[0-9A-F]{2}>)|</?(?=(?:s|unk|pad)>)"},
    "behavior": "MergedWithPrevious",
    "invert": False,
}


def transformers_files(model: bytes) -> dict[str, bytes]:
    """Return the tokenizer.json and tokenizer_config.json that give the same ids as a SentencePiece model.

    The result is empty for a model that normalizes text, since these files would not reproduce that.
    """
    engine = SentencePiece(model)
    processor = engine.processor
    if processor.normalize("ﬁ  A\n") != f"{_SPACE}ﬁ{_SPACE}{_SPACE}A\n":
        return {}
    pieces = [engine.token(piece) for piece in range(engine.vocab_size)]
    own = pieces[: max(n for n in range(len(pieces)) if not processor.is_control(n)) + 1]  # without tokens added later
    roles = {role: getattr(processor, f"{role}_id")() for role in ("unk", "bos", "eos", "pad")}
    special = {f"{role}_token": pieces[piece] for role, piece in roles.items() if piece >= 0}
    controls = [n for n in range(len(pieces)) if processor.is_control(n) and pieces[n] not in special.values()]
    added = [*special.values(), *(pieces[n] for n in controls)]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    spec = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": pieces.index(token), "content": token, **flags} for token in added],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": _SPACE}, _replace(" ", _SPACE)],
        },
        "pre_tokenizer": _CUT_NAMES if engine.is_unigram else None,
        "post_processor": None,
        "decoder": {
            "type": "Sequence",
            "decoders": [
                _replace(_SPACE, " "),
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": _unigram(engine, own) if engine.is_unigram else _bpe(engine, own),
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        PREFERRED_FILE: MODEL_FILE,
        **special,
    }
    return {JSON_FILE: orjson.dumps(spec), SETTINGS_FILE: orjson.dumps(settings, option=orjson.OPT_INDENT_2)}


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _unigram(engine: SentencePiece, pieces: list[str]) -> dict[str, Any]:
    processor = engine.processor
    vocab = [[piece, processor.get_score(n)] for n, piece in enumerate(pieces)]
    return {"type": "Unigram", "unk_id": processor.unk_id(), "vocab": vocab, "byte_fallback": True}


def _bpe(engine: SentencePiece, pieces: list[str]) -> dict[str, Any]:
    """Describe a BPE model for tokenizer.json.

    SentencePiece stores no merges. It joins any two pieces whose concatenation is a piece, the best-ranked one first.
    """
    processor = engine.processor
    vocab = {piece: n for n, piece in enumerate(pieces)}
    merges = [
        [piece[:cut], piece[cut:]]
        for n, piece in enumerate(pieces)
        if not (processor.is_control(n) or processor.is_unknown(n) or processor.is_byte(n))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    unknown = pieces[processor.unk_id()]
    return {"type": "BPE", "unk_token": unknown, "byte_fallback": True, "vocab": vocab, "merges": merges}


_THREADS = 8  # the trainer's result depends on this number
_FIRST_PIECES = ["<unk>", "<s>", "</s>", "<pad>", "\n", "\t", "<0x00>"]
# A passage stays under the trainer's limit of 4,192 bytes.
_PASSAGE = re.compile(r"(?s:.{1,1000})(?:\n|\Z)|(?s:.{1,1000})(?= )|(?s:.{1,1000})")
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
    """Return whether `_train` made this model: it starts with our fixed pieces, and doesn't normalize text."""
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
    """Find the smallest vocab_size that works, from the trainer's error message.

    If the size is too small even for the byte pieces, the message doesn't name it. Just above that size, it does.
    """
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


def check_replaceable(path: str, storage: Storage) -> None:
    """Raise an error if the path holds a file that we didn't train. A model's own content shows whether we did."""
    content = storage.read_if_present(path)
    if content and not is_our_model(content):
        raise ConfigError(f"{path} is no model that beam-tok trained, so it is never replaced. Give another --to.")


def save_model(model: bytes, path: str | None, storage: Storage, *, replaces: bool = False) -> None:
    try:
        if path and (replaces or not storage.stat(path)):
            storage.write(path, model, temporary_folder=path.rpartition("/")[0])
    except OSError as error:
        raise RunError(
            f"Can't save the tokenizer at {path}: {error}. Give a tokenizer.path that can be written."
        ) from error
