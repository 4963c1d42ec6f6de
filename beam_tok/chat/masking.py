"""What a masking step sees of a conversation or a pair: every string that can be tokenized, keys included."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from beam_tok.chat.messages import Conversation, Rewrite, parse_arguments
from beam_tok.chat.parts import Pair, Parts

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
    """A key such as "ip" or "version" tells what its value is, so the step sees both, as it would in JSON text."""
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
