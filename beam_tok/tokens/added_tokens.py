"""Adding tokens to a tokenizer's own files, so that every library that reads the files has those tokens."""

import itertools
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import orjson

from beam_tok.tokens.engines import CONTROL, USER_DEFINED, Reference, load_error, load_reference, parse_model
from beam_tok.tokens.files import JSON_FILE, NAMES_FILE, SETTINGS_FILE, TokenizerFiles
from beam_tok.tokens.special_ids import Settings, normalizer_prepends

logger = logging.getLogger(__name__)

_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


def with_tokens(files: TokenizerFiles, tokens: Sequence[str], *, for_plain_text: bool = False) -> TokenizerFiles:
    """Return the tokenizer's files with more tokens: those that only its settings files declare, and then `tokens`.

    `tokens` are added as special tokens. Each new token takes the next id, as in `transformers`. With `for_plain_text`,
    a .model is left unchanged if all its declared tokens are special, since no text could produce them.
    """
    try:
        reference = load_reference(files.main, files.content, "text")
    except Exception as error:  # `tokenizers` raises plain Exception
        raise load_error(files, error) from None
    spec = files.spec
    entries = {entry["content"]: entry for entry in Settings(files, reference, spec).declared_tokens}
    entries |= {token: {} for token in tokens if token not in entries}
    new_ids = itertools.count(reference.vocab_size)
    ids = {text: next(new_ids) if (own := reference.token_id(text)) is None else own for text in entries}
    if moved := next((text for text, entry in entries.items() if entry.get("id", ids[text]) != ids[text]), None):
        logger.warning(
            f'The files of {files.name} give "{moved}" the id {entries[moved]["id"]}, which doesn\'t fit its '
            f"vocabulary. It gets {ids[moved]}, as in transformers. If your model expects otherwise, repair the files."
        )
    wanted: list[dict[str, Any]] = [
        {"id": ids[text], "content": text} | {flag: bool(entries[text].get(flag, on)) for flag, on in _FLAGS.items()}
        for text in sorted(entries, key=ids.__getitem__)
    ]
    known = {entry["content"] for entry in spec.get("added_tokens") or ()}
    wanted = [entry for entry in wanted if entry["content"] not in known]
    is_enough = for_plain_text and files.main != JSON_FILE and not (tokens or moved)
    if not wanted or (is_enough and all(entry["special"] for entry in wanted)):
        return files
    if normalizer_prepends(spec):  # a normalized token would then match only after a space
        wanted = [entry | {"normalized": False} for entry in wanted]
    if files.main == JSON_FILE:
        added = sorted([*(spec.get("added_tokens") or ()), *wanted], key=lambda entry: entry["id"])
        content = orjson.dumps(spec | {"added_tokens": added})
    else:
        content = _with_pieces(files.content, reference, wanted)
    return replace(files, contents=files.contents | {files.main: content} | (_listing(files, wanted) if tokens else {}))


def _with_pieces(model: bytes, reference: Reference, entries: list[dict[str, Any]]) -> bytes:
    """Append pieces to a SentencePiece model.

    Concatenating two protocol buffer messages extends their lists, so the model's own bytes stay unchanged.
    """
    more = parse_model(b"")
    for entry in entries:
        if entry["id"] >= reference.vocab_size:
            more.pieces.add(piece=entry["content"], type=CONTROL if entry["special"] else USER_DEFINED)
    return model + bytes(more.SerializeToString())


def _listing(files: TokenizerFiles, entries: list[dict[str, Any]]) -> dict[str, bytes]:
    """Return tokenizer_config.json with the new tokens, if `transformers` would read added tokens from it.

    Nothing is returned for a model that we trained, because its settings are generated again.
    """
    settings = files.settings(SETTINGS_FILE)
    listed = settings.get("added_tokens_decoder")
    if not settings or files.is_ours or (files.main == JSON_FILE and listed is None):
        return {}
    new = {str(entry["id"]): {key: entry[key] for key in ("content", *_FLAGS)} for entry in entries}
    if new.keys() <= (listed or {}).keys():
        return {}
    if listed is None:  # once they have the list, these settings override special_tokens_map.json
        settings |= files.settings(NAMES_FILE)
    settings["added_tokens_decoder"] = new | (listed or {})
    return {SETTINGS_FILE: json.dumps(settings, indent=2).encode()}
