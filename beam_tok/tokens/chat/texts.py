"""The texts of a conversation, or of a prompt and its completion, as curation steps see and change them."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import orjson
import pyarrow as pa

from beam_tok.tokens.chat.messages import Conversation, Rewrite, parse_arguments

SEPARATOR = "\n\n"


class Pair(NamedTuple):
    values: dict[str, str]  # by field
    answers: list[str]  # the completion's fields

    def to_json(self) -> bytes:
        return orjson.dumps(self._asdict())

    def texts(self) -> list[str]:
        return list(self.values.values())

    def with_texts(self, texts: Iterable[str]) -> "Pair":
        return Pair(dict(zip(self.values, texts, strict=True)), self.answers)

    @property
    def lacks_answer(self) -> bool:
        return bool(self.answers) and not any(self.values[field].strip() for field in self.answers)


Parts = Conversation | Pair


def parts_from(content: bytes | str) -> Parts:
    found = orjson.loads(content)
    return Pair(**found) if isinstance(found, dict) else Conversation(*found)


def parts_in(column: pa.Array | pa.ChunkedArray) -> list[Parts]:
    return list(map(parts_from, column.cast(pa.large_binary()).to_pylist()))


def joined(parts: Parts) -> str:
    """Return the text that steps see. A pair with a blank completion has none, and so is dropped as empty."""
    return "" if isinstance(parts, Pair) and parts.lacks_answer else SEPARATOR.join(filter(None, parts.texts()))


def joined_texts(column: pa.Array) -> pa.Array:
    texts = [joined(parts_from(content)) for content in column.cast(pa.large_binary()).to_pylist()]
    return pa.array(texts, pa.large_string())


# JSON may stand anywhere in a text, also inside other JSON. A step takes \n, \r and \t for what they are, but would
# read the letters of other escapes as the start of an address, and miss an address that has an escape in it.
_ESCAPE = re.compile(r"(?<!\\)(\\+(?:u[0-9a-fA-F]{4}|[bf]))")
_PLAIN_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_ -]{0,39}")
_PLAIN_MESSAGE = {"role", "content"}


class AllTexts(NamedTuple):
    """Has the `texts` and `with_texts` of the document that it holds, but leaves no string out."""

    document: Parts

    def texts(self) -> list[str]:
        found: list[str] = []

        def note(text: str) -> str:
            found.append(text)
            return text

        self._rewritten(note)
        return found

    def with_texts(self, texts: Iterable[str]) -> Parts:
        new = iter(texts)
        return self._rewritten(lambda _: next(new))

    def _rewritten(self, rewrite: Rewrite) -> Parts:
        if isinstance(self.document, Pair):
            return self.document.with_texts(_in_text(text, rewrite) for text in self.document.texts())
        messages, tools, variables = self.document
        new = [
            message | {"content": _in_value(message["content"], rewrite)}
            if message.keys() == _PLAIN_MESSAGE
            else _in_value(message, rewrite)
            for message in messages
        ]
        return Conversation(new, _in_value(tools, rewrite), _in_value(variables, rewrite))


def _in_value(value: Any, rewrite: Rewrite) -> Any:
    if isinstance(value, dict):
        return _with_unique_keys([_in_item(key, item, rewrite) for key, item in value.items()])
    if isinstance(value, list):
        return [_in_value(item, rewrite) for item in value]
    return _in_text(value, rewrite) if isinstance(value, str) else value


def _in_item(key: str, value: Any, rewrite: Rewrite) -> tuple[str, Any]:
    """Rewrite a key and its value. The step sees both, since a key such as "version" tells what the value is."""
    if not _PLAIN_KEY.fullmatch(key):
        return _in_text(key, rewrite), _in_value(value, rewrite)
    if isinstance(value, str) and key != "content":
        return key, _in_text(value, lambda text: rewrite(f"{key}: {text}").removeprefix(f"{key}: "))
    return key, _in_value(value, rewrite)


def _with_unique_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Number the keys that masking has made alike, so that no value is lost."""
    unique: dict[str, Any] = {}
    seen: Counter[str] = Counter()
    for key, value in items:
        own = key
        while own in unique:
            seen[key] += 1
            own = f"{key} ({seen[key] + 1})"
        unique[own] = value
    return unique


def _in_text(text: str, rewrite: Rewrite) -> str:
    new = _between_escapes(text, rewrite) if "\\" in text else rewrite(text)
    if new == text or not isinstance(parsed := parse_arguments(new), dict | list):
        return new
    whole = json.loads(new, object_pairs_hook=_with_unique_keys)
    return new if whole == parsed else json.dumps(whole, ensure_ascii=False)


def _between_escapes(text: str, rewrite: Rewrite) -> str:
    """Cut the text at escapes, and decode those that can be part of an address. The rest keeps its spelling."""
    done: list[str] = []
    spelled: list[str] = []
    decoded: list[str] = []
    for number, piece in enumerate([*_ESCAPE.split(text), ""]):
        character = chr(int(piece[-4:], 16)) if number % 2 and "u" in piece else "\\"
        if number % 2 == 0 or character.isalnum() or character in "@.:+-_'%":
            spelled.append(piece)
            decoded.append(character if number % 2 else piece)
        else:
            new = rewrite(old := "".join(decoded))
            done += ["".join(spelled) if new == old else new, piece]
            spelled, decoded = [], []
    return "".join(done)
