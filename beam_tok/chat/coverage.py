"""Finding what a chat template leaves out of a conversation.

Looking for a text in the output is not enough: a call's name is also in the list of tools, and "Yes" may be anywhere.
So there are two checks. First, the conversation is rendered with a unique tag in the place of each text, which shows
what the template drops by its role or position. That result is cached for conversations of the same shape. Second,
the real output must hold the words of each real text, which shows what the template drops or cuts by its content.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import orjson

from beam_tok.chat.kinds import Change, changed_json, changed_message, changed_tools
from beam_tok.chat.messages import Conversation

_TAG_START = 739_158_264 * 10**9  # digits come through JSON, repr and a change of case as they are
_TAG = re.compile(r"739158264\d{9}")
_WORD = re.compile(r"[^\W_]+")
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrtbf])?")
_CACHED_SHAPES = 1024
_LARGEST_CACHED = 1 << 14  # bytes of JSON
_MOST_CACHED_ROLES = 256


class Text(NamedTuple):
    kind: str
    message: int | None  # its index; None for the record's tools and variables
    text: str


class Coverage:
    """The check for one template. Safe to share between threads.

    `spelled` is the template's own text. `names` are the variables that it reads.
    """

    def __init__(self, render: Callable[[Conversation], str], spelled: str, names: Collection[str]) -> None:
        self._render, self._names = render, names
        self._own_words = set(_WORD.findall(spelled.casefold()))  # it may take these for switches, as with /no_think
        self._cached_tags = functools.lru_cache(_CACHED_SHAPES)(self._printed_tags)
        self._prints_roles = functools.lru_cache(_CACHED_SHAPES)(self._prints_all_of)

    def missing(self, conversation: Conversation, output: str) -> list[Text]:
        """Return the conversation's texts that are not whole in `output`, which is its render."""
        if self._is_plain_and_whole(conversation, output):
            return []
        tagged, texts = _tagged(conversation)
        shape = orjson.dumps(tuple(tagged))
        tags = (self._cached_tags if len(shape) <= _LARGEST_CACHED else self._printed_tags)(shape)
        missing, rest = list[Text](), list[Text]()
        for number, text in enumerate(texts):
            (rest if tags is None or number in tags else missing).append(text)
        for name, value in (conversation.variables or {}).items():
            for string in _strings_in(value):
                if name not in self._names:
                    missing.append(Text("variables", None, string))
                elif len(string.split(maxsplit=1)) > 1:  # one word, such as "high", may only choose a branch
                    rest.append(Text("variables", None, string))
        if not _holds_in_order(output, (text.text for text in rest)):
            missing += self._with_missing_words(rest, output)
        return missing

    def _is_plain_and_whole(self, conversation: Conversation, output: str) -> bool:
        """The fast path, for messages that are only a role and a text."""
        messages, tools, variables = conversation
        if tools or variables or len(messages) > _MOST_CACHED_ROLES:
            return False
        roles, texts = [], []
        for message in messages:
            if len(message) != 2 or type(text := message.get("content")) is not str or not text:
                return False
            roles.append(message["role"])
            texts.append(text)
        return self._prints_roles(tuple(roles)) and _holds_in_order(output, texts)

    def _prints_all_of(self, roles: tuple[str, ...]) -> bool:
        tagged, texts = _tagged(Conversation([{"role": role, "content": "text"} for role in roles]))
        return len(self._printed_tags(orjson.dumps(tuple(tagged))) or ()) == len(texts)

    def _printed_tags(self, shape: bytes) -> set[int] | None:
        """Return None if the template fails on tags, as one does that checks the form of a text."""
        try:
            output = self._render(Conversation(*orjson.loads(shape)))
        except MemoryError:
            raise
        except Exception:  # a template can raise anything
            return None
        return {int(tag) - _TAG_START for tag in _TAG.findall(output)}

    def _with_missing_words(self, texts: list[Text], output: str) -> Iterator[Text]:
        """Compare by words, since a template may escape, indent or reorder what it prints."""
        output = _comparable(output)
        printed, needed, recounted = Counter(_WORD.findall(output)), Counter[str](), set[str]()
        for text in texts:
            words = Counter(_WORD.findall(_comparable(text.text)))
            for word in words.keys() - self._own_words:
                wanted = needed[word] + words[word]
                if wanted > printed[word] and word not in recounted:  # it may have run into the word beside it
                    printed[word] = output.count(word)
                    recounted.add(word)
                if wanted > printed[word]:
                    yield text
                    break
            else:
                needed.update(words)


def _tagged(conversation: Conversation) -> tuple[Conversation, list[Text]]:
    """Return the conversation with a tag in the place of each text that isn't blank, and those texts."""
    texts: list[Text] = []

    def tagging(message: int | None, kind: str) -> Change:
        def tag(value: Any) -> Any:
            if isinstance(value, str) and (not value or value.isspace()):
                return value
            texts.append(Text(kind, message, str(value)))
            number = _TAG_START + len(texts) - 1
            return str(number) if isinstance(value, str) else number

        return tag

    tools = conversation.tools and changed_tools(conversation.tools, tagging(None, "tools"))
    messages = [changed_message(m, functools.partial(tagging, n)) for n, m in enumerate(conversation.messages)]
    return Conversation(messages, tools, conversation.variables), texts


def _strings_in(value: Any) -> list[str]:
    found: list[Any] = []
    changed_json(value, found.append)
    return [each for each in found if isinstance(each, str) and each.strip()]


def _holds_in_order(output: str, texts: Iterable[str]) -> bool:
    place = 0
    for text in map(str.strip, texts):
        # Finding the start and then comparing is several times as fast as searching for a long text.
        start = output.find(text[:16], place)
        if start >= 0 and not output.startswith(text, start):
            start = output.find(text, start)
        if start < 0:
            return False
        place = start + len(text)
    return True


def _comparable(text: str) -> str:
    """Return the text in lower case, and without the escapes that JSON puts between words and into them."""
    if "\\" in text:
        text = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else " ", text)
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.casefold()
