"""The kinds of content in a conversation: omitting a kind, and finding the kinds that a chat template leaves out."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import orjson

from beam_tok.tokens.chat.messages import (
    CALL_FIELDS,
    REASONING_FIELDS,
    RESULT_ROLES,
    SYSTEM_ROLES,
    Conversation,
    Message,
    function_of,
    is_text_parts,
)

_THINK, END_THINK = "<think>", "</think>"
# The fields of a message beside its content. Others, such as names and ids, are labels that a template may pass over.
_KIND_OF_FIELD = {
    **dict.fromkeys(REASONING_FIELDS, "reasoning"),
    **dict.fromkeys(CALL_FIELDS, "tool_calls"),
    **dict.fromkeys(("tools", "functions"), "tools"),
    "tool_plan": "text_beside_calls",
    "tool_responses": "tool_results",
}

Change = Callable[[Any], Any]  # of one string or number
ChangeOfKind = Callable[[str], Change]


def kind_of_content(message: Message) -> str:
    role = message["role"]
    if role == "assistant" and message.get("tool_calls"):
        return "text_beside_calls"
    return "system" if role in SYSTEM_ROLES else "tool_results" if role in RESULT_ROLES else role


def split_reasoning(answer: str) -> tuple[str, str, str, str]:
    """Split an answer into an opening tag, reasoning, a closing tag and the rest. The first three may be empty."""
    thought, end, rest = answer.partition(END_THINK)
    before, start, inside = thought.partition(_THINK)
    is_quoted = not start and thought.endswith(tuple("\"'`( ")) and not rest.startswith("\n")
    if not end or is_quoted or (start and before.strip()):  # the answer only mentions the tags
        return "", "", "", answer
    return (before + start, inside, end, rest) if start else ("", thought, end, rest)


def changed_json(value: Any, change: Change) -> Any:
    """Apply `change` to each key, string and number in a JSON value."""
    if isinstance(value, dict):
        return {change(key): changed_json(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [changed_json(item, change) for item in value]
    return value if isinstance(value, bool | None) else change(value)


def changed_message(message: Message, change: ChangeOfKind) -> Message:
    """Apply a change to each text that a message holds for the model, in the order in which templates print them."""
    new, own = message.copy(), change(kind_of_content(message))
    if len(message) == 2 and type(text := message.get("content")) is str:
        new["content"] = _changed_text(text, message["role"], own, change)
        return new
    thoughts = dict.fromkeys(message[field] for field in REASONING_FIELDS if field in message)
    changed = {thought: change("reasoning")(thought) for thought in thoughts}  # a copy under a second name counts once
    content = message.get("content")
    if is_text_parts(content) or (isinstance(content, list) and message["role"] not in RESULT_ROLES):
        new["content"] = [_changed_part(part, message["role"], own, change) for part in message["content"]]
    elif isinstance(content, str):
        new["content"] = _changed_text(content, message["role"], own, change)
    elif content is not None:
        new["content"] = changed_json(content, own)
    for field in (field for field in message if field in _KIND_OF_FIELD):
        value, kind = message[field], _KIND_OF_FIELD[field]
        if kind == "reasoning":
            new[field] = changed[value]
        elif field == "tool_calls":
            new[field] = [_changed_function(call, _changed_call, change(kind)) for call in value]
        elif kind == "tools":
            new[field] = changed_tools(value, change(kind))
        else:
            new[field] = _changed_values(value, change(kind))
    return new


def _changed_text(text: str, role: str, own: Change, change: ChangeOfKind) -> str:
    if role != "assistant" or END_THINK not in text:
        return str(own(text))
    opening, thought, closing, rest = split_reasoning(text)
    return f"{opening}{change('reasoning')(thought)}{closing}{own(rest)}"


def _changed_part(part: Message, role: str, own: Change, change: ChangeOfKind) -> Message:
    if part["type"] == "thinking":
        return part | {"thinking": change("reasoning")(part["thinking"])}
    return part | {"text": _changed_text(part["text"], role, own, change)}


def _changed_values(value: Any, change: Change) -> Any:
    """Like `changed_json`, for a layout whose keys the template looks up."""
    if isinstance(value, dict):
        return {key: _changed_values(item, change) for key, item in value.items()}
    return [_changed_values(item, change) for item in value] if isinstance(value, list) else changed_json(value, change)


def _changed_function(given: Message, how: Callable[[Message, Change], Message], change: Change) -> Message:
    """Change a tool or a call. If it has its fields both at the top and under `function`, they stay alike."""
    function = how(function_of(given), change)
    if function_of(given) is given:
        return function
    return given | {key: function[key] for key in given.keys() & function.keys() - {"type"}} | {"function": function}


def _changed_call(call: Message, change: Change) -> Message:
    return call | {key: changed_json(call[key], change) for key in ("name", "arguments") if key in call}


def changed_tools(tools: Any, change: Change) -> Any:
    """Apply a change to the name and description of each tool, and of each of its parameters.

    Templates write the rest of a schema in notations of their own, which can't be compared with it.
    """
    if not isinstance(tools, list):
        return _changed_values(tools, change)
    return [
        _changed_function(t, _changed_tool, change) if isinstance(t, dict) else changed_json(t, change) for t in tools
    ]


def _changed_tool(tool: Message, change: Change) -> Message:
    if "name" not in tool:  # a built-in tool, such as {"type": "web_search"}
        return dict(_changed_values(tool, change))
    new = _described(tool | {"name": changed_json(tool["name"], change)}, change)
    for key in ("parameters", "input_schema"):
        if isinstance(schema := tool.get(key), dict) and isinstance(properties := schema.get("properties"), dict):
            new[key] = schema | {"properties": {change(k): _described(v, change) for k, v in properties.items()}}
        elif isinstance(schema, dict) and not isinstance(schema.get("type"), str):  # parameters with no schema around
            new[key] = {change(name): _described(each, change) for name, each in schema.items()}
        elif isinstance(schema, str):
            new[key] = change(schema)
    return new


def _described(given: Any, change: Change) -> Any:
    has_text = isinstance(given, dict) and isinstance(given.get("description"), str)
    return given | {"description": change(given["description"])} if has_text else given


def without(conversation: Conversation, kinds: Collection[str], counts: Counter[str]) -> Conversation:
    """Leave out these kinds, and add to `counts` how many messages, calls, tools or variables lost something.

    An answer of which nothing is left is removed, since it would be learned as an empty one. If that leaves nothing
    to learn, the result has no messages.
    """
    messages, tools, variables = conversation
    if tools and "tools" in kinds:
        counts["tools"] += len(tools)
        tools = None
    if variables and "variables" in kinds:
        counts["variables"] += len(variables)
        variables = None
    kept = [new for message in messages if (new := _message_without(message, kinds, counts))]
    return Conversation(kept, tools, variables) if _teaches(kept) or not _teaches(messages) else Conversation([])


def _teaches(messages: list[Message]) -> bool:
    return any(message["role"] == "assistant" and message.get("weight") != 0 for message in messages)


def _message_without(message: Message, kinds: Collection[str], counts: Counter[str]) -> Message | None:
    """Return a message without these kinds, or None if it goes as a whole. What is left out is added to `counts`."""
    removed: Counter[str] = Counter()
    new, content_kind = {}, kind_of_content(message)
    for field, value in message.items():
        if (kind := _KIND_OF_FIELD.get(field, "")) in kinds:
            removed[kind] += len(value) if isinstance(value, list) else bool(value)
        else:
            new[field] = value
    if message["role"] != "assistant":
        if content_kind in kinds:
            removed[content_kind], new = removed[content_kind] + 1, {}
        counts.update(+removed)
        return new or None
    if "content" in new:
        new["content"] = _answer_without(new["content"], {"reasoning", content_kind} & set(kinds), removed)
    in_content: Counter[str] = Counter()
    says_something = any(map(new.get, CALL_FIELDS)) or _answer_without(
        new.get("content", ""), {"reasoning"}, in_content
    )
    if removed.total() and not says_something:  # any reasoning that is left led to a call that is gone
        removed["reasoning"] += in_content["reasoning"] + any(map(new.get, REASONING_FIELDS))
        new = {}
    # Reasoning and content are counted by answers, however many parts they have.
    counts.update({kind: 1 if kind in ("reasoning", content_kind) else n for kind, n in removed.items() if n})
    return new or None


def _answer_without(content: str | list[Message], kinds: set[str], found: Counter[str]) -> str | list[Message]:
    """`kinds` may hold `reasoning`, and `text_beside_calls` for all other text."""
    if isinstance(content, list):
        parts = []
        for part in content:
            if part["type"] == "thinking" and "reasoning" in kinds:
                found["reasoning"] += 1
            elif part["type"] == "thinking":
                parts.append(part)
            elif text := _answer_without(part["text"], kinds, found):
                parts.append(part | {"text": text})
        return parts or ""
    opening, thought, closing, rest = split_reasoning(content)
    if "text_beside_calls" in kinds:
        found["text_beside_calls"] += bool(rest.strip())
        rest = ""
    if closing and "reasoning" in kinds:
        found["reasoning"] += bool(thought.strip())
        return rest.lstrip()
    return opening + thought + closing + rest


_TAG_START = 739_158_264 * 10**9  # digits come through JSON, repr and a change of case as they are
_TAG = re.compile(r"739158264\d{9}")
_WORD = re.compile(r"[^\W_]+")
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrtbf])?")
_CACHED_SHAPES = 1024
_LARGEST_CACHED = 1 << 14  # bytes of JSON
_MOST_CACHED_ROLES = 256
_LONG = 32  # characters
_MOST_FAILED_SEARCHES = 32  # each goes through the whole output


class Text(NamedTuple):
    kind: str
    message: int | None  # its index; None for the record's tools and variables
    text: str


class Coverage:
    """Finds what one template leaves out of a conversation. Threads may share it.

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
        if not (_holds_in_order(output, (text.text for text in rest)) or self._holds_in_any_order(output, rest)):
            missing += self._with_missing_words(rest, output)
        return missing

    def _is_plain_and_whole(self, conversation: Conversation, output: str) -> bool:
        """Check quickly a conversation whose messages are only a role and a text."""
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

    def _holds_in_any_order(self, output: str, texts: list[Text]) -> bool:
        """Check quickly a render that has most texts as they are, so that only the others are compared by words.

        Long texts take their places first, since a short one may also stand inside them.
        """
        long = [text for text in texts if len(text.text) >= _LONG]
        output, unplaced = _without_texts(output, [text for text in long if text.message is not None])
        output, others = _without_texts(output, [text for text in long if text.message is None])
        output, short = _without_texts(output, [text for text in texts if len(text.text) < _LONG])
        unplaced += others + short
        return not (unplaced and any(self._with_missing_words(unplaced, output)))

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


def _find(output: str, text: str, place: int) -> int:
    # Finding the start and then comparing is several times as fast as searching for a long text.
    start = output.find(text[:16], place)
    return start if start < 0 or output.startswith(text, start) else output.find(text, start)


def _holds_in_order(output: str, texts: Iterable[str]) -> bool:
    place = 0
    for text in map(str.strip, texts):
        if (start := _find(output, text, place)) < 0:
            return False
        place = start + len(text)
    return True


def _without_texts(output: str, texts: list[Text]) -> tuple[str, list[Text]]:
    """Cut each text out of the output, where it stands after the one before it. Return the rest, and the others."""
    kept, place, unplaced = [], 0, list[Text]()
    for text in texts:
        wanted = text.text.strip()
        if len(unplaced) < _MOST_FAILED_SEARCHES and (start := _find(output, wanted, place)) >= 0:
            kept.append(output[place:start])
            place = start + len(wanted)
        else:
            unplaced.append(text)
    return "\0".join([*kept, output[place:]]), unplaced


def _comparable(text: str) -> str:
    """Return the text in lower case, and without the escapes that JSON puts between words and into them."""
    if "\\" in text:
        text = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else " ", text)
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.casefold()
