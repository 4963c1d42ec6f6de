"""Saying why a file can't be loaded as a tokenizer, and what to use in its place."""

import re
from importlib.metadata import version

from beam_tok.errors import ConfigError
from beam_tok.tokenization.engines import has_compiled_tokenizers
from beam_tok.tokenization.files import JSON_FILE, TokenizerFiles, parse_spec

_TIKTOKEN = re.compile(rb"(?:[A-Za-z0-9+/]+=* \d+\r?\n){2}")
_CONVERTED = (
    f"Give the model's {JSON_FILE} in its place. Its repository on the Hub usually has one, "
    "and save_pretrained of transformers writes one."
)
_OLD_TOKENIZERS = 'pip install "tokenizers==0.23.*"'


def refusal(files: TokenizerFiles, error: Exception) -> ConfigError:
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
    if "v1" in reason:  # its word for a layout that it no longer supports
        return (
            f"{library} refuses it ({reason}). tokenizers 0.23 reads such files; to install it, run: {_OLD_TOKENIZERS}"
        )
    return f"{library} refuses it ({reason}). If the file is sound, tokenizers 0.23 may read it: {_OLD_TOKENIZERS}"
