"""The kinds of things that a conversation holds for the model: finding their texts, and leaving a kind out."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from beam_tok.chat.messages import (
    CALL_FIELDS,
    REASONING_FIELDS,
    RESULT_ROLES,
    SYSTEM_ROLES,
    Conversation,
    Message,
    function_of,
    is_text_parts,
)

_THINK, _END_THINK = "<think>", "</think>"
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
    thought, end, rest = answer.partition(_END_THINK)
    before, start, inside = thought.partition(_THINK)
    if not end or (start and before.strip()):  # the answer only mentions the tags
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
    opening, thought, closing, rest = split_reasoning(text) if role == "assistant" else ("", "", "", text)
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
    found: Counter[str] = Counter()
    new, own = {}, kind_of_content(message)
    for field, value in message.items():
        if (kind := _KIND_OF_FIELD.get(field, "")) in kinds:
            found[kind] += len(value) if isinstance(value, list) else bool(value)
        else:
            new[field] = value
    if own in kinds and message["role"] != "assistant":
        counts.update(found + Counter([own]))
        return None
    if "content" in new and message["role"] == "assistant":
        new["content"] = _answer_without(new["content"], {"reasoning", own} & set(kinds), found)
    has_lost = message["role"] == "assistant" and +found and not any(map(new.get, CALL_FIELDS))
    if has_lost and not _answer_without(new.get("content", ""), {"reasoning"}, rest := Counter[str]()):
        found["reasoning"] += rest["reasoning"] + any(map(new.get, REASONING_FIELDS))  # it led to a call that is gone
        new = {}
    counts.update({kind: 1 if kind in ("reasoning", own) else number for kind, number in (+found).items()})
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
