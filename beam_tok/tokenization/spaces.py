"""The prefix space that some tokenizers put before a text, and after a control token."""

from typing import Any

import orjson

from beam_tok.shards.manifest import TokenizerInfo
from beam_tok.tokenization.engines import is_sentencepiece
from beam_tok.tokenization.files import JSON_FILE, parse_spec
from beam_tok.tokenization.losses import is_byte_level
from beam_tok.tokenization.model_proto import parse_model
from beam_tok.tokenization.settings import Settings

_SPACE_REMOVERS = ("WhitespaceSplit", "Whitespace", "BertPreTokenizer")


def normalizer_prepends(spec: dict[str, Any]) -> bool:
    normalizer = spec.get("normalizer") or {}
    return any(step.get("type") == "Prepend" for step in normalizer.get("normalizers", [normalizer]))


def _prefix_space(spec: dict[str, Any]) -> str:
    if normalizer_prepends(spec):
        return "even before a space"
    splitter = spec.get("pre_tokenizer") or {}
    for step in splitter.get("pretokenizers", [splitter]):
        if step.get("type") == "Metaspace" and step.get("add_prefix_space") is not False:
            return str(step.get("prepend_scheme", "always"))
    return "never"


def doubts_about_spaces(settings: Settings, spec: dict[str, Any]) -> list[str]:
    """Warn where `transformers` 5 places it otherwise. Plain text hardly shows that, but each turn of a chat does."""
    if settings.family != "llama" or not spec or is_byte_level(spec):
        return []
    if _prefix_space(spec) == settings.prefix_space_in_5:
        return []
    return [
        f"Conversations get the ids of the {JSON_FILE} of {settings.name}. transformers 5 may rebuild this tokenizer, "
        "and then places the prefix space after a control token otherwise. For its ids, load the tokenizer there, "
        "and set tokenizer.path to the folder that save_pretrained writes."
    ]


def without_prefix_space(info: TokenizerInfo, content: bytes) -> bytes:
    """The tokenizer's file, changed so that it neither adds a space at a text's start nor removes one at its ends."""
    if is_sentencepiece(info.file):
        model = parse_model(content)
        model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
        return bytes(model.SerializeToString())
    spec = parse_spec(content)
    splitter = spec.get("pre_tokenizer")
    # T5 removes all spaces, and lets Metaspace put one before each word.
    removed = ("Prepend", "Strip", *(_SPACE_REMOVERS if b'"Metaspace"' in orjson.dumps(splitter) else ()))
    changes = {key: _keeping_spaces(spec[key], removed) for key in ("normalizer", "pre_tokenizer") if spec.get(key)}
    if any(token.get("lstrip") or token.get("rstrip") for token in spec.get("added_tokens") or ()):
        changes["added_tokens"] = [token | {"lstrip": False, "rstrip": False} for token in spec["added_tokens"]]
    return content if all(spec[key] == value for key, value in changes.items()) else orjson.dumps(spec | changes)


def _keeping_spaces(step: dict[str, Any], removed: tuple[str, ...]) -> Any:
    """A normalizer or pre-tokenizer without its prefix space, and without the steps of the `removed` types."""
    if step.get("type") in removed:
        return None
    if key := next((key for key in ("normalizers", "pretokenizers") if key in step), None):
        return step | {key: [kept for each in step[key] if (kept := _keeping_spaces(each, removed))]}
    if step.get("type") == "Metaspace":
        return {key: value for key, value in step.items() if key != "add_prefix_space"} | {"prepend_scheme": "never"}
    return step | {"add_prefix_space": False} if step.get("add_prefix_space") else step
