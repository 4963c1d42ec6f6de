"""A record's messages, checked and brought into the form that chat templates take."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import orjson

from beam_tok.errors import InputError, listed

Message = dict[str, Any]
Rewrite = Callable[[str], str]
Stretch = tuple[str, str]  # of a rendered conversation: an owner, and text. The owner is a role, GENERATED, or empty

GENERATED = "generation"  # the owner of what stands in {% generation %}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
CALL_FIELDS = ("tool_calls", "function_calls")  # OLMo's data has the second, as text
SYSTEM_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "ipython", "environment")
MAX_DEPTH = 64
_TEXT_FIELDS = ("content", *REASONING_FIELDS)
_LOSS_MARKS = ("train", "training", "loss", "loss_weight")  # other names for `weight`
_ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")
_CALL_LABELS = ("name", "type", "id", "call_id", "index", "function")
_CALL_SPEAKERS = ("function_call", "tool_call")
_OTHER_REASONING_FIELDS = ("thought", "thoughts", "think", "reasoning_details")
_REASONING_PARTS = ("thinking", "reasoning")
_USUAL_FIELDS = frozenset(("role", "name", "tool_call_id", *_TEXT_FIELDS))
_USUAL_SPEAKERS = ("system", "human", "gpt", "user", "assistant")
_OWN_ROLES = (*SYSTEM_ROLES, "user", "assistant", *RESULT_ROLES)
_ROLES = {
    **{role: role for role in _OWN_ROLES},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", *_CALL_SPEAKERS), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}


class BadConversation(InputError):
    """One record that can't be used. `reason` names its drop."""

    def __init__(self, message: str, reason: str = "bad_messages") -> None:
        super().__init__(message)
        self.reason = reason


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] | None = None  # the record's own, for the template

    def to_json(self) -> bytes:
        try:
            return orjson.dumps(tuple(self) if self.variables else self[:2])
        except TypeError as error:
            raise BadConversation(f"the messages hold a value that JSON can't ({error})") from None

    def texts(self) -> list[str]:
        """Return each content, reasoning and string in a call's arguments, in order. Names and tools are left out."""
        found: list[str] = []

        def note(text: str) -> str:
            found.append(text)
            return text

        for message in self.messages:
            if len(message) == 2 and type(content := message.get("content")) is str:
                found.append(content)
            else:
                _rewritten(message, note)
        return found

    def with_texts(self, texts: Iterable[str]) -> "Conversation":
        """Put one text in the place of each that `texts()` gave."""
        new = iter(texts)
        return self._replace(messages=[_rewritten(message, lambda _: next(new)) for message in self.messages])


def parse_conversation(
    messages: Any,
    tools: Any = None,
    system: Any = None,
    *,
    prompt: Any = None,
    functions: Any = None,
    variables: Any = None,
    documents: Any = None,
    from_structs: bool = False,
) -> Conversation:
    """Build a conversation from a record's fields. Empty ones count as absent.

    `prompt` holds messages that come first and are not learned. `functions` is OpenAI's older name for tools.
    `documents` are the passages that a template for retrieval prints.
    `from_structs` says that the values are Arrow's, which gives each object the keys of all others, as nulls.
    """
    context = _objects(prompt, "the prompt's messages", from_structs) if prompt else []
    messages = _objects(messages, "the messages", from_structs)
    if not messages:
        raise BadConversation("there are no messages")
    checked = [_message(message, number) for number, message in enumerate(context + messages, 1)]
    for number in range(len(context)):
        if checked[number]["role"] == "assistant":
            checked[number] = checked[number] | {"weight": 0}
    if system:
        first = _message({"role": "system", "content": system}, 0)
        if not any(message["role"] in SYSTEM_ROLES and message["content"] == first["content"] for message in checked):
            checked.insert(0, first)
    variables = _variables(variables, from_structs) if variables else {}
    if documents and "documents" not in variables:
        variables |= _variables({"documents": _objects(documents, "the documents", from_structs)}, False)
    if not (tools or functions or variables):
        return Conversation(checked)
    listed_tools = _tools(tools, functions, variables.pop("tools", None), from_structs)
    return Conversation(checked, listed_tools or None, variables or None)


def _variables(given: Any, from_structs: bool) -> dict[str, Any]:
    what = "the chat_template_kwargs"
    found = _parsed(given, what) if isinstance(given, str) else _without_nulls(given) if from_structs else given
    if found and not isinstance(found, dict):
        raise BadConversation(f"{what} must be an object, but are {_kind(found)}")
    variables = {name: value for name, value in (found or {}).items() if value is not None and value != []}
    _check_depth(variables, what)
    return variables


def _tools(tools: Any, functions: Any, among_variables: Any, from_structs: bool) -> list[Message]:
    """Join the lists of tools that a record may have. A later list adds only the names that are new."""
    found = _objects(tools, "the tools", from_structs) if tools else []
    for given, what in ((functions, "the functions"), (among_variables, "the tools")):
        if given:
            known = {str(function_of(tool).get("name")) for tool in found}
            new = (
                each for each in _objects(given, what, from_structs) if str(function_of(each).get("name")) not in known
            )
            found += map(wrapped, new)
    if found:
        _check_depth(found, "the tools")
    return found


def function_of(given: Message) -> Message:
    """Return the object that holds the name of a tool or a call, which may or may not lie under `function`."""
    function = given.get("function")
    return function if isinstance(function, dict) else given


def wrapped(given: Message) -> Message:
    """Return a tool or a call in OpenAI's layout."""
    return given if "function" in given else {"type": "function", "function": given}


def _objects(given: Any, what: str, from_structs: bool = False) -> list[dict[str, Any]]:
    """Return a list of objects. The list, or each object, may be stored as a JSON string."""
    if isinstance(given, str):
        given, from_structs = _parsed(given, what), False
        given = [] if given is None else given
    if not isinstance(given, list):
        raise BadConversation(f"{what} must be a list of objects, but are {_kind(given)}")
    if from_structs:
        given = _without_nulls(given)
    if set(map(type, given)) == {dict}:
        return list(given)
    objects = [_parsed(each, what) if isinstance(each, str) else each for each in given]
    for each in objects:
        if not isinstance(each, dict):
            raise BadConversation(f"{what} must be a list of objects, but one is {_kind(each)}")
    return objects


def _parsed(text: str, what: str) -> Any:
    try:
        return orjson.loads(text)
    except ValueError:
        raise BadConversation(f'{what} must be objects or their JSON, but hold the text "{text:.60}"') from None


def _kind(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", str: "text", type(None): "null", int: "a number", float: "a number"}
    return kinds.get(type(value), f"of type {type(value).__name__}")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # a map, which Arrow gives as pairs
        value = {str(key): item for key, item in value}
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _check_depth(value: Any, what: str) -> None:
    level, containers = [value], (dict, list)
    for _ in range(MAX_DEPTH):
        level = [
            item
            for each in level
            for item in (each.values() if isinstance(each, dict) else each)
            if isinstance(item, containers)
        ]
        if not level:
            return
    raise BadConversation(f"{what} can't be nested more than {MAX_DEPTH} deep")


def _message(given: Message, number: int) -> Message:
    if len(given) == 2 and type(given.get("content")) is str and given.get("role") in ("user", "assistant", "system"):
        return given
    if set(map(type, given.values())) == {str}:  # the other usual messages, which need none of the work below
        if "content" in given and given.keys() <= _USUAL_FIELDS and given.get("role") in _OWN_ROLES:
            return {"role": given["role"], **given}
        if len(given) == 2 and "value" in given and given.get("from") in _USUAL_SPEAKERS:
            return {"role": _ROLES[given["from"]], "content": given["value"]}
    where = f"message {number}" if number else "the system prompt"
    message = {k: v for k, v in given.items() if v is not None and (v != [] or k in ("content", "value"))}
    _check_depth(message, where)
    speaker = message.pop("role") if "role" in message else message.pop("from", None)
    if speaker is None:
        raise BadConversation(f'{where} has no "role" or "from"; its keys are: {listed(given)}')
    if not (role := _ROLES.get(str(speaker).strip().lower())):
        raise BadConversation(f'{where} has the role "{speaker!s:.60}"; use system, user, assistant or tool')
    if "value" in message and "content" not in message:
        message["content"] = message.pop("value")
    if "refusal" in message and not message.get("content"):
        message["content"] = message.pop("refusal")
    thoughts = [text for field in _OTHER_REASONING_FIELDS for text in _thoughts(message.pop(field, None))]
    if thoughts and not any(map(message.get, REASONING_FIELDS)):
        message["reasoning_content"] = "\n\n".join(thoughts)
    calls = _objects(message.get("tool_calls") or [], f"the tool calls of {where}")
    if speaker in _CALL_SPEAKERS and "content" in message:
        calls += _calls_in(message.pop("content"), where)
    if older := message.pop("function_call", None):  # some records repeat a call there for older readers
        repeated = list(map(function_of, calls))
        calls += [call for call in _calls_in(older, where) if function_of(call) not in repeated]
    if isinstance(message.get("content"), list) and role not in RESULT_ROLES:
        message["content"], in_parts = _parts_and_calls(message["content"], where)
        calls += in_parts
    elif is_text_parts(results := _with_text_keys(message.get("content"))):
        message["content"] = results
    if calls:
        message["tool_calls"] = _checked_calls(calls, where)
    else:
        message.pop("tool_calls", None)
    if role == "assistant" and any(message.get(mark) == 0 for mark in _LOSS_MARKS):
        message["weight"] = 0
    _check_texts(message, role, where)
    return {"role": role, **message}


def _thoughts(given: Any) -> list[str]:
    """Return the texts of a reasoning field. OpenRouter's holds a list of objects, each with a text or a summary."""
    items = given if isinstance(given, list) else [given]
    texts = ((item.get("text") or item.get("summary")) if isinstance(item, dict) else item for item in items)
    return [text for text in texts if isinstance(text, str) and text]


def _calls_in(given: Any, where: str) -> list[Message]:
    """Return the calls of ShareGPT's or OpenAI's first format, which hold a call as a name with arguments."""
    calls = _parsed(given, f"the calls of {where}") if isinstance(given, str) else given
    return list(map(wrapped, _objects(calls if isinstance(calls, list) else [calls], f"the calls of {where}")))


def _checked_calls(calls: list[Message], where: str) -> list[Message]:
    """Return the calls, each with its arguments under `arguments`."""
    _check_depth(calls, where)
    checked = []
    for call in calls:
        function = call.get("function", call)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadConversation(f'a tool call of {where} has no "name"')
        given = {key: value for key, value in (call | function).items() if value not in (None, [])}
        field = next((field for field in _ARGUMENT_FIELDS if field in given), None)
        if field is None and (unknown := [key for key, value in given.items() if value and key not in _CALL_LABELS]):
            raise BadConversation(f'a tool call of {where} has "{unknown[0]!s:.60}", but no "arguments"')
        if field != "arguments" or field not in function:
            function = {k: v for k, v in function.items() if k != field} | {"arguments": given[field] if field else {}}
        checked.append(call | {"function": function} if "function" in call else function)
    return checked


def _with_text_keys(content: Any) -> Any:
    """Move the text of each text part from `value` to `text`."""
    if not isinstance(content, list):
        return content
    return [
        {"type": "text", "text": part["value"]}
        if isinstance(part, dict) and part.keys() == {"type", "value"} and part["type"] == "text"
        else part
        for part in content
    ]


def _parts_and_calls(given: list[Any], where: str) -> tuple[list[Message] | str, list[Message]]:
    """Return a content as parts of the types `text` and `thinking`, and the calls that stood among them."""
    parts, calls = [], []
    for part in given:
        if not (isinstance(part, dict) and "type" in part):
            raise BadConversation(f"the content of {where} is a list, but not of typed parts")
        kind = part["type"]
        fields = ("text", "thinking", *["value"] * (kind in ("text", *_REASONING_PARTS)))
        field = next((field for field in fields if isinstance(part.get(field), str)), None)
        if kind == "tool_call" and part.get("value"):
            calls += _calls_in(part["value"], where)
        elif field:
            own = "thinking" if field == "thinking" or kind in _REASONING_PARTS else "text"
            parts.append(
                {k: v for k, v in part.items() if k != field and v is not None} | {"type": own, own: part[field]}
            )
        elif kind == "text":
            raise BadConversation(f'{where} has a text part with no text under "text" or "value"')
        else:
            raise BadConversation(f'{where} has a part of type "{kind!s:.60}", and only text can be tokenized')
    return parts or "", calls


def _check_texts(message: Message, role: str, where: str) -> None:
    content = message.get("content")
    if content is None and not (role == "assistant" and any(map(message.get, (*CALL_FIELDS, *REASONING_FIELDS)))):
        raise BadConversation(f'{where} has no "content" or "value"')
    if role not in RESULT_ROLES and not isinstance(content, str | list | None):  # a tool's result may be any JSON
        raise BadConversation(f"the content of {where} is {_kind(content)}, not text or a list of typed parts")
    for field in REASONING_FIELDS:
        if not isinstance(message.get(field, ""), str):
            raise BadConversation(f'"{field}" of {where} is {_kind(message[field])}, not text')


def is_text_parts(content: Any) -> bool:
    """Whether a content is a list of parts that hold text and nothing else for the model."""
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content)
    )


def with_arguments(call: Message, change: Callable[[Any], Any]) -> Message:
    if "function" in call:
        return call | {"function": with_arguments(call["function"], change)}
    return call | {"arguments": change(call["arguments"])} if "arguments" in call else call


def _rewritten(message: Message, rewrite: Rewrite) -> Message:
    new = message.copy()
    for field in ("content",) if len(message) == 2 and "content" in message else reversed(_TEXT_FIELDS):
        if field in message:
            new[field] = _with_strings(message[field], rewrite, skipped="type")
    if calls := message.get("tool_calls"):
        new["tool_calls"] = [with_arguments(call, lambda old: _new_arguments(old, rewrite)) for call in calls]
    return new


def parse_arguments(text: str) -> Any:
    """Return the value of a JSON string, or None if it is no JSON or is nested too deeply."""
    try:
        _check_depth([orjson.loads(text)], "arguments")
        return json.loads(text)  # orjson is strict about surrogates, but rounds large integers
    except (ValueError, BadConversation):
        return None


def _new_arguments(arguments: Any, rewrite: Rewrite) -> Any:
    """Arguments in a JSON string stay valid JSON, and keep their spelling unless one changes."""
    if not isinstance(arguments, str):
        return _with_strings(arguments, rewrite)
    if (parsed := parse_arguments(arguments)) is None:
        return rewrite(arguments)
    new = _with_strings(parsed, rewrite)
    return arguments if new == parsed else json.dumps(new, ensure_ascii=False)


def _with_strings(value: Any, rewrite: Rewrite, skipped: str | None = None) -> Any:
    if isinstance(value, str):
        return rewrite(value)
    if isinstance(value, dict):
        return {key: item if key == skipped else _with_strings(item, rewrite, skipped) for key, item in value.items()}
    return [_with_strings(item, rewrite, skipped) for item in value] if isinstance(value, list) else value
